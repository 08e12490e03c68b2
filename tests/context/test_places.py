import json
import re

import pytest

from ragserve.context import NOTHING_FOUND

SECTIONS = {
    name: f"The {name.lower()} cost {n}00 pounds."
    for n, name in enumerate(["Roof", "Walls", "Doors", "Paths", "Drains", "Gates", "Lawns", "Ponds"], 1)
}
PADDING = " The committee met several times to discuss this and took advice."
REPORT = "\n\n".join(f"## {name}\n\n{text}{PADDING * 2}" for name, text in SECTIONS.items())
PAGES = ["Helmets are worn.", "See page 4 for breaks.", "Ladders are tied.", "Nights get a long break."]
ROWS = [f"Plot {n} | {'Leeks' if n % 40 == 0 else 'Beans'} | {n * 7 % 50}" for n in range(1, 121)]


@pytest.fixture(scope="module")
def drive(make_drive):
    return make_drive(
        {
            "rules/site.jsonl": "\n".join(json.dumps({"title": "Site", "text": page}) for page in PAGES),
            "rules/visitors.txt": "Visitors sign in. Dogs stay outside.",
            "plots.csv": "\n".join(["Plot,Crop,Rent", *(row.replace(" | ", ",") for row in ROWS)]),
            "works-2031.md": REPORT,
        }
    )


@pytest.mark.parametrize(
    ("question", "pages"),
    [
        ("What is on page 4 of site.jsonl?", [4]),
        ("what does slide 3 of site say", [3]),
        ("Show pages 1-2 of site.jsonl", [1, 2]),
        ("What is on the last page of site.jsonl?", [4]),
    ],
)
def test_a_named_page_is_what_the_model_gets(drive, question, pages):
    shown = drive.shown(question)
    assert [number for number, page in enumerate(PAGES, 1) if page in shown] == pages
    assert f"page {pages[0]}" in shown


@pytest.mark.parametrize(
    ("question", "warning"),
    [("What is on page 9 of site.jsonl?", "last page with text is 4"), ("Summarise plan.pdf", "named plan.pdf")],
)
def test_a_place_that_does_not_exist_is_named_and_no_other_stands_in(drive, question, warning):
    context = drive.context(question)
    assert context.reply == NOTHING_FOUND and warning in context.warnings[0]


@pytest.mark.parametrize(
    "question", ["Summarise works-2031.md", "Give me an overview of works", "Summarise this document."]
)
def test_a_summary_gets_the_whole_document(drive, question):
    shown = drive.shown(question)
    assert all(text + PADDING * 2 in shown for text in SECTIONS.values()) and "Visitors" not in shown


def test_a_guess_at_which_document_is_meant_is_reported(drive):
    assert "works-2031.md was taken" in drive.context("Summarise this document.").warnings[0]
    assert drive.context("Summarise this document.", where="visitors.txt").warnings == ()
    assert "Dogs stay" in drive.shown("What does visitors.txt say?", "To sign in.", "Summarise it")


def test_a_summary_that_cannot_fit_gets_some_of_every_section_and_says_how_much(drive):
    context, shown = (ask("Summarise works-2031.md", room_tokens=200) for ask in (drive.context, drive.shown))
    assert all(text in shown for text in SECTIONS.values()) and len(shown.split()) <= 200
    assert re.search(r"about \d+% of works-2031.md, from 8 of its 8 sections", context.warnings[0])


def test_a_heading_or_a_folder_gets_that_and_no_more(drive):
    for question in ("Summarise Drains", "Give me a summary of the Drains section of works-2031.md"):
        assert [source.title for source in drive.context(question).sources] == ["works-2031 > Drains"]
    assert drive.context("What is in the Drains section of works-2031.md?").sources[0].title.endswith("Drains")
    assert {s.name for s in drive.context("Summarise the rules folder").sources} == {
        "rules/site.jsonl",
        "rules/visitors.txt",
    }


def test_the_list_of_documents_comes_from_the_index(drive):
    assert drive.context("Which documents do you have?").reply.count("\n- ") == 4
    assert (
        drive.context("What files are in rules?").reply
        == "There are 2 documents:\n- rules/site.jsonl\n- rules/visitors.txt"
    )
    assert drive.context("List your files", where="*.csv").reply == "There is 1 document:\n- plots.csv"
    assert drive.context("Which documents must visitors sign?").reply is None


