"""OpenAI's chat completions and models, as far as ragserve honours them, over the same answers as /query."""

import json
import re
import time
import uuid
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import PurePath
from typing import Annotated, Any, Literal
from urllib.parse import quote

from aiohttp import web
from pydantic import BaseModel, BeforeValidator, Field, PlainValidator, WithJsonSchema, field_validator, model_validator

from ragserve.config import MAX_TOKENS, MAX_TOP_K, Settings
from ragserve.errors import UsageError
from ragserve.generation.schema import ANY_OBJECT, closed
from ragserve.records import Answer, Message, ReasoningEffort, Source
from ragserve.server.http import limits
from ragserve.server.http.wire import HttpError, Json, Stream, sse
from ragserve.server.routes.query import Overrides, Text
from ragserve.server.service import Service, whole

RAG_MODEL = "ragserve"
SOURCES_MODEL = "ragserve-sources"
_UNSET = (("top_k", 0), ("top_k", -1), ("max_tokens", -1))
_HABITUAL_TOP_K = 40
_LEAST_TOP_K_OF_TOKENS = 20  # Front ends also send 20, 50 or 64, to the model that is meant for them.
_STARTED = int(time.time())

# Open WebUI asks the chat's own model for a title, tags and follow-ups, and to answer from files attached there.
_FRONT_ENDS_TASK = re.compile(r"### Task:.*<(?:chat_history|context)>", re.DOTALL)
_MOST_LISTED = 20
_MARKUP = re.compile(r"[\\`*<>&~$|]|(?<![^\W_])_|_(?![^\W_])")
_BRACKETS = {ord("["): "&#91;", ord("]"): "&#93;"}  # Front ends take a backslash and a bracket for mathematics.


def only(*neutral: Any, otherwise: str = "this server cannot honour it; leave it out") -> PlainValidator:
    """Checks a feature that ragserve lacks. Many clients send it switched off, which is no reason to refuse."""

    def check(value: Any) -> Any:
        if value is not None and value not in neutral:
            raise ValueError(otherwise)
        return value

    return PlainValidator(check, json_schema_input_type=Annotated[Any, WithJsonSchema({"enum": [*neutral, None]})])


class TextPart(BaseModel):
    type: Literal["text", "input_text", "output_text"]
    text: Text


def _joined(content: Any) -> Any:
    if not isinstance(content, list):
        return content
    texts = [part.get("text", part.get("refusal")) if isinstance(part, dict) else None for part in content]
    if not all(isinstance(text, str) for text in texts):
        raise ValueError('only parts like {"type": "text", "text": ...} are supported, not images, audio or files')
    return "\n".join(map(str, texts))


class Call(BaseModel):
    name: str = ""
    arguments: str = ""


class ToolCall(BaseModel):
    function: Call = Call()


class ChatMessage(BaseModel):
    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: Annotated[Text | None, BeforeValidator(_joined, json_schema_input_type=Text | list[TextPart] | None)] = (
        None
    )
    tool_calls: list[ToolCall] | None = None


class Function(BaseModel):
    name: str | None = None
    description: str | None = None
    parameters: Json | None = None

    def arguments_schema(self, place: str) -> Json:
        """Its references are rewritten for its `place` in a larger schema."""
        schema = {"type": "object", "properties": {}, "description": self.description or ""} | (self.parameters or {})
        return closed(json.loads(json.dumps(schema).replace('"$ref": "#', f'"$ref": "#{place}')))


class Tool(Function, extra="allow"):
    """Chat completions nest a function's fields, and Responses do not."""

    type: Literal["function", "custom"]
    function: Function | None = None


class NamedSchema(BaseModel):
    name: str | None = None
    value: Json | None = Field(default=None, alias="schema")


class Format(NamedSchema):
    """Chat completions nest the schema, and Responses do not."""

    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None


class Thinking(BaseModel):
    type: Literal["enabled", "adaptive", "disabled"]


class ReasoningOptions(BaseModel):
    effort: ReasoningEffort | None = None
    enabled: bool | None = None


class TemplateOptions(BaseModel, extra="forbid"):
    enable_thinking: bool | None = None
    reasoning_effort: ReasoningEffort | None = None


class StreamOptions(BaseModel):
    include_usage: bool | None = None


