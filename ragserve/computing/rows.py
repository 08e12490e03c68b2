"""A table's rows in a temporary SQLite database, with what each column holds. One thread at a time may use it."""

import re
import sqlite3
import weakref
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby, pairwise
from typing import Any, Literal

from ragserve.compression import with_kept
from ragserve.compression.sentences import Span, split_sentences
from ragserve.computing.values import UNKNOWN, Notation
from ragserve.documents.tables.model import is_remark
from ragserve.records import Source

Kind = Literal["text", "number", "date"]

_MOST_COLUMNS, _SAMPLE_CELLS, _MOST_TOTALS, _FEW_ROWS, _LABEL_CHARS = 64, 400, 500, 5, 30
_TOTAL = r"(?:grand |sub-? ?)?totals?|(?:amount|balance) due|sum|(?:zwischen|gesamt|end)?summe|gesamt|合计|总计|合計"
_TOTAL_ALONE, _TOTAL_OF = re.compile(rf"(?i)(?:{_TOTAL})\W*"), re.compile(rf"(?i)\b(?:{_TOTAL})\b")
_MEAN = re.compile(r"(?i)(?:average|avg|mean|durchschnitt|mittelwert|平均)\W*")
_SEPARATOR = re.compile(r"(?:^| )\|(?= |$)")
_YEAR = re.compile(r"(?:1[89]|20)\d\d(?![\d.,])")
_ROUNDING = {"total": 0.001, "avg": 0.02}
SECTION = "Section"


@dataclass(frozen=True)
class Column:
    """In SQL, `cell` is its text and `value` is what that stands for, or NULL.

    Numbers that count the rows are no amounts, and nor are times: dates and years.
    """

    name: str
    cell: str
    kind: Kind = "text"
    notation: Notation = Notation()  # noqa: RUF009 (it is frozen)
    counts_rows: bool = False
    is_time: bool = False

    @property
    def value(self) -> str:
        return f"nullif({self.cell}, '')" if self.kind == "text" else f"value_{self.cell}({self.cell})"

    def read(self, cell: str) -> float | str | None:
        if self.kind == "date":
            return date if (date := self.notation.date(cell)) and not date.startswith(UNKNOWN) else None
        return amount.value if (amount := self.notation.amount(cell)) else None


@dataclass
class Line:
    """A row's cells by their columns' names. It stands in the passage at `position`, in these `spans`."""

    cells: dict[str, str]
    position: int
    spans: Sequence[Span] = ()


