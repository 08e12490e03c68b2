"""Word documents, as they read with every tracked change accepted."""

import re
from collections import defaultdict
from collections.abc import Iterator
from functools import cache
from itertools import chain

from ragserve.documents.blocks import Block, Heading, Paragraph, Row, SourceFile
from ragserve.documents.markup import marks
from ragserve.documents.markup.archive import Member, open_archive
from ragserve.documents.markup.flow import Flow, Look
from ragserve.documents.markup.marks import BULLET, ListCounter, ListLevel, equation, numeral
from ragserve.documents.markup.tree import ABSENT, Node, is_on
from ragserve.documents.office.drawing import Drawing, Theme, read_chart
from ragserve.documents.visibility import (
    BLACK,
    UNREAD,
    WHITE,
    Behind,
    letterhead,
    parse_colour,
    pictures_in,
    report_covered,
)

Properties = dict[str, str]
"""Those of a style, paragraph or run, by the name of their element."""

_NOT_SHOWN = {
    *("pPrChange", "rPrChange", "tcPrChange", "trPrChange", "sectPrChange"),  # What tracked changes removed.
    *("Fallback", "sdtPr", "sdtEndPr"),  # A second copy of a text box, for older programs; settings of controls.
    *("rt", "tabs"),  # Pronunciation guides; tab stops, which are called tab like the character.
}
_NOT_IN_FORCE = {"pPrChange", "rPrChange", "latentStyles", "Choice"}
_CHARACTERS = {"br": "\n", "cr": "\n", "tab": "\t", "ptab": "\t", "noBreakHyphen": "-"}
_SHAPES = ("anchor", "wsp", "shape", "rect", "roundrect", "oval")
_OF_MARGINS = ("headerReference", "footerReference", "titlePg")
_NUMERALS = {"lowerLetter": "a", "upperLetter": "A", "lowerRoman": "i", "upperRoman": "I", "decimalZero": "01"}
_PAGE_FIELD = re.compile(r"\s*(PAGE|NUMPAGES|SECTIONPAGES|PAGEREF)\b")
_HEADING_NAME = re.compile(r"heading ([1-9])|title", re.IGNORECASE)
_BODY_OUTLINE_LEVEL = 9
_MAX_INHERITANCE = 20
_RAISED_HALF_POINTS = 6
_EMUS_PER_POINT = 12_700


def read(source: SourceFile) -> Iterator[Block]:
    with open_archive(source) as archive:
        body = archive.main("word/document.xml")
        if body.linked("aFChunk"):
            source.warn("it embeds another file's content, which was not read; open it in Word and save it again")
        document = _WordFile(body)
        yield from document.read(body)
        for part in document.margins():
            for block in document.read(part):
                yield Paragraph(" ".join(block.cells) if isinstance(block, Row) else block.text, kind="margin")
        yield Heading("", 1)
        for part in (*body.linked("footnotes"), *body.linked("endnotes")):
            yield from document.read(part)
        for part in body.linked("diagramData"):
            yield from Drawing().read(part)


