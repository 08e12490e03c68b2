"""The physical cost of a pass and of a search: bytes over bandwidth, operations over rate, and fixed overheads.

A workload's latency follows from those in closed form, cheaply enough to judge hundreds of placements between passes.
"""

import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import Self

from ragserve.placement.layout import (
    MOST_GRAPH_TOKENS,
    MOST_HOST_TOKENS,
    PAGE_TOKENS,
    ModelShape,
    Placement,
    Split,
    Tier,
)
from ragserve.records import IndexShape

_NUDGE = 1.05
_TRIPS_A_LAYER = 4
_LOCALITY = 2.0
_CPU_OVERLAP, _GPU_OVERLAP = 1.2, 2.0  # The first is fitted to passes of 1 to 300 tokens, and the second assumed.
_LARGEST_SURPRISE = 3.0
_TELLING_STALL = 0.1  # A pass that waits for less of its time than this says little of the disk.


@dataclass(frozen=True)
class Machine:
    """`memory_bytes_per_s` is how fast products read weights, and `kv_bytes_per_s` how fast attention reads pages."""

    disk_bytes_per_s: float
    link_bytes_per_s: float
    memory_bytes_per_s: float
    kv_bytes_per_s: float
    flops: float
    attention_flops: float
    layers_per_s: float
    """Layers a second if they held no arithmetic: the cost of launching their operations."""
    stolen_bytes_per_s: float
    """The bytes whose reading takes a second from compute. A virtual disk copies on the same cores as compute."""
    host_memory_bytes_per_s: float | None = None
    host_flops: float | None = None
    host_trips_per_s: float | None = None
    """Beside a GPU: the host's own products, and round trips of activations to it. Without them it computes nothing."""
    replayed_layers_per_s: float = 20_000
    """As `layers_per_s`, where a graph replays them. The default is for a GPU: some 15 launches of about 3 µs."""
    fetches_per_s: float = 8_000
    """Layers a second whose lacking experts can be sent for: a measured 48 µs, and ten calls of about 8 µs."""


@dataclass(frozen=True)
class RetrievalCosts:
    """The defaults are those of the default embedder and scorer on a few cores."""

    batch_s: float = 0.01
    question_s: float = 0.005
    scan_bytes_per_s: float = 2e9
    score_token_s: float = 1e-4

    def search_s(self, questions: int, index: IndexShape, cached_bytes: int, disk_bytes_per_s: float) -> float:
        """A batch reads each partition that it lacks once, however many of its questions want it."""
        probed = index.probes / max(index.partitions, 1)
        missed_bytes = max(index.size_bytes - cached_bytes, 0) * (1 - (1 - probed) ** questions)
        scan_s = questions * probed * index.size_bytes / self.scan_bytes_per_s
        return self.batch_s + questions * self.question_s + scan_s + missed_bytes / disk_bytes_per_s


@dataclass(frozen=True)
class Work:
    """One pass: tokens in, rows of logits out, cached tokens read, and pairs of tokens that attention visits."""

    tokens: float
    rows: float = 1
    context: float = 0
    pairs: float = 0