@pytest.mark.parametrize(
    "question",
    [
        "How many plots are there?",
        "Is any plot's rent over 45?",
        "Which plot has the highest rent?",
        "How many plots do not grow Leeks?",
    ],
)
def test_a_count_or_an_extreme_gets_every_row_under_one_header(drive, question):
    assert "\n".join(["plots.csv (120 rows)", "Plot | Crop | Rent", *ROWS]) in drive.shown(question)
    assert drive.context(question).warnings == ()


@pytest.mark.parametrize("room_tokens", [6000, 200])
@pytest.mark.parametrize("question", ["What is the total rent of the plots with leeks?", "Who grows leeks?"])
def test_a_question_about_some_rows_gets_all_of_those_even_if_the_rest_do_not_fit(drive, question, room_tokens):
    shown = drive.shown(question, room_tokens=room_tokens)
    assert all(row in shown for row in ROWS if "Leeks" in row)


def test_a_table_that_does_not_fit_says_how_many_rows_did(drive):
    context, shown = (ask("What is the total rent?", room_tokens=300) for ask in (drive.context, drive.shown))
    seen = sum(f"{row}\n" in shown for row in ROWS)
    assert 10 < seen < 120 and f"saw {seen} of 120 rows" in context.warnings[0]


def test_a_row_that_is_named_comes_alone_with_its_header(drive):
    assert [line for line in drive.shown("What is the rent of Plot 77?").split("\n") if "|" in line] == [
        "Plot | Crop | Rent",
        ROWS[76],
    ]


def test_a_total_gets_every_table_of_the_same_columns_and_first_one_that_is_named(make_drive):
    drive = make_drive(
        {f"{month}.csv": f"Item,Sales\nJam,{n}1\nTea,{n}2" for n, month in enumerate(["june", "july"], 1)}
    )
    assert all(
        row in drive.shown("What are the total sales?") for row in ("Jam | 11", "Tea | 12", "Jam | 21", "Tea | 22")
    )
    assert drive.context("What are the total sales for July?").sources[0].name == "july.csv"


def test_a_summary_of_a_table_gets_its_rows_and_one_that_only_opens_with_a_table_gets_the_rest(drive, make_drive):
    assert all(row in drive.shown("Summarise plots.csv") for row in ROWS[::7])
    memo = make_drive({"memo.md": "| To | From |\n|---|---|\n| All | Kim |\n\nThe yard is shut on Friday."})
    assert "All | Kim\nThe yard is shut on Friday." in memo.shown("Summarise memo.md")


def test_the_first_row_of_a_table_with_no_header_is_a_row_like_the_others(make_drive):
    rows = [f"Plot {n} | 2031-05-{n % 28 + 1:02} | {n * 7 % 50}" for n in range(1, 121)]
    rents = make_drive({"rents.csv": "\n".join(f"{n},{row.replace(' | ', ',')}" for n, row in enumerate(rows, 500))})
    shown = rents.shown("What is the total of all the rents?")
    assert "(120 rows)" in shown and all(row in shown for row in rows)


def test_rows_with_a_sentence_in_their_middle_are_one_table(make_drive):
    rows = [f"Crate {n},{n * 3},From the north yard" for n in range(1, 25)]
    stock = make_drive({"stock.csv": "\n".join(["Crate,Weight,Note", *rows[:12], "The rest came in May.", *rows[12:]])})
    shown = stock.shown("What is the total weight?")
    assert all(row.replace(",", " | ") in shown for row in rows) and "(12 rows)" not in shown


@pytest.mark.parametrize("question", ["What does clause 27 say?", "Explain section 27 of terms.txt"])
def test_a_clause_is_found_by_its_number(make_drive, question):
    clauses = [f"{n}. The tenant keeps room {n * 13} clean, dry and in good repair at all times." for n in range(1, 60)]
    assert clauses[26] in make_drive({"terms.txt": "\n\n".join(clauses)}).shown(question)


def test_a_number_after_page_or_sheet_that_is_no_page_is_searched_for(make_drive):
    notes = make_drive({"notes.txt": "Equity on the balance sheet 2023 was 5 million.", "cats.txt": "Cats purr."})
    context = notes.context("What was equity on the balance sheet 2023?")
    assert "5 million" in context.sources[0].text and context.warnings == ()


def test_a_page_that_is_missing_or_not_read_is_reported(drive):
    context = drive.context("What is on pages 3 and 99 of site.jsonl?")
    assert [source.page for source in context.sources] == [3] and "no text on page 99" in context.warnings[0]
    assert "leave top_k" in " ".join(drive.context("What is on page 3 of site.jsonl?", top_k=2).warnings)