class _WordFile:
    def __init__(self, body: Member) -> None:
        self._body = self._part = body
        self._flow, self._theme = Flow(body.warn), cache(lambda: Theme().under(body))
        self._styles = _read_styles(body.linked_xml("styles", _NOT_IN_FORCE))
        self._numbering = _Numbering(body.linked_xml("numbering", _NOT_IN_FORCE))
        # What may lie behind any text. Which text lies under or over a floating shape is not in the file.
        self._floating = set(chain(*self._letterheads()))
        self._notes: dict[str, dict[str, int]] = {"footnote": {}, "endnote": {}}
        self._fields: list[tuple[str, Node]] = []  # The instruction and the form of each that is open.
        self._charts: list[Member] = []
        self._sections: list[Node] = []  # What they say of headers and footers.
        self._note, self._cell, self._is_header = "", Properties(), False

    def read(self, part: Member) -> Iterator[Block]:
        self._part, self._fields = part, []
        return self._content(part.xml(_NOT_SHOWN), self._styles[""], (WHITE,))

    def margins(self) -> list[Member]:
        """Word keeps a header or footer for first or even pages after it is switched off."""
        has_even = self._body.linked_xml("settings").values().get("evenAndOddHeaders")
        has_first = any(node.name == "titlePg" and is_on(node.get("val", "1")) for node in self._sections)
        is_off = {"first": not has_first, "even": not is_on(has_even)}
        unused = {self._body.target(node) for node in self._sections if is_off.get(node.get("type"))}
        return [part for part in self._body.linked("header", "footer") if part not in unused]

    def _content(self, parent: Node, run: Properties, behind: Behind) -> Iterator[Block]:
        """An element's properties come first in it, and hold for the rest."""
        flow, styles = self._flow, self._styles
        for node in parent.stream():
            match node.name:
                case "t":
                    for piece in node.stream():
                        flow.write(piece.data, self._look(run, behind, piece.data))
                        yield from flow.drain()
                case "rPr":
                    run = run | styles[(own := _properties(node)).get("rStyle", "?")] | own
                case "pPr":
                    style = styles[(own := _properties(node)).get("pStyle", "?")]
                    self._describe(style | own)
                    run, behind = run | style | {"shd": "auto"}, _behind({"shd": (style | own).get("shd", "")}, behind)
                    self._sections += node.child("sectPr").all(*_OF_MARGINS)
                case "sectPr":
                    self._sections += node.all(*_OF_MARGINS)
                case "tblPr" | "tcPr":
                    own = _properties(node)
                    behind = _behind(own, _behind(styles[own.get("tblStyle", "?")], behind))
                    self._cell = own if node.name == "tcPr" else self._cell
                case "background":
                    behind = (parse_colour(node.get("color")), *_picture(node.find("fill"), self._part))
                case "p":
                    yield from self._content(node, styles[""], behind)
                    flow.end_paragraph()
                    yield from flow.drain()
                    while self._charts:
                        yield from read_chart(self._charts.pop(0), None)
                case "tbl":
                    flow.table_edge()
                    yield from self._content(node, run, behind)
                    flow.table_edge()
                    yield from flow.drain()
                case "tr":
                    flow.begin_row()
                    self._is_header = False
                    yield from self._content(node, run, behind)
                    flow.end_row(self._is_header)
                case "tc":
                    yield from self._content(node, run, behind)
                    cell, self._cell = self._cell, {}
                    flow.end_cell(int(cell.get("gridSpan", 1)), merged_up=cell.get("vMerge", "restart") != "restart")
                case "txbxContent":
                    with flow.aside():
                        yield from self._content(node, run, behind)
                case "hyperlink":
                    flow.link(self._part.address(node) + f"#{node.get('anchor')}" * bool(node.get("anchor")))
                    yield from self._content(node, run, behind)
                    flow.link("")
                case "fldSimple":
                    self._follow_field("begin", node, run, behind)
                    yield from self._content(node, run, behind)
                    self._follow_field("end", node, run, behind)
                case "oMath":
                    flow.write_apart(equation(node))
                case "fldChar":
                    self._follow_field(node.get("fldCharType"), node, run, behind)
                case name if name not in ("", "del", "moveFrom"):
                    self._start(node, run, behind)
                    inside = self._enter_shape(node, behind) if name in _SHAPES else behind
                    yield from self._content(node, run, inside)

    def _start(self, node: Node, run: Properties, behind: Behind) -> None:
        flow = self._flow
        match node.name:
            case name if name in _CHARACTERS:
                flow.write(_CHARACTERS[name], self._look(run, behind))
            case "sym":
                font, code = node.get("font"), chr(int(node.get("char", "FFFD")[:4], 16))
                if (character := marks.symbols(code, font)) == "\ufffd" or "\ue000" <= character <= "\uf8ff":
                    flow.warn(f"a symbol in the font {font} could not be read; type it as a Unicode character")
                flow.write(character, self._look(run, behind))
            case "footnote" | "endnote" if not node.get("type"):
                self._note = self._note_label(node)
            case "footnoteRef" | "endnoteRef":
                flow.mark_item(self._note)
            case "footnoteReference" | "endnoteReference" if self._look(run, behind).shown("1", flow.warn):
                flow.write(self._note_label(node))
            case "docPr" | "shape":
                description = node.get("descr") or node.get("title") or node.get("alt")
                flow.write_apart(marks.picture(description), self._look(run, behind), then=" ")
            case "chart" if not self._look(run, behind).is_hidden:
                self._charts += filter(None, [self._part.target(node)])
            case "symEx":  # An emoji.
                flow.write(chr(int(node.get("char", "FFFD"), 16)), self._look(run, behind))
            case "OLEObject" if not self._look(run, behind).is_hidden:
                flow.warn("an embedded object, such as a sheet or an old equation, was not read; paste it as text")
            case "instrText" if self._fields:
                instruction, form = self._fields[-1]
                self._fields[-1] = (instruction + node.text)[:4096], form
            case "tblHeader":
                self._is_header = is_on(node.get("val", "1"))
            case "gridBefore":
                flow.end_cell(node.number("val"))

    def _enter_shape(self, shape: Node, behind: Behind) -> Behind:
        """What its own text is seen against."""
        fill = self._fill(shape, self._part)
        if self._part is self._body and _floats(shape):
            if shape.is_on("behindDoc") or "z-index:-" in shape.get("style"):
                self._floating.update([UNREAD], pictures_in(fill))
            elif fill and (shape.child("wrapNone") or (shape.get("style") and not shape.child("wrap").is_on("type"))):
                report_covered("that it floats over", self._flow.warn)
        return behind if shape.name == "anchor" else fill or (*behind, None)

    def _fill(self, shape: Node, part: Member) -> Behind:
        if shape.name in ("anchor", "wsp"):
            drawn = shape.all("wsp", "pic") if shape.name == "anchor" else [shape]
            return tuple(layer for one in drawn for layer in self._theme().shape_fill(one, part))
        colour = (parse_colour(shape.get("fillcolor", "white")),) * (shape.get("filled") not in ("f", "false"))
        return _picture(shape.child("imagedata", "fill"), part) or colour  # In the markup of Word 2003.

    def _letterheads(self) -> Iterator[Behind]:
        for part in self._body.linked("header", "footer"):
            for shape in filter(_floats, part.xml(_NOT_SHOWN).all(*_SHAPES)):
                top, extent = int(shape.child("positionV").find("posOffset").text or 0), shape.child("extent")
                yield letterhead(self._fill(shape, part), top / _EMUS_PER_POINT, extent.number("cy") / _EMUS_PER_POINT)

    def _describe(self, paragraph: Properties) -> None:
        level = int(paragraph.get("outlineLvl", _BODY_OUTLINE_LEVEL))
        self._flow.mark_heading(level + 1 if level < _BODY_OUTLINE_LEVEL else None)
        is_hidden = is_on(paragraph.get("vanish")) and "specVanish" not in paragraph  # That only runs a heading in.
        is_gone = is_hidden or "del" in paragraph or "moveFrom" in paragraph  # A struck clause still takes its number.
        if paragraph.get("numId", "0") != "0" and not is_gone:
            self._flow.mark_item(self._numbering.next_label(paragraph))

    def _note_label(self, note: Node) -> str:
        """Notes are numbered in the order that the text refers to them."""
        numbers = self._notes[kind := note.name.removesuffix("Reference")]
        return f"[{numeral(numbers.setdefault(note.get('id'), len(numbers) + 1), '1' if kind == 'footnote' else 'i')}]"

    def _follow_field(self, stage: str, node: Node, run: Properties, behind: Behind) -> None:
        if stage == "begin":
            form = node.find("checkBox", "ddList") if node.name == "fldChar" else ABSENT
            self._fields = [*self._fields[-20:], (node.get("instr"), form)]
        if self._fields and (address := marks.field_address(self._fields[-1][0])):
            self._flow.link("" if stage == "end" else address)
        if self._fields and stage == "end":
            _, form = self._fields.pop()
            values, choices = form.values(), [entry.get("val") for entry in form.all("listEntry")]
            chosen = values.get("checked") or values.get("result") or values.get("default", "0")
            if form.name == "checkBox":
                self._flow.write_apart(marks.TICKED if is_on(chosen) else marks.UNTICKED, self._look(run, behind))
            elif chosen.isdecimal() and int(chosen) < len(choices):
                self._flow.write(choices[int(chosen)], self._look(run, behind))

    def _look(self, run: Properties, behind: Behind, text: str = "") -> Look:
        height, half_points = run.get("position", ""), run.get("sz", "")
        is_raised = height.isdecimal() and int(height) >= _RAISED_HALF_POINTS and len(text) < 4
        # A list's entry is written when its field ends. Some programs also save it as text.
        is_replaced = any(form.name == "ddList" or _PAGE_FIELD.match(instruction) for instruction, form in self._fields)
        return Look(
            run.get("rFonts", ""),
            "super" if is_raised else marks.SCRIPTS.get(run.get("vertAlign", "")),
            int(half_points) / 2 if half_points.isdecimal() else 10,
            is_on(run.get("b")),
            is_replaced or any(is_on(run.get(name)) for name in ("strike", "dstrike", "vanish")),
            parse_colour(run.get("color", "")) or (BLACK if run.get("highlight") == "black" else None),
            (*_behind(run, behind), *self._floating),
        )


