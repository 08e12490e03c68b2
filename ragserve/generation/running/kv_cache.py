"""The pages or slots of one kind of state on each tier, and the moves between them. The generation thread owns it."""

import math
import tempfile
from contextlib import suppress
from itertools import accumulate
from pathlib import Path
from typing import IO

import numpy as np
from torch import Tensor

from ragserve.device.base import Device
from ragserve.generation.scheduling.pages import Move, Place, SpillError, Store
from ragserve.memory.buffers import HostBuffer
from ragserve.models.architecture import StateParts


class KvCache:
    """Pages start as zeros: attention masks what a sequence has not written, but a masked NaN would still spread."""

    def __init__(self, device: Device, parts: StateParts, spill_folder: Path) -> None:
        self.tensors: dict[str, Tensor] = {}
        self.pages = 0
        self._device, self._parts, self._spill_folder = device, parts, spill_folder
        self._part_bytes = [math.prod(shape) * dtype.itemsize for shape, dtype in parts.values()]
        self._bytes = [device.allocate(0).view(0, size_bytes) for size_bytes in self._part_bytes]
        self._ram: dict[int | None, HostBuffer] = {}  # The staging page is under None.
        self._file: IO[bytes] | None = None

    def resize(self, pages: int, ram_pages: int) -> None:
        """Keeps the pages below the new sizes. Only one layer is ever held twice."""
        device, self.tensors, self.pages = self._device, {}, pages
        device.settle()
        self._ram = {place: page for place, page in self._ram.items() if place is None or place < ram_pages}
        for index, size_bytes in enumerate(self._part_bytes):
            if (held := len(self._bytes[index])) != pages:
                resized = device.allocate(pages * size_bytes).view(pages, size_bytes)
                resized[:held].copy_(self._bytes[index][:pages])
                self._bytes[index] = resized
                device.settle()
        for (name, (shape, dtype)), layer in zip(self._parts.items(), self._bytes, strict=True):
            self.tensors[name] = layer.view(dtype).view(pages, *shape)

    def move(self, moves: list[Move]) -> None:
        if not moves or not self._parts:
            return
        device = self._device
        device.kv.wait(device.compute.record())  # For the passes that wrote these pages, or still read them.
        try:
            for move in moves:
                self._move(move.source, move.target)
        except OSError as error:
            raise SpillError(f"cannot spill the KV cache to {self._spill_folder}: {error.strerror}") from error
        finally:
            device.compute.wait(device.kv.record())

    def close(self) -> None:
        self._device.settle()
        self.tensors, self._bytes, self._ram = {}, [], {}
        if self._file is not None:
            with suppress(OSError):
                self._file.close()

    def _move(self, source: Place, target: Place) -> None:
        """Every move passes through one host page: the RAM tier's own if it is either end, or else the staging page."""
        stream = self._device.kv
        in_ram = next((place for store, place in (source, target) if store is Store.RAM), None)
        host = self._host_page(in_ram)
        parts = np.split(host, list(accumulate(self._part_bytes))[:-1])
        if source[0] is Store.DEVICE:
            for part, layer in zip(parts, self._bytes, strict=True):
                stream.download(part, layer[source[1]])
        if Store.DISK in (source[0], target[0]):
            stream.record().synchronize()  # For the copies that fill this host page, or still read it.
            if source[0] is Store.DISK:
                self._seek(source[1]).readinto(host.data)  # type: ignore[attr-defined]
            else:
                self._seek(target[1]).write(host.data)
                self._seek(0)  # Flushes, so that a full disk shows here.
        if target[0] is Store.DEVICE:
            for part, layer in zip(parts, self._bytes, strict=True):
                stream.upload(layer[target[1]], part)

    def _host_page(self, place: int | None) -> HostBuffer:
        if place not in self._ram:
            self._ram[place] = self._device.allocate_host(sum(self._part_bytes), bulk=place is not None)
        return self._ram[place]

    def _seek(self, page: int) -> IO[bytes]:
        if self._file is None:
            # The file has no name, so no one else can open it and the system reclaims it however the process ends.
            self._spill_folder.mkdir(parents=True, exist_ok=True)
            self._file = tempfile.TemporaryFile(dir=self._spill_folder)  # noqa: SIM115
        self._file.seek(page * sum(self._part_bytes))
        return self._file
