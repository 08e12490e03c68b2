import pytest

from ragserve.errors import UsageError
from ragserve.evaluation.questions import read_beir

GRADES = {"q1": {"leave": 1}, "q2": {"badges": 2, "canteen": 1}}


def test_only_judged_questions_and_relevant_documents_count(dataset):
    beir = read_beir(dataset)
    assert [question.id for question in beir.questions] == ["q1", "q2"]
    assert beir.document_ids == ["leave", "canteen", "badges"]
    assert beir.grades == GRADES


def test_judgements_are_found_where_beir_downloads_keep_them(dataset):
    (dataset / "qrels").mkdir()
    (dataset / "qrels.tsv").rename(dataset / "qrels" / "test.tsv")
    assert read_beir(dataset).grades == GRADES


@pytest.mark.parametrize(
    "content",
    [
        "q1\tleave\t1\r\nq2\tbadges\t2\r\nq2\tcanteen\t1",
        "Judgements\n\nquery;document;grade;\nq1;leave;1;\n;;;\nq2;badges;2;\nq2;canteen;1;\n",
        "q1\tleave\t1.0\nq2\tbadges\t2,00\nq2\tcanteen\t1\n",
    ],
)
def test_judgements_read_alike_however_they_were_saved(dataset, content):
    (dataset / "qrels.tsv").write_text(content, encoding="utf-16")
    assert read_beir(dataset).grades == GRADES


def test_a_corpus_may_have_a_byte_order_mark_blank_lines_and_numbers_as_ids(dataset):
    (dataset / "corpus.jsonl").write_text('{"_id": 7}\r\n\r\n{"_id": "leave"}\r\n', encoding="utf-8-sig")
    assert read_beir(dataset).document_ids == ["7", "leave"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("qrels.tsv", "q1\tleave\t1\nq2\tbadges\n", r"qrels\.tsv, line 2: write a query's id"),
        ("qrels.tsv", "q1\tleave\t0.5\nq2\tbadges\t1\n", r"qrels\.tsv, line 1: .* whole number"),
        ("qrels.tsv", "query\tdoc\tgrade\nq1\tleave\tn/a\nq2\tbadges\t1\n", r"qrels\.tsv, line 2"),
        ("qrels.tsv", "q1\t0\tleave\t1\n", r"qrels\.tsv, line 1: write a query's id"),
        ("qrels.tsv", "leave\tq1\t1\n", "judges none of the questions"),
        ("qrels.tsv", "q1\tD-1\t1\n", "names none of the documents"),
        ("corpus.jsonl", '{"_id": "leave"}\n{"text": "no id"}\n', r'corpus\.jsonl, line 2: .* "_id"'),
        ("corpus.jsonl", '{"_id": "leave"\n', r"corpus\.jsonl, line 1"),
    ],
)
def test_a_bad_file_is_refused_with_its_cause(dataset, name, content, message):
    (dataset / name).write_text(content)
    with pytest.raises(UsageError, match=message):
        read_beir(dataset)


@pytest.mark.parametrize("name", ["corpus.jsonl", "queries.jsonl", "qrels.tsv"])
def test_a_missing_file_is_named(dataset, name):
    (dataset / name).unlink()
    with pytest.raises(UsageError, match=name):
        read_beir(dataset)


def test_scifact_has_its_published_size(public_data):
    beir = read_beir(public_data / "scifact")
    assert (len(beir.questions), len(beir.document_ids)) == (300, 5183)
