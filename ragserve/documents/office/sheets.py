"""Excel workbooks as they are shown: values in their formats, merged cells, and nothing hidden.

XLSX is read a row at a time, since spreadsheet libraries hold a whole sheet, with all its empty cells, in memory.
"""

import io
import pickle
import re
import sqlite3
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass, field
from functools import cache, lru_cache, reduce
from itertools import chain, dropwhile, pairwise
from typing import NamedTuple

import xlrd

from ragserve.documents import limits, visibility
from ragserve.documents.blocks import Block, Heading, Row, SourceFile, TypedCell, Warn
from ragserve.documents.limits import check_columns, check_size, corrupt, locked
from ragserve.documents.markup import marks
from ragserve.documents.markup.archive import Member, is_encrypted_ole, open_archive
from ragserve.documents.markup.flow import PLAIN, Look
from ragserve.documents.markup.tree import ABSENT, Node, is_on
from ragserve.documents.office.drawing import NOT_SHOWN, Drawing, Theme, read_chart
from ragserve.documents.office.number_formats import BUILT_IN_FORMATS, show_number
from ragserve.documents.visibility import BLACK, UNREAD, WHITE, Behind, Colour, is_lost, parse_colour

Area = tuple[range, range]
"""Rows and columns, which count from 0."""
Runs = list[tuple[str, Look | None]]
"""A run that has no font of its own has its cell's."""
Value = Runs | str | float | bool
RawRow = tuple[int, bool, bool, list[str]]
"""A row's index, whether it is hidden, whether it is bold, and its cells."""

_NOT_SHOWN = {"rPh", "extLst"}  # Pronunciation guides; extensions.
_AREA = re.compile(r"([A-Z]+)(\d+)(?::([A-Z]+)(\d+))?")
_LINK_FORMULA = re.compile(r'HYPERLINK\(\s*"([^"]+)"\s*[,;]', re.IGNORECASE)
_ESCAPE = re.compile(r"_x([0-9A-Fa-f]{4})_")
_THEME_ORDER = {"0": "lt1", "1": "dk1", "2": "lt2", "3": "dk2"} | {str(n + 3): f"accent{n}" for n in range(1, 7)}
_INDEXED = {"0": "black", "1": "white", "8": "black", "9": "white"}
_USUAL_CELL_EMUS = {"col": 609_600, "row": 190_500}

_XLS_SHAPE = re.compile(rb"(?s)\x5d\0..\x15\0\x12\0[\x02\x03\x06\x1e]\0")  # The record of one, which xlrd passes over.
_XLS_BACKGROUND = re.compile(rb"(?s)\xe9\0..\x09\0\x01\0.{4}\x0c\0\0\0")  # And that of a sheet's picture.


class Style(NamedTuple):
    look: Look = PLAIN._replace(behind=())
    """A cell with no fill has nothing behind it but its sheet."""
    number_format: str = ""


