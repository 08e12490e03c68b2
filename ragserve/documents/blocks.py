"""What a reader is given, and what it yields.

`page` counts from 1: a page, slide, sheet or record. No passage spans two of them.
"""

import io
import shutil
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from pathlib import Path, PurePath
from typing import IO, Literal

from ragserve.documents import limits

Warn = Callable[[str], None]
"""Told why a part of the file was not read as it should be."""

Kind = Literal["prose", "item", "code", "margin"]
"""An `item` belongs to a list, and `code` keeps its lines. A header or footer, in the `margin`, gets no passage."""


@dataclass(frozen=True)
class Heading:
    """Closes every open section of the same or a deeper level. Level 0 is the document's title."""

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

    def __new__(cls, text: str, value: float | bool | datetime | timedelta) -> "TypedCell":
        cell = super().__new__(cls, text)
        cell.value = value
        return cell

    def __reduce__(self) -> tuple[object, ...]:
        return TypedCell, (str(self), self.value)  # Several times quicker than the default, from a child process.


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


@dataclass(frozen=True)
class ReadOptions:
    encoding: str | None = None
    """The encoding of text files that are not Unicode. With None, each file's is guessed."""
    worker_bytes: int = field(default_factory=lambda: limits.MAX_WORKER_BYTES)
    """The most memory that a reader's child process may take. OCR needs `limits.OCR_BYTES` of it."""
    progress: Callable[[str, int, int], None] = lambda task, done, total: None
    """Told of each page that OCR has read."""
    room: Callable[[int, int], AbstractContextManager[int]] = lambda wanted_bytes, most_bytes: nullcontext(most_bytes)
    """Given the bytes that a reader wants and the most that it could use, holds what can be spared and gives that."""
    check_cancelled: Callable[[], None] = lambda: None
    """Called while a reader waits for another process. It raises to stop the reading."""


@dataclass(frozen=True)
class SourceFile:
    """A seekable stream, at its start, and the name whose suffix says what is in it."""

    file: IO[bytes]
    name: str
    warn: Warn
    options: ReadOptions = field(default_factory=ReadOptions)

    @property
    def suffix(self) -> str:
        return PurePath(self.name).suffix.lower()

    @property
    def stem(self) -> str:
        return stem_of(PurePath(self.name))

    def size_bytes(self) -> int:
        size_bytes = self.file.seek(0, io.SEEK_END)
        self.file.seek(0)
        return size_bytes

    def head(self, size_bytes: int) -> bytes:
        self.file.seek(0)
        head = self.file.read(size_bytes)
        self.file.seek(0)
        return head

    @contextmanager
    def on_disk(self) -> Iterator[Path]:
        """A path for another process to open. An attachment is copied to a temporary file."""
        if isinstance(self.file, io.BufferedReader):
            yield Path(self.file.name)
            return
        with tempfile.TemporaryDirectory(prefix="ragserve-") as folder:
            yield saved(self.file, Path(folder, "document"))


def stem_of(path: PurePath) -> str:
    return path.stem if path.suffix[1:2].isalpha() else path.name  # The end of 2504.15302 is no suffix.


def saved(file: IO[bytes], path: Path) -> Path:
    file.seek(0)
    with path.open("wb") as copy:
        shutil.copyfileobj(file, copy)
    return path


@dataclass(frozen=True)
class Metadata:
    """Facts about the document, such as a message's `from` and `date`."""

    fields: Mapping[str, str]


@dataclass(frozen=True)
class InnerFile:
    """A document inside another: an attachment, or with a `page`, a message of a mailbox. Read it at once."""

    name: str
    content: IO[bytes]
    page: int | None = None


Block = Heading | Paragraph | Row
Part = Block | Metadata | InnerFile
