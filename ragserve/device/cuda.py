"""An NVIDIA GPU as a device. It only translates; what waits for what is decided above it."""

import logging
import math
import warnings
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

import torch
from torch import Tensor

from ragserve.device.base import Device, DeviceMemory, Event, Graph, Precision, Stream, is_out_of_memory
from ragserve.errors import DeviceError, first_line
from ragserve.kernels.cpu import cpu_kernels
from ragserve.kernels.cuda.card import Card
from ragserve.kernels.cuda.check import checked_kernels
from ragserve.kernels.table import REFERENCE
from ragserve.kernels.trials import Trial
from ragserve.memory.buffers import HostBuffer, map_pages
from ragserve.units import MIB, format_size

log = logging.getLogger(__name__)

_LARGEST_CONTEXT_BYTES = 640 * MIB
_LAZY_KERNEL_BYTES = 160 * MIB  # CUDA loads a kernel's code when it is first launched.
_REGISTER_PORTABLE = 1
_WSL_DEVICE = Path("/dev/dxg")
_WSL_PINNABLE_BYTES = 512 * MIB  # It may refuse at 1 GiB in all (microsoft/WSL#14078).
_PINNING_ROOM_BYTES = 256 * MIB  # Left after a refusal, for the buffers of a pass and for the driver's own.


@dataclass(frozen=True)
class CudaEvent(Event):
    marker: torch.cuda.Event
    device: torch.device

    def synchronize(self) -> None:
        with torch.cuda.device(self.device):  # A thread with no device set would open a context on the first GPU.
            self.marker.synchronize()


class CudaStream(Stream):
    def __init__(self, device: torch.device) -> None:
        self.queue = torch.cuda.Stream(device)

    @contextmanager
    def current(self) -> Iterator[None]:
        # The current device, the current stream and inference mode all belong to the calling thread.
        with torch.cuda.device(self.queue.device), torch.cuda.stream(self.queue), torch.inference_mode():
            yield

    def upload(self, target: Tensor, source: HostBuffer) -> None:
        with self.current():
            target.copy_(torch.from_numpy(source), non_blocking=True)

    def download(self, target: HostBuffer, source: Tensor) -> None:
        with self.current():
            torch.from_numpy(target).copy_(source, non_blocking=True)

    def record(self) -> Event:
        event = torch.cuda.Event(blocking=True)  # A waiting thread sleeps, and leaves its core to retrieval.
        event.record(self.queue)
        return CudaEvent(event, self.queue.device)

    def wait(self, event: Event) -> None:
        self.queue.wait_event(cast(CudaEvent, event).marker)


class CudaGraph:
    """The compute stream must be current for each call."""

    def __init__(self, device: torch.device, beside: "CudaGraph | None") -> None:
        self._device, self._graph = device, torch.cuda.CUDAGraph()
        self._pool: Any = beside._pool if beside else torch.cuda.graph_pool_handle()
        # The loader threads go on copying and waiting meanwhile, and a finalizer may unpin memory in this one.
        self._graph.capture_begin(pool=self._pool, capture_error_mode="relaxed")

    def end(self) -> None:
        try:
            with warnings.catch_warnings(action="ignore"):  # torch warns of a graph with nothing in it.
                self._graph.capture_end()
        except RuntimeError:
            with suppress(RuntimeError, AttributeError):  # Or torch's allocator takes the capture to be still going on.
                torch._C._cuda_endAllocateToPool(self._device.index, self._pool)
            raise

    def replay(self) -> None:
        self._graph.replay()

    def drop(self) -> None:
        self._graph.reset()


