"""Where a tensor lies on disk, in any kind of file, and reading it: past the page cache where that is allowed."""

import errno
import io
import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import torch
from torch import Tensor

from ragserve.errors import ModelError
from ragserve.memory.buffers import HostBuffer, map_pages
from ragserve.units import round_up
from ragserve.weights.formats import Format, Matrix

SECTOR = 4096
"""A direct read's file offset, length and address are all multiples of this."""
ALIGNMENT = 4
"""Enough for the widest number in any format."""


@dataclass(frozen=True)
class WeightFile:
    """A file as it was when its header was read."""

    path: Path
    size_bytes: int
    modified_ns: int

    @classmethod
    def of(cls, path: Path, stat: os.stat_result) -> Self:
        return cls(path.absolute(), stat.st_size, stat.st_mtime_ns)


@dataclass(frozen=True)
class Extent:
    file: WeightFile
    offset: int
    size_bytes: int


@dataclass(frozen=True)
class TensorSpec:
    format: Format
    shape: tuple[int, ...]

    @property
    def size_bytes(self) -> int:
        return self.format.size_bytes(math.prod(self.shape))

    @property
    def row_bytes(self) -> int:
        """Of one row of a matrix, or one member of a stack."""
        return self.size_bytes // self.shape[0]

    def matrix(self, data: Tensor) -> Matrix:
        """`data`, seen as this tensor. A vector is one row."""
        return Matrix(self.format, data, math.prod(self.shape[:-1]), self.shape[-1])

    def rows(self, start: int, stop: int) -> Self:
        return replace(self, shape=(min(stop, self.shape[0]) - start, *self.shape[1:]))


@dataclass(frozen=True, kw_only=True)
class StoredTensor(TensorSpec):
    file: WeightFile
    offset: int

    @property
    def extent(self) -> Extent:
        return Extent(self.file, self.offset, self.size_bytes)

    def rows(self, start: int, stop: int) -> Self:
        return replace(super().rows(start, stop), offset=self.offset + start * self.row_bytes)

    def member(self, index: int) -> Self:
        """One matrix of a stack."""
        return replace(self, shape=self.shape[1:], offset=self.offset + index * self.row_bytes)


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
