"""Puts a page's fragments in reading order: down each column of text, and across the cells of each table.

Cells lie between rules, or without rules, are found from how their text lines up.
"""

import math
import re
from bisect import bisect
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import pairwise
from statistics import median_high

from ragserve.documents.blocks import Row
from ragserve.documents.pdf.geometry import Band, Box, Fragment, Grid, as_line, bands, gap_between, is_right_to_left
from ragserve.documents.pdf.prose import LIST_MARK, SENTENCE_END, Speller, is_unspaced
from ragserve.documents.tables.model import CURRENCIES, UNITS, filled, kind_of

Column = list[Fragment]
"""Lines that are read one after another."""

# In font sizes.
_MIN_GUTTER = 0.3
_MIN_COLUMN = 8
_BREAK = 2.5
_BULLETS = tuple("•◦▪●")
_MAX_DEPTH = 12
_MAX_GROUP_LINES, _MAX_BLOCK_LINES = 300, 12
_PUNCTUATION = re.compile(r"[.,;!?。，、،](\s|$)|[。，、]")
Span = tuple[float, float]
_Rules = dict[float, list[Span]]
"""The stretches that are ruled, at each place across them."""

_TOUCHING = 3.0
_ROW_GAP = 0.6  # Of the size of the type. Closer lines may be one row's.
_MAX_RULE_PAIRS = 200_000
_MAX_HEAD_LINES = 8
_LONG_LABEL_CHARS = 90
_DATED = re.compile(r"(?<![\d,.$(])(19|20)\d\d(?![\d,.])")
_FIGURES = ("number", "date", "year")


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
        if gutter is None and gutters and depth < _MAX_DEPTH:
            end, gutter = _beside_details(lines, index) or (end, None)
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
        switches = _switches(left + right, gutter)
        flowing = _flows(left) + _flows(right)
        shared_lines = len({round(one.bottom) for one in left} & {round(one.bottom) for one in right})
        is_ragged = 2 * shared_lines < min(len(left), len(right)) and min(len(left), len(right)) > 2
        # Columns that are filled in different rows, like a statement's debits and credits, still share their table.
        is_ragged = is_ragged and _switches(inside, gutter) < len(left + right)
        # A file holds a table cell by cell. It holds columns one after the other, or else line by line.
        is_stray_word = any(len(side) < 3 and switches > 1 for side in (left, right))  # From a justified line.
        is_one_by_one = switches <= 2 and len(left + right) > 3 and not is_stray_word and (flowing or is_ragged)
        is_line_by_line = flowing == 2 and switches >= 1.5 * min(len(left), len(right))
        are_lists = all(any(one.text.startswith(_BULLETS) for one in side) for side in (left, right)) and switches <= 2
        if are_lists or is_one_by_one or is_line_by_line or (len(group) == 1 and any(one.grid for one in left + right)):
            yield gutter


def _beside_details(lines: Sequence[Band], start: int) -> tuple[int, float] | None:
    """The end and the gutter of two blocks, such as an address and an invoice's details, that the file holds apart."""
    near = lines[start : start + _MAX_BLOCK_LINES]
    count = next((at for at in range(1, len(near)) if gap_between(near[at - 1], near[at]) > 0.7 * near[at][0].size), 0)
    count, gutters = _group(near[:count] or near, 0, ends_at_gap=False)
    inside = [one for band in near[:count] for one in band]
    for gutter in (sum(span) / 2 for span in gutters if _switches(inside, sum(span) / 2) == 1):
        sides = [bands(one for one in inside if (one.left < gutter) == is_left) for is_left in (True, False)]
        are_words = all(len(side) > 1 and all(kind_of(band[0].text) != "number" for band in side) for side in sides)
        pairs = sum(band[1].order == band[0].order + 1 for side in sides for band in side if len(band) > 1)
        if are_words and pairs > 1:
            return start + count, gutter
    return None


