"""Finds the files under the paths that a user names, but for hidden ones and those that patterns leave out."""

import errno
import os
import stat
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import dropwhile, pairwise
from operator import attrgetter
from pathlib import Path

from pathspec import GitIgnoreSpec

from ragserve.documents.limits import UnreadableError, unreadable
from ragserve.documents.text.plain import open_text
from ragserve.errors import UsageError
from ragserve.index.sources import is_missing
from ragserve.records import Skipped

_NOT_A_FILE = "it is a pipe, socket or device; save its content to a file"
_Step = tuple[Path, "Rules | None", bool, set[Path]]
"""A path, the rules of its folder, whether it is known to be a plain file, and the folders entered on its way in."""

# Dot files, Office's lock files, and what macOS, Windows, Linux and Python leave beside documents.
_HIDDEN_PREFIXES = (".", "~$")
_HIDDEN_NAMES = {"__macosx", "__pycache__", "$recycle.bin", "desktop.ini", "thumbs.db", "lost+found"}


Lists = tuple[tuple[Path, GitIgnoreSpec], ...]
"""Lists of patterns, each with the folder that it starts from. The innermost comes first."""


def walk(
    paths: Sequence[Path],
    exclude: Sequence[Path] = (),
    patterns: Mapping[Path, Sequence[str]] | None = None,
    left_out: Counter[str] | None = None,
    removed: Collection[Path] = (),
    on_folder: Callable[[Path, list[str]], None] = lambda folder, names: None,
) -> Iterator[Path | Skipped]:
    """Each file under `paths`, once, in name order, and a `Skipped` for whatever could not be looked at.

    A folder elsewhere is entered through each link to it, since each may lie among another key's folders, and only
    once through each. What is hidden or `removed`, or matches a `.gitignore` or the `patterns` of a folder above it,
    is read only if `paths` names it. `left_out` counts those by reason.
    `on_folder` is told all the names in each folder that is entered. A plain file costs no system call.
    """
    counts = Counter[str]() if left_out is None else left_out
    excluded = [folder.resolve() for folder in exclude]
    by_own_name = set(excluded)
    named = dict.fromkeys(paths, False)  # Whether each was visited: it may also lie under another.
    pending: list[_Step] = [(path, None, False, by_own_name) for path in reversed(paths)]
    linked: list[_Step] = []
    while pending or linked:
        # Links wait until last, so that a folder which can be reached both ways goes by its real name.
        path, rules, is_plain_file, entered = (pending or linked).pop()
        if path in named:
            if named[path]:
                continue
            named[path] = True
        try:
            if is_plain_file or stat.S_ISREG(mode := path.stat().st_mode):
                yield path
            elif not stat.S_ISDIR(mode):
                yield UnreadableError("unknown type", _NOT_A_FILE).skipped(str(path))
            elif (real := path.resolve()) not in entered and real not in by_own_name:
                entered.add(real)
                with os.scandir(path) as listing:
                    entries = sorted(listing, key=attrgetter("name"), reverse=True)
                on_folder(path, [entry.name for entry in entries])
                rules = (rules or Rules.above(path, patterns or {})).entering(path)
                for entry in entries:
                    child, is_link = path / entry.name, entry.is_symlink()
                    is_folder = os.path.isdir(child) if is_link else entry.is_dir()  # noqa: PTH112 (it never raises)
                    if reason := "removed earlier" if child in removed else rules.reason_to_leave_out(child, is_folder):
                        counts[reason] += child not in named and child not in excluded
                    elif not is_link:
                        pending.append((child, rules, entry.is_file(), entered))
                    elif _leads_somewhere_new(child, excluded):
                        linked.append((child, rules, False, set() if entered is by_own_name else entered))
        except OSError as error:
            yield unreadable(error).skipped(str(path))


def is_vacant(folder: Path) -> bool:
    """Whether it is missing or shows no files, as a mount point does while its disk is away."""
    try:
        with os.scandir(folder) as entries:
            return all(is_hidden(entry.name) for entry in entries)
    except OSError:
        return is_missing(folder)


def _leads_somewhere_new(link: Path, excluded: Sequence[Path]) -> bool:
    """False for a link to itself, to a folder above it, or into an excluded folder."""
    try:
        target = Path(os.path.realpath(link, strict=True))
    except OSError as error:  # A broken link is reported: its disk may only be unplugged.
        return error.errno != errno.ELOOP
    return not link.parent.resolve().is_relative_to(target) and not any(map(target.is_relative_to, excluded))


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
            rules = replace(rules, excluded=((folder, GitIgnoreSpec.from_lines(patterns)), *rules.excluded))
        listing = folder / ".gitignore"
        if listing.is_file():
            with suppress(OSError, UnreadableError), open_text(listing, warn=lambda _: None) as file:
                lines = filter(_is_valid, file.read().splitlines())  # Git passes over bad lines too.
                rules = replace(rules, ignored=((folder, GitIgnoreSpec.from_lines(lines)), *rules.ignored))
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


def _is_valid(pattern: str) -> bool:
    try:
        GitIgnoreSpec.from_lines([pattern])
    except ValueError:
        return False
    return True
