"""Who holds each page of the KV cache, on which tier. The generation thread owns it, and it moves no data itself.

A full page is named by a hash of all the tokens up to its end. A released page keeps its name until its place is
needed; then, if it has proved useful, it moves down to RAM and on to disk. So reusing a prefix and resuming a
preempted sequence are the same lookup.
"""

import heapq
from collections import Counter
from dataclasses import dataclass
from enum import Enum

Key = bytes


class Store(Enum):
    DEVICE = "device"
    RAM = "ram"
    DISK = "disk"


Place = tuple[Store, int]


@dataclass(frozen=True)
class Move:
    source: Place
    target: Place


class SpillError(Exception):
    """A move to or from disk failed, so no page can be trusted to hold what its name says."""


class _Level:
    """The places of one store. `idle` maps names to places that no sequence holds, least recently used first."""

    def __init__(self, store: Store) -> None:
        self.store = store
        self.capacity = 0
        self.free: list[int] = []  # A heap: low places first, so that shrinking seldom has anything to move.
        self.idle: dict[Key, int] = {}


class PagePool:
    """Its owner must carry out `take_moves`, in order, before the device touches the cache again."""

    def __init__(self) -> None:
        self._levels = [_Level(store) for store in Store]
        self._device = self._levels[0]
        self._holders: Counter[int] = Counter()
        self._page_of: dict[Key, int] = {}
        self._key_of: dict[int, Key] = {}
        self._useful: set[Key] = set()
        self._moves: list[Move] = []

    @property
    def capacity(self) -> int:
        return self._device.capacity

    @property
    def in_use(self) -> int:
        return len(self._holders)

    @property
    def available(self) -> int:
        return self.capacity - self.in_use

    def allocate(self) -> int:
        """An unnamed page. There must be one `available`."""
        page = self._free_place(0)
        self._holders[page] = 1
        return page

    def name(self, page: int, key: Key) -> None:
        if key not in self._page_of:
            self._page_of[key], self._key_of[page] = page, key

    def knows(self, key: Key) -> bool:
        return key in self._page_of or any(key in own.idle for own in self._levels[1:])

    def claim(self, key: Key) -> int | None:
        """The page of that name, brought to the device if need be. There must be one `available`."""
        page = self._page_of.get(key)
        if page is not None:
            self._device.idle.pop(key, None)
            self._holders[page] += 1
        elif own := next((own for own in self._levels[1:] if key in own.idle), None):
            place = own.idle.pop(key)
            page = self.allocate()
            self._moves.append(Move((own.store, place), (Store.DEVICE, page)))
            heapq.heappush(own.free, place)
            self.name(page, key)
        else:
            return None
        self._useful.add(key)
        return page

    def release(self, pages: list[int], wanted_again: bool = False) -> None:
        for page in reversed(pages):  # A page is of no use without those before it, so the last goes first.
            key = self._key_of.get(page)
            if key is not None and wanted_again:
                self._useful.add(key)
            self._holders[page] -= 1
            if not self._holders[page]:
                del self._holders[page]
                if key is None:
                    heapq.heappush(self._device.free, page)
                else:
                    self._device.idle[key] = page

    def resize(self, device_pages: int, ram_pages: int, disk_pages: int) -> None:
        """No sequence may hold a page past the new size."""
        for level, capacity in reversed(list(enumerate((device_pages, ram_pages, disk_pages)))):
            own = self._levels[level]
            for key in [key for key, place in own.idle.items() if place >= capacity]:
                self._evict(level, key)
            own.free = sorted([*(p for p in own.free if p < capacity), *range(own.capacity, capacity)])
            own.capacity = capacity

    def take_moves(self) -> list[Move]:
        moves, self._moves = self._moves, []
        return moves

    def _free_place(self, level: int) -> int:
        own = self._levels[level]
        return heapq.heappop(own.free) if own.free else self._evict(level, next(iter(own.idle)))

    def _evict(self, level: int, key: Key) -> int:
        own = self._levels[level]
        place = own.idle.pop(key)
        if own is self._device:
            del self._page_of[key], self._key_of[place]
            if key not in self._useful or any(key in lower.idle for lower in self._levels[1:]):
                self._useful.discard(key)
                return place
            self._useful.remove(key)
        for lower, below in enumerate(self._levels[level + 1 :], level + 1):
            if below.free or below.idle:
                below.idle[key] = self._free_place(lower)
                self._moves.append(Move((own.store, place), (below.store, below.idle[key])))
                break
        return place
