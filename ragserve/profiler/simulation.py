"""Runs the real engine, scheduler and adapter on a virtual clock, with passes that cost what the model predicts."""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import cycle

from ragserve.generation.engine import Engine
from ragserve.generation.scheduling import sequence
from ragserve.generation.scheduling.pages import Move, Store
from ragserve.generation.scheduling.scheduler import Scheduler
from ragserve.generation.scheduling.state import work_of
from ragserve.placement.adaptation import Adapter, Upstream
from ragserve.placement.costs import PassCosts
from ragserve.placement.layout import PAGE_TOKENS, Placement, Split, StateKind, Tier
from ragserve.placement.planner import Planner
from ragserve.records import Progress, Sampling, no_progress

_END = -1


@dataclass(frozen=True)
class Exchange:
    """A request as it went: its tokens, and the time that searching and scoring for it took."""

    prompt: list[int]
    answer: list[int]
    retrieve_s: float


def simulate(planner: Planner, exchanges: Sequence[Exchange], arrivals: Sequence[float]) -> list[float]:
    """The predicted latency of each arrival. `exchanges` are used in turn, as often as needed."""
    arrivals = sorted(arrivals)
    requests = list(zip(arrivals, cycle(exchanges)))
    retrievals, free_at = [], 0.0
    for arrival, exchange in requests:
        retrievals.append((max(arrival, free_at), free_at := max(arrival, free_at) + exchange.retrieve_s))
    runner = VirtualRunner(planner, retrievals if planner.budget.gpu_bytes is None else [])
    engine = Engine(runner, Scheduler(planner.model, None, planner.tuning), Adapter(planner), lambda: runner.now)
    engine.load(no_progress)
    runner.now = 0.0

    latencies, handed = [0.0] * len(requests), 0

    def hand_over(number: int) -> None:
        arrival, exchange = requests[number]
        # A new request would share only the instructions with an earlier one, so a reused prompt is made to differ.
        lap, shared = number // len(exchanges), 2 * PAGE_TOKENS
        prompt = [*exchange.prompt[:shared], *([-1 - lap] if lap else []), *exchange.prompt[shared:]]
        request = sequence.Sequence(
            prompt[: engine.scheduler.max_context - 1], Sampling(len(exchange.answer)), lambda _: False
        )
        runner.answers[request] = exchange.answer
        request.future.add_done_callback(lambda _: latencies.__setitem__(number, runner.now - arrival))
        engine.submit(request)

    while True:
        while handed < len(requests) and retrievals[handed][1] <= runner.now:
            hand_over(handed)
            handed += 1
        engine.expect(Upstream(bisect_right(arrivals, runner.now) - handed, planner.index))
        if not engine.step():
            if handed == len(requests):
                return latencies
            runner.now = max(runner.now, min(retrievals[handed][1], runner.now + 1.0))


class VirtualRunner:
    """`retrievals` are the spans in which retrieval takes the cores that a pass computes on."""

    def __init__(self, planner: Planner, retrievals: list[tuple[float, float]]) -> None:
        self.now = 0.0
        self.counters: dict[str, float] = {}
        self.answers: dict[sequence.Sequence, list[int]] = {}
        self._model, self._machine, self._retrievals = planner.model, planner.machine, retrievals
        self._costs: PassCosts | None = None

    def apply(self, placement: Placement, progress: Progress) -> None:
        before = self._costs.placement.tiers if self._costs else placement.tiers
        for size_bytes, old, new in zip(self._model.block_bytes, before, placement.tiers, strict=True):
            if new not in (old, Tier.DISK):
                self._copy(size_bytes, uses_disk=old is not Tier.RAM)
        self._costs = PassCosts(self._model, self._machine, placement)

    def move(self, moves: list[tuple[StateKind, Move]]) -> None:
        for kind, move in moves:
            self._copy(self._model.slot_bytes(kind), uses_disk=Store.DISK in (move.source[0], move.target[0]))

    def _copy(self, size_bytes: int, uses_disk: bool) -> None:
        self.now += size_bytes / (self._machine.disk_bytes_per_s if uses_disk else self._machine.link_bytes_per_s)

    def run(self, chunks: list[sequence.Chunk], split: Split) -> list[list[int]]:
        """The cost of a pass is already that of its best split."""
        assert self._costs is not None
        work = work_of(chunks)
        compute_end = self.now + self._costs.compute_s(work)
        for start, end in self._retrievals:
            if end > self.now and start < compute_end:  # While both run, each has half the cores.
                compute_end += min(end - max(start, self.now), compute_end - max(start, self.now))
        self.now = max(compute_end, self.now + self._costs.pass_s(work))
        return [[*self.answers[c.sequence][c.sequence.output_tokens :], _END][: c.sampled_tokens] for c in chunks]
