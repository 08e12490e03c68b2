"""Open-loop load: each request goes at its scheduled time, however the earlier ones are doing.

A schedule gives each request's seconds from the start of the run. Times count from that arrival, so a sender that falls
behind makes the figures worse, never better.
"""

import math
import random
import re
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import closing, suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from itertools import accumulate, cycle
from pathlib import Path
from queue import SimpleQueue
from statistics import fmean, stdev
from typing import Any

from ragserve.config import QuestionSettings, validated
from ragserve.errors import RagserveError, UsageError
from ragserve.evaluation.quality import contains_answer, mean
from ragserve.evaluation.questions import Question, read_rows
from ragserve.records import Answer, Progress, no_progress
from ragserve.threads import LoopThread

_STUDENT_95 = (12.71, 4.30, 3.18, 2.78, 2.57, 2.45, 2.36, 2.31, 2.26)  # By degrees of freedom; the last errs wide.
_TIME_COLUMN = re.compile(r"time|arrival|second|date", re.IGNORECASE)
_NUMBER_START = re.compile(r"[-+.]?\d")
_SPREADSHEET_DATE = re.compile(r"(\d+)[/. ](\w+)[/. ](\d+) (\d+)(:.+)")
_SPREADSHEET_DAYS = range(36_526, 55_000)  # The years 2000 to 2050.
_DATE_ORDERS = ("%Y/%m/%d", "%d/%m/%Y", "%m/%d/%Y", "%d/%b/%Y")
_CURE = "write seconds, or times such as 2024-05-31 18:15:46.5"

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
class Ratio:
    mean: float
    low: float
    high: float


def paired_ratio(candidate: Sequence[float], baseline: Sequence[float]) -> Ratio:
    """The geometric mean of the candidate's time over the baseline's, round by round, with its 95% interval."""
    if len(candidate) != len(baseline) or len(candidate) < 2:
        raise UsageError(f"a paired ratio needs two or more rounds of each, not {len(candidate)} and {len(baseline)}")
    logs = [math.log(ours / theirs) for ours, theirs in zip(candidate, baseline, strict=True)]
    margin = _STUDENT_95[min(len(logs) - 1, len(_STUDENT_95)) - 1] * stdev(logs) / math.sqrt(len(logs))
    return Ratio(*(math.exp(fmean(logs) + offset) for offset in (0, -margin, margin)))


class LoadReport:
    """Times and accuracy cover the answered requests. `failures` counts the others by their error."""

    def __init__(self, outcomes: Sequence[Outcome]) -> None:
        answered = [outcome for outcome in outcomes if outcome.answer]
        judged = [(each.answer.text, each.question.answers) for each in outcomes if each.answer]
        self.outcomes = tuple(outcomes)
        self.requests = len(outcomes)
        self.errors = len(outcomes) - len(answered)
        self.failures = dict(Counter(outcome.error for outcome in outcomes if outcome.error))
        self.duration_s = max(outcome.arrival_s + outcome.latency_s for outcome in outcomes)
        self.requests_per_min = 60 * len(answered) / self.duration_s
        self.latency_s = Summary.of([outcome.latency_s for outcome in answered])
        self.ttft_s = Summary.of([outcome.ttft_s for outcome in answered if outcome.ttft_s is not None])
        self.accuracy = mean(contains_answer(text, answers) for text, answers in judged if answers)
        self.gpu_joules_per_answer: float | None = None  # Only a server reports its card's energy.

    def totals(self) -> dict[str, Any]:
        """The JSON form without the outcomes, which hold every answer and its sources."""
        figures = {name: value for name, value in vars(self).items() if name != "outcomes"}
        return {name: vars(value) if isinstance(value, Summary) else value for name, value in figures.items()}


