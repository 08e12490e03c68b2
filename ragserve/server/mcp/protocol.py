"""The tools over the Model Context Protocol, on its own SDK. That is large, so this is imported only when used."""

import asyncio
import inspect
from collections.abc import Awaitable, Callable, Mapping, MutableMapping
from typing import Any

from aiohttp import web
from mcp import types
from mcp.server.lowlevel import Server
from mcp.server.stdio import stdio_server
from mcp.server.streamable_http_manager import StreamableHTTPSessionManager

from ragserve import __version__
from ragserve.server.http.errors import as_http_error
from ragserve.server.mcp.tools import INSTRUCTIONS, TOOLS

Call = Callable[[str, Mapping[str, Any]], Awaitable[str]]
"""Runs the tool of this name on these arguments."""

_READ_ONLY = types.ToolAnnotations(read_only_hint=True, open_world_hint=False)
_LISTED = [
    types.Tool(
        name=name,
        description=" ".join((inspect.getdoc(takes) or "").split()),
        input_schema={key: value for key, value in takes.model_json_schema().items() if key != "description"},
        annotations=_READ_ONLY,
    )
    for name, takes in TOOLS.items()
]


def server_of(call: Call) -> Server[Any]:
    async def list_tools(context: object, parameters: object) -> types.ListToolsResult:
        return types.ListToolsResult(tools=_LISTED)

    async def call_tool(context: object, parameters: types.CallToolRequestParams) -> types.CallToolResult:
        """A failure is a result, which the agent can read and act on."""
        try:
            text, is_error = await call(parameters.name, parameters.arguments or {}), False
        except Exception as error:
            text, is_error = str(as_http_error(error)), True
        return types.CallToolResult(content=[types.TextContent(text=text)], is_error=is_error)

    return Server(
        "ragserve", version=__version__, instructions=INSTRUCTIONS, on_list_tools=list_tools, on_call_tool=call_tool
    )


async def serve_stdio(call: Call) -> None:
    """Serves until standard input closes."""
    server = server_of(call)
    async with stdio_server() as (reading, writing):
        await server.run(reading, writing, server.create_initialization_options())


async def respond(call: Call, request: web.Request, body: bytes) -> web.Response:
    """Passes one request through the SDK's ASGI transport. No session is kept, so any replica can take the next."""
    incoming: asyncio.Queue[dict[str, Any]] = asyncio.Queue()
    incoming.put_nowait({"type": "http.request", "body": body})
    sent: list[MutableMapping[str, Any]] = []

    async def send(message: MutableMapping[str, Any]) -> None:
        sent.append(message)

    headers = [(name.lower(), value) for name, value in request.raw_headers]
    scope = {"type": "http", "method": "POST", "path": request.path, "query_string": b"", "headers": headers}
    manager = StreamableHTTPSessionManager(server_of(call), json_response=True, stateless=True)
    async with manager.run():
        await manager.handle_request(scope, incoming.get, send)
    start, *parts = sent
    return web.Response(
        status=start["status"],
        headers=[(name.decode(), value.decode()) for name, value in start["headers"]],
        body=b"".join(part.get("body", b"") for part in parts),
    )
