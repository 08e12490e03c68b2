"""OpenAI's routes for chat completions, Responses and models, over the same answers as /query."""

import re
import time
import uuid
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

from aiohttp import web

from ragserve.records import Answer
from ragserve.server.http.errors import HttpError
from ragserve.server.http.wire import Stream, sse
from ragserve.server.openai.chat_schema import SOURCES_MODEL, ChatCompletion, ChatRequest, ChatUsage, Choice
from ragserve.server.openai.chat_sources import ending_of, link_to, without_ending
from ragserve.server.openai.responses import ResponseRequest, ResponseWriter
from ragserve.server.service import Service, whole

RAG_MODEL = "ragserve"
_STARTED = int(time.time())

# Open WebUI asks the chat's own model for a title, tags and follow-ups, and to answer from files attached there.
_FRONT_ENDS_TASK = re.compile(r"### Task:.*<(?:chat_history|context)>", re.DOTALL)


@dataclass(frozen=True)
class ModelCard:
    id: str
    created: int
    owned_by: str = "ragserve"
    object: Literal["model"] = "model"


@dataclass(frozen=True)
class ModelList:
    data: tuple[ModelCard, ...]
    object: Literal["list"] = "list"


async def models(service: Service) -> ModelList:
    """`ragserve` retrieves, `ragserve-sources` also lists the sources as text, and the third is plain chat."""
    names = dict.fromkeys([RAG_MODEL, service.pipeline.status().model, SOURCES_MODEL])
    return ModelList(tuple(ModelCard(name, _STARTED) for name in names))


async def model(service: Service, name: str) -> ModelCard:
    """One of the listed models."""
    if name not in (cards := {card.id: card for card in (await models(service)).data}):
        message = f"there is no model {name!r} here; use {' or '.join(cards)}"
        raise HttpError(404, message, param="model", code="model_not_found")
    return cards[name]


async def complete(service: Service, request: web.Request, body: ChatRequest) -> object:
    """Answer a conversation's last message, as OpenAI's chat completions do."""
    return await _reply(service, request, body, ChatWriter)


async def respond(service: Service, request: web.Request, body: ResponseRequest) -> object:
    """The same in the form of OpenAI's Responses. Nothing is stored."""
    return await _reply(service, request, body, ResponseWriter)


async def _reply(
    service: Service, request: web.Request, body: ChatRequest, form: "type[ChatWriter | ResponseWriter]"
) -> object:
    name, schema = (await model(service, body.model)).id, body.reply_schema()
    *history, last = body.turns()
    # A front end parses the reply to a task of its own, so nothing is added to that.
    is_for_reading = name in (RAG_MODEL, SOURCES_MODEL) and not _FRONT_ENDS_TASK.match(last.content)
    history = [without_ending(turn) for turn in history] if is_for_reading else history
    link = partial(link_to, request=request, settings=service.pipeline.settings) if name == SOURCES_MODEL else None
    writer = form(body, partial(ending_of, link=link) if is_for_reading and schema is None else lambda answer: "")
    retrieve = (is_for_reading or name == RAG_MODEL) and body.messages[-1].role == "user"
    events = service.answer(last.content, body.overrides(), history=history, retrieve=retrieve, schema=schema)
    return Stream(events, writer.render) if body.stream else writer.whole(await whole(events))


class ChatWriter:
    """Writes one answer, whole or as chunks. `ending` gives the text that follows the model's own."""

    def __init__(self, body: ChatRequest, ending: Callable[[Answer], str]) -> None:
        self._body, self._ending = body, ending
        self._head: dict[str, Any] = {
            "id": f"chatcmpl-{uuid.uuid4().hex}",
            "created": int(time.time()),
            "model": body.model,
        }

    def whole(self, answer: Answer) -> ChatCompletion:
        is_text = not (answer.refusal or self._body.functions_to_call())
        content = answer.text + self._ending(answer) if is_text else None
        message: dict[str, Any] = {"role": "assistant", "content": content, "refusal": answer.refusal}
        if answer.reasoning:
            message["reasoning_content"] = answer.reasoning
        if call := self._body.call_in(answer):
            message["tool_calls"] = [{"id": f"call_{uuid.uuid4().hex}", "type": "function", "function": vars(call)}]
        read, written = answer.usage.prompt_tokens, answer.usage.completion_tokens
        return ChatCompletion(
            **self._head,
            choices=(Choice(message, "tool_calls" if call else answer.finish_reason),),
            usage=ChatUsage(read, written, read + written),
            sources=answer.sources,
            warnings=answer.warnings + self._body.warnings(),
        )

    def render(self, data: Any, event: str) -> str:
        """The role with the sources, the text, whatever else the whole answer has, the finish reason and the usage."""
        match event:
            case "sources":
                return self._delta({"role": "assistant", "content": ""}, sources=data)
            case "reasoning":
                return self._delta({"reasoning_content": data})
            case "text":
                return "" if self._body.functions_to_call() else self._delta({"content": data})
            case "answer":
                [choice] = (completion := self.whole(data)).choices
                calls = [call | {"index": 0} for call in choice.message.get("tool_calls", ())]
                rest = {"content": self._ending(data), "refusal": data.refusal, "tool_calls": calls}
                chunks = [self._delta({name: value}) for name, value in rest.items() if value]
                chunks.append(self._delta({}, choice.finish_reason, warnings=completion.warnings))
                if self._body.stream_options.include_usage:
                    chunks.append(self._chunk(choices=[], usage=completion.usage))
                return "".join(chunks) + "data: [DONE]\n\n"
            case _:
                return sse(data)

    def _delta(self, delta: dict[str, Any], finish_reason: str | None = None, **extra: object) -> str:
        choice = {"index": 0, "delta": delta, "logprobs": None, "finish_reason": finish_reason}
        return self._chunk(choices=[choice], **extra)

    def _chunk(self, **fields: object) -> str:
        usage = {"usage": None} if self._body.stream_options.include_usage else {}
        return sse(self._head | {"object": "chat.completion.chunk"} | usage | fields)
