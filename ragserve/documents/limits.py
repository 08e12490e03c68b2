"""The limits past which a file is refused."""

from ragserve.documents.errors import UnreadableError
from ragserve.units import GIB, MIB, format_size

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
MAX_COLUMNS = 16_384
CHUNK = 64 * 1024
"""Bytes or characters read at a time."""


def check_size(what: str, size_bytes: int, limit_bytes: int) -> None:
    if size_bytes > limit_bytes:
        raise UnreadableError("too large", f"{what} is over the limit of {format_size(limit_bytes)}; split the file")


def check_depth(depth: int, limit: int = MAX_DEPTH) -> None:
    if depth > limit:
        raise UnreadableError("too deep", f"it nests more than {limit:,} levels; save it in a flatter form")


def check_columns(columns: int) -> None:
    if columns > MAX_COLUMNS:
        raise UnreadableError("too large", f"a table has more than {MAX_COLUMNS:,} columns; split the table")
