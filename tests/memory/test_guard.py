import pytest

from ragserve import BusyError
from ragserve.memory import Account
from ragserve.memory.keeper import Guard
from ragserve.units import MIB


class Process:
    """A process under a ceiling of 1,000 MiB, whose figures are in MiB and whose clock a step moves by two seconds."""

    def __init__(self, monkeypatch):
        self.other, self.cache, self.layers, self.loan, self.now, self.collections = 500, 40, 300, 0, 0.0, 0
        self.account = Account({"requests": 100 * MIB, "readers": 200 * MIB})
        self.guard = Guard(self.account, 1000 * MIB, self.shed, self.borrow)
        self.account.shortage = self.guard.shortage
        monkeypatch.setattr("ragserve.memory.keeper.time.monotonic", lambda: self.now)
        monkeypatch.setattr("ragserve.memory.keeper.gc.collect", self.collect)
        monkeypatch.setattr("ragserve.memory.keeper.rss_bytes", self.rss_bytes)

    def rss_bytes(self):
        return (self.other + self.cache + self.layers) * MIB - self.loan

    def collect(self):
        self.collections += 1

    def shed(self):
        self.cache = 0

    def borrow(self, size_bytes):
        self.loan = min(size_bytes, self.layers * MIB)
        return self.loan

    def step(self, count=1):
        for _ in range(count):
            self.now += 2
            self.guard.step()


@pytest.fixture
def process(monkeypatch):
    return Process(monkeypatch)


def test_far_from_the_ceiling_nothing_is_shed_or_said(process, caplog):
    process.step(3)
    assert (process.cache, process.loan, process.collections, caplog.text) == (40, 0, 0, "")


def test_caches_go_first(process, caplog):
    process.other = 640
    process.step()
    assert (process.cache, process.loan) == (0, 0)
    assert "980 MiB is in use of the 1000 MiB that ram allows, so ragserve has emptied the caches\n" in caplog.text


def test_growth_that_nothing_counted_is_taken_from_the_plan_and_repaid_once_it_has_gone(process, caplog):
    process.other = 750
    process.step(20)
    assert process.rss_bytes() < 968 * MIB and "from the plan" in caplog.text
    process.account.take("requests", MIB)
    process.other = 500
    process.step(20)
    assert process.loan == 0


def test_with_nothing_left_to_shed_new_work_is_held_back_until_there_is_room(process, caplog):
    process.other = 990
    process.step()
    with pytest.raises(BusyError, match="raise ram"):
        process.account.take("requests", 1)
    assert "held back new work" in caplog.text
    process.other = 900
    process.account.take("requests", MIB)


def test_a_child_process_counts_as_its_whole_lease_and_one_that_would_not_fit_gets_room_made(process):
    process.account.take("readers", 100 * MIB)
    with pytest.raises(BusyError):
        process.account.take("readers", 100 * MIB)
    process.step()
    assert process.account.take("readers", 100 * MIB).size_bytes == 100 * MIB


def test_large_bodies_that_have_been_released_are_collected_while_the_load_goes_on(process):
    process.account.take("requests", 1)
    process.account.take("requests", 20 * MIB).release()
    process.step(3)
    assert process.collections == 1
