"""Replays the passes of a few tokens, whose kernels take less time than Python takes to call them.

A pass is recorded as graphs, with plain calls between them wherever an address or a choice is not fixed: a streamed
layer, or experts that must be fetched. The generation thread owns it, and the device must be `computing`.
"""

import logging
from collections import Counter
from collections.abc import Callable, Hashable
from contextlib import suppress

import torch
from torch import Tensor

from ragserve.device.base import Device, Graph, is_out_of_memory
from ragserve.errors import first_line
from ragserve.placement.layout import MOST_GRAPHS

log = logging.getLogger(__name__)

_PATIENCE = 16  # With no room left, the plain passes of one kind that are worth recording everything again.


class _Recording:
    """One kind of pass. It reads `data` and leaves its result in `output`."""

    def __init__(self, data: Tensor) -> None:
        self.data, self.output = torch.empty_like(data), data
        self.graphs: list[Graph] = []
        self.steps: list[Callable[[], object]] = []
        self.mailboxes: dict[Hashable, Tensor] = {}

    def begin(self, device: Device, beside: Graph | None) -> None:
        self.graphs.append(device.capture(beside))
        self.steps.append(self.graphs[-1].replay)

    def drop(self) -> None:
        for graph in self.graphs:
            graph.drop()


class Graphs:
    """A kind of pass is recorded the second time that it comes: by then its kernels are loaded, and it may come again.

    So no pass is padded to a fixed size, which would route tokens that do not exist to experts that must be fetched.
    Graphs can only be dropped all together, so a device has one of these for all its models.
    """

    def __init__(self, device: Device) -> None:
        self.replays = 0
        self._device, self._usable = device, device.kernels.replayable
        self._recordings: dict[Hashable, _Recording] = {}
        self._plain_passes: Counter[Hashable] = Counter()
        self._recording: _Recording | None = None
        self._is_full = False

    def run(self, key: Hashable, data: Tensor, work: Callable[[Tensor], Tensor]) -> Tensor:
        """`work(data)`, valid until the next call. Whatever is not in `data` must be the same for each `key`."""
        if self._usable and not self._is_full and key not in self._recordings:
            self._plain_passes[key] += 1
            if len(self._recordings) < MOST_GRAPHS and self._plain_passes[key] > 1:
                self._record(key, data, work)
            elif self._plain_passes[key] > _PATIENCE:
                self.clear()
        if (recording := self._recordings.get(key)) is None:
            return work(data)
        self.replays += 1
        recording.data.copy_(data)
        for step in recording.steps:
            step()
        return recording.output

    def kept(self, *tensors: Tensor) -> list[Tensor]:
        """Within `work`, these tensors in a form that a plain call may be given. All layers share one set of copies."""
        if (recording := self._recording) is None:
            return list(tensors)
        keys = [(place, tensor.shape, tensor.dtype) for place, tensor in enumerate(tensors)]
        for key, tensor in zip(keys, tensors, strict=True):
            if key not in recording.mailboxes:
                recording.mailboxes[key] = torch.empty_like(tensor)
            recording.mailboxes[key].copy_(tensor)
        return [recording.mailboxes[key] for key in keys]

    def outside(self, step: Callable[[], object]) -> None:
        """Within `work`, calls `step` on every pass."""
        if (recording := self._recording) is None:
            step()
            return
        recording.graphs[-1].end()
        recording.steps.append(step)
        recording.begin(self._device, recording.graphs[-1])

    def clear(self) -> None:
        """Call it before any weight or cache moves."""
        self._device.settle()
        while self._recordings:
            self._recordings.popitem()[1].drop()
        self._plain_passes.clear()
        self._is_full = False

    def _record(self, key: Hashable, data: Tensor, work: Callable[[Tensor], Tensor]) -> None:
        """Nothing runs meanwhile, so a failure leaves the pass to be done plainly."""
        if not self._recordings:
            self._device.settle()  # During a capture, the allocator cannot hand back what it has cached.
        beside = next((own.graphs[0] for own in self._recordings.values()), None)
        self._recording = self._recordings[key] = recording = _Recording(data)
        try:
            recording.begin(self._device, beside)
            try:
                recording.output = work(recording.data)
            except BaseException:
                with suppress(RuntimeError):
                    recording.graphs[-1].end()
                raise
            recording.graphs[-1].end()
        except BaseException as error:
            self.clear()
            if not isinstance(error, RuntimeError):
                raise
            # The next plan may have room, but any other fault would recur.
            self._usable = self._is_full = is_out_of_memory(error)
            cause = "the GPU is full" if self._is_full else first_line(error)
            log.warning("A pass could not be captured (%s), so kernels are launched one by one, slowly", cause)
        finally:
            self._recording = None
