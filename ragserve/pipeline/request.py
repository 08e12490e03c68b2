"""One question on its way through the pipeline, checked on entry."""

import json
import re
import time
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from typing import Any

from pydantic import BaseModel, ValidationError

from ragserve.compression import CountTokens
from ragserve.config import QuestionSettings
from ragserve.context import Context, ContextRequest
from ragserve.errors import GeneratorError, UsageError
from ragserve.generation.protocol import Completion, OnText, unheard
from ragserve.generation.schema import ANY_OBJECT, closed, grammar_bytes, read_schema
from ragserve.pipeline.citations import cite
from ragserve.pipeline.prompt import Prompt, counts_within, room_for_passages
from ragserve.records import Answer, Citation, JsonSchema, Message, Sampling, Scope, Source, Timings, Usage
from ragserve.retrieval.finding import searched

History = Iterable[Message | Mapping[str, str]]
_TURN_TOKENS = 5
_LIGHT_CHARS, _LIGHT_PASSAGES, _LIGHT_TURNS = 1000, 20, 12
_SURROGATE = re.compile("[\ud800-\udfff]")


@dataclass
class Request:
    """The retrieval stage owns it until it is handed to the generator."""

    question: str
    history: list[Message]
    settings: QuestionSettings
    scope: Scope
    retrieve: bool = True
    on_sources: Callable[[tuple[Source, ...]], None] | None = None
    on_text: Callable[[str], None] | None = None
    on_reasoning: OnText = unheard
    future: Future[Answer] = field(default_factory=Future)
    submitted_at: float = 0.0
    first_text_at: float | None = None
    wait_s: float = 0.0
    retrieve_s: float = 0.0
    compress_s: float = 0.0
    kept_tokens: int = 0
    schema: dict[str, Any] | None = None
    parse: Callable[[str], Any] = json.loads
    forms: list[Completion] = field(default_factory=list)
    """What the model filled in on the way to the answer."""

    def __post_init__(self) -> None:
        if not isinstance(self.question, str) or not self.question.strip():
            raise UsageError("the question is empty; give it as text")
        self.question = _encodable(self.question)

    def require(self, schema: JsonSchema | type[BaseModel], max_context: int) -> None:
        """The model is also shown the schema, unless that could take over a third of its window."""
        if isinstance(schema, type):
            if not issubclass(schema, BaseModel):
                raise UsageError(f"schema is the class {schema.__name__}; give a pydantic model or a JSON Schema")
            self.parse, schema = schema.model_validate_json, closed(schema.model_json_schema())
        self.schema = read_schema(schema)
        text = json.dumps(self.schema, ensure_ascii=False, separators=(",", ":"))
        shown = f" that fits this schema: {text}" if len(text) <= max_context and self.schema != ANY_OBJECT else "."
        self.history = [*self.history, Message("system", f"Reply with JSON{shown}")]

    @property
    def grammar_bytes(self) -> int:
        return 0 if self.schema is None else grammar_bytes(self.schema)

    @property
    def sampling(self) -> Sampling:
        """How soon an answer starts must not tell what someone with other folders has asked or been shown."""
        return replace(self.settings.sampling, cache_salt=self.scope.name, schema=self.schema)

    @property
    def searched(self) -> str:
        return searched(self.question)

    @property
    def is_heavy(self) -> bool:
        return self.retrieve and is_heavy(len(self.question), self.settings.top_k, len(self.history))

    def for_context(self, count_tokens: CountTokens, max_context: int, system_prompt: str | None) -> ContextRequest:
        """Refuses a question that cannot fit, before anything is searched for."""
        fixed = [self.question, system_prompt or "", *(turn.content for turn in self.history if turn.role == "system")]
        turns = [turn.content for turn in self.history if turn.role != "system"]
        fixed_counts = counts_within(count_tokens, fixed, max_context - 1)
        if len(fixed_counts) < len(fixed):
            raise UsageError(
                f"the question{' with its instructions' if fixed_counts else ''} is longer than the {max_context} "
                "tokens that the model's window holds; shorten it, or raise max_context and the memory budget"
            )
        fixed_tokens, counts = sum(fixed_counts), counts_within(count_tokens, turns, max_context // 3)
        history_tokens = sum(counts) + _TURN_TOKENS * len(turns) if len(counts) == len(turns) else max_context
        room_tokens = room_for_passages(max_context, self.settings.reply_tokens, fixed_tokens, history_tokens)
        return ContextRequest(self.searched, self.history, self.settings, room_tokens, self.scope)

    def emit(self, text: str) -> None:
        self.first_text_at = self.first_text_at or time.perf_counter()
        if self.on_text is not None:
            self.on_text(text)

    def refusal(self, context: Context) -> str | None:
        """Required fields leave the model no way to say that the sources are about something else."""
        text = str(self.schema).casefold()
        absent = [name for name in context.absent if name.casefold() not in f"json {text}"]
        return f"The passages found do not mention {' or '.join(absent)}." if absent and "'required'" in text else None

    def reply(self, context: Context, prompt: Prompt, text: str) -> Answer:
        """An answer that the model had no part in. It is not JSON, so under a schema it is a refusal."""
        if self.schema is None:
            self.emit(text)
        answer = self._answer(context, prompt, Completion(text, "stop", 0, 0, 0, 0.0))
        return answer if self.schema is None else replace(answer, text="", refusal=text)

    def answer(self, context: Context, prompt: Prompt, completion: Completion) -> Answer:
        answer = self._answer(context, prompt, completion)
        if self.schema is None or answer.finish_reason == "length":
            return answer
        try:
            return replace(answer, parsed=self.parse(answer.text))
        except ValidationError as error:  # A class may have validators that no schema states.
            raise GeneratorError(f"the reply fits the schema, but not its class: {error}") from error

    def _answer(self, context: Context, prompt: Prompt, completion: Completion) -> Answer:
        now = time.perf_counter()
        replies = [*self.forms, completion]
        usage = Usage(
            context.retrieved_tokens,
            sum(each.prompt_tokens for each in replies),
            sum(each.completion_tokens for each in replies),
            sum(each.passes for each in replies),
            self.kept_tokens,
        )
        timings = Timings(
            wait_s=self.wait_s + completion.wait_s,
            retrieve_s=self.retrieve_s,
            compress_s=self.compress_s,
            first_token_s=(self.first_text_at or now) - self.submitted_at,
            total_s=now - self.submitted_at,
        )
        text, sources, warnings = completion.text, prompt.sources, context.warnings + prompt.warnings
        if completion.reasoning and not text:
            cure = "raise max_tokens" if completion.finish_reason == "length" else "ask again"
            warnings += (f"The model stopped while it was still reasoning; {cure}, or lower reasoning_effort",)
        explanation = replace(context.explanation, reasons=context.explanation.reasons[: len(sources)])
        if context.reply and context.computed and sources:  # The result is the first paragraph.
            citations: tuple[Citation, ...] = (Citation(0, text.index("\n\n"), tuple(range(len(sources)))),)
        else:
            citations = cite(text, sources, context.is_name)
        return Answer(
            text,
            sources,
            completion.finish_reason,
            warnings,
            usage,
            timings,
            citations if self.schema is None else (),
            explanation,
            completion.reasoning,
        )


def is_heavy(chars: int, passages: int = 0, turns: int = 0) -> bool:
    """Whether the embedder and the scorer have several times as much to read as for an ordinary question."""
    return chars > _LIGHT_CHARS or passages > _LIGHT_PASSAGES or turns > _LIGHT_TURNS


def read_history(history: History | None) -> list[Message]:
    messages = []
    for entry in history or ():
        values = vars(entry) if isinstance(entry, Message) else entry if isinstance(entry, Mapping) else {}
        role, content = values.get("role"), values.get("content")
        if role not in ("system", "user", "assistant") or not isinstance(content, str):
            raise UsageError('each entry of history must be like {"role": "user" or "assistant", "content": "text"}')
        messages.append(Message(role, _encodable(content)))  # type: ignore[arg-type]
    return messages


def _encodable(text: str) -> str:
    """Tokenizers refuse lone surrogates, which JSON and a terminal in another encoding can both produce."""
    if text.isascii() or not _SURROGATE.search(text):
        return text  # Not a copy, which nothing would count.
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