def _switches(fragments: Sequence[Fragment], gutter: float) -> int:
    """How often the file goes from one side of it to the other."""
    sides = [one.left < gutter for one in sorted(fragments, key=lambda one: one.order)]
    return sum(before != after for before, after in pairwise(sides))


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
        if sum(filled(row) > 1 for row in rows) > 1:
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
    for band in (lines := bands(inside)):
        y = band[0].centre[1]
        walls = [x for x in xs if _is_ruled(down, x, y)]
        are_amounts = all(kind_of(one.text) == "number" for one in band[1:])
        words = [one for one in band if not LIST_MARK.fullmatch(one.text) and len(one.text) > 1]
        words = band if are_amounts and CURRENCIES.isdisjoint(one.text for one in band) else words
        split_lines[bisect(ys, y)] += len({bisect(walls, one.centre[0]) for one in words}) < len(words)
    return max(split_lines.values(), default=0) > 2 or 3 * split_lines.total() > 2 * len(lines)


def _is_ruled(rules: _Rules, place: float, at: float) -> bool:
    near = (spans for other, spans in rules.items() if abs(other - place) <= 2 * _TOUCHING)
    return any(start <= at <= end for spans in near for start, end in spans)


def _ruled_rows(
    inside: Sequence[Fragment], xs: Sequence[float], ys: Sequence[float], across: _Rules, down: _Rules, speller: Speller
) -> Iterator[Row]:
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
        stacked_figures = sum(len(cell) > 1 and all(kind_of(line.text) in _FIGURES for line in cell) for cell in own)
        if stacked_figures > (len(lines[0]) < 2):  # Only the columns are ruled, as on a bank statement.
            yield from _rows(bands(line for cell in own for line in cell), list(pairwise(xs)), speller)
        else:
            y = (ys[row] + ys[row + 1]) / 2
            spanned = frozenset(column for column in range(1, len(lines)) if not _is_ruled(down, xs[column], y))
            is_bold = all(line.is_bold for cell in lines for line in cell)
            yield Row([speller.join(line.text for line in cell) for cell in lines], None, is_bold, spanned)


def aligned_table(
    lines: Sequence[Band], group: range, earliest: int, rules: Sequence[Box], speller: Speller
) -> tuple[Grid, range] | None:
    """The table that `group` starts with, if it does, and its lines, which may begin as early as `earliest`."""
    wide = [index for index in group if len(lines[index]) > 1]
    if len(wide) < 2 or wide[0] != group.start or any(one.grid for index in group for one in lines[index]):
        return None
    start, end = wide[0], next((before for before, after in pairwise(wide) if after - before > 4), wide[-1]) + 1
    full = [band for band in lines[start:end] if len(band) > 1]
    columns = (len(full) > 2 and _paired(_columns(full[1:]), full[0])) or _columns(full)
    narrowest = min((right[0] - left[1] for left, right in pairwise(columns)), default=0)
    if len(full) < 2 or len(columns) < 2 or (len(full) == 2 and narrowest < 1.5 * full[0][0].size):
        return None
    are_marks = all(LIST_MARK.fullmatch(one.text) for band in full for one in band[:-1])
    if are_marks and not any(kind_of(band[-1].text) in _FIGURES for band in full):  # A list with hanging numbers.
        return None
    body = next((index for index in range(start, len(lines))[:_MAX_HEAD_LINES] if _has_amounts(lines[index])), None)
    if body is None or sum(map(_has_amounts, lines[start : end + 4])) < max(2, len(full) / 2 - 2) or body > end + 2:
        body = start
    else:
        end = _end_of_amounts(lines, body)
        columns = _columns([band for band in lines[body:end] if _has_amounts(band)])
        if len(columns) < 2:
            return None
        while body > max(earliest, start - 3) and _is_label(lines[body - 1], lines[body], columns):
            body -= 1
        body = next((at for at in range(start + 1, body) if _is_record(lines[at - 1], lines[at], columns)), body)
        start = min(start, body)
        while start > earliest and body - start < _MAX_HEAD_LINES and _is_over(lines[start - 1], lines[start], columns):
            start -= 1
        names = next((band for band in reversed(lines[start:body]) if len(band) > 1), [])
        columns = _paired(columns, names) or _with_names(columns, names)
    head = _head(lines[start:body], columns, rules, speller) if start < body else []
    while 1 < end < len(lines) and _is_last_line(lines, end, columns):
        end += 1
    rows = _rows(lines[body:end], columns, speller, _is_ruled_off(lines[body:end], rules))
    return _grid(head + list(rows), columns), range(start, end)


