"""OpenDocument texts, spreadsheets and presentations, which share their markup. A cell is read as it was shown."""

import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import nullcontext, suppress
from dataclasses import replace
from datetime import datetime
from functools import cache, partial
from itertools import chain
from typing import NamedTuple

from ragserve.documents import visibility
from ragserve.documents.blocks import Block, SourceFile, TypedCell
from ragserve.documents.limits import MAX_COLUMNS, locked
from ragserve.documents.markup import marks
from ragserve.documents.markup.archive import Member, open_archive
from ragserve.documents.markup.flow import Flow, Look
from ragserve.documents.markup.marks import ListCounter, ListLevel, equation
from ragserve.documents.markup.tree import ABSENT, Attributes, Node
from ragserve.documents.office.drawing import Shape, behind, read_shapes, under_title
from ragserve.documents.office.sheets import under_name
from ragserve.documents.pdf.geometry import Box
from ragserve.documents.visibility import UNREAD, WHITE, Behind, Colour, Picture, letterhead, parse_colour

_NOT_SHOWN = {
    *("annotation", "binary-data", "tracked-changes", "ruby-text"),
    *("page-number", "page-count", "number"),  # The last is a copy of a list's number, which may be stale.
}
_NO_STYLE = {"default-style", "presentation-page-layout", "list-level-style-bullet", "text-box", "notes"}
_VALUES = ("value", "date-value", "time-value", "boolean-value", "string-value")
_CONTROLS = ("checkbox", "radio", "text", "textarea", "combobox", "listbox", "formatted-text")
_SHAPES = ("frame", "custom-shape", "rect", "ellipse", "polygon", "path")
_STYLED = {"p", "h", "span", "a", "table-cell", "table-row", "table", "page", "section", "frame"}
_POINTS = {"pt": 1, "cm": 72 / 2.54, "mm": 72 / 25.4, "in": 72}
_OUTLINE = " outline"  # The list style that numbers headings. No style's name can hold a space.
_MAX_SPACES, _MAX_INHERITANCE = 80, 20


def read(source: SourceFile) -> Iterator[Block]:
    with open_archive(source) as archive:
        if (manifest := archive.beside("META-INF/manifest.xml")) and any(manifest.xml().walk("encryption-data")):
            raise locked()
        yield from _OpenFile(archive.beside("content.xml")).read()


class _Around(NamedTuple):
    """What an element has from those around it."""

    style: Attributes
    behind: Behind
    left_out: str | None = None
    """What to report of its text, if it is hidden. That cannot be undone further in."""
    in_paragraph: bool = False
    in_title: bool = False
    is_folded: bool = False
    """A folded group is only a closed panel, and is read."""
    lists: tuple[tuple[str, ListCounter], ...] = ()


