import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ragserve.computing.fields import Field, Quote, value_form
from ragserve.computing.values import Amount, Notation, in_digits, written


@pytest.mark.parametrize(
    ("cell", "value", "unit"),
    [
        ("$1,234.50", 1234.5, "$"),
        ("1.234,56 €", 1234.56, "€"),
        ("1 234 567", 1_234_567, ""),
        ("CHF 1'250.00", 1250, "CHF"),
        ("12,34,567", 1_234_567, ""),
        ("(300)", -300, ""),
        ("$(1,200)", -1200, "$"),
        ("−£7", -7, "£"),
        ("45.10-", -45.1, ""),
        ("12.5%", 12.5, "%"),
        ("$2.5m", 2_500_000, "$"),
        ("$1.2B", 1_200_000_000, "$"),
        ("200 m", 200, "m"),
        ("3 million", 3_000_000, ""),
        ("5 kg", 5, "kg"),
        ("14th (heats)", 14, ""),
        ("1.5E+3", 1500, ""),
        ("0,125", 0.125, ""),
        ("3:41.5", 221.5, ":"),
    ],
)
def test_an_amount_is_read_as_it_was_typed(cell, value, unit):
    assert Notation().amount(cell) == Amount(value, unit)


@pytest.mark.parametrize(
    "cell", ["", "n/a", "SD60", "1.2.3", "3–1", "2024-03-05", "12 Main Street", "+44 20 7946 0000"]
)
def test_other_cells_are_no_amounts(cell):
    assert Notation().amount(cell) is None


def test_the_cells_that_can_be_read_in_one_way_decide_for_the_others():
    assert Notation.of(["1.234", "7,5"]).amount("1.234").value == 1234
    assert Notation.of(["1.234", "7.5"]).amount("1.234").value == 1.234
    assert Notation.of(["1.234"], Notation.of(["7,50"])).amount("1.234").value == 1234
    assert Notation.of(["03/04/2024", "25/04/2024"]).date("03/04/2024") == "2024-04-03"
    assert Notation.of(["03/04/2024", "04/25/2024"]).date("03/04/2024") == "2024-03-04"
    assert Notation.of(["03.04.2024"]).date("03.04.2024") == "2024-04-03"
    assert Notation.of(["03/04/2024"]).is_day_first is None


@pytest.mark.parametrize(
    ("text", "date"),
    [
        ("2024-03-04T10:00", "2024-03-04"),
        ("Tue, 5 Mar 2024", "2024-03-05"),
        ("this 5th day of March, 2024", "2024-03-05"),
        ("March 5, 2024", "2024-03-05"),
        ("March 2024", "2024-03-??"),
        ("in March", "????-03-??"),
        ("31/02/2024", None),
        ("Marching", None),
    ],
)
def test_a_date_has_only_the_parts_that_were_given(text, date):
    assert Notation(is_day_first=True).date(text) == date


def test_numbers_are_found_in_running_text():
    text = in_digits("For twenty-four months, clause 4 caps it at $1.5 million, or 10k.")
    assert [number for _, number in Notation().numbers_in(text)] == [24, 4, 1_500_000, 10_000]


@settings(derandomize=True, max_examples=200)
@given(st.integers(-(10**11), 10**11), st.sampled_from(["", "$", "%", "kg"]))
def test_what_is_written_reads_back(cents, unit):
    assert Notation().amount(written(cents / 100, unit)) == Amount(cents / 100, unit)


def test_hours_are_written_with_as_many_parts_as_they_were_read():
    amounts = [Notation().amount(cell) for cell in ("7:30", "8:00", "45:00")]
    assert written(sum(each.value for each in amounts), amounts[0].unit) == "60:30"


@pytest.mark.parametrize(
    ("spec", "sentence", "reply", "value"),
    [
        ("n:integer=How many days of notice?", "Notice is three (3) months.", 90, 90),
        ("n:integer=How many days of notice?", "Notice is one month.", 1, 30),
        ("n:integer=How many months does it run?", "It runs for two (2) calendar years.", 24, 24),
        ("n:number=What is the fee for the first 12 months?", "The fee is $500.", 500, 500),
        ("d:date=When was it signed?", "Signed this fifth day of March, 2024.", "2024-03-05", "2024-03-05"),
    ],
)
def test_a_value_that_a_sentence_states_in_other_terms_is_kept(spec, sentence, reply, value):
    assert value_form(Field.parse(spec), sentence, [Quote(0, sentence)]).read({"answer": reply})[0] == value
