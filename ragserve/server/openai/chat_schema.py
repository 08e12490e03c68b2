"""The bodies of OpenAI's chat protocol, as far as ragserve honours it."""

from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, Field, PlainValidator, WithJsonSchema, field_validator, model_validator

from ragserve.config import MAX_TOKENS, MAX_TOP_K
from ragserve.records import FinishReason, Message, ReasoningEffort, Source
from ragserve.server.http import limits
from ragserve.server.routes.query import Overrides, Text

_UNSET = (("top_k", 0), ("top_k", -1), ("max_tokens", -1))
SOURCES_MODEL = "ragserve-sources"
_HABITUAL_TOP_K = 40
_LEAST_TOP_K_OF_TOKENS = 20  # Front ends also send 20, 50 or 64, to the model that is meant for them.


def _only(*neutral: Any) -> PlainValidator:
    """Checks a feature that ragserve lacks. Many clients send it switched off, which is no reason to refuse."""

    def check(value: Any) -> Any:
        if value is not None and value not in neutral:
            raise ValueError("this server cannot honour it; leave it out")
        return value

    return PlainValidator(check, json_schema_input_type=Annotated[Any, WithJsonSchema({"enum": [*neutral, None]})])


class TextPart(BaseModel):
    type: Literal["text"]
    text: Text


def _joined(content: Any) -> Any:
    if not isinstance(content, list):
        return content
    for part in content:
        if not (isinstance(part, dict) and part.get("type") == "text" and isinstance(part.get("text"), str)):
            raise ValueError('only parts like {"type": "text", "text": ...} are supported, not images, audio or files')
    return "\n".join(part["text"] for part in content)


class ChatMessage(BaseModel):
    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: Annotated[Text | None, BeforeValidator(_joined, json_schema_input_type=Text | list[TextPart] | None)] = (
        None
    )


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

    # Other servers' ways to say reasoning_effort.
    reasoning: ReasoningOptions = ReasoningOptions()
    chat_template_kwargs: TemplateOptions = TemplateOptions()
    thinking: Thinking | None = None
    enable_thinking: bool | None = None
    think: bool | ReasoningEffort | None = None

    n: Annotated[Any, _only(1)] = None
    logit_bias: Annotated[Any, _only([], {})] = None
    logprobs: Annotated[Any, _only(False)] = None
    top_logprobs: Annotated[Any, _only(0)] = None
    tool_choice: Annotated[Any, _only("none", "auto")] = None
    function_call: Annotated[Any, _only("none", "auto")] = None
    response_format: Annotated[Any, _only({"type": "text"})] = None
    modalities: Annotated[Any, _only(["text"])] = None
    verbosity: Annotated[Any, _only("medium")] = None
    store: Annotated[Any, _only(False)] = None
    best_of: Annotated[Any, _only(1)] = None
    typical_p: Annotated[Any, _only(1)] = None
    tfs_z: Annotated[Any, _only(1)] = None
    top_a: Annotated[Any, _only(0)] = None
    mirostat: Annotated[Any, _only(0)] = None

    # A model is free to call none of its tools, unless tool_choice requires one.
    tools: Any = None
    functions: Any = None

    # Labels and hints that cannot change an answer.
    user: Any = None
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
    def _ends_with_the_user(cls, messages: list[ChatMessage]) -> list[ChatMessage]:
        if messages[-1].role != "user" or messages[-1].content is None:
            raise ValueError("the last one must have the role user, and content")
        return messages

    def turns(self) -> list[Message]:
        """Without the turns that hold no words of the conversation: calls to tools, and their results."""
        return [
            Message("system" if message.role == "developer" else message.role, message.content)
            for message in self.messages
            if message.content is not None and message.role not in ("tool", "function")
        ]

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
class Reply:
    content: str
    role: Literal["assistant"] = "assistant"
    refusal: None = None


@dataclass(frozen=True)
class ReasonedReply(Reply):
    reasoning_content: str = ""


@dataclass(frozen=True)
class Choice:
    message: Reply | ReasonedReply
    finish_reason: FinishReason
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
