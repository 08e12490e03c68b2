"""What the GPU check measures. Each function opens the card, and so has a process of its own."""

import logging
import random
import time
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from importlib.metadata import distributions
from logging.handlers import BufferingHandler
from pathlib import Path
from statistics import median
from typing import Any

import torch

from benchmarks.passes import chunks_for
from benchmarks.shapes import SHAPES, Values, described, shrunk, stored
from ragserve.device import open_device
from ragserve.device.base import Device
from ragserve.generation.loading import measure_budget
from ragserve.generation.probe import measure, warm_up
from ragserve.generation.running.runner import DeviceRunner
from ragserve.generation.scheduling.state import work_of
from ragserve.models.demands import model_shape
from ragserve.models.encoder import Encoder
from ragserve.models.encoder_tokens import Tokens
from ragserve.placement.costs import PassCosts, Workload
from ragserve.placement.layout import Split, Tier, Tuning
from ragserve.placement.planner import Planner
from ragserve.records import no_progress
from ragserve.units import GIB, MIB

Figures = Iterator[dict[str, Any]]
"""Each piece is saved as it comes."""

PROMPT_TOKENS, ANSWER_TOKENS = 256, 32
_BATCHES = (1, 4, 16)
_OFFLOAD_MARGIN_BYTES = 2 * GIB  # accelerate's max_memory covers weights alone, not its cache, activations or context.


@dataclass(frozen=True)
class Setting:
    """`tiny` runs the same code at a small size on any device, where its figures mean nothing."""

    folder: Path
    tiny: bool

    def device(self) -> Device:
        return open_device("auto" if self.tiny else "cuda")

    def values(self, shape: str) -> Values:
        return shrunk(SHAPES[shape]) if self.tiny else SHAPES[shape]


def describe_card(setting: Setting) -> Figures:
    device, names = setting.device(), ("torch", "triton", "transformers", "accelerate")
    versions = {name: own.version for name in names for own in distributions(name=name)}
    yield {"device": device.name, "uuid": getattr(device, "uuid", None), "cuda": torch.version.cuda, **versions}


def check_kernels(setting: Setting, shape: str) -> Figures:
    """The check of a first start, at the shape's own sizes. It warns of any kernel that it replaces."""
    device, warnings = setting.device(), _warnings()
    warm_up(device, described(setting.values(shape)))
    yield {"kernels": device.kernels.name, "warnings": [record.getMessage() for record in warnings.buffer]}


