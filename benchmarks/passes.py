"""Times passes of a runner, and steps of an engine, for the benchmarks that look below the scheduler."""

import random
import time
from pathlib import Path
from statistics import median

from ragserve.device.cpu import CpuDevice
from ragserve.generation.engine import Engine
from ragserve.generation.loading import load_engine, measure_budget
from ragserve.generation.probe import probe, warm_up
from ragserve.generation.running.runner import DeviceRunner
from ragserve.generation.scheduling.sequence import Chunk, Sequence
from ragserve.kernels.carry import Carry
from ragserve.models.source import ModelSource
from ragserve.placement.layout import Tuning, pages_for
from ragserve.placement.planner import Planner
from ragserve.records import Sampling, no_progress
from ragserve.weights.fetching import open_checkpoint


def bare_engine(model: Path, tuning: Tuning, ram: int | None = None, kernels: str = "auto") -> Engine:
    """An engine on the CPU, with no retrieval beside it."""
    device, source = CpuDevice(kernels=kernels), ModelSource.of(open_checkpoint(str(model), no_progress), 1024, None)
    warm_up(device, source.architecture)
    shape, machine = source.shape(device), probe(device, source.architecture, model, no_progress)
    planner = Planner(shape, machine, measure_budget(device, shape, ram, None), tuning=tuning)
    return load_engine(source, device, planner, no_progress)[0]


def submit_random(engine: Engine, count: int, prompt_tokens: int, max_tokens: int) -> list[Sequence]:
    prompts = [random.choices(range(200, 20_000), k=prompt_tokens) for _ in range(count)]
    sequences = [Sequence(prompt, Sampling(max_tokens), lambda _: False) for prompt in prompts]
    for sequence in sequences:
        engine.submit(sequence)
    return sequences


def chunks_for(sequences: int, tokens: int, context: int = 0) -> list[Chunk]:
    """A pass in which each sequence computes `tokens` after `context` cached ones, in pages and a slot of its own."""
    chunks, pages = [], pages_for(context + tokens)
    for number in range(sequences):
        sequence = Sequence([100 + (number + at) % 400 for at in range(context + tokens)], Sampling(), lambda _: False)
        sequence.pages, sequence.cached = list(range(number * pages, (number + 1) * pages)), context
        sequence.window_pages = sequence.pages
        chunks.append(Chunk(sequence, tokens, [], Carry(number, number, tokens)))
    return chunks


def pass_s(runner: DeviceRunner, chunks: list[Chunk], repeats: int, settle: bool = True) -> float:
    """The median of passes run back to back, after one that uses up whatever the loaders had read while idle."""
    durations = []
    for _ in range(repeats + settle):
        started = time.perf_counter()
        runner.run(chunks)
        durations.append(time.perf_counter() - started)
    return median(durations[settle:])
