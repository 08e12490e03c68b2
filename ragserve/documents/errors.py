"""Why a file is refused, and whether the file, the disk or ragserve is to blame."""

import logging
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Literal

from ragserve.errors import RagserveError, first_line
from ragserve.records import Skipped

log = logging.getLogger(__name__)

Cause = Literal[
    "locked", "scanned", "garbled", "corrupt", "unknown type", "too large", "too deep", "empty",
    "internal error", "missing", "unreadable", "changing",
]  # fmt: skip

_OUR_CODE = Path(__file__).parents[1]


class UnreadableError(RagserveError):
    """A file cannot be read. `detail` says what is wrong and what to do, and does not name the file."""

    def __init__(self, cause: Cause, detail: str) -> None:
        super().__init__(cause, detail)
        self.cause, self.detail = cause, detail

    def __str__(self) -> str:
        return f"{self.cause}: {self.detail}"

    def skipped(self, source: str) -> Skipped:
        return Skipped(source, str(self), cause=self.cause)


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
