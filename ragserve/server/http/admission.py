"""Whether the server takes more work: not while starting, draining or full. The event loop owns this state."""

import asyncio
from typing import Literal

from aiohttp import web
from aiohttp.typedefs import Handler

from ragserve.memory import Account
from ragserve.server.http.errors import HttpError
from ragserve.server.http.holding import cover_response, holding
from ragserve.server.http.wire import dropping_stalled_reader


class Admission:
    def __init__(self, max_requests: int, account: Account) -> None:
        self.phase: Literal["starting", "serving", "stopping"] = "starting"
        self.in_flight = 0
        self._max_requests, self._account = max_requests, account
        self._idle = asyncio.Event()
        self._idle.set()

    def require_serving(self) -> None:
        if self.phase != "serving":
            raise HttpError(503, f"the server is {self.phase}; try again shortly", code=self.phase)

    def limited(self, handler: Handler) -> Handler:
        """`handler`, holding a place and memory from the first byte of its body to the last of its response."""

        async def admit(request: web.Request) -> web.StreamResponse:
            self.require_serving()
            if self.in_flight >= self._max_requests:
                raise HttpError(429, f"the server has its {self._max_requests} requests (max_requests); try again")
            self.in_flight += 1
            self._idle.clear()
            try:
                with holding(self._account):
                    response = await handler(request)
                    is_change = request.method in ("PUT", "DELETE")  # It has been made, and its report is short.
                    if isinstance(response, web.Response) and isinstance(response.body, bytes) and not is_change:
                        cover_response(len(response.body))
                    async with dropping_stalled_reader(request):
                        await response.prepare(request)
                        await response.write_eof()
                return response
            finally:
                self.in_flight -= 1
                if not self.in_flight:
                    self._idle.set()

        return admit

    async def until_idle(self) -> None:
        await self._idle.wait()
