"""`ragserve profile`: time the parts, simulate some configurations, race the best against the defaults, and save."""

import logging
import math
import os
import stat
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from statistics import fmean, median
from timeit import timeit

import leather
import tomlkit

from ragserve.config import Settings, read_toml
from ragserve.device import open_device
from ragserve.errors import GeneratorError, UsageError
from ragserve.evaluation.load import Ratio, burst, paired_ratio, poisson, replay
from ragserve.evaluation.questions import Question
from ragserve.generation.local import LocalGenerator
from ragserve.index.words import forget_texts
from ragserve.pipeline import RagPipeline
from ragserve.pipeline.profile_file import Profile, Setup
from ragserve.pipeline.request import Request
from ragserve.placement.budget import watch_others
from ragserve.placement.costs import PassCosts, RetrievalCosts, Work, Workload
from ragserve.placement.layout import Tier, Tuning
from ragserve.placement.planner import Planner
from ragserve.profiler.simulation import Exchange, simulate
from ragserve.records import EVERYTHING, Plan, Progress, Task

log = logging.getLogger(__name__)

DEFAULTS = Tuning()
_CANDIDATES = {
    "the defaults": DEFAULTS,
    **{f"batch of {batch}": Tuning(batch=batch) for batch in (1, 2, 4, 8, 16)},
    "no speculation": Tuning(speculation=False),
}
_QUESTIONS, _ALONE, _CHALLENGERS, _ROUNDS = 16, 3, 2, 4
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


@dataclass(frozen=True)
class Calibration:
    """`planner` holds the fitted costs, and `exchanges` how each of `questions` went. `measured` is for people."""

    planner: Planner
    questions: list[Question]
    exchanges: list[Exchange]
    measured: dict[str, str]

    def predicted_s(self, tuning: Tuning, rounds: Rounds) -> float:
        planner = replace(self.planner, tuning=tuning)
        return fmean(fmean(simulate(planner, self.exchanges, arrivals)) for arrivals in rounds)

    def saturation_rate(self) -> float:
        """The requests a second at which a standing backlog is predicted to drain."""
        return _BACKLOG / max(simulate(self.planner, self.exchanges, burst(_BACKLOG)))

    def plan(self, tuning: Tuning, saturation: float) -> Plan:
        """Its predictions are the simulator's, for these questions, as all the others in the report are."""
        sizes = [(len(exchange.prompt), len(exchange.answer)) for exchange in self.exchanges]
        workload = Workload(1, max(map(sum, sizes)), *map(fmean, zip(*sizes, strict=True)))
        plan = replace(self.planner, tuning=tuning).plan(workload)
        alone_s = self.predicted_s(tuning, [[2 * _BACKLOG / saturation * number for number in range(len(sizes))]])
        return replace(plan, predicted=replace(plan.predicted, answer_s=alone_s, requests_per_min=60 * saturation))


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
    if output.exists():
        read_toml(output)  # A file that cannot be kept is refused before the work.
    with open_pipeline(profile=Profile().table()) as rag:
        settings, others_share = rag.settings, watch_others()
        texts = [question.text for question in questions] if questions else _questions_from_index(rag)
        calibration = calibrate(rag, list(dict.fromkeys(texts))[:_QUESTIONS], progress)
        busy_share, others_share = others_share(), watch_others()
        if busy_share > _BUSY_SHARE:
            log.warning("Other programs are using %.0f%% of the cores; stop them, and run this again", 100 * busy_share)
        saturation = calibration.saturation_rate()
        rate = rate or _DEFAULT_LOAD * saturation
        count = min(max(round(_TRIAL_S * min(rate, saturation)), _LEAST_ARRIVALS), len(calibration.exchanges))
        rounds = [poisson(rate, count, seed) for seed in range(_ROUNDS)]
        explored, before_j = _explore(calibration, rounds, progress), rag.status().counters.gpu_energy_j
        candidates = choose(_race(rag, calibration, explored, rounds, progress))
        measured = calibration.measured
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
    _save(output, settings, made)

    curve = [
        (60 * load, calibration.predicted_s(chosen.tuning, [[at * rate / load for at in own] for own in rounds]))
        for load in sorted([rate, *(share * saturation for share in (0.1, 0.3, 0.5, 0.7, 0.9, 1.1))])
    ]
    chart, title = output.with_name(f"{output.stem}-latency.svg"), f"{settings.model}: {chosen.name}"
    _write(chart, _chart(title, curve, (60 * rate, chosen.measured_s or 0.0), 60 * saturation))
    plan = calibration.plan(chosen.tuning, saturation)
    return ProfileReport(plan, candidates, measured, rate, saturation, str(output), str(chart), verdict, busy_share)


