"""Embeds a large change's passages on the GPU, if it has room. Only the change whose turn it is comes here."""

import logging
from dataclasses import replace
from typing import TYPE_CHECKING

from ragserve.config import Settings
from ragserve.errors import DeviceError, first_line
from ragserve.index.database import Vectors
from ragserve.index.embedder import Embedder, PooledEmbedder, encoder_of
from ragserve.memory.heap import rss_bytes
from ragserve.placement.budget import ceiling, host_memory
from ragserve.placement.costs import Workload
from ragserve.placement.planner import Planner
from ragserve.units import GIB

if TYPE_CHECKING:
    from ragserve.device.base import Device
    from ragserve.models.encoder import Encoder

log = logging.getLogger(__name__)

LARGE_CHARS = 200_000  # A few seconds' work for a CPU, so that a small change never waits for the card to open.
_OPENING_RAM_BYTES = 4 * GIB  # CUDA's libraries, here and in the child that checks the kernels, beside the readers.


class GpuEmbedding:
    """Without settings, there is none."""

    def __init__(self, settings: Settings | None = None) -> None:
        self._settings = settings
        self._is_decided = False  # By the plan, or else by the first large change.
        self._device: Device | None = None
        self._needs: object = None  # Those of the encoder that the room and the kernels are for.
        self._chars = 0
        self._copy: Embedder | None = None

    def set_aside(self, planner: Planner, embedder: Embedder) -> Planner:
        """The planner less the embedder's room, if the generator is then still held whole beside a full backlog."""
        budget, encoder, self._is_decided, self._device = planner.budget, encoder_of(embedder), True, None
        if budget.gpu_bytes is None or encoder is None:
            return planner
        device = self._open()  # Again, for streams of its own: the generator's may be capturing a graph.
        reserved_bytes = budget.reserved_gpu_bytes + encoder.bytes_on(device)
        smaller = replace(planner, budget=replace(budget, reserved_gpu_bytes=reserved_bytes))
        if smaller.roomy(Workload()) is None:
            return planner
        self._keep(device, encoder)
        return smaller

    def embed(self, embedder: Embedder, texts: list[str]) -> Vectors:
        """The work stays on the CPU until it has proved large. The embedder must be the same until `release`."""
        self._chars += sum(map(len, texts))
        try:
            if self._chars > LARGE_CHARS and self._copy is None and isinstance(embedder, PooledEmbedder):
                self._copy = self._copy_of(embedder)
            if self._copy:
                return self._copy.embed_passages(texts)
        except (DeviceError, RuntimeError) as error:  # Another program may have filled the card.
            log.warning("The GPU cannot embed (%s), so the CPU goes on", first_line(error))
            self._copy = self._device = None
        return embedder.embed_passages(texts)

    def release(self) -> None:
        self._chars, self._copy = 0, None

    def _copy_of(self, embedder: PooledEmbedder) -> Embedder | None:
        encoder = embedder.encoder
        if not self._is_decided:
            self._take_without_plan(encoder)
        if (device := self._device) is None or self._needs != (encoder.bytes_on(device), encoder.trials(device)):
            return None
        return embedder.on(device)

    def _take_without_plan(self, encoder: "Encoder") -> None:
        settings, self._is_decided = self._settings, True
        if settings is None or ceiling("ram", settings.ram, *host_memory()) < rss_bytes() + _OPENING_RAM_BYTES:
            return
        if memory := (device := self._open()).memory():
            gpu_bytes = ceiling("gpu_memory", settings.gpu_memory, memory.total_bytes, memory.free_bytes)
            # The child that checks the kernels has a context too, and ends before the weights come.
            if gpu_bytes >= memory.context_bytes + max(memory.context_bytes, encoder.bytes_on(device)):
                device.limit(gpu_bytes)
                self._keep(device, encoder)

    def _keep(self, device: "Device", encoder: "Encoder") -> None:
        device.choose_kernels(*encoder.trials(device))
        self._device, self._needs = device, (encoder.bytes_on(device), encoder.trials(device))

    def _open(self) -> "Device":
        from ragserve.device import open_device

        assert self._settings is not None
        return open_device(self._settings.device, self._settings.kernels, self._settings.gpu_memory is not None)
