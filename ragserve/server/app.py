"""The table of routes, the checks that every request passes on its way to one, and their OpenAPI document."""

import inspect
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial
from typing import Any, Literal

from aiohttp import web
from pydantic import TypeAdapter, create_model

from ragserve import __version__
from ragserve.records import Answer, Extracted, IngestReport, Source
from ragserve.server.http.admission import Access
from ragserve.server.http.keys import CALLER, NOBODY, Keyring
from ragserve.server.http.wire import Json, Stream, json_response, read_json, report_faults
from ragserve.server.openai import chat, responses, scoring
from ragserve.server.routes import documents, monitoring, page, query
from ragserve.server.service import Service

# For the OpenAPI document, the shapes of the replies that handlers write as plain JSON.
_PROBLEM = create_model("Problem", message=str, type=str, param=str | None, code=str | None)
_ERROR = create_model("ErrorBody", error=_PROBLEM)
_HEALTH = create_model("Health", status=Literal["ok"])
_MODEL: Any = create_model("ModelCard", id=str, object=Literal["model"], created=int, owned_by=str)
_MODELS = create_model("ModelList", object=Literal["list"], data=list[_MODEL])
_RELEVANCE: Any = create_model("Relevance", index=int, relevance_score=float, document=dict[str, str] | None)
_EMBEDDING: Any = create_model("Embedding", object=Literal["embedding"], index=int, embedding=list[float] | str)
_EMBEDDINGS = create_model(
    "EmbeddingList",
    __doc__="`warnings` is ragserve's addition.",
    object=Literal["list"],
    model=str,
    data=list[_EMBEDDING],
    usage=create_model("EmbeddingUsage", prompt_tokens=int, total_tokens=int),
    warnings=list[str],
)
_CHOICE: Any = create_model(
    "Choice",
    __doc__="`message` has `role`, `content` and `refusal`, and `reasoning_content` and `tool_calls` if there are any.",
    index=int,
    message=Json,
    logprobs=None,
    finish_reason=Literal["stop", "length", "tool_calls"],
)
_COMPLETION = create_model(
    "ChatCompletion",
    __doc__="`sources` and `warnings` are ragserve's additions.",
    id=str,
    object=Literal["chat.completion"],
    created=int,
    model=str,
    choices=list[_CHOICE],
    usage=create_model("ChatUsage", prompt_tokens=int, completion_tokens=int, total_tokens=int),
    sources=list[Source],
    warnings=list[str],
)


@dataclass(frozen=True)
class Route:
    """The handler names what it needs among `service`, `request`, the path's `name` and `body`, which is a model.

    It returns a response, a `Stream`, or a value to send as JSON. `gives` is that value's type, `bytes` for a file,
    `str` for plain text, or None for a route that only the page uses. A `limited` one holds a place and memory from
    the first byte of its body to the last of its response.
    """

    method: str
    path: str
    handler: Callable[..., Awaitable[object]]
    gives: Any = None
    limited: bool = True
    public: bool = False

    @cached_property
    def needs(self) -> tuple[str, ...]:
        return tuple(inspect.signature(self.handler).parameters)

    @property
    def takes(self) -> Any:
        return self.handler.__annotations__.get("body", bytes if self.method == "PUT" else None)


async def openapi() -> Json:
    return _describe()


ROUTES = (
    Route("POST", "/query", query.query, Answer),
    Route("POST", "/search", query.search, list[Source]),
    Route("POST", "/feedback", query.feedback, create_model("Receipt", logged=bool)),
    Route("POST", "/extract", query.extract, create_model("ExtractedRows", rows=list[Extracted])),
    Route("GET", "/documents", documents.documents, list[documents.Document]),
    Route("GET", "/documents/{name}", documents.original, bytes),
    Route("PUT", "/documents/{name}", documents.upload, IngestReport),
    Route("DELETE", "/documents/{name}", documents.remove, create_model("Removal", removed=int)),
    Route("POST", "/v1/chat/completions", chat.complete, _COMPLETION),
    Route("POST", "/v1/responses", responses.respond, responses.Response),
    Route("POST", "/v1/rerank", scoring.rerank, create_model("Reranking", model=str, results=list[_RELEVANCE])),
    Route("POST", "/v1/embeddings", scoring.embed, _EMBEDDINGS),
    Route("POST", "/mcp", query.mcp, query.RpcMessage),
    Route("GET", "/v1/models", chat.models, _MODELS, limited=False),
    Route("GET", "/v1/models/{name}", chat.model, _MODEL, limited=False),
    Route("GET", "/health", monitoring.health, _HEALTH, limited=False, public=True),
    Route("GET", "/status", monitoring.status, monitoring.ServerStatus, limited=False),
    Route("GET", "/metrics", monitoring.metrics, str, limited=False),
    Route("GET", "/openapi.json", openapi, limited=False),
    Route("GET", "/web/session", page.session, limited=False),
    Route("POST", "/web/markdown", page.markdown),
    *(Route("GET", path, page.send_file, limited=False, public=True) for path in page.FILES),
)


def build_app(service: Service, keyring: Keyring, *, loopback: bool) -> web.Application:
    public_paths = {route.path for route in ROUTES if route.public}
    access = Access(service.pipeline.settings, keyring, loopback=loopback, public_paths=public_paths)
    app = web.Application(middlewares=[service.metrics.count_requests, report_faults, access.guard])
    app.add_routes(
        # Hub names and uploads' may have slashes.
        web.route(route.method, route.path.replace("{name}", "{name:.+}"), partial(_admit, route, service))
        for route in ROUTES
    )
    app.on_response_prepare.extend([page.add_protective_headers, access.share_with_allowed_origin])
    app.on_shutdown.append(service.cancel_all)
    return app


async def _admit(route: Route, shared: Service, request: web.Request) -> web.StreamResponse:
    caller = request.get(CALLER, NOBODY)
    if not route.limited:
        return await _respond(route, replace(shared, caller=caller), request)
    with shared.admission.place_for(request), shared.leased(caller) as service:
        response = await _respond(route, service, request)
        is_change = request.method in ("PUT", "DELETE")  # It has been made, and its report is short.
        if isinstance(response, web.Response) and isinstance(response.body, bytes) and not is_change:
            service.cover(len(response.body))
        await response.prepare(request)
        await response.write_eof()
        return response


async def _respond(route: Route, service: Service, request: web.Request) -> web.StreamResponse:
    offered: Json = {"service": service, "request": request, **request.match_info}
    if "body" in route.needs:
        offered["body"] = await read_json(request, route.takes, service.hold)
    result = await route.handler(**{name: offered[name] for name in route.needs})
    if isinstance(result, Stream):
        return await result.send(request, service.cover)
    return result if isinstance(result, web.StreamResponse) else json_response(result)


@cache
def _describe() -> Json:
    """An OpenAPI 3.1 document, made from the models that the handlers use."""
    routes = [route for route in ROUTES if route.gives]
    types = dict.fromkeys([_ERROR, *(body for route in routes for body in (route.takes, route.gives) if body)])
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
                "default": {"description": "Refused or failed", "content": content(_ERROR)},
            },
        }
        if route.takes:
            described["requestBody"] = {"required": True, "content": content(route.takes)}
        if "{name}" in route.path:
            schema = {"type": "string", "examples": [chat.RAG_MODEL if route.handler is chat.model else "notes.txt"]}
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
