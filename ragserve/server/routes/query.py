"""POST /query, /search and /feedback."""

import asyncio
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from aiohttp import web
from pydantic import BaseModel, ConfigDict, Field

from ragserve.config import QuestionSettings
from ragserve.pipeline.lookups import Lookups
from ragserve.pipeline.request import Request, is_heavy, read_history
from ragserve.records import Answer, Message, SearchMode
from ragserve.server.http import limits
from ragserve.server.http.wire import Stream, json_response, sse
from ragserve.server.service import PASSAGE_BYTES, Service, whole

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


class Feedback(QuestionRequest):
    """The question as it was asked, and what came of it."""

    rating: Literal["up", "down"]
    answer: Text
    facts: list[Text] = Field([], description="The words of the sources that the answer rests on")
    id: str | None = Field(None, max_length=100, description="For `eval`, a rating replaces an earlier one with its id")


@dataclass(frozen=True)
class Receipt:
    logged: bool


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


async def feedback(service: Service, body: Feedback) -> Receipt:
    """Write a person's rating of an answer to the log of questions, if there is one."""
    line = body.model_dump(include={"question", "history", "where", "rating", "id"}, exclude_defaults=True)
    line |= {"outcome": "rated", "reply": body.answer}
    if body.rating == "up":  # `eval` takes these two for what is right.
        line |= {"answers": [body.answer], "facts": body.facts}
    if body.where and service.caller.scope.hidden:  # `eval` sees whole paths, and this key's are their ends.
        globs = [body.where] if isinstance(body.where, str) else body.where
        line["where"] = [each.lstrip("/") or "*" for each in globs]
    return Receipt(await asyncio.wrap_future(service.log.add(service.caller.name, line)))
