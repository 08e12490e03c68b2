"""Holds routed experts in RAM and on the device by how much they are used. The generation thread owns it.

Each layer has its own cache on each tier: with one for all, every pass would push out what the next needs first.
Kernels find an expert by a table of addresses on the device, so one that is at hand costs the host nothing. The others
come in lots, and one that is not worth a place passes through its lot's tray. Reader threads only fill the slots that
they are given. The four rules of `streamer.py` hold here too.
"""

import math
import time
from collections import deque
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import accumulate
from typing import Any

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from ragserve.device.base import Device, Event
from ragserve.kernels.table import ExpertWeights
from ragserve.placement.layout import NEARLY_ALL, Placement
from ragserve.prefetch.blocks import Block
from ragserve.records import Progress

_READERS = 4
_USE_DECAY = 0.97  # What a use still counts for after one more pass.
_SHELF_RANKS = 32
_GPU_ALIGNMENT = 16

Uses = npt.NDArray[np.float64]


@dataclass(eq=False, slots=True)
class _Slot:
    """Room for one expert, from `start` in a shelf or a tray. `addresses` are those of the matrices that it holds."""

    memory: Any
    start: int
    address: int
    shelf: int | None
    addresses: Sequence[int] = ()

    def stretch(self, size_bytes: int) -> Any:
        return self.memory[self.start : self.start + size_bytes]

    def follows(self, first: "_Slot", distance: int) -> bool:
        return self.memory is first.memory and self.start == first.start + distance


