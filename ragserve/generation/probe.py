"""Measures the cost model's rates in a few seconds, with the real products, attention and reads but no model."""

import hashlib
import json
import logging
import math
import os
import tempfile
import time
from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import asdict, replace
from functools import reduce
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from ragserve.device import explained_if_full
from ragserve.device.base import Device
from ragserve.generation.running.graphs import Graphs
from ragserve.generation.running.host import HostExecutor
from ragserve.kernels.table import Kernels, Rotation, page_shape
from ragserve.kernels.trials import Noise, products, scattered_batch
from ragserve.memory.buffers import HostBuffer, map_pages
from ragserve.models.architecture import Architecture
from ragserve.models.demands import trials_for
from ragserve.placement.budget import watch_others
from ragserve.placement.costs import Machine
from ragserve.placement.layout import MOST_HOST_TOKENS, PAGE_TOKENS
from ragserve.records import Progress
from ragserve.units import MIB
from ragserve.weights.hub import cache_folder
from ragserve.weights.stored import Extent, TensorSpec, WeightFile, read_into, room_for

log = logging.getLogger(__name__)

Model = Architecture[TensorSpec]
Rates = dict[str, float]

_FORMAT = 5
_PROBE_BYTES = 64 * MIB  # More than a processor's caches, and within any plan's headroom.
_CONTEXT_TOKENS, _MANY_TOKENS = 256, 64
_OPERATIONS_A_LAYER, _KERNELS_A_LAYER = 60, 15
_KV_PROBE_BYTES = 16 * MIB
_QUIET_SHARE = 0.2
_FILLER = 0x3C  # This byte makes an ordinary number in every format.
_LEAST_RUNS, _LEAST_S = 3, 0.08
_SPOILT = (
    "Other programs used %.0f%% of the cores while this machine was measured, so predictions are too slow. "
    "These rates are not kept; try again when it is idle"
)


def probe(
    device: Device, architecture: Model, weight_file: Path | None, progress: Progress, level: int = logging.INFO
) -> Machine:
    """The rates for this device and model, from the cache if it has them. A spoilt probe is logged at `level`."""
    places = (weight_file, cache_folder(), *cache_folder().parents)
    drive = next(place for place in places if place and place.exists()).stat().st_dev
    bench = _Bench(device, architecture)
    forms = [(matrix.format, matrix.shape) for matrix in architecture.layers[0].values()]
    model = forms, bench.precision.kv, bench.host_can_compute
    identity = _FORMAT, device.name, device.kernels.name, torch.__version__, drive, model, bench.pinned_share
    path = cache_folder() / "probes" / f"{hashlib.sha256(repr(identity).encode()).hexdigest()[:24]}.json"
    with suppress(OSError, ValueError, TypeError):
        return Machine(**json.loads(path.read_bytes()))
    progress("Measuring this machine", 0, 1)
    others_share = watch_others()
    for _ in range(3):  # An early round can find half the rate: new threads take a while to spread over the cores.
        machine = measure(device, architecture, weight_file)
    progress("Measuring this machine", 1, 1)
    if (share := others_share()) > _QUIET_SHARE:
        log.log(level, _SPOILT, 100 * share)
        return machine
    with suppress(OSError):  # A read-only home costs a few seconds at each start, and nothing else.
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(asdict(machine)))
    return machine


@explained_if_full()
def warm_up(device: Device, architecture: Model, draft: Model | None = None) -> None:
    """Chooses and compiles the models' kernels now, so that the memory they take is counted and no answer waits."""
    models = [architecture, draft] if draft else [architecture]
    trials = list(dict.fromkeys(trial for model in models for trial in trials_for(model, model.precision(device).kv)))
    bench = _Bench(device, architecture)
    dtype = bench.precision.activations
    device.choose_kernels(trials, dtype)
    matrices = [matrix for model in models for matrix in (*model.tables, *(own for _, own in model.matrices))]
    trials += dict.fromkeys(products(matrix.format, matrix.shape[1]) for matrix in matrices if matrix.format.dtype)
    for trial in trials:
        with device.computing():
            list(trial.results(device.kernels, Noise(device.torch_device, dtype)))
        if bench.host_can_compute and trial.kernel in ("products", "feed_experts"):
            list(trial.results(device.host_kernels, Noise(torch.device("cpu"), torch.float32)))