class ChatRequest(Overrides):
    model: str = Field(max_length=4096, examples=["ragserve"], description="One of the names that /v1/models lists")
    messages: list[ChatMessage] = Field(min_length=1, max_length=limits.HISTORY_MESSAGES + 1)
    max_tokens: int = Field(256, ge=1, description="Longest answer, in tokens; held to the window. -1 is unset")
    max_completion_tokens: int | None = Field(None, ge=1, description="Wins over max_tokens")
    top_k: int = Field(
        5,
        ge=1,
        le=MAX_TOP_K,
        description="Passages retrieved. 0 and -1 are unset; so is 20 or more, without keep or where",
    )
    top_p: float = Field(1.0, ge=0, le=1, description="0 always takes the likeliest token")
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    response_format: Format = Format(type="text")
    tools: tuple[Tool, ...] = ()
    tool_choice: Literal["none", "auto", "required"] | Tool = Field("auto", description="With auto the answer is text")

    # Other servers' ways to say reasoning_effort.
    reasoning: ReasoningOptions = ReasoningOptions()
    chat_template_kwargs: TemplateOptions = TemplateOptions()
    thinking: Thinking | None = None
    enable_thinking: bool | None = None
    think: bool | ReasoningEffort | None = None

    n: Annotated[Any, only(1)] = None
    logit_bias: Annotated[Any, only([], {})] = None
    logprobs: Annotated[Any, only(False)] = None
    top_logprobs: Annotated[Any, only(0)] = None
    function_call: Annotated[Any, only("none", "auto")] = None
    modalities: Annotated[Any, only(["text"])] = None
    verbosity: Annotated[Any, only("medium")] = None
    store: Annotated[Any, only(False)] = None
    best_of: Annotated[Any, only(1)] = None
    typical_p: Annotated[Any, only(1)] = None
    tfs_z: Annotated[Any, only(1)] = None
    top_a: Annotated[Any, only(0)] = None
    mirostat: Annotated[Any, only(0)] = None

    # Labels and hints that cannot change an answer.
    user: Any = None
    functions: Any = None
    metadata: Any = None
    safety_identifier: Any = None
    service_tier: Any = None
    prediction: Any = None
    parallel_tool_calls: Any = None
    prompt_cache_key: Any = None
    prompt_cache_options: Any = None
    prompt_cache_retention: Any = None
    cache_prompt: Any = None
    keep_alive: Any = None
    mirostat_tau: Any = None
    mirostat_eta: Any = None

    @model_validator(mode="before")
    @classmethod
    def _in_our_terms(cls, given: Json) -> Json:
        """Elsewhere `top_k` counts tokens. A body with `keep` or `where` is written for us, and means passages."""
        values = {name: value for name, value in given.items() if (name, value) not in _UNSET}
        if "repeat_penalty" in values:
            values.setdefault("repetition_penalty", values.pop("repeat_penalty"))
        top_k = values.get("top_k")
        is_large = isinstance(top_k, int | float) and top_k >= _LEAST_TOP_K_OF_TOKENS
        counts_tokens = top_k == _HABITUAL_TOP_K or (is_large and values.get("model") == SOURCES_MODEL)
        if counts_tokens and values.keys().isdisjoint({"keep", "where"}):
            del values["top_k"]
        return values

    @field_validator("messages")
    @classmethod
    def _ends_with_the_user_or_a_tool(cls, messages: list[ChatMessage]) -> list[ChatMessage]:
        last = messages[-1]
        if not (last.role == "user" and last.content) and last.role not in ("tool", "function"):
            raise ValueError("the last one must be the user's, with content, or a tool's result")
        if not any(message.role == "user" and message.content for message in messages):
            raise ValueError("there must be one with the role user, and content")
        return messages

    def turns(self) -> list[Message]:
        """Calls and results since the user last spoke stand before those words. Earlier ones are left out."""
        at = max(index for index, message in enumerate(self.messages) if message.role == "user" and message.content)
        since = []
        for message in self.messages[at + 1 :]:
            since += [f"You called {own.function.name}({own.function.arguments})." for own in message.tool_calls or ()]
            since += [f"Its result: {message.content}"] * (message.role in ("tool", "function"))
        earlier = [
            Message("system" if message.role == "developer" else message.role, message.content)
            for message in self.messages[:at]
            if message.content is not None and message.role not in ("tool", "function")
        ]
        return [*earlier, Message("user", "\n\n".join([*since, self.messages[at].content or ""]))]

    def format(self) -> Format:
        return self.response_format

    def functions_to_call(self) -> list[Function]:
        """Those of which the reply must call one."""
        if (choice := self.tool_choice) in ("none", "auto"):
            return []
        offered = [own for tool in self.tools if tool.type == "function" and (own := tool.function or tool).name]
        chosen = [own for own in offered if isinstance(choice, str) or own.name == (choice.function or choice).name]
        if not chosen:
            raise HttpError(400, "tool_choice: tools has no such function; name one that it has", param="tool_choice")
        return chosen

    def reply_schema(self) -> Json | None:
        """A call is a reply in JSON too: the arguments, after the function's name if there is a choice."""
        functions, format = self.functions_to_call(), self.format()
        if len(functions) == 1:
            return functions[0].arguments_schema("")
        calls = [
            {"name": {"const": own.name}, "arguments": own.arguments_schema(f"/anyOf/{at}/properties/arguments")}
            for at, own in enumerate(functions)
        ]
        if calls:
            return {"anyOf": [closed({"type": "object", "properties": own, "required": [*own]}) for own in calls]}
        if (schema := (format.json_schema or format).value) is None and format.type == "json_schema":
            raise UsageError("the format json_schema has no schema; give one, or use json_object")
        return {"text": None, "json_object": ANY_OBJECT, "json_schema": schema}[format.type]

    def call_in(self, answer: Answer) -> Call | None:
        if not (functions := self.functions_to_call()) or answer.parsed is None:
            return None
        if len(functions) == 1:
            return Call(name=functions[0].name or "", arguments=answer.text)
        return Call(name=answer.parsed["name"], arguments=json.dumps(answer.parsed["arguments"], ensure_ascii=False))

    def warnings(self) -> tuple[str, ...]:
        if (self.tools and self.tool_choice == "auto") or (self.functions and self.function_call != "none"):
            return ("With tool_choice auto the answer is text; for a call, give required or a function",)
        return ()

    def overrides(self) -> Json:
        overrides = super().overrides()
        if max_tokens := self.max_completion_tokens or overrides.get("max_tokens"):
            overrides["max_tokens"] = min(max_tokens, MAX_TOKENS)
        if effort := self._effort():
            overrides.setdefault("reasoning_effort", effort)
        if self.top_p == 0:
            overrides |= {"top_p": 1.0, "temperature": 0.0}
        return overrides

    def _effort(self) -> ReasoningEffort | None:
        template, is_thinking = self.chat_template_kwargs, self.thinking and self.thinking.type != "disabled"
        levels = (self.reasoning.effort, template.reasoning_effort, self.think)
        for given in (*levels, self.reasoning.enabled, template.enable_thinking, self.enable_thinking, is_thinking):
            if given is not None:
                return given if isinstance(given, str) else "medium" if given else "none"
        return None


