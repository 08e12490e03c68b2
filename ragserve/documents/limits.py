"""The limits of what is read, why a file is refused, and whether the file, the disk or ragserve is to blame."""

import logging
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Literal

from ragserve.errors import RagserveError, first_line
from ragserve.units import GIB, MIB, format_size

log = logging.getLogger(__name__)

Cause = Literal[
    "locked", "scanned", "garbled", "corrupt", "unknown type", "too large", "too deep", "empty",
    "internal error", "missing", "unreadable", "changing",
]  # fmt: skip

_OUR_CODE = Path(__file__).parents[1]
MAX_FILE_BYTES = 16 * GIB
MAX_UNPACKED_BYTES = 4 * GIB
MAX_UNPACKED_RATIO = 200
"""Office files pack about twentyfold. Only what unpacks to more than `SMALL_UNPACKED_BYTES` is held to this."""
SMALL_UNPACKED_BYTES = 64 * MIB
MAX_HELD_BYTES = 64 * MIB
"""What a parser holds whole: a message's text, a notebook or an Office 97-2003 workbook."""
MAX_WORKER_BYTES = 768 * MIB
CHILD_CODE_BYTES = 16 * MIB
"""The interpreter and the parser's libraries, which are resident in a child process and are outside its cap."""
OCR_BYTES = 640 * MIB
MAX_STEP_CPU_S = 30
"""What a child process may spend on one page, or on one file that is held whole."""
MAX_OCR_PAGE_CPU_S = 180
MAX_CONVERSION_S = 120
MAX_ATTACHMENT_DEPTH = 8
MAX_DEPTH = 200
"""Levels of nesting in XML, JSON, RTF or Markdown."""
MAX_HTML_DEPTH = 2_000
"""Higher, because every tag that a page forgets to close adds a level."""
MAX_HTML_TAG_CHARS = 32 * MIB
"""Pages that are saved as one file keep their images in attributes."""
MAX_PIECE_CHARS = 4 * MIB
"""What must be held whole to be parsed: one table row, tag, or archive's list of files."""
PICTURE_FORMATS = ("PNG", "JPEG", "TIFF", "BMP", "GIF", "WEBP")
MAX_COLUMNS = 16_384
CHUNK = 64 * 1024
"""Bytes or characters read at a time."""


class UnreadableError(RagserveError):
    """A file cannot be read. `detail` says what is wrong and what to do, and does not name the file."""

    def __init__(self, cause: Cause, detail: str) -> None:
        super().__init__(cause, detail)
        self.cause, self.detail = cause, detail

    def __str__(self) -> str:
        return f"{self.cause}: {self.detail}"


def internal_error(summary: str, trace: str) -> UnreadableError:
    """Logs a fault of ragserve or its installation, for which the file is not to blame."""
    log.error("A reader failed, through no fault of the file:\n%s", trace.rstrip())
    cure = "the file may be sound, so see the log, and install ragserve again or report it"
    return UnreadableError("internal error", f"{summary}; {cure}")


def corrupt(detail: object) -> UnreadableError:
    return UnreadableError("corrupt", f"{str(detail).rstrip('.')}; save or copy the file again")


def locked() -> UnreadableError:
    return UnreadableError("locked", "it is encrypted or needs a password; save a copy without the protection")


def unknown_type(detail: str) -> UnreadableError:
    return UnreadableError("unknown type", f"{detail}; convert it to PDF, DOCX, XLSX or text")


def unreadable(error: OSError) -> UnreadableError:
    if isinstance(error, FileNotFoundError):
        return UnreadableError("missing", "there is no such file or folder; check the path")
    return UnreadableError("unreadable", f"{error.strerror or error}; check the path and its permissions")


@contextmanager
def blamed() -> Iterator[None]:
    """Whatever goes wrong inside becomes an `UnreadableError`, so that one bad file never ends a run."""
    try:
        yield
    except (RagserveError, MemoryError):
        raise
    except RecursionError as error:
        raise UnreadableError("too deep", "it nests too many levels; save it in a flatter form") from error
    except Exception as error:
        if isinstance(error, OSError) and error.errno:
            raise unreadable(error) from error
        # Parsers meet damage with every kind of error. Our own code meets it as a value that cannot be converted.
        raised_here = Path(traceback.extract_tb(error.__traceback__)[-1].filename).is_relative_to(_OUR_CODE)
        if isinstance(error, ImportError) or (raised_here and not isinstance(error, ValueError)):
            raise internal_error(f"{type(error).__name__} ({first_line(error)})", traceback.format_exc()) from error
        raise corrupt(first_line(error)[:200] or type(error).__name__) from error


def check_size(what: str, size_bytes: int, limit_bytes: int) -> None:
    if size_bytes > limit_bytes:
        raise UnreadableError("too large", f"{what} is over the limit of {format_size(limit_bytes)}; split the file")


def check_depth(depth: int, limit: int = MAX_DEPTH) -> None:
    if depth > limit:
        raise UnreadableError("too deep", f"it nests more than {limit:,} levels; save it in a flatter form")


def check_columns(columns: int) -> None:
    if columns > MAX_COLUMNS:
        raise UnreadableError("too large", f"a table has more than {MAX_COLUMNS:,} columns; split the table")
