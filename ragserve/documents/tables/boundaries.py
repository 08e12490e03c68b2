"""Finds where each table begins and ends: below another, beside another, and under the lines that introduce it."""

import pickle
import re
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import chain, groupby, islice, pairwise, takewhile
from tempfile import SpooledTemporaryFile
from typing import cast

from ragserve.documents.blocks import Block, Paragraph, Row
from ragserve.documents.limits import CHUNK
from ragserve.documents.tables.model import (
    SAMPLE_ROWS,
    UNITS,
    column_cells,
    filled,
    header_evidence,
    is_remark,
    kind_of,
)

_ROWS_AHEAD = 10
_MAX_TITLE_ROWS = 3
_MAX_LABEL_CHARS, _MAX_LEAD_IN_CHARS = 100, 200
_SENTENCE_BREAK = re.compile(r"(?<=[.!?])\s+(?=[A-Z])|(?<=。)|\n")


def separate_tables(blocks: Iterable[Block]) -> Iterator[Block]:
    """Puts an empty paragraph between neighbouring tables, and turns the lines above a table into its title rows.

    A table that goes on after a remark is one table, with the remark as a row.
    """
    for separate in (_side_by_side, _one_below_another, _side_by_side):  # A pair may stand under a wider table.
        blocks = _with_runs(blocks, separate)
    held: deque[Paragraph] = deque()
    top: list[Row] = []  # The first rows of the table before `held`.
    for block in blocks:
        if isinstance(block, Paragraph):
            held.append(block)
            if len(held) > 2 * _MAX_TITLE_ROWS:
                top = []
                yield held.popleft()
            continue
        texts = [paragraph for paragraph in held if paragraph.text.strip()]
        if not isinstance(block, Row):
            top = []
            yield from held
        elif top and len(texts) == 1 and is_remark(texts[0].text) and _resumes(top, block):
            yield Row([texts[0].text], texts[0].page)
        elif held:
            top = []
            yield from _with_titles(texts, block.page)
        top += [block] if isinstance(block, Row) and len(top) < _ROWS_AHEAD and filled(block) > 1 else []
        held.clear()
        yield block
    yield from held


def _resumes(top: Sequence[Row], row: Row) -> bool:
    """Whether a row repeats a table's header, or is like its other rows."""
    kinds, usual = ([kind_of(cell) for cell in one.cells[1:] if cell] for one in (row, top[-1]))
    is_record = "number" in kinds or (top[0].is_header and not row.is_header)
    return row.cells == top[0].cells or (is_record and kinds == usual and len(row.cells) == len(top[-1].cells))


def _with_runs(blocks: Iterable[Block], separate: Callable[[Iterator[Row]], Iterator[Block]]) -> Iterator[Block]:
    for kind, run in groupby(blocks, type):
        yield from separate(cast(Iterator[Row], run)) if kind is Row else run  # noqa: B031


def _with_titles(kept: list[Paragraph], page: int | None) -> Iterator[Block]:
    """A few short lines move into the title. A sentence that leads in, or gives the units, is copied there."""
    titles: list[str] = []
    while kept and kept[-1].page == page and _is_label(kept[-1]):
        lines = kept[-1].text.strip().split("\n")
        is_named = titles and not any(UNITS.search(line) or re.search(r"\d|^\(", line) for line in titles[:1] + lines)
        if is_named or len(titles) + len(lines) > _MAX_TITLE_ROWS:
            break
        titles[:0] = lines
        kept.pop()
    if kept and kept[-1].kind == "prose" and not any(map(UNITS.search, titles)):
        sentence = _SENTENCE_BREAK.split(kept[-1].text.strip()[-3 * _MAX_LEAD_IN_CHARS :])[-1]
        if len(sentence) > _MAX_LEAD_IN_CHARS:
            sentence = " ".join(filter(UNITS.search, re.findall(r"\([^()]{1,80}\)", sentence)))
        titles[:0] = [sentence] * bool(UNITS.search(sentence) or sentence.endswith((":", "：")))
    yield from kept
    yield Paragraph("", kept[-1].page if kept else page)
    yield from (Row([title], page, is_title=True) for title in titles)


def _is_label(paragraph: Paragraph) -> bool:
    text = paragraph.text.strip()
    is_short = paragraph.kind == "prose" and max(map(len, text.split("\n"))) <= _MAX_LABEL_CHARS
    return is_short and bool(re.search(r"[^\W\d]", text)) and not re.search(r"[a-z]{3}\. |[.!?。\]]$", text)


def _side_by_side(rows: Iterator[Row]) -> Iterator[Block]:
    """An empty column parts two tables if what follows it has labels of its own, and is not just more of each row."""
    sample = list(islice(rows, SAMPLE_ROWS))
    wide = [row for row in sample if filled(row) > 1]
    used = sorted(_columns(wide))
    gaps = [(left, right) for left, right in pairwise(used) if right > left + 1 and used[0] < left < right < used[-1]]
    starts = [right for left, right in gaps if _has_own_labels(wide, used[0], right) and right + 1 in used]
    if not starts:
        yield from chain(sample, rows)
        return
    with SpooledTemporaryFile(CHUNK) as file:
        count, start, lengths = 0, starts[0], [0, 0]
        for count, row in enumerate(chain(sample, rows), start=1):
            pickle.dump(row, file)
            lengths = [count if any(row.cells[:start]) else lengths[0], count if any(row.cells[start:]) else lengths[1]]

        def replayed() -> Iterator[Row]:
            file.seek(0)
            return (pickle.load(file) for _ in range(count))

        figures = {column < start for column in used if "number" in map(kind_of, column_cells(wide[1:], column))}
        has_twins = any(row.cells[used[0]] == row.cells[start] != "" for row in wide[:2] if len(row.cells) > start)
        is_on_sheet = sample[0].page is not None  # Nobody lays out separated values by eye.
        if lengths[0] == lengths[1] and not has_twins and not (is_on_sheet and len(figures) == 2):
            yield from replayed()
            return
        yield from (replace(row, cells=row.cells[:start]) for row in replayed())
        yield Paragraph("", sample[0].page)
        yield from _side_by_side(
            replace(row, cells=row.cells[start:], merged=frozenset(at - start for at in row.merged if at > start))
            for row in replayed()
        )


