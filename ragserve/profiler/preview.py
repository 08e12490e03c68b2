"""`ragserve plan`: the placement for a budget, and what a change would buy, from a model's configuration alone."""

import logging
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import torch

from ragserve.compression import KEEP_FLOOR
from ragserve.config import QuestionSettings, Settings
from ragserve.device import open_device
from ragserve.device.base import Precision
from ragserve.errors import BudgetError, KnowledgeBaseError, UsageError
from ragserve.generation.grammar import TRIE_TOKEN_BYTES
from ragserve.generation.loading import measure_budget, with_draft, with_gpu
from ragserve.generation.probe import probe, warm_up
from ragserve.index.folder import Index
from ragserve.kernels.reference import REFERENCE
from ragserve.memory.shares import headroom_bytes
from ragserve.models.architecture import Architecture
from ragserve.models.sizes import model_shape
from ragserve.models.source import ModelSource, chat_format, open_draft
from ragserve.pipeline.profile_file import Setup, read_profile
from ragserve.placement.budget import Budget, ceiling
from ragserve.placement.costs import RetrievalCosts
from ragserve.placement.forecast import Workload
from ragserve.placement.layout import ModelShape
from ragserve.placement.planner import Planner
from ragserve.profiler.hardware import CARDS, GPU_MEMORY_SOLD, RAM_SOLD, UPGRADES, Hardware, find_hardware
from ragserve.records import IndexShape, Plan, Prediction, Progress, Quantization
from ragserve.units import GIB, MIB, parse_size
from ragserve.weights.fetching import open_checkpoint
from ragserve.weights.stored import TensorSpec

PASSAGE_TOKENS = 200
_FRAME_TOKENS = 80  # The instructions, the question and the chat template.
_USUAL_KEEP = 0.5
_COPYING_YIELD = 1.5  # Tokens a pass, where an answer copies much from its passages.
# Nothing is loaded here, so these stand in for what loading would measure.
_HELPER_BYTES = 160 * MIB
_RUNTIME_BYTES = 870 * MIB
_CUDA_CONTEXT_BYTES = 660 * MIB
_WORTH_BUYING = 1.05
_MOST_SIZES = 2
_USERS = 4


class Range(NamedTuple):
    low: float
    high: float


MEASURED_SPEED = Range(0.7, 1.1)
DESCRIBED_SPEED = Range(0.5, 1.15)
"""How fast a machine may prove to be, against its probe, or against the share of its data sheet that is assumed."""


@dataclass(frozen=True)
class Outlook:
    """What `users` who ask at the same moment would notice, as means over them, from a quick case to a slow one."""

    users: int
    first_word_s: Range
    tokens_per_s: Range
    answer_s: Range