def _is_ruled_off(lines: Sequence[Band], rules: Sequence[Box]) -> bool:
    """Whether rows are parted by a gap with a rule in it, so that lines with no such gap are those of one row."""
    starts = [
        at for at, (above, band) in enumerate(pairwise(lines), 1) if gap_between(above, band) >= _ROW_GAP * band[0].size
    ]
    level = [rule for rule in rules if rule.right - rule.left > _TOUCHING and rule.left < lines[0][0].right]
    are_ruled = (any(lines[at - 1][0].bottom < rule.top < lines[at][0].top for rule in level) for at in starts)
    rows, width = (lines[start:end] for start, end in pairwise([0, *starts, len(lines)])), max(map(len, lines))
    are_single = (sum(map(_has_amounts, row)) < 2 and sum(len(band) == width for band in row) < 2 for row in rows)
    return len(starts) > 1 and all(are_ruled) and all(are_single)


def _columns(full: Sequence[Band]) -> list[Span]:
    usual = median_high(map(len, full))
    columns = merged((one.left, one.right) for band in full if len(band) >= usual for one in band)
    spare = ((one.left, one.right) for band in full for one in band)
    return sorted(columns + merged(span for span in spare if not any(_overlap(span, other) > 0 for other in columns)))


def _paired(columns: Sequence[Span], names: Band) -> list[Span]:
    """With a bold name for each column, each is its own, although it may be centred and its cells flush left."""
    spans = [(min(left, one.left), max(right, one.right)) for (left, right), one in zip(columns, names, strict=False)]
    return spans if len(columns) == len(names) == len(merged(spans)) and all(one.is_bold for one in names) else []


def _with_names(columns: list[Span], names: Band) -> list[Span]:
    """A name may be set flush left over amounts that are flush right, or stand over nothing."""
    spans = [(one.left, one.right) for one in names]
    for span in (span for span in spans if not any(_overlap(span, column) > 0 for column in columns)):
        unnamed = [column for column in columns[1:] if not any(_overlap(column, other) > 0 for other in spans)]
        at = bisect(columns, span)
        own = next((column for column in columns[at : at + 1] + columns[at - 1 : at] if column in unnamed), span)
        columns = merged([*columns, (min(own[0], span[0]), max(own[1], span[1]))])
    return columns


def _has_amounts(band: Band) -> bool:
    """Years name columns, and amounts fill them."""
    return len(band) > 1 and any(kind_of(one.text) == "number" and not _DATED.search(one.text) for one in band[1:])


def _end_of_amounts(lines: Sequence[Band], body: int) -> int:
    """Rows of amounts go on past a few labels, as long as they keep to the same columns."""
    end, edges = body + 1, [(one.left, one.right) for one in lines[body][1:]]
    for index in range(body + 1, len(lines)):
        band, size = lines[index], lines[index][0].size
        spans = [(one.left, one.right) for one in band[len(band) > 1 :]]
        are_under = [any(_overlap(span, edge) > 0 for edge in edges) for span in spans]
        if index - end > 6 or gap_between(lines[index - 1], band) > 3 * size or any(one.grid for one in band):
            break
        if len(band) == 1:
            if band[0].right - band[0].left > 20 * size and are_under[0] and SENTENCE_END.search(band[0].text):
                break
            end = index + 1 if are_under[0] and kind_of(band[0].text) == "number" and index == end else end
        elif _has_amounts(band) and (any(are_under) or index == end or band[0].left < edges[0][0] < spans[0][0]):
            end, edges = index + 1, merged(edges + spans)
        elif index == end > 1 and len(band) == len(lines[index - 1]) and _is_in_step(*lines[index - 2 : index + 1]):
            end += 1  # A row with no amount, or with one that looks like a year.
        elif gap_between(lines[index - 1], band) > size or (are_under[-1] and _DATED.search(band[-1].text)):
            break  # The next table's header.
        elif index == end:
            end += 1
    return end


