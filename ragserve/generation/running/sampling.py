"""Chooses tokens from logits, on the device and without reading anything back.

A grammar's mask applies first, and then the settings in transformers' order: the penalties, the temperature,
`top_p` and `min_p`.
"""

import hashlib
from collections.abc import Mapping

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from ragserve.generation.scheduling.sequence import Chunk, Sequence
from ragserve.units import round_up

Arrays = dict[str, npt.NDArray[np.int64] | npt.NDArray[np.float32]]

_ROWS_AT_ONCE = 8


class Sampler:
    """For one pass. Its `arrays` have each row's `draws`, grammars' `masks`, and what penalised rows have `seen`."""

    def __init__(self, chunks: list[Chunk], vocabulary: int) -> None:
        draws, seen, masks = list[tuple[float, ...]](), list[int](), dict[int, bytes]()
        self._penalised: dict[int, tuple[Sequence, slice]] = {}
        for chunk in (chunk for chunk in chunks if chunk.sampled_tokens):
            sequence, guesses = chunk.sequence, [guess.token for guess in chunk.guesses]
            sampling, rows = sequence.sampling, range(len(draws), len(draws) + chunk.sampled_tokens)
            for ahead in range(chunk.sampled_tokens):
                draws.append((sampling.temperature, sampling.top_p, sampling.min_p, _uniform(sequence, ahead)))
            if sampling.presence_penalty or sampling.frequency_penalty or sampling.repetition_penalty != 1:
                # A row has seen the guesses before it, since it is used only if those are right.
                for end, row in enumerate(rows, len(seen) + len(sequence.tokens)):
                    self._penalised[row] = sequence, slice(len(seen), end)
                seen += sequence.tokens + guesses
            if sequence.grammar:
                masks.update(zip(rows, sequence.grammar.masks(guesses), strict=True))
        self._is_greedy = not any(temperature for temperature, *_ in draws)
        self.arrays: Arrays = {"draws": np.array(draws or [(0, 1, 0, 0)], np.float32), "seen": np.array(seen or [0])}
        if masks:  # A model may have more rows of logits than its tokenizer has tokens, or fewer.
            size_bytes = round_up(vocabulary, 64) // 8
            bits = b"".join(mask[:size_bytes].ljust(size_bytes, b"\0") for mask in masks.values())
            self.arrays |= {"masked_rows": np.array(list(masks)), "masks": np.frombuffer(bits, np.int64)}

    def sample(self, logits: Tensor, arrays: Mapping[str, Tensor]) -> Tensor:
        """A token for each row of `logits`. `arrays` holds its own on the device."""
        if "masks" in arrays:
            _forbid(logits, arrays["masked_rows"], arrays["masks"])
        if self._is_greedy and not self._penalised:
            return logits.argmax(-1)
        tokens = []
        for first in range(0, len(logits), _ROWS_AT_ONCE):
            rows = slice(first, first + _ROWS_AT_ONCE)
            part = logits[rows].to(torch.float32, copy=True)
            for row in self._penalised.keys() & range(rows.start, rows.stop):
                sequence, before = self._penalised[row]
                _penalise(part[row - first], sequence, arrays["seen"][before])
            tokens.append(part.argmax(-1) if self._is_greedy else _invert(part, arrays["draws"][rows]))
        return torch.cat(tokens)


def _uniform(sequence: Sequence, ahead: int) -> float:
    """It depends on the seed and the place alone, so neither batching nor guessing changes it."""
    digest = hashlib.blake2b(f"{sequence.seed}:{sequence.output_tokens + ahead}".encode(), digest_size=3).digest()
    return int.from_bytes(digest) / 2**24


def _forbid(logits: Tensor, rows: Tensor, masks: Tensor) -> None:
    byte, bit = (torch.arange(count, device=masks.device) for count in (256, 8))
    table = (byte[:, None] >> bit & 1).to(logits.dtype).log_()  # For each byte, what its eight tokens gain: 0 or -inf.
    bias = table.index_select(0, masks.view(torch.uint8).int()).view(len(rows), -1)
    logits.index_add_(0, rows, bias[:, : logits.shape[1]])


def _penalise(logits: Tensor, sequence: Sequence, seen: Tensor) -> None:
    """A copy to a repeated index writes one value twice, and so counts once; an addition counts each time."""
    sampling, answer = sequence.sampling, seen[sequence.prompt_tokens :]
    before, factor = logits.index_select(0, seen), sampling.repetition_penalty
    logits.index_copy_(0, seen, torch.where(before > 0, before / factor, before * factor))
    present = logits.index_select(0, answer) - sampling.presence_penalty
    logits.index_copy_(0, answer, present)
    logits.index_add_(0, answer, torch.full_like(present, -sampling.frequency_penalty))


def _invert(logits: Tensor, draws: Tensor) -> Tensor:
    """Inverts the distribution function, which needs no random state on the device. It overwrites `logits`."""
    temperature, top_p, min_p, uniform = draws.split(1, -1)
    ranked, tokens = logits.sort(dim=-1, descending=True, stable=True)
    odds = torch.sub(ranked, ranked[:, :1], out=logits).div_(temperature.clamp(min=1e-6)).exp_()  # Against the best.
    likely = (odds >= min_p).sum(-1, keepdim=True)
    mass = odds.cumsum_(-1)
    last = (mass < top_p * mass[:, -1:]).sum(-1, keepdim=True)  # The token that brings the sum to top_p.
    last = last.minimum((likely - 1).clamp(min=0))
    chosen = (mass <= uniform * mass.gather(-1, last)).sum(-1, keepdim=True).minimum(last)
    return tokens.gather(-1, chosen * (temperature > 0))[:, 0]
