"""`ragserve plan`: the placement for a budget, and what a change would buy, from a model's configuration alone."""

import logging
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import torch

from ragserve.config import QuestionSettings, Settings
from ragserve.device import open_device
from ragserve.device.base import Precision
from ragserve.errors import BudgetError, KnowledgeBaseError, UsageError
from ragserve.generation.loading import measure_budget, with_draft, with_gpu
from ragserve.generation.probe import probe, warm_up
from ragserve.generation.schema import TRIE_TOKEN_BYTES
from ragserve.index.folder import Index
from ragserve.kernels.table import Kernels
from ragserve.memory.shares import headroom_bytes
from ragserve.models.architecture import Architecture
from ragserve.models.demands import model_shape
from ragserve.models.source import ModelSource, chat_format, open_draft
from ragserve.pipeline.profile_file import Setup, read_profile
from ragserve.placement.adaptation import LENGTH_STEP
from ragserve.placement.budget import Budget, ceiling
from ragserve.placement.costs import Forecast, RetrievalCosts, Workload
from ragserve.placement.layout import ModelShape
from ragserve.placement.planner import Planner
from ragserve.profiler.hardware import CARDS, GPU_MEMORY_SOLD, RAM_SOLD, UPGRADES, Hardware, find_hardware
from ragserve.records import IndexShape, Plan, Prediction, Progress, Quantization
from ragserve.units import GIB, MIB, round_up
from ragserve.weights.fetching import open_checkpoint
from ragserve.weights.stored import TensorSpec

# What the default context sends, as measured on public questions, and how long the answers are.
_ONE_FACT = Workload(prompt_tokens=260, output_tokens=50)
_SPREAD = Workload(prompt_tokens=1400, output_tokens=256, scored_tokens=2000)
_SHORT_PASSAGE_TOKENS, _LONG_PASSAGE_TOKENS = 125, 240
_FRAME_TOKENS = 60  # The instructions, the question and the chat template.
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
    one_fact_s: float


@dataclass(frozen=True)
class Option:
    change: str
    predicted: Prediction


@dataclass(frozen=True)
class Preview:
    """Ranges run from a question about one fact, which `plan` and `options` are for, to one of spread evidence."""

    model: str
    device: str
    plan: Plan
    max_context: int
    prompt_tokens: Range
    output_tokens: Range
    outlooks: tuple[Outlook, ...]
    options: tuple[Option, ...]


@dataclass(frozen=True)
class _Target:
    """The machine that is planned for. `shape_of` sizes a model as that machine's kernels would hold it."""

    name: str
    speed: Range
    planner: Planner
    shape_of: Callable[[Architecture[TensorSpec]], ModelShape]


def preview(settings: Settings, described: str | None, users: int | None, progress: Progress) -> Preview:
    if settings.generator_url:
        raise UsageError("with generator_url the model is placed by its own server, so there is nothing to plan")
    users = min(_USERS, settings.max_requests) if users is None else users
    if not 1 <= users <= settings.max_requests:
        raise UsageError(f"users is {users}; give a number from 1 to max_requests, which is {settings.max_requests}")
    hardware = find_hardware(described).with_ram(settings.ram) if described else None
    checkpoint = open_checkpoint(settings.model, progress)
    source = ModelSource.of(checkpoint, settings.max_context, settings.quantize, settings.kv_bits == 8)
    target = _described(hardware, source, settings) if hardware else _this_machine(source, settings, progress)
    draft = settings.draft_model and open_draft(settings.draft_model, source, chat_format(checkpoint), progress)

    def beside_draft(planner: Planner) -> Planner:
        return with_draft(planner, target.shape_of(draft.architecture)) if draft else planner

    planner = beside_draft(target.planner)
    limit = planner.context_limit()
    fact = _sized(_ONE_FACT, _SHORT_PASSAGE_TOKENS, settings, limit)
    spread = _sized(_SPREAD, _LONG_PASSAGE_TOKENS, settings, limit)
    plan, options = planner.plan(fact), []
    changes = [*_more_memory(target.planner, plan, source, hardware, settings), *_fewer_bits(target, source)]
    for change, other in changes:
        with suppress(BudgetError):
            options.append(Option(change, beside_draft(other).plan(fact).predicted))
    return Preview(
        settings.model,
        target.name,
        plan,
        limit,
        Range(fact.prompt_tokens, spread.prompt_tokens),
        Range(fact.output_tokens, spread.output_tokens),
        tuple(_outlook(planner, fact, spread, count, target.speed) for count in sorted({1, users})),
        tuple(option for option in options if _is_better(option.predicted, plan.predicted)),
    )


