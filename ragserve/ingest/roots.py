"""What the index remembers of its user's choices: the paths that were named, their settings, and what was removed."""

import json
import os
from collections.abc import Container, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from ragserve.index.database import Database


@dataclass(frozen=True)
class SyncOptions:
    """`exclude` and `encoding` replace what the index remembers for the paths, unless they are None.

    `restore` says which of the paths that `remove` dropped come back: all that the run reaches, only those that it
    names, or none. `force` trusts no stamp or earlier refusal, and removes what is missing however much that is.
    """

    exclude: Sequence[str] | None = None
    encoding: str | None = None
    force: bool = False
    restore: Literal["all", "named", "none"] = "all"


class Roots:
    """A copy in memory, which `save` writes back. A root is a folder or a file that was named to `ingest`.

    `unfinished` are the folders whose first run has not ended, which answers warn of.
    """

    def __init__(self, db: Database) -> None:
        self._db, self._folders_above, path = db, db.sources.folders_above, db.sources.path
        self.settings = {path(source): json.loads(settings) for source, settings in db.run("SELECT * FROM roots")}
        self.removed = set(map(path, db.column("SELECT source FROM removed")))
        self.unfinished = set(map(path, json.loads(db.meta("unfinished_ingest") or "[]")))

    def remember(self, paths: Sequence[Path], options: SyncOptions) -> None:
        given = {name: value for name in ("exclude", "encoding") if (value := getattr(options, name)) is not None}
        for path in filter(os.path.lexists, paths):
            is_folder = os.path.isdir(path)  # noqa: PTH112 (it never raises)
            if is_folder and self.above(path) is None:
                self.unfinished.add(path)
            if is_folder or options.restore != "none":  # A file that a watcher passes on was not named by the user.
                self.settings[path] = self.settings.get(path, {}) | given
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
        return next((folder for folder in self._folders_above(path) if folder in folders), None)

    def above(self, folder: Path) -> Path | None:
        """The outermost root that is this folder or holds it."""
        steps = (folder, *self._folders_above(folder))
        return next((step for step in reversed(steps) if step in self.settings), None)

    def setting(self, path: Path, name: str) -> Any:
        """As the nearest root gives it."""
        given = (self.settings.get(step, {}) for step in (path, *self._folders_above(path)))
        return next((own[name] for own in given if name in own), None)

    def is_removed(self, path: Path) -> bool:
        return path not in self.settings and (path in self.removed or bool(self.holder(path, self.removed)))

    def save(self) -> None:
        db, stored = self._db, self._db.sources.stored
        db.run("DELETE FROM roots")
        db.run("DELETE FROM removed")
        rows = ((stored(path), json.dumps(own)) for path, own in self.settings.items())
        db.executemany("INSERT OR IGNORE INTO roots VALUES (?, ?)", rows)
        db.executemany("INSERT OR IGNORE INTO removed VALUES (?)", zip(map(stored, self.removed)))
        db.set_meta("unfinished_ingest", json.dumps(sorted(map(stored, self.unfinished))) if self.unfinished else 0)
