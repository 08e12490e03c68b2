"""Routing and experts on the CPU. Kernels read the routes and each expert's address, so a recording can replay them."""

import math
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from ragserve.kernels.cpu import products
from ragserve.kernels.cpu.blocks import arithmetic_for
from ragserve.kernels.cpu.instructions import InstructionSet
from ragserve.kernels.cpu.ir import F32, I32, I64, Code, Value, Variable, divide_up, exp
from ragserve.kernels.cpu.jit import compiled, in_turn
from ragserve.kernels.cpu.pointwise import GATES, gated
from ragserve.kernels.cpu.products import JOB_TOKENS, Panel, Product, Rows
from ragserve.kernels.table import REFERENCE, Activation, ExpertBiases, ExpertWeights, Routes, Routing
from ragserve.weights.formats import Format

_JOB_PAIRS = 16


def route(instructions: InstructionSet, logits: Tensor, routing: Routing, preference: Tensor | None) -> Routes:
    logits, (tokens, count), used = logits.contiguous(), logits.shape, routing.used
    weights = torch.empty(tokens, used)
    experts, pairs, bounds = (torch.empty(n, dtype=torch.int64) for n in ((tokens, used), tokens * used, count + 1))
    choose = compiled(_choose, instructions, count, routing, preference is not None)
    choose(tokens > 32, logits, preference, weights, experts, tokens)
    compiled(_sort, instructions)(False, experts, pairs, bounds, len(pairs), count)
    return Routes(weights, experts, pairs, bounds)


def _choose(code: Code, instructions: InstructionSet, count: int, routing: Routing, prefers: bool) -> None:
    logits, preference, weights, experts, tokens = code.integers(5)
    lanes = 1 << (count - 1).bit_length()
    numbers, padding = code.constant(range(lanes), I32), [min(lane, count - 1) for lane in range(lanes)]
    with code.jobs(tokens) as (token, _):
        x, first = code.load(logits + token * count * 4, F32, count).pick(padding), token * routing.used
        if routing.scoring == "softmax":
            odds = code.where(numbers < count, exp(x - x.fold(code.max)), 0.0)
            scores = odds / odds.sum()
        else:
            scores = code.constant(1, F32) / (exp(x * -1.0) + 1.0)
        liked = scores + code.load(preference, F32, count).pick(padding) if prefers else scores
        # A NaN must still choose experts that exist, since their numbers become addresses.
        merit = Variable(code.where(numbers < count, code.max(liked, -1e30), -math.inf))
        total = Variable(code.constant(1e-6 if routing.scoring == "sigmoid" else 0, F32))
        with code.loop(first, first + routing.used) as pair:
            best = code.where(merit.value >= merit.value.fold(code.max), numbers, lanes).fold(code.min)
            code.store(experts + pair * 8, best.to(I64))
            code.store(weights + pair * 4, weight := code.where(numbers.equals(best), scores, 0.0).sum())
            merit.value, total.value = code.where(numbers.equals(best), -math.inf, merit.value), total.value + weight
        with code.loop(weights + first * 4, weights + (first + routing.used) * 4, 4) as at:
            code.store(at, code.load(at, F32) / (total.value if routing.normalised else 1.0) * routing.scale)


def _sort(code: Code, instructions: InstructionSet) -> None:
    """A counting sort. Each bound is first the end of its expert's pairs, which are then placed from the last."""
    experts, pairs, bounds, pair_count, count = code.integers(5)

    def moved_bound(pair: Value, step: int) -> Value:
        address = bounds + code.load(experts + pair * 8, I64) * 8
        code.store(address, bound := code.load(address, I64) + step)
        return bound

    with code.loop(0, count + 1) as expert:
        code.store(bounds + expert * 8, code.constant(0))
    with code.loop(0, pair_count) as pair:
        moved_bound(pair, 1)
    with code.loop(bounds, bounds + count * 8, 8) as at:
        code.store(at + 8, code.load(at, I64) + code.load(at + 8, I64))
    with code.loop(1, pair_count + 1) as back:
        code.store(pairs + moved_bound(pair_count - back, -1) * 8, pair_count - back)


