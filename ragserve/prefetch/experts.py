"""Holds routed experts in RAM and on the device by how much they are used. The generation thread owns it.

Each layer has its own cache on each tier: with one for all, every pass would push out what the next needs first. An
expert that is not worth a place passes through a staging slot. Reader threads only fill the slots that they are given.
The four rules of `streamer.py` hold here too.
"""

import math
import time
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from itertools import accumulate, islice
from typing import Any, Generic

import numpy as np
import torch
from torch import Tensor

from ragserve.device.base import Device, Event, Stream
from ragserve.kernels.table import ExpertWeights, Routes
from ragserve.placement.layout import NEARLY_ALL, Placement
from ragserve.prefetch.blocks import Block
from ragserve.prefetch.ring import Buffer
from ragserve.records import Progress
from ragserve.weights.matrix import Matrix

_READERS = 4
_USE_DECAY = 0.97  # What a use still counts for after one more pass.


@dataclass(eq=False)
class _Slot(Generic[Buffer]):
    """`rank` is None for a staging slot. `last_use` follows the latest work queued on the buffer."""

    buffer: Buffer
    rank: int | None
    last_use: Event
    parts: list[Buffer] = field(default_factory=list)
    matrices: list[Matrix] = field(default_factory=list)
    addresses: list[int] = field(default_factory=list)

    def holds(self, block: Block, parts: list[Buffer]) -> None:
        self.parts, self.matrices = parts, list(block.view(parts).values())  # type: ignore[arg-type]
        self.addresses = [matrix.data.data_ptr() for matrix in self.matrices]


class _Tier:
    """Memory comes in ranks, each with one slot for every layer, so that a tier grows and shrinks with no copy."""

    def __init__(self, sizes: Mapping[int, int], allocate: Callable[[int], Any], now: Callable[[], Event]) -> None:
        self.kept: dict[int, dict[int, _Slot[Any]]] = {layer: {} for layer in sizes}
        self.empty: dict[int, list[_Slot[Any]]] = {layer: [] for layer in sizes}
        self.staging: deque[_Slot[Any]] = deque()
        self._sizes, self._allocate, self._now, self._ranks = sizes, allocate, now, 0

    def shed(self, ranks: int, staging: int) -> None:
        self._ranks, self.staging = min(ranks, self._ranks), deque(self.staging if staging == len(self.staging) else ())
        for layer, kept in self.kept.items():
            self.kept[layer] = {expert: slot for expert, slot in kept.items() if (slot.rank or 0) < ranks}
            self.empty[layer] = [slot for slot in self.empty[layer] if (slot.rank or 0) < ranks]

    def grow(self, ranks: int, staging: int) -> None:
        if staging and not self.staging:
            self.staging.extend(self._slots([max(self._sizes.values())] * staging, None))
        while self._ranks < ranks:
            for layer, slot in zip(self._sizes, self._slots(list(self._sizes.values()), self._ranks), strict=True):
                self.empty[layer].append(slot)
            self._ranks += 1

    def take(self, layer: int, victim: int | None) -> _Slot[Any]:
        if self.empty[layer]:
            return self.empty[layer].pop()
        return self.staging.popleft() if victim is None else self.kept[layer].pop(victim)

    def put_back(self, layer: int, expert: int, slot: _Slot[Any]) -> None:
        if slot.rank is None:
            self.staging.append(slot)
        else:
            self.kept[layer][expert] = slot

    def _slots(self, sizes: list[int], rank: int | None) -> list[_Slot[Any]]:
        whole, cleared = self._allocate(sum(sizes)), self._now()
        return [
            _Slot(whole[end - size : end], rank, cleared) for size, end in zip(sizes, accumulate(sizes), strict=True)
        ]


@dataclass(eq=False)
class _Load:
    """An expert on its way. It is `reading` until it has reached `host`, and then goes to `device` if there is one."""

    layer: int
    expert: int
    host: _Slot[Any]
    device: _Slot[Any] | None
    reading: Future[None] | None