async def models(service: Service) -> Json:
    """`ragserve` retrieves, `ragserve-sources` also lists the sources as text, and the third is plain chat."""
    names = dict.fromkeys([RAG_MODEL, service.pipeline.status().model, SOURCES_MODEL])
    cards = [{"id": name, "object": "model", "created": _STARTED, "owned_by": "ragserve"} for name in names]
    return {"object": "list", "data": cards}


async def model(service: Service, name: str) -> Json:
    """One of the listed models."""
    if name not in (cards := {card["id"]: card for card in (await models(service))["data"]}):
        message = f"there is no model {name!r} here; use {' or '.join(cards)}"
        raise HttpError(404, message, param="model", code="model_not_found")
    return cards[name]


async def complete(service: Service, request: web.Request, body: ChatRequest) -> object:
    """Answer a conversation's last message, as OpenAI's chat completions do."""
    return await reply(service, request, body, ChatWriter)


async def reply(service: Service, request: web.Request, body: ChatRequest, form: Callable[..., Any]) -> object:
    """`form` makes the writer, which has the methods of `ChatWriter`."""
    name, schema = (await model(service, body.model))["id"], body.reply_schema()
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
        self._head: Json = {"id": f"chatcmpl-{uuid.uuid4().hex}", "created": int(time.time()), "model": body.model}

    def whole(self, answer: Answer) -> Json:
        is_text = not (answer.refusal or self._body.functions_to_call())
        content = answer.text + self._ending(answer) if is_text else None
        message: Json = {"role": "assistant", "content": content, "refusal": answer.refusal}
        if answer.reasoning:
            message["reasoning_content"] = answer.reasoning
        if call := self._body.call_in(answer):
            message["tool_calls"] = [{"id": f"call_{uuid.uuid4().hex}", "type": "function", "function": vars(call)}]
        read, written = answer.usage.prompt_tokens, answer.usage.completion_tokens
        finish_reason = "tool_calls" if call else answer.finish_reason
        return self._head | {
            "object": "chat.completion",
            "choices": [{"index": 0, "message": message, "logprobs": None, "finish_reason": finish_reason}],
            "usage": {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written},
            "sources": answer.sources,
            "warnings": answer.warnings + self._body.warnings(),
        }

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
                [choice] = (completion := self.whole(data))["choices"]
                calls = [call | {"index": 0} for call in choice["message"].get("tool_calls", ())]
                rest = {"content": self._ending(data), "refusal": data.refusal, "tool_calls": calls}
                chunks = [self._delta({name: value}) for name, value in rest.items() if value]
                chunks.append(self._delta({}, choice["finish_reason"], warnings=completion["warnings"]))
                if self._body.stream_options.include_usage:
                    chunks.append(self._chunk(choices=[], usage=completion["usage"]))
                return "".join(chunks) + "data: [DONE]\n\n"
            case _:
                return sse(data)

    def _delta(self, delta: Json, finish_reason: str | None = None, **extra: object) -> str:
        choice = {"index": 0, "delta": delta, "logprobs": None, "finish_reason": finish_reason}
        return self._chunk(choices=[choice], **extra)

    def _chunk(self, **fields: object) -> str:
        usage = {"usage": None} if self._body.stream_options.include_usage else {}
        return sse(self._head | {"object": "chat.completion.chunk"} | usage | fields)


