"""The text of a slide, diagram or drawing, which Office writes in DrawingML."""

import re
from collections.abc import Iterator
from zipfile import ZipFile

from ragserve.documents.blocks import Block
from ragserve.documents.markup import marks
from ragserve.documents.markup.archive import Attributes, Event, events, integer
from ragserve.documents.markup.equations import Equation
from ragserve.documents.markup.flow import Flow
from ragserve.documents.markup.numbering import BULLET, ListCounter, ListLevel
from ragserve.documents.office.package import addresses, is_on

# A picture of an equation, for older programs; formats that no text has; animations.
_NOT_SHOWN = {"Fallback", "lstStyle", "endParaRPr", "defRPr", "timing"}
_FURNITURE = {"sldNum", "sldImg"}
_NUMBERING = re.compile(r"(alphaLc|alphaUc|romanLc|romanUc)?.*?(ParenBoth|ParenR|Plain|)$")
_NUMERALS = {"alphaLc": "a", "alphaUc": "A", "romanLc": "i", "romanUc": "I"}
_PATTERNS = {"ParenBoth": "(%{})", "ParenR": "%{})", "Plain": "%{}", "": "%{}."}


def read_drawing(archive: ZipFile, part: str, page: int | None) -> Iterator[Block]:
    text = _DrawingText(addresses(archive, part), page)
    for event in events(archive, part, _NOT_SHOWN):
        text.feed(event)
        yield from text.flow.drain()


class _DrawingText:
    def __init__(self, addresses: dict[str, str], page: int | None) -> None:
        self.flow = Flow(page)
        self._addresses = addresses
        self._equation: Equation | None = None
        self._run: Attributes = {}
        self._cell: Attributes = {}
        self._font = self._symbol_font = self._address = self._open_address = ""
        self._in_text = self._in_title = self._first_row_is_header = self._is_page_number = False
        self._hidden_shapes: list[bool] = [False]
        self._counter, self._depth = ListCounter(), 0
        self._number: ListLevel | None = None
        self._is_new_paragraph = self._has_bullet = False

    def feed(self, event: Event) -> None:
        kind, name, attributes = event
        if self._equation:
            if (written := self._equation.feed(event)) is not None:
                self._equation = None
                self.flow.write_apart("" if self._hidden_shapes[-1] else written)
        elif kind == "start":
            self._start(name, attributes)
        elif kind == "end":
            self._end(name)
        elif self._in_text:
            self._write(name)

    def _start(self, name: str, attributes: Attributes) -> None:
        match name:
            case "sp" | "pic" | "grpSp" | "graphicFrame":
                self._hidden_shapes.append(self._hidden_shapes[-1])
            case "cNvPr":
                self._hidden_shapes[-1] |= is_on(attributes, "hidden", default=False)
                if not self._hidden_shapes[-1]:
                    self.flow.write(marks.picture(attributes.get("descr") or attributes.get("title", "")))
                    self.flow.end_paragraph()
            case "ph":
                self._in_title = attributes.get("type") in ("title", "ctrTitle")
                self._hidden_shapes[-1] |= attributes.get("type") in _FURNITURE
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
                self._run, self._font, self._symbol_font, self._address = {}, "", "", ""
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
                self._hidden_shapes.pop()
                self.flow.mark_heading(1 if self._in_title else None)
                self.flow.end_paragraph()
                self._in_title = False
            case "tbl":
                self.flow.table_edge()
            case "tc":
                self.flow.end_cell(merged_up=is_on(self._cell, "vMerge", default=False))
            case "tr":
                self.flow.end_row()

    def _write(self, text: str) -> None:
        if self._is_new_paragraph:  # An empty paragraph takes no number.
            self._is_new_paragraph = False
            self._label()
        if self._hidden_shapes[-1] or self._is_page_number or self._run.get("strike", "noStrike") != "noStrike":
            return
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