def run_ragserve(setting: Setting, shape_name: str, cap_gib: int) -> Figures:
    device, model = setting.device(), stored(described(setting.values(shape_name)), setting.folder)
    warnings = _warnings()
    warm_up(device, model)
    shape = model_shape(model, model.precision(device), device.kernels)
    machine = measure(device, model, model.head.file.path)
    budget = measure_budget(device, shape, None, cap_gib * GIB)
    device.limit(budget.gpu_bytes or 0)
    pass_sizes = (64 if setting.tiny else 512,)
    planner = Planner(shape, machine, budget, tuning=Tuning(speculation=False), pass_sizes=pass_sizes)
    length = PROMPT_TOKENS + ANSWER_TOKENS
    placement = planner.best(Workload(max(_BATCHES), 2 * length, PROMPT_TOKENS, ANSWER_TOKENS))
    costs, runner = PassCosts(shape, machine, placement), DeviceRunner(device, model)
    layers = {tier.value: placement.tiers[: shape.layers].count(tier) for tier in Tier}
    yield {
        "rates": asdict(machine),
        "layers": layers,
        "gpu_experts": placement.gpu_experts,
        "ram_experts": placement.ram_experts,
    }
    runner.apply(placement, no_progress)

    def pass_s(sequences: int, tokens: int, context: int, repeats: int, split: Split | None = None) -> float:
        """The median, after as many that warm up. Every pass has new tokens, and so new experts."""
        chunks, durations = chunks_for(sequences, tokens, context), []
        split = split or costs.split(work_of(chunks))
        for _ in range(2 * repeats):
            for chunk in chunks:
                chunk.sequence.tokens[context:] = random.choices(range(model.config.vocabulary), k=tokens)
            started = time.perf_counter()
            runner.run(chunks, split)
            durations.append(time.perf_counter() - started)
        return median(durations[repeats:])

    for tokens in sorted({min(PROMPT_TOKENS, placement.pass_tokens), placement.pass_tokens}, reverse=True):
        prefill_s, work = pass_s(1, tokens, 0, 2), work_of(chunks_for(1, tokens))
        yield {
            f"prefill {tokens}": {"tokens_per_s": tokens / prefill_s, "share_of_link": costs.copy_s(work) / prefill_s}
        }
    prompt_s, repeats = prefill_s * PROMPT_TOKENS / tokens, 2 if setting.tiny else 8
    for batch in (batch for batch in _BATCHES if batch <= (placement.states or batch)):
        context, before = min(PROMPT_TOKENS, placement.kv_pages // batch * 16 - 1), runner.counters
        seconds, work = pass_s(batch, 1, context, repeats), work_of(chunks_for(batch, 1, context))
        row = {name: runner.counters[name] - before[name] for name in ("expert_hits", "expert_misses", "graph_replays")}
        row |= {"tokens_per_s": batch / seconds, "predicted_tokens_per_s": batch / costs.pass_s(work)}
        if layers["gpu"] == shape.layers and not shape.experts and (rate := getattr(device, "memory_bytes_per_s", 0)):
            row["share_of_bandwidth"] = (sum(shape.block_bytes) + work.context * shape.kv_token_bytes) / seconds / rate
        if len(splits := costs.splits(work)) > 1:
            row["chosen_split"] = str(costs.split(work))
            row["tokens_per_s_by_split"] = {str(s): batch / pass_s(batch, 1, context, 3, s) for s in splits}
        yield {f"decode {batch}": row} | ({"answer_s": prompt_s + ANSWER_TOKENS * seconds} if batch == 1 else {})
    yield {"warnings": [record.getMessage() for record in warnings.buffer]}
    runner.close()


def run_encoder(setting: Setting) -> Figures:
    """A random ModernBERT of the default embedder's shape: on the card, within its stated bytes, and on the CPU."""
    import transformers

    special = {f"{name}_token_id": 0 for name in ("pad", "bos", "eos", "cls", "sep")}
    sizes = {"hidden_size": 384, "intermediate_size": 1536, "num_attention_heads": 12, "vocab_size": 1000}
    config = transformers.ModernBertConfig(**special, **sizes, num_hidden_layers=1 if setting.tiny else 12)
    transformers.ModernBertModel(config).save_pretrained(setting.folder / "encoder")
    device, encoder, warnings = setting.device(), Encoder.load(setting.folder / "encoder"), _warnings()
    device.choose_kernels(*encoder.trials(device))
    memory = device.memory()
    device.limit(encoder.bytes_on(device) + (memory.context_bytes if memory else 0))
    texts = [Tokens(random.choices(range(1000), k=random.randint(100, 128))) for _ in range(8 if setting.tiny else 256)]
    vectors = []
    for name, own in (("card", encoder.on(device)), ("cpu", encoder)):
        step = own.batch_tokens // 128
        own.pooled(texts[:step], mean=False)
        started = time.perf_counter()
        vectors.append(torch.cat([own.pooled(texts[at : at + step], mean=False) for at in range(0, len(texts), step)]))
        yield {f"{name}_passages_per_s": len(texts) / (time.perf_counter() - started)}
    cosine = float(torch.cosine_similarity(*vectors).min())
    yield {"least_cosine": cosine, "warnings": [record.getMessage() for record in warnings.buffer]}
    if not cosine >= 0.995:
        yield {"error": "the card's vectors are not the CPU's"}


def run_accelerate(setting: Setting, shape: str, cap_gib: int) -> Figures:
    """The same shape in bfloat16, which is what accelerate offloads."""
    # Importing these may start CUDA, after which the driver's process could not fork.
    from benchmarks.offload import answer_steps_s, random_offloaded_model

    device = setting.device()
    weights_bytes = 3 * MIB if setting.tiny else cap_gib * GIB - _OFFLOAD_MARGIN_BYTES
    max_memory: dict[int | str, int] = {0: weights_bytes} if device.memory() else {}
    model = random_offloaded_model(setting.values(shape), max_memory | {"cpu": 1024 * GIB})
    prompt_s, step_s = answer_steps_s(model, device.torch_device, 16 if setting.tiny else PROMPT_TOKENS)
    yield {"prompt_s": prompt_s, "tokens_per_s": 1 / step_s, "answer_s": prompt_s + ANSWER_TOKENS * step_s}


def _warnings() -> BufferingHandler:
    handler = BufferingHandler(1000)
    handler.setLevel(logging.WARNING)
    logging.getLogger("ragserve").addHandler(handler)
    return handler
