"""From a file to the answer, with the test in the model's place. Python's arithmetic is the oracle."""

import csv
import io
import json
import random

import pytest

from ragserve.compression import kept_text
from ragserve.computing.conditions import mentions
from ragserve.computing.rows import Line, Rows

HEADER = ["Order", "Date", "Model", "City", "Quantity", "Price"]
ORDERS = [
    ["A-17", "25/01/2023", "SD60", "Oslo", "25", "$1,200.50"],
    ["A-18", "03/02/2023", "SD70", "Lima", "10", "$80.00"],
    ["A-19", "14/03/2024", "SD60", "New York", "80", "$(20.25)"],
    ["A-20", "02/03/2024", "SD60M", "York", "", "$5.00"],
    ["A-21", "09/11/2024", "SD60", "Lima", "75", "$19.75"],
]


def sheet(*rows, delimiter=","):
    csv.writer(text := io.StringIO(), delimiter=delimiter).writerows(rows)
    return text.getvalue()


def ask(client, question, **form):
    client.parrot.fill = lambda asked: {key.lstrip("_"): value for key, value in form.items()}
    return client.pipeline.ask(f"In orders: {question}", where="orders.*")


SD60, LIMA = {"sd60": "Model is SD60"}, {"lima": "City is Lima"}
CASES = [
    ("What is the total quantity of SD60?", {"find": "total", "of": "Quantity", **SD60}, "180"),
    ("What is the total price?", {"find": "total", "of": "Price"}, "$1,285"),
    ("How many went to york?", {"find": "how many", "of": "rows", "york": "City is York"}, "1"),
    ("How many did not go to Lima?", {"find": "how many", "of": "rows", "lima": "City is not Lima"}, "3"),
    ("How many in 2024?", {"find": "how many", "of": "rows", "_2024": "Date is 2024"}, "3"),
    ("How many before March 2024?", {"find": "how many", "of": "rows", "March 2024": "Date is before March 2024"}, "2"),
    ("How many have a quantity over ten?", {"find": "how many", "of": "rows", "_10": "Quantity is over 10"}, "3"),
    ("How many have a quantity over 999?", {"find": "how many", "of": "rows", "_999": "Quantity is over 999"}, "0"),
    ("How many went to Oslo or Lima?", {"find": "how many", "of": "rows", "oslo": "City is Oslo", **LIMA}, "3"),
    ("How many different cities?", {"find": "how many different", "which": "City"}, "4"),
    ("What is the average quantity?", {"find": "average", "of": "Quantity"}, "47.5"),
    ("Which model is there most?", {"find": "most", "which": "Model", "of": "rows"}, "SD60: 3"),
    (
        "Which city has the highest total quantity?",
        {"find": "highest total", "which": "City", "of": "Quantity"},
        "Lima: 85",
    ),
    ("What is the quantity for each model?", {"find": "for each", "which": "Model", "of": "Quantity"}, "- SD60: 180"),
    (
        "What is the difference in quantity between Oslo and Lima?",
        {"find": "difference", "of": "Quantity", "oslo": "City is Oslo", **LIMA},
        "60 (85 less 25)",
    ),
    ("Which has the earliest date?", {"find": "earliest", "by": "Date"}, "Order: A-17,"),
    ("Which has the lowest price?", {"find": "lowest", "which": "Order", "of": "Price"}, "Order: A-19,"),
    ("What is the total quantity by model?", {"find": "by", "which": "Model", "of": "Quantity"}, "- SD60: 180"),
    (
        "Which city has the lowest quantity on average?",
        {"find": "lowest average", "which": "City", "of": "Quantity"},
        "Oslo: 25",
    ),
    ("How many in Q1 2024?", {"find": "how many", "of": "rows", "Q1": "Date is in Q1", "_2024": "Date is 2024"}, "2"),
    ("How many have a quantity over 20?", {"find": "how many", "of": "Quantity", "_20": "Quantity is over 20"}, "3"),
    ("How many cities are there?", {"find": "how many", "of": "rows"}, "4"),
    ("Which year had the highest quantity?", {"find": "highest", "which": "Date", "of": "Quantity"}, "2024: 155"),
    (
        "What is the difference in quantity between 2023 and 2024?",
        {"find": "difference", "of": "Quantity", "_2023": "Date is 2023", "_2024": "Date is 2024"},
        "120 (155 less 35)",
    ),
    (
        "How many from February to March 2024?",
        {
            "find": "how many",
            "of": "rows",
            "February": "Date is at least February",
            "March 2024": "Date is at most March 2024",
        },
        "2",
    ),
    ("Which city is last?", {"find": "last"}, "Order: A-21,"),
    ("Which city comes after Oslo?", {"find": "after", "oslo": "City is Oslo"}, "Order: A-18,"),
]


