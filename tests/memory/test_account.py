import threading
from contextlib import suppress
from unittest.mock import Mock

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ragserve import BudgetError, BusyError, CancelledError
from ragserve.memory import Account


@given(st.lists(st.tuples(st.sampled_from(["take", "grow", "shrink", "release"]), st.integers(0, 1200))))
def test_leases_never_add_up_to_more_than_their_share(steps):
    account = Account({"requests": 1000})
    leases = [account.take("requests", 0)]
    for action, size in steps:
        lease = leases[size % len(leases)]
        with suppress(BusyError, BudgetError):
            match action:
                case "take":
                    leases.append(account.take("requests", size))
                case "grow":
                    lease.grow(size)
                case "shrink":
                    lease.shrink_to(size)
                case "release":
                    lease.release()
        assert account.taken["requests"] == sum(lease.size_bytes for lease in leases) <= 1000


def test_large_leases_are_refused_while_small_ones_still_find_room():
    account = Account({"requests": 1000, "ingest": 10})
    for _ in range(4):
        account.take("requests", 200)
    with pytest.raises(BusyError, match="try again"):
        account.take("requests", 200)
    account.take("requests", 50)
    account.take("ingest", 5)
    with pytest.raises(BudgetError, match="ask for less"):
        account.take("requests", 800)


def test_waiting_ends_when_the_bytes_come_back_or_the_work_is_stopped():
    account = Account({"ingest": 100})
    first = account.wait_for("ingest", 100)
    with pytest.raises(CancelledError):
        account.wait_for("ingest", 1, Mock(side_effect=CancelledError))
    threading.Timer(0.01, first.release).start()
    assert account.wait_for("ingest", 100).size_bytes == account.taken["ingest"] == 100


def test_while_real_memory_is_short_work_waits_and_in_the_end_is_refused_with_the_reason(monkeypatch):
    account = Account({"requests": 100, "ingest": 100})
    account.shortage = lambda size_bytes: "memory is short"
    with pytest.raises(BusyError, match="memory is short"):
        account.take("requests", 1)
    with pytest.raises(CancelledError):
        account.wait_for("ingest", 1, Mock(side_effect=CancelledError))
    monkeypatch.setattr("ragserve.memory.account.HOLD_PATIENCE_S", 0.01)
    with pytest.raises(BusyError, match="memory is short"):
        account.wait_for("ingest", 1)
    assert account.taken == {"requests": 0, "ingest": 0}
