"""Turns every failure into a status and one JSON shape, which is also OpenAI's."""

import logging
from dataclasses import asdict, dataclass

from aiohttp import web
from aiohttp.typedefs import Handler

from ragserve import errors
from ragserve.server.http import limits
from ragserve.server.http.keys import CALLER, Caller

log = logging.getLogger(__name__)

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


@dataclass(frozen=True)
class Problem:
    message: str
    type: str
    param: str | None
    code: str | None


@dataclass(frozen=True)
class ErrorBody:
    error: Problem


class HttpError(errors.RagserveError):
    """A refusal with its status. `param` names the field at fault."""

    def __init__(self, status: int, message: str, *, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        kind = _TYPE_OF.get(status, "invalid_request_error" if status < 500 else "server_error")
        self.body = asdict(ErrorBody(Problem(message, kind, param, code)))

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
