"""Counts the tokens of texts whose size the asker chooses, in bounded time and memory."""

from collections.abc import Iterable

from ragserve.compression import CountTokens

_PIECE_CHARS = 4096
MOST_CHARS_PER_TOKEN = 10
"""A tokenizer takes memory by the character, so a run of spaces or dashes counts as no fewer tokens than this gives."""


def counts_within(count_tokens: CountTokens, texts: Iterable[str], limit_tokens: int) -> list[int]:
    """The tokens of each of the leading texts that fit in `limit_tokens` together. Nothing is read far past that."""
    counts: list[int] = []
    for text in texts:
        tokens = 0
        if len(text) > MOST_CHARS_PER_TOKEN * limit_tokens:
            return counts
        for start in range(0, len(text), _PIECE_CHARS):
            tokens += count_tokens([text[start : start + _PIECE_CHARS]])[0]
            if tokens > limit_tokens:
                return counts
        counts.append(max(tokens, len(text) // MOST_CHARS_PER_TOKEN))
        limit_tokens -= counts[-1]
    return counts
