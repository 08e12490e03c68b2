"""Reads stored tensors into host memory, past the page cache where the file system allows."""

import errno
import io
import os
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from ragserve.errors import ModelError
from ragserve.memory.buffers import HostBuffer, map_pages
from ragserve.units import round_up
from ragserve.weights.matrix import Matrix
from ragserve.weights.stored import Extent, StoredTensor, WeightFile

SECTOR = 4096
"""A direct read's file offset, length and address are all multiples of this."""
ALIGNMENT = 4
"""Enough for the widest number in any format."""


def room_for(size_bytes: int) -> int:
    """The bytes that a tensor of this size may need, since it is read with the rest of its first and last sectors."""
    return round_up(size_bytes, SECTOR) + SECTOR


def read_into(buffer: HostBuffer, extent: Extent, alignment: int = ALIGNMENT) -> HostBuffer:
    """Reads `extent` into a sector-aligned buffer of `room_for` its size, and returns the part that holds it."""
    skew, size = extent.offset % SECTOR, extent.size_bytes
    sectors = buffer[: round_up(skew + size, SECTOR)]
    with _explained(extent.file):
        try:
            _read(extent.file, extent.offset - skew, sectors, getattr(os, "O_DIRECT", 0))
        except OSError as error:
            if error.errno not in (errno.EINVAL, errno.EOPNOTSUPP):
                raise
            _read(extent.file, extent.offset - skew, sectors, 0)
    if skew % alignment:  # Older safetensors files do not pad their header.
        sectors.data[:size] = sectors.data[skew : skew + size]
        skew = 0
    return sectors[skew : skew + size]


def read_matrix(tensor: StoredTensor) -> Matrix:
    return tensor.matrix(torch.from_numpy(read_into(map_pages(room_for(tensor.size_bytes)), tensor.extent)))


def read_cached(tensor: StoredTensor) -> Matrix:
    """Through the page cache, which reads ahead, and still holds a file that has just been downloaded."""
    data = torch.empty(tensor.size_bytes, dtype=torch.uint8)
    with _explained(tensor.file):
        _read(tensor.file, tensor.offset, data.numpy(), 0)
    return tensor.matrix(data)


def read_rows(tensor: StoredTensor, rows: dict[int, int], target: HostBuffer) -> None:
    """Reads row `rows[i]` of `tensor` into `target[i]`. These reads are small and recur, so they use the page cache."""
    with _explained(tensor.file), _open(tensor.file, 0) as stream:
        for place, row in rows.items():
            stream.seek(tensor.offset + row * target.shape[1])
            stream.readinto(target[place].data)


def _read(file: WeightFile, offset: int, target: HostBuffer, flags: int) -> None:
    wanted, done = min(len(target), file.size_bytes - offset), 0
    with _open(file, flags) as stream:
        stream.seek(offset)
        while done < wanted:
            count = stream.readinto(target[done:].data)
            if not count:
                raise OSError(errno.EIO, "the file ends early")
            done += count


@contextmanager
def _open(file: WeightFile, flags: int) -> Iterator[io.FileIO]:
    with io.FileIO(file.path, opener=lambda path, mode: os.open(path, mode | flags)) as stream:
        stat = os.fstat(stream.fileno())
        if (stat.st_size, stat.st_mtime_ns) != (file.size_bytes, file.modified_ns):
            raise OSError(errno.ESTALE, "it has changed since the model was loaded")
        yield stream


@contextmanager
def _explained(file: WeightFile) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ModelError(f"cannot read {file.path}: {error.strerror}; restore the file and start again") from error
