"""POST /v1/chat/completions and GET /v1/models: OpenAI's protocol over the same answers as /query."""

import re
import time
import uuid
from collections.abc import Callable
from functools import partial
from typing import Any

from aiohttp import web

from ragserve.records import Answer, FinishReason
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
    ReasonedReply,
    Reply,
)
from ragserve.server.openai.chat_sources import Links, ending_of, without_ending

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
        body = await read_json(request, ChatRequest)
        model = self._card(body.model).id
        *history, last = body.turns()
        # A front end parses the reply to a task of its own, so nothing is added to that.
        is_for_reading = model in (RAG_MODEL, SOURCES_MODEL) and not _FRONT_ENDS_TASK.match(last.content)
        history = [without_ending(turn) for turn in history] if is_for_reading else history
        link = self._links.for_request(request) if model == SOURCES_MODEL else None
        ending = partial(ending_of, link=link) if is_for_reading else lambda answer: ""
        question = Asking(
            caller_of(request), last.content, history, body.overrides(), retrieve=is_for_reading or model == RAG_MODEL
        )
        head: dict[str, Any] = {"id": f"chatcmpl-{uuid.uuid4().hex}", "created": int(time.time()), "model": model}
        if body.stream:
            chunks = _Chunks(head, ending, include_usage=bool(body.stream_options.include_usage))
            return await self._answers.stream(request, question, chunks.render)
        answer = await self._answers.whole(question)
        text = answer.text + ending(answer)
        reply = ReasonedReply(text, reasoning_content=answer.reasoning) if answer.reasoning else Reply(text)
        choices = (Choice(reply, answer.finish_reason),)
        return json_response(
            ChatCompletion(
                **head, choices=choices, usage=_usage(answer), sources=answer.sources, warnings=answer.warnings
            )
        )

    def _cards(self) -> dict[str, ModelCard]:
        return {name: ModelCard(name, self._created) for name in (RAG_MODEL, self._generator_name(), SOURCES_MODEL)}

    def _card(self, name: str) -> ModelCard:
        if name not in (cards := self._cards()):
            message = f"there is no model {name!r} here; use {' or '.join(cards)}"
            raise HttpError(404, message, param="model", code="model_not_found")
        return cards[name]


class _Chunks:
    """Writes events as chunks: the role with the sources, the text, its `ending`, the finish reason and the usage."""

    def __init__(self, head: dict[str, Any], ending: Callable[[Answer], str], *, include_usage: bool) -> None:
        self._head = head | {"object": "chat.completion.chunk"} | ({"usage": None} if include_usage else {})
        self._ending, self._include_usage = ending, include_usage

    def render(self, event: Event) -> str:
        match event:
            case str():
                return self._chunk({"content": event})
            case Reasoning():
                return self._chunk({"reasoning_content": event.text})
            case Answer():
                usage = sse(self._head | {"choices": [], "usage": _usage(event)}) if self._include_usage else ""
                last = self._chunk({"content": ending}) if (ending := self._ending(event)) else ""
                return last + self._chunk({}, event.finish_reason, warnings=event.warnings) + usage + "data: [DONE]\n\n"
            case HttpError():
                return sse(event.body)
            case _:
                return self._chunk({"role": "assistant", "content": ""}, sources=event)

    def _chunk(self, delta: dict[str, str], finish_reason: FinishReason | None = None, **extra: object) -> str:
        choice = {"index": 0, "delta": delta, "logprobs": None, "finish_reason": finish_reason}
        return sse(self._head | {"choices": [choice]} | extra)


def _usage(answer: Answer) -> ChatUsage:
    prompt, completion = answer.usage.prompt_tokens, answer.usage.completion_tokens
    return ChatUsage(prompt, completion, prompt + completion)
