"""`extract`, and questions across documents, with the test in the model's place."""

import csv
import io
import json
import re
import shlex
import sqlite3
import threading
import zipfile
from contextlib import closing
from http.client import IncompleteRead

import pytest

from harness.client import PATIENCE_S, events_in, until
from ragserve import GeneratorError, Scope, UsageError
from ragserve.cli import run
from ragserve.computing.fields import Field, Quote, read_fields, value_form
from ragserve.computing.sets import MOST_READ
from ragserve.config import Grant
from ragserve.index.cells import CELLS_FILE
from ragserve.server import lifecycle
from ragserve.server.http.keys import add_key, remove_key

FIELDS = ["law=Which law governs it?", "years:integer=How many years does it last?"]


def nda(party, law, years):
    term = f"This agreement lasts {years} years." * bool(years)
    return f"# Agreement with {party}\n\nBoth sides keep secrets. {term}\n\nThe law of {law} governs it.\n"


DRIVE = {
    "NDAs/acme.md": nda("Acme", "Ohio", "three"),
    "NDAs/bolt.md": nda("Bolt", "=Texas", 1),
    "NDAs/hexa.md": nda("Hexa", "Peru", None),
    "hr/leave.md": "Parental leave lasts 16 weeks.",
}


def reader(asked):
    """A model that reads well, but makes up a term where there is none."""
    if "Which law" in asked:
        return {"answer": (re.findall(r"law of (\S+)", asked) or [None])[0]}
    stated = re.findall(r"lasts (\w+) years", asked.replace("three", "3"))
    return {"answer": int(stated[0]) if stated else 2}


@pytest.fixture
def firm(serve):
    client = serve(DRIVE)
    client.parrot.fill = reader
    return client


def test_each_document_gets_its_values_with_their_words_and_null_for_what_it_does_not_state(firm):
    rows = firm.pipeline.extract(FIELDS, where="NDAs/*")
    assert [(row.name, *row.values.values()) for row in rows] == [
        ("NDAs/acme.md", "Ohio", 3),
        ("NDAs/bolt.md", "=Texas", 1),
        ("NDAs/hexa.md", "Peru", None),
    ]
    assert rows[0].quotes == {"law": "The law of Ohio governs it.", "years": "This agreement lasts three years."}
    assert rows[0].quotes["law"] in rows[0].sources["law"][0].text and rows[2].quotes["years"] is None
    assert all(sampling.is_background for _, sampling in firm.parrot.forms)


@pytest.mark.parametrize(
    ("spec", "reply", "sentence", "value"),
    [
        ("a:number=What is the fee?", 1250.5, "The fee is 1.250,50 €.", 1250.5),
        ("a:number=What is the fee?", 12, "The fee is 144 euros.", None),
        ("a:integer=How many years?", 2, "It lasts twenty-four (24) months.", 2),
        ("a:number=How many years?", 18, "It lasts 18 months.", 1.5),
        ("a:integer=How many years?", 2, "2. It lasts until it is ended.", None),
        ("a:date=When?", "2021-03-05", "Signed this 5th day of March, 2021.", "2021-03-05"),
        ("a:date=When?", "2021-03-06", "Signed this 5th day of March, 2021.", None),
        ("a=Which law governs it?", "the law of Delaware", "The law of Ohio governs it.", None),
        ("a=Which law governs it?", "Chinese law", "The laws of China govern it.", "Chinese law"),
        ("a=Is it under California law?", "California law", "French law governs it.", None),
        ("a:yes/no=Is it mutual?", "No", "Only Acme discloses.", False),
        ("a:yes/no=Is it mutual?", "Not mentioned", "It lasts a year.", None),
        ("a=Who is the landlord?", "Not mentioned", "Other parties are not mentioned.", None),
        ("a:gold|silver=Which plan?", "not mentioned", "It lasts a year.", None),
        ("a:named|not mentioned=Is Acme in it?", "not mentioned", "It lasts a year.", "not mentioned"),
        ("a:mutual|one-way=Which kind?", "one-way", "Only Acme discloses.", "one-way"),
    ],
)
def test_a_value_counts_only_if_a_sentence_states_it(spec, reply, sentence, value):
    assert value_form(Field.parse(spec), sentence, [Quote(0, sentence)]).read({"answer": reply})[0] == value


@pytest.mark.parametrize(
    ("fields", "cause"),
    [([], "from 1 to"), (["law"], "no question"), (["a:money=?"], "integer"), (["a=x", "a=y"], "name of its own")],
)
def test_bad_fields_are_refused_with_the_cause(fields, cause):
    with pytest.raises(UsageError, match=cause):
        read_fields(fields)