def _has_own_labels(rows: Sequence[Row], first: int, start: int) -> bool:
    """Whether the column at `start` is filled without a break, and holds labels or the same name as the first."""
    places = [index for index, row in enumerate(rows) if any(row.cells[start : start + 1])]
    labels = column_cells(rows, start)
    are_labels = all(kind_of(cell) != "number" for cell in labels) or labels[0] in column_cells(rows[:2], first)
    return len(places) > 2 and places[-1] - places[0] < len(places) + 1 and are_labels


def _one_below_another(rows: Iterator[Row]) -> Iterator[Block]:
    counted = _with_gaps(rows)
    ahead = deque(islice(counted, _ROWS_AHEAD))
    top: list[Row] = []
    while ahead:
        row, gap = ahead[0]
        if top and (gap or _stands_out(row, top[-1])) and _starts_table(top, ahead):
            yield Paragraph("", row.page)
            top = []
        if len(top) < SAMPLE_ROWS:
            top.append(row)
        opens_section = gap and top[1:] and filled(row) == 1 < filled(top[-2])
        yield replace(row, is_header=True) if opens_section else row
        ahead.popleft()
        ahead.extend(islice(counted, 1))


def _stands_out(row: Row, usual: Row) -> bool:
    """Whether a row could start a table with no gap before it: a title, or a name over each column of numbers."""
    if row.is_header or filled(row) == 1 < filled(usual):
        return True
    if not all(cell[:1].isupper() and not cell.isupper() for cell in row.cells) or len(set(row.cells)) < len(row.cells):
        return False
    return sum(kind_of(cell) == "number" for cell in usual.cells) > 1


def _with_gaps(rows: Iterator[Row]) -> Iterator[tuple[Row, int]]:
    """Each row that holds anything, and the number of blank ones before it."""
    gap = 0
    for row in rows:
        if "".join(row.cells).strip():
            yield row, gap
            gap = 0
        else:
            gap += 1


def _starts_table(top: Sequence[Row], rows: Iterable[tuple[Row, int]]) -> bool:
    """`top` is the start of the table so far. Blank rows also set off groups and totals, which are no new table."""
    ahead = list(rows)
    gap = ahead[0][1]
    titles = len(list(takewhile(lambda item: filled(item[0]) == 1, ahead[: _MAX_TITLE_ROWS + 1])))
    if titles > _MAX_TITLE_ROWS or len(ahead) < titles + 2:
        return False
    first, rest = ahead[titles][0], ahead[titles + 1 :]
    below = [row for row, _ in takewhile(lambda item: not item[1], rest)] or [row for row, _ in rest]
    old_columns, new_columns = _columns(top), _columns([first, *below])
    is_title = len(top) <= _MAX_TITLE_ROWS and max(map(filled, top)) <= min(2, len(new_columns) - 1)
    is_untitled = all(is_remark("".join(row.cells)) for row, _ in ahead[:titles])
    is_repeat = is_untitled and first.cells in [row.cells for row in top[: 2 * _MAX_TITLE_ROWS]]
    if is_title or is_repeat or (len(top) == 1 and old_columns >= new_columns):
        return False
    if all(row.is_header or filled(row) == 1 for row in top):  # A header's second row.
        return False
    is_all_names = all(kind_of(cell) not in ("number", "contact") for cell in first.cells if cell.strip())
    if is_all_names and header_evidence(first, below) > 0:
        return bool(gap or titles) or 2 * filled(first) > len(old_columns)
    is_under_header = len(top) <= 2 * _MAX_TITLE_ROWS and header_evidence(top[-1], [first, *below]) > 0
    if not gap or rest[0][1] or (is_under_header and len(new_columns - _columns(top[-2:])) <= 1):
        return False
    return bool(new_columns - old_columns) or _holds_other_kinds(top[1:], below) or (gap > 1 and is_all_names)


def _columns(rows: Iterable[Row]) -> set[int]:
    return {index for row in rows for index, cell in enumerate(row.cells) if cell.strip()}


def _holds_other_kinds(old: Sequence[Row], new: Sequence[Row]) -> bool:
    """Whether a column of numbers goes on with nothing but text, or the other way round."""

    def numeric(rows: Sequence[Row], index: int) -> set[bool]:
        return {kind_of(cell) in ("number", "year") for cell in column_cells(rows, index)}

    pairs = ((numeric(old, index), numeric(new, index)) for index in _columns(new))
    return min(len(old), len(new)) > 1 and any(len(was) == len(now) == 1 and was != now for was, now in pairs)
