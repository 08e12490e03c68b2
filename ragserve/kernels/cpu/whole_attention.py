"""Attention within whole texts, as an encoder has it. Each lane is another query, so nothing is summed across lanes."""

import math

import torch
from torch import Tensor

from ragserve.kernels.cpu.attention import Pairing, rotated
from ragserve.kernels.cpu.instructions import InstructionSet
from ragserve.kernels.cpu.ir import F32, I32, Code, Value, Variable, exp
from ragserve.kernels.cpu.jit import compiled
from ragserve.kernels.table import WHOLE_TOKENS, Batch, Rotation, Scores


def attend_whole(
    instructions: InstructionSet,
    parts: list[Tensor],
    heads: int,
    batch: Batch,
    rotation: Rotation | None,
    scores: Scores,
) -> Tensor:
    assert max(span.tokens for span in batch.spans) <= WHOLE_TOKENS
    parts = [part.contiguous() for part in parts]
    out, pairing = torch.empty_like(parts[0]), rotation and (rotation.size, rotation.interleaved)
    kernel = compiled(_attend_whole, instructions, out.shape[1] // heads, pairing)
    tensors = *parts, out, batch.span_table, rotation.table if rotation else None
    kernel(True, *tensors, len(batch.spans), heads, scores.window or WHOLE_TOKENS, scores.ahead, scores.scale)
    return out


def _attend_whole(code: Code, instructions: InstructionSet, size: int, pairing: Pairing) -> None:
    queries, keys, values, out, spans, table, texts, heads, window, ahead = code.integers(10)
    [scale], lanes, row = code.floats(1), 2 * instructions.lanes, 4 * size
    at_once = instructions.lanes // 2  # As many pairs of sums as the registers hold.
    own_keys, own_values = (code.scratch((WHOLE_TOKENS + at_once) * row) for _ in range(2))
    tile, weights = code.scratch(lanes * row), code.scratch((WHOLE_TOKENS + at_once) * lanes * 4)
    with code.jobs(texts * heads) as (job, _):
        first_token, tokens, _ = code.row(spans, job // heads, 3)

        def place(token: Value) -> Value:
            return ((first_token + token) * heads + job % heads) * row

        def turned(tensor: Value, token: Value) -> Value:
            return rotated(tensor + place(token), table + token * 2 * row, size, pairing)

        with code.loop(0, tokens + at_once) as token:
            code.store(own_keys + token * row, turned(keys, real := code.min(token, tokens - 1)) * scale)
            code.store(own_values + token * row, code.load(values + place(real), F32, size))
        with code.loop(0, tokens, lanes) as first:
            with code.loop(0, lanes) as lane:
                query = turned(queries, code.min(first + lane, tokens - 1))
                for index in range(size):
                    code.store(tile + lane * 4 + index * lanes * 4, query.lane(index))
            positions = first.to(I32) + code.constant(range(lanes), I32)
            seen_from, seen_to = positions - window.to(I32), code.min(positions + ahead.to(I32), (tokens - 1).to(I32))
            start, end = code.max(first - window + 1, 0), code.min(first + lanes + ahead, tokens)
            largest, mass = Variable(code.constant(-1e30, F32, lanes)), Variable(code.constant(0, F32, lanes))
            with code.loop(start, end, at_once) as key:
                scores = _sums(tile, lanes, code.constant(size), own_keys + key * row, row, 4, at_once)
                for index, score in enumerate(scores):
                    at = (key + index).to(I32)
                    score = code.where((seen_from < at) & (seen_to >= at), score, -3e38)
                    largest.value = code.max(score, largest.value)
                    code.store(weights + (key - start + index) * lanes * 4, score)
            with code.loop(weights, weights + (end - start) * lanes * 4, lanes * 4) as address:
                code.store(address, weight := exp(code.load(address, F32, lanes) - largest.value))
                mass.value += weight
            share, columns = code.constant(1, F32) / mass.value, math.gcd(size, at_once)
            with code.loop(0, size, columns) as column:
                totals = _sums(weights, lanes, end - start, own_values + start * row + column * 4, 4, row, columns)
                for index, total in enumerate(totals):
                    code.store(tile + (column + index) * lanes * 4, total * share)
            with code.loop(0, code.min(tokens - first, lanes)) as lane:
                address = out + place(first + lane)
                for index in range(size):
                    code.store(address + index * 4, code.load(tile + lane * 4 + index * lanes * 4, F32))


def _sums(
    vectors: Value, lanes: int, terms: Value, factors: Value, sum_step: int, term_step: int, count: int
) -> list[Value]:
    """`count` sums of the same `terms` vectors, each with its own factors, which lie so many bytes apart."""
    code = vectors.code
    totals = [Variable(code.constant(0, F32, lanes)) for _ in range(count)]
    with code.loop(0, terms) as term:
        vector, first = code.load(vectors + term * lanes * 4, F32, lanes), factors + term * term_step
        for index, total in enumerate(totals):
            total.value = code.multiply_add(vector, code.load(first + index * sum_step, F32), total.value)
    return [total.value for total in totals]
