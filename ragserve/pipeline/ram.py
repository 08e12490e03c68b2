"""Keeps one pipeline within `ram`: sizes its account, runs its guard, and pays for its ingests. Thread-safe."""

import logging
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING

from ragserve.documents.limits import CHILD_CODE_BYTES, MAX_WORKER_BYTES
from ragserve.errors import BudgetError, BusyError
from ragserve.memory import Account, Lease, Use, heap
from ragserve.memory.guard import WATCH_S, Guard
from ragserve.memory.reading import providing
from ragserve.memory.shares import INGEST_BYTES, READERS_BYTES, SLACK_BYTES
from ragserve.placement.budget import rss_bytes
from ragserve.threads import Worker
from ragserve.units import MIB, format_size, round_up

if TYPE_CHECKING:
    from ragserve.generation.lending import PlanLender

log = logging.getLogger(__name__)

_MOST_INGEST_BYTES, _MOST_CACHE_BYTES = 256 * MIB, 256 * MIB
_LEAST_CACHE_BYTES = 16 * MIB
_CHILD_SHARE = 0.9  # The rest is for what the child sends back.


@dataclass(frozen=True)
class IngestRoom:
    """What an ingest may use in this process, and the most that one of its child processes could be given."""

    work_bytes: int
    worker_bytes: int


class RamKeeper:
    def __init__(self, shares: dict[Use, int], shed_caches: Callable[[], None]) -> None:
        heap.share_one_heap()
        heap.bound_kernel_caches()
        self.account = Account(shares)
        self._shed_caches = shed_caches
        self._lender: PlanLender | None = None
        self._watcher: Worker | None = None
        self._ram_bytes, self._own_readers_bytes = 0, READERS_BYTES
        self._ingests: list[int] = []  # Their threads.
        self._readers: list[int] = []  # The thread of each room.
        self._ingest_lease = Lease(self.account, "ingest")
        self._changed = threading.Condition()

    @property
    def is_watching(self) -> bool:
        return self._watcher is not None

    @property
    def unclaimed_bytes(self) -> int:
        return self._readers_bytes - self.account.taken["readers"]

    @property
    def _readers_bytes(self) -> int:
        """Their own share, and all that the plan could lend."""
        return self._own_readers_bytes + (self._lender.most_bytes if self._lender else 0)

    def watch_plan(self, ram_bytes: int, shares: dict[Use, int], lender: "PlanLender") -> None:
        """The plan has left `shares` free, and holds the rest."""
        self._lender = lender
        self._watch(ram_bytes, shares)

    def watch_without_plan(self, ram_bytes: int, shares: dict[Use, int], *, is_serving: bool) -> int:
        """Shares out what the helper models have left, and returns the part that is for the partition cache."""
        least_bytes = rss_bytes() + SLACK_BYTES + _LEAST_CACHE_BYTES
        least_bytes += sum(shares.values()) if is_serving else INGEST_BYTES + READERS_BYTES
        if least_bytes > ram_bytes:
            raise BudgetError(
                f"ram of {format_size(ram_bytes)} is too small for the embedder; "
                f"the smallest that would do is {round_up(least_bytes + 16 * MIB, 16 * MIB) // MIB}MiB"
            )
        spare_bytes = ram_bytes - least_bytes
        cache_bytes = min(spare_bytes // 8, _MOST_CACHE_BYTES - _LEAST_CACHE_BYTES)
        ingest_bytes = min(spare_bytes // 8, _MOST_INGEST_BYTES - INGEST_BYTES)
        readers_bytes = READERS_BYTES + spare_bytes - cache_bytes - ingest_bytes
        self._watch(ram_bytes, shares | {"ingest": INGEST_BYTES + ingest_bytes, "readers": readers_bytes})
        return _LEAST_CACHE_BYTES + cache_bytes

    @contextmanager
    def ingesting(self) -> Iterator[IngestRoom]:
        """Ingests run inside. They take turns, and so share one lease."""
        with providing(self), self._among_ingests():
            child_bytes = max(int(_CHILD_SHARE * self._readers_bytes), READERS_BYTES)
            yield IngestRoom(self.account.shares["ingest"], min(child_bytes - CHILD_CODE_BYTES, MAX_WORKER_BYTES))

    def wait_for_ingests(self) -> None:
        """Returns once they have ended, or at once if it is called from inside one."""
        with self._changed:
            self._changed.wait_for(lambda: not self._ingests or threading.get_ident() in self._ingests)

    def close(self) -> None:
        if self._watcher is not None:
            self._watcher.stop()
        self._lender = self._watcher = None
        self.account.obstacle = lambda size_bytes: None

    @contextmanager
    def _among_ingests(self) -> Iterator[None]:
        with self._changed:
            if not self._ingests:
                self._ingest_lease = self.account.wait_for("ingest", self.account.shares["ingest"])
            self._ingests.append(threading.get_ident())
        try:
            yield
        finally:
            with self._changed:
                self._ingests.remove(threading.get_ident())
                if not self._ingests:
                    self._ingest_lease.release()
                self._changed.notify_all()

    def _watch(self, ram_bytes: int, shares: dict[Use, int]) -> None:
        if self._watcher is not None:
            self._watcher.stop()
        self.account.shares, self._own_readers_bytes = dict(shares), shares["readers"]
        self._ram_bytes = ram_bytes
        guard = Guard(self.account, ram_bytes, rss_bytes, self._shed_caches, self._lender)
        self.account.obstacle = guard.obstacle
        self._watcher = Worker("guard", guard.step, _log_death, WATCH_S)

    @contextmanager
    def room(self, wanted_bytes: int, most_bytes: int) -> Iterator[int]:
        """Only the ingest whose turn it is comes here. What the readers' share lacks is borrowed from the plan."""
        account, lender, thread = self.account, self._lender, threading.get_ident()
        if wanted_bytes > self.unclaimed_bytes and any(other != thread for other in self._readers):
            raise BusyError("the file that this one would pass holds the memory that it needs")
        taken_bytes = account.taken["readers"]
        idle_bytes = account.shares["readers"] - taken_bytes + (lender.idle_bytes if lender else 0)
        idle_bytes = min(idle_bytes, self._ram_bytes - rss_bytes() - taken_bytes - SLACK_BYTES)
        # Half of what is idle is left for a smaller file that passes this one.
        size_bytes = min(max(wanted_bytes, idle_bytes // 2), most_bytes)
        self._readers.append(thread)
        try:
            self._borrow_for(taken_bytes + size_bytes)
            if lender and account.shares["readers"] > self._own_readers_bytes:
                lender.wait_until_vacated()
            with account.wait_for("readers", min(size_bytes, account.shares["readers"] - taken_bytes)) as lease:
                yield lease.size_bytes
        finally:
            self._readers.remove(thread)
            self._borrow_for(account.taken["readers"])

    def _borrow_for(self, readers_bytes: int) -> None:
        if self._lender is not None:
            loan_bytes = self._lender.ask("readers", max(readers_bytes - self._own_readers_bytes, 0))
            self.account.shares["readers"] = self._own_readers_bytes + loan_bytes


def _log_death(error: BaseException) -> None:
    log.error("The memory guard has stopped, and only the plan now keeps to ram", exc_info=error)