@dataclass
class Sheet:
    page: int
    warn: Warn
    from_1904: bool
    merged: list[Area] = field(default_factory=list)
    hidden_columns: set[int] = field(default_factory=set)
    is_filtered: bool = False
    covered: list[Area] = field(default_factory=list)
    paper: Behind = (WHITE,)

    def show(self, value: Value, style: Style, address: str) -> str:
        look = style.look if style.look.behind else style.look.over(self.paper)
        if isinstance(value, list | str) and style.number_format.split(";")[3:] == [""]:  # No format for text.
            return ""
        if isinstance(value, list):
            looks = ((text, own._replace(behind=look.behind) if own else look) for text, own in value)
            text = marks.joined((seen, own.script) for text, own in looks if (seen := own.shown(text, self.warn)))
        elif value == "" or not look.shown("0", self.warn):
            return ""
        elif isinstance(value, bool):
            text = TypedCell(str(value).upper(), value)
        else:
            text = value if isinstance(value, str) else show_number(value, style.number_format, self.from_1904)
        return text + marks.address_after(text, address) if text and address else text

    def shown_rows(self, rows: Iterable[RawRow]) -> Iterator[Row]:
        """Those that are not among `rows` are blank."""
        starting: dict[int, list[Area]] = defaultdict(list)
        for area in self.merged:
            check_columns(max(area[1].start, area[1].stop - 1))
            starting[area[0].start].append(area)
        spans: dict[Area, str] = {}
        last_shown, has_hidden = -1, False
        for number, is_hidden, is_bold, cells in rows:
            spans |= {area: next(iter(cells[area[1].start :]), "") for area in starting.pop(number, ())}
            merged: set[int] = set()
            if spans and any(cells):
                spans = {area: text for area, text in spans.items() if number in area[0]}
                for (_, columns), text in spans.items():
                    cells += [""] * (columns.start + 1 - len(cells))
                    cells[columns.start : columns.stop] = [text] + [""] * len(cells[columns.start + 1 : columns.stop])
                    merged.update(columns[1:])
            if is_hidden and not self.is_filtered:
                has_hidden |= any(cells)
                last_shown += last_shown >= 0
                continue
            for column in self.hidden_columns.intersection(range(len(cells))):
                has_hidden, cells[column] = has_hidden or bool(cells[column]), ""
            if any(number in under and any(cells[columns.start : columns.stop]) for under, columns in self.covered):
                visibility.report_covered(f"on sheet {self.page}", self.warn)
            if any(cells):
                yield from [Row([], self.page)] * min(number - last_shown - 1, 2 * (last_shown >= 0))
                yield Row(cells, self.page, is_bold, frozenset(merged - self.hidden_columns))
                last_shown = number
        if has_hidden:
            visibility.report_hidden(f"rows or columns of sheet {self.page} were", self.warn)


def under_name(name: str, page: int, blocks: Iterator[Block]) -> Iterator[Block]:
    """Nothing for an empty sheet, whose name would become a passage."""
    blocks = dropwhile(lambda block: not (any(block.cells) if isinstance(block, Row) else block.text), blocks)
    if first := next(blocks, None):
        yield from chain([Heading(name, 1, page), first], blocks)


def read_xlsx(source: SourceFile) -> Iterator[Block]:
    # A nameless database stays in RAM until it grows, and then spills.
    with open_archive(source) as archive, closing(sqlite3.connect("", check_same_thread=False)) as strings:
        index = archive.main("xl/workbook.xml")
        root, seen = index.xml({"definedNames"}), set[Member]()
        workbook = _Workbook(index, strings, root.find("calcPr").is_on("fullCalcOnLoad"))
        for number, listed in enumerate(root.all("sheet"), start=1):
            if not (part := index.target(listed)) or part in seen:
                source.warn(f"sheet {number} is missing from the file; save or copy the file again")
            elif listed.get("state", "visible") != "visible":
                visibility.report_hidden(f"sheet {number} was", source.warn)
            else:
                sheet = Sheet(number, source.warn, root.find("workbookPr").is_on("date1904"))
                yield from under_name(listed.get("name"), number, workbook.read(part, sheet))
            seen.add(part)


