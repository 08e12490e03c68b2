import threading

import pytest

from harness.client import until
from ragserve.errors import CancelledError

TEXTS = ["A tyre costs 25 euros.", {"text": "Parental leave lasts 16 weeks."}, "Staff apply for leave in the portal."]


def rerank(client, **body):
    return client.post("/v1/rerank", {"query": "How long is parental leave?", "documents": TEXTS} | body)


def test_the_real_scorer_puts_the_answer_first(real):
    reply = rerank(real, model="rerank-v3.5").json
    best, *_, worst = results = reply["results"]
    assert ([each["index"] for each in results], reply["model"]) == ([1, 2, 0], real.pipeline.settings.scorer)
    assert 1 > best["relevance_score"] > 0.9 > 0.1 > worst["relevance_score"] > 0
    assert rerank(real, top_n=1, return_documents=True).json["results"] == [best | {"document": TEXTS[1]}]
    assert rerank(real, documents=[]).json["results"] == []


def test_the_embedder_judges_a_language_that_the_scorer_cannot_read(real):
    reply = rerank(real, query="Сколько длится отпуск?", documents=["Шина стоит 25 евро.", "Отпуск длится месяц."]).json
    assert (reply["results"][0]["index"], reply["model"]) == (1, real.pipeline.info().embedder)


@pytest.mark.parametrize("body", [{"documents": ["a"] * 1001}, {"documents": [3]}, {"query": ""}, {"top_n": 0}])
def test_a_bad_body_is_refused_by_its_field(fake, body):
    reply = rerank(fake, **body)
    assert reply.status == 400 and reply.error.startswith(*body)


def test_a_client_that_leaves_stops_the_scoring(fake):
    started, stopped = threading.Event(), threading.Event()

    def score(pairs, check):
        started.set()
        with pytest.raises(CancelledError):
            until(check)
        stopped.set()
        check()

    fake.pipeline.parts.score = score
    connection = fake.send("POST", "/v1/rerank", {"query": "q", "documents": ["a"] * 100})
    assert started.wait(60)
    connection.close()
    assert stopped.wait(60)
