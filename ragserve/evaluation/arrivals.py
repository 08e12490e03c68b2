"""Arrival schedules: for each request, in order, the seconds from the start of the run."""

import math
import random
import re
from collections.abc import Iterator
from contextlib import suppress
from datetime import UTC, datetime
from itertools import accumulate
from pathlib import Path

from ragserve.errors import UsageError
from ragserve.evaluation.questions import read_rows

_TIME_COLUMN = re.compile(r"time|arrival|second|date", re.IGNORECASE)
_NUMBER_START = re.compile(r"[-+.]?\d")
_SPREADSHEET_DATE = re.compile(r"(\d+)[/. ](\w+)[/. ](\d+) (\d+)(:.+)")
_SPREADSHEET_DAYS = range(36_526, 55_000)  # The years 2000 to 2050.
_DATE_ORDERS = ("%Y/%m/%d", "%d/%m/%Y", "%m/%d/%Y", "%d/%b/%Y")
_CURE = "write seconds, or times such as 2024-05-31 18:15:46.5"


def burst(count: int) -> list[float]:
    """All at once."""
    _check_positive("the number of requests", count)
    return [0.0] * count


def poisson(rate: float, count: int, seed: int = 0) -> list[float]:
    """Independent arrivals, `rate` a second on average, the first at once."""
    _check_positive("the rate", rate)
    _check_positive("the number of requests", count)
    generator = random.Random(seed)
    return list(accumulate((generator.expovariate(rate) for _ in range(count - 1)), initial=0.0))


def steady(rate: float, count: int, seed: int = 0) -> list[float]:
    """Poisson arrivals, stretched so that even a short run has exactly the rate stated."""
    return _at_rate(poisson(rate, count, seed), rate)


def trace(path: Path, *, count: int | None = None, rate: float | None = None) -> list[float]:
    """The first `count` arrivals of a CSV file, with the clock scaled to average `rate` a second if that is given.

    Times are dates or seconds. They come from the column whose header names a time, or else from the first.
    """
    if count is not None:
        _check_positive("the number of requests", count)
    times = sorted(_read_times(path))[:count]
    arrivals = [time - times[0] for time in times]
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
