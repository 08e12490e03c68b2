"""Attention on the CPU, which writes and reads KV pages where they lie. An encoder's whole texts need no pages."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce
from itertools import pairwise

import torch
from torch import Tensor

from ragserve.kernels.cpu.instructions import InstructionSet
from ragserve.kernels.cpu.ir import F16, F32, I8, I16, I32, I64, Code, Value, Variable, divide_up, exp, joined, rounded
from ragserve.kernels.cpu.jit import compiled
from ragserve.kernels.table import SCALE_BYTES, WHOLE_TOKENS, Batch, Rotation, Scores, head_size_of

_JOB_TOKENS = 16
_TILES = (1, 4, 6)  # Their queries. The largest is for prompts.
_STRETCH_PAGES = 16  # Scores are held for this many pages at a time.
_MASKED = -3e38

_Pairing = tuple[int, bool] | None
"""A `Rotation`'s size, and whether it is interleaved."""
_Seen = tuple[Value, Value]


@dataclass(frozen=True)
class _Pages:
    """The form of a layer's cache. One head's keys, or values, in one page are a sheet."""

    dtype: torch.dtype
    page_tokens: int
    head_size: int

    @classmethod
    def of(cls, cache: Tensor) -> "_Pages":
        return cls(cache.dtype, cache.shape[3], head_size_of(cache))

    @property
    def scaled(self) -> bool:
        return self.dtype == torch.int8

    @property
    def sheet_bytes(self) -> int:
        return self.page_tokens * (self.head_size * self.dtype.itemsize + self.scaled * SCALE_BYTES)

    def scales(self, sheet: Value) -> Value:
        return sheet + self.page_tokens * self.head_size

    def keys(self, cache: Value, page: Value, kv_heads: Value, head: Value) -> Value:
        """The values follow."""
        return cache + (page * kv_heads + head) * 2 * self.sheet_bytes

    def load(self, sheet: Value, index: Value | int, lanes: int) -> Value:
        code, address = sheet.code, sheet + index * self.dtype.itemsize
        if self.scaled:
            return (code.load(address, I8, lanes).to(I32) << 24).signed_shift(24).to(F32)
        if self.dtype == torch.bfloat16:
            return (code.load(address, I16, lanes).to(I32) << 16).view(F32)
        return code.load(address, F16 if self.dtype == torch.float16 else F32, lanes).to(F32)

    def narrowed(self, values: Value, sheet: Value, place: Value) -> Value:
        """One token's keys or values as they are stored. Any scale is written to the sheet."""
        if self.scaled:
            code, run = values.code, math.gcd(self.head_size, 16)
            sizes = code.on_floats("fabs", values)
            runs = (sizes.pick(range(at, at + run)) for at in range(0, self.head_size, run))
            scale = code.max(reduce(code.max, runs).fold(code.max), 1e-30) / 127.0
            code.store(self.scales(sheet) + place * SCALE_BYTES, scale)
            return rounded(values / scale).to(I8)
        if self.dtype == torch.bfloat16:
            bits = values.view(I32)
            return ((bits + 0x7FFF + ((bits >> 16) & 1)) >> 16).to(I16)
        return values.to(F16).view(I16) if self.dtype == torch.float16 else values


def rotate_and_store(
    instructions: InstructionSet,
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    cache: Tensor,
    batch: Batch,
    rotation: Rotation | None,
) -> Tensor:
    """May overwrite `queries`."""
    queries, keys, values = queries.contiguous(), keys.contiguous(), values.contiguous()
    tokens, kv_heads, sharing = queries.shape[0], cache.shape[1], queries.shape[1] // keys.shape[1]
    pairing = rotation and (rotation.size, rotation.interleaved)
    kernel = compiled(_rotate_and_store, instructions, _Pages.of(cache), pairing)
    places = batch.slots, batch.rotations, rotation.table if rotation else None
    kernel(tokens > 2, queries, keys, values, cache, *places, tokens, kv_heads, sharing)
    return queries