class _Workbook:
    """What its sheets share: cell styles and strings."""

    def __init__(self, index: Member, strings: sqlite3.Connection, is_stale: bool) -> None:
        self._theme, self._strings, self._is_stale = Theme().under(index), strings, is_stale
        self._styles: dict[int, Style] = {}
        self._may_hide: list[bool] = []  # Each conditional format.
        self._read_styles(index.linked_xml("styles", {"cellStyleXfs", "borders", "colors", "extLst", "Fallback"}))
        strings.execute("CREATE TABLE strings (runs BLOB)")
        items = index.linked_xml("sharedStrings", _NOT_SHOWN).walk("si")
        strings.executemany("INSERT INTO strings VALUES (?)", ([pickle.dumps(self._runs(item))] for item in items))

    def read(self, part: Member, sheet: Sheet) -> Iterator[Block]:
        """A sheet says much about its cells only after them, so it is read twice."""
        addresses: dict[str, str] = {}
        painted: list[Area] = []  # Where colours are not only the cells' own.
        names = ("mergeCell", "hyperlink", "col", "filterColumn", "conditionalFormatting", "picture")
        tables = [table.xml() for table in part.linked("table")]
        painted += (area for table in tables for area in _areas(table.get("ref")))
        for node in chain(*(root.walk(*names) for root in (part.xml({"sheetData", *_NOT_SHOWN}), *tables))):
            match node.name:
                case "mergeCell":
                    sheet.merged += _areas(node.get("ref"))
                case "hyperlink":
                    addresses[node.get("ref").partition(":")[0]] = part.address(node)
                case "col" if _is_hidden(node):
                    sheet.hidden_columns.update(
                        range(node.number("min", 1) - 1, min(node.number("max"), limits.MAX_COLUMNS))
                    )
                case "filterColumn":
                    sheet.is_filtered = True
                case "picture":
                    sheet.paper = (part.target(node).as_picture(), WHITE)
                case "conditionalFormatting":
                    painted += _areas(node.get("sqref"))
                    if any(any(self._may_hide[rule.number("dxfId", 2**31) :][:1]) for rule in node):
                        cure = "delete those that should not be read"
                        part.warn(f"a conditional format may hide or strike out cells of sheet {sheet.page}; {cure}")
        for drawing in part.linked("drawing"):
            for anchor in drawing.xml(NOT_SHOWN).walk("twoCellAnchor", "oneCellAnchor", "absoluteAnchor"):
                if any(self._theme.shape_fill(shape, drawing) for shape in anchor.all("sp", "pic")):
                    sheet.covered.append((_under(anchor, "row", "y"), _under(anchor, "col", "x")))
        yield from sheet.shown_rows(self._rows(part, sheet, addresses, painted))
        for drawing in part.linked("drawing"):
            yield from Drawing(self._theme, (None, *visibility.pictures_in(sheet.paper))).read(drawing, sheet.page)
            for chart in drawing.linked("chart"):
                yield from read_chart(chart, sheet.page, is_all_there=True)

    def _rows(self, part: Member, sheet: Sheet, addresses: dict[str, str], painted: list[Area]) -> Iterator[RawRow]:
        number, unsaved = -1, 0
        is_computed = cache(lambda: not self._is_stale or _has_results(part))
        for row in part.xml(_NOT_SHOWN).walk("row"):
            number, cells, chars, is_bold = row.number("r", number + 2) - 1, list[str](), 0, True
            for cell in row.walk("c"):
                inner, place = {node.name: node for node in cell}, cell.get("r")
                style = self._styles.get(cell.number("s")) or Style()
                column, value = _column(place.rstrip("0123456789")) if place else len(cells), self._value(cell, inner)
                value = "" if "f" in inner and value == 0 and not is_computed() else value
                unsaved += "f" in inner and value == "" and cell.get("t") != "str"
                if painted and any(column in columns and number in rows for rows, columns in painted):
                    style = style._replace(look=style.look.over((*sheet.paper * (not style.look.behind), UNREAD)))
                formula = _LINK_FORMULA.match(inner["f"].text) if "f" in inner else None
                text = sheet.show(value, style, formula[1] if formula else addresses.get(place, ""))
                if text or not place:
                    check_columns(column + 1)
                    cells += [""] * (column - len(cells)) + [text]
                    chars, is_bold = chars + len(text), is_bold and (style.look.is_bold or not text)
                    check_size("one row", chars, limits.MAX_PIECE_CHARS)
            yield number, _is_hidden(row), is_bold, cells
        if unsaved:
            cure = "open it in a spreadsheet and save it"
            part.warn(f"{unsaved} formula(s) in sheet {sheet.page} have no saved result; {cure}")

    def _value(self, cell: Node, inner: dict[str, Node]) -> Value:
        if "is" in inner:
            return self._runs(inner["is"])
        if not (value := inner.get("v", ABSENT).text).strip():
            return ""
        match cell.get("t", "n"):
            case "n":
                return float(value)
            case "s":
                query = "SELECT runs FROM strings WHERE rowid = ?"
                if found := self._strings.execute(query, [min(int(value) + 1, 2**62)]).fetchone():
                    return pickle.loads(found[0])
                raise corrupt("a cell refers to text that is not in the file")
            case "b":
                return value in ("1", "true")
            case "d":
                return value.replace("T", " ").removesuffix("Z").removesuffix(" 00:00:00")
        return _unescaped(value)

    def _runs(self, string: Node) -> Runs:
        runs = ((run.child("t") or run, run.child("rPr")) for run in string if run.name in ("t", "r"))
        return [(_unescaped(text.text), self._font(font) if font else None) for text, font in runs]

    def _read_styles(self, root: Node) -> None:
        codes, fonts, fills = dict(BUILT_IN_FORMATS), dict[int, Look](), dict[int, Behind]()
        for node in root.walk("numFmt", "font", "fill", "xf", "dxf"):
            match node.name:
                case "numFmt":
                    codes[node.number("numFmtId")] = node.get("formatCode")
                case "font":
                    fonts[len(fonts)] = self._font(node)._replace(script=None)
                case "fill":
                    fills[len(fills)] = self._fill(node.child("patternFill"), node.find("gradientFill"))
                case "xf":
                    look, fill = fonts.get(node.number("fontId"), Look()), fills.get(node.number("fillId"), ())
                    style = Style(look._replace(behind=fill), codes.get(node.number("numFmtId"), ""))
                    self._styles[len(self._styles)] = style
                case "dxf":
                    look, paint = self._font(node.child("font")), node.find("bgColor")
                    is_unseen = is_lost(look.ink, self._colour(paint) if paint else WHITE)
                    self._may_hide.append(look.is_hidden or is_unseen or node.find("numFmt").get("formatCode") == ";;;")

    def _font(self, font: Node) -> Look:
        values, ink = font.values(), self._colour(colour) if (colour := font.child("color")) else BLACK
        name, script = values.get("name") or values.get("rFont", ""), marks.SCRIPTS.get(values.get("vertAlign", ""))
        return Look(name, script, 0, is_on(values.get("b")), is_on(values.get("strike")), ink)

    def _fill(self, pattern: Node, gradient: Node) -> Behind:
        if gradient:
            return tuple(map(self._colour, gradient.all("color"))) or (None,)
        by_kind: dict[str, Behind] = {"none": (), "solid": (self._colour(pattern.child("fgColor")),)}
        return by_kind.get(pattern.get("patternType", "none"), (None,))

    def _colour(self, node: Node) -> Colour:
        named, tint = self._theme.get(_THEME_ORDER.get(node.get("theme"), "?")), float(node.get("tint", "0"))
        colour = named or parse_colour(node.get("rgb") or _INDEXED.get(node.get("indexed"), ""))
        return visibility.shaded(colour, 1 - abs(tint), max(tint, 0))


