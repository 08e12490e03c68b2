import csv
import io

import pytest
from hypothesis import given
from hypothesis import strategies as st

from harness import samples
from ragserve.documents.blocks import Row
from ragserve.documents.passages import split_table
from ragserve.documents.splitter import Splitter
from ragserve.documents.tables.model import find_table
from tests.documents import saved

pytestmark = pytest.mark.usefixtures("in_this_process")

HEADER = ["Name", "City", "Salary", "Note"]
ROWS = [[f"José {n}", "Málaga", f"{n},5", f'said "yes"; twice, {n}'] for n in range(500)]
TABLE = [HEADER, *ROWS[:40]]


def as_csv(rows, **dialect):
    out = io.StringIO()
    csv.writer(out, **dialect).writerows(rows)
    return out.getvalue()


def as_html(rows):
    return "<table>" + "".join("<tr>" + "".join(f"<td>{cell}" for cell in row) for row in rows) + "</table>"


def test_every_passage_of_a_long_table_names_its_columns_and_cuts_no_row(write, read):
    passages = read(write("staff.csv", as_csv([["Pay in 2024"], [], HEADER, *ROWS])))
    assert len(passages) > 10
    assert {(title, text.partition("\n")[0]) for title, text, _ in passages} == {
        ("staff > Pay in 2024", "Name | City | Salary | Note")
    }
    assert [line.split(" | ") for _, text, _ in passages for line in text.split("\n")[1:]] == ROWS


SAVED_FORMS = {
    "semicolons.csv": as_csv(TABLE, delimiter=";").encode("utf-8-sig"),
    "tabs.csv": as_csv(TABLE, delimiter="\t").encode("utf-16"),
    "commas.tsv": as_csv(TABLE, lineterminator="\r"),
    "pipes.CSV": as_csv(TABLE, delimiter="|", quoting=csv.QUOTE_ALL),
    "hint.csv": "\ufeffsep=^\r\n" + as_csv(TABLE, delimiter="^"),
    "fenced.csv": f"```csv\n{as_csv(TABLE)}```",
    "export.xls": as_csv(TABLE, delimiter="\t"),
    "page.xls": as_html(TABLE),
    "table.md": "".join(f"| {' | '.join(row)} |\n" for row in [HEADER, ["---"] * 4, *TABLE[1:]]),
}


@pytest.mark.parametrize("name", SAVED_FORMS)
def test_other_separators_and_containers_give_the_same_passages(write, texts, name):
    assert texts(write(name, SAVED_FORMS[name])) == texts(write("clean.csv", as_csv(TABLE)))


