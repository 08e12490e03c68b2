"""The routes that ask the documents, POST /query, /search, /extract and /mcp, and /feedback on an answer."""

import asyncio
import json
import sys
from contextlib import aclosing
from dataclasses import replace
from importlib import import_module
from typing import Annotated, Any, Literal

from aiohttp import web
from pydantic import BaseModel, ConfigDict, Field

from ragserve.computing.export import MEDIA_TYPES, spreadsheet
from ragserve.computing.fields import MOST_FIELDS
from ragserve.computing.fields import Field as Column
from ragserve.config import Globs, QuestionSettings
from ragserve.errors import BusyError
from ragserve.pipeline import RagPipeline
from ragserve.pipeline.extraction import Extraction
from ragserve.pipeline.lookups import Lookups
from ragserve.pipeline.request import Request, is_heavy, read_history
from ragserve.records import Answer, Extracted, Message, SearchMode
from ragserve.server.http import limits
from ragserve.server.http.keys import Caller
from ragserve.server.http.wire import Events, HttpError, Stream, json_response, sse
from ragserve.server.service import PASSAGE_BYTES, Service, whole
from ragserve.units import KIB, MIB

Text = Annotated[str, Field(max_length=limits.MESSAGE_CHARS)]

CELL_BYTES = 16 * KIB  # With its passages, as objects and as JSON.
_SHEET_CELL_BYTES = 2 * KIB
_AGENTS = "ragserve.server.agents"
_SDK_BYTES = 40 * MIB
_ROOM_TRIES, _ROOM_WAIT_S = 20, 0.25


def _without_defaults(schema: dict[str, Any]) -> None:
    for name in QuestionSettings.model_fields:
        schema["properties"][name].pop("default", None)


class Overrides(QuestionSettings):
    """A body with per-question settings. Those it leaves out keep the server's values, not this class's defaults."""

    model_config = ConfigDict(json_schema_extra=_without_defaults)

    def overrides(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self.model_fields_set & QuestionSettings.model_fields.keys()}


class Turn(BaseModel):
    role: Literal["system", "user", "assistant"]
    content: Text


class QuestionRequest(Overrides):
    question: Text = Field(min_length=1, examples=["How long is parental leave?"])
    history: list[Turn] = Field([], max_length=limits.HISTORY_MESSAGES, description="Earlier turns, oldest first")

    def messages(self) -> list[Message]:
        return [Message(turn.role, turn.content) for turn in self.history]


class QueryRequest(QuestionRequest):
    stream: bool = Field(False, description="Send the events sources, reasoning, text, and then answer or error")
    json_schema: dict[str, Any] | None = Field(None, alias="schema", description="The answer is JSON that fits it")


class SearchRequest(QuestionRequest):
    mode: SearchMode = "hybrid"
    sentences: bool = Field(False, description="Set each source's `kept` to its sentences that match best")


class Feedback(QuestionRequest):
    """The question as it was asked, and what came of it."""

    rating: Literal["up", "down"]
    answer: Text
    facts: list[Text] = Field([], description="The words of the sources that the answer rests on")
    id: str | None = Field(None, max_length=100, description="For `eval`, a rating replaces an earlier one with its id")


async def query(service: Service, body: QueryRequest) -> Answer | Stream:
    """Answer a question from the documents."""
    events = service.answer(body.question, body.overrides(), history=body.messages(), schema=body.json_schema)
    return Stream(events, _render) if body.stream else await whole(events)


def _render(data: object, name: str) -> str:
    return sse({"text": data} if name in ("reasoning", "text") else data, name)


async def search(service: Service, body: SearchRequest) -> web.Response:
    """Find the passages for a question, without generating."""
    pipeline, caller = service.pipeline, service.caller
    settings = pipeline.settings.for_question(body.overrides())
    service.hold(settings.top_k * PASSAGE_BYTES)
    request = Request(body.question, read_history(body.messages()), settings, caller.scope)
    [sources] = await service.look_up(Lookups.search, [request], body.mode, is_heavy=request.is_heavy)
    service.log.note(caller.name, body.question, "searched", sources)
    if body.sentences:
        heavy = is_heavy(len(body.question), len(sources))
        sources = await service.look_up(Lookups.with_matches, body.question, sources, body.mode, is_heavy=heavy)
    response = json_response(caller.shown(sources))
    where = settings.where
    if where and not sources and not await asyncio.to_thread(pipeline.count, where, scope=caller.scope):
        response.headers["Ragserve-Warning"] = "No document matches where"
    return response


