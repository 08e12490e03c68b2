"""Has SQLite run a query on every row of a table, and says in words what was computed."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from ragserve.computing.conditions import as_sql, as_words
from ragserve.computing.queries import LOOK_UP, TableQuery
from ragserve.computing.rows import Column, Rows
from ragserve.computing.values import written

MOST_CITED_ROWS = 50
_CURRENCY = re.compile(r"(?i)\b(?:currency|ccy|währung|devise|moneda)\b")
_MOST_SHOWN, _CELL_CHARS = 20, 200


@dataclass(frozen=True)
class Result:
    """`how` says what was computed. `ids` are the first of the rows that it came from, of which there are `count`."""

    text: str
    how: str
    ids: Sequence[int]
    count: int
    warnings: Sequence[str] = ()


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
    if (unit := _unit(rows, query)) is None:
        return None
    if query.make in (LOOK_UP, "rows", "next", "previous"):
        how, text = _pick_rows(rows, query)
    else:
        how, text = _aggregate(rows, query, unit)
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


def _unit(rows: Rows, query: TableQuery) -> str | None:
    """That of the chosen amounts, or None if they have several: dollars and euros have no sum and no order."""

    def cells(column: Column) -> Iterator[str]:
        return (cell for (cell,) in rows.db.execute(f"SELECT DISTINCT {column.cell} FROM chosen JOIN rows USING (id)"))

    if not query.of or query.of.kind != "number" or query.make == "count different":
        return ""
    units = {amount.unit for cell in cells(query.of) if (amount := query.of.notation.amount(cell))}
    for column in rows.of_kind("text"):
        units.update(cells(column) if _CURRENCY.search(column.name) and column != query.per and not any(units) else ())
    return None if len({each.lower().removesuffix("s") for each in units if each}) > 1 else max(units, default="")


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


def _aggregate(rows: Rows, query: TableQuery, unit: str) -> tuple[str, str]:
    make = query.make
    how = f"{make} of {query.of.name}" if query.of else "count of rows"
    if make == "difference":
        [(groups, count)] = rows.all("SELECT count(DISTINCT key), count(*) FROM chosen")
        sums = f"SELECT total(value) AS each FROM chosen GROUP BY {'key' if groups == 2 else 'id'}"
        [(most, least)] = rows.all(f"SELECT max(each), min(each) FROM ({sums})")
        is_sound = 2 in (groups, count) or (count > 2 and not query.per)
        shown = f"{written(most - least, unit)} ({written(most, unit)} less {written(least, unit)})"
        return how if 2 in (groups, count) else f"highest less lowest {query.of and query.of.name}", shown * is_sound
    function = {"count": "count(*)", "sum": "total(value)", "average": "avg(value)"}.get(make)
    if not query.per:
        return how, written(rows.all(f"SELECT {function or 'count(DISTINCT lower(value))'} FROM chosen")[0][0], unit)
    groups = f"SELECT key, round({function}, 9) AS each FROM chosen WHERE trim(key, '-–— ') != '' GROUP BY lower(key)"
    if query.end:
        extreme = f"SELECT {'max' if query.end == 'highest' else 'min'}(each) FROM ({groups})"
        rows.db.execute(
            f"DELETE FROM chosen WHERE lower(key) NOT IN (SELECT lower(key) FROM ({groups}) WHERE each = ({extreme}))"
        )
    top = rows.all(f"{groups} ORDER BY each DESC LIMIT {_MOST_SHOWN}")
    if make == "count" and top and top[0][1] == 1 and query.end == "highest":
        return how, ""  # Nothing occurs twice, so a count is not what was meant.
    lines = [f"{key[:_CELL_CHARS]}: {written(each, unit)}" for key, each in top]
    how = f"{query.end or ''} {how} per {query.per.name}".strip()
    return how, _listed(lines, rows.all(f"SELECT count(*) FROM ({groups})")[0][0])


def _listed(lines: Sequence[str], count: int) -> str:
    more = [f"and {count - len(lines):,} more"] * (count > len(lines))
    return lines[0] if count == 1 else "\n".join(f"- {line}" for line in [*lines, *more])


def _rows(count: int) -> str:
    return f"{count:,} row{'s' * (count != 1)}"
