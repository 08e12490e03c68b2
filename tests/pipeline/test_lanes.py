import gc
import threading
import time
import weakref
from concurrent.futures import Future

import pytest

from harness.client import until
from ragserve import CancelledError, GeneratorError
from ragserve.memory import Account
from ragserve.pipeline.lanes import Job, Lanes


class Desk:
    """Lanes whose jobs take step after step until they are let go."""

    def __init__(self):
        self.account, self.steps, self.gates, self.tend = Account({"answering": 100}), {}, {}, len
        self.lanes = Lanes(self.account, lambda backlog: self.tend([]))

    def add(self, name, *, is_held=False, kept_bytes=0, size_bytes=10, is_heavy=False):
        future, gate = Future(), self.gates.setdefault(name, threading.Event())

        def work(check):
            self.steps[name] = 0
            while is_held and not gate.wait(0.002):
                check()
                self.steps[name] += 1
            if not kept_bytes:
                future.set_result(name)
            return kept_bytes

        self.lanes.add(Job(future, work, size_bytes, is_heavy))
        return future


@pytest.fixture
def desk():
    desk = Desk()
    yield desk
    desk.lanes.close()


def test_light_jobs_pass_a_heavy_one_and_a_second_heavy_one_waits(desk):
    first, second = desk.add("first", is_held=True, is_heavy=True), desk.add("second", is_heavy=True)
    assert [desk.add(name).result(10) for name in "abc"] == list("abc") and not second.done()
    desk.gates["first"].set()
    assert (first.result(10), second.result(10)) == ("first", "second")


def test_a_light_job_that_proves_long_runs_once_and_the_heavy_one_stands_still_for_it(desk):
    heavy = desk.add("heavy", is_held=True, is_heavy=True)
    until(lambda: desk.steps.get("heavy"))
    light = desk.add("light", is_held=True)
    until(lambda: desk.steps.get("light", 0) > 50)
    steps = desk.steps["heavy"]
    time.sleep(0.2)
    assert desk.steps["heavy"] == steps
    desk.gates["light"].set()
    until(lambda: desk.steps["heavy"] > steps)
    assert light.result(10) == "light" and not heavy.done()


def test_a_heavy_job_goes_on_between_light_ones_however_many_wait(desk):
    desk.add("heavy", is_held=True, is_heavy=True)
    lights = [desk.add(name, is_held=True) for name in "abc"]
    until(lambda: desk.steps.get("a", 0) > 50)
    steps = desk.steps["heavy"]
    desk.gates["a"].set()
    until(lambda: desk.steps["heavy"] > steps)
    assert not lights[1].done()


@pytest.mark.parametrize("is_heavy", [False, True])
def test_cancelling_stops_a_job_at_its_next_check_and_returns_its_bytes(desk, is_heavy):
    job = desk.add("job", is_held=True, is_heavy=is_heavy)
    until(lambda: desk.steps.get("job"))
    job.cancel()
    assert len(desk.lanes) == 0
    until(lambda: desk.account.taken == {"answering": 0})


def test_jobs_wait_for_memory_and_the_heavy_ones_leave_room_for_the_light(desk):
    answers = [desk.add(name, kept_bytes=20, size_bytes=20, is_heavy=True) for name in "abc"]
    until(lambda: len(desk.lanes) == 1)
    assert desk.add("light", size_bytes=20).result(10) and "c" not in desk.steps
    answers[0].cancel()
    until(lambda: "c" in desk.steps)


def test_a_job_that_is_cancelled_in_the_queue_is_freed_at_once(desk):
    desk.add("before", is_held=True)
    gc.disable()
    try:
        job = Job(future := Future(), len, 1)
        desk.lanes.add(job)
        held, job = weakref.ref(job), None
        future.cancel()
        assert held() is None and len(desk.lanes) == 1
    finally:
        gc.enable()


def test_closing_ends_every_job_and_waits_for_it(desk):
    jobs = [desk.add("light", is_held=True), desk.add("heavy", is_held=True, is_heavy=True), desk.add("next")]
    until(lambda: len(desk.steps) == 2)
    desk.lanes.close()
    assert all(isinstance(job.exception(0), CancelledError) for job in jobs) and desk.account.taken == {"answering": 0}


def test_after_a_thread_has_died_every_job_ends_with_that_and_the_queue_stays_empty(desk):
    heavy, desk.tend = desk.add("heavy", is_held=True, is_heavy=True), lambda _: 1 / 0
    desk.add("wakes it")
    assert isinstance(heavy.exception(10), GeneratorError)
    assert "retrieval has stopped" in str(desk.add("later").exception(0)) and len(desk.lanes) == 0