@pytest.mark.parametrize("delimiter", [",", ";"])
def test_each_kind_of_query_is_computed_on_the_rows_and_never_on_their_total(serve, delimiter):
    total = ["Total", "", "", "", "190", "$1,285.00"]
    client = serve({"orders.csv": sheet(HEADER, *ORDERS, total, delimiter=delimiter)})
    for question, form, result in CASES:
        first_line = ask(client, question, **form).text.partition("\n")[0]
        assert first_line == result or (result.endswith(",") and first_line.startswith(result)), question
    assert not client.parrot.calls


def test_the_answer_says_what_was_computed_and_cites_those_rows(serve):
    answer = ask(serve({"orders.csv": sheet(HEADER, *ORDERS)}), CASES[0][0], **CASES[0][1])
    assert answer.text == "180\n\nComputed from orders.csv: sum of Quantity where Model is SD60: 3 rows."
    assert [line[:4] for line in kept_text(answer.sources[0]).split("\n")] == ["Orde", "A-17", "A-19", "A-21"]
    assert (answer.explanation.kind, answer.warnings, answer.citations[0].sources) == ("computed", (), (0,))


def test_a_total_over_20000_rows_is_exact(serve):
    rng = random.Random(0)
    rows = [(rng.choice(["Oslo", "Lima", ""]), rng.randrange(10**6)) for _ in range(20_000)]
    cells = [(city, f"{cents / 100:,.2f} €".translate(str.maketrans(",.", ".,"))) for city, cents in rows]
    client = serve({"orders.csv": sheet(["City", "Price"], *cells, delimiter=";")})
    for form, wanted in ({}, rows), (LIMA, [row for row in rows if row[0] == "Lima"]):
        answer = ask(client, f"What is the total price {'in Lima' * bool(form)}?", find="total", of="Price", **form)
        euros, cents = divmod(sum(cents for _, cents in wanted), 100)
        assert answer.text.startswith(f"€{euros:,}{f'.{cents:02}' * bool(cents)}\n") and not answer.warnings
        assert answer.text.endswith(f": {len(wanted):,} rows.")


def test_rows_too_wide_for_a_passage_and_columns_that_are_often_empty_count_once(serve):
    note = " ".join(f"word{number}" for number in range(150))
    rows = [[f"Job {n}x", "", note * (n % 3 == 0), n * n, "late" * (n > 9)] for n in range(1, 13)]
    client = serve({"orders.csv": sheet(["Job", "Owner", "Note", "Hours", "Flag"], *rows)})
    answer = ask(client, "What are the total hours?", find="total", of="Hours")
    assert answer.text.startswith("650\n") and answer.text.endswith(": 12 rows.")


def test_a_subtotal_is_left_out_if_it_adds_up_and_a_firm_called_total_is_not(serve):
    rows = [["Acme", 5], ["Total S.A.", 7], ["North total", 12], ["Hexa", 1], ["Bolt", 3], ["South total", 4]]
    answer = ask(serve({"orders.csv": sheet(["Firm", "Sales"], *rows)}), "How much sales?", find="how much", of="Sales")
    assert answer.text.startswith("16\n") and answer.text.endswith("4 rows, leaving out 2 rows of totals.")