def _rotated(head: Value, angles: Value, size: int, pairing: _Pairing) -> Value:
    """The head at one address, turned by the row of a `Rotation`'s table at another."""
    code, x = head.code, head.code.load(head, F32, size)
    if pairing is None:
        return x
    turning, interleaved = pairing
    partners = [at ^ 1 if interleaved else (at + turning // 2) % turning for at in range(turning)]
    cos, sin = code.load(angles, F32, size), code.load(angles + size * 4, F32, size)
    return code.multiply_add(x, cos, x.pick([*partners, *range(turning, size)]) * sin)


def _rotate_and_store(code: Code, instructions: InstructionSet, pages: _Pages, pairing: _Pairing) -> None:
    queries, keys, values, cache, slots, rotations, table, tokens, kv_heads, sharing = code.integers(10)
    size, item_bytes = pages.head_size, pages.dtype.itemsize
    with code.jobs(divide_up(tokens, _JOB_TOKENS) * kv_heads) as (job, _):
        head, first = job % kv_heads, job // kv_heads * _JOB_TOKENS
        with code.loop(first, code.min(first + _JOB_TOKENS, tokens)) as token:
            angles = table + code.load(rotations + token * 8, I64) * 2 * size * 4
            own = (token * kv_heads + head) * size * 4
            with code.loop(0, sharing) as member:
                query = queries + own * sharing + member * size * 4
                code.store(query, _rotated(query, angles, size, pairing))
            slot = code.load(slots + token * 8, I64)
            sheet, place = pages.keys(cache, slot // pages.page_tokens, kv_heads, head), slot % pages.page_tokens
            key = pages.narrowed(_rotated(keys + own, angles, size, pairing), sheet, place)
            for index in range(size):
                code.store(sheet + place * item_bytes + index * pages.page_tokens * item_bytes, key.lane(index))
            value = pages.narrowed(code.load(values + own, F32, size), sheet + pages.sheet_bytes, place)
            code.store(sheet + pages.sheet_bytes + place * size * item_bytes, value)


def attend(instructions: InstructionSet, queries: Tensor, cache: Tensor, batch: Batch, scores: Scores) -> Tensor:
    queries, sinks = queries.contiguous(), scores.sinks
    kv_heads, head_size = cache.shape[1], head_size_of(cache)
    out, sharing = torch.empty_like(queries), queries.shape[1] // (kv_heads * head_size)
    # A job is one sequence and KV head, whose pages then stay in the cache. With few heads, several jobs share one.
    most_queries = max(span.tokens for span in batch.spans) * sharing
    step = _TILES[2] if most_queries > 4 * _TILES[1] else _TILES[1]
    shares = min(-(-most_queries // step), -(-8 * torch.get_num_threads() // kv_heads))
    kernel = compiled(_attend, instructions, _Pages.of(cache), scores.softcap is not None, sinks is not None)
    sizes = len(batch.spans), batch.pages.shape[1], kv_heads, sharing, shares, step
    seen = scores.window or 2**40, scores.ahead
    kernel(True, queries, out, cache, batch.span_table, batch.pages, sinks, *sizes, *seen, scores.scale, scores.softcap)
    return out


def _attend(code: Code, instructions: InstructionSet, pages: _Pages, capped: bool, has_sinks: bool) -> None:
    queries, out, cache, spans, tables, sinks = code.integers(6)
    sequences, table_pages, kv_heads, sharing, shares, step, window, ahead = code.integers(8)
    scale, softcap = code.floats(2)
    with code.jobs(sequences * kv_heads * shares) as (job, _):
        share, head, sequence = job % shares, job // shares % kv_heads, job // shares // kv_heads
        first_token, tokens, position = code.row(spans, sequence, 3)
        table = tables + sequence * table_pages * 8

        def keys_of(page: Value) -> Value:
            return pages.keys(cache, code.load(table + page * 8, I64), kv_heads, head)

        def seen_from(at: Value) -> _Seen:
            return code.max(at - window + 1, 0), code.min(at + ahead, position + tokens - 1)

        # The heads that share these keys are so many more queries.
        count = tokens * sharing
        with code.loop(share * step, count, shares * step) as first:
            left = code.min(count - first, step)
            for smaller, size in pairwise((0, *_TILES)):
                with code.when((left > smaller) & (left <= size)):
                    members = [code.min(first + index, count - 1) for index in range(size)]
                    heads = [((first_token + m // sharing) * kv_heads + head) * sharing + m % sharing for m in members]
                    offsets = [index * pages.head_size * 4 for index in heads]
                    positions = [position + m // sharing for m in members]
                    tile = _Tile(instructions, pages, keys_of, [seen_from(at) for at in positions])
                    if has_sinks:
                        tile.begin_with([code.load(sinks + (head * sharing + m % sharing) * 4, F32) for m in members])
                    tile.attend([queries + at for at in offsets], scale, softcap if capped else None)
                    tile.write([out + at for at in offsets])


class _Tile:
    """A few queries, in order of position. Their softmax is kept running, and rescaled when a larger score comes."""

    def __init__(
        self, instructions: InstructionSet, pages: _Pages, keys_of: Callable[[Value], Value], seen: list[_Seen]
    ) -> None:
        """`keys_of` finds the keys in one of the sequence's pages. `seen` has each query's first and last key."""
        self._pages, self._keys_of, self._seen = pages, keys_of, seen
        self._code = code = seen[0][0].code
        page_tokens, head_size = pages.page_tokens, pages.head_size
        # As many sums as the registers hold, which is also enough to hide the latency of each.
        floats = instructions.lanes * (4 if instructions.lanes == 16 or len(seen) == 1 else 2)
        self._pages_at_once, self._width = floats // page_tokens, math.gcd(floats, head_size)
        self._scores = [code.scratch(_STRETCH_PAGES * page_tokens * 4) for _ in seen]
        self._weighted = [code.scratch(head_size * 4) for _ in seen]
        self._largest = [Variable(code.constant(-1e30, F32)) for _ in seen]
        self._mass = [Variable(code.constant(0, F32)) for _ in seen]
        self._last_page = seen[-1][1] // page_tokens
        for weighted in self._weighted:
            code.store(weighted, code.constant(0, F32, head_size))

    def begin_with(self, sinks: list[Value]) -> None:
        for sink, largest, mass in zip(sinks, self._largest, self._mass, strict=True):
            largest.value, mass.value = sink, self._code.constant(1, F32)

    def attend(self, queries: list[Value], scale: Value, softcap: Value | None) -> None:
        code = self._code
        first_page = self._seen[0][0] // self._pages.page_tokens
        with code.loop(first_page, self._last_page + 1, _STRETCH_PAGES) as start:
            count = code.min(self._last_page + 1 - start, _STRETCH_PAGES)
            with code.loop(0, count, self._pages_at_once) as page:
                self._score(queries, start, page, scale, softcap)
            self._weigh(start, count, [self._exponentiate(query, count) for query in range(len(queries))])

    def write(self, addresses: list[Value]) -> None:
        for address, weighted, mass in zip(addresses, self._weighted, self._mass, strict=True):
            self._code.store(address, self._code.load(weighted, F32, self._pages.head_size) / mass.value)

    def _score(self, queries: list[Value], start: Value, page: Value, scale: Value, softcap: Value | None) -> None:
        code, pages, page_tokens, at_once = self._code, self._pages, self._pages.page_tokens, self._pages_at_once
        sheets = [self._keys_of(code.min(start + page + ahead, self._last_page)) for ahead in range(2 * at_once)]
        sums = [Variable(code.constant(0, F32, at_once * page_tokens)) for _ in queries]
        with code.loop(0, pages.head_size, 2) as pair:
            for index in (pair, pair + 1):
                keys = joined([pages.load(sheet, index * page_tokens, page_tokens) for sheet in sheets[:at_once]])
                for query, total in zip(queries, sums, strict=True):
                    total.value = code.multiply_add(keys, code.load(query + index * 4, F32), total.value)
            swept = pair * page_tokens * pages.dtype.itemsize
            for sheet, following in zip(sheets[:at_once], sheets[at_once:], strict=True):
                code.prefetch(sheet + pages.sheet_bytes + swept)  # These pages' values, and the next ones' keys.
                code.prefetch(following + swept)
        key_at = ((start + page) * page_tokens).to(I32) + code.constant(range(at_once * page_tokens), I32)
        if pages.scaled:
            scale = joined([code.load(pages.scales(sheet), F32, page_tokens) for sheet in sheets[:at_once]]) * scale
        for (first, last), total, scores in zip(self._seen, sums, self._scores, strict=True):
            score = total.value * scale
            if softcap is not None:
                score = softcap - softcap * 2.0 / (exp(score * 2.0 / softcap) + 1.0)
            seen = (key_at >= first.to(I32)) & (key_at <= last.to(I32))
            code.store(scores + page * page_tokens * 4, code.where(seen, score, _MASKED))

    def _exponentiate(self, query: int, count: Value) -> Value:
        """Turns the query's scores into weights. Returns the factor by which those before them shrink."""
        code, lanes = self._code, self._pages.page_tokens
        scores, earlier = self._scores[query], self._largest[query].value
        largest, mass = Variable(earlier.spread(lanes)), Variable(code.constant(0, F32, lanes))
        with code.loop(scores, scores + count * lanes * 4, lanes * 4) as address:
            largest.value = code.max(code.load(address, F32, lanes), largest.value)
        self._largest[query].value = top = largest.value.fold(code.max)
        with code.loop(scores, scores + count * lanes * 4, lanes * 4) as address:
            code.store(address, weights := exp(code.load(address, F32, lanes) - top))
            mass.value += weights
        shrink = exp(earlier - top)
        self._mass[query].value = code.multiply_add(self._mass[query].value, shrink, mass.value.sum())
        return shrink

    def _weigh(self, start: Value, count: Value, shrinks: list[Value]) -> None:
        code, pages, width = self._code, self._pages, self._width
        if pages.scaled:
            with code.loop(0, count) as page:
                sheet = self._keys_of(start + page) + pages.sheet_bytes
                scales = code.load(pages.scales(sheet), F32, pages.page_tokens)
                for address in (scores + page * pages.page_tokens * 4 for scores in self._scores):
                    code.store(address, code.load(address, F32, pages.page_tokens) * scales)
        with code.loop(0, pages.head_size, width) as column:
            cells = [weighted + column * 4 for weighted in self._weighted]
            sums = [Variable(code.load(cell, F32, width) * shrink) for cell, shrink in zip(cells, shrinks, strict=True)]
            with code.loop(0, count) as page:
                sheet = self._keys_of(start + page) + pages.sheet_bytes + column * pages.dtype.itemsize
                for token in range(pages.page_tokens):
                    values = pages.load(sheet, token * pages.head_size, width)
                    for scores, total in zip(self._scores, sums, strict=True):
                        weight = code.load(scores + page * pages.page_tokens * 4 + token * 4, F32)
                        total.value = code.multiply_add(values, weight, total.value)
            for cell, total in zip(cells, sums, strict=True):
                code.store(cell, total.value)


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


def _attend_whole(code: Code, instructions: InstructionSet, size: int, pairing: _Pairing) -> None:
    """Each lane is another query, so nothing is summed across lanes."""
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
            return _rotated(tensor + place(token), table + token * 2 * row, size, pairing)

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