class _Tier:
    """Memory comes in ranks, each with one slot for every layer, so that a tier grows and shrinks with no copy.

    A shelf is several ranks with each layer's slots side by side, so that one copy can take them. A tier that shrinks
    gives up whole shelves, so the last are small.
    """

    def __init__(self, sizes: Mapping[int, int], count: int, allocate: Callable[..., Any], shelf_ranks: int) -> None:
        self.kept: dict[int, dict[int, _Slot]] = {layer: {} for layer in sizes}
        self.empty: dict[int, deque[_Slot]] = {layer: deque() for layer in sizes}
        self.tables = {layer: np.zeros((count, 3), np.int64) for layer in sizes}
        self.memory: list[Tensor] = []
        self._sizes, self._allocate, self._shelf_ranks = sizes, allocate, shelf_ranks
        self._shelves: list[tuple[Any, int]] = []
        self._trays: list[tuple[Any, dict[int, list[_Slot]]]] = []  # Its slots, for each size of expert.

    def shed(self, ranks: int) -> None:
        shelves = sum(end <= ranks for end in accumulate(own for _, own in self._shelves))
        self._shelves, self._trays, self.memory = self._shelves[:shelves], [], []
        for layer, kept in self.kept.items():
            self.empty[layer] = deque(slot for slot in self.empty[layer] if (slot.shelf or 0) < shelves)
            for expert in [expert for expert, slot in kept.items() if (slot.shelf or 0) >= shelves]:
                self.evict(layer, expert)

    def grow(self, ranks: int, trays: int, tray_slots: int) -> None:
        for _ in range(trays):
            memory = self._allocate(tray_slots * max(self._sizes.values()), False)
            self._trays.append((memory, {s: _slots(memory, 0, s, tray_slots, None) for s in set(self._sizes.values())}))
        while (lacking := ranks - sum(own for _, own in self._shelves)) > 0:
            own, start = min(self._shelf_ranks, -(-lacking // 2)), 0
            memory = self._allocate(own * sum(self._sizes.values()), True)
            for layer, size in self._sizes.items():
                self.empty[layer].extend(_slots(memory, start, size, own, len(self._shelves)))
                start += own * size
            self._shelves.append((memory, own))
        self.memory = sorted((_tensor(memory) for memory, _ in self._shelves + self._trays), key=Tensor.data_ptr)

    def take(self, layer: int, experts: list[int], tray: int, use: Uses, worth: Uses) -> list[_Slot]:
        """A slot for each expert: an empty one, that of an expert whose `worth` is less, or else one on the tray."""
        slots, empty, staging = [], self.empty[layer], iter(self._trays[tray][1][self._sizes[layer]])
        for expert in experts:
            if empty:
                slots.append(empty.popleft())
            elif worth[victim := int(worth.argmin())] < use[expert]:
                worth[victim] = np.inf
                slots.append(self.evict(layer, victim))
            else:
                slots.append(next(staging))
        return slots

    def evict(self, layer: int, expert: int) -> _Slot:
        self.tables[layer][expert] = 0
        return self.kept[layer].pop(expert)

    def keep(self, layer: int, slots: Mapping[int, _Slot]) -> None:
        for expert, slot in slots.items():
            if slot.shelf is not None:
                self.kept[layer][expert], self.tables[layer][expert] = slot, slot.addresses


def _tensor(memory: Any) -> Tensor:
    return memory if isinstance(memory, Tensor) else torch.from_numpy(memory)


def _slots(memory: Any, start: int, size: int, count: int, shelf: int | None) -> list[_Slot]:
    base = _tensor(memory).data_ptr()
    return [_Slot(memory, at, base + at, shelf) for at in range(start, start + count * size, size)]


@dataclass(eq=False, slots=True)
class _Lot:
    """Experts of one layer on their way: read into slots in RAM if they have none, and then uploaded to any GPU."""

    layer: int
    tray: int
    read: dict[int, _Slot] = field(default_factory=dict)
    uploaded: dict[int, _Slot] = field(default_factory=dict)
    reading: list[Future[None]] = field(default_factory=list)
    last_use: Event | None = None  # Of its slots on the GPU.
    is_in_table: bool = False


class ExpertCache:
    """`blocks` has each layer's experts. `hits` and `misses` count routed experts by whether compute had them."""

    def __init__(self, device: Device, blocks: Mapping[int, Sequence[Block]]) -> None:
        self.hits = self.misses = 0
        self.stall_s = 0.0
        self._device, self._own_memory = device, device.memory() is not None
        if self._own_memory:  # An expert is uploaded as it lies, and fast kernels need alignment.
            blocks = {layer: [replace(b, alignment=_GPU_ALIGNMENT) for b in own] for layer, own in blocks.items()}
        self._blocks, count = blocks, max(map(len, blocks.values()), default=0)
        self._sizes = {layer: max(block.size_bytes for block in experts) for layer, experts in blocks.items()}
        self._forms = {layer: [t.matrix(torch.empty(0)) for t in own[0].tensors] for layer, own in blocks.items()}
        self._ram = _Tier(self._sizes, count, device.allocate_host, _SHELF_RANKS if self._own_memory else 1)
        self._gpu = _Tier(self._sizes, count, lambda size_bytes, bulk: device.allocate(size_bytes), 1)
        self._home = self._gpu if self._own_memory else self._ram
        self._all_use = np.zeros((len(blocks), count))
        self._use: dict[int, Uses] = dict(zip(blocks, self._all_use, strict=True))
        self._first, self._following = next(iter(blocks), None), dict(zip(blocks, list(blocks)[1:], strict=False))
        self._at_hand: dict[int, ExpertWeights] = {}
        self._lots: deque[_Lot] = deque()
        self._waiting: deque[Callable[[], None]] = deque()
        self._trays: list[int] = []  # Those that are free.
        self._lot_size = 1
        self._readers = ThreadPoolExecutor(_READERS, "ragserve-experts")

    def holds_all(self, layer: int) -> bool:
        """Then the layer needs no `fetch`, and the host need not wait to learn its routes."""
        return len(self._home.kept[layer]) == len(self._use[layer])

    def at_hand(self, layer: int) -> ExpertWeights:
        """Its table stays where it is until the next `shed`, and each `fetch` makes it right for the routed experts."""
        return self._at_hand[layer]

    def for_host(self, layer: int, routed: list[int], share: float) -> list[int]:
        """That share of the routed experts that only RAM holds, the least used first.

        One that is used more than most on the GPU is left to be uploaded, so that the GPU's cache still follows use.
        """
        if not share:
            return []
        use, in_ram, on_gpu = self._use[layer], self._ram.kept[layer], self._gpu.kept[layer]
        coming = self._coming(layer)
        missed = sorted((e for e in routed if e in in_ram and e not in on_gpu and e not in coming), key=use.__getitem__)
        use_on_gpu = use @ (self._gpu.tables[layer][:, 0] > 0)
        earns_place = bool(missed and on_gpu) and use[missed[-1]] > use_on_gpu / len(on_gpu)
        return missed[: min(math.ceil(share * len(missed)), len(missed) - earns_place)]

    def in_ram(self, layer: int, experts: list[int]) -> ExpertWeights:
        return self._weights(layer, self._ram, {expert: self._ram.kept[layer][expert] for expert in experts})

    def fetch(self, layer: int, routed: list[int], hosted: Collection[int] = ()) -> None:
        """Sends for the routed experts but the `hosted`. Each will be either `at_hand` or among the `arrivals`."""
        while self._lots and not all(lot.layer == layer and not lot.is_in_table for lot in self._lots):
            self._complete()  # A pass has failed half way.
        if layer == self._first:
            self._all_use *= _USE_DECAY
        use, kept, coming = self._use[layer], self._home.kept[layer], self._coming(layer)
        needed = np.array([*routed, *coming] if coming else routed)
        use[needed[: len(routed)]] += 1
        missed = [expert for expert in routed if expert not in kept]
        self.hits, self.misses = self.hits + len(routed) - len(missed), self.misses + len(missed)
        self._waiting.clear()
        self._send_for(layer, [expert for expert in missed if expert not in hosted and expert not in coming], needed)
        table = self._home.tables[layer]
        if len(routed) >= NEARLY_ALL * len(use) and (following := self._following.get(layer)) is not None:
            self._send_for(following, np.flatnonzero(self._home.tables[following][:, 0] == 0).tolist(), None)
        elif len(self._lots) == 1 and not self._waiting and not self._lots[0].read:
            # So few uploads take less time than another launch would, and the table can have them.
            table, self._lots[0].is_in_table = table.copy(), True
            for expert, slot in self._arrived(self._lots[0]).items():
                table[expert] = slot.addresses
        self._at_hand[layer].addresses.copy_(torch.from_numpy(table), non_blocking=True)

    def arrivals(self, layer: int) -> Iterator[ExpertWeights]:
        """Lends the rest, once the work on those at hand is queued. One tray computes while the other fills."""
        while self._lots and (lot := self._lots[0]).layer == layer:
            if not lot.is_in_table:
                yield self._weights(layer, self._home, self._arrived(lot))
            self._complete()
            self._start_waiting()

    def shed(self, placement: Placement | None) -> None:
        """Frees all that `placement` does not keep."""
        while self._lots:
            self._complete()
        self._device.settle()
        self._at_hand, self._waiting = {}, deque()
        self._ram.shed(placement.ram_experts if placement else 0)
        self._gpu.shed(placement.gpu_experts if placement else 0)
        self._device.settle()

    def load(self, placement: Placement, progress: Progress) -> None:
        """After `shed`, fills the places that `placement` adds with the experts most used so far."""
        if not self._blocks:
            return
        self._trays, self._lot_size = list(range(min(2, placement.expert_slots))), max(1, placement.expert_slots // 2)
        self._ram.grow(placement.ram_experts, len(self._trays), self._lot_size)
        self._gpu.grow(placement.gpu_experts, len(self._trays) * self._own_memory, self._lot_size)
        for done, (layer, blocks) in enumerate(self._blocks.items()):
            progress("Loading experts", done, len(self._blocks))
            by_use, empty = np.argsort(-self._use[layer], kind="stable").tolist(), self._ram.empty[layer]
            on_gpu = [expert for expert in by_use if expert not in self._gpu.kept[layer]][: len(self._gpu.empty[layer])]
            last = {*on_gpu, *self._gpu.kept[layer]}  # RAM holds copies of these only if it has room to spare.
            in_ram = [e for e in sorted(by_use, key=last.__contains__) if e not in self._ram.kept[layer]]
            slots = {expert: empty.popleft() for expert in in_ram[: len(empty)]}
            list(self._readers.map(_read, [blocks[expert] for expert in slots], slots.values()))
            self._ram.keep(layer, slots)
            self._send_for(layer, on_gpu, None)
            while self._lots:
                self._complete()
                self._start_waiting()
            self._at_hand[layer] = self._weights(layer, self._home, self._home.kept[layer])
        progress("Loading experts", len(self._blocks), len(self._blocks))

    def close(self) -> None:
        self._readers.shutdown(cancel_futures=True)
        self._device.settle()
        self._lots.clear()
        self.shed(None)

    def _coming(self, layer: int) -> set[int]:
        return {expert for lot in self._lots if lot.layer == layer for expert in lot.uploaded or lot.read}

    def _send_for(self, layer: int, experts: list[int], needed: npt.NDArray[np.int64] | None) -> None:
        """They may take the place of any expert that is not `needed`. A guess, which has no such list, takes none."""
        if len(experts) > self._lot_size:  # In their order in RAM, where neighbours share a copy.
            experts.sort(key=self._ram.tables[layer][:, 0].tolist().__getitem__)
        for first in range(0, len(experts), self._lot_size):
            self._waiting.append(partial(self._start, layer, experts[first : first + self._lot_size], needed))
        self._start_waiting()

    def _start_waiting(self) -> None:
        while self._waiting and self._trays:
            self._waiting.popleft()()

    def _start(self, layer: int, experts: list[int], needed: npt.NDArray[np.int64] | None) -> None:
        lot, use = _Lot(layer, self._trays.pop()), self._use[layer]
        self._lots.append(lot)

        def slots(tier: _Tier, experts: list[int], worth: Uses) -> dict[int, _Slot]:
            worth = np.where(tier.tables[layer][:, 0], worth, np.inf)
            worth[slice(None) if needed is None else needed] = np.inf
            return dict(zip(experts, tier.take(layer, experts, lot.tray, use, worth), strict=True))

        if on_disk := [expert for expert in experts if expert not in self._ram.kept[layer]]:
            lot.read = slots(self._ram, on_disk, np.where(self._gpu.tables[layer][:, 0], -1, use))
            uploads, blocks = self._device.weights.record(), self._blocks[layer]
            lot.reading = [self._readers.submit(_read, blocks[e], slot, uploads) for e, slot in lot.read.items()]
        if self._own_memory:
            lot.uploaded, lot.last_use = slots(self._gpu, experts, use), self._device.compute.record()
            if not on_disk:
                self._upload(lot)

    def _upload(self, lot: _Lot) -> None:
        """Each copy takes time to start, so slots that are neighbours at both ends share one."""
        stream, size, in_ram = self._device.weights, self._sizes[lot.layer], self._ram.kept[lot.layer]
        runs: list[tuple[_Slot, _Slot, int]] = []
        for expert, target in lot.uploaded.items():
            source = lot.read.get(expert) or in_ram[expert]
            target.addresses = [address + target.address - source.address for address in source.addresses]
            if runs and source.follows(runs[-1][0], runs[-1][2]) and target.follows(runs[-1][1], runs[-1][2]):
                runs[-1] = runs[-1][0], runs[-1][1], runs[-1][2] + size
            else:
                runs.append((source, target, size))
        assert lot.last_use is not None
        stream.wait(lot.last_use)  # Rule 2.
        for source, target, size in runs:
            stream.upload(target.stretch(size), source.stretch(size))
        lot.last_use = stream.record()

    def _arrived(self, lot: _Lot) -> dict[int, _Slot]:
        """Where compute finds its experts."""
        if lot.reading:
            started = time.perf_counter()
            while lot.reading:
                lot.reading[-1].result()
                lot.reading.pop()
            self.stall_s += time.perf_counter() - started
            if lot.uploaded:
                self._upload(lot)
        if lot.last_use is not None:
            self._device.compute.wait(lot.last_use)  # Rule 1.
            lot.last_use = None
        return lot.uploaded or lot.read

    def _complete(self) -> None:
        self._arrived(lot := self._lots[0])
        self._ram.keep(lot.layer, lot.read)
        self._gpu.keep(lot.layer, lot.uploaded)
        self._trays.append(self._lots.popleft().tray)

    def _weights(self, layer: int, tier: _Tier, slots: Mapping[int, _Slot]) -> ExpertWeights:
        addresses = np.zeros_like(tier.tables[layer])
        for expert, slot in slots.items():
            addresses[expert] = slot.addresses
        table = torch.from_numpy(addresses)
        if tier is self._gpu:
            table = table.to(self._device.torch_device, non_blocking=True, copy=True)
        return ExpertWeights(self._forms[layer], table, tier.memory)


def _read(block: Block, slot: _Slot, uploads: Event | None = None) -> None:
    if uploads is not None:
        uploads.synchronize()  # Rule 3.
    slot.addresses = [part.ctypes.data for part in block.read(slot.memory[slot.start :])]
