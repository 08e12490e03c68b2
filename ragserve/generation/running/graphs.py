"""Replays the passes of a few tokens, whose launches take the host longer than their kernels take the GPU.

A pass is recorded as graphs, with plain calls between them wherever an address or a choice is not fixed: a streamed
layer, or experts that come and go. The generation thread owns it, and the device must be `computing`.
"""

import logging
from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress

import torch
from torch import Tensor

from ragserve.device.base import Device, Graph, is_out_of_memory
from ragserve.errors import first_line
from ragserve.placement.layout import MOST_GRAPHS

log = logging.getLogger(__name__)

_REMEMBERED_KEYS = 8 * MOST_GRAPHS


class _Recording:
    """One kind of pass. It reads `data` and leaves its result in `output`."""

    def __init__(self, data: Tensor) -> None:
        self.data, self.output = torch.empty_like(data), data
        self.graphs: list[Graph] = []
        self.steps: list[Callable[[], object]] = []
        self._mailboxes: dict[Hashable, Tensor] = {}

    def begin(self, device: Device, beside: Graph | None) -> None:
        self.graphs.append(device.capture(beside))
        self.steps.append(self.graphs[-1].replay)

    def copies(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """What a plain call is given must live as long as the graphs. All layers share one set of such tensors."""
        keys = [(place, tensor.shape, tensor.dtype) for place, tensor in enumerate(tensors)]
        for key, tensor in zip(keys, tensors, strict=True):
            if key not in self._mailboxes:
                self._mailboxes[key] = torch.empty_like(tensor)
            self._mailboxes[key].copy_(tensor)
        return [self._mailboxes[key] for key in keys]


class Graphs:
    """A kind of pass is recorded the second time that it comes: by then its kernels are loaded, and it may come again.

    So no pass is padded to a fixed size, which would route tokens that do not exist to experts that must be fetched.
    """

    def __init__(self, device: Device) -> None:
        self.replays = 0
        self._device, self._usable = device, device.kernels.replayable
        self._recordings: OrderedDict[Hashable, _Recording] = OrderedDict()
        self._seen: set[Hashable] = set()
        self._recording: _Recording | None = None
        self._is_full = False

    def run(self, key: Hashable, data: Tensor, work: Callable[[Tensor], Tensor]) -> Tensor:
        """`work(data)`, valid until the next call. Whatever is not in `data` must be the same for each `key`."""
        if self._usable and not self._is_full and key in self._seen and key not in self._recordings:
            self._record(key, data, work)
        if (recording := self._recordings.get(key)) is None:
            self._seen = {key} if len(self._seen) >= _REMEMBERED_KEYS else self._seen | {key}
            return work(data)
        self._recordings.move_to_end(key)
        self.replays += 1
        recording.data.copy_(data)
        for step in recording.steps:
            step()
        return recording.output

    def outside(self, step: Callable[..., object], *tensors: Tensor) -> Sequence[Tensor]:
        """Within `work`, calls `step(*tensors)` on every pass. Returns the tensors that it was given, to be read."""
        if (recording := self._recording) is None:
            step(*tensors)
            return tensors
        copies = recording.copies(tensors)
        recording.graphs[-1].end()
        recording.steps.append(lambda: step(*copies))
        recording.begin(self._device, recording.graphs[-1])
        return copies

    def clear(self) -> None:
        """Call it before any weight or cache moves."""
        self._device.settle()
        self._recordings.clear()
        self._seen.clear()
        self._is_full = False

    def _record(self, key: Hashable, data: Tensor, work: Callable[[Tensor], Tensor]) -> None:
        """Nothing runs meanwhile, so a failure leaves the pass to be done plainly."""
        if len(self._recordings) >= MOST_GRAPHS:
            self._seen.discard(self._recordings.popitem(last=False)[0])  # It must earn its place again.
        elif not self._recordings:
            self._device.settle()  # During a capture, the allocator cannot hand back what it has cached.
        recording, beside = _Recording(data), next((own.graphs[0] for own in self._recordings.values()), None)
        try:
            recording.begin(self._device, beside)
            self._recording = recording
            try:
                recording.output = work(recording.data)
            except BaseException:
                with suppress(RuntimeError):
                    recording.graphs[-1].end()
                raise
            recording.graphs[-1].end()
            self._recordings[key] = recording
        except RuntimeError as error:
            self._is_full = is_out_of_memory(error)
            self._usable = self._is_full  # The next plan may have room, but any other fault would recur.
            cause = "the GPU is full" if self._is_full else first_line(error)
            log.warning("A CUDA graph could not be captured (%s), so kernels are launched one by one, slowly", cause)
            self._recordings.clear()
        finally:
            self._recording = None
