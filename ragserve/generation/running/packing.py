"""Lays out all that the device must know of a pass as named arrays, which go up in one copy."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from ragserve.generation.running.sampling import Arrays, Sampler
from ragserve.generation.scheduling.sequence import Chunk
from ragserve.kernels.table import Batch, Span
from ragserve.placement.layout import PAGE_TOKENS, pages_for
from ragserve.units import round_up
from ragserve.weights.stored import StoredTensor

_LEAST_WIDTH, _ALIGNMENT = 16, 256
_TABLES = ("span_table", "pages", "slots", "rotations", "carry_table")
_TORCH_DTYPES = {np.dtype(np.int64): torch.int64, np.dtype(np.float32): torch.float32}


class Packed:
    """`arrays` has the tensors of `kernels.table.Batch`, the places to be `sampled`, and what sampling them needs.

    In the bytes that go up, the tokens' `rows` of each table of embeddings come first, and then the arrays' `places`.
    """

    def __init__(self, chunks: list[Chunk], tables: list[StoredTensor], long_rope_offset: int) -> None:
        self.tokens = [token for chunk in chunks for token in chunk.tokens]
        self.sampler = Sampler(chunks, vocabulary=tables[0].shape[0])
        ends = list(zip(chunks, accumulate(chunk.size for chunk in chunks), strict=True))
        self._spans = [Span(end - chunk.size, chunk.size, chunk.sequence.cached) for chunk, end in ends]
        self._carries = [chunk.carry for chunk in chunks if chunk.carry]
        sampled = [row for chunk, end in ends for row in range(end - chunk.sampled_tokens, end)]
        self.arrays = _addresses(chunks, long_rope_offset) | {
            "span_table": np.array([(span.first_token, span.tokens, span.position) for span in self._spans]),
            "carry_table": np.array([list(vars(carry).values()) for carry in self._carries], np.int64),
            "sampled": np.array(sampled or [0]),  # The head is streamed on every pass, so each pass computes a row.
            **self.sampler.arrays,
        }
        row_sizes = [len(self.tokens) * table.row_bytes for table in tables]
        places = laid_out(row_sizes + [array.nbytes for array in self.arrays.values()])
        self.rows, self.size_bytes = list(zip(tables, places, strict=False)), places[-1].stop
        self.places = dict(zip(self.arrays, places[len(tables) :], strict=True))

    @property
    def kind(self) -> tuple[object, ...]:
        """Passes of one kind lay out their batches alike, and launch the same kernels."""
        return len(self.tokens), *self.arrays["pages"].shape, len(self._carries), "window_pages" in self.arrays

    def views(self, data: Tensor) -> dict[str, Tensor]:
        """The arrays that lie within `data`."""
        return {
            name: data[self.places[name]].view(_TORCH_DTYPES[array.dtype]).view(array.shape)
            for name, array in self.arrays.items()
            if self.places[name].stop <= len(data)
        }

    def batches(self, data: Tensor) -> tuple[Batch, Batch]:
        """The batch for most layers, and the one for those that keep a window."""
        arrays = self.views(data)
        batch = Batch(self._spans, carries=self._carries, **{name: arrays[name] for name in _TABLES})
        if "window_pages" not in arrays:
            return batch, batch
        return batch, replace(batch, pages=arrays["window_pages"], slots=arrays["window_slots"])


def _addresses(chunks: list[Chunk], long_rope_offset: int) -> Arrays:
    """Each sequence's pages, and each token's slot in them and row of the rotary table."""
    owners = np.repeat(np.arange(len(chunks)), [chunk.size for chunk in chunks])
    positions = np.concatenate([np.arange(chunk.sequence.cached, chunk.end) for chunk in chunks])
    is_long = np.array([chunk.sequence.long_rope for chunk in chunks])
    arrays: Arrays = {"rotations": positions + long_rope_offset * is_long[owners]}
    held = {"": [chunk.sequence.pages for chunk in chunks]}
    if chunks[0].sequence.window_pages:  # Page 0 stands for those that a window has passed, which no token sees.
        held["window_"] = [[0] * chunk.sequence.window_start + chunk.sequence.window_pages for chunk in chunks]
    width = _LEAST_WIDTH
    while width < max(pages_for(chunk.end) for chunk in chunks):  # Few widths make for few kinds of pass.
        width *= 4
    for prefix, lists in held.items():
        arrays[f"{prefix}pages"] = pages = np.zeros((len(chunks), width), np.int64)
        for row, own, chunk in zip(pages, lists, chunks, strict=True):
            row[: pages_for(chunk.end)] = own[: pages_for(chunk.end)]
        arrays[f"{prefix}slots"] = pages[owners, positions // PAGE_TOKENS] * PAGE_TOKENS + positions % PAGE_TOKENS
    return arrays


def laid_out(sizes: Sequence[int]) -> list[slice]:
    """Aligned places in one buffer for so many bytes each."""
    starts = accumulate((round_up(size, _ALIGNMENT) for size in sizes), initial=0)
    return [slice(start, start + size) for start, size in zip(starts, sizes, strict=False)]
