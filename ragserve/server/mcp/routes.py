"""Serves the agents' tools at POST /mcp, or over standard input and output."""

import asyncio
import json
import sys
from collections.abc import Mapping
from contextlib import closing
from functools import partial
from importlib import import_module
from typing import Any, Literal

from aiohttp import web
from pydantic import BaseModel, Field

from ragserve.config import suggestion
from ragserve.errors import BusyError, UsageError
from ragserve.pipeline import RagPipeline
from ragserve.server.http.key_file import read_keys
from ragserve.server.http.keys import OWNER, Places
from ragserve.server.mcp.tools import call_tool
from ragserve.server.service import Service
from ragserve.units import MIB

_PROTOCOL = "ragserve.server.mcp.protocol"
_SDK_BYTES = 40 * MIB
_ROOM_TRIES, _ROOM_WAIT_S = 20, 0.25


class RpcMessage(BaseModel, extra="allow"):
    """A JSON-RPC message of the Model Context Protocol, which its SDK checks."""

    jsonrpc: Literal["2.0"]
    id: Any = Field(None, examples=[1])
    method: Any = Field(None, examples=["tools/list"])


async def mcp(service: Service, request: web.Request, body: RpcMessage) -> object:
    """The Model Context Protocol, as streamable HTTP without sessions."""
    if _PROTOCOL not in sys.modules:
        await _wait_for_room(service.pipeline)
    protocol = await asyncio.to_thread(import_module, _PROTOCOL)
    message = json.dumps(body.model_dump(exclude_unset=True)).encode()
    return await protocol.respond(partial(call_tool, service), request, message)


async def _wait_for_room(pipeline: RagPipeline) -> None:
    """Only a server that agents use pays for the SDK. Being refused its bytes has the guard make room for them."""
    for _ in range(_ROOM_TRIES):
        if (shortage := pipeline.memory.shortage(_SDK_BYTES)) is None:
            return
        await asyncio.sleep(_ROOM_WAIT_S)
    raise BusyError(shortage)


def serve_stdio(pipeline: RagPipeline, key_name: str | None) -> None:
    """Serves the folders of the key with this name, or else everything, until standard input closes."""
    from ragserve.server.mcp import protocol

    pipeline.count()  # A missing index is reported at the start, and not by every tool.
    keys = {key.name: key for key in read_keys(pipeline.settings)}
    if key_name is not None and key_name not in keys:
        raise UsageError(f"no key is named {key_name!r}{suggestion(key_name, keys)}; give the --config that lists it")
    caller = OWNER if key_name is None else Places(pipeline.documents(), pipeline.settings).caller(keys[key_name])
    shared = Service.open(pipeline)

    async def call(name: str, arguments: Mapping[str, Any]) -> str:
        with shared.leased(caller) as service:
            return await call_tool(service, name, arguments)

    with closing(shared.log):
        asyncio.run(protocol.serve_stdio(call))
