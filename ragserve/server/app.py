"""The table of routes, the checks that every request passes on its way to one, and their OpenAPI document."""

import inspect
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial
from typing import Any

from aiohttp import web
from pydantic import TypeAdapter

from ragserve import __version__
from ragserve.records import Answer, IngestReport, Source
from ragserve.server.http.access import Access
from ragserve.server.http.errors import ErrorBody, report_faults
from ragserve.server.http.keys import CALLER, NOBODY, Keyring
from ragserve.server.http.wire import Stream, dropping_stalled_reader, json_response, read_json
from ragserve.server.mcp.routes import RpcMessage, mcp
from ragserve.server.openai import chat, chat_schema, responses, scoring
from ragserve.server.routes import documents, extract, monitoring, originals, page, query
from ragserve.server.service import Service

Json = dict[str, Any]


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
    Route("POST", "/feedback", query.feedback, query.Receipt),
    Route("POST", "/extract", extract.extract, extract.ExtractedRows),
    Route("GET", "/documents", documents.documents, list[documents.Document]),
    Route("GET", "/documents/{name}", originals.original, bytes),
    Route("PUT", "/documents/{name}", documents.upload, IngestReport),
    Route("DELETE", "/documents/{name}", documents.remove, documents.Removal),
    Route("POST", "/v1/chat/completions", chat.complete, chat_schema.ChatCompletion),
    Route("POST", "/v1/responses", chat.respond, responses.Response),
    Route("POST", "/v1/rerank", scoring.rerank, scoring.Reranking),
    Route("POST", "/v1/embeddings", scoring.embed, scoring.EmbeddingList),
    Route("POST", "/mcp", mcp, RpcMessage),
    Route("GET", "/v1/models", chat.models, chat.ModelList, limited=False),
    Route("GET", "/v1/models/{name}", chat.model, chat.ModelCard, limited=False),
    Route("GET", "/health", monitoring.health, monitoring.Health, limited=False, public=True),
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
        async with dropping_stalled_reader(request):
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
