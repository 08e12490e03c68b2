"""The CPU as a device."""

import platform
from contextlib import suppress
from typing import cast

import torch

from ragserve.device.base import Device, Graph, Precision
from ragserve.kernels.cpu import cpu_kernels
from ragserve.kernels.cpu.instructions import instruction_set
from ragserve.kernels.cpu.recording import Recording
from ragserve.memory.heap import call_glibc
from ragserve.units import MIB

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


class CpuDevice(Device):
    """Sums and activations are float32. Unless `exact`, the KV cache is 16-bit for all but a float32 model."""

    def __init__(self, exact: bool = False, kernels: str = "auto") -> None:
        self.kernels = self.host_kernels = cpu_kernels(kernels)
        self.name = f"cpu ({_processor()}, {torch.get_num_threads()} threads)"
        self.torch_device, self._exact = torch.device("cpu"), exact
        # Every layer allocates the same scratch. Handing it back to the system each time doubles attention's cost.
        call_glibc("mallopt", _M_MMAP_THRESHOLD, 32 * MIB)
        call_glibc("mallopt", _M_TRIM_THRESHOLD, 96 * MIB)

    def capture(self, beside: Graph | None) -> Graph:
        return Recording(instruction_set(self.kernels.name), cast(Recording | None, beside))

    def precision(self, stored: torch.dtype | None, overflows_float16: bool) -> Precision:
        return Precision(torch.float32, torch.float32 if self._exact else stored or torch.float16)


def _processor() -> str:
    with suppress(OSError), open("/proc/cpuinfo") as lines:  # noqa: PTH123
        for line in lines:
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()
