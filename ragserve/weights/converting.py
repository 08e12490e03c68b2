"""Weights quantised or rearranged here: a cached file of GGUF blocks for each checkpoint and form."""

import hashlib
import os
import shutil
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import torch
from filelock import FileLock

from ragserve.errors import ModelError
from ragserve.records import Progress
from ragserve.units import format_size, round_up
from ragserve.weights.formats import Format
from ragserve.weights.matrix import Matrix
from ragserve.weights.reader import read_matrix
from ragserve.weights.stored import StoredTensor, TensorSpec, WeightFile

_VERSION = 2
_WEIGHTS_AT_ONCE = 2**19
_ALIGNMENT = 32


@dataclass(frozen=True, kw_only=True)
class Scattered(StoredTensor):
    """Rows `first_row::step` of `whole`, which no kernel can read where they lie.

    With `exponents`, `whole` is MXFP4's codes as safetensors packs them: two neighbours to a byte.
    """

    whole: StoredTensor
    first_row: int = 0
    step: int = 1
    exponents: StoredTensor | None = None


Wanted = Mapping[str, tuple[StoredTensor, Format]]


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
            f"cannot write quantised weights in {folder}: {error.strerror}; point XDG_CACHE_HOME at another disk"
        ) from error
    return {
        name: StoredTensor(format, matrix.shape, file=file, offset=offsets[name])
        for name, (matrix, format) in matrices.items()
    }


def _write(path: Path, matrices: Wanted, offsets: Mapping[str, int], progress: Progress) -> None:
    partial = path.with_suffix(".partial")  # Under the lock, so the next conversion overwrites a killed one's.
    try:
        with partial.open("wb") as stream:
            for done, (name, (matrix, format)) in enumerate(matrices.items()):
                progress("Quantising weights", done, len(matrices))
                stream.seek(offsets[name])
                _convert(matrix, format, stream)
            stream.flush()
            os.fsync(stream.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
    progress("Quantising weights", len(matrices), len(matrices))


def _convert(stored: StoredTensor, format: Format, stream: BinaryIO) -> None:
    import gguf

    whole = None
    if isinstance(stored, Scattered):
        whole = _gathered(stored)
        if format == stored.format:
            stream.write(whole.data.numpy().data)
            return
    elif stored.transposed:  # Its rows do not lie together.
        whole = read_matrix(stored)
    rows, columns = stored.shape
    step = max(1, _WEIGHTS_AT_ONCE // columns)
    for start in range(0, rows, step):
        if whole is None:
            piece = read_matrix(stored.rows(start, start + step)).dense(torch.float32)
        else:
            piece = whole.dense(torch.float32, slice(start, start + step))
        stream.write(gguf.quantize(piece.contiguous().numpy(), gguf.GGMLQuantizationType(format.gguf_id)).tobytes())


def _gathered(tensor: Scattered) -> Matrix:
    def rows_of(part: StoredTensor) -> torch.Tensor:
        return read_matrix(part).dense(part.format.dtype or torch.float32, slice(tensor.first_row, None, tensor.step))

    rows = rows_of(tensor.whole).contiguous()
    if tensor.exponents is not None:
        packed = rows.view(-1, 16)
        codes = torch.stack([packed & 15, packed >> 4], -1).flatten(1)  # [blocks, 32]
        rows = torch.cat([rows_of(tensor.exponents).reshape(-1, 1), codes[:, :16] | codes[:, 16:] << 4], -1)
    return tensor.matrix(rows.flatten().view(torch.uint8))