def _has_results(sheet: Member) -> bool:
    """A library that cannot calculate saves 0 for every formula, and asks Excel to calculate on opening."""
    return any(cell.child("f") and cell.child("v").text not in ("", "0") for cell in sheet.xml(_NOT_SHOWN).walk("c"))


def _is_hidden(line: Node) -> bool:
    """A folded group is only a closed panel, and is read."""
    return line.is_on("hidden") and not line.number("outlineLevel")


def _areas(references: str) -> Iterator[Area]:
    for left, top, right, bottom in _AREA.findall(references):
        yield range(int(top) - 1, int(bottom or top)), range(_column(left), _column(right or left) + 1)


def _under(anchor: Node, unit: str, axis: str) -> range:
    """The rows or columns that a shape mostly lies on, as far as cells of the usual size show it, and at least one."""
    corners, size = (anchor.child("from"), anchor.child("to") or anchor.child("from")), _USUAL_CELL_EMUS[unit]
    start, end = (int(one.child(unit).text or 0) + int(one.child(f"{unit}Off").text or 0) / size for one in corners)
    shift, length = anchor.child("pos").number(axis) / size, anchor.child("ext").number(f"c{axis}") / size
    return range(first := round(start + shift - 0.25), max(round(end + shift + length), first + 1))


@lru_cache(maxsize=1024)
def _column(letters: str) -> int:
    """A is 0, Z is 25 and AA is 26."""
    return reduce(lambda number, letter: number * 26 + ord(letter) - ord("A") + 1, letters.upper()[:4], 0) - 1


def _unescaped(text: str) -> str:
    if "_x" not in text:
        return text
    unescaped = _ESCAPE.sub(lambda match: chr(int(match[1], 16)), text)
    return unescaped.encode("utf-16", "surrogatepass").decode("utf-16", "replace")  # An emoji is two escapes.


