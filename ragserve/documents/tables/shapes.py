"""Finds where each table starts and which rows name its columns, from what kind of thing each cell holds."""

import re
from collections import Counter, deque
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from itertools import groupby, islice, pairwise, takewhile, zip_longest
from typing import cast

from ragserve.documents.blocks import Block, HeaderCells, Paragraph, Row

Cells = Sequence[str]

SAMPLE_ROWS = 20
_ROWS_AHEAD = 10
_MAX_TITLE_ROWS = 3
_KINDS = {
    "year": re.compile(r"(19|20)\d\d"),
    "date": re.compile(r"\d{1,4}([-/.])\d\d?\1\d{2,4}\b.{0,16}|\d\d?:\d\d.{0,8}"),
    "number": re.compile(r"[^\w]{0,3}(?:[A-Z]{3} )?\d[\d.,'’ /]*(?:[eE][-+]?\d+)?[^\d]{0,5}(?:\^\d+)?"),
    "contact": re.compile(r"\S+@\S+|https?://\S+"),
    "truth": re.compile(r"true|false", re.IGNORECASE),
}
_PHRASE_WORDS = 3


@lru_cache(maxsize=4096)
def _kind(start: str) -> str:
    if known := next((kind for kind, pattern in _KINDS.items() if pattern.fullmatch(start)), None):
        return known
    words = start.split()
    is_phrase = len(words) >= _PHRASE_WORDS and (start[0].islower() or start.endswith("."))
    if not is_phrase and len(words) == 1 and re.search(r"\d\d", start):  # A code, known by its pattern.
        return re.sub(r"\d+", "9", re.sub(r"[^\W\d]+", "a", start))
    return "phrase" if is_phrase else "word"


def kind_of(cell: str) -> str:
    return _kind(cell.strip()[:80])


def filled(cells: Cells) -> int:
    return sum(1 for cell in cells if cell and not cell.isspace())


def header_evidence(row: Cells, below: Sequence[Cells]) -> int:
    """How many more of its cells stand out from their columns, as names do, than blend in, as values do."""
    below = [cells for cells in below if cells != row]
    evidence = (
        len(row) if isinstance(row, HeaderCells) and not all(isinstance(cells, HeaderCells) for cells in below) else 0
    )
    is_scale = _is_scale(row)
    for index, cell in enumerate(row):
        column = [cells[index].strip() for cells in below if index < len(cells) and cells[index].strip()]
        if not (column and cell.strip()):
            continue
        kind = kind_of(cell)
        kinds = Counter(map(kind_of, column))
        usual = kinds.most_common(1)[0][0]
        if is_scale and index:
            evidence += 1
        elif kind == "word":
            is_repeated = cell.strip() in column
            evidence += -1 if is_repeated else usual != "word" and 4 * kinds["word"] <= len(column)
        elif 3 * kinds[kind] >= len(column) or (kind == "number" and usual == "year"):
            evidence -= 1
        else:
            evidence += usual == "number"
    return evidence


def _is_scale(row: Cells) -> bool:
    """Columns named 1, 2, 3 or 10, 20, 30."""
    numbers = [int(cell) for cell in row[1:] if cell.isdecimal() and len(cell) < 10]
    steps = {after - before for before, after in pairwise(numbers)}
    return len(numbers) == len(row) - 1 > 2 and len(steps) == 1 and steps != {0}


def locate_header(sample: Sequence[Cells]) -> range:
    """The rows that name the columns: none, one or two. Those before them are a title. No row of `sample` is empty."""
    start = _first_full_row(sample)
    first, below = sample[start], sample[start + 1 :]
    if start and _are_groups(sample[start - 1], first, below):
        return range(start - 1, start + 1)
    if below and _are_groups(first, below[0], below[1:]):
        return range(start, start + 2)
    return range(start, start + (len(below) < 2 or header_evidence(first, below) >= 0))


