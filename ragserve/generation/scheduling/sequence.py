"""One request as the scheduler sees it, and its part in one pass."""

import hashlib
import secrets
import sys
from array import array
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from dataclasses import dataclass
from typing import TYPE_CHECKING

from ragserve.generation.scheduling.pages import Key
from ragserve.kernels.carry import Carry
from ragserve.placement.layout import PAGE_TOKENS
from ragserve.records import FinishReason, Sampling

if TYPE_CHECKING:  # The GPU check runs the engine where llguidance may be missing.
    from ragserve.generation.schema import Grammar

_LONGEST_MATCH, _SURE_MATCH = 9, 4


@dataclass(frozen=True)
class Guess:
    """`match` is how many tokens before this one agree with the place that it was copied from.

    For a draft model's guess it is -1 to -5 instead, by the fifth in which its probability lies.
    """

    token: int
    match: int

    @classmethod
    def by_model(cls, token: int, probability: float) -> "Guess":
        return cls(token, -1 - sum(probability > fifths / 5 for fifths in range(1, 5)))


class Sequence:
    """The generation thread owns it once it is submitted. `on_token` returns whether that token ends the answer."""

    def __init__(
        self, prompt: list[int], sampling: Sampling, on_token: Callable[[int], bool], grammar: "Grammar | None" = None
    ) -> None:
        self.tokens = list(prompt)
        self.prompt_tokens = len(prompt)
        self.sampling = sampling
        self.seed = secrets.randbits(63) if sampling.seed is None else sampling.seed
        self.on_token, self.grammar = on_token, grammar
        self._reported = len(prompt)
        self.future: Future[FinishReason] = Future()
        self._spelt = ""  # A character for each token, which makes them quick to search.
        self.forget()
        self.long_rope = False
        self.salt = b""
        self.passes = 0
        self.arrived_at = self.due_at = 0.0
        self.started_at: float | None = None
        self._keys: list[Key] = []

    def forget(self) -> None:
        """Back to holding nothing."""
        self.cached = 0  # Tokens that the state has taken in.
        self.pages: list[int] = []
        self.window_pages: list[int] = []
        self.window_start = 0  # The number, in the sequence, of the first of `window_pages`.
        self.slot: int | None = None
        self.borrowed: list[int] = []  # Snapshots that the next pass reads or writes.
        self.snapshot_at = 0
        self.new_tokens = 0  # How many tokens the latest pass gave.

    def append(self, token: int) -> None:
        self.tokens.append(token)
        if self.grammar:
            self.grammar.advance(token)

    def report(self) -> bool:
        """Gives `on_token` the tokens that it has not had. Returns whether the answer has ended."""
        new, self._reported = self.tokens[self._reported :], len(self.tokens)
        return any(map(self.on_token, new)) or bool(self.grammar and self.grammar.is_complete)

    def forced(self) -> list[int]:
        return self.grammar.forced() if self.grammar else []

    def copies(self, most: int, after: Iterable[Guess] = ()) -> list[Guess]:
        """What followed the first of the longest earlier matches of its end, with `after`: answers copy context."""
        self._spelt += _spell(self.tokens[len(self._spelt) :])
        text, match, end = self._spelt + _spell(guess.token for guess in after), 0, 0
        while match < _LONGEST_MATCH and (at := text.find(text[-match - 1 :], 0, len(self.tokens) - 1)) >= 0:
            match, end = match + 1, at + match + 1
        following = text[end : end + most] if match else ""
        return [Guess(ord(token), min(match + depth, _SURE_MATCH)) for depth, token in enumerate(following)]

    @property
    def output(self) -> list[int]:
        return self.tokens[self.prompt_tokens :]

    @property
    def output_tokens(self) -> int:
        return len(self.tokens) - self.prompt_tokens

    @property
    def outstanding(self) -> int:
        return len(self.tokens) - self.cached

    @property
    def decoding(self) -> bool:
        return self.outstanding <= max(self.new_tokens, 1) and self.output_tokens > 0

    def key(self, page: int) -> Key:
        """The name of a full page. It covers all that the page's contents depend on."""
        while len(self._keys) <= page:
            start = len(self._keys) * PAGE_TOKENS
            before = self._keys[-1] if self._keys else self.salt
            text = before + array("q", self.tokens[start : start + PAGE_TOKENS]).tobytes()
            self._keys.append(hashlib.blake2b(text, digest_size=16).digest())
        return self._keys[page] + bytes([self.long_rope])


@dataclass
class Chunk:
    """A pass computes `count` of the sequence's outstanding tokens, and then its `guesses`."""

    sequence: Sequence
    count: int
    guesses: list[Guess]
    carry: Carry | None = None

    @property
    def tokens(self) -> list[int]:
        start = self.sequence.cached
        return self.sequence.tokens[start : start + self.count] + [guess.token for guess in self.guesses]

    @property
    def size(self) -> int:
        return self.count + len(self.guesses)

    @property
    def end(self) -> int:
        return self.sequence.cached + self.size

    @property
    def sampled_tokens(self) -> int:
        """How many of its last tokens are sampled."""
        return 1 + len(self.guesses) if self.count == self.sequence.outstanding else 0


def _spell(tokens: Iterable[int]) -> str:
    return "".join(chr(token % sys.maxunicode) for token in tokens)
