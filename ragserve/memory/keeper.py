"""Keeps one pipeline within `ram`: sizes its account, borrows from the plan, and guards the real figure."""

import gc
import logging
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Protocol

from ragserve.errors import BudgetError
from ragserve.memory import heap
from ragserve.memory.account import Account, Use
from ragserve.memory.heap import rss_bytes
from ragserve.memory.shares import INGEST_BYTES, READERS_BYTES, SLACK_BYTES, shares_for
from ragserve.threads import Check, Worker
from ragserve.units import MIB, format_size, round_up

log = logging.getLogger(__name__)

_MOST_INGEST_BYTES, _MOST_CACHE_BYTES = 256 * MIB, 256 * MIB
_LEAST_CACHE_BYTES = 16 * MIB
_VACATING_POLL_S = 0.005
_WATCH_S = 0.1
_SHED_MARGIN_BYTES = 32 * MIB
_HOLD_MARGIN_BYTES = 16 * MIB
_GARBAGE_BYTES = 16 * MIB
_QUIET_S = 1.0
_SETTLING_S, _TRIM_INTERVAL_S = 60.0, 2.0  # The plan frees more some time after a load has ended.
_SHED_INTERVAL_S = 1.0
_LOG_INTERVAL_S = 30.0
_REPAY_AFTER_S = 30.0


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
    """Any thread may call it. Until it is started, the account has the least shares and there is no guard."""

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
        guard = Guard(self.account, ram_bytes, self._shed_caches, partial(self._borrow, "guard"))
        self.account.shortage = guard.shortage
        self._guard = Worker("guard", guard.step, _log_death, _WATCH_S)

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


class Guard:
    """Watches real memory, and acts before that reaches `ram`. One thread calls `step`.

    A child process cannot exceed its lease, so it counts as all of that.
    `borrow` sets the guard's whole loan from the plan to as much as can be spared of a size, and returns that.
    """

    def __init__(
        self, account: Account, ram_bytes: int, shed_caches: Callable[[], None], borrow: Callable[[int], int]
    ) -> None:
        self._account, self._ram_bytes, self._shed_caches, self._borrow = account, ram_bytes, shed_caches, borrow
        self._refused_bytes = self._loan_bytes = self._collected_at_bytes = self._trimmed_at_bytes = 0
        self._active_at = self._trimmed_at = self._shed_at = self._logged_at = self._short_at = float("-inf")

    def shortage(self, size_bytes: int) -> str | None:
        """Why work of this size must be held back, if it must. Any thread may call it."""
        used_bytes = self._used_bytes()
        if used_bytes + size_bytes <= self._ram_bytes - _HOLD_MARGIN_BYTES:
            return None
        self._refused_bytes = max(self._refused_bytes, size_bytes, 1)
        return f"{self._shown(used_bytes)}, so new work is held back; try again, or raise ram"

    def step(self) -> bool:
        now = time.monotonic()
        self._tidy(now)
        if self._short_bytes() > 0:
            self._short_at = now
            if now - self._shed_at >= _SHED_INTERVAL_S:
                self._shed_at = now
                self._relieve(now)
        elif self._loan_bytes and now - self._short_at > _REPAY_AFTER_S:
            self._short_at = now
            if self._short_bytes() + self._loan_bytes + _SHED_MARGIN_BYTES < 0:
                self._loan_bytes = self._borrow(0)
        return False

    def _tidy(self, now: float) -> None:
        """Python collects cycles by their number and not their size, and glibc keeps what is freed."""
        returned = self._account.returned_bytes
        garbage_bytes, all_bytes = returned["requests"] + returned["ingest"], returned.total()
        if any(self._account.taken.values()):
            self._active_at = now
        is_quiet = now - self._active_at > _QUIET_S and all_bytes > self._trimmed_at_bytes
        if garbage_bytes - self._collected_at_bytes >= (1 if is_quiet else _GARBAGE_BYTES):
            self._collected_at_bytes = garbage_bytes
            gc.collect()
        if is_quiet:
            self._trimmed_at_bytes, self._trimmed_at = all_bytes, now
            heap.trim()
        elif _QUIET_S < now - self._active_at < _SETTLING_S and now - self._trimmed_at > _TRIM_INTERVAL_S:
            self._trimmed_at = now
            heap.trim()

    def _relieve(self, now: float) -> None:
        """Tries each remedy in turn, the cheapest first."""
        before = self._shown(self._used_bytes())
        gc.collect()
        heap.trim()
        done = []
        if self._short_bytes() > 0:
            self._shed_caches()
            heap.trim()
            done.append("emptied the caches")
        if (short_bytes := self._short_bytes()) > 0:
            self._loan_bytes = self._borrow(self._loan_bytes + short_bytes + _SHED_MARGIN_BYTES)
            done += [f"took {format_size(self._loan_bytes)} from the plan"] * bool(self._loan_bytes)
        if self._used_bytes() + self._refused_bytes > self._ram_bytes - _HOLD_MARGIN_BYTES:
            done.append("held back new work")
        self._refused_bytes = 0
        if done and now - self._logged_at > _LOG_INTERVAL_S:
            self._logged_at = now
            log.warning("%s, so ragserve has %s", before, ", then ".join(done))

    def _short_bytes(self) -> int:
        return self._used_bytes() + self._refused_bytes - (self._ram_bytes - _SHED_MARGIN_BYTES)

    def _used_bytes(self) -> int:
        return rss_bytes() + self._account.taken.get("readers", 0)

    def _shown(self, used_bytes: int) -> str:
        return f"{format_size(used_bytes)} is in use of the {format_size(self._ram_bytes)} that ram allows"


def _log_death(error: BaseException) -> None:
    log.error("The memory guard has stopped, and only the plan now keeps to ram", exc_info=error)
