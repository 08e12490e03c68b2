"""Keeps each block on its tier, and brings the streamed ones to the device in time. The generation thread owns it.

    disk ──reader ring──► host slots ──uploader ring──► device slots ──► compute
                          RAM tier   ─┘

Where the device computes in host memory there is no uploader, and compute reads the host slots. Four rules order
the work, each marked where it is kept:

1. Compute waits for a slot's upload before reading it.
2. An upload waits for the last compute that read its slot.
3. The host waits for a staging buffer's upload before refilling it.
4. Slots come from a free queue.
"""

import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import cycle
from queue import SimpleQueue
from typing import Any, Generic, TypeVar

import numpy as np
from torch import Tensor

from ragserve.device.base import Device, Event
from ragserve.errors import CancelledError
from ragserve.memory.buffers import HostBuffer
from ragserve.placement.layout import Placement, Tier
from ragserve.prefetch.blocks import Block
from ragserve.records import Progress, no_progress
from ragserve.threads import Worker
from ragserve.weights.formats import Matrix
from ragserve.weights.stored import read_rows

Buffer = TypeVar("Buffer")


@dataclass(eq=False)
class Slot(Generic[Buffer]):
    """`last_use` follows the latest work queued on the buffer. Whoever touches the buffer next waits for it."""

    buffer: Buffer
    last_use: Event
    block: Block | None = None
    parts: list[Buffer] = field(default_factory=list)


class Ring(Generic[Buffer]):
    """Its loader fills slots with `blocks` in turn, starting over at the end, so that loading runs on across passes.

    A slot belongs to the loader while it is filled, and to the one consumer from `take` until `release`.
    """

    def __init__(
        self, slots: Sequence[Slot[Buffer]], blocks: Sequence[Block], fill: Callable[[Block, Slot[Buffer]], None]
    ) -> None:
        self._free, self._blocks, self._fill = deque(slots), cycle(blocks), fill
        self._filled: SimpleQueue[Slot[Buffer] | BaseException] = SimpleQueue()
        self._loader = Worker("loader", self._load, self._filled.put)

    def take(self) -> Slot[Buffer]:
        """The slot that holds the next block. Raises what stopped the loader, if something did."""
        slot = self._filled.get()
        if isinstance(slot, BaseException):
            self._filled.put(slot)
            raise slot
        return slot

    def release(self, slot: Slot[Buffer], last_use: Event) -> None:
        slot.last_use = last_use
        self._free.append(slot)
        self._loader.wake()

    def stop(self) -> None:
        self._loader.stop()
        del self._loader  # It refers back to this ring, and the cycle would keep the slots' memory after a shed.

    def _load(self) -> bool:
        if self._free:  # Rule 4: only a released slot is free, whatever the block's number.
            slot = self._free.popleft()
            slot.block = next(self._blocks)
            self._fill(slot.block, slot)
            self._filled.put(slot)
        return bool(self._free)