@dataclass(frozen=True)
class PassCosts:
    model: ModelShape
    machine: Machine
    placement: Placement

    def pass_s(self, work: Work) -> float:
        return min(self._pass_s(work, split) for split in self.splits(work))

    def split(self, work: Work) -> Split:
        """The quickest. A few tokens go to weights in RAM, and for many the weights come to the GPU."""
        splits = self.splits(work)
        return min(splits, key=lambda split: self._pass_s(work, split)) if len(splits) > 1 else splits[0]

    def splits(self, work: Work) -> list[Split]:
        return self._splits if work.tokens <= MOST_HOST_TOKENS else self._splits[:1]

    @cached_property
    def _splits(self) -> list[Split]:
        """With half of the work each, the host and the link both stay busy."""
        machine, placement = self.machine, self.placement
        host_rates = machine.host_memory_bytes_per_s, machine.host_flops, machine.host_trips_per_s
        if placement.home is not Tier.GPU or not all(host_rates):
            return [Split()]
        in_ram = tuple(block for block, tier in enumerate(placement.tiers) if tier is Tier.RAM)
        shares = (0.0, 0.5, 1.0) if placement.ram_experts else (0.0,)
        return [Split(blocks, share) for blocks in dict.fromkeys([(), in_ram[::2], in_ram]) for share in shares]

    def _host_s(self, size_bytes: float, operations: float, trips: float) -> float:
        machine = self.machine
        if not (size_bytes and machine.host_memory_bytes_per_s and machine.host_flops and machine.host_trips_per_s):
            return 0.0
        load_s, arithmetic_s = size_bytes / machine.host_memory_bytes_per_s, 2 * operations / machine.host_flops
        return _overlapped(load_s, arithmetic_s, _CPU_OVERLAP) + trips / machine.host_trips_per_s

    def _pass_s(self, work: Work, split: Split) -> float:
        """Uploads hide behind compute, and disk reads behind both, as far as the slots let them run ahead."""
        model, compute_s = self.model, self.compute_s(work)
        copies, reads = _transfers(model, self.placement, split.blocks) if split.blocks else self._transfers
        hosted_bytes = sum(model.block_bytes[block] for block in split.blocks)
        operations = hosted_bytes / sum(model.block_bytes) * (model.layer_weights + model.head_weights) * work.tokens
        host_s = self._host_s(hosted_bytes, operations, _TRIPS_A_LAYER * len(split.blocks))
        on_device_s = copies.alongside(compute_s + host_s, self.machine.link_bytes_per_s)
        pass_s = reads.alongside(on_device_s, self.machine.disk_bytes_per_s)
        if (experts := self.model.experts) is None:
            return pass_s
        # An expert is asked for only once it is routed, unless nearly all are: so few tokens hide little of its load.
        uploaded_bytes, read_bytes = self._missed_bytes(work)
        routed_bytes = split.experts * (uploaded_bytes - read_bytes)
        pairs = experts.used * work.tokens / max(experts.touched(work.tokens) * experts.count, 1)  # To an expert.
        operations = routed_bytes / experts.rank_bytes * experts.rank_weights * pairs
        host_s = self._host_s(routed_bytes, operations, len(experts.expert_bytes))
        upload_s = (uploaded_bytes - routed_bytes) / self.machine.link_bytes_per_s
        load_s = max(upload_s, read_bytes / self.machine.disk_bytes_per_s)
        slots = self.placement.expert_slots
        overlap = experts.touched(work.tokens) * slots / (slots + experts.count / 16)
        return pass_s + max(load_s - overlap * min(load_s, compute_s), host_s)

    def compute_s(self, work: Work) -> float:
        model, machine = self.model, self.machine

        def products_s(size_bytes: float, operations: float) -> float:
            order = _GPU_OVERLAP if self.placement.home is Tier.GPU else _CPU_OVERLAP
            return _overlapped(size_bytes / machine.memory_bytes_per_s, 2 * operations / machine.flops, order)

        replays = model.graph_bytes and work.tokens <= MOST_GRAPH_TOKENS
        replayed = self.placement.tiers[: model.layers].count(self.placement.home) / model.layers if replays else 0.0
        layer_s, routed_s = replayed / machine.replayed_layers_per_s + (1 - replayed) / machine.layers_per_s, 0.0
        if experts := model.experts:
            used_bytes = experts.touched(work.tokens) * experts.count * experts.rank_bytes
            routed_s = products_s(used_bytes, experts.used * experts.rank_weights * work.tokens)
            routed_s += len(experts.expert_bytes) * layer_s + self._missed_bytes(work)[1] / machine.stolen_bytes_per_s
            if self.placement.home_experts < experts.count:
                routed_s += len(experts.expert_bytes) / machine.fetches_per_s
        return (
            model.layers * layer_s
            + routed_s
            + self._transfers[1].size_bytes / machine.stolen_bytes_per_s
            + products_s(sum(model.block_bytes[: model.layers]), model.layer_weights * work.tokens)
            + products_s(sum(model.block_bytes[model.layers :]), model.head_weights * work.rows)
            + 2 * min(work.rows, work.tokens) * model.state_bytes / machine.memory_bytes_per_s
            + work.context * model.kv_token_bytes / machine.kv_bytes_per_s
            + work.pairs * model.attention_pair_flops / machine.attention_flops
        )

    def copy_s(self, work: Work) -> float:
        return (self._transfers[0].size_bytes + self._missed_bytes(work)[0]) / self.machine.link_bytes_per_s

    def read_s(self, work: Work) -> float:
        return (self._transfers[1].size_bytes + self._missed_bytes(work)[1]) / self.machine.disk_bytes_per_s

    @property
    def token_s(self) -> float:
        """What one more token costs a pass that is already limited by arithmetic."""
        experts = self.model.experts
        weights = self.model.layer_weights + (experts.used * experts.rank_weights if experts else 0)
        return 2 * weights / self.machine.flops

    def _missed_bytes(self, work: Work) -> tuple[float, float]:
        """The experts that a pass uploads, and those that it reads.

        A pass that uses them all misses all that a tier lacks. One of few tokens misses less, since use is uneven.
        """
        experts, placement = self.model.experts, self.placement
        if experts is None:
            return 0.0, 0.0
        touched = experts.touched(work.tokens)

        def missed(held: int) -> float:
            lacking = max(0.0, 1 - held / experts.count)
            return float(touched * experts.count * experts.rank_bytes * lacking ** (1 + _LOCALITY * (1 - touched)))

        uploaded_bytes = missed(placement.gpu_experts) if placement.home is Tier.GPU else 0.0
        return uploaded_bytes, missed(placement.gpu_experts + placement.ram_experts)

    @cached_property
    def _transfers(self) -> tuple["_Transfer", "_Transfer"]:
        return _transfers(self.model, self.placement)

    def corrected(self, work: Work, observed_s: float, weight: float, stall_s: float | None = None) -> Self:
        """Moves the rates towards explaining an observed pass, which waited for the disk for `stall_s`, if known.

        From the whole time alone, a disk that is slower than its probe would be taken for slow compute. Resident layers
        would then seem to save nothing, and the planner would give them away.
        """
        if stall_s is None or not self.read_s(work):
            return self._corrected_together(work, observed_s, weight)
        disk_rate = self.machine.disk_bytes_per_s
        computing = self._with_rates(disk_bytes_per_s=math.inf)._corrected_together(work, observed_s - stall_s, weight)
        costs = computing._with_rates(disk_bytes_per_s=disk_rate)
        predicted_s = costs.pass_s(work)
        if max(stall_s, predicted_s - costs.compute_s(work)) < _TELLING_STALL * observed_s:
            return costs
        return costs._with_rates(disk_bytes_per_s=disk_rate / _surprise(observed_s, predicted_s) ** weight)

    def _corrected_together(self, work: Work, observed_s: float, weight: float) -> Self:
        """Each rate moves in proportion to its part in the pass."""
        split = self.split(work)
        predicted_s = self._pass_s(work, split)
        rates = {name: rate for name, rate in vars(self.machine).items() if rate is not None}
        parts, surprise = {}, _surprise(observed_s, predicted_s)
        for name, rate in rates.items():
            slower = self._with_rates(**{name: rate / _NUDGE})
            parts[name] = math.log(slower._pass_s(work, split) / predicted_s, _NUDGE)
        if split != Split():  # A link keeps its speed and shared cores do not, so a host that it hid takes its part.
            parts["host_memory_bytes_per_s"] += parts["link_bytes_per_s"]
            parts["link_bytes_per_s"] = 0.0
        return self._with_rates(**{name: rate / surprise ** (weight * parts[name]) for name, rate in rates.items()})

    def _with_rates(self, **rates: float) -> Self:
        return replace(self, machine=replace(self.machine, **rates))


