"""Keeps one pipeline within `ram`: sizes its account, runs its guard, and borrows from the plan. Thread-safe."""

import logging
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Protocol

from ragserve.errors import BudgetError
from ragserve.memory.account import Account, Use
from ragserve.memory.guard import WATCH_S, Guard
from ragserve.memory.heap import rss_bytes
from ragserve.memory.shares import INGEST_BYTES, READERS_BYTES, SLACK_BYTES, shares_for
from ragserve.threads import Check, Worker
from ragserve.units import MIB, format_size, round_up

log = logging.getLogger(__name__)

_MOST_INGEST_BYTES, _MOST_CACHE_BYTES = 256 * MIB, 256 * MIB
_LEAST_CACHE_BYTES = 16 * MIB
_VACATING_POLL_S = 0.005


class Lender(Protocol):
    """The plan, which can do with `lendable_bytes` less RAM by keeping fewer layers and pages."""

    lendable_bytes: int

    def idle_bytes(self) -> int:
        """What could be lent besides, with no change of plan."""

    def lend(self, size_bytes: int) -> None:
        """Sets the whole loan."""

    def is_vacating(self) -> bool:
        """Whether it still holds some of what it has lent."""


class RamKeeper:
    """Until it is started, the account has the least shares and nothing watches the real memory."""

    def __init__(self, shares: dict[Use, int] | None = None, shed_caches: Callable[[], None] = lambda: None) -> None:
        self.account = Account(shares or shares_for())
        self._shed_caches = shed_caches
        self._lender: Lender | None = None
        self._guard: Worker | None = None
        self._ram_bytes, self._own_readers_bytes = 0, self.account.shares["readers"]
        self._loans: dict[str, int] = {}
        self._borrowing = threading.Lock()

    @property
    def is_started(self) -> bool:
        return self._guard is not None

    @property
    def readers_bytes(self) -> int:
        """Their own share, and all that the plan could lend."""
        return self._own_readers_bytes + (self._lender.lendable_bytes if self._lender else 0)

    def start(self, ram_bytes: int, shares: dict[Use, int], lender: Lender | None = None) -> None:
        """The plan, if there is one, has left `shares` free and holds the rest."""
        self.close()
        self.account.shares, self._own_readers_bytes = dict(shares), shares["readers"]
        self._ram_bytes, self._lender = ram_bytes, lender
        guard = Guard(self.account, ram_bytes, rss_bytes, self._shed_caches, partial(self._borrow, "guard"))
        self.account.shortage = guard.shortage
        self._guard = Worker("guard", guard.step, _log_death, WATCH_S)

    def start_without_plan(
        self, ram_bytes: int, shares: dict[Use, int], activation_bytes: int = 0, *, is_serving: bool
    ) -> int:
        """Shares out what the helper models have left, and returns the part that is for the partition cache."""
        least_bytes = rss_bytes() + activation_bytes + SLACK_BYTES + _LEAST_CACHE_BYTES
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
        self.start(ram_bytes, shares | {"ingest": INGEST_BYTES + ingest_bytes, "readers": readers_bytes})
        return _LEAST_CACHE_BYTES + cache_bytes

    @contextmanager
    def room(self, wanted_bytes: int, most_bytes: int, check: Check) -> Iterator[int]:
        """Bytes for a reader: fewer than are wanted if no more can be had, and more if they are idle.

        Only the change whose turn it is comes here. What the readers' share lacks is borrowed from the plan.
        """
        account, lender = self.account, self._lender
        taken_bytes = account.taken["readers"]
        idle_bytes = account.shares["readers"] - taken_bytes + (lender.idle_bytes() if lender else 0)
        idle_bytes = min(idle_bytes, self._ram_bytes - rss_bytes() - taken_bytes - SLACK_BYTES)
        # Half of what is idle is left for a smaller file that passes this one.
        size_bytes = min(max(wanted_bytes, idle_bytes // 2), most_bytes)
        try:
            self._resize_readers(taken_bytes + size_bytes)
            while lender and account.shares["readers"] > self._own_readers_bytes and lender.is_vacating():
                check()
                time.sleep(_VACATING_POLL_S)
            with account.wait_for("readers", min(size_bytes, account.shares["readers"] - taken_bytes), check) as lease:
                yield lease.size_bytes
        finally:
            self._resize_readers(account.taken["readers"])

    def close(self) -> None:
        if self._guard is not None:
            self._guard.stop()
        self._lender = self._guard = None
        self.account.shortage = lambda size_bytes: None

    def _resize_readers(self, size_bytes: int) -> None:
        loan_bytes = self._borrow("readers", max(size_bytes - self._own_readers_bytes, 0))
        self.account.shares["readers"] = self._own_readers_bytes + loan_bytes

    def _borrow(self, borrower: str, size_bytes: int) -> int:
        """Sets this borrower's whole loan to as much of `size_bytes` as can be spared, and returns that."""
        if (lender := self._lender) is None:
            return 0
        with self._borrowing:
            others_bytes = sum(self._loans.values()) - self._loans.get(borrower, 0)
            self._loans[borrower] = min(size_bytes, lender.lendable_bytes - others_bytes)
            lender.lend(others_bytes + self._loans[borrower])
            return self._loans[borrower]


def _log_death(error: BaseException) -> None:
    log.error("The memory guard has stopped, and only the plan now keeps to ram", exc_info=error)
