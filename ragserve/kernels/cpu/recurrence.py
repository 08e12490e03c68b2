"""Recurrent layers on the CPU. A job takes one sequence through all its tokens, for a few channels or one head."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from ragserve.kernels.cpu.instructions import InstructionSet
from ragserve.kernels.cpu.ir import F32, Code, Value, Variable, exp
from ragserve.kernels.cpu.jit import compiled
from ragserve.kernels.table import Batch, DeltaHeads


class _Span:
    """One sequence's row in each of the batch's tables."""

    def __init__(self, code: Code, spans: Value, carries: Value, sequence: Value) -> None:
        self._code = code
        self.first_token, tokens, _ = code.row(spans, sequence, 3)
        self.end = self.first_token + tokens
        self.source, target, kept, snapshot, snapshot_tokens = code.row(carries, sequence, 5)
        self._saves = (kept, target), (snapshot_tokens, snapshot)

    def first_state(self, address: Callable[[Value], Value], lanes: int) -> Value:
        """`address` finds these lanes in a slot."""
        stored = self._code.load(address(self._code.max(self.source, 0)), F32, lanes)
        return self._code.where(self.source < 0, 0.0, stored)

    def after(self, token: Value, save: Callable[[Value], None]) -> None:
        done = token - self.first_token + 1
        for tokens, slot in self._saves:
            with self._code.when(done.equals(tokens)):
                save(slot)


def convolve(instructions: InstructionSet, x: Tensor, taps: Tensor, states: Tensor, batch: Batch, silu: bool) -> Tensor:
    x = x.contiguous()
    out, channels = torch.empty_like(x), x.shape[1]
    kernel = compiled(_convolve, instructions, len(taps), math.gcd(channels, 4 * instructions.lanes), silu)
    kernel(len(x) > 4, x, out, taps, states, batch.span_table, batch.carry_table, len(batch.spans), channels * 4)
    return out


def _convolve(code: Code, instructions: InstructionSet, count: int, lanes: int, silu: bool) -> None:
    x, out, taps, states, spans, carries, sequences, row_bytes = code.integers(8)
    runs = row_bytes // (4 * lanes)
    with code.jobs(sequences * runs) as (job, _):
        span, column = _Span(code, spans, carries, job // runs), job % runs * 4 * lanes

        def place(age: int) -> Callable[[Value], Value]:
            return lambda slot: states + (slot * (count - 1) + age) * row_bytes + column

        def save(slot: Value) -> None:
            for age, held in enumerate(history):
                code.store(place(age)(slot), held.value)

        history = [Variable(span.first_state(place(age), lanes)) for age in range(count - 1)]
        with code.loop(span.first_token, span.end) as token:
            inputs = [*(held.value for held in history), code.load(x + token * row_bytes + column, F32, lanes)]
            total = code.constant(0, F32, lanes)
            for tap, values in enumerate(inputs):
                total = code.multiply_add(values, code.load(taps + row_bytes * tap + column, F32, lanes), total)
            code.store(out + token * row_bytes + column, total / (exp(total * -1.0) + 1.0) if silu else total)
            for held, values in zip(history, inputs[1:], strict=True):
                held.value = values
            span.after(token, save)


def delta_rule(
    instructions: InstructionSet,
    x: Tensor,
    decays: Tensor,
    rates: Tensor,
    states: Tensor,
    batch: Batch,
    heads: DeltaHeads,
) -> Tensor:
    inputs, out = [tensor.contiguous() for tensor in (x, decays, rates)], torch.empty(len(x), heads.widths[2])
    kernel = compiled(_delta_rule, instructions, heads)
    kernel(True, *inputs, out, states, batch.span_table, batch.carry_table, len(batch.spans))
    return out


def _delta_rule(code: Code, instructions: InstructionSet, heads: DeltaHeads) -> None:
    """The columns of a head's state do not meet, so a job takes only as many as stay in the L1 cache."""
    x, decays, rates, out, states, spans, carries, sequences = code.integers(8)
    size, lanes = heads.key_size, math.gcd(heads.value_size, 4 * instructions.lanes)
    runs, state = heads.value_size // lanes, code.scratch(size * lanes * 4)

    def inverse_length(vector: Value) -> Value:
        step = math.gcd(size, instructions.lanes)
        squares = code.constant(0, F32, step)
        for values in (code.load(vector + at * 4, F32, step) for at in range(0, size, step)):
            squares = code.multiply_add(values, values, squares)
        return code.constant(1, F32) / code.on_floats("sqrt", squares.sum() + 1e-6)

    with code.jobs(sequences * heads.value_heads * runs) as (job, _):
        head, column = job // runs % heads.value_heads, job % runs * lanes
        span = _Span(code, spans, carries, job // runs // heads.value_heads)
        key_head = head % heads.key_heads if heads.tiled else head // (heads.value_heads // heads.key_heads)

        def place(row: Value) -> Callable[[Value], Value]:
            return lambda slot: (
                states + (((slot * heads.value_heads + head) * size + row) * heads.value_size + column) * 4
            )

        def save(slot: Value) -> None:
            with code.loop(0, size) as row:
                code.store(place(row)(slot), code.load(state + row * lanes * 4, F32, lanes))

        with code.loop(0, size) as row:
            code.store(state + row * lanes * 4, span.first_state(place(row), lanes))
        with code.loop(span.first_token, span.end) as token:
            inputs, own = x + token * sum(heads.widths) * 4, (head * heads.value_size + column) * 4
            query, key = (inputs + (key_head * size + start) * 4 for start in (0, heads.widths[0]))
            decay, rate = (code.load(table + (token * heads.value_heads + head) * 4, F32) for table in (decays, rates))
            decay, key_scale = exp(decay), inverse_length(key)
            recalled, result = (Variable(code.constant(0, F32, lanes)) for _ in range(2))
            with code.loop(0, size) as row:
                held = code.load(state + row * lanes * 4, F32, lanes)
                recalled.value = code.multiply_add(held, code.load(key + row * 4, F32), recalled.value)
            value = code.load(inputs + 2 * heads.widths[0] * 4 + own, F32, lanes)
            change = (value - recalled.value * (decay * key_scale)) * (rate * key_scale)
            with code.loop(0, size) as row:
                held = code.load(state + row * lanes * 4, F32, lanes) * decay
                held = code.multiply_add(change, code.load(key + row * 4, F32), held)
                code.store(state + row * lanes * 4, held)
                result.value = code.multiply_add(held, code.load(query + row * 4, F32), result.value)
            code.store(out + token * heads.widths[2] * 4 + own, result.value * (inverse_length(query) * size**-0.5))
            span.after(token, save)
