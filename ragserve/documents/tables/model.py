"""A table as a person reads it: where it begins and ends, its title, header and sections, and what its cells hold."""

import pickle
import re
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from functools import lru_cache
from itertools import chain, groupby, islice, pairwise, takewhile, zip_longest
from tempfile import SpooledTemporaryFile
from typing import cast

from ragserve.documents.blocks import Block, Paragraph, Row, TypedCell
from ragserve.documents.cleaning import clean_line
from ragserve.documents.limits import CHUNK

Cells = Sequence[str]

SAMPLE_ROWS = 20
CURRENCIES = frozenset("$€£¥₹")
UNITS = re.compile(r"\b(thousands|millions|billions)\b|(?<![\d,.])000s?\b|\bin [$€£¥%]|\([$€£¥] ?(k|m|bn)?\)", re.I)
_MAX_HEADER_ROWS = 4
_MAX_SECTIONS = 3
_MAX_REPEATED_CHARS = 200
_KINDS = {
    "year": re.compile(r"(19|20)\d\d"),
    "date": re.compile(r"\d{1,4}([-/.])\d\d?\1\d{2,4}\b.{0,16}|\d\d?:\d\d.{0,8}"),
    "number": re.compile(
        r"[^\w]{0,3}(?:[A-Z]{3} )?\d[\d.,'’ /]*(?:[eE][-+]?\d+)?[^\d]{0,5}(?:\^\S+)?|[$€£¥]? ?[-–—]{1,2} ?%?"
    ),
    "contact": re.compile(r"\S+@\S+|https?://\S+"),
    "truth": re.compile(r"true|false", re.IGNORECASE),
}
_KINDS_OF_VALUES = {bool: "truth", datetime: "date", timedelta: "date"}
_PHRASE_WORDS = 3
_ROWS_AHEAD = 10
_MAX_TITLE_ROWS = 3
_MAX_LABEL_CHARS, _MAX_LEAD_IN_CHARS = 100, 200
_SENTENCE_BREAK = re.compile(r"(?<=[.!?])\s+(?=[A-Z])|(?<=。)|\n")


@dataclass(frozen=True)
class Table:
    """`captions` are the lines above the header, such as a title and units. `header` is empty if there is none."""

    captions: Sequence[str]
    header: Cells
    rows: Iterator[tuple[Row, tuple[Row, ...]]]
    """Each row with the section rows that it stands under. They can be read once."""


def find_table(raw_rows: Iterable[Row]) -> Table:
    """Leaves out empty rows and repeats of the header, and repeats a merged cell in each column that it spans."""
    rows = (row for row in map(_cleaned, raw_rows) if row.cells)
    sample = list(islice(rows, SAMPLE_ROWS))
    titles = list(takewhile(lambda row: row.is_title, sample))
    sample = sample[len(titles) :]
    place = locate_header(sample) if sample else range(0)
    captions = [" ".join(filter(None, row.cells)) for row in titles + sample[: place.start]]
    head = sample[place.start : place.stop]
    repeats = [row.cells for row in head]
    named = {column for row in head for column, cell in enumerate(row.cells) if cell}
    body = (_with_signs(row, named) for row in chain(sample[place.stop :], rows) if row.cells not in repeats)
    first = list(islice(body, SAMPLE_ROWS))
    # A column in which no cell begins only widens the one before it.
    columns = named | {column for row in first for column, cell in enumerate(row.cells) if cell}
    header = _joined([_spread(row, columns) for row in head])
    spread = (_spread(row, columns, is_body=True) for row in chain(first, body))
    return Table(captions, header, _in_sections(spread) if len(columns) > 1 else ((row, ()) for row in spread))


def kind_of(cell: str) -> str:
    """What the file says that the cell holds, or else what it looks like."""
    if isinstance(cell, TypedCell):
        return _KINDS_OF_VALUES.get(type(cell.value)) or ("year" if _KINDS["year"].fullmatch(cell) else "number")
    return _kind(cell.strip()[:80])


