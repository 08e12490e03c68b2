"""Slides, charts and other drawings: Office's DrawingML, and the order in which any slide's shapes are read."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from operator import attrgetter

from ragserve.documents import visibility
from ragserve.documents.blocks import Block, Heading, Paragraph, Row, Warn
from ragserve.documents.limits import MAX_PIECE_CHARS, check_size
from ragserve.documents.markup import marks
from ragserve.documents.markup.archive import Member
from ragserve.documents.markup.flow import Flow, Look
from ragserve.documents.markup.marks import BULLET, ListCounter, ListLevel, equation
from ragserve.documents.markup.tree import ABSENT, Node
from ragserve.documents.office.number_formats import show_number
from ragserve.documents.pdf.geometry import Box
from ragserve.documents.tables.model import kind_of
from ragserve.documents.visibility import BLACK, UNREAD, WHITE, Behind, Colour, parse_colour

# A picture of an equation, for older programs; formats that no text has; outlines.
NOT_SHOWN = {"Fallback", "endParaRPr", "extLst", "custGeom", *(f"lvl{level}pPr" for level in range(2, 10))}
_SHAPES = ("sp", "pic", "graphicFrame", "cxnSp")
_COLOURS = ("srgbClr", "schemeClr", "prstClr", "sysClr", "scrgbClr", "hslClr")
_STYLES = {"titleStyle": "title", "bodyStyle": "body"}
_EFFECTS = {"ln", "effectLst"}
_NUMBERING = re.compile(r"(alphaLc|alphaUc|romanLc|romanUc)?.*?(ParenBoth|ParenR|Plain|)$")
_NUMERALS = {"alphaLc": "a", "alphaUc": "A", "romanLc": "i", "romanUc": "I"}
_PATTERNS = {"ParenBoth": "(%{})", "ParenR": "%{})", "Plain": "%{}", "": "%{}."}
_Transform = tuple[float, float, float, float]
"""The two scales and the two shifts that lead from a group's own coordinates to the slide."""

_ACROSS, _DOWN = attrgetter("left", "right"), attrgetter("top", "bottom")
_MAX_SHAPES = 200  # More make a drawing, which has no order.


@dataclass
class Shape:
    box: Box | None = None
    fill: Behind = ()
    is_rectangle: bool = False
    is_picture: bool = False
    ink: Colour = None
    blocks: list[Block] = field(default_factory=list)

    @property
    def is_opaque(self) -> bool:
        return self.is_rectangle and bool(self.fill) and all(isinstance(layer, tuple) for layer in self.fill)


class Theme(dict[str, Colour]):
    """Colours by their names and roles."""

    def under(self, part: Member) -> "Theme":
        """With those of the theme that `part` uses."""
        scheme = next(part.linked_xml("theme").walk("clrScheme"), ABSENT)
        return Theme(self | {role.name: self.colour(role.child(*_COLOURS)) for role in scheme})

    def colour(self, node: Node) -> Colour:
        name, changes = node.get("lastClr") or node.get("val"), node.values()
        if changes.keys() - {"lumMod", "lumOff", ""} or not all(map(str.isdecimal, changes.values())):
            return None  # Such as a transparency.
        scale, offset = int(changes.get("lumMod", 100_000)) / 100_000, int(changes.get("lumOff", 0)) / 100_000
        return visibility.shaded(self.get(name) or parse_colour(name), scale, offset)

    def fill(self, properties: Node, part: Member) -> Behind | None:
        """None if they say nothing of it."""
        if not (fill := properties.child("solidFill", "gradFill", "pattFill", "blipFill", "grpFill", "noFill")):
            return None
        if fill.name == "blipFill":
            return (part.target(fill.child("blip")).as_picture(),)
        return tuple(map(self.colour, fill.all(*_COLOURS))) or (None,) * (fill.name != "noFill")

    def ink(self, styles: Node) -> Colour:
        """That which a list of styles gives to text that has none of its own."""
        return self.colour(styles.find("defRPr").child("solidFill").child(*_COLOURS))

    def shape_fill(self, shape: Node, part: Member, inherited: Behind = ()) -> Behind:
        if shape.name in ("pic", "graphicFrame"):
            return (part.target(shape.find("blip")).as_picture() if shape.name == "pic" else None,)
        if (own := self.fill(shape.child("spPr"), part)) is not None:
            return own
        style = shape.child("style").child("fillRef")  # A theme's first fill is plain, and the others may be anything.
        return {0: inherited, 1: (self.colour(style.child(*_COLOURS)),)}.get(style.number("idx"), (None,))