def read_xls(source: SourceFile) -> Iterator[Block]:
    """One of Excel 97-2003, a sheet at a time."""
    check_size("the file", source.size_bytes(), limits.MAX_HELD_BYTES)
    content, options = source.file.read(), {"formatting_info": True, "on_demand": True, "ragged_rows": True}
    try:
        book = xlrd.open_workbook(file_contents=content, logfile=io.StringIO(), **options)
    except xlrd.XLRDError as error:
        if "encrypted" in str(error) or is_encrypted_ole(source):
            raise locked() from error
        raise
    if _XLS_SHAPE.search(content):
        visibility.report_covered("on a sheet", source.warn)
    if _XLS_BACKGROUND.search(content):
        visibility.report_doubtful(source.warn)
    with book:
        fonts = {index: _xls_font(book, font) for index, font in enumerate(book.font_list)}
        styles = {index: _xls_style(book, style, fonts) for index, style in enumerate(book.xf_list)}
        for index in range(book.nsheets):
            if (cells := book.sheet_by_index(index)).visibility:
                visibility.report_hidden(f"sheet {index + 1} was", source.warn)
            else:
                sheet = Sheet(index + 1, source.warn, bool(book.datemode))
                sheet.merged = [(range(top, end), range(left, right)) for top, end, left, right in cells.merged_cells]
                sheet.hidden_columns = {column for column, info in cells.colinfo_map.items() if _is_xls_hidden(info)}
                sheet.is_filtered = ("_FilterDatabase", index) in ((one.name, one.scope) for one in book.name_obj_list)
                yield from under_name(cells.name, index + 1, sheet.shown_rows(_xls_rows(cells, sheet, fonts, styles)))
            book.unload_sheet(index)


def _xls_font(book: xlrd.Book, font: xlrd.formatting.Font) -> Look:
    look = Look(font.name, None, 0, font.weight >= 700, bool(font.struck_out), book.colour_map.get(font.colour_index))
    return look._replace(script="super" if font.escapement == 1 else "sub") if font.escapement else look


def _xls_style(book: xlrd.Book, style: xlrd.formatting.XF, fonts: dict[int, Look]) -> Style:
    fill, code = style.background, getattr(book.format_map.get(style.format_key), "format_str", None)
    behind = {0: (), 1: (book.colour_map.get(fill.pattern_colour_index),)}.get(fill.fill_pattern, (None,))
    look = fonts.get(style.font_index, PLAIN)._replace(behind=behind)
    return Style(look, code or BUILT_IN_FORMATS.get(style.format_key, ""))


def _is_xls_hidden(line: xlrd.sheet.Rowinfo | xlrd.sheet.Colinfo | None) -> bool:
    return bool(line and line.hidden and not line.outline_level)


def _xls_rows(
    cells: xlrd.sheet.Sheet, sheet: Sheet, fonts: dict[int, Look], styles: dict[int, Style]
) -> Iterator[RawRow]:
    for row in range(cells.nrows):
        texts, is_bold = [], True
        for column, cell in enumerate(cells.row(row)):
            value: Value = ""
            if cell.ctype == xlrd.XL_CELL_TEXT:
                changes = [(0, -1), *cells.rich_text_runlist_map.get((row, column), ()), (len(cell.value), -1)]
                value = [(cell.value[start:end], fonts.get(font)) for (start, font), (end, _) in pairwise(changes)]
            elif cell.ctype == xlrd.XL_CELL_ERROR:
                value = str(xlrd.error_text_from_code.get(cell.value, ""))
            elif cell.value != "":
                value = bool(cell.value) if cell.ctype == xlrd.XL_CELL_BOOLEAN else float(cell.value)
            style, link = styles.get(cell.xf_index, Style()), cells.hyperlink_map.get((row, column))
            texts.append(sheet.show(value, style, link.url_or_path if link and link.type == "url" else ""))
            is_bold &= style.look.is_bold or not texts[-1]
        yield row, _is_xls_hidden(cells.rowinfo_map.get(row)), is_bold, texts
