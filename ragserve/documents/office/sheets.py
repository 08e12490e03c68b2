"""What every kind of workbook needs done to its rows: merged cells filled, and hidden cells left out and reported."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from ragserve.documents.blocks import Row, Warn
from ragserve.documents.limits import check_columns


@dataclass
class SheetSettings:
    """What a sheet says about its cells. Rows and columns count from 0."""

    merged: list[tuple[int, int, int, int]] = field(default_factory=list)
    """The first row, last row, first column and last column of each merged cell."""
    hidden_columns: set[int] = field(default_factory=set)
    is_filtered: bool = False


def shown_rows(
    rows: Iterable[tuple[int, bool, bool, list[str]]], settings: SheetSettings, page: int, warn: Warn
) -> Iterator[Row]:
    """Each of `rows` is its index, whether it is hidden, whether it is bold, and its cells. Others are blank."""
    starting: dict[int, list[tuple[int, int, int]]] = defaultdict(list)
    for first_row, last_row, column, last_column in settings.merged:
        check_columns(max(column, last_column))
        starting[first_row].append((last_row, column, last_column))
    spans: dict[int, tuple[int, int, str]] = {}
    last_shown, has_hidden = -1, False
    for number, is_hidden, is_bold, cells in rows:
        for last_row, column, last_column in starting.pop(number, ()):
            spans[column] = last_row, last_column, cells[column] if column < len(cells) else ""
        merged: set[int] = set()
        if spans and any(cells):
            spans = {column: span for column, span in spans.items() if span[0] >= number}
            for column, (_, last_column, text) in spans.items():
                cells += [""] * (column + 1 - len(cells))
                cells[column : last_column + 1] = [text] + [""] * (min(last_column + 1, len(cells)) - column - 1)
                merged.update(range(column + 1, last_column + 1))
        if is_hidden and not settings.is_filtered:
            has_hidden |= any(cells)
            last_shown += last_shown >= 0
            continue
        for column in settings.hidden_columns.intersection(range(len(cells))):
            has_hidden, cells[column] = has_hidden or bool(cells[column]), ""
        if any(cells):
            yield from [Row([], page)] * min(number - last_shown - 1, 2 * (last_shown >= 0))
            yield Row(cells, page, is_bold, frozenset(merged - settings.hidden_columns))
            last_shown = number
    if has_hidden:
        report_hidden(f"rows or columns of sheet {page} were", warn)


def report_hidden(what: str, warn: Warn) -> None:
    warn(f"hidden: {what} left out; unhide and save the file to index all of it")
