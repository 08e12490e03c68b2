"""Finds the files under the paths that a user names."""

import errno
import os
import stat
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from operator import attrgetter
from pathlib import Path

from ragserve.documents.errors import UnreadableError, unreadable
from ragserve.documents.ignoring import Rules
from ragserve.records import Skipped

_NOT_A_FILE = "it is a pipe, socket or device; save its content to a file"
_Step = tuple[Path, Rules | None, bool]
"""A path, the rules of the folder that it was found in, and whether it is known to be a plain file."""


def walk(
    paths: Sequence[Path],
    exclude: Sequence[Path] = (),
    patterns: Mapping[Path, Sequence[str]] | None = None,
    left_out: Counter[str] | None = None,
    removed: Collection[Path] = (),
    on_folder: Callable[[Path, list[str]], None] = lambda folder, names: None,
) -> Iterator[Path | Skipped]:
    """Each file under `paths`, once, in name order, and a `Skipped` for whatever could not be looked at.

    Links are followed, but no folder is entered twice. What is hidden or `removed`, or matches a `.gitignore` or the
    `patterns` of a folder above it, is read only if `paths` names it. `left_out` counts those by reason.
    `on_folder` is told all the names in each folder that is entered. A plain file costs no system call.
    """
    counts = Counter[str]() if left_out is None else left_out
    excluded = [folder.resolve() for folder in exclude]
    entered = set(excluded)
    named = dict.fromkeys(paths, False)  # Whether each was visited: it may also lie under another.
    pending: list[_Step] = [(path, None, False) for path in reversed(paths)]
    linked: list[_Step] = []
    while pending or linked:
        # Links wait until last, so that a folder which can be reached both ways goes by its real name.
        path, rules, is_plain_file = (pending or linked).pop()
        if path in named:
            if named[path]:
                continue
            named[path] = True
        try:
            if is_plain_file or stat.S_ISREG(mode := path.stat().st_mode):
                yield path
            elif not stat.S_ISDIR(mode):
                yield UnreadableError("unknown type", _NOT_A_FILE).skipped(str(path))
            elif (real := path.resolve()) not in entered:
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
                        pending.append((child, rules, entry.is_file()))
                    elif _leads_somewhere_new(child, excluded):
                        linked.append((child, rules, False))
        except OSError as error:
            yield unreadable(error).skipped(str(path))


def describe_left_out(counts: Mapping[str, int]) -> str:
    """One line, or none if nothing was left out. A folder counts once, since it is never entered."""
    reasons = ", ".join(f"{count} {reason}" for reason, count in Counter(counts).most_common() if count)
    return f"Left out {sum(counts.values())} file(s) or folder(s): {reasons}" if reasons else ""


def _leads_somewhere_new(link: Path, excluded: Sequence[Path]) -> bool:
    """False for a link to itself, to a folder above it, or into an excluded folder."""
    try:
        target = Path(os.path.realpath(link, strict=True))
    except OSError as error:  # A broken link is reported: its disk may only be unplugged.
        return error.errno != errno.ELOOP
    return not link.parent.resolve().is_relative_to(target) and not any(map(target.is_relative_to, excluded))