@dataclass
class Drawing:
    """What has been drawn so far. A slide goes on from a `copy` of its layout, and that from one of its master."""

    theme: Theme = field(default_factory=Theme)
    paper: Behind = (WHITE,)
    frame: Box | None = None
    shapes: list[Shape] = field(default_factory=list)
    placeholders: dict[str, Shape] = field(default_factory=dict)
    inks: dict[str, Colour] = field(default_factory=dict)
    """The master's, for a title and for any other placeholder."""

    def copy(self) -> "Drawing":
        return replace(self, shapes=list(self.shapes), placeholders=dict(self.placeholders), inks=dict(self.inks))

    def read(self, part: Member, page: int | None = None, root: Node = ABSENT) -> list[Block]:
        flow, first = Flow(part.warn, page), len(self.shapes)
        self._draw(root or part.xml(NOT_SHOWN), (1, 1, 0, 0), _DrawingText(part, flow, self.theme))
        return [*read_shapes(self.shapes[first:], self.frame, part.warn), *flow.drain()]

    def _draw(self, group: Node, transform: _Transform, text: "_DrawingText") -> None:
        for node in group.walk(*_SHAPES, "grpSp", "grpSpPr", "cNvPr", "bg", "spTgt", "t", *_STYLES):
            match node.name:
                case "bg":
                    own = self.theme.fill(node.child("bgPr"), text.part)
                    self.paper = own or (self.theme.colour(node.find(*_COLOURS)),)
                case "cNvPr" if not text.describe(node):  # That of a hidden group.
                    return
                case "grpSpPr" if outer := _box(place := node.child("xfrm"), transform):
                    inner = _box(place, (1, 1, 0, 0), "chOff", "chExt") or outer
                    across, down = ((outer[at + 2] - outer[at]) / (inner[at + 2] - inner[at] or 1) for at in (0, 1))
                    transform = across, down, outer.left - across * inner.left, outer.top - down * inner.top
                case "grpSp":
                    self._draw(node, transform, text)
                case "spTgt":  # What covers a shape may be animated away.
                    self.shapes[:] = [replace(shape, fill=()) for shape in self.shapes]
                case name if name in _STYLES:
                    self.inks[_STYLES[name]] = self.theme.ink(node)
                case "t":  # A diagram's text has no shape.
                    text.write(node, (None,))
                case name if name in _SHAPES:
                    self._add(node, transform, text)

    def _add(self, node: Node, transform: _Transform, text: "_DrawingText") -> None:
        facts = next(iter(filter(None, node)), ABSENT)
        holder, properties = facts if facts.name == "ph" else facts.find("ph"), node.child("spPr")
        role, place = holder.get("type", "body").replace("ctrT", "t"), node.child("xfrm") or properties.child("xfrm")
        keys = [holder.get("idx", "0"), role] if holder else []
        like = next(filter(None, map(self.placeholders.get, keys)), Shape())
        fill = () if node.name == "cxnSp" else self.theme.shape_fill(node, text.part, like.fill)
        is_rectangle = properties.child("prstGeom").get("prst") == "rect" and not place.number("rot")
        box = _box(place, transform) if place else like.box
        styled = self.theme.colour(node.child("style").child("fontRef").child(*_COLOURS))
        ink = self.theme.ink(node.child("txBody").child("lstStyle")) or styled or like.ink
        shape = Shape(box, fill, is_rectangle and bool(self.theme.fill(properties, text.part)), node.name == "pic", ink)
        usual = self.inks.get("title" if role == "title" else "body") if holder else None
        text.usual_ink = ink or usual or self.theme.get("tx1") or BLACK
        self.placeholders |= dict.fromkeys(keys, shape)
        if role not in ("sldNum", "sldImg") and text.describe(facts.find("cNvPr")):
            if node.name == "graphicFrame" and node.find("oleObj"):
                text.flow.warn("an embedded object, such as a sheet, was not read; paste it as text")
            text.write(node, behind(shape, self.shapes, self.paper), role)
            shape.blocks = text.flow.drain()
            self.shapes.append(shape)


def _box(place: Node, transform: _Transform, corner: str = "off", size: str = "ext") -> Box | None:
    (across, down, left, top), start, extent = transform, place.child(corner), place.child(size)
    x, y, width, height = start.number("x"), start.number("y"), extent.number("cx"), extent.number("cy")
    box = Box(left + across * x, top + down * y, left + across * (x + width), top + down * (y + height))
    return box if width or height else None


