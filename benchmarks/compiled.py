"""Compiles the Triton kernels of the benchmark shapes for cards that need not be here, and says what each takes.

python -m benchmarks compiled                      every card, saved in results/compiled.json
python -m benchmarks compiled 86 --only attend     printed as JSON
"""

import argparse
import hashlib
import json
import re
import subprocess
import tempfile
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget

from benchmarks.saved import save_results
from benchmarks.shapes import SHAPES, described
from ragserve.kernels import cuda
from ragserve.kernels.cuda.card import Card
from ragserve.kernels.cuda.table import cuda_kernels
from ragserve.kernels.trials import Noise
from ragserve.models.demands import trials_for

SHARED_KIB = {75: 64, 86: 99, 89: 99, 90: 227, 120: 99}
"""The most shared memory that a program may have, by compute capability."""


def sources_digest() -> str:
    sources = b"".join(path.read_bytes() for path in sorted(Path(cuda.__file__).parent.glob("*.py")))
    return hashlib.sha256(sources).hexdigest()[:16]


def usage(capability: int, only: list[str] | None = None) -> dict[str, dict[str, int]]:
    """For each kernel, the number of forms compiled, and the most that any takes."""
    target, dtype = GPUTarget("cuda", capability, 32), torch.bfloat16 if capability >= 80 else torch.float16
    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_target=lambda: target, get_current_device=lambda: capability, get_current_stream=int
        )
    )
    run, compiled = triton.JITFunction.run, {}

    def compile_only(*arguments: Any, **options: Any) -> None:
        kernel = run(*arguments, **options | {"warmup": True})
        compiled[kernel.hash] = kernel

    models = [described(values) for values in SHAPES.values()]
    with mock.patch.object(triton.JITFunction, "run", compile_only):
        for trial in dict.fromkeys(t for model in models for kv in (dtype, torch.int8) for t in trials_for(model, kv)):
            if not only or trial.name in only:
                kernels = cuda_kernels(Card("", capability, 28), [trial.name])
                list(trial.results(kernels, Noise(torch.device("cpu"), dtype)))
    most: dict[str, dict[str, int]] = {}
    for kernel in compiled.values():
        earlier = most.get(kernel.name, {})
        most[kernel.name] = {name: max(size, earlier.get(name, 0)) for name, size in _sizes(kernel).items()}
        most[kernel.name]["forms"] = earlier.get("forms", 0) + 1
    return most


def _sizes(kernel: Any) -> dict[str, int]:
    with tempfile.NamedTemporaryFile() as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        report = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
    registers, spilled = map(int, re.findall(r"REG:(\d+) STACK:(\d+)", report)[0])
    return {"registers": registers, "spilled_bytes": spilled, "shared_bytes": kernel.metadata.shared}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("capabilities", type=int, nargs="*")
    parser.add_argument("--only", nargs="+", help="names of kernels or formats")
    arguments = parser.parse_args()
    cards = {capability: usage(capability, arguments.only) for capability in arguments.capabilities or SHARED_KIB}
    print(json.dumps(cards))
    if not arguments.capabilities and not arguments.only:
        save_results("compiled", {"triton": triton.__version__, "sources": sources_digest(), "cards": cards})


if __name__ == "__main__":
    main()
