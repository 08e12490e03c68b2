"""What the decoder asks of kernels. Activations are [tokens, width], with each token's values side by side."""

from bisect import bisect_right
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Literal

import torch
from torch import Tensor

from ragserve.kernels.carry import Carry
from ragserve.weights.matrix import Matrix

Activation = Literal["silu", "gelu_tanh", "gelu", "relu", "sigmoid", "clamped_silu"]
CLAMP_LIMIT, CLAMP_SLOPE = 7.0, 1.702
SCALE_BYTES = 4
WHOLE_TOKENS = 512


@dataclass(frozen=True)
class Span:
    """One sequence's tokens in a pass. `first_token` is a place in the pass, and `position` one in the sequence."""

    first_token: int
    tokens: int
    position: int


@dataclass(frozen=True)
class Batch:
    """What every layer needs to know of a pass, whose sequences are packed end to end. The tensors are int64."""

    spans: Sequence[Span]
    span_table: Tensor  # [sequences, 3]: the same spans, on the device
    pages: Tensor  # [sequences, pages]: each sequence's KV pages, in order
    slots: Tensor  # [tokens]: page * PAGE_TOKENS + the place in the page
    rotations: Tensor  # [tokens]: each token's row in the rotary tables
    carries: Sequence[Carry]  # Empty unless the model has recurrent layers.
    carry_table: Tensor  # [sequences, 5]: the same carries, on the device


@dataclass(frozen=True)
class Rotation:
    """A head becomes `x * table[row, 0] + x[partner] * table[row, 1]`. The table is float32 [rows, 2, head_size].

    Of the first `size` values, partners are neighbours if `interleaved`, and otherwise half of `size` apart.
    """

    table: Tensor
    size: int
    interleaved: bool


@dataclass(frozen=True)
class Scores:
    """How a layer's attention scores are made. A token sees the last `window` tokens, itself among them.

    In an encoder it also sees as many `ahead` of it as its span has.
    The float32 `sinks` give each head one more score, which takes its share of the softmax and has no value.
    """

    scale: float
    window: int | None = None
    softcap: float | None = None
    sinks: Tensor | None = None
    ahead: int = 0


@dataclass(frozen=True)
class Routing:
    """A token takes the `used` experts with the highest scores. If `normalised`, their weights sum to `scale`."""

    used: int
    scoring: Literal["softmax", "sigmoid"] = "softmax"
    normalised: bool = True
    scale: float = 1.0


@dataclass(frozen=True)
class Routes:
    """A token's choice of an expert is a pair, numbered `token * used + rank`."""

    weights: Tensor  # [tokens, used], float32
    experts: Tensor  # [tokens, used], int64
    pairs: Tensor  # [tokens * used], int64: every pair, sorted by expert
    bounds: Tensor  # [experts + 1], int64: where each expert's pairs begin


@dataclass(frozen=True)
class ExpertWeights:
    """Those of a layer's experts that are at hand. Each is a gate, an up and a down matrix, like those of `forms`."""

    forms: Sequence[Matrix]
    addresses: Tensor  # [experts, 3], int64: where each matrix lies, or 0 for an expert that is not at hand
    memory: Sequence[Tensor]  # The bytes that they lie in, by address.

    def matrix(self, part: int, address: int) -> Matrix:
        form, memory = self.forms[part], self.memory[bisect_right(self.memory, address, key=Tensor.data_ptr) - 1]
        start = address - memory.data_ptr()
        return replace(form, data=memory[start : start + form.format.size_bytes(form.rows * form.columns)])


ExpertBiases = Sequence[Tensor]
"""Nothing, or a float32 [experts, rows] for each of the three matrices."""


@dataclass(frozen=True)
class DeltaHeads:
    """Several value heads share a key head: neighbours do, or if `tiled`, those that are `key_heads` apart."""

    key_heads: int
    value_heads: int
    key_size: int
    value_size: int
    tiled: bool = False

    @property
    def widths(self) -> list[int]:
        """Of a token's queries, keys and values."""
        return [self.key_heads * self.key_size] * 2 + [self.value_heads * self.value_size]


@dataclass(frozen=True)
class Kernels:
    """One device's implementation of each step. `reference.py` defines what each computes.

    A layer's cache is [pages, kv_heads, 2, PAGE_TOKENS, head_size]. A page holds its keys transposed, as
    [head_size, PAGE_TOKENS], so that a query meets all of them with no sum across a vector. An int8 cache has
    `SCALE_BYTES` more in its last size: one head's keys, or values, in a page end with each token's float32 scale.
    """

    name: str
    products: Callable[[Tensor, Sequence[Matrix]], list[Tensor]]
    dequantize: Callable[[Matrix, torch.dtype], Tensor]
    rms_norm: Callable[[Tensor, Tensor, float], Tensor]
    gate: Callable[[Tensor, Tensor, Activation], Tensor]
    rotate_and_store: Callable[[Tensor, Tensor, Tensor, Tensor, Batch, Rotation | None], Tensor]
    attend: Callable[[Tensor, Tensor, Batch, Scores], Tensor]
    route: Callable[[Tensor, Routing, Tensor | None], Routes]
    feed_experts: Callable[[Tensor, ExpertWeights, ExpertBiases, Routes, Activation, Tensor], None]
    weighted_sum: Callable[[Tensor, Tensor], Tensor]
    convolve: Callable[[Tensor, Tensor, Tensor, Batch, bool], Tensor]
    delta_rule: Callable[[Tensor, Tensor, Tensor, Tensor, Batch, DeltaHeads], Tensor]
    dot: Callable[[Tensor, Tensor], Tensor]
    sigmoid: Callable[[Tensor], Tensor]
    softplus: Callable[[Tensor], Tensor]
    expands: Callable[[Matrix], bool]
    """Whether `products` dequantises this matrix into memory, a slice at a time. Its data is not looked at."""
    gathers_pages: bool
    """Whether `attend` copies a sequence's pages, and holds its scores."""
    add_and_norm: Callable[[Tensor, Tensor, float, Tensor, float], Tensor] | None = None
    """`x += scale * branch` and then `rms_norm`, where one launch is worth having for the two."""
    add_and_gelu: Callable[[Tensor, Tensor], Tensor] | None = None
    """GELU of the sum with a bias, in one sweep. May overwrite its input."""
    attend_whole: Callable[[list[Tensor], int, Batch, Rotation | None, Scores], Tensor] | None = None
    """`rotate_and_store` and then `attend` with no cache, for the queries, keys and values of so many heads.

    Each span is a whole text, of at most `WHOLE_TOKENS`. The scores have no cap and no sinks.
    """
    replayable: bool = False
    """Whether every kernel takes its spans, carries and routes from the device, so that a graph can replay it."""


def head_size_of(cache: Tensor) -> int:
    return cache.shape[-1] - (SCALE_BYTES if cache.dtype == torch.int8 else 0)


def page_shape(kv_heads: int, page_tokens: int, head_size: int, dtype: torch.dtype) -> tuple[int, ...]:
    return kv_heads, 2, page_tokens, head_size + (SCALE_BYTES if dtype == torch.int8 else 0)
