"""A device with memory of its own, whose copies run as late as their events allow.

Compute runs at once, and is checked instead: it may not touch memory that a queued copy has yet to, and a copy may
not touch memory before its stream has waited for the compute that last did.
"""

import ctypes
import math
import random
import threading
import weakref
from collections import Counter, deque
from contextlib import contextmanager
from dataclasses import dataclass, field

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from ragserve.device.base import DeviceMemory, Precision
from ragserve.kernels.cpu import cpu_kernels
from ragserve.kernels.table import REFERENCE
from ragserve.memory.buffers import map_pages
from ragserve.units import GIB
from tests.simulated_graph import RaceError, SimulatedGraph, tensors_in


@dataclass
class _Allocation:
    """Stretches of it are (first byte, end). Each that compute has used is mapped to the latest time that it did."""

    size_bytes: int
    computed_at: dict = field(default_factory=dict)
    queued_copies: list = field(default_factory=list)
    freed: bool = False


@dataclass
class _Event:
    stream: "_Stream"
    copies: int
    compute_time: int

    def synchronize(self):
        device = self.stream.device
        device.refuse_in_capture("the host waits")
        with device.lock:
            device.host_waits[threading.get_ident()] += 1
            self.stream.run_until(self.copies)
            seen = device.seen_by_thread
            seen[threading.get_ident()] = max(seen.get(threading.get_ident(), -1), self.compute_time)


class _Stream:
    def __init__(self, device):
        self.device = device
        self.uploads = 0
        self._queue = deque()
        self._queued = 0
        self._compute_time = -1

    def upload(self, target, source):
        self.uploads += 1
        self._enqueue(target, source, (target.data_ptr(), source.ctypes.data))

    def download(self, target, source):
        self._enqueue(source, target, (target.ctypes.data, source.data_ptr()))

    def record(self):
        with self.device.lock:
            return _Event(self, self._queued, self._compute_time)

    def wait(self, event):
        with self.device.lock:
            self._compute_time = max(self._compute_time, event.compute_time)
            self._push(lambda: event.stream.run_until(event.copies))

    def run_until(self, copies):
        while self._queued - len(self._queue) < copies:
            self._queue.popleft()()

    def _push(self, work):
        self._queue.append(work)
        self._queued += 1

    def _enqueue(self, tensor, host, addresses):
        """Like a real copy, it holds addresses, and keeps neither end alive."""
        assert tensor.is_contiguous() and host.flags.c_contiguous and tensor.nbytes == host.nbytes
        device, size_bytes = self.device, host.nbytes
        buffer = weakref.ref(host.base if isinstance(host.base, np.ndarray) else host)
        with device.lock:
            allocation = device.allocation_of(tensor)
            known = max(self._compute_time, device.seen_by_thread.get(threading.get_ident(), -1))
            own = _stretch(tensor)
            if any(time > known and _overlap(own, used) for used, time in allocation.computed_at.items()):
                raise RaceError("a copy may run while compute still uses its memory")
            allocation.queued_copies.append(own)

            def run():
                if allocation.freed or buffer() is None:
                    raise RaceError("memory was freed while a copy was queued on it")
                ctypes.memmove(*addresses, size_bytes)
                allocation.queued_copies.remove(own)

            self._push(run)
            if device.random.random() < device.eagerness:
                self.run_until(self._queued - device.random.randrange(len(self._queue)))


class _ComputeStream(_Stream):
    def upload(self, target, source):
        self.device.refuse_in_capture("an upload")
        self.uploads += 1
        self.device.touch(target)
        _bytes(target)[:] = source

    def download(self, target, source):
        self.device.refuse_in_capture("a download")
        self.device.touch(source)
        values = _bytes(source).copy()
        self._push(lambda: target.__setitem__(slice(None), values))

    def record(self):
        self.device.refuse_in_capture("an event is recorded")
        with self.device.lock:
            self.device.time += 1
            return _Event(self, self._queued, self.device.time - 1)

    def wait(self, event):
        self.device.refuse_in_capture("a wait for another stream")
        with self.device.lock:
            event.stream.run_until(event.copies)


