"""Turns a file's blocks into passages, titled by the headings above them. Those of a table each name its columns."""

import re
from collections import deque
from collections.abc import Generator, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import chain, groupby, islice, zip_longest
from pathlib import Path
from typing import cast

from ragserve.documents.blocks import Block, Heading, Kind, Paragraph, ReadOptions, Row, Warn, stem_of
from ragserve.documents.cleaning import clean_line, clean_text
from ragserve.documents.extents import Passage, continues_list, guess_blocks
from ragserve.documents.limits import UnreadableError
from ragserve.documents.reading import Describe, read_blocks
from ragserve.documents.splitter import Splitter
from ragserve.documents.tables.model import SAMPLE_ROWS, UNITS, Cells, Table, find_table
from ragserve.records import TextBlock

_MAX_MARGIN_LINES = 50
_VISIBLE = re.compile(r"\S")
_MAX_NAME_CHARS = 200

_Entry = tuple[Row, tuple[Row, ...]]


def read_passages(
    path: Path, splitter: Splitter, warn: Warn, options: ReadOptions | None = None, describe: Describe | None = None
) -> Generator[Passage, None, None]:
    """The passages of a file, read as they are asked for. May raise `UnreadableError` at any point.

    `describe` is told what the file says of itself, such as its `title`, or a message's `date`.
    """
    passage = None
    for passage in assemble(stem_of(path), read_blocks(path, warn, options, describe), splitter):
        yield passage
    if passage is None:
        raise UnreadableError("empty", "it holds no text")


def assemble(name: str, blocks: Iterable[Block], splitter: Splitter) -> Iterator[Passage]:
    """The passages of a document's blocks. `name` is its title until a block gives it another."""
    before, margins = None, list[str]()
    for passage in _cut(name, blocks, splitter, margins):
        if before:
            is_in_list = passage.continues == ("section",) and continues_list(before, passage)
            passage = replace(passage, continues=("section", "list")) if is_in_list else passage
            yield before if "table" in passage.continues else _with_margins(before, margins, splitter)
        before = passage
    if before:
        yield _with_margins(before, margins, splitter)
    title = before.title if before else splitter.title([clean_line(name)])
    for text in splitter.split(title, ["\n".join(margins)]) if margins else ():
        yield Passage(text, title, before.page if before else None)


def _with_margins(passage: Passage, margins: list[str], splitter: Splitter) -> Passage:
    """A letterhead or a table's foot may hold a fact, so it joins the first passage that has room for it."""
    if not margins or not splitter.fits(passage.title, text := "\n\n".join([passage.text, *margins])):
        return passage
    margins.clear()
    return replace(passage, text=text)


def _cut(name: str, blocks: Iterable[Block], splitter: Splitter, margins: list[str]) -> Iterator[Passage]:
    """Each passage. What stands in a margin is added to `margins`."""
    outline = _OpenHeadings(name, splitter)
    units: list[str] = []  # They hold for the tables that follow with nothing in between.
    for (kind, page), run in groupby(blocks, _run_of):
        if kind is Heading:
            units = []
            for heading in cast(Iterator[Heading], run):
                yield from outline.enter(heading)
        elif kind is None:
            for line in (clean_line(paragraph.text) for paragraph in cast(Iterator[Paragraph], run)):
                margins += [line] * (line not in margins)
                if len(margins) == _MAX_MARGIN_LINES:  # No passage will have room for so many.
                    title = outline.title()
                    yield from (Passage(text, title, page) for text in splitter.split(title, ["\n".join(margins)]))
                    margins.clear()
        elif kind is Paragraph:
            title = outline.title()
            kinds = _Kinds()
            for text in splitter.split(title, map(kinds.note, cast(Iterator[Paragraph], run))):
                units = []
                yield outline.passage(title, text, page, kinds.blocks(text))
        else:
            rows = cast(Iterator[Row], run)
            table = find_table(chain([first := next(rows)], rows))
            captions = table.captions or units
            units = list(filter(UNITS.search, captions))
            title = outline.title(*captions)
            for text in splitter.split(title, (f"{caption}\n" for caption in table.captions if caption not in title)):
                yield outline.passage(title, text, first.page)
            for part, (text, page) in enumerate(split_table(title, table, splitter, first.page)):
                block: TextBlock = (0, len(text), "table" if any(table.header) else "rows")
                passage = outline.passage(title, text, page, (block,))
                yield replace(passage, continues=("section", "table")) if part else passage
    yield from outline.close(0)


