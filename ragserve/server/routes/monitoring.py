"""GET /health, /status and /metrics. They hold no place, so they answer even when the server is full."""

from dataclasses import dataclass

from aiohttp import web

from ragserve.records import Counters, Status
from ragserve.server.http.wire import HttpError
from ragserve.server.service import Service

_FAILURES = {
    "generator": ("the generator has failed", "failed"),
    "retrieval": ("retrieval has failed", "retrieval_failed"),
    "index": ("the index cannot be read", "index_failed"),
}


@dataclass(frozen=True)
class ServerStatus(Status):
    """The pipeline's status, the requests that hold a place, and what the caller may do.

    `upload_folders` are those that its uploads must go in, or null if any will do.
    """

    in_flight: int
    read_only: bool
    logs_questions: bool
    key_name: str | None
    upload_folders: tuple[str, ...] | None


async def health(service: Service) -> dict[str, str]:
    """Whether the server can answer: 503 while it starts or stops, and while a part of it has failed."""
    service.admission.require_serving()
    if (state := service.pipeline.status()).failure is not None:
        # The cause may name files, and this route needs no key.
        what, code = _FAILURES[state.failed or "generator"]
        raise HttpError(503, f"{what}; /status says why", code=code)
    return {"status": "ok"}


async def status(service: Service) -> ServerStatus:
    """The current plan, its recent changes, and the backlog."""
    service.admission.require_serving()
    state, settings, caller = service.pipeline.status(), service.pipeline.settings, service.caller
    return ServerStatus(
        **vars(state if caller.scope.is_everything else _fenced(state)),
        in_flight=service.admission.in_flight,
        read_only=settings.read_only or not caller.may_write,
        logs_questions=settings.question_log is not None,
        key_name=caller.name,
        upload_folders=caller.upload_folders,
    )


async def metrics(service: Service) -> web.Response:
    """Metrics in Prometheus's text format."""
    service.admission.require_serving()
    if not service.caller.scope.is_everything:
        raise HttpError(403, "the metrics count everyone's requests; use a key to all folders")
    headers = {"Content-Type": "text/plain; version=0.0.4; charset=utf-8"}
    return web.Response(body=service.metrics.exposition(), headers=headers)


def _fenced(state: Status) -> Status:
    """Only what tells nothing of other folders, so no plan, hits in the caches or text of a failure."""
    failure = state.failure and "the server can give no more answers; tell whoever runs it"
    return Status(state.model, None, (), state.backlog, Counters(), 0, state.rss_bytes, failure, failed=state.failed)
