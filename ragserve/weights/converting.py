"""Weights quantised or rearranged here: a cached file of GGUF blocks for each checkpoint and form."""

import hashlib
import os
import shutil
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import torch
from filelock import FileLock

from ragserve.errors import ModelError
from ragserve.records import Progress
from ragserve.units import format_size, round_up
from ragserve.weights.formats import Format
from ragserve.weights.matrix import Matrix
from ragserve.weights.reader import read_matrix
from ragserve.weights.recoding import recoded
from ragserve.weights.stored import StoredTensor, TensorSpec, WeightFile

_VERSION = 2
_WEIGHTS_AT_ONCE, _MOST_THREADS = 2**18, 8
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

    try:
        with partial.open("wb") as whole, ThreadPoolExecutor(min(torch.get_num_threads(), _MOST_THREADS)) as pool:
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
    import gguf

    if not whole and stored.transposed:  # Its rows do not lie together.
        whole = read_matrix(stored)
    step, kind = max(1, _WEIGHTS_AT_ONCE // stored.shape[1]), gguf.GGMLQuantizationType
    for start in range(0, stored.shape[0], step):
        if whole:
            weights = whole.dense(torch.float32, slice(start, start + step)).numpy()
        else:
            blocks = read_matrix(stored.rows(start, start + step)).data.numpy()[None]
            weights = gguf.dequantize(blocks, kind(stored.format.gguf_id))
        if format.gguf_id < 0:
            yield recoded(blocks, weights, stored.format).tobytes()
        else:  # As one long row, since the package takes 16 rows at a time.
            yield gguf.quantize(weights.reshape(1, -1), kind(format.gguf_id)).tobytes()


def _gathered(tensor: Scattered) -> Matrix:
    def rows_of(part: StoredTensor) -> torch.Tensor:
        return read_matrix(part).dense(part.format.dtype or torch.float32, slice(tensor.first_row, None, tensor.step))

    rows = rows_of(tensor.whole).contiguous()
    if tensor.exponents is not None:
        packed = rows.view(-1, 16)
        codes = torch.stack([packed & 15, packed >> 4], -1).flatten(1)  # [blocks, 32]
        rows = torch.cat([rows_of(tensor.exponents).reshape(-1, 1), codes[:, :16] | codes[:, 16:] << 4], -1)
    return tensor.matrix(rows.flatten().view(torch.uint8))