@lru_cache(maxsize=4096)
def _kind(start: str) -> str:
    if known := next((kind for kind, pattern in _KINDS.items() if pattern.fullmatch(start)), None):
        return known
    words = start.split()
    is_phrase = len(words) >= _PHRASE_WORDS and (start[0].islower() or start.endswith("."))
    if not is_phrase and len(words) == 1 and re.search(r"\d\d", start):  # A code, known by its pattern.
        return re.sub(r"\d+", "9", re.sub(r"[^\W\d]+", "a", start))
    return "phrase" if is_phrase else "word"


def is_remark(text: str) -> bool:
    """A sentence or two, and not a label, units, or words that lead in to something."""
    is_aside = len(text) <= 2 * _MAX_REPEATED_CHARS and not UNITS.search(text)
    return is_aside and bool(re.search(r"\s\S+\s.*[.!]\W?$|。$", text.strip()))


def filled(row: Row) -> int:
    return len([*filter(str.strip, row.cells)])


def cells_at(rows: Iterable[Row], index: int) -> list[str]:
    return [row.cells[index] for row in rows if index < len(row.cells) and row.cells[index].strip()]


def header_evidence(row: Row, below: Sequence[Row]) -> int:
    """How many more of its cells stand out from their columns, as names do, than blend in, as values do."""
    below = [other for other in below if other.cells != row.cells]
    evidence = len(row.cells) * (row.is_header and not all(other.is_header for other in below))
    is_scale = _is_scale(row.cells)
    for index, cell in enumerate(row.cells):
        column = cells_at(below, index)
        if not (column and cell.strip()):
            continue
        kind = kind_of(cell)
        kinds = Counter(map(kind_of, column))
        usual = kinds.most_common(1)[0][0]
        if is_scale and index:
            evidence += 1
        elif kind == "word":
            is_repeated = cell.strip() in map(str.strip, column)
            evidence += -1 if is_repeated else usual != "word" and 4 * kinds["word"] <= len(column)
        elif 3 * kinds[kind] >= len(column) or (kind == "number" and usual == "year"):
            evidence -= 1
        else:
            evidence += usual == "number"
    return evidence


def _is_scale(cells: Cells) -> bool:
    """Columns named 1, 2, 3 or 10, 20, 30."""
    numbers = [int(cell) for cell in cells[1:] if cell.isdecimal() and len(cell) < 10]
    steps = {after - before for before, after in pairwise(numbers)}
    return len(numbers) == len(cells) - 1 > 2 and len(steps) == 1 and steps != {0}


def locate_header(sample: Sequence[Row]) -> range:
    """The rows that name the columns, if any. Those before them are a title. No row of `sample` is empty."""
    start = _first_full_row(sample)
    first, below = sample[start], sample[start + 1 :]
    stop = start + (len(below) < 2 or header_evidence(first, below) >= 0)
    if start and _are_groups(sample[start - 1], first, below):
        start, stop = start - 1, start + 1
    elif below and _are_groups(first, below[0], below[1:]):
        stop = start + 2
    while start and 0 < stop - start < _MAX_HEADER_ROWS and _are_merged_over(sample[start - 1], sample[start]):
        start -= 1
    while start < stop < min(start + _MAX_HEADER_ROWS, len(sample) - 1) and _are_merged_over(*sample[stop - 1 :][:2]):
        stop += 1
    return range(start, stop)


