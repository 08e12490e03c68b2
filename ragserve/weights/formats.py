"""The formats that weights come in, as data. They are GGUF's types, and every kernel is built from these layouts.

A row of weights is a run of blocks, and a block is one or more groups. In every quantised layout,

    weight = block scale * group scale * code + block offset * group offset

where a layout that lacks a group's scale or offset has 1 in its place.
"""

import math
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor


@dataclass(frozen=True)
class Bits:
    """Where a block keeps `width` bits of each of its numbers.

    Numbers come in runs of `run`, one to a byte. Each run lies `shift_step` bits above the last, and after
    `stacked_runs` of them the bytes move on by `stride`.
    """

    start: int
    width: int
    run: int
    stacked_runs: int
    stride: int
    shift: int
    shift_step: int

    def place(self, index: Any) -> tuple[Any, Any]:
        """The byte and the shift of a number, or of each in a tensor of indices."""
        runs = index // self.run
        byte = self.start + index % self.run + runs // self.stacked_runs * self.stride
        return byte, (self.shift + runs * self.shift_step) % 8


def _packed(start: int, width: int, run: int, shift: int = 0) -> Bits:
    """The usual case: runs fill their bytes from the low bits up, and then take the next bytes."""
    return Bits(start, width, run, 8 // width, run, shift, width)


@dataclass(frozen=True)
class Field:
    """Small integers. `high` holds the bits above `low`'s. A number is what is stored less `zero`, or else that
    entry of `table`, or else, if `signed`, the stored byte in two's complement."""

    low: Bits
    high: Bits | None = None
    zero: int = 0
    table: tuple[int, ...] = ()
    signed: bool = False

    @property
    def unsigned_zero(self) -> int:
        """Kernels raise the numbers by this much, so that none is negative."""
        return -min(self.table) if self.table else 128 if self.signed else self.zero

    @property
    def unsigned_largest(self) -> int:
        if self.table:
            return max(self.table) + self.unsigned_zero
        return 2 ** (self.low.width + (self.high.width if self.high else 0)) - 1


@dataclass(frozen=True)
class Layout:
    """The block's scale and offset are float16, at those bytes. With `exponent_scale` the scale is 2 ** (byte - 128).

    A block's offset is subtracted if it has `group_offsets`, and otherwise added.
    A `mixed` block holds its weights times Hadamard's matrix, which is its own inverse.
    """

    codes: Field
    scale_at: int
    offset_at: int | None = None
    group_weights: int = 32
    group_scales: Field | None = None
    group_offsets: Field | None = None
    exponent_scale: bool = False
    mixed: bool = False


@dataclass(frozen=True)
class Format:
    """A plain format has a `dtype`, and a quantised one a `layout`. With neither, it is converted before use."""

    name: str
    gguf_id: int = field(repr=False)
    block_weights: int = field(repr=False)
    block_bytes: int = field(repr=False)
    layout: Layout | None = field(default=None, repr=False, compare=False)
    dtype: torch.dtype | None = field(default=None, repr=False, compare=False)

    def size_bytes(self, weights: int) -> int:
        return weights // self.block_weights * self.block_bytes


_NONLINEAR = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
_DOUBLED_E2M1 = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)
# Q4_K and Q5_K hold eight scales and eight offsets of six bits in twelve bytes.
_SIX_BIT_SCALES = Field(Bits(4, 4, run=4, stacked_runs=1, stride=8, shift=0, shift_step=0), _packed(4, 2, 4, shift=4))
_SIX_BIT_OFFSETS = Field(Bits(8, 4, run=4, stacked_runs=1, stride=4, shift=0, shift_step=4), _packed(8, 2, 4, shift=4))