def local_generator(rag: RagPipeline) -> LocalGenerator:
    generator = None if rag.settings.generator_url else rag.parts.start(create_index=False).generator
    if not isinstance(generator, LocalGenerator):
        raise UsageError("with generator_url the model runs on another server, so there is nothing to profile")
    return generator


def _questions_from_index(rag: RagPipeline) -> list[str]:
    """Questions about the opening words of passages from around the index."""
    seeds = ("what", "when", "who", "how many", "where", "why", "which", "name")
    found = rag.search_many(seeds, mode="dense", top_k=_QUESTIONS)
    passages = (source.text for sources in zip(*found, strict=False) for source in sources)
    return [f"What is said about: {' '.join(text.split()[:8])[:80]}?" for text in passages]


def calibrate(rag: RagPipeline, questions: Sequence[str], progress: Progress) -> Calibration:
    """Nothing else may use `rag` meanwhile. Some questions are answered alone, and the rest at once."""
    parts, settings = rag.parts, rag.settings
    generator, stage = local_generator(rag), parts.start(create_index=False)
    adapter, knowledge = generator.engine.adapter, parts.knowledge()
    generator.restart(adapter.planner)
    contexts = {question: context for question in questions if (context := rag.explain(question)).sources}
    if not contexts:
        raise UsageError("none of the questions finds a passage; ingest documents first, or give other questions")

    knowledge.cache.resize(0)
    cold_s = median(_seconds(rag.search, questions))
    knowledge.cache.resize(adapter.placement.index_bytes)
    hot_s = median(_seconds(rag.search, questions))
    dense_s = median(_seconds(partial(rag.search, mode="dense"), questions))

    forget_texts()  # A server seldom meets the same passages twice in a row.
    score_s = [max(seconds - hot_s, seconds / 100) for seconds in _seconds(rag.explain, contexts)]
    usual, index, token_s = RetrievalCosts(), adapter.planner.index, fmean(score_s) / Workload.scored_tokens
    slowness = hot_s / usual.search_s(1, index, index.size_bytes, 1.0)
    retrieval = RetrievalCosts(
        usual.batch_s * slowness, usual.question_s * slowness, usual.scan_bytes_per_s / slowness, token_s
    )

    prompts = [stage.prompt_for(Request(q, [], settings, EVERYTHING), contexts[q]).messages for q in contexts]
    adapter.passes.clear()
    futures, started = [], time.perf_counter()
    for number, messages in enumerate(prompts):
        if number <= _ALONE:  # The rest share passes, and together take about as long as those before them.
            left_s = (time.perf_counter() - started) / number * (2 * _ALONE - number) if number else None
            progress(Task("Timing passes", left_s=left_s), number, 2 * _ALONE)
        futures.append(generator.submit(messages, settings.sampling, lambda _: None))
        if number < _ALONE:
            futures[-1].result()
    completions = [future.result() for future in futures]
    progress("Timing passes", 1, 1)

    chat, exchanges = parts.chat(), []
    for messages, completion, seconds in zip(prompts, completions, score_s, strict=True):
        answer = chat.backend.encode(completion.text, add_special_tokens=False).ids
        ended = [-1] * max(completion.completion_tokens - len(answer), not answer)
        exchanges.append(Exchange(chat.encode(messages), answer + ended, hot_s + seconds))
    machine = adapter.fitted()
    planner = replace(adapter.planner, machine=machine, retrieval=retrieval)

    resident = replace(adapter.placement, tiers=(Tier.RAM,) * len(adapter.placement.tiers))
    costs, layers = PassCosts(planner.model, machine, resident), planner.model.layers
    measured = {"Disk": f"{machine.disk_bytes_per_s / 1e9:.2f} GB/s"}
    measured |= {"Link to the GPU": f"{machine.link_bytes_per_s / 1e9:.2f} GB/s"} if planner.budget.gpu_bytes else {}
    measured |= {
        f"A layer, at {n} tokens a pass": _ms(costs.compute_s(Work(n, 0, n, n * n)) / layers) for n in (1, 8, 64, 512)
    }
    measured |= {
        "Embedding and dense search": _ms(dense_s),
        "Hybrid search, partitions cached": _ms(hot_s),
        "Hybrid search, none cached": _ms(cold_s),
        "Scoring sentences": _ms(fmean(score_s)),
    }
    return Calibration(planner, list(map(Question, contexts)), exchanges, measured)


def _seconds(work: Callable[[str], object], questions: Iterable[str]) -> list[float]:
    return [timeit(partial(work, question), number=1) for question in questions]


def _ms(seconds: float) -> str:
    return f"{1000 * seconds:.1f} ms"