@pytest.mark.parametrize(
    ("question", "form"),
    [
        ("What is the total price?", {"find": "total", "of": "Price"}),  # Of two currencies.
        ("Which has the highest price?", {"find": "highest", "which": "Item", "of": "Price"}),
        ("Which item sold most?", {"find": "most", "which": "Item", "of": "rows"}),
        ("What was the total quantity last month?", {"find": "total", "of": "Quantity"}),
        ("What is the total quantity in 1987?", None),  # No column has years.
    ],
)
def test_where_the_form_does_not_fit_the_model_answers_and_that_is_said(serve, question, form):
    client = serve({"orders.csv": sheet(["Item", "Quantity", "Price"], ["Nut", 4, "$5"], ["Bolt", 9, "€7"])})
    client.parrot.fill, client.parrot.reply = lambda asked: form, "Twelve."
    answer = client.pipeline.ask(question, where="orders.csv")
    assert answer.text == "Twelve." and any("Nothing was computed" in warning for warning in answer.warnings)


def test_a_name_that_no_row_has_is_not_passed_over(serve):
    client = serve({"orders.csv": sheet(HEADER, *ORDERS)})
    answer = ask(client, "What is the total quantity of XK9000?", find="total", of="Quantity")
    assert answer.explanation.kind != "computed" and any("XK9000" in warning for warning in answer.warnings)


def test_cells_and_names_of_columns_never_become_sql(serve):
    evil = "x'); DROP TABLE rows; --"
    client = serve({"orders.csv": sheet([f'"{evil}', "Units"], [evil, 2], ["y", 3], [evil, 4])})
    client.parrot.fill = lambda asked: {"find": "for each", "which": f'"{evil}', "of": "Units"}
    assert client.pipeline.ask("Units for each?", where="orders.csv").text.startswith(f"- {evil}: 6\n- y: 3")


TOTAL = {"find": "total", "of": "Amount"}


@pytest.mark.parametrize(
    ("table", "question", "form", "result"),
    [
        ("N,10\nN,20\nN Total,30\nS,80\nS Total,80\nW,1\nW,2\nW Total,3", "Total amount?", TOTAL, "113"),
        ("A,33.33\nB,33.33\nC,33.33\nTotal cost,100.00", "Total amount?", TOTAL, "99.99"),
        ("Design,300\nTax,60\nAmount due,360", "Total amount?", TOTAL, "360"),
        ("Loft,1950\nBarn,2000\nShed,1800", "Total amount?", TOTAL, "5,750"),
        ("Jan-24,1\nFeb-24,2\nMar-24,4", "Total amount in February?", TOTAL | {"february": "Name has february"}, "2"),
        ("North,10\n,20\n,40\nSouth,1\n,2", "Total amount in North?", TOTAL | {"north": "Name is North"}, "70"),
        ("A,1\nA+,2\nA-,4", "Total amount of grade A+?", TOTAL | {"a": "Name is A+"}, "2"),
        ("2024-05-01,7\n2024-04-01,5\n2023-01-09,9", "Last amount?", {"find": "last"}, "Name: 2024-05-01, Amount: 7"),
    ],
)
def test_sheets_as_people_keep_them(serve, table, question, form, result):
    assert ask(serve({"orders.csv": f"Name,Amount\n{table}"}), question, **form).text.partition("\n")[0] == result


def test_a_follow_up_replaces_the_condition_that_it_changes(serve):
    client = serve({"orders.csv": sheet(HEADER, *ORDERS)})
    client.parrot.fill = lambda asked: {"find": "total", "of": "Quantity", **LIMA, **SD60}
    history = [{"role": "user", "content": "Total quantity of SD60 in Oslo?"}, {"role": "assistant", "content": "25"}]
    assert client.pipeline.ask("What about Lima?", history=history, where="orders.csv").text.startswith("75\n")


def test_the_lines_of_accounts_are_not_added_up(serve):
    lines = [["Goods", 60, 50], ["Services", 40, 30], ["Total revenue", 100, 80], ["Net income", 9, 7]]
    client = serve({"orders.csv": sheet(["Item", "2023", "2022"], *lines)})
    assert ask(client, "What were total expenses?", find="total", of="2023").explanation.kind != "computed"


