"""Compares files with the index: which are new or changed, and which are moved, deleted, or only out of reach.

It changes nothing, and reads only files whose stamps have changed. What it finds goes into temporary tables, so memory
does not grow with the corpus.
"""

import json
import os
import pickle
import stat
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache, lru_cache
from pathlib import Path
from typing import Literal

from ragserve.documents.blocks import ReadOptions
from ragserve.documents.limits import Cause, UnreadableError, unreadable
from ragserve.documents.reading import check_type, reader_version, supersedes
from ragserve.index.database import Database
from ragserve.index.sources import as_path, as_text, digest_of, is_missing, under
from ragserve.index.writer import DocumentRow
from ragserve.ingest.file_reader import stamped, wait_out_stamp
from ragserve.ingest.roots import Roots
from ragserve.ingest.walking import as_skipped, is_hidden, is_vacant, walk
from ragserve.ingest.watching import Stamps
from ragserve.records import Progress, Skipped
from ragserve.threads import Check
from ragserve.units import MIB

Action = Literal["add", "update", "reread", "touch"]
"""`reread`: the file is the same but its reader is not. `touch`: only its name, target or date is new."""

GRACE_S = 300
"""How long documents stay that went as a share's would, although the file system shows no mount to be away."""

_TASK = "Looking for changes"
_REPORT_EVERY = 100
_MEMORY_STEP_BYTES = 256 * MIB
_TRANSIENT_CAUSES = {"internal error", "unreadable", "missing", "changing"}
_FEWEST_IN_A_MASS_LOSS = 5
_COPIES_TRIED = 8
_TABLES = {
    "seen": "(source TEXT PRIMARY KEY) WITHOUT ROWID",  # All that is accounted for.
    "changed": "(source TEXT UNIQUE, action TEXT, size_bytes INTEGER, pickled BLOB)",
    "leaving": "(source TEXT PRIMARY KEY, why TEXT NOT NULL DEFAULT 'left out') WITHOUT ROWID",
    "twins": "(old TEXT PRIMARY KEY, new TEXT UNIQUE) WITHOUT ROWID",  # A missing document, and its file's new place.
    "new_skipped": "AS SELECT * FROM skipped LIMIT 0",
    "new_folders": "(source TEXT PRIMARY KEY, mount TEXT, inode TEXT) WITHOUT ROWID",
}