class Rows:
    """The table `rows` has an `id` in reading order, `is_total`, and a text column for each of `columns`."""

    def __init__(self) -> None:
        self.db = sqlite3.connect("", check_same_thread=False)
        weakref.finalize(self, self.db.close)  # A step that was cancelled may still be using it.
        self.db.executescript(
            """PRAGMA cache_size = -256; PRAGMA journal_mode = OFF;
            CREATE TABLE rows (id INTEGER PRIMARY KEY, is_total DEFAULT 0, position, head, neck, start, stop);
            CREATE TABLE passages (position PRIMARY KEY, page, text)"""
        )
        self.columns: dict[str, Column] = {}
        self.has_subtotals = False

    def add_passages(self, passages: Iterable[Source]) -> bool:
        """Those of one table, in order. False if it has no header or too many columns."""

        def noted() -> Iterator[Source]:
            for each in passages:
                self.db.execute("INSERT INTO passages VALUES (?, ?, ?)", (each.position, each.page, each.text))
                yield each

        return self.add(_in_sections(_joined(map(_lines, noted()))))

    def add(self, lines: Iterable[Line], has_totals: bool = True) -> bool:
        totals: list[tuple[int, str]] = []
        for number, line in enumerate(lines, 1):
            for name in [name for name in line.cells if name not in self.columns]:
                if len(self.columns) == _MOST_COLUMNS:
                    return False
                self.columns[name] = Column(name, cell := f"c{len(self.columns)}")
                self.db.execute(f"ALTER TABLE rows ADD COLUMN {cell} TEXT DEFAULT ''")
            places = [end for span in line.spans or [(0, 0)] * 2 for end in span]
            values = [number, 0, line.position, *places, *(line.cells.get(name, "") for name in self.columns)]
            self.db.execute(f"INSERT INTO rows VALUES ({', '.join('?' * len(values))})", values)
            label = next(filter(None, line.cells.values()), "")
            labels = " | ".join([label, *(cell for cell in line.cells.values() if len(cell) < _LABEL_CHARS)])
            if len(totals) < _MOST_TOTALS and (_TOTAL_OF.search(labels) or _MEAN.fullmatch(label)):
                totals.append((number, label))
        if not self.columns:
            return False
        self._find_kinds()
        blank = " AND ".join(f"{c.cell} = ''" for c in self.columns.values() if c.kind != "number") or "0"
        unlabelled = self.all(f"SELECT id, '' FROM rows WHERE id = (SELECT max(id) FROM rows) AND {blank}")
        self._mark_totals([*totals, *unlabelled] * has_totals)
        self._fill_down(next(iter(self.columns.values())))
        return True

    @property
    def is_a_statement(self) -> bool:
        """As in accounts: its lines are different things, and it states its own totals for each year."""
        has_years = any(_YEAR.search(name) for name in self.columns)
        return has_years and (self.has_subtotals or SECTION in self.columns)

    def all(self, query: str, parameters: Sequence[object] = ()) -> list[Any]:
        return self.db.execute(query, parameters).fetchall()

    def cells(self, column: Column, most: int = -1) -> Iterator[str]:
        """Its different cells, in reading order."""
        query = f"SELECT DISTINCT {column.cell} FROM rows WHERE {column.cell} != '' LIMIT ?"
        return (cell for (cell,) in self.db.execute(query, (most,)))

    def runs_backwards(self, column: Column) -> bool:
        """As dates do in a statement that has the newest first."""
        values: list[Any] = [each for each in map(column.read, self.cells(column, _SAMPLE_CELLS)) if each is not None]
        return len(values) > 1 and values == sorted(values, reverse=True)

    def of_kind(self, *kinds: Kind) -> list[Column]:
        return [column for column in self.columns.values() if column.kind in kinds]

    def sources(self, ids: Sequence[int], like: Source) -> list[Source]:
        """The passages that hold these rows, with just those kept, under one header."""
        query = f"""SELECT position, page, text, head, neck, start, stop FROM rows JOIN passages USING (position)
                    WHERE id IN ({", ".join("?" * len(ids))}) ORDER BY id"""
        sources, shown = [], ""
        for (position, page, text, head, neck), rows in groupby(self.all(query, ids), lambda row: row[:5]):
            spans = [row[5:] for row in rows] + [(head, neck)] * (text[head:neck] != shown)
            source = replace(like, position=position, page=page, text=text, blocks=((head, len(text), "table"),))
            sources.append(with_kept(source, spans))
            shown = text[head:neck]
        return sources

    def _find_kinds(self) -> None:
        whole = Notation.of(cell for column in self.columns.values() for cell in self.cells(column, _SAMPLE_CELLS))
        for column in list(self.columns.values()):
            cells = [cell for cell in self.cells(column, _SAMPLE_CELLS) if any(map(str.isalnum, cell))]
            with_digits = [cell for cell in cells if any(map(str.isdigit, cell))]
            for kind in ("date", "number") if 3 * len(with_digits) > len(cells) else ():
                typed = Column(column.name, column.cell, kind, Notation.of(cells, whole))
                values: list[Any] = [value for value in map(typed.read, cells) if value is not None]
                if len(values) >= 0.8 * len(with_digits):
                    [(filled,)] = self.all(f"SELECT count(*) FROM rows WHERE {column.cell} != ''")
                    is_time = kind == "date" or all(_YEAR.match(cell) for cell in with_digits)
                    are_unique = len(values) == min(filled, _SAMPLE_CELLS) > _FEW_ROWS
                    counts_rows = not is_time and are_unique and all(b - a == 1 for a, b in pairwise(values))
                    notation = Notation.of(self.cells(column), whole)
                    typed = replace(typed, notation=notation, counts_rows=counts_rows, is_time=is_time)
                    self.columns[column.name] = typed
                    self.db.create_function(f"value_{column.cell}", 1, typed.read)
                    break

    def _fill_down(self, first: Column) -> None:
        """A group's name is often written once, beside its first row. Where names recur, a blank is just a blank."""
        query = f"""SELECT avg({first.cell} = ''), count(DISTINCT {first.cell}) - 1 = total({first.cell} != '')
                    FROM rows WHERE NOT is_total"""
        [(blank_share, are_said_once)] = self.all(query)
        if first.kind != "number" and are_said_once and blank_share > 1 / 3:
            above = f"SELECT {first.cell} FROM rows AS up WHERE up.id < rows.id AND {first.cell} != '' ORDER BY id DESC"
            self.db.execute(
                f"UPDATE rows SET {first.cell} = ifnull(({above}), '') WHERE {first.cell} = '' AND NOT is_total"
            )

    def _mark_totals(self, candidates: Sequence[tuple[int, str]]) -> None:
        """A row that is called just "Total" is one. "Total revenue", "Total S.A." and "Average" are if they add up."""
        since = 0

        def adds_up(column: Column, start: int, row: int, make: str) -> bool:
            query = f"""SELECT abs({make}({column.value}) / (SELECT {column.value} FROM rows
                        WHERE id = ?2) - 1) < {_ROUNDING[make]} FROM rows WHERE id > ?1 AND id < ?2 AND NOT is_total"""
            return bool(self.all(query, (start, row))[0][0])

        for row, label in candidates:
            is_sure, make = bool(_TOTAL_ALONE.fullmatch(label)), "avg" if _MEAN.fullmatch(label) else "total"
            starts = {since, 0} if row == candidates[-1][0] else {since}
            if is_sure or any(adds_up(each, start, row, make) for each in self.of_kind("number") for start in starts):
                self.db.execute("UPDATE rows SET is_total = 1 WHERE id = ?", (since := row,))
                self.has_subtotals |= not is_sure and make == "total"
                for column in self.of_kind("text"):  # The word alone is no value to ask for.
                    [(cell,)] = self.all(f"SELECT {column.cell} FROM rows WHERE id = ?", (row,))
                    if is_sure or _TOTAL_ALONE.fullmatch(cell) or _MEAN.fullmatch(cell):
                        self.db.execute(f"UPDATE rows SET {column.cell} = '' WHERE id = ?", (row,))