class ExpertCache:
    """`blocks` has each layer's experts. `hits` and `misses` count routed experts by whether compute had them."""

    def __init__(self, device: Device, blocks: Mapping[int, Sequence[Block]]) -> None:
        self.hits = self.misses = 0
        self.stall_s = 0.0
        self._device, self._blocks, self._own_memory = device, blocks, device.memory() is not None
        sizes = {layer: max(block.size_bytes for block in experts) for layer, experts in blocks.items()}
        self._ram = _Tier(sizes, device.allocate_host, device.weights.record)
        self._gpu = _Tier(sizes, device.allocate, device.compute.record)
        self._home = self._gpu if self._own_memory else self._ram
        self._use = {layer: np.zeros(len(experts)) for layer, experts in blocks.items()}
        self._following = dict(zip(blocks, list(blocks)[1:], strict=False))
        self._whole: dict[int, ExpertWeights] = {}
        self._loads: dict[tuple[int, int], _Load] = {}
        self._readers = ThreadPoolExecutor(_READERS, "ragserve-experts")
        self._most_loads = 0

    def holds_all(self, layer: int) -> bool:
        return layer in self._whole

    def for_host(self, layer: int, routes: Routes, share: float) -> ExpertWeights | None:
        """That share of the routed experts that only RAM holds, the least used first. They stay until the next fetch.

        One that is used more than most on the GPU is left to be uploaded, so that the GPU's cache still follows use.
        """
        use, in_ram, on_gpu = self._use[layer], self._ram.kept[layer], self._gpu.kept[layer]
        routed = np.flatnonzero(np.diff(routes.bounds.tolist())).tolist()
        missed = [e for e in routed if e in in_ram and e not in on_gpu and (layer, e) not in self._loads]
        missed.sort(key=use.__getitem__)
        earns_place = bool(missed and on_gpu) and use[missed[-1]] > use[list(on_gpu)].mean()
        chosen = missed[: min(math.ceil(share * len(missed)), len(missed) - earns_place)]
        return self._weights(layer, {expert: in_ram[expert] for expert in chosen}, "cpu") if chosen else None

    def fetch(self, layer: int, routes: Routes, hosted: Collection[int] = ()) -> Iterable[ExpertWeights]:
        """Lends the routed experts but the `hosted`: first those at hand, and then the rest as they arrive."""
        if layer in self._whole:  # Then the host need not wait to learn the routes.
            return [self._whole[layer]]
        routed = np.diff(routes.bounds.tolist()) > 0
        self._use[layer] = _USE_DECAY * self._use[layer] + routed
        needed = np.flatnonzero(routed).tolist()
        wanted = [(layer, expert) for expert in needed if expert not in self._home.kept[layer]]
        self.hits, self.misses = self.hits + len(needed) - len(wanted), self.misses + len(wanted)
        wanted = [key for key in wanted if key[1] not in hosted]
        for key in self._loads.keys() - wanted:
            self._complete(self._loads[key])
        guesses = []
        if routed.mean() >= NEARLY_ALL and (following := self._following.get(layer)) is not None:
            guesses = [(following, e) for e in range(len(self._use[following])) if e not in self._home.kept[following]]
        at_hand = {expert: slot for expert in needed if (slot := self._home.kept[layer].get(expert))}
        waiting, victims = (
            deque(key for key in wanted + guesses if key not in self._loads),
            self._victims(layer, routed),
        )
        self._start(waiting, layer, victims)
        return self._lots(layer, at_hand, deque(wanted), waiting, victims)

    def shed(self, placement: Placement | None) -> None:
        """Frees all that `placement` does not keep."""
        for load in list(self._loads.values()):
            self._complete(load)
        self._device.settle()
        self._whole = {}
        for tier, sizes in self._sizes(placement):
            tier.shed(*sizes)
        self._device.settle()

    def load(self, placement: Placement, progress: Progress) -> None:
        """After `shed`, fills the places that `placement` adds with the experts most used so far."""
        self._most_loads = placement.expert_slots
        for tier, sizes in self._sizes(placement):
            tier.grow(*sizes)
        for done, (layer, blocks) in enumerate(self._blocks.items()):
            progress("Loading experts", done, len(self._blocks))
            by_use = np.argsort(-self._use[layer], kind="stable").tolist()
            on_gpu = [expert for expert in by_use if expert not in self._gpu.kept[layer]][: len(self._gpu.empty[layer])]
            last = {*on_gpu, *self._gpu.kept[layer]}  # RAM holds copies of these only if it has room to spare.
            in_ram = [e for e in sorted(by_use, key=last.__contains__) if e not in self._ram.kept[layer]]
            slots = dict(zip(in_ram, self._ram.empty[layer], strict=False))
            list(self._readers.map(_read, [blocks[expert] for expert in slots], slots.values()))
            self._ram.kept[layer].update(slots)
            del self._ram.empty[layer][: len(slots)]
            waiting = deque((layer, expert) for expert in on_gpu)
            while waiting or self._loads:
                self._start(waiting, layer, {})
                self._complete(next(iter(self._loads.values())))
            if len(self._home.kept[layer]) == len(blocks):
                self._whole[layer] = self._weights(layer, self._home.kept[layer])
        if self._blocks:
            progress("Loading experts", len(self._blocks), len(self._blocks))

    def close(self) -> None:
        self._readers.shutdown(cancel_futures=True)
        self._device.settle()
        self._loads = {}
        self.shed(None)

    def _sizes(self, placement: Placement | None) -> list[tuple[_Tier, tuple[int, int]]]:
        if placement is None or not self._blocks:
            return [(self._ram, (0, 0)), (self._gpu, (0, 0))]
        staging = placement.expert_slots
        return [
            (self._ram, (placement.ram_experts, staging)),
            (self._gpu, (placement.gpu_experts, staging * self._own_memory)),
        ]

    def _victims(self, layer: int, routed: Any) -> dict[_Tier, list[tuple[float, int]]]:
        """On each tier, the experts that this pass can spare, with their worth. The least used are last."""
        use, on_gpu, now = self._use[layer], self._gpu.kept[layer], self._device.compute.record()
        for slot in on_gpu.values():
            slot.last_use = now
        return {
            tier: sorted(
                ((-1 if tier is self._ram and e in on_gpu else use[e], e) for e in tier.kept[layer] if not routed[e]),
                reverse=True,
            )
            for tier in (self._ram, self._gpu)
        }

    def _start(
        self, waiting: deque[tuple[int, int]], routed_layer: int, victims: Mapping[_Tier, list[tuple[float, int]]]
    ) -> None:
        def take(tier: _Tier) -> _Slot[Any]:
            spare = victims.get(tier, []) if layer == routed_layer else []
            return tier.take(layer, spare.pop()[1] if spare and spare[-1][0] < self._use[layer][expert] else None)

        while waiting and len(self._loads) < self._most_loads:
            layer, expert = key = waiting.popleft()
            device, host = take(self._gpu) if self._own_memory else None, self._ram.kept[layer].get(expert)
            if host is not None:
                self._loads[key] = _Load(layer, expert, host, device, None)
                self._upload(self._loads[key])
            else:
                host = take(self._ram)
                reading = self._readers.submit(_read, self._blocks[layer][expert], host)
                self._loads[key] = _Load(layer, expert, host, device, reading)

    def _lots(
        self,
        layer: int,
        at_hand: Mapping[int, _Slot[Any]],
        wanted: deque[tuple[int, int]],
        waiting: deque[tuple[int, int]],
        victims: Mapping[_Tier, list[tuple[float, int]]],
    ) -> Iterator[ExpertWeights]:
        if at_hand:
            yield self._weights(layer, at_hand)
        while wanted:
            # Half of the slots compute while the other half fill.
            lot = [
                self._loads[key] for key in islice(filter(self._loads.__contains__, wanted), -(-self._most_loads // 2))
            ]
            yield self._weights(layer, {load.expert: self._arrived(load) for load in lot})
            for load in lot:
                wanted.remove((layer, load.expert))
                self._complete(load)
            self._start(waiting, layer, victims)

    def _upload(self, load: _Load) -> None:
        if load.device is not None:
            stream, block = self._device.weights, self._blocks[load.layer][load.expert]
            stream.wait(load.device.last_use)  # Rule 2.
            load.device.holds(block, _uploaded(stream, block, load.host, load.device.buffer))
            load.device.last_use = load.host.last_use = stream.record()

    def _arrived(self, load: _Load) -> _Slot[Any]:
        if load.reading is not None:
            started = time.perf_counter()
            load.reading.result()
            self.stall_s, load.reading = self.stall_s + time.perf_counter() - started, None
            self._upload(load)
        if load.device is not None:
            self._device.compute.wait(load.device.last_use)  # Rule 1.
        return load.device or load.host

    def _complete(self, load: _Load) -> None:
        self._arrived(load)
        del self._loads[load.layer, load.expert]
        self._ram.put_back(load.layer, load.expert, load.host)
        if load.device is not None:
            load.device.last_use = self._device.compute.record()
            self._gpu.put_back(load.layer, load.expert, load.device)

    def _weights(self, layer: int, slots: Mapping[int, _Slot[Any]], on: str | None = None) -> ExpertWeights:
        addresses = np.zeros((len(self._blocks[layer]), 3), np.int64)
        addresses[list(slots)] = [slot.addresses for slot in slots.values()]
        table = torch.from_numpy(addresses).to(on or self._device.torch_device, non_blocking=True, copy=on is None)
        return ExpertWeights({expert: slot.matrices for expert, slot in slots.items()}, table)


def _uploaded(stream: Stream, block: Block, host: _Slot[Any], buffer: Tensor) -> list[Tensor]:
    """In one copy, unless that would leave a matrix unaligned: starting a copy takes as long as copying an expert."""
    starts = [address - host.buffer.ctypes.data for address in host.addresses]
    if any(start % 16 for start in starts):
        return block.upload(stream, buffer, host.parts)
    places = [slice(start, start + len(part)) for start, part in zip(starts, host.parts, strict=True)]
    end = max(place.stop for place in places)
    stream.upload(buffer[:end], host.buffer[:end])
    return [buffer[place] for place in places]


def _read(block: Block, slot: _Slot[Any]) -> None:
    slot.last_use.synchronize()  # Rule 3.
    slot.holds(block, block.read(slot.buffer))
