"""What can be had from the index and the helper models, without the generator. Any thread may call it."""

import asyncio
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from ragserve.config import Settings
from ragserve.context import NOTHING_FOUND, Context, ContextRequest
from ragserve.errors import ModelError
from ragserve.memory.shares import retrieving_bytes
from ragserve.pipeline import excerpts
from ragserve.pipeline.parts import Parts
from ragserve.pipeline.request import Request
from ragserve.records import Explanation, Query, SearchMode, Source
from ragserve.retrieval import Entry
from ragserve.retrieval.database import Vectors
from ragserve.scope import EVERYTHING, Scope

T = TypeVar("T")

_LEAST_ROOM_TOKENS, _NOTES_TOKENS = 256, 48
_COUNTED_CHARS_PER_TOKEN = 32


@dataclass(frozen=True)
class Embedded:
    """`tokens` counts each text, and the model read the first `max_tokens` of them."""

    model: str
    vectors: Vectors
    tokens: list[int]
    max_tokens: int


@dataclass(frozen=True)
class Lookups:
    """Each method does its work on the calling thread. A server calls them through `in_turn`."""

    parts: Parts
    settings: Settings

    async def in_turn(self, work: Callable[[], T]) -> T:
        """Runs `work` within the memory budget, and among the questions once the stages run."""
        size_bytes = retrieving_bytes(self._most_tokens)
        if running := self.parts.running:
            return await asyncio.wrap_future(running.stage.submit_work(work, size_bytes, is_heavy=False))

        def leased() -> T:
            self.parts.bound_memory()
            with self.parts.memory.wait_for("answering", size_bytes):
                return work()

        return await asyncio.to_thread(leased)

    def context(self, question: str, max_tokens: int, where: str | None, scope: Scope) -> Context:
        """What `ask` would give the model, with its text in at most `max_tokens` as the `reply`."""
        request = Request(question, [], self.settings.for_question({"where": where}), scope)
        max_tokens = min(max_tokens, self._most_tokens)
        room_tokens = max(max_tokens - _NOTES_TOKENS, _LEAST_ROOM_TOKENS)
        context = self.parts.builder().build(ContextRequest(request.searched, (), request.settings, room_tokens, scope))
        warnings = tuple(warning.replace("raise max_context", "raise max_tokens") for warning in context.warnings)
        context = replace(context, warnings=warnings)
        return excerpts.context_within(request.searched, context, self.parts.compressor, max_tokens)

    def matches(
        self, question: str, max_tokens: int, mode: SearchMode, settings: Mapping[str, Any], scope: Scope
    ) -> Context:
        """A search's results, with their best sentences in at most `max_tokens` as the `reply`."""
        request = Request(question, [], self.settings.for_question(settings), scope)
        with self.parts.knowledge().view(scope) as view:
            [found] = view.find([Query(request.searched, request.settings.top_k, request.settings.where, mode)])
        sources = tuple(self.with_matches(question, found.sources, mode)) if found.is_related else ()
        context = Context(Explanation(), sources, reply=None if sources else NOTHING_FOUND)
        return excerpts.context_within(
            request.searched, context, self.parts.compressor, min(max_tokens, self._most_tokens)
        )

    def read(self, name: str, part: int, page: int | None, max_tokens: int, scope: Scope) -> str:
        with self.parts.knowledge().view(scope) as view:
            return excerpts.read_part(
                view, name, part, page, self.parts.count_tokens, min(max_tokens, self._most_tokens)
            )

    def entries(self, where: str | None, limit: int, scope: Scope) -> tuple[int, list[Entry]]:
        """How many documents there are, and the latest of them."""
        where = where or self.settings.where
        with self.parts.knowledge().view(scope) as view:
            return view.count(where), view.entries(where, limit)

    def with_matches(self, question: str, sources: Sequence[Source], mode: SearchMode) -> list[Source]:
        """Marks each source's best sentences. A keyword search loads no model, and no search needs the network."""
        searched, compressor = Request(question, [], self.settings, EVERYTHING).searched, self.parts.compressor
        try:
            return excerpts.with_matches(searched, sources, compressor, score=mode != "keyword")
        except ModelError:
            return excerpts.with_matches(searched, sources, compressor, score=False)

    def embed(self, texts: Sequence[str], *, as_queries: bool) -> Embedded:
        with self.parts.knowledge().view(EVERYTHING) as view:
            named = view.embedder()
        model = named.model
        vectors = model.embed_queries(texts) if as_queries else model.embed_passages(texts)
        tokens = [len(model.tokenizer.encode(text[: _COUNTED_CHARS_PER_TOKEN * model.max_tokens])) for text in texts]
        return Embedded(named.name, vectors, tokens, model.max_tokens)

    @property
    def _most_tokens(self) -> int:
        """The memory for a lookup is that for a question."""
        return self.parts.running.generator.max_context if self.parts.running else self.settings.max_context
