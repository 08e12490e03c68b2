"""Runs readers in a child process under caps on memory and time, so that no file can take ragserve past `ram`."""

import gc
import logging
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import time
from collections import deque
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack, closing, suppress
from functools import partial
from importlib import import_module
from itertools import islice
from pathlib import Path
from typing import IO, Any, TypeVar

from ragserve.documents import limits
from ragserve.documents.blocks import InnerFile, Metadata, Part, ReadOptions, Row, SourceFile, saved
from ragserve.documents.limits import CHILD_CODE_BYTES, CHUNK, UnreadableError, blamed, internal_error
from ragserve.documents.tables.model import SAMPLE_ROWS
from ragserve.units import MIB, format_size

Item = TypeVar("Item")

_FIRST_CAP_BYTES = 48 * MIB
_CAP_GROWTH = 4
_WAIT_SLICE_S = 0.05
_CRASH: tuple[str, Any] = ("crash", None)
_START = f"import gc, sys; gc.disable(); sys.path[:] = sys.argv[1:]; from {__name__} import serve; serve()"
# Each thread of a numerical library reserves memory that would count against the cap.
_ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "OPENCV_FOR_THREADS_NUM"), "1")
_IS_CHILD = _START in sys.orig_argv
_BATCH_PARTS = 256
_FREE_BYTES = 12 * MIB  # Of the ingest's own share.
_HELD_CHAR_BYTES = 4
_SPLIT_CHAR_BYTES = 25  # Cleaning and splitting a text make several copies of it, and an object of each word.


class OverLimitError(UnreadableError):
    """The child ran out of memory or time, or its parser crashed."""


class _CapTooLowError(MemoryError):
    """The child is known, or is suspected, to need a cap of as many bytes as its argument."""


def call(name: str, *arguments: object) -> Iterator[Any]:
    """Calls a module's `read`, or the function after a colon. Only the process that calls it imports it."""
    module, _, function = name.partition(":")
    return getattr(import_module(f"{__package__}.{module}"), function or "read")(*arguments)


def read(reader: str, source: SourceFile) -> Iterator[Part]:
    """What `reader` gives, with room made in this process for each part before it arrives."""
    options, inner_files = source.options, []
    with source.on_disk() as path, tempfile.TemporaryDirectory(prefix="ragserve-") as folder, ExitStack() as rooms:
        settings = (options.encoding, options.worker_bytes)
        for item in run(_read_here, reader, path, source.name, settings, Path(folder), options=options):
            if isinstance(item, list):
                yield from item
            elif isinstance(item, str):
                source.warn(item)
            elif isinstance(item, tuple):
                inner_files.append(item)
            elif rooms.enter_context(options.room(item, item)) < item:
                detail = f"one part of it needs {format_size(item)} more memory than can be spared"
                raise UnreadableError("too large", f"{detail}; split the file, or raise `ram`")
        rooms.close()
        for name, copy, page in inner_files:  # The process has ended, so one of these can start another.
            with copy.open("rb") as content:
                yield InnerFile(name, content, page)


def _read_here(
    reader: str, path: Path, name: str, settings: tuple[str | None, int], folder: Path
) -> Iterator[list[Part] | int | str | tuple[str, Path, int | None]]:
    """The child's side: parts in batches, after any more bytes that they need; inner files, saved; then warnings."""
    warnings: dict[str, None] = {}
    batch: list[Part] = []
    granted_bytes, batch_chars, longest_chars = _FREE_BYTES, 0, 0
    sample = deque[int](maxlen=SAMPLE_ROWS)  # Rows are kept while a header is sought.
    with path.open("rb") as file:
        parts = call(reader, SourceFile(file, name, warnings.setdefault, ReadOptions(*settings)))
        for number, part in enumerate(parts):
            if isinstance(part, InnerFile):
                yield part.name, saved(part.content, folder / str(number)), part.page
                continue
            texts = part.cells if isinstance(part, Row) else () if isinstance(part, Metadata) else [part.text]
            longest_chars = max(longest_chars, chars := sum(map(len, texts)))
            sample.append(chars * isinstance(part, Row))
            needed_bytes = sum(sample) * _HELD_CHAR_BYTES + longest_chars * _SPLIT_CHAR_BYTES
            if needed_bytes > granted_bytes:
                yield needed_bytes + MIB - granted_bytes
                granted_bytes = needed_bytes + MIB
            batch.append(part)
            batch_chars += chars + len(texts)
            if len(batch) == _BATCH_PARTS or batch_chars > CHUNK:
                yield batch
                batch, batch_chars = [], 0
    yield batch
    yield from warnings


