"""What a reader takes, and what it may give besides blocks."""

import io
import shutil
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path, PurePath
from typing import IO

from ragserve.documents import limits
from ragserve.documents.blocks import Block, Warn
from ragserve.errors import UsageError
from ragserve.records import Progress


@dataclass(frozen=True)
class ReadOptions:
    encoding: str | None = None
    """The encoding of text files that are not Unicode. With None, each file's is guessed."""
    worker_bytes: int = field(default_factory=lambda: limits.MAX_WORKER_BYTES)
    """The most memory that a reader's child process may take. OCR needs `limits.OCR_BYTES` of it."""
    progress: Progress | None = None
    """Told of each page that OCR has read."""
    room: Callable[[int, int], AbstractContextManager[int]] = lambda wanted_bytes, most_bytes: nullcontext(most_bytes)
    """Given the bytes that a reader wants and the most that it could use, holds what can be spared and gives that."""
    check_cancelled: Callable[[], None] = lambda: None
    """Called while a reader waits for another process. It raises to stop the reading."""

    def __post_init__(self) -> None:
        try:
            b"text".decode(self.encoding or "utf-8", "replace")
        except (LookupError, UnicodeError) as error:
            raise UsageError(f"encoding: {self.encoding!r} is not known; use a name such as cp1252") from error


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
        return PurePath(self.name).stem if self.suffix[1:2].isalpha() else self.name  # 2504.15302 has no suffix.

    def size_bytes(self) -> int:
        position = self.file.tell()
        size_bytes = self.file.seek(0, io.SEEK_END)
        self.file.seek(position)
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
            path = Path(folder, "document")
            self.file.seek(0)
            with path.open("wb") as copy:
                shutil.copyfileobj(self.file, copy)
            yield path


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


Part = Block | Metadata | InnerFile
