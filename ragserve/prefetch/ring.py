"""A fixed set of buffers that a loader thread keeps filled ahead of one consumer.

A slot belongs to the loader while it is filled, and to the consumer from `take` until `release`.
"""

import itertools
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from queue import SimpleQueue
from typing import Generic, TypeVar

from ragserve.device.base import Event
from ragserve.errors import CancelledError
from ragserve.prefetch.blocks import Block

Buffer = TypeVar("Buffer")


@dataclass(eq=False)
class Slot(Generic[Buffer]):
    """`last_use` follows the latest work queued on the buffer. Whoever touches the buffer next waits for it."""

    buffer: Buffer
    last_use: Event
    block: Block | None = None
    parts: list[Buffer] = field(default_factory=list)


class Ring(Generic[Buffer]):
    """Fills slots with `blocks` in turn, starting over at the end, so that loading runs on across passes."""

    def __init__(
        self, slots: Sequence[Slot[Buffer]], blocks: Sequence[Block], fill: Callable[[Block, Slot[Buffer]], None]
    ) -> None:
        self._blocks, self._fill = blocks, fill
        self._free: SimpleQueue[Slot[Buffer] | None] = SimpleQueue()
        self._filled: SimpleQueue[Slot[Buffer] | BaseException] = SimpleQueue()
        self._stopping = False
        for slot in slots:
            self._free.put(slot)
        self._thread = threading.Thread(target=self._load, name="ragserve-loader", daemon=True)
        self._thread.start()

    def take(self) -> Slot[Buffer]:
        """The slot that holds the next block. Raises what stopped the loader, if something did."""
        slot = self._filled.get()
        if isinstance(slot, BaseException):
            self._filled.put(slot)
            raise slot
        return slot

    def release(self, slot: Slot[Buffer], last_use: Event) -> None:
        slot.last_use = last_use
        self._free.put(slot)

    def stop(self) -> None:
        self._stopping = True
        self._free.put(None)
        self._thread.join()

    def _load(self) -> None:
        try:
            for block in itertools.cycle(self._blocks):
                slot = self._free.get()  # Rule 4: only a released slot is free, whatever the block's number.
                if slot is None or self._stopping:
                    break
                self._fill(block, slot)
                slot.block = block
                self._filled.put(slot)
            self._filled.put(CancelledError("the loader has stopped"))
        except BaseException as error:
            self._filled.put(error)
