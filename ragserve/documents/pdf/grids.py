"""Finds the cells of a page's tables: between their rules, or without rules, from how their text lines up."""

from bisect import bisect
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise
from statistics import median_high

from ragserve.documents.pdf.geometry import Band, Box, Fragment, Grid, as_line, bands, gap_between, is_right_to_left
from ragserve.documents.pdf.prose import LIST_MARK, Speller
from ragserve.documents.tables.shapes import kind_of

Span = tuple[float, float]
_Rules = dict[float, list[Span]]
"""The stretches that are ruled, at each place across them."""

_TOUCHING = 3.0
_MAX_RULE_PAIRS = 200_000
_FIGURES = ("number", "date", "year")


def merged(spans: Iterable[Span], within: float = 0) -> list[Span]:
    found: list[Span] = []
    for start, end in sorted(spans):
        if found and start <= found[-1][1] + within:
            found[-1] = found[-1][0], max(end, found[-1][1])
        else:
            found.append((start, end))
    return found


def with_ruled_tables(fragments: list[Fragment], rules: Sequence[Box], speller: Speller) -> list[Fragment]:
    """`fragments`, with those of each ruled table replaced by one that holds its grid."""
    across = _joined((rule.top, rule.left, rule.right) for rule in rules if rule.right - rule.left > _TOUCHING)
    down = _joined((rule.left, rule.top, rule.bottom) for rule in rules if rule.bottom - rule.top > _TOUCHING)
    for xs, ys in _frames(across, down):
        frame = Box(xs[0], ys[0], xs[-1], ys[-1])
        inside = [one for one in fragments if frame.holds(*one.centre)]
        if any(one.grid for one in inside) or _holds_tables(inside, xs, ys, down):
            continue
        rows = list(_ruled_rows(inside, xs, ys, across, down, speller))
        if sum(sum(map(bool, row)) > 1 for row in rows) > 1:
            table = Fragment("", *frame, inside[0].size, inside[0].order, grid=_grid(rows, list(pairwise(xs))))
            fragments = [one for one in fragments if not frame.holds(*one.centre)] + [table]
    return fragments


def _joined(pieces: Iterable[tuple[float, float, float]]) -> _Rules:
    rules: _Rules = defaultdict(list)
    anchor = None
    for place, start, end in sorted(pieces):
        anchor = place if anchor is None or place - anchor > _TOUCHING else anchor
        rules[anchor].append((start, end))
    return {place: merged(spans, _TOUCHING) for place, spans in rules.items()}


def _frames(across: _Rules, down: _Rules) -> list[tuple[list[float], list[float]]]:
    """The places of the lines in each group of rules that cross each other."""
    level = [(y, *span) for y, spans in across.items() for span in spans]
    upright = [(x, *span) for x, spans in down.items() for span in spans]
    if len(level) * len(upright) > _MAX_RULE_PAIRS:
        return []
    groups: list[tuple[set[float], set[tuple[float, float, float]]]] = []
    for x, top, bottom in upright:
        xs = {x}
        crossed = {
            (y, left, right)
            for y, left, right in level
            if top - _TOUCHING <= y <= bottom + _TOUCHING and left - _TOUCHING <= x <= right + _TOUCHING
        }
        for group in [group for group in groups if group[1] & crossed]:
            groups.remove(group)
            xs, crossed = xs | group[0], crossed | group[1]
        groups += [(xs, crossed)] * bool(crossed)
    frames = []
    for xs, crossed in groups:
        sides = {min(left for _, left, _ in crossed), max(right for _, _, right in crossed)}  # They may be left open.
        edges = [start for start, _ in merged(((x, x) for x in xs | sides), 2 * _TOUCHING)]
        frames.append((edges, sorted({y for y, _, _ in crossed})))
    return [(xs, ys) for xs, ys in frames if len(xs) > 2 and len(ys) > 2]


def _holds_tables(inside: Sequence[Fragment], xs: Sequence[float], ys: Sequence[float], down: _Rules) -> bool:
    """Whether a box has columns of its own, so that the rules only lay out a form."""
    split_lines: Counter[int] = Counter()
    for band in bands(inside):
        y = band[0].centre[1]
        walls = [x for x in xs if _is_ruled(down, x, y)]
        words = [one for one in band if not LIST_MARK.fullmatch(one.text) and len(one.text) > 1]
        split_lines[bisect(ys, y)] += len({bisect(walls, one.centre[0]) for one in words}) < len(words)
    return max(split_lines.values(), default=0) > 2


def _is_ruled(rules: _Rules, place: float, at: float) -> bool:
    near = (spans for other, spans in rules.items() if abs(other - place) <= 2 * _TOUCHING)
    return any(start <= at <= end for spans in near for start, end in spans)


