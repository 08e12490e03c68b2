"""Measures the cost model's rates in a few seconds, with the real products, attention and reads but no model."""

import hashlib
import json
import logging
import math
import os
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from dataclasses import asdict, replace
from functools import reduce
from pathlib import Path
from statistics import median

import numpy as np
import torch

from ragserve.device import explained_if_full
from ragserve.device.base import Device
from ragserve.generation.running.graphs import Graphs
from ragserve.generation.running.host import HostExecutor
from ragserve.kernels.samples import scattered_batch
from ragserve.kernels.table import Rotation, page_shape
from ragserve.kernels.trials import Feeding, Noise, Products
from ragserve.memory.buffers import HostBuffer, map_pages
from ragserve.models.architecture import Architecture
from ragserve.models.config import TABLE, Attention
from ragserve.models.trials import trials_for
from ragserve.placement.budget import watch_others
from ragserve.placement.costs import Machine
from ragserve.placement.layout import MOST_HOST_TOKENS, PAGE_TOKENS
from ragserve.records import Progress
from ragserve.units import MIB
from ragserve.weights.hub import cache_folder
from ragserve.weights.matrix import Matrix
from ragserve.weights.reader import read_into, room_for
from ragserve.weights.stored import Extent, TensorSpec, WeightFile

log = logging.getLogger(__name__)

Model = Architecture[TensorSpec]

_FORMAT = 5
_PROBE_BYTES = 64 * MIB  # More than a processor's caches, and within any plan's headroom.
_CONTEXT_TOKENS, _MANY_TOKENS = 256, 64
_BUSY_WEIGHTS = 2**22  # A product of this size keeps every core busy.
_OPERATIONS_A_LAYER, _KERNELS_A_LAYER = 60, 15
_KV_PROBE_BYTES = 16 * MIB
_QUIET_SHARE = 0.2
_LEAST_RUNS, _LEAST_S = 3, 0.08
_SPOILT = (
    "Other programs used %.0f%% of the cores while this machine was measured, so predictions are too slow. "
    "These rates are not kept; try again when it is idle"
)


def probe(
    device: Device, architecture: Model, weight_file: Path | None, progress: Progress, level: int = logging.INFO
) -> Machine:
    """The rates for this device and model, from the cache if it has them. A spoilt probe is logged at `level`."""
    drive = (
        next(place for place in (weight_file, cache_folder(), *cache_folder().parents) if place and place.exists())
        .stat()
        .st_dev
    )
    model = _layer_forms(architecture), architecture.precision(device).kv, _host_can_compute(device, architecture)
    identity = (
        _FORMAT,
        device.name,
        device.kernels.name,
        torch.__version__,
        drive,
        model,
        _pinned_share(device, architecture),
    )
    path = cache_folder() / "probes" / f"{hashlib.sha256(repr(identity).encode()).hexdigest()[:24]}.json"
    with suppress(OSError, ValueError, TypeError):
        return Machine(**json.loads(path.read_bytes()))
    progress("Measuring this machine", 0, 1)
    others_share = watch_others()
    for _ in range(2):  # The first round can find half the rate: new threads take a while to spread over the cores.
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
    dtype = architecture.precision(device).activations
    device.choose_kernels(trials, dtype)
    matrices = [matrix for model in models for block in model.blocks.values() for matrix in block.values()]
    with device.computing():
        for spec in {(matrix.format, matrix.shape[1]): matrix for matrix in matrices}.values():
            for tokens in (1, _MANY_TOKENS, 4 * _MANY_TOKENS) if device.memory() else (1, 2):
                device.kernels.products(_ones(device, architecture, tokens, spec.shape[1]), [_filler(device, spec, 64)])
        device.kernels.dequantize(_filler(device, architecture.tensors[TABLE], 1), dtype)
        for trial in trials:
            if not isinstance(trial, Products):
                list(trial.results(device.kernels, Noise(device.torch_device, dtype)))
    if _host_can_compute(device, architecture):
        for trial in trials:
            if isinstance(trial, Products | Feeding):
                list(trial.results(device.host_kernels, Noise(torch.device("cpu"), torch.float32)))


@explained_if_full()
def measure(device: Device, architecture: Model, weight_file: Path | None) -> Machine:
    with device.computing():
        memory_bytes_per_s, flops = _product_rates(device, architecture)
        attention_s, kv_bytes_per_s, attention_flops = _attention_costs(device, architecture)
        small = torch.ones(architecture.config.hidden_size, device=device.torch_device)
        layer_s = attention_s + _best_s(device, lambda: [small * 2.0 for _ in range(_OPERATIONS_A_LAYER)])
        replayed_layer_s = _replayed_layer_s(device, architecture)
        link_bytes_per_s = _link_rate(device, _pinned_share(device, architecture))
        disk_bytes_per_s, stolen_bytes_per_s = _disk_rates(device, architecture, weight_file)
        host_rates = _host_rates(device, architecture)
    device.settle()
    rates = (
        disk_bytes_per_s,
        link_bytes_per_s,
        memory_bytes_per_s,
        kv_bytes_per_s,
        flops,
        attention_flops,
        1 / layer_s,
        stolen_bytes_per_s,
    )
    return replace(Machine(*rates, *host_rates), replayed_layers_per_s=1 / replayed_layer_s)


