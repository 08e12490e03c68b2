"""What every reader yields. `page` counts from 1: a page, slide, sheet or record. No passage spans two of them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Literal

Warn = Callable[[str], None]
"""Told why a part of the file was not read as it should be."""

Kind = Literal["prose", "item", "code", "margin"]
"""An `item` belongs to a list, and `code` keeps its lines. A header or footer, in the `margin`, gets no passage."""


@dataclass(frozen=True)
class Heading:
    """Closes every open section of the same or a deeper level. ListLevel 0 is the document's title."""

    text: str
    level: int
    page: int | None = None


@dataclass(frozen=True)
class Paragraph:
    """Running text. `end` joins it to the next: a reader hands over a long paragraph in pieces with `end=""`."""

    text: str
    page: int | None = None
    end: str = "\n\n"
    kind: Kind = "prose"
    size: float = 0
    """In points, of its smallest type, if the format has sizes."""
    is_bold: bool = False


class TypedCell(str):
    """A cell as it is shown, with the value that the file holds for it."""

    __slots__ = ("value",)
    value: float | bool | datetime | timedelta

    @staticmethod
    def of(text: str, value: float | bool | datetime | timedelta) -> "TypedCell":
        cell = TypedCell(text)
        cell.value = value
        return cell

    def __reduce__(self) -> tuple[object, ...]:
        return TypedCell.of, (str(self), self.value)  # Several times quicker than the default, from a child process.


@dataclass(frozen=True)
class Row:
    """Consecutive rows are one table, even across pages. Any other block ends it. A blank row has no cells."""

    cells: Sequence[str]
    page: int | None = None
    is_header: bool = False
    """The file marks it as a header, or sets it in bold."""
    merged: frozenset[int] = frozenset()
    """The columns that the cell to their left spans. They are empty in `cells`."""
    indent: float = 0
    is_title: bool = False


Block = Heading | Paragraph | Row
