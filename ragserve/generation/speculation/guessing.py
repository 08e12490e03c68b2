"""Adds guessed tokens to a pass for as long as they are worth their place. The generation thread owns it."""

import heapq
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from itertools import compress

from ragserve.generation.scheduling.batching import guess_gain_s
from ragserve.generation.scheduling.sequence import Chunk, Sequence
from ragserve.generation.scheduling.state import work_of
from ragserve.generation.speculation.draft_model import DraftModel
from ragserve.generation.speculation.prompt_lookup import Guess, Odds
from ragserve.placement.costs import PassCosts, Work

_LEAST_CHANCE = 0.02


@dataclass
class Guessing:
    """For one pass. `most` is how many guesses each sequence may have, and `grow` finds the state for them."""

    chunks: list[Chunk]
    most: Mapping[Sequence, int]
    grow: Callable[[Sequence, int], bool]
    odds: Odds
    costs: PassCosts
    requests: int
    prefill_waits: bool

    def __post_init__(self) -> None:
        self._work = work_of(self.chunks)

    def add(self, model: DraftModel | None, passes_left: float) -> None:
        if model is not None:
            self._ask(model, passes_left)
        self._copy()

    def _copy(self) -> None:
        """Where there is no guess yet, adds tokens copied from earlier in the sequence, the likeliest first."""
        copies = [[] if c.guesses else c.sequence.lookup.guesses(self.most[c.sequence]) for c in self.chunks]
        heap = sorted((-self.odds.of(own[0]), index) for index, own in enumerate(copies) if own)
        while heap and self._gain_s(-heap[0][0]) > 0:
            chance, index = heapq.heappop(heap)
            if self._append(self.chunks[index], copies[index].pop(0)) and copies[index]:
                heapq.heappush(heap, (chance * self.odds.of(copies[index][0]), index))

    def _ask(self, model: DraftModel, passes_left: float) -> None:
        """Every request waits for a step of the model, so together its guesses must save more than that."""
        going = self.chunks
        while True:
            open_chunks = [chunk for chunk in going if len(chunk.guesses) < self.most[chunk.sequence]]
            gains_s = [max(0.0, self._gain_s(self._added_chance(chunk))) for chunk in open_chunks]
            going = list(compress(open_chunks, gains_s))
            if not going or sum(gains_s) <= self.requests * model.step_s(going, passes_left):
                return
            going = [c for c, guesses in zip(going, model.guess(going), strict=True) if self._extend(c, guesses)]

    def _added_chance(self, chunk: Chunk) -> float:
        """That the model's next guess is right, where a copy would not have been."""
        if chunk.guesses:
            return self._chance(chunk.guesses) * self.odds.by_model
        copy = chunk.sequence.lookup.guesses(1)
        return (1 - self._chance(copy) if copy else 1.0) * self.odds.by_model

    def _chance(self, guesses: list[Guess]) -> float:
        return math.prod(map(self.odds.of, guesses))

    def _extend(self, chunk: Chunk, guesses: list[Guess]) -> bool:
        """Whether there were guesses, and all were worth adding."""
        return bool(guesses) and all(
            len(chunk.guesses) < self.most[chunk.sequence]
            and self._gain_s(self._chance([*chunk.guesses, guess])) > 0
            and self._append(chunk, guess)
            for guess in guesses
        )

    def _gain_s(self, chance: float) -> float:
        if chance < _LEAST_CHANCE or self._full:
            return 0.0
        return guess_gain_s(chance, self._work, self.requests, self.prefill_waits, self.costs)

    @property
    def _full(self) -> bool:
        return (
            self._work.tokens >= self.costs.placement.pass_tokens or self._work.rows >= self.costs.placement.pass_rows
        )

    def _append(self, chunk: Chunk, guess: Guess) -> bool:
        grammar = chunk.sequence.grammar
        if grammar and not grammar.allows([own.token for own in (*chunk.guesses, guess)]):
            return False
        if self._full or not self.grow(chunk.sequence, chunk.end + 1):
            return False
        chunk.guesses.append(guess)
        work = self._work
        self._work = Work(work.tokens + 1, work.rows + 1, work.context, work.pairs + chunk.end)
        return True