def _first_full_row(sample: Sequence[Row]) -> int:
    """A title fills one cell, or two ("Exported", a date) above a wider table. A header may leave its corner empty."""
    counts = [filled(row) + len(row.merged) * (filled(row) > 1 and not row.cells[0]) for row in sample]
    width = sorted(counts)[len(counts) * 3 // 4]  # Not the widest: one row may have stray separators.
    start = next(
        index
        for index, (count, row) in enumerate(zip(counts, sample, strict=True))
        if count >= min(width, 3) or (count == width - 1 > 1 - row.is_header and not row.cells[0])
    )
    widest = next(index for index, count in enumerate(counts) if count >= width)
    if widest > start and all(len(row.cells) < width for row in sample[:widest]):  # A preamble may fill three cells.
        start = widest if header_evidence(sample[widest], sample[widest + 1 :]) > 0 else start
    below = counts[start + 1 :]
    is_list = 2 * sum(count <= counts[0] for count in below) >= len(below)  # With remarks beside a few of its items.
    return 0 if is_list and not sample[start].is_header else start


def _are_names(row: Row) -> bool:
    return not any(kind_of(cell) in ("number", "date", "contact") for cell in row.cells if cell)


def _are_merged_over(upper: Row, lower: Row) -> bool:
    """Whether a cell of `upper`, past the first, spans several names in `lower`."""
    spans_names = any(upper.cells[1:]) and any(any(lower.cells[column : column + 1]) for column in upper.merged)
    is_under_corner = lower.cells[0] in ("", upper.cells[0]) or not upper.cells[0]
    return spans_names and is_under_corner and _are_names(lower)


def _are_groups(upper_row: Row, lower_row: Row, below: Sequence[Row]) -> bool:
    """Whether the upper row holds groups of the names in the lower one, or names over their units."""
    upper, lower = upper_row.cells, lower_row.cells
    if not any(upper[1:]) or not below or (len(upper) > 3 and not any(upper[1:-1])):  # A title may end with a date.
        return False
    if upper_row.is_header and lower_row.is_header and not below[0].is_header and any(lower[1:]):
        return _are_names(lower_row) and (len(upper) > 2 or lower[0] in ("", upper[0]) or len(set(lower)) < len(lower))
    if not _are_names(lower_row) or not any(lower[1:]):
        return False
    first = next(index for index, cell in enumerate(upper) if cell)
    gaps = [index for index, name in enumerate(lower) if name and index > first and not any(upper[index : index + 1])]
    if len(gaps) > 1 and gaps[0] < len(upper):
        return True
    own = Row([name if name != group else "" for name, group in zip_longest(lower, upper, fillvalue="")])
    return (not own.cells[0] or not upper[0]) and upper != lower and header_evidence(own, below) >= min(2, filled(own))


def _joined(head: Sequence[Row]) -> Cells:
    """One name for each column. Where the file has no merged cells, a group goes on until the next one begins."""
    header: list[str] = list(head[-1].cells) if head else []
    for row in reversed(head[:-1]):
        open_group, names, header = "", header, []
        for group, name in zip_longest(row.cells, names, fillvalue=""):
            open_group = group if group or row.merged else open_group
            is_own = name and name != group and not name.startswith(f"{open_group} ")
            header.append(f"{open_group} {name}".strip() if is_own else name or group)
    return header


def _cleaned(row: Row) -> Row:
    # A bar in a cell is not its end.
    cells = [cell if (text := clean_line(cell).replace(" |", " \\|")) == cell else text for cell in row.cells]
    while cells and not cells[-1]:
        cells.pop()
    return row if cells == row.cells else replace(row, cells=cells)


def _with_signs(row: Row, named: set[int]) -> Row:
    """Accounts set a currency's sign in a cell of its own, under the same name as its amount."""
    if CURRENCIES.isdisjoint(row.cells):
        return row
    cells = list(row.cells)
    for column, (sign, amount) in enumerate(pairwise(row.cells)):
        if column and sign in CURRENCIES and kind_of(amount) == "number" and not {column, column + 1} <= named:
            cells[column : column + 2] = ["", sign + amount] if column + 1 in named else [sign + amount, ""]
    return replace(row, cells=cells)


def _spread(row: Row, columns: set[int], is_body: bool = False) -> Row:
    """A row's label, or a note across the table, is said once."""
    if not row.merged:
        return row
    cells, spanning = [*row.cells, *[""] * (max(row.merged) + 1 - len(row.cells))], ""
    for column, cell in enumerate(cells):
        if column not in row.merged:
            spanning = cell if len(cell) <= _MAX_REPEATED_CHARS and (column or not is_body) else ""
        elif column in columns:
            cells[column] = cell or spanning
    return replace(row, cells=cells)


def _in_sections(rows: Iterable[Row]) -> Iterator[tuple[Row, tuple[Row, ...]]]:
    """A label alone in its row opens a section, if it is set off or the table began with one.

    The section ends with its indentation, with a total that names it, or where another takes its place.
    """
    sections: tuple[Row, ...] = ()
    opening: list[Row] = []
    has_sections, indent = False, 0.0
    for number, row in enumerate(rows):
        label = row.cells[0]
        is_set_off = has_sections or not number or row.is_header or row.merged or label.endswith((":", "："))
        if is_set_off and not any(row.cells[1:]) and len(label) <= _MAX_REPEATED_CHARS and not is_remark(label):
            has_sections |= not number
            if len(opening) == _MAX_SECTIONS:
                yield opening.pop(0), ()
            opening.append(row)
            continue
        if opening:
            outer = [section for section in sections if section.indent < opening[0].indent]
            sections = (*(outer or sections[: -len(opening)]), *opening)[-_MAX_SECTIONS:]
            opening, indent = [], row.indent
        while sections and row.indent <= sections[-1].indent < indent and not _is_total(row, sections[-1]):
            sections, indent = sections[:-1], sections[-1].indent
        yield row, sections
        while sections and _is_total(row, sections[-1]):
            sections, indent = sections[:-1], sections[-1].indent
    yield from ((row, ()) for row in opening)


def _is_total(row: Row, section: Row) -> bool:
    """Such as "Total revenue" under "Revenue:", or under "Other revenue"."""
    name, label = section.cells[0].rstrip(":： ").casefold(), row.cells[0].casefold()
    kind, _, subject = label.partition(" ")
    return (kind in ("total", "subtotal") and f" {name}".endswith(f" {subject}".rstrip())) or label == f"{name} total"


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

        figures = {column < start for column in used if "number" in map(kind_of, cells_at(wide[1:], column))}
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
    labels = cells_at(rows, start)
    on_left = [any(row.cells[:start]) for row in rows]
    runs_on = on_left == sorted(on_left, reverse=True) and not any(on_left[-2:])  # Past the end of its neighbour.
    are_keys = (runs_on or len(set(labels)) == len(labels)) and all(kind_of(cell) != "number" for cell in labels)
    are_labels = are_keys or labels[0] in cells_at(rows[:2], first)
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
        # A row such as "Boiler | On request | None" has only words too, but the rows after it go on as before.
        is_plain = not (first.is_header or titles or gap) and new_columns == old_columns
        if is_plain and first.cells[0] not in cells_at(top[:3], 0) and not _holds_other_sizes(top[1:], below):
            return False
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
        return {kind_of(cell) in ("number", "year") for cell in cells_at(rows, index)}

    pairs = ((numeric(old, index), numeric(new, index)) for index in _columns(new))
    return min(len(old), len(new)) > 1 and any(len(was) == len(now) == 1 and was != now for was, now in pairs)


def _holds_other_sizes(old: Sequence[Row], new: Sequence[Row]) -> bool:
    """Whether a column goes on with numbers that all have more digits than those before, or all fewer."""

    def digits(rows: Sequence[Row], index: int) -> list[int]:
        return [sum(map(str.isdigit, cell)) for cell in cells_at(rows, index)] or [0]

    pairs = ((digits(old, index), digits(new, index)) for index in _columns(new))
    return any(max(was) < min(now) or max(now) < min(was) for was, now in pairs)
