"""Lays out all that the device must know of a pass as named arrays, which go up in one copy."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from ragserve.generation.running.sampling import Arrays, sampling_arrays
from ragserve.generation.scheduling.sequence import Chunk
from ragserve.kernels.carry import Carry
from ragserve.kernels.table import Batch, Span
from ragserve.placement.layout import PAGE_TOKENS, pages_for
from ragserve.units import round_up
from ragserve.weights.stored import StoredTensor

_LEAST_WIDTH, _ALIGNMENT = 16, 256
_TABLES = ("span_table", "pages", "slots", "rotations", "carry_table")
_TORCH_DTYPES = {np.dtype(np.int64): torch.int64, np.dtype(np.float32): torch.float32}


@dataclass(frozen=True)
class Packed:
    """`arrays` has the tensors of `kernels.table.Batch`, the places to be `sampled`, and what sampling them needs.

    In the bytes that go up, the tokens' `rows` of each table of embeddings come first, and then the arrays' `places`.
    """

    tokens: list[int]
    spans: list[Span]
    carries: list[Carry]
    arrays: Arrays
    rows: list[tuple[StoredTensor, slice]]
    places: dict[str, slice]
    size_bytes: int

    @property
    def kind(self) -> tuple[object, ...]:
        """Passes of one kind lay out their batches alike, and launch the same kernels."""
        return len(self.tokens), *self.arrays["pages"].shape, len(self.carries), "window_pages" in self.arrays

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
        batch = Batch(self.spans, carries=self.carries, **{name: arrays[name] for name in _TABLES})
        if "window_pages" not in arrays:
            return batch, batch
        return batch, replace(batch, pages=arrays["window_pages"], slots=arrays["window_slots"])


def pack(chunks: list[Chunk], tables: list[StoredTensor], long_rope_offset: int) -> Packed:
    starts = [0, *accumulate(chunk.size for chunk in chunks)]
    spans = [Span(start, chunk.size, chunk.sequence.cached) for chunk, start in zip(chunks, starts, strict=False)]
    carries = [chunk.carry for chunk in chunks if chunk.carry]
    owners = np.repeat(np.arange(len(chunks)), [chunk.size for chunk in chunks])
    positions = np.concatenate([np.arange(chunk.sequence.cached, chunk.end) for chunk in chunks])
    indices = {
        "span_table": np.array([(span.first_token, span.tokens, span.position) for span in spans]),
        "carry_table": np.array([list(vars(carry).values()) for carry in carries]),
        "rotations": positions + long_rope_offset * np.array([chunk.sequence.long_rope for chunk in chunks])[owners],
    }
    held = {"": [chunk.sequence.pages for chunk in chunks]}
    if chunks[0].sequence.window_pages:  # Page 0 stands for those that a window has passed, which no token sees.
        held["window_"] = [[0] * chunk.sequence.window_start + chunk.sequence.window_pages for chunk in chunks]
    width = _LEAST_WIDTH
    while width < max(pages_for(chunk.end) for chunk in chunks):  # Few widths make for few kinds of pass.
        width *= 4
    for prefix, lists in held.items():
        indices[f"{prefix}pages"] = pages = np.zeros((len(chunks), width), np.int64)
        for row, own, chunk in zip(pages, lists, chunks, strict=True):
            row[: pages_for(chunk.end)] = own[: pages_for(chunk.end)]
        indices[f"{prefix}slots"] = pages[owners, positions // PAGE_TOKENS] * PAGE_TOKENS + positions % PAGE_TOKENS
    # The head is streamed on every pass, so a pass that samples nothing still computes a row.
    sampled = [row for c, end in zip(chunks, starts[1:], strict=True) for row in range(end - c.sampled_tokens, end)]
    indices["sampled"] = np.array(sampled or [0])
    arrays = {name: array.astype(np.int64) for name, array in indices.items()} | sampling_arrays(chunks)
    tokens = [token for chunk in chunks for token in chunk.tokens]
    places = laid_out([len(tokens) * table.row_bytes for table in tables] + [own.nbytes for own in arrays.values()])
    named = dict(zip(arrays, places[len(tables) :], strict=True))
    return Packed(tokens, spans, carries, arrays, list(zip(tables, places, strict=False)), named, places[-1].stop)


def laid_out(sizes: Sequence[int]) -> list[slice]:
    """Aligned places in one buffer for so many bytes each."""
    starts = accumulate((round_up(size, _ALIGNMENT) for size in sizes), initial=0)
    return [slice(start, start + size) for start, size in zip(starts, sizes, strict=False)]
