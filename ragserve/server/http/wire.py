"""Reads bodies and writes responses, each within its bounds of size and time. Every failure has OpenAI's shape."""

import asyncio
import json
import logging
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from contextlib import aclosing, suppress
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any, TypeVar

from aiohttp import web
from aiohttp.http import HttpProcessingError
from aiohttp.typedefs import Handler
from pydantic import BaseModel, ValidationError
from pydantic_core import from_json

from ragserve import errors
from ragserve.config import suggestion
from ragserve.server.http import limits
from ragserve.server.http.keys import CALLER, Caller
from ragserve.units import format_size

log = logging.getLogger(__name__)

Json = dict[str, Any]
Body = TypeVar("Body", bound=BaseModel)
Events = AsyncGenerator[tuple[str, Any]]
"""Each has a name and its data."""

CLIENT_LEFT = 499  # nginx's convention. It is counted, and never reaches a client.

_STATUS_OF = {
    errors.DiskFullError: 507,
    errors.UsageError: 400,
    errors.KnowledgeBaseError: 409,
    errors.BudgetError: 413,
    errors.BusyError: 429,
    errors.RagserveError: 503,
}
_TYPE_OF = {401: "authentication_error", 403: "permission_error", 404: "not_found_error", 429: "rate_limit_error"}
_WIDEST_CHAR_BYTES = 4
_VALUE_BYTES = 96
_dumps = partial(json.dumps, default=asdict)


class HttpError(errors.RagserveError):
    """A refusal with its status. `param` names the field at fault."""

    def __init__(self, status: int, message: str, *, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        kind = _TYPE_OF.get(status, "invalid_request_error" if status < 500 else "server_error")
        self.body = {"error": {"message": message, "type": kind, "param": param, "code": code}}

    def response(self) -> web.Response:
        response = web.json_response(self.body, status=self.status)
        if self.status == 401:
            response.headers["WWW-Authenticate"] = "Bearer"
        if self.status in (429, 503):
            response.headers["Retry-After"] = str(limits.RETRY_AFTER_S)
        return response


def as_http_error(error: Exception, caller: Caller | None = None) -> HttpError:
    """What a client is told of `error`. An unforeseen one goes to the log, and its text stays there.

    So does one that may name the server's files or another server, if the caller has only some of the folders.
    """
    if isinstance(error, HttpError):
        return error
    if not isinstance(error, errors.RagserveError):
        log.error("A request failed unexpectedly", exc_info=error)
        return HttpError(500, "the server failed unexpectedly; its log has the details")
    status = next(status for kind, status in _STATUS_OF.items() if isinstance(error, kind))
    is_about_request = isinstance(error, errors.UsageError | errors.BudgetError | errors.BusyError)
    if caller and caller.scope.hidden and (not is_about_request or isinstance(error, errors.RemoteRefusalError)):
        log.error("A request with the key %r failed: %s", caller.name, error)
        return HttpError(status, "the server could not do this; try again, or tell whoever runs it")
    return HttpError(status, str(error))


@web.middleware
async def report_faults(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    except web.HTTPMethodNotAllowed as error:
        response = HttpError(405, f"this route takes {' or '.join(sorted(error.allowed_methods))}").response()
        response.headers["Allow"] = error.headers["Allow"]
        return response
    except web.HTTPNotFound:
        return HttpError(404, "there is no such route; /openapi.json lists them").response()
    except Exception as error:
        if isinstance(error, ConnectionError) and (request.transport is None or request.transport.is_closing()):
            return web.Response(status=CLIENT_LEFT)
        return as_http_error(error, request.get(CALLER)).response()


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

        async def beat() -> None:
            with suppress(ConnectionError):
                while True:
                    await asyncio.sleep(limits.HEARTBEAT_S)
                    await response.write(b": waiting\n\n")

        async with aclosing(self.events):
            name, data = await anext(self.events)
            first = self.render(data, name).encode()
            cover(2 * len(first))  # An answer's first event has its sources, and its last repeats them.
            await response.prepare(request)
            beating = asyncio.create_task(beat())
            try:
                await response.write(first)
                async for name, data in self.events:
                    await response.write(self.render(data, name).encode())
            except ConnectionError:
                raise
            except Exception as error:
                await response.write(self.render(as_http_error(error, request[CALLER]).body, "error").encode())
            finally:
                beating.cancel()
        return response
