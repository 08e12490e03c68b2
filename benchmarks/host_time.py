"""The host's time for a pass of Qwen3.6-35B-A3B's shape, on a device whose calls are free. It needs no GPU.

The device holds 100 of each layer's 256 experts and RAM holds them all. Routes are random, and favour 100 experts
enough for three in four to be found on the device. Nothing is read or computed, and the device's calls are counted.
"""

import argparse
import json
import math
import os
import subprocess
import sys
import tempfile
import time
from collections import Counter
from dataclasses import replace
from itertools import accumulate
from pathlib import Path
from statistics import median
from typing import Any
from unittest import mock

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from benchmarks.passes import chunks_for
from benchmarks.rounds import ratio
from benchmarks.saved import save_results
from benchmarks.shapes import EXPERTS_35B, described
from ragserve.device.base import DeviceMemory
from ragserve.device.cpu import CpuDevice
from ragserve.generation.running.runner import DeviceRunner
from ragserve.kernels.table import REFERENCE, Routes, Routing
from ragserve.models.architecture import Architecture
from ragserve.placement.layout import Placement, Tier
from ragserve.prefetch.blocks import Block
from ragserve.records import no_progress
from ragserve.weights.stored import StoredTensor, WeightFile, room_for

_ON_DEVICE, _FAVOUR, _PROMPT_TOKENS, _PASSES, _ROUNDS = 100, 7.8, 1024, 200, 3


class FreeDevice(CpuDevice):
    """It is also its own streams and events. `own_s` is the time that it has spent making up routes."""

    def __init__(self) -> None:
        super().__init__(kernels="reference")
        self.calls: Counter[str] = Counter()
        self.own_s, self.compute, self.weights, self.kv = 0.0, self, self, self
        self.graph: _Graph | None = None
        self.is_loaded = False
        self._random = np.random.default_rng(0)
        self._favour = np.where(self._random.permutation(256) < _ON_DEVICE, math.log(_FAVOUR), 0)
        self.kernels = replace(
            REFERENCE,
            **dict.fromkeys(["rms_norm", "gate", "rotate_and_store", "attend", "convolve"], lambda x, *_: x),
            products=lambda x, matrices: [torch.empty(len(x), matrix.rows) for matrix in matrices],
            dequantize=lambda matrix, _: torch.empty(matrix.rows, matrix.columns),
            delta_rule=lambda x, *rest: x[:, : rest[-1].widths[2]],
            weighted_sum=lambda outputs, weights: outputs[: len(weights)],
            feed_experts=lambda *_: self.calls.update(["launches of experts"]),
            route=self._route,
            replayable=True,
        )

    def memory(self) -> Any:
        return DeviceMemory(2**40, 2**40, 0)

    def allocate_host(self, size_bytes: int, bulk: bool = False) -> Any:
        self._latest = super().allocate_host(size_bytes)
        return self._latest

    def capture(self, beside: object) -> Any:
        return _Graph(self)

    def upload(self, target: Tensor, source: Any) -> None:
        self.calls["copies"] += 1
        if source.base is self._latest and self.is_loaded:  # A pass's own inputs, which have the newest buffer.
            target.numpy()[:] = source

    def record(self) -> Any:
        self.calls["event calls"] += 1
        return self

    def wait(self, event: object = None) -> None:
        self.calls["event calls"] += 1

    synchronize = wait

    def routes(self, tokens: int) -> Routes:
        logits = torch.from_numpy(self._favour + self._random.gumbel(size=(tokens, 256)))
        return REFERENCE.route(logits, Routing(8), None)

    def _route(self, logits: Tensor, *_: object) -> Routes:
        routes = self.routes(len(logits))
        if self.graph:
            self.graph.routes = routes
        return routes


class _Graph(TorchFunctionMode):
    """A replay only writes new routes wherever the captured work copied them to."""

    def __init__(self, device: FreeDevice) -> None:
        super().__init__()
        self.routes: Routes | None = None
        self._device, self._copies, device.graph = device, dict[str, Tensor](), self.__enter__()

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is Tensor.copy_ and self.routes:
            self._copies |= {name: args[0] for name, own in vars(self.routes).items() if own is args[1]}
        return function(*args, **(kwargs or {}))

    def end(self) -> None:
        self._device.graph = self.__exit__(None, None, None)

    def replay(self) -> None:
        started = time.thread_time()
        self._device.calls["graph launches"] += 1
        for name, own in vars(self._device.routes(1)).items() if self._copies else ():
            self._copies[name].copy_(own)
        self._device.own_s += time.thread_time() - started

    def drop(self) -> None:
        pass


def _unread(block: Block, buffer: Any) -> list[Any]:
    starts = accumulate((room_for(tensor.size_bytes) for tensor in block.tensors), initial=0)
    return [buffer[start : start + tensor.size_bytes] for start, tensor in zip(starts, block.tensors, strict=False)]


def measure() -> dict[str, Any]:
    model, device = described(EXPERTS_35B), FreeDevice()
    with tempfile.NamedTemporaryFile() as zeros, mock.patch.object(Block, "read", _unread):
        zeros.truncate(2**30)
        file = WeightFile.of(Path(zeros.name), os.fstat(zeros.fileno()))
        tensors = {key: StoredTensor(t.format, t.shape, file=file, offset=0) for key, t in model.tensors.items()}
        runner = DeviceRunner(device, Architecture(model.config, tensors, model.max_context))
        placement = Placement((Tier.GPU,) * len(model.blocks), True, 1, 0, _PROMPT_TOKENS, 64, states=1)
        runner.apply(replace(placement, gpu_experts=_ON_DEVICE, ram_experts=256, expert_slots=64), no_progress)
        device.is_loaded = True

    def passes(count: int, tokens: int) -> dict[str, float]:
        chunks, before, durations, device.calls = chunks_for(1, tokens), runner.counters, [], Counter()
        for _ in range(count):
            started, device.own_s = time.thread_time(), 0.0
            with device.computing():
                runner.forward(chunks)
            durations.append(time.thread_time() - started - device.own_s)
        hits, misses = (runner.counters[name] - before[name] for name in ("expert_hits", "expert_misses"))
        figures = {"hits": hits / (hits + misses)} | {name: calls / count for name, calls in device.calls.items()}
        return figures | ({"host_ms": 1e3 * median(durations)} if tokens == 1 else {})

    first_prompt = passes(1, _PROMPT_TOKENS)
    passes(_PASSES // 2, 1)
    return {"first prompt": first_prompt, "token": passes(_PASSES, 1), "later prompt": passes(1, _PROMPT_TOKENS)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("other", type=Path, nargs="?", help="another checkout of ragserve, to take turns with")
    if (other := parser.parse_args().other) is None:
        print(json.dumps(measure()))
        return

    def in_tree(tree: Path) -> Any:
        command, environment = [sys.executable, "-P", __file__], os.environ | {"PYTHONPATH": str(tree)}
        return json.loads(subprocess.check_output(command, env=environment))

    rounds = [{"other": in_tree(other), "this": in_tree(Path(__file__).parents[1])} for _ in range(_ROUNDS)]
    share = ratio([one["this"]["token"]["host_ms"] / one["other"]["token"]["host_ms"] for one in rounds])
    save_results("host_time", {"share": share, "rounds": rounds})
    print(share, rounds[-1])


if __name__ == "__main__":
    main()
