import json
import math
from concurrent.futures import Future
from dataclasses import replace
from functools import partial

import pytest

from ragserve import RagPipeline
from ragserve.config import Settings
from ragserve.context import NOTHING_FOUND, Context
from ragserve.errors import UsageError
from ragserve.evaluation.quality import (
    answer_in_context,
    context_words,
    evaluate,
    facts_in_context,
    open_dataset,
)
from ragserve.evaluation.questions import Question
from ragserve.records import Answer, Explanation, IngestReport, Skipped, Source, Timings, Usage

LEAVE = Source("corpus.jsonl", 1, "Parental leave lasts sixteen weeks.", 1.0)
CANTEEN = Source("corpus.jsonl", 2, "The canteen opens at noon.", 1.0)
BADGES = Source("corpus.jsonl", 3, "Visitors wear a red badge.", 1.0)
# The first document is found twice for the second question, as a long one with several passages would be.
RANKINGS = {"How long is parental leave?": [LEAVE, CANTEEN], "What do visitors wear?": [LEAVE, LEAVE, BADGES]}
SECOND_NDCG = (2 / math.log2(3)) / (2 + 1 / math.log2(3))


class Pipeline:
    """Retrieves `RANKINGS`, keeps the first passage when it compresses, and always gives the same answer."""

    def __init__(self, skipped=(), **settings):
        self.settings = Settings(**settings)
        self.skipped = skipped
        self.ingested = []

    def __enter__(self):
        return self

    def __exit__(self, *error):
        pass

    def ingest(self, *paths):
        self.ingested += paths
        return IngestReport(1, 0, 0, 0, 3, self.skipped, ())

    def search(self, question, mode, top_k=None, history=(), where=None):
        found = [source for source in RANKINGS[question] if where in (None, source.source)]
        return found[:: 1 if mode == "hybrid" else -1][:top_k]

    def context(self, question):
        return [replace(source, kept=((0, len(source.text)),)) for source in RANKINGS[question][:1]]

    def explain(self, question, history, where):
        return Context(Explanation(), self.context(history[-1].content if history else question))

    def submit(self, question, history, where):
        usage, future = Usage(0, len(question), 0, 0, 0), Future()
        future.set_result(Answer("A red badge.", self.context(question), "stop", (), usage, Timings(0, 0, 0, 0, 0)))
        return future


def test_ranking_counts_documents_and_recall_counts_the_first_k_passages(dataset):
    scores = evaluate(dataset, partial(Pipeline, top_k=2), retrieval_only=True)
    assert list(scores.values()) == [2, 2, pytest.approx((1 + SECOND_NDCG) / 2), 0.5, 0.5, None, None, None, 0, 5]
    assert evaluate(dataset, partial(Pipeline, top_k=3), retrieval_only=True)["recall_at_k"] == 0.75


def test_the_real_pipelines_passages_are_traced_to_their_documents(dataset):
    scores = evaluate(dataset, partial(RagPipeline, top_k=1), retrieval_only=True)
    assert (scores["recall_at_k"], scores["answer_in_context"]) == (0.75, 1)


def test_the_mode_and_the_limit_reach_the_search(dataset):
    scores = evaluate(dataset, Pipeline, retrieval_only=True, mode="dense", limit=1)
    assert (scores["questions"], scores["ndcg_at_10"]) == (1, pytest.approx(1 / math.log2(3)))


@pytest.mark.parametrize(("where", "expected"), [("corpus.jsonl", 1), ("other.md", 0)])
def test_a_questions_where_holds_in_every_mode(write, where, expected):
    path = write("q.jsonl", json.dumps({"question": "What do visitors wear?", "answer": "badge", "where": where}))
    assert evaluate(path, Pipeline, retrieval_only=True, mode="keyword")["answer_in_context"] == expected


@pytest.mark.parametrize("keep", ["auto", 1, 0.25])
def test_retrieval_alone_scores_the_context_that_ask_would_use(dataset, keep):
    assert evaluate(dataset, partial(Pipeline, keep=keep), retrieval_only=True)["answer_in_context"] == 0.5


