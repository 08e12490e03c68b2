"""Routing and experts on the GPU. Kernels read the routes and each expert's address there, so the host never waits."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ragserve.kernels import table
from ragserve.kernels.cuda.blocks import form_of
from ragserve.kernels.cuda.card import Card
from ragserve.kernels.cuda.pointwise import gate, logistic
from ragserve.kernels.cuda.products import many_tokens, one_token, tile_for
from ragserve.kernels.table import Activation, ExpertBiases, ExpertWeights, Routes, Routing

_SCANNED_PAIRS = 512


@triton.jit
def choose_kernel(
    logits, preference, weights, experts, stride, count, scale,
    used: tl.constexpr, softmax: tl.constexpr, normalised: tl.constexpr, padded: tl.constexpr, ranks: tl.constexpr,
):  # fmt: skip
    token, expert, rank = tl.program_id(0), tl.arange(0, padded), tl.arange(0, ranks)
    scores = tl.load(logits + token * stride + expert, expert < count, float("-inf")).to(tl.float32)
    if softmax:
        scores = tl.exp(scores - tl.max(scores))
        scores /= tl.sum(scores)
    else:
        scores = logistic(scores)
    merit = scores if preference is None else scores + tl.load(preference + expert, expert < count)
    # A NaN must still choose experts that exist, since their numbers become addresses.
    merit = tl.where(expert < count, tl.where(merit == merit, merit, -1e30), float("-inf"))
    chosen, weight = tl.zeros((ranks,), tl.int32), tl.zeros((ranks,), tl.float32)
    for place in range(used):
        best = tl.argmax(merit, 0)
        chosen = tl.where(rank == place, best, chosen)
        weight = tl.where(rank == place, tl.sum(tl.where(expert == best, scores, 0.0)), weight)
        merit = tl.where(expert == best, float("-inf"), merit)
    if normalised:
        weight /= tl.sum(weight) + (0.0 if softmax else 1e-6)
    tl.store(weights + token * used + rank, weight * scale, rank < used)
    tl.store(experts + token * used + rank, chosen, rank < used)


@triton.jit(do_not_specialize=["count"])
def sort_kernel(experts, pairs, bounds, count, step: tl.constexpr):
    """A counting sort, with a program for each bound."""
    expert, begin = tl.program_id(0), 0
    for start in range(0, count, step):
        pair = start + tl.arange(0, step)
        begin += tl.sum((tl.load(experts + pair, pair < count, 2**30) < expert).to(tl.int32))
    tl.store(bounds + expert, begin)
    for start in range(0, count, step):
        pair = start + tl.arange(0, step)
        own = (tl.load(experts + pair, pair < count, -1) == expert).to(tl.int32)
        tl.store(pairs + begin + tl.cumsum(own, 0) - 1, pair, own == 1)
        begin += tl.sum(own)


def route(logits: Tensor, routing: Routing, preference: Tensor | None) -> Routes:
    (tokens, count), used = logits.shape, routing.used
    weights = logits.new_empty(tokens, used, dtype=torch.float32)
    experts, pairs, bounds = (
        logits.new_empty(n, dtype=torch.int64) for n in ((tokens, used), tokens * used, count + 1)
    )
    choose_kernel[(tokens,)](
        *(logits, preference, weights, experts, logits.stride(0), count, float(routing.scale), used),
        *(routing.scoring == "softmax", routing.normalised, *map(triton.next_power_of_2, (count, used))),
        num_warps=1,
    )
    sort_kernel[(count + 1,)](experts, pairs, bounds, tokens * used, _SCANNED_PAIRS)
    return Routes(weights, experts, pairs, bounds)


@triton.jit(do_not_specialize=["first_part", "shared_by"])
def experts_kernel(
    x, out, out_2, bias, bias_2, addresses, experts, pairs, bounds, first_part, shared_by, rows, columns,
    form: tl.constexpr, tile: tl.constexpr,
):  # fmt: skip
    """`out[pair] = x[pair // shared_by] @ matrix.T + bias`. The grid's third axis takes in the next matrix too.

    Its first is the pairs if a tile has one token, and otherwise the experts.
    """
    expert = tl.load(experts + tl.program_id(0)) if tile.tokens == 1 else tl.program_id(0)
    address = tl.load(addresses + 3 * expert + first_part + tl.program_id(2))
    if address != 0:
        data, first_row = address.to(tl.pointer_type(tl.uint8)), tl.program_id(1) * tile.rows
        row = first_row + tl.arange(0, tile.rows)
        added = tl.zeros(row.shape, tl.float32)
        if form.layout is None:
            data = tl.multiple_of(data, 16)
        if tl.program_id(2) == 1:
            out = out_2
        if bias is not None:
            added = tl.load(tl.where(tl.program_id(2) == 1, bias_2, bias) + expert * rows + row, row < rows)
        if tile.tokens == 1:
            total = one_token(x + tl.program_id(0) // shared_by * columns, data, first_row, rows, columns, form, tile)
            tl.store(out + tl.program_id(0) * rows + row, total + added, row < rows)
        else:
            end = tl.load(bounds + expert + 1).to(tl.int32)
            for start in range(tl.load(bounds + expert).to(tl.int32), end, tile.tokens):
                at = start + tl.arange(0, tile.tokens)
                pair = tl.load(pairs + tl.minimum(at, end - 1)).to(tl.int32)
                total = many_tokens(x + pair // shared_by * columns, data, first_row, rows, columns, form, tile)
                present = (at[:, None] < end) & (row[None, :] < rows)
                tl.store(out + pair[:, None] * rows + row[None, :], total + added[None, :], present)


def feed_experts(
    card: Card,
    x: Tensor,
    experts: ExpertWeights,
    biases: ExpertBiases,
    routes: Routes,
    activation: Activation,
    out: Tensor,
) -> None:
    forms = experts.forms
    if any(not (form.format.layout or form.format.dtype) for form in forms):
        table.feed_experts(x, experts, biases, routes, activation, out)
        return
    pairs, count = len(routes.pairs), len(experts.addresses)

    def multiply(inputs: Tensor, first: int, *outs: Tensor) -> None:
        form = forms[first]
        # An expert that is used at all has about this many tokens. Plain weights have no kernel for one token.
        tokens = max(-(-pairs // count), 1 if form.format.layout else 16)
        tile = tile_for(card, min(tokens, 64), form.columns, x.dtype)
        added = [*biases[first : first + len(outs)]] if biases else (None,)
        experts_kernel[pairs if tile.tokens == 1 else count, -(-form.rows // tile.rows), len(outs)](
            *(inputs, outs[0], outs[-1], added[0], added[-1], experts.addresses),
            *(routes.experts, routes.pairs, routes.bounds, first, pairs // len(inputs)),
            *(form.rows, form.columns, form_of(form.format), tile),
            num_warps=tile.warps,
            maxnreg=None if tile.tokens == 1 else 255,  # Or the assembler spills a little to fit one more program.
            num_stages=2 if card.has_tensor_cores(x.dtype) else 1,
        )

    x, (gates, values) = x.contiguous(), (x.new_empty(pairs, form.rows) for form in forms[:2])
    if forms[0].format == forms[1].format:
        multiply(x, 0, gates, values)
    else:
        multiply(x, 0, gates)
        multiply(x, 1, values)
    multiply(gate(gates, values, activation), 2, out)