class _OpenFile:
    def __init__(self, part: Member) -> None:
        self._part, self._flow = part, Flow(part.warn)
        self._own_styles: dict[str, Attributes] = {}
        self._style = cache(self._resolved)
        self._levels: dict[str, dict[int, ListLevel]] = defaultdict(dict)
        self._counters: dict[str, ListCounter] = defaultdict(ListCounter)
        self._columns: list[tuple[str, bool]] = []  # The usual style of each, and whether it is hidden.
        self._column, self._label = 0, ""
        self._is_spreadsheet = self._has_text = False
        self._floating: set[Colour | Picture] = set()  # Which text lies under or over a shape is not in the file.
        self._bitmaps: dict[str, str] = {}  # The path of each picture that fills things.
        self._controls: dict[str, str] = {}
        self._shapes: list[Shape] = []
        self._charts: list[Member] = []

    def read(self) -> Iterator[Block]:
        """Any page is taken to have the colour of any of the file's pages and masters."""
        papers: dict[str, Behind] = defaultdict(tuple)
        if styles := self._part.beside("/styles.xml"):
            # Its automatic styles serve page headers, under names that recur.
            for node in (root := styles.xml(_NO_STYLE)).child("styles").all("style", "list-style", "outline-style"):
                self._read_style(node)
            self._bitmaps = {one.get("name"): one.get("href") for one in root.child("styles").all("fill-image")}
            for page in root.child("automatic-styles").all("page-layout-properties", "drawing-page-properties"):
                path = page.child("background-image").get("href")
                fill = letterhead(self._picture(path)) if path else self._fill(page.attributes)
                papers[page.name] += fill or (WHITE,) * (page.name == "page-layout-properties")
            for shape in root.child("master-styles").all(*_SHAPES):
                if (image := shape.child("image")) or shape.name != "frame":
                    fill = self._picture(image.get("href")) if image and shape.get("anchor-type") != "as-char" else ()
                    self._floating.update(letterhead(fill, _points(shape.get("y")), _points(shape.get("height"))))
        paper = papers["drawing-page-properties"] or papers["page-layout-properties"] or (WHITE,)
        for node in self._part.xml(_NOT_SHOWN).walk("style", "list-style", "body", "table"):
            if node.name in ("body", "table"):
                yield from self._element(node, ABSENT, _Around({}, paper))
            else:
                self._read_style(node)

    def _read_style(self, node: Node) -> None:
        if node.name == "style":
            own = (item for inner in node if inner.name.endswith("-properties") for item in inner.attributes.items())
            style = {key: value for key, value in own if value != "transparent"}
            self._own_styles[node.get("name")] = style | {"parent": node.get("parent-style-name")}
        for level in node.all("list-level-style-number", "outline-level-style"):
            name, depth = node.get("name") if node.name == "list-style" else _OUTLINE, level.number("level", 1) - 1
            self._levels[name][depth] = _level(level, depth)

    def _resolved(self, name: str, depth: int = 0) -> Attributes:
        own = self._own_styles.get(name, {})
        return {**self._style(own["parent"], depth + 1), **own} if own and depth < _MAX_INHERITANCE else own

    def _content(self, parent: Node, around: _Around) -> Iterator[Block]:
        for node in parent.stream():
            if node:
                yield from self._element(node, parent, self._inside(node, around) if node.name in _STYLED else around)
            elif around.in_paragraph:
                self._write(node.data.replace("\n", " "), around)
            yield from self._flow.drain()

    def _element(self, node: Node, parent: Node, around: _Around) -> Iterator[Block]:
        flow, name = self._flow, node.name
        match name:
            case "p" | "h":
                self._begin_paragraph(node, parent, around)
                yield from self._content(node, around._replace(in_paragraph=True))
                flow.write(" ") if around.in_title else flow.end_paragraph()
                yield from () if flow.page else self._waiting_charts()
            case "s" | "tab" | "line-break":
                spaces = " " * min(node.number("c", 1), _MAX_SPACES)
                self._write({"s": spaces, "tab": "\t"}.get(name, "\n"), around)
            case "a":
                flow.link(node.get("href"))
                yield from self._content(node, around)
                flow.link("")
            case "note-citation":
                self._label = f"[{node.text}]"
                self._write(self._label, around)
            case "note-body" | "text-box":
                with flow.aside():
                    yield from self._content(node, around._replace(lists=()))
            case "list":
                yield from self._content(node, around._replace(lists=self._lists(node, parent, around)))
            case "list-item":
                if around.lists and node.get("start-value"):
                    around.lists[-1][1].restart(len(around.lists) - 1, node.number("start-value"))
                self._label = "?"  # Only its first paragraph is numbered, and none if it just holds a deeper list.
                yield from self._content(node, around)
            case "page":
                flow.page, self._shapes = (flow.page or 0) + 1, []
                loose = list(self._content(node, around._replace(behind=self._fill(around.style) or around.behind)))
                if blocks := [*read_shapes(self._shapes, None, flow.warn), *loose, *self._waiting_charts()]:
                    yield from under_title(blocks, flow.page)
            case "table" if self._is_spreadsheet:
                flow.page = (flow.page or 0) + 1
                yield from under_name(node.get("name"), flow.page, self._table(node, around))
            case "table":
                yield from self._table(node, around)
            case "table-column":
                column = node.get("default-cell-style-name"), _is_collapsed(node, around)
                self._columns += [column] * min(_copies(node), MAX_COLUMNS - len(self._columns))
            case "table-row":
                flow.begin_row()
                self._column, copies = 0, node.number("number-rows-repeated", 1)
                yield from self._content(node, around)
                flow.end_row(parent.name == "table-header-rows", copies * (around.left_out is None))
            case "table-cell" | "covered-table-cell":
                yield from self._cell(node, around)
            case "object":
                self._embed(self._part.beside(f"/{node.get('href')}/content.xml"), around)
            case "forms":
                self._controls |= {control.get("id"): _control_text(control) for control in node.all(*_CONTROLS)}
            case "control":
                self._write(f" {self._controls.get(node.get('control'), '')} ", around)
            case "fieldmark" if node.get("type").endswith("FORMCHECKBOX"):
                is_ticked = any((one.get("name"), one.get("value")) == ("Checkbox_Checked", "true") for one in node)
                self._write(marks.TICKED if is_ticked else marks.UNTICKED, around)
            case _ if name in _SHAPES:
                yield from self._shape(node, around, is_on_slide=parent.name in ("page", "g") and bool(flow.page))
            case "title" | "desc":  # A shape's is only text, and a chart's has paragraphs.
                yield from self._content(node, around._replace(in_paragraph=False))
            case _:
                self._is_spreadsheet |= name == "spreadsheet"
                yield from self._content(node, around._replace(is_folded=True) if name[-6:] == "-group" else around)

    def _inside(self, node: Node, around: _Around) -> _Around:
        is_cell = node.name == "table-cell" and self._column < len(self._columns)
        usual, is_hidden = self._columns[self._column] if is_cell else ("", False)
        own, page = self._style(node.get("style-name", usual)), self._flow.page or 0
        if node.name == "page" and own.get("visibility") == "hidden":
            return around._replace(left_out=f"slide {page + 1} was")
        if node.name == "table" and self._is_spreadsheet and own.get("display") == "false":
            return around._replace(left_out=f"sheet {page + 1} was")
        if is_hidden or _is_collapsed(node, around):
            return around._replace(left_out=f"rows or columns of sheet {page} were")
        if node.get("display") == "none":
            return around._replace(left_out="")
        fill = (parse_colour(own["background-color"]),) if "background-color" in own else around.behind
        return around._replace(style={**around.style, **own}, behind=fill) if own else around

    def _write(self, text: str, around: _Around) -> None:
        style = around.style
        if around.left_out and text.strip():
            visibility.report_hidden(around.left_out, self._flow.warn)
        strike = style.get("text-line-through-style") or style.get("text-line-through-type", "none")
        position = style.get("text-position", "0").partition(" ")[0]
        look = Look(
            style.get("font-name", "").removesuffix("1"),
            "sub" if position.startswith(("sub", "-")) else "super" if position.strip("0.%") else None,
            0 if self._flow.page else _points(style.get("font-size", "")) or 12,
            style.get("font-weight") == "bold",
            around.left_out is not None or strike != "none" or style.get("display") == "none",
            parse_colour(style["color"]) if "color" in style and style.get("use-window-font-color") != "true" else None,
            (*around.behind, *self._floating),
        )
        self._flow.write(text, look)

    def _begin_paragraph(self, node: Node, parent: Node, around: _Around) -> None:
        level = node.number("outline-level", 1) if node.name == "h" else None
        label, self._label, self._has_text = self._label, "", True
        if label == "?":
            label = ""
            for style, counter in around.lists[-1:] * (parent.name == "list-item"):
                label = counter.next_label(self._levels[style], len(around.lists) - 1)
        elif level and not around.lists and level - 1 in self._levels[_OUTLINE] and not node.get("is-list-header"):
            label = self._counters[_OUTLINE].next_label(self._levels[_OUTLINE], level - 1)
        if label:
            self._flow.mark_item(label)
        self._flow.mark_heading(1 if around.in_title else level)

    def _lists(self, node: Node, parent: Node, around: _Around) -> tuple[tuple[str, ListCounter], ...]:
        style, outer = node.get("style-name"), around.lists
        if outer and parent.name.startswith("list-"):
            return *outer, (style or outer[-1][0], outer[-1][1])
        earlier = node.get("continue-list") or (node.is_on("continue-numbering") and style)
        counter = self._counters[earlier] if earlier else ListCounter()
        self._counters[style] = self._counters[node.get("id", style)] = counter
        return ((style, counter),)

    def _table(self, table: Node, around: _Around) -> Iterator[Block]:
        self._columns = []
        self._flow.table_edge()
        yield from self._content(table, around)
        self._flow.table_edge()
        yield from chain(self._flow.drain(), self._waiting_charts() if self._is_spreadsheet else ())

    def _cell(self, cell: Node, around: _Around) -> Iterator[Block]:
        copies, self._has_text = _copies(cell), False
        yield from self._content(cell, around)
        self._column += copies
        if cell.name == "covered-table-cell":
            self._flow.skip_cells(copies)
            return
        if not self._has_text:  # Scripts often write a cell's value and no text.
            self._write(next(filter(None, map(cell.get, _VALUES)), ""), around)
        self._flow.end_cell(copies, cell.number("number-rows-spanned", 1), copies, typed=partial(_typed, cell))

    def _shape(self, node: Node, around: _Around, is_on_slide: bool) -> Iterator[Block]:
        flow, style = self._flow, self._style(node.get("style-name"))
        x, y, width, height = (_points(node.get(name)) for name in ("x", "y", "width", "height"))
        image, usual = node.child("table", "image"), "none" if node.name == "frame" else "solid"
        is_picture = image.name == "image"  # One that follows a table is only a preview of it.
        own = self._picture(image.get("href")) if is_picture else self._fill({"fill": usual, **style})
        is_rectangle = node.name in ("frame", "rect") or "rect" in node.child("enhanced-geometry").get("type")[:10]
        box = Box(x, y, x + width, y + height) if node.get("x") else None
        shape = Shape(box, own, is_rectangle, is_picture)
        description = marks.picture(" ".join(one.text for one in node if one.name in ("title", "desc"))[:2000])
        fill = behind(shape, self._shapes, around.behind) if is_on_slide else shape.fill or around.behind
        inner = around._replace(behind=fill, in_title=node.get("class") == "title", lists=())
        with flow.aside() if node.name == "custom-shape" else nullcontext():
            blocks = list(self._content(node, inner))
        if description:
            self._write(f" {description} " if around.in_paragraph else description, around)
        if not around.in_paragraph:
            flow.end_paragraph()
        if is_on_slide:
            self._shapes.append(replace(shape, blocks=blocks + flow.drain()))
            return
        yield from blocks
        is_behind = style.get("run-through") == "background"
        is_over = style.get("wrap") == "run-through" and not is_behind
        if own:
            self._floating.update([UNREAD], own * (is_picture and is_behind))
        if own and (not is_picture if self._is_spreadsheet else is_over and node.get("anchor-type") != "as-char"):
            visibility.report_covered("that it floats over", flow.warn)

    def _embed(self, part: Member, around: _Around) -> None:
        """An equation is written in its place. A chart, which holds a table of its values, follows later."""
        if part and around.left_out is None:
            root = part.xml()
            self._flow.write_apart(equation(root)) if root.name == "math" else self._charts.append(part)

    def _waiting_charts(self) -> Iterator[Block]:
        yield from self._flow.drain()
        while self._charts:
            yield from (replace(block, page=self._flow.page) for block in _OpenFile(self._charts.pop(0)).read())

    def _fill(self, style: Attributes) -> Behind:
        has_colour = style.get("background-color", "transparent") != "transparent"
        kind = style.get("fill") or ("solid" if has_colour else "none")
        if kind in ("none", "bitmap"):
            return self._picture(self._bitmaps.get(style.get("fill-image-name", ""), "")) * (kind == "bitmap")
        colour = parse_colour(style.get("fill-color") or style.get("background-color", ""))
        return (colour if (kind, style.get("opacity", "100%")) == ("solid", "100%") else None,)

    def _picture(self, path: str) -> Behind:
        return (self._part.beside(f"/{path}").as_picture(),)


