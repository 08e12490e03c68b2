"""Finds the tick boxes that a page draws as shapes, as a form does once it is printed or made flat."""

from collections.abc import Iterator, Sequence

from ragserve.documents.markup.marks import TICKED, UNTICKED
from ragserve.documents.pdf.geometry import Box

MOST_POINTS, _LEAST_POINTS, _SLACK_POINTS = 20, 6, 1.6
_MOST_SHAPES = 600  # More are a chart's.


def is_frame(area: Box, points: Sequence[tuple[float, float]]) -> bool:
    """A square's or a circle's points all lie on its bounds. So do those of a cross, but it is drawn to only two."""
    xs, ys = [x for x, _ in points], [y for _, y in points]
    if len(points) < 3 or _side(area) < _LEAST_POINTS or abs(area.bottom - area.top - _side(area)) > 1:
        return False
    return all(min(x - min(xs), max(xs) - x, y - min(ys), max(ys) - y) < _SLACK_POINTS for x, y in points)


def tick_boxes(shapes: Sequence[tuple[Box, bool]]) -> Iterator[tuple[Box, str]]:
    """Frames of one size are boxes if some hold a mark and some do not. Otherwise they are bullets or icons."""
    boxes: dict[Box, bool] = {}
    for area, is_framing in shapes if len(shapes) < _MOST_SHAPES else ():
        x, y = (area.left + area.right) / 2, (area.top + area.bottom) / 2
        if under := next((box for box in boxes if box.holds(x, y)), None):
            boxes[under] |= not (is_framing and _is_as_large(area, under))  # A border may be drawn after the fill.
        elif is_framing:
            boxes[area] = False
    for box, is_ticked in boxes.items():
        if any(state != is_ticked and _is_as_large(box, other) for other, state in boxes.items()):
            yield box, TICKED if is_ticked else UNTICKED


def _side(area: Box) -> float:
    return area.right - area.left


def _is_as_large(one: Box, other: Box) -> bool:
    return abs(_side(one) - _side(other)) < _side(other) / 4
