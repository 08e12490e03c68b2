"""The query that the model fills in for a table, under a grammar of its real columns and values."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Literal

from ragserve.computing.conditions import Condition, Mention
from ragserve.computing.forms import Form, Json, by_example, known, one_of, record
from ragserve.computing.rows import Column, Rows
from ragserve.index.words import Stems, content_stems, stems, words

_EXAMPLE_CHARS = 24
LOOK_UP = "look up"


Make = Literal["look up", "rows", "count", "count different", "sum", "average", "difference", "next", "previous"]
End = Literal["highest", "lowest", None]


@dataclass(frozen=True)
class TableQuery:
    """What to `make` of a column, perhaps `per` the values of another, and which `end` of the results is wanted."""

    make: Make
    end: End = None
    of: Column | None = None
    per: Column | None = None
    conditions: Sequence[Condition] = ()


@dataclass(frozen=True)
class _Find:
    """One thing that the model may ask for, and the slots for columns that it then fills in."""

    make: Make
    end: End = None
    slots: tuple[str, ...] = ()


# A small model copies the question's own word more surely than it picks an operator, so many words mean the same.
_FINDS = {
    word: find
    for words, find in {
        LOOK_UP: _Find("look up"),
        "which ones": _Find("rows"),
        "how many, how much, number of, total, combined": _Find("sum", slots=("of",)),
        "how many times, number of times, how often": _Find("count"),
        "how many different": _Find("count different", slots=("which",)),
        "for each, each, per, by": _Find("sum", slots=("which", "of")),
        "average": _Find("average", slots=("of",)),
        "average for each": _Find("average", slots=("which", "of")),
        "difference, how many more": _Find("difference", slots=("of",)),
        "most, more, highest, top, largest, longest": _Find("rows", "highest", ("which", "of")),
        "least, less, fewest, lowest, smallest, shortest": _Find("rows", "lowest", ("which", "of")),
        "latest, newest, most recent": _Find("rows", "highest", ("by",)),
        "earliest, soonest": _Find("rows", "lowest", ("by",)),
        "highest total, most in total": _Find("sum", "highest", ("which", "of")),
        "lowest total, least in total": _Find("sum", "lowest", ("which", "of")),
        "highest average, higher average": _Find("average", "highest", ("which", "of")),
        "lowest average, lower average": _Find("average", "lowest", ("which", "of")),
        "first": _Find("rows", "lowest"),
        "last": _Find("rows", "highest"),
        "after, next, below": _Find("next"),
        "before, previous, above": _Find("previous"),
    }.items()
    for word in words.split(", ")
}
_JOINT = ("highest total", "lowest total", "highest average", "lowest average", "average for each")
_PERIODS = stems("year season date")
_SPENDING, _EARNING = stems("spend spent expense expensive cost purchase"), stems("income earn net profit")
_PLAIN = (LOOK_UP, "which ones")
_ROWS = "rows"  # In place of a column: they are counted.
_INSTRUCTIONS = "Turn each question about a table into a query in JSON."
_ORDERS = "Columns: Order (1041), Date (3 May 2021), Customer (Acme), City (Oslo), Units (12), Price ($80)"
_GAMES = "Columns: Round (1), Opponent (Leeds), Venue (Home), Result (Won), Goals (2), Crowd (9,120)"
_EXAMPLES: Sequence[tuple[str, Json]] = [
    (f"{_ORDERS}\nQuestion: How many orders went to Lima?", {"find": "how many", "of": _ROWS, "lima": "City is Lima"}),
    ("Question: Which order had the most units?", {"find": "most", "which": "Order", "of": "Units"}),
    ("Question: What was the price of order 1050?", {"find": LOOK_UP, "1050": "Order is 1050"}),
    (
        "Question: How many units did Acme buy after 2020?",
        {"find": "how many", "of": "Units", "acme": "Customer is Acme", "2020": "Date is after 2020"},
    ),
    ("Question: Who is listed first?", {"find": "first"}),
    (
        "Question: Which customer spent the most in total?",
        {"find": "most in total", "which": "Customer", "of": "Price"},
    ),
    ("Question: Which orders cost more than 500?", {"find": "which ones", "500": "Price is over 500"}),
    ("Question: What is the total price for each city?", {"find": "for each", "which": "City", "of": "Price"}),
    (f"{_GAMES}\nQuestion: Who did they play after Hull?", {"find": "after", "hull": "Opponent is Hull"}),
    ("Question: Which opponent did they meet the most?", {"find": "most", "which": "Opponent", "of": _ROWS}),
    ("Question: What is the total number of games?", {"find": "total", "of": _ROWS}),
    (
        "Question: What is the difference in goals between York and Derby?",
        {"find": "difference", "of": "Goals", "york": "Opponent is York", "derby": "Opponent is Derby"},
    ),
    ("Question: Which games were not at home?", {"find": "which ones", "home": "Venue is not Home"}),
    ("Question: Where was their last game?", {"find": "last"}),
]


def query_form(question: str, rows: Rows, label: str, mentions: Sequence[Mention]) -> Form[TableQuery | None]:
    """Each mention has a slot of its own, so that none is overlooked. None is read if the form does not fit.

    `label` names the table, and so says what its rows are.
    """
    slots = {each.text: each for each in mentions if each.text not in ("find", "which", "of", "by")}
    held = finds_in(question)
    is_best_of_each = held & {"each", "for each"} and any(_FINDS[word].end for word in held)  # No query says that.
    if is_best_of_each or any(each.matters and not each.conditions for each in slots.values()):
        return known(None)
    where = {text: one_of(*map(str, each.conditions), *[None] * (not each.matters)) for text, each in slots.items()}
    shapes, asked = [], stems(question)
    for find, named in groupby(_offered(question, mentions), _FINDS.__getitem__):
        columns = {slot: _names_for(slot, find, rows, label, question) for slot in find.slots}
        if all(columns.values()):
            shapes.append(record({"find": one_of(*named), **{s: one_of(*own) for s, own in columns.items()}, **where}))

    def read(reply: Json | None) -> TableQuery | None:
        if reply is None:
            return None
        conditions = [c for text, each in slots.items() for c in each.conditions if str(c) == reply[text]]
        find, (of, which) = _FINDS[reply["find"]], (rows.columns.get(reply.get(key, "")) for key in ("of", "which"))
        of = of or rows.columns.get(reply.get("by", ""))
        is_spent = asked & _SPENDING and not asked & _EARNING and find.make in ("rows", "sum", "average", "count")
        amounts = [of] if of else rows.of_kind("number")
        if is_spent and (paid := next((c for c in amounts if _is_mostly_negative(c, rows)), None)):  # As at a bank.
            find = replace(find, end="lowest" if find.end == "highest" else "highest") if find.end and of else find
            conditions = [_by_size(each) if each.column == paid else each for each in conditions]
            conditions.append(Condition(paid, "is under", "0", f"{paid.value} < ?", (0,)))
        matched = [each.column for each in conditions if each.is_match]
        compared = next((each for each in conditions if each.is_match and matched.count(each.column) > 1), None)
        which = which and _by_period(which, 4 if "year" in asked else 7 if "month" in asked else 10)
        if find.make == "count different":
            return TableQuery(find.make, None, which, None, conditions)
        if compared and (find.make == "difference" or (find.end and of and not of.is_time)):
            per = _by_period(compared.column, len(str(compared.parameters[0])))
            return TableQuery("sum" if find.make == "rows" else find.make, find.end, of, per, conditions)
        is_bound = reply["find"] in ("how many", "number of") and of in [each.column for each in conditions]
        if find == _Find("rows") and not conditions:  # All the rows answer nothing.
            return None
        if "of" in find.slots and (of is None or is_bound or (find.make == "sum" and of in matched)):
            counted = next((c for c in _counted(question, rows) if c.kind == "text" and not which), None)
            return TableQuery("count different" if counted else "count", find.end, counted, which, conditions)
        if find.end and not find.slots:  # The first and the last.
            of = next(filter(rows.runs_backwards, rows.of_kind("date")), None)
        is_grouped = find.make != "rows" or bool(of and which and which.name not in rows.columns and not of.is_time)
        make = "sum" if find.make == "rows" and is_grouped else find.make
        return TableQuery(make, find.end, of, which if is_grouped else None, conditions)

    shown = (f"{name} ({next(rows.cells(column, 1), '')[:_EXAMPLE_CHARS]})" for name, column in rows.columns.items())
    messages = by_example(_INSTRUCTIONS, _EXAMPLES, f"Columns: {', '.join(shown)}\nQuestion: {question}")
    return Form(messages, {"anyOf": shapes}, read)


def _by_size(bound: Condition) -> Condition:
    """An expense of -800 is over 100."""
    is_unsigned = bound.sql.startswith(bound.column.value) and "-" not in bound.shown
    return replace(bound, shown=f"{bound.shown} in size", sql=f"-{bound.sql}") if is_unsigned else bound


def _is_mostly_negative(column: Column, rows: Rows) -> bool:
    return column.kind == "number" and bool(rows.all(f"SELECT avg({column.value} < 0) > 0.5 FROM rows")[0][0])


def finds_in(question: str) -> set[str]:
    """The words for a computation that it has, but not those that are only part of a longer one."""
    said = f" {' '.join(words(question))} "
    held = {word for word in _FINDS if f" {word} " in said}
    return {word for word in held if not any(f" {word} " in f" {other} " for other in held - {word})}


def _offered(question: str, mentions: Sequence[Mention]) -> list[str]:
    """If the question has such words, the choice is among those, what two of them make, and a plain look.

    What comes "after Hull" is another row than Hull's, so there a plain look is no choice.
    """
    held, said = finds_in(question), " ".join(words(question))
    finds = [_FINDS[word] for word in held]
    makes, ends = {"sum", *(each.make for each in finds)}, {each.end for each in finds if "which" in each.slots}
    cells = [each.text for each in mentions if {own.column.kind for own in each.conditions} == {"text"}]
    is_beside = any(f"{w} {cell}" in said for w in held if _FINDS[w].make in ("next", "previous") for cell in cells)
    allowed = held if is_beside else held.union(_PLAIN)
    return [
        word
        for word, find in _FINDS.items()
        if word in allowed or not held or (word in _JOINT and find.make in makes and find.end in ends)
    ]


def _names_for(slot: str, find: _Find, rows: Rows, label: str, question: str) -> list[str]:
    """Of the amounts, those that the question names. If it names none but counts a column or the table, rows."""
    columns, asked = list(rows.columns.values()), content_stems(question)
    amounts = [column for column in rows.of_kind("number") if not (column.counts_rows or column.is_time)]
    times, named = [c for c in columns if c.is_time], [c for c in amounts if content_stems(c.name) & asked]
    if slot != "of":
        return [column.name for column in (columns if slot == "which" else times)]
    if find.make != "rows":  # A rent of 1950 is no year.
        named += [c for c in rows.of_kind("number") if c.is_time and content_stems(c.name) & asked - _PERIODS]
    is_count = find.make == "sum" and bool(_counted(question, rows) or _nouns(question) & stems(label))
    chosen = named or amounts * (not is_count) + times * (find.make == "rows")
    return [column.name for column in chosen] + [_ROWS] * (find.make in ("rows", "sum"))


def _nouns(question: str) -> Stems:
    """What it asks how many there are of."""
    return stems(" ".join(re.findall(r"(?i)(?:how many|number of) (?:total )?(\w+)", question)))


def _counted(question: str, rows: Rows) -> list[Column]:
    """The columns that have those nouns as their whole name."""
    nouns = _nouns(question)
    return [column for column in rows.columns.values() if nouns and nouns == content_stems(column.name)]


def _by_period(column: Column, chars: int) -> Column:
    """Dates by so many characters of YYYY-MM-DD."""
    period = {4: "year", 7: "month"}.get(chars) if column.kind == "date" else None
    return Column(f"{period} of {column.name}", f"substr({column.value}, 1, {chars})") if period else column
