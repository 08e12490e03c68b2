"""Text as an encoder's tokens. Nothing here needs torch."""

import json
from array import array
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from tokenizers import Tokenizer

from ragserve.memory import heap
from ragserve.placement.layout import PAGE_TOKENS
from ragserve.units import round_up

MAX_TOKENS = 512
"""The most that is read of one text, or computed at once on a CPU, which bounds the activations."""


@dataclass(frozen=True)
class Tokens:
    """One text, or one pair. The tokens from `second_at` on are of the second segment."""

    ids: Sequence[int]
    second_at: int = MAX_TOKENS

    @property
    def room(self) -> int:
        """What it takes of a batch, in which its keys and values fill whole pages."""
        return round_up(len(self.ids), PAGE_TOKENS)


def batches(lengths: Sequence[int], budget_tokens: int, padded: bool) -> Iterator[list[int]]:
    """Groups rows, the longest first, so that each group fits the budget: end to end, or `padded` to its first."""
    batch: list[int] = []
    room = budget_tokens
    for row in sorted(range(len(lengths)), key=lambda row: -lengths[row]):
        if batch and lengths[batch[0] if padded else row] > room:
            yield batch
            batch, room = [], budget_tokens
        batch.append(row)
        room -= lengths[batch[0] if padded else row]
    if batch:
        yield batch


def load_tokenizer(folder: Path) -> Tokenizer:
    """It neither pads nor truncates. Raises if transformers would make another of the same files."""
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    heap.trim()  # Parsing a large vocabulary takes five times what it keeps.
    lower_case = json.loads((folder / "tokenizer_config.json").read_bytes()).get("do_lower_case", True)
    if getattr(tokenizer.normalizer, "lowercase", lower_case) != lower_case:
        raise ValueError("its tokenizer's files disagree")
    return plain(tokenizer)


def plain(tokenizer: Tokenizer) -> Tokenizer:
    """Turns off its padding, its truncation, and its cache of words, which grows to 24 MiB for each thread."""
    tokenizer.no_padding()
    tokenizer.no_truncation()
    if resize_cache := getattr(tokenizer.model, "_resize_cache", None):  # WordPiece has none.
        resize_cache(0)
    return tokenizer


@dataclass(frozen=True)
class PairTokenizer:
    """`split` gives a text's own tokens, and takes a [SEP] in it for text. `marks` go before, between and after."""

    split: Callable[[str], list[int]]
    marks: Sequence[list[int]]
    unknown: int | None
    has_segments: bool = False

    @classmethod
    def load(cls, folder: Path) -> "PairTokenizer":
        kind = json.loads((folder / "tokenizer_config.json").read_bytes()).get("tokenizer_class", "")
        if not (kind.startswith("XLMRoberta") and (file := folder / "sentencepiece.bpe.model").exists()):
            tokenizer = load_tokenizer(folder)
            return cls.of(tokenizer, next(filter(None, map(tokenizer.token_to_id, ("[UNK]", "<unk>"))), None))
        from sentencepiece import SentencePieceProcessor

        # `tokenizers` would hold this vocabulary in 272 MiB, and this takes 39. XLM-R numbers the pieces one higher.
        pieces = SentencePieceProcessor(str(file))
        return cls(lambda text: [n + 1 if n else 3 for n in pieces.encode(text)], ([0], [2, 2], [2]), unknown=3)

    @classmethod
    def of(cls, tokenizer: Tokenizer, unknown: int | None) -> "PairTokenizer":
        plain(tokenizer).encode_special_tokens = True
        sample, seen = tokenizer.encode("a", "b"), 0
        marks: list[list[int]] = [[], [], []]
        for token, text in zip(sample.ids, sample.sequence_ids, strict=True):
            if text is None:
                marks[seen].append(token)
            else:
                seen = text + 1
        has_segments = any(sample.type_ids)
        return cls(lambda text: tokenizer.encode(text, add_special_tokens=False).ids, marks, unknown, has_segments)

    def pair(self, first: Sequence[int], second: Sequence[int], max_tokens: int) -> Tokens:
        """The first gets a quarter of `max_tokens` at most, and the second the rest."""
        before, between, after = self.marks
        opening = [*before, *first[: max_tokens // 4], *between]
        ids = array("i", [*opening, *second[: max_tokens - len(opening) - len(after)], *after])
        return Tokens(ids, len(opening) if self.has_segments else len(ids))
