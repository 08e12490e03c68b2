"""How a reader, deep inside an ingest, gets room for a child process or for something large that it must hold."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from typing import Protocol

from ragserve.memory.shares import READERS_BYTES


class Provider(Protocol):
    @property
    def unclaimed_bytes(self) -> int:
        """The most that `room` could give now."""

    def room(self, wanted_bytes: int, most_bytes: int) -> AbstractContextManager[int]: ...


_provider: ContextVar[Provider | None] = ContextVar("provider", default=None)


@contextmanager
def providing(provider: Provider) -> Iterator[None]:
    token = _provider.set(provider)
    try:
        yield
    finally:
        _provider.reset(token)


def room(wanted_bytes: int, most_bytes: int) -> AbstractContextManager[int]:
    """Gives the bytes that may be used inside: less than is wanted if no more can be had, and more if they are idle."""
    provider = _provider.get()
    return provider.room(wanted_bytes, most_bytes) if provider else nullcontext(most_bytes)


def has_room_for_another_file() -> bool:
    provider = _provider.get()
    return provider is None or provider.unclaimed_bytes >= READERS_BYTES
