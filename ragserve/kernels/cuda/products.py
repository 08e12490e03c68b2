"""Products and dequantisation on the GPU, straight from GGUF blocks. Matrices with one input share a launch."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from ragserve.kernels.cuda.blocks import dot_runs, form_of, read_runs, read_weights
from ragserve.kernels.cuda.card import Card
from ragserve.weights.formats import Matrix

MOST_FUSED = 3


@dataclass(frozen=True)
class Tile:
    """The part of a product that one program takes in one step."""

    tokens: int
    rows: int
    columns: int
    warps: int


def tile_for(card: Card, tokens: int, columns: int, dtype: torch.dtype) -> Tile:
    """Few tokens wait on memory, and want many programs. Many tokens want each unpacked weight used often."""
    if tokens <= (1 if card.has_tensor_cores(dtype) else 4):
        # Each of 128 threads takes a run of 16 weights in eight rows. Little of the last step may go unused.
        step = next((step for step in (2048, 1024, 512) if -columns % step <= columns // 7), 256)
        return Tile(1, 8 * 128 * 16 // step, step, 4)
    if not card.has_tensor_cores(dtype):
        return Tile(16, 64, 32, 4) if tokens <= 32 else Tile(64, 64, 32, 8)
    return Tile(16, 32, 256, 4) if tokens <= 32 else Tile(64, 64, 64, 4) if tokens <= 192 else Tile(128, 128, 64, 8)


@triton.jit
def one_token(x, data, first_row, rows, columns, form: tl.constexpr, tile: tl.constexpr):
    """The products [tile.rows] of the input at `x`. Until the final sum, no thread needs another's values."""
    runs: tl.constexpr = tile.columns // 16
    thread, row_blocks = tl.arange(0, 128)[None, :], columns // form.block_weights
    row = first_row + tl.arange(0, 8)[:, None] * (128 // runs) + thread // runs
    starts, own = data + tl.minimum(row, rows - 1) * row_blocks * form.block_bytes, thread % runs * 16
    total = tl.zeros((8, 128), tl.float32)
    for start in range(0, columns, tile.columns):
        block = tl.minimum((start + own) // form.block_weights, row_blocks - 1)
        words, scale, offset = read_runs(starts + block * form.block_bytes, own % form.block_weights, form)
        dotted, summed = dot_runs(words, x + start + own, start + own < columns, form)
        total += scale * (dotted - form.zero * summed) + offset * summed
    return tl.sum(tl.reshape(total, (tile.rows, runs)), 1)


@triton.jit
def many_tokens(x, data, first_row, rows, columns, form: tl.constexpr, tile: tl.constexpr):
    """The products [tile.tokens, tile.rows] of the inputs at the addresses `x`."""
    tile_tokens: tl.constexpr = tile.tokens
    tile_rows: tl.constexpr = tile.rows
    tile_columns: tl.constexpr = tile.columns
    row_blocks = columns // form.block_weights
    starts = data + tl.minimum(first_row + tl.arange(0, tile.rows), rows - 1) * row_blocks * form.block_bytes
    total = tl.zeros((tile_tokens, tile_rows), tl.float32)
    for start in range(0, columns, tile.columns):
        column = (start + tl.arange(0, tile.columns))[None, :]
        inputs = tl.load(x[:, None] + column, column < columns, 0.0)
        weights = read_weights(starts, start, row_blocks, form, tile_columns)
        total = tl.dot(inputs, tl.trans(weights.to(inputs.dtype)), total, input_precision="ieee")
    return total


@triton.jit(do_not_specialize=["tokens"])
def product_kernel(
    x, data, data_2, data_3, out, out_2, out_3, rows, rows_2, rows_3, tokens, columns,
    form: tl.constexpr, tile: tl.constexpr,
):  # fmt: skip
    """The grid's second axis runs through the rows of three matrices in turn."""
    first_row = tl.program_id(1) * tile.rows
    # Triton makes a constant of an argument that is 1, and a branch may not assign to a constant.
    rows, rows_2, rows_3 = tl.cast(rows, tl.int32), tl.cast(rows_2, tl.int32), tl.cast(rows_3, tl.int32)
    if first_row >= rows:
        first_row, data, out, rows = first_row - tl.cdiv(rows, tile.rows) * tile.rows, data_2, out_2, rows_2
    if first_row >= rows:
        first_row, data, out, rows = first_row - tl.cdiv(rows, tile.rows) * tile.rows, data_3, out_3, rows_3
    row = first_row + tl.arange(0, tile.rows)
    if tile.tokens == 1:
        total = one_token(x + tl.program_id(0) * columns, data, first_row, rows, columns, form, tile)
        tl.store(out + tl.program_id(0) * rows + row, total, row < rows)
    else:
        token = tl.program_id(0) * tile.tokens + tl.arange(0, tile.tokens)
        total = many_tokens(x + tl.minimum(token, tokens - 1) * columns, data, first_row, rows, columns, form, tile)
        tl.store(out + token[:, None] * rows + row[None, :], total, (token[:, None] < tokens) & (row[None, :] < rows))


def products(card: Card, x: Tensor, matrices: Sequence[Matrix]) -> list[Tensor]:
    """Of up to `MOST_FUSED` matrices in one format."""
    x, (tokens, columns), unused = x.contiguous(), x.shape, MOST_FUSED - len(matrices)
    data, rows = [matrix.data for matrix in matrices], [matrix.rows for matrix in matrices]
    outs, tile = [x.new_empty(tokens, count) for count in rows], tile_for(card, tokens, columns, x.dtype)
    product_kernel[-(-tokens // tile.tokens), sum(-(-count // tile.rows) for count in rows)](
        *(x, *data, *data[:1] * unused, *outs, *outs[:1] * unused, *rows, *rows[:1] * unused),
        *(tokens, columns, form_of(matrices[0].format), tile),
        num_warps=tile.warps,
        num_stages=2 if card.has_tensor_cores(x.dtype) else 1,
    )
    return outs


@triton.jit(do_not_specialize=["rows"])
def dequantize_kernel(data, out, rows, columns, form: tl.constexpr):
    row, start, row_blocks = (
        tl.program_id(0) * 8 + tl.arange(0, 8),
        tl.program_id(1) * 256,
        columns // form.block_weights,
    )
    weights = read_weights(
        data + tl.minimum(row, rows - 1) * row_blocks * form.block_bytes, start, row_blocks, form, 256
    )
    row, column = row[:, None], (start + tl.arange(0, 256))[None, :]
    tl.store(out + row * columns + column, weights, (row < rows) & (column < columns))


def dequantize(matrix: Matrix, dtype: torch.dtype) -> Tensor:
    rows, columns = matrix.rows, matrix.columns
    out = matrix.data.new_empty(rows, columns, dtype=dtype)
    dequantize_kernel[-(-rows // 8), -(-columns // 256)](matrix.data, out, rows, columns, form_of(matrix.format))
    return out