@dataclass
class _DrawingText:
    part: Member
    flow: Flow
    theme: Theme
    usual_ink: Colour = None
    """That of the shape at hand, for text with no colour of its own."""

    def describe(self, facts: Node) -> bool:
        """Writes a shape's alternative text. Returns whether the shape is shown."""
        if not facts.is_on("hidden"):
            self.flow.write(marks.picture(facts.get("descr") or facts.get("title")))
            self.flow.end_paragraph()
        return not facts.is_on("hidden")

    def write(self, parent: Node, fill: Behind, role: str = "") -> None:
        flow, counter = self.flow, ListCounter()
        for node in parent.walk("p", "tbl"):
            if node.name == "tbl":
                self._table(node, fill)
                continue
            self._paragraph(node, fill, counter)
            if role in ("ftr", "dt"):
                flow.mark_kind("margin")
            flow.write(" ") if role == "title" else flow.end_paragraph()
        if role == "title":
            flow.mark_heading(1)
            flow.end_paragraph()

    def _table(self, table: Node, fill: Behind) -> None:
        flow, has_header = self.flow, table.child("tblPr").is_on("firstRow")
        flow.table_edge()
        for number, row in enumerate(table.walk("tr")):
            flow.begin_row()
            for cell in row.walk("tc"):
                self.write(cell, self.theme.fill(cell.child("tcPr"), self.part) or fill)
                flow.skip_cells(1) if cell.is_on("hMerge") else flow.end_cell(merged_up=cell.is_on("vMerge"))
            flow.end_row(has_header and not number)
        flow.table_edge()

    def _paragraph(self, paragraph: Node, fill: Behind, counter: ListCounter) -> None:
        flow, properties, runs = self.flow, paragraph.child("pPr"), paragraph.all("r", "fld", "br", "oMath")
        if any(run.text for run in runs):  # An empty paragraph takes no number.
            self._label(properties, counter)
        for run in runs:
            if run.name == "oMath":
                flow.write_apart(equation(run))
            elif run.name == "br":
                flow.write("\n")
            elif run.get("type") != "slidenum":
                self._run(run.child("t").text, run.child("rPr"), fill)
        flow.link("")

    def _label(self, properties: Node, counter: ListCounter) -> None:
        depth, number = properties.number("lvl"), properties.child("buAutoNum")
        if number and (scheme := _NUMBERING.match(number.get("type"))):
            pattern = _PATTERNS[scheme[2]].format(depth + 1)
            level = ListLevel(pattern, _NUMERALS.get(scheme[1], "1"), number.number("startAt", 1))
            self.flow.mark_item(counter.next_label({depth: level}, depth))
            return
        counter.reached = {outer: reached for outer, reached in counter.reached.items() if outer < depth}
        if properties.child("buChar"):
            self.flow.mark_item(BULLET)

    def _run(self, text: str, properties: Node, fill: Behind) -> None:
        own = {node.name: node for node in properties}
        address, symbols = self.part.address(own.get("hlinkClick", ABSENT)), own.get("sym", ABSENT).get("typeface")
        # A link has the theme's colour, and an outline or a shadow shows in any.
        is_marked = address or "highlight" in own or any(own[name].find(*_COLOURS) for name in own.keys() & _EFFECTS)
        ink = None if is_marked or "solidFill" not in own else self.theme.colour(own["solidFill"].child(*_COLOURS))
        if not is_marked and "solidFill" not in own:  # Not every style is read, so this ink never hides text for sure.
            ink = self.usual_ink
            fill = (
                *(fill if all(visibility.is_lost(ink, layer) for layer in fill) else visibility.pictures_in(fill)),
                UNREAD,
            )
        height, is_struck = float(properties.get("baseline", "0").rstrip("%")), properties.get("strike", "n")[0] != "n"
        script: marks.Script = "super" if height > 0 else "sub" if height < 0 else None
        self.flow.link(address)
        text = re.sub("[\uf020-\uf0ff]", lambda match: marks.symbols(match[0], symbols), text)
        self.flow.write(text, Look(own.get("latin", ABSENT).get("typeface"), script, 0, False, is_struck, ink, fill))


def read_chart(part: Member, page: int | None, is_all_there: bool = False) -> Iterator[Block]:
    """Its titles, and a table of the values that it draws. Unless they are there anyway, their lack is reported."""
    check_size("a chart", part.archive.getinfo(part.name).file_size, 8 * MAX_PIECE_CHARS)
    by_labels: dict[tuple[tuple[int, str], ...], list[tuple[str, dict[int, str]]]] = defaultdict(list)
    for node in part.xml({"extLst", "dLbls", "errBars", "trendline", "Fallback"}).walk("ser", "p", "v"):
        if node.name != "ser":
            title = "".join(piece.text for piece in node.all("t")) or node.text
            yield from [Paragraph(title, page)] * bool(title.strip())
        elif values := _points(node.child("val", "yVal")):
            name = " ".join(_points(node.child("tx")).values()) or node.child("tx").child("v").text
            by_labels[tuple(_points(node.child("cat", "xVal")).items())].append((name or "Value", values))
    if not (by_labels or is_all_there):
        part.warn("a chart's values could not be read; add them to the file as a table")
    for pairs, series in by_labels.items():
        labels = dict(pairs)
        yield Row(["Category", *(name for name, _ in series)], page, is_header=True)
        for index in sorted({index for _, values in series for index in values}):
            yield Row([labels.get(index, str(index + 1)), *(values.get(index, "") for _, values in series)], page)
        yield Paragraph("", page)


