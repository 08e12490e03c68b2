"""Who may talk to the server: the Host and Origin headers, and the bearer key."""

import ipaddress
import socket
from collections.abc import Collection
from urllib.parse import urlsplit

from aiohttp import web
from aiohttp.typedefs import Handler

from ragserve.config import Settings
from ragserve.server.http.errors import HttpError
from ragserve.server.http.keys import CALLER, Keyring

_PREFLIGHT = {
    "Access-Control-Allow-Methods": "GET, POST, PUT, DELETE",
    "Access-Control-Allow-Headers": "Authorization, *",  # The wildcard does not cover Authorization.
}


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
