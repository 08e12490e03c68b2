"""Builds an engine from a model's name and two budgets. Whatever can be refused is refused before any download."""

import logging
from dataclasses import replace
from functools import cache

from ragserve.device import explained_if_full
from ragserve.device.base import Device
from ragserve.errors import BudgetError
from ragserve.generation.engine import DeviceFullError, Engine
from ragserve.generation.running.runner import DeviceRunner
from ragserve.generation.scheduling.guessing import DraftModel
from ragserve.generation.scheduling.scheduler import Scheduler
from ragserve.memory import heap
from ragserve.memory.shares import SLACK_BYTES, headroom_bytes
from ragserve.models.demands import model_shape
from ragserve.models.source import ModelSource
from ragserve.placement.adaptation import Adapter
from ragserve.placement.budget import Budget, ceiling, host_memory, rss_bytes
from ragserve.placement.costs import PassCosts
from ragserve.placement.layout import MOST_GRAPHS, ModelShape, Placement, Tier, pages_for
from ragserve.placement.planner import Planner
from ragserve.records import Progress
from ragserve.units import MIB, format_size

log = logging.getLogger(__name__)

_GPU_LIBRARY_RAM_BYTES = 512 * MIB  # cuBLAS and the attention kernels load on first use.
_GPU_WORKSPACE_BYTES = 96 * MIB
_GPU_ROUNDING_BYTES = 2 * MIB  # The allocator rounds each large allocation up to this.
_GRAPH_POOL_BYTES = 40 * MIB  # It gives graphs memory of their own, 20 MiB at a time.
_GRAPH_LAYER_BYTES = 54 * 1024  # An allowance for the driver's own record of a layer's launches.
_DRAFT_TOKENS, _DRAFT_PASS_TOKENS, _DRAFT_SEQUENCES = 4096, 128, 4


def measure_budget(
    device: Device, shape: ModelShape, ram: str | int | None, gpu_memory: str | int | None, max_requests: int = 1
) -> Budget:
    """The ceilings, with all that the process holds now counted against them."""
    device.settle()
    heap.trim()
    reserved_bytes = _runtime_bytes() + headroom_bytes(max_requests, shape.max_context)
    budget = Budget(ceiling("ram", ram, *host_memory()), reserved_ram_bytes=reserved_bytes)
    memory = device.memory()
    if memory is None:
        return budget
    gpu_bytes = ceiling("gpu_memory", gpu_memory, memory.total_bytes, memory.free_bytes)
    return with_gpu(budget, shape, gpu_bytes, memory.context_bytes)


def _runtime_bytes() -> int:
    """What the libraries have grown by under an earlier pipeline came out of the slack, and is not counted twice."""
    return min(rss_bytes(), max(_first_rss_bytes(), rss_bytes() - SLACK_BYTES // 2))


@cache
def _first_rss_bytes() -> int:
    return rss_bytes()


def with_gpu(budget: Budget, shape: ModelShape, gpu_bytes: int, context_bytes: int) -> Budget:
    allocations = len(shape.block_bytes) + shape.layers * (2 if shape.state_bytes else 1)
    slack_bytes = _GPU_WORKSPACE_BYTES + _GPU_ROUNDING_BYTES * allocations
    if shape.graph_bytes:
        slack_bytes += _GRAPH_POOL_BYTES + MOST_GRAPHS * shape.layers * _GRAPH_LAYER_BYTES
    return replace(
        budget,
        gpu_bytes=gpu_bytes,
        reserved_gpu_bytes=context_bytes + slack_bytes,
        reserved_ram_bytes=budget.reserved_ram_bytes + _GPU_LIBRARY_RAM_BYTES,
    )


def load_engine(
    source: ModelSource, device: Device, planner: Planner, progress: Progress, draft: ModelSource | None = None
) -> tuple[Engine, DeviceRunner]:
    if draft_shape := draft.shape(device) if draft else None:
        planner = with_draft(planner, draft_shape)
    planner.context_limit()
    model = source.load(progress)
    shape = model_shape(model, model.precision(device), device.kernels)  # It is not always as config.json says.
    adapter = Adapter(replace(planner, model=shape))
    if adapter.context_limit < shape.max_context:
        log.info("This budget holds %d tokens of context, not %d", adapter.context_limit, shape.max_context)
    device.limit(planner.budget.gpu_bytes or 0)
    with explained_if_full():
        runner = DeviceRunner(device, model)
    if device.memory() is None:  # A GPU may go on computing while the thread that feeds it waits.
        adapter.stalled_s = lambda: runner.counters["prefetch_stall_s"]
    try:
        drafter = None
        if draft and draft_shape:
            costs = PassCosts(draft_shape, planner.machine, _draft_placement(draft_shape, planner.budget))
            with explained_if_full():
                runner.draft = DeviceRunner(device, draft.load(progress), runner.graphs)
            runner.draft.apply(costs.placement, progress)
            vocabulary = min(model.config.vocabulary, draft.stored.config.vocabulary)
            drafter = DraftModel(runner.draft.likeliest, costs, vocabulary)
        engine = Engine(runner, Scheduler(shape, model.long_rope_after, planner.tuning, drafter), adapter)
        engine.load(progress)
    except BaseException as error:
        runner.close()
        if isinstance(error, DeviceFullError):
            free = format_size(error.usable_bytes)
            raise BudgetError(f"the GPU filled up while the model loaded; set gpu_memory below {free}") from error
        raise
    return engine, runner


def with_draft(planner: Planner, draft: ModelShape) -> Planner:
    """A draft model is held whole, so its bytes are set aside before anything else is placed."""
    budget = planner.budget
    alone = Planner(draft, planner.machine, replace(budget, reserved_ram_bytes=0, reserved_gpu_bytes=0))
    gpu_bytes, ram_bytes = (sum(items.values()) for items in alone.footprint(_draft_placement(draft, budget)))
    gpu_bytes += _GPU_ROUNDING_BYTES * (len(draft.block_bytes) + draft.layers) if gpu_bytes else 0
    gpu_bytes, ram_bytes = gpu_bytes + budget.reserved_gpu_bytes, ram_bytes + budget.reserved_ram_bytes
    return replace(planner, budget=replace(budget, reserved_gpu_bytes=gpu_bytes, reserved_ram_bytes=ram_bytes))


def _draft_placement(draft: ModelShape, budget: Budget) -> Placement:
    on_gpu, tokens = budget.gpu_bytes is not None, min(draft.max_context, _DRAFT_TOKENS)
    experts = draft.experts.count if draft.experts else 0
    placement = Placement(
        tiers=(Tier.GPU if on_gpu else Tier.RAM,) * len(draft.block_bytes),
        table_in_ram=not on_gpu and draft.table_is_head,
        host_slots=int(on_gpu),
        gpu_slots=0,
        pass_tokens=_DRAFT_PASS_TOKENS,
        kv_pages=pages_for(tokens) + 1,
        longest_tokens=tokens,
        gpu_experts=experts if on_gpu else 0,
        ram_experts=0 if on_gpu else experts,
        expert_slots=min(experts, 2),
    )
    return draft.with_state(placement, _DRAFT_SEQUENCES)
