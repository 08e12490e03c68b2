"""Progress and warnings on standard error, and the guard that keeps documents' text from driving the terminal."""

import logging
import math
import re
import sys
import threading
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, Progress, Task, TaskProgressColumn, TextColumn

from ragserve import records

_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_LINE_EVERY_S = 10.0
_DETAIL_CHARS = 48


def printable(text: str) -> str:
    return _CONTROLS.sub("", text)


class Bars:
    """A bar for each task under way, gone when it ends. Off a terminal, a line now and then."""

    def __init__(self) -> None:
        name, note = (TextColumn(field, markup=False) for field in ("{task.description}", "{task.fields[note]}"))
        columns = (name, BarColumn(bar_width=20), TaskProgressColumn(), note)
        self._bars = Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False)
        self._printed_at: dict[str, float] = {}
        self._lock, self._is_closed = threading.Lock(), False

    def __call__(self, task: str, done: int, total: int) -> None:
        with self._lock:
            bar = next((bar for bar in self._bars.tasks if bar.description == printable(task)), None)
            if bar and 0 < total <= done:
                self._bars.remove_task(bar.id)
            elif not self._is_closed and (done < total or not (total or done)):
                self._show(task, bar, done, total)
            if not self._bars.tasks:
                self._bars.live.stop()

    def close(self) -> None:
        """Nothing more is shown."""
        with self._lock:
            self._is_closed = True
            self._bars.live.stop()

    def _show(self, task: str, bar: Task | None, done: int, total: int) -> None:
        detail, left_s = "", bar.time_remaining if bar else None
        if isinstance(task, records.Task):
            detail, left_s = " ".join(printable(task.detail).split()), task.left_s
        bar_id = bar.id if bar else self._bars.add_task(printable(task), note="")
        self._bars.update(bar_id, completed=done, total=total or None, note=f"{_left(left_s)} {detail[:_DETAIL_CHARS]}")
        if self._bars.console.is_terminal:
            self._bars.start()
        elif time.monotonic() - self._printed_at.get(task, -_LINE_EVERY_S) >= _LINE_EVERY_S:
            self._printed_at[task] = time.monotonic()
            parts = [f"{100 * done // total}%" if done and total else "", _left(left_s), detail]
            print(f"{printable(task)}... {', '.join(filter(None, parts))}".rstrip(), file=sys.stderr)


def _left(seconds: float | None) -> str:
    if not seconds:
        return ""
    return f"{math.ceil(seconds)} s left" if seconds < 90 else f"{seconds / 60:.0f} min left"


class _Log(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        print(printable(self.format(record)), file=sys.stderr)  # Looked up now: a live bar redirects it.


@contextmanager
def reporting(verbose: bool) -> Iterator[Bars]:
    """Shows ragserve's own log, and keeps the libraries' chatter out of it."""
    log, handler, bars = logging.getLogger("ragserve"), _Log(), Bars()
    log.addHandler(handler)
    log.setLevel(logging.INFO if verbose else logging.WARNING)
    logging.getLogger("huggingface_hub.utils._http").setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield bars
    finally:
        bars.close()
        log.removeHandler(handler)