def run(
    function: Callable[..., Iterator[Item]], *arguments: object, options: ReadOptions
) -> Generator[Item, None, None]:
    """What `function(*arguments)` yields. Each item may take `MAX_STEP_CPU_S`.

    Where memory must be borrowed, the child first gets little. If it fails, it starts again with more, up to
    `options.worker_bytes`, and the items that it has already given are skipped.
    """
    if _IS_CHILD:  # Another process would be outside its caps.
        yield from function(*arguments)
        return
    memory_bytes = options.worker_bytes
    wanted_bytes, given, most_bytes = min(_FIRST_CAP_BYTES, memory_bytes), 0, memory_bytes + CHILD_CODE_BYTES
    while True:
        with options.room(wanted_bytes + CHILD_CODE_BYTES, most_bytes) as room_bytes:
            cap_bytes = max(room_bytes - CHILD_CODE_BYTES, 0)
            is_last = not wanted_bytes <= cap_bytes < memory_bytes
            try:
                with closing(_run_once(partial(function, *arguments), cap_bytes, is_last, options)) as items:
                    for item in islice(items, given, None):
                        given += 1
                        yield item
                return
            except _CapTooLowError as error:
                wanted_bytes = min(error.args[0], memory_bytes)


def _run_once(
    work: Callable[[], Iterator[Item]], cap_bytes: int, is_last: bool, options: ReadOptions
) -> Generator[Item, None, None]:
    if cap_bytes <= 0:
        raise over_limit(cap_bytes)
    with tempfile.TemporaryFile() as stderr, _start(stderr) as child, ThreadPoolExecutor(1) as listener:
        assert child.stdin and child.stdout
        try:
            with suppress(BrokenPipeError), child.stdin:
                pickle.dump((work, cap_bytes, limits.MAX_STEP_CPU_S), child.stdin)
            messages = _messages(child.stdout, listener, options.check_cancelled)
            if next(messages, None) is None:
                raise internal_error("the reader's process could not start", _tail(stderr))
            kind, content = next(messages, _CRASH)
            while kind == "item":
                yield content
                kind, content = next(messages, _CRASH)
        finally:
            child.kill()
        if kind == "end":
            return
        # Parsers report a failed allocation in many ways, and some as damage to the file.
        is_out_of_time = -child.wait() == getattr(signal, "SIGXCPU", None)
        is_doubtful = content.cause in ("corrupt", "internal error") if kind == "error" else not is_out_of_time
        if is_doubtful and not is_last:
            raise _CapTooLowError(content if kind == "more" else _CAP_GROWTH * cap_bytes)
        if kind != "error":
            raise over_limit(cap_bytes)
        if content.cause == "internal error":  # The child has logged it to its own stderr.
            logging.getLogger(__name__).error("%s", _tail(stderr))
        raise content


def over_limit(memory_bytes: int, what: str = "it") -> OverLimitError:
    cure = "raise `ram`" if memory_bytes < limits.MAX_WORKER_BYTES else "save it again"
    cause = f"reading {what} takes over {format_size(memory_bytes)} or too long, or crashes the parser"
    return OverLimitError("too large", f"{cause}; split the file, or {cure}")


def _start(stderr: IO[bytes]) -> subprocess.Popen[bytes]:
    command, pipe = [sys.executable, "-P", "-c", _START, *sys.path], subprocess.PIPE
    try:
        return subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=stderr, env=os.environ | _ONE_THREAD)
    except OSError as error:
        raise internal_error("the reader's process could not start", str(error)) from error


def _messages(
    pipe: IO[bytes], listener: ThreadPoolExecutor, check_cancelled: Callable[[], None]
) -> Iterator[tuple[str, Any]]:
    """Another thread waits on the pipe, so that the ingest can be stopped during a slow page."""
    with suppress(EOFError, pickle.UnpicklingError):
        while True:
            message = listener.submit(pickle.load, pipe)
            while not wait([message], _WAIT_SLICE_S).done:
                check_cancelled()
            yield message.result()


def _tail(file: IO[bytes]) -> str:
    file.seek(max(0, file.seek(0, os.SEEK_END) - CHUNK))
    return file.read().decode(errors="replace").rstrip()


def serve() -> None:
    """The child's side."""
    pipe = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # What a library prints must not end up among the messages.

    def send(kind: str, content: object = None) -> None:
        pickle.dump((kind, content), pipe)
        pipe.flush()
        allow_cpu(step_cpu_s)

    work, memory_bytes, step_cpu_s = pickle.load(sys.stdin.buffer)
    gc.set_threshold(50_000)  # Imports and pages make thousands of objects, and few of them are garbage in cycles.
    gc.enable()
    _limit("RLIMIT_CORE", 0)
    _limit("RLIMIT_DATA", memory_bytes)
    send("started")
    try:
        with blamed():
            for item in work():
                send("item", item)
    except UnreadableError as error:
        send("error", error)
    except _CapTooLowError as error:
        send("more", error.args[0])
    else:
        send("end")


def require(memory_bytes: int) -> None:
    """In the child, has it started again if its cap is lower than this."""
    with suppress(ImportError):
        import resource

        if 0 <= resource.getrlimit(resource.RLIMIT_DATA)[0] < memory_bytes:
            raise _CapTooLowError(memory_bytes)


def allow_cpu(seconds: int) -> None:
    """In the child, lets the next item take this long."""
    _limit("RLIMIT_CPU", int(time.process_time()) + seconds + 1)


def _limit(name: str, soft: int) -> None:
    with suppress(ImportError, OSError, ValueError):  # Windows has no such limits, and a stricter one may be set.
        import resource

        kind = getattr(resource, name)
        resource.setrlimit(kind, (soft, resource.getrlimit(kind)[1]))
