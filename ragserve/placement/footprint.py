"""The bytes that a placement takes, item by item."""

import math

from ragserve.placement.budget import Budget
from ragserve.placement.layout import PAGE_TOKENS, ExpertShape, ModelShape, Placement, StateKind, Tier
from ragserve.units import MIB, round_up


def footprint(model: ModelShape, budget: Budget, placement: Placement) -> tuple[dict[str, int], dict[str, int]]:
    """The items in GPU memory, and those in RAM."""

    def held(tier: Tier) -> dict[str, int]:
        sizes = [size if at is tier else 0 for size, at in zip(model.block_bytes, placement.tiers, strict=True)]
        return {"layers": sum(sizes[: model.layers]), "output_head": sum(sizes[model.layers :])}

    slot_bytes, page_bytes = max(model.block_bytes), PAGE_TOKENS * model.kv_token_bytes
    context = placement.longest_tokens

    def state(*kinds: StateKind) -> int:
        return sum(placement.capacity(kind)[0] * state_price(model, kind) for kind in kinds)

    working = {"recurrent_state": state(StateKind.RECURRENT)} if model.state_bytes else {}
    working |= {
        "kv_cache": state(StateKind.PAGES, StateKind.WINDOW),
        "activations": model.fixed_bytes
        + placement.pass_tokens * (model.token_scratch_bytes + context * model.pair_scratch_bytes)
        + placement.pass_rows * model.row_scratch_bytes
        + context * model.context_scratch_bytes,
    }
    working |= {"graphs": model.graph_bytes} if model.graph_bytes else {}
    in_ram = held(Tier.RAM)
    shared_with_head = in_ram["output_head"] if model.table_is_head else 0
    ram = {
        "runtime_and_helper_models": budget.reserved_ram_bytes,
        **in_ram,
        "embedding_table": model.table_bytes - shared_with_head if placement.table_in_ram else 0,
        "prefetch_slots": placement.host_slots * slot_bytes,
        "index_partitions": placement.index_bytes,
        "kv_spill": (placement.kv_ram_pages + 1) * page_bytes,  # One page stages moves to and from disk.
    }
    on_gpu = {}
    if experts := model.experts:
        staging = {"expert_slots": placement.expert_slots * max(experts.expert_bytes)}
        ram |= staging | {"experts": placement.ram_experts * experts.rank_bytes}
        on_gpu = staging | {"experts": placement.gpu_experts * gpu_rank_bytes(experts)}
    if budget.gpu_bytes is None:
        return {}, ram | working
    gpu = {
        "cuda_context_and_slack": budget.reserved_gpu_bytes,
        **held(Tier.GPU),
        "prefetch_slots": placement.gpu_slots * slot_bytes,
    }
    return gpu | on_gpu | working, ram | {"host_activations": model.host_scratch_bytes}


def state_price(model: ModelShape, kind: StateKind) -> int:
    """One more page or state. They are resized a layer at a time, with both copies of that layer side by side."""
    return math.ceil(model.slot_bytes(kind) * (1 + (model.largest_state_share or 1 / model.layers)))


def gpu_rank_bytes(experts: ExpertShape) -> int:
    """The GPU's allocator rounds large sizes up."""
    return experts.rank_bytes if experts.rank_bytes < MIB else round_up(experts.rank_bytes, 2 * MIB)


def spare_bytes(model: ModelShape, budget: Budget, placement: Placement) -> dict[Tier, int]:
    """What each tier has left. A negative figure means that the placement does not fit."""
    gpu, ram = footprint(model, budget, placement)
    return {
        Tier.GPU: (budget.gpu_bytes or 0) - sum(gpu.values()),
        Tier.RAM: budget.ram_bytes - sum(ram.values()),
        Tier.DISK: budget.spill_bytes - placement.kv_disk_pages * PAGE_TOKENS * model.kv_token_bytes,
    }
