"""Describes the routes as an OpenAPI 3.1 document, made from the models that the handlers use."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from aiohttp.typedefs import Handler
from pydantic import TypeAdapter

from ragserve import __version__
from ragserve.server.http.errors import ErrorBody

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


def describe(routes: Sequence[Route]) -> Json:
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
