"""Turns pages into blocks: bookmarks become headings, and a sentence or table goes on across columns and pages."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from ragserve.documents.blocks import Block, Heading, Paragraph, Row
from ragserve.documents.cleaning import clean_line
from ragserve.documents.pdf.geometry import Grid, Outline, Page, is_unspaced, usual_size
from ragserve.documents.pdf.grids import column_of, with_ruled_tables
from ragserve.documents.pdf.layout import Column, arrange
from ragserve.documents.pdf.margins import without_margins
from ragserve.documents.pdf.prose import SENTENCE_END, Prose, Speller, paragraphs
from ragserve.documents.tables.shapes import SAMPLE_ROWS, header_evidence, locate_header

Item = Heading | Prose | Grid

_SECTION_NUMBER = re.compile(r"^(\d+|[A-Z]\b)(\.\d+)*\.? ")
_FIRST_SENTENCE = re.compile(r".*?(?:[.!?؟][\"'”’)\]]*(?:\^\S+)?(?=\s+[^a-z\s]|$)|[。！？]|$)", re.DOTALL)
_MAX_HEADER_CHARS = 80


def assemble(name: str, outline: Outline, pages: Iterable[Page]) -> Iterator[Block]:
    """A page is held until the next is known, since the end of its last sentence may be there."""
    bookmarks: dict[int, list[Heading]] = defaultdict(list)
    for title, level, number in outline.bookmarks:
        bookmarks[number].append(Heading(clean_line(title), level, number))
    speller = Speller()
    held: list[Item] = []
    held_page, has_text = Page(0), False
    for page, header in without_margins(pages):
        if not has_text and not (page.fragments or page.fields or page.asides):  # Bookmarks alone are no text.
            continue
        if not has_text and 0 < len(title := " ".join(header)) <= _MAX_HEADER_CHARS:
            yield Heading(f"{name} ({title})", 0, page.number)  # A running header often says whose document it is.
        has_text = True
        speller.learn(page.fragments)
        items = _items(page, bookmarks.pop(page.number, []), speller)
        _carry_over(held, items, usual_size(held_page.fragments), speller)
        yield from _blocks(held, held_page, speller)
        held, held_page = items, page
    yield from _blocks(held, held_page, speller)


def _items(page: Page, bookmarks: Sequence[Heading], speller: Speller) -> list[Item]:
    pieces = list(arrange(with_ruled_tables(page.fragments, page.rules, speller), speller))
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
    return items


def _column_items(column: Column, headings: dict[int, Heading], speller: Speller) -> Iterator[Item]:
    start = 0
    for index, line in enumerate(column):
        if id(line) in headings:
            yield from paragraphs(column[start:index], speller)
            yield headings[id(line)]
            start = index + 1
    yield from paragraphs(column[start:], speller)


def _carry_over(before: list[Item], after: list[Item], body_size: float, speller: Speller) -> None:
    last = _last_in_body(before, body_size)
    if isinstance(last, Grid) and after and isinstance(after[0], Grid):
        _continue_table(last, after[0])
    else:
        _finish_sentence(before, after, body_size, speller)


def _last_in_body(items: Sequence[Item], body_size: float) -> Item | None:
    """Footnotes may come after it."""
    return next(
        (item for item in reversed(items) if not (isinstance(item, Prose) and item.size < 0.92 * body_size)), None
    )


def _finish_sentence(before: list[Item], after: list[Item], body_size: float, speller: Speller) -> None:
    """Moves the rest of an unfinished sentence back to where it began."""
    last, first = _last_in_body(before, body_size), after[0] if after else None
    if (
        not (isinstance(last, Prose) and isinstance(first, Prose))
        or first.kind == "item"
        or SENTENCE_END.search(last.text)
    ):
        return
    line = last.text.rpartition("\n")[2]
    sentence = _FIRST_SENTENCE.match(first.text)
    assert sentence
    is_open = is_unspaced(line[-1:]) or (line.count(" ") > 3 and not line.istitle() and not line.isupper())
    ends_well = first.text[:1].islower() or (is_open and SENTENCE_END.search(sentence[0]) and "\n" not in sentence[0])
    if ends_well and abs(first.size - last.size) < 0.1 * last.size and (last.kind != "code" or line[-1:].isalpha()):
        last.text = speller.join([last.text, sentence[0]], is_justified=True)
        first.text = first.text[sentence.end() :].lstrip()
        if not first.text:
            del after[0]


def _continue_table(before: Grid, after: Grid) -> None:
    """Gives a table's next page the header of its first, unless it has a header of its own."""
    places = [column_of(span, before.columns) for span in after.columns]
    if len(after.columns) == len(before.columns):
        places = list(range(len(places)))
    elif len(set(places)) < len(places):
        return
    sample = [row for row in before.rows[:SAMPLE_ROWS] if any(row)]
    place = locate_header(sample)
    header, body = sample[place.start : place.stop], sample[place.stop :]
    rows = [
        [dict(zip(places, row, strict=True)).get(index, "") for index in range(len(before.columns))]
        for row in after.rows
    ]
    if rows[0] in header or header_evidence(rows[0], rows[1:SAMPLE_ROWS] or body) <= 0:
        after.rows, after.columns = header + [row for row in rows if row not in header], before.columns


def _blocks(items: Sequence[Item], page: Page, speller: Speller) -> Iterator[Block]:
    asides = (piece for aside in page.asides for piece in arrange(aside, speller))
    more = (item for piece in asides for item in ([piece] if isinstance(piece, Grid) else paragraphs(piece, speller)))
    for item in (*items, *more):
        if isinstance(item, Prose):
            yield Paragraph(item.text, page.number, kind=item.kind)
        elif isinstance(item, Grid):
            yield from (Row(cells, page.number) for cells in item.rows)
            yield Paragraph("", page.number)
        else:
            yield item
    yield from (Paragraph(field, page.number, end="\n") for field in page.fields)


def _unnumbered(heading: str) -> str:
    return _SECTION_NUMBER.sub("", clean_line(heading)).casefold()
