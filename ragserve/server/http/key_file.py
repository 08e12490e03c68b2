"""The file of keys that `ragserve key` changes and a server follows. It holds their hashes, and never a key."""

import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from hashlib import sha256

import tomli_w
from filelock import FileLock
from pydantic import BaseModel, ConfigDict, Field

from ragserve.config import Grant, Settings, read_toml, suggestion, validated
from ragserve.errors import UsageError


class HashedKey(Grant):
    """A quick hash will do, since nobody can search through keys of 192 random bits."""

    sha256: str = Field(pattern=r"^[0-9a-f]{64}$")


class _Contents(BaseModel):
    """`withdrawn` names keys of the settings file, which is its owner's to edit."""

    model_config = ConfigDict(extra="forbid")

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
            with (draft := path.with_name(f"{path.name}.new")).open("wb") as file:
                tomli_w.dump(contents.model_dump(), file)
                file.flush()
                os.fsync(file.fileno())
            draft.chmod(0o644)  # The server may run as another user.
            draft.replace(path)
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror}; run this as its owner, or set keys_file") from error
