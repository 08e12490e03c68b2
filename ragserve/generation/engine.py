"""The generation stage: one `step` is one pass. Any thread may `submit`, `expect` and `lend`; one owns the rest."""

import logging
import threading
import time
from collections.abc import Callable
from dataclasses import replace
from queue import SimpleQueue
from typing import Any, Protocol

from ragserve.errors import BudgetError, GeneratorError, RagserveError
from ragserve.generation.scheduling.pages import Move, SpillError
from ragserve.generation.scheduling.scheduler import Scheduler
from ragserve.generation.scheduling.sequence import Chunk, Sequence
from ragserve.generation.scheduling.state import work_of
from ragserve.placement.adaptation import DWELL_S, Adapter, Upstream
from ragserve.placement.layout import Placement, Split, StateKind
from ragserve.records import Counters, FinishReason, Progress, no_progress
from ragserve.threads import settle
from ragserve.units import format_size

log = logging.getLogger(__name__)

_ROOM_TO_GROW_TOKENS = 32
_RETREAT = 0.9
_RECOVERY_S = 4 * DWELL_S
_STARVED = "another program has taken the GPU memory that this needs; ask again"


class DeviceFullError(Exception):
    """The device could not give memory that the plan counted on. `usable_bytes` is what it could give now."""

    def __init__(self, usable_bytes: int) -> None:
        self.usable_bytes = usable_bytes


class Runner(Protocol):
    """Carries out passes: on a device, or on the profiler's virtual clock."""

    @property
    def counters(self) -> dict[str, Any]:
        """Those of `Counters` that only the runner knows."""

    def apply(self, placement: Placement, progress: Progress) -> None: ...

    def move(self, moves: list[tuple[StateKind, Move]]) -> None: ...

    def run(self, chunks: list[Chunk], split: Split) -> list[list[int]]:
        """The tokens sampled for each chunk. `split` says what the host computes."""


