"""Finds what a question mentions of a table's values, and the conditions that each mention could stand for."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from difflib import SequenceMatcher

from ragserve.computing.rows import Column, Rows
from ragserve.computing.values import MONTHS, UNKNOWN, Notation, in_digits
from ragserve.index.words import FUNCTION_WORDS, NEGATION, content_stems, fold, stem, stems, words

_MOST_MENTIONS, _MOST_WORDS, _FEW_VALUES, _MOST_SPELLINGS = 6, 80, 6, 50
_OF_NUMBERS = {"is": "=", "is over": ">", "is under": "<", "is at least": ">=", "is at most": "<=", "is not": "!="}
_OF_DATES = {"is": "=", "is before": "<", "is after": ">", "is at least": ">=", "is at most": "<=", "is not": "!="}
_OF_YEARS = _OF_NUMBERS | _OF_DATES
_YEARS, _NO = range(1000, 2200), ("no", "n", "false")
_BOUNDS = {  # Left to itself, a small model reads "longer than 2" as "is 2" whenever a cell holds 2.
    "is over": r"(?:more|greater|longer|higher|larger|bigger) than|over|above",
    "is under": r"(?:less|fewer|shorter|lower|smaller) than|under|below",
    "is at least": "at least",
    "is at most": "at most",
    "is after": "after",
    "is before": "before",
}
# A small model would otherwise often take the opposite of what was asked.
EXCLUSION = re.compile(
    rf"(?i){NEGATION}|\b(?:non|except|excluding|other than|besides|apart|outside|außer|sauf|sin|excepto)\b|[不没非除]"
)
_RANK = r"(?i)\b(?:top|bottom|first|last|past|next) {0}\b|\b{0}[ -](?:\w+est|most)\b"  # A number there is no cell's.
# To pass over these would answer another question, and the form has no place for them.
_UNUSABLE = re.compile(
    rf"(?i)\b(?:(?:this|last|next|past) (?:week|month|quarter|year)|today|yesterday|quarter|q[1-4]|percent(?:age)?|"
    rf"negative|positive|missing|blank|empty|(?:no|without)(?! ,|\.| of\b| \w+ than)|"
    rf"(?:above|below|than|difference in)[ -](?:the )?average|(?:first|second) half|weekends?|"
    rf"(?:mon|tues|wednes|thurs|fri|satur|sun)days?|"
    rf"share|ratio|median|growth|{'|'.join(name for name in MONTHS if len(name) > 3)})\b"
)


@dataclass(frozen=True)
class Condition:
    """`sql` is made here alone. What comes from a question or a cell is among its `parameters`."""

    column: Column
    relation: str
    shown: str
    sql: str
    parameters: tuple[object, ...]

    def __str__(self) -> str:
        return f"{self.column.name} {self.relation} {self.shown}"

    @property
    def is_match(self) -> bool:
        """Several such on one column are alternatives."""
        return self.relation in ("is", "has")


@dataclass(frozen=True)
class Mention:
    """An answer that passes over one that `matters` would be to another question."""

    text: str
    conditions: Sequence[Condition]
    matters: bool


def mentions(question: str, rows: Rows, label: str, earlier: str = "") -> list[Mention]:
    """`label` names the table. Its words and those of the header describe every row, so they need choose none.

    Those of an `earlier` question hold for the columns of which this one says nothing.
    """
    rows.db.create_function("roots", 1, lambda cell: f" {' '.join(map(_root, words(cell)))} ")
    everywhere = stems(" ".join([label, "total", *rows.columns]))
    found = list(_of_dates(question, rows, everywhere))
    found += _of_words(question, _without(question, found), rows, everywhere)
    found += _of_numbers(_without(question, found), rows, everywhere)
    unusable = (each for each in _UNUSABLE.findall(_without(question, found)) if not stems(each) & everywhere)
    found = [each for each in found if not _is_in_a_name(each, question, rows)]
    found += [Mention(each, (), matters=True) for each in unusable]
    used = {each.column for mention in found for each in mention.conditions}
    for column in rows.of_kind("text"):  # As "paid" stands for Paid is Yes.
        cells = list(rows.cells(column, _FEW_VALUES + 1))
        is_flag = len(cells) <= 2 or (len(cells) <= _FEW_VALUES and "yes" in map(fold, cells))
        if is_flag and column not in used and f"un{''.join(words(column.name))}" in words(question):
            found.append(Mention(column.name, [_is(column, [cell]) for cell in cells if fold(cell) in _NO], True))
        elif is_flag and column not in used and content_stems(column.name) & content_stems(question):
            options = [_is(column, [cell]) for cell in cells]
            found.append(Mention(column.name, [*options, *map(_opposite, options)], False))
    if not EXCLUSION.search(question):
        found = [
            replace(m, conditions=[c for c in m.conditions if c.relation not in ("is not", "lacks")]) for m in found
        ]
    carried = mentions(earlier, rows, label) if earlier else ()
    found += [mention for mention in carried if used.isdisjoint(each.column for each in mention.conditions)]
    return list({mention.text: mention for mention in found}.values())[:_MOST_MENTIONS]


def as_sql(conditions: Sequence[Condition]) -> tuple[str, list[object]]:
    groups = _grouped(conditions)
    sql = " AND ".join(f"({' OR '.join(each.sql for each in group)})" for group in groups)
    return sql or "1", [value for group in groups for each in group for value in each.parameters]


def as_words(conditions: Sequence[Condition]) -> str:
    return " and ".join(" or ".join(map(str, group)) for group in _grouped(conditions))


def _grouped(conditions: Sequence[Condition]) -> list[list[Condition]]:
    groups = defaultdict[object, list[Condition]](list)
    for each in conditions:
        groups[each.column if each.is_match else each].append(each)
    return list(groups.values())


def _is_in_a_name(mention: Mention, question: str, rows: Rows) -> bool:
    """Whether it is a column's name, or part of one that the question gives more of, as 1 is of "Class 1"."""
    said, asked = stems(mention.text), content_stems(question)
    return any(said == stems(name) or said < stems(name) & (asked | said) for name in rows.columns)


