"""Chooses tokens from logits, on the device and without reading anything back.

A grammar's mask applies first, and then the settings in transformers' order: the penalties, the temperature,
`top_p` and `min_p`.
"""

import hashlib
from collections.abc import Iterator, Mapping
from itertools import groupby

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from ragserve.generation.scheduling.sequence import Chunk, Sequence

Arrays = dict[str, npt.NDArray[np.int64] | npt.NDArray[np.float32]]

_ROWS_AT_ONCE = 8


def sampling_arrays(chunks: list[Chunk]) -> Arrays:
    """What `sample` needs on the device: each row's `draws` and `masks`, and what penalised sequences have `seen`."""
    draws, seen, masks = [], [], []
    for chunk in (chunk for chunk in chunks if chunk.sampled_tokens):
        sequence, guesses = chunk.sequence, [guess.token for guess in chunk.guesses]
        draws += [_draw(sequence, row) for row in range(chunk.sampled_tokens)]
        if _is_penalised(sequence):
            seen += sequence.tokens + guesses
        if sequence.grammar:  # A row of bits for each, padded to whole words.
            masks += [np.frombuffer(mask + bytes(-len(mask) % 8), np.int64) for mask in sequence.grammar.masks(guesses)]
    arrays: Arrays = {"draws": np.array(draws or [(0, 1, 0, 0)], np.float32), "seen": np.array(seen or [0], np.int64)}
    return arrays | {"masks": np.stack(masks)} if masks else arrays


def sample(logits: Tensor, chunks: list[Chunk], arrays: Mapping[str, Tensor]) -> Tensor:
    """A token for each row of `logits`. `arrays` holds `sampling_arrays(chunks)` on the device."""
    chunks = [chunk for chunk in chunks if chunk.sampled_tokens]
    if "masks" in arrays:
        _forbid(logits, chunks, arrays["masks"])
    all_greedy = not any(chunk.sequence.sampling.temperature for chunk in chunks)
    penalised = {row: (sequence, seen) for row, sequence, seen in _penalised_rows(chunks, arrays["seen"])}
    if all_greedy and not penalised:
        return logits.argmax(-1)
    tokens = []
    for first in range(0, len(logits), _ROWS_AT_ONCE):
        rows = slice(first, first + _ROWS_AT_ONCE)
        part = logits[rows].to(torch.float32, copy=True)
        for row in penalised.keys() & range(rows.start, rows.stop):
            _penalise(part[row - first], *penalised[row])
        tokens.append(part.argmax(-1) if all_greedy else _invert(part, arrays["draws"][rows]))
    return torch.cat(tokens)


def _forbid(logits: Tensor, chunks: list[Chunk], masks: Tensor) -> None:
    """A model may have more rows of logits than its tokenizer has tokens, or fewer."""
    byte, bit = (torch.arange(count, device=masks.device) for count in (256, 8))
    table = (byte[:, None] >> bit & 1).to(logits.dtype).log_()  # For each byte, what its eight tokens gain: 0 or -inf.
    bias = table.index_select(0, masks.view(torch.uint8).flatten().int()).view(len(masks), -1)[:, : logits.shape[1]]
    row, width = 0, bias.shape[1]
    for has_grammar, run in groupby(chunks, lambda chunk: chunk.sequence.grammar is not None):
        count = sum(chunk.sampled_tokens for chunk in run)
        if has_grammar:
            logits[row : row + count, :width].add_(bias[:count])
            logits[row : row + count, width:].fill_(-torch.inf)
            bias = bias[count:]
        row += count


def _draw(sequence: Sequence, row: int) -> tuple[float, float, float, float]:
    """The uniform number depends on the seed and the place alone, so neither batching nor guessing changes it."""
    digest = hashlib.blake2b(f"{sequence.seed}:{sequence.output_tokens + row}".encode(), digest_size=3).digest()
    sampling = sequence.sampling
    return sampling.temperature, sampling.top_p, sampling.min_p, int.from_bytes(digest) / 2**24


def _is_penalised(sequence: Sequence) -> bool:
    sampling = sequence.sampling
    return bool(sampling.presence_penalty or sampling.frequency_penalty or sampling.repetition_penalty != 1)


def _penalised_rows(chunks: list[Chunk], seen: Tensor) -> Iterator[tuple[int, Sequence, Tensor]]:
    """Each such row with the tokens before it, guesses among them: the row is used only if those are right."""
    first_row = start = 0
    for chunk in chunks:
        if _is_penalised(chunk.sequence):
            known = len(chunk.sequence.tokens)
            for row in range(chunk.sampled_tokens):
                yield first_row + row, chunk.sequence, seen[start : start + known + row]
            start += known + len(chunk.guesses)
        first_row += chunk.sampled_tokens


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
