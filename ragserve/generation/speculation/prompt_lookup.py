"""Guesses the next tokens by finding the latest ones earlier in the sequence: answers copy from their context."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

_LONGEST_MATCH = 4
_PLACES_TRIED = 16
_WEIGHT = 0.03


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


class Lookup:
    """An index of one sequence, whose list of tokens may grow."""

    def __init__(self, tokens: list[int]) -> None:
        self._tokens = tokens
        self._places: defaultdict[int, list[int]] = defaultdict(list)
        self._indexed = 0

    def guesses(self, most: int, after: Sequence[Guess] = ()) -> list[Guess]:
        """What followed the longest earlier match of the sequence's end, with `after`. Of equals, the first wins."""
        for place in range(self._indexed, len(self._tokens) - 1):
            self._places[self._tokens[place]].append(place)
        self._indexed = len(self._tokens) - 1
        tokens = self._tokens + [guess.token for guess in after] if after else self._tokens
        last = len(tokens) - 1
        places = self._places.get(tokens[last], [])
        best, match = 0, 0
        for place in dict.fromkeys(places[:_PLACES_TRIED] + places[-_PLACES_TRIED:]):
            length = 1
            while length <= min(place, 2 * _LONGEST_MATCH) and tokens[place - length] == tokens[last - length]:
                length += 1
            if length > match:
                best, match = place, length
        following = tokens[best + 1 : best + 1 + most] if match else []
        return [Guess(token, min(match + depth, _LONGEST_MATCH)) for depth, token in enumerate(following)]


class Odds:
    """How often a guess has been right, by its `match`. `by_model` is that of any guess by a draft model."""

    def __init__(self) -> None:
        self.by_model = 0.7
        self._chance = {1: 0.3, 2: 0.55, 3: 0.65, 4: 0.8, -1: 0.15, -2: 0.35, -3: 0.5, -4: 0.7, -5: 0.93}

    def of(self, guess: Guess) -> float:
        return self._chance[guess.match]

    def observe(self, guess: Guess, right: bool) -> None:
        self._chance[guess.match] += _WEIGHT * (right - self._chance[guess.match])
        if guess.match < 0:
            self.by_model += _WEIGHT * (right - self.by_model)