LAYOUTS = {
    "title rows": [["Staff, by city", "", "", ""], ["Exported", "today"], [], *TABLE],
    "empty rows": [row for cells in TABLE for row in (["", " ", "", ""], cells, [])],
    "empty columns": [["", *cells[:2], "", *cells[2:], "", ""] for cells in TABLE],
    "padded cells": [[f" {cell} " for cell in cells] for cells in TABLE],
    "repeated header": [*TABLE[:9], HEADER, *TABLE[9:]],
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_other_layouts_give_the_same_passages(tmp_path, write, texts, layout):
    rows, clean = LAYOUTS[layout], texts(write("clean.csv", as_csv(TABLE)))
    assert texts(write("a.csv", as_csv(rows, delimiter=";"))) == clean
    assert texts(write("a.html", as_html(rows))) == clean
    assert texts(samples.xlsx(tmp_path / "a.xlsx", {"Staff": samples.sheet_rows(rows)})) == clean


def test_a_single_column_is_not_split_at_its_commas(write, texts):
    assert texts(write("a.csv", "Task\nBuy tea, milk\nCall\nPay\n")) == ["Task\nBuy tea, milk\nCall\nPay"]


def test_a_list_with_one_remark_keeps_its_header(write, texts):
    assert texts(write("a.csv", "Task,\nBuy,\nCall,soon\nPay,\n")) == ["Task | \nBuy | \nCall | soon\nPay |"]


def test_a_row_too_wide_for_a_passage_is_split_by_columns_and_keeps_its_key(write, texts):
    names, values = [f"measure{n}" for n in range(200)], [f"v{n}" for n in range(200)]
    parts = [text.split("\n") for text in texts(write("a.csv", as_csv([["id", *names], ["A7", *values]])))]
    columns = [list(zip(top.split(" | "), row.split(" | "), strict=True)) for top, row in parts]
    assert len(parts) > 1
    assert {part[0] for part in columns} == {("id", "A7")}
    assert [column for part in columns for column in part[1:]] == list(zip(names, values, strict=True))


def test_a_long_cell_is_split_under_its_column_name(write, texts):
    story = " ".join(f"Sentence {n} ends here." for n in range(200))
    parts = texts(write("a.csv", as_csv([["id", "story"], ["A7", story]])))
    assert " ".join(part.removeprefix("id | story\nA7 | ") for part in parts) == story


def test_an_unclosed_quote_is_reported(write, texts):
    warnings = []
    assert "last" in texts(write("a.csv", 'a,b\n1,2\n3,"open\n5,last\n'), warnings)[0]
    assert ["line 3" in warning for warning in warnings] == [True]


@pytest.fixture(scope="module")
def narrow(tokenizer):
    return Splitter(tokenizer, 32)


@given(st.lists(st.lists(st.integers(0, 40), max_size=6), max_size=8))
def test_any_table_fits_and_keeps_every_word(narrow, lengths):
    rows = [[" ".join(f"{r}{c}{w}" for w in range(n)) for c, n in enumerate(row)] for r, row in enumerate(lengths)]
    table = find_table(map(Row, rows))
    passages = [text for text, _ in split_table("title", table, narrow, None)]
    assert all(narrow.fits("title", text) for text in passages)
    header_words = set(" ".join(table.header).split())  # A name goes unsaid if nothing is under it.
    found = set(" ".join([*table.captions, *passages]).split()) | header_words
    assert found >= {word for row in rows for cell in row for word in cell.split()}


@pytest.mark.parametrize(
    ("content", "title", "header"),
    [
        ("Account,42\nDate,Payee,Sum\n" + "1 May,Shop,5\n" * 9, "a > Account 42", "Date | Payee | Sum"),
        (",Low,High\n" + "May,9,20\n" * 9, "a", " | Low | High"),
        ("Word,Sense\n" + "a,b\n" * 5 + "c,one, two, three\n" + "d,e\n" * 9, "a", "Word | Sense"),
        ("Area,2023,,2024,\n,Q1,Q2,Q1,Q2\nNorth,1,2,3,4\n", "a", "Area | 2023 Q1 | 2023 Q2 | 2024 Q1 | 2024 Q2"),
        ("Area,,Sum,,Note\nNorth,1,2,3,fine\n", "a", "Area |  | Sum |  | Note"),
    ],
    ids=["labelled value above", "empty corner", "stray separators", "two rows", "unnamed columns"],
)
def test_the_header_is_told_from_the_rows_around_it(write, read, content, title, header):
    [(found_title, text, _)] = read(write("a.csv", content), warnings := [])
    assert (found_title, text.partition("\n")[0].rstrip(" |")) == (title, header)
    assert all("more cells than the others" in warning for warning in warnings)


def in_every_format(tmp_path, write, rows):
    cells = (saved.row(*(cell or "<table:table-cell/>" for cell in row or [""])) for row in rows)
    return [
        write("a.csv", as_csv(rows)),
        write("a.html", as_html(rows)),
        samples.xlsx(tmp_path / "a.xlsx", {"a": samples.sheet_rows(rows)}),
        samples.xls(tmp_path / "a.xls", rows),
        samples.opendocument(tmp_path / "a.ods", "spreadsheet", f"<table:table>{''.join(cells)}</table:table>"),
    ]


STOCK = [["Product", "Price", "In stock"], ["Stapler", "7", "40"], ["Binder", "3", "120"]]
ROOMS = [["Room", "Seats", "Floor"], *([f"Hall {n}", f"{n + 4}", f"{n % 5}"] for n in range(90))]
ABOVE = {
    "a table and a gap": [*STOCK, []],
    "a table and a title": [*STOCK, [], [], ["Meeting rooms"]],
    "a table and no gap": STOCK,
    "a narrower table": [["Name", "Role"], ["Ann", "Chair"], ["Bo", "Clerk"], ["Cy", "Cook"], []],
    "a preamble": [["Site", "Leeds"], ["Period", "March"], ["Owner", "Ann"], ["Rent", "900.00", "GBP"], []],
}


@pytest.mark.parametrize("above", ABOVE)
def test_each_row_is_under_its_own_tables_header(tmp_path, write, texts, above):
    for path in in_every_format(tmp_path, write, ABOVE[above] + ROOMS):
        first, *others = texts(path)
        assert first.startswith(" | ".join(ABOVE[above][0])) and "Hall" not in first, path
        assert {text.partition("\n")[0] for text in others} == {"Room | Seats | Floor"}, path


def test_groups_and_totals_stay_under_the_header(write, texts):
    rows = [*ROOMS[:9], [], ["Annex"], *ROOMS[9:20], [], [], ["Total", "99", ""], ["Mean", "5", "2"]]
    assert {text.partition("\n")[0] for text in texts(write("a.csv", as_csv(rows)))} == {"Room | Seats | Floor"}


@pytest.mark.parametrize(
    "value", ["open from {} in the morning", "{}.50", "2025-03-1{}", "desk{}@example.org", "AB-10{}"]
)
def test_a_table_with_no_header_repeats_no_row(tmp_path, write, texts, value):
    rows = [[f"Town {chr(65 + n % 26)}{chr(97 + n // 26)}", value.format(n % 9)] for n in range(120)]
    for path in in_every_format(tmp_path, write, rows):
        passages = texts(path)
        assert len(passages) > 1
        assert [line.split(" | ") for text in passages for line in text.split("\n")] == rows, path


@pytest.mark.parametrize(
    ("head", "header"),
    [
        ("Town,2023,2024", "Town | 2023 | 2024"),
        ("Town,Score,\n,Art,Music", "Town | Score Art | Score Music"),
        ("Town,Mass,Height\n,kg,cm", "Town | Mass kg | Height cm"),
        (",Score,\nTown,Min,Min", "Town | Score Min | Score Min"),
        ("Bank,Acme\nSum,9,GBP\nTown,In,Out,Net", "Town | In | Out | Net"),
    ],
)
def test_headers_of_years_of_two_rows_and_below_a_preamble(write, texts, head, header):
    body = "".join(f"\nLeeds {n}" + f",{n * 7}" * header.count("|") for n in range(80))
    assert {text.partition("\n")[0] for text in texts(write("a.csv", head + body))} == {header}
