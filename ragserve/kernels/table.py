"""The table of kernels that the decoder calls, and the plain torch that defines each one's result.

That reference runs on any device, and stands wherever a table has no faster kernel. Activations are [tokens, width],
with each token's values side by side.
"""

from bisect import bisect_right
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal

import torch
from torch import Tensor
from torch.nn import functional

from ragserve.kernels.carry import Carry
from ragserve.weights.formats import Matrix

Activation = Literal["silu", "gelu_tanh", "gelu", "relu", "sigmoid", "clamped_silu"]
CLAMP_LIMIT, CLAMP_SLOPE = 7.0, 1.702
SCALE_BYTES = 4
WHOLE_TOKENS = 512
SLICE_WEIGHTS = 2**22
"""The most weights that a product expands at once."""

ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "gelu": functional.gelu,
    "relu": functional.relu,
    "sigmoid": torch.sigmoid,
}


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


def head_size_of(cache: Tensor) -> int:
    return cache.shape[-1] - (SCALE_BYTES if cache.dtype == torch.int8 else 0)


def page_shape(kv_heads: int, page_tokens: int, head_size: int, dtype: torch.dtype) -> tuple[int, ...]:
    return kv_heads, 2, page_tokens, head_size + (SCALE_BYTES if dtype == torch.int8 else 0)