def _level(node: Node, depth: int) -> ListLevel:
    style = node.get("num-format")
    shown = range(max(depth + 2 - node.number("display-levels", 1), 1), min(depth, 9) + 2)
    pattern = node.get("num-prefix") + ".".join(f"%{level}" for level in shown if style) + node.get("num-suffix")
    style = style if style in ("", "a", "A", "i", "I") else "1"
    return ListLevel(pattern.strip()[:100], style, node.number("start-value", 1))


def _copies(node: Node) -> int:
    return node.number("number-columns-repeated", 1)


def _is_collapsed(node: Node, around: _Around) -> bool:
    return node.get("visibility") == "collapse" and not around.is_folded


def _typed(cell: Node, text: str) -> str:
    """A format may show a loss by its colour alone."""
    with suppress(ValueError):
        return TypedCell(text, datetime.fromisoformat(cell.get("date-value")))
    if not cell.get("value"):
        return text
    is_unsigned = (value := float(cell.get("value"))) < 0 and re.fullmatch(r"[^-−(]*[1-9][^-−(]*", text)
    return TypedCell(f"-{text}" if is_unsigned else text, value)


def _control_text(control: Node) -> str:
    if control.name not in ("checkbox", "radio"):
        chosen = (option.get("label") for option in control.all("option") if option.is_on("current-selected"))
        return next(chosen, control.get("current-value") or control.get("value"))
    is_ticked = control.get("current-state") == "checked" or control.is_on("current-selected")
    return f"{marks.TICKED if is_ticked else marks.UNTICKED} {control.get('label')}".strip()


def _points(length: str) -> float:
    match = re.fullmatch(r"(-?\d+\.?\d*)(pt|cm|mm|in)", length)
    return float(match[1]) * _POINTS[match[2]] if match else 0
