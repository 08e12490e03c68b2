"""Excel workbooks, a row at a time. Spreadsheet libraries hold a whole sheet, and all its empty cells, in memory."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, reduce
from itertools import chain
from zipfile import ZipFile

from ragserve.documents.blocks import Block, Heading, Row, Warn
from ragserve.documents.limits import MAX_COLUMNS, MAX_PIECE_CHARS, check_columns, check_size
from ragserve.documents.markup import marks
from ragserve.documents.markup.archive import Attributes, elements, events, integer, open_archive
from ragserve.documents.office.charts import read_chart
from ragserve.documents.office.drawing import read_drawing
from ragserve.documents.office.number_formats import show_number, show_truth
from ragserve.documents.office.package import addresses, is_on, linked, links, main_part
from ragserve.documents.office.sheets import SheetSettings, report_hidden, shown_rows
from ragserve.documents.office.workbook import NOT_SHOWN, RichText, Style, read_styles, shared_strings, unescape
from ragserve.documents.source import SourceFile
from ragserve.documents.visibility import is_lost

_AREA = re.compile(r"([A-Z]+)(\d+):([A-Z]+)(\d+)")
_AREAS = re.compile(r"([A-Z]+)(\d+)(?::([A-Z]+)(\d+))?")
_LINK_FORMULA = re.compile(r'HYPERLINK\(\s*"([^"]+)"\s*[,;]', re.IGNORECASE)
_PLAIN = Style()


@dataclass(frozen=True)
class _Workbook:
    archive: ZipFile
    shared_string: Callable[[int], tuple[str, str]]
    styles: Sequence[Style]
    from_1904: bool
    warn: Warn


@dataclass
class _Cell:
    attributes: Attributes
    value: str = ""
    formula: str | None = None
    inline: RichText | None = None


def read(source: SourceFile) -> Iterator[Block]:
    with open_archive(source) as archive:
        index = main_part(archive, "xl/workbook.xml")
        targets = links(archive, index)
        from_1904 = any(found.get("date1904") in ("1", "true") for found in elements(archive, index, "workbookPr"))
        with shared_strings(archive, index) as shared_string:
            workbook = _Workbook(archive, shared_string, read_styles(archive, index), from_1904, source.warn)
            for number, sheet in enumerate(elements(archive, index, "sheet"), start=1):
                link = targets.pop(sheet.get("r:id", ""), None)
                if link is None:
                    source.warn(f"sheet {number} is missing from the file; save or copy the file again")
                elif sheet.get("state", "visible") != "visible":
                    report_hidden(f"sheet {number} was", source.warn)
                else:
                    blocks = chain(_rows(workbook, link.part, number), _drawings(archive, link.part, number))
                    if first := next(blocks, None):  # An empty sheet's name would become a passage.
                        yield from chain([Heading(sheet.get("name", ""), 1, number), first], blocks)


def _drawings(archive: ZipFile, sheet: str, page: int) -> Iterator[Block]:
    for drawing in linked(archive, sheet, "drawing"):
        yield from read_drawing(archive, drawing, page)
        for chart in linked(archive, drawing, "chart"):
            yield from read_chart(archive, chart, page, warn=None)  # Its values are in the cells anyway.


def _rows(workbook: _Workbook, part: str, page: int) -> Iterator[Row]:
    """A sheet says much about its cells only after them, so it is read twice."""
    archive, settings, targets = workbook.archive, SheetSettings(), addresses(workbook.archive, part)
    linked_cells: dict[str, str] = {}
    painted: list[tuple[range, range]] = []  # The columns and rows whose colours are not only their cells' own.
    tables = linked(archive, part, "table")
    for event in chain(events(archive, part, {"sheetData", *NOT_SHOWN}), *(events(archive, table) for table in tables)):
        match event:
            case "start", "mergeCell", {"ref": area} if match := _AREA.fullmatch(area):
                settings.merged.append((int(match[2]) - 1, int(match[4]) - 1, _column(match[1]), _column(match[3])))
            case "start", "hyperlink", {"ref": area, "r:id": key} if key in targets:
                linked_cells[area.partition(":")[0]] = targets[key]
            case "start", "col", attributes if _is_hidden(attributes):
                last = min(integer(attributes, "max"), MAX_COLUMNS)
                settings.hidden_columns.update(range(max(integer(attributes, "min") - 1, 0), last))
            case "start", "filterColumn", _:
                settings.is_filtered = True
            case ("start", "conditionalFormatting", {"sqref": areas}) | ("start", "table", {"ref": areas}):
                for left, top, right, bottom in _AREAS.findall(areas):
                    painted.append(
                        (range(_column(left), _column(right or left) + 1), range(int(top) - 1, int(bottom or top)))
                    )
            case "start", "picture", _:
                painted.append((range(MAX_COLUMNS), range(2**31)))
    return shown_rows(_cells(workbook, part, page, linked_cells, painted), settings, page, workbook.warn)


def _is_hidden(attributes: Attributes) -> bool:
    """A folded group is only a closed panel, and is read."""
    return is_on(attributes, "hidden", default=False) and not integer(attributes, "outlineLevel")


def _cells(
    workbook: _Workbook, part: str, page: int, linked_cells: dict[str, str], painted: Sequence[tuple[range, range]]
) -> Iterator[tuple[int, bool, bool, list[str]]]:
    """Each row's index, whether it is hidden, whether it is bold, and its texts."""
    row: Attributes = {}
    cell = _Cell({})
    cells: list[str] = []
    number, row_chars, unsaved, element, is_bold = -1, 0, 0, "", True
    for event in events(workbook.archive, part, NOT_SHOWN):
        kind, data, attributes = event
        if cell.inline and (kind, data) != ("end", "c"):
            cell.inline.feed(event)
        elif kind == "text":
            if element == "v":
                cell.value += data
                check_size("one cell", len(cell.value), MAX_PIECE_CHARS)
            elif element == "f":
                cell.formula = data
        elif kind == "start":
            element = data
            if data == "c":
                cell = _Cell(attributes)
            elif data == "f":
                cell.formula = ""
            elif data == "is":
                cell.inline = RichText()
            elif data == "row":
                row, number = attributes, integer(attributes, "r", number + 2) - 1
                cells, row_chars, is_bold = [], 0, True
        elif data == "c":
            index, place = integer(cell.attributes, "s"), cell.attributes.get("r")
            style = workbook.styles[index] if 0 <= index < len(workbook.styles) else _PLAIN
            unsaved += cell.formula is not None and not cell.value and cell.attributes.get("t") != "str"
            column = _column(place.rstrip("0123456789")) if place else len(cells)
            if is_lost(style.ink, style.fill) and not any(column in xs and number in ys for xs, ys in painted):
                style = replace(style, is_struck=True)
            text = _linked(_show(workbook, cell, style), cell, linked_cells)
            if text or not place:
                check_columns(column + 1)
                cells += [""] * (column - len(cells)) + [text]
                row_chars, is_bold = row_chars + len(text), is_bold and (style.is_bold or not text)
                check_size("one row", row_chars, MAX_PIECE_CHARS)
            cell.inline = None
        elif data == "row":
            yield number, _is_hidden(row), is_bold, cells
        else:
            element = ""
    if unsaved:
        workbook.warn(
            f"{unsaved} formula(s) in sheet {page} have no saved result; open it in a spreadsheet and save it"
        )


def _show(workbook: _Workbook, cell: _Cell, style: Style) -> str:
    kind, value = cell.attributes.get("t", "n"), cell.value
    if cell.inline or (kind == "s" and value):
        text, if_struck = cell.inline.texts() if cell.inline else workbook.shared_string(int(value))
        return if_struck if style.is_struck else marks.symbols(text, style.font)
    if style.is_struck or not value.strip():
        return ""
    match kind:
        case "b":
            return show_truth(value in ("1", "true"))
        case "d":
            return value.replace("T", " ").removesuffix("Z").removesuffix(" 00:00:00")
        case "n":
            return show_number(float(value), style.number_format, workbook.from_1904)
    return unescape(value)


def _linked(text: str, cell: _Cell, linked_cells: dict[str, str]) -> str:
    formula = _LINK_FORMULA.match(cell.formula) if cell.formula else None
    address = formula[1] if formula else linked_cells.get(cell.attributes.get("r", ""))
    return text + marks.address_after(text, address) if text and address else text


@lru_cache(maxsize=1024)
def _column(letters: str) -> int:
    """A is 0, Z is 25 and AA is 26."""
    return reduce(lambda number, letter: number * 26 + ord(letter) - ord("A") + 1, letters.upper()[:4], 0) - 1