@pytest.mark.parametrize(
    ("question", "offered", "withheld"),
    [
        ("How many orders went to Lima?", '"rows"', '"Price"'),
        ("Which city comes after Oslo?", '"after"', '"which ones"'),
    ],
)
def test_the_form_withholds_what_the_question_cannot_mean(serve, question, offered, withheld):
    client = serve({"orders.csv": sheet(HEADER, *ORDERS)})
    client.pipeline.ask(question, where="orders.csv")
    schema = json.dumps(client.parrot.forms[-1][1].schema)
    assert offered in schema and withheld not in schema


@pytest.mark.parametrize("question", ["How many were before 1980?", "How many came after the year 1980?"])
def test_a_bound_that_only_text_holds_is_not_taken_for_a_match(serve, question):
    client = serve({"orders.csv": "Fair,City\nSpring fair of 1976,Oslo\nWinter fair of 1980,Lima\nLast fair,York"})
    answer = ask(client, question, find="how many", of="rows", _1980="Fair has 1980")
    assert answer.explanation.kind != "computed" and any("Nothing was computed" in each for each in answer.warnings)


def test_the_words_before_a_number_leave_one_relation():
    (rows := Rows()).add(Line({"Name": name, "Years": years}, 0) for name, years in ["a2", "b5"])
    [mention] = mentions("Which last longer than two years?", rows, "")
    assert list(map(str, mention.conditions)) == ["Years is over 2"]


PARCELS = """Order,Date,Units,Weight,Amount,Email
A-1,2024-01-15,1,2 kg,500,a@example.org
A-2,2024-02-20,3,2.2 kg,1200,
A-3,2024-05-03,1,12 kg,2500,b@example.org
A-4,2024-08-09,5,30 kg,-80,
A-5,2024-09-09,1,1 kg,90,c@example.org"""
SPENT = "Date,Shop,Amount\n2024-01-02,Rent,-1200\n2024-01-05,Cafe,-4.50\n2024-01-09,Food,-80\n2024-01-19,Pay,3000"
COUNT, TOTAL = {"find": "how many", "of": "rows"}, ("What is the total amount?", {"find": "total", "of": "Amount"})


@pytest.mark.parametrize(
    ("table", "question", "form", "result"),
    [
        (PARCELS, "How many have an amount over 1000?", COUNT | {"1000": "Amount is over 1000"}, "2"),
        (PARCELS, "How many have a weight over 2.5kg?", COUNT | {"2.5kg": "Weight is over 2.5kg"}, "2"),
        (PARCELS, "How many have more than one unit?", COUNT | {"1": "Units is over 1"}, "2"),
        (
            SPENT,
            "What was my largest expense?",
            {"find": "largest", "which": "Shop", "of": "Amount"},
            "Date: 2024-01-02",
        ),
        ("Area,Rep,Amount\nN,Ann,10\nN,Bob,20\nN,Total,30\nS,Cy,5\nS,Di,7\nS,Total,12", *TOTAL, "42"),
        ("Item;Amount\nMiete;1.200 €\nStrom;95 €\nAuto;2.500 €", *TOTAL, "€3,795"),
        ("Item,Amount\nRent,CHF 1200.-\nGas,CHF 85.50\nTea,CHF 40.-", *TOTAL, "1,325.5 CHF"),
        ("Rep,Amount\nAnn,10\nBob,20\nCy,70\nTotal,100\nAverage,33.3", *TOTAL, "100"),
        ("Rep,Amount\nAnn,10\nBob,20\nCy,70\nMean,33\nTotal,100", *TOTAL, "100"),
        ("Rating,Amount\nGood,10\nPoor,20\nAverage,70", *TOTAL, "100"),
        (
            "Bill,Amount,Paid\nA,10,Yes\nB,20,No\nC,70,No",
            "How many bills are unpaid?",
            COUNT | {"Paid": "Paid is No"},
            "2",
        ),
        ("Guest,Amount\nAnn,\nBob,20\nCy,\nDi,15\nEd,10", "How many guests are there?", COUNT, "5"),
    ],
)
def test_amounts_and_totals_as_people_write_them(serve, table, question, form, result):
    assert ask(serve({"orders.csv": table}), question, **form).text.partition("\n")[0].split(", ")[0] == result


