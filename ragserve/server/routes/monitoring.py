"""GET /health, /status and /metrics. They hold no place, so they answer even when the server is full."""

from dataclasses import dataclass, replace
from typing import Literal

from aiohttp import web

from ragserve.pipeline import RagPipeline
from ragserve.records import Counters, Status
from ragserve.server.http.admission import Admission
from ragserve.server.http.errors import HttpError
from ragserve.server.http.keys import caller_of
from ragserve.server.http.wire import json_response
from ragserve.server.metrics import Metrics

_FAILURES = {
    "generator": ("the generator has failed", "failed"),
    "retrieval": ("retrieval has failed", "retrieval_failed"),
    "index": ("the index cannot be read", "index_failed"),
}


@dataclass(frozen=True)
class Health:
    status: Literal["ok"]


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


class MonitoringRoutes:
    def __init__(self, pipeline: RagPipeline, admission: Admission, metrics: Metrics) -> None:
        self._pipeline, self._admission, self._metrics = pipeline, admission, metrics

    async def health(self, request: web.Request) -> web.Response:
        """Whether the server can answer: 503 while it starts or stops, and while a part of it has failed."""
        self._admission.require_serving()
        if (status := self._pipeline.status()).failure is not None:
            # The cause may name files, and this route needs no key.
            what, code = _FAILURES[status.failed or "generator"]
            raise HttpError(503, f"{what}; /status says why", code=code)
        return json_response(Health("ok"))

    async def status(self, request: web.Request) -> web.Response:
        """The current plan, its recent changes, and the backlog."""
        self._admission.require_serving()
        status, caller = self._pipeline.status(), caller_of(request)
        return json_response(
            ServerStatus(
                **vars(status if caller.scope.is_everything else _fenced(status)),
                in_flight=self._admission.in_flight,
                read_only=self._pipeline.settings.read_only or not caller.may_write,
                logs_questions=self._pipeline.settings.question_log is not None,
                key_name=caller.name,
                upload_folders=caller.upload_folders,
            )
        )

    async def metrics(self, request: web.Request) -> web.Response:
        """Metrics in Prometheus's text format."""
        self._admission.require_serving()
        if not caller_of(request).scope.is_everything:
            raise HttpError(403, "the metrics count everyone's requests; use a key to all folders")
        headers = {"Content-Type": "text/plain; version=0.0.4; charset=utf-8"}
        return web.Response(body=self._metrics.exposition(), headers=headers)


def _fenced(status: Status) -> Status:
    """Without what tells of other folders: the size of the index, hits in the caches, and the text of a failure."""
    failure = status.failure and "the server can give no more answers; tell whoever runs it"
    return replace(
        status,
        plan=None,
        changes=(),
        counters=Counters(),
        kv_pages_in_use=0,
        leased_bytes={},
        expert_hit_rate=None,
        failure=failure,
    )