def _explore(calibration: Calibration, rounds: Rounds, progress: Progress) -> list[Candidate]:
    """The configurations, the most promising first."""
    candidates = []
    for done, (name, tuning) in enumerate(_CANDIDATES.items(), start=1):
        candidates.append(Candidate(name, tuning, calibration.predicted_s(tuning, rounds)))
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
    for done, (racer, arrivals) in enumerate(turns):
        show = _counting_down(progress, racer.name, done, len(turns), sum(lengths_s[done:]))
        means_s[racer].append(fmean(trial(rag, calibration, racer.tuning, arrivals, show)))
    progress("Running trials", 1, 1)

    def measured(racer: Candidate) -> Candidate:
        ratio = None if racer is defaults else paired_ratio(means_s[racer], means_s[defaults])
        return replace(racer, measured_s=fmean(means_s[racer]), against_defaults=ratio)

    return [measured(candidate) if candidate in means_s else candidate for candidate in candidates]


def _counting_down(progress: Progress, name: str, done: int, total: int, left_s: float) -> Progress:
    ends_at = time.monotonic() + left_s
    return lambda *_: progress(Task("Running trials", name, max(ends_at - time.monotonic(), 1.0)), done, total)


def trial(
    rag: RagPipeline, calibration: Calibration, tuning: Tuning, arrivals: list[float], progress: Progress
) -> list[float]:
    """The latency of each arrival, with nothing kept from an earlier trial of the same questions."""
    local_generator(rag).restart(replace(calibration.planner, tuning=tuning))
    forget_texts()
    report = replay(rag.submit, calibration.questions, arrivals, progress)
    if report.errors:
        raise GeneratorError(f"a trial run failed: {next(iter(report.failures))}")
    return [outcome.latency_s for outcome in report.outcomes]


def choose(candidates: Sequence[Candidate]) -> tuple[Candidate, ...]:
    """Marks the defaults, unless another's gain is worthwhile and its whole interval lies on the side of a gain."""
    ratios = {c.tuning: c.against_defaults for c in candidates if c.against_defaults}
    clear = {tuning: ratio.mean for tuning, ratio in ratios.items() if ratio.high < 1 and ratio.mean < _WORTHWHILE}
    best = min(clear, key=clear.__getitem__, default=DEFAULTS)
    return tuple(replace(candidate, chosen=candidate.tuning == best) for candidate in candidates)


def _verdict(chosen: Candidate, candidates: Sequence[Candidate]) -> str:
    if ratio := chosen.against_defaults:
        return (
            f"Chose {chosen.name}: its latency is {1 - ratio.mean:.0%} below the defaults' "
            f"({1 - ratio.high:.0%} to {1 - ratio.low:.0%})."
        )
    if any(candidate.against_defaults for candidate in candidates):
        return "The defaults are as good: no other configuration gained more than the noise between runs."
    return f"The defaults are as good: no other configuration is predicted to gain {1 - _WORTHWHILE:.0%}."


def _chart(title: str, predicted: list[tuple[float, float]], measured: tuple[float, float], saturation: float) -> str:
    """An SVG file. Points are requests a minute, and their mean latency."""
    chart, most_s = leather.Chart(title), max(seconds for _, seconds in [*predicted, measured])
    chart.add_x_axis(name="Requests a minute")
    chart.add_y_axis(name="Mean latency, s")
    chart.add_line(predicted, name="predicted")
    chart.add_dots([measured], name="measured", radius=5)
    chart.add_line([(saturation, 0.0), (saturation, most_s)], name=f"saturation at {saturation:.3g}", width=1)
    return str(chart.to_svg())


def _save(path: Path, settings: Settings, made: Profile) -> None:
    """The file's other settings and its comments are the user's, and stay."""
    names = {*_RECORDED_SETTINGS, *settings.model_fields_set.intersection(_RECORDED_IF_SET)}
    document = read_toml(path, tomlkit.parse) if path.exists() else {}
    document.pop("profile", None)
    document.update(settings.model_dump(mode="json", include=names, exclude_none=True))
    document.update(index=str(settings.index.resolve()), profile=made.table())
    _write(path, tomlkit.dumps(document))


def _write(path: Path, text: str) -> None:
    """At one stroke. A settings file may hold keys, so it stays as private as it was, and a link stays a link."""
    target = path.resolve()
    draft = target.with_name(f"{target.name}.partial")
    try:
        draft.touch(target.stat().st_mode | stat.S_IWUSR if target.exists() else 0o666)
        draft.write_text(text, encoding="utf-8")
        draft.replace(target)
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror}; choose another file with --output") from error
