"""Extracted rows as a spreadsheet, in which documents' text stays text."""

import csv
import io
from collections.abc import Iterator, Sequence
from datetime import date
from pathlib import Path
from typing import Literal

import xlsxwriter

from ragserve.computing.fields import Field
from ragserve.errors import UsageError
from ragserve.records import CellValue, Extracted

Format = Literal["csv", "xlsx"]
MEDIA_TYPES = {"csv": "text/csv", "xlsx": "application/vnd.openxmlformats-officedocument.spreadsheetml.sheet"}
_FORMULA_SIGNS = ("=", "+", "-", "@")
_FIRST_YEAR = "1900"  # Excel has no earlier dates.


def format_for(path: Path) -> Format:
    """Refuses a path that will not do, before any work is spent."""
    if path.suffix.lower()[1:] not in MEDIA_TYPES or path.is_dir() or not path.parent.is_dir():
        raise UsageError(f"cannot write {path}; give a .csv or .xlsx file in a folder that exists")
    return "csv" if path.suffix.lower() == ".csv" else "xlsx"


def save(path: Path, content: bytes) -> None:
    try:
        path.write_bytes(content)
    except OSError as error:
        raise UsageError(f"cannot write {path} ({error.strerror}); the values are kept, so give another") from error


def spreadsheet(fields: Sequence[Field], rows: Sequence[Extracted], form: Format) -> bytes:
    """A column for each field, and then each one's page and quoted words."""
    if form == "csv":
        csv.writer(text := io.StringIO()).writerows(map(_inert, line) for line in _lines(fields, rows))
        return text.getvalue().encode("utf-8-sig", "replace")  # Without the mark, Excel takes it for a code page.
    options = {"strings_to_formulas": False, "strings_to_urls": False, "default_date_format": "yyyy-mm-dd"}
    with xlsxwriter.Workbook(file := io.BytesIO(), options | {"constant_memory": True}) as book:
        sheet = book.add_worksheet()
        sheet.add_write_handler(str, type(sheet).write_string)  # It would still take {=1} for a formula.
        sheet.freeze_panes(1, 1)
        sheet.set_column(0, 3 * len(fields), 24)
        for number, line in enumerate(_lines(fields, rows)):
            sheet.write_row(number, 0, line)
    return file.getvalue()


def shown(value: CellValue | date) -> str:
    return "" if value is None else ("no", "yes")[value] if isinstance(value, bool) else str(value)


def _lines(fields: Sequence[Field], rows: Sequence[Extracted]) -> Iterator[list[CellValue | date]]:
    names = [field.name for field in fields]
    yield ["Document", *names, *(f"{name} ({part})" for name in names for part in ("page", "quote"))]
    for row in rows:
        line: list[CellValue | date] = [row.name]
        for field in fields:
            value = row.values[field.name]
            is_date = field.type == "date" and isinstance(value, str) and value >= _FIRST_YEAR
            line.append(date.fromisoformat(str(value)) if is_date else value)
        for name in names:
            line += [row.quotes[name] and row.sources[name][0].page, row.quotes[name]]
        yield line


def _inert(value: CellValue | date) -> str:
    is_formula = isinstance(value, str) and value.lstrip().startswith(_FORMULA_SIGNS)
    return "'" * is_formula + shown(value)