class WeightStreamer:
    """`blocks` are loaded ahead in the order given. `table` slices the embeddings, and may share blocks with them."""

    def __init__(self, device: Device, blocks: Mapping[str, Block], table: Sequence[Block]) -> None:
        self.stall_s = 0.0
        self.interrupted = False  # Any thread may set it, to abandon the pass under way.
        self._device, self._by_key, self._blocks, self._table = device, blocks, list(blocks.values()), table
        self._own_memory = device.memory() is not None
        self._slot_bytes = max(block.size_bytes for block in self._blocks)
        self._in_ram: dict[Block, list[HostBuffer]] = {}
        self._resident: dict[Block, dict[str, Matrix]] = {}
        self._left_in_ram: dict[Block, dict[str, Matrix]] = {}
        self._host_slots: list[Slot[HostBuffer]] = []
        self._device_slots: list[Slot[Tensor]] = []
        self._rings: list[Ring[Any]] = []  # The reader, then the uploader. Compute takes from the last.

    @contextmanager
    def acquire(self, key: str) -> Iterator[Mapping[str, Matrix]]:
        """A block's matrices, for compute that is queued before the context ends. Hold one block at a time."""
        self._stop_if_interrupted()
        block, compute = self._by_key[key], self._device.compute
        if matrices := self._resident.get(block) or self._left_in_ram.get(block):
            yield matrices
            return
        ring, started = self._rings[-1], time.perf_counter()
        while (slot := ring.take()).block is not block:  # The loaders guessed wrong. They come round to every block.
            ring.release(slot, slot.last_use)
        self.stall_s += time.perf_counter() - started
        compute.wait(slot.last_use)  # Rule 1.
        try:
            yield block.view(slot.parts)
        finally:
            ring.release(slot, compute.record())

    def is_resident(self, key: str) -> bool:
        return self._by_key[key] in self._resident

    def is_left_in_ram(self, key: str) -> bool:
        return self._by_key[key] in self._left_in_ram

    def leave_in_ram(self, numbers: Iterable[int]) -> None:
        """Between passes, names the blocks in RAM that the host will compute. They are lent where they lie."""
        blocks = {self._blocks[number] for number in numbers}
        if blocks != self._left_in_ram.keys():
            self._stop_loaders()
            self._left_in_ram = {block: block.view(self._in_ram[block]) for block in blocks}
            self._start_loaders()

    def look_up(self, tokens: Sequence[int], rows: HostBuffer) -> None:
        """Copies the tokens' embeddings, as stored, into `rows`."""
        self._stop_if_interrupted()  # A pass that is replayed may acquire nothing.
        slices, offsets = np.divmod(tokens, self._table[0].tensors[0].shape[0])
        for index in np.unique(slices):
            block, places = self._table[index], np.flatnonzero(slices == index)
            if block in self._in_ram:
                rows[places] = self._in_ram[block][0].reshape(-1, rows.shape[1])[offsets[places]]
            else:
                read_rows(block.tensors[0], {place: offsets[place] for place in places.tolist()}, rows)

    def shed(self, placement: Placement | None) -> None:
        """Stops the loaders, and frees all that `placement` does not keep."""
        self._stop_loaders()
        self._left_in_ram = {}
        self._device.settle()
        in_ram, resident = self._wanted(placement) if placement else (set(), set())
        self._in_ram = {block: parts for block, parts in self._in_ram.items() if block in in_ram}
        self._resident = {block: matrices for block, matrices in self._resident.items() if block in resident}
        del self._host_slots[placement.host_slots if placement else 0 :]
        del self._device_slots[placement.gpu_slots if placement else 0 :]
        self._device.settle()

    def load(self, placement: Placement, progress: Progress = no_progress) -> None:
        """After `shed`, loads what `placement` adds, and starts the loaders at the beginning of a pass."""
        device = self._device
        while len(self._host_slots) < placement.host_slots:
            self._host_slots.append(Slot(device.allocate_host(self._slot_bytes), device.weights.record()))
        while len(self._device_slots) < placement.gpu_slots:
            self._device_slots.append(Slot(device.allocate(self._slot_bytes), device.compute.record()))
        self._load_resident(placement, progress)
        self._start_loaders()

    def _stop_if_interrupted(self) -> None:
        if self.interrupted:
            raise CancelledError("the generator has been closed")

    def _stop_loaders(self) -> None:
        while self._rings:
            self._rings.pop().stop()  # The uploader first, since it may be waiting for the reader.

    def _start_loaders(self) -> None:
        streamed = [block for block in self._blocks if block not in self._resident and block not in self._left_in_ram]
        on_disk = [block for block in streamed if block not in self._in_ram]
        if on_disk:
            self._rings.append(Ring(self._host_slots, on_disk, self._read))
        if streamed and self._own_memory:
            reader = self._rings[0] if on_disk else None
            self._rings.append(Ring(self._device_slots, streamed, lambda *job: self._upload(reader, *job)))

    def _wanted(self, placement: Placement) -> tuple[set[Block], set[Block]]:
        """The blocks to hold in RAM, and those that compute can read where they are held."""
        tiers = list(zip(self._blocks, placement.tiers, strict=True))
        in_ram = {block for block, tier in tiers if tier is Tier.RAM}
        resident = {block for block, tier in tiers if tier is Tier.GPU} if self._own_memory else set(in_ram)
        return in_ram | set(self._table if placement.table_in_ram else ()), resident

    def _load_resident(self, placement: Placement, progress: Progress) -> None:
        device = self._device
        in_ram, resident = self._wanted(placement)
        lacking = (in_ram - self._in_ram.keys()) | (resident - self._resident.keys())
        missing = [block for block in dict.fromkeys([*self._table, *self._blocks]) if block in lacking]
        for done, block in enumerate(missing):
            progress("Loading weights", done, len(missing))
            if block in in_ram and block not in self._in_ram:
                self._in_ram[block] = block.read(device.allocate_host(block.size_bytes, bulk=True))
            if block in resident and not self._own_memory:
                self._resident[block] = block.view(self._in_ram[block])
            elif block in resident and block not in self._resident:
                parts = self._in_ram.get(block) or block.read(self._host_slots[0].buffer)
                buffer = device.allocate(block.size_bytes)
                device.weights.wait(device.compute.record())  # Rule 2: compute is still clearing the buffer.
                self._resident[block] = block.view(block.upload(device.weights, buffer, parts))
                device.weights.record().synchronize()  # Rules 1 and 3.
        progress("Loading weights", len(missing), len(missing))

    def _read(self, block: Block, slot: Slot[HostBuffer]) -> None:
        slot.last_use.synchronize()  # Rule 3.
        slot.parts = block.read(slot.buffer)

    def _upload(self, reader: Ring[HostBuffer] | None, block: Block, slot: Slot[Tensor]) -> None:
        stream = self._device.weights
        staged = reader.take() if reader and block not in self._in_ram else None
        stream.wait(slot.last_use)  # Rule 2.
        slot.parts = block.upload(stream, slot.buffer, staged.parts if staged else self._in_ram[block])
        slot.last_use = stream.record()
        if reader and staged:
            reader.release(staged, slot.last_use)
