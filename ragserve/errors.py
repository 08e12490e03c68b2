"""The errors that users see. Each message says what was wrong and what would work."""

from collections.abc import Iterator
from contextlib import contextmanager


class RagserveError(Exception):
    """Base of every error that ragserve raises on purpose."""


class UsageError(RagserveError):
    """A setting, argument or question cannot be used as given."""


class RemoteRefusalError(UsageError):
    """The server at `generator_url` would not take a request. The message names that server, and quotes it."""


class BudgetError(RagserveError):
    """The memory budget is too small for the work."""


class BusyError(RagserveError):
    """The memory that the work needs is in use, and it may succeed later."""


class ModelError(RagserveError):
    """A model cannot be found, downloaded, read or run."""


class DeviceError(RagserveError):
    """The requested device is not available."""


class KnowledgeBaseError(RagserveError):
    """The index is missing, damaged, busy, or does not match the settings."""


class DiskFullError(KnowledgeBaseError):
    """The index's disk has no room for a change."""


class NameTakenError(KnowledgeBaseError):
    """An upload's name is in use. `is_replaceable` says that it is by an upload which this one could replace."""

    def __init__(self, message: str, is_replaceable: bool = False) -> None:
        super().__init__(message)
        self.is_replaceable = is_replaceable


class GeneratorError(RagserveError):
    """Generation failed for a request that was itself valid."""


class CancelledError(RagserveError):
    """The request was cancelled, or the pipeline closed, before it had an answer."""


def first_line(error: BaseException | str) -> str:
    """As much of a library's error as belongs in one of ours."""
    return str(error).strip().partition("\n")[0]


@contextmanager
def reading_model(problem: str, cure: str) -> Iterator[None]:
    """A model's files can hold anything, and the libraries that read them can raise anything."""
    try:
        yield
    except RagserveError:
        raise
    except Exception as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else first_line(error)
        raise ModelError(f"{problem} ({cause}); {cure}") from error