def feed_experts(
    instructions: InstructionSet,
    x: Tensor,
    experts: ExpertWeights,
    biases: ExpertBiases,
    routes: Routes,
    activation: Activation,
    out: Tensor,
) -> None:
    forms, pairs, table = experts.forms, len(routes.pairs), experts.addresses
    if activation not in GATES or any(products.expands(instructions, form) for form in forms):
        in_turn(REFERENCE.feed_experts, x, experts, biases, routes, activation, out)
        return
    x, at_hand, parallel = x.contiguous(), (table, routes.experts, pairs), pairs > 2 * _JOB_PAIRS

    def multiply(part: int, records: Tensor, inputs: int, outputs: Tensor) -> None:
        form, routed = forms[part], (routes.pairs, routes.bounds, pairs // inputs)
        kernel = compiled(_grouped, instructions, form.format, len(experts.addresses), len(x) == 1)
        sizes = records, outputs, inputs, form.rows, form.columns
        kernel(True, *sizes, table.data_ptr() + 8 * part, *routed, independent=part == 1 and not biases)
        if biases:
            kernel = compiled(_add_biases, instructions, math.gcd(form.rows, instructions.lanes))
            kernel(parallel, outputs, biases[part], form.rows * 4, *at_hand)

    records = {format: products.records_of(instructions, x, format) for format in {form.format for form in forms[:2]}}
    gates, values = (torch.empty(pairs, form.rows) for form in forms[:2])
    for part, outputs in enumerate((gates, values)):
        multiply(part, records[forms[part].format], len(x), outputs)
    wide = products.empty_records(instructions, forms[2].format, *gates.shape)
    kernel = compiled(_gate_to_records, instructions, forms[2].format, activation)
    kernel(parallel, gates, values, wide, forms[2].columns, *at_hand)
    multiply(2, wide, pairs, out)


def _grouped(code: Code, instructions: InstructionSet, format: Format, count: int, one_token: bool) -> None:
    """`out[pair] = x[pair // shared_by] @ matrix.T`. Each thread first lists the experts that have work."""
    product = Product(code, instructions, format)
    addresses, pairs, bounds, shared_by = code.integers(4)
    panel, listed = (Rows if one_token else Panel)(code, product, instructions.lanes), code.scratch(8 * count + 8)
    panels, active = divide_up(product.rows, panel.rows), Variable(code.constant(0))

    def bound(expert: Value) -> Value:
        return code.load(bounds + expert * 8, I64)

    def weights(expert: Value) -> Value:
        return code.load(addresses + expert * 24, I64)

    with code.loop(0, count) as expert:
        code.store(listed + active.value * 8, expert)
        active.value += code.where((bound(expert + 1) > bound(expert)) & (weights(expert) > 0), code.constant(1), 0)
    with code.jobs(active.value * panels) as (job, following):
        expert, after = (code.load(listed + code.min(j // panels, active.value - 1) * 8, I64) for j in (job, following))
        then, end = weights(after) + following % panels * panel.rows * product.row_bytes, bound(expert + 1)
        with code.loop(bound(expert), end, JOB_TOKENS) as first:
            tokens, pair_at = code.min(end - first, JOB_TOKENS), lambda at: code.load(pairs + (first + at) * 8, I64)
            panel.run(
                weights(expert), job % panels * panel.rows, tokens, lambda at: pair_at(at) // shared_by, pair_at, then
            )


@contextmanager
def _pairs_at_hand(code: Code) -> Iterator[tuple[Value, Value, Value]]:
    """Takes the last three arguments. Gives each pair whose expert is at hand, the expert, and the pairs' count."""
    addresses, experts, pairs = code.integers(3)
    with code.shares(pairs, _JOB_PAIRS) as pair:
        expert = code.load(experts + pair * 8, I64)
        with code.when(code.load(addresses + expert * 24, I64) > 0):
            yield pair, expert, pairs


def _add_biases(code: Code, instructions: InstructionSet, lanes: int) -> None:
    out, biases, row_bytes = code.integers(3)
    with _pairs_at_hand(code) as (pair, expert, _), code.loop(0, row_bytes, lanes * 4) as at:
        address = out + pair * row_bytes + at
        code.store(address, code.load(address, F32, lanes) + code.load(biases + expert * row_bytes + at, F32, lanes))


def _gate_to_records(code: Code, instructions: InstructionSet, format: Format, activation: Activation) -> None:
    gates, values, records, columns = code.integers(4)
    with _pairs_at_hand(code) as (pair, _, pairs):
        with code.loop(pair * columns * 4, (pair + 1) * columns * 4, 64) as at:
            code.store(gates + at, gated(code.load(gates + at, F32, 16), code.load(values + at, F32, 16), activation))
        products.write_records(arithmetic_for(instructions, format), gates, records, pair, pairs, columns)
