"""Compares files with the index. It changes nothing, and reads only files whose stamps have changed.

What it finds goes into temporary tables, so memory does not grow with the corpus.
"""

import json
import os
import pickle
import stat
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, lru_cache
from pathlib import Path
from sqlite3 import Connection
from typing import Any, Literal

from ragserve.documents import ReadOptions, UnreadableError
from ragserve.documents.limits import Cause, unreadable
from ragserve.documents.reading import check_type, reader_version, supersedes
from ragserve.index.sources import Sources, as_text, digest_of, is_missing, under
from ragserve.index.writer import Location
from ragserve.ingest.file_reader import stamped, wait_out_stamp
from ragserve.ingest.roots import Roots
from ragserve.ingest.walking import is_hidden, is_vacant, walk
from ragserve.ingest.watching import Stamps
from ragserve.records import Progress, Skipped
from ragserve.units import MIB

Action = Literal["add", "update", "reread", "touch", "refuse"]
"""`reread`: the file is the same but its reader is not. `touch`: only its `Location` is new. `refuse`: none fits."""

_TASK = "Looking for changes"
_REPORT_EVERY = 100
_MEMORY_STEP_BYTES = 256 * MIB
_TABLES = {
    "seen": "(source TEXT PRIMARY KEY) WITHOUT ROWID",
    "changed": "(source TEXT UNIQUE, action TEXT, size_bytes INTEGER, pickled BLOB)",
    "leaving": "(source TEXT PRIMARY KEY, why TEXT NOT NULL DEFAULT 'left out') WITHOUT ROWID",
    "twins": "(old TEXT PRIMARY KEY, new TEXT UNIQUE) WITHOUT ROWID",
    "seen_folders": "(source TEXT PRIMARY KEY, mount TEXT, inode TEXT) WITHOUT ROWID",
}


@dataclass(frozen=True)
class Changed:
    path: Path
    action: Action
    size_bytes: int
    place: Location
    refusal: tuple[Cause, str]
    """The cause and the detail, if the action is to refuse it."""


