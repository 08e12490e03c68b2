"""Who gets in: what a connection may send, its Host, Origin and key, and whether the server takes more work.

The event loop owns this state.
"""

import asyncio
import ipaddress
import logging
import socket
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Literal
from urllib.parse import urlsplit

from aiohttp import web
from aiohttp.http import HttpProcessingError
from aiohttp.typedefs import Handler

from ragserve.config import Settings
from ragserve.memory import Account
from ragserve.server.http import limits
from ragserve.server.http.keys import CALLER, Keyring
from ragserve.server.http.wire import HttpError
from ragserve.units import KIB, MIB

_TURN_BYTES = 2 * MIB
_LEAST_READ_BYTES, _MOST_READ_BYTES = 1 * KIB, 64 * KIB
_UNWATCHED_BYTES = 64 * KIB
_PREFLIGHT = {
    "Access-Control-Allow-Methods": "GET, POST, PUT, DELETE",
    "Access-Control-Allow-Headers": "Authorization, *",  # The wildcard does not cover Authorization.
}

# aiohttp would log each malformed request with a traceback that quotes its headers, and so perhaps the key.
_protocol_log = logging.getLogger(f"{__package__}.protocol")
_protocol_log.addFilter(lambda record: not (record.exc_info and isinstance(record.exc_info[1], HttpProcessingError)))


class Connection(web.RequestHandler, asyncio.BufferedProtocol):
    """The more connections are open, the less each reads at a time, and one past the `most` is closed.

    asyncio would read up to 256 KiB from every ready socket in one turn, before any handler could refuse them.
    """

    def __init__(self, server: web.Server, most: int, account: Account) -> None:
        super().__init__(
            server,
            loop=asyncio.get_running_loop(),
            auto_decompress=False,
            access_log=None,  # type: ignore[arg-type]
            logger=_protocol_log,
            read_bufsize=limits.READ_AHEAD_BYTES,
            keepalive_timeout=75,
        )
        self._server, self._most, self._account = server, most, account
        self._buffer, self._unwatched_bytes = bytearray(), 0

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        if len(self._server.connections) > self._most:
            transport.close()

    def get_buffer(self, sizehint: int) -> bytearray:
        share_bytes = _TURN_BYTES // max(len(self._server.connections), 1)
        self._buffer = bytearray(min(max(share_bytes, _LEAST_READ_BYTES), _MOST_READ_BYTES))
        return self._buffer

    def buffer_updated(self, nbytes: int) -> None:
        """Headers that never end belong to no lease, so at the ceiling a connection that sends much is closed."""
        data, self._buffer = bytes(self._buffer[:nbytes]), bytearray()
        self._unwatched_bytes += nbytes
        if self._unwatched_bytes >= _UNWATCHED_BYTES:
            self._unwatched_bytes = 0
            if self.transport and self._account.shortage(0):
                self.transport.abort()
                return
        self.data_received(data)

    def pause_writing(self) -> None:
        """A client that reads nothing for too long is dropped, which frees its buffer and cancels its handler."""
        super().pause_writing()
        assert self.transport is not None
        self._dropping = asyncio.get_running_loop().call_later(limits.STALL_S, self.transport.abort)

    def resume_writing(self) -> None:
        self._dropping.cancel()
        super().resume_writing()


class Access:
    """Host stops a foreign name that was pointed at this address; Origin stops a foreign page in a user's browser."""

    def __init__(self, settings: Settings, keyring: Keyring, *, loopback: bool, public_paths: Collection[str]) -> None:
        self._loopback = loopback
        self._public_paths = public_paths
        self._keyring = keyring
        self._allowed = {_host_name(host) for host in settings.allowed_hosts} - {""}
        self._own = {"localhost", settings.host.lower()} | (set() if loopback else {socket.gethostname().lower()})

    @web.middleware
    async def guard(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        host, origin = request.headers.get("Host"), request.headers.get("Origin")
        if host is not None and not self._is_known(_host_name(host)):
            raise _foreign("Host", host)
        if origin is not None and origin.partition("://")[2] != host and _host_name(origin) not in self._allowed:
            raise _foreign("Origin", origin)
        if origin is not None and request.method == "OPTIONS":
            return web.Response(status=204, headers=_PREFLIGHT)
        if request.path not in self._public_paths:
            if (caller := self._keyring.caller(request.headers.get("Authorization", ""))) is None:
                raise HttpError(401, "send the server's key as `Authorization: Bearer KEY`", code="invalid_api_key")
            request[CALLER] = caller
        return await handler(request)

    async def share_with_allowed_origin(self, request: web.Request, response: web.StreamResponse) -> None:
        origin = request.headers.get("Origin", "")
        if origin.isascii() and _host_name(origin) in self._allowed:
            response.headers.update({"Access-Control-Allow-Origin": origin, "Vary": "Origin"})

    def _is_known(self, name: str) -> bool:
        try:
            if ipaddress.ip_address(name).is_loopback or not self._loopback:
                return True
        except ValueError:
            pass
        return name in self._own or name in self._allowed


def _host_name(address: str) -> str:
    """The lower-case name in `name`, `name:port` or a URL; empty if there is none."""
    try:
        return urlsplit(address if "://" in address else f"//{address}").hostname or ""
    except ValueError:
        return ""


def _foreign(header: str, value: str) -> HttpError:
    return HttpError(
        403,
        f"the {header} {value!r} is not this server's; to accept it, as behind a proxy, "
        "add its name to allowed_hosts (--allowed-hosts)",
    )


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
