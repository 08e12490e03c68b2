"""Threads that run a stage or an event loop, and how work ends or is stopped."""

import asyncio
import threading
from collections.abc import Callable, Coroutine
from concurrent import futures
from concurrent.futures import Future, InvalidStateError, wait
from contextlib import suppress
from typing import Any, TypeVar

from ragserve.errors import CancelledError

T = TypeVar("T")
U = TypeVar("U")

Check = Callable[[], None]
"""Long work calls it between two steps, holding no lock. It raises `CancelledError` once the work is not wanted."""
CHECK_INTERVAL_S = 0.05


def carry_on() -> None:
    """The `Check` of work that nothing stops."""


class Worker:
    """Calls `step` until it reports no work, then sleeps until woken or for `idle_s`. `step` failing is final."""

    def __init__(
        self, name: str, step: Callable[[], bool], on_death: Callable[[BaseException], None], idle_s: float = 1.0
    ) -> None:
        self._step, self._on_death, self._idle_s = step, on_death, idle_s
        self._woken = threading.Event()
        self._stopping = False
        self._thread = threading.Thread(target=self._run, name=f"ragserve-{name}", daemon=True)
        self._thread.start()

    def wake(self) -> None:
        self._woken.set()

    def stop(self) -> None:
        """Returns once the step under way has ended."""
        self._stopping = True
        self.wake()
        if self._thread is not threading.current_thread():
            self._thread.join()

    def _run(self) -> None:
        try:
            while not self._stopping:
                if not self._step():
                    self._woken.wait(self._idle_s)
                    self._woken.clear()
        except BaseException as error:
            self._on_death(error)


def settle(future: Future[T], outcome: T | BaseException) -> None:
    """Ends `future` with a result or an error, unless something else, such as cancellation, ended it first."""
    with suppress(InvalidStateError):
        if isinstance(outcome, BaseException):
            future.set_exception(outcome)
        else:
            future.set_result(outcome)


def relay(inner: Future[T], outer: Future[U], convert: Callable[[T], U]) -> None:
    """Ends `outer` as `inner` ends, with its result converted, and cancels `inner` if `outer` ends first."""

    def pass_on(_: Future[T]) -> None:
        try:
            settle(outer, convert(inner.result()))
        except futures.CancelledError:
            settle(outer, CancelledError("the request was cancelled"))
        except Exception as error:
            settle(outer, error)

    outer.add_done_callback(lambda _: inner.cancel())
    inner.add_done_callback(pass_on)


class LoopThread:
    """An event loop on a thread of its own, so that blocking code can use it even from inside another loop."""

    def __init__(self, name: str) -> None:
        self.closed = False
        self._closing = threading.Lock()
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name=name, daemon=True)
        self._thread.start()

    def submit(self, work: Coroutine[Any, Any, T]) -> Future[T]:
        """The future stays pending until `work` ends, so cancelling it always cancels the work."""
        with self._closing:
            if self.closed:
                work.close()
                raise CancelledError(f"{self._thread.name} has been closed")
            return asyncio.run_coroutine_threadsafe(work, self._loop)

    def run(self, work: Coroutine[Any, Any, T]) -> T:
        future = self.submit(work)
        try:
            while not future.done():
                wait([future], timeout=0.2)  # An endless wait misses Ctrl-C on Windows, or if another thread gets it.
            return future.result()
        finally:
            future.cancel()  # After Ctrl-C, the work must not go on.

    def close(self) -> None:
        """Cancels whatever still runs, and waits for it to end."""
        with self._closing:
            if self.closed:
                return
            self.closed = True
        asyncio.run_coroutine_threadsafe(_end_other_tasks(), self._loop).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()


async def _end_other_tasks() -> None:
    tasks = asyncio.all_tasks() - {asyncio.current_task()}
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)
