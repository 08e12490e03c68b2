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
from ragserve.weights.formats import Q8_0, RECODED, Format
from ragserve.weights.matrix import Matrix
from ragserve.weights.reader import read_cached
from ragserve.weights.recoding import recoded
from ragserve.weights.stored import StoredTensor, TensorSpec, WeightFile

_VERSION = 2
_WEIGHTS_AT_ONCE, _RECODING_THREADS = 2**18, 4  # Larger pieces take fresh pages from the system each time.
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
    whole = _gathered(stored) if isinstance(stored, Scattered) else read_cached(stored) if stored.transposed else None
    if whole and format == stored.format:
        yield whole.data.numpy().tobytes()
        return
    step = max(1, _WEIGHTS_AT_ONCE // stored.shape[1])
    for start in range(0, stored.shape[0], step):
        if whole:  # Its rows do not lie together.
            yield _rounded(whole.dense(torch.float32, slice(start, start + step)), format)
        elif format in RECODED:
            yield recoded(read_cached(stored.rows(start, start + step)))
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
        return read_cached(part).dense(part.format.dtype or torch.float32, slice(tensor.first_row, None, tensor.step))

    rows = rows_of(tensor.whole).contiguous()
    if tensor.exponents is not None:
        packed = rows.view(-1, 16)
        codes = torch.stack([packed & 15, packed >> 4], -1).flatten(1)  # [blocks, 32]
        rows = torch.cat([rows_of(tensor.exponents).reshape(-1, 1), codes[:, :16] | codes[:, 16:] << 4], -1)
    return tensor.matrix(rows.flatten().view(torch.uint8))
