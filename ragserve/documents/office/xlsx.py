"""Excel workbooks, a row at a time. Spreadsheet libraries hold a whole sheet, and all its empty cells, in memory."""

import pickle
import re
import sqlite3
from collections.abc import Iterator
from contextlib import closing
from functools import lru_cache, reduce
from itertools import chain

from ragserve.documents.blocks import Block, SourceFile
from ragserve.documents.limits import MAX_COLUMNS, MAX_PIECE_CHARS, check_columns, check_size, corrupt
from ragserve.documents.markup import marks
from ragserve.documents.markup.archive import Member, open_archive
from ragserve.documents.markup.flow import Look
from ragserve.documents.markup.tree import ABSENT, Node, is_on
from ragserve.documents.office.drawing import NOT_SHOWN, Drawing, Theme, read_chart
from ragserve.documents.office.sheets import BUILT_IN_FORMATS, Area, RawRow, Runs, Sheet, Style, Value, under_name
from ragserve.documents.visibility import (
    BLACK,
    UNREAD,
    WHITE,
    Behind,
    Colour,
    is_lost,
    parse_colour,
    pictures_in,
    report_hidden,
    shaded,
)

_NOT_SHOWN = {"rPh", "extLst"}  # Pronunciation guides; extensions.
_AREA = re.compile(r"([A-Z]+)(\d+)(?::([A-Z]+)(\d+))?")
_LINK_FORMULA = re.compile(r'HYPERLINK\(\s*"([^"]+)"\s*[,;]', re.IGNORECASE)
_ESCAPE = re.compile(r"_x([0-9A-Fa-f]{4})_")
_THEME_ORDER = {"0": "lt1", "1": "dk1", "2": "lt2", "3": "dk2"} | {str(n + 3): f"accent{n}" for n in range(1, 7)}
_INDEXED = {"0": "black", "1": "white", "8": "black", "9": "white"}
_USUAL_CELL_EMUS = {"col": 609_600, "row": 190_500}


def read(source: SourceFile) -> Iterator[Block]:
    # A nameless database stays in RAM until it grows, and then spills.
    with open_archive(source) as archive, closing(sqlite3.connect("", check_same_thread=False)) as strings:
        index = archive.main("xl/workbook.xml")
        root, seen = index.xml({"definedNames"}), set[Member]()
        workbook = _Workbook(index, strings)
        for number, listed in enumerate(root.all("sheet"), start=1):
            if not (part := index.target(listed)) or part in seen:
                source.warn(f"sheet {number} is missing from the file; save or copy the file again")
            elif listed.get("state", "visible") != "visible":
                report_hidden(f"sheet {number} was", source.warn)
            else:
                sheet = Sheet(number, source.warn, root.find("workbookPr").is_on("date1904"))
                yield from under_name(listed.get("name"), number, workbook.read(part, sheet))
            seen.add(part)


class _Workbook:
    """What its sheets share: cell styles and strings."""

    def __init__(self, index: Member, strings: sqlite3.Connection) -> None:
        self._theme, self._strings = Theme().under(index), strings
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
                    sheet.hidden_columns.update(range(node.number("min", 1) - 1, min(node.number("max"), MAX_COLUMNS)))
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
            yield from Drawing(self._theme, (None, *pictures_in(sheet.paper))).read(drawing, sheet.page)
            for chart in drawing.linked("chart"):
                yield from read_chart(chart, sheet.page, is_all_there=True)

    def _rows(self, part: Member, sheet: Sheet, addresses: dict[str, str], painted: list[Area]) -> Iterator[RawRow]:
        number, unsaved = -1, 0
        for row in part.xml(_NOT_SHOWN).walk("row"):
            number, cells, chars, is_bold = row.number("r", number + 2) - 1, list[str](), 0, True
            for cell in row.walk("c"):
                inner, place = {node.name: node for node in cell}, cell.get("r")
                style = self._styles.get(cell.number("s")) or Style()
                column, value = _column(place.rstrip("0123456789")) if place else len(cells), self._value(cell, inner)
                unsaved += "f" in inner and value == "" and cell.get("t") != "str"
                if painted and any(column in columns and number in rows for rows, columns in painted):
                    style = style._replace(look=style.look.over((*sheet.paper * (not style.look.behind), UNREAD)))
                formula = _LINK_FORMULA.match(inner["f"].text) if "f" in inner else None
                text = sheet.show(value, style, formula[1] if formula else addresses.get(place, ""))
                if text or not place:
                    check_columns(column + 1)
                    cells += [""] * (column - len(cells)) + [text]
                    chars, is_bold = chars + len(text), is_bold and (style.look.is_bold or not text)
                    check_size("one row", chars, MAX_PIECE_CHARS)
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
        return shaded(colour, 1 - abs(tint), max(tint, 0))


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
