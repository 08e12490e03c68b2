"""The CPU's graphs. A pass is recorded as a list of kernel calls, which one team of threads runs without Python.

While it records, a kernel's call is noted and not made. So is each torch operation: as a kernel where one gives the
same bits, and otherwise as a call of torch between two lists.
"""

import ctypes
import os
import weakref
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from ragserve.kernels.cpu import jit
from ragserve.kernels.cpu.instructions import InstructionSet
from ragserve.kernels.cpu.ir import I64, Code, Variable
from ragserve.kernels.cpu.pointwise import EXACT_SWEEPS, sweep

# A call's bytes. A stage is a run of calls with no wait between them, and its first call has its state and its size.
_STATE, _FUNCTION, _MOST_THREADS, _STAGE_BYTES, _ARGUMENTS, _CALL_BYTES = 0, 8, 16, 24, 64, 256
_CLOSED = 2**32
_SPINS = 4000  # Some tens of microseconds. After that, the thread that is awaited may need this core.
_SLEEP = ctypes.CDLL("kernel32").Sleep if os.name == "nt" else ctypes.CDLL(None).usleep


class Recording(TorchDispatchMode):
    """A `device.base.Graph`. The memory of a tensor that Python has let go of serves those that are made later."""

    def __init__(self, instructions: InstructionSet, beside: "Recording | None") -> None:
        super().__init__()
        self._instructions = instructions
        self._free: dict[int, list[Any]] = beside._free if beside else defaultdict(list)
        self._steps: list[Callable[[], object]] = []
        self._stages: list[tuple[bool, list[tuple[int, bytes]]]] = []
        self.__enter__()
        jit.thread.recorder = self

    def end(self) -> None:
        jit.thread.recorder = None
        self.__exit__(None, None, None)
        self._end_list()

    def replay(self) -> None:
        for step in self._steps:
            step()

    def drop(self) -> None:
        self._steps = []

    def add_kernel(self, function: int, arguments: bytes, parallel: bool, independent: bool) -> None:
        if not self._stages or self._stages[-1][0] != parallel or (parallel and not independent):
            self._stages.append((parallel, []))
        self._stages[-1][1].append((function, arguments))

    def add_call(self, function: Callable[..., object], *arguments: Any) -> None:
        with torch._C._DisableTorchDispatch():
            self._end_list()
            self._steps.append(partial(function, *tree_map_only(Tensor, _by_address, arguments)))

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Or torch would import its compiler, which takes a second and 100 MiB.

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, options = operation.overloadpacket.__name__, kwargs or {}
        if operation._schema.is_mutable:
            if not self._sweep(name.rstrip("_"), args[0], *args[name == "copy_" :], **options):
                self.add_call(lambda args, options: operation(*args, **options), args, options)
            return args[0]
        # The operation is run for the shape of its result. No index has been computed yet, so zeros stand in.
        like = operation(*(args if operation.is_view else tree_map_only(Tensor, _harmless, args)), **options)
        if operation.is_view and (not isinstance(like, Tensor) or _start(like) == _start(args[0])):
            return like
        if not isinstance(like, Tensor):
            raise RuntimeError(f"{name} cannot be recorded")
        out = self._allocate(like)
        if operation.is_view:  # It had to copy, as `contiguous` may.
            self.__torch_dispatch__(torch.ops.aten.copy_.default, types, (out.view(args[0].shape), args[0]))
        elif name == "cat":
            dim = args[1] if len(args) > 1 else 0
            for part, room in zip(args[0], out.split([part.shape[dim] for part in args[0]], dim), strict=True):
                self.__torch_dispatch__(torch.ops.aten.copy_.default, types, (room, part))
        elif "empty" not in name and not self._sweep(name, out, *args, **options):
            self.add_call(lambda out, args, options: out.copy_(operation(*args, **options)), out, args, options)
        return out

    def _sweep(self, name: str, *operands: Any, **options: Any) -> bool:
        return name in EXACT_SWEEPS and sweep(self._instructions, name, *operands, **options)

    def _allocate(self, like: Tensor) -> Tensor:
        free = self._free[size_bytes := 1 << like.nbytes.bit_length() - (like.nbytes.bit_count() == 1)]
        memory = free.pop() if free else torch.empty(size_bytes, dtype=torch.uint8).numpy()
        weakref.finalize(lent := memory[: like.nbytes], free.append, memory).atexit = False
        return torch.from_numpy(lent).view(like.dtype).view(like.shape)

    def _end_list(self) -> None:
        rows = [
            np.array([0, function, _CLOSED if parallel else 1, len(calls) * _CALL_BYTES, 0, 0, 0, 0]).tobytes()
            + arguments.ljust(_CALL_BYTES - _ARGUMENTS, b"\0")
            for parallel, calls in self._stages
            for function, arguments in calls
        ]
        if rows:
            words = np.frombuffer(b"".join(rows), np.int64).reshape(len(rows), _CALL_BYTES // 8)
            # torch aligns its memory, so no two counters share a line.
            calls = torch.tensor(words).numpy()
            parallel = any(parallel for parallel, _ in self._stages)
            self._steps.append(partial(_run, jit.compiled(_run_calls, self._instructions), parallel, calls))
        self._stages = []


def _start(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _harmless(tensor: Tensor) -> Tensor:
    return torch.zeros_like(tensor) if tensor.dtype == torch.int64 else tensor


def _by_address(tensor: Tensor) -> Tensor:
    """The same memory, in a tensor that does not keep it from being used again."""
    storage = tensor.untyped_storage()
    memory = torch.frombuffer((ctypes.c_char * storage.nbytes()).from_address(storage.data_ptr()), dtype=torch.uint8)
    return tensor.new_empty(0).set_(memory.untyped_storage(), tensor.storage_offset(), tensor.shape, tensor.stride())


def _run(kernel: jit.Kernel, parallel: bool, calls: Any) -> None:
    calls[:, _STATE // 8] = calls[:, _ARGUMENTS // 8] = 0
    first = calls.ctypes.data
    kernel(parallel, first, first + calls.nbytes, ctypes.c_void_p.from_buffer(_SLEEP).value)


def _run_calls(code: Code, instructions: InstructionSet) -> None:
    """A stage's state counts the threads in it. The first to leave closes it, since by then every job is taken.

    So only threads that have work are waited for, and one that has lost its core between stages holds up no other.
    """
    first, end, sleep = code.integers(3)
    at = Variable(first)
    with code.while_(lambda: at.value < end):
        stage, spins = at.value, Variable(code.constant(0))
        at.value = stage + code.load(stage + _STAGE_BYTES, I64)
        with code.when(code.atomic("add", stage + _STATE, 1) < code.load(stage + _MOST_THREADS, I64)):
            with code.loop(stage, at.value, _CALL_BYTES) as call:
                code.call_at(code.load(call + _FUNCTION, I64), call + _ARGUMENTS)
            code.atomic("or", stage + _STATE, _CLOSED)
        code.atomic("add", stage + _STATE, -1)
        with code.while_(lambda: (code.load_atomic(stage + _STATE) ^ _CLOSED) > 0):
            code.call("llvm.x86.sse2.pause", None, 0)
            spins.value += 1
            with code.when(spins.value > _SPINS):
                code.call_at(sleep, code.constant(1))