def _points(role: Node) -> dict[int, str]:
    """Labels on several levels are listed from the innermost."""
    points, number_format = dict[int, str](), role.find("formatCode").text
    for point in role.all("pt"):
        text, index = point.child("v").text, point.number("idx")
        with suppress(ValueError):
            text = show_number(float(text), number_format, from_1904=False) if number_format else text
        points[index] = f"{text} {points[index]}" if points.get(index) else text
    return points


def behind(shape: Shape, earlier: Sequence[Shape], paper: Behind) -> Behind:
    """What a shape's text may be seen against."""
    if shape.fill or not shape.box or len(earlier) > _MAX_SHAPES:
        return shape.fill or (*paper, None)
    found: Behind = ()
    middle = (shape.box.left + shape.box.right) / 2, (shape.box.top + shape.box.bottom) / 2
    for other in reversed(earlier):
        if other.fill and (not other.box or other.box.meets(shape.box)):
            is_at_rim = other.box and not other.box.holds(*middle)
            found += (None,) if is_at_rim and visibility.pictures_in(other.fill) else other.fill  # As a logo is.
            if other.box and other.box.covers(shape.box):
                return found if other.is_opaque else (*found, None)
    return found + paper


def read_shapes(shapes: Sequence[Shape], slide: Box | None, warn: Warn) -> Iterator[Block]:
    """`shapes` are from back to front. Those whose place is not known come last."""
    placed = []
    for depth, shape in enumerate(shapes):
        if shape.blocks and (box := shape.box) and len(shapes) <= _MAX_SHAPES and (not slide or slide.meets(box)):
            over = [(one, one.box) for one in shapes[depth + 1 :] if one.fill and one.box]
            if any(one.is_opaque and cover.covers(box) for one, cover in over):
                continue
            placed.append((box, shape))
            is_patched = any(visibility.is_lost(WHITE, one.fill[0]) and box.covers(cover) for one, cover in over)
            if not shape.is_picture and (is_patched or any(cover.covers(box) for _, cover in over)):
                visibility.report_covered(f"on slide {shape.blocks[0].page}", warn)
    unplaced = (shape for shape in shapes if not shape.box or len(shapes) > _MAX_SHAPES)
    return (block for shape in (*_in_order(placed), *unplaced) for block in shape.blocks)


def under_title(blocks: Sequence[Block], page: int) -> list[Block]:
    """A slide's title need not be its first shape."""
    title = next((block for block in blocks if isinstance(block, Heading)), Heading("", 1, page))
    return [title, *(block for block in blocks if block != title)]


_Placed = list[tuple[Box, Shape]]


def _in_order(shapes: _Placed) -> Iterator[Shape]:
    """Down each column, unless the columns are labels and their values. Rows that share a gutter are one block."""
    columns = _parted(shapes, _ACROSS)
    rows = _parted(shapes, _DOWN)
    if len(columns) > 1 and not (len(rows) > 1 and _are_pairs(rows)):
        parts = columns
    else:
        parts = rows[:1]
        for row in rows[1:]:
            is_beside = len(columns) == 1 and len(_parted(parts[-1], _ACROSS)) > 1
            if is_beside and len(_parted(parts[-1] + row, _ACROSS)) > 1:
                parts[-1] = parts[-1] + row
            else:
                parts.append(row)
    if len(parts) > 1:
        yield from (shape for part in parts for shape in _in_order(part))
    else:
        yield from (shape for _, shape in sorted(shapes, key=lambda one: (one[0].top, one[0].left)))


def _parted(shapes: _Placed, extent: Callable[[Box], tuple[float, float]]) -> list[_Placed]:
    """The groups that do not overlap in one direction. A box is mostly larger than its text, so its rim is ignored."""
    parts: list[_Placed] = []
    reach = 0.0
    for box, shape in sorted(shapes, key=lambda one: extent(one[0])):
        start, end = extent(box)
        if not parts or start >= reach:
            parts.append([])
            reach = start
        parts[-1].append((box, shape))
        reach = max(reach, end - (end - start) / 8)
    return parts


def _are_pairs(rows: Sequence[_Placed]) -> bool:
    """Whether each row is a label and its value, or a number and its step."""

    def is_pair(row: _Placed) -> bool:
        blocks = (shape.blocks[0] for _, shape in sorted(row, key=lambda one: one[0].left))
        texts = [block.text.strip() if isinstance(block, Paragraph) else "" for block in blocks]
        are_figures = [kind_of(text) in ("number", "date", "year") for text in texts]
        return len(texts) > 1 and (texts[0].endswith(":") or are_figures[0] != are_figures[1])

    return 3 * sum(map(is_pair, rows)) >= 2 * len(rows)
