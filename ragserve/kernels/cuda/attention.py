"""Attention on the GPU, which writes and reads KV pages where they lie."""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from ragserve.kernels.cuda.card import Card
from ragserve.kernels.table import Batch, Rotation, Scores, head_size_of

_FEW_TOKENS = 8  # With no more than this to a sequence, the queries alone would not fill the card.
_MOST_SPLITS = 32


@dataclass(frozen=True)
class HeadTiles:
    """`sharing` query heads use each KV head. Triton's tiles are powers of two, so a head is `padded` to one.

    A sheet is one head's keys, or its values, in a page. If it is `scaled`, it ends with each token's scale.
    """

    kv_heads: int
    sharing: int
    size: int
    padded: int
    page_tokens: int
    sheet_values: int
    scaled: bool

    @classmethod
    def of(cls, queries: Tensor, cache: Tensor) -> "HeadTiles":
        (_, kv_heads, _, page_tokens, width), size = cache.shape, head_size_of(cache)
        sharing, padded = queries.shape[1] // (kv_heads * size), max(16, triton.next_power_of_2(size))
        return cls(kv_heads, sharing, size, padded, page_tokens, page_tokens * width, cache.dtype == torch.int8)


@triton.jit
def _scales(sheet, place, heads: tl.constexpr):
    return (sheet + heads.page_tokens * heads.size).to(tl.pointer_type(tl.float32)) + place


@triton.jit
def _narrowed(x, sheet, place, heads: tl.constexpr):
    """One token's keys or values as they are stored. Any scale is written to the sheet."""
    if heads.scaled:
        scale = tl.maximum(tl.max(tl.abs(x)), 1e-30) / 127
        tl.store(_scales(sheet, place, heads), scale)
        x = tl.floor(x / scale + 0.5)
    return x


