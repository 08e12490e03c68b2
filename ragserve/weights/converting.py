"""Weights quantised or rearranged here: a cached file of GGUF blocks for each checkpoint and form.

The types that index a codebook, IQ1 to IQ3, and the ternary ones, are recoded in layouts that the kernels read. Each of
their weights is the block's scale, times its group's odd number, times one of a few integers. So a short table holds
them all, in more bits, and only the block's scale is rounded again.
"""

import hashlib
import os
import shutil
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt
import torch
from filelock import FileLock

from ragserve.errors import ModelError
from ragserve.records import Progress
from ragserve.units import format_size, round_up
from ragserve.weights import formats
from ragserve.weights.formats import Q8_0, RECODED, Field, Format, Matrix
from ragserve.weights.stored import StoredTensor, TensorSpec, WeightFile, read_cached

_VERSION = 2
_WEIGHTS_AT_ONCE, _RECODING_THREADS = 2**18, 4  # Larger pieces take fresh pages from the system each time.
_ALIGNMENT = 32


@dataclass(frozen=True, kw_only=True)
class Scattered(StoredTensor):
    """Rows `first_row::step` of `whole`, or its columns if it is `transposed`, which no kernel can read in place.

    With `exponents`, `whole` is MXFP4's codes as safetensors packs them: two neighbours to a byte.
    """

    whole: StoredTensor
    first_row: int = 0
    step: int = 1
    transposed: bool = False
    exponents: StoredTensor | None = None


Wanted = Mapping[str, tuple[StoredTensor, Format]]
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
    "IQ1_S": _Recoding(formats.IQ1_TABLE, 1 / 8, range(284, 400, 16), 3),
    "IQ1_M": _Recoding(formats.IQ1_TABLE, 1 / 8, _IQ1_M_GROUPS, 3, _IQ1_M_SCALE),
    "IQ2_XXS": _Recoding(formats.IQ2_TABLE, 1 / 8, range(76, 528, 64)),
    "IQ2_XS": _Recoding(formats.IQ2_TABLE, 1 / 8, range(528, 592, 4)),
    "IQ2_S": _Recoding(formats.IQ2_TABLE, 1 / 8, range(592, 656, 4)),
    "IQ3_XXS": _Recoding(formats.IQ3_XXS_TABLE, 1 / 2, range(556, 784, 32)),
    "IQ3_S": _Recoding(formats.IQ3_S_TABLE, 1, range(848, 880, 4)),
    "TQ1_0": _Recoding(formats.IQ1_TABLE, 1, [0], 0, range(416, 432)),
    "TQ2_0": _Recoding(formats.IQ1_TABLE, 1, [0], 0, range(512, 528)),
}


def runnable(format: Format) -> Format:
    """The format in which such weights are multiplied."""
    if format.name in _RECODINGS:
        return _RECODINGS[format.name].format
    return format if format.layout or format.dtype else Q8_0


def converted(matrices: Wanted, folder: Path, progress: Progress) -> dict[str, StoredTensor]:
    """Each matrix in the format asked for. The file needs no header, since its name covers all that it holds."""
    identity = repr((_VERSION, list(matrices.items())))
    path = folder / f"{hashlib.sha256(identity.encode()).hexdigest()[:24]}.blocks"
    offsets, size_bytes = {}, 0
    for name, (matrix, format) in matrices.items():
        offsets[name] = round_up(size_bytes, _ALIGNMENT)
        size_bytes = offsets[name] + TensorSpec(format, matrix.shape).size_bytes
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with FileLock(path.with_suffix(".lock")):
            if not path.exists() or path.stat().st_size != size_bytes:
                if size_bytes > shutil.disk_usage(folder).free:
                    raise OSError(0, f"they need {format_size(size_bytes)}, which is more than is free")
                _write(path, matrices, offsets, progress)
        file = WeightFile.of(path, path.stat())
    except OSError as error:
        raise ModelError(
            f"cannot write converted weights in {folder}: {error.strerror}; point XDG_CACHE_HOME at another disk"
        ) from error
    return {
        name: StoredTensor(format, matrix.shape, file=file, offset=offsets[name])
        for name, (matrix, format) in matrices.items()
    }


def _write(path: Path, matrices: Wanted, offsets: Mapping[str, int], progress: Progress) -> None:
    partial = path.with_suffix(".partial")  # Under the lock, so the next conversion overwrites a killed one's.

    def write(name: str) -> None:
        with partial.open("r+b") as stream:
            stream.seek(offsets[name])
            stream.writelines(_pieces(*matrices[name]))

    is_numpy = any(format in RECODED for _, format in matrices.values())  # torch spreads its work by itself.
    try:
        with partial.open("wb") as whole, ThreadPoolExecutor(_RECODING_THREADS if is_numpy else 1) as pool:
            try:
                progress("Converting weights", 0, len(matrices))
                for done, _ in enumerate(pool.map(write, matrices), 1):
                    progress("Converting weights", done, len(matrices))
            finally:
                pool.shutdown(cancel_futures=True)
            os.fsync(whole.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def _pieces(stored: StoredTensor, format: Format) -> Iterator[bytes]:
    whole = _gathered(stored) if isinstance(stored, Scattered) else None
    if whole and format == stored.format:
        yield whole.data.numpy().tobytes()
        return
    step = max(1, _WEIGHTS_AT_ONCE // stored.shape[1])
    for start in range(0, stored.shape[0], step):
        if whole:  # Its rows do not lie together.
            yield _rounded(whole.dense(torch.float32, slice(start, start + step)), format)
        elif format in RECODED:
            yield _recoded(read_cached(stored.rows(start, start + step)))
        else:
            yield _rounded(read_cached(stored.rows(start, start + step)).dense(torch.float32), format)


def _rounded(weights: torch.Tensor, format: Format) -> bytes:
    """Q4_0 or Q8_0, as llama.cpp rounds them. The `gguf` package takes six times as long."""
    blocks = weights.reshape(-1, format.block_weights)
    least, most = blocks.amin(1, keepdim=True), blocks.amax(1, keepdim=True)
    largest = torch.where(-least > most, least, most)
    scales = largest.abs() / 127 if format == Q8_0 else largest / -8
    codes = blocks * scales.reciprocal().nan_to_num_(0, 0, 0)
    if format == Q8_0:
        codes = codes.round_().to(torch.int8).view(torch.uint8)
    else:
        low, high = codes.add_(8.5).clamp_(max=15).to(torch.uint8).chunk(2, 1)
        codes = low.add(high, alpha=16)
    return torch.cat([scales.half().view(torch.uint8), codes], 1).numpy().tobytes()


def _gathered(tensor: Scattered) -> Matrix:
    def rows_of(part: StoredTensor) -> torch.Tensor:
        values = read_cached(part).dense(part.format.dtype or torch.float32)
        return (values.T if tensor.transposed else values)[tensor.first_row :: tensor.step]

    rows = rows_of(tensor.whole).contiguous()
    if tensor.exponents is not None:
        packed = rows.view(-1, 16)
        codes = torch.stack([packed & 15, packed >> 4], -1).flatten(1)  # [blocks, 32]
        rows = torch.cat([rows_of(tensor.exponents).reshape(-1, 1), codes[:, :16] | codes[:, 16:] << 4], -1)
    return tensor.matrix(rows.flatten().view(torch.uint8))


def _recoded(matrix: Matrix) -> bytes:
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