class _Watch(TorchDispatchMode):
    def __init__(self, device):
        super().__init__()
        self._device = device

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **(kwargs or {}))
        inputs, outputs = tensors_in([*args, *(kwargs or {}).values()]), tensors_in([result])
        if operation is torch.ops.aten.lift_fresh.default:  # Host data.
            return result
        places = {tensor.untyped_storage()._cdata for tensor in inputs}
        made = [tensor for tensor in outputs if tensor.untyped_storage()._cdata not in places]
        for tensor in made:
            self._device.adopt(tensor)
        if made or not operation.is_view:
            for tensor in inputs + made:
                self._device.touch(tensor)
        if not outputs and any(self._device.allocation_of(tensor) for tensor in inputs):
            self._device.host_waits[threading.get_ident()] += 1  # A value read back.
        return result


class SimulatedDevice:
    """`taken_bytes` is what another program holds. Seed 0 runs every copy at the last moment, and others vary."""

    name = "simulated"
    kernels, host_kernels = REFERENCE, cpu_kernels("auto")
    torch_device, pinnable_bytes = torch.device("cpu"), math.inf

    def __init__(self, total_bytes=GIB, seed=0):
        self.total_bytes = self.limit_bytes = total_bytes
        self.taken_bytes = self.used_bytes = self.peak_bytes = self.host_bytes = self.peak_host_bytes = 0
        self.random = random.Random(seed)
        self.eagerness = self.random.random() if seed else 0.0
        self.lock = threading.RLock()
        self.time = 0
        self.host_waits = Counter()
        self.seen_by_thread = {}
        self.compute, self.weights, self.kv = _ComputeStream(self), _Stream(self), _Stream(self)
        self.capturing_thread, self.workspace = None, 0  # The second counts those that cuBLAS has had.
        self._allocations = {}

    def choose_kernels(self, trials, dtype):
        pass

    def memory(self):
        return DeviceMemory(self.total_bytes, self.total_bytes - self.taken_bytes, 0)

    def limit(self, size_bytes):
        self.limit_bytes = size_bytes

    def allocate(self, size_bytes):
        with self.computing():
            return torch.zeros(size_bytes, dtype=torch.uint8)

    def allocate_host(self, size_bytes, bulk=False):
        buffer = map_pages(size_bytes)
        self._count_host(size_bytes)
        weakref.finalize(buffer, self._count_host, -size_bytes)
        return buffer

    @contextmanager
    def computing(self):
        if isinstance(torch.utils._python_dispatch._get_current_dispatch_mode(), _Watch | SimulatedGraph):
            yield
            return
        with torch.inference_mode(), _Watch(self):
            yield

    def capture(self, beside):
        return SimulatedGraph(self)

    def energy_j(self):
        return None

    def settle(self):
        for stream in (self.weights, self.kv, self.compute):
            stream.record().synchronize()

    def precision(self, stored, overflows_float16):
        return Precision(torch.float32, torch.float32)

    def refuse_in_capture(self, what):
        if self.capturing_thread == threading.get_ident():
            raise RaceError(f"{what} in a captured region")

    def allocation_of(self, tensor):
        return self._allocations.get(tensor.untyped_storage()._cdata)

    def adopt(self, tensor):
        storage = tensor.untyped_storage()
        with self.lock:
            if storage._cdata in self._allocations:
                return
            if self.used_bytes + storage.nbytes() > min(self.limit_bytes, self.total_bytes - self.taken_bytes):
                raise torch.OutOfMemoryError(f"no room for {storage.nbytes()} bytes beside {self.used_bytes}")
            self._allocations[storage._cdata] = _Allocation(storage.nbytes())
            self.used_bytes += storage.nbytes()
            self.peak_bytes = max(self.peak_bytes, self.used_bytes)
        weakref.finalize(storage, self._free, storage._cdata)

    def touch(self, tensor):
        with self.lock:
            if allocation := self.allocation_of(tensor):
                own = _stretch(tensor)
                if any(_overlap(own, queued) for queued in allocation.queued_copies):
                    raise RaceError("compute uses memory that a queued copy has yet to")
                allocation.computed_at[own] = self.time

    def _free(self, key):
        with self.lock:
            allocation = self._allocations.pop(key)
            allocation.freed = True
            self.used_bytes -= allocation.size_bytes

    def _count_host(self, size_bytes):
        with self.lock:
            self.host_bytes += size_bytes
            self.peak_host_bytes = max(self.peak_host_bytes, self.host_bytes)


def _stretch(tensor):
    first, size = tensor.storage_offset(), tensor.element_size()
    last = first + sum((count - 1) * step for count, step in zip(tensor.shape, tensor.stride(), strict=True))
    return first * size, (last + 1) * size


def _overlap(one, other):
    return one[0] < other[1] and other[0] < one[1]


def _bytes(tensor):
    with torch._C._DisableTorchDispatch():
        return tensor.numpy()