def _without(question: str, found: Sequence[Mention]) -> str:
    for mention in found:
        question = re.sub(rf"(?i)\b{'[^a-z0-9]*'.join(map(re.escape, words(mention.text)))}\b", ",", question)
    return question


def _root(word: str) -> str:
    return MONTHS.get(word) or stem(word)


def _of_words(typed: str, question: str, rows: Rows, everywhere: frozenset[str]) -> list[Mention]:
    """The longest runs of the question's words that stand in a cell. A whole cell beats a part of one."""
    said = words(question)[:_MOST_WORDS]
    asked, capitals = list(map(_root, said)), {fold(word) for word in re.findall(r"(?<=\s)[A-Z]+\b", question)}
    telling = [word not in FUNCTION_WORDS or word in capitals for word in said]
    starts = {word[: max(len(root) - 1, 1)] for word, root, tells in zip(said, asked, telling, strict=True) if tells}
    may_match = re.compile("|".join(map(re.escape, starts)) or "(?!)").search
    matcher = SequenceMatcher(None, [], asked, autojunk=False)
    runs = defaultdict[tuple[int, int], dict[Column, list[str]]](dict)  # With the cells that are just that run.
    for column in rows.columns.values():
        for cell in rows.cells(column):
            if not may_match(fold(cell)) or (column.kind != "text" and column.read(cell) is not None):
                continue
            matcher.set_seq1(own := list(map(_root, words(cell)[:_MOST_WORDS])))
            for _, start, size in matcher.get_matching_blocks():
                kept = [at for at in range(start, start + size) if telling[at]]
                if kept and size == len(own):
                    runs[start, start + size].setdefault(column, []).append(cell)
                elif any(asked[at] not in everywhere for at in kept):
                    runs[kept[0], kept[-1] + 1].setdefault(column, [])
    found = []
    for (start, stop), columns in sorted(runs.items()):
        text, is_whole = " ".join(said[start:stop]), any(columns.values())
        is_inside = any(a <= start and stop <= b and b - a > stop - start for a, b in runs)
        if not is_inside and (is_whole or not text.isdigit() or not rows.of_kind("number", "date") or len(text) == 4):
            options = [
                _is(column, _as_typed(cells, text, typed)) if cells else _has(column, text)
                for column, cells in columns.items()
                if cells or not is_whole
            ]
            matters = (is_whole or (text in MONTHS and text != "may")) and not stems(text) <= everywhere
            is_bound = text.isdigit() and bool(_bounds_on(text, question))  # Text has no order, so nothing can say it.
            found.append(Mention(text, [*options, *map(_opposite, options)] * (not is_bound), matters or is_bound))
    return found


def _bounds_on(number: str, question: str) -> list[str]:
    """The relations that the words just before it state."""
    after_lead = rf"(?:the year )?{re.escape(number)}(?!\w)"
    return [name for name, lead in _BOUNDS.items() if re.search(rf"(?i)\b(?:{lead}) {after_lead}", question)]


def _as_typed(cells: Sequence[str], text: str, question: str) -> list[str]:
    """Stems find "Failures" for "failure", but a cell with the very words is meant alone. "A+" is not "A-"."""
    same = [cell for cell in cells if words(cell) == words(text)] or cells
    typed = max((fold(cell) for cell in same if fold(cell) in fold(question)), key=len, default=None)
    return [cell for cell in same if typed in (None, fold(cell))][:_MOST_SPELLINGS]


def _is(column: Column, cells: Sequence[str]) -> Condition:
    return Condition(column, "is", cells[0], f"{column.cell} IN ({', '.join('?' * len(cells))})", tuple(cells))


def _has(column: Column, text: str) -> Condition:
    return Condition(column, "has", text, f"instr(roots({column.cell}), roots(?))", (text,))


