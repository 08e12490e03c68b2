"""Open-loop load: each request goes at its scheduled time, however the earlier ones are doing.

Times count from the scheduled arrival, so a sender that falls behind makes the figures worse, never better.
"""

import math
import time
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import closing, suppress
from dataclasses import asdict, dataclass, replace
from itertools import cycle
from queue import SimpleQueue
from statistics import fmean
from typing import Any

from ragserve.config import QuestionSettings, validated
from ragserve.errors import RagserveError, UsageError
from ragserve.evaluation.metrics import contains_answer
from ragserve.evaluation.questions import Question
from ragserve.records import Answer, Progress, no_progress
from ragserve.threads import LoopThread

Submit = Callable[..., Future[Answer]]
"""Called as `submit(question, on_text=callback)`, like `RagPipeline.submit`."""


@dataclass
class Outcome:
    """How one request ended: with an `answer` or an `error`. `ttft_s` is None if no text came.

    The request's callbacks write it, on any thread, and nothing reads it until they have.
    """

    question: Question
    arrival_s: float
    latency_s: float = 0.0
    ttft_s: float | None = None
    answer: Answer | None = None
    error: str | None = None


@dataclass(frozen=True)
class Summary:
    mean: float
    p50: float
    p99: float

    @classmethod
    def of(cls, values: Sequence[float]) -> "Summary | None":
        """Percentiles are by nearest rank, so each is a value that was observed."""
        if not values:
            return None
        ordered = sorted(values)
        p50, p99 = (ordered[math.ceil(percent * len(ordered) / 100) - 1] for percent in (50, 99))
        return cls(fmean(ordered), p50, p99)


@dataclass(frozen=True)
class LoadReport:
    """Times and accuracy cover the answered requests. `failures` counts the others by their error.

    `gpu_joules_per_answer` is all that the GPU used during the run, over the answers. It is None if that is not known.
    """

    requests: int
    errors: int
    failures: dict[str, int]
    duration_s: float
    requests_per_min: float
    latency_s: Summary | None
    ttft_s: Summary | None
    accuracy: float | None
    outcomes: tuple[Outcome, ...]
    gpu_joules_per_answer: float | None = None

    @classmethod
    def of(cls, outcomes: Sequence[Outcome], gpu_energy_j: float | None = None) -> "LoadReport":
        answered = [outcome for outcome in outcomes if outcome.answer]
        right = [
            contains_answer(o.answer.text, o.question.answers) for o in outcomes if o.answer and o.question.answers
        ]
        duration_s = max(outcome.arrival_s + outcome.latency_s for outcome in outcomes)
        return cls(
            requests=len(outcomes),
            errors=len(outcomes) - len(answered),
            failures=dict(Counter(outcome.error for outcome in outcomes if outcome.error)),
            duration_s=duration_s,
            requests_per_min=60 * len(answered) / duration_s,
            latency_s=Summary.of([outcome.latency_s for outcome in answered]),
            ttft_s=Summary.of([outcome.ttft_s for outcome in answered if outcome.ttft_s is not None]),
            accuracy=fmean(right) if right else None,
            outcomes=tuple(outcomes),
            gpu_joules_per_answer=gpu_energy_j / len(answered) if answered and gpu_energy_j else None,
        )

    def totals(self) -> dict[str, Any]:
        """The JSON form without the outcomes, which hold every answer and its sources."""
        return {name: value for name, value in asdict(replace(self, outcomes=())).items() if name != "outcomes"}


def replay(
    submit: Submit,
    questions: Sequence[Question],
    arrivals: Sequence[float],
    progress: Progress = no_progress,
    *,
    gpu_energy_j: Callable[[], float | None] = lambda: None,
) -> LoadReport:
    """Sends one request for each arrival, going round `questions` as often as needed, and waits for them all."""
    if not questions or not arrivals:
        raise UsageError("there is no load to replay; give at least one question and one arrival")
    outcomes = [Outcome(question, arrival_s) for arrival_s, question in zip(sorted(arrivals), cycle(questions))]
    futures, ended = list[Future[Answer]](), SimpleQueue[Future[Answer]]()
    before_j, start = gpu_energy_j(), time.perf_counter()
    try:
        for outcome in outcomes:
            progress("Answering", ended.qsize(), len(outcomes))
            time.sleep(max(0.0, start + outcome.arrival_s - time.perf_counter()))
            futures.append(_send(submit, outcome, start + outcome.arrival_s))
            futures[-1].add_done_callback(ended.put)
        for done in range(len(outcomes)):
            ended.get()
            progress("Answering", done + 1, len(outcomes))
    finally:
        for future in futures:
            future.cancel()
    after_j = gpu_energy_j()  # It is less than before if the server has restarted.
    used_j = None if before_j is None or after_j is None or after_j < before_j else after_j - before_j
    return LoadReport.of(outcomes, used_j)


def _send(submit: Submit, outcome: Outcome, due: float) -> Future[Answer]:
    def on_text(text: str) -> None:
        if text and outcome.ttft_s is None:
            outcome.ttft_s = time.perf_counter() - due

    def on_done(future: Future[Answer]) -> None:
        outcome.latency_s = time.perf_counter() - due
        if future.cancelled():
            outcome.error = "cancelled"
        elif cause := future.exception():
            outcome.error = str(cause) or type(cause).__name__
        else:
            outcome.answer = future.result()

    try:
        future = submit(outcome.question.text, on_text=on_text)
    except RagserveError as error:
        (future := Future()).set_exception(error)
    future.add_done_callback(on_done)
    return future


def bench(
    url: str,
    questions: Sequence[Question],
    arrivals: Sequence[float],
    *,
    api_key: str | None = None,
    progress: Progress = no_progress,
    **question_settings: Any,
) -> LoadReport:
    """Like `replay`, against the server at `url`. Settings that are left out, or None, stay the server's own."""
    from ragserve.server.client import Client

    def submit(question: str, on_text: Callable[[str], None]) -> Future[Answer]:
        return loop.submit(client.ask(question, on_text, **settings))

    def gpu_energy_j() -> float | None:
        with suppress(RagserveError):  # The run is reported even if the server has not outlived it.
            return loop.run(client.status()).get("counters", {}).get("gpu_energy_j")
        return None

    given = {name: value for name, value in question_settings.items() if value is not None}
    settings = validated(QuestionSettings, given).model_dump(exclude_unset=True)
    client = Client(url, api_key)
    with closing(LoopThread("the client")) as loop:
        loop.run(client.status())
        return replay(submit, questions, arrivals, progress, gpu_energy_j=gpu_energy_j)
