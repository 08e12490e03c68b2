"""Keeps the index in step with folders, on a thread of its own.

It polls, since a network share sends no events: each look asks for every file's stamp, and reads none.
"""

import logging
import math
import os
import threading
import time
from array import array
from collections import defaultdict, deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from operator import attrgetter
from pathlib import Path
from statistics import fmean

from ragserve.errors import CancelledError, RagserveError
from ragserve.index.sources import resolved
from ragserve.records import IngestReport

log = logging.getLogger(__name__)

LEAST_PAUSE_S = 0.5
RETRY_S = 10.0
HELD_RETRY_S = 60.0  # While missing documents are held, a run this often lets go of those whose time is up.
_CPU_SHARE = 0.012  # Of one core, while nothing changes.
_LOOKS_AVERAGED = 16  # So that one slow look does not make for one long wait.
_STAMP = attrgetter("st_size", "st_mtime_ns", "st_ctime_ns")
_MOST_EDITED = 1000
_LOOKS_A_LISTING = 8  # On some shares a folder's stamp never changes, so it is listed now and then regardless.

_Sync = Callable[[list[Path] | None, "Stamps"], IngestReport]


class Watcher:
    """Carries on from an ingest that saw these `stamps`, and whose `report` has been shown, until `closed` is set.

    `sync` ingests some files, or with None all that is watched, and notes what it sees. `version` is the index's, which
    another process may change.
    """

    def __init__(
        self, sync: _Sync, version: Callable[[], str], closed: threading.Event, stamps: "Stamps", report: IngestReport
    ) -> None:
        self._sync, self._version, self._closed = sync, version, closed
        self._stamps, self._known_version, self._due_at = stamps, version(), _next_run_at(report)
        self._said, self._costs_s = set(_complaints(report)), deque[float](maxlen=_LOOKS_AVERAGED)
        self.thread = threading.Thread(target=self._run, name="ragserve-watch", daemon=True)
        self.thread.start()

    def _run(self) -> None:
        pause_s = LEAST_PAUSE_S
        while not self._closed.wait(pause_s):
            try:
                pause_s = self._step()
            except CancelledError:
                return
            except Exception as error:  # The index may be busy, or its disk full. Watching must outlast that.
                self._due_at, pause_s = -math.inf, RETRY_S
                self._say([f"Changes are waiting: {error}"], False, None if isinstance(error, RagserveError) else error)

    def _step(self) -> float:
        """Returns how long to wait. On a slow share that is at least as long as the look took."""
        started_s, started_cpu_s = time.monotonic(), time.thread_time()
        edited = self._stamps.edited() if started_s < self._due_at and self._version() == self._known_version else None
        if edited == []:
            self._costs_s.append(time.thread_time() - started_cpu_s)
            return max(LEAST_PAUSE_S, fmean(self._costs_s) / _CPU_SHARE, time.monotonic() - started_s)
        report = self._sync(edited, noted := Stamps())
        self._known_version = self._version()
        self._say(_complaints(report), is_all=not edited)
        if not edited:  # Edits need a run over those files alone, and what it notes of them is already known.
            self._stamps, self._due_at = noted, _next_run_at(report)
        if report.added or report.updated or report.removed:
            log.info("Documents: %d added, %d updated, %d removed", report.added, report.updated, report.removed)
        return LEAST_PAUSE_S

    def _say(self, messages: list[str], is_all: bool, unforeseen: Exception | None = None) -> None:
        """Each once, for as long as it stays true. With `is_all`, whatever is not among them has stopped being so."""
        for message in messages:
            if message not in self._said:
                log.warning("%s", message, exc_info=unforeseen)
        self._said = set(messages) if is_all else self._said.union(messages)


def _next_run_at(report: IngestReport) -> float:
    return time.monotonic() + HELD_RETRY_S if report.held else math.inf


def _complaints(report: IngestReport) -> list[str]:
    return [*(f"Skipped {file.source}: {file.reason}" for file in report.skipped), *report.warnings]


@dataclass(slots=True)
class _Folder:
    """`names` is the hash of all its names, if a walk entered it, and `stamp` its own when they were last the same."""

    files: list[str] = field(default_factory=list)
    stamps: "array[int]" = field(default_factory=lambda: array("q"))
    names: int | None = None
    stamp: int | None = None

    def has_same_names(self, path: str, trusting: bool) -> bool:
        if self.names is None or ((stamp := _stamp(path)) == self.stamp and trusting):
            return True
        self.stamp = stamp
        with suppress(OSError):
            return hash(frozenset(os.listdir(path))) == self.names  # noqa: PTH208
        return False


class Stamps:
    """What a survey saw on disk, in a form that is quick to check again."""

    def __init__(self) -> None:
        self._folders = defaultdict[str, _Folder](_Folder)
        self._looks = 0

    def note(self, path: Path, stat: os.stat_result | None = None) -> None:
        """A file, or a path that is missing or cannot be opened."""
        parent, name = os.path.split(path)
        folder = self._folders[parent]
        folder.files.append(name)
        folder.stamps.append(hash(_STAMP(stat)) if stat else _stamp(str(path)))

    def note_folder(self, path: Path, names: list[str]) -> None:
        self._folders[str(path)].names = hash(frozenset(names))
        if ".gitignore" in names:
            self.note(path / ".gitignore")

    def edited(self) -> list[Path] | None:
        """The files that have been written to since the last look, or None if anything else has changed."""
        self._looks += 1
        edited = []
        for number, (path, folder) in enumerate(self._folders.items()):
            if not folder.has_same_names(path, trusting=(self._looks + number) % _LOOKS_A_LISTING > 0):
                return None
            if (stamps := _stamps(path, folder.files)) != folder.stamps:
                changes = zip(folder.files, folder.stamps, stamps, strict=True)
                edited += [Path(path, name) for name, old, new in changes if old != new]
                folder.stamps = stamps
        # Named alone, a file behind a linked folder would be stored under the link's end.
        are_plain = (os.path.isfile(file) and file.name != ".gitignore" and resolved(file) == file for file in edited)  # noqa: PTH113
        return edited if len(edited) <= _MOST_EDITED and all(are_plain) else None


def _stamps(folder: str, names: list[str]) -> "array[int]":
    """Looking up a name in an open folder is cheaper than a whole path, where a folder can be opened."""
    try:
        opened = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    except (AttributeError, OSError):
        return array("q", [_stamp(f"{folder}{os.sep}{name}") for name in names])
    try:
        return array("q", [_stamp(name, opened) for name in names])
    finally:
        os.close(opened)


def _stamp(path: str, folder: int | None = None) -> int:
    try:
        return hash(_STAMP(os.stat(path, dir_fd=folder)))
    except OSError:
        return 0