class CudaDevice(Device):
    compute: CudaStream

    def __init__(self, index: int, kernels: str = "auto") -> None:
        self.name = torch.cuda.get_device_name(index)
        self.torch_device = torch.device("cuda", index)
        self.pinnable_bytes = _WSL_PINNABLE_BYTES if _WSL_DEVICE.exists() else math.inf
        self._pinned_in_bulk: dict[int, tuple[int, Callable[[], object]]] = {}  # By address: the size, and its undoing.
        self._reference_only = kernels == "reference"
        self.kernels = REFERENCE
        self.host_kernels = cpu_kernels(kernels)
        with _explained(f"the {self.name} cannot be opened", "stop the programs that nvidia-smi lists"):
            self.compute, self.weights, self.kv = (CudaStream(self.torch_device) for _ in range(3))
        properties, (major, minor) = torch.cuda.get_device_properties(index), torch.cuda.get_device_capability(index)
        self.card = Card(self.name, 10 * major + minor, properties.multi_processor_count)
        self._launch_one_kernel()
        self.uuid = str(properties.uuid)
        # The data sheet's figure. The clock is in kHz, and carries two words a cycle.
        clock, bus_bits = (getattr(properties, name, 0) for name in ("memory_clock_rate", "memory_bus_width"))
        self.memory_bytes_per_s = 2e3 * clock * bus_bits / 8
        self._first_mj = _used_mj(self.uuid)
        torch.backends.cuda.enable_cudnn_sdp(False)  # It plans anew for each shape, and every pass has new ones.
        # The driver does not say whose the used memory is. On an idle card it is all our context's.
        free, total = torch.cuda.mem_get_info(index)
        self._context_bytes = min(total - free - torch.cuda.memory_reserved(index), _LARGEST_CONTEXT_BYTES)

    def _launch_one_kernel(self) -> None:
        """torch counts a card as available even if its build has no code for it."""
        problem = f"torch {torch.__version__} cannot run on the {self.name}, which is sm_{self.card.capability}"
        build = "the CUDA 12.6 build of torch 2.14" if self.card.capability < 75 else "the newest torch and driver"
        with _explained(problem, f"install {build} (see https://pytorch.org/get-started/locally/)"), self.computing():
            torch.ones(1, device=self.torch_device).add_(1)
            torch.cuda.synchronize(self.torch_device)

    def choose_kernels(self, trials: Sequence[Trial], dtype: torch.dtype) -> None:
        if not self._reference_only:
            self.kernels = checked_kernels(self.card, self.torch_device, trials, dtype)

    def memory(self) -> DeviceMemory:
        free, total = torch.cuda.mem_get_info(self.torch_device)
        ours = torch.cuda.memory_reserved(self.torch_device) + self._context_bytes
        return DeviceMemory(total, free + ours, self._context_bytes + _LAZY_KERNEL_BYTES)

    def limit(self, size_bytes: int) -> None:
        memory = self.memory()
        share = (size_bytes - memory.context_bytes) / memory.total_bytes
        torch.cuda.set_per_process_memory_fraction(min(max(share, 0.0), 1.0), self.torch_device)

    def allocate(self, size_bytes: int) -> Tensor:
        with self.computing():
            return torch.zeros(size_bytes, dtype=torch.uint8, device=self.torch_device)

    def allocate_host(self, size_bytes: int, bulk: bool = False) -> HostBuffer:
        # torch's own pinned allocator rounds up to a power of two, which could double a layer.
        buffer = map_pages(size_bytes)
        is_wanted = size_bytes and not (bulk and self._bulk_bytes() + size_bytes > self.pinnable_bytes)
        if is_wanted and not self._pin(buffer, bulk):
            if self.pinnable_bytes == math.inf:
                pinned = format_size(self._bulk_bytes())
                log.warning("could not pin more than %s of RAM, so some copies to the GPU will be slower", pinned)
            self.pinnable_bytes = max(0, self._bulk_bytes() - _PINNING_ROOM_BYTES - (0 if bulk else size_bytes))
            torch.cuda.synchronize(self.torch_device)
            while self._bulk_bytes() > self.pinnable_bytes:
                self._pinned_in_bulk.popitem()[1][1]()
            if not bulk:
                self._pin(buffer, bulk)
        return buffer

    def _bulk_bytes(self) -> int:
        return sum(size_bytes for size_bytes, _ in list(self._pinned_in_bulk.values()))

    def _pin(self, buffer: HostBuffer, bulk: bool) -> bool:
        with self.computing():
            if int(torch.cuda.cudart().cudaHostRegister(buffer.ctypes.data, buffer.nbytes, _REGISTER_PORTABLE)):
                # The runtime keeps the code as this thread's last error, which torch raises at its next launch.
                with suppress(RuntimeError):
                    torch.ones(1, device=self.torch_device)
                return False
        unpin = weakref.finalize(buffer, self._unpin, buffer.ctypes.data)
        unpin.atexit = False
        if bulk:
            self._pinned_in_bulk[buffer.ctypes.data] = buffer.nbytes, unpin
        return True

    def _unpin(self, address: int) -> None:
        self._pinned_in_bulk.pop(address, None)
        with self.computing():
            torch.cuda.cudart().cudaHostUnregister(address)

    def computing(self) -> AbstractContextManager[None]:
        return self.compute.current()

    def capture(self, beside: Graph | None) -> Graph:
        return CudaGraph(self.torch_device, cast(CudaGraph | None, beside))

    def energy_j(self) -> float | None:
        if self._first_mj is None or (used_mj := _used_mj(self.uuid)) is None:
            return None
        return (used_mj - self._first_mj) / 1000

    def settle(self) -> None:
        with self.computing():
            torch.cuda.synchronize(self.torch_device)
            torch.cuda.empty_cache()

    def precision(self, stored: torch.dtype | None, overflows_float16: bool) -> Precision:
        dtype = torch.bfloat16 if stored is None or (stored == torch.float16 and overflows_float16) else stored
        if dtype == torch.bfloat16 and torch.cuda.get_device_capability(self.torch_device) < (8, 0):
            dtype = torch.float32 if overflows_float16 else torch.float16
        return Precision(dtype, dtype)


def _used_mj(uuid: str) -> int | None:
    """The whole card's energy, other programs' too. Cards before Volta, and some virtual ones, do not answer."""
    with suppress(ImportError):  # The GPU check installs nothing, and so may lack it.
        import pynvml

        with suppress(pynvml.NVMLError):
            pynvml.nvmlInit()
            # NVML numbers cards in its own order, and ignores CUDA_VISIBLE_DEVICES.
            return int(pynvml.nvmlDeviceGetTotalEnergyConsumption(pynvml.nvmlDeviceGetHandleByUUID(f"GPU-{uuid}")))
    return None


@contextmanager
def _explained(problem: str, cure: str) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if is_out_of_memory(error):
            raise
        raise DeviceError(f"{problem}: {first_line(error)}; {cure}") from error