def _floats(shape: Node) -> bool:
    return shape.name == "anchor" or "position:absolute" in shape.get("style")


def _picture(reference: Node, part: Member) -> Behind:
    """A watermark is washed out by its `gain`."""
    return (part.target(reference).as_picture(),) if reference.get("r:id") and not reference.get("gain") else ()


def _properties(parent: Node) -> Properties:
    found: Properties = {}
    for node in parent:
        if node.name in ("pPr", "rPr", "numPr", "rPrDefault", "pPrDefault"):
            found = _properties(node) | found
        elif node.name == "shd":  # A pattern has no one colour.
            found["shd"] = node.get("fill", "auto") if node.get("val", "clear") in ("clear", "nil") else "pattern"
        else:
            found[node.name] = node.get("ascii") or node.get("val", "1")
    return found


def _behind(properties: Properties, further_back: Behind) -> Behind:
    fill = properties["highlight"] if is_on(properties.get("highlight")) else properties.get("shd") or "auto"
    return further_back if fill == "auto" else (parse_colour(fill),)


def _read_styles(root: Node) -> dict[str, Properties]:
    """Each style's properties, inherited ones included, by its id. The id "" stands for a paragraph with no style."""
    own: dict[str, Properties] = {}
    usual = ""
    for style in root.walk("docDefaults", "style"):
        properties = own[style.get("styleId")] = _properties(style)
        if style.get("type") == "paragraph" and style.is_on("default"):
            usual = style.get("styleId")
        if style.get("type") == "table" and style.find("shd"):  # It may shade any part of the table.
            properties["shd"] = "varies"
        # Word translates the ids (`berschrift1`) but never the names. The title is one level above heading 1.
        if match := _HEADING_NAME.fullmatch(properties.get("name", "")):
            properties.setdefault("outlineLvl", str(int(match[1] or 0) - 1))

    def resolved(style: str, depth: int = 0) -> Properties:
        parent = own.get(style, {}).get("basedOn")
        inherited = resolved(parent, depth + 1) if parent and depth < _MAX_INHERITANCE else {}
        if inherited.get("outlineLvl") == "-1":  # A subtitle is no second title.
            del inherited["outlineLvl"]
        return inherited | own.get(style, {})

    return defaultdict(dict, {style: resolved(style) for style in own} | {"": own.get("", {}) | resolved(usual)})


