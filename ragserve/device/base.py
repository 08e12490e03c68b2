"""What the engine asks of a device. Host memory is a numpy array of bytes; device memory is a tensor.

The defaults are those of a device whose memory is the host's, and whose work is done by the time the call returns.
"""

import math
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from ragserve.kernels.table import Kernels
from ragserve.kernels.trials import Trial
from ragserve.memory import heap
from ragserve.memory.buffers import HostBuffer, map_pages


def is_out_of_memory(error: BaseException) -> bool:
    """Only torch's allocator has a type for it. cuBLAS and the driver say it in words."""
    says_so = isinstance(error, RuntimeError) and ("out of memory" in str(error) or "ALLOC_FAILED" in str(error))
    return says_so or isinstance(error, torch.OutOfMemoryError)


@dataclass(frozen=True)
class Precision:
    activations: torch.dtype
    kv: torch.dtype


@dataclass(frozen=True)
class DeviceMemory:
    """`free_bytes` is what this process could hold in all; `context_bytes` of it goes to the driver."""

    total_bytes: int
    free_bytes: int
    context_bytes: int


class Event:
    """A point in a stream. Events exist only once recorded, since waiting on an unrecorded one does nothing."""

    def synchronize(self) -> None:
        """Blocks the calling thread until the stream has reached this point."""


class Stream:
    """A queue of work that runs in order, possibly long after the call that queued it. Any thread may call it."""

    def upload(self, target: Tensor, source: HostBuffer) -> None:
        target.numpy()[:] = source

    def download(self, target: HostBuffer, source: Tensor) -> None:
        target[:] = source.numpy()

    def record(self) -> Event:
        return Event()

    def wait(self, event: Event) -> None:
        """Holds this stream's later work until `event`, without blocking the caller."""


class Graph(Protocol):
    """Work for the compute stream, to be queued again by one call. It keeps addresses, and reads nothing of the host.

    Tensors made while it is captured keep their addresses for as long as it lives. It keeps no others alive.
    """

    def end(self) -> None:
        """Ends the capture, whether or not it has failed. Raises `RuntimeError` if it has."""

    def replay(self) -> None: ...

    def drop(self) -> None:
        """After this, no other graph of the device may be replayed either.

        torch frees the stream's cuBLAS workspace with any graph, though all use it (pytorch/pytorch#193402).
        """


class Device:
    name: str
    torch_device: torch.device
    kernels: Kernels
    host_kernels: Kernels
    compute = weights = kv = Stream()
    pinnable_bytes = math.inf
    """How much of the host memory that is allocated in `bulk` can be copied at full speed, as far as is known."""

    def choose_kernels(self, trials: Sequence[Trial], dtype: torch.dtype) -> None:
        """Sets `kernels` to the fastest that can be trusted with these trials, and activations of `dtype`."""

    def memory(self) -> DeviceMemory | None:
        """None where the device computes in host memory."""

    def limit(self, size_bytes: int) -> None:
        """Makes allocations fail once the process would hold more of the device's own memory than this."""

    def allocate(self, size_bytes: int) -> Tensor:
        """Bytes on the device, which the compute stream sets to zero."""
        return torch.from_numpy(map_pages(size_bytes))

    def allocate_host(self, size_bytes: int, bulk: bool = False) -> HostBuffer:
        """Page-aligned bytes that this device copies from and to at full speed.

        Where not all can be so, those in `bulk`, which hold weights or pages, give way to the buffers of every pass.
        """
        return map_pages(size_bytes)

    def computing(self) -> AbstractContextManager[object]:
        """Within it, this thread's torch operations run on the compute stream, in inference mode."""
        return torch.inference_mode()

    def capture(self, beside: Graph | None) -> Graph:
        """From now until its `end`, this thread's compute is recorded in the graph and not run.

        It shares scratch memory with `beside`, so the two must not be replayed at once.
        """
        raise NotImplementedError

    def energy_j(self) -> float | None:
        """The joules that the device has used since it was opened, if it can tell."""

    def settle(self) -> None:
        """Waits for every stream, and hands memory that is no longer referenced back to the system."""
        heap.trim()

    def precision(self, stored: torch.dtype | None, overflows_float16: bool) -> Precision:
        """`stored` is the dtype of the weights, or None if they are quantised."""
        raise NotImplementedError
