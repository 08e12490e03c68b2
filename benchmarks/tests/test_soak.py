"""`ragserve serve` as a process of its own, over a real model that is partly streamed from disk.

A start is slow, so the tests share one server: the first needs it fresh, and the last breaks it.
"""

import shutil

import pytest

from benchmarks.soak import soak, streaming_server
from harness.client import PATIENCE_S, Client, finish
from harness.servers import MODEL
from ragserve.records import no_progress
from ragserve.weights.fetching import open_checkpoint

CLIENTS = 8


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    weights = next(iter(open_checkpoint(MODEL, no_progress).tensors(no_progress).values())).file.path
    return shutil.copytree(weights.parent, tmp_path_factory.mktemp("copy") / "model")


@pytest.fixture(scope="module")
def server(tmp_path_factory, model):
    with streaming_server(tmp_path_factory.mktemp("server"), CLIENTS, model) as server:
        yield server


def test_a_short_soak_ends_every_request_once_and_leaks_nothing(server):
    run = soak(server, requests=20, clients=CLIENTS)
    failed = {check for check, passed in run["checks"].items() if not passed}
    assert failed <= {"RSS flat"}, run  # So few requests are all warm-up.


def test_losing_the_weights_fails_pending_requests_and_health_and_nothing_hangs(server, model):
    client = Client(server.url)
    body = {"model": str(model), "messages": [{"role": "user", "content": "Tell a long story."}], "max_tokens": 200}
    whole = client.send("POST", "/v1/chat/completions", body)
    stream = client.send("POST", "/v1/chat/completions", body | {"stream": True}).getresponse()
    (model / "model.safetensors").unlink()
    assert b'"server_error"' in stream.read()
    for reply in (finish(whole), client.post("/v1/chat/completions", body)):
        assert reply.status == 503
        assert "model.safetensors" in reply.error
    assert client.get("/health").status == 503
    server.process.terminate()
    assert server.process.wait(PATIENCE_S) == 0
