"""Serves the agents' tools at POST /mcp, or over standard input and output."""

import asyncio
import json
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from importlib import import_module
from typing import Any, Literal

from aiohttp import web
from pydantic import BaseModel, ConfigDict, Field

from ragserve.config import suggestion
from ragserve.errors import BusyError, UsageError
from ragserve.pipeline import RagPipeline
from ragserve.records import EVERYTHING
from ragserve.server.answers import Answers
from ragserve.server.http.errors import as_http_error
from ragserve.server.http.key_file import read_keys
from ragserve.server.http.keys import Caller, Places, caller_of
from ragserve.server.http.limits import LEAST_LEASE_BYTES
from ragserve.server.http.wire import read_json
from ragserve.server.mcp.tools import Tools
from ragserve.server.metrics import Metrics
from ragserve.server.question_log import QuestionLog
from ragserve.units import MIB

_SDK_BYTES = 40 * MIB
_ROOM_TRIES, _ROOM_WAIT_S = 20, 0.25


class RpcMessage(BaseModel):
    """A JSON-RPC message of the Model Context Protocol, which its SDK checks."""

    model_config = ConfigDict(extra="allow")

    jsonrpc: Literal["2.0"]
    id: Any = Field(None, examples=[1])
    method: Any = Field(None, examples=["tools/list"])


class McpRoutes:
    def __init__(self, pipeline: RagPipeline, answers: Answers, log: QuestionLog) -> None:
        self._pipeline, self._tools = pipeline, partial(Tools, pipeline, answers, log)
        self._has_sdk = False

    async def mcp(self, request: web.Request) -> web.Response:
        """The Model Context Protocol, as streamable HTTP without sessions."""
        body = json.dumps((await read_json(request, RpcMessage)).model_dump(exclude_unset=True)).encode()
        if not self._has_sdk:
            await self._import_sdk()
        from ragserve.server.mcp.protocol import respond

        return await respond(partial(_call, self._tools, caller_of(request)), request, body)

    async def _import_sdk(self) -> None:
        """Only a server that agents use pays for the SDK. Being refused its bytes has the guard make room for them."""
        for _ in range(_ROOM_TRIES):
            if (shortage := self._pipeline.memory.shortage(_SDK_BYTES)) is None:
                await asyncio.to_thread(import_module, "ragserve.server.mcp.protocol")
                self._has_sdk = True
                return
            await asyncio.sleep(_ROOM_WAIT_S)
        raise BusyError(shortage)


async def _call(tools: Callable[[Caller], Tools], caller: Caller, name: str, arguments: Mapping[str, Any]) -> str:
    try:
        return await tools(caller).call(name, arguments)
    except Exception as error:
        raise as_http_error(error, caller) from error


def serve_stdio(pipeline: RagPipeline, key_name: str | None) -> None:
    """Serves the folders of the key with this name, or else everything, until standard input closes."""
    from ragserve.server.mcp import protocol

    settings = pipeline.settings
    pipeline.count()  # A missing index is reported at the start, and not by every tool.
    places = Places(pipeline.documents() if key_name else (), settings)
    keys = {key.name: key for key in read_keys(settings)}
    if key_name is not None and key_name not in keys:
        raise UsageError(f"no key is named {key_name!r}{suggestion(key_name, keys)}; give the --config that lists it")
    caller = Caller(None, EVERYTHING, False, None) if key_name is None else places.caller(keys[key_name])
    log = QuestionLog(settings.question_log)
    answers = Answers(pipeline, Metrics(pipeline.status, lambda: 0), log)

    async def call(name: str, arguments: Mapping[str, Any]) -> str:
        with pipeline.memory.take("requests", LEAST_LEASE_BYTES) as lease:
            return await Tools(pipeline, answers, log, replace(caller, lease=lease)).call(name, arguments)

    asyncio.run(protocol.serve_stdio(call))
