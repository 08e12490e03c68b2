"""The server's life: bind, load, serve, drain. HTTP has its own thread; the main one loads and takes signals."""

import asyncio
import errno
import gc
import ipaddress
import logging
import signal
import socket
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Self

from aiohttp import web

from ragserve.config import Settings
from ragserve.errors import RagserveError, UsageError
from ragserve.pipeline import RagPipeline
from ragserve.server.app import build_app
from ragserve.server.http import limits
from ragserve.server.http.admission import Connection
from ragserve.server.http.keys import Keyring, Places
from ragserve.server.service import Service
from ragserve.threads import LoopThread

log = logging.getLogger(__name__)

_KEYS_POLL_S = 1.0


def serve(pipeline: RagPipeline, *, load: Callable[[], None], on_ready: Callable[[str], None]) -> None:
    """Serves until SIGTERM or Ctrl-C, then lets requests in flight end; a second signal cuts them short.

    Call it on the main thread. The port is bound before `load` runs, and `on_ready` receives the URL after it.
    """
    # A shell starts its background jobs with SIGINT ignored, so that handler cannot be taken for granted either.
    previous = {number: signal.signal(number, signal.default_int_handler) for number in (signal.SIGTERM, signal.SIGINT)}
    try:
        with Server(pipeline, listen(pipeline.settings)) as server:
            load()
            gc.collect()
            gc.freeze()  # The libraries' objects stay for good, and would make each later collection slow.
            with suppress(KeyboardInterrupt):
                server.open()
                on_ready(server.url)
                while True:
                    time.sleep(0.2)
            with suppress(KeyboardInterrupt):
                server.drain(limits.DRAIN_S)
    finally:
        gc.unfreeze()
        for number, handler in previous.items():
            signal.signal(number, handler)


def listen(settings: Settings) -> socket.socket:
    host, port = settings.host, settings.port
    try:
        found = socket.getaddrinfo(host or None, port, type=socket.SOCK_STREAM, flags=socket.AI_PASSIVE)
    except (OSError, UnicodeError) as error:
        raise UsageError(f"host {host!r} is not an address or a known name; give one such as 127.0.0.1") from error
    family, *_, address = min(found, key=lambda entry: entry[0] != socket.AF_INET)
    if not (ipaddress.ip_address(address[0]).is_loopback or settings.needs_key or settings.allow_no_key):
        raise UsageError(
            f"listening on {address[0]} would let anyone on the network read and change the documents; "
            "run `ragserve key add`, or set api_key, or allow_no_key (--allow-no-key) if something else guards the port"
        )
    try:
        return socket.create_server(address, family=family)
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise UsageError(f"port {port} is already in use on {host}; choose another with --port") from error
        raise UsageError(f"cannot listen on {host}:{port}: {error.strerror}; change --host or --port") from error


class Server:
    """Answers on a listening socket from entry to exit, with 503 until `open`."""

    def __init__(self, pipeline: RagPipeline, listener: socket.socket) -> None:
        host, port = listener.getsockname()[:2]
        address = ipaddress.ip_address(host)
        shown = "localhost" if address.is_unspecified else f"[{host}]" if address.version == 6 else host
        self.url = f"http://{shown}:{port}"
        self._listener = listener
        self._pipeline, self._keyring = pipeline, Keyring(pipeline.settings)
        self._service = Service.open(pipeline)
        self._admission = self._service.admission
        app = build_app(self._service, self._keyring, loopback=address.is_loopback)
        # A client that leaves cancels its handler, and so its work.
        self._runner = web.AppRunner(app, handler_cancellation=True, shutdown_timeout=1)
        self._loop = LoopThread("the HTTP server")

    def __enter__(self) -> Self:
        self._loop.run(self._start())
        return self

    def open(self) -> None:
        self._keyring.update(self._places)
        if self._pipeline.settings.question_log:
            self._service.log.warn_if_inside(self._places().roots)
        self._admission.phase = "serving"

    def drain(self, timeout_s: float) -> None:
        """Refuses new work, and waits for the requests in flight."""
        self._admission.phase = "stopping"
        if self._admission.in_flight:
            log.warning("Finishing %d requests; interrupt again to stop now", self._admission.in_flight)
        deadline = time.monotonic() + timeout_s
        while self._admission.in_flight and time.monotonic() < deadline:
            time.sleep(0.05)

    def __exit__(self, *exception: object) -> None:
        self._loop.run(self._stop())
        self._loop.close()
        self._service.log.close()

    async def _start(self) -> None:
        await self._runner.setup()
        assert self._runner.server is not None
        most = max(limits.CONNECTIONS, 2 * self._pipeline.settings.max_requests)
        connection = partial(Connection, self._runner.server, most, self._pipeline.memory)
        self._accepting = await asyncio.get_running_loop().create_server(connection, sock=self._listener, backlog=1024)
        self._following = asyncio.create_task(self._follow_keys())

    def _places(self) -> Places:
        return Places(self._pipeline.documents(), self._pipeline.settings)

    async def _follow_keys(self) -> None:
        last_problem = ""
        while True:
            await asyncio.sleep(_KEYS_POLL_S)
            try:
                if self._admission.phase == "serving":
                    await asyncio.to_thread(self._keyring.update, self._places)
                last_problem = ""
            except (RagserveError, OSError) as error:
                if str(error) != last_problem:
                    log.error("A change to the keys was not taken up: %s", last_problem := str(error))
            self._admission.drop_withdrawn(self._keyring)

    async def _stop(self) -> None:
        self._admission.phase = "stopping"
        self._following.cancel()
        self._accepting.close()
        await self._runner.cleanup()