@explained_if_full()
def measure(device: Device, architecture: Model, weight_file: Path | None) -> Machine:
    bench = _Bench(device, architecture)
    with device.computing():
        rates = bench.products() | bench.attention() | bench.replays() | bench.host()
        rates["disk_bytes_per_s"] = _disk_rate(device, weight_file)
        # Reads share the memory with compute. Timing that would be mostly noise, and the passes correct it.
        rates["stolen_bytes_per_s"] = rates["memory_bytes_per_s"]
        rates["link_bytes_per_s"] = _link_rate(device, bench.pinned_share)
    device.settle()
    return Machine(**rates)


class _Bench:
    """Work like the model's: its first layer's widest matrix, and its first attention. Rates have `Machine`'s names."""

    def __init__(self, device: Device, model: Model) -> None:
        self.precision = model.precision(device)
        self.pinned_share = min(1.0, device.pinnable_bytes / sum(own.size_bytes for own in model.tensors.values()))
        # Only beside a GPU, and only weights that its kernels read as they are stored.
        narrow = (spec.matrix(torch.empty(0)) for _, spec in model.matrices if spec.format.dtype != torch.float32)
        self.host_can_compute = device.memory() is not None and not any(map(device.host_kernels.expands, narrow))
        self._device, self._hidden_size = device, model.config.hidden_size
        self._widest = max(model.layers[0].values(), key=lambda matrix: (math.prod(matrix.shape), matrix.shape))
        self._attention = next(iter(model.config.attention.values()))

    def ones(self, *shape: int) -> Tensor:
        return torch.ones(shape, dtype=self.precision.activations, device=self._device.torch_device)

    def products(self) -> Rates:
        device = self._device
        data = torch.full((_PROBE_BYTES,), _FILLER, dtype=torch.uint8, device=device.torch_device)
        # A CPU reaches its full rate on a few tokens, and a GPU needs hundreds.
        return self._product_rates(device.kernels, data, 8 * _MANY_TOKENS if device.memory() else _MANY_TOKENS)

    def host(self) -> Rates:
        """Through the host executor itself. Its round trips have next to no work."""
        if not self.host_can_compute:
            return {}
        buffer = self._device.allocate_host(_PROBE_BYTES)
        buffer.fill(_FILLER)
        data = torch.from_numpy(buffer)
        with closing(HostExecutor(self._device)) as host:
            rates = self._product_rates(host.kernels, data, MOST_HOST_TOKENS)
            rates["trips_per_s"] = 1 / self._product_s(host.kernels, data, 1, 16)
        return {f"host_{name}": rate for name, rate in rates.items()}

    def attention(self) -> Rates:
        """The time that any call takes is part of a layer's overhead. On a GPU it may be most of the time."""
        layer, context = self._attention, _CONTEXT_TOKENS
        context_bytes = context * 2 * layer.kv_heads * layer.head_size * self.precision.kv.itemsize
        sequences = min(max(1, _KV_PROBE_BYTES // context_bytes), 32)
        call_s = self._attention_s(1, 1, PAGE_TOKENS)
        wholes_s = self._attention_s(sequences, 1, context), self._attention_s(1, context, context)
        decode_s, prefill_s = (max(whole_s - call_s, whole_s / 8) for whole_s in wholes_s)
        small = torch.ones(self._hidden_size, device=self._device.torch_device)
        launches_s = _best_s(self._device, lambda: [small * 2.0 for _ in range(_OPERATIONS_A_LAYER)])
        return {
            "kv_bytes_per_s": sequences * context_bytes / decode_s,
            "attention_flops": 4 * layer.heads * layer.head_size * context**2 / prefill_s,
            "layers_per_s": 1 / (call_s + launches_s),
        }

    def replays(self, layers: int = 16) -> Rates:
        """What the kernels of a layer take in a graph when they have next to no work."""
        x, graphs, kernels = self.ones(1, self._hidden_size), Graphs(self._device), layers * _KERNELS_A_LAYER
        pass_s = _best_s(self._device, lambda: graphs.run(None, x, lambda x: reduce(torch.mul, [x] * kernels)))
        graphs.clear()
        return {"replayed_layers_per_s": layers / pass_s}

    def _product_rates(self, kernels: Kernels, data: Tensor, tokens: int) -> Rates:
        """One token against all of `data` is bound by reading it, and `tokens` against one matrix by arithmetic."""
        (own_rows, columns), row_bytes = self._widest.shape, self._widest.row_bytes
        rows = min(len(data) // row_bytes, 64 * own_rows)
        busy_rows = min(rows, own_rows)
        return {
            "memory_bytes_per_s": rows * row_bytes / self._product_s(kernels, data, 1, rows),
            "flops": 2 * busy_rows * columns * tokens / self._product_s(kernels, data, tokens, busy_rows),
        }

    def _product_s(self, kernels: Kernels, data: Tensor, tokens: int, rows: int) -> float:
        spec = replace(self._widest, shape=(rows, self._widest.shape[1]))
        x, matrix = self.ones(tokens, spec.shape[1]), spec.matrix(data[: spec.size_bytes])
        return _best_s(self._device, lambda: kernels.products(x, [matrix]))

    def _attention_s(self, sequences: int, tokens: int, context: int) -> float:
        """For sequences that each compute their last `tokens`."""
        on, kernels, layer, kv = self._device.torch_device, self._device.kernels, self._attention, self.precision.kv
        batch = scattered_batch([(context - tokens, tokens)] * sequences, PAGE_TOKENS, on)
        shape = page_shape(layer.kv_heads, PAGE_TOKENS, layer.head_size, kv)
        cache = torch.zeros(batch.pages.numel(), *shape, dtype=kv, device=on)
        table = torch.full((context, 2, layer.head_size), 0.5, device=on)
        rotation = Rotation(table, layer.rotary.size, layer.rotary.interleaved) if layer.rotary else None
        queries, keys = (self.ones(sequences * tokens, n * layer.head_size) for n in (layer.heads, layer.kv_heads))

        def attend() -> None:
            rotated = kernels.rotate_and_store(queries, keys, keys, cache, batch, rotation)
            kernels.attend(rotated, cache, batch, layer.scores)

        return _best_s(self._device, attend)


def _disk_rate(device: Device, weight_file: Path | None) -> float:
    """Without the model's file, one is written to read."""
    if weight_file is None:
        with suppress(OSError):
            cache_folder().mkdir(parents=True, exist_ok=True)
        parent = cache_folder() if os.access(cache_folder(), os.W_OK) else None
        with tempfile.TemporaryDirectory(dir=parent) as folder, (Path(folder) / "probe").open("wb") as stream:
            stream.write(np.random.default_rng(0).bytes(_PROBE_BYTES // 2))
            stream.flush()
            os.fsync(stream.fileno())
            return _disk_rate(device, Path(stream.name))
    file = WeightFile.of(weight_file, weight_file.stat())
    extent = Extent(file, 0, min(file.size_bytes, _PROBE_BYTES // 2))
    buffer = device.allocate_host(room_for(extent.size_bytes))
    return extent.size_bytes / _best_s(device, lambda: read_into(buffer, extent))


def _link_rate(device: Device, pinned_share: float) -> float:
    """Weights that cannot be pinned are copied through the driver's own buffer, at about half the rate."""
    target = device.allocate(_PROBE_BYTES // 4)

    def copy_s(source: HostBuffer) -> float:
        source.fill(1)
        return _best_s(device, lambda: device.compute.upload(target, source))

    pinned_s = copy_s(device.allocate_host(len(target)))
    unpinned_s = copy_s(map_pages(len(target))) if pinned_share < 1 else 0.0
    return len(target) / (pinned_share * pinned_s + (1 - pinned_share) * unpinned_s)


def _best_s(device: Device, work: Callable[[], object]) -> float:
    """The first run warms up, and other programs only ever add time, so the least is the truest."""
    durations: list[float] = []
    while len(durations) < _LEAST_RUNS or sum(durations[1:]) < _LEAST_S:
        started = time.perf_counter()
        work()
        device.compute.record().synchronize()
        durations.append(time.perf_counter() - started)
    return min(durations)
