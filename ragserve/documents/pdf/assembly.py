"""Turns pages into blocks: bookmarks become headings, and a sentence or table goes on across columns and pages."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import dropwhile, takewhile
from typing import cast

from ragserve.documents.blocks import Block, Heading, Paragraph
from ragserve.documents.cleaning import clean_line
from ragserve.documents.pdf.geometry import Grid, Outline, Page, is_unspaced, usual_size
from ragserve.documents.pdf.grids import column_of, with_ruled_tables
from ragserve.documents.pdf.layout import Column, arrange
from ragserve.documents.pdf.margins import without_margins
from ragserve.documents.pdf.prose import SENTENCE_END, Speller, paragraphs
from ragserve.documents.tables.model import SAMPLE_ROWS, filled, header_evidence, locate_header

Item = Heading | Paragraph | Grid

_SECTION_NUMBER = re.compile(r"^(\d+|[A-Z]\b)(\.\d+)*\.? ")
_FIRST_SENTENCE = re.compile(r".*?(?:[.!?؟][\"'”’)\]]*(?:\^\S+)?(?=\s+[^a-z\s]|$)|[。！？]|$)", re.DOTALL)
_COVER_LINES = 7
_MAX_HEADER_CHARS, _MAX_FOOT_CHARS = 80, 160


def assemble(name: str, outline: Outline, pages: Iterable[Page]) -> Iterator[Block]:
    """A page is held until the next is known, since the end of its last sentence may be there."""
    bookmarks: dict[int, list[Heading]] = defaultdict(list)
    for title, level, number in outline.bookmarks:
        bookmarks[number].append(Heading(clean_line(title), level, number))
    speller = Speller()
    held: list[Item] = []
    body_size, has_text = 0.0, False
    for page, header in without_margins(pages):
        if not has_text and not (page.fragments or page.asides):  # Bookmarks alone are no text.
            continue
        if not has_text and 0 < len(title := " ".join(header)) <= _MAX_HEADER_CHARS:
            yield Heading(f"{name} ({title})", 0, page.number)  # A running header often says whose document it is.
        has_text = True
        speller.learn(page.fragments)
        items = _items(page, bookmarks.pop(page.number, []), speller)
        last = _last_in_body(held, body_size)
        if last >= 0 and items and isinstance(grid := held[last], Grid) and _goes_on(grid, items[0]):
            items[1:1] = held[last + 1 :]  # Footnotes wait for the table's end.
            yield from _blocks(held[:last])
            yield from grid.rows
        else:
            _finish_sentence(held, items, body_size, speller)
            yield from _blocks(held)
        held, body_size = items, usual_size(page.fragments)
    yield from _blocks(held)


def _items(page: Page, bookmarks: Sequence[Heading], speller: Speller) -> list[Item]:
    pieces = list(arrange(with_ruled_tables(page.fragments, page.rules, speller), page.rules, speller))
    lines = [line for piece in pieces if not isinstance(piece, Grid) for line in piece]
    keys = [_unnumbered(line.text) for line in lines] if bookmarks else []
    items: list[Item] = []
    placed: dict[int, Heading] = {}
    start = 0
    for heading in bookmarks:  # Its heading goes where the page spells it out, or else at the top.
        if (key := _unnumbered(heading.text)) in keys[start:]:
            start = keys.index(key, start) + 1
            placed[id(lines[start - 1])] = Heading(lines[start - 1].text, heading.level, page.number)
        elif not placed:
            items.append(heading)
    body_size = usual_size(page.fragments)
    for piece in pieces:
        more: list[Item] = [piece] if isinstance(piece, Grid) else list(_column_items(piece, placed, speller))
        if not isinstance(piece, Grid):
            _finish_sentence(items, more, body_size, speller)
        items += more
    feet = cast(list[Paragraph], list(takewhile(lambda item: isinstance(item, Paragraph), reversed(items))))
    if len(feet) < len(items) and isinstance(items[-len(feet) - 1], Grid):  # A line under a table is its foot.
        is_short = sum(len(item.text) for item in feet) <= _MAX_FOOT_CHARS and all(
            item.kind == "prose" for item in feet
        )
        items[len(items) - len(feet) :] = (replace(item, kind="margin") if is_short else item for item in feet[::-1])
    for piece in (piece for aside in page.asides for piece in arrange(aside, (), speller)):
        items += [piece] if isinstance(piece, Grid) else (replace(one, size=0) for one in paragraphs(piece, speller))
    centred = (one for one in lines if abs(one.centre[0] - page.width / 2) < one.size and one.left > page.width / 4)
    is_cover = page.number == 1 and len(list(centred)) >= _COVER_LINES  # Its large type heads no section.
    for index, item in enumerate(items):
        if isinstance(item, Grid):
            item.rows = [replace(row, page=page.number) for row in item.rows]
        elif isinstance(item, Paragraph) and is_cover:
            items[index] = replace(item, page=page.number, size=0)
        else:
            items[index] = replace(item, page=page.number)
    return items


def _column_items(column: Column, headings: dict[int, Heading], speller: Speller) -> Iterator[Item]:
    start = 0
    for index, line in enumerate(column):
        if id(line) in headings:
            yield from paragraphs(column[start:index], speller)
            yield headings[id(line)]
            start = index + 1
    yield from paragraphs(column[start:], speller)


def _last_in_body(items: Sequence[Item], body_size: float) -> int:
    """Its index, or -1. Footnotes and text in other directions may come after it."""
    is_small = [isinstance(item, Paragraph) and item.size < 0.92 * body_size for item in items]
    return max((index for index, small in enumerate(is_small) if not small), default=-1)


def _finish_sentence(before: list[Item], after: list[Item], body_size: float, speller: Speller) -> None:
    """Moves the rest of an unfinished sentence back to where it began."""
    index = _last_in_body(before, body_size)
    last, first = before[index] if index >= 0 else None, after[0] if after else None
    if not (isinstance(last, Paragraph) and isinstance(first, Paragraph)) or first.is_bold != last.is_bold:
        return
    if first.kind == "item" or SENTENCE_END.search(last.text):
        return
    line = last.text.rpartition("\n")[2]
    sentence = _FIRST_SENTENCE.match(first.text)
    assert sentence
    is_open = is_unspaced(line[-1:]) or (line.count(" ") > 3 and not line.istitle() and not line.isupper())
    ends_well = first.text[:1].islower() or (is_open and SENTENCE_END.search(sentence[0]) and "\n" not in sentence[0])
    if ends_well and abs(first.size - last.size) < 0.1 * last.size and (last.kind != "code" or line[-1:].isalpha()):
        before[index] = replace(last, text=speller.join([last.text, sentence[0]], is_justified=True))
        rest = first.text[sentence.end() :].lstrip()
        after[:1] = [replace(first, text=rest)] if rest else []


def _goes_on(before: Grid, after: Item) -> bool:
    """Whether a page opens with more of the table before it. If so, its cells are moved to that table's columns."""
    if not isinstance(after, Grid):
        return False
    places = [column_of(span, before.columns) for span in after.columns]
    if len(after.columns) == len(before.columns):
        places = list(range(len(places)))
    elif len(set(places)) < len(places):
        return False
    by_place = [dict(zip(places, row.cells, strict=False)) for row in after.rows]
    cells = [[row.get(index, "") for index in range(len(before.columns))] for row in by_place]
    rows = [replace(row, cells=moved) for row, moved in zip(after.rows, cells, strict=True)]
    head = before.head or [row.cells for row in before.rows[: locate_header(before.rows[:SAMPLE_ROWS]).stop]]
    own = list(dropwhile(lambda row: row.cells in head, rows))
    first = next((row for row in own if filled(row) > 1), None)
    if first is None or header_evidence(first, own[1:SAMPLE_ROWS] or before.rows[1:SAMPLE_ROWS]) > 0:
        return False
    after.rows, after.columns, after.head = own, before.columns, head
    return True


def _blocks(items: Sequence[Item]) -> Iterator[Block]:
    for item in items:
        yield from item.rows if isinstance(item, Grid) else ()
        yield Paragraph("", item.rows[-1].page) if isinstance(item, Grid) else item


def _unnumbered(heading: str) -> str:
    return _SECTION_NUMBER.sub("", clean_line(heading)).casefold()
