import pytest

from harness.client import events_in, finish, until
from ragserve.records import Message
from ragserve.server.http import limits


def test_a_question_gets_an_answer_with_its_sources(fake):
    fake.call("PUT", "/documents/a.txt", "Some text")
    answer = fake.post("/query", {"question": "echo this"}).json
    assert answer["text"] == "echo this"
    assert [(source["text"], source["kept"]) for source in answer["sources"]] == [("Some text", [[0, 9]])]
    assert set(answer) == {
        "text",
        "sources",
        "finish_reason",
        "warnings",
        "usage",
        "timings",
        "citations",
        "explanation",
        "reasoning",
        "parsed",
        "refusal",
    }


def test_a_stream_sends_sources_then_text_then_the_answer_whatever_the_text_holds(fake):
    question = "鑫😊 \n\nevent: error\ndata: {} \u2028"
    reply = fake.post("/query", {"question": question, "stream": True})
    (first, sources), *pieces, (last, answer) = events_in(reply.text)
    assert reply.headers["Content-Type"] == "text/event-stream"
    assert (first, sources, last) == ("sources", [], "answer")
    assert {name for name, _ in pieces} == {"text"}
    assert "".join(data["text"] for _, data in pieces) == answer["text"] == question


def test_settings_left_out_or_null_keep_the_servers_values(start):
    client = start(top_k=9, max_tokens=33)
    history = [{"role": "user", "content": "before"}]
    client.post("/query", {"question": "q", "history": history, "max_tokens": None, "keep": 0.5, "stop": "x"})
    (call,) = client.pipeline.calls
    settings = call.settings
    assert (settings.top_k, settings.max_tokens, settings.keep, settings.stop) == (9, 33, 0.5, ("x",))
    assert call.history == [Message("user", "before")]


def test_search_returns_passages_and_generates_nothing(fake):
    for name in "abc":
        fake.call("PUT", f"/documents/{name}.txt", name)
    assert [source["text"] for source in fake.post("/search", {"question": "a b", "top_k": 2}).json] in (
        ["a", "b"],
        ["b", "a"],
    )
    assert fake.pipeline.calls == []


@pytest.mark.parametrize("stream", [False, True])
def test_a_question_that_the_pipeline_refuses_gets_400(fake, stream):
    reply = fake.post("/query", {"question": "一" * 70_000, "stream": stream})
    assert reply.status == 400 and "the question is longer than" in reply.error


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_cancels_its_own_work_only(fake, stream):
    fake.parrot.speaking.clear()
    leaving = fake.send("POST", "/query", {"question": "a b", "stream": stream})
    until(lambda: fake.pipeline.calls)
    staying = fake.send("POST", "/query", {"question": "c d"})
    leaving.close()
    until(fake.pipeline.calls[0].future.cancelled)
    fake.parrot.speaking.set()
    assert finish(staying).json["text"] == "c d"
    assert fake.metric("answers_total", outcome="cancelled") == fake.metric("http_requests_total", status="499") == 1


def test_a_quiet_stream_sends_heartbeats(fake, monkeypatch):
    monkeypatch.setattr(limits, "HEARTBEAT_S", 0.01)
    fake.parrot.speaking.clear()
    response = fake.send("POST", "/query", {"question": "a b", "stream": True}).getresponse()
    assert any(line.startswith(b":") for line in response)
    fake.parrot.speaking.set()
    assert events_in(response.read().decode().lstrip())[-1][1]["text"] == "a b"


def test_the_real_pipeline_streams_the_answer_that_it_gives_whole(real):
    body = {"question": "How long is parental leave?", "top_k": 1, "keep": 1}
    whole = real.post("/query", body).json
    (_, sources), *pieces, (_, answer) = events_in(real.post("/query", body | {"stream": True}).text)
    assert "16 weeks" in whole["text"]
    assert "".join(data["text"] for _, data in pieces) == answer["text"] == whole["text"]
    assert sources == answer["sources"] == whole["sources"]
