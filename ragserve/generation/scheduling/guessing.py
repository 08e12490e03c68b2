"""Guesses the next tokens, so that one pass can give several. The generation thread owns it.

Guesses are copied from earlier in the sequence or come from a small resident model, and a pass takes them for as long
as they are worth their place.
"""

import heapq
import math
import time
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from itertools import compress, islice

from ragserve.generation.scheduling.batching import guess_gain_s
from ragserve.generation.scheduling.sequence import Chunk, Guess, Sequence
from ragserve.generation.scheduling.state import SequenceStates, work_of
from ragserve.placement.costs import PassCosts, Work
from ragserve.records import Sampling

_LEAST_CHANCE = 0.02
_ODDS_WEIGHT = 0.03
_PASS_WEIGHT = 0.1
_COPIES_TRIED = 7

Likeliest = Callable[[list[Chunk]], list[tuple[int, float]]]
"""Carries out a pass, and gives the likeliest token at each row with its probability."""


class Odds:
    """How often a guess has been right, by its `match`. `by_model` is that of any guess by a draft model."""

    def __init__(self) -> None:
        self.by_model = 0.7
        self._chance = {1: 0.3, 2: 0.55, 3: 0.65, 4: 0.8, -1: 0.15, -2: 0.35, -3: 0.5, -4: 0.7, -5: 0.93}

    def of(self, guess: Guess) -> float:
        return self._chance[guess.match]

    def observe(self, guess: Guess, right: bool) -> None:
        self._chance[guess.match] += _ODDS_WEIGHT * (right - self._chance[guess.match])
        if guess.match < 0:
            self.by_model += _ODDS_WEIGHT * (right - self.by_model)


@dataclass
class _Step(Chunk):
    """The last `copies` of its guesses are only being tried."""

    copies: int = 0

    @property
    def sampled_tokens(self) -> int:
        return 1 + self.copies


class DraftModel:
    """A small model whose first `vocabulary` tokens are the large one's too.

    It follows each sequence with a shadow. A shadow's state takes in only tokens that are sure, and every step goes
    over the guesses again, so nothing is ever rolled back and any family can draft. A step also tries tokens copied
    from the sequence, and keeps those that the small model would have chosen, so a quotation costs it one step.
    """

    def __init__(self, run: Likeliest, costs: PassCosts, vocabulary: int) -> None:
        self._run, self._costs, self._vocabulary = run, costs, vocabulary
        self._shadows: dict[Sequence, Sequence] = defaultdict(lambda: Sequence([], Sampling(), lambda _: False))
        self._states = SequenceStates(costs.model)
        self._states.resize(costs.placement, may_grow=True)

    def step_s(self, chunks: list[Chunk], passes_left: float) -> float:
        """The time to guess once more for each chunk. That of reading a prompt is shared by the passes left."""
        unread = sum(len(c.sequence.tokens) for c in chunks if c.sequence not in self._shadows)
        tokens, context = sum(c.size for c in chunks), sum(c.end for c in chunks)
        reading_s = unread * self._costs.token_s / passes_left
        return self._costs.pass_s(Work(tokens, len(chunks), context, context)) + reading_s

    def guess(self, chunks: list[Chunk]) -> list[list[Guess]]:
        """What follows each chunk's guesses: nothing where there is no room for it."""
        room, rows, steps = self._costs.placement.pass_tokens, self._costs.placement.pass_rows, {}
        for index, chunk in enumerate(chunks[:rows]):
            copies = chunk.sequence.copies(min(_COPIES_TRIED, max(0, rows // len(chunks) - 1)), chunk.guesses)
            shadow = self._caught_up(chunk.sequence, len(chunk.guesses + copies))
            step = shadow and _Step(shadow, shadow.outstanding, chunk.guesses + copies, copies=len(copies))
            if step and step.size <= room and self._states.grow(step.sequence, step.end):
                steps[index], room = step, room - step.size
        choices = iter(self._pass(list(steps.values())) if steps else ())
        guesses: list[list[Guess]] = [[] for _ in chunks]
        for index, step in steps.items():
            tried = [guess.token for guess in step.guesses[len(step.guesses) - step.copies :]]
            chosen = list(islice(choices, step.sampled_tokens))
            for (token, probability), copied in zip(chosen, [*tried, None], strict=True):
                if token < self._vocabulary:
                    guesses[index].append(Guess.by_model(token, probability))
                if token != copied:
                    break
        return guesses

    def forget(self, sequence: Sequence) -> None:
        if shadow := self._shadows.pop(sequence, None):
            self._states.release(shadow)

    def _caught_up(self, sequence: Sequence, guesses: int) -> Sequence | None:
        """The sequence's shadow, with at most a few tokens left to read."""
        placement, states, shadow = self._costs.placement, self._states, self._shadows[sequence]
        new = sequence.tokens[len(shadow.tokens) :]
        shadow.tokens += new
        shadow.salt = sequence.salt
        can_follow = len(shadow.tokens) + guesses < placement.longest_tokens and max(new, default=0) < self._vocabulary
        if not can_follow or not states.has_room(states.lacking(shadow, len(shadow.tokens), placement.pass_tokens)):
            self.forget(sequence)
            return None
        while shadow.outstanding > placement.pass_tokens // 4:
            step = _Step(shadow, min(shadow.outstanding - 1, placement.pass_tokens), [])
            states.grow(shadow, step.end)
            self._pass([step])
        return shadow

    def _pass(self, steps: list[_Step]) -> list[tuple[int, float]]:
        for step in steps:
            step.carry = self._states.carry(step)
        started = time.perf_counter()
        try:
            sampled = self._run([*steps])
        except BaseException:
            for sequence in list(self._shadows):
                self.forget(sequence)
            raise
        self._costs = self._costs.corrected(work_of([*steps]), time.perf_counter() - started, _PASS_WEIGHT)
        for step in steps:
            self._states.commit(step, 0)
        return sampled


@dataclass
class Guessing:
    """For one pass. `most` is how many guesses each sequence may have, and `grow` finds the state for them."""

    chunks: list[Chunk]
    most: Mapping[Sequence, int]
    grow: Callable[[Sequence, int], bool]
    odds: Odds
    costs: PassCosts
    tokens_per_pass: float
    requests: int
    prefill_waits: bool

    def __post_init__(self) -> None:
        self._work = work_of(self.chunks)

    def add(self, model: DraftModel | None, typical_output: float) -> None:
        if model is not None:
            self._ask(model, typical_output / self.tokens_per_pass)
        self._copy()

    def _copy(self) -> None:
        """Where there is no guess yet, adds tokens copied from earlier in the sequence, the likeliest first."""
        copies = [[] if c.guesses else c.sequence.copies(self.most[c.sequence]) for c in self.chunks]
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
        copy = chunk.sequence.copies(1)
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
        return guess_gain_s(chance, self._work, self.tokens_per_pass, self.requests, self.prefill_waits, self.costs)

    @property
    def _full(self) -> bool:
        placement = self.costs.placement
        return self._work.tokens >= placement.pass_tokens or self._work.rows >= placement.pass_rows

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