F32 = Format("F32", 0, 1, 4, dtype=torch.float32)
F16 = Format("F16", 1, 1, 2, dtype=torch.float16)
BF16 = Format("BF16", 30, 1, 2, dtype=torch.bfloat16)
Q4_0 = Format("Q4_0", 2, 32, 18, Layout(Field(_packed(2, 4, 16), zero=8), scale_at=0))
Q4_1 = Format("Q4_1", 3, 32, 20, Layout(Field(_packed(4, 4, 16)), scale_at=0, offset_at=2))
Q5_0 = Format("Q5_0", 6, 32, 22, Layout(Field(_packed(6, 4, 16), _packed(2, 1, 1), zero=16), scale_at=0))
Q5_1 = Format("Q5_1", 7, 32, 24, Layout(Field(_packed(8, 4, 16), _packed(4, 1, 1)), scale_at=0, offset_at=2))
Q8_0 = Format("Q8_0", 8, 32, 34, Layout(Field(_packed(2, 8, 32), signed=True), scale_at=0))
Q2_K = Format(
    "Q2_K",
    10,
    256,
    84,
    Layout(
        Field(_packed(16, 2, 32)),
        scale_at=80,
        offset_at=82,
        group_weights=16,
        group_scales=Field(_packed(0, 4, 16)),
        group_offsets=Field(_packed(0, 4, 16, shift=4)),
    ),
)
Q3_K = Format(
    "Q3_K",
    11,
    256,
    110,
    Layout(
        Field(_packed(32, 2, 32), _packed(0, 1, 32), zero=4),
        scale_at=108,
        group_weights=16,
        group_scales=Field(_packed(96, 4, 8), _packed(104, 2, 4), zero=32),
    ),
)
Q4_K = Format(
    "Q4_K",
    12,
    256,
    144,
    Layout(Field(_packed(16, 4, 32)), 0, 2, group_scales=_SIX_BIT_SCALES, group_offsets=_SIX_BIT_OFFSETS),
)
Q5_K = Format(
    "Q5_K",
    13,
    256,
    176,
    Layout(
        Field(_packed(48, 4, 32), _packed(16, 1, 32)),
        scale_at=0,
        offset_at=2,
        group_scales=_SIX_BIT_SCALES,
        group_offsets=_SIX_BIT_OFFSETS,
    ),
)
Q6_K = Format(
    "Q6_K",
    14,
    256,
    210,
    Layout(
        Field(_packed(0, 4, 64), _packed(128, 2, 32), zero=32),
        scale_at=208,
        group_weights=16,
        group_scales=Field(_packed(192, 8, 16), signed=True),
    ),
)
IQ4_NL = Format("IQ4_NL", 20, 32, 18, Layout(Field(_packed(2, 4, 16), table=_NONLINEAR), scale_at=0))
IQ4_XS = Format(
    "IQ4_XS",
    23,
    256,
    136,
    Layout(
        Field(_packed(8, 4, 16), table=_NONLINEAR),
        scale_at=0,
        group_scales=Field(_packed(4, 4, 1), _packed(2, 2, 1), zero=32),
    ),
)
MXFP4 = Format("MXFP4", 39, 32, 17, Layout(Field(_packed(1, 4, 16), table=_DOUBLED_E2M1), 0, exponent_scale=True))

Q8_MIXED = Format(
    "Q8_MIXED", -2, 128, 130, Layout(Field(_packed(2, 8, 128), signed=True), 0, group_weights=128, mixed=True)
)
"""Ours, for encoders on a CPU. Inputs are mixed as well before they are rounded, which spreads an outlier over its
block. So one scale serves four times as many values as in Q8_0, and products are both quicker and more accurate."""


def _with_table(name: str, like: Format, sizes: tuple[int, ...]) -> Format:
    """Ours, for `converting.py`: the same blocks, with codes that stand for these sizes and their negatives."""
    layout: Any = like.layout
    codes = replace(layout.codes, zero=0, table=(*sizes, *(-size for size in sizes)) * (8 // len(sizes)))
    return replace(like, name=name, gguf_id=-2, layout=replace(layout, codes=codes))


IQ1_TABLE = _with_table("IQ1_TABLE", Q3_K, (0, 1, 7, 9))
IQ2_TABLE = _with_table("IQ2_TABLE", Q3_K, (0, 8, 25, 43))
IQ3_XXS_TABLE = _with_table("IQ3_XXS_TABLE", IQ4_XS, (2, 6, 10, 14, 18, 22, 26, 31))
IQ3_S_TABLE = _with_table("IQ3_S_TABLE", IQ4_XS, (1, 3, 5, 7, 9, 11, 13, 15))

PLAIN = (F32, F16, BF16)
QUANTIZED = (Q8_0, Q4_0, Q4_1, Q5_0, Q5_1, Q2_K, Q3_K, Q4_K, Q5_K, Q6_K, IQ4_NL, IQ4_XS, MXFP4)
RECODED = (IQ1_TABLE, IQ2_TABLE, IQ3_XXS_TABLE, IQ3_S_TABLE)
FORMATS = PLAIN + QUANTIZED
_BY_GGUF_ID = {format.gguf_id: format for format in FORMATS}


def gguf_format(gguf_id: int) -> Format | None:
    """None for a type that neither ragserve nor the `gguf` package can dequantise."""
    if gguf_id not in _BY_GGUF_ID:
        import gguf
        import numpy as np

        try:
            kind = gguf.GGMLQuantizationType(gguf_id)
            block_weights, block_bytes = gguf.GGML_QUANT_SIZES[kind]
            gguf.dequantize(np.zeros((1, block_bytes), np.uint8), kind)
        except (ValueError, NotImplementedError):
            return None
        _BY_GGUF_ID[gguf_id] = Format(kind.name, gguf_id, block_weights, block_bytes)
    return _BY_GGUF_ID[gguf_id]


@dataclass(frozen=True)
class Matrix:
    """A weight matrix in memory. `data` is the bytes of its rows."""

    format: Format
    data: Tensor
    rows: int
    columns: int

    def dense(self, dtype: torch.dtype, rows: slice = slice(None)) -> Tensor:
        """Those rows as plain numbers, [rows, columns]. This is every kernel's oracle."""
        stored = self.data.view(self.rows, -1)[rows]
        if self.format.dtype is not None:
            return stored.view(self.format.dtype).to(dtype)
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