class _Numbering:
    """Counts a document's numbered paragraphs as they go by. Lists that share a definition share one count."""

    def __init__(self, root: Node) -> None:
        self._lists = {node.get("numId"): node for node in root.all("num")}
        self._definitions = {node.get("abstractNumId"): node for node in root.all("abstractNum")}
        # A definition may only name a list style, which another one defines.
        by_style = {node.values().get("styleLink", ""): node for node in self._definitions.values()}
        for key, node in self._definitions.items():
            self._definitions[key] = by_style.get(node.values().get("numStyleLink", "?"), node)
        self._depths = {level.child("pStyle").get("val", "?"): level.number("ilvl") for level in root.all("lvl")}
        self._counters: dict[Node, ListCounter] = defaultdict(ListCounter)
        self._started: set[tuple[Node, int]] = set()
        self._levels = cache(lambda node: {level.number("ilvl"): _level(level.values()) for level in node.all("lvl")})

    def next_label(self, paragraph: Properties) -> str:
        own = self._lists.get(paragraph["numId"], ABSENT)
        definition = self._definitions.get(own.child("abstractNumId").get("val"), ABSENT)
        depth = int(paragraph.get("ilvl") or self._depths.get(paragraph.get("pStyle", ""), 0))
        for override in own.all("lvlOverride") if (own, depth) not in self._started else ():
            if override.number("ilvl") == depth and (start := override.child("startOverride")):
                self._counters[definition].restart(depth, start.number("val"))
        self._started.add((own, depth))
        return self._counters[definition].next_label(self._levels(definition) | self._levels(own), depth)


def _level(values: Properties) -> ListLevel:
    style = values.get("numFmt", "")
    pattern = BULLET if style == "bullet" else values.get("lvlText", BULLET)[:100]
    numerals = "" if style == "none" else _NUMERALS.get(style, "1")
    return ListLevel(pattern, numerals, int(values.get("start", 1)), "isLgl" in values, values.get("lvlRestart") != "0")
