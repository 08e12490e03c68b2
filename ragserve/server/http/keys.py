"""Keys: where they are kept, whom each stands for, and what it may read and change.

`ragserve key` changes the file of keys, and a server follows it. It holds their hashes, and never a key.
"""

import logging
import os
import secrets
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from hashlib import sha256
from pathlib import Path, PurePosixPath

import tomlkit
from aiohttp import web
from filelock import FileLock
from pydantic import BaseModel, Field

from ragserve.config import Grant, Settings, read_toml, suggestion, validated
from ragserve.errors import UsageError
from ragserve.index.sources import UPLOADS_FOLDER
from ragserve.paths import at_home
from ragserve.records import EVERYTHING, DocumentInfo, Scope, Source

log = logging.getLogger(__name__)

ALL_FOLDERS = "*"


class HashedKey(Grant):
    """A quick hash will do, since nobody can search through keys of 192 random bits."""

    sha256: str = Field(pattern=r"^[0-9a-f]{64}$")


class _Contents(BaseModel, extra="forbid"):
    """`withdrawn` names keys of the settings file, which is its owner's to edit."""

    withdrawn: list[str] = []
    keys: list[HashedKey] = []


def digest(key: str) -> str:
    return sha256(key.strip().encode(errors="surrogateescape")).hexdigest()


def read_keys(settings: Settings) -> list[HashedKey]:
    """Those in force, from the settings and from the file."""
    contents = _read(settings)
    return [
        HashedKey(name=key.name, folders=key.folders, write=key.write, sha256=digest(key.key.get_secret_value()))
        for key in settings.keys
        if key.name not in contents.withdrawn
    ] + contents.keys


def add_key(settings: Settings, grant: Grant) -> str:
    """Returns the new key, which cannot be had again."""
    with _changing(settings) as contents:
        if grant.name in ("api_key", *(key.name for key in read_keys(settings))):
            raise UsageError(f"a key is already called {grant.name}; choose another name, or remove that key first")
        key = secrets.token_hex(24)
        contents.keys.append(HashedKey(**grant.model_dump(), sha256=digest(key)))
    return key


def remove_key(settings: Settings, name: str) -> None:
    if name not in (names := [key.name for key in read_keys(settings)]):
        raise UsageError(f"no key is called {name!r}{suggestion(name, names) or '; ragserve key list shows them'}")
    with _changing(settings) as contents:
        if all(key.name != name for key in contents.keys):
            contents.withdrawn.append(name)
        contents.keys = [key for key in contents.keys if key.name != name]


def _read(settings: Settings) -> _Contents:
    values = read_toml(settings.keys_path) if os.path.lexists(settings.keys_path) else {}
    try:
        return validated(_Contents, values)
    except UsageError as error:
        raise UsageError(f"{settings.keys_path}: {error}") from None


@contextmanager
def _changing(settings: Settings) -> Iterator[_Contents]:
    """One change at a time, and a reader finds the file wholly old or wholly new."""
    path = settings.keys_path
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(f"{path}.lock"):
            yield (contents := _read(settings))
            with (draft := path.with_name(f"{path.name}.new")).open("w", encoding="utf-8") as file:
                tomlkit.dump(contents.model_dump(), file)
                file.flush()
                os.fsync(file.fileno())
            draft.chmod(0o644)  # The server may run as another user.
            draft.replace(path)
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror}; run this as its owner, or set keys_file") from error


@dataclass(frozen=True)
class Caller:
    """`upload_folders` are the folders among the uploads that it is offered, or None if it has them all.

    `aliases` are more of them that it has: its folders as they were written, where the index shows them otherwise.
    """

    name: str | None
    scope: Scope
    may_write: bool
    upload_folders: tuple[str, ...] | None
    aliases: tuple[str, ...] = ()

    def shown_path(self, source: str) -> str:
        path, hidden = Path(source), self.scope.hidden
        return next((path.relative_to(each).as_posix() for each in hidden if path.is_relative_to(each)), source)

    def shown(self, sources: Iterable[Source]) -> tuple[Source, ...]:
        shown = self.shown_path
        return tuple(replace(s, source=shown(s.source), also_in=tuple(map(shown, s.also_in))) for s in sources)

    def owns_upload(self, name: str) -> bool:
        if self.upload_folders is None:
            return True
        path = PurePosixPath(name.replace("\\", "/"))
        folders = map(PurePosixPath, self.upload_folders + self.aliases)
        return ".." not in path.parts and any(folder in path.parents for folder in folders)


CALLER = web.RequestKey("caller", Caller)
NOBODY = Caller(None, Scope(()), False, ())
OWNER = Caller(None, EVERYTHING, True, None)


