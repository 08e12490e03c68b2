"""Times a loaded pipeline: its parts one at a time, to fit the cost model, and then load under one configuration."""

import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import wait
from dataclasses import dataclass, replace
from functools import partial
from statistics import fmean, median
from timeit import timeit

from ragserve.errors import GeneratorError, UsageError
from ragserve.evaluation.load import replay
from ragserve.evaluation.questions import Question
from ragserve.generation.local import LocalGenerator
from ragserve.index.words import forget_texts
from ragserve.pipeline import RagPipeline
from ragserve.pipeline.request import Request
from ragserve.placement.adaptation import fit
from ragserve.placement.costs import PassCosts, RetrievalCosts, Work
from ragserve.placement.forecast import Workload
from ragserve.placement.layout import Tier, Tuning
from ragserve.placement.planner import Planner
from ragserve.profiler.simulation import Exchange, simulate
from ragserve.records import EVERYTHING, Progress, Task, no_progress

_ALONE = 3


@dataclass(frozen=True)
class Calibration:
    """`planner` holds the fitted costs, and `exchanges` how each of `questions` went. `measured` is for people."""

    planner: Planner
    questions: list[str]
    exchanges: list[Exchange]
    measured: dict[str, str]

    @property
    def workload(self) -> Workload:
        sizes = [(len(exchange.prompt), len(exchange.answer)) for exchange in self.exchanges]
        return Workload(1, max(map(sum, sizes)), *map(fmean, zip(*sizes, strict=True)))

    def simulate(self, tuning: Tuning, arrivals: Sequence[float]) -> list[float]:
        return simulate(replace(self.planner, tuning=tuning), self.exchanges, arrivals)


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
    prior, index = RetrievalCosts(), adapter.planner.index
    searching = prior.slower(hot_s / prior.search_s(1, index, index.size_bytes, 1.0), 1.0)
    retrieval = replace(searching, score_token_s=fmean(score_s) / Workload().scored_tokens)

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
    wait(futures)
    progress("Timing passes", 1, 1)

    chat, exchanges = parts.chat(), []
    for messages, future, seconds in zip(prompts, futures, score_s, strict=True):
        completion = future.result()
        answer = chat.backend.encode(completion.text, add_special_tokens=False).ids
        ended = [-1] * max(completion.completion_tokens - len(answer), not answer)
        exchanges.append(Exchange(chat.encode(messages), answer + ended, hot_s + seconds))
    machine = fit(adapter.planner.model, adapter.costs.machine, list(adapter.passes))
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
    return Calibration(planner, list(contexts), exchanges, measured)


def questions_from_index(rag: RagPipeline, count: int) -> list[str]:
    """Questions about the opening words of passages from around the index."""
    seeds = ("what", "when", "who", "how many", "where", "why", "which", "name")
    found = rag.search_many(seeds, mode="dense", top_k=count)
    passages = dict.fromkeys(source.text for sources in zip(*found, strict=False) for source in sources)
    return [f"What is said about: {' '.join(text.split()[:8])[:80]}?" for text in passages][:count]


def _seconds(work: Callable[[str], object], questions: Iterable[str]) -> list[float]:
    return [timeit(partial(work, question), number=1) for question in questions]


def _ms(seconds: float) -> str:
    return f"{1000 * seconds:.1f} ms"


def local_generator(rag: RagPipeline) -> LocalGenerator:
    generator = None if rag.settings.generator_url else rag.parts.start(create_index=False).generator
    if not isinstance(generator, LocalGenerator):
        raise UsageError("with generator_url the model runs on another server, so there is nothing to profile")
    return generator


def trial(
    rag: RagPipeline,
    planner: Planner,
    questions: Sequence[Question],
    arrivals: Sequence[float],
    progress: Progress = no_progress,
) -> list[float]:
    """The latency of each arrival, with nothing kept from an earlier trial of the same questions."""
    local_generator(rag).restart(planner)
    forget_texts()
    report = replay(rag.submit, questions, arrivals, progress)
    if report.errors:
        raise GeneratorError(f"a trial run failed: {next(iter(report.failures))}")
    return [outcome.latency_s for outcome in report.outcomes]
