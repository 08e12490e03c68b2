"""Long work in pieces, so that it can be stopped, or passed by other work, wherever it calls `pause`."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar

_between_slices: ContextVar[Callable[[], None]] = ContextVar("between_slices", default=lambda: None)


class Interrupted(BaseException):
    """Unwinds work that has been stopped. Like Ctrl-C, it passes the handlers that deal with the work's own errors."""


def pause() -> None:
    """Ends a slice. Other work may run on this thread before it returns, so hold no lock that a question needs."""
    _between_slices.get()()


@contextmanager
def sliced(between_slices: Callable[[], None]) -> Iterator[None]:
    """Inside, and on this thread alone, `pause` calls `between_slices`, which may raise `Interrupted`."""
    token = _between_slices.set(between_slices)
    try:
        yield
    finally:
        _between_slices.reset(token)


def unsliced() -> AbstractContextManager[None]:
    """Inside, `pause` does nothing: for work that holds a lock, or must not be done twice."""
    return sliced(lambda: None)


def batches(lengths: Sequence[int], budget_tokens: int, padded: bool) -> Iterator[list[int]]:
    """Groups rows, the longest first, so that each group fits the budget: end to end, or `padded` to its first."""
    batch: list[int] = []
    room = budget_tokens
    for row in sorted(range(len(lengths)), key=lambda row: -lengths[row]):
        if batch and lengths[batch[0] if padded else row] > room:
            yield batch
            batch, room = [], budget_tokens
        batch.append(row)
        room -= lengths[batch[0] if padded else row]
    if batch:
        yield batch
