"""What the sheets of an XLSX file share: cell styles and strings."""

import re
import sqlite3
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from zipfile import ZipFile

from ragserve.documents.errors import corrupt
from ragserve.documents.markup import marks
from ragserve.documents.markup.archive import Attributes, Event, events, integer
from ragserve.documents.office.number_formats import BUILT_IN_FORMATS
from ragserve.documents.office.package import is_on, linked, theme_colours
from ragserve.documents.visibility import BLACK, WHITE, Colour, parse_colour

NOT_SHOWN = {"rPh", "extLst"}  # Pronunciation guides; extensions.
_ESCAPE = re.compile(r"_x([0-9A-Fa-f]{4})_")
_THEME_ORDER = {"0": "lt1", "1": "dk1", "2": "lt2", "3": "dk2"} | {str(n + 3): f"accent{n}" for n in range(1, 7)}
_INDEXED = {"0": "black", "1": "white", "8": "black", "9": "white"}
_SCRIPTS: dict[str, marks.Script] = {"superscript": "super", "subscript": "sub"}


@dataclass(frozen=True)
class Style:
    number_format: str = ""
    font: str = ""
    is_bold: bool = False
    is_struck: bool = False
    ink: Colour = BLACK
    fill: Colour = WHITE


def read_styles(archive: ZipFile, index: str) -> list[Style]:
    codes, styles = dict(BUILT_IN_FORMATS), []
    fonts: list[Style] = []
    fills: list[Colour] = []
    theme, pattern = theme_colours(archive, index), ""

    def colour(attributes: Attributes) -> Colour:
        if float(attributes.get("tint", 0)):
            return None
        name = _THEME_ORDER.get(attributes.get("theme", ""), "")
        return theme.get(name) or parse_colour(attributes.get("rgb") or _INDEXED.get(attributes.get("indexed", ""), ""))

    for part in linked(archive, index, "styles"):
        for event in events(archive, part, skip={"cellStyleXfs", "dxfs", "borders", "colors", "extLst", "Fallback"}):
            match event:
                case "start", "numFmt", {"numFmtId": key, "formatCode": code}:
                    codes[int(key)] = code
                case "start", "font", _:
                    fonts.append(Style())
                case "start", "b", attributes if fonts:
                    fonts[-1] = replace(fonts[-1], is_bold=is_on(attributes))
                case "start", "strike", attributes if fonts:
                    fonts[-1] = replace(fonts[-1], is_struck=is_on(attributes))
                case "start", "name", {"val": name} if fonts:
                    fonts[-1] = replace(fonts[-1], font=name)
                case "start", "color", attributes if fonts and not fills:
                    fonts[-1] = replace(fonts[-1], ink=colour(attributes))
                case "start", "fill", _:
                    fills.append(WHITE)
                case "start", "patternFill" | "gradientFill" as name, attributes if fills:
                    pattern = attributes.get("patternType", "none") if name == "patternFill" else name
                    fills[-1] = WHITE if pattern == "none" else None
                case "start", "fgColor", attributes if pattern == "solid":
                    fills[-1] = colour(attributes)
                case "start", "xf", attributes:
                    number, fill = integer(attributes, "fontId"), integer(attributes, "fillId")
                    font = fonts[number] if 0 <= number < len(fonts) else Style()
                    font = replace(font, fill=fills[fill] if 0 <= fill < len(fills) else WHITE)
                    styles.append(replace(font, number_format=codes.get(integer(attributes, "numFmtId"), "")))
    return styles


class RichText:
    """Takes the events inside one string. A run that has no font of its own has its cell's."""

    def __init__(self) -> None:
        self._runs: list[tuple[str, marks.Script]] = []
        self._runs_with_fonts: list[tuple[str, marks.Script]] = []
        self._font = ""
        self._script: marks.Script = None
        self._in_text = self._has_font = self._is_struck = False

    def feed(self, event: Event) -> None:
        match event:
            case "text", text, _:
                if self._in_text and not self._is_struck:
                    self._add(marks.symbols(unescape(text), self._font))
            case kind, "t", _:
                self._in_text = kind == "start"
            case "start", "r", _:
                self._script, self._font, self._has_font, self._is_struck = None, "", False, False
            case "start", "rPr", _:
                self._has_font = True
            case "start", "strike", attributes:
                self._is_struck = is_on(attributes)
            case "start", "vertAlign", {"val": position}:
                self._script = _SCRIPTS.get(position)
            case "start", "rFont", {"val": font}:
                self._font = font

    def texts(self) -> tuple[str, str]:
        """What shows, and what would in a cell whose own font cannot be seen."""
        return marks.joined(self._runs), marks.joined(self._runs_with_fonts)

    def _add(self, text: str) -> None:
        self._runs.append((text, self._script))
        self._runs_with_fonts += self._runs[-1:] * self._has_font


@contextmanager
def shared_strings(archive: ZipFile, index: str) -> Iterator[Callable[[int], tuple[str, str]]]:
    """Looks up what cells refer to by number. A nameless database stays in RAM until it grows, then spills."""
    with closing(sqlite3.connect("", check_same_thread=False)) as database:
        database.execute("CREATE TABLE strings (text TEXT, if_struck TEXT)")
        for part in linked(archive, index, "sharedStrings"):
            database.executemany("INSERT INTO strings VALUES (?, ?)", _strings(archive, part))

        def look_up(number: int) -> tuple[str, str]:
            found = database.execute("SELECT * FROM strings WHERE rowid = ?", [min(number + 1, 2**62)]).fetchone()
            if found is None:
                raise corrupt("a cell refers to text that is not in the file")
            return found

        yield look_up


def _strings(archive: ZipFile, part: str) -> Iterator[tuple[str, str]]:
    string = RichText()
    for event in events(archive, part, NOT_SHOWN):
        if event[:2] == ("end", "si"):
            yield string.texts()
            string = RichText()
        else:
            string.feed(event)


def unescape(text: str) -> str:
    if "_x" not in text:
        return text
    unescaped = _ESCAPE.sub(lambda match: chr(int(match[1], 16)), text)
    return unescaped.encode("utf-16", "surrogatepass").decode("utf-16", "replace")  # An emoji is two escapes.
