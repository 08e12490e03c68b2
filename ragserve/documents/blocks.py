"""What every reader yields. `page` counts from 1: a page, slide, sheet or record. No passage spans two of them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

Warn = Callable[[str], None]
"""Told why a part of the file was not read as it should be."""

Kind = Literal["prose", "item", "code"]
"""An `item` belongs to a list, and `code` keeps its lines."""


@dataclass(frozen=True, slots=True)
class Heading:
    """Closes every open section of the same or a deeper level. ListLevel 0 is the document's title."""

    text: str
    level: int
    page: int | None = None


@dataclass(frozen=True, slots=True)
class Paragraph:
    """Running text. `end` joins it to the next: a reader hands over a long paragraph in pieces with `end=""`."""

    text: str
    page: int | None = None
    end: str = "\n\n"
    kind: Kind = "prose"


class HeaderCells(list[str]):
    """The cells of a row that the file marks as a header, or sets in bold."""


@dataclass(frozen=True, slots=True)
class Row:
    """Consecutive rows are one table. Any other block ends it, even an empty paragraph. A blank row has no cells."""

    cells: Sequence[str]
    page: int | None = None


Block = Heading | Paragraph | Row
