"""A table as a person reads it: its title, the rows that name its columns, its sections, and what its cells hold."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from functools import lru_cache
from itertools import chain, islice, pairwise, takewhile, zip_longest

from ragserve.documents.blocks import Row, TypedCell
from ragserve.documents.cleaning import clean_line

Cells = Sequence[str]

SAMPLE_ROWS = 20
CURRENCIES = frozenset("$€£¥₹")
UNITS = re.compile(r"\b(thousands|millions|billions)\b|(?<![\d,.])000s?\b|\bin [$€£¥%]|\([$€£¥] ?(k|m|bn)?\)", re.I)
_MAX_HEADER_ROWS = 4
_MAX_SECTIONS = 3
_MAX_REPEATED_CHARS = 200
_KINDS = {
    "year": re.compile(r"(19|20)\d\d"),
    "date": re.compile(r"\d{1,4}([-/.])\d\d?\1\d{2,4}\b.{0,16}|\d\d?:\d\d.{0,8}"),
    "number": re.compile(
        r"[^\w]{0,3}(?:[A-Z]{3} )?\d[\d.,'’ /]*(?:[eE][-+]?\d+)?[^\d]{0,5}(?:\^\S+)?|[$€£¥]? ?[-–—]{1,2} ?%?"
    ),
    "contact": re.compile(r"\S+@\S+|https?://\S+"),
    "truth": re.compile(r"true|false", re.IGNORECASE),
}
_KINDS_OF_VALUES = {bool: "truth", datetime: "date", timedelta: "date"}
_PHRASE_WORDS = 3


@dataclass(frozen=True)
class Table:
    """`captions` are the lines above the header, such as a title and units. `header` is empty if there is none."""

    captions: Sequence[str]
    header: Cells
    rows: Iterator[tuple[Row, tuple[Row, ...]]]
    """Each row with the section rows that it stands under. They can be read once."""


def find_table(raw_rows: Iterable[Row]) -> Table:
    """Leaves out empty rows and repeats of the header, and repeats a merged cell in each column that it spans."""
    rows = (row for row in map(_cleaned, raw_rows) if row.cells)
    sample = list(islice(rows, SAMPLE_ROWS))
    titles = list(takewhile(lambda row: row.is_title, sample))
    sample = sample[len(titles) :]
    place = locate_header(sample) if sample else range(0)
    captions = [" ".join(filter(None, row.cells)) for row in titles + sample[: place.start]]
    head = sample[place.start : place.stop]
    repeats = [row.cells for row in head]
    named = {column for row in head for column, cell in enumerate(row.cells) if cell}
    body = (_with_signs(row, named) for row in chain(sample[place.stop :], rows) if row.cells not in repeats)
    first = list(islice(body, SAMPLE_ROWS))
    # A column in which no cell begins only widens the one before it.
    columns = named | {column for row in first for column, cell in enumerate(row.cells) if cell}
    header = _joined([_spread(row, columns) for row in head])
    spread = (_spread(row, columns, is_body=True) for row in chain(first, body))
    return Table(captions, header, _in_sections(spread) if len(columns) > 1 else ((row, ()) for row in spread))


def kind_of(cell: str) -> str:
    """What the file says that the cell holds, or else what it looks like."""
    if isinstance(cell, TypedCell):
        return _KINDS_OF_VALUES.get(type(cell.value)) or ("year" if _KINDS["year"].fullmatch(cell) else "number")
    return _kind(cell.strip()[:80])


@lru_cache(maxsize=4096)
def _kind(start: str) -> str:
    if known := next((kind for kind, pattern in _KINDS.items() if pattern.fullmatch(start)), None):
        return known
    words = start.split()
    is_phrase = len(words) >= _PHRASE_WORDS and (start[0].islower() or start.endswith("."))
    if not is_phrase and len(words) == 1 and re.search(r"\d\d", start):  # A code, known by its pattern.
        return re.sub(r"\d+", "9", re.sub(r"[^\W\d]+", "a", start))
    return "phrase" if is_phrase else "word"


def is_remark(text: str) -> bool:
    """A sentence or two, and not a label, units, or words that lead in to something."""
    is_aside = len(text) <= 2 * _MAX_REPEATED_CHARS and not UNITS.search(text)
    return is_aside and bool(re.search(r"\s\S+\s.*[.!]\W?$|。$", text.strip()))


def filled(row: Row) -> int:
    return sum(1 for cell in row.cells if cell and not cell.isspace())


def column_cells(rows: Iterable[Row], index: int) -> list[str]:
    return [row.cells[index] for row in rows if index < len(row.cells) and row.cells[index].strip()]


def header_evidence(row: Row, below: Sequence[Row]) -> int:
    """How many more of its cells stand out from their columns, as names do, than blend in, as values do."""
    below = [other for other in below if other.cells != row.cells]
    evidence = len(row.cells) * (row.is_header and not all(other.is_header for other in below))
    is_scale = _is_scale(row.cells)
    for index, cell in enumerate(row.cells):
        column = column_cells(below, index)
        if not (column and cell.strip()):
            continue
        kind = kind_of(cell)
        kinds = Counter(map(kind_of, column))
        usual = kinds.most_common(1)[0][0]
        if is_scale and index:
            evidence += 1
        elif kind == "word":
            is_repeated = cell.strip() in map(str.strip, column)
            evidence += -1 if is_repeated else usual != "word" and 4 * kinds["word"] <= len(column)
        elif 3 * kinds[kind] >= len(column) or (kind == "number" and usual == "year"):
            evidence -= 1
        else:
            evidence += usual == "number"
    return evidence


def _is_scale(cells: Cells) -> bool:
    """Columns named 1, 2, 3 or 10, 20, 30."""
    numbers = [int(cell) for cell in cells[1:] if cell.isdecimal() and len(cell) < 10]
    steps = {after - before for before, after in pairwise(numbers)}
    return len(numbers) == len(cells) - 1 > 2 and len(steps) == 1 and steps != {0}


def locate_header(sample: Sequence[Row]) -> range:
    """The rows that name the columns, if any. Those before them are a title. No row of `sample` is empty."""
    start = _first_full_row(sample)
    first, below = sample[start], sample[start + 1 :]
    stop = start + (len(below) < 2 or header_evidence(first, below) >= 0)
    if start and _are_groups(sample[start - 1], first, below):
        start, stop = start - 1, start + 1
    elif below and _are_groups(first, below[0], below[1:]):
        stop = start + 2
    while start and 0 < stop - start < _MAX_HEADER_ROWS and _are_merged_over(sample[start - 1], sample[start]):
        start -= 1
    while start < stop < min(start + _MAX_HEADER_ROWS, len(sample) - 1) and _are_merged_over(*sample[stop - 1 :][:2]):
        stop += 1
    return range(start, stop)


def _first_full_row(sample: Sequence[Row]) -> int:
    """A title fills one cell, or two ("Exported", a date) above a wider table. A header may leave its corner empty."""
    counts = [filled(row) + len(row.merged) * (filled(row) > 1 and not row.cells[0]) for row in sample]
    width = sorted(counts)[len(counts) * 3 // 4]  # Not the widest: one row may have stray separators.
    start = next(
        index
        for index, (count, row) in enumerate(zip(counts, sample, strict=True))
        if count >= min(width, 3) or (count == width - 1 > 1 - row.is_header and not row.cells[0])
    )
    widest = next(index for index, count in enumerate(counts) if count >= width)
    if widest > start and all(len(row.cells) < width for row in sample[:widest]):  # A preamble may fill three cells.
        start = widest if header_evidence(sample[widest], sample[widest + 1 :]) > 0 else start
    below = counts[start + 1 :]
    is_list = 2 * sum(count <= counts[0] for count in below) >= len(below)  # With remarks beside a few of its items.
    return 0 if is_list and not sample[start].is_header else start


def _are_names(row: Row) -> bool:
    return not any(kind_of(cell) in ("number", "date", "contact") for cell in row.cells if cell)


def _are_merged_over(upper: Row, lower: Row) -> bool:
    """Whether a cell of `upper`, past the first, spans several names in `lower`."""
    spans_names = any(upper.cells[1:]) and any(any(lower.cells[column : column + 1]) for column in upper.merged)
    is_under_corner = lower.cells[0] in ("", upper.cells[0]) or not upper.cells[0]
    return spans_names and is_under_corner and _are_names(lower)


def _are_groups(upper_row: Row, lower_row: Row, below: Sequence[Row]) -> bool:
    """Whether the upper row holds groups of the names in the lower one, or names over their units."""
    upper, lower = upper_row.cells, lower_row.cells
    if not any(upper[1:]) or not below or (len(upper) > 3 and not any(upper[1:-1])):  # A title may end with a date.
        return False
    if upper_row.is_header and lower_row.is_header and not below[0].is_header and any(lower[1:]):
        return _are_names(lower_row) and (len(upper) > 2 or lower[0] in ("", upper[0]) or len(set(lower)) < len(lower))
    if not _are_names(lower_row) or not any(lower[1:]):
        return False
    first = next(index for index, cell in enumerate(upper) if cell)
    gaps = [index for index, name in enumerate(lower) if name and index > first and not any(upper[index : index + 1])]
    if len(gaps) > 1 and gaps[0] < len(upper):
        return True
    own = Row([name if name != group else "" for name, group in zip_longest(lower, upper, fillvalue="")])
    return (not own.cells[0] or not upper[0]) and upper != lower and header_evidence(own, below) >= min(2, filled(own))


def _joined(head: Sequence[Row]) -> Cells:
    """One name for each column. Where the file has no merged cells, a group goes on until the next one begins."""
    header: list[str] = list(head[-1].cells) if head else []
    for row in reversed(head[:-1]):
        open_group, names, header = "", header, []
        for group, name in zip_longest(row.cells, names, fillvalue=""):
            open_group = group if group or row.merged else open_group
            is_own = name and name != group and not name.startswith(f"{open_group} ")
            header.append(f"{open_group} {name}".strip() if is_own else name or group)
    return header


def _cleaned(row: Row) -> Row:
    # A bar in a cell is not its end.
    cells = [cell if (text := clean_line(cell).replace(" |", " \\|")) == cell else text for cell in row.cells]
    while cells and not cells[-1]:
        cells.pop()
    return row if cells == row.cells else replace(row, cells=cells)


def _with_signs(row: Row, named: set[int]) -> Row:
    """Accounts set a currency's sign in a cell of its own, under the same name as its amount."""
    if CURRENCIES.isdisjoint(row.cells):
        return row
    cells = list(row.cells)
    for column, (sign, amount) in enumerate(pairwise(row.cells)):
        if column and sign in CURRENCIES and kind_of(amount) == "number" and not {column, column + 1} <= named:
            cells[column : column + 2] = ["", sign + amount] if column + 1 in named else [sign + amount, ""]
    return replace(row, cells=cells)


