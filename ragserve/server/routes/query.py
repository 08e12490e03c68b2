"""POST /query and POST /search."""

import asyncio
from functools import partial
from typing import Annotated, Any, Literal

from aiohttp import web
from pydantic import BaseModel, ConfigDict, Field

from ragserve.config import QuestionSettings
from ragserve.pipeline import RagPipeline
from ragserve.pipeline.lookups import Lookups
from ragserve.pipeline.request import is_heavy
from ragserve.records import Answer, Message, SearchMode
from ragserve.server.answers import Answers, Asking, Event, Reasoning
from ragserve.server.http import limits
from ragserve.server.http.errors import HttpError
from ragserve.server.http.keys import caller_of
from ragserve.server.http.wire import json_response, read_json, sse

WARNING_HEADER, NO_MATCH = "Ragserve-Warning", "No document matches where"

Text = Annotated[str, Field(max_length=limits.MESSAGE_CHARS)]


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


class QueryRoutes:
    def __init__(self, pipeline: RagPipeline, answers: Answers) -> None:
        self._pipeline, self._answers = pipeline, answers

    async def query(self, request: web.Request) -> web.StreamResponse:
        """Answer a question from the documents."""
        body = await read_json(request, QueryRequest)
        question = Asking(caller_of(request), body.question, body.messages(), body.overrides(), schema=body.json_schema)
        if body.stream:
            return await self._answers.stream(request, question, _render)
        return json_response(await self._answers.whole(question))

    async def search(self, request: web.Request) -> web.Response:
        """Find the passages for a question, without generating."""
        body = await read_json(request, SearchRequest)
        question = Asking(caller_of(request), body.question, body.messages(), body.overrides())
        sources = await self._answers.search(question, body.mode)
        if body.sentences:
            mark = partial(Lookups.with_matches, question=body.question, sources=sources, mode=body.mode)
            heavy = is_heavy(len(body.question), len(sources))
            sources = await self._pipeline.lookups.in_turn(question.caller.scope, mark, is_heavy=heavy)
        response = json_response(sources)
        where = self._pipeline.settings.where if body.where is None else body.where
        if (
            where
            and not sources
            and not await asyncio.to_thread(self._pipeline.count, where, scope=question.caller.scope)
        ):
            response.headers[WARNING_HEADER] = NO_MATCH
        return response


def _render(event: Event) -> str:
    match event:
        case str():
            return sse({"text": event}, "text")
        case Reasoning():
            return sse(event, "reasoning")
        case Answer():
            return sse(event, "answer")
        case HttpError():
            return sse(event.body, "error")
        case _:
            return sse(event, "sources")
