import json
import socket
from contextlib import suppress

import pytest

from harness.client import finish, until
from ragserve.server.http import limits

TURN = {"role": "user", "content": "hi"}


def nested(depth):
    return b'{"question": "q", "where": ' + b"[" * (depth - 1) + b"]" * (depth - 1) + b"}"


@pytest.mark.parametrize(
    ("body", "words"),
    [
        (b"", "not valid JSON"),
        (b"{'question': 1}", "not valid JSON"),
        (b'{"question": "\xff"}', "not valid JSON"),
        (b'{"question": "\\ud83d"}', "not valid JSON"),
        (b'{"question": "q", "temperature": NaN}', "not valid JSON"),
        pytest.param(b"[" * 100_000, "not valid JSON", id="bottomless"),
        (b"[]", "JSON object"),
        (nested(limits.JSON_DEPTH + 1), "nests more than 32"),
        (nested(limits.JSON_DEPTH), "where: "),
        ({}, "question: "),
        ({"question": ""}, "question: "),
        ({"question": "q" * (limits.MESSAGE_CHARS + 1)}, "at most 100000"),
        ({"question": "q", "history": [TURN] * (limits.HISTORY_MESSAGES + 1)}, "at most 200"),
        ({"question": "q", "history": [{"role": "tool", "content": ""}]}, "history.0.role"),
        ({"question": "q", "top_k": 101}, "top_k: "),
        ({"question": "q", "max_tokens": 10**30}, "max_tokens: "),
        ({"question": "q", "keep": 2}, "at most 1"),
        ({"question": "q", "topk": 2}, "did you mean top_k?"),
        ({"question": "q", "index": "elsewhere"}, "index: not a parameter"),
    ],
)
def test_a_bad_body_gets_400_and_reaches_no_pipeline(fake, body, words):
    reply = fake.post("/query", body)
    assert reply.status == 400
    assert words in reply.error
    assert fake.pipeline.calls == []


def test_a_request_at_the_limits_is_answered(fake):
    body = {"question": "q" * limits.MESSAGE_CHARS, "history": [TURN] * limits.HISTORY_MESSAGES, "top_k": 100}
    assert fake.post("/query", json.dumps(body).encode("utf-8-sig")).status == 200


@pytest.mark.parametrize(
    ("method", "path", "limit"), [("POST", "/query", limits.JSON_BYTES), ("PUT", "/documents/a", limits.UPLOAD_BYTES)]
)
def test_a_body_declared_too_large_is_refused_before_it_is_sent(fake, method, path, limit):
    assert fake.call(method, path, headers={"Content-Length": str(limit + 1)}).status == 413


def test_a_body_of_undeclared_size_is_cut_off_at_the_limit(fake):
    assert fake.post("/query", iter([b" " * limits.JSON_BYTES, b" "])).status == 413


def test_a_compressed_body_is_never_unpacked(fake):
    assert fake.post("/query", b"x", {"Content-Encoding": "gzip"}).status == 415


def test_unknown_routes_and_methods_get_errors_in_the_usual_shape(fake):
    assert "openapi.json" in fake.get("/nowhere").error
    reply = fake.get("/query")
    assert (reply.status, reply.headers["Allow"], reply.error) == (405, "POST", "this route takes POST")


def test_a_full_server_says_when_to_retry_and_can_still_be_watched(start):
    client = start(max_requests=2)
    client.parrot.speaking.clear()
    held = [client.send("POST", "/query", {"question": "a b"}) for _ in range(2)]
    until(lambda: len(client.pipeline.calls) == 2)
    refused = client.post("/query", {"question": "c"})
    assert (refused.status, refused.headers["Retry-After"]) == (429, "5")
    assert (client.get("/health").status, client.get("/status").json["in_flight"]) == (200, 2)
    client.parrot.speaking.set()
    assert [finish(connection).status for connection in held] == [200, 200]
    assert client.post("/query", {"question": "c"}).status == 200


def test_a_sender_that_stalls_loses_its_place(fake, monkeypatch):
    monkeypatch.setattr(limits, "STALL_S", 0.05)
    assert fake.post("/query", b"{", {"Content-Length": "100"}).status == 408
    assert fake.get("/status").json["in_flight"] == 0


@pytest.mark.parametrize("stream", [False, True])
def test_a_reader_that_stalls_holds_up_no_work_and_is_dropped(fake, monkeypatch, stream):
    monkeypatch.setattr(limits, "STALL_S", 0.2)
    fake.pipeline.texts["more-than-a-socket-buffers.txt"] = "x" * 20_000_000 + "\nkept"
    connection = fake.send("POST", "/query", {"question": "a b c", "stream": stream})
    connection.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    until(lambda: fake.metric("http_requests_total", route="/query", status="499"))
    assert fake.parrot.futures[0].result().text == "a b c"
    assert fake.get("/status").json["in_flight"] == 0
    connection.close()


def test_large_bodies_are_refused_before_they_add_up_and_a_small_one_is_still_answered(fake):
    fake.parrot.speaking.clear()
    body = {"question": "a b", "history": [{"role": "user", "content": "x" * 99_000 + "😀"}] * 10}
    large = [fake.send("POST", "/query", body) for _ in range(20)]
    until(lambda: len(fake.pipeline.calls) + fake.metric("http_requests_total", route="/query", status="429") == 20)
    taken = len(fake.pipeline.calls)
    assert taken * 4_000_000 < fake.pipeline.memory.taken["requests"] <= fake.pipeline.memory.shares["requests"]
    assert 0 < taken < 20 and fake.post("/search", {"question": "a"}).status == 200
    fake.parrot.speaking.set()
    assert sorted(finish(connection).status for connection in large) == [200] * taken + [429] * (20 - taken)
    until(lambda: not fake.pipeline.memory.taken["requests"])


def test_a_body_that_would_swell_past_any_lease_is_refused_unparsed(fake):
    reply = fake.post("/query", b'{"question": "q", "history": [' + b"{}," * 300_000 + b"{}]}")
    assert reply.status == 413 and "ask for less" in reply.error


@pytest.mark.parametrize("stream", [False, True])
def test_an_answer_that_waits_for_a_slow_reader_is_counted(fake, stream):
    fake.pipeline.texts["more-than-a-socket-buffers.txt"] = "x" * 12_000_000 + "\nkept"
    connection = fake.send("POST", "/query", {"question": "a b c", "stream": stream})
    until(lambda: fake.pipeline.memory.taken["requests"] > 12_000_000)
    connection.close()
    until(lambda: not fake.pipeline.memory.taken["requests"])


def test_connections_past_the_limit_are_closed_and_the_rest_are_served(start, monkeypatch):
    monkeypatch.setattr(limits, "CONNECTIONS", 2)
    client = start(max_requests=1)
    first, _second, third = (client.raw(b"") for _ in range(3))
    assert third.recv(1) == b""
    first.sendall(b"GET /health HTTP/1.1\r\nHost: localhost\r\n\r\n")
    assert first.recv(100).startswith(b"HTTP/1.1 200")


def test_at_the_ceiling_requests_are_told_why_and_endless_headers_are_cut_off(fake):
    fake.pipeline.memory.shortage = lambda size_bytes: "memory is short"
    reply = fake.post("/query", {"question": "q"})
    assert (reply.status, reply.error, fake.get("/health").status) == (429, "memory is short", 200)
    with suppress(ConnectionError):
        assert fake.raw(b"GET /health HTTP/1.1\r\n" + (b"X-A: " + b"a" * 8000 + b"\r\n") * 20).recv(1) == b""
