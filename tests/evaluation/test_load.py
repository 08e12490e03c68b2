import asyncio
import json
import socket
import threading
from concurrent.futures import Future
from dataclasses import asdict

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer as LoopbackServer

from ragserve.errors import GeneratorError, RagserveError, UsageError
from ragserve.evaluation import load
from ragserve.evaluation.load import Summary, bench, burst, replay
from ragserve.evaluation.questions import Question
from ragserve.records import Answer, Source, Timings, Usage

SOURCES = (Source("a.md", 2, "长" * 100_000, 0.5, "A", ((0, 4),)),)
ANSWER = Answer("Paris", SOURCES, "stop", (), Usage(9, 8, 7, 6, 5), Timings(0, 0, 0, 0, 0))


class Clock:
    now = 100.0

    def perf_counter(self):
        return self.now

    def sleep(self, seconds):
        self.now += seconds


def test_times_count_from_the_schedule_even_when_sending_falls_behind(monkeypatch):
    clock = Clock()
    monkeypatch.setattr(load, "time", clock)

    def blocking_submit(question, on_text):
        for piece in ("", "Par", "is"):
            clock.sleep(1)
            on_text(piece)
        future = Future()
        future.set_result(ANSWER)
        return future

    report = replay(blocking_submit, [Question("France?", ("Paris",)), Question("Italy?", ("Rome",))], [0, 1, 17])
    assert [(o.ttft_s, o.latency_s) for o in report.outcomes] == [(2, 3), (4, 5), (2, 3)]
    assert (report.duration_s, report.requests_per_min, report.accuracy) == (20, 9, 2 / 3)
    assert json.loads(json.dumps(report.totals()))["latency_s"] == {"mean": 11 / 3, "p50": 3, "p99": 5}


def test_every_request_is_sent_before_any_ends_and_failures_are_counted_apart():
    futures = []

    def end_all():
        futures[0].set_result(ANSWER)
        futures[1].set_exception(GeneratorError("out of memory"))
        futures[2].cancel()

    def submit(question, on_text):
        if len(futures) == 3:
            threading.Thread(target=end_all).start()
            raise UsageError("too long")
        futures.append(Future())
        return futures[-1]

    report = replay(submit, [Question("q")], burst(4))
    assert (report.requests, report.errors, report.ttft_s, report.accuracy) == (4, 3, None, None)
    assert report.failures == {"out of memory": 1, "cancelled": 1, "too long": 1}
    assert report.latency_s.p99 == report.outcomes[0].latency_s


def test_an_interrupt_cancels_what_is_in_flight():
    futures = [Future()]

    def submit(question, on_text):
        if question == "second":
            raise KeyboardInterrupt
        return futures[0]

    with pytest.raises(KeyboardInterrupt):
        replay(submit, [Question("first"), Question("second")], burst(2))
    assert futures[0].cancelled()


def test_percentiles_are_by_nearest_rank():
    assert Summary.of(range(200, 0, -1)) == Summary(100.5, 100, 198)


def event(name, data):
    return f"event: {name}\r\ndata: {json.dumps(data, ensure_ascii=False)}\r\n\r\n".encode()


def bench_a_server(questions, **options):
    """The report, and the bodies that the server got. It answers nothing until every question has come."""
    bodies, all_here = [], asyncio.Barrier(len(questions))

    async def status(request):
        counters = {"gpu_energy_j": 500 + 30 * len(bodies)}
        return web.json_response(
            {"counters": counters}, status=200 if request.headers.get("Authorization") == "Bearer k" else 401
        )

    async def query(request):
        bodies.append(body := await request.json())
        await asyncio.wait_for(all_here.wait(), 30)
        if body["question"] == "busy":
            return web.json_response({"error": {"message": "try later"}}, status=429)
        response = web.StreamResponse()
        await response.prepare(request)
        await response.write(b": waiting\n\n" + event("sources", []) + event("text", {"text": "Paris"}))
        endings = {"fails": event("error", {"error": {"message": "no memory"}}), "cut": b"event: ans"}
        await response.write(endings.get(body["question"]) or event("answer", asdict(ANSWER)))
        return response

    async def run():
        app = web.Application()
        app.add_routes([web.get("/status", status), web.post("/query", query)])
        async with LoopbackServer(app) as server:
            asked = [Question(text) for text in questions]
            return await asyncio.to_thread(bench, str(server.make_url("/")), asked, burst(len(asked)), **options)

    return asyncio.run(run()), bodies


def test_bench_holds_more_requests_open_than_a_default_connection_pool():
    report, bodies = bench_a_server(["q"] * 110, api_key="k", max_tokens=8, keep=None)
    assert report.errors == 0
    assert all(o.answer == ANSWER and o.ttft_s is not None for o in report.outcomes)
    assert bodies[0] == {"question": "q", "stream": True, "max_tokens": 8}


def test_bench_names_each_kind_of_failure():
    report, _ = bench_a_server(["busy", "fails", "cut", "fine"], api_key="k")
    assert report.failures == {"HTTP 429: try later": 1, "no memory": 1, "the stream ended without an answer": 1}


def test_bench_divides_the_energy_of_the_run_among_its_answers():
    report, _ = bench_a_server(["fine", "fine", "busy"], api_key="k")
    assert report.totals()["gpu_joules_per_answer"] == 45


@pytest.mark.parametrize(
    ("options", "message"), [({"api_key": "wrong"}, "give the right api_key"), ({"api_key": "k", "top_k": 0}, "top_k")]
)
def test_bench_refuses_a_mistake_before_the_run(options, message):
    with pytest.raises(UsageError, match=message):
        bench_a_server(["q"], **options)


def test_bench_says_when_nothing_is_listening():
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        with pytest.raises(RagserveError, match="cannot reach"):
            bench(f"127.0.0.1:{held.getsockname()[1]}", [Question("q")], burst(1))
