"""The account from which all work takes its bytes before it starts. Any thread may call it.

Each use has a share of its own, so that work which holds bytes never waits for work that waits for it.
"""

import math
import threading
import time
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Literal, Self

from ragserve.errors import BudgetError, BusyError
from ragserve.threads import CHECK_INTERVAL_S, Check, carry_on
from ragserve.units import format_size

Use = Literal["requests", "answering", "ingest", "readers"]
"""Bodies and responses; searching, scoring and the state of each answer; an ingest; its readers' child processes."""

HOLD_PATIENCE_S = 30.0
_KEPT_FOR_SMALLER: dict[Use, float] = {"requests": 0.25, "answering": 0.25, "ingest": 0, "readers": 0}


class Account:
    """`shortage` has the last word on every lease: given its size, it says why real memory has no room, if so."""

    def __init__(self, shares: Mapping[Use, int]) -> None:
        self.shares = dict(shares)
        self.shortage: Callable[[int], str | None] = lambda size_bytes: None
        self.returned_bytes = Counter[Use]()  # Totals since start-up.
        self._taken = Counter[Use]()
        self._held_since = math.inf
        self._changed = threading.Condition()

    @property
    def taken(self) -> dict[Use, int]:
        return {use: self._taken[use] for use in self.shares}

    def take(self, use: Use, size_bytes: int) -> "Lease":
        """Raises `BusyError` if the bytes are not there now, and `BudgetError` if they never will be."""
        lease = Lease(self, use)
        lease.grow(size_bytes)
        return lease

    def wait_for(self, use: Use, size_bytes: int, check: Check = carry_on) -> "Lease":
        """Waits for other work to return the bytes. Raises `BusyError` only once real memory has long been short."""
        while True:
            with self._changed:
                try:
                    return self.take(use, size_bytes)
                except BusyError:
                    if not self._taken[use] and time.monotonic() - self._held_since > HOLD_PATIENCE_S:
                        raise
                self._changed.wait(CHECK_INTERVAL_S)
            check()

    def _resize(self, lease: "Lease", size_bytes: int) -> None:
        self._taken[lease.use] += size_bytes - lease.size_bytes
        self.returned_bytes[lease.use] += max(lease.size_bytes - size_bytes, 0)
        lease.size_bytes = size_bytes


class Lease:
    """Bytes taken from an account. Leaving a `with` block releases them, and releasing twice does no harm."""

    def __init__(self, account: Account, use: Use) -> None:
        self.use, self.size_bytes = use, 0
        self._account = account

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.release()

    def grow(self, more_bytes: int) -> None:
        """Raises as `Account.take` does, and then holds what it held.

        As many bytes as it holds must stay free, so large leases are refused first and small ones still find room.
        """
        account, use = self._account, self.use
        with account._changed:
            size_bytes, share_bytes = self.size_bytes + more_bytes, account.shares[use]
            most_kept_bytes = int(_KEPT_FOR_SMALLER[use] * share_bytes)
            if size_bytes > share_bytes - most_kept_bytes:
                raise BudgetError(
                    f"this needs {format_size(size_bytes)} of memory, and one request may hold "
                    f"{format_size(share_bytes - most_kept_bytes)}; ask for less at once"
                )
            if share_bytes - account._taken[use] - more_bytes < min(size_bytes, most_kept_bytes):
                raise _busy(size_bytes)
            if reason := account.shortage(more_bytes):
                account._held_since = min(account._held_since, time.monotonic())
                raise BusyError(reason)
            account._held_since = math.inf
            account._resize(self, size_bytes)

    def cover(self, size_bytes: int) -> None:
        """Counts what exists already and has proved larger than the lease. One such may overdraw the share."""
        with self._account._changed:
            if size_bytes > self.size_bytes:
                if self._account._taken[self.use] > self._account.shares[self.use]:
                    raise _busy(size_bytes)
                self._account._resize(self, size_bytes)

    def shrink_to(self, size_bytes: int) -> None:
        with self._account._changed:
            self._account._resize(self, min(size_bytes, self.size_bytes))
            self._account._changed.notify_all()

    def release(self) -> None:
        self.shrink_to(0)


def _busy(size_bytes: int) -> BusyError:
    return BusyError(f"other requests hold the {format_size(size_bytes)} that this one needs; try again")
