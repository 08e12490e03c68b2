"""Keeps the plan in step with the backlog and with observed timings. The generation thread owns it.

The plan follows the highest demand of the last `DWELL_S`, and changes only for a clear gain. So it grows at once,
shrinks late, and cannot oscillate.
"""

import logging
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, replace

from ragserve.placement.costs import Machine, PassCosts, Work, Workload
from ragserve.placement.layout import Placement
from ragserve.placement.planner import Planner
from ragserve.records import IndexShape, Plan, PlanChange
from ragserve.units import MIB, format_size, round_up

log = logging.getLogger(__name__)

DWELL_S = 30.0
LENGTH_STEP = 512
_LEVELS = (8, 32, 128)
_WORTHWHILE_GAIN = 0.03
_GAIN_UNDER_LOAD = 0.1  # A backlog often drains before a plan that was made for it has repaid the change.
_PASS_WEIGHT = 0.15
_LEARNING_INTERVAL_S = 0.1  # Learning from every pass would take a twentieth of a small model's time.
_REQUEST_WEIGHT = 0.1
_FITTING_ROUNDS = 20


@dataclass(frozen=True)
class Upstream:
    """The retrieval stage at one moment: the requests that it has yet to hand over, and what it searches."""

    requests: int
    index: IndexShape


class Adapter:
    """`placement` is the one to use. Other threads may read any attribute, since each holds an immutable value."""

    costs: PassCosts
    plan: Plan

    def __init__(self, planner: Planner) -> None:
        self.planner = planner
        self.workload = Workload(longest_tokens=min(LENGTH_STEP, planner.model.max_context))
        self.context_limit = planner.context_limit()
        self.changes: tuple[PlanChange, ...] = ()
        self.passes: deque[tuple[Placement, Work, float, float | None]] = deque(maxlen=512)  # Durations and stalls.
        self.stalled_s: Callable[[], float] | None = None  # How long compute has waited for the disk, in all.
        self._stalled_before_s = self._unlearnt_s = 0.0
        self.on_change: Callable[[Placement], None] = lambda placement: None
        self._peaks: dict[tuple[int, int], float] = {}  # When each level of demand was last seen.
        self._reviewed_at = 0.0
        self._answers = 0
        self._adopt(planner.best(self.workload))

    @property
    def placement(self) -> Placement:
        return self.costs.placement

    def restart(self, planner: Planner) -> None:
        """Plans afresh, as if there had been no backlog. What a typical request is like stays known."""
        self.planner, self._peaks = planner, {}
        self.workload = replace(self.workload, requests=1)
        self._adopt(planner.best(self.workload))
        self.on_change(self.placement)

    def observe_pass(self, work: Work, duration_s: float) -> None:
        stall_s = None
        if self.stalled_s is not None:
            before_s, self._stalled_before_s = self._stalled_before_s, self.stalled_s()
            stall_s = min(self._stalled_before_s - before_s, duration_s)
        self.passes.append((self.placement, work, duration_s, stall_s))
        self._unlearnt_s += duration_s
        if (weight := 2 / (3 + len(self.passes))) > _PASS_WEIGHT or self._unlearnt_s > _LEARNING_INTERVAL_S:
            self.costs = self.costs.corrected(work, duration_s, max(_PASS_WEIGHT, weight), stall_s)
            self._unlearnt_s = 0.0

    def fitted(self) -> Machine:
        """The corrections of the latest `passes`, repeated with a shrinking step until the rates settle."""
        model, machine, passes = self.planner.model, self.costs.machine, list(self.passes)
        for round_ in range(_FITTING_ROUNDS):
            weight = 0.3 * (1 - round_ / _FITTING_ROUNDS) ** 2
            for placement, work, duration_s, stall_s in passes:
                machine = PassCosts(model, machine, placement).corrected(work, duration_s, weight, stall_s).machine
        return machine

    def observe_upstream(self, upstream: Upstream) -> None:
        self.planner = replace(self.planner, index=upstream.index)

    def observe_answer(self, prompt_tokens: int, output_tokens: int) -> None:
        self._answers += 1
        known, weight = self.workload, max(_REQUEST_WEIGHT, 1 / (self._answers + 1))
        self.workload = replace(
            known,
            prompt_tokens=known.prompt_tokens + weight * (prompt_tokens - known.prompt_tokens),
            output_tokens=known.output_tokens + weight * (output_tokens - known.output_tokens),
        )

    def review(self, now: float, requests: int, longest_tokens: int) -> None:
        """Replans if the demand calls for it. Raises `BudgetError` if no plan can hold the longest sequence."""
        self.planner = replace(self.planner, machine=self.costs.machine)
        longest_tokens = min(round_up(max(longest_tokens, 1), LENGTH_STEP), self.context_limit)
        self._peaks[_level(requests), longest_tokens] = now
        self._peaks = {level: seen for level, seen in self._peaks.items() if now - seen <= DWELL_S}
        before = self.workload
        self.workload = replace(
            before,
            requests=max(level for level, _ in self._peaks),
            longest_tokens=max(tokens for _, tokens in self._peaks),
        )
        if not self.planner.fits(self.placement):
            self._peaks.clear()  # Past demand has no claim on memory that is short.
            self.workload = replace(self.workload, longest_tokens=longest_tokens)
            self._change(self.planner.best(self.workload), "less memory or disk is available")
        elif longest_tokens > self.placement.longest_tokens:
            self._peaks = {(self.workload.requests, longest_tokens): now}
            self.workload = replace(self.workload, longest_tokens=longest_tokens)
            self._change(self.planner.best(self.workload), f"a request needs room for {longest_tokens} tokens")
        elif self.workload.requests > before.requests:
            self._improve(now, f"the backlog grew to {requests}")
        elif self.workload != before:
            self._improve(now, "the backlog drained")
        elif now - self._reviewed_at > DWELL_S:
            self._improve(now, "observed timings, the index or free memory changed")

    def _improve(self, now: float, reason: str) -> None:
        self._reviewed_at = now
        best = self.planner.best(self.workload)
        now_s, best_s = (self.planner.forecast(placement, self.workload).mean_s for placement in (self.placement, best))
        if best_s < (1 - (_GAIN_UNDER_LOAD if self.workload.requests > 1 else _WORTHWHILE_GAIN)) * now_s:
            self._change(best, f"{reason}; predicted mean latency falls from {now_s:.3g} s to {best_s:.3g} s")
        else:
            self.plan = self.planner.describe(self.placement, self.workload)

    def _change(self, placement: Placement, reason: str) -> None:
        before = _summary(self.placement, self.plan)
        self._adopt(placement)
        self.on_change(placement)
        after = _summary(placement, self.plan)
        changed = [name for name in after if after[name] != before[name]]
        change = ", ".join(f"{name} {before[name]} to {after[name]}" for name in changed)
        log.info("Plan: %s, because %s", change, reason)
        self.changes = (*self.changes[-31:], PlanChange(time.time(), change, reason))

    def _adopt(self, placement: Placement) -> None:
        self.costs = PassCosts(self.planner.model, self.planner.machine, placement)
        self.plan = self.planner.describe(placement, self.workload)


def _level(requests: int) -> int:
    """The backlog to plan for. Levels are far apart, since each change reloads weights and may preempt requests."""
    return 1 if requests < 2 else next((level for level in _LEVELS if requests < 3 * level), _LEVELS[-1])


def _summary(placement: Placement, plan: Plan) -> dict[str, object]:
    return {
        "layers on the GPU": plan.layers["gpu"],
        "layers in RAM": plan.layers["ram"],
        "KV tokens": placement.kv_tokens,
        "KV tokens on disk": plan.kv_tokens["disk"],
        "longest request": placement.longest_tokens,
        "prefetch slots": placement.gpu_slots or placement.host_slots,
        "tokens a pass": placement.pass_tokens,
        "index cache": format_size(round_up(placement.index_bytes, MIB)),
    }