class Keyring:
    """A key opens nothing until `update` has found its folders. One thread at a time updates, and any may read."""

    def __init__(self, settings: Settings) -> None:
        self._settings, self._is_locked = settings, False
        self._settled: dict[HashedKey, Caller] = {}
        self._admit(read_keys(settings))

    def caller(self, authorization: str) -> Caller | None:
        """It compares digests, so the time that it takes says nothing of any key."""
        if not self._is_locked:
            return OWNER
        scheme, _, key = authorization.partition(" ")
        return self._callers.get(digest(key)) if scheme.lower() == "bearer" else None

    def update(self, places: Callable[[], "Places"]) -> None:
        """Takes up the keys now in force. Each one's folders are settled once, so that no later file moves a fence."""
        self._is_locked |= self._settings.needs_key  # Even if the file then proves unreadable.
        self._admit(keys := read_keys(self._settings))
        if new := [key for key in keys if key not in self._settled]:
            known = places()
            for key in new:
                self._settled[key] = replace(NOBODY, name=key.name)  # So it stays, if its folders are refused.
                self._settled[key] = known.caller(key)
            self._admit(keys)

    def _admit(self, keys: Iterable[HashedKey]) -> None:
        callers = {key.sha256: self._settled.get(key, replace(NOBODY, name=key.name)) for key in keys}
        if self._settings.api_key:
            callers[digest(self._settings.api_key.get_secret_value())] = replace(OWNER, name="api_key")
        self._callers, self._is_locked = callers, self._is_locked or self._settings.needs_key


class Places:
    """The folders that the index knows. Its `roots` are those that were ingested, with which documents' paths begin."""

    def __init__(self, documents: Sequence[DocumentInfo], settings: Settings) -> None:
        self._uploads = uploads = settings.index.resolve() / UPLOADS_FOLDER
        files = [(Path(each.source), each.path.count("/")) for each in documents]
        self._known = {parent for folder in {file.parent for file, _ in files} for parent in (folder, *folder.parents)}
        self.roots = {file.parents[depth - 1] for file, depth in files if depth and uploads not in file.parents}
        for folder in sorted(at_home(each).resolve() for each in settings.docs):  # It may be empty as yet.
            if folder.is_dir() and self.roots.isdisjoint(folder.parents):
                self.roots.add(folder)

    def caller(self, key: Grant) -> Caller:
        if ALL_FOLDERS in key.folders:
            return Caller(key.name, EVERYTHING, key.write, None)
        folders, offered, aliases = list[Path](), list[str](), list[str]()
        for written in map(at_home, key.folders):
            folders += (found := self._find(key, written))
            shown = self._among_uploads(found)
            # A path that starts with an ingested folder's name stands for that folder's uploads, and no other's.
            is_free = _goes_down(written) and not (shown and any(root.name == written.parts[0] for root in self.roots))
            aliases += (as_written := [written.as_posix()] if is_free else [])
            offered += shown or as_written
        scope = Scope.of(*folders, *(self._uploads / folder for folder in offered + aliases))
        scope = replace(scope, hidden=self._above(scope))
        return Caller(key.name, scope, key.write, tuple(dict.fromkeys(offered)), tuple(aliases))

    def _find(self, key: Grant, written: Path) -> list[Path]:
        """A relative path may start at the working folder, in an ingested folder, or with such a folder's name."""
        named = [root.parent for root in (*self.roots, self._uploads) if written.parts[:1] == (root.name,)]
        inside = self.roots if _goes_down(written) else ()
        candidates = [start / written for start in (*named, *inside, Path.cwd())]
        found = [path for path in candidates if path.is_dir() or self._is_known(path)]
        if len({path.resolve() for path in found}) > 1:
            options = " or ".join(sorted({*map(str, found)}))
            raise UsageError(
                f"the folder {str(written)!r} of the key {key.name!r} could be {options}; give one of them"
            )
        if any(map(Path.is_file, candidates)) and not found:
            raise UsageError(f"{str(written)!r} of the key {key.name!r} is a file; give folders")
        if not found and not (_goes_down(written) and self._is_known(self._uploads / written)):
            log.warning("The key %r has the folder %r, which does not exist; check its path", key.name, str(written))
        return found or ([written] if written.is_absolute() else [])

    def _above(self, scope: Scope) -> tuple[Path, ...]:
        """Paths start at the name of the ingested folder, or as far above it as tells the key's folders apart."""
        folders = [Path(folder) for folder in scope.folders or ()]
        roots = [root for root in self.roots if any(root in (f, *f.parents) or f in root.parents for f in folders)]
        drives = [[root.parent for root in roots if root.anchor == anchor] for anchor in {r.anchor for r in roots}]
        return (
            self._uploads.parent,
            *(Path(os.path.commonpath(own)) for own in drives),
            *(folder.parent for folder in folders),
        )

    def _is_known(self, path: Path) -> bool:
        return any(Path(name) in self._known for name in Scope.of(path).folders or ())

    def _among_uploads(self, found: Collection[Path]) -> list[str]:
        """A folder's uploads go under its path as the index shows it, unless another root has that name too."""
        names = [Path(name) for name in Scope.of(*found).folders or ()]
        if own := [name for name in names if name.is_relative_to(self._uploads)]:
            return [own[0].relative_to(self._uploads).as_posix()]
        folders = []
        for root in sorted(self.roots):
            is_unique = sum(other.name == root.name for other in self.roots) == 1
            for name in names if is_unique else ():
                if name.is_relative_to(root) or root.is_relative_to(name):
                    folders.append(max(name, root, key=lambda path: len(path.parts)).relative_to(root.parent))
        return [folder.as_posix() for folder in folders]


def _goes_down(path: Path) -> bool:
    return bool(path.parts) and not path.is_absolute() and ".." not in path.parts