def test_a_stopped_run_resumes_and_a_later_one_reads_only_what_changed(firm, tmp_path):
    def failing(asked):
        if "Hexa" in asked:
            raise GeneratorError("stopped")
        return reader(asked)

    firm.parrot.fill = failing
    with pytest.raises(GeneratorError):
        firm.pipeline.extract(FIELDS, where="NDAs/*")
    firm.parrot.fill, firm.parrot.forms = reader, []
    first = firm.pipeline.extract(FIELDS, where="NDAs/*")
    assert ["Hexa" in asked for asked, _ in firm.parrot.forms] == [True, True]
    (tmp_path / "drive/NDAs/bolt.md").write_text(nda("Bolt", "Chile", 5))
    firm.pipeline.ingest()
    again = firm.pipeline.extract(FIELDS, where="NDAs/*")
    assert len(firm.parrot.forms) == 4 and again[1].values == {"law": "Chile", "years": 5}
    assert (again[0].values, again[0].quotes) == (first[0].values, first[0].quotes)
    assert [s.text for s in again[0].sources["law"]] == [s.text for s in first[0].sources["law"]]


def test_cells_go_with_their_document(firm, tmp_path):
    firm.pipeline.extract(FIELDS, where="NDAs/*")
    file = tmp_path / "index" / CELLS_FILE
    assert b"Ohio" in file.read_bytes()
    firm.pipeline.remove(tmp_path / "drive/NDAs/acme.md")
    with closing(sqlite3.connect(file)) as db:
        assert b"Ohio" not in file.read_bytes() and db.execute("SELECT count(*) FROM cells").fetchone() == (4,)


def test_a_damaged_file_of_cells_is_named_and_stops_nothing(firm, tmp_path, caplog):
    (tmp_path / "index" / CELLS_FILE).write_bytes(b"not a database" * 100)
    assert firm.pipeline.extract(FIELDS, where="acme.md")[0].values["law"] == "Ohio" and CELLS_FILE in caplog.text


def test_a_scope_fences_the_rows_and_the_kept_cells(firm, tmp_path):
    firm.pipeline.extract(FIELDS[:1])
    firm.parrot.forms.clear()
    rows = firm.pipeline.extract(FIELDS[:1], scope=(scope := Scope.of(tmp_path / "drive/hr")))
    assert [row.name for row in rows] == ["leave.md"] and len(firm.parrot.forms) == 1
    with pytest.raises(UsageError, match="no document matches"):
        firm.pipeline.extract(FIELDS, where="NDAs/*", scope=scope)