def _run_of(block: Block) -> tuple[type | None, int | None]:
    """Only a table runs on across pages."""
    is_margin = isinstance(block, Paragraph) and block.kind == "margin"
    return None if is_margin else type(block), None if isinstance(block, Row) else block.page


class _Kinds:
    """Follows paragraphs through the splitter. That changes only white space, so the other characters are counted."""

    def __init__(self) -> None:
        self._runs: deque[tuple[Kind, int]] = deque()

    def note(self, paragraph: Paragraph) -> str:
        text = clean_text(paragraph.text)
        if count := _visible_chars(text):
            same = self._runs and self._runs[-1][0] == paragraph.kind
            self._runs.append((paragraph.kind, count + (self._runs.pop()[1] if same else 0)))
        return text + paragraph.end

    def blocks(self, text: str) -> tuple[TextBlock, ...]:
        """The lists, code and tables in the next passage."""
        if self._runs and self._runs[0][0] == "prose" and (rest := self._runs[0][1] - _visible_chars(text)) >= 0:
            self._runs.popleft()
            self._runs.extendleft([("prose", rest)] if rest else [])
            return guess_blocks(text)
        places = [character.start() for character in _VISIBLE.finditer(text)]
        blocks: list[TextBlock] = []
        while places and self._runs:
            kind, count = self._runs.popleft()
            own, places = places[:count], places[count:]
            start, end = own[0], own[-1] + 1
            if count > len(own):
                self._runs.appendleft((kind, count - len(own)))
            if kind == "prose":
                blocks += [(start + left, start + right, found) for left, right, found in guess_blocks(text[start:end])]
            else:
                blocks.append((start, end, "list" if kind == "item" else "code"))
        return tuple(blocks)


def _visible_chars(text: str) -> int:
    return len("".join(text.split()))


class _OpenHeadings:
    """The open headings. One that no title has shown whole when it closes becomes a passage, so it is not lost."""

    def __init__(self, name: str, splitter: Splitter) -> None:
        self._splitter = splitter
        self._name = clean_line(name)
        self._open = [Heading(self._name, 0)]
        self._unseen: set[Heading] = set()
        self._has_text = False  # Since the last heading.

    def enter(self, heading: Heading) -> Iterator[Passage]:
        yield from self.close(heading.level)
        self._open.append(Heading(clean_line(heading.text), heading.level, heading.page))
        self._has_text = False
        if self._open[-1].text != self._name:
            self._unseen.add(self._open[-1])

    def close(self, level: int) -> Iterator[Passage]:
        while self._open and self._open[-1].level >= level:
            heading = self._open.pop()
            if heading in self._unseen:
                self._unseen.remove(heading)
                title = self.title()
                for text in self._splitter.split(title, [heading.text]):
                    yield self.passage(title, text, heading.page)

    def title(self, *innermost: str) -> str:
        texts = [*(heading.text for heading in self._open), *innermost]
        return self._splitter.title(list(dict.fromkeys(filter(None, texts))))

    def passage(self, title: str, text: str, page: int | None, blocks: tuple[TextBlock, ...] = ()) -> Passage:
        self._unseen = {heading for heading in self._unseen if heading.text not in title}
        continues, self._has_text = self._has_text, True
        return Passage(text, title, page, blocks, ("section",) if continues else ())


