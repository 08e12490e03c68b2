"""A block is the unit of placement: one layer's matrices, or one slice of the output head or embedding table."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from ragserve.device.base import Stream
from ragserve.memory.buffers import HostBuffer
from ragserve.weights.formats import Matrix
from ragserve.weights.stored import ALIGNMENT, Extent, StoredTensor, read_into, room_for


@dataclass(frozen=True, eq=False)
class Block:
    """In memory, a block is a list of byte ranges, one for each of `matrices`, which have this `alignment`."""

    matrices: Mapping[str, StoredTensor]
    alignment: int = ALIGNMENT

    @cached_property
    def tensors(self) -> list[StoredTensor]:
        return list(self.matrices.values())

    @property
    def size_bytes(self) -> int:
        return sum(room_for(tensor.size_bytes) for tensor in self.tensors)

    def read(self, buffer: HostBuffer) -> list[HostBuffer]:
        """Tensors that lie side by side in a file are read at once: the loader must win a core after each read."""
        parts, start = {}, 0
        for extent, tensors in self._extents:
            data = read_into(buffer[start:], extent, self.alignment)
            parts.update({tensor: data[tensor.offset - extent.offset :][: tensor.size_bytes] for tensor in tensors})
            start += room_for(extent.size_bytes)
        return [parts[tensor] for tensor in self.tensors]

    def upload(self, stream: Stream, buffer: Tensor, parts: list[HostBuffer]) -> list[Tensor]:
        """Each tensor lands on a sector boundary, wherever it lay in its file: fast GPU kernels need alignment."""
        targets, start = [], 0
        for part in parts:
            targets.append(buffer[start : start + len(part)])
            stream.upload(targets[-1], part)
            start += room_for(len(part))
        return targets

    def view(self, parts: Sequence[Tensor] | Sequence[HostBuffer]) -> dict[str, Matrix]:
        return {
            name: tensor.matrix(part if isinstance(part, Tensor) else torch.from_numpy(part))
            for (name, tensor), part in zip(self.matrices.items(), parts, strict=True)
        }

    @cached_property
    def _extents(self) -> list[tuple[Extent, list[StoredTensor]]]:
        """Stretches of the files, each with the tensors in it. None needs more room than its tensors would apart."""
        extents: list[tuple[Extent, list[StoredTensor]]] = []
        for tensor in sorted(self.tensors, key=lambda tensor: (tensor.file.path, tensor.offset)):
            if extents and (last := extents[-1][0]).file == tensor.file:
                distance, members = tensor.offset - last.offset, [*extents[-1][1], tensor]
                joined = replace(last, size_bytes=max(last.size_bytes, distance + tensor.size_bytes))
                room_apart = sum(room_for(member.size_bytes) for member in members)
                if distance % self.alignment == 0 and room_for(joined.size_bytes) <= room_apart:
                    extents[-1] = joined, members
                    continue
            extents.append((tensor.extent, [tensor]))
        return extents