def test_the_route_streams_rows_or_gives_them_whole(firm):
    body = {"fields": [field.model_dump() for field in read_fields(FIELDS)], "where": "NDAs/*"}
    events = events_in(firm.post("/extract", body | {"stream": True}).text)
    assert [name for name, _ in events] == ["start", "row", "row", "row", "done"] and events[0][1] == {"documents": 3}
    assert [row["values"] for row in firm.post("/extract", body).json["rows"]] == [e["values"] for _, e in events[1:4]]
    assert "'=Texas" in firm.post("/extract", body | {"format": "csv"}).text
    assert firm.post("/extract", body | {"where": "nowhere"}).status == 400
    call = {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": {"name": "extract", "arguments": body}}
    lines = firm.post(
        "/mcp", call, {"Accept": "application/json, text/event-stream", "Content-Type": "application/json"}
    )
    assert json.loads(lines.json["result"]["content"][0]["text"].split("\n")[0])["values"] == {
        "law": "Ohio",
        "years": 3,
    }


def test_the_command_writes_spreadsheets_in_which_text_stays_text(firm, tmp_path, capsys):
    command = ["extract", "--url", firm.url, "--where", "NDAs/*", "--field", FIELDS[0], "--field", FIELDS[1]]
    assert run([*command, "--output", str(tmp_path / "terms.pdf")]) and not firm.parrot.forms
    assert not run([*command, "--output", str(tmp_path / "terms.csv")])
    lines = list(csv.reader(io.StringIO((tmp_path / "terms.csv").read_text("utf-8-sig"))))
    assert [line[:3] for line in lines[:3]] == [
        ["Document", "law", "years"],
        ["NDAs/acme.md", "Ohio", "3"],
        ["NDAs/bolt.md", "'=Texas", "1"],
    ]
    assert not run([*command, "--output", str(tmp_path / "terms.xlsx")])
    cells = zipfile.ZipFile(tmp_path / "terms.xlsx").read("xl/worksheets/sheet1.xml").decode()
    assert "<t>=Texas</t>" in cells and "<f" not in cells and "<v>3</v>" in cells
    capsys.readouterr()
    assert not run([*command, "--json"])
    assert json.loads(capsys.readouterr().out)["rows"][2]["values"] == {"law": "Peru", "years": None}


YEARS = {
    "read": "every document",
    "kind": "NDAs",
    "column": "years",
    "ask": FIELDS[1].partition("=")[2],
    "type": "number",
}


def across(client, question, about, query=None):
    client.parrot.fill = lambda asked: about if asked == question else query if "Columns" in asked else reader(asked)
    return client.pipeline.ask(question)


def test_a_question_across_documents_reads_each_and_computes(firm):
    query = {"find": "which ones", "2": "years is over 2"}
    answer = across(firm, "Which NDAs last longer than two years?", YEARS, query)
    assert answer.text.startswith("Document: NDAs/acme.md, years: 3\n") and "Read 3 of 3" in answer.text
    assert "1 did not say" in answer.text and [source.name for source in answer.sources] == ["NDAs/acme.md"]


def test_documents_of_a_kind_are_counted_by_their_folder(firm):
    answer = across(firm, "How many NDAs do we have?", {"read": "every document", "kind": "NDAs", "column": None})
    assert answer.text.startswith("3\n- NDAs/acme.md") and len(firm.parrot.forms) == 1


def test_a_part_of_a_set_says_so_and_gives_the_command_that_completes_it(serve):
    client = serve({f"NDAs/firm{n}.md": nda(f"Firm{n}", "Ohio", n % 2 + 1) for n in range(30)} | {"a.md": "Other."})
    asked = "What is the total of years of all NDAs?", YEARS, {"find": "total", "of": "years"}
    text = across(client, *asked).text
    assert f"Read {MOST_READ} of 30" in text and "only a part" in text
    assert not run([*shlex.split(text.rpartition("\n")[2])[1:], "--url", client.url])
    text = across(client, *asked).text
    assert text.startswith("45\n") and "Read 30 of 30" in text and "only a part" not in text


def test_a_set_that_nothing_names_is_answered_from_passages_with_a_warning(firm):
    answer = across(firm, "Which NDAs of suppliers keep secrets?", YEARS | {"kind": "suppliers"})
    assert firm.parrot.calls and any("of 4 documents were read" in warning for warning in answer.warnings)


def test_a_set_that_the_model_overlooks_is_still_said_to_be_read_in_part(serve):
    client = serve({f"NDAs/firm{n}.md": nda(f"Firm{n}", "Ohio", n + 1) for n in range(30)})
    answer = across(client, "How many years do the NDAs last?", {"read": "one passage"})
    assert any("of 30 documents were read" in warning for warning in answer.warnings)


def test_an_ordinary_question_fills_in_no_form(firm):
    firm.pipeline.ask("How long does parental leave last?")
    assert not firm.parrot.forms


def test_a_name_that_no_document_has_does_not_list_them_all(firm):
    about = YEARS | {"column": "law", "ask": "Which law governs it?", "type": "text"}
    assert across(firm, "Which NDAs follow Chile?", about, {"find": "which ones"}).text.startswith("0 of 3\n")
    assert across(firm, "Which NDAs follow Ohio?", about).text.startswith("1 of 3\n- NDAs/acme.md\n")


def test_a_reply_that_was_cut_short_is_not_kept(firm):
    firm.parrot.fill = lambda asked: None
    assert firm.pipeline.extract(FIELDS, where="acme.md")[0].values["law"] is None
    firm.parrot.fill = reader
    assert firm.pipeline.extract(FIELDS, where="acme.md")[0].values["law"] == "Ohio"


def test_a_run_ends_when_its_key_is_withdrawn(serve, monkeypatch):
    monkeypatch.setattr(lifecycle, "_KEYS_POLL_S", 0.02)
    client, hung_up = serve(DRIVE), threading.Event()
    headers = {"Authorization": f"Bearer {add_key(client.pipeline.settings, Grant(name='a', folders='*'))}"}
    until(lambda: client.get("/status", headers).json.get("key_name"))
    until(lambda: client.get("/documents", headers).json)  # A new key opens nothing until its folders are settled.
    client.parrot.fill = lambda asked: hung_up.wait(PATIENCE_S) and reader(asked)
    body = {"fields": [Field.parse(FIELDS[0]).model_dump()], "stream": True}
    stream = client.send("POST", "/extract", body, headers).getresponse()
    assert stream.status == 200
    remove_key(client.pipeline.settings, "a")
    with pytest.raises((IncompleteRead, ConnectionError)):
        stream.read()
    hung_up.set()