@pytest.mark.parametrize(
    "question",
    [
        "How many have no email?",
        "How many have a negative amount?",
        "How many of the top 3 are over 100?",
        "How many units has the largest order for each date?",
    ],
)
def test_a_condition_that_the_form_has_no_place_for_is_not_passed_over(serve, question):
    answer = ask(serve({"orders.csv": PARCELS}), question, **COUNT)
    assert answer.explanation.kind != "computed" and any("Nothing was computed" in each for each in answer.warnings)


BUYERS = "Buyer,Amount\nAcme,500\nAcme,2500\nBolt,1200\nBolt,1900\nBolt,90"
STAFF = "Name,Year,Pay\nAnn,1990,1800\nBob,2001,2200\nCy,1995,2500"
BETWEEN = {"1000": "Amount is at least 1000", "2000": "Amount is at most 2000"}
EITHER = {"which": "Buyer", "of": "Amount", "acme": "Buyer is Acme", "bolt": "Buyer is Bolt"}


@pytest.mark.parametrize(
    ("table", "question", "form", "result"),
    [
        (PARCELS, "How many are between 1000 and 2000?", COUNT | BETWEEN, "1"),
        (PARCELS, "How many have an amount of 1200 or more?", COUNT | {"1200": "Amount is at least 1200"}, "2"),
        (PARCELS, "How many have an amount over 1999?", COUNT | {"1999": "Amount is over 1999"}, "1"),
        (STAFF, "How many have a year over 2000?", COUNT | {"2000": "Year is over 2000"}, "1"),
        (PARCELS, "How many have no more than 3 units?", COUNT | {"3": "Units is at most 3"}, "4"),
        (PARCELS, "What is the total no. of units?", {"find": "total", "of": "Units"}, "11"),
        (SPENT, "How much did I spend?", {"find": "how much", "of": "Amount"}, "-1,284.5"),
        (SPENT, "How many expenses were over 50?", COUNT | {"50": "Amount is over 50"}, "2"),
        (BUYERS, "Who has the highest average, Acme or Bolt?", EITHER | {"find": "highest average"}, "Acme: 1,500"),
        (BUYERS, "Who has the higher average, Acme or Bolt?", EITHER | {"find": "higher average"}, "Acme: 1,500"),
    ],
)
def test_ranges_spending_and_compared_averages(serve, table, question, form, result):
    assert ask(serve({"orders.csv": table}), question, **form).text.partition("\n")[0] == result


@pytest.mark.parametrize(
    ("table", "question", "slots"),
    [
        (PARCELS, "How many in the last 3 months?", {"3": "Units is 3"}),
        (PARCELS, "How many have an above average amount?", {}),
        (STAFF, "How many are from the 1990s?", {"1990s": "Year is 1990s"}),
        ("Day,Hours\nMon,7:30\nTue,8:15\nWed,6:00", "How many have more than 8 hours?", {"8": "Hours is over 8"}),
        ("Item,Weight\nTea,500 g\nRice,2 kg", "How many have a weight over 1 kg?", {"1": "Weight is over 1"}),
    ],
)
def test_a_number_that_cannot_be_compared_with_the_cells_is_not(serve, table, question, slots):
    answer = ask(serve({"orders.csv": table}), question, **COUNT, **slots)
    assert answer.explanation.kind != "computed" and any("Nothing was computed" in each for each in answer.warnings)


@pytest.mark.parametrize(
    "condition", ["on Mondays", "on weekends", "in the first half", "with an amount over $20 million"]
)
def test_nor_is_a_day_a_half_or_a_bound_on_another_scale(condition):
    question, rows = f"How many {condition}?", Rows()
    rows.add([Line({"Date": f"2024-0{n}-01", "Amount": f"{9 * n}"}, 0) for n in range(1, 5)])
    assert any(each.matters and not each.conditions for each in mentions(question, rows, "orders"))
