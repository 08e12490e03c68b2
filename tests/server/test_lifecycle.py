"""`serve` runs on the test's own thread, where signals arrive, and the clients on another."""

import gc
import select
import signal
import socket
from concurrent.futures import ThreadPoolExecutor
from queue import SimpleQueue

import pytest

from harness.client import PATIENCE_S, Client, events_in, finish, until
from ragserve import RagPipeline
from ragserve.errors import UsageError
from ragserve.server.http import limits
from ragserve.server.lifecycle import serve
from tests.server.modelless import EchoPipeline


@pytest.fixture(autouse=True)
def libraries_stay_frozen(monkeypatch):
    """`serve` would undo the suite's own freeze, and every later test's collections would be slow."""
    for name in ("freeze", "unfreeze"):
        monkeypatch.setattr(gc, name, lambda: None)


@pytest.fixture
def pipeline(tmp_path):
    with EchoPipeline(index=tmp_path / "index") as pipeline:
        yield pipeline


def serve_during(pipeline, scenario):
    """Serves until `scenario(client)` sends a signal, and returns its result."""
    urls = SimpleQueue()  # The signal may interrupt `on_ready`, so it does only this one indivisible thing.
    with ThreadPoolExecutor(1) as pool:
        run = pool.submit(lambda: scenario(Client(urls.get(timeout=PATIENCE_S))))
        serve(pipeline, load=pipeline.load, on_ready=urls.put)
    pipeline.parrot.speaking.set()
    return run.result()


def hold_an_answer_then_signal(client, pipeline, number):
    pipeline.parrot.speaking.clear()
    try:
        connection = client.send("POST", "/query", {"question": "a b", "stream": True})
        assert select.select([connection.sock], [], [], PATIENCE_S)[0], "the stream never began"
    finally:
        signal.raise_signal(number)
    return connection


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_refuses_new_work_finishes_the_rest_and_returns(pipeline, number):
    before = signal.getsignal(signal.SIGTERM)

    def scenario(client):
        held = hold_an_answer_then_signal(client, pipeline, number)
        until(lambda: client.get("/health").status == 503)
        refused = client.post("/query", {"question": "q"})
        pipeline.parrot.speaking.set()
        return refused, finish(held)

    refused, finished = serve_during(pipeline, scenario)
    assert (refused.status, refused.json["error"]["code"]) == (503, "stopping")
    assert events_in(finished.text)[-1][1]["text"] == "a b"
    assert signal.getsignal(signal.SIGTERM) == before


@pytest.mark.parametrize("cause", ["deadline", "second signal"])
def test_a_drain_that_is_cut_short_tells_its_clients(pipeline, monkeypatch, cause):
    monkeypatch.setattr(limits, "DRAIN_S", 0.05 if cause == "deadline" else 2 * PATIENCE_S)

    def scenario(client):
        held = hold_an_answer_then_signal(client, pipeline, signal.SIGTERM)
        if cause == "second signal":
            until(lambda: client.get("/health").status == 503)
            signal.raise_signal(signal.SIGTERM)
        return finish(held)

    name, data = events_in(serve_during(pipeline, scenario).text)[-1]
    assert (name, data["error"]["code"]) == ("error", "stopping")
    assert pipeline.calls[0].future.cancelled()


def test_the_port_answers_503_while_the_pipeline_loads():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    seen = []
    serve(
        RagPipeline(port=port),
        load=lambda: seen.append(Client(f"http://127.0.0.1:{port}").get("/health")),
        on_ready=lambda url: signal.raise_signal(signal.SIGTERM),
    )
    assert [(health.status, health.json["error"]["code"]) for health in seen] == [(503, "starting")]


def test_a_port_in_use_is_reported_before_anything_loads():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        pipeline = RagPipeline(port=taken.getsockname()[1])
        with pytest.raises(UsageError, match="already in use"):
            serve(pipeline, load=pytest.fail, on_ready=pytest.fail)
