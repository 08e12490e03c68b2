"""What the index remembers of its user's choices: the paths that were named, their settings, and what was removed."""

import json
from collections.abc import Container, Mapping
from pathlib import Path
from sqlite3 import Connection
from typing import Any

from ragserve.index.database import get_meta, set_meta
from ragserve.index.sources import Sources


class Roots:
    """A copy in memory, which `save` writes back. A root is a folder or a file that was named to `ingest`.

    `unfinished` are the folders whose first run has not ended, which answers warn of.
    """

    def __init__(self, db: Connection, sources: Sources) -> None:
        self._sources = sources
        self.settings: dict[Path, dict[str, Any]] = {
            sources.path(source): json.loads(settings) for source, settings in db.execute("SELECT * FROM roots")
        }
        self.removed = {sources.path(row[0]) for row in db.execute("SELECT source FROM removed")}
        self.unfinished = set(map(sources.path, json.loads(get_meta(db, "unfinished_ingest") or "[]")))

    def remember(self, path: Path, given: Mapping[str, Any]) -> None:
        if self.above(path) is None and path.is_dir():
            self.unfinished.add(path)
        self.settings[path] = {**self.settings.get(path, {}), **given}
        self.removed.discard(path)

    def forget(self, place: Path) -> None:
        """Drops all that is known of `place` and what lies below it."""
        self.settings = {path: own for path, own in self.settings.items() if not path.is_relative_to(place)}
        self.removed = {path for path in self.removed if not path.is_relative_to(place)}
        self.finish(place)

    def finish(self, place: Path) -> None:
        """A run has read all that lies at or below `place`."""
        self.unfinished = {path for path in self.unfinished if not path.is_relative_to(place)}

    def follow(self, old: Path, new: Path) -> None:
        """Carries what is known of a folder over to where it was moved. What was said of the new place wins."""
        for path, own in list(self.settings.items()):
            if path.is_relative_to(old):
                moved = new / path.relative_to(old)
                self.settings[moved] = own | self.settings.get(moved, {})
        self.removed |= {new / path.relative_to(old) for path in self.removed if path.is_relative_to(old)}

    def outermost(self) -> list[Path]:
        return sorted(path for path in self.settings if not self.holder(path, self.settings))

    def holder(self, path: Path, folders: Container[Path]) -> Path | None:
        """The nearest of these folders from which a walk could come to `path`."""
        return next((folder for folder in self._sources.folders_above(path) if folder in folders), None)

    def above(self, folder: Path) -> Path | None:
        """The outermost root that is this folder or holds it."""
        steps = (folder, *self._sources.folders_above(folder))
        return next((step for step in reversed(steps) if step in self.settings), None)

    def setting(self, path: Path, name: str) -> Any:
        """As the nearest root gives it."""
        given = (self.settings.get(step, {}) for step in (path, *self._sources.folders_above(path)))
        return next((own[name] for own in given if name in own), None)

    def is_removed(self, path: Path) -> bool:
        return path not in self.settings and (path in self.removed or bool(self.holder(path, self.removed)))

    def save(self, db: Connection) -> None:
        stored = self._sources.stored
        db.execute("DELETE FROM roots")
        db.execute("DELETE FROM removed")
        rows = ((stored(path), json.dumps(own)) for path, own in self.settings.items())
        db.executemany("INSERT OR IGNORE INTO roots VALUES (?, ?)", rows)
        db.executemany("INSERT OR IGNORE INTO removed VALUES (?)", zip(map(stored, self.removed)))
        set_meta(db, "unfinished_ingest", json.dumps(sorted(map(stored, self.unfinished))) if self.unfinished else 0)
