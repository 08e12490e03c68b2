"""Judges the documents whose files are missing: moved, deleted, or only out of reach.

It works on a survey's tables. Afterwards `leaving` holds only what may be removed, and `twins` says which of those
documents has turned up as which new file.
"""

import os
import time
from collections import Counter
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from sqlite3 import Connection

from ragserve.index.sources import Sources, as_path, as_text, digest_of, is_missing, under
from ragserve.ingest.roots import Roots
from ragserve.ingest.survey import Survey
from ragserve.ingest.walking import is_vacant
from ragserve.records import Skipped
from ragserve.threads import Check

GRACE_S = 300
"""How long documents stay that went as a share's would, although the file system shows no mount to be away."""
_FEWEST_IN_A_MASS_LOSS = 5
_COPIES_TRIED = 8


@dataclass(frozen=True)
class Held:
    """A folder whose missing documents stay: for `GRACE_S` from `since`, or with None until its disk is back."""

    folder: Path
    documents: int
    since: float | None

    @property
    def skipped(self) -> Skipped:
        why = f"for {GRACE_S // 60} minutes in case they return" if self.since else "while its disk is away"
        kept = f"{self.documents} of its documents are missing, and stay in the index {why}"
        return Skipped(
            as_text(self.folder), f"emptied: {kept}; `ragserve ingest --force` removes them", cause="emptied"
        )


class MissingFiles:
    def __init__(self, db: Connection, sources: Sources, roots: Roots, survey: Survey) -> None:
        self._db, self._sources, self._roots, self._survey = db, sources, roots, survey
        self._is_vacant = cache(is_vacant)

    def find_moves(self, check: Check) -> dict[Path, Path | None]:
        """The places that have vanished and of whose documents half or more have turned up, each with where to.

        All of their documents are `leaving`, even if no walk was asked to cover them.
        """
        found = Counter[Path]()
        destinations: dict[Path, Path | None] = {}
        has_size = cache(
            lambda size: self._db.execute("SELECT 1 FROM documents WHERE size_bytes = ?", (size,)).fetchone()
        )
        for new in self._survey.changes("add"):
            check()
            if has_size(new.size_bytes) and (old := self._twin_of(new.path, new.size_bytes)):
                self._db.execute("INSERT INTO twins VALUES (?, ?)", (self._sources.stored(old), new.place.source))
                found[place := self._vanished(old)] += 1
                tail = old.relative_to(place).parts
                is_alike = tail and new.path.parts[-len(tail) :] == tail
                destinations[place] = new.path.parents[len(tail) - 1] if is_alike else destinations.get(place)
        moves = {
            place: destinations[place] for place, count in found.items() if 2 * count >= self.documents_under(place)
        }
        query = f"INSERT OR REPLACE INTO leaving SELECT source, 'moved' FROM documents WHERE {under()}"
        self._db.executemany(query, zip(map(self._sources.stored, moves)))
        return moves

    def hold(self, is_watching: bool) -> list[Held]:
        """Takes out of `leaving` the documents that a share may have taken with it."""
        query = "SELECT source FROM leaving WHERE why = 'missing' EXCEPT SELECT old FROM twins"
        by_folder = Counter(self._sources.path(row[0]).parent for row in self._db.execute(query))
        lost = Counter[Path]()  # With those in the folders below.
        for folder, count in by_folder.items():
            lost.update(dict.fromkeys((folder, *folder.parents), count))
        query = "SELECT source, held_since FROM skipped WHERE held_since IS NOT NULL"
        doubted = {self._sources.path(source): since for source, since in self._db.execute(query)}
        now, away = time.time(), set[Path]()
        for folder in by_folder:
            place = self._vanished(folder) if self._is_vacant(folder) else folder
            if self._is_unmounted(folder) or (self._is_vacant(folder) and self._last_seen(folder) is None):
                away.add(place)
            elif self._is_vacant(folder) and self._may_be_a_share(place, lost[place], is_watching):
                doubted.setdefault(place, now)
        for root in self._roots.settings:
            if lost[root] >= _FEWEST_IN_A_MASS_LOSS and 2 * lost[root] > self.documents_under(root):
                doubted.setdefault(root, now)
        graced = {place: since for place, since in sorted(doubted.items()) if now < since + GRACE_S}
        held, keep = [], f"DELETE FROM leaving WHERE why = 'missing' AND {under()}"
        for place, since in [*dict.fromkeys(sorted(away)).items(), *graced.items()]:
            if count := self._db.execute(keep, (self._sources.stored(place),)).rowcount:
                held.append(Held(place, count, since))
        return held

    def remember(self, held: list[Held]) -> None:
        """Records what is held, and the mount of each folder in which files were seen. For the writer only."""
        for each in held:
            row = (self._sources.stored(each.folder), each.skipped.reason, each.since)
            self._db.execute("INSERT OR REPLACE INTO skipped VALUES (?, ?, NULL, NULL, ?, 'emptied')", row)
            # A stray file must not hide that it was a mount.
            self._db.execute(f"DELETE FROM seen_folders WHERE {under()}", row[:1])
        below = "documents.source > folders.source || ?1 AND documents.source < folders.source || char(unicode(?1) + 1)"
        self._db.execute(f"DELETE FROM folders WHERE NOT EXISTS (SELECT 1 FROM documents WHERE {below})", (os.sep,))
        self._db.execute("INSERT OR REPLACE INTO folders SELECT * FROM seen_folders")

    def _may_be_a_share(self, place: Path, lost: int, is_watching: bool) -> bool:
        """For a folder that is empty or gone. Someone who deletes one and then runs an ingest means it."""
        try:
            inode = str(place.stat().st_ino)
        except OSError:
            return is_watching or place in self._roots.settings
        return lost > 1 or inode != (self._last_seen(place) or ("", ""))[1]  # Or else its last file was deleted.

    def _last_seen(self, folder: Path) -> tuple[str, str] | None:
        """The mount point above a folder, and its inode, when it last held files. Older formats recorded neither."""
        query = "SELECT mount, inode FROM folders WHERE source = ?"
        return self._db.execute(query, (self._sources.stored(folder),)).fetchone()

    def _is_unmounted(self, folder: Path) -> bool:
        return (seen := self._last_seen(folder)) is not None and not os.path.ismount(as_path(seen[0]))

    def _twin_of(self, path: Path, size_bytes: int) -> Path | None:
        """A document with the same bytes, whose own file is missing from a disk that is there."""
        query = f"""SELECT source FROM documents WHERE size_bytes = ? AND digest = ? AND source IS NOT NULL
                    AND source NOT IN (SELECT old FROM twins) LIMIT {_COPIES_TRIED}"""
        try:
            copies = [self._sources.path(row[0]) for row in self._db.execute(query, (size_bytes, digest_of(path)))]
        except OSError:  # Reading it will say why.
            return None
        copies.sort(key=lambda copy: copy.name != path.name)
        return next((copy for copy in copies if is_missing(copy) and not self._is_unmounted(copy.parent)), None)

    def _vanished(self, path: Path) -> Path:
        """The outermost place around a missing one that is missing or empty, going no higher than its root."""
        root = self._roots.above(path)
        while path != root and self._is_vacant(path.parent):
            path = path.parent
        return path

    def documents_under(self, place: Path) -> int:
        query = f"SELECT count(*) FROM documents WHERE {under()}"
        return self._db.execute(query, (self._sources.stored(place),)).fetchone()[0]
