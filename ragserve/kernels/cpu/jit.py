"""Compiles a kernel at first use, keeps its machine code in the cache folder, and runs it on torch's threads."""

import ctypes
import hashlib
import struct
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import torch
from llvmlite import binding
from torch import Tensor

from ragserve.kernels.cpu.instructions import InstructionSet
from ragserve.kernels.cpu.ir import Code
from ragserve.weights import formats
from ragserve.weights.hub import cache_folder

_DIGEST_BYTES = 32
_compiling = threading.Lock()


class _Thread(threading.local):
    recorder: Any = None  # The `recording.Recording` that takes this thread's calls.


thread = _Thread()


class Kernel:
    def __init__(self, machine: Any, signature: str, machine_code: bytes) -> None:
        self._engine = binding.create_mcjit_compiler(binding.parse_assembly(""), machine)
        self._engine.add_object_file(binding.ObjectFileRef.from_data(machine_code))
        self._engine.finalize_object()
        self._address = self._engine.get_function_address("kernel")
        self._function = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(self._address)
        self._layout = struct.Struct(f"8x{signature}")  # The job counter starts at zero.
        self._buffer_type = ctypes.c_char * self._layout.size

    def __call__(self, parallel: bool, *arguments: Tensor | float | None, independent: bool = False) -> None:
        """Waking other threads costs some microseconds, so small work is not `parallel`.

        An `independent` call may start before the one before it has ended. A tensor is passed as its address.
        """
        words = (own.data_ptr() if isinstance(own, Tensor) else own or 0 for own in arguments)
        buffer = self._buffer_type.from_buffer_copy(self._layout.pack(*words))
        if thread.recorder:
            thread.recorder.add_kernel(self._address, buffer.raw, parallel, independent)
        elif parallel:
            _thread_team()(self._function, buffer, torch.get_num_threads(), 0)
        else:
            self._function(buffer)


def in_turn(function: Callable[..., object], *arguments: object) -> None:
    """Calls Python as if it were a kernel: at once, or on each replay of what is being recorded."""
    if thread.recorder:
        thread.recorder.add_call(function, *arguments)
    else:
        function(*arguments)


@cache
def compiled(write: Callable[..., None], instructions: InstructionSet, *options: object) -> Kernel:
    """The kernel that `write(code, instructions, *options)` writes. The options' `repr` must tell them apart."""
    identity = repr((_toolchain(), write.__module__, write.__name__, instructions, options))
    path = cache_folder() / "kernels" / hashlib.sha256(identity.encode()).hexdigest()[:24]
    with _compiling:
        features = ",".join(f"+{feature}" for feature in instructions.features)
        target = binding.Target.from_triple(binding.get_process_triple())
        machine = target.create_target_machine(instructions.llvm_cpu, features, opt=3, jit=True)
        contents = _read(path)
        if contents is None:
            write(code := Code(), instructions, *options)
            contents = code.signature.encode() + b"\n" + _machine_code(code, machine)
            _write(path, contents)
        signature, _, machine_code = contents.partition(b"\n")
        return Kernel(machine, signature.decode(), machine_code)


def _machine_code(code: Code, machine: Any) -> bytes:
    """The kernels are already tiled and unrolled, so little is left to optimise."""
    code.builder.ret_void()
    module = binding.parse_assembly(str(code.module))
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    passes = binding.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_simplify_cfg_pass()
    passes.run(module, binding.create_pass_builder(machine, binding.create_pipeline_tuning_options()))
    return bytes(machine.emit_object(module))


@cache
def _toolchain() -> tuple[object, ...]:
    """All else that a kernel's code depends on."""
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    here = Path(__file__).parent
    sources = [*sorted(here.glob("*.py")), here.parent / "table.py", Path(formats.__file__)]
    digest = hashlib.sha256(b"".join(source.read_bytes() for source in sources)).hexdigest()
    return digest, binding.llvm_version_info, binding.get_process_triple()


def _read(path: Path) -> bytes | None:
    with suppress(OSError):
        stored = path.read_bytes()
        if hashlib.sha256(stored[_DIGEST_BYTES:]).digest() == stored[:_DIGEST_BYTES]:
            return stored[_DIGEST_BYTES:]
    return None


def _write(path: Path, contents: bytes) -> None:
    with suppress(OSError):  # A read-only home costs a few seconds at each start, and nothing else.
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(hashlib.sha256(contents).digest() + contents)  # A reader knows a torn file by its digest.


@cache
def _thread_team() -> Callable[..., None]:
    """OpenMP's entry point in torch. A pool of our own would fight torch's idle threads for the cores."""
    try:
        team = ctypes.CDLL(torch._C.__file__).GOMP_parallel
    except (AttributeError, OSError):  # This build of torch has another runtime.
        pool = ThreadPoolExecutor(thread_name_prefix="ragserve-kernel")
        return lambda function, buffer, threads, _: [*pool.map(function, [buffer] * threads)].clear()
    team.argtypes, team.restype = (ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint), None
    return team
