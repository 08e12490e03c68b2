"""OpenDocument texts, spreadsheets and presentations, which share their markup. A cell is read as it was shown."""

import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from datetime import datetime
from itertools import groupby
from zipfile import ZipFile

from ragserve.documents.blocks import Block, Heading, Row, TypedCell, Warn
from ragserve.documents.errors import locked
from ragserve.documents.limits import MAX_COLUMNS
from ragserve.documents.markup import marks
from ragserve.documents.markup.archive import Attributes, Event, elements, events, integer, open_archive, resolve
from ragserve.documents.markup.equations import Equation
from ragserve.documents.markup.flow import Flow
from ragserve.documents.markup.numbering import ListCounter
from ragserve.documents.office.open_styles import OUTLINE, OpenStyles, is_shown, script_of
from ragserve.documents.office.sheets import report_hidden
from ragserve.documents.office.slides import Shape, read_shapes
from ragserve.documents.pdf.geometry import Box
from ragserve.documents.source import SourceFile

_NOT_SHOWN = {
    *("annotation", "automatic-styles", "binary-data", "tracked-changes", "ruby-text"),
    *("page-number", "page-count", "number"),  # The last is a copy of a list's number, which may be stale.
}
_VALUES = ("value", "date-value", "time-value", "boolean-value", "string-value")
_CONTROLS = {"checkbox", "radio", "text", "textarea", "combobox", "listbox", "formatted-text"}
_STYLED = {"p", "h", "span", "a", "table-cell", "table-row", "table", "page", "section", "frame"}
_SHAPES = {"frame", "custom-shape", "rect", "ellipse"}
_POINTS = {"pt": 1, "cm": 72 / 2.54, "mm": 72 / 25.4, "in": 72}
_MAX_SPACES = 80
_MAX_ROW_COPIES = 1000
_MANIFEST = "META-INF/manifest.xml"
_MAX_HELD_BLOCKS = 1000


def read(source: SourceFile) -> Iterator[Block]:
    with open_archive(source) as archive:
        if _MANIFEST in archive.NameToInfo and list(elements(archive, _MANIFEST, "encryption-data")):
            raise locked()
        text = _OpenText(archive, OpenStyles(archive, "content.xml"), source.warn)
        for page, blocks in groupby(_blocks(archive, text, source.warn), lambda block: block.page):
            yield from _titled(blocks, text.sheet_name, page)


def _blocks(archive: ZipFile, text: "_OpenText", warn: Warn) -> Iterator[Block]:
    for event in events(archive, "content.xml", _NOT_SHOWN):
        text.feed(event)
        yield from text.drain()
        while event[0] == "end" and event[1] in ("page", "table", *["p"] * (not text.flow.page)) and text.charts:
            part = text.charts.pop(0)
            chart = _OpenText(archive, OpenStyles(archive, part), warn)
            for inner in events(archive, part, _NOT_SHOWN):
                chart.feed(inner)
                yield from (replace(block, page=text.flow.page) for block in chart.flow.drain())


def _titled(blocks: Iterator[Block], sheet_name: str, page: int | None) -> Iterator[Block]:
    """A sheet under its name, or a slide under its title, which need not be its first shape. Nothing if it is empty."""
    if page is None:
        yield from blocks
        return
    held: list[Block] = []
    title = Heading(sheet_name, 1, page)
    for block in blocks:
        if isinstance(block, Heading) and not title.text:
            title = block
        else:
            held.append(block)
        if len(held) >= _MAX_HELD_BLOCKS:
            break
    is_empty = not any(any(block.cells) if isinstance(block, Row) else block.text for block in held)
    if not (sheet_name and is_empty and len(held) < _MAX_HELD_BLOCKS):
        yield title
    yield from held
    yield from blocks


