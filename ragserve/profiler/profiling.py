"""`ragserve profile`: measure the parts, simulate some configurations, race the best against the defaults, and save."""

import logging
import math
import os
import stat
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean
from typing import Any

import tomli_w

from ragserve.config import Settings, read_toml
from ragserve.device import open_device
from ragserve.errors import UsageError
from ragserve.evaluation.arrivals import burst, steady
from ragserve.evaluation.metrics import Ratio, paired_ratio
from ragserve.evaluation.questions import Question
from ragserve.pipeline import RagPipeline
from ragserve.pipeline.profile_file import Profile, Setup
from ragserve.placement.budget import watch_others
from ragserve.placement.layout import Tuning
from ragserve.profiler.calibration import Calibration, calibrate, questions_from_index, trial
from ragserve.profiler.chart import latency_chart
from ragserve.records import Plan, Progress, Task

log = logging.getLogger(__name__)

DEFAULTS = Tuning()
_CANDIDATES = {
    "the defaults": DEFAULTS,
    **{f"batch of {batch}": Tuning(batch=batch) for batch in (1, 2, 4, 8, 16)},
    "no speculation": Tuning(speculation=False),
}
_QUESTIONS, _CHALLENGERS, _ROUNDS = 16, 2, 4
_TRIAL_S, _LEAST_ARRIVALS = 15.0, 3
_BACKLOG = 32
_DEFAULT_LOAD = 0.6
_WORTHWHILE = 0.97  # The defaults follow the load, so a fixed choice must gain this much at one load to be of use.
_BUSY_SHARE = 0.15
_RECORDED_SETTINGS = ("model", "index", "device", "gpu_memory", "ram", "quantize", "max_context")
_RECORDED_IF_SET = ("kv_bits", "draft_model", "kernels")

Rounds = list[list[float]]
"""The arrivals of each round."""


@dataclass(frozen=True)
class Candidate:
    """Both latencies are means over the same arrivals. `against_defaults` is the ratio of the measured ones."""

    name: str
    tuning: Tuning
    predicted_s: float
    measured_s: float | None = None
    against_defaults: Ratio | None = None
    chosen: bool = False


@dataclass(frozen=True)
class ProfileReport:
    """`busy_share` is the share of the cores that other programs used meanwhile."""

    plan: Plan
    candidates: tuple[Candidate, ...]
    measured: dict[str, str]
    rate: float
    saturation_rate: float
    output: str
    chart: str
    verdict: str
    busy_share: float


def profile(
    open_pipeline: Callable[..., RagPipeline],
    output: Path,
    questions: Sequence[Question] | None,
    rate: float | None,
    progress: Progress,
) -> ProfileReport:
    if rate is not None and not 0 < rate < math.inf:
        raise UsageError(f"the rate must be above 0, not {rate}")
    if not os.access(output.parent, os.W_OK) or output.is_dir():
        raise UsageError(f"cannot write {output}; choose another file with --output")
    earlier = read_toml(output) if output.exists() else {}  # Its other settings are the user's, and stay.
    with open_pipeline(profile=Profile().table()) as rag:
        settings, others_share = rag.settings, watch_others()
        texts = [question.text for question in questions] if questions else questions_from_index(rag, _QUESTIONS)
        calibration = calibrate(rag, list(dict.fromkeys(texts))[:_QUESTIONS], progress)
        busy_share, others_share = others_share(), watch_others()
        if busy_share > _BUSY_SHARE:
            log.warning("Other programs are using %.0f%% of the cores; stop them, and run this again", 100 * busy_share)
        saturation = saturation_rate(calibration)
        rate = rate or _DEFAULT_LOAD * saturation
        count = min(max(round(_TRIAL_S * min(rate, saturation)), _LEAST_ARRIVALS), len(calibration.exchanges))
        rounds = [steady(rate, count, seed) for seed in range(_ROUNDS)]
        explored, before_j = _explore(calibration, rounds, progress), rag.status().counters.gpu_energy_j
        candidates = choose(_race(rag, calibration, explored, rounds, progress))
        measured = dict(calibration.measured)
        if before_j is not None and (after_j := rag.status().counters.gpu_energy_j) is not None:
            answers = _ROUNDS * count * sum(candidate.measured_s is not None for candidate in candidates)
            measured["GPU energy an answer, in the trials"] = f"{(after_j - before_j) / answers:.0f} J"
        busy_share = max(busy_share, others_share())
    chosen = next(candidate for candidate in candidates if candidate.chosen)

    planner, verdict = calibration.planner, _verdict(chosen, candidates)
    made = Profile(subject=Setup.of(settings, open_device(settings.device).name, planner.index), tuning=chosen.tuning)
    if busy_share > _BUSY_SHARE:
        verdict += f" Other programs used {busy_share:.0%} of the cores, so the measured rates are not saved."
    else:
        made = replace(made, machine=planner.machine, retrieval=planner.retrieval)
    _write(output, tomli_w.dumps(earlier | _recorded(settings) | {"profile": made.table()}))

    curve = [
        (load, _predicted_s(calibration, chosen.tuning, [[at * rate / load for at in own] for own in rounds]))
        for load in sorted([rate, *(share * saturation for share in (0.1, 0.3, 0.5, 0.7, 0.9, 1.1))])
    ]
    chart, title = output.with_name(f"{output.stem}-latency.svg"), f"{settings.model}: {chosen.name}"
    _write(chart, latency_chart(title, curve, [(rate, chosen.measured_s or 0.0)], saturation))
    plan = _plan(calibration, chosen.tuning, saturation)
    return ProfileReport(plan, candidates, measured, rate, saturation, str(output), str(chart), verdict, busy_share)


