"""What can be had from the index and the helper models, without the generator. Any thread may call it."""

import asyncio
import math
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from ragserve.compression import Compressor
from ragserve.config import Settings
from ragserve.context import NOTHING_FOUND, Context, ContextRequest
from ragserve.errors import ModelError, UsageError
from ragserve.index.database import Vectors
from ragserve.index.embedder import in_steps
from ragserve.memory.shares import retrieving_bytes
from ragserve.pipeline import excerpts
from ragserve.pipeline.parts import Components
from ragserve.pipeline.request import Request
from ragserve.pipeline.steps import Steps
from ragserve.records import EVERYTHING, Explanation, Query, Scope, SearchMode, Source, Where
from ragserve.retrieval import Entry, IndexView
from ragserve.retrieval.finding import Subject, earlier_questions, find
from ragserve.threads import Check, carry_on

T = TypeVar("T")

_LEAST_ROOM_TOKENS, _NOTES_TOKENS = 256, 48
_COUNTED_CHARS_PER_TOKEN = 32
_TEXTS_AT_ONCE = 64


@dataclass(frozen=True)
class Embedded:
    """`tokens` counts each text, and the model read the first `max_tokens` of them."""

    model: str
    vectors: list[Vectors]
    tokens: list[int]
    max_tokens: int


@dataclass(frozen=True)
class Lookups:
    """Each method does its work on the calling thread, inside `scope`. A server calls them through `in_turn`."""

    parts: Components
    settings: Settings
    scope: Scope = EVERYTHING
    check: Check = carry_on

    async def in_turn(self, scope: Scope, work: Callable[["Lookups"], T], *, is_heavy: bool = False) -> T:
        """Runs `work` within the memory budget, and among the questions once the stages run."""
        if (stage := self.parts.running) is None:
            return await asyncio.to_thread(self.at_once, scope, work)
        steps = Steps(stage, scope, time.perf_counter())
        return await steps.work(lambda check: work(replace(self, scope=scope, check=check)), is_heavy=is_heavy)

    def at_once(self, scope: Scope, work: Callable[["Lookups"], T]) -> T:
        """Runs `work` within the memory budget, on this thread."""
        self.parts.bound_memory()
        with self.parts.memory.wait_for("answering", retrieving_bytes(self.most_tokens)):
            return work(replace(self, scope=scope))

    def search(self, requests: Sequence[Request], mode: SearchMode) -> list[list[Source]]:
        if mode not in ("hybrid", "dense", "keyword"):
            raise UsageError(f"mode is {mode!r}; give hybrid, dense or keyword")
        with self._view() as view:
            queries = [Query(each.searched, each.settings.top_k, each.settings.where, mode) for each in requests]
            if requests and earlier_questions(history := requests[0].history):  # Only a lone search has any.
                fused = find(view, queries[0], Subject((), queries[0].text), history, queries[0].top_k)
                return [fused.candidates if fused.is_related else []]
            return [found.sources if found.is_related else [] for found in view.find(queries)]

    def context(self, question: str, max_tokens: int, where: Where) -> Context:
        """What `ask` would give the model, with its text in at most `max_tokens` as the `reply`."""
        request = Request(question, [], self.settings.for_question({"where": where}), self.scope)
        max_tokens = min(max_tokens, self.most_tokens)
        room_tokens = max(max_tokens - _NOTES_TOKENS, _LEAST_ROOM_TOKENS)
        need = ContextRequest(request.searched, (), request.settings, room_tokens, self.scope)
        context = self.parts.builder(self.check).build(need)
        warnings = tuple(warning.replace("raise max_context", "raise max_tokens") for warning in context.warnings)
        context = replace(context, warnings=warnings)
        return excerpts.context_within(request.searched, context, self._compressor, max_tokens)

    def matches(self, question: str, max_tokens: int, mode: SearchMode, settings: Mapping[str, Any]) -> Context:
        """A search's results, with their best sentences in at most `max_tokens` as the `reply`."""
        request = Request(question, [], self.settings.for_question(settings), self.scope)
        sources = tuple(self.with_matches(question, self.search([request], mode)[0], mode))
        context = Context(Explanation(), sources, reply=None if sources else NOTHING_FOUND)
        return excerpts.context_within(request.searched, context, self._compressor, min(max_tokens, self.most_tokens))

    def read(self, name: str, part: int, page: int | None, max_tokens: int) -> str:
        with self._view() as view:
            max_tokens = min(max_tokens, self.most_tokens)
            return excerpts.read_part(view, name, part, page, self.parts.count_tokens, max_tokens)

    def entries(self, where: Where, limit: int) -> tuple[int, list[Entry]]:
        """How many documents there are, and the latest of them."""
        where = where or self.settings.where
        with self._view() as view:
            return view.count(where), view.entries(where, limit)

    def with_matches(self, question: str, sources: Sequence[Source], mode: SearchMode) -> list[Source]:
        """Marks each source's best sentences. A keyword search loads no model, and no search needs the network."""
        searched = Request(question, [], self.settings, self.scope).searched
        try:
            return excerpts.with_matches(searched, sources, self._compressor, score=mode != "keyword")
        except ModelError:
            return excerpts.with_matches(searched, sources, self._compressor, score=False)

    def embed(self, texts: Sequence[str], *, as_queries: bool) -> Embedded:
        with self._view() as view:
            named = view.embedder()
        model = named.model
        vectors = in_steps(model.embed_queries if as_queries else model.embed_passages, texts, self.check)
        tokens = [len(model.tokenizer.encode(text[: _COUNTED_CHARS_PER_TOKEN * model.max_tokens])) for text in texts]
        return Embedded(named.name, vectors, tokens, model.max_tokens)

    def relevance(self, question: str, texts: Sequence[str]) -> tuple[str, list[float]]:
        """A model's name and its scores from 0 to 1. The embedder judges what the scorer cannot read."""
        pieces = [texts[at : at + _TEXTS_AT_ONCE] for at in range(0, len(texts), _TEXTS_AT_ONCE)]
        logits = [each for own in pieces for each in self.parts.score([(question, text) for text in own], self.check)]
        if len(logits) == len(texts):
            return self.settings.scorer, [1 / (1 + math.exp(-logit)) for logit in logits]
        asked = self.embed([question], as_queries=True)
        vectors = (vector for own in pieces for vector in self.embed(own, as_queries=False).vectors)
        return asked.model, [min(max(float(vector @ asked.vectors[0]), 0), 1) for vector in vectors]

    def _view(self) -> AbstractContextManager[IndexView]:
        return self.parts.knowledge().view(self.scope, self.check)

    @property
    def _compressor(self) -> Compressor:
        return self.parts.compressor(self.check)

    @property
    def most_tokens(self) -> int:
        """The memory for a lookup is that for a question."""
        return self.parts.running.generator.max_context if self.parts.running else self.settings.max_context
