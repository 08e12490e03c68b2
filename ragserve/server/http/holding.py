"""The memory that one HTTP request holds, from the first byte of its body to the last of its response.

Every route that takes a place has a lease, and `read_json` adds the body to it. A route calls `hold` before it makes
anything else whose size the client chooses, such as a long response.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from ragserve.memory import Account, Lease
from ragserve.units import KIB

_LEAST_BYTES = 64 * KIB  # The handler, the headers, and a short response.
_WIDEST_CHAR_BYTES = 4
_VALUE_BYTES = 96
_PASSAGE_BYTES = 8 * KIB
_PIECE_BYTES = 100

_lease: ContextVar[Lease | None] = ContextVar("lease", default=None)  # None over standard input and output.


@contextmanager
def holding(account: Account) -> Iterator[None]:
    with account.take("requests", _LEAST_BYTES) as lease:
        token = _lease.set(lease)
        try:
            yield
        finally:
            _lease.reset(token)


def hold(size_bytes: int) -> None:
    """Adds to the current request's lease. It gets 429 if the bytes are in use, and 413 if they could never be had."""
    if lease := _lease.get():
        lease.grow(size_bytes)


def hold_for_answer(passages: int, tokens: int) -> None:
    """Holds what a response of this many passages and generated tokens takes while a slow reader has not read it."""
    hold(passages * _PASSAGE_BYTES + tokens * _PIECE_BYTES)


def cover_response(size_bytes: int) -> None:
    """Counts a response that may be larger than was foreseen: as objects, as a body, and in the socket's buffer."""
    if lease := _lease.get():
        lease.cover(_LEAST_BYTES + 3 * size_bytes)


def parsed_bytes(json: bytes | bytearray) -> int:
    """The most that `json` can take as objects. One emoji widens every character of its string to four bytes."""
    is_narrow = json.isascii() and b"\\u" not in json
    values = sum(map(json.count, (b",", b":", b"[", b"{")))
    return len(json) * (1 if is_narrow else _WIDEST_CHAR_BYTES) + values * _VALUE_BYTES