def replay(
    submit: Submit, questions: Sequence[Question], arrivals: Sequence[float], progress: Progress = no_progress
) -> LoadReport:
    """Sends one request for each arrival, going round `questions` as often as needed, and waits for them all."""
    if not questions or not arrivals:
        raise UsageError("there is no load to replay; give at least one question and one arrival")
    outcomes = [Outcome(question, arrival_s) for arrival_s, question in zip(sorted(arrivals), cycle(questions))]
    futures, ended = list[Future[Answer]](), SimpleQueue[Future[Answer]]()
    start = time.perf_counter()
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
    return LoadReport(outcomes)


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
    **settings: Any,
) -> LoadReport:
    """Like `replay`, against the server at `url`. Settings that are left out, or None, stay the server's own."""
    from ragserve.server.client import Client

    def submit(question: str, on_text: Callable[[str], None]) -> Future[Answer]:
        return loop.submit(client.ask(question, on_text, **settings))

    given = {name: value for name, value in settings.items() if value is not None}
    settings = validated(QuestionSettings, given).model_dump(exclude_unset=True)
    client = Client(url, api_key)
    with closing(LoopThread("the client")) as loop:
        before_j = loop.run(client.status()).get("counters", {}).get("gpu_energy_j")
        report = replay(submit, questions, arrivals, progress)
        if before_j is not None and (answers := report.requests - report.errors):
            with suppress(RagserveError):  # The run is reported even if the server has not outlived it.
                used_j = (loop.run(client.status())["counters"]["gpu_energy_j"] or 0) - before_j
                report.gpu_joules_per_answer = used_j / answers if used_j > 0 else None  # It may have restarted.
    return report


def burst(count: int) -> list[float]:
    """All at once."""
    _check_positive("the number of requests", count)
    return [0.0] * count


def poisson(rate: float, count: int, seed: int = 0) -> list[float]:
    """Independent arrivals, the first at once, stretched so that even a short run has `rate` a second."""
    _check_positive("the number of requests", count)
    generator = random.Random(seed)
    return _at_rate(list(accumulate((generator.expovariate(1) for _ in range(count - 1)), initial=0.0)), rate)


def trace(path: Path, *, count: int | None = None, rate: float | None = None) -> list[float]:
    """The first `count` arrivals of a CSV file, with the clock scaled to average `rate` a second if that is given.

    Times are dates or seconds. They come from the column whose header names a time, or else from the first.
    """
    if count is not None:
        _check_positive("the number of requests", count)
    moments = sorted(_read_times(path))[:count]
    arrivals = [moment - moments[0] for moment in moments]
    return arrivals if rate is None else _at_rate(arrivals, rate)


def _at_rate(arrivals: list[float], rate: float) -> list[float]:
    _check_positive("the rate", rate)
    return [at and at * (len(arrivals) - 1) / rate / arrivals[-1] for at in arrivals]


def _read_times(path: Path) -> list[float]:
    readings: dict[str, list[float]] = {order: [] for order in _DATE_ORDERS}
    for line, cell in _time_cells(path):
        seconds = {order: value for order in readings if (value := _seconds(cell, order)) is not None}
        if not seconds:
            raise UsageError(f"{path}, line {line}: {cell!r} is not a time; {_CURE}")
        readings = {order: readings[order] for order in seconds}
        for order, value in seconds.items():
            readings[order].append(value)
    times, *others = readings.values()
    if not times:
        raise UsageError(f"{path} holds no arrivals; give a CSV file with a timestamp column")
    if any(abs((a - times[0]) - (b - other[0])) > 1 for other in others for a, b in zip(times, other, strict=True)):
        raise UsageError(f"the dates in {path} could be day first or month first; {_CURE}")
    if int(times[0]) in _SPREADSHEET_DAYS and 0 < max(times) - min(times) < 1:
        raise UsageError(f"the times in {path} look like a spreadsheet's day numbers; {_CURE}")
    return times


def _time_cells(path: Path) -> Iterator[tuple[int, str]]:
    """The time column's cells with their line numbers, below any title and header."""
    column, named, in_header = 0, False, True
    for line, cells in read_rows(path):
        cell = cells[column] if column < len(cells) else ""
        # Below the header, a number in any column marks an arrival, so a bad first time is not passed over.
        in_header = in_header and not any(map(_NUMBER_START.match, cells if named else [cell]))
        if not in_header:
            yield line, cell
        elif columns := [i for i, name in enumerate(cells) if _TIME_COLUMN.search(name)]:
            column, named = columns[0], sum(map(bool, cells)) > 1


def _seconds(cell: str, date_order: str) -> float | None:
    with suppress(ValueError):
        seconds = float(cell.replace(",", "."))
        return seconds if math.isfinite(seconds) else None
    with suppress(ValueError):
        if date := _SPREADSHEET_DATE.fullmatch(cell):
            day = datetime.strptime("/".join(date.group(1, 2, 3)), date_order).date()
            cell = f"{day} {date[4]:0>2}{date[5]}"
        moment = datetime.fromisoformat(cell)
        # Read as local time, a trace would jump an hour wherever the clocks change.
        return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
    return None


def _check_positive(name: str, value: float) -> None:
    if not 0 < value < math.inf:
        raise UsageError(f"{name} must be above 0, not {value}")