def _sized(usual: Workload, passage_tokens: int, settings: QuestionSettings, context_tokens: int) -> Workload:
    """That kind of question under these settings, cut to the window as a real one would be."""
    prompt, scored, retrieved = usual.prompt_tokens, usual.scored_tokens, settings.top_k * passage_tokens
    if "top_k" in settings.model_fields_set:
        prompt = min(prompt, _FRAME_TOKENS + retrieved)
    if settings.keep != "auto":
        prompt = round(_FRAME_TOKENS + settings.keep * retrieved)
        scored += retrieved if settings.keep < 1 else 0  # Each sentence is judged.
    reply = settings.reply_tokens
    written = reply if "max_tokens" in settings.model_fields_set else reply - settings.max_tokens + usual.output_tokens
    prompt = min(prompt, context_tokens - min(reply, context_tokens // 4))
    output = min(written, context_tokens - prompt)
    longest = min(round_up(int(prompt + output), LENGTH_STEP), context_tokens)
    return Workload(1, longest, prompt, output, scored)


def _outlook(planner: Planner, fact: Workload, spread: Workload, users: int, speed: Range) -> Outlook:
    def forecast(workload: Workload) -> Forecast:
        workload = replace(workload, requests=users)
        return planner.forecast(planner.best(workload), workload)

    quick, slow = forecast(replace(fact, tokens_per_pass=_COPYING_YIELD)), forecast(spread)
    return Outlook(
        users,
        first_word_s=Range(*sorted([quick.first_token_s / speed.high, slow.first_token_s / speed.low])),
        tokens_per_s=Range(*sorted([speed.high / quick.token_s, speed.low / slow.token_s])),
        answer_s=Range(*sorted([quick.mean_s / speed.high, slow.mean_s / speed.low])),
        one_fact_s=forecast(fact).mean_s,
    )


def _this_machine(source: ModelSource, settings: Settings, progress: Progress) -> _Target:
    device = open_device(settings.device, settings.kernels, settings.gpu_memory is not None)
    index = _index_shape(settings.index)
    profile = read_profile(settings.profile).if_made_for(Setup.of(settings, device.name, index))
    warm_up(device, source.architecture)
    machine = profile.machine or probe(device, source.architecture, None, progress, logging.WARNING)
    shape = source.shape(device)
    budget = measure_budget(device, shape, settings.ram, settings.gpu_memory, settings.max_requests)
    budget = replace(budget, reserved_ram_bytes=budget.reserved_ram_bytes + _loaded_later_bytes(source))
    planner = Planner(shape, machine, budget, index, profile.retrieval or RetrievalCosts(), profile.tuning)
    return _Target(
        device.name, MEASURED_SPEED, planner, lambda model: model_shape(model, model.precision(device), device.kernels)
    )


def _described(hardware: Hardware, source: ModelSource, settings: Settings) -> _Target:
    kernels = Kernels(expands=lambda matrix: False, gathers_pages=False, replayable=True)

    def shape_of(model: Architecture[TensorSpec]) -> ModelShape:
        stored = model.stored_dtype or torch.bfloat16
        precision = Precision(stored if hardware.gpu_bytes else torch.float32, torch.int8 if model.int8_kv else stored)
        return model_shape(model, precision, kernels)

    shape = shape_of(source.architecture)
    reserved_bytes = _RUNTIME_BYTES + headroom_bytes(1, shape.max_context) + _loaded_later_bytes(source)
    ram_bytes = ceiling("ram", settings.ram, hardware.ram_bytes, hardware.ram_bytes)
    budget = Budget(ram_bytes, reserved_ram_bytes=reserved_bytes)
    if hardware.gpu_bytes:
        gpu_bytes = ceiling("gpu_memory", settings.gpu_memory, hardware.gpu_bytes, hardware.gpu_bytes)
        budget = with_gpu(budget, shape, gpu_bytes, _CUDA_CONTEXT_BYTES)
    planner = Planner(shape, hardware.machine, budget, _index_shape(settings.index))
    return _Target(hardware.name, DESCRIBED_SPEED, planner, shape_of)


def _loaded_later_bytes(source: ModelSource) -> int:
    return _HELPER_BYTES + TRIE_TOKEN_BYTES * source.architecture.config.vocabulary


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
        upgrades = {CARDS[key].gpu_bytes or 0: key for key in UPGRADES}
        for size in _next_sizes(tuple(upgrades), hardware.gpu_bytes or 0):
            card = CARDS[upgrades[size]].with_ram(settings.ram)
            yield f"--hardware {upgrades[size]}", _described(card, source, settings).planner
    else:
        for size in _next_sizes(GPU_MEMORY_SOLD, budget.gpu_bytes):
            yield f"--gpu-memory {size // GIB}GiB", replace(planner, budget=replace(budget, gpu_bytes=size))


def _next_sizes(sold: tuple[int, ...], size_bytes: int) -> list[int]:
    """A budget is somewhat less than the memory that holds it, and that size is no upgrade."""
    return [size for size in sold if size > 1.15 * size_bytes][:_MOST_SIZES]


def _fewer_bits(target: _Target, source: ModelSource) -> Iterator[tuple[str, Planner]]:
    forms: tuple[Quantization, ...] = ("int8", "int4")
    for form in forms[forms.index(source.quantize) + 1 if source.quantize else 0 :]:
        if source.stored.conversions(form) != source.stored.conversions(None):
            yield f"--quantize {form}", replace(target.planner, model=target.shape_of(source.stored.quantized(form)))


def _is_better(other: Prediction, now: Prediction) -> bool:
    return max(now.answer_s / other.answer_s, other.requests_per_min / now.requests_per_min) > _WORTH_BUYING


def _index_shape(folder: Path) -> IndexShape:
    try:
        with closing(Index.open(folder)) as index:
            return index.shape()
    except KnowledgeBaseError:  # A plan is of use before anything has been ingested.
        return IndexShape()
