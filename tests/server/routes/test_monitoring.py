import re
from dataclasses import asdict, replace

import jsonschema
import pytest

from harness.client import events_in, finish, until
from tests.server.modelless import COUNTERS, PLAN


def test_status_shows_the_plan_and_the_backlog(fake):
    fake.parrot.speaking.clear()
    connection = fake.send("POST", "/query", {"question": "a b"})
    until(lambda: fake.parrot.calls)
    status = fake.get("/status").json
    assert (status["plan"], status["backlog"]["generating"]) == (asdict(PLAN), 1)
    assert fake.metric("queue_depth", stage="generating") == fake.metric("requests_in_flight") == 1
    connection.close()


def test_metrics_report_answers_counters_and_memory(fake):
    fake.call("PUT", "/documents/a.txt", "Some text")
    timings = fake.post("/query", {"question": "a b c"}).json["timings"]
    assert fake.metric("answers_total", outcome="answered") == 1
    assert fake.metric("tokens_total", kind="completion") == 3
    stages = [fake.metric("stage_seconds_sum", stage=stage) for stage in ("wait", "retrieve", "compress", "generate")]
    assert stages[:3] == pytest.approx([timings[f"{stage}_s"] for stage in ("wait", "retrieve", "compress")])
    assert sum(stages) == pytest.approx(timings["total_s"])
    assert (fake.metric("first_token_seconds_sum"), fake.metric("context_kept_ratio_sum")) == (
        timings["first_token_s"],
        0.5,
    )
    assert fake.metric("pass_tokens_total") / fake.metric("passes_total") == 10
    assert fake.metric("prefetch_stall_seconds_total") == 0.5
    fake.post("/search", {"question": "text"}), fake.post("/search", {"question": "text"})
    assert fake.metric("partition_hits_total") == 1
    assert fake.metric("memory_bytes", tier="gpu") == sum(PLAN.gpu_bytes.values())
    assert fake.metric("layers", tier="disk") == PLAN.layers["disk"]


def test_metrics_give_joules_an_answer_only_where_the_card_reports_its_energy(fake):
    for _ in range(2):
        fake.post("/query", {"question": "a b c"})
    assert "joules" not in fake.get("/metrics").text
    fake.parrot.counters = replace(COUNTERS, gpu_energy_j=90.0)
    assert (fake.metric("gpu_energy_joules_total"), fake.metric("gpu_joules_per_answer")) == (90, 45)


def test_a_clients_own_words_never_become_labels(fake):
    fake.get("/private")
    fake.call("PUT", "/documents/private.txt", "text")
    assert "private" not in fake.get("/metrics").text
    assert fake.metric("http_requests_total", route="/documents/{name}", status="200") == 1


def test_a_dead_worker_fails_pending_requests_later_ones_and_health(fake):
    fake.parrot.speaking.clear()
    whole, streamed = (fake.send("POST", "/query", {"question": "a b", "stream": on}) for on in (False, True))
    stream = streamed.getresponse()
    until(lambda: len(fake.parrot.calls) == 2)
    fake.parrot.fail("weights.safetensors is gone")
    for reply in (finish(whole), fake.post("/query", {"question": "q"})):
        assert (reply.status, reply.error) == (503, "weights.safetensors is gone")
    name, data = events_in(stream.read().decode())[-1]
    assert (name, data["error"]["message"]) == ("error", "weights.safetensors is gone")
    health = fake.get("/health")
    assert health.status == 503
    assert "safetensors" not in health.error
    assert (fake.get("/status").json["failure"], fake.metric("healthy")) == ("weights.safetensors is gone", 0)


@pytest.mark.parametrize(
    ("part", "code"), [("generator", "failed"), ("retrieval", "retrieval_failed"), ("index", "index_failed")]
)
def test_health_names_the_part_that_has_failed(fake, part, code):
    status = replace(fake.pipeline.status(), failure="a private path", failed=part)
    fake.pipeline.status = lambda: status
    reply = fake.get("/health")
    assert (reply.status, reply.json["error"]["code"]) == (503, code)
    assert part in reply.error and "private" not in reply.error


def test_an_unforeseen_error_fails_alone_and_its_text_stays_in_the_log(fake, caplog):
    fake.pipeline.documents = lambda scope: {}["a private detail"]
    reply = fake.get("/documents")
    assert reply.status == 500
    assert "a private detail" not in reply.error
    assert "a private detail" in caplog.text
    assert fake.post("/query", {"question": "q"}).status == 200


def test_the_openapi_document_describes_the_bodies_that_are_sent(fake):
    reply = fake.get("/openapi.json")
    schemas = reply.json["components"]["schemas"]
    assert set(re.findall(r'"#/components/schemas/(\w+)"', reply.text)) == set(schemas)
    assert set(schemas["Answer"]["properties"]) == set(fake.post("/query", {"question": "q"}).json)
    assert set(schemas["ServerStatus"]["properties"]) == set(fake.get("/status").json)
    top_k = schemas["QueryRequest"]["properties"]["top_k"]
    assert (top_k["maximum"], "default" in top_k) == (100, False)


def test_markdown_that_nests_without_end_is_refused(fake):
    assert fake.post("/web/markdown", {"text": "*a*"}).json == [["p", {}, ["em", {}, "a"]]]
    assert "nests too deeply" in fake.post("/web/markdown", {"text": "*a " * 99 + "a* " * 99}).error


def test_every_reply_has_the_shape_and_no_other_fields_than_the_openapi_document_gives(fake):
    document = fake.get("/openapi.json").json
    for schema in document["components"]["schemas"].values():
        schema.setdefault("additionalProperties", False)
    bodies = {
        "put /documents/{name}": "Some text",
        "post /feedback": {"question": "q", "answer": "a", "rating": "up"},
        "post /extract": {"fields": [{"name": "a", "question": "Which text?"}]},
        "post /v1/chat/completions": {"model": "ragserve", "messages": [{"role": "user", "content": "q"}]},
        "post /v1/responses": {"model": "ragserve", "input": "q"},
        "post /v1/rerank": {"query": "q", "documents": ["a"], "return_documents": True},
        "post /v1/embeddings": {"input": "q"},
        "get /v1/models": None,
        "get /health": None,
        "delete /documents/{name}": None,
        "get /v1/models/{name}": None,
    }
    for route, body in bodies.items():
        method, path = route.split()
        reply = fake.call(method.upper(), path.format(name="a.txt"), body)
        assert reply.status == (404 if route == "get /v1/models/{name}" else 200), reply.text
        described = document["paths"][path][method]["responses"]["200" if reply.status == 200 else "default"]
        jsonschema.validate(reply.json, document | described["content"]["application/json"]["schema"])
