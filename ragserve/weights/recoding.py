"""Rewrites the types that index a codebook, IQ1 to IQ3, and the ternary ones, in layouts that the kernels read.

Each of their weights is the block's scale, times its group's odd number, times one of a few integers. So a short table
holds them all, in more bits, and only the block's scale is rounded again.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt
import torch

from ragserve.weights.formats import IQ1_TABLE, IQ2_TABLE, IQ3_S_TABLE, IQ3_XXS_TABLE, Q8_0, Field, Format
from ragserve.weights.matrix import Matrix

Bytes = npt.NDArray[np.uint8]


class _Recoding(NamedTuple):
    """`groups` has the first bit of each group's number n, which stands for 2n + 1. `unit` multiplies the scale."""

    format: Format
    unit: float
    groups: Sequence[int]
    group_bits: int = 4
    scale_bits: Sequence[int] = range(16)


# Each of IQ1_M's last four words has four groups' numbers, and then a quarter of the scale.
_IQ1_M_GROUPS = [word + bit for word in range(384, 448, 16) for bit in range(0, 12, 3)]
_IQ1_M_SCALE = [word + bit for word in range(384, 448, 16) for bit in range(12, 16)]
_RECODINGS = {
    "IQ1_S": _Recoding(IQ1_TABLE, 1 / 8, range(284, 400, 16), 3),
    "IQ1_M": _Recoding(IQ1_TABLE, 1 / 8, _IQ1_M_GROUPS, 3, _IQ1_M_SCALE),
    "IQ2_XXS": _Recoding(IQ2_TABLE, 1 / 8, range(76, 528, 64)),
    "IQ2_XS": _Recoding(IQ2_TABLE, 1 / 8, range(528, 592, 4)),
    "IQ2_S": _Recoding(IQ2_TABLE, 1 / 8, range(592, 656, 4)),
    "IQ3_XXS": _Recoding(IQ3_XXS_TABLE, 1 / 2, range(556, 784, 32)),
    "IQ3_S": _Recoding(IQ3_S_TABLE, 1, range(848, 880, 4)),
    "TQ1_0": _Recoding(IQ1_TABLE, 1, [0], 0, range(416, 432)),
    "TQ2_0": _Recoding(IQ1_TABLE, 1, [0], 0, range(512, 528)),
}


def runnable(format: Format) -> Format:
    """The format in which such weights are multiplied."""
    if format.name in _RECODINGS:
        return _RECODINGS[format.name].format
    return format if format.layout or format.dtype else Q8_0


def recoded(matrix: Matrix) -> bytes:
    """Its blocks in its `runnable` format."""
    target, unit, groups, group_bits, scale_bits = _RECODINGS[matrix.format.name]
    layout: Any = target.layout
    bits = np.unpackbits(matrix.data.numpy().reshape(-1, matrix.format.block_bytes), 1, bitorder="little")
    scales = np.packbits(bits.take(scale_bits, 1), 1, bitorder="little").view(np.float16) * np.float32(unit)
    places = np.arange(group_bits, dtype=np.uint8)
    odd = 1 + 2 * (bits[:, np.add.outer(groups, places)] << places).sum(-1, np.uint8)
    odd = odd.repeat(target.block_weights // layout.group_weights // len(groups), 1)
    weights = matrix.dense(torch.float32).numpy().reshape(*odd.shape, -1)
    integers = weights / np.where(scales == 0, 1, scales * odd)[..., None]
    code_of = np.zeros(256, np.uint8)
    code_of[np.array(layout.codes.table[::-1])] = range(15, -1, -1)
    blocks = np.zeros((len(bits), target.block_bytes), np.uint8)
    blocks[:, layout.scale_at : layout.scale_at + 2] = scales.astype(np.float16).view(np.uint8)
    _store(blocks, layout.group_scales, odd + layout.group_scales.zero)
    _store(blocks, layout.codes, code_of.take(np.rint(integers).astype(np.int8).view(np.uint8)).reshape(len(bits), -1))
    return blocks.tobytes()


def _store(blocks: Bytes, field: Field, numbers: Bytes) -> None:
    for bits in filter(None, (field.low, field.high)):
        for first in range(0, numbers.shape[1], bits.run):
            byte, shift = bits.place(first)
            blocks[:, byte : byte + bits.run] |= (numbers[:, first : first + bits.run] & 2**bits.width - 1) << shift
        numbers = numbers >> np.uint8(bits.width)