class _OpenText:
    def __init__(self, archive: ZipFile, styles: OpenStyles, warn: Warn) -> None:
        self.flow = Flow()
        self.charts: list[str] = []
        self.sheet_name = ""
        self._archive, self._styles, self._warn = archive, styles, warn
        self._formats: list[Attributes] = [{}]
        self._open: list[str] = [""]
        self._paragraphs = 0
        self._cell: Attributes = {}
        self._cell_has_text = self._is_spreadsheet = self._in_title = self._item_is_new = False
        self._row_copies, self._column, self._listed_columns = 1, 0, 0
        self._paper = styles.paper
        self._shapes: list[Shape] = []
        self._hidden_columns: set[int] = set()
        self._column_styles: dict[int, str] = {}
        self._lists: list[tuple[str, ListCounter]] = []
        self._counters: dict[str, ListCounter] = defaultdict(ListCounter)
        self._label: str | None = None
        self._controls: dict[str, str] = {}
        self._control = self._description = ""

    def feed(self, event: Event) -> None:
        kind, name, attributes = event
        if kind == "start":
            if name in _SHAPES and self._is_on_slide():
                self._shapes.append(Shape(_box(attributes)))
            fill = self._styles.of(attributes.get("style-name", "")).get("fill") if name in _SHAPES else "none"
            if name in ("image", "polygon", "path") or (fill or ("none" if name == "frame" else "solid")) != "none":
                self._paper = None  # It may lie behind any text that follows.
            if name in _STYLED:
                self._formats.append(self._format(name, attributes))
            self._start(name, attributes)
            self._start_in_table(name, attributes)
            self._start_in_list(name, attributes)
            self._open.append(name)
        elif kind == "end":
            self._open.pop()
            self._end(name)
            if name in _STYLED:
                self._formats.pop()
            if name in _SHAPES and self._is_on_slide():
                self._shapes[-1].blocks = self.flow.drain()
        elif self._open[-1] in ("title", "desc"):
            self._description += f"{name} "[: 2000 - len(self._description)]
        elif self._open[-1] == "note-citation":
            self._write(f"[{name}]")
            self._label = f"[{name}]"
        elif self._paragraphs:
            self._write(name.replace("\n", " "))

    def drain(self) -> list[Block]:
        """A slide's blocks wait for its end, or its notes, to be put in order."""
        if "page" in self._open and "notes" not in self._open:
            return []
        shapes, self._shapes = self._shapes, []
        return [*read_shapes(shapes, None), *self.flow.drain()] if shapes else self.flow.drain()

    def _is_on_slide(self) -> bool:
        return next((name for name in reversed(self._open) if name != "g"), "") == "page"

    def _format(self, name: str, attributes: Attributes) -> Attributes:
        """An element inherits the format of those around it. `left out` cannot be undone further in."""
        usual = self._column_styles.get(self._column, "") if name == "table-cell" else ""
        own = self._styles.of(attributes.get("style-name", usual))
        what = ""
        if name == "page" and own.get("visibility") == "hidden":
            what = f"slide {(self.flow.page or 0) + 1} was"
        elif name == "table" and self._is_spreadsheet and own.get("display") == "false":
            what = f"sheet {(self.flow.page or 0) + 1} was"
        elif self._is_collapsed(attributes, "table-row-group") or (
            name == "table-cell" and self._column in self._hidden_columns
        ):
            what = f"rows or columns of sheet {self.flow.page} were"
        elif attributes.get("display") == "none":
            return {"left out": ""}
        return {"left out": what} if what else {**self._formats[-1], **own}

    def _is_collapsed(self, attributes: Attributes, group: str) -> bool:
        """A folded group is only a closed panel, and is read."""
        return attributes.get("visibility") == "collapse" and group not in self._open

    def _write(self, text: str) -> None:
        style = self._formats[-1]
        if "left out" in style:
            if style["left out"] and text.strip():
                report_hidden(style["left out"], self._warn)
        elif is_shown(style, self._paper):
            text = marks.symbols(text, style.get("font-name", "").removesuffix("1"))
            size = 0 if self.flow.page else _points(style.get("font-size", "")) or 12
            self.flow.write(text, script_of(style), size, style.get("font-weight") == "bold")

    def _start(self, name: str, attributes: Attributes) -> None:
        match name:
            case "s":
                self._write(" " * min(integer(attributes, "c", 1), _MAX_SPACES))
            case "tab" | "line-break":
                self._write("\t" if name == "tab" else "\n")
            case "p" | "h":
                self._start_paragraph(name, attributes)
            case "a":
                self.flow.begin_link(attributes.get("href", ""))
            case "note-body" | "text-box" | "custom-shape":
                self.flow.begin_aside()
            case "frame":
                self._in_title = attributes.get("class") == "title"
            case "page":
                self.flow.page, self._paper = (self.flow.page or 0) + 1, self._styles.paper
            case "object":
                self._embed(resolve("", attributes.get("href", "")) + "/content.xml")
            case "fieldmark" if attributes.get("type", "").endswith("FORMCHECKBOX"):
                self._control = marks.UNTICKED
            case "param" if self._open[-1] == "fieldmark" and attributes.get("value") == "true":
                self._control = marks.TICKED if attributes.get("name") == "Checkbox_Checked" else self._control
            case _ if name in _CONTROLS and "id" in attributes:
                self._control = attributes["id"]
                self._controls[self._control] = _control_text(name, attributes)
            case "option" if attributes.get("current-selected") == "true":
                self._controls[self._control] = attributes.get("label", "")
            case "control":
                self._write(f" {self._controls.get(attributes.get('control', ''), '')} ")

    def _start_paragraph(self, name: str, attributes: Attributes) -> None:
        self._paragraphs += 1
        self._cell_has_text = True
        level = integer(attributes, "outline-level", 1) if name == "h" else None
        if self._lists and self._open[-1] == "list-item" and self._item_is_new:
            style, counter = self._lists[-1]
            self._label = counter.next_label(self._styles.lists[style], len(self._lists) - 1)
            self._item_is_new = False
        elif (
            level
            and not self._lists
            and level - 1 in self._styles.lists[OUTLINE]
            and "is-list-header" not in attributes
        ):
            self._label = self._counters[OUTLINE].next_label(self._styles.lists[OUTLINE], level - 1)
        if self._label:
            self.flow.mark_item(self._label)
        self._label = None
        self.flow.mark_heading(1 if self._in_title else level)

    def _start_in_list(self, name: str, attributes: Attributes) -> None:
        if name == "list" and self._lists and self._open[-1].startswith("list-"):
            self._lists.append((attributes.get("style-name") or self._lists[-1][0], self._lists[-1][1]))
        elif name == "list":
            style = attributes.get("style-name", "")
            earlier = attributes.get("continue-list") or (attributes.get("continue-numbering") == "true" and style)
            counter = self._counters[earlier] if earlier else ListCounter()
            self._counters[style] = self._counters[attributes.get("id", style)] = counter
            self._lists.append((style, counter))
        elif name == "list-item":
            self._item_is_new = True  # Only its first paragraph is numbered, and none if it just holds a deeper list.
            if self._lists and "start-value" in attributes:
                self._lists[-1][1].restart(len(self._lists) - 1, integer(attributes, "start-value"))

    def _start_in_table(self, name: str, attributes: Attributes) -> None:
        match name:
            case "spreadsheet":
                self._is_spreadsheet, self.flow.page = True, 0
            case "table":
                if self._is_spreadsheet:
                    self.flow.page = (self.flow.page or 0) + 1
                    self.sheet_name = attributes.get("name", "")
                self._hidden_columns, self._column_styles, self._listed_columns = set(), {}, 0
                self.flow.table_edge()
            case "table-column":
                first = self._listed_columns
                self._listed_columns = min(first + integer(attributes, "number-columns-repeated", 1), MAX_COLUMNS)
                style = attributes.get("default-cell-style-name", "")
                self._column_styles |= dict.fromkeys(range(first, self._listed_columns), style)
                if self._is_collapsed(attributes, "table-column-group"):
                    self._hidden_columns.update(range(first, self._listed_columns))
            case "table-row":
                self.flow.begin_row()
                self._row_copies, self._column = integer(attributes, "number-rows-repeated", 1), 0
            case "table-cell" | "covered-table-cell":
                self._cell, self._cell_has_text = attributes, False

    def _end(self, name: str) -> None:
        match name:
            case "p" | "h":
                self._paragraphs -= 1
                if self._in_title:
                    self.flow.write(" ")
                else:
                    self.flow.end_paragraph()
            case "a":
                self.flow.end_link()
            case "list":
                self._lists.pop()
            case "note-body" | "text-box" | "custom-shape":
                self.flow.end_aside()
                self._in_title = False
            case "fieldmark":
                self._write(self._control if self._control in (marks.TICKED, marks.UNTICKED) else "")
                self._control = ""
            case "frame":
                if description := marks.picture(self._description):
                    self._write(f" {description} " if self._paragraphs else description)
                if not self._paragraphs:
                    self.flow.end_paragraph()
                self._description = ""
            case "table":
                self.flow.table_edge()
            case "table-cell" | "covered-table-cell":
                self._end_cell(is_covered=name != "table-cell")
            case "table-row":
                self.flow.mark_header(self._open[-1] == "table-header-rows")
                self.flow.end_row(0 if "left out" in self._formats[-1] else min(self._row_copies, _MAX_ROW_COPIES))

    def _end_cell(self, is_covered: bool) -> None:
        copies = integer(self._cell, "number-columns-repeated", 1)
        self._column += copies
        if is_covered:
            self.flow.skip_cells(copies)
            return
        if not self._cell_has_text:  # Scripts often write a cell's value and no text.
            self._write(next((self._cell[key] for key in _VALUES if key in self._cell), ""))
        self.flow.end_cell(copies, integer(self._cell, "number-rows-spanned", 1), copies, typed=self._typed)

    def _typed(self, text: str) -> str:
        """A format may show a loss by its colour alone."""
        with suppress(KeyError, ValueError):
            return TypedCell.of(text, datetime.fromisoformat(self._cell["date-value"]))
        if "value" not in self._cell:
            return text
        is_unsigned = (value := float(self._cell["value"])) < 0 and re.fullmatch(r"[^-−(]*[1-9][^-−(]*", text)
        return TypedCell.of(f"-{text}" if is_unsigned else text, value)

    def _embed(self, part: str) -> None:
        """An equation is written in its place. A chart, which holds a table of its values, follows the paragraph."""
        if part not in self._archive.NameToInfo or "left out" in self._formats[-1]:
            return
        inner = events(self._archive, part)
        if next(inner)[1] != "math":
            self.charts.append(part)
            return
        equation = Equation()
        self.flow.write_apart(next((text for event in inner if (text := equation.feed(event)) is not None), ""))


def _control_text(name: str, attributes: Attributes) -> str:
    if name not in ("checkbox", "radio"):
        return attributes.get("current-value") or attributes.get("value", "")
    is_ticked = attributes.get("current-state") == "checked" or attributes.get("current-selected") == "true"
    return f"{marks.TICKED if is_ticked else marks.UNTICKED} {attributes.get('label', '')}".strip()


def _points(length: str) -> float:
    match = re.fullmatch(r"(-?\d+\.?\d*)(pt|cm|mm|in)", length)
    return float(match[1]) * _POINTS[match[2]] if match else 0


def _box(attributes: Attributes) -> Box | None:
    x, y, width, height = (_points(attributes.get(name, "")) for name in ("x", "y", "width", "height"))
    return Box(x, y, x + width, y + height) if "x" in attributes else None