def _layer_forms(architecture: Model) -> list[object]:
    return [(matrix.format, matrix.shape) for matrix in architecture.layers[0].values()]


def _widest(architecture: Model) -> TensorSpec:
    return max(architecture.layers[0].values(), key=lambda matrix: (math.prod(matrix.shape), matrix.shape))


def _first_attention(architecture: Model) -> Attention:
    return next(iter(architecture.config.attention.values()))


def _best_s(device: Device, work: Callable[[], object]) -> float:
    """The first run warms up, and other programs only ever add time, so the least is the truest."""
    durations: list[float] = []
    while len(durations) < _LEAST_RUNS or sum(durations[1:]) < _LEAST_S:
        started = time.perf_counter()
        work()
        device.compute.record().synchronize()
        durations.append(time.perf_counter() - started)
    return min(durations)


def _ones(device: Device, architecture: Model, *shape: int) -> torch.Tensor:
    return torch.ones(shape, dtype=architecture.precision(device).activations, device=device.torch_device)


def _filler(device: Device, spec: TensorSpec, rows: int) -> Matrix:
    """A matrix like `spec` with so many rows. This byte makes an ordinary number in every format."""
    spec = TensorSpec(spec.format, (rows, spec.shape[1]), spec.transposed)
    return spec.matrix(torch.full((spec.size_bytes,), 0x3C, dtype=torch.uint8, device=device.torch_device))


