"""Word and PowerPoint 97-2003 files, which LibreOffice converts to their newer formats."""

import os
import shutil
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from ragserve.documents import limits, sandbox
from ragserve.documents.blocks import Part, ReadOptions, SourceFile, saved
from ragserve.documents.limits import MAX_HELD_BYTES, UnreadableError, check_size, corrupt, internal_error, locked
from ragserve.documents.markup.archive import OLE_SIGNATURE
from ragserve.units import MIB, format_size

_USUAL_FOLDERS = ("/Applications/LibreOffice.app/Contents/MacOS", r"C:\Program Files\LibreOffice\program")
_POLL_S = 0.05
_LEAST_BYTES = 320 * MIB
_POLL_GROWTH_BYTES = 64 * MIB  # It is watched and not capped, so it must be stopped this much sooner.
# No macro runs, and no linked picture is fetched.
_SETTINGS = """<oor:items xmlns:oor="http://openoffice.org/2001/registry">
<item oor:path="/org.openoffice.Office.Common/Security/Scripting">
<prop oor:name="DisableMacrosExecution"><value>true</value></prop>
<prop oor:name="BlockUntrustedRefererLinks"><value>true</value></prop>
</item></oor:items>"""
_IMPORT_FILTERS = {".docx": "MS Word 97", ".pptx": "MS PowerPoint 97"}
_FLAGS_AT, _ENCRYPTED_FLAG = 11, 1  # In the header of a Word document.


def read(source: SourceFile) -> Iterator[Part]:
    if source.head(len(OLE_SIGNATURE)) != OLE_SIGNATURE:
        raise corrupt("it is not an Office 97-2003 file, so its suffix may be wrong")
    check_size("the file", source.size_bytes(), 4 * MAX_HELD_BYTES)
    with tempfile.TemporaryDirectory(prefix="ragserve-") as folder:
        path = saved(source.file, Path(folder, "document" + source.suffix))
        [suffix] = sandbox.run(_newer_suffix, path, options=source.options)
        if not (program := find_libreoffice()):
            raise UnreadableError("unknown type", f"it needs LibreOffice; install that, or save the file as {suffix}")
        with _convert(program, path, suffix, source.options).open("rb") as file:
            yield from sandbox.read(f"office{suffix}", replace(source, file=file))


def _newer_suffix(path: Path) -> Iterator[str]:
    """Refuses first what LibreOffice would ask a password for, or would read as nonsense."""
    import olefile

    with olefile.OleFileIO(str(path)) as file:
        if file.exists("WordDocument"):
            flags = file.openstream("WordDocument").read(_FLAGS_AT + 1)[_FLAGS_AT:]
            if flags and flags[0] & _ENCRYPTED_FLAG:
                raise locked()
            yield ".docx"
        elif file.exists("EncryptedSummary") or file.exists("EncryptedPackage"):
            raise locked()
        elif file.exists("PowerPoint Document"):
            yield ".pptx"
        else:
            raise corrupt("it holds neither a Word document nor a presentation")


def find_libreoffice() -> str | None:
    return shutil.which("soffice", path=os.pathsep.join([os.environ.get("PATH", ""), *_USUAL_FOLDERS]))


def _convert(program: str, path: Path, suffix: str, options: ReadOptions) -> Path:
    """Writes the converted file, and whatever else LibreOffice needs, into the folder of `path`."""
    folder, converted = path.parent, path.with_suffix(suffix)
    (folder / "profile/user").mkdir(parents=True)
    (folder / "profile/user/registrymodifications.xcu").write_text(_SETTINGS)
    command = [program, f"-env:UserInstallation={(folder / 'profile').as_uri()}", "--headless", "--norestore"]
    command += [f"--infilter={_IMPORT_FILTERS[suffix]}", "--convert-to", suffix[1:], "--outdir", str(folder), str(path)]
    with options.room(options.worker_bytes, options.worker_bytes) as memory_bytes, (folder / "log").open("w+b") as log:
        if memory_bytes < _LEAST_BYTES:
            raise UnreadableError("too large", f"LibreOffice needs {format_size(_LEAST_BYTES)} to spare; raise `ram`")
        try:
            environment = os.environ | {"TMPDIR": str(folder)}
            process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, env=environment)
        except OSError as error:
            raise internal_error("LibreOffice could not start", str(error)) from error
        _wait(process, memory_bytes - _POLL_GROWTH_BYTES, options.check_cancelled)
    if converted.exists():
        return converted
    said = (folder / "log").read_text(errors="replace")
    if process.returncode and "could not be loaded" not in said:
        raise internal_error("LibreOffice failed", said)
    raise corrupt("LibreOffice cannot open it (are its Writer and Impress installed?)")


def _wait(process: subprocess.Popen[bytes], memory_bytes: int, check_cancelled: Callable[[], None]) -> None:
    import psutil

    deadline, launcher = time.monotonic() + limits.MAX_CONVERSION_S, psutil.Process(process.pid)
    try:
        while process.poll() is None:
            with suppress(psutil.Error):
                held_bytes = sum(one.memory_info().rss for one in (launcher, *launcher.children(recursive=True)))
                if time.monotonic() > deadline or held_bytes > memory_bytes:
                    raise sandbox.over_limit(memory_bytes)
            check_cancelled()
            time.sleep(_POLL_S)
    finally:
        if process.poll() is None:
            for member in (*launcher.children(recursive=True), launcher):
                with suppress(psutil.Error):
                    member.kill()
        process.wait()
