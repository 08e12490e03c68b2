"""What is on a page, turned so that its text runs from left to right and y grows downwards."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Literal, NamedTuple

from ragserve.documents.blocks import Heading, Row

RIGHT_TO_LEFT = re.compile("[\u0590-\u065f\u066e-\u06ef\u06fa-\u08ff\ufb1d-\ufdff\ufe70-\ufefc]")
Fault = Literal["scanned", "garbled", "misnamed", "corrupt", "too large", "ocr", "illegible"]


class Box(NamedTuple):
    left: float
    top: float
    right: float
    bottom: float

    def holds(self, x: float, y: float) -> bool:
        return self.left <= x <= self.right and self.top <= y <= self.bottom

    def meets(self, other: "Box") -> bool:
        is_level = self.top <= other.bottom and other.top <= self.bottom
        return is_level and self.left <= other.right and other.left <= self.right

    def covers(self, other: "Box") -> bool:
        return self.holds(other.left, other.top) and self.holds(other.right, other.bottom)

    @property
    def area(self) -> float:
        return (self.right - self.left) * (self.bottom - self.top)


@dataclass
class Grid:
    """A table, and the left and right of each of its columns."""

    rows: list[Row]
    columns: list[tuple[float, float]]
    head: Sequence[Sequence[str]] = ()
    """Its title and header rows, if they are on an earlier page."""


@dataclass(slots=True)
class Fragment:
    """Text on one line with no wide gap in it, or a whole ruled table. `order` is its place in the file."""

    text: str
    left: float
    top: float
    right: float
    bottom: float
    size: float
    order: int = 0
    is_monospaced: bool = False
    is_bold: bool = False
    grid: Grid | None = None

    @property
    def centre(self) -> tuple[float, float]:
        return (self.left + self.right) / 2, (self.top + self.bottom) / 2


@dataclass
class Page:
    """`asides` is text in other directions. `rules` are thin lines. `fault` says why the text may be wrong."""

    number: int
    height: float = 0
    fragments: list[Fragment] = field(default_factory=list)
    asides: list[list[Fragment]] = field(default_factory=list)
    rules: list[Box] = field(default_factory=list)
    fault: Fault | None = None
    width: float = 0
    bookmarks: Sequence[Heading] = ()


Outline = tuple[int, dict[int, list[Heading]]]
"""A file's number of pages, and the bookmarks of each."""
Band = list[Fragment]


def bands(fragments: Iterable[Fragment]) -> list[Band]:
    """Fragments that stand side by side, from the top of the page down, each band from the left."""
    found: list[Band] = []
    reach = 0.0
    for fragment in sorted(fragments, key=lambda one: one.top + one.size / 4):
        if not found or fragment.top + fragment.size / 4 > reach:
            found.append([])
            reach = fragment.top
        found[-1].append(fragment)
        is_drop_cap = len(fragment.text) == 1 and len(found[-1]) == 1
        reach = max(reach, fragment.bottom - fragment.size * (0.6 if is_drop_cap else 0.25))
    return [sorted(band, key=lambda one: one.left) for band in found]


def gap_between(upper: Band, lower: Band) -> float:
    return min(one.top for one in lower) - max(one.bottom for one in upper)


def usual_size(fragments: Iterable[Fragment]) -> float:
    """The font size of the median character."""
    by_size = sorted((one.size, len(one.text)) for one in fragments)
    remaining = sum(chars for _, chars in by_size) / 2
    for size, chars in by_size:
        if (remaining := remaining - chars) <= 0:
            return size
    return 1


def is_right_to_left(text: str) -> bool:
    return not text.isascii() and 2 * len(RIGHT_TO_LEFT.findall(text)) > sum(map(str.isalpha, text))


def as_line(band: Sequence[Fragment]) -> Fragment:
    """Fragments from left to right, as one."""
    if len(band) == 1:
        return band[0]
    pieces = [band[0].text]
    for before, after in pairwise(band):
        touches = abs(after.left - before.right) < after.size / 10 and before.size == after.size
        pieces += ["" if touches else " ", after.text]
    text = "".join(reversed(pieces) if is_right_to_left("".join(pieces)) else pieces)
    main = max(band, key=lambda one: len(one.text))
    right, is_monospaced = max(one.right for one in band), all(one.is_monospaced for one in band)
    is_bold = all(one.is_bold for one in band)
    return Fragment(text, band[0].left, main.top, right, main.bottom, main.size, main.order, is_monospaced, is_bold)
