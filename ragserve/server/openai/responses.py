"""OpenAI's Responses protocol, whose bodies and events are the chat route's in another form."""

import time
import uuid
from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import count
from typing import Annotated, Any, Literal

from aiohttp import web
from pydantic import BaseModel, BeforeValidator, Field

from ragserve.records import Answer, Message, Source
from ragserve.server.http import limits
from ragserve.server.http.wire import Json, sse
from ragserve.server.openai.chat import ChatMessage, ChatRequest, Format, only, reply
from ragserve.server.routes.query import Text
from ragserve.server.service import Service

_STATELESS = "this server stores nothing; send the whole conversation as input, with store set to false"
_UNCOUNTED = {  # Clients require them.
    "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
    "output_tokens_details": {"reasoning_tokens": 0},
}
# Each kind of output, by its events' name: the type of its item, and the field that holds its text.
_KINDS = {
    "reasoning_text": ("reasoning", "text"),
    "output_text": ("message", "text"),
    "refusal": ("message", "refusal"),
    "function_call_arguments": ("function_call", "arguments"),
}


def _as_message(item: Any) -> Any:
    match item:
        case {"type": "function_call_output"}:
            return {"role": "tool", "content": item.get("output")}
        case {"type": "function_call"}:
            return {"role": "assistant", "tool_calls": [{"function": item}]}
        case {"type": "reasoning"}:
            return {"role": "assistant"}
        case {"type": kind} if kind != "message":
            raise ValueError(f"an item of type {kind} is not supported: {_STATELESS}")
    return item


def _as_items(value: Any) -> Any:
    return [{"role": "user", "content": value}] if isinstance(value, str) else value


class TextOptions(BaseModel, extra="forbid"):
    format: Format = Format(type="text")
    verbosity: Annotated[Any, only("medium")] = None


class ResponseRequest(ChatRequest):
    messages: Annotated[
        list[Annotated[ChatMessage, BeforeValidator(_as_message)]],
        Field(min_length=1, max_length=limits.HISTORY_MESSAGES + 1),
        BeforeValidator(_as_items, json_schema_input_type=Text | list[ChatMessage]),
    ] = Field(alias="input")
    instructions: Text | None = None
    max_completion_tokens: int | None = Field(None, ge=1, alias="max_output_tokens")
    text: TextOptions = TextOptions()

    store: Annotated[Any, only(False, otherwise=_STATELESS)] = None
    background: Annotated[Any, only(False, otherwise=_STATELESS)] = None
    previous_response_id: Annotated[Any, only(otherwise=_STATELESS)] = None
    conversation: Annotated[Any, only(otherwise=_STATELESS)] = None
    prompt: Annotated[Any, only(otherwise=_STATELESS)] = None

    include: Any = None
    truncation: Any = None
    max_tool_calls: Any = None

    def format(self) -> Format:
        return self.text.format if "text" in self.model_fields_set else self.response_format

    def turns(self) -> list[Message]:
        return [*([Message("system", self.instructions)] if self.instructions else []), *super().turns()]


@dataclass(frozen=True)
class Response:
    """`output` has any reasoning, and then a message or a call. `sources` and `warnings` are ragserve's additions."""

    id: str
    created_at: int
    model: str
    tools: list[Json]
    tool_choice: str | Json
    text: Json
    status: Literal["in_progress", "completed", "incomplete", "failed"] = "in_progress"
    output: tuple[Json, ...] = ()
    usage: Json | None = None
    incomplete_details: Json | None = None
    error: Json | None = None
    sources: tuple[Source, ...] = ()
    warnings: tuple[str, ...] = ()
    parallel_tool_calls: bool = False
    object: Literal["response"] = "response"


async def respond(service: Service, request: web.Request, body: ResponseRequest) -> object:
    """The same in the form of OpenAI's Responses. Nothing is stored."""
    return await reply(service, request, body, ResponseWriter)