def link_to(source: Source, request: web.Request, settings: Settings) -> str:
    """A browser sends no key with a link, so where one is needed the link leads to the page, which asks for it."""
    scheme = "https" if request.headers.get("X-Forwarded-Proto") == "https" else request.scheme
    base = (settings.public_url or f"{scheme}://{quote(request.host, safe=':[]')}").rstrip("/")
    document = quote(source.document, safe="")
    if settings.needs_key:
        return f"{base}/#document={document}{f'&page={source.page}' if source.page else ''}"
    return f"{base}/documents/{document}{f'#page={source.page}' if source.page else ''}"


def ending_of(answer: Answer, link: Callable[[Source], str] | None) -> str:
    """The warnings as Markdown, for clients that show nothing but a reply's text.

    With `link`, then a line for each page of a document, with the numbers that the model saw.
    """
    numbers: dict[str, list[str]] = {}
    for number, source in enumerate(answer.sources, 1):
        if link:
            page = f", page {source.page}" if source.page else ""
            place = f"[{_as_text(source.name or PurePath(source.source).name)}{page}]({link(source)})"
            numbers.setdefault(place, []).append(str(number))
    lines = [f"\n- {place} ({', '.join(own)})" for place, own in numbers.items()]
    if len(lines) > _MOST_LISTED:
        lines[_MOST_LISTED:] = [f"\n- and {len(lines) - _MOST_LISTED} more"]
    notes = "".join(f"\n\nNote: {_as_text(warning)}" for warning in answer.warnings)
    ending = notes + ("".join(["\n\nSources:\n", *lines]) if lines else "")
    is_in_code = len(re.findall(r"(?m)^ {0,3}```", answer.text)) % 2  # The answer was cut off there.
    return f"\n```{ending}" if ending and is_in_code else ending


def without_ending(turn: Message) -> Message:
    """A model that reads such endings in its earlier answers soon writes its own."""
    if turn.role != "assistant":
        return turn
    blocks = turn.content.rstrip().split("\n\n")
    if blocks[-2:-1] == ["Sources:"]:
        del blocks[-2:]
    while len(blocks) > 1 and blocks[-1].startswith("Note: "):
        blocks.pop()
    return replace(turn, content="\n\n".join(blocks))


def _as_text(text: str) -> str:
    return _MARKUP.sub(r"\\\g<0>", " ".join(text.split())).translate(_BRACKETS)
