"""Readers under a budget, with a plan that only records what it lends."""

import os
import sys
import time
import tracemalloc
from contextlib import closing, contextmanager
from functools import partial

import pytest

from harness import samples
from ragserve import BudgetError, CancelledError
from ragserve.documents import sandbox
from ragserve.documents.blocks import ReadOptions
from ragserve.documents.limits import UnreadableError
from ragserve.documents.reading import read_blocks
from ragserve.memory.keeper import RamKeeper
from ragserve.memory.shares import shares_for
from ragserve.placement.budget import tune_threads
from ragserve.threads import carry_on
from ragserve.units import MIB, TIB

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces the memory limit")


class Plan:
    def __init__(self, lendable_bytes):
        self.lendable_bytes, self.loans = lendable_bytes, [0]
        self.lend = self.loans.append

    def idle_bytes(self):
        return 0

    def is_vacating(self):
        return False


@contextmanager
def ingesting(lendable_mib=0):
    with closing(RamKeeper()) as keeper:
        keeper.start(TIB, shares_for(), plan := Plan(lendable_mib * MIB))
        worker_bytes = (48 + lendable_mib // 2) * MIB
        yield ReadOptions(worker_bytes=worker_bytes, room=partial(keeper.room, check=carry_on)), plan
        assert not any(keeper.account.taken.values()) and plan.loans[-1] == 0


def text_of(path, options):
    return " ".join(getattr(block, "text", "") for block in read_blocks(path, pytest.fail, options))


def test_an_ordinary_pdf_is_read_when_the_plan_can_lend_nothing(tmp_path):
    with ingesting() as (options, plan):
        assert "Sound." in text_of(samples.pdf(tmp_path / "a.pdf", [samples.pdf_text("Sound.")]), options)
    assert set(plan.loans) == {0}


@on_linux
def test_a_page_with_a_huge_tag_is_read_whole_on_a_loan_and_refused_without_one(tmp_path):
    (path := tmp_path / "a.html").write_text(f'<p>Before<img src="data:{"A" * 24 * MIB}"><p>After')
    with ingesting() as (options, _), pytest.raises(UnreadableError, match=r"too large.*raise `ram`"):
        text_of(path, options)
    with ingesting(1000) as (options, plan):
        text = text_of(path, options)
    assert text.split().count("Before") == 1 and "After" in text
    assert 0 < max(plan.loans) < 200 * MIB


def test_a_long_cell_is_refused_before_it_arrives_unless_there_is_room_to_split_it(tmp_path):
    (path := tmp_path / "a.csv").write_text("a,b\n1," + "word " * 200_000 + "\n")
    with ingesting() as (options, _), pytest.raises(UnreadableError, match="one part of it needs"):
        text_of(path, options)
    with ingesting(100) as (options, _):
        assert list(read_blocks(path, pytest.fail, options))[-1].cells[1].count("word") == 200_000


def test_a_large_message_of_a_mailbox_is_not_held_in_this_process(tmp_path):
    picture = "Content-Type: image/png\nContent-Transfer-Encoding: base64\n\n" + ("A" * 76 + "\n") * 60_000
    message = f"To: b\nContent-Type: multipart/related; boundary=B\n\n--B\n\nHello.\n--B\n{picture}--B--\n"
    (path := tmp_path / "a.mbox").write_text(f"From a@example.org Mon May  5 10:00:00 2025\n{message}")
    tracemalloc.start()
    try:
        assert "Hello." in text_of(path, ReadOptions()) and tracemalloc.get_traced_memory()[1] < 3 * MIB
    finally:
        tracemalloc.stop()


def test_a_reader_is_lent_no_more_than_the_plan_can_spare():
    with ingesting(100) as (options, plan), options.room(TIB, TIB) as size_bytes:
        assert (size_bytes, plan.loans[-1]) == (164 * MIB, 100 * MIB)


def test_a_child_that_is_busy_with_one_page_can_be_stopped():
    def stop():
        raise CancelledError

    with pytest.raises(CancelledError):
        list(sandbox.run(map, time.sleep, [3600], options=ReadOptions(check_cancelled=stop)))


def test_without_a_plan_the_shares_fit_the_budget_and_a_small_one_is_refused(monkeypatch):
    monkeypatch.setattr("ragserve.memory.keeper.rss_bytes", lambda: 600 * MIB)
    with closing(RamKeeper(shares_for(), lambda: None)) as keeper:
        cache_bytes = keeper.start_without_plan(1200 * MIB, shares_for(), is_serving=True)
        assert 500 * MIB < cache_bytes + sum(keeper.account.shares.values()) < 600 * MIB
        with pytest.raises(BudgetError, match="would do is 800MiB"):
            keeper.start_without_plan(700 * MIB, shares_for(), is_serving=False)


@pytest.mark.parametrize(("quota", "given", "threads"), [(2, None, "2"), (2, "6", "6"), (64, None, None)])
def test_threads_follow_a_cpu_quota_unless_the_user_has_chosen(monkeypatch, quota, given, threads):
    monkeypatch.setattr(os, "environ", {"OMP_NUM_THREADS": given} if given else {})
    monkeypatch.setattr("ragserve.placement.budget.cpu_quota", lambda: quota)
    monkeypatch.setattr("psutil.cpu_count", lambda logical: 16)
    monkeypatch.delitem(sys.modules, "torch", raising=False)
    tune_threads()
    assert os.environ.get("OMP_NUM_THREADS") == threads
