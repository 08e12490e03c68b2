"""The query that the model fills in for a table, under a grammar of its real columns and values, and its result."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import Literal

from ragserve.computing.conditions import Condition, Mention, as_sql, as_words
from ragserve.computing.forms import Form, Json, by_example, known, one_of, record
from ragserve.computing.rows import Column, Rows
from ragserve.computing.values import written
from ragserve.index.words import content_stems, stems, words

MOST_CITED_ROWS = 50
_MOST_SHOWN, _EXAMPLE_CHARS, _CELL_CHARS = 20, 24, 200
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
        "for each": _Find("sum", slots=("which", "of")),
        "average": _Find("average", slots=("of",)),
        "average for each": _Find("average", slots=("which", "of")),
        "difference, how many more": _Find("difference", slots=("of",)),
        "most, more, highest, top, largest, longest": _Find("rows", "highest", ("which", "of")),
        "least, less, fewest, lowest, smallest, shortest": _Find("rows", "lowest", ("which", "of")),
        "latest, newest, most recent": _Find("rows", "highest", ("by",)),
        "earliest, oldest, soonest": _Find("rows", "lowest", ("by",)),
        "highest total, most in total": _Find("sum", "highest", ("which", "of")),
        "lowest total, least in total": _Find("sum", "lowest", ("which", "of")),
        "first": _Find("rows", "lowest"),
        "last": _Find("rows", "highest"),
        "after, next, below": _Find("next"),
        "before, previous, above": _Find("previous"),
    }.items()
    for word in words.split(", ")
}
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


@dataclass(frozen=True)
class Result:
    """`how` says what was computed. `ids` are the first of the rows that it came from, of which there are `count`."""

    text: str
    how: str
    ids: Sequence[int]
    count: int
    warnings: Sequence[str] = field(default=())


def query_form(question: str, rows: Rows, mentions: Sequence[Mention]) -> Form[TableQuery | None]:
    """Each mention has a slot of its own, so that none is overlooked. None is read if the form does not fit."""
    slots = {each.text: each for each in mentions if each.text not in ("find", "which", "of", "by")}
    if any(each.matters and not each.conditions for each in slots.values()):
        return known(None)
    where = {text: one_of(*map(str, each.conditions), *[None] * (not each.matters)) for text, each in slots.items()}
    shapes = []
    for find, named in groupby(_offered(question), _FINDS.__getitem__):
        columns = {slot: _names_for(slot, find, rows, question) for slot in find.slots}
        if all(columns.values()):
            shapes.append(record({"find": one_of(*named), **{s: one_of(*own) for s, own in columns.items()}, **where}))

    def read(reply: Json | None) -> TableQuery | None:
        if reply is None:
            return None
        conditions = [c for text, each in slots.items() for c in each.conditions if str(c) == reply[text]]
        find, (of, which) = _FINDS[reply["find"]], (rows.columns.get(reply.get(key, "")) for key in ("of", "which"))
        of = of or rows.columns.get(reply.get("by", ""))
        if find.make == "count different":
            return TableQuery(find.make, None, which, None, conditions)
        matched = [each.column for each in conditions if each.is_match]
        compared = next((column for column in matched if matched.count(column) > 1), None)
        if compared and (find.make == "difference" or (find.end and of and not of.is_time)):
            return TableQuery("sum" if find.end else find.make, find.end, of, compared, conditions)
        if "of" in find.slots and (of is None or (find.make == "sum" and of in matched)):
            return TableQuery("count", find.end, None, which, conditions)
        return TableQuery(find.make, find.end, of, None if find.make == "rows" else which, conditions)

    shown = (f"{name} ({next(rows.cells(column, 1), '')[:_EXAMPLE_CHARS]})" for name, column in rows.columns.items())
    messages = by_example(_INSTRUCTIONS, _EXAMPLES, f"Columns: {', '.join(shown)}\nQuestion: {question}")
    return Form(messages, {"anyOf": shapes}, read)


def finds_in(question: str) -> set[str]:
    """The words for a computation that it has, but not those that are only part of a longer one."""
    said = f" {' '.join(words(question))} "
    held = {word for word in _FINDS if f" {word} " in said}
    return {word for word in held if not any(f"{word} " in other for other in held)}


def _offered(question: str) -> list[str]:
    """If the question has such words, the choice is among those, their totals, and a plain look."""
    held = finds_in(question)
    ends = {_FINDS[word].end for word in held if "of" in _FINDS[word].slots} - {None}
    return [
        word
        for word, find in _FINDS.items()
        if word in held or word in _PLAIN or not held or (find.make == "sum" and find.end in ends)
    ]


def _names_for(slot: str, find: _Find, rows: Rows, question: str) -> list[str]:
    """Of the amounts, those that the question names. If it names none but asks how many of a column, rows."""
    columns, asked = list(rows.columns.values()), content_stems(question)
    amounts = [column for column in rows.of_kind("number") if not (column.counts_rows or column.is_time)]
    times, named = [c for c in columns if c.is_time], [c for c in amounts if content_stems(c.name) & asked]
    if slot != "of":
        return [column.name for column in (columns if slot == "which" else times or amounts)]
    counted = stems(" ".join(re.findall(r"(?i)(?:how many|number of) (\w+)", question)))
    is_count = find.make == "sum" and any(counted & stems(column.name) for column in columns)
    chosen = named or amounts * (not is_count) + times * (find.make == "rows")
    return [column.name for column in chosen] + [_ROWS] * (find.make in ("rows", "sum"))


def compute(rows: Rows, query: TableQuery) -> Result | None:
    """None if the query makes no sense of these rows. Rows of totals take no part."""
    chosen, parameters = as_sql(query.conditions)
    rows.db.execute("DROP TABLE IF EXISTS chosen")
    value, key = query.of.value if query.of else "id", query.per.cell if query.per else "''"
    select = f"SELECT id, is_total, {value} AS value, {key} AS key FROM rows WHERE {chosen}"
    rows.db.execute(f"CREATE TABLE chosen AS {select}", parameters)
    totals = rows.db.execute("DELETE FROM chosen WHERE is_total").rowcount
    blanks = rows.db.execute("DELETE FROM chosen WHERE value IS NULL").rowcount
    [(count,)] = rows.all("SELECT count(*) FROM chosen")
    # In accounts, lines that share a word, as "Revenue" and "Cost of revenue" do, are no group to add up.
    is_loose = rows.has_subtotals and any(each.relation == "has" for each in query.conditions)
    is_loose |= query.make in ("next", "previous") and not query.conditions
    if (not count and (totals or blanks or query.make != "count")) or (is_loose and query.make != LOOK_UP):
        return None
    if query.make in (LOOK_UP, "rows", "next", "previous"):
        how, text = _pick_rows(rows, query)
    else:
        how, text = _aggregate(rows, query)
    if not text:
        return None
    left_out = [f"{_rows(totals)} of totals"] * bool(totals) + [f"{_rows(blanks)} without a value"] * bool(blanks)
    how += f" where {as_words(query.conditions)}" * bool(query.conditions) + f": {_rows(count)}"
    how += f", leaving out {' and '.join(left_out)}" * bool(left_out)
    ids = [each for (each,) in rows.all("SELECT id FROM chosen ORDER BY id LIMIT ?", (MOST_CITED_ROWS,))]
    used = {query.of, *(each.column for each in query.conditions)}
    warnings = [
        f"No date under {column.name} shows whether the day or the month comes first, and the month was taken"
        for column in rows.of_kind("date")
        if column in used
        and column.notation.is_day_first is None
        and next(rows.cells(column))[1:3].strip("0123456789") in ("/", "-")
    ]
    return Result(text, how, ids, count, warnings)


def _pick_rows(rows: Rows, query: TableQuery) -> tuple[str, str]:
    """Leaves in `chosen` only the rows that answer, and shows them."""
    how = "rows"
    if query.end:
        extreme = "max" if query.end == "highest" else "min"
        rows.db.execute(f"DELETE FROM chosen WHERE value != (SELECT {extreme}(value) FROM chosen)")
        how = f"{query.end} {query.of.name}" if query.of else f"{'last' if extreme == 'max' else 'first'} row"
    elif query.make in ("next", "previous"):
        edge, how = (
            ("max(id) + 1", "row after the last") if query.make == "next" else ("min(id) - 1", "row before the first")
        )
        [(beside,)] = rows.all(f"SELECT {edge} FROM chosen")
        rows.db.execute("DELETE FROM chosen")
        rows.db.execute("INSERT INTO chosen (id) SELECT id FROM rows WHERE id = ? AND NOT is_total", (beside,))
    cells = ", ".join(column.cell for column in rows.columns.values())
    lines = [
        ", ".join(f"{name}: {cell[:_CELL_CHARS]}" for name, cell in zip(rows.columns, row, strict=True) if cell)
        for row in rows.all(f"SELECT {cells} FROM chosen JOIN rows USING (id) ORDER BY id LIMIT {_MOST_SHOWN}")
    ]
    return how, _listed(lines, rows.all("SELECT count(*) FROM chosen")[0][0])


def _aggregate(rows: Rows, query: TableQuery) -> tuple[str, str]:
    make, unit = query.make, ""
    how = f"{make} of {query.of.name}" if query.of else "count of rows"
    if query.of and query.of.kind == "number" and make != "count different":
        cells = rows.db.execute(f"SELECT DISTINCT {query.of.cell} FROM chosen JOIN rows USING (id)")
        units = {amount.unit for (cell,) in cells if (amount := query.of.notation.amount(cell))} - {""}
        if len({each.lower().removesuffix("s") for each in units}) > 1:  # Dollars and euros have no sum.
            return how, ""
        unit = max(units, default="")
    if make == "difference":
        [(groups, count)] = rows.all("SELECT count(DISTINCT key), count(*) FROM chosen")
        sums = f"SELECT total(value) AS each FROM chosen GROUP BY {'key' if groups == 2 else 'id'}"
        [(most, least)] = rows.all(f"SELECT max(each), min(each) FROM ({sums})")
        shown = f"{written(most - least, unit)} ({written(most, unit)} less {written(least, unit)})"
        return how if 2 in (groups, count) else f"highest less lowest {query.of and query.of.name}", shown * (count > 1)
    function = {"count": "count(*)", "sum": "total(value)", "average": "avg(value)"}.get(make)
    if not query.per:
        return how, written(rows.all(f"SELECT {function or 'count(DISTINCT lower(value))'} FROM chosen")[0][0], unit)
    groups = f"SELECT key, round({function}, 9) AS each FROM chosen WHERE key != '' GROUP BY lower(key)"
    if query.end:
        extreme = f"SELECT {'max' if query.end == 'highest' else 'min'}(each) FROM ({groups})"
        rows.db.execute(
            f"DELETE FROM chosen WHERE lower(key) NOT IN (SELECT lower(key) FROM ({groups}) WHERE each = ({extreme}))"
        )
    top = rows.all(f"{groups} ORDER BY each DESC LIMIT {_MOST_SHOWN}")
    lines = [f"{key[:_CELL_CHARS]}: {written(each, unit)}" for key, each in top]
    how = f"{query.end or ''} {how} per {query.per.name}".strip()
    return how, _listed(lines, rows.all(f"SELECT count(*) FROM ({groups})")[0][0])


def _listed(lines: Sequence[str], count: int) -> str:
    more = [f"and {count - len(lines):,} more"] * (count > len(lines))
    return lines[0] if count == 1 else "\n".join(f"- {line}" for line in [*lines, *more])


def _rows(count: int) -> str:
    return f"{count:,} row{'s' * (count != 1)}"