def split_table(title: str, table: Table, splitter: Splitter, page: int | None) -> Iterator[tuple[str, int | None]]:
    """Passages of whole rows, each under the header and the rows' sections, with their pages."""
    first, header = list(islice(table.rows, SAMPLE_ROWS)), table.header
    if not first or max(map(len, header), default=0) > _MAX_NAME_CHARS:
        # A lone row names no columns, and nor does the prose in a table that only lays out a page.
        rows = chain([header], _lines(chain(first, table.rows)))
        texts = splitter.split(title, (" | ".join(filter(None, cells)) + "\n" for cells in rows))
        yield from ((text, page) for text in texts)
        return
    is_short = len(first) < SAMPLE_ROWS and first[0][0].page == first[-1][0].page
    if is_short and splitter.count(_render([header, *_lines(first)])) + len(first) <= splitter.room(title):
        # Most tables fit whole, and then no row need be counted.
        yield from ((text, first[0][0].page) for text in _fit_rows(title, header, first, splitter))
        return
    for page, entries in groupby(chain(first, table.rows), lambda entry: entry[0].page):
        for batch in _batches(title, header, entries, splitter):
            yield from ((text, page) for text in _fit_rows(title, header, batch, splitter))


def _batches(title: str, header: Cells, entries: Iterable[_Entry], splitter: Splitter) -> Iterator[list[_Entry]]:
    """As many rows at a time as a passage is likely to hold."""

    def cost(row: Row) -> int:
        return splitter.count(_render([header, row.cells]).rpartition("\n")[2]) + 1

    batch, used, room = list[_Entry](), 0, splitter.room(title) - splitter.count(_render([header]))
    for row, sections in entries:
        needed = cost(row) + sum(cost(section) for section in sections if not (batch and section in batch[-1][1]))
        if batch and used + needed > room:
            yield batch
            batch, used, needed = [], 0, sum(map(cost, (*sections, row))) if sections else needed
        batch.append((row, sections))
        used += needed
    yield batch


def _lines(entries: Iterable[_Entry]) -> Iterator[Cells]:
    shown: tuple[Row, ...] = ()
    for row, sections in entries:
        yield from (section.cells for section in sections if section not in shown)
        yield row.cells
        shown = sections


def _fit_rows(title: str, header: Cells, entries: Sequence[_Entry], splitter: Splitter) -> Iterator[str]:
    if splitter.fits(title, text := _render([header, *_lines(entries)])):
        yield text
    elif half := len(entries) // 2:
        yield from _fit_rows(title, header, entries[:half], splitter)
        yield from _fit_rows(title, header, entries[half:], splitter)
    else:
        [(row, sections)] = entries
        label = " ".join([*(section.cells[0] for section in sections), row.cells[0]])
        yield from _fit_columns(title, header, [label, *row.cells[1:]], splitter)


def _fit_columns(title: str, header: Cells, cells: Cells, splitter: Splitter) -> Iterator[str]:
    """One row that no passage can hold, a few columns at a time. Its first cell, if short, identifies each part."""
    columns = [column for column in zip_longest(header, cells, fillvalue="") if column[1]]
    has_key = len(columns) > 1 and splitter.count(" ".join(columns[0])) <= splitter.max_tokens // 8
    key = [columns.pop(0)] if has_key else []

    def render(part: Sequence[tuple[str, str]]) -> str:
        return _render(list(zip(*key, *part, strict=True)))

    part: list[tuple[str, str]] = []
    for name, cell in columns:
        if part and not splitter.fits(title, render([*part, (name, cell)])):
            yield render(part)
            part = []
        if part or splitter.fits(title, render([(name, cell)])):
            part.append((name, cell))
        elif splitter.count(frame := render([(name, "…")])) <= splitter.max_tokens // 4:
            for piece in splitter.split(f"{title}\n{frame}", [cell]):
                text = render([(name, piece)])
                yield text if splitter.fits(title, text) else piece
        else:
            yield from splitter.split(title, [render([(name, cell)])])
    if part:
        yield render(part)


def _render(rows: Sequence[Cells]) -> str:
    """One line a row, without the columns that are empty in all of them, or a header that names none."""
    rows = rows if any(rows[0]) else rows[1:]
    columns = [column for column in zip_longest(*rows, fillvalue="") if any(column)]
    return "\n".join(" | ".join(cells) for cells in zip(*columns, strict=True)).rstrip()
