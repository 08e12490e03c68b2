"""Whether the server takes more work, and what connections may take before that. The event loop owns this state."""

import asyncio
from collections.abc import Callable
from dataclasses import replace
from typing import Literal, cast

from aiohttp import web
from aiohttp.typedefs import Handler

from ragserve.memory import Account
from ragserve.server.http import limits
from ragserve.server.http.errors import HttpError
from ragserve.server.http.keys import CALLER, Keyring
from ragserve.server.http.wire import dropping_stalled_reader
from ragserve.units import KIB, MIB

_TURN_BYTES = 2 * MIB
_LEAST_READ_BYTES, _MOST_READ_BYTES = 1 * KIB, 64 * KIB
_UNWATCHED_BYTES = 64 * KIB


class Admission:
    """It takes no request while the server is starting, draining or full."""

    def __init__(self, max_requests: int, account: Account) -> None:
        self.phase: Literal["starting", "serving", "stopping"] = "starting"
        self._requests: dict[int, web.Request] = {}
        self._max_requests, self._account = max_requests, account
        self._idle = asyncio.Event()
        self._idle.set()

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

    def limited(self, handler: Handler) -> Handler:
        """`handler`, holding a place and memory from the first byte of its body to the last of its response."""

        async def admit(request: web.Request) -> web.StreamResponse:
            self.require_serving()
            if self.in_flight >= self._max_requests:
                raise HttpError(429, f"the server has its {self._max_requests} requests (max_requests); try again")
            self._requests[id(request)] = request
            self._idle.clear()
            try:
                with self._account.take("requests", limits.LEAST_LEASE_BYTES) as lease:
                    request[CALLER] = caller = replace(request[CALLER], lease=lease)
                    response = await handler(request)
                    is_change = request.method in ("PUT", "DELETE")  # It has been made, and its report is short.
                    if isinstance(response, web.Response) and isinstance(response.body, bytes) and not is_change:
                        caller.cover(len(response.body))
                    async with dropping_stalled_reader(request):
                        await response.prepare(request)
                        await response.write_eof()
                return response
            finally:
                del self._requests[id(request)]
                if not self.in_flight:
                    self._idle.set()

        return admit

    async def until_idle(self) -> None:
        await self._idle.wait()


class Connections:
    """A protocol factory. The more connections are open, the less each reads at a time.

    asyncio would read up to 256 KiB from every ready socket in one turn, before any handler could refuse them.
    """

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