def workload_for(settings: QuestionSettings, context_tokens: int, auto_keep: float = _USUAL_KEEP) -> Workload:
    """One question whose answer runs to its limit, cut to the window as a real one would be."""
    keep = auto_keep if settings.keep == "auto" else float(settings.keep)
    retrieved, reply = settings.top_k * PASSAGE_TOKENS, settings.reply_tokens
    prompt = min(round(_FRAME_TOKENS + keep * retrieved), context_tokens - min(reply, context_tokens // 4))
    output = min(reply, context_tokens - prompt)
    scored = 0.0 if settings.keep == 1 else min(1.0, 2 * (KEEP_FLOOR if settings.keep == "auto" else keep))
    return Workload(1, prompt + output, prompt, output, scored * retrieved)


def cases(settings: QuestionSettings, context_tokens: int) -> tuple[Workload, Workload]:
    """The quick case keeps the least that `keep` allows, and has guesses come right. The slow one has neither."""
    quick = replace(workload_for(settings, context_tokens, KEEP_FLOOR), tokens_per_pass=_COPYING_YIELD)
    return quick, workload_for(settings, context_tokens, 1.0)


def outlook(planner: Planner, workloads: tuple[Workload, Workload], users: int, speed: Range) -> Outlook:
    figures = []
    for workload, factor in zip(workloads, reversed(speed), strict=True):
        workload = replace(workload, requests=users)
        rates = {name: factor * rate for name, rate in vars(planner.machine).items() if rate}
        paced = replace(
            planner,
            machine=replace(planner.machine, **rates),
            retrieval=planner.retrieval.slower(1 / factor, 1 / factor),
        )
        forecast = paced.forecast(paced.best(workload), workload)
        figures.append((forecast.first_token_s, 1 / forecast.token_s, forecast.mean_s))
    return Outlook(users, *(Range(min(pair), max(pair)) for pair in zip(*figures, strict=True)))


@dataclass(frozen=True)
class Option:
    change: str
    predicted: Prediction


@dataclass(frozen=True)
class Preview:
    model: str
    device: str
    plan: Plan
    max_context: int
    prompt_tokens: Range
    output_tokens: int
    outlooks: tuple[Outlook, ...]
    options: tuple[Option, ...]


def preview(settings: Settings, described: str | None, users: int | None, progress: Progress) -> Preview:
    if settings.generator_url:
        raise UsageError("with generator_url the model is placed by its own server, so there is nothing to plan")
    users = min(_USERS, settings.max_requests) if users is None else users
    if not 1 <= users <= settings.max_requests:
        raise UsageError(f"users is {users}; give a number from 1 to max_requests, which is {settings.max_requests}")
    hardware = _with_ram(find_hardware(described), settings.ram) if described else None
    checkpoint = open_checkpoint(settings.model, progress)
    source = ModelSource.of(checkpoint, settings.max_context, settings.quantize, settings.kv_bits == 8)
    index = _index_shape(settings.index)
    if hardware is not None:
        name, shape_of = hardware.name, lambda architecture: described_shape(architecture, hardware)
        planner = described_planner(source.architecture, hardware, settings.ram, settings.gpu_memory, index)
    else:
        device = open_device(settings.device, settings.kernels, settings.gpu_memory is not None)
        name, shape_of = (
            device.name,
            lambda architecture: model_shape(architecture, architecture.precision(device), device.kernels),
        )
        profile = read_profile(settings.profile).if_made_for(Setup.of(settings, device.name, index))
        warm_up(device, source.architecture)
        machine = profile.machine or probe(device, source.architecture, None, progress, logging.WARNING)
        budget = measure_budget(device, source.shape(device), settings.ram, settings.gpu_memory, settings.max_requests)
        later_bytes = _HELPER_BYTES + TRIE_TOKEN_BYTES * source.architecture.config.vocabulary
        budget = replace(budget, reserved_ram_bytes=budget.reserved_ram_bytes + later_bytes)
        planner = Planner(
            source.shape(device), machine, budget, index, profile.retrieval or RetrievalCosts(), profile.tuning
        )

    draft = None
    if settings.draft_model:
        draft = shape_of(open_draft(settings.draft_model, source, chat_format(checkpoint), progress).architecture)

    def planned(planner: Planner) -> Planner:
        return with_draft(planner, draft) if draft else planner

    limit = planned(planner).context_limit()
    workload, (quick, slow) = workload_for(settings, limit), cases(settings, limit)

    def plan_of(planner: Planner) -> Plan:
        return planner.describe(planner.best(workload), workload)

    plan, options = plan_of(planned(planner)), []
    changes = [*_more_memory(planner, plan, source, hardware, settings), *_fewer_bits(planner, source, shape_of)]
    for change, other in changes:
        with suppress(BudgetError):
            options.append(Option(change, plan_of(planned(other)).predicted))
    speed = DESCRIBED_SPEED if hardware else MEASURED_SPEED
    return Preview(
        settings.model,
        name,
        plan,
        limit,
        Range(quick.prompt_tokens, slow.prompt_tokens),
        int(workload.output_tokens),
        tuple(outlook(planned(planner), (quick, slow), count, speed) for count in sorted({1, users})),
        tuple(option for option in options if _is_better(option.predicted, plan.predicted)),
    )


def described_shape(architecture: Architecture[TensorSpec], hardware: Hardware) -> ModelShape:
    on_gpu, stored = hardware.gpu_bytes is not None, architecture.stored_dtype or torch.bfloat16
    kernels = replace(REFERENCE, expands=lambda matrix: matrix.transposed, gathers_pages=False, replayable=True)
    precision = Precision(stored if on_gpu else torch.float32, torch.int8 if architecture.int8_kv else stored)
    return model_shape(architecture, precision, kernels)


def described_planner(
    architecture: Architecture[TensorSpec],
    hardware: Hardware,
    ram: str | int | None,
    gpu_memory: str | int | None,
    index: IndexShape,
) -> Planner:
    shape = described_shape(architecture, hardware)
    reserved_bytes = _RUNTIME_BYTES + _HELPER_BYTES + headroom_bytes(1, shape.max_context)
    reserved_bytes += TRIE_TOKEN_BYTES * architecture.config.vocabulary
    budget = Budget(ceiling("ram", ram, hardware.ram_bytes, hardware.ram_bytes), reserved_ram_bytes=reserved_bytes)
    if hardware.gpu_bytes is not None:
        gpu_bytes = ceiling("gpu_memory", gpu_memory, hardware.gpu_bytes, hardware.gpu_bytes)
        budget = with_gpu(budget, shape, gpu_bytes, _CUDA_CONTEXT_BYTES)
    return Planner(shape, hardware.machine, budget, index)


def _with_ram(hardware: Hardware, ram: str | int | None) -> Hardware:
    """A `ram` above the machine's own asks what more of it would do."""
    size_bytes = parse_size(ram, hardware.ram_bytes) if ram else 0
    return hardware.model_copy(update={"ram": size_bytes}) if size_bytes > hardware.ram_bytes else hardware


def _more_memory(
    planner: Planner, plan: Plan, source: ModelSource, hardware: Hardware | None, settings: Settings
) -> Iterator[tuple[str, Planner]]:
    """The next sizes that are sold, of whichever memory is short. For a card that was named, other cards."""
    budget = planner.budget
    if plan.layers["disk"] or plan.experts.get("disk") or plan.partitions["disk"]:
        owned_bytes = hardware.ram_bytes if hardware and not settings.ram else budget.ram_bytes
        for size in _next_sizes(RAM_SOLD, owned_bytes):
            yield f"--ram {size // GIB}GiB", replace(planner, budget=replace(budget, ram_bytes=size))
    experts_off_gpu = plan.experts.get("ram") or plan.experts.get("disk")
    if not budget.gpu_bytes or not (plan.layers["gpu"] < planner.model.layers or experts_off_gpu):
        return
    if hardware and hardware.name in (card.name for card in CARDS.values()) and not settings.gpu_memory:
        cards = {CARDS[key].gpu_bytes or 0: key for key in UPGRADES}
        for size in _next_sizes(tuple(cards), hardware.gpu_bytes or 0):
            card = _with_ram(CARDS[cards[size]], settings.ram)
            other = described_planner(source.architecture, card, settings.ram, None, planner.index)
            yield f"--hardware {cards[size]}", other
    else:
        for size in _next_sizes(GPU_MEMORY_SOLD, budget.gpu_bytes):
            yield f"--gpu-memory {size // GIB}GiB", replace(planner, budget=replace(budget, gpu_bytes=size))


def _next_sizes(sold: tuple[int, ...], size_bytes: int) -> list[int]:
    """A budget is somewhat less than the memory that holds it, and that size is no upgrade."""
    return [size for size in sold if size > 1.15 * size_bytes][:_MOST_SIZES]


def _fewer_bits(
    planner: Planner, source: ModelSource, shape_of: Callable[[Architecture[TensorSpec]], ModelShape]
) -> Iterator[tuple[str, Planner]]:
    forms: tuple[Quantization, ...] = ("int8", "int4")
    for form in forms[forms.index(source.quantize) + 1 if source.quantize else 0 :]:
        if source.stored.conversions(form) != source.stored.conversions(None):
            yield f"--quantize {form}", replace(planner, model=shape_of(source.stored.quantized(form)))


def _is_better(other: Prediction, now: Prediction) -> bool:
    return max(now.answer_s / other.answer_s, other.requests_per_min / now.requests_per_min) > _WORTH_BUYING


def _index_shape(folder: Path) -> IndexShape:
    try:
        with closing(Index.open(folder)) as index:
            return index.shape()
    except KnowledgeBaseError:  # A plan is of use before anything has been ingested.
        return IndexShape()
