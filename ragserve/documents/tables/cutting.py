"""Turns a table's rows into passages that each name their columns."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, islice, zip_longest

from ragserve.documents.blocks import HeaderCells
from ragserve.documents.cleaning import clean_line
from ragserve.documents.splitter import Splitter
from ragserve.documents.tables.shapes import SAMPLE_ROWS, Cells, join_header, locate_header

SEPARATOR = " | "
_MAX_NAME_CHARS = 200


@dataclass(frozen=True)
class Table:
    """`caption` is the text above the header, which is empty if the table has none. `rows` can be read once."""

    caption: str
    header: Cells
    rows: Iterator[Cells]


def find_table(raw_rows: Iterable[Cells]) -> Table:
    """Leaves out empty rows and repeats of the header, and tells the header from any title rows above it."""
    rows = (cells for cells in map(_clean_row, raw_rows) if cells)
    sample = list(islice(rows, SAMPLE_ROWS))
    if not sample:
        return Table("", (), rows)
    place = locate_header(sample)
    caption = " ".join(cell for cells in sample[: place.start] for cell in cells if cell)
    head = sample[place.start : place.stop]
    header = join_header(*head) if len(head) == 2 else head[0] if head else ()
    return Table(caption, header, (cells for cells in chain(sample[place.start :], rows) if cells not in head))


def split_table(title: str, table: Table, splitter: Splitter) -> Iterator[str]:
    """Passages of whole rows, each under the header."""
    first = next(table.rows, None)
    if first is None or max(map(len, table.header), default=0) > _MAX_NAME_CHARS:
        # A lone row names no columns, and nor does the prose in a table that only lays out a page.
        rows = chain([table.header, first or ()], table.rows)
        yield from splitter.split(title, (SEPARATOR.join(filter(None, cells)) + "\n" for cells in rows))
        return
    room = splitter.room(title) - splitter.count(_render([table.header]))
    batch: list[Cells] = []
    used = 0
    for cells in chain([first], table.rows):
        cost = splitter.count(_render([table.header, cells]).rpartition("\n")[2]) + 1
        if batch and used + cost > room:
            yield from _fit_rows(title, table.header, batch, splitter)
            batch, used = [], 0
        batch.append(cells)
        used += cost
    yield from _fit_rows(title, table.header, batch, splitter)


def _fit_rows(title: str, header: Cells, rows: Sequence[Cells], splitter: Splitter) -> Iterator[str]:
    if splitter.fits(title, text := _render([header, *rows])):
        yield text
    elif half := len(rows) // 2:
        yield from _fit_rows(title, header, rows[:half], splitter)
        yield from _fit_rows(title, header, rows[half:], splitter)
    else:
        yield from _fit_columns(title, header, rows[0], splitter)


def _fit_columns(title: str, header: Cells, cells: Cells, splitter: Splitter) -> Iterator[str]:
    """One row that no passage can hold, a few columns at a time. Its first cell, if short, identifies each part."""
    columns = [column for column in zip_longest(header, cells, fillvalue="") if column[1]]
    has_key = len(columns) > 1 and splitter.count(" ".join(columns[0])) <= splitter.max_tokens // 8
    key = [columns.pop(0)] if has_key else []

    def render(part: Sequence[tuple[str, str]]) -> str:
        return _render(list(zip(*key, *part, strict=True)))

    part: list[tuple[str, str]] = []
    for name, cell in columns:
        if part and not splitter.fits(title, render([*part, (name, cell)])):
            yield render(part)
            part = []
        if part or splitter.fits(title, render([(name, cell)])):
            part.append((name, cell))
        elif splitter.count(frame := render([(name, "…")])) <= splitter.max_tokens // 4:
            for piece in splitter.split(f"{title}\n{frame}", [cell]):
                text = render([(name, piece)])
                yield text if splitter.fits(title, text) else piece
        else:
            yield from splitter.split(title, [render([(name, cell)])])
    if part:
        yield render(part)


def _render(rows: Sequence[Cells]) -> str:
    """One line a row, without the columns that are empty in all of them, or a header that names none."""
    rows = rows if any(rows[0]) else rows[1:]
    columns = [column for column in zip_longest(*rows, fillvalue="") if any(column)]
    return "\n".join(SEPARATOR.join(cells) for cells in zip(*columns, strict=True)).rstrip()


def _clean_row(cells: Cells) -> Cells:
    cleaned = [cell and clean_line(cell).replace(" |", " \\|") for cell in cells]  # A bar is not a cell's end.
    while cleaned and not cleaned[-1]:
        cleaned.pop()
    return HeaderCells(cleaned) if isinstance(cells, HeaderCells) else cleaned