def _spread(row: Row, columns: set[int], is_body: bool = False) -> Row:
    """A row's label, or a note across the table, is said once."""
    if not row.merged:
        return row
    cells, spanning = [*row.cells, *[""] * (max(row.merged) + 1 - len(row.cells))], ""
    for column, cell in enumerate(cells):
        if column not in row.merged:
            spanning = cell if len(cell) <= _MAX_REPEATED_CHARS and (column or not is_body) else ""
        elif column in columns:
            cells[column] = cell or spanning
    return replace(row, cells=cells)


def _in_sections(rows: Iterable[Row]) -> Iterator[tuple[Row, tuple[Row, ...]]]:
    """A label alone in its row opens a section, if it is set off or the table began with one.

    The section ends with its indentation, with a total that names it, or where another takes its place.
    """
    sections: tuple[Row, ...] = ()
    opening: list[Row] = []
    has_sections, indent = False, 0.0
    for number, row in enumerate(rows):
        label = row.cells[0]
        is_set_off = has_sections or not number or row.is_header or row.merged or label.endswith((":", "："))
        if is_set_off and not any(row.cells[1:]) and len(label) <= _MAX_REPEATED_CHARS and not is_remark(label):
            has_sections |= not number
            if len(opening) == _MAX_SECTIONS:
                yield opening.pop(0), ()
            opening.append(row)
            continue
        if opening:
            outer = [section for section in sections if section.indent < opening[0].indent]
            sections = (*(outer or sections[: -len(opening)]), *opening)[-_MAX_SECTIONS:]
            opening, indent = [], row.indent
        while sections and row.indent <= sections[-1].indent < indent and not _is_total(row, sections[-1]):
            sections, indent = sections[:-1], sections[-1].indent
        yield row, sections
        if sections and _is_total(row, sections[-1]):
            sections, indent = sections[:-1], sections[-1].indent
    yield from ((row, ()) for row in opening)


def _is_total(row: Row, section: Row) -> bool:
    """Such as "Total revenue" under "Revenue:"."""
    name, label = section.cells[0].rstrip(":： ").casefold(), row.cells[0].casefold()
    return label.removesuffix(name).strip() in ("total", "subtotal") or label == f"{name} total"
