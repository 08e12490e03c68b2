"""The table of routes, and the checks that every request passes on its way to one."""

from __future__ import annotations

from typing import TYPE_CHECKING

from aiohttp import web

from ragserve.records import Answer, IngestReport, Source
from ragserve.server.answers import Answers
from ragserve.server.http.access import Access
from ragserve.server.http.admission import Admission
from ragserve.server.http.errors import report_faults
from ragserve.server.http.keys import Keyring
from ragserve.server.http.wire import json_response
from ragserve.server.mcp.routes import McpRoutes, RpcMessage
from ragserve.server.metrics import Metrics
from ragserve.server.openai.chat import RAG_MODEL, ChatRoutes
from ragserve.server.openai.chat_schema import ChatCompletion, ChatRequest, ModelCard, ModelList
from ragserve.server.openai.chat_sources import Links
from ragserve.server.openai.embeddings import EmbeddingList, EmbeddingRequest, EmbeddingRoutes
from ragserve.server.openapi import Route, describe
from ragserve.server.question_log import QuestionLog
from ragserve.server.routes import page
from ragserve.server.routes.documents import Document, DocumentRoutes, Removal
from ragserve.server.routes.monitoring import Health, MonitoringRoutes, ServerStatus
from ragserve.server.routes.originals import OriginalRoutes
from ragserve.server.routes.query import QueryRequest, QueryRoutes, SearchRequest

if TYPE_CHECKING:
    from ragserve.pipeline import RagPipeline


def build_app(
    pipeline: RagPipeline, admission: Admission, keyring: Keyring, log: QuestionLog, *, loopback: bool
) -> web.Application:
    metrics = Metrics(pipeline.status, lambda: admission.in_flight)
    answers = Answers(pipeline, metrics, log)
    queries = QueryRoutes(pipeline, answers)
    chat = ChatRoutes(answers, lambda: pipeline.status().model, Links(pipeline.settings))
    documents = DocumentRoutes(pipeline)
    originals = OriginalRoutes(pipeline)
    monitoring = MonitoringRoutes(pipeline, admission, metrics)
    routes = [
        Route("POST", "/query", queries.query, Answer, takes=QueryRequest),
        Route("POST", "/search", queries.search, list[Source], takes=SearchRequest),
        Route("GET", "/documents", documents.documents, list[Document]),
        Route("GET", "/documents/{name}", originals.original, bytes, example_name="notes.txt"),
        Route("PUT", "/documents/{name}", documents.upload, IngestReport, takes=bytes, example_name="notes.txt"),
        Route("DELETE", "/documents/{name}", documents.remove, Removal, example_name="notes.txt"),
        Route("POST", "/v1/chat/completions", chat.complete, ChatCompletion, takes=ChatRequest),
        Route("POST", "/v1/embeddings", EmbeddingRoutes(pipeline).embed, EmbeddingList, takes=EmbeddingRequest),
        Route("POST", "/mcp", McpRoutes(pipeline, answers, log).mcp, RpcMessage, takes=RpcMessage),
        Route("GET", "/v1/models", chat.models, ModelList, limited=False),
        Route("GET", "/v1/models/{name}", chat.model, ModelCard, example_name=RAG_MODEL, limited=False),
        Route("GET", "/health", monitoring.health, Health, limited=False, public=True),
        Route("GET", "/status", monitoring.status, ServerStatus, limited=False),
        Route("GET", "/metrics", monitoring.metrics, str, limited=False),
    ]
    public_paths = {*page.FILES, *(route.path for route in routes if route.public)}
    access = Access(pipeline.settings, keyring, loopback=loopback, public_paths=public_paths)

    async def send_openapi(request: web.Request) -> web.Response:
        return json_response(describe(routes))

    app = web.Application(middlewares=[metrics.count_requests, report_faults, access.guard])
    app.add_routes(
        web.route(
            route.method,
            route.path.replace("{name}", "{name:.+}"),  # Hub names and uploads' may have slashes.
            admission.limited(route.handler) if route.limited else route.handler,
        )
        for route in routes
    )
    app.add_routes([web.get("/openapi.json", send_openapi), *(web.get(path, page.send_file) for path in page.FILES)])
    app.on_response_prepare.extend([page.add_protective_headers, access.share_with_allowed_origin])
    app.on_shutdown.append(answers.cancel_all)
    app.on_cleanup.append(log.close)
    return app