def product(x: Tensor, matrix: Matrix) -> Tensor:
    """`x @ matrix.T`, in the dtype of `x`."""
    if matrix.format.dtype == torch.float32:  # Such as a router. Converting the tokens costs less, and loses nothing.
        return (x.float() @ matrix.dense(torch.float32).T).to(x.dtype)
    step = matrix.rows if matrix.format.dtype == x.dtype else max(1, SLICE_WEIGHTS // matrix.columns)
    parts = [x @ matrix.dense(x.dtype, slice(start, start + step)).T for start in range(0, matrix.rows, step)]
    return parts[0] if len(parts) == 1 else torch.cat(parts, -1)


def products(x: Tensor, matrices: Sequence[Matrix]) -> list[Tensor]:
    return [product(x, matrix) for matrix in matrices]


def rms_norm(x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    """Normalises each run of `len(weight)` values: a whole token, or one head. `weight` is float32."""
    runs = x.float().unflatten(-1, (-1, len(weight)))
    return functional.rms_norm(runs, weight.shape, weight, epsilon).flatten(-2).to(x.dtype)


def gate(gates: Tensor, values: Tensor, activation: Activation) -> Tensor:
    if activation == "clamped_silu":
        gates = gates.clamp(max=CLAMP_LIMIT)
        return gates * torch.sigmoid(CLAMP_SLOPE * gates) * (values.clamp(-CLAMP_LIMIT, CLAMP_LIMIT) + 1)
    return ACTIVATIONS[activation](gates).mul_(values)


def rotate_and_store(
    queries: Tensor, keys: Tensor, values: Tensor, cache: Tensor, batch: Batch, rotation: Rotation | None
) -> Tensor:
    """Writes the rotated keys and the values to their slots, and returns the rotated queries."""
    page_tokens, head_size = cache.shape[3], head_size_of(cache)
    if rotation is not None:
        queries, keys = (rotate(x, rotation, batch) for x in (queries, keys))
    places = batch.slots // page_tokens, batch.slots % page_tokens
    for x, (stored, scales) in zip((keys, values), _by_token(cache), strict=True):
        heads = x.unflatten(-1, (-1, head_size))
        if scales is not None:
            scale = heads.float().abs().amax(-1, keepdim=True).clamp_(min=1e-30) / 127
            heads = (heads / scale).round_()
            scales.index_put_(places, scale)
        stored.index_put_(places, heads.to(cache.dtype))
    return queries


def _by_token(cache: Tensor) -> list[tuple[Tensor, Tensor | None]]:
    """Views of the keys and of the values, as [pages, page_tokens, kv_heads, head_size], each with any scales."""
    page_tokens, head_size = cache.shape[3], head_size_of(cache)
    sheets, count = cache.flatten(3), page_tokens * head_size
    keys = sheets[:, :, 0, :count].unflatten(-1, (head_size, page_tokens)).permute(0, 3, 1, 2)
    values = sheets[:, :, 1, :count].unflatten(-1, (page_tokens, head_size)).transpose(1, 2)
    if cache.dtype != torch.int8:
        return [(keys, None), (values, None)]
    scales = sheets[..., count:].view(torch.float32).permute(0, 3, 1, 2)
    return [(keys, scales[..., :1]), (values, scales[..., 1:])]


def rotate(x: Tensor, rotation: Rotation, batch: Batch) -> Tensor:
    heads = x.unflatten(-1, (-1, rotation.table.shape[-1]))
    cos, sin = rotation.table.index_select(0, batch.rotations)[:, None].unbind(2)
    turning, still = heads[..., : rotation.size], heads[..., rotation.size :]
    swapped = (
        turning.unflatten(-1, (-1, 2)).flip(-1) if rotation.interleaved else turning.unflatten(-1, (2, -1)).flip(-2)
    )
    return (heads * cos + torch.cat([swapped.flatten(-2), still], -1) * sin).to(x.dtype).flatten(1)


def attend(queries: Tensor, cache: Tensor, batch: Batch, scores: Scores) -> Tensor:
    kv_heads, page_tokens, head_size = cache.shape[1], cache.shape[3], head_size_of(cache)
    outputs = []
    for span, pages in zip(batch.spans, batch.pages, strict=True):
        end = span.position + span.tokens
        first_page = max(0, span.position - scores.window + 1) // page_tokens if scores.window else 0
        held = cache.index_select(0, pages[first_page : (end - 1) // page_tokens + 1])
        keys, values = (
            (x if scales is None else x * scales).to(queries.dtype).permute(2, 0, 1, 3).flatten(1, 2)
            for x, scales in _by_token(held)
        )  # [kv_heads, context, head_size]
        del held
        # Heads that share keys become more queries of one head, so that no key is repeated in memory.
        own = queries[span.first_token : span.first_token + span.tokens].unflatten(-1, (kv_heads, -1, head_size))
        sharing = own.shape[2]
        query_at = torch.arange(span.position, end, device=cache.device)[:, None].expand(-1, sharing).reshape(-1, 1)
        key_at = first_page * page_tokens + torch.arange(keys.shape[1], device=cache.device)
        seen = (key_at <= (query_at + scores.ahead).clamp(max=end - 1)) & (key_at > query_at - (scores.window or end))
        sinks = None if scores.sinks is None else scores.sinks.view(kv_heads, sharing).repeat(1, span.tokens)
        attended = _attention(own.transpose(0, 1).flatten(1, 2), keys.contiguous(), values, seen, scores, sinks)
        outputs.append(attended.unflatten(1, (span.tokens, sharing)).transpose(0, 1).flatten(1))
    return torch.cat(outputs)


def _attention(
    queries: Tensor, keys: Tensor, values: Tensor, seen: Tensor, scores: Scores, sinks: Tensor | None
) -> Tensor:
    if scores.softcap is None and sinks is None:
        attention = functional.scaled_dot_product_attention
        return attention(queries[None], keys[None], values[None], seen, scale=scores.scale)[0]
    heads = []  # torch's fused kernel has neither. One head at a time keeps the scores small.
    for head, (query, key, value) in enumerate(zip(queries, keys, values, strict=True)):
        own = (query @ key.T).float().mul_(scores.scale)
        if scores.softcap is not None:
            own.div_(scores.softcap).tanh_().mul_(scores.softcap)
        heads.append(own.masked_fill_(~seen, -torch.inf).softmax(-1).to(value.dtype) @ value)
        if sinks is not None:
            heads[-1] *= torch.sigmoid(own.logsumexp(-1) - sinks[head])[:, None]
    return torch.stack(heads)


def route(logits: Tensor, routing: Routing, preference: Tensor | None) -> Routes:
    """`preference` is added to the scores for choosing, and not for weighing."""
    scores = logits.float().softmax(-1) if routing.scoring == "softmax" else logits.float().sigmoid()
    weights, experts = (scores if preference is None else scores + preference).topk(routing.used)
    if preference is not None:
        weights = scores.gather(-1, experts)
    if routing.normalised:
        weights /= weights.sum(-1, keepdim=True) + (1e-6 if routing.scoring == "sigmoid" else 0)
    in_order, pairs = experts.flatten().sort(stable=True)
    bounds = torch.searchsorted(in_order, torch.arange(logits.shape[1] + 1, device=logits.device))
    return Routes(weights * routing.scale, experts, pairs, bounds)


def feed_experts(
    x: Tensor, experts: ExpertWeights, biases: ExpertBiases, routes: Routes, activation: Activation, out: Tensor
) -> None:
    """Sets `out[pair]` to the expert's output for the token, for each pair whose expert is at hand."""
    bounds, used = routes.bounds.tolist(), routes.experts.shape[1]
    for number, addresses in enumerate(experts.addresses.tolist()):
        if addresses[0] and len(pairs := routes.pairs[bounds[number] : bounds[number + 1]]):
            matrices = [experts.matrix(part, address) for part, address in enumerate(addresses)]
            own = x.index_select(0, pairs // used)
            added = [biases[part][number] if biases else 0.0 for part in range(3)]
            wide = gate(product(own, matrices[0]).add_(added[0]), product(own, matrices[1]).add_(added[1]), activation)
            out.index_copy_(0, pairs, product(wide, matrices[2]).add_(added[2]))


def weighted_sum(outputs: Tensor, weights: Tensor) -> Tensor:
    """Sums each token's pairs. `outputs` is [tokens * used, width], and `weights` is [tokens, used]."""
    return (weights.to(outputs.dtype)[:, None] @ outputs.unflatten(0, weights.shape))[:, 0]


def convolve(x: Tensor, taps: Tensor, states: Tensor, batch: Batch, silu: bool) -> Tensor:
    """Filters each channel along its sequence. The float32 `taps` are [taps, channels], and the last meets the newest.

    `states` is float32 [slots, taps - 1, channels]: a sequence's latest inputs.
    """
    outputs = []
    for span, carry in zip(batch.spans, batch.carries, strict=True):
        inputs = torch.cat([_first_state(states, carry), x[span.first_token : span.first_token + span.tokens].float()])
        outputs.append(torch.zeros_like(inputs[: span.tokens]))
        for at, tap in enumerate(taps):
            outputs[-1].addcmul_(inputs[at : at + span.tokens], tap)
        for tokens, slot in _saves(carry):
            states[slot] = inputs[tokens : tokens + len(taps) - 1]
    return (functional.silu(torch.cat(outputs)) if silu else torch.cat(outputs)).to(x.dtype)


def delta_rule(x: Tensor, decays: Tensor, rates: Tensor, states: Tensor, batch: Batch, heads: DeltaHeads) -> Tensor:
    """The gated delta rule. `x` is each token's queries, keys and values, before the first two are made unit length.

    `decays`, as logarithms, and `rates` are float32 [tokens, value_heads].
    `states` is float32 [slots, value_heads, key_size, value_size].
    """
    queries, keys, values = x.float().split(heads.widths, -1)
    value_head = torch.arange(heads.value_heads, device=x.device)
    key_head = value_head % heads.key_heads if heads.tiled else value_head // (heads.value_heads // heads.key_heads)

    def unit(vectors: Tensor) -> Tensor:
        own = vectors.unflatten(-1, (-1, heads.key_size)).index_select(1, key_head)
        return (own * torch.rsqrt(own.square().sum(-1, keepdim=True) + 1e-6))[:, :, None]

    queries, keys = unit(queries) * heads.key_size**-0.5, unit(keys)  # [tokens, value_heads, 1, key_size]
    values, decays = values.unflatten(-1, (-1, 1, heads.value_size)), decays.exp()
    out = torch.empty_like(values)
    for span, carry in zip(batch.spans, batch.carries, strict=True):
        state = _first_state(states, carry)
        for done, token in enumerate(range(span.first_token, span.first_token + span.tokens), 1):
            state *= decays[token, :, None, None]
            state.addcmul_(keys[token].mT, (values[token] - keys[token] @ state) * rates[token, :, None, None])
            out[token] = queries[token] @ state
            for slot in (slot for tokens, slot in _saves(carry) if tokens == done):
                states[slot] = state
    return out.flatten(1).to(x.dtype)


def _first_state(states: Tensor, carry: Carry) -> Tensor:
    return states[carry.source].clone() if carry.source >= 0 else torch.zeros_like(states[0])


def _saves(carry: Carry) -> list[tuple[int, int]]:
    """After how many tokens the state is saved, and where."""
    return [(carry.kept_tokens, carry.target), *[(carry.snapshot_tokens, carry.snapshot)] * (carry.snapshot_tokens > 0)]


@dataclass(frozen=True)
class Kernels:
    """One device's implementation of each step, which is by default the reference.

    A layer's cache is [pages, kv_heads, 2, PAGE_TOKENS, head_size]. A page holds its keys transposed, as
    [head_size, PAGE_TOKENS], so that a query meets all of them with no sum across a vector. An int8 cache has
    `SCALE_BYTES` more in its last size: one head's keys, or values, in a page end with each token's float32 scale.
    """

    name: str = "reference"
    products: Callable[[Tensor, Sequence[Matrix]], list[Tensor]] = products
    dequantize: Callable[[Matrix, torch.dtype], Tensor] = Matrix.dense
    rms_norm: Callable[[Tensor, Tensor, float], Tensor] = rms_norm
    gate: Callable[[Tensor, Tensor, Activation], Tensor] = gate
    rotate_and_store: Callable[[Tensor, Tensor, Tensor, Tensor, Batch, Rotation | None], Tensor] = rotate_and_store
    attend: Callable[[Tensor, Tensor, Batch, Scores], Tensor] = attend
    route: Callable[[Tensor, Routing, Tensor | None], Routes] = route
    feed_experts: Callable[[Tensor, ExpertWeights, ExpertBiases, Routes, Activation, Tensor], None] = feed_experts
    weighted_sum: Callable[[Tensor, Tensor], Tensor] = weighted_sum
    convolve: Callable[[Tensor, Tensor, Tensor, Batch, bool], Tensor] = convolve
    delta_rule: Callable[[Tensor, Tensor, Tensor, Tensor, Batch, DeltaHeads], Tensor] = delta_rule
    dot: Callable[[Tensor, Tensor], Tensor] = lambda x, vector: (x.float() * vector).sum(-1, keepdim=True)
    sigmoid: Callable[[Tensor], Tensor] = torch.sigmoid
    softplus: Callable[[Tensor], Tensor] = functional.softplus
    expands: Callable[[Matrix], bool] = lambda matrix: True
    """Whether `products` dequantises this matrix into memory, a slice at a time. Its data is not looked at."""
    gathers_pages: bool = True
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


REFERENCE = Kernels()
