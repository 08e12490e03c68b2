"""Bounds what connections take before a request has a lease, and after it has been refused one. The loop owns it.

asyncio reads up to 256 KiB from every ready socket in one turn of its loop, before any handler can refuse them.
"""

import asyncio
from collections.abc import Callable
from typing import cast

from ragserve.memory import Account
from ragserve.units import KIB, MIB

_TURN_BYTES = 2 * MIB
_LEAST_READ_BYTES, _MOST_READ_BYTES = 1 * KIB, 64 * KIB
_UNWATCHED_BYTES = 64 * KIB


class Connections:
    """A protocol factory. The more connections are open, the less each reads at a time."""

    def __init__(self, http: Callable[[], asyncio.Protocol], most: int, account: Account) -> None:
        self.http, self.most, self.account = http, most, account
        self.open = 0

    def __call__(self) -> asyncio.BaseProtocol:
        return _Connection(self)


class _Connection(asyncio.BufferedProtocol):
    def __init__(self, connections: Connections) -> None:
        self._all, self._http = connections, connections.http()
        self._buffer, self._unwatched_bytes = bytearray(), 0

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._all.open += 1
        self._http.connection_made(transport)
        if self._all.open > self._all.most:
            self._transport.abort()

    def get_buffer(self, sizehint: int) -> bytearray:
        self._buffer = bytearray(min(max(_TURN_BYTES // self._all.open, _LEAST_READ_BYTES), _MOST_READ_BYTES))
        return self._buffer

    def buffer_updated(self, nbytes: int) -> None:
        """Headers that never end belong to no lease, so at the ceiling a connection that sends much is closed."""
        data, self._buffer = bytes(self._buffer[:nbytes]), bytearray()
        self._unwatched_bytes += nbytes
        if self._unwatched_bytes >= _UNWATCHED_BYTES:
            self._unwatched_bytes = 0
            if self._all.account.shortage(0):
                self._transport.abort()
                return
        self._http.data_received(data)

    def eof_received(self) -> bool | None:
        return self._http.eof_received()

    def pause_writing(self) -> None:
        self._http.pause_writing()

    def resume_writing(self) -> None:
        self._http.resume_writing()

    def connection_lost(self, exc: Exception | None) -> None:
        self._all.open -= 1
        self._http.connection_lost(exc)