def _is_record(above: Band, band: Band, columns: Sequence[Span]) -> bool:
    """Whether a line above the first amounts is a row of words, and not more of the header."""
    are_labelled = all(len(one) > 1 and one[0].left < columns[0][1] for one in (above, band))
    are_labelled |= bool(_paired(columns, above)) and len(band) > 1 and band[0].left < columns[0][1]
    is_bold = band[0].is_bold and band[-1].is_bold  # In a list of details, only the labels are.
    is_name = is_bold or band[0].text[0] == "(" or (_DATED.search(band[-1].text) and not above[0].is_bold)
    return are_labelled and not is_name and not UNITS.search(above[0].text + band[0].text)


def _is_label(band: Band, below: Band, columns: Sequence[Span]) -> bool:
    """Whether a line above the first amounts is a section, or the start of a long label."""
    is_near = gap_between(band, below) < 1.5 * band[0].size
    return len(band) == 1 and is_near and band[0].right < columns[1][0] and not UNITS.search(band[0].text)


def _is_in_step(upper: Band, above: Band, band: Band) -> bool:
    """Whether a line is plain, starts where the one above does, and follows it as closely as that follows `upper`."""
    is_like = abs(band[0].left - above[0].left) < 1 and not band[-1].is_bold
    return is_like and gap_between(above, band) < gap_between(upper, above) + 1


def _is_over(band: Band, below: Band, columns: Sequence[Span]) -> bool:
    """Whether a line above the table names some of its columns."""
    first = band[len(band) > 1]
    is_near = gap_between(band, below) < 1.5 * first.size and not any(one.grid for one in band)
    is_title = len(band) == 1 and abs(first.left + first.right - columns[0][0] - columns[-1][1]) < 2 * first.size
    is_inside = first.left > columns[1][0] - 5 * first.size > columns[0][0]
    return is_near and is_inside and not (is_title or _has_amounts(band))


def _head(lines: Sequence[Band], columns: Sequence[Span], rules: Sequence[Box], speller: Speller) -> list[Row]:
    """The header, below any words that stand over all of it."""
    names: list[list[str]] = [[] for _ in columns]
    titles: list[Row] = []
    for below, band in pairwise([[], *reversed(lines)]):
        parts: dict[int, Band] = defaultdict(list)
        for one in sorted(band, key=lambda one: one.bottom):  # Lines that are out of step may share a band.
            parts[column_of((one.left, one.right), columns)].append(one)
        texts = {column: speller.join(as_line(line).text for line in bands(part)) for column, part in parts.items()}
        groups = {column: part[-1] for column, part in parts.items() if column}
        for column in groups:
            # A word that lines up with the one below it is the start of that name, unless nothing is above it.
            offsets = [(one.left - groups[column].left, one.right - groups[column].right) for one in below]
            is_wrapped = band is not lines[0] and any(min(abs(a + b), abs(b)) < 2 for a, b in offsets)
            if (any(names) or len(groups) == 1 < len(lines)) and not is_wrapped:
                texts = dict.fromkeys(_spanned(column, groups, columns, names, rules), texts[column]) | texts
        name = texts[min(groups)] if len(groups) == 1 else ""
        is_units = len(lines) > 1 and name.startswith("(") and UNITS.search(name)
        if is_units or (name and len(texts.keys() - {0}) == len(columns) - 1 > 1):
            titles.insert(0, Row([name]))
            texts = {0: texts[0]} if 0 in texts else {}
        for column, text in texts.items():
            names[column].insert(0, text)
    return [*titles, Row(list(map(speller.join, names)), is_header=True)]


def _spanned(
    own: int, groups: dict[int, Fragment], columns: Sequence[Span], below: list[list[str]], rules: Sequence[Box]
) -> list[int]:
    """The columns under a name: those over which its rule runs, or else years and names that recur."""
    name, x = groups[own], groups[own].centre[0]
    under = merged(((one.left, one.right) for one in rules if -2 < one.top - name.bottom < name.size / 2), _TOUCHING)
    rule = next((span for span in under if span[0] < x < span[1]), None)

    def is_near(column: int) -> bool:
        nearest = min(groups.values(), key=lambda one: abs(one.left + one.right - sum(columns[column])))
        is_vague = below.count(below[column]) > 1 or bool(_DATED.search(" ".join(below[column])))
        return nearest is name and (_overlap(rule, columns[column]) > 0 if rule else is_vague)

    near = list(filter(is_near, range(1, len(columns)))) or [own]
    left, right = rule if rule and len(groups) == 1 else (columns[near[0]][0] - 2 * name.size, columns[near[-1]][1])
    if abs(left + right - 2 * x) < 0.4 * (right - left) or abs(name.left - left) < name.size:
        return near
    return [column for column in near if _overlap((name.left, name.right), columns[column]) > 0]