class ResponseWriter:
    """Writes one answer, whole or as events. `ending` gives the text that follows the model's own."""

    def __init__(self, body: ChatRequest, ending: Callable[[Answer], str]) -> None:
        self._body, self._ending, self._id, self._numbers = body, ending, uuid.uuid4().hex, count()
        echoed = body.model_dump(include={"tools", "tool_choice", "text"}, by_alias=True, exclude_none=True)
        self._response = Response(f"resp_{self._id}", int(time.time()), body.model, **echoed)
        self._sent: dict[str, str] = {}  # The text of each kind of output that has begun.

    def whole(self, answer: Answer) -> Response:
        is_cut = answer.finish_reason == "length"
        read, written = answer.usage.prompt_tokens, answer.usage.completion_tokens
        usage: Json = {"input_tokens": read, "output_tokens": written, "total_tokens": read + written}
        usage |= _UNCOUNTED
        return replace(
            self._response,
            status="incomplete" if is_cut else "completed",
            incomplete_details={"reason": "max_output_tokens"} if is_cut else None,
            output=tuple(self._item(kind, text, answer) for kind, text in self._texts(answer).items()),
            usage=usage,
            sources=answer.sources,
            warnings=answer.warnings + self._body.warnings(),
        )

    def render(self, data: Any, event: str) -> str:
        match event:
            case "sources":
                self._response = replace(self._response, sources=data)
                return self._event("created", response=self._response)
            case "reasoning":
                return self._delta("reasoning_text", data)
            case "text":
                return "" if self._body.functions_to_call() else self._delta("output_text", data)
            case "answer":
                texts, response = self._texts(data), self.whole(data)
                rest = [self._delta(kind, text[len(self._sent.get(kind, "")) :], data) for kind, text in texts.items()]
                rest += [self._done(kind, data) for kind in texts]
                return "".join(rest) + self._event(response.status, response=response)
            case _:
                error = {"code": "server_error", "message": data["error"]["message"]}
                return self._event("failed", response=replace(self._response, status="failed", error=error))

    def _texts(self, answer: Answer) -> dict[str, str]:
        texts = {"reasoning_text": answer.reasoning} if answer.reasoning else {}
        if answer.refusal:
            return texts | {"refusal": answer.refusal}
        if not self._body.functions_to_call():
            return texts | {"output_text": answer.text + self._ending(answer)}
        return texts | ({"function_call_arguments": call.arguments} if (call := self._body.call_in(answer)) else {})

    def _item(self, kind: str, text: str | None, answer: Answer | None) -> Json:
        """With no `text`, as it is when it has only begun."""
        is_cut = answer is not None and answer.finish_reason == "length"
        status = "in_progress" if text is None else "incomplete" if is_cut else "completed"
        item: Json = {"type": (name := _KINDS[kind][0]), "id": f"{name}_{self._id}", "status": status}
        if answer and name == "function_call" and (call := self._body.call_in(answer)):
            return item | {"call_id": f"call_{self._id}", "name": call.name, "arguments": text or ""}
        content = [] if text is None else [_part(kind, text, answer)]
        own: Json = {"role": "assistant"} if name == "message" else {"summary": []}
        return item | own | {"content": content}

    def _delta(self, kind: str, piece: str, answer: Answer | None = None) -> str:
        events = ""
        if kind not in self._sent:
            self._sent[kind] = ""
            events += self._event("output_item.added", kind, item=self._item(kind, None, answer))
            if _KINDS[kind][0] == "message":
                events += self._event("content_part.added", kind, part=_part(kind, "", None))
        self._sent[kind] += piece
        return events + (self._event(f"{kind}.delta", kind, delta=piece, logprobs=[]) if piece else "")

    def _done(self, kind: str, answer: Answer) -> str:
        item, events = self._item(kind, text := self._sent[kind], answer), []
        part = item["content"][0] if item["type"] == "message" else {}
        for index, cited in enumerate(part.get("annotations", ())):
            events.append(self._event("output_text.annotation.added", kind, annotation=cited, annotation_index=index))
        events.append(self._event(f"{kind}.done", kind, logprobs=[], name=item.get("name"), **{_KINDS[kind][1]: text}))
        events += [self._event("content_part.done", kind, part=part)] if part else []
        return "".join(events) + self._event("output_item.done", kind, item=item)

    def _event(self, name: str, kind: str | None = None, /, **fields: Any) -> str:
        if kind:
            fields |= {"item_id": f"{_KINDS[kind][0]}_{self._id}", "content_index": 0}
            fields["output_index"] = list(self._sent).index(kind)
        return sse({"type": f"response.{name}", "sequence_number": next(self._numbers), **fields}, f"response.{name}")


def _part(kind: str, text: str, answer: Answer | None) -> Json:
    part: Json = {"type": kind, _KINDS[kind][1]: text}
    return part | {"annotations": _citations(answer) if answer else []} if kind == "output_text" else part


def _citations(answer: Answer) -> list[Json]:
    """A source is cited after the first sentence that it supports, or else at the end, as one that was read."""
    cited = {}
    for number, source in enumerate(answer.sources):
        at = min((own.end for own in answer.citations if number in own.sources), default=len(answer.text))
        cited[source.document, at] = {"file_id": source.document, "filename": source.source, "index": at}
    return [{"type": "file_citation"} | each for each in cited.values()]
