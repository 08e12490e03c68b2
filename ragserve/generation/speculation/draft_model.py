"""A small resident model that guesses the next tokens of the large one. The generation thread owns it.

It follows each sequence with a shadow. A shadow's state takes in only tokens that are sure, and every step goes over
the guesses again, so nothing is ever rolled back and any family can draft. A step also tries tokens copied from
the sequence, and keeps those that the small model would have chosen, so a quotation costs it one step.
"""

import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from itertools import islice

from ragserve.generation.scheduling.sequence import Chunk, Sequence
from ragserve.generation.scheduling.state import SequenceStates, work_of
from ragserve.generation.speculation.prompt_lookup import Guess
from ragserve.placement.costs import PassCosts, Work
from ragserve.records import Sampling

_PASS_WEIGHT = 0.1
_COPIES_TRIED = 7

Likeliest = Callable[[list[Chunk]], list[tuple[int, float]]]
"""Carries out a pass, and gives the likeliest token at each row with its probability."""


@dataclass
class _Step(Chunk):
    """The last `copies` of its guesses are only being tried."""

    copies: int = 0

    @property
    def sampled_tokens(self) -> int:
        return 1 + self.copies


class DraftModel:
    """The small model's first `vocabulary` tokens are the large one's too."""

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
            copies = chunk.sequence.lookup.guesses(min(_COPIES_TRIED, max(0, rows // len(chunks) - 1)), chunk.guesses)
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