class Survey:
    def __init__(self, db: Database, roots: Roots, worker_bytes: int, force: bool, stamps: Stamps | None) -> None:
        self.db, self.roots, self._sources = db, roots, db.sources
        self._worker_bytes, self._force, self._stamps = worker_bytes, force, stamps
        self.unchanged = 0
        self.skipped: list[Skipped] = []
        self.warnings: list[str] = []
        self.left_out = Counter[str]()
        self._folder = lru_cache(maxsize=64)(self._describe_folder)
        self._mounts: dict[int, str] = {}  # By device.
        self._version = cache(lambda suffix, encoding: reader_version(f"a{suffix}", self._options(encoding)))
        self._has_encodings = any("encoding" in own for own in roots.settings.values())

    def run(self, paths: Sequence[Path], everything: bool, progress: Progress) -> None:
        """With `everything`, the documents that lie under none of `paths` are looked at too, one by one."""
        db, roots, given, count = self.db, self.roots, set(paths), 0
        for table, definition in _TABLES.items():
            db.run(f"DROP TABLE IF EXISTS temp.{table}")
            db.run(f"CREATE TEMP TABLE {table} {definition}")
        inner = [path for path in roots.settings if path not in given and roots.holder(path, given) and path.exists()]
        patterns = {path: own.get("exclude", ()) for path, own in roots.settings.items()}
        on_folder = self._stamps.note_folder if self._stamps else lambda folder, names: None
        found = walk([*paths, *inner], self._sources.folder, patterns, roots.removed, self.left_out, on_folder)
        for count, entry in enumerate(found, start=1):
            if count % _REPORT_EVERY == 1:
                progress(_TASK, count, 0)
            if isinstance(entry, Skipped):
                self._keep(entry)
            else:
                self._look_at(entry)
        if count:
            progress(_TASK, count, count)
        self.for_unseen("INSERT OR IGNORE INTO leaving (source) SELECT source FROM documents", paths, everything)
        for (source,) in db.run("SELECT source FROM leaving"):
            self._look_again(source, given)
        db.run("DELETE FROM leaving WHERE source IN seen")

    def changes(self, *actions: Action) -> Iterator[tuple[Action, Path, DocumentRow]]:
        """No statement stays open between two of them, so the caller may let another connection write."""
        query, last = "SELECT rowid, pickled FROM changed WHERE rowid > ? AND action IN ? ORDER BY rowid LIMIT 256", 0
        while rows := self.db.run(query, last, list(actions)).fetchall():
            last = rows[-1][0]
            yield from (pickle.loads(row[1]) for row in rows)

    def for_unseen(self, statement: str, paths: Sequence[Path], everything: bool) -> None:
        """Runs it on the rows that this survey covers and has not accounted for."""
        covered = "source IS NOT NULL" if everything else under()
        places = [()] if everything else zip(map(self._sources.stored, paths))
        self.db.executemany(f"{statement} WHERE {covered} AND source NOT IN seen", places)

    def options(self, path: Path) -> ReadOptions:
        return self._options(self._encoding(path))

    def is_outdated(self, path: Path, read_by: str) -> bool:
        """Where no encoding is remembered, as for an upload, the one that it was read with stands."""
        encoding = self._encoding(path)
        return supersedes(self._version(path.suffix, encoding), read_by, any_encoding=encoding is None)

    def remember_refusal(self, table: str, path: Path, row: DocumentRow, error: UnreadableError) -> None:
        if error.cause not in _TRANSIENT_CAUSES:
            values = (path, str(error), row.stamp, self._refusal_version(path, error.cause), error.cause)
            self.db.run(f"INSERT OR REPLACE INTO {table} VALUES (?, ?, ?, ?, NULL, ?)", *values)

    def _look_again(self, source: str, given: set[Path]) -> None:
        """A walk never reaches a hidden file, so one that is in the index was named, and stays.

        A file that was given alone counts as deleted only if its folder is there to show it.
        """
        root = self.roots.holder(path := self._sources.path(source), given)
        if is_missing(path) and (root or self._force or not is_vacant(path.parent)):
            self.db.run("UPDATE leaving SET why = 'missing' WHERE source = ?", source)
        elif root is None or any(map(is_hidden, path.relative_to(root).parts)):
            self.left_out["hidden"] -= root is not None and is_hidden(path.name)
            self._look_at(path)

    def _look_at(self, path: Path) -> None:
        try:
            self._compare(path)
        except OSError as error:
            self._keep(as_skipped(str(path), unreadable(error)))

    def _keep(self, skipped: Skipped) -> None:
        """Reports a file or folder, and keeps whatever the index holds of it."""
        self.skipped.append(replace(skipped, source=as_text(path := Path(skipped.source))))
        if self._stamps:
            self._stamps.note(path)
        if not (self._force and skipped.cause == "missing"):
            for table in ("documents", "skipped"):
                self.db.run(f"INSERT OR IGNORE INTO seen SELECT source FROM {table} WHERE {under()}", path)

    def _compare(self, path: Path) -> None:
        db, source = self.db, self._sources.stored(path)
        name, real_folder = self._folder(os.path.dirname(path))  # noqa: PTH120 (twice as fast, for every file)
        status = path.lstat()
        target = self._sources.stored(real_folder / path.name) if real_folder else None
        if stat.S_ISLNK(status.st_mode):
            status, target = path.stat(), self._sources.stored(path.resolve())
        row = stamped(DocumentRow(source, name=name + as_text(path.name), target=target), status)
        db.run("INSERT OR IGNORE INTO seen VALUES (?)", source)
        if self._stamps:
            self._stamps.note(path, status)
        if action := self._judge(path, row, status):
            pickled = pickle.dumps((action, path, row))
            db.run("INSERT OR IGNORE INTO changed VALUES (?, ?, ?, ?)", source, action, row.size_bytes, pickled)

    def _judge(self, path: Path, row: DocumentRow, status: os.stat_result) -> Action | None:
        query = """SELECT reason, cause, skipped.stamp, skipped.reader_version, name, target, documents.stamp,
                   size_bytes, digest, documents.reader_version, warnings
                   FROM (SELECT ? AS source) LEFT JOIN skipped USING (source) LEFT JOIN documents USING (source)"""
        reason, cause, refused_stamp, refused_by, *known = self.db.run(query, row.source).fetchone()
        name, target, stamp, size_bytes, digest, read_by, warnings = known
        is_refused = refused_stamp == row.stamp and not self._force
        if is_refused and not supersedes(self._refusal_version(path, cause), refused_by):
            self.skipped.append(Skipped(as_text(path), reason, is_new=False, cause=cause))
            return None
        if digest is None:
            return "add" if self._has_reader(path, row) else None
        if stamp != row.stamp or self._force:
            wait_out_stamp(status)
            if size_bytes != row.size_bytes or digest != digest_of(path):
                return "update"
        if self.is_outdated(path, read_by):
            return "reread"
        self.unchanged += 1
        if warnings != "[]":
            self.warnings += [f"{as_text(path)}: {warning}" for warning in json.loads(warnings)]
        return "touch" if reason or (name, target, stamp) != (row.name, row.target, row.stamp) else None

    def _has_reader(self, path: Path, row: DocumentRow) -> bool:
        try:
            check_type(path)
        except UnreadableError as error:
            self.skipped.append(as_skipped(as_text(path), error))
            self.remember_refusal("new_skipped", path, row, error)
            return False
        return True

    def _refusal_version(self, path: Path, cause: Cause) -> str:
        """A refusal stands until this changes. More memory may be all that a large file needs."""
        steps = range(self._worker_bytes // _MEMORY_STEP_BYTES) if cause == "too large" else ()
        return " ".join([self._version(path.suffix, self._encoding(path)), *(f"memory{step}" for step in steps)])

    def _options(self, encoding: str | None) -> ReadOptions:
        return ReadOptions(None if encoding == "auto" else encoding, self._worker_bytes)

    def _encoding(self, path: Path) -> str | None:
        return self.roots.setting(path, "encoding") if self._has_encodings else None

    def _describe_folder(self, text: str) -> tuple[str, Path | None]:
        """How its files' names start, and where it leads if it lies behind a link. It also notes the folder's mount.

        A name runs from the outermost ingested folder on, or from its own folder for a file that was given alone.
        """
        folder = Path(text)
        real, root = folder.resolve(), self.roots.above(folder) or self._sources.own_root(folder)
        name = "".join(f"{part}/" for part in folder.relative_to(root.parent).parts)
        status = folder.stat()
        if status.st_dev not in self._mounts:
            self._mounts[status.st_dev] = as_text(next(filter(os.path.ismount, (real, *real.parents)), real.anchor))
        row = (folder, self._mounts[status.st_dev], str(status.st_ino))
        self.db.run("INSERT OR IGNORE INTO new_folders VALUES (?, ?, ?)", *row)
        return as_text(name), None if real == folder else real


class MissingFiles:
    """Judges a survey's missing documents. Afterwards `leaving` holds only what may be removed."""

    def __init__(self, survey: Survey) -> None:
        self._db, self._roots, self._survey = survey.db, survey.roots, survey
        self._is_vacant = cache(is_vacant)

    def find_moves(self, check: Check) -> dict[Path, Path | None]:
        """The places that have vanished and of whose documents half or more have turned up, each with where to.

        All of their documents are `leaving`, even if no walk was asked to cover them.
        """
        db, found, destinations = self._db, Counter[Path](), dict[Path, Path | None]()
        for _, new, row in self._survey.changes("add"):
            check()
            if old := self._twin_of(new, row.size_bytes):
                db.run("INSERT INTO twins VALUES (?, ?)", old, new)
                found[place := self._vanished(old)] += 1
                tail = old.relative_to(place).parts
                is_alike = tail and new.parts[-len(tail) :] == tail
                destinations[place] = new.parents[len(tail) - 1] if is_alike else destinations.get(place)
        moves = {place: to for place, to in destinations.items() if 2 * found[place] >= self.documents_under(place)}
        for place in moves:
            db.run(f"INSERT OR REPLACE INTO leaving SELECT source, 'moved' FROM documents WHERE {under()}", place)
        return moves

    def hold(self, is_watching: bool) -> int:
        """Takes out of `leaving` the documents that a share may have taken with it, and returns how many."""
        db, path = self._db, self._db.sources.path
        query = "SELECT source FROM leaving WHERE why = 'missing' EXCEPT SELECT old FROM twins"
        by_folder = Counter(path(source).parent for (source,) in db.run(query))
        lost = Counter[Path]()  # With those in the folders below.
        for folder, count in by_folder.items():
            lost.update(dict.fromkeys((folder, *folder.parents), count))
        query = "SELECT source, held_since FROM skipped WHERE held_since IS NOT NULL"
        now, away, doubted = time.time(), set[Path](), {path(source): since for source, since in db.run(query)}
        for folder in by_folder:
            place = self._vanished(folder) if self._is_vacant(folder) else folder
            if self._is_unmounted(folder) or (self._is_vacant(folder) and self._last_seen("mount", folder) is None):
                away.add(place)
            elif self._is_vacant(folder) and self._may_be_a_share(place, lost[place], is_watching):
                doubted.setdefault(place, now)
        for root in self._roots.settings:
            if lost[root] >= _FEWEST_IN_A_MASS_LOSS and 2 * lost[root] > self.documents_under(root):
                doubted.setdefault(root, now)
        graced = [(place, since) for place, since in sorted(doubted.items()) if now < since + GRACE_S]
        return sum(self._keep(place, since) for place, since in [*((place, None) for place in sorted(away)), *graced])

    def documents_under(self, place: Path) -> int:
        return self._db.value(f"SELECT count(*) FROM documents WHERE {under()}", place)

    def _keep(self, folder: Path, since: float | None) -> int:
        """Its missing documents stay: for `GRACE_S` from `since`, or with None until its disk is back."""
        db = self._db
        if count := db.run(f"DELETE FROM leaving WHERE why = 'missing' AND {under()}", folder).rowcount:
            why = f"for {GRACE_S // 60} minutes in case they return" if since else "while its disk is away"
            kept = f"{count} of its documents are missing, and stay in the index {why}"
            reason = f"emptied: {kept}; `ragserve ingest --force` removes them"
            self._survey.skipped.append(Skipped(as_text(folder), reason, cause="emptied"))
            db.run("INSERT INTO new_skipped VALUES (?, ?, NULL, NULL, ?, 'emptied')", folder, reason, since)
            # A stray file must not hide that it was a mount.
            db.run(f"DELETE FROM new_folders WHERE {under()}", folder)
        return count

    def _may_be_a_share(self, place: Path, lost: int, is_watching: bool) -> bool:
        """For a folder that is empty or gone. Someone who deletes one and then runs an ingest means it."""
        try:
            inode = str(place.stat().st_ino)
        except OSError:
            return is_watching or place in self._roots.settings
        return lost > 1 or inode != self._last_seen("inode", place)  # Or else its last file was deleted.

    def _last_seen(self, fact: Literal["mount", "inode"], folder: Path) -> str | None:
        """The mount point above a folder, or its inode, when it last held files. Older formats recorded neither."""
        return self._db.value(f"SELECT {fact} FROM folders WHERE source = ?", folder)

    def _is_unmounted(self, folder: Path) -> bool:
        return (mount := self._last_seen("mount", folder)) is not None and not os.path.ismount(as_path(mount))

    def _twin_of(self, path: Path, size_bytes: int) -> Path | None:
        """A document with the same bytes, whose own file is missing from a disk that is there."""
        db, alike = self._db, "SELECT source FROM documents WHERE size_bytes = ? AND source IS NOT NULL"
        query = f"{alike} AND digest = ? AND source NOT IN (SELECT old FROM twins) LIMIT {_COPIES_TRIED}"
        try:
            found = db.column(query, size_bytes, digest_of(path)) if db.value(alike, size_bytes) else []
        except OSError:  # Reading it will say why.
            return None
        copies = sorted(map(db.sources.path, found), key=lambda copy: copy.name != path.name)
        return next((copy for copy in copies if is_missing(copy) and not self._is_unmounted(copy.parent)), None)

    def _vanished(self, path: Path) -> Path:
        """The outermost place around a missing one that is missing or empty, going no higher than its root."""
        root = self._roots.above(path)
        while path != root and self._is_vacant(path.parent):
            path = path.parent
        return path
