"""The guard behind the plan: it watches real memory, and acts before that reaches `ram`. One thread calls `step`."""

import gc
import logging
import time
from collections.abc import Callable

from ragserve.memory import heap
from ragserve.memory.account import Account
from ragserve.units import MIB, format_size

log = logging.getLogger(__name__)

WATCH_S = 0.1
SHED_MARGIN_BYTES = 32 * MIB
HOLD_MARGIN_BYTES = 16 * MIB
_GARBAGE_BYTES = 16 * MIB
_QUIET_S = 1.0
_SETTLING_S, _TRIM_INTERVAL_S = 60.0, 2.0  # The plan frees more some time after a load has ended.
_SHED_INTERVAL_S = 1.0
_LOG_INTERVAL_S = 30.0
_REPAY_AFTER_S = 30.0


class Guard:
    """`rss_bytes` measures this process. A child process cannot exceed its lease, so it counts as all of that.

    `borrow` sets the guard's whole loan from the plan to as much as can be spared of a size, and returns that.
    """

    def __init__(
        self,
        account: Account,
        ram_bytes: int,
        rss_bytes: Callable[[], int],
        shed_caches: Callable[[], None],
        borrow: Callable[[int], int],
    ) -> None:
        self._account, self._ram_bytes, self._rss_bytes = account, ram_bytes, rss_bytes
        self._shed_caches, self._borrow = shed_caches, borrow
        self._refused_bytes = self._loan_bytes = self._collected_at_bytes = self._trimmed_at_bytes = 0
        self._active_at = self._trimmed_at = self._shed_at = self._logged_at = self._short_at = float("-inf")

    def shortage(self, size_bytes: int) -> str | None:
        """Why work of this size must be held back, if it must. Any thread may call it."""
        used_bytes = self._used_bytes()
        if used_bytes + size_bytes <= self._ram_bytes - HOLD_MARGIN_BYTES:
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
            if self._short_bytes() + self._loan_bytes + SHED_MARGIN_BYTES < 0:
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
            self._loan_bytes = self._borrow(self._loan_bytes + short_bytes + SHED_MARGIN_BYTES)
            done += [f"took {format_size(self._loan_bytes)} from the plan"] * bool(self._loan_bytes)
        if self._used_bytes() + self._refused_bytes > self._ram_bytes - HOLD_MARGIN_BYTES:
            done.append("held back new work")
        self._refused_bytes = 0
        if done and now - self._logged_at > _LOG_INTERVAL_S:
            self._logged_at = now
            log.warning("%s, so ragserve has %s", before, ", then ".join(done))

    def _short_bytes(self) -> int:
        return self._used_bytes() + self._refused_bytes - (self._ram_bytes - SHED_MARGIN_BYTES)

    def _used_bytes(self) -> int:
        return self._rss_bytes() + self._account.taken.get("readers", 0)

    def _shown(self, used_bytes: int) -> str:
        return f"{format_size(used_bytes)} is in use of the {format_size(self._ram_bytes)} that ram allows"
