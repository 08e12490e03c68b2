"""Recurrent layers on the GPU. A program owns its part of a sequence's state from the first token to the last."""

import triton
import triton.language as tl
from torch import Tensor

from ragserve.kernels.cuda.pointwise import logistic
from ragserve.kernels.table import Batch, DeltaHeads

_TILE_TOKENS, _TILE_CHANNELS, _TILE_VALUES = 16, 64, 16


@triton.jit
def _span(spans, sequence):
    return tl.load(spans + 3 * sequence).to(tl.int32), tl.load(spans + 3 * sequence + 1).to(tl.int32)


@triton.jit
def _carry(carries, sequence):
    own = carries + 5 * sequence
    return (
        tl.load(own),
        tl.load(own + 1),
        tl.load(own + 2).to(tl.int32),
        tl.load(own + 3),
        tl.load(own + 4).to(tl.int32),
    )


@triton.jit
def _unless_negative(mask, scalar):
    """Triton 3.9's interpreter makes integers of `mask & (scalar >= 0)`, and then refuses them as a mask."""
    return tl.where(mask, scalar, -1) >= 0


@triton.jit
def _inputs(x, stride, state, channels, source, at, wanted, taps: tl.constexpr):
    """The inputs at these places in the span. Those before its start are in the state, if it has a `source`."""
    new = tl.load(x + at * stride, wanted & (at >= 0), 0.0).to(tl.float32)
    return new + tl.load(state + (at + taps - 1) * channels, _unless_negative(wanted & (at < 0), source), 0.0)


@triton.jit
def convolve_kernel(
    x, weights, states, out, spans, carries, stride, channels,
    taps: tl.constexpr, padded_taps: tl.constexpr, silu: tl.constexpr, step: tl.constexpr, width: tl.constexpr,
):  # fmt: skip
    first_token, tokens = _span(spans, tl.program_id(0))
    source, target, kept_tokens, snapshot, snapshot_tokens = _carry(carries, tl.program_id(0))
    channel, slot_values = (tl.program_id(1) * width + tl.arange(0, width))[None, :], (taps - 1) * channels
    own, state = x + first_token * stride + channel, states + source * slot_values + channel
    for start in range(0, tokens, step):
        at = (start + tl.arange(0, step))[:, None]
        wanted, total = (at < tokens) & (channel < channels), tl.zeros((step, width), tl.float32)
        for tap in tl.static_range(taps):
            inputs = _inputs(own, stride, state, channels, source, at + tap - taps + 1, wanted, taps)
            total += inputs * tl.load(weights + tap * channels + channel, channel < channels, 0.0)
        tl.store(out + (first_token + at) * channels + channel, total * logistic(total) if silu else total, wanted)

    row = tl.arange(0, padded_taps)[:, None]
    held = (row < taps - 1) & (channel < channels)
    kept = _inputs(own, stride, state, channels, source, kept_tokens + row - taps + 1, held, taps)
    shot = _inputs(own, stride, state, channels, source, snapshot_tokens + row - taps + 1, held, taps)
    tl.debug_barrier()  # The target may be the source, which other threads have been reading.
    tl.store(states + target * slot_values + row * channels + channel, kept, held)
    tl.store(
        states + snapshot * slot_values + row * channels + channel, shot, _unless_negative(held, snapshot_tokens - 1)
    )


def convolve(x: Tensor, taps: Tensor, states: Tensor, batch: Batch, silu: bool) -> Tensor:
    out, (count, channels) = x.new_empty(x.shape), taps.shape
    convolve_kernel[len(batch.spans), -(-channels // _TILE_CHANNELS)](
        *(x, taps.contiguous(), states, out, batch.span_table, batch.carry_table, x.stride(0), channels),
        *(count, triton.next_power_of_2(count), silu, _TILE_TOKENS, _TILE_CHANNELS),
    )
    return out


@triton.jit
def _unit(address, present):
    vector = tl.load(address, present, 0.0).to(tl.float32)
    return vector * tl.rsqrt(tl.sum(vector * vector) + 1e-6)


@triton.jit
def delta_rule_kernel(
    x, decays, rates, states, out, spans, carries, stride,
    heads: tl.constexpr, padded_keys: tl.constexpr, width: tl.constexpr,
):  # fmt: skip
    """A column of a head's state depends on no other, so each program holds `width` of them in registers."""
    head, sequence = tl.program_id(1), tl.program_id(2)
    first_token, tokens = _span(spans, sequence)
    source, target, kept_tokens, snapshot, snapshot_tokens = _carry(carries, sequence)
    key_head = head % heads.key_heads if heads.tiled else head // (heads.value_heads // heads.key_heads)
    row, column = tl.arange(0, padded_keys), tl.program_id(0) * width + tl.arange(0, width)
    has_row, has_column = row < heads.key_size, column < heads.value_size
    cells = states + (head * heads.key_size + row[:, None]) * heads.value_size + column[None, :]
    held, slot_values = has_row[:, None] & has_column[None, :], heads.value_heads * heads.key_size * heads.value_size

    state = tl.load(cells + source * slot_values, _unless_negative(held, source), 0.0)
    for done in range(1, tokens + 1):
        token = first_token + done - 1
        own, gated = x + token * stride, token * heads.value_heads + head
        query = _unit(own + key_head * heads.key_size + row, has_row) * heads.key_size**-0.5
        key = _unit(own + (heads.key_heads + key_head) * heads.key_size + row, has_row)[:, None]
        value = tl.load(own + 2 * heads.key_heads * heads.key_size + head * heads.value_size + column, has_column, 0.0)
        state *= tl.exp(tl.load(decays + gated))
        state += key * ((value.to(tl.float32) - tl.sum(key * state, 0)) * tl.load(rates + gated))[None, :]
        tl.store(out + gated * heads.value_size + column, tl.sum(query[:, None] * state, 0), has_column)
        if done == kept_tokens:
            tl.store(cells + target * slot_values, state, held)
        if done == snapshot_tokens:
            tl.store(cells + snapshot * slot_values, state, held)


def delta_rule(x: Tensor, decays: Tensor, rates: Tensor, states: Tensor, batch: Batch, heads: DeltaHeads) -> Tensor:
    out = x.new_empty(len(x), heads.widths[2])
    delta_rule_kernel[-(-heads.value_size // _TILE_VALUES), heads.value_heads, len(batch.spans)](
        *(x, decays.contiguous(), rates.contiguous(), states, out, batch.span_table, batch.carry_table, x.stride(0)),
        *(heads, triton.next_power_of_2(heads.key_size), _TILE_VALUES),
        num_warps=2,
    )
    return out
