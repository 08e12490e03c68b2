"""A weight matrix in memory, in its stored format, and its plain dequantisation: every kernel's oracle."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from ragserve.weights.formats import F32, Q8_MIXED, Bits, Field, Format, Layout


@dataclass(frozen=True)
class Matrix:
    """`data` is the bytes of `rows` rows, or of `columns` rows when `transposed`, as GPT-2's safetensors have it."""

    format: Format
    data: Tensor
    rows: int
    columns: int
    transposed: bool = False

    def dense(self, dtype: torch.dtype, rows: slice = slice(None)) -> Tensor:
        """Those rows as plain numbers, [rows, columns]."""
        if self.format.dtype is not None:
            values = self.data.view(self.format.dtype)
            return (values.view(self.columns, -1).T if self.transposed else values.view(self.rows, -1))[rows].to(dtype)
        stored = self.data.view(self.rows, -1)[rows]
        if self.format.layout is None:  # Only while it is converted.
            import gguf

            weights = gguf.dequantize(stored.numpy(), gguf.GGMLQuantizationType(self.format.gguf_id))
            return torch.from_numpy(weights).to(dtype)
        blocks = stored.view(-1, self.format.block_bytes)
        return _dequantized(blocks, self.format.layout, self.format.block_weights).view(-1, self.columns).to(dtype)


def _dequantized(blocks: Tensor, layout: Layout, block_weights: int) -> Tensor:
    groups = block_weights // layout.group_weights
    if layout.exponent_scale:
        scale = torch.exp2(blocks[:, layout.scale_at, None].float() - 128)
    else:
        scale = _float16(blocks, layout.scale_at)
    if layout.group_scales:
        scale = scale * _numbers(blocks, layout.group_scales, groups)
    codes = _numbers(blocks, layout.codes, block_weights)
    weights = codes.view(len(blocks), groups, -1).mul_(scale[..., None])  # [blocks, groups, weights]
    if layout.offset_at is not None:
        offset = _float16(blocks, layout.offset_at)
        if layout.group_offsets:
            offset = -offset * _numbers(blocks, layout.group_offsets, groups)
        weights += offset[..., None]
    return mixed(weights) if layout.mixed else weights


def mixed(blocks: Tensor) -> Tensor:
    """Each block, the last dimension, times Hadamard's matrix with rows of unit length."""
    hadamard = blocks.new_ones(1, 1)
    while len(hadamard) < blocks.shape[-1]:
        hadamard = torch.cat([torch.cat([hadamard, sign * hadamard], 1) for sign in (1, -1)])
    return blocks @ (hadamard / math.sqrt(len(hadamard)))


def in_8_bits(weights: Tensor) -> Matrix:
    """Float32 [rows, columns] as Q8_MIXED, unless its rows are not whole blocks."""
    rows, columns = weights.shape
    if columns % Q8_MIXED.block_weights:
        return Matrix(F32, weights.clone().flatten().view(torch.uint8), rows, columns)
    blocks = mixed(weights.view(-1, Q8_MIXED.block_weights))
    scales = (blocks.abs().amax(1, keepdim=True) / 127).clamp_(min=2.0**-14).half()
    codes = blocks.div_(scales).round_().to(torch.int8)
    return Matrix(Q8_MIXED, torch.cat([scales.view(torch.uint8), codes.view(torch.uint8)], 1).flatten(), rows, columns)


def _float16(blocks: Tensor, at: int) -> Tensor:
    return blocks[:, at : at + 2].view(torch.float16).float()


def _numbers(blocks: Tensor, field: Field, count: int) -> Tensor:
    """The field's first `count` numbers in each block, as float32."""

    def read(bits: Bits) -> Tensor:
        byte, shift = bits.place(torch.arange(count, device=blocks.device))
        return blocks.index_select(1, byte).bitwise_right_shift_(shift.to(torch.uint8)).bitwise_and_(2**bits.width - 1)

    stored = read(field.low)
    if field.high:
        stored |= read(field.high) << field.low.width
    if field.table:
        table = torch.stack([torch.full((), float(value), device=blocks.device) for value in field.table])
        return table.index_select(0, stored.flatten().int()).view(stored.shape)
    return (stored.view(torch.int8) if field.signed else stored).float().sub_(field.zero)
