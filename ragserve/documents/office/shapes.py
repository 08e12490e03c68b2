"""Puts a slide's shapes in the order that they are read in, without those that cannot be seen."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from operator import attrgetter

from ragserve.documents.blocks import Block, Heading, Paragraph, Warn
from ragserve.documents.pdf.geometry import Box
from ragserve.documents.tables.model import kind_of
from ragserve.documents.visibility import WHITE, Behind, Colour, is_lost, pictures_in, report_covered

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


def behind(shape: Shape, earlier: Sequence[Shape], paper: Behind) -> Behind:
    """What a shape's text may be seen against."""
    if shape.fill or not shape.box or len(earlier) > _MAX_SHAPES:
        return shape.fill or (*paper, None)
    found: Behind = ()
    middle = (shape.box.left + shape.box.right) / 2, (shape.box.top + shape.box.bottom) / 2
    for other in reversed(earlier):
        if other.fill and (not other.box or other.box.meets(shape.box)):
            is_at_rim = pictures_in(other.fill) and other.box and not other.box.holds(*middle)  # As a logo is.
            found += (None,) if is_at_rim else other.fill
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
            is_patched = any(is_lost(WHITE, one.fill[0]) and box.covers(cover) for one, cover in over)
            if not shape.is_picture and (is_patched or any(cover.covers(box) for _, cover in over)):
                report_covered(f"on slide {shape.blocks[0].page}", warn)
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
