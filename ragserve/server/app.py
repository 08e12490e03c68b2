"""The table of routes, the checks that every request passes on its way to one, and their OpenAPI document."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from aiohttp import web
from aiohttp.typedefs import Handler
from pydantic import TypeAdapter

from ragserve import __version__
from ragserve.pipeline import RagPipeline
from ragserve.records import Answer, IngestReport, Source
from ragserve.server.answers import Answers
from ragserve.server.http.access import Access
from ragserve.server.http.admission import Admission
from ragserve.server.http.errors import ErrorBody, report_faults
from ragserve.server.http.keys import Keyring
from ragserve.server.http.wire import json_response
from ragserve.server.mcp.routes import McpRoutes, RpcMessage
from ragserve.server.metrics import Metrics
from ragserve.server.openai.chat import RAG_MODEL, ChatRoutes
from ragserve.server.openai.chat_schema import ChatCompletion, ChatRequest, ModelCard, ModelList
from ragserve.server.openai.chat_sources import Links
from ragserve.server.openai.embeddings import EmbeddingList, EmbeddingRequest, EmbeddingRoutes
from ragserve.server.openai.rerank import Reranking, RerankRequest, RerankRoutes
from ragserve.server.openai.responses import Response, ResponseRequest
from ragserve.server.question_log import QuestionLog
from ragserve.server.routes import page
from ragserve.server.routes.documents import Document, DocumentRoutes, Removal
from ragserve.server.routes.extract import ExtractedRows, ExtractRequest, ExtractRoutes
from ragserve.server.routes.feedback import Feedback, FeedbackRoutes, Receipt
from ragserve.server.routes.monitoring import Health, MonitoringRoutes, ServerStatus
from ragserve.server.routes.originals import OriginalRoutes
from ragserve.server.routes.query import QueryRequest, QueryRoutes, SearchRequest

Json = dict[str, Any]


@dataclass(frozen=True)
class Route:
    """`takes` and `gives` are the bodies' types: `bytes` is a file, `str` plain text, and anything else JSON."""

    method: str
    path: str
    handler: Handler
    gives: Any
    takes: Any = None
    example_name: str | None = None  # For a path with {name}.
    limited: bool = True
    public: bool = False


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
        Route("POST", "/feedback", FeedbackRoutes(log).feedback, Receipt, takes=Feedback),
        Route("POST", "/extract", ExtractRoutes(pipeline, log, keyring).extract, ExtractedRows, takes=ExtractRequest),
        Route("GET", "/documents", documents.documents, list[Document]),
        Route("GET", "/documents/{name}", originals.original, bytes, example_name="notes.txt"),
        Route("PUT", "/documents/{name}", documents.upload, IngestReport, takes=bytes, example_name="notes.txt"),
        Route("DELETE", "/documents/{name}", documents.remove, Removal, example_name="notes.txt"),
        Route("POST", "/v1/chat/completions", chat.complete, ChatCompletion, takes=ChatRequest),
        Route("POST", "/v1/responses", chat.respond, Response, takes=ResponseRequest),
        Route("POST", "/v1/rerank", RerankRoutes(pipeline).rerank, Reranking, takes=RerankRequest),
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
    app.add_routes([web.get("/web/session", page.session), web.post("/web/markdown", admission.limited(page.markdown))])
    app.on_response_prepare.extend([page.add_protective_headers, access.share_with_allowed_origin])
    app.on_shutdown.append(answers.cancel_all)
    app.on_cleanup.append(log.close)
    return app


def describe(routes: Sequence[Route]) -> Json:
    """An OpenAPI 3.1 document, made from the models that the handlers use."""
    types = dict.fromkeys([ErrorBody, *(body for route in routes for body in (route.takes, route.gives) if body)])
    keyed, definitions = TypeAdapter.json_schemas(
        [(body, "validation", TypeAdapter(body)) for body in types], ref_template="#/components/schemas/{model}"
    )

    def content(body: Any) -> Json:
        media_type = {bytes: "application/octet-stream", str: "text/plain"}.get(body, "application/json")
        return {media_type: {"schema": keyed[body, "validation"]}}

    def operation(route: Route) -> Json:
        streams = "stream" in getattr(route.takes, "model_fields", ())
        events: Json = {"text/event-stream": {}} if streams else {}
        described: Json = {
            "operationId": route.handler.__name__,
            "summary": route.handler.__doc__,
            "security": [] if route.public else [{"bearer": []}],
            "responses": {
                "200": {"description": "Done", "content": content(route.gives) | events},
                "default": {"description": "Refused or failed", "content": content(ErrorBody)},
            },
        }
        if route.takes:
            described["requestBody"] = {"required": True, "content": content(route.takes)}
        if route.example_name:
            schema = {"type": "string", "examples": [route.example_name]}
            described["parameters"] = [{"name": "name", "in": "path", "required": True, "schema": schema}]
        return described

    paths: dict[str, Json] = {}
    for route in routes:
        paths.setdefault(route.path, {})[route.method.lower()] = operation(route)
    return {
        "openapi": "3.1.0",
        "info": {"title": "ragserve", "version": __version__},
        "paths": paths,
        "components": {
            "schemas": definitions["$defs"],
            "securitySchemes": {"bearer": {"type": "http", "scheme": "bearer"}},
        },
    }