@triton.jit
def _rotated(head, angles, heads: tl.constexpr, turning: tl.constexpr, interleaved: tl.constexpr):
    at = tl.arange(0, heads.padded)
    x = tl.load(head + at, at < heads.size, 0.0).to(tl.float32)
    if turning > 0:
        partner = at ^ 1 if interleaved else (at + turning // 2) % turning
        cos, sin = tl.load(angles + at, at < heads.size, 0.0), tl.load(angles + heads.size + at, at < heads.size, 0.0)
        x = x * cos + tl.load(head + partner, at < turning, other=0.0).to(tl.float32) * sin
    return x


@triton.jit
def rotate_and_store_kernel(
    queries, keys, values, out, cache, slots, rotations, table, query_stride, key_stride, value_stride,
    heads: tl.constexpr, turning: tl.constexpr, interleaved: tl.constexpr,
):  # fmt: skip
    token, head, at = tl.program_id(0), tl.program_id(1), tl.arange(0, heads.padded)
    angles, present = table + tl.load(rotations + token) * 2 * heads.size, at < heads.size
    for member in range(heads.sharing):
        own = (head * heads.sharing + member) * heads.size
        query = _rotated(queries + token * query_stride + own, angles, heads, turning, interleaved)
        tl.store(out + token * heads.kv_heads * heads.sharing * heads.size + own + at, query, present)
    slot = tl.load(slots + token)
    sheet = cache + (slot // heads.page_tokens * heads.kv_heads + head) * 2 * heads.sheet_values
    place = slot % heads.page_tokens
    key = _rotated(keys + token * key_stride + head * heads.size, angles, heads, turning, interleaved)
    tl.store(sheet + at * heads.page_tokens + place, _narrowed(key, sheet, place, heads), present)
    sheet += heads.sheet_values
    value = tl.load(values + token * value_stride + head * heads.size + at, present, 0.0).to(tl.float32)
    tl.store(sheet + place * heads.size + at, _narrowed(value, sheet, place, heads), present)


def rotate_and_store(
    queries: Tensor, keys: Tensor, values: Tensor, cache: Tensor, batch: Batch, rotation: Rotation | None
) -> Tensor:
    heads, out = HeadTiles.of(queries, cache), torch.empty(queries.shape, dtype=queries.dtype, device=queries.device)
    table, *pairing = (rotation.table, rotation.size, rotation.interleaved) if rotation else (cache, 0, False)
    tensors, strides = (queries, keys, values), (queries.stride(0), keys.stride(0), values.stride(0))
    rotate_and_store_kernel[len(queries), heads.kv_heads](
        *tensors, out, cache, batch.slots, batch.rotations, table, *strides, heads, *pairing, num_warps=1
    )
    return out


@triton.jit(do_not_specialize=["table_pages", "window", "ahead", "splits"])
def attend_kernel(
    queries, out, parts, cache, sinks, spans, tables, table_pages, window, ahead, splits, scale, softcap,
    heads: tl.constexpr, capped: tl.constexpr, tile_queries: tl.constexpr, tile_keys: tl.constexpr,
):  # fmt: skip
    """The heads that share keys are so many more queries. The softmax is kept running over tiles of keys.

    With `parts`, each of `splits` programs takes a stretch of the keys, and leaves its result to be merged.
    """
    first, split = tl.program_id(0) // splits * tile_queries, tl.program_id(0) % splits
    head, sequence = tl.program_id(1), tl.program_id(2)
    count = tl.load(spans + 3 * sequence + 1).to(tl.int32) * heads.sharing
    if first < count:
        first_token = tl.load(spans + 3 * sequence).to(tl.int32)
        position = tl.load(spans + 3 * sequence + 2).to(tl.int32)
        member, at = first + tl.arange(0, tile_queries), tl.arange(0, heads.padded)
        token = tl.minimum(member, count - 1) // heads.sharing
        own = ((first_token + token) * heads.kv_heads + head) * heads.sharing + member % heads.sharing
        query = tl.load(queries + own[:, None] * heads.size + at[None, :], at[None, :] < heads.size, other=0.0)
        query_at = (position + token)[:, None]

        last = position + (tl.minimum(first + tile_queries + ahead * heads.sharing, count) - 1) // heads.sharing
        seen_to = tl.minimum(query_at + ahead, last)
        begin, end = tl.maximum(position + first // heads.sharing - window + 1, 0) // tile_keys, last // tile_keys + 1
        stretch = (end - begin + splits - 1) // splits
        largest, mass = tl.full((tile_queries,), -1e30, tl.float32), tl.zeros((tile_queries,), tl.float32)
        if sinks is not None:  # The first stretch takes the sink's share.
            largest = tl.load(sinks + head * heads.sharing + member % heads.sharing)
            mass += (split == 0).to(tl.float32)
        weighted = tl.zeros(query.shape, tl.float32)
        for tile in range(begin + split * stretch, tl.minimum(begin + (split + 1) * stretch, end)):
            key_at = tile * tile_keys + tl.arange(0, tile_keys)
            page = tl.load(
                tables + sequence * table_pages + tl.minimum(key_at // heads.page_tokens, last // heads.page_tokens)
            )
            sheet = cache + (page * heads.kv_heads + head) * (2 * heads.sheet_values)
            place = key_at % heads.page_tokens
            keys = tl.load((sheet + place)[None, :] + at[:, None] * heads.page_tokens, at[:, None] < heads.size, 0)
            scores = tl.dot(query, keys.to(query.dtype), input_precision="ieee") * scale
            if heads.scaled:
                scores *= tl.load(_scales(sheet, place, heads))[None, :]
            if capped:
                scores = softcap - 2 * softcap / (tl.exp(tl.minimum(2 * scores / softcap, 80.0)) + 1)
            scores = tl.where((key_at[None, :] <= seen_to) & (key_at[None, :] > query_at - window), scores, -3e38)
            top = tl.maximum(largest, tl.max(scores, 1))
            weights, shrink = tl.exp(scores - top[:, None]), tl.exp(largest - top)
            largest, mass, sheet = top, mass * shrink + tl.sum(weights, 1), sheet + heads.sheet_values
            values = tl.load((sheet + place * heads.size)[:, None] + at[None, :], at[None, :] < heads.size, 0)
            if heads.scaled:
                values = values * tl.load(_scales(sheet, place, heads))[:, None]
            values = values.to(query.dtype)
            weighted = tl.dot(weights.to(query.dtype), values, weighted * shrink[:, None], input_precision="ieee")

        present = (member[:, None] < count) & (at[None, :] < heads.size)
        if parts is None:
            tl.store(out + own[:, None] * heads.size + at[None, :], weighted / mass[:, None], present)
        else:
            part = parts + (own * splits + split) * (heads.size + 4)
            tl.store(part[:, None] + at[None, :], weighted, present)
            tl.store(part + heads.size, largest, member < count)
            tl.store(part + heads.size + 1, mass, member < count)


@triton.jit(do_not_specialize=["splits"])
def merge_kernel(parts, out, splits, heads: tl.constexpr, most_splits: tl.constexpr):
    own, split, at = tl.program_id(0), tl.arange(0, most_splits), tl.arange(0, heads.padded)
    part, made = parts + (own * splits + split) * (heads.size + 4), split < splits
    largest, mass = tl.load(part + heads.size, made, -1e30), tl.load(part + heads.size + 1, made, 0.0)
    weighted = tl.load(part[:, None] + at[None, :], made[:, None] & (at[None, :] < heads.size), 0.0)
    share = tl.exp(largest - tl.max(largest))
    tl.store(out + own * heads.size + at, tl.sum(weighted * share[:, None], 0) / tl.sum(mass * share), at < heads.size)


def attend(card: Card, queries: Tensor, cache: Tensor, batch: Batch, scores: Scores) -> Tensor:
    """The launch follows from the numbers of tokens and sequences and the width of the page table, and nothing else."""
    queries, heads, sequences = queries.contiguous(), HeadTiles.of(queries, cache), len(batch.spans)
    out, most = torch.empty_like(queries), (len(queries) - sequences + 1) * heads.sharing
    # Wide heads take smaller tiles, to fit in registers and shared memory.
    side = max(16, min(64, 2**13 // heads.padded)) if card.has_tensor_cores(queries.dtype) else 16
    tile_queries, splits, parts = side, 1, None
    tile_keys = min(side, 32) if heads.scaled else side  # Widening 8-bit pages takes registers too.
    if len(queries) <= _FEW_TOKENS * sequences:
        tile_queries, key_tiles = 16, -(-batch.pages.shape[1] * heads.page_tokens // tile_keys)
        programs = -(-len(queries) * heads.sharing // 16) * heads.kv_heads
        splits = max(1, min(card.programs // max(programs, sequences * heads.kv_heads), key_tiles, _MOST_SPLITS))
    if splits > 1:
        parts = queries.new_empty(queries.numel() // heads.size, splits, heads.size + 4, dtype=torch.float32)
    attend_kernel[-(-most // tile_queries) * splits, heads.kv_heads, sequences](
        *(queries, out, parts, cache, scores.sinks, batch.span_table, batch.pages, batch.pages.stride(0)),
        *(scores.window or 2**30, scores.ahead, splits, scores.scale, scores.softcap or 0.0),
        *(heads, scores.softcap is not None, tile_queries, tile_keys),
        num_warps=4 if heads.padded <= 128 and card.has_tensor_cores(queries.dtype) else 8,
        maxnreg=255,  # Left to itself, the assembler spills a little to fit one more program.
        num_stages=2 if heads.padded <= 256 and card.has_tensor_cores(queries.dtype) else 1,
    )
    if parts is not None:
        merge_kernel[(len(parts),)](parts, out, splits, heads, _MOST_SPLITS)
    return out