class Survey:
    """After `run`, `seen` lists what is accounted for, and `leaving` the documents that the walk no longer reaches."""

    def __init__(
        self, db: Connection, sources: Sources, roots: Roots, worker_bytes: int, force: bool, snapshot: Stamps | None
    ) -> None:
        self._db, self._sources, self._roots = db, sources, roots
        self._worker_bytes, self._force, self._snapshot = worker_bytes, force, snapshot
        self.unchanged = 0
        self.skipped: list[Skipped] = []
        self.warnings: list[str] = []
        self.left_out = Counter[str]()
        self._folder = lru_cache(maxsize=64)(self._describe_folder)
        self._mounts: dict[int, str] = {}  # By device.
        self._version = cache(lambda suffix, encoding: reader_version(f"a{suffix}", self._options(encoding)))
        self._has_encodings = any("encoding" in own for own in roots.settings.values())
        for table, columns in _TABLES.items():
            db.execute(f"DROP TABLE IF EXISTS temp.{table}")
            db.execute(f"CREATE TEMP TABLE {table} {columns}")

    def run(self, paths: Sequence[Path], everything: bool, progress: Progress) -> None:
        """With `everything`, the documents that lie under none of `paths` are looked at too, one by one."""
        roots, given, count = self._roots, set(paths), 0
        inner = [path for path in roots.settings if path not in given and roots.holder(path, given) and path.exists()]
        patterns = {path: own.get("exclude", ()) for path, own in roots.settings.items()}
        found = walk([*paths, *inner], [self._sources.folder], patterns, self.left_out, roots.removed, self._on_folder)
        for count, entry in enumerate(found, start=1):
            if count % _REPORT_EVERY == 1:
                progress(_TASK, count, 0)
            self._look_at(entry)
        if count:
            progress(_TASK, count, count)
        self._for_unseen("INSERT OR IGNORE INTO leaving (source) SELECT source FROM documents", paths, everything)
        for (source,) in self._db.execute("SELECT source FROM leaving"):
            self._look_again(source, given)
        self._db.execute("DELETE FROM leaving WHERE source IN seen")

    def changes(self, *actions: Action) -> Iterator[Changed]:
        """No statement stays open between two of them, so the caller may let another connection write."""
        query = """SELECT rowid, pickled FROM changed
                   WHERE rowid > ? AND action IN (SELECT value FROM json_each(?)) ORDER BY rowid LIMIT 256"""
        last = 0
        while rows := self._db.execute(query, (last, json.dumps(actions))).fetchall():
            last = rows[-1][0]
            yield from (pickle.loads(row[1]) for row in rows)

    def options(self, path: Path) -> ReadOptions:
        return self._options(self._encoding(path))

    def reads_alike(self, source: str, path: Path) -> bool:
        """Whether a file with this document's bytes would give what the index already holds."""
        read_by = self._db.execute("SELECT reader_version FROM documents WHERE source = ?", (source,)).fetchone()[0]
        is_namesake = self._sources.path(source).name == path.name  # Titles hold the file's name.
        return is_namesake and not self._is_outdated(path, read_by)

    def refusal_version(self, path: Path, cause: Cause) -> str:
        """A refusal stands until this changes. More memory may be all that a large file needs."""
        steps = range(self._worker_bytes // _MEMORY_STEP_BYTES) if cause == "too large" else ()
        return " ".join([self._version(path.suffix, self._encoding(path)), *(f"memory{step}" for step in steps)])

    def forget_refusals(self, paths: Sequence[Path], everything: bool) -> None:
        """Drops those of files that are gone or left out. For the writer only."""
        self._for_unseen("DELETE FROM skipped", paths, everything)

    def _for_unseen(self, statement: str, paths: Sequence[Path], everything: bool) -> None:
        """Runs it on the rows that this survey covers and has not accounted for."""
        covered = "source IS NOT NULL" if everything else under()
        places = [()] if everything else zip(map(self._sources.stored, paths))
        self._db.executemany(f"{statement} WHERE {covered} AND source NOT IN seen", places)

    def _look_again(self, source: str, given: set[Path]) -> None:
        """A walk never reaches a hidden file, so one that is in the index was named, and stays.

        A file that was given alone counts as deleted only if its folder is there to show it.
        """
        path = self._sources.path(source)
        root = self._roots.holder(path, given)
        if is_missing(path) and (root or self._force or not is_vacant(path.parent)):
            self._db.execute("UPDATE leaving SET why = 'missing' WHERE source = ?", (source,))
        elif root is None or any(map(is_hidden, path.relative_to(root).parts)):
            self.left_out["hidden"] -= root is not None and is_hidden(path.name)
            self._look_at(path)

    def _look_at(self, entry: Path | Skipped) -> None:
        if isinstance(entry, Skipped):
            self._keep(Path(entry.source), entry)
            return
        try:
            self._compare(entry)
        except OSError as error:
            self._keep(entry, unreadable(error).skipped(str(entry)))

    def _keep(self, path: Path, skipped: Skipped) -> None:
        """Reports a file or folder, and keeps whatever the index holds of it."""
        if self._snapshot:
            self._snapshot.note(path)
        self.skipped.append(replace(skipped, source=as_text(path)))
        if self._force and skipped.cause == "missing":
            return
        for table in ("documents", "skipped"):
            query = f"INSERT OR IGNORE INTO seen SELECT source FROM {table} WHERE {under()}"
            self._db.execute(query, (self._sources.stored(path),))

    def _compare(self, path: Path) -> None:
        db, source = self._db, self._sources.stored(path)
        name, real_folder = self._folder(os.path.dirname(path))  # noqa: PTH120 (twice as fast, for every file)
        status = path.lstat()
        target = self._sources.stored(real_folder / path.name) if real_folder else None
        if stat.S_ISLNK(status.st_mode):
            status, target = path.stat(), self._sources.stored(path.resolve())
        place = stamped(Location(source, name=name + as_text(path.name), target=target), status)
        db.execute("INSERT OR IGNORE INTO seen VALUES (?)", (source,))
        if self._snapshot:
            self._snapshot.note(path, status)
        if not (action := self._judge(path, place, status)):
            return
        refusal: tuple[Any, ...] = ()
        if action == "add":
            try:
                check_type(path)
            except UnreadableError as error:
                action, refusal = "refuse", error.args
        pickled = pickle.dumps(Changed(path, action, status.st_size, place, refusal))
        db.execute("INSERT OR IGNORE INTO changed VALUES (?, ?, ?, ?)", (source, action, status.st_size, pickled))

    def _judge(self, path: Path, place: Location, status: os.stat_result) -> Action | None:
        query = """SELECT reason, cause, skipped.stamp, skipped.reader_version, name, target, documents.stamp,
                   size_bytes, digest, documents.reader_version, warnings
                   FROM (SELECT ? AS source) LEFT JOIN skipped USING (source) LEFT JOIN documents USING (source)"""
        reason, cause, refused_stamp, refused_by, *known = self._db.execute(query, (place.source,)).fetchone()
        name, target, stamp, size_bytes, digest, read_by, warnings = known
        is_refused = refused_stamp == place.stamp and not self._force
        if is_refused and not supersedes(self.refusal_version(path, cause), refused_by):
            self.skipped.append(Skipped(self._sources.shown(place.source), reason, is_new=False, cause=cause))
            return None
        if digest is None:
            return "add"
        if stamp != place.stamp or self._force:
            wait_out_stamp(status)
            if size_bytes != status.st_size or digest != digest_of(path):
                return "update"
        if self._is_outdated(path, read_by):
            return "reread"
        self.unchanged += 1
        if warnings != "[]":
            self.warnings += [f"{self._sources.shown(place.source)}: {warning}" for warning in json.loads(warnings)]
        return "touch" if reason or (name, target, stamp) != (place.name, place.target, place.stamp) else None

    def _is_outdated(self, path: Path, read_by: str) -> bool:
        """Where no encoding is remembered, as for an upload, the one that it was read with stands."""
        encoding = self._encoding(path)
        return supersedes(self._version(path.suffix, encoding), read_by, any_encoding=encoding is None)

    def _options(self, encoding: str | None) -> ReadOptions:
        return ReadOptions(None if encoding == "auto" else encoding, self._worker_bytes)

    def _encoding(self, path: Path) -> str | None:
        return self._roots.setting(path, "encoding") if self._has_encodings else None

    def _describe_folder(self, text: str) -> tuple[str, Path | None]:
        """How its files' names start, and where it leads if it lies behind a link. It also notes the folder's mount.

        A name runs from the outermost ingested folder on, or from its own folder for a file that was given alone.
        """
        folder = Path(text)
        real, root = folder.resolve(), self._roots.above(folder) or self._sources.own_root(folder)
        name = "".join(f"{part}/" for part in folder.relative_to(root.parent).parts)
        status = folder.stat()
        if status.st_dev not in self._mounts:
            self._mounts[status.st_dev] = as_text(next(filter(os.path.ismount, (real, *real.parents)), real.anchor))
        row = (self._sources.stored(folder), self._mounts[status.st_dev], str(status.st_ino))
        self._db.execute("INSERT OR IGNORE INTO seen_folders VALUES (?, ?, ?)", row)
        return as_text(name), None if real == folder else real

    def _on_folder(self, folder: Path, names: list[str]) -> None:
        if self._snapshot:
            self._snapshot.note_folder(folder, names)
