"""Files that were sent to the index, which change together with their documents. For the writer only.

A file that is arriving or leaving lies in `incoming/` while the index changes. Then `_settle` asks the index what
became of it: if that holds these very bytes under its name, it belongs in `uploads/`, and otherwise nowhere. The same
question finishes or undoes a change that a kill cut short, so the commit is the one moment at which both change.
"""

import os
import shutil
import tempfile
import unicodedata
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from ragserve.errors import NameTakenError, UsageError
from ragserve.index.database import Database
from ragserve.index.sources import UPLOADS_FOLDER, digest_of

INCOMING_FOLDER = "incoming"
_STAGE_PREFIX = "ragserve-stage-"  # An index may share its folder, and so `incoming/`, with a user's own files.
PART_BYTES = 255
NAME_BYTES = 512
_NOT_IN_NAMES = set('\\<>:"|?*' if os.name == "nt" else "\\")


def check_name(name: str) -> None:
    unfit = any(char in _NOT_IN_NAMES or unicodedata.category(char) in ("Cc", "Cs") for char in name)
    if (
        unfit
        or len(name.encode()) > NAME_BYTES
        or any(part[:1] in ("", ".") or len(part.encode()) > PART_BYTES for part in name.split("/"))
    ):
        raise UsageError(
            f"name: give one such as notes.pdf or hr/notes.pdf, of at most {NAME_BYTES} bytes and {PART_BYTES} in "
            "a part, with no leading dot, backslash or control character"
        )


def source_of(name: str) -> str:
    check_name(name)
    return str(Path(UPLOADS_FOLDER, name))


def check_free(db: Database, name: str, replace: bool) -> bool:
    """Returns whether there is an upload to replace. Refuses a name whose file could not be put in place."""
    folder = db.sources.folder
    path = folder / source_of(name)
    for step in (path, *path.parents[: name.count("/")]):
        if step.exists() and (step.is_dir() == (step == path) or step.name not in os.listdir(step.parent)):  # noqa: PTH208
            taken = step.relative_to(folder / UPLOADS_FOLDER).as_posix()
            raise NameTakenError(f"another {'folder' if step.is_dir() else 'file'} is called {taken}; rename one")
    if (is_held := db.digest(path) is not None) and not replace:
        raise NameTakenError(f"there is already an upload called {name}", is_replaceable=True)
    return is_held


@contextmanager
def staging(db: Database, name: str) -> Iterator[Path]:
    """The place for a file that is arriving or leaving. The block must commit, and is undone if it raises first."""
    (incoming := db.sources.folder / INCOMING_FOLDER).mkdir(exist_ok=True)
    stage = Path(tempfile.mkdtemp(prefix=_STAGE_PREFIX, dir=incoming))
    try:
        (stage / name).parent.mkdir(parents=True, exist_ok=True)
        yield stage / name
    except BaseException:
        db.rollback()
        raise
    finally:
        with suppress(OSError):  # What was committed stands, and the next writer settles the file.
            _settle(db, stage)


def stages(folder: Path) -> list[Path]:
    return list((folder / INCOMING_FOLDER).glob(f"{_STAGE_PREFIX}*"))


def recover(db: Database) -> None:
    """No other change may be under way."""
    for stage in stages(db.sources.folder):
        _settle(db, stage)


def _settle(db: Database, stage: Path) -> None:
    for staged in [path for path in stage.rglob("*") if path.is_file()]:
        path = db.sources.folder / UPLOADS_FOLDER / (name := staged.relative_to(stage))
        if (held := db.digest(path)) and held == digest_of(staged):
            path.parent.mkdir(parents=True, exist_ok=True)
            staged.replace(path)
        for above in path.parents[: len(name.parts) - 1]:
            with suppress(OSError):  # It holds other uploads.
                above.rmdir()
    shutil.rmtree(stage)
