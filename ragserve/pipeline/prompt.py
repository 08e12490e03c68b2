"""Writes the messages that the model reads, and fits them to its window."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from ragserve.compression import kept_text
from ragserve.errors import UsageError
from ragserve.generation.protocol import Generator
from ragserve.pipeline.counting import counts_within
from ragserve.records import Message, QuestionKind, Source
from ragserve.slices import pause

_GROUNDED = "using only the passages. If they do not say, say so."
INSTRUCTIONS = f"Answer the question in one or two sentences, {_GROUNDED}"
_INSTRUCTIONS_BY_KIND: dict[QuestionKind, str] = {
    "steps": f"Answer the question with every step, in order, {_GROUNDED}",
    "list": f"Answer all of the question, and leave out no item or part, {_GROUNDED}",
    "comparison": f"Give the facts for each side, and then compare them, {_GROUNDED}",
    "aggregate": f"Answer the question briefly, taking every row and figure into account and {_GROUNDED}",
    "summary": "Summarise the passages, with the main point of each. Add nothing that they do not say.",
}
_FRAME_TOKENS = 96  # The instructions and the chat template.


@dataclass(frozen=True)
class Prompt:
    """`sources` are those that `messages` hold, and `tokens` is their length."""

    messages: list[Message]
    sources: tuple[Source, ...]
    warnings: tuple[str, ...]
    tokens: int = 0


@dataclass(frozen=True)
class Excerpt:
    """Sources that the model reads as one, under the `number` of the first of them, which counts from 1."""

    number: int
    label: str
    text: str


def excerpts_of(sources: Sequence[Source]) -> list[Excerpt]:
    excerpts: list[Excerpt] = []
    for index, source in enumerate(sources):
        if index and _continues(sources[index - 1], source):
            excerpts[-1] = replace(excerpts[-1], text=f"{excerpts[-1].text}\n{kept_text(source)}")
        else:
            excerpts.append(Excerpt(index + 1, source.label or source.title, kept_text(source)))
    return excerpts


def instructions_for(kind: QuestionKind) -> str:
    return _INSTRUCTIONS_BY_KIND.get(kind, INSTRUCTIONS)


def room_for_passages(max_context: int, max_tokens: int, fixed_tokens: int, history_tokens: int) -> int:
    """What is left beside the answer, the question and the instructions. Earlier turns get up to a third of it."""
    room = _prompt_limit(max_context, max_tokens) - fixed_tokens - _FRAME_TOKENS
    return max(room - min(history_tokens, room // 3), 0)


def write_messages(
    instructions: str | None, history: Sequence[Message], sources: Sequence[Source], question: str
) -> list[Message]:
    """What recurs comes first, so that its cached pages can be reused."""
    system = "\n\n".join(filter(None, [instructions, *(m.content for m in history if m.role == "system")]))
    passages = [f"[{each.number}] {each.label}\n{each.text}" for each in excerpts_of(sources)]
    asked = "\n\n".join([*passages, f"Question: {question}"]) if sources else question
    turns = [*(message for message in history if message.role != "system"), Message("user", asked)]
    return [Message("system", system), *turns] if system else turns


def fit_prompt(
    generator: Generator,
    instructions: str | None,
    history: Sequence[Message],
    sources: Sequence[Source],
    question: str,
    max_tokens: int,
) -> Prompt:
    """Drops the oldest turns while they take over a third, or else the lowest passages, until an answer has room."""
    limit = _prompt_limit(generator.max_context, max_tokens)
    system = [message for message in history if message.role == "system"]
    turns = [message for message in history if message.role != "system"]
    turn_tokens = counts_within(generator.count_tokens, (turn.content for turn in reversed(turns)), limit)[::-1]
    source_tokens = counts_within(generator.count_tokens, map(_shown, sources), limit) or [limit] * bool(sources)
    while True:
        pause()
        kept_turns, kept_sources = turns[len(turns) - len(turn_tokens) :], sources[: len(source_tokens)]
        messages = write_messages(instructions, system + kept_turns, kept_sources, question)
        excess = generator.prompt_tokens(messages) - limit
        if excess <= 0:
            break
        if not turn_tokens and len(source_tokens) <= 1:
            raise UsageError(
                f"the question needs {limit + excess} tokens{' with its best passage' if sources else ''}, and "
                f"{limit} fit beside an answer; shorten it, or raise max_context and the memory budget"
            )
        while excess > 0 and (turn_tokens or len(source_tokens) > 1):
            history_first = len(source_tokens) <= 1 or 2 * sum(turn_tokens) > sum(source_tokens)
            excess -= (turn_tokens.pop(0) if history_first else source_tokens.pop()) + 4
    dropped = {
        "lowest-ranked passages": len(sources) - len(kept_sources),
        "earliest messages": len(turns) - len(kept_turns),
    }
    warnings = [f"Left out to fit the model's window: {n} of the {what}" for what, n in dropped.items() if n]
    return Prompt(messages, tuple(kept_sources), tuple(warnings), limit + excess)


def _prompt_limit(max_context: int, max_tokens: int) -> int:
    return max_context - min(max_tokens, max_context // 4)


def _continues(before: Source, source: Source) -> bool:
    """Whether they are parts of one list, table or section, which the model should read as one."""
    return (
        bool(source.document)
        and (before.document, before.label) == (source.document, source.label)
        and before.position < source.position
    )


def _shown(source: Source) -> str:
    return "\n".join(filter(None, [source.label or source.title, kept_text(source)]))