def _ruled_rows(
    inside: Sequence[Fragment], xs: Sequence[float], ys: Sequence[float], across: _Rules, down: _Rules, speller: Speller
) -> Iterator[list[str]]:
    def first_row(row: int, column: int) -> int:
        """Of the merged cell that covers this place."""
        x = (xs[column] + xs[column + 1]) / 2
        while row and not any(start <= x <= end for start, end in across[ys[row]]):
            row -= 1
        return row

    cells: dict[tuple[int, int], list[Fragment]] = defaultdict(list)
    for fragment in inside:
        x, y = fragment.centre
        row, column = min(bisect(ys, y), len(ys) - 1) - 1, min(bisect(xs, x), len(xs) - 1) - 1
        while column and not _is_ruled(down, xs[column], y):
            column -= 1
        cells[first_row(row, column), column].append(fragment)
    for row in range(len(ys) - 1):
        parts = [cells.get((first_row(row, column), column), []) for column in range(len(xs) - 1)]
        lines = [[as_line(band) for band in bands(part)] for part in parts]
        own = [cell for column, cell in enumerate(lines) if first_row(row, column) == row]
        if sum(len(cell) > 1 and all(kind_of(line.text) in _FIGURES for line in cell) for cell in own) > (
            len(lines[0]) < 2
        ):
            # Only the columns are ruled, as on a bank statement.
            yield from _rows(bands(line for cell in own for line in cell), list(pairwise(xs)), speller)
        else:
            yield [speller.join(line.text for line in cell) for cell in lines]


def aligned_table(group: Sequence[Band], speller: Speller) -> tuple[Grid, int] | None:
    """The table that `group` starts with, if it does, and the number of bands in it."""
    wide = [index for index, band in enumerate(group) if len(band) > 1]
    if len(wide) < 2 or wide[0] or any(one.grid for band in group for one in band):
        return None
    end = next((before for before, after in pairwise(wide) if after - before > 4), wide[-1]) + 1
    full = [band for band in group[:end] if len(band) > 1]
    usual = median_high(map(len, full))
    columns = merged((one.left, one.right) for band in full if len(band) >= usual for one in band)
    spare = ((one.left, one.right) for band in full for one in band)
    columns = sorted(
        columns + merged(span for span in spare if not any(_overlap(span, other) > 0 for other in columns))
    )
    narrowest = min((right[0] - left[1] for left, right in pairwise(columns)), default=0)
    if len(full) < 2 or len(columns) < 2 or (len(full) == 2 and narrowest < 1.5 * full[0][0].size):
        return None
    are_marks = all(LIST_MARK.fullmatch(one.text) for band in full for one in band[:-1])
    if are_marks and not any(kind_of(band[-1].text) in _FIGURES for band in full):  # A list with hanging numbers.
        return None
    while end < len(group) and _wraps(group[end - 1], group[end], columns):
        end += 1
    return _grid(list(_rows(group[:end], columns, speller)), columns), end


def _overlap(one: Span, other: Span) -> float:
    return min(one[1], other[1]) - max(one[0], other[0])


def column_of(span: Span, columns: Sequence[Span]) -> int:
    return max(range(len(columns)), key=lambda index: _overlap(span, columns[index]))


def _wraps(above: Band, band: Band, columns: Sequence[Span]) -> bool:
    """Whether a lone fragment after the last row is still part of one of its cells."""
    is_indented = column_of((band[0].left, band[0].left + 1), columns) > 0
    return len(band) == 1 and is_indented and gap_between(above, band) < band[0].size / 2


def _rows(group: Sequence[Band], columns: Sequence[Span], speller: Speller) -> Iterator[list[str]]:
    row: list[str] = []
    for index, band in enumerate(group):
        parts: list[Band] = [[] for _ in columns]
        for fragment in band:
            end = fragment.right if len(band) > 1 else min(fragment.right, fragment.left + 3 * fragment.size)
            parts[column_of((fragment.left, end), columns)].append(fragment)
        cells = [as_line(part).text if part else "" for part in parts]
        if row and gap_between(group[index - 1], band) < 0.6 * band[0].size and _continues(row, cells):
            row = [speller.join(filter(None, pair)) for pair in zip(row, cells, strict=True)]
        else:
            yield from [row] * bool(row)
            row = cells
    yield row


def _continues(row: Sequence[str], cells: Sequence[str]) -> bool:
    """Whether `cells` are only further lines of the cells in `row`."""
    texts = [(above, text) for above, text in zip(row, cells, strict=True) if text]
    if any(not above or (kind_of(text) in _FIGURES and kind_of(above) in _FIGURES) for above, text in texts):
        return False
    if cells[0]:
        return cells[0][0].islower() and not row[0][0].islower()
    return all(text[0].islower() or " " in above for above, text in texts) and kind_of(texts[0][0]) not in _FIGURES


def _grid(rows: list[list[str]], columns: list[Span]) -> Grid:
    if is_right_to_left("".join(cell for row in rows[:5] for cell in row)):
        return Grid([row[::-1] for row in rows], columns[::-1])
    return Grid(rows, columns)