class Engine:
    def __init__(
        self, runner: Runner, scheduler: Scheduler, adapter: Adapter, clock: Callable[[], float] = time.perf_counter
    ) -> None:
        self.scheduler, self.adapter = scheduler, adapter
        self.failure: RagserveError | None = None
        self._runner, self._clock = runner, clock
        self._inbox: SimpleQueue[Sequence] = SimpleQueue()
        self._upstream = Upstream(0, adapter.planner.index)
        self._applied: Placement | None = None
        self._retreat: tuple[float, int] | None = None  # When the GPU budget was lowered, and from what.
        self._reserved_bytes = adapter.planner.budget.reserved_ram_bytes
        self.lend(0)
        scheduler.max_context = adapter.context_limit

    @property
    def counters(self) -> Counters:
        return Counters(**self.scheduler.counts, **self._runner.counters)

    @property
    def backlog(self) -> tuple[int, int]:
        """Requests waiting, and requests in the running batch."""
        sequences = list(self.scheduler.sequences)
        running = sum(bool(sequence.pages) for sequence in sequences)
        return self._inbox.qsize() + len(sequences) - running, running

    def submit(self, sequence: Sequence) -> None:
        sequence.arrived_at = self._clock()
        self._inbox.put(sequence)
        if self.failure is not None:
            settle(sequence.future, self.failure)

    def expect(self, upstream: Upstream) -> None:
        self._upstream = upstream

    def lend(self, ram_bytes: int) -> None:
        """The next step plans with so much less RAM, and sets the loan's event once it has let go of it."""
        self.loan = ram_bytes, threading.Event()

    def load(self, progress: Progress = no_progress) -> None:
        """Brings the device in line with the plan."""
        placement = self.adapter.placement
        if placement != self._applied:
            self._applied = None
            self.scheduler.resize(placement, may_grow=False)
            self._runner.move(self.scheduler.states.take_moves())
            self._runner.apply(placement, progress)
            self.scheduler.resize(placement)
            self._applied = placement

    def step(self) -> bool:
        """Runs one pass. Returns whether there may be more to do."""
        self._admit()
        sequences, upstream = self.scheduler.sequences, self._upstream
        self.adapter.observe_upstream(upstream)
        longest = max(sequences, key=lambda sequence: len(sequence.tokens), default=None)
        lent_bytes, vacated = self.loan
        if not vacated.is_set():
            self._set_budget(reserved_ram_bytes=self._reserved_bytes + lent_bytes)
        try:
            self._recover()
            longest_tokens = len(longest.tokens) + _ROOM_TO_GROW_TOKENS if longest else 0
            self.adapter.review(self._clock(), len(sequences) + upstream.requests, longest_tokens)
            if sequences or self._applied:
                self.load()
            vacated.set()
            if sequences:
                self._pass(upstream.requests)
        except DeviceFullError as full:
            self._shrink(full.usable_bytes)
            return True
        except SpillError as error:
            log.warning("%s; pages will be recomputed instead", error)
            self.scheduler.forget_pages()
            self._set_budget(spill_bytes=0)
            self._applied = None
            return True
        except BudgetError:
            if longest is not None:
                self._end(longest, GeneratorError(_STARVED))
            self._recover(at_once=True)
        return bool(sequences)

    def fail(self, error: RagserveError) -> None:
        """Ends every request, present and future, with `error`. No step may run during or after this."""
        self.failure = self.failure or error
        self._admit()
        for sequence in list(self.scheduler.sequences):
            self._end(sequence, self.failure)

    def _admit(self) -> None:
        while not self._inbox.empty():
            self.scheduler.add(self._inbox.get_nowait(), self.adapter.costs)
        for sequence in [sequence for sequence in self.scheduler.sequences if sequence.future.done()]:
            self.scheduler.remove(sequence)

    def _pass(self, upstream: int) -> None:
        chunks = self.scheduler.schedule(self.adapter.costs, self.adapter.workload.output_tokens, upstream)
        try:
            self._runner.move(self.scheduler.states.take_moves())
            work, started = work_of(chunks), self._clock()
            sampled = self._runner.run(chunks, self.adapter.costs.split(work))
        except DeviceFullError:
            self.scheduler.abandon(chunks)
            raise
        self.adapter.observe_pass(work, self._clock() - started)
        self.scheduler.counts["passes"] += 1
        for chunk, tokens in zip(chunks, sampled, strict=True):
            sequence = chunk.sequence
            sequence.started_at = started if sequence.started_at is None else sequence.started_at
            try:
                finish_reason = self.scheduler.record(chunk, tokens)
            except Exception as error:  # A caller's callback fails its own request, and no other.
                self._end(sequence, error)
                continue
            if finish_reason:
                self.adapter.observe_answer(sequence.prompt_tokens, sequence.output_tokens)
                self._end(sequence, finish_reason)

    def _end(self, sequence: Sequence, outcome: FinishReason | Exception) -> None:
        self.scheduler.remove(sequence)
        settle(sequence.future, outcome)

    def _shrink(self, usable_bytes: int) -> None:
        planner = self.adapter.planner
        planned_bytes = sum(planner.footprint(self.adapter.placement)[0].values())
        gpu_bytes = min(usable_bytes, int(_RETREAT * planned_bytes))
        log.warning("The GPU ran out of memory; planning for %s of it", format_size(gpu_bytes))
        self._retreat = self._clock(), self._retreat[1] if self._retreat else planner.budget.gpu_bytes or 0
        self._set_budget(gpu_bytes=gpu_bytes)
        self._applied = None

    def _recover(self, at_once: bool = False) -> None:
        """Tries the whole GPU budget again, some time after running out."""
        if self._retreat and (at_once or self._clock() - self._retreat[0] > _RECOVERY_S):
            self._set_budget(gpu_bytes=self._retreat[1])
            self._retreat = None

    def _set_budget(self, **sizes: int) -> None:
        planner = self.adapter.planner
        self.adapter.planner = replace(planner, budget=replace(planner.budget, **sizes))
