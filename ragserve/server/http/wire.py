"""Reads bodies and writes responses, each within its bounds of size and time."""

import asyncio
import json
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from contextlib import aclosing, asynccontextmanager, suppress
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any, TypeVar

from aiohttp import web
from aiohttp.http import HttpProcessingError
from pydantic import BaseModel, ValidationError
from pydantic_core import from_json

from ragserve.config import suggestion
from ragserve.server.http import limits
from ragserve.server.http.errors import HttpError, as_http_error
from ragserve.server.http.keys import CALLER
from ragserve.units import format_size

Body = TypeVar("Body", bound=BaseModel)
Events = AsyncGenerator[tuple[str, Any]]
"""Each has a name and its data."""

_WIDEST_CHAR_BYTES = 4
_VALUE_BYTES = 96
_dumps = partial(json.dumps, default=asdict)


async def read_chunks(request: web.Request, limit_bytes: int) -> AsyncIterator[bytes]:
    too_large = HttpError(413, f"the body is larger than this route's limit of {format_size(limit_bytes)}")
    if (request.content_length or 0) > limit_bytes:
        raise too_large
    if request.headers.get("Content-Encoding", "identity").lower() != "identity":
        raise HttpError(415, "compressed bodies are not accepted; send it without Content-Encoding")
    size_bytes = 0
    try:
        while chunk := await asyncio.wait_for(request.content.readany(), limits.STALL_S):
            size_bytes += len(chunk)
            if size_bytes > limit_bytes:
                raise too_large
            yield chunk
    except TimeoutError:
        raise HttpError(408, f"the body stopped arriving for {limits.STALL_S:g} s; send it again") from None
    except (HttpProcessingError, web.RequestPayloadError):
        raise HttpError(400, "the body's HTTP framing is broken; send it again") from None


async def read_json(request: web.Request, model: type[Body], hold: Callable[[int], None]) -> Body:
    """The body as `model`. A field that is null counts as not given. `hold` is told of bytes before they are used."""
    raw, declared_bytes = bytearray(), request.content_length or 0
    hold(declared_bytes if declared_bytes <= limits.JSON_BYTES else 0)
    async for chunk in read_chunks(request, limits.JSON_BYTES):
        if not declared_bytes:
            hold(len(chunk))
        raw += chunk
    hold(_parsed_bytes(raw))
    try:
        values = from_json(raw.removeprefix(b"\xef\xbb\xbf"), allow_inf_nan=False, cache_strings=False)
    except ValueError as error:
        raise HttpError(400, f"the body is not valid JSON in UTF-8: {error}") from None
    if not isinstance(values, dict):
        raise HttpError(400, "the body must be a JSON object")
    if _is_deeper(values, limits.JSON_DEPTH):
        raise HttpError(400, f"the body nests more than {limits.JSON_DEPTH} levels deep")
    try:
        return model.model_validate({name: value for name, value in values.items() if value is not None})
    except ValidationError as error:
        problem = error.errors(include_input=False)[0]
        param = ".".join(map(str, problem["loc"]))[:200]
        if problem["type"] == "extra_forbidden":
            reason = f"not a parameter that this server supports{suggestion(param, model.model_fields)}"
        else:
            reason = problem["msg"].removeprefix("Value error, ")
        raise HttpError(400, f"{param}: {reason}", param=param) from None


def _parsed_bytes(raw: bytearray) -> int:
    """The most that this JSON can take as objects. One emoji widens every character of its string to four bytes."""
    is_narrow = raw.isascii() and b"\\u" not in raw
    values = sum(map(raw.count, (b",", b":", b"[", b"{")))
    return len(raw) * (1 if is_narrow else _WIDEST_CHAR_BYTES) + values * _VALUE_BYTES


def _is_deeper(value: Any, depth: int) -> bool:
    if not isinstance(value, dict | list):
        return False
    children = value.values() if isinstance(value, dict) else value
    return depth == 0 or any(_is_deeper(child, depth - 1) for child in children)


def json_response(value: object) -> web.Response:
    """`value` may hold dataclasses."""
    return web.json_response(value, dumps=_dumps)


def sse(value: object, event: str | None = None) -> str:
    """One server-sent event. JSON escapes every line break, so no text can end the event early."""
    name = f"event: {event}\n" if event else ""
    return f"{name}data: {_dumps(value)}\n\n"


@dataclass(frozen=True)
class Stream:
    """A response of server-sent events. `render` writes one from its data and name. A failure is named `error`."""

    events: Events
    render: Callable[[Any, str], str] = sse

    async def send(self, request: web.Request, cover: Callable[[int], None]) -> web.StreamResponse:
        """Headers wait for the first event, so that a refusal keeps its status."""
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream", "X-Accel-Buffering": "no"})

        async def write(text: str) -> None:
            async with dropping_stalled_reader(request):
                await response.write(text.encode())

        async def beat() -> None:
            with suppress(ConnectionError):
                while True:
                    await asyncio.sleep(limits.HEARTBEAT_S)
                    await write(": waiting\n\n")

        async with aclosing(self.events):
            name, data = await anext(self.events)
            first = self.render(data, name)
            cover(2 * len(first))  # An answer's first event has its sources, and its last repeats them.
            await response.prepare(request)
            beating = asyncio.create_task(beat())
            try:
                await write(first)
                async for name, data in self.events:
                    await write(self.render(data, name))
            except ConnectionError:
                raise
            except Exception as error:
                await write(self.render(as_http_error(error, request[CALLER]).body, "error"))
            finally:
                beating.cancel()
        return response


@asynccontextmanager
async def dropping_stalled_reader(request: web.Request) -> AsyncIterator[None]:
    """Closes the connection, and frees its buffer, if the writes inside have to wait too long."""
    try:
        async with asyncio.timeout(limits.STALL_S):
            yield
    except TimeoutError:
        if request.transport is not None:
            request.transport.abort()
        raise ConnectionResetError("the client stopped reading") from None
