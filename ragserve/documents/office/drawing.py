"""The text of a slide, diagram or drawing, which Office writes in DrawingML."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import chain
from zipfile import ZipFile

from ragserve.documents.blocks import Block, Warn
from ragserve.documents.markup import marks
from ragserve.documents.markup.archive import Attributes, Event, events, integer
from ragserve.documents.markup.equations import Equation
from ragserve.documents.markup.flow import Flow
from ragserve.documents.markup.numbering import BULLET, ListCounter, ListLevel
from ragserve.documents.office.package import addresses, is_on
from ragserve.documents.office.slides import Shape, behind, read_shapes
from ragserve.documents.pdf.geometry import Box
from ragserve.documents.visibility import Colour, is_lost, parse_colour

# A picture of an equation, for older programs; formats that no text has.
_NOT_SHOWN = {"Fallback", "lstStyle", "txStyles", "endParaRPr", "defRPr"}
_FURNITURE = {"sldNum", "sldImg"}
_NUMBERING = re.compile(r"(alphaLc|alphaUc|romanLc|romanUc)?.*?(ParenBoth|ParenR|Plain|)$")
_NUMERALS = {"alphaLc": "a", "alphaUc": "A", "romanLc": "i", "romanUc": "I"}
_PATTERNS = {"ParenBoth": "(%{})", "ParenR": "%{})", "Plain": "%{}", "": "%{}."}


@dataclass
class Backdrop:
    """What a slide inherits from its layout and master, which are read in the same way before it."""

    colours: dict[str, Colour] = field(default_factory=dict)
    paper: Colour = None
    shapes: list[Shape] = field(default_factory=list)
    placeholders: dict[str, Shape] = field(default_factory=dict)
    frame: Box | None = None
    warn: Warn | None = None


def read_drawing(archive: ZipFile, part: str, page: int | None, backdrop: Backdrop | None = None) -> Iterator[Block]:
    """Its shapes are added to `backdrop`."""
    backdrop = backdrop or Backdrop()
    text, inherited = _DrawingText(addresses(archive, part), page, backdrop), len(backdrop.shapes)
    for event in events(archive, part, _NOT_SHOWN):
        text.feed(event)
        if event[:2] == ("start", "spTgt"):  # What covers a shape may be animated away.
            for shape in backdrop.shapes[inherited:]:
                shape.is_opaque = False
    return chain(read_shapes(backdrop.shapes[inherited:], backdrop.frame, backdrop.warn), text.flow.drain())


class _DrawingText:
    def __init__(self, addresses: dict[str, str], page: int | None, backdrop: Backdrop) -> None:
        self.flow = Flow(page)
        self._addresses, self._backdrop = addresses, backdrop
        self._shape = Shape()
        self._open = [""]
        self._ink: Colour = None
        self._places: dict[str, tuple[int, int]] = {}
        self._groups = [(1.0, 1.0, 0.0, 0.0)]  # For each open group, the scale and shift that lead to the slide.
        self._traits: set[str] = set()
        self._placeholder: list[str] = []
        self._equation: Equation | None = None
        self._run: Attributes = {}
        self._cell: Attributes = {}
        self._font = self._symbol_font = self._address = self._open_address = ""
        self._is_footer = self._in_text = self._in_title = self._first_row_is_header = self._is_page_number = False
        self._hidden_shapes: list[bool] = [False]
        self._counter, self._depth = ListCounter(), 0
        self._number: ListLevel | None = None
        self._is_new_paragraph = self._has_bullet = False

    def feed(self, event: Event) -> None:
        kind, name, attributes = event
        if self._equation:
            if (written := self._equation.feed(event)) is not None:
                self._equation = None
                self._open.pop()
                self.flow.write_apart("" if self._hidden_shapes[-1] else written)
        elif kind == "start":
            self._start(name, attributes)
            self._start_in_look(name, attributes)
            self._open.append(name)
        elif kind == "end":
            self._open.pop()
            self._end(name)
        elif self._in_text:
            self._write(name)

    def _start(self, name: str, attributes: Attributes) -> None:
        match name:
            case "sp" | "pic" | "grpSp" | "graphicFrame":
                self._hidden_shapes.append(self._hidden_shapes[-1])
                self._shape, self._places, self._traits = Shape(is_filled=name != "sp"), {}, set()
                self._groups += self._groups[-1:] * (name == "grpSp")
            case "cNvPr":
                self._hidden_shapes[-1] |= is_on(attributes, "hidden", default=False)
                if not self._hidden_shapes[-1]:
                    self.flow.write(marks.picture(attributes.get("descr") or attributes.get("title", "")))
                    self.flow.end_paragraph()
            case "ph":
                self._in_title = attributes.get("type") in ("title", "ctrTitle")
                self._hidden_shapes[-1] |= attributes.get("type") in _FURNITURE
                self._placeholder = [attributes.get("idx", "0"), attributes.get("type", "body").replace("ctrT", "t")]
                self._is_footer = attributes.get("type") in ("ftr", "dt")
                like = next(filter(None, map(self._backdrop.placeholders.get, self._placeholder)), Shape())
                self._shape = Shape(like.box, like.is_filled or self._shape.is_filled, like.fill)
            case "txBody":
                self._counter = ListCounter()
            case "p":
                self._depth, self._number, self._has_bullet, self._is_new_paragraph = 0, None, False, True
            case "pPr":
                self._depth = integer(attributes, "lvl")
            case "buChar":
                self._has_bullet = True
            case "buAutoNum" if scheme := _NUMBERING.match(attributes.get("type", "")):
                pattern = _PATTERNS[scheme[2]].format(self._depth + 1)
                self._number = ListLevel(pattern, _NUMERALS.get(scheme[1], "1"), integer(attributes, "startAt", 1))
            case "r" | "fld":
                self._run, self._font, self._symbol_font, self._address, self._ink = {}, "", "", "", None
                self._is_page_number = attributes.get("type") == "slidenum"
            case "rPr":
                self._run = attributes
            case "latin":
                self._font = attributes.get("typeface", "")
            case "sym":
                self._symbol_font = attributes.get("typeface", "")
            case "hlinkClick":
                self._address = self._addresses.get(attributes.get("r:id", ""), "")
            case "t":
                self._in_text = True
            case "br":
                self.flow.write("\n")
            case "oMath":
                self._equation = Equation()
            case "tbl":
                self.flow.table_edge()
            case "tblPr":
                self._first_row_is_header = is_on(attributes, "firstRow", default=False)
            case "tr":
                self.flow.begin_row()
                self.flow.mark_header(self._first_row_is_header)
                self._first_row_is_header = False
            case "tc":
                self._cell = attributes

    def _start_in_look(self, name: str, attributes: Attributes) -> None:
        shape, backdrop, (owner, parent) = self._shape, self._backdrop, ["", *self._open][-2:]
        colour: Colour = None
        if name in ("srgbClr", "schemeClr", "prstClr", "sysClr"):
            value = attributes.get("lastClr") or attributes.get("val", "")
            colour = backdrop.colours.get(value) or parse_colour(value)
        elif parent.endswith("Clr"):  # A shade or a transparency of it, which is taken for unknown.
            owner, parent = ["", "", *self._open][-3:-1]
        match owner, parent, name:
            case _, "xfrm", _:
                across, down = ("cx", "cy") if "cx" in attributes else ("x", "y")
                self._places[name] = integer(attributes, across), integer(attributes, down)
            case _, _, "xfrm" if integer(attributes, "rot"):
                self._traits.add("turned")
            case _, _, "prstGeom" if attributes.get("prst") == "rect":
                self._traits.add("rectangle")
            case _, "spPr", "noFill" | "solidFill" | "gradFill" | "blipFill" | "pattFill" | "grpFill":
                shape.is_filled = name != "noFill" or "pic" in self._open
                self._traits.add("own fill")
            case _, _, "fillRef" if "own fill" not in self._traits:
                shape.is_filled = attributes.get("idx") != "0"
            case "spPr", "solidFill", _:
                shape.fill, shape.is_opaque = colour, bool(colour) and self._traits == {"rectangle", "own fill"}
            case "rPr", "solidFill", _:
                self._ink = colour
            case _, "rPr", "highlight" | "effectLst" | "ln":
                self._ink = None
            case (_, _, "bg") | ("bgPr", "solidFill", _) | (_, "bgRef", _):
                backdrop.paper = colour

    def _place(self) -> None:
        """A group's transform says where its own box lies, and which coordinates its shapes use inside that."""
        (x, y), (width, height), (across, down, left, top) = self._places["off"], self._places["ext"], self._groups[-1]
        box = Box(left + across * x, top + down * y, left + across * (x + width), top + down * (y + height))
        if "chExt" not in self._places:
            self._shape.box = box if width or height else None
            return
        (x, y), (width, height) = self._places.get("chOff", (0, 0)), self._places["chExt"]
        across, down = (box.right - box.left) / width if width else 1, (box.bottom - box.top) / height if height else 1
        self._groups[-1] = across, down, box.left - across * x, box.top - down * y

    def _end_cell(self) -> None:
        if is_on(self._cell, "hMerge", default=False):
            self.flow.skip_cells(1)
        else:
            self.flow.end_cell(merged_up=is_on(self._cell, "vMerge", default=False))

    def _end(self, name: str) -> None:
        match name:
            case "t":
                self._in_text = False
            case "p":
                self._follow_link("")
                if self._in_title:
                    self.flow.write(" ")
                else:
                    self.flow.end_paragraph()
            case "sp" | "pic" | "grpSp" | "graphicFrame":
                self.flow.mark_heading(1 if self._in_title else None)
                self.flow.end_paragraph()
                self._shape.blocks, is_hidden = self.flow.drain(), self._hidden_shapes.pop()
                self._backdrop.placeholders |= dict.fromkeys(self._placeholder, self._shape)
                if name == "grpSp":
                    self._groups.pop()
                if not is_hidden and (self._shape.blocks or name != "grpSp"):
                    self._backdrop.shapes.append(self._shape)
                self._shape, self._placeholder, self._in_title, self._is_footer = Shape(), [], False, False
            case "xfrm" if {"off", "ext"} <= self._places.keys():
                self._place()
            case "tbl":
                self.flow.table_edge()
            case "tc":
                self._end_cell()
            case "tr":
                self.flow.end_row()

    def _write(self, text: str) -> None:
        if self._is_new_paragraph:  # An empty paragraph takes no number.
            self._is_new_paragraph = False
            self._label()
        if self._hidden_shapes[-1] or self._is_page_number or self._run.get("strike", "noStrike") != "noStrike":
            return
        ink = None if self._address else self._ink  # A link has the theme's colour.
        if ink and is_lost(ink, behind(self._shape, self._backdrop.shapes, self._backdrop.paper)):
            return
        if self._is_footer:
            self.flow.mark_kind("margin")
        self._follow_link(self._address)
        text = re.sub("[\uf020-\uf0ff]", lambda match: marks.symbols(match[0], self._symbol_font), text)
        height = float(self._run.get("baseline", "0").rstrip("%"))
        self.flow.write(marks.symbols(text, self._font), "super" if height > 0 else "sub" if height < 0 else None)

    def _label(self) -> None:
        if self._number:
            self.flow.mark_item(self._counter.next_label({self._depth: self._number}, self._depth))
            return
        self._counter.reached = {depth: n for depth, n in self._counter.reached.items() if depth < self._depth}
        if self._has_bullet:
            self.flow.mark_item(BULLET)

    def _follow_link(self, address: str) -> None:
        """One link may be spread over several runs."""
        if address != self._open_address:
            self.flow.end_link()
            self.flow.begin_link(address)
            self._open_address = address