def _surprise(observed_s: float, predicted_s: float) -> float:
    """Their ratio, within bounds: one pass that met a busy machine must not teach too much."""
    return min(max(observed_s / predicted_s, 1 / _LARGEST_SURPRISE), _LARGEST_SURPRISE)


@dataclass(frozen=True)
class _Transfer:
    """The blocks that cross one link in each pass.

    `cover` lists (share of the pass, blocks): the compute that runs while each block loads. It is uneven where
    resident blocks lie between streamed ones, and more slots even it out.
    """

    size_bytes: int = 0
    blocks: int = 0
    cover: tuple[tuple[float, int], ...] = ()

    def alongside(self, compute_s: float, bytes_per_s: float) -> float:
        load_s = self.size_bytes / bytes_per_s
        if not self.cover:
            return compute_s + load_s
        return sum(count * max(share * compute_s, load_s / self.blocks) for share, count in self.cover)


@lru_cache(maxsize=1024)
def _transfers(model: ModelShape, placement: Placement, hosted: tuple[int, ...] = ()) -> tuple[_Transfer, _Transfer]:
    """The uploads and the disk reads of a pass."""

    def transfer(moved: list[int], slots: int) -> _Transfer:
        if not moved:
            return _Transfer()
        total, ahead = len(placement.tiers), min(slots - 1, len(moved))
        ends = [*moved, *(block + total for block in moved)]
        spans = Counter(ends[i + ahead] - ends[i] for i in range(len(moved))) if ahead else {}
        cover = tuple((span / ahead / total, count) for span, count in spans.items())
        return _Transfer(sum(model.block_bytes[block] for block in moved), len(moved), cover)

    streamed = [i for i, tier in enumerate(placement.tiers) if tier is not Tier.GPU and placement.gpu_slots]
    uploaded = [block for block in streamed if block not in hosted]
    read = [i for i, tier in enumerate(placement.tiers) if tier is Tier.DISK]
    return transfer(uploaded, placement.gpu_slots), transfer(read, placement.host_slots)


