"""Turns a table's rows into passages that each name their columns and sections."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, groupby, zip_longest

from ragserve.documents.blocks import Row
from ragserve.documents.splitter import Splitter
from ragserve.documents.tables.model import Cells, Table

SEPARATOR = " | "
_MAX_NAME_CHARS = 200

_Entry = tuple[Row, tuple[Row, ...]]


def split_table(title: str, table: Table, splitter: Splitter, page: int | None) -> Iterator[tuple[str, int | None]]:
    """Passages of whole rows, each under the header and the rows' sections, with their pages."""
    first, header = next(table.rows, None), table.header
    if first is None or max(map(len, header), default=0) > _MAX_NAME_CHARS:
        # A lone row names no columns, and nor does the prose in a table that only lays out a page.
        rows = chain([header], _lines(chain([first] if first else [], table.rows)))
        texts = splitter.split(title, (SEPARATOR.join(filter(None, cells)) + "\n" for cells in rows))
        yield from ((text, page) for text in texts)
        return

    def cost(row: Row) -> int:
        return splitter.count(_render([header, row.cells]).rpartition("\n")[2]) + 1

    room = splitter.room(title) - splitter.count(_render([header]))
    for page, entries in groupby(chain([first], table.rows), lambda entry: entry[0].page):
        batch: list[_Entry] = []
        used = 0
        for row, sections in entries:
            needed = cost(row) + sum(cost(section) for section in sections if not (batch and section in batch[-1][1]))
            if batch and used + needed > room:
                yield from ((text, page) for text in _fit_rows(title, header, batch, splitter))
                batch, used, needed = [], 0, sum(map(cost, (*sections, row))) if sections else needed
            batch.append((row, sections))
            used += needed
        yield from ((text, page) for text in _fit_rows(title, header, batch, splitter))


def _lines(entries: Iterable[_Entry]) -> Iterator[Cells]:
    shown: tuple[Row, ...] = ()
    for row, sections in entries:
        yield from (section.cells for section in sections if section not in shown)
        yield row.cells
        shown = sections


def _fit_rows(title: str, header: Cells, entries: Sequence[_Entry], splitter: Splitter) -> Iterator[str]:
    if splitter.fits(title, text := _render([header, *_lines(entries)])):
        yield text
    elif half := len(entries) // 2:
        yield from _fit_rows(title, header, entries[:half], splitter)
        yield from _fit_rows(title, header, entries[half:], splitter)
    else:
        [(row, sections)] = entries
        label = " ".join([*(section.cells[0] for section in sections), row.cells[0]])
        yield from _fit_columns(title, header, [label, *row.cells[1:]], splitter)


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
