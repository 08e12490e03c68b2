"""Writes the messages that the model reads, and fits them to its window."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

from ragserve.compression import CountTokens, kept_text
from ragserve.context import Context
from ragserve.documents.extents import LIST_ITEM
from ragserve.errors import UsageError
from ragserve.generation.protocol import Generator
from ragserve.index.words import ONLY_ENGLISH, absent_names, content_stems, names, words
from ragserve.records import Message, Source

INSTRUCTIONS = "Answer the question in one or two sentences, using only the passages. If they do not say, say so."
MARKER = re.compile(r"\[\d{1,3}(?:, ?\d{1,3})*\]")
"""How a model cites the passages, which are numbered so."""
_IN_FULL = "If the question asks for steps, a list or a summary, give them in full."
_IN_ITS_LANGUAGE = "Answer in the language of the question."
_BRIEF_CHARS = 1200  # Less evidence than this holds no more than a fact, unless it is a list.
_FRAME_TOKENS = 128  # The instructions, the notes and the chat template.
_COMPARED_CHARS, _PIECE_CHARS = 2000, 4096
# A tokenizer takes memory by the character, so a run of spaces or dashes counts as no fewer tokens than this gives.
_MOST_CHARS_PER_TOKEN = 10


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


def room_for_passages(max_context: int, max_tokens: int, fixed_tokens: int, history_tokens: int) -> int:
    """What is left beside the answer, the question and the instructions. Earlier turns get up to a third of it."""
    room = _prompt_limit(max_context, max_tokens) - fixed_tokens - _FRAME_TOKENS
    return max(room - min(history_tokens, room // 3), 0)


def write_messages(
    instructions: str | None, history: Sequence[Message], context: Context, question: str
) -> list[Message]:
    """What recurs comes first, so that its cached pages are reused: the instructions, and then the earlier turns.

    The sources stand with the question that found them. So a request to rework an answer repeats its whole prompt.
    """
    system = "\n\n".join(filter(None, [instructions, *(m.content for m in history if m.role == "system")]))
    turns = [*(message for message in history if message.role != "system"), Message("user", question)]
    if context.sources:
        asking = [index for index, turn in enumerate(turns) if turn.role == "user"]
        at = asking[-1 - context.turns_back] if context.turns_back < len(asking) else asking[0]
        excerpts = excerpts_of(context.sources)
        parts = [f"[{each.number}] {each.label}\n{each.text}" for each in excerpts]
        notes = _notes(context, turns[at].content, excerpts, is_built_in=instructions == INSTRUCTIONS)
        parts += [" ".join(notes)] if notes else []
        asked = Message("user", "\n\n".join([*parts, f"Question: {turns[at].content}"]))
        turns = [*_still_true(turns[:at], turns[at].content, excerpts), asked, *turns[at + 1 :]]
    return [Message("system", system), *turns] if system else turns


def _notes(context: Context, question: str, excerpts: Sequence[Excerpt], *, is_built_in: bool) -> list[str]:
    """Instructions for this question alone. In the system's message they would spoil the cache of earlier turns."""
    absent = " or ".join(context.absent)
    notes = (
        [f"The passages do not mention {absent}. Say so, and do not answer with facts about another."] if absent else []
    )
    if context.computed:
        notes.append(f"This has been computed, so use it as it is:\n{context.computed}")
    if is_built_in and (context.is_whole or sum(len(each.text) for each in excerpts) > _BRIEF_CHARS):
        notes.append(_IN_FULL)
    if is_built_in and ONLY_ENGLISH.isdisjoint(words(question[:_COMPARED_CHARS])):
        notes.append(_IN_ITS_LANGUAGE)
    return notes


def _still_true(turns: Sequence[Message], question: str, excerpts: Sequence[Excerpt]) -> list[Message]:
    """Without earlier answers to the same question whose names or figures the sources no longer have.

    A model would sooner repeat itself than read a file that has changed since.
    """
    asked, shown, outdated = content_stems(question), [(each.label, each.text) for each in excerpts], set()
    for index, (earlier, answer) in enumerate(pairwise(turns)):
        said = content_stems(earlier.content[:_COMPARED_CHARS])
        if (earlier.role, answer.role) == ("user", "assistant") and 2 * len(asked & said) > len(asked | said):
            text = MARKER.sub("", LIST_ITEM.sub("", answer.content[:_COMPARED_CHARS]))
            outdated |= {index, index + 1} if absent_names([*names(text), *re.findall(r"\d+", text)], shown) else set()
    return [turn for index, turn in enumerate(turns) if index not in outdated]


def fit_prompt(
    generator: Generator,
    instructions: str | None,
    history: Sequence[Message],
    context: Context,
    question: str,
    max_tokens: int,
) -> Prompt:
    """Drops the oldest turns while they take over a third, or else the lowest passages, until an answer has room."""
    limit, sources = _prompt_limit(generator.max_context, max_tokens), context.sources
    system = [message for message in history if message.role == "system"]
    turns = [message for message in history if message.role != "system"]
    turn_tokens = counts_within(generator.count_tokens, (turn.content for turn in reversed(turns)), limit)[::-1]
    source_tokens = counts_within(generator.count_tokens, map(_shown, [None, *sources], sources), limit) or [
        limit
    ] * bool(sources)
    while True:
        kept_turns, kept_sources = turns[len(turns) - len(turn_tokens) :], sources[: len(source_tokens)]
        messages = write_messages(instructions, system + kept_turns, replace(context, sources=kept_sources), question)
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


def counts_within(count_tokens: CountTokens, texts: Iterable[str], limit_tokens: int) -> list[int]:
    """The tokens of each of the leading texts that fit in `limit_tokens` together. Nothing is read far past that."""
    counts: list[int] = []
    for text in texts:
        tokens = 0
        if len(text) > _MOST_CHARS_PER_TOKEN * limit_tokens:
            return counts
        for start in range(0, len(text), _PIECE_CHARS):
            tokens += count_tokens([text[start : start + _PIECE_CHARS]])[0]
            if tokens > limit_tokens:
                return counts
        counts.append(max(tokens, len(text) // _MOST_CHARS_PER_TOKEN))
        limit_tokens -= counts[-1]
    return counts


def _prompt_limit(max_context: int, max_tokens: int) -> int:
    return max_context - min(max_tokens, max_context // 4)


def _continues(before: Source, source: Source) -> bool:
    """Whether they are parts of one list, table or section, which the model should read as one."""
    return (
        bool(source.document)
        and (before.document, before.label) == (source.document, source.label)
        and before.position < source.position
    )


def _shown(before: Source | None, source: Source) -> str:
    label = "" if before and _continues(before, source) else source.label or source.title
    return "\n".join(filter(None, [label, kept_text(source)]))
