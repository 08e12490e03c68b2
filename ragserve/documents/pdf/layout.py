"""Puts a page's fragments in reading order: down each column of text, and across each row of a table."""

import re
from collections.abc import Iterator, Sequence
from itertools import pairwise

from ragserve.documents.pdf.geometry import (
    Band,
    Box,
    Fragment,
    Grid,
    as_line,
    bands,
    gap_between,
    is_right_to_left,
    is_unspaced,
)
from ragserve.documents.pdf.grids import Span, aligned_table, merged
from ragserve.documents.pdf.prose import SENTENCE_END, Speller

Column = list[Fragment]
"""Lines that are read one after another."""

# In font sizes.
_MIN_GUTTER = 0.3
_MIN_COLUMN = 8
_BREAK = 2.5
_BULLETS = tuple("•◦▪●")
_MAX_DEPTH = 12
_MAX_GROUP_LINES = 300
_PUNCTUATION = re.compile(r"[.,;!?。，、،](\s|$)|[。，、]")


def arrange(
    fragments: Sequence[Fragment], rules: Sequence[Box], speller: Speller, depth: int = 0
) -> Iterator[Column | Grid]:
    lines = bands(fragments)
    done = index = 0
    while index < len(lines):
        for ends_at_gap in (False, True):  # Columns may well have a gap at the same height, where a table would end.
            end, gutters = _group(lines, index, ends_at_gap)
            gutter = next(_column_gutters(lines[index:end], gutters), None) if depth < _MAX_DEPTH else None
            if gutter is not None or not gutters:
                break
        if gutter is not None:
            while index > done and _belongs_above(lines[index - 1], lines[index], gutter):
                index -= 1
            yield from _plain(lines[done:index])
            inside = [one for band in lines[index:end] for one in band]
            sides = [[one for one in inside if one.left < gutter], [one for one in inside if one.left >= gutter]]
            for side in sides[::-1] if is_right_to_left("".join(one.text for one in inside)) else sides:
                yield from arrange(side, rules, speller, depth + 1)
            done = index = end
        elif gutters and (found := aligned_table(lines, range(index, end), done, rules, speller)):
            yield from _plain(lines[done : found[1].start])
            yield found[0]
            done = index = found[1].stop
        else:
            index += max(1, (end - index) // 8 * (len(lines[index]) > 1))
    yield from _plain(lines[done:])


def _plain(lines: Sequence[Band]) -> Iterator[Column | Grid]:
    column: Column = []
    for band in lines:
        grids = [one.grid for one in band if one.grid]
        column += map(as_line, bands(one for one in band if not one.grid)) if grids else [as_line(band)]
        if grids:
            yield from [column] * bool(column)
            yield from grids
            column = []
    yield from [column] * bool(column)


def _group(lines: Sequence[Band], start: int, ends_at_gap: bool) -> tuple[int, list[Span]]:
    """Where the run of lines ends that leaves the same upright strips of the page empty, and those strips."""
    seed = list(lines[start])
    if start + 1 < len(lines) and gap_between(seed, lines[start + 1]) < 0:  # Columns whose lines are out of step.
        seed += lines[start + 1]
    size = min(one.size for one in seed)
    filled = merged((one.left, one.right) for one in seed)
    gutters = [(left[1], right[0]) for left, right in pairwise(filled) if right[0] - left[1] >= _MIN_GUTTER * size]
    end, last_gap = start + 1, 0.7 * _BREAK * size
    while gutters and end < min(len(lines), start + _MAX_GROUP_LINES):
        gap = gap_between(lines[end - 1], lines[end])
        narrowed = _narrowed(gutters, lines[end], _MIN_GUTTER * size)
        if not narrowed or (ends_at_gap and gap > max(_BREAK * size, 2 * last_gap)):
            break
        gutters, end, last_gap = narrowed, end + 1, gap
    return end, gutters


def _narrowed(gutters: Sequence[Span], band: Band, min_width: float) -> list[Span]:
    free = []
    for start, end in gutters:
        for one in band:
            if one.left < end and one.right > start:
                free.append((start, one.left))
                start = one.right
        free.append((start, end))
    return [(start, end) for start, end in free if end - start >= min_width]


def _belongs_above(band: Band, below: Band, gutter: float) -> bool:
    return gap_between(band, below) < _BREAK * band[0].size and not any(one.left < gutter < one.right for one in band)


def _column_gutters(group: Sequence[Band], gutters: Sequence[Span]) -> Iterator[float]:
    """The gutters that part columns of running text, and not the columns of a table."""
    inside = [one for band in group for one in band] if gutters else []
    edges = [-float("inf"), *((start + end) / 2 for start, end in gutters), float("inf")]
    strips = [[one for one in inside if start <= one.left < end] for start, end in pairwise(edges)]
    for gutter, (left, right) in zip(edges[1:], pairwise(strips), strict=False):
        if not (left and right):
            continue
        sides = [one.left < gutter for one in sorted(left + right, key=lambda one: one.order)]
        switches = sum(before != after for before, after in pairwise(sides))
        flowing = _flows(left) + _flows(right)
        shared_lines = len({round(one.bottom) for one in left} & {round(one.bottom) for one in right})
        is_ragged = 2 * shared_lines < min(len(left), len(right)) and min(len(left), len(right)) > 2
        # A file holds a table cell by cell. It holds columns one after the other, or else line by line.
        is_stray_word = any(len(side) < 3 and switches > 1 for side in (left, right))  # From a justified line.
        is_one_by_one = switches <= 2 and len(sides) > 3 and not is_stray_word and (flowing or is_ragged)
        is_line_by_line = flowing == 2 and switches >= 1.5 * min(len(left), len(right))
        are_lists = all(any(one.text.startswith(_BULLETS) for one in side) for side in (left, right)) and switches <= 2
        if are_lists or is_one_by_one or is_line_by_line or (len(group) == 1 and any(one.grid for one in left + right)):
            yield gutter


def _flows(strip: Sequence[Fragment]) -> bool:
    """Whether sentences run on from line to line."""
    lines = [as_line(band) for band in bands(strip)]
    width = max(one.right for one in lines) - min(one.left for one in lines)
    if width < _MIN_COLUMN * lines[0].size or not any(_PUNCTUATION.search(one.text) for one in lines):
        return False
    running_on = sum(
        line.right - line.left > 0.7 * width
        and (line.text.count(" ") > 1 or is_unspaced(line.text[-1:]))
        and not SENTENCE_END.search(line.text)
        and following.text[:1].isalpha()
        and not following.text[0].isupper()
        for line, following in pairwise(lines)
    )
    return running_on >= max(1, 0.3 * (len(lines) - 1))