async def feedback(service: Service, body: Feedback) -> dict[str, bool]:
    """Write a person's rating of an answer to the log of questions, if there is one."""
    line = body.model_dump(include={"question", "history", "where", "rating", "id"}, exclude_defaults=True)
    line |= {"outcome": "rated", "reply": body.answer}
    if body.rating == "up":  # `eval` takes these two for what is right.
        line |= {"answers": [body.answer], "facts": body.facts}
    if body.where and service.caller.scope.hidden:  # `eval` sees whole paths, and this key's are their ends.
        globs = [body.where] if isinstance(body.where, str) else body.where
        line["where"] = [each.lstrip("/") or "*" for each in globs]
    return {"logged": await asyncio.wrap_future(service.log.add(service.caller.name, line))}


class ExtractRequest(BaseModel, extra="forbid"):
    fields: list[Column] = Field(min_length=1, max_length=MOST_FIELDS)
    where: Globs = None
    stream: bool = Field(False, description="Send the events start, a row for each document, and then done or error")
    format: Literal["json", "csv", "xlsx"] = "json"


async def extract(service: Service, body: ExtractRequest) -> object:
    """Read the same fields from each document."""
    if body.stream and body.format != "json":
        raise HttpError(400, "stream: only JSON is streamed; leave out stream or format", param="stream")
    caller = service.caller
    extraction = await service.pipeline.extraction(body.fields, body.where, scope=caller.scope)
    for field in body.fields:
        service.log.note(caller.name, field.question, "searched")
    service.hold(CELL_BYTES * (len(body.fields) + extraction.cells_ahead))
    if body.stream:
        return Stream(_rows(extraction, caller))
    is_json = body.format == "json"
    service.hold((CELL_BYTES if is_json else _SHEET_CELL_BYTES) * extraction.documents * len(body.fields))
    async with aclosing(extraction.rows()) as reading:
        rows = [_shown(row, caller, has_passages=is_json) async for row in reading]
    if body.format == "json":
        return {"rows": rows}
    file = await asyncio.to_thread(spreadsheet, body.fields, rows, body.format)
    headers = {"Content-Disposition": f'attachment; filename="extract.{body.format}"'}
    return web.Response(body=file, content_type=MEDIA_TYPES[body.format], headers=headers)


async def _rows(extraction: Extraction, caller: Caller) -> Events:
    yield "start", {"documents": extraction.documents}
    async with aclosing(extraction.rows()) as reading:
        async for row in reading:
            yield "row", vars(_shown(row, caller)) | {"done": extraction.done, "left_s": extraction.left_s}
    yield "done", {}


def _shown(row: Extracted, caller: Caller, has_passages: bool = True) -> Extracted:
    """A spreadsheet needs only the page of each cell's first source."""
    sources = {
        name: caller.shown(own if has_passages else (replace(each, text="") for each in own[:1]))
        for name, own in row.sources.items()
    }
    return replace(row, sources=sources)


class RpcMessage(BaseModel, extra="allow"):
    """A JSON-RPC message of the Model Context Protocol, which its SDK checks."""

    jsonrpc: Literal["2.0"]
    id: Any = Field(None, examples=[1])
    method: Any = Field(None, examples=["tools/list"])


async def mcp(service: Service, request: web.Request, body: RpcMessage) -> object:
    """The Model Context Protocol, as streamable HTTP without sessions."""
    if _AGENTS not in sys.modules:
        await _wait_for_room(service.pipeline)
    agents = await asyncio.to_thread(import_module, _AGENTS)
    message = json.dumps(body.model_dump(exclude_unset=True)).encode()
    return await agents.respond(service, request, message)


async def _wait_for_room(pipeline: RagPipeline) -> None:
    """Only a server that agents use pays for the SDK. Being refused its bytes has the guard make room for them."""
    for _ in range(_ROOM_TRIES):
        if (shortage := pipeline.memory.shortage(_SDK_BYTES)) is None:
            return
        await asyncio.sleep(_ROOM_WAIT_S)
    raise BusyError(shortage)