def _overlap(one: Span, other: Span) -> float:
    return min(one[1], other[1]) - max(one[0], other[0])


def column_of(span: Span, columns: Sequence[Span]) -> int:
    return max(range(len(columns)), key=lambda index: _overlap(span, columns[index]))


def _is_last_line(lines: Sequence[Band], index: int, columns: Sequence[Span]) -> bool:
    """Whether a lone fragment after the last row is the end of a cell, or of a first column that is the longest."""
    (upper, above, band), line = lines[index - 2 : index + 1], lines[index][0]
    gap, is_word = gap_between(above, band), not (SENTENCE_END.search(line.text) or _has_amounts(above))
    if column_of((line.left, line.left + 1), columns) > 0 or gap < -line.size / 4:
        return len(band) == 1 and gap < line.size / 2
    return len(band) == 1 and _is_in_step(upper, above, band) and is_word and line.right < columns[1][0]


def _rows(group: Sequence[Band], columns: Sequence[Span], speller: Speller, is_ruled: bool = False) -> Iterator[Row]:
    row = Row([])
    for index, band in enumerate(group):
        parts: list[Band] = [[] for _ in columns]
        for fragment in band:
            end = fragment.right if len(band) > 1 else min(fragment.right, fragment.left + 3 * fragment.size)
            parts[column_of((fragment.left, end), columns)].append(fragment)
        cells, above = [as_line(part).text if part else "" for part in parts], group[index - 1]
        gap = gap_between(above, band) / band[0].size if row.cells else math.inf
        is_centred = gap < -0.25 and min(len(above), len(band)) == 1  # Amounts stand between a label's lines.
        is_close = gap < _ROW_GAP
        is_label = is_close and above[0].size == band[0].size and _ends_label(row.cells, above[0], cells[0], columns)
        if is_centred or is_label or (is_close and (is_ruled or _continues(row.cells, cells))):
            row = replace(row, cells=[speller.join(filter(None, pair)) for pair in zip(row.cells, cells, strict=True)])
        else:
            yield from [row] * bool(row.cells)
            row = Row(cells, is_header=all(one.is_bold for one in band), indent=round(band[0].left / 2))
    yield row


def _ends_label(row: Sequence[str], line: Fragment, label: str, columns: Sequence[Span]) -> bool:
    """Whether a label was too long for its line, so that its amounts stand beside its next line."""
    if any(row[1:]) or not label or row[0].endswith(":"):
        return False
    is_full = len(row[0]) > _LONG_LABEL_CHARS or line.right > columns[1][0] - 8 * line.size > line.left + 12 * line.size
    return is_full or label[0].islower() or row[0].endswith((",", "-", " and"))


def _continues(row: Sequence[str], cells: Sequence[str]) -> bool:
    """Whether `cells` are only further lines of the cells in `row`."""
    texts = [(above, text) for above, text in zip(row, cells, strict=True) if text]
    if any(not above or (kind_of(text) in _FIGURES and kind_of(above) in _FIGURES) for above, text in texts):
        return False
    if cells[0]:
        return cells[0][0].islower() and cells[0][:2].islower() and not row[0][0].islower()  # Not iPad.
    if sum(text[0].isupper() for _, text in texts) > 1:
        return False
    return all(text[0].islower() or " " in above for above, text in texts) and kind_of(texts[0][0]) not in _FIGURES


def _grid(rows: list[Row], columns: list[Span]) -> Grid:
    rows = [row for row in rows if any(row.cells)]
    if is_right_to_left("".join(cell for row in rows[:5] for cell in row.cells)):
        return Grid([Row(row.cells[::-1], is_header=row.is_header) for row in rows], columns[::-1])
    return Grid(rows, columns)
