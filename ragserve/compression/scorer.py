"""The cross-encoder that judges how well a text answers a question. It runs on the CPU. Any thread may call it."""

import re
import threading
from array import array
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from ragserve.errors import ModelError, first_line
from ragserve.models.encoder_tokens import MAX_TOKENS, PairTokenizer, Tokens, batches
from ragserve.records import Progress, no_progress
from ragserve.threads import Check, carry_on
from ragserve.weights.hub import fetch_helper

if TYPE_CHECKING:
    import torch

Scorer = Callable[[Sequence[tuple[str, str]]], Sequence[float]]
"""Gives each (question, text) pair a logit, or gives no scores at all where it cannot read the text."""

_PAIR_TOKENS = 384  # The most that is read.
_READ_CHARS = 12 * _PAIR_TOKENS
_MAX_UNKNOWN_SHARE = 0.15
# Bytes of letters to a token: over 4 in a language of the vocabulary, 2.7 for German in an English one (where scores
# still help), and 2 or less for an alphabet that it can only spell out.
_MIN_BYTES_PER_TOKEN = 2.3
_NOT_A_SCORER = "it does not give one score for a pair of texts"
_LETTERS = re.compile(r"[^\W\d_]+")


def load_scorer(name: str, progress: Progress = no_progress) -> "CrossEncoder":
    folder = fetch_helper(name, progress)
    with suppress(Exception):  # transformers then runs the folder, or says what is wrong with it.
        return _load_encoder(folder)
    try:
        return _load_with_library(folder)
    except Exception as error:  # transformers, tokenizers and safetensors each raise their own kinds.
        cause = first_line(error)
        raise ModelError(
            f"cannot use {name} as the scorer ({cause}); choose a reranker such as cross-encoder/ms-marco-MiniLM-L6-v2"
        ) from error


def _load_encoder(folder: Path) -> "CrossEncoder":
    from ragserve.models.encoder import Encoder

    encoder = Encoder.load(folder)
    if encoder.logits([Tokens([0])]).numel() != 1:
        raise ValueError(_NOT_A_SCORER)
    return CrossEncoder(encoder.logits, PairTokenizer.load(folder), encoder.max_tokens, encoder.work_bytes)


def _load_with_library(folder: Path) -> "CrossEncoder":
    import torch
    from transformers import AutoConfig, AutoModelForSequenceClassification, AutoTokenizer
    from transformers.utils import logging

    logging.disable_progress_bar()
    logging.set_verbosity_error()
    config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
    if config.num_labels != 1:
        raise ValueError(_NOT_A_SCORER)
    tokenizer = AutoTokenizer.from_pretrained(folder, padding_side="right", trust_remote_code=False)
    # bf16 is three times as fast as fp32 on a CPU that has instructions for it, and far slower on any other.
    dtype = torch.bfloat16 if torch.cpu.get_capabilities().get("avx512_bf16") else torch.float32
    model = AutoModelForSequenceClassification.from_pretrained(
        folder, config=config, dtype=dtype, use_safetensors=True, trust_remote_code=False
    )

    @torch.inference_mode()
    def logits(pairs: Sequence[Tokens]) -> torch.Tensor:
        segments = [[int(at >= pair.second_at) for at in range(len(pair.ids))] for pair in pairs]
        rows = {"input_ids": [list(pair.ids) for pair in pairs], "token_type_ids": segments}
        # oneDNN keeps a kernel for every shape, so they are kept few.
        inputs = tokenizer.pad(rows, padding="max_length", max_length=pairs[0].room, return_tensors="pt")
        return model(**{name: inputs[name] for name in tokenizer.model_input_names}).logits

    pair_tokenizer = PairTokenizer.of(tokenizer.backend_tokenizer, tokenizer.unk_token_id)
    return CrossEncoder(logits, pair_tokenizer, tokenizer.model_max_length, None)


class CrossEncoder:
    """`logits` takes a batch of pairs, the longest first. `work_bytes` is None for the library, which pads them."""

    def __init__(
        self,
        logits: Callable[[Sequence[Tokens]], "torch.Tensor"],
        tokenizer: PairTokenizer,
        max_tokens: int,
        work_bytes: int | None,
    ) -> None:
        self._logits, self._tokenizer, self.work_bytes = logits, tokenizer, work_bytes
        self._max_tokens = min(max_tokens, _PAIR_TOKENS)
        self._lock = threading.Lock()  # Held for one batch, and never across a check.

    def __call__(self, pairs: Sequence[tuple[str, str]], check: Check = carry_on) -> list[float]:
        uses = Counter(text for pair in pairs for text in pair)
        if not pairs or sum(count * self._spelling_margin(text) for text, count in uses.items()) < 0:
            return []
        check()
        tokens = {text: self._split(text) for text in uses}
        rows = [self._tokenizer.pair(tokens[question], tokens[text], self._max_tokens) for question, text in pairs]
        unknown = sum(row.ids.count(self._tokenizer.unknown) for row in rows)
        if unknown > _MAX_UNKNOWN_SHARE * sum(len(row.ids) for row in rows):
            return []
        scores: dict[int, float] = {}
        for batch in batches([row.room for row in rows], MAX_TOKENS, padded=self.work_bytes is None):
            check()
            with self._lock:
                scores.update(zip(batch, self._logits([rows[row] for row in batch])[:, 0].tolist(), strict=True))
        return [scores[i] for i in range(len(pairs))]

    def _spelling_margin(self, text: str) -> float:
        """Below zero for words that the vocabulary can only spell out."""
        words = _LETTERS.findall(text[:_READ_CHARS])
        return len("".join(words).encode()) - _MIN_BYTES_PER_TOKEN * len(self._split(" ".join(words)))

    def _split(self, text: str) -> "array[int]":
        return array("i", self._tokenizer.split(text[:_READ_CHARS]))