def _first_full_row(sample: Sequence[Cells]) -> int:
    """A title fills one cell, or two ("Exported", a date) above a wider table. A header may leave its corner empty."""
    counts = list(map(filled, sample))
    width = sorted(counts)[len(counts) * 3 // 4]  # Not the widest: one row may have stray separators.
    start = next(
        index
        for index, (count, cells) in enumerate(zip(counts, sample, strict=True))
        if count >= min(width, 3) or (count == 2 and len(cells) == width and not cells[0])
    )
    widest = next(index for index, count in enumerate(counts) if count >= width)
    if widest > start and all(len(cells) < width for cells in sample[:widest]):  # A preamble may fill three cells too.
        start = widest if header_evidence(sample[widest], sample[widest + 1 :]) > 0 else start
    below = counts[start + 1 :]
    is_list = 2 * sum(count <= counts[0] for count in below) >= len(below)  # With remarks beside a few of its items.
    return 0 if is_list and not isinstance(sample[start], HeaderCells) else start


def _are_groups(upper: Cells, lower: Cells, below: Sequence[Cells]) -> bool:
    """Whether `upper` holds merged cells over the names in `lower`, or names over their units."""
    if not any(upper[1:]) or not below:
        return False
    if isinstance(upper, HeaderCells) and isinstance(lower, HeaderCells) and not isinstance(below[0], HeaderCells):
        return filled(upper) > 2 or len(upper) > 2 or lower[0] in ("", upper[0]) or len(set(lower)) < len(lower)
    names = [name for name in lower if name]
    if any(kind_of(name) in ("number", "date", "contact") for name in names):
        return False
    first = next(index for index, cell in enumerate(upper) if cell)
    gaps = [index for index, name in enumerate(lower) if name and index > first and not any(upper[index : index + 1])]
    if len(gaps) > 1 and gaps[0] < len(upper):
        return True
    own = [name if name != group else "" for name, group in zip_longest(lower, upper, fillvalue="")]
    return (not own[0] or not upper[0]) and upper != lower and header_evidence(own, below) >= min(2, filled(own))


def join_header(groups: Cells, names: Cells) -> Cells:
    header, open_group = [], ""
    for group, name in zip_longest(groups, names, fillvalue=""):
        open_group = group or open_group
        header.append(f"{open_group} {name}".strip() if name and name != group else group)
    return header


def separate_tables(blocks: Iterable[Block]) -> Iterator[Block]:
    """Puts an empty paragraph wherever a run of rows goes on with another table."""
    for (is_row, _), run in groupby(blocks, lambda block: (isinstance(block, Row), block.page)):
        yield from _separated(cast(Iterator[Row], run)) if is_row else run  # noqa: B031


def _separated(rows: Iterator[Row]) -> Iterator[Block]:
    counted = _with_gaps(rows)
    ahead = deque(islice(counted, _ROWS_AHEAD))
    top: list[Cells] = []
    while ahead:
        row, gap = ahead[0]
        if top and (gap or _stands_out(row.cells, top[-1])) and _starts_table(top, ahead):
            yield Paragraph("", row.page)
            top = []
        if len(top) < SAMPLE_ROWS:
            top.append(row.cells)
        yield row
        ahead.popleft()
        ahead.extend(islice(counted, 1))


def _stands_out(cells: Cells, usual: Cells) -> bool:
    """Whether a row could start a table with no gap before it: a title, or a name over each column of numbers."""
    if isinstance(cells, HeaderCells) or filled(cells) == 1 < filled(usual):
        return True
    if not all(cell[:1].isupper() and not cell.isupper() for cell in cells) or len(set(cells)) < len(cells):
        return False
    return sum(kind_of(cell) == "number" for cell in usual) > 1


def _with_gaps(rows: Iterator[Row]) -> Iterator[tuple[Row, int]]:
    """Each row that holds anything, and the number of blank ones before it."""
    gap = 0
    for row in rows:
        if "".join(row.cells).strip():
            yield row, gap
            gap = 0
        else:
            gap += 1


def _starts_table(top: Sequence[Cells], rows: Iterable[tuple[Row, int]]) -> bool:
    """`top` is the start of the table so far. Blank rows also set off groups and totals, which are no new table."""
    ahead = [(row.cells, gap) for row, gap in rows]
    gap = ahead[0][1]
    titles = len(list(takewhile(lambda item: filled(item[0]) == 1, ahead[: _MAX_TITLE_ROWS + 1])))
    if titles > _MAX_TITLE_ROWS or len(ahead) < titles + 2:
        return False
    first, rest = ahead[titles][0], ahead[titles + 1 :]
    below = [cells for cells, _ in takewhile(lambda item: not item[1], rest)] or [cells for cells, _ in rest]
    old_columns, new_columns = _columns(top), _columns([first, *below])
    is_title = len(top) <= _MAX_TITLE_ROWS and max(map(filled, top)) <= min(2, len(new_columns) - 1)
    if is_title or (first in top[:_MAX_TITLE_ROWS] and not titles) or (len(top) == 1 and old_columns >= new_columns):
        return False
    if all(isinstance(cells, HeaderCells) or filled(cells) == 1 for cells in top):  # A header's second row.
        return False
    is_all_names = all(kind_of(cell) not in ("number", "contact") for cell in first if cell.strip())
    if is_all_names and header_evidence(first, below) > 0:
        return bool(gap or titles) or 2 * filled(first) > len(old_columns)
    if not gap or rest[0][1]:
        return False
    return bool(new_columns - old_columns) or _holds_other_kinds(top[1:], below) or (gap > 1 and is_all_names)


def _columns(rows: Iterable[Cells]) -> set[int]:
    return {index for cells in rows for index, cell in enumerate(cells) if cell.strip()}


def _holds_other_kinds(old: Sequence[Cells], new: Sequence[Cells]) -> bool:
    """Whether a column of numbers goes on with nothing but text, or the other way round."""

    def numeric(rows: Sequence[Cells], index: int) -> set[bool]:
        cells = (row[index] for row in rows if index < len(row) and row[index].strip())
        return {kind_of(cell) in ("number", "year") for cell in cells}

    pairs = ((numeric(old, index), numeric(new, index)) for index in _columns(new))
    return min(len(old), len(new)) > 1 and any(len(was) == len(now) == 1 and was != now for was, now in pairs)
