"""Divides GPU memory, RAM and disk among layers, slots, KV pages and partitions, for the least predicted latency."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cache
from itertools import product

from ragserve.errors import BudgetError
from ragserve.placement.budget import Budget
from ragserve.placement.costs import Forecast, Machine, PassCosts, RetrievalCosts, Workload, forecast
from ragserve.placement.layout import PAGE_TOKENS, ModelShape, Placement, StateKind, Tier, Tuning, pages_for
from ragserve.records import IndexShape, Plan, Prediction
from ragserve.units import MIB, format_size, round_up

LEAST_CONTEXT_TOKENS = 1024
BUSY_REQUESTS = 32
_SLOTS = (2, 3, 4, 1)
_INDEX_SHARES = (1.0, 0.5, 0.0)
_SMALL_INDEX_BYTES = 16 * MIB  # Always cached: not worth a decision.
_MOST_KV_TOKENS = 32_768
_REQUEST_PAGES, _MOST_SPARE_STATES = 32, 8
_GOLDEN = 0.6180339887498949


@dataclass(frozen=True)
class Planner:
    model: ModelShape
    machine: Machine
    budget: Budget
    index: IndexShape = field(default_factory=IndexShape)
    retrieval: RetrievalCosts = field(default_factory=RetrievalCosts)
    tuning: Tuning = field(default_factory=Tuning)
    pass_sizes: tuple[int, ...] = (1024, 512, 256, 128, 64, 32)

    def best(self, workload: Workload) -> Placement:
        """Raises `BudgetError` if nothing fits."""
        if roomy := self.roomy(workload):
            return roomy
        candidates = dict.fromkeys(filter(None, map(self._filled, self._candidates(workload))))
        if not candidates:
            raise self._refusal(workload.longest_tokens)
        return min(candidates, key=lambda placement: self.forecast(placement, workload).mean_s)

    def roomy(self, workload: Workload) -> Placement | None:
        """The whole model beside a full backlog, if that fits. Then nothing is traded, and the plan never changes."""
        busy = replace(workload, requests=max(workload.requests, BUSY_REQUESTS), longest_tokens=self.model.max_context)
        roomy = self._filled(next(self._candidates(busy)))
        experts = self.model.experts.count if self.model.experts else 0
        return roomy if roomy and set(roomy.tiers) == {self._home} and roomy.home_experts == experts else None

    def forecast(self, placement: Placement, workload: Workload) -> Forecast:
        return forecast(PassCosts(self.model, self.machine, placement), self.retrieval, self.index, workload)

    def footprint(self, placement: Placement) -> tuple[dict[str, int], dict[str, int]]:
        """The bytes of each item in GPU memory, and of each in RAM."""
        model, budget = self.model, self.budget

        def held(tier: Tier) -> dict[str, int]:
            sizes = [size if at is tier else 0 for size, at in zip(model.block_bytes, placement.tiers, strict=True)]
            return {"layers": sum(sizes[: model.layers]), "output_head": sum(sizes[model.layers :])}

        slot_bytes, page_bytes = max(model.block_bytes), PAGE_TOKENS * model.kv_token_bytes
        context = placement.longest_tokens

        def state(*kinds: StateKind) -> int:
            return sum(placement.capacity(kind)[0] * model.state_price(kind) for kind in kinds)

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
            on_gpu = staging | {"experts": placement.gpu_experts * experts.gpu_rank_bytes}
        if budget.gpu_bytes is None:
            return {}, ram | working
        gpu = {
            "cuda_context_and_slack": budget.reserved_gpu_bytes,
            **held(Tier.GPU),
            "prefetch_slots": placement.gpu_slots * slot_bytes,
        }
        return gpu | on_gpu | working, ram | {"host_activations": model.host_scratch_bytes}

    def spare_bytes(self, placement: Placement) -> dict[Tier, int]:
        """What each tier has left. A negative figure means that the placement does not fit."""
        gpu, ram = self.footprint(placement)
        return {
            Tier.GPU: (self.budget.gpu_bytes or 0) - sum(gpu.values()),
            Tier.RAM: self.budget.ram_bytes - sum(ram.values()),
            Tier.DISK: self.budget.spill_bytes - placement.kv_disk_pages * PAGE_TOKENS * self.model.kv_token_bytes,
        }

    def fits(self, placement: Placement) -> bool:
        return min(self.spare_bytes(placement).values()) >= 0

    def context_limit(self) -> int:
        """The longest sequence that some plan can hold. Raises `BudgetError` if that is too short to be of use."""
        tokens, least = self.model.max_context, min(LEAST_CONTEXT_TOKENS, self.model.max_context)
        while not self.fits(self._leanest(tokens)):
            if tokens == least:
                raise self._refusal(least)
            tokens = max(least, tokens - 256)
        return tokens

    def lendable_bytes(self, context_tokens: int) -> int:
        """The RAM that the plan could do without, and still hold a sequence of this length."""
        return max(self.spare_bytes(self._leanest(context_tokens))[Tier.RAM], 0)

    def plan(self, workload: Workload) -> Plan:
        return self.describe(self.best(workload), workload)

    def describe(self, placement: Placement, workload: Workload) -> Plan:
        gpu_bytes, ram_bytes = self.footprint(placement)
        cached_bytes = min(placement.index_bytes, self.index.size_bytes)
        cached = self.index.partitions * cached_bytes // (self.index.size_bytes or 1)
        kv_pages = {Tier.GPU: 0, Tier.RAM: placement.kv_ram_pages, Tier.DISK: placement.kv_disk_pages}
        kv_pages[self._home] += placement.kv_pages
        busy = replace(workload, requests=max(workload.requests, BUSY_REQUESTS))
        loaded = self.forecast(self.best(busy), busy)
        return Plan(
            layers={tier.value: placement.tiers[: self.model.layers].count(tier) for tier in Tier},
            partitions={"ram": cached, "disk": self.index.partitions - cached},
            kv_tokens={tier.value: pages * PAGE_TOKENS for tier, pages in kv_pages.items()},
            gpu_bytes=gpu_bytes,
            ram_bytes=ram_bytes,
            gpu_budget_bytes=self.budget.gpu_bytes or 0,
            ram_budget_bytes=self.budget.ram_bytes,
            predicted=Prediction(self.forecast(placement, workload).alone_s, 60 / loaded.interval_s, loaded.bottleneck),
            experts=self._experts_by_tier(placement),
        )

    @property
    def _home(self) -> Tier:
        """The tier that compute reads."""
        return Tier.RAM if self.budget.gpu_bytes is None else Tier.GPU

    def _experts_by_tier(self, placement: Placement) -> dict[str, int]:
        if (experts := self.model.experts) is None:
            return {}
        in_ram = min(placement.ram_experts, experts.count - placement.gpu_experts)
        ranks = placement.gpu_experts, in_ram, experts.count - placement.gpu_experts - in_ram
        return {tier.value: count * len(experts.expert_bytes) for tier, count in zip(Tier, ranks, strict=True)}

    def _candidates(self, workload: Workload) -> Iterator[Placement]:
        """Each way to size all but the resident weights, the roomiest first."""
        requests = min(workload.requests, self.tuning.batch or workload.requests)
        cohorts = {requests, *(cohort for cohort in (1, 2, 4, 8, 16, 32, 64) if cohort < requests)}
        longest = max(workload.longest_tokens, 1)
        typical = min(workload.request_tokens, self.model.max_context)
        # Where all state is pages, cohorts that need as many tokens need the same.
        counts = bool(self.model.state_bytes or self.model.window_tokens)
        sizes = sorted({(max(longest, int(c * typical)), c if counts else 1) for c in cohorts} | {(longest, 1)})[::-1]
        index_shares = _INDEX_SHARES if self.index.size_bytes > _SMALL_INDEX_BYTES else [0.0]
        for pass_tokens, slots, (kv_tokens, sequences), share in product(self.pass_sizes, _SLOTS, sizes, index_shares):
            yield self.model.with_state(self._candidate(pass_tokens, slots, kv_tokens, longest, share), sequences)

    def _candidate(self, pass_tokens: int, slots: int, kv_tokens: int, longest: int, index_share: float) -> Placement:
        return Placement(
            tiers=(Tier.DISK,) * len(self.model.block_bytes),
            table_in_ram=False,
            host_slots=slots,
            gpu_slots=slots if self._home is Tier.GPU else 0,
            pass_tokens=pass_tokens,
            kv_pages=pages_for(kv_tokens),
            kv_disk_pages=self.budget.spill_bytes // (PAGE_TOKENS * self.model.kv_token_bytes),
            index_bytes=max(_SMALL_INDEX_BYTES, int(index_share * self.index.size_bytes)),
            longest_tokens=longest,
            expert_slots=slots * max(2, self.model.experts.count // 8) if self.model.experts else 0,
        )

    def _leanest(self, kv_tokens: int) -> Placement:
        return self.model.with_state(self._candidate(min(self.pass_sizes), 1, kv_tokens, kv_tokens, 0.0), 1)

    def _filled(self, candidate: Placement) -> Placement | None:
        """`candidate` with as many resident blocks as fit, and its leftovers put to use. None if it cannot fit."""
        model, slot_bytes = self.model, max(self.model.block_bytes)
        spare = self.spare_bytes(candidate)
        if min(spare.values()) < 0:
            return None
        tiers, waiting = list(candidate.tiers), list(_residency_order(model.layers, len(candidate.tiers)))
        slots = {Tier.GPU: candidate.gpu_slots, Tier.RAM: candidate.host_slots}
        for tier in dict.fromkeys([self._home, Tier.RAM]):
            # A tier that takes all the rest needs no slots, except the one that blocks are uploaded through.
            idle_slots = slots[tier] - (tier is not self._home)
            if sum(model.block_bytes[block] for block in waiting) <= spare[tier] + idle_slots * slot_bytes:
                slots[tier] -= idle_slots
                spare[tier] += idle_slots * slot_bytes
            while waiting and model.block_bytes[waiting[0]] <= spare[tier]:
                spare[tier] -= model.block_bytes[waiting[0]]
                tiers[waiting.pop(0)] = tier
        placement = replace(candidate, tiers=tuple(tiers), gpu_slots=slots[Tier.GPU], host_slots=slots[Tier.RAM])
        if experts := model.experts:  # They get what the blocks leave: every token uses a block, and few an expert.
            on_gpu = min(experts.count, spare[Tier.GPU] // experts.gpu_rank_bytes)
            in_ram = min(experts.count, spare[Tier.RAM] // experts.rank_bytes) if on_gpu < experts.count else 0
            placement = replace(placement, gpu_experts=on_gpu, ram_experts=in_ram)
        return self._with_leftovers(placement)

    def _with_leftovers(self, placement: Placement) -> Placement:
        model, page_bytes = self.model, PAGE_TOKENS * self.model.kv_token_bytes
        if self.fits(with_table := replace(placement, table_in_ram=True)):
            placement = with_table
        spare = self.spare_bytes(placement)
        # Windows and recurrent states grow with the pages, as if each further request took so many.
        price = model.state_price(StateKind.PAGES) + model.state_price(StateKind.WINDOW)
        price += -(-model.state_price(StateKind.RECURRENT) // _REQUEST_PAGES)
        most_pages = pages_for(min(_MOST_KV_TOKENS, 4 * model.max_context))
        more_pages = max(0, min(spare[self._home] // price, most_pages - placement.kv_pages))
        spill_pages = min(spare[Tier.RAM] // page_bytes, most_pages) if self._home is Tier.GPU else 0
        return replace(
            placement,
            kv_pages=placement.kv_pages + more_pages,
            window_pages=placement.window_pages and placement.window_pages + more_pages,
            states=placement.states and placement.states + min(more_pages // _REQUEST_PAGES, _MOST_SPARE_STATES),
            kv_ram_pages=spill_pages,
        )

    def _refusal(self, kv_tokens: int) -> BudgetError:
        spare = self.spare_bytes(self._leanest(max(kv_tokens, 1)))
        budgets = {Tier.GPU: ("gpu_memory", self.budget.gpu_bytes or 0), Tier.RAM: ("ram", self.budget.ram_bytes)}
        # The runtime's own size varies a little from one start to the next, so the advice leaves a margin.
        problems = [
            f"{name} of {format_size(size)} is too small for this model; "
            f"the smallest that would do is {round_up(size - spare[tier] + 16 * MIB, 16 * MIB) // MIB}MiB"
            for tier, (name, size) in budgets.items()
            if spare[tier] < 0
        ]
        return BudgetError(", and ".join(problems))


@cache
def _residency_order(layers: int, blocks: int) -> tuple[int, ...]:
    """Blocks in the order that they earn a place. The head is first, having little compute to hide its load behind.

    Any leading part of the rest is spread evenly over the layers, so one more resident layer moves no other.
    """
    return (*range(layers, blocks), *sorted(range(layers), key=lambda layer: (layer + 1) * _GOLDEN % 1))
