"""The CPU as a device: its memory is the host's, and work is done by the time the call returns."""

import ctypes
import math
import platform
from collections.abc import Sequence
from contextlib import AbstractContextManager, suppress
from typing import cast

import torch
from torch import Tensor

from ragserve.device.base import Event, Graph, Precision, Stream
from ragserve.kernels.cpu import cpu_kernels
from ragserve.kernels.cpu.instructions import instruction_set
from ragserve.kernels.cpu.recording import Recording
from ragserve.kernels.reference import REFERENCE
from ragserve.kernels.trials import Trial
from ragserve.memory.buffers import HostBuffer, map_pages
from ragserve.units import MIB

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


class _Immediate:
    """A stream that has no queue, and so is its own event."""

    def upload(self, target: Tensor, source: HostBuffer) -> None:
        target.numpy()[:] = source

    def download(self, target: HostBuffer, source: Tensor) -> None:
        target[:] = source.numpy()

    def record(self) -> Event:
        return self

    def wait(self, event: Event) -> None:
        pass

    def synchronize(self) -> None:
        pass


class CpuDevice:
    """Sums and activations are float32. Unless `exact`, the KV cache is 16-bit for all but a float32 model."""

    def __init__(self, exact: bool = False, kernels: str = "auto") -> None:
        self.kernels = self.host_kernels = REFERENCE if kernels == "reference" else cpu_kernels(kernels)
        self.name = f"cpu ({_processor()}, {torch.get_num_threads()} threads)"
        self.torch_device = torch.device("cpu")
        self.compute: Stream = _Immediate()
        self.weights: Stream = self.compute
        self.kv: Stream = self.compute
        self.pinnable_bytes, self._exact = math.inf, exact
        # Every layer allocates the same scratch. Handing it back to the system each time doubles attention's cost.
        _call_glibc("mallopt", _M_MMAP_THRESHOLD, 32 * MIB)
        _call_glibc("mallopt", _M_TRIM_THRESHOLD, 96 * MIB)

    def choose_kernels(self, trials: Sequence[Trial], dtype: torch.dtype) -> None:
        pass

    def memory(self) -> None:
        return None

    def limit(self, size_bytes: int) -> None:
        pass

    def allocate(self, size_bytes: int) -> Tensor:
        return torch.from_numpy(map_pages(size_bytes))

    def allocate_host(self, size_bytes: int, bulk: bool = False) -> HostBuffer:
        return map_pages(size_bytes)

    def computing(self) -> AbstractContextManager[object]:
        return torch.inference_mode()

    def capture(self, beside: Graph | None) -> Graph:
        return Recording(instruction_set(self.kernels.name), cast(Recording | None, beside))

    def energy_j(self) -> None:
        return None

    def settle(self) -> None:
        _call_glibc("malloc_trim", 0)

    def precision(self, stored: torch.dtype | None, overflows_float16: bool) -> Precision:
        return Precision(torch.float32, torch.float32 if self._exact else stored or torch.float16)


def _call_glibc(function: str, *arguments: int) -> None:
    with suppress(AttributeError, OSError, TypeError):  # Another C library lacks these, and has its own habits.
        getattr(ctypes.CDLL(None), function)(*arguments)


def _processor() -> str:
    with suppress(OSError), open("/proc/cpuinfo") as lines:  # noqa: PTH123
        for line in lines:
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()