def _product_rates(device: Device, architecture: Model) -> tuple[float, float]:
    spec = _widest(architecture)
    matrix = _filler(device, spec, min(_PROBE_BYTES * spec.shape[0] // spec.size_bytes, 64 * spec.shape[0]))

    def product_s(tokens: int, matrix: Matrix) -> float:
        x = _ones(device, architecture, tokens, matrix.columns)
        return _best_s(device, lambda: device.kernels.products(x, [matrix]))

    # A CPU reaches its full rate on a few tokens, and a GPU needs hundreds.
    tokens, busy = 8 * _MANY_TOKENS if device.memory() else _MANY_TOKENS, _filler(device, spec, spec.shape[0])
    return matrix.data.nbytes / product_s(1, matrix), 2 * busy.rows * busy.columns * tokens / product_s(tokens, busy)


def _host_can_compute(device: Device, architecture: Model) -> bool:
    """Only beside a GPU, and only weights that its kernels read as they are stored."""
    blocks = [*architecture.blocks.values(), *(experts[0] for experts in architecture.experts.values())]
    matrices = (spec.matrix(torch.empty(0)) for block in blocks for spec in block.values())
    slow = (m for m in matrices if m.format.dtype != torch.float32 and device.host_kernels.expands(m))
    return device.memory() is not None and next(slow, None) is None


def _host_rates(device: Device, architecture: Model) -> tuple[float, ...]:
    """Through the host executor itself: bytes and operations a second, and round trips with next to no work."""
    if not _host_can_compute(device, architecture):
        return ()
    spec, buffer = _widest(architecture), device.allocate_host(_PROBE_BYTES)
    buffer.fill(0x3C)

    def product_s(tokens: int, rows: int) -> float:
        own, x = TensorSpec(spec.format, (rows, spec.shape[1])), _ones(device, architecture, tokens, spec.shape[1])
        return _best_s(
            device, lambda: host.kernels.products(x, [own.matrix(torch.from_numpy(buffer[: own.size_bytes]))])
        )

    row_bytes = spec.size_bytes // spec.shape[0]
    rows = min(len(buffer) // row_bytes, 64 * spec.shape[0])
    busy_rows = min(rows, spec.shape[0])
    with closing(HostExecutor(device)) as host:
        flops = 2 * busy_rows * spec.shape[1] * MOST_HOST_TOKENS / product_s(MOST_HOST_TOKENS, busy_rows)
        return rows * row_bytes / product_s(1, rows), flops, 1 / product_s(1, 16)


def _attention(device: Device, architecture: Model, sequences: int, tokens: int, context: int) -> Callable[[], object]:
    """The first layer of attention, for sequences that each compute their last `tokens`."""
    on, layer, kv = device.torch_device, _first_attention(architecture), architecture.precision(device).kv
    batch = scattered_batch([(context - tokens, tokens)] * sequences, PAGE_TOKENS, on)
    shape = page_shape(layer.kv_heads, PAGE_TOKENS, layer.head_size, kv)
    cache = torch.zeros(batch.pages.numel(), *shape, dtype=kv, device=on)
    table = torch.full((context, 2, layer.head_size), 0.5, device=on)
    rotation = Rotation(table, layer.rotary.size, layer.rotary.interleaved) if layer.rotary else None
    queries, keys = (
        _ones(device, architecture, sequences * tokens, n * layer.head_size) for n in (layer.heads, layer.kv_heads)
    )
    kernels = device.kernels
    return lambda: kernels.attend(
        kernels.rotate_and_store(queries, keys, keys, cache, batch, rotation), cache, batch, layer.scores
    )


def _attention_costs(device: Device, architecture: Model) -> tuple[float, float, float]:
    """The seconds that any call takes, then the rates of reading the cache and of arithmetic."""
    layer = _first_attention(architecture)
    token_bytes = 2 * layer.kv_heads * layer.head_size * architecture.precision(device).kv.itemsize
    sequences = min(max(1, _KV_PROBE_BYTES // (token_bytes * _CONTEXT_TOKENS)), 32)

    def attention_s(*sizes: int) -> float:
        return _best_s(device, _attention(device, architecture, *sizes))

    call_s = attention_s(1, 1, PAGE_TOKENS)

    def work_s(*sizes: int) -> float:
        """On a GPU the call may take most of the time."""
        whole_s = attention_s(*sizes)
        return max(whole_s - call_s, whole_s / 8)

    return (
        call_s,
        sequences * _CONTEXT_TOKENS * token_bytes / work_s(sequences, 1, _CONTEXT_TOKENS),
        4 * layer.heads * layer.head_size * _CONTEXT_TOKENS**2 / work_s(1, _CONTEXT_TOKENS, _CONTEXT_TOKENS),
    )


def _replayed_layer_s(device: Device, architecture: Model, layers: int = 16) -> float:
    """What the kernels of a layer take in a graph when they have next to no work."""
    x, graphs = _ones(device, architecture, 1, architecture.config.hidden_size), Graphs(device)

    def work(x: torch.Tensor) -> torch.Tensor:
        return reduce(torch.mul, [x] * layers * _KERNELS_A_LAYER)

    layer_s = _best_s(device, lambda: graphs.run(None, x, work)) / layers
    graphs.clear()
    return layer_s


def _pinned_share(device: Device, architecture: Model) -> float:
    return min(1.0, device.pinnable_bytes / sum(tensor.size_bytes for tensor in architecture.tensors.values()))


def _link_rate(device: Device, pinned_share: float) -> float:
    """Weights that cannot be pinned are copied through the driver's own buffer, at about half the rate."""
    target = device.allocate(_PROBE_BYTES // 4)

    def copy_s(source: HostBuffer) -> float:
        source.fill(1)
        return _best_s(device, lambda: device.compute.upload(target, source))

    pinned_s = copy_s(device.allocate_host(len(target)))
    unpinned_s = copy_s(map_pages(len(target))) if pinned_share < 1 else 0.0
    return len(target) / (pinned_share * pinned_s + (1 - pinned_share) * unpinned_s)


def _disk_rates(device: Device, architecture: Model, weight_file: Path | None) -> tuple[float, float]:
    """The rate of reading, and what it takes from compute. Without the model's file, one is written to read."""
    if weight_file is None:
        with suppress(OSError):
            cache_folder().mkdir(parents=True, exist_ok=True)
        parent = cache_folder() if os.access(cache_folder(), os.W_OK) else None
        with tempfile.TemporaryDirectory(dir=parent) as folder, (Path(folder) / "probe").open("wb") as stream:
            stream.write(np.random.default_rng(0).bytes(_PROBE_BYTES // 2))
            stream.flush()
            os.fsync(stream.fileno())
            return _disk_rates(device, architecture, Path(stream.name))
    stat = weight_file.stat()
    size_bytes = min(stat.st_size, _PROBE_BYTES // 2)
    extent = Extent(WeightFile.of(weight_file, stat), 0, size_bytes)
    buffer = device.allocate_host(room_for(size_bytes))
    read_s = _best_s(device, lambda: read_into(buffer, extent))

    spec = _widest(architecture)
    matrix = _filler(device, spec, _BUSY_WEIGHTS // spec.shape[1])
    x = _ones(device, architecture, _MANY_TOKENS, matrix.columns)

    def products_beside(work: Callable[[], object]) -> tuple[float, float]:
        """Products a second while another thread does `work`, and how long that took."""
        started, count = time.perf_counter(), 0
        beside = pool.submit(work)
        while not count or not beside.done():
            device.kernels.products(x, [matrix])
            device.compute.record().synchronize()
            count += 1
        beside.result()
        return count / (time.perf_counter() - started), time.perf_counter() - started

    def stolen_s() -> float:
        reads = math.ceil(_LEAST_S / read_s)
        reading, duration_s = products_beside(lambda: [read_into(buffer, extent) for _ in range(reads)])
        alone, _ = products_beside(lambda: time.sleep(duration_s))
        return (1 - reading / alone) * duration_s / reads

    with ThreadPoolExecutor(1) as pool:
        return size_bytes / read_s, size_bytes / max(median(stolen_s() for _ in range(3)), 0.02 * read_s)
