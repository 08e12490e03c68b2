"""Every kernel in plain torch, on any device. These define the results, and run whatever a faster kernel cannot."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from ragserve.kernels.carry import Carry
from ragserve.kernels.table import (
    CLAMP_LIMIT,
    CLAMP_SLOPE,
    Activation,
    Batch,
    DeltaHeads,
    ExpertBiases,
    ExpertWeights,
    Kernels,
    Rotation,
    Routes,
    Routing,
    Scores,
    head_size_of,
)
from ragserve.weights.matrix import Matrix

SLICE_WEIGHTS = 2**22
"""The most weights that a product expands at once."""

ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "gelu": functional.gelu,
    "relu": functional.relu,
    "sigmoid": torch.sigmoid,
}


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


REFERENCE = Kernels(
    "reference",
    products,
    Matrix.dense,
    rms_norm,
    gate,
    rotate_and_store,
    attend,
    route,
    feed_experts,
    weighted_sum,
    convolve,
    delta_rule,
    dot=lambda x, vector: (x.float() * vector).sum(-1, keepdim=True),
    sigmoid=torch.sigmoid,
    softplus=functional.softplus,
    expands=lambda matrix: True,
    gathers_pages=True,
)