def saturation_rate(calibration: Calibration) -> float:
    """The requests a second at which a standing backlog is predicted to drain."""
    return _BACKLOG / max(calibration.simulate(DEFAULTS, burst(_BACKLOG)))


def choose(candidates: Sequence[Candidate]) -> tuple[Candidate, ...]:
    """Marks the defaults, unless another's gain is worthwhile and its whole interval lies on the side of a gain."""
    ratios = {c.tuning: c.against_defaults for c in candidates if c.against_defaults}
    clear = {tuning: ratio.mean for tuning, ratio in ratios.items() if ratio.high < 1 and ratio.mean < _WORTHWHILE}
    best = min(clear, key=clear.__getitem__, default=DEFAULTS)
    return tuple(replace(candidate, chosen=candidate.tuning == best) for candidate in candidates)


def _explore(calibration: Calibration, rounds: Rounds, progress: Progress) -> list[Candidate]:
    """The configurations, the most promising first."""
    candidates = []
    for done, (name, tuning) in enumerate(_CANDIDATES.items(), start=1):
        candidates.append(Candidate(name, tuning, _predicted_s(calibration, tuning, rounds)))
        progress("Simulating configurations", done, len(_CANDIDATES))
    return sorted(candidates, key=lambda candidate: candidate.predicted_s)


def _race(
    rag: RagPipeline, calibration: Calibration, candidates: list[Candidate], rounds: Rounds, progress: Progress
) -> list[Candidate]:
    """Runs the defaults and those predicted to beat them on the same arrivals, in an order that turns each round."""
    defaults = next(candidate for candidate in candidates if candidate.tuning == DEFAULTS)
    challengers = [c for c in candidates if c.predicted_s < _WORTHWHILE * defaults.predicted_s][:_CHALLENGERS]
    means_s: dict[Candidate, list[float]] = {racer: [] for racer in [defaults, *challengers]}
    turns = [(racer, arrivals) for n, arrivals in enumerate(rounds) for racer in list(means_s)[:: -1 if n % 2 else 1]]
    lengths_s = [arrivals[-1] + defaults.predicted_s for _, arrivals in turns]
    questions = [Question(text) for text in calibration.questions]
    for done, (racer, arrivals) in enumerate(turns):
        show = _counting_down(progress, racer.name, done, len(turns), sum(lengths_s[done:]))
        latencies_s = trial(rag, replace(calibration.planner, tuning=racer.tuning), questions, arrivals, show)
        means_s[racer].append(fmean(latencies_s))
    progress("Running trials", 1, 1)

    def measured(racer: Candidate) -> Candidate:
        ratio = None if racer is defaults else paired_ratio(means_s[racer], means_s[defaults])
        return replace(racer, measured_s=fmean(means_s[racer]), against_defaults=ratio)

    return [measured(candidate) if candidate in means_s else candidate for candidate in candidates]


def _counting_down(progress: Progress, name: str, done: int, total: int, left_s: float) -> Progress:
    ends_at = time.monotonic() + left_s
    return lambda *_: progress(Task("Running trials", name, max(ends_at - time.monotonic(), 1.0)), done, total)


def _predicted_s(calibration: Calibration, tuning: Tuning, rounds: Rounds) -> float:
    return fmean(fmean(calibration.simulate(tuning, arrivals)) for arrivals in rounds)


def _plan(calibration: Calibration, tuning: Tuning, saturation: float) -> Plan:
    """Its predictions are the simulator's, for these questions, as all the others in the report are."""
    planner, workload = replace(calibration.planner, tuning=tuning), calibration.workload
    plan = planner.describe(planner.best(workload), workload)
    apart_s = 2 * _BACKLOG / saturation
    alone_s = fmean(calibration.simulate(tuning, [apart_s * number for number in range(len(calibration.exchanges))]))
    return replace(plan, predicted=replace(plan.predicted, answer_s=alone_s, requests_per_min=60 * saturation))


def _verdict(chosen: Candidate, candidates: Sequence[Candidate]) -> str:
    if ratio := chosen.against_defaults:
        return (
            f"Chose {chosen.name}: its latency is {1 - ratio.mean:.0%} below the defaults' "
            f"({1 - ratio.high:.0%} to {1 - ratio.low:.0%})."
        )
    if any(candidate.against_defaults for candidate in candidates):
        return "The defaults are as good: no other configuration gained more than the noise between runs."
    return f"The defaults are as good: no other configuration is predicted to gain {1 - _WORTHWHILE:.0%}."


def _recorded(settings: Settings) -> dict[str, Any]:
    names = {*_RECORDED_SETTINGS, *settings.model_fields_set.intersection(_RECORDED_IF_SET)}
    values = settings.model_dump(mode="json", include=names, exclude_none=True)
    return values | {"index": str(settings.index.resolve())}


def _write(path: Path, text: str) -> None:
    """At one stroke. A settings file may hold keys, so it stays as private as it was, and a link stays a link."""
    target = path.resolve()
    partial = target.with_name(f"{target.name}.partial")
    try:
        partial.touch(target.stat().st_mode | stat.S_IWUSR if target.exists() else 0o666)
        partial.write_text(text, encoding="utf-8")
        partial.replace(target)
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror}; choose another file with --output") from error
