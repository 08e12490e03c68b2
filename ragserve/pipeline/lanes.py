"""The retrieval thread's queue, in which light work passes heavy work. Any thread may `add`; one thread owns the rest.

One heavy job runs at a time, and between its slices the same thread runs the light jobs that have arrived. A light job
that proves heavy takes that place if it is free. If not, it is unwound, and starts again when its turn comes.
"""

import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from copy import copy
from dataclasses import dataclass
from typing import Any, Generic, Literal, TypeVar

from ragserve.errors import RagserveError
from ragserve.memory import Account, Lease
from ragserve.slices import Interrupted, sliced, unsliced
from ragserve.threads import settle

T = TypeVar("T")
Lane = Literal["arrived", "light", "heavy", "running"]

LIGHT_S = 0.15
_HEAVY_TURN_S = 0.02  # However many light jobs come, the heavy one gets this long between two rounds of them.


@dataclass(eq=False)
class Job(Generic[T]):
    """`check` is quick, and may refuse the job. `work` pauses often, and may be run twice.

    `finish` takes its result, and returns how many of `size_bytes` stay in use until `future` ends.
    """

    future: Future[Any]
    work: Callable[[], T]
    finish: Callable[[T], int]
    size_bytes: int
    is_heavy: bool = False
    check: Callable[[], None] = lambda: None
    subject: object = None


class Lanes:
    """`batch` is given the light jobs that wait, and returns how many to run next. `wake` says that more can start."""

    def __init__(self, account: Account, batch: Callable[[list[Job[Any]]], int] = len) -> None:
        self.failure: RagserveError | None = None
        self.light_s = LIGHT_S
        self.wake: Callable[[], None] = lambda: None
        self._account, self._batch = account, batch
        self._jobs: dict[Future[Any], tuple[Job[Any], Lane]] = {}  # In order of arrival.
        self._lock = threading.Lock()
        self._has_heavy = False

    def __len__(self) -> int:
        return len(self._jobs)

    def add(self, job: Job[Any]) -> None:
        with self._lock:
            self._jobs[job.future] = job, "arrived"
        job.future.add_done_callback(self._drop)  # A job that is cancelled gives up its text at once.
        if self.failure is not None:
            settle(job.future, copy(self.failure))  # An error keeps every frame that it is raised through.
        self.wake()

    def step(self) -> bool:
        """Returns whether any job ran."""
        has_run = self._run_light()
        return any(self._run(job) for job in self._in("heavy")[:1]) or has_run

    def fail(self, error: RagserveError) -> None:
        """Ends every job, present and future, with `error`. One that is running stops at its next pause."""
        self.failure = self.failure or error
        with self._lock:
            futures = list(self._jobs)
        for future in futures:
            settle(future, copy(self.failure))

    def _run_light(self) -> bool:
        with unsliced():
            for job in self._in("arrived"):
                try:
                    job.check()
                except Exception as error:
                    settle(job.future, error)
                self._move(job, "heavy" if job.is_heavy else "light")
            light = self._in("light")
            batch = light[: self._batch(light)] if light else []
        # One of them may prove heavy, and run the rest between its slices.
        return sum(self._run(job) for job in batch if self._jobs.get(job.future) == (job, "light")) > 0

    def _run(self, job: Job[Any]) -> bool:
        """Returns False if the job must wait for memory."""
        try:
            # A heavy job starts only where there is room for a light one beside it.
            lease = self._account.try_take("answering", job.size_bytes * (1 + job.is_heavy))
        except RagserveError as error:
            settle(job.future, error)
            return True
        if lease is None:
            return False
        lease.shrink_to(job.size_bytes)
        self._move(job, "running")
        had_heavy, self._has_heavy = self._has_heavy, self._has_heavy or job.is_heavy
        kept_bytes = 0
        try:
            with sliced(between_slices := self._between_slices_of(job)):
                between_slices()
                result = job.work()
            with unsliced():
                kept_bytes = job.finish(result)
            self._drop(job.future)
        except Interrupted:
            job.is_heavy = True
            self._move(job, "heavy")
        except Exception as error:
            settle(job.future, error)
        finally:
            self._has_heavy = had_heavy
            self._keep(lease, kept_bytes, job.future)
        return True

    def _between_slices_of(self, job: Job[Any]) -> Callable[[], None]:
        """Time is this thread's own, which waiting for a core that generation holds does not inflate."""
        turn_began = time.thread_time()

        def between_slices() -> None:
            nonlocal turn_began
            if not job.future.done() and time.thread_time() - turn_began > (
                _HEAVY_TURN_S if job.is_heavy else self.light_s
            ):
                if self._has_heavy and not job.is_heavy:
                    raise Interrupted
                job.is_heavy = self._has_heavy = True
                self._run_light()
                turn_began = time.thread_time()
            if job.future.done():
                raise Interrupted

        return between_slices

    def _keep(self, lease: Lease, size_bytes: int, future: Future[Any]) -> None:
        def release(_: Future[Any]) -> None:
            lease.release()
            self.wake()

        lease.shrink_to(size_bytes)
        if size_bytes:
            future.add_done_callback(release)

    def _in(self, lane: Lane) -> list[Job[Any]]:
        with self._lock:
            return [job for job, at in self._jobs.values() if at == lane]

    def _move(self, job: Job[Any], lane: Lane) -> None:
        with self._lock:
            if job.future in self._jobs:
                self._jobs[job.future] = job, lane

    def _drop(self, future: Future[Any]) -> None:
        with self._lock:
            self._jobs.pop(future, None)
