"""How files are named in the index, which of them a path or a glob selects, and what is on disk."""

import hashlib
import os
import re
from collections.abc import Sequence
from pathlib import Path

from ragserve.paths import at_home

UPLOADS_FOLDER = "uploads"
_ESCAPED_BYTE = re.compile(r"\\u(dc[89a-f][0-9a-f])")


def under(column: str = "source", parameter: int = 1) -> str:
    """An SQL condition for a stored path that is this parameter, or lies below it."""
    folder, after = f"rtrim(?{parameter}, '{os.sep}')", chr(ord(os.sep) + 1)
    return f"({column} = ?{parameter} OR {column} > {folder} || '{os.sep}' AND {column} < {folder} || '{after}')"


class Sources:
    """A source is an absolute path. One inside the index's folder is stored relative to it, and so moves with it."""

    def __init__(self, index_folder: Path) -> None:
        self.folder = index_folder
        self._prefix = as_text(index_folder).rstrip(os.sep) + os.sep

    def stored(self, path: Path | str) -> str:
        return as_text(path).removeprefix(self._prefix)

    def shown(self, stored: str) -> str:
        return os.path.join(self._prefix, stored)  # noqa: PTH118 (called for each of a million rows)

    def path(self, stored: str) -> Path:
        return as_path(self.shown(stored))

    def folders_above(self, path: Path) -> Sequence[Path]:
        """The nearest first. No walk enters the index's folder, so they end short of it."""
        is_inside = path != self.folder and path.is_relative_to(self.folder)
        return path.parents[: len(path.parts) - len(self.folder.parts) - 1] if is_inside else path.parents

    def own_root(self, folder: Path) -> Path:
        """Where the name of a file in this folder starts, if no ingested folder holds it."""
        uploads = self.folder / UPLOADS_FOLDER
        return uploads if folder.is_relative_to(uploads) else folder

    def as_shown(self, hidden: Sequence[Path]) -> tuple[str, tuple[str, ...]]:
        """SQL, with its parameters, for a `source` in full, or from the first of the `hidden` folders that holds it."""
        if not hidden:
            is_absolute = "source GLOB '/*' OR source GLOB '?:*' OR source GLOB '\\*'"
            return f"CASE WHEN {is_absolute} THEN source ELSE ? || source END", (self._prefix,)
        prefixes = tuple(as_text(folder).rstrip(os.sep) + os.sep for folder in hidden)
        cases = (f"WHEN substr(source, 1, {len(each)}) = ? THEN substr(source, {len(each) + 1})" for each in prefixes)
        return f"CASE {' '.join(cases)} ELSE source END", prefixes

    def matching(self, patterns: Sequence[str], hidden: Sequence[Path]) -> tuple[str, tuple[str, ...]]:
        """An SQL condition for a `source` whose shown path, a tail of it, or a folder on it matches any glob."""
        shown, parameters = self.as_shown(hidden)
        path = f"'/' || ltrim(replace({shown}, '{os.sep}', '/'), '/') || '/'"
        globs = dict.fromkeys(glob for pattern in patterns for glob in _globs(pattern if hidden else at_home(pattern)))
        tests = ", ".join(["path GLOB ?"] * len(globs))  # A chain of ORs would be too deep for SQLite.
        return f"(SELECT 1 IN ({tests}) FROM (SELECT {path} AS path))", (*globs, *parameters)


def _globs(given: Path | str) -> list[str]:
    """In SQLite's syntax. There are two, since brackets may also be part of a name."""
    pattern = as_text(given).replace(os.sep, "/").removeprefix("./")
    anchor, pattern = "" if pattern.startswith("/") else "*/", pattern.rstrip("/").replace("**/", "*")
    return [f"{anchor}{glob}/*" for glob in (pattern.replace("[!", "[^"), pattern.replace("[", "[[]"))]


def resolved(path: Path) -> Path:
    """One spelling for a path, whether or not it exists. A link to a file keeps its own name, as a walk finds it."""
    path = at_home(path)
    return path.resolve() if path.is_dir() else path.parent.resolve() / path.name


def as_text(path: Path | str) -> str:
    """Bytes of a name that are not UTF-8 become escapes, which SQLite and JSON can hold."""
    return os.fspath(path).encode("utf-8", "backslashreplace").decode()


def as_path(text: str) -> Path:
    """Undoes `as_text`."""
    return Path(_ESCAPED_BYTE.sub(lambda byte: chr(int(byte[1], 16)), text))


def digest_of(path: Path) -> bytes:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").digest()


def is_missing(path: Path) -> bool:
    """False for a path that may only be off limits."""
    try:
        path.stat()
    except OSError as error:
        return isinstance(error, FileNotFoundError | NotADirectoryError)
    return False
