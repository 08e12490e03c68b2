"""Decides what a walk leaves out: hidden names, what `.gitignore` files list, and the patterns of `exclude`."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import dropwhile, pairwise
from pathlib import Path
from typing import TYPE_CHECKING

from ragserve.documents.errors import UnreadableError
from ragserve.documents.text.decoding import open_text
from ragserve.errors import UsageError

if TYPE_CHECKING:
    from pathspec import GitIgnoreSpec

# Dot files, Office's lock files, and what macOS, Windows, Linux and Python leave beside documents.
_HIDDEN_PREFIXES = (".", "~$")
_HIDDEN_NAMES = {"__macosx", "__pycache__", "$recycle.bin", "desktop.ini", "thumbs.db", "lost+found"}


Lists = tuple[tuple[Path, "GitIgnoreSpec"], ...]
"""Lists of patterns, each with the folder that it starts from. The innermost comes first."""


def is_hidden(name: str) -> bool:
    return name.startswith(_HIDDEN_PREFIXES) or name.lower() in _HIDDEN_NAMES


@dataclass(frozen=True)
class Rules:
    """Those in force in one folder. `patterns` holds the `exclude` of each folder that has been ingested."""

    patterns: Mapping[Path, Sequence[str]]
    excluded: Lists = ()
    ignored: Lists = ()

    @staticmethod
    def above(folder: Path, patterns: Mapping[Path, Sequence[str]]) -> "Rules":
        """What a walk from the outermost ingested folder would bring here, unless it would never arrive."""
        rules = Rules(patterns)
        way = dropwhile(lambda step: step not in patterns, [*reversed(folder.parents), folder])
        for outer, inner in pairwise(way):
            rules = rules.entering(outer)
            if rules.reason_to_leave_out(inner, is_folder=True):
                rules = Rules(patterns)
        return rules

    def entering(self, folder: Path) -> "Rules":
        rules = self
        if patterns := self.patterns.get(folder):
            if bad := [pattern for pattern in patterns if not _is_valid(pattern)]:
                raise UsageError(
                    f"exclude: {bad[0]!r} is not a pattern; write it as in a .gitignore, such as 'drafts/'"
                )
            rules = replace(rules, excluded=((folder, _compiled(patterns)), *rules.excluded))
        listing = folder / ".gitignore"
        if listing.is_file():
            with suppress(OSError, UnreadableError), open_text(listing, warn=lambda _: None) as file:
                listed = _compiled(filter(_is_valid, file.read().splitlines()))  # Git passes over bad lines too.
                rules = replace(rules, ignored=((folder, listed), *rules.ignored))
        return rules

    def reason_to_leave_out(self, path: Path, is_folder: bool) -> str | None:
        if is_hidden(path.name):
            return "hidden"
        if _matches(self.excluded, path, is_folder):
            return "matched by exclude"
        return "listed in .gitignore" if _matches(self.ignored, path, is_folder) else None


def _matches(lists: Lists, path: Path, is_folder: bool) -> bool:
    for folder, patterns in lists:
        verdict = patterns.check_file("/".join(path.parts[len(folder.parts) :]) + "/" * is_folder).include
        if verdict is not None:
            return verdict
    return False


def _compiled(patterns: Iterable[str]) -> "GitIgnoreSpec":
    from pathspec import GitIgnoreSpec

    return GitIgnoreSpec.from_lines(patterns)


def _is_valid(pattern: str) -> bool:
    try:
        _compiled([pattern])
    except ValueError:
        return False
    return True