def test_a_question_counts_only_if_all_of_its_facts_reach_the_model(tmp_path):
    path, leave = tmp_path / "questions.jsonl", "How long is parental leave?"
    lines = [
        {"question": leave, "facts": ["parental leave", "sixteen weeks"]},
        {"question": leave, "facts": ["sixteen weeks", "noon"]},
        {"question": "And that?", "history": [{"role": "user", "content": leave}], "facts": "sixteen weeks"},
    ]
    path.write_text("\n".join(map(json.dumps, lines)))
    assert evaluate(path, Pipeline, retrieval_only=True)["facts_in_context"] == pytest.approx(2 / 3)


def test_a_fact_is_matched_by_its_words_across_cells_and_passages():
    parts = [
        replace(LEAVE, text=text, label="Rates", document="d", position=n) for n, text in enumerate(["A | 1,200", "B"])
    ]
    sources = [replace(part, kept=((0, len(part.text)),)) for part in parts]
    assert [facts_in_context(Question("?", facts=(fact,)), sources) for fact in ("a: 1200, b", "A 120")] == [
        True,
        False,
    ]
    assert context_words(sources) == 4


def test_refusals_are_counted(tmp_path):
    class Refusing(Pipeline):
        def explain(self, question, history, where):
            return (
                Context(Explanation(), reply=NOTHING_FOUND)
                if "wear" in question
                else super().explain(question, (), where)
            )

    (tmp_path / "q.jsonl").write_text("\n".join(json.dumps({"question": each, "facts": "a"}) for each in RANKINGS))
    scores = evaluate(tmp_path / "q.jsonl", Refusing, retrieval_only=True)
    assert (scores["refused"], scores["context_words"]) == (0.5, 2.5)


def test_accuracy_judges_the_answer_and_not_its_sources(dataset):
    first = evaluate(dataset, Pipeline, limit=1)
    assert (first["answer_in_context"], first["accuracy"], first["prompt_tokens"]) == (
        1,
        0,
        len("How long is parental leave?"),
    )
    assert evaluate(dataset, Pipeline)["accuracy"] == 0.5


def test_a_file_of_questions_is_scored_on_the_users_index_and_by_those_with_answers(tmp_path):
    path, pipeline = tmp_path / "questions.jsonl", Pipeline()
    path.write_text('{"question": "What do visitors wear?", "answer": "badge"}\n"How long is parental leave?"\n')
    assert list(evaluate(path, lambda: pipeline).values()) == [2, 5, None, None, 0, 1, 24.5, None, 0, 5]
    assert pipeline.ingested == []


def test_each_embedder_gets_an_index_of_its_own_apart_from_the_users(dataset, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))

    def index(embedder):
        with open_dataset(dataset, partial(Pipeline, embedder=embedder, index="mine")) as rag:
            assert rag.ingested == [dataset / "corpus.jsonl"]
            return rag.settings.index

    assert index("one") == index("one") != index("another")
    assert index("one").is_relative_to(tmp_path / "cache")


def test_only_kept_text_and_titles_count_as_context():
    source = replace(LEAVE, title="Staff handbook", kept=((0, len("Parental leave")),))
    found = [answer_in_context(Question("?", (answer,)), [source]) for answer in ("leave", "handbook", "sixteen")]
    assert found == [True, True, False]


@pytest.mark.parametrize(
    ("settings", "options", "message"),
    [
        ({}, {"limit": 0}, "at least 1"),
        ({}, {"mode": "dense"}, "add --retrieval-only"),
        ({"keep": 0.5}, {"mode": "dense", "retrieval_only": True}, "set keep to 1"),
        ({"skipped": (Skipped("corpus.jsonl", "it is empty"),)}, {}, "cannot index .* it is empty"),
    ],
)
def test_what_cannot_be_scored_is_refused_with_its_cause(dataset, settings, options, message):
    with pytest.raises(UsageError, match=message):
        evaluate(dataset, partial(Pipeline, **settings), **options)


def test_questions_without_answers_or_judgements_are_refused(tmp_path):
    (tmp_path / "questions.txt").write_text("What do visitors wear?\n")
    with pytest.raises(UsageError, match="no answers to score"):
        evaluate(tmp_path / "questions.txt", Pipeline)
