"""Word documents, as they read with every tracked change accepted."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from zipfile import ZipFile

from ragserve.documents.blocks import Block, Heading, Paragraph, Row, Warn
from ragserve.documents.markup import marks
from ragserve.documents.markup.archive import Attributes, Event, elements, events, integer, open_archive
from ragserve.documents.markup.equations import Equation
from ragserve.documents.markup.flow import Flow
from ragserve.documents.markup.numbering import numeral
from ragserve.documents.office.charts import read_chart
from ragserve.documents.office.drawing import read_drawing
from ragserve.documents.office.package import addresses, is_on, linked, links, main_part
from ragserve.documents.office.word_styles import PROPERTIES, Numbering, Properties, heading_level, read_styles
from ragserve.documents.source import SourceFile
from ragserve.documents.visibility import WHITE, Colour, is_lost, parse_colour

_NOT_SHOWN = {
    *("moveFrom", "pPrChange", "rPrChange", "tcPrChange", "trPrChange", "sectPr"),  # What tracked changes removed.
    *("Fallback", "sdtPr", "sdtEndPr"),  # A second copy of a text box, for older programs; settings of controls.
    *("rt", "tabs"),  # Pronunciation guides; tab stops, which are called tab like the character.
}
_CHARACTERS = {"br": "\n", "cr": "\n", "tab": "\t", "ptab": "\t", "noBreakHyphen": "-"}
_SCRIPTS: dict[str, marks.Script] = {"superscript": "super", "subscript": "sub"}
_RAISED_HALF_POINTS = 6
_PAGE_FIELDS = {"PAGE", "NUMPAGES", "SECTIONPAGES", "PAGEREF"}


def read(source: SourceFile) -> Iterator[Block]:
    with open_archive(source) as archive:
        body = main_part(archive, "word/document.xml")
        if linked(archive, body, "aFChunk"):
            source.warn("it embeds another file's content, which was not read; open it in Word and save it again")
        document = _WordFile(archive, body, source.warn)
        yield from document.read(body)
        for part in linked(archive, body, "header", "footer"):
            for block in document.read(part):
                yield Paragraph(" ".join(block.cells) if isinstance(block, Row) else block.text, kind="margin")
        yield Heading("", 1)
        for part in (*linked(archive, body, "footnotes"), *linked(archive, body, "endnotes")):
            yield from document.read(part)
        for part in linked(archive, body, "diagramData"):
            yield from read_drawing(archive, part, None)


class _WordFile:
    """What the parts of one document share."""

    def __init__(self, archive: ZipFile, main_part: str, warn: Warn) -> None:
        self.archive, self.warn = archive, warn
        self.styles = read_styles(archive, main_part)
        self.numbering = Numbering(archive, main_part)
        anchors = (
            anchor for part in linked(archive, main_part, "header") for anchor in elements(archive, part, "anchor")
        )
        self.paper: Colour = None if any(map(_is_behind_text, anchors)) else WHITE
        self._notes: dict[str, dict[str, int]] = {"footnote": {}, "endnote": {}}

    def read(self, part: str) -> Iterator[Block]:
        text = _WordText(self, part)
        for event in events(self.archive, part, _NOT_SHOWN):
            text.feed(event)
            if event[0] == "end" and event[1] in ("p", "t", "tr", "tbl"):
                yield from text.flow.drain()
                while event[1] == "p" and text.charts:
                    yield from read_chart(self.archive, text.charts.pop(0), None, self.warn)

    def note_label(self, kind: str, key: str) -> str:
        """Notes are numbered in the order that the text refers to them."""
        numbers = self._notes[kind]
        return f"[{numeral(numbers.setdefault(key, len(numbers) + 1), '1' if kind == 'footnote' else 'i')}]"


@dataclass
class _OpenParagraph:
    style: str = ""
    properties: Properties = field(default_factory=dict)
    run: Properties = field(default_factory=dict)
    is_removed: bool = False


@dataclass
class _WordField:
    instruction: str = ""
    is_ticked: bool | None = None
    choices: list[str] = field(default_factory=list)
    chosen: int = 0


class _WordText:
    def __init__(self, document: _WordFile, part: str) -> None:
        self.flow = Flow()
        self.charts: list[str] = []
        self._document = document
        self._addresses = addresses(document.archive, part)
        self._links = links(document.archive, part)
        self._paragraphs = [_OpenParagraph()]  # Text boxes nest them.
        self._fields: list[_WordField] = []
        self._equation: Equation | None = None
        self._text_element = self._note = ""
        self._in_properties = self._in_table_properties = self._merged_up = False
        self._fills: list[Colour] = [WHITE]  # Of each open table, cell and text box.
        self._deletions, self._columns = 0, 1

    def feed(self, event: Event) -> None:
        kind, name, attributes = event
        if self._equation:
            if (written := self._equation.feed(event)) is not None:
                self._equation = None
                self.flow.write_apart("" if self._deletions else written)
        elif kind == "start":
            self._start(name, attributes)
        elif kind == "end":
            self._end(name)
        elif self._text_element == "t":
            self._write(name)
        elif self._text_element == "instrText" and self._fields:
            self._fields[-1].instruction = (self._fields[-1].instruction + name)[:4096]

    def _start(self, name: str, attributes: Attributes) -> None:
        paragraph, styles = self._paragraphs[-1], self._document.styles
        match name:
            case "t" | "instrText":
                self._text_element = name
            case "r":
                paragraph.run = styles[""] | styles.get(paragraph.style, {})
            case "p":
                self._paragraphs.append(_OpenParagraph())
            case "pPr":
                self._in_properties = True
            case "pStyle":
                paragraph.style = attributes.get("val", "")
                paragraph.properties = styles.get(paragraph.style, {}) | paragraph.properties
            case "rStyle":
                paragraph.run |= styles.get(attributes.get("val", ""), {})
            case "tblStyle":
                self._fills[-1] = _behind(styles.get(attributes.get("val", ""), {}), self._fills[-1])
            case "shd" if self._in_table_properties:
                self._fills[-1] = _behind({name: attributes}, self._fills[-1])
            case "background" if self._document.paper:
                self._document.paper = parse_colour(attributes.get("color", ""))
            case "anchor" | "rect" if _is_behind_text(attributes):
                self._document.paper = None
            case _ if name in PROPERTIES:
                (paragraph.properties if self._in_properties else paragraph.run)[name] = attributes
            case "del":
                self._deletions += 1
                paragraph.is_removed |= self._in_properties
            case "oMath":
                self._equation = Equation()
            case "txbxContent":
                self.flow.begin_aside()
                self._fills.append(None)
            case "footnote" | "endnote" if "type" not in attributes:
                self._note = self._document.note_label(name, attributes.get("id", ""))
            case _:
                self._start_in_table(name, attributes)
                self._start_in_field(name, attributes)
                self._start_in_run(name, attributes)

    def _start_in_run(self, name: str, attributes: Attributes) -> None:
        match name:
            case _ if name in _CHARACTERS:
                self._write(_CHARACTERS[name])
            case "sym":
                font = attributes.get("font", "")
                character = marks.symbols(chr(int(attributes.get("char", "FFFD")[:4], 16)), font)
                if character == "\ufffd" or "\ue000" <= character <= "\uf8ff":
                    self._document.warn(
                        f"a symbol in the font {font} could not be read; type it as a Unicode character"
                    )
                self._write(character)
            case "footnoteReference" | "endnoteReference" if self._is_shown():
                self.flow.write(self._document.note_label(name.removesuffix("Reference"), attributes.get("id", "")))
            case "footnoteRef" | "endnoteRef":
                self.flow.mark_item(self._note)
            case "docPr" | "shape" if self._is_shown():
                if text := marks.picture(
                    attributes.get("descr") or attributes.get("title") or attributes.get("alt", "")
                ):
                    self.flow.write_apart(f"{text} ")
            case "chart" if self._is_shown() and (link := self._links.get(attributes.get("r:id", ""))):
                self.charts.append(link.part)
            case "OLEObject" if self._is_shown():
                self._document.warn(
                    "an embedded object, such as a sheet or an old equation, was not read; paste it as text"
                )
            case "hyperlink":
                address, anchor = self._addresses.get(attributes.get("r:id", ""), ""), attributes.get("anchor")
                self.flow.begin_link(f"{address}#{anchor}" if anchor else address)

    def _start_in_field(self, name: str, attributes: Attributes) -> None:
        current = self._fields[-1] if self._fields else _WordField()
        match name, attributes.get("fldCharType"):
            case ("fldChar", "begin") | ("fldSimple", _):
                self._fields = [*self._fields[-20:], _WordField(attributes.get("instr", ""))]
                self._begin_result(self._fields[-1])
            case "fldChar", "separate":
                self._begin_result(current)
            case "fldChar", "end":
                self._end_field()
            case "checkBox", _:
                current.is_ticked = False
            case "default" | "checked", _ if current.is_ticked is not None:
                current.is_ticked = is_on(attributes)
            case "result" | "default", _ if attributes.get("val", "").isdecimal() and not current.chosen:
                current.chosen = integer(attributes, "val")
            case "listEntry", _:
                current.choices.append(attributes.get("val", ""))

    def _start_in_table(self, name: str, attributes: Attributes) -> None:
        match name:
            case "tbl":
                self.flow.table_edge()
                self._fills.append(self._fills[-1])
            case "tc":
                self._fills.append(self._fills[-1])
            case "tblPr" | "tcPr":
                self._in_table_properties = True
            case "tr":
                self.flow.begin_row()
            case "tblHeader":
                self.flow.mark_header(is_on(attributes))
            case "gridBefore":
                self.flow.end_cell(integer(attributes, "val"))
            case "gridSpan":
                self._columns = integer(attributes, "val", 1)
            case "vMerge":
                self._merged_up = attributes.get("val") != "restart"

    def _end(self, name: str) -> None:
        match name:
            case "t" | "instrText":
                self._text_element = ""
            case "pPr":
                self._in_properties = False
                self._describe(self._paragraphs[-1])
            case "p":
                self._paragraphs.pop()
                self.flow.end_paragraph()
            case "del":
                self._deletions -= 1
            case "hyperlink":
                self.flow.end_link()
            case "fldSimple":
                self._end_field()
            case "txbxContent":
                self.flow.end_aside()
                self._fills.pop()
            case "tblPr" | "tcPr":
                self._in_table_properties = False
            case "tbl":
                self.flow.table_edge()
                self._fills.pop()
            case "tc":
                self._fills.pop()
                self.flow.end_cell(self._columns, merged_up=self._merged_up)
                self._columns, self._merged_up = 1, False
            case "tr":
                self.flow.end_row()

    def _describe(self, paragraph: _OpenParagraph) -> None:
        self.flow.mark_heading(heading_level(paragraph.properties))
        is_hidden = is_on(paragraph.properties.get("vanish", {"val": "0"}))
        if not (paragraph.is_removed or is_hidden):  # A clause that is only struck out still takes its number.
            label = self._document.numbering.next_label(paragraph.properties, paragraph.style)
            if label is not None:
                self.flow.mark_item(label)

    def _begin_result(self, current: _WordField) -> None:
        if address := marks.field_address(current.instruction):
            self.flow.begin_link(address)

    def _end_field(self) -> None:
        ended = self._fields.pop() if self._fields else _WordField()
        if marks.field_address(ended.instruction):
            self.flow.end_link()
        elif ended.is_ticked is not None and self._is_shown():
            self.flow.write_apart(marks.TICKED if ended.is_ticked else marks.UNTICKED)
        elif ended.chosen < len(ended.choices):
            self._write(ended.choices[ended.chosen])

    def _is_shown(self) -> bool:
        run = self._paragraphs[-1].run
        if self._deletions or any(is_on(run[name]) for name in ("strike", "dstrike", "vanish") if name in run):
            return False
        if ink := parse_colour(run["color"].get("val", "")) if "color" in run else None:
            fill, paper = _behind(run, _behind(self._paragraphs[-1].properties, self._fills[-1])), self._document.paper
            if is_lost(ink, paper if fill == WHITE else fill):
                return False
            if is_lost(ink, fill) and not paper:
                self._document.warn("white text was read, since a shape may lie behind it; delete it if it is hidden")
        # A list's entry is written when its field ends. Some programs also save it as text.
        return not any(open_.choices or _PAGE_FIELDS & set(open_.instruction.split()[:1]) for open_ in self._fields)

    def _write(self, text: str) -> None:
        if not self._is_shown():
            return
        run = self._paragraphs[-1].run
        script = _SCRIPTS.get(run.get("vertAlign", {}).get("val", ""))
        height = run.get("position", {}).get("val", "")
        if height.isdecimal() and int(height) >= _RAISED_HALF_POINTS and len(text) < 4:
            script = "super"
        half_points = run.get("sz", {}).get("val", "")
        size, is_bold = int(half_points) / 2 if half_points.isdecimal() else 10, "b" in run and is_on(run["b"])
        self.flow.write(marks.symbols(text, run.get("rFonts", {}).get("ascii", "")), script, size, is_bold)


def _behind(properties: Properties, further_back: Colour) -> Colour:
    shading, highlight = properties.get("shd", {}), properties.get("highlight", {}).get("val", "none")
    if highlight != "none" or shading.get("val", "clear") not in ("clear", "nil"):
        return parse_colour(highlight)  # A pattern has no one colour.
    return further_back if shading.get("fill", "auto") == "auto" else parse_colour(shading["fill"])


def _is_behind_text(shape: Attributes) -> bool:
    return is_on(shape, "behindDoc", default=False) or "z-index:-" in shape.get("style", "")
