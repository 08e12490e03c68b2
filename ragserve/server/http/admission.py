"""Whether the server takes more work, and what connections may take before that. The event loop owns this state."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal, cast

from aiohttp import web

from ragserve.memory import Account
from ragserve.server.http.errors import HttpError
from ragserve.server.http.keys import Keyring
from ragserve.units import KIB, MIB

_TURN_BYTES = 2 * MIB
_LEAST_READ_BYTES, _MOST_READ_BYTES = 1 * KIB, 64 * KIB
_UNWATCHED_BYTES = 64 * KIB


class Admission:
    """It takes no request while the server is starting, draining or full."""

    def __init__(self, max_requests: int) -> None:
        self.phase: Literal["starting", "serving", "stopping"] = "starting"
        self._requests: dict[int, web.Request] = {}
        self._max_requests = max_requests

    @property
    def in_flight(self) -> int:
        return len(self._requests)

    def drop_withdrawn(self, keyring: Keyring) -> None:
        """Hangs up on each request whose key is no longer in force, which cancels its work."""
        for request in self._requests.values():
            if request.transport and keyring.caller(request.headers.get("Authorization", "")) is None:
                request.transport.abort()

    def require_serving(self) -> None:
        if self.phase != "serving":
            raise HttpError(503, f"the server is {self.phase}; try again shortly", code=self.phase)

    @contextmanager
    def place_for(self, request: web.Request) -> Iterator[None]:
        self.require_serving()
        if self.in_flight >= self._max_requests:
            raise HttpError(429, f"the server has its {self._max_requests} requests (max_requests); try again")
        self._requests[id(request)] = request
        try:
            yield
        finally:
            del self._requests[id(request)]


class Connection(asyncio.BufferedProtocol):
    """Feeds `http`. The more connections are open, the less each reads at a time, and one past the `most` is closed.

    asyncio would read up to 256 KiB from every ready socket in one turn, before any handler could refuse them.
    """

    def __init__(self, http: asyncio.Protocol, all_open: set["Connection"], most: int, account: Account) -> None:
        self._http, self._all_open, self._most, self._account = http, all_open, most, account
        self._buffer, self._unwatched_bytes = bytearray(), 0

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._all_open.add(self)
        self._http.connection_made(transport)
        if len(self._all_open) > self._most:
            self._transport.abort()

    def get_buffer(self, sizehint: int) -> bytearray:
        self._buffer = bytearray(min(max(_TURN_BYTES // len(self._all_open), _LEAST_READ_BYTES), _MOST_READ_BYTES))
        return self._buffer

    def buffer_updated(self, nbytes: int) -> None:
        """Headers that never end belong to no lease, so at the ceiling a connection that sends much is closed."""
        data, self._buffer = bytes(self._buffer[:nbytes]), bytearray()
        self._unwatched_bytes += nbytes
        if self._unwatched_bytes >= _UNWATCHED_BYTES:
            self._unwatched_bytes = 0
            if self._account.shortage(0):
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
        self._all_open.remove(self)
        self._http.connection_lost(exc)
