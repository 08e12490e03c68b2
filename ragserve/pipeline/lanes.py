"""Two threads, each with its queue: one for light work and one for heavy. Any thread may add a job.

Each runs one job at a time, in order of arrival. A job calls its `Check` between steps. There it stops if its future
has ended, and there a heavy job waits for the light one under way, which then has the cores and the encoders to itself.
"""

import logging
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from copy import copy
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from ragserve.errors import CancelledError, GeneratorError, RagserveError
from ragserve.memory import Account
from ragserve.threads import CHECK_INTERVAL_S, Check, Worker, settle

log = logging.getLogger(__name__)

_HEAVY_TURN_S = 0.02  # However many light jobs come, the heavy one gets this long between two of them.


@dataclass(frozen=True)
class Job:
    """`work` ends `future` or passes it on, and returns how many of `size_bytes` stay in use until it ends.

    A later step of some work has that work's `asked_at`, and so goes before all that was asked for since.
    """

    future: Future[Any]
    work: Callable[[Check], int]
    size_bytes: int
    is_heavy: bool = False
    asked_at: float = field(default_factory=time.perf_counter)


class Lanes:
    """`tend` is given the number of jobs, after each light one and every second."""

    def __init__(self, account: Account, tend: Callable[[int], None]) -> None:
        self.failure: RagserveError | None = None
        self._account, self._tend = account, tend
        self._jobs: dict[Future[Any], Job] = {}  # Waiting or running.
        self._lock = threading.Lock()
        self._light_is_idle = threading.Event()
        self._light_is_idle.set()
        self._heavy_turn_ends = 0.0
        self._light = Worker("light", partial(self._step, is_heavy=False), self._die)
        self._heavy = Worker("heavy", partial(self._step, is_heavy=True), self._die)

    def __len__(self) -> int:
        return len(self._jobs)

    def add(self, job: Job) -> None:
        """A job may add another for the same future, which takes its place."""
        with self._lock:
            self._jobs[job.future] = job
        job.future.add_done_callback(self._drop)  # A job that is cancelled gives up its text at once.
        if self.failure is not None:
            settle(job.future, copy(self.failure))  # An error keeps every frame that it is raised through.
        (self._heavy if job.is_heavy else self._light).wake()

    def close(self) -> None:
        self._fail(CancelledError("the pipeline has been closed"))
        self._light.stop()
        self._heavy.stop()

    def _die(self, error: BaseException) -> None:
        log.error("Retrieval has stopped: %s", error, exc_info=error)
        self._fail(GeneratorError(f"retrieval has stopped: {error}"))

    def _fail(self, error: RagserveError) -> None:
        """Ends every job, present and future."""
        self.failure = self.failure or error
        with self._lock:
            futures = list(self._jobs)
        for future in futures:
            settle(future, copy(self.failure))

    def _step(self, is_heavy: bool) -> bool:
        with self._lock:
            own = (job for job in self._jobs.values() if job.is_heavy == is_heavy)
            job = min(own, key=lambda job: job.asked_at, default=None)
        if job is not None:
            try:
                self._run(job)
            except Exception as error:
                settle(job.future, error)
            self._drop(job.future, only=job)
        if not is_heavy:
            self._tend(len(self))
        return job is not None

    def _run(self, job: Job) -> None:
        check, kept_bytes = partial(self._check, job), 0
        # A heavy job starts only where there is room for a light one beside it.
        lease = self._account.wait_for("answering", job.size_bytes * (1 + job.is_heavy), check)
        lease.shrink_to(job.size_bytes)
        if not job.is_heavy:
            self._light_is_idle.clear()
        try:
            kept_bytes = job.work(check)
        finally:
            if not job.is_heavy:
                self._light_is_idle.set()
            lease.shrink_to(kept_bytes)
            job.future.add_done_callback(lambda _: lease.release())

    def _check(self, job: Job) -> None:
        if job.is_heavy and not self._light_is_idle.is_set() and time.monotonic() > self._heavy_turn_ends:
            while not (job.future.done() or self._light_is_idle.wait(CHECK_INTERVAL_S)):
                pass
            self._heavy_turn_ends = time.monotonic() + _HEAVY_TURN_S
        if job.future.done():
            raise CancelledError("the request was cancelled")

    def _drop(self, future: Future[Any], only: Job | None = None) -> None:
        with self._lock:
            if only is None or self._jobs.get(future) is only:
                self._jobs.pop(future, None)
