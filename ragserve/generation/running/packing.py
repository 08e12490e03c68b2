"""Lays out all that the device must know of a pass as named arrays, which go up in one copy."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import accumulate

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from ragserve.generation.running.sampling import sampling_arrays
from ragserve.generation.scheduling.sequence import Chunk
from ragserve.kernels.carry import Carry
from ragserve.kernels.table import Batch, Span
from ragserve.placement.layout import PAGE_TOKENS, pages_for

_LEAST_WIDTH = 16
_TABLES = ("span_table", "pages", "slots", "rotations")
_TORCH_DTYPES = {np.dtype(np.int64): torch.int64, np.dtype(np.float32): torch.float32}


@dataclass(frozen=True)
class Packed:
    """`arrays` has the tensors of `kernels.table.Batch`, the places to be `sampled`, and what sampling them needs."""

    tokens: list[int]
    spans: list[Span]
    carries: list[Carry]
    arrays: dict[str, npt.NDArray[np.int64] | npt.NDArray[np.float32]]

    @property
    def kind(self) -> tuple[object, ...]:
        """Passes of one kind lay out their batches alike, and launch the same kernels."""
        return len(self.tokens), *self.arrays["pages"].shape, len(self.carries), "window_pages" in self.arrays

    def views(self, data: Tensor, places: Mapping[str, slice]) -> dict[str, Tensor]:
        """The arrays that lie within `data`."""
        return {
            name: data[places[name]].view(_TORCH_DTYPES[array.dtype]).view(array.shape)
            for name, array in self.arrays.items()
            if places[name].stop <= len(data)
        }

    def batches(self, arrays: Mapping[str, Tensor]) -> tuple[Batch, Batch]:
        """Given the arrays on the device, the batch for most layers and the one for those that keep a window."""
        tables = {name: arrays[name] for name in _TABLES}
        batch = Batch(self.spans, **tables, carries=self.carries, carry_table=arrays["carry_table"])
        if "window_pages" not in arrays:
            return batch, batch
        return batch, replace(batch, pages=arrays["window_pages"], slots=arrays["window_slots"])


def pack(chunks: list[Chunk], long_rope_offset: int) -> Packed:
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
    arrays = {name: array.astype(np.int64) for name, array in indices.items()}
    return Packed(
        [token for chunk in chunks for token in chunk.tokens], spans, carries, arrays | sampling_arrays(chunks)
    )
