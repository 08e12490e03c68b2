"""The bodies of OpenAI's chat protocol, as far as ragserve honours it."""

import json
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, Field, PlainValidator, WithJsonSchema, field_validator, model_validator

from ragserve.config import MAX_TOKENS, MAX_TOP_K
from ragserve.errors import UsageError
from ragserve.generation.schema import ANY_OBJECT, closed
from ragserve.records import Answer, FinishReason, Message, ReasoningEffort, Source
from ragserve.server.http import limits
from ragserve.server.http.errors import HttpError
from ragserve.server.routes.query import Overrides, Text

_UNSET = (("top_k", 0), ("top_k", -1), ("max_tokens", -1))
SOURCES_MODEL = "ragserve-sources"
_HABITUAL_TOP_K = 40
_LEAST_TOP_K_OF_TOKENS = 20  # Front ends also send 20, 50 or 64, to the model that is meant for them.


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
    parameters: dict[str, Any] | None = None

    def arguments_schema(self, place: str) -> dict[str, Any]:
        """Its references are rewritten for its `place` in a larger schema."""
        schema = {"type": "object", "properties": {}, "description": self.description or ""} | (self.parameters or {})
        return closed(json.loads(json.dumps(schema).replace('"$ref": "#', f'"$ref": "#{place}')))


class Tool(Function, extra="allow"):
    """Chat completions nest a function's fields, and Responses do not."""

    type: Literal["function", "custom"]
    function: Function | None = None


class NamedSchema(BaseModel):
    name: str | None = None
    value: dict[str, Any] | None = Field(default=None, alias="schema")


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
    def _in_our_terms(cls, given: dict[str, Any]) -> dict[str, Any]:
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

    def reply_schema(self) -> dict[str, Any] | None:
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

    def overrides(self) -> dict[str, Any]:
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


@dataclass(frozen=True)
class ChatUsage:
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int


@dataclass(frozen=True)
class Choice:
    """`message` has `role`, `content` and `refusal`, and also `reasoning_content` and `tool_calls` if there are any."""

    message: dict[str, Any]
    finish_reason: FinishReason | Literal["tool_calls"]
    index: int = 0
    logprobs: None = None


@dataclass(frozen=True)
class ChatCompletion:
    """`sources` and `warnings` are ragserve's additions."""

    id: str
    created: int
    model: str
    choices: tuple[Choice, ...]
    usage: ChatUsage
    sources: tuple[Source, ...]
    warnings: tuple[str, ...]
    object: Literal["chat.completion"] = "chat.completion"
