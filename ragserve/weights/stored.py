"""Where a tensor lies on disk, whatever kind of file holds it."""

import math
import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from torch import Tensor

from ragserve.weights.formats import Format
from ragserve.weights.matrix import Matrix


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
    """A matrix's `shape` is (rows, columns), even where it is stored `transposed`."""

    format: Format
    shape: tuple[int, ...]
    transposed: bool = False

    @property
    def size_bytes(self) -> int:
        return self.format.size_bytes(math.prod(self.shape))

    @property
    def row_bytes(self) -> int:
        """Of one row of a matrix, or one member of a stack."""
        return self.size_bytes // self.shape[0]

    def matrix(self, data: Tensor) -> Matrix:
        """`data`, seen as this tensor. A vector is one row."""
        return Matrix(self.format, data, math.prod(self.shape[:-1]), self.shape[-1], self.transposed)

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