def _opposite(of: Condition) -> Condition:
    return Condition(of.column, "is not" if of.relation == "is" else "lacks", of.shown, f"NOT {of.sql}", of.parameters)


def _of_dates(question: str, rows: Rows, everywhere: frozenset[str]) -> Iterator[Mention]:
    columns = rows.of_kind("date")
    for quarter in re.findall(r"(?i)\bQ[1-4]\b", question) if columns else ():
        sql, number = "(substr({}, 6, 2) + 2) / 3 = ?".format, (int(quarter[1]),)
        yield Mention(quarter, [Condition(each, "is in", quarter, sql(each.value), number) for each in columns], True)
    dates = list(columns[0].notation.dates_in(question)) if columns else []
    year = next((date[:4] for _, date in dates if not date.startswith(UNKNOWN)), UNKNOWN * 4)
    for found, date in dates:
        date = date.replace(UNKNOWN * 4, year)  # As in "from January to March 2024".
        options = [each for column in columns for each in _when(column, found[0], date)]
        yield Mention(found[0], options, found[0] != "may" and not stems(found[0]) <= everywhere)


def _when(column: Column, shown: str, date: str) -> list[Condition]:
    """Only the parts that the question gives are compared, so "March" is that of any year."""
    known = date.strip(f"{UNKNOWN}-")
    part = f"substr({column.value}, {date.index(known) + 1}, {len(known)})"
    return [Condition(column, relation, shown, f"{part} {sign} ?", (known,)) for relation, sign in _OF_DATES.items()]


def _has_one_unit(column: Column, rows: Rows) -> bool:
    """Else a bare number is no bound: 500 g is not over 1, and 7:30 is held as 450."""
    amounts = filter(None, map(column.notation.amount, rows.cells(column, _MOST_SPELLINGS)))
    units = {amount.unit.lower().removesuffix("s") for amount in amounts if amount.unit}
    return len(units) < 2 and units.isdisjoint((":", "::"))


def _of_numbers(question: str, rows: Rows, everywhere: frozenset[str]) -> Iterator[Mention]:
    """A number can be a value in a column that holds it, and a bound in one that spans it or that is named."""
    has_commas = any(column.notation.has_decimal_comma for column in rows.of_kind("number"))
    notation = Notation(has_commas and not re.search(r"\d,\d", question))
    uneven = {column for column in rows.of_kind("number") if not _has_one_unit(column, rows)}
    for found, number in notation.numbers_in(in_digits(question)):
        text, options = found[0], list[Condition]()
        is_year, is_ordinal = len(text) == 4 and number in _YEARS, text.endswith(("st", "nd", "rd", "th"))
        said = _bounds_on(text, found.string)
        is_year &= bool(number % 50) or set(said) <= {"is before", "is after"}  # "Over 1500" is an amount.
        is_dated = re.search(rf"(?i)\b(?:in|since|during|before|after|until|year) {re.escape(text)}", found.string)
        is_only_a_year = is_year and bool(is_dated or (number % 50 and number > 1900 and not said))
        is_idle = number == 1 and text not in question and not said  # As in "which one" and "the first".
        for column in rows.of_kind("number"):
            query = f"SELECT min({column.value}), max({column.value}), max({column.value} = ?) FROM rows"
            [(least, most, is_held)] = rows.all(query, (number,))
            has_years, is_named = column.is_time, content_stems(column.name) & stems(question)
            is_spanned = least <= number <= most and not is_only_a_year
            is_bound = is_year or bool(is_named and said and is_spanned) if has_years else bool(is_named or is_spanned)
            is_bound &= not (text[-1].isalpha() and number > 1000 * most)  # "$20 million", where a cell says 20.
            is_held = text in rows.cells(column, _MOST_SPELLINGS) and is_ordinal if is_idle else is_held
            for relation, sign in (_OF_YEARS if has_years else _OF_NUMBERS).items():
                if (
                    (is_held or (has_years and is_year))
                    if sign in ("=", "!=")
                    else is_bound and not (is_ordinal or is_idle)
                ):
                    options.append(Condition(column, relation, text, f"{column.value} {sign} ?", (number,)))
        for column in rows.of_kind("date") if is_year else ():
            options = [*_when(column, text, text), *options]
        options = [each for each in options if is_only_a_year and each.column.is_time] or options
        is_decade = re.fullmatch(r"\d+0s", text) and not any(text in rows.cells(each.column) for each in options)
        meant = {each.column for each in options if content_stems(each.column.name) & stems(question)}
        is_uneven = said and options and (meant or {each.column for each in options}) <= uneven
        if is_decade or is_uneven or re.search(_RANK.format(re.escape(text)), found.string):
            options = []
        options = [each for each in options if each.relation in said and not EXCLUSION.search(question)] or options
        matters = not is_idle and not stems(text) <= everywhere
        if options or matters:
            yield Mention(text, options, matters)