def _overlapped(load_s: float, arithmetic_s: float, order: float) -> float:
    """A product hides some of its loads behind its arithmetic: none at order 1, and all as the order grows."""
    return float((load_s**order + arithmetic_s**order) ** (1 / order))


@dataclass(frozen=True)
class Workload:
    """`requests` typical questions at once. `longest_tokens` is a sequence that must fit, whatever the rest cost.

    `tokens_per_pass` is above 1 where guesses come right.
    """

    requests: int = 1
    longest_tokens: int = 0
    prompt_tokens: float = 256
    output_tokens: float = 32
    scored_tokens: float = 900
    tokens_per_pass: float = 1

    @property
    def request_tokens(self) -> float:
        return self.prompt_tokens + self.output_tokens + PAGE_TOKENS


@dataclass(frozen=True)
class Forecast:
    """`interval_s` is the time between answers while there is a backlog.

    The last three are means over the workload's requests, with `token_s` the time from one token to the next.
    """

    alone_s: float
    interval_s: float
    bottleneck: str
    mean_s: float
    first_token_s: float
    token_s: float


def forecast(costs: PassCosts, retrieval: RetrievalCosts, index: IndexShape, workload: Workload) -> Forecast:
    placement, prompt, output = costs.placement, workload.prompt_tokens, workload.output_tokens
    chunks, context = math.ceil(prompt / placement.pass_tokens), prompt + output / 2
    prefill_s = chunks * costs.pass_s(Work(prompt / chunks, 1, prompt, prompt * prompt / chunks))

    def decode_s(gained: float) -> float:
        return output / gained * costs.pass_s(Work(_tried(gained), _tried(gained), context, _tried(gained) * context))

    gained = min(1.0, workload.tokens_per_pass, key=decode_s) if workload.tokens_per_pass > 1 else 1.0
    passes, generate_s = output / gained, prefill_s + decode_s(gained)

    def retrieve_s(questions: int) -> float:
        search_s = retrieval.search_s(questions, index, placement.index_bytes, costs.machine.disk_bytes_per_s)
        return search_s / questions + workload.scored_tokens * retrieval.score_token_s

    retrieving_s, alone_s = retrieve_s(math.isqrt(workload.requests)), retrieve_s(1) + generate_s
    on_cpu = placement.home is Tier.RAM

    def reading(cohort: float) -> Work:
        """A pass that holds only prompts."""
        tokens = min(cohort * prompt, placement.pass_tokens)
        return Work(tokens, 1, prompt, tokens * prompt)

    def limits_s(cohort: float) -> dict[str, float]:
        """What an answer takes of each resource, as passes of some kinds and the number of each.

        Prompts either ride on every pass that decodes, or go first in full passes, which is better for experts.
        """
        computed, rows = prompt + passes * _tried(gained), cohort * _tried(gained)
        finished = min(cohort / (chunks + passes), placement.pass_tokens / computed)
        tokens, decoding = finished * computed, finished * passes
        mixed = Work(tokens, decoding * _tried(gained) + 1, (decoding + 1) * context, tokens * context)
        ways = [[(mixed, 1 / finished)]]
        if costs.model.experts:
            writing = Work(rows, rows, cohort * context, rows * context)
            ways.append([(reading(cohort), prompt / reading(cohort).tokens), (writing, passes / cohort)])
        all_s, way = min(((_total_s(costs.pass_s, way), way) for way in ways), key=lambda priced: priced[0])
        compute_s = _total_s(costs.compute_s, way)
        return {
            "compute": compute_s,
            "link": _total_s(costs.copy_s, way),
            "disk": _total_s(costs.read_s, way),
            "retrieval": retrieving_s,
            # Retrieval comes in lumps, so it fills a pass's waits only while it runs, and otherwise takes the cores.
            "all": max(all_s + on_cpu * retrieving_s * compute_s / all_s, retrieving_s),
        }

    # A larger cohort shares more passes, but keeps its first members waiting. The batch policy finds the best size.
    largest = max(1.0, min(workload.requests, placement.pass_rows, placement.kv_tokens / workload.request_tokens))
    largest = min(largest, placement.states or largest)
    limits, others = limits_s(largest), workload.requests - 1
    turn_s = max(generate_s + on_cpu * retrieving_s, retrieving_s)
    interval_s = min(limits.pop("all"), turn_s)
    outcomes = [(alone_s + others / 2 * turn_s, retrieve_s(1) + prefill_s + others / 2 * turn_s)]
    for cohort in (size for size in (largest, largest / 2, largest / 4) if size > 1):
        answer_s, ahead = limits_s(cohort)["all"], (cohort + 1) / 2 * prompt
        started_s = retrieve_s(1) + (workload.requests - cohort) / 2 * answer_s
        reading_s = max(ahead / reading(cohort).tokens * costs.pass_s(reading(cohort)), prefill_s)
        first_s = started_s + reading_s + (cohort - 1) / 2 * retrieving_s
        outcomes.append((max(started_s + cohort * answer_s, first_s + decode_s(gained)), first_s))
    mean_s, first_s = min(outcomes)
    bottleneck = max(limits, key=limits.__getitem__)
    return Forecast(alone_s, interval_s, bottleneck, mean_s, first_s, (mean_s - first_s) / output)


def _total_s(cost_s: Callable[[Work], float], passes: list[tuple[Work, float]]) -> float:
    return sum(count * cost_s(work) for work, count in passes)


def _tried(gained: float) -> float:
    """The tokens that a pass computes for a request, to gain so many. About half of all guesses are right."""
    return 2 * gained - 1