def _lines(passage: Source) -> list[Line]:
    """Each passage names its own columns, since it leaves out those that are empty in it."""

    def cells(span: Span) -> list[str]:
        text = passage.text[slice(*span)].partition("\n")[0]
        is_indented = passage.text[span[0] - 1 : span[0] + 1] == " |"  # Then the first cell is empty.
        parts = _SEPARATOR.split(text if is_indented else text.removeprefix("|"))
        return [part.strip().replace(" \\|", " |") for part in parts]

    rows = [row for row in split_sentences(passage.text, passage.blocks) if row.header]
    if not rows or not (header := rows[0].header):
        return []
    names, uses = [], Counter[str]()
    for name in cells(header):
        uses[name] += 1
        names.append(f"{name or 'Column'} {uses[name]}" if uses[name] > 1 or not name else name)
    return [
        Line(dict(zip(names, cells(row.span), strict=False)), passage.position, row.spans)
        for row in rows
        if row.header == header
    ]


def _joined(passages: Iterable[list[Line]]) -> Iterator[Line]:
    """A row that no passage could hold came a few columns at a time, each part under the row's first cell."""
    held: Line | None = None
    for lines in passages:
        if held and len(lines) == 1:
            part, (key, label) = lines[0].cells, next(iter(held.cells.items()))
            shared = [name for name in part if name in held.cells and (name, part[name]) != (key, label)]
            is_same_cell = shared == [*held.cells][-1:] and len(part) <= 2 and len(held.cells[shared[0]]) > 200
            if not shared or is_same_cell:
                held.cells |= part | {name: f"{held.cells[name]} {part[name]}" for name in shared}
                continue
        yield from [held] if held else []
        held = lines[0] if len(lines) == 1 else None
        yield from lines if held is None else []
    yield from [held] if held else []


def _in_sections(lines: Iterable[Line]) -> Iterator[Line]:
    """A label alone in its row names the rows under it, if the table began with one or it ends in a colon."""
    section, has_sections = "", False
    for number, line in enumerate(lines):
        label, *others = line.cells.values()
        opens = not number and any(name == "Column 1" or _YEAR.search(name) for name in line.cells)  # Accounts.
        if others and not any(others) and (has_sections or opens or label.endswith(":")):
            section, has_sections = label.removesuffix(":"), has_sections or not number
        elif any(others) or not (others and is_remark(label)):
            yield replace(line, cells=line.cells | {SECTION: section}) if section else line
