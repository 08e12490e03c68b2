"""OpenAI's routes for chat completions, Responses and models, over the same answers as /query."""

import re
import time
import uuid
from collections.abc import Callable
from functools import partial
from typing import Any

from aiohttp import web

from ragserve.records import Answer
from ragserve.server.answers import Answers, Asking, Event, Reasoning
from ragserve.server.http.errors import HttpError
from ragserve.server.http.keys import caller_of
from ragserve.server.http.wire import json_response, read_json, sse
from ragserve.server.openai.chat_schema import (
    SOURCES_MODEL,
    ChatCompletion,
    ChatRequest,
    ChatUsage,
    Choice,
    ModelCard,
    ModelList,
)
from ragserve.server.openai.chat_sources import Links, ending_of, without_ending
from ragserve.server.openai.responses import ResponseRequest, ResponseWriter

RAG_MODEL = "ragserve"

# Open WebUI asks the chat's own model for a title, tags and follow-ups, and to answer from files attached there.
_FRONT_ENDS_TASK = re.compile(r"### Task:.*<(?:chat_history|context)>", re.DOTALL)


class ChatRoutes:
    def __init__(self, answers: Answers, generator_name: Callable[[], str], links: Links) -> None:
        self._answers, self._links = answers, links
        self._generator_name = generator_name  # A remote generator's is known only once it has been asked.
        self._created = int(time.time())

    async def models(self, request: web.Request) -> web.Response:
        """`ragserve` retrieves, `ragserve-sources` also lists the sources as text, and the third is plain chat."""
        return json_response(ModelList(tuple(self._cards().values())))

    async def model(self, request: web.Request) -> web.Response:
        """One of the listed models."""
        return json_response(self._card(request.match_info["name"]))

    async def complete(self, request: web.Request) -> web.StreamResponse:
        """Answer a conversation's last message, as OpenAI's chat completions do."""
        return await self._answer(request, await read_json(request, ChatRequest), ChatWriter)

    async def respond(self, request: web.Request) -> web.StreamResponse:
        """The same in the form of OpenAI's Responses. Nothing is stored."""
        return await self._answer(request, await read_json(request, ResponseRequest), ResponseWriter)

    async def _answer(
        self, request: web.Request, body: ChatRequest, form: "type[ChatWriter | ResponseWriter]"
    ) -> web.StreamResponse:
        model, schema = self._card(body.model).id, body.reply_schema()
        *history, last = body.turns()
        # A front end parses the reply to a task of its own, so nothing is added to that.
        is_for_reading = model in (RAG_MODEL, SOURCES_MODEL) and not _FRONT_ENDS_TASK.match(last.content)
        history = [without_ending(turn) for turn in history] if is_for_reading else history
        link = self._links.for_request(request) if model == SOURCES_MODEL else None
        writer = form(body, partial(ending_of, link=link) if is_for_reading and schema is None else lambda answer: "")
        retrieve = (is_for_reading or model == RAG_MODEL) and body.messages[-1].role == "user"
        question = Asking(caller_of(request), last.content, history, body.overrides(), retrieve, schema)
        if body.stream:
            return await self._answers.stream(request, question, writer.render)
        return json_response(writer.whole(await self._answers.whole(question)))

    def _cards(self) -> dict[str, ModelCard]:
        return {name: ModelCard(name, self._created) for name in (RAG_MODEL, self._generator_name(), SOURCES_MODEL)}

    def _card(self, name: str) -> ModelCard:
        if name not in (cards := self._cards()):
            message = f"there is no model {name!r} here; use {' or '.join(cards)}"
            raise HttpError(404, message, param="model", code="model_not_found")
        return cards[name]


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

    def render(self, event: Event) -> str:
        """The role with the sources, the text, whatever else the whole answer has, the finish reason and the usage."""
        match event:
            case str():
                return "" if self._body.functions_to_call() else self._delta({"content": event})
            case Reasoning():
                return self._delta({"reasoning_content": event.text})
            case Answer():
                [choice] = (whole := self.whole(event)).choices
                calls = [call | {"index": 0} for call in choice.message.get("tool_calls", ())]
                rest = {"content": self._ending(event), "refusal": event.refusal, "tool_calls": calls}
                chunks = [self._delta({name: value}) for name, value in rest.items() if value]
                chunks.append(self._delta({}, choice.finish_reason, warnings=whole.warnings))
                chunks += (
                    [self._chunk(choices=[], usage=whole.usage)] if self._body.stream_options.include_usage else []
                )
                return "".join(chunks) + "data: [DONE]\n\n"
            case HttpError():
                return sse(event.body)
            case _:
                return self._delta({"role": "assistant", "content": ""}, sources=event)

    def _delta(self, delta: dict[str, Any], finish_reason: str | None = None, **extra: object) -> str:
        choice = {"index": 0, "delta": delta, "logprobs": None, "finish_reason": finish_reason}
        return self._chunk(choices=[choice], **extra)

    def _chunk(self, **fields: object) -> str:
        usage = {"usage": None} if self._body.stream_options.include_usage else {}
        return sse(self._head | {"object": "chat.completion.chunk"} | usage | fields)
