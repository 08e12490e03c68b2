"""Finds the files under the paths that a user names, but for hidden ones and those that patterns leave out."""

import errno
import os
import stat
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import suppress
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

# Dot files, Office's lock files, and what macOS, Windows, Linux and Python leave beside documents.
_HIDDEN_PREFIXES = (".", "~$")
_HIDDEN_NAMES = {"__macosx", "__pycache__", "$recycle.bin", "desktop.ini", "thumbs.db", "lost+found"}

_Rules = tuple[tuple[str, Path, GitIgnoreSpec], ...]
"""The lists of patterns in force in a folder, the innermost first, each with its reason and where it starts from."""
_Step = tuple[Path, _Rules | None, bool, set[Path]]
"""A path, the rules of its folder, whether it is known to be a plain file, and the folders entered on its way in."""
_EXCLUDED, _IGNORED = "matched by exclude", "listed in .gitignore"


def walk(
    paths: Sequence[Path],
    index_folder: Path,
    patterns: Mapping[Path, Sequence[str]],
    removed: Collection[Path],
    left_out: Counter[str],
    on_folder: Callable[[Path, list[str]], None],
) -> Iterator[Path | Skipped]:
    """Each file under `paths`, once, in name order, and a `Skipped` for whatever could not be looked at.

    A folder elsewhere is entered through each link to it, since each may lie among another key's folders, and only
    once through each. What is hidden or `removed`, or matches a `.gitignore` or the `patterns` of a folder above it,
    is read only if `paths` names it. `left_out` counts those by reason.
    `on_folder` is told all the names in each folder that is entered. A plain file costs no system call.
    """
    by_own_name = {index_folder}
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
                yield as_skipped(str(path), UnreadableError("unknown type", _NOT_A_FILE))
            elif (real := path.resolve()) not in entered and real not in by_own_name:
                entered.add(real)
                with os.scandir(path) as listing:
                    entries = sorted(listing, key=attrgetter("name"), reverse=True)
                on_folder(path, [entry.name for entry in entries])
                rules = _own_rules(path, patterns) + (_rules_above(path, patterns) if rules is None else rules)
                for entry in entries:
                    child, is_link = path / entry.name, entry.is_symlink()
                    is_folder = os.path.isdir(child) if is_link else entry.is_dir()  # noqa: PTH112 (it never raises)
                    if reason := "removed earlier" if child in removed else _reason_against(child, is_folder, rules):
                        left_out[reason] += child not in named and child != index_folder
                    elif not is_link:
                        pending.append((child, rules, entry.is_file(), entered))
                    elif _leads_somewhere_new(child, index_folder):
                        linked.append((child, rules, False, set() if entered is by_own_name else entered))
        except OSError as error:
            yield as_skipped(str(path), unreadable(error))


def is_vacant(folder: Path) -> bool:
    """Whether it is missing or shows no files, as a mount point does while its disk is away."""
    try:
        with os.scandir(folder) as entries:
            return all(is_hidden(entry.name) for entry in entries)
    except OSError:
        return is_missing(folder)


def _leads_somewhere_new(link: Path, index_folder: Path) -> bool:
    """False for a link to itself, to a folder above it, or into the index."""
    try:
        target = Path(os.path.realpath(link, strict=True))
    except OSError as error:  # A broken link is reported: its disk may only be unplugged.
        return error.errno != errno.ELOOP
    return not link.parent.resolve().is_relative_to(target) and not target.is_relative_to(index_folder)


def is_hidden(name: str) -> bool:
    return name.startswith(_HIDDEN_PREFIXES) or name.lower() in _HIDDEN_NAMES


def _rules_above(folder: Path, patterns: Mapping[Path, Sequence[str]]) -> _Rules:
    """What a walk from the outermost ingested folder would bring here, unless it would never arrive."""
    rules: _Rules = ()
    for outer, inner in pairwise(dropwhile(lambda step: step not in patterns, [*reversed(folder.parents), folder])):
        rules = _own_rules(outer, patterns) + rules
        if _reason_against(inner, True, rules):
            rules = ()
    return rules


def _own_rules(folder: Path, patterns: Mapping[Path, Sequence[str]]) -> _Rules:
    lists = {_EXCLUDED: patterns.get(folder, ())}
    if bad := [pattern for pattern in lists[_EXCLUDED] if not _is_valid(pattern)]:
        raise UsageError(f"exclude: {bad[0]!r} is not a pattern; write it as in a .gitignore, such as 'drafts/'")
    if (listing := folder / ".gitignore").is_file():
        with suppress(OSError, UnreadableError), open_text(listing, warn=lambda _: None) as file:
            lists[_IGNORED] = list(filter(_is_valid, file.read().splitlines()))  # Git passes over bad lines too.
    return tuple((reason, folder, GitIgnoreSpec.from_lines(lines)) for reason, lines in lists.items() if lines)


def _reason_against(path: Path, is_folder: bool, rules: _Rules) -> str | None:
    """Why it is left out, if it is. Of each kind of list, the innermost that speaks of it decides."""
    if is_hidden(path.name):
        return "hidden"
    verdicts: dict[str, bool | None] = {_EXCLUDED: None, _IGNORED: None}
    for reason, folder, spec in rules:
        if verdicts[reason] is None:
            verdicts[reason] = spec.check_file("/".join(path.parts[len(folder.parts) :]) + "/" * is_folder).include
    return _EXCLUDED if verdicts[_EXCLUDED] else _IGNORED if verdicts[_IGNORED] else None


def _is_valid(pattern: str) -> bool:
    try:
        GitIgnoreSpec.from_lines([pattern])
    except ValueError:
        return False
    return True


def as_skipped(source: str, error: UnreadableError) -> Skipped:
    return Skipped(source, str(error), cause=error.cause)
