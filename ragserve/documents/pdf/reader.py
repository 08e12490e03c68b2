"""PDF files and pictures into blocks, a page at a time: their text layer, or OCR where they have none."""

import re
from collections import Counter, defaultdict, deque
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from itertools import dropwhile, groupby, pairwise, takewhile
from pathlib import Path
from statistics import median_low
from typing import NamedTuple, cast

from ragserve.documents import sandbox
from ragserve.documents.blocks import Block, Heading, Paragraph, SourceFile
from ragserve.documents.cleaning import clean_line
from ragserve.documents.limits import Cause, UnreadableError
from ragserve.documents.pdf import geometry, ocr
from ragserve.documents.pdf.geometry import Band, Fault, Fragment, Grid, Page, as_line, bands, usual_size
from ragserve.documents.pdf.layout import arrange, column_of, with_ruled_tables
from ragserve.documents.pdf.prose import SENTENCE_END, Speller, is_unspaced, paragraphs
from ragserve.documents.sandbox import OverLimitError, over_limit
from ragserve.documents.tables.model import SAMPLE_ROWS, UNITS, filled, header_evidence, locate_header

_MAX_RESTARTS = 3
_SPANS_LISTED = 12
_FAULTS: dict[Fault, tuple[Cause, str]] = {
    "scanned": ("scanned", "no text layer on {pages}; {ocr}"),
    "garbled": ("garbled", "a font on {pages} names the wrong letters or none, so its text may be wrong; {ocr}"),
    "misnamed": ("garbled", "a font on {pages} names the wrong letters in places; check what matters in the original"),
    "corrupt": ("corrupt", "damaged content on {pages}; save or copy the file again"),
    "ocr": ("scanned", "OCR read {pages}, and may have misread a letter or digit; check what matters in the original"),
    "illegible": ("scanned", "OCR could not read all of {pages}; it needs sharp Latin, Chinese or Japanese print"),
}

Item = Heading | Paragraph | Grid

_SECTION_NUMBER = re.compile(r"^(\d+|[A-Z]\b)(\.\d+)*\.? ")
_FIRST_SENTENCE = re.compile(r".*?(?:[.!?؟][\"'”’)\]]*(?:\^\S+)?(?=\s+[^a-z\s]|$)|[。！？]|$)", re.DOTALL)
_COVER_LINES = 7
_MAX_HEADER_CHARS, _MAX_FOOT_CHARS = 80, 160
_NEIGHBOURS = 2  # Odd and even pages may differ.
_MAX_LINES = 3
_MAX_OFFSET = 50  # Further from its page's own, a number beside a name may be an invoice's.
_MARGIN, _NUMBER_MARGIN = 0.13, 0.22  # Of the page's height.
_SMALL_POINTS = 12
_NUMBER = re.compile(r"\d{1,6}")
_ALONE = re.compile(
    r"[-–—\[( ]*(?:(?:page|p\.|seite|página|pagina)\s*)?(\d{1,4}|[ivx]{1,5})( ?/ ?\d{1,4}| \D{2,3} \d{1,4})?[-–—\]) ]*",
    re.I,
)
_SET_OFF = re.compile(r"\bpage \d|(?<!\w{3})[-–—|·•] ?\d+$|^\d+ ?[-–—|·•]|\d ?(/|of) ?\d+$", re.I)


def read(source: SourceFile) -> Iterator[Block]:
    faulty: dict[Fault, list[int]] = defaultdict(list)
    has_text = False
    with source.on_disk() as path, closing(_pages(source, path, faulty)) as pages:
        for block in assemble(source.stem, pages):
            has_text = True
            yield block
    for fault, numbers in faulty.items():
        if not has_text:
            raise _report(fault, numbers, source)
        source.warn(str(_report(fault, numbers, source)))


def _pages(source: SourceFile, path: Path, faulty: dict[Fault, list[int]]) -> Generator[Page, None, None]:
    """After a page that ends the process, a new one takes over. Pages with a fault are noted in `faulty`."""
    is_pdf, cure = source.suffix == ".pdf" or source.head(5) == b"%PDF-", ocr.why_unavailable(source.options)
    if cure and not is_pdf:
        raise UnreadableError("scanned", f"it is a picture; {cure}")
    first_page = count = 1
    extract = partial(sandbox.call, "pdf.extraction:pages", not cure) if is_pdf else ocr.pictures
    while first_page <= count:
        with closing(sandbox.run(extract, path, first_page, options=source.options)) as items:
            count, bookmarks = cast(geometry.Outline, next(items))
            for number in range(first_page, count + 1):
                try:
                    page = cast(Page, next(items))
                except OverLimitError:
                    page = Page(number, fault="too large")
                except StopIteration:  # The page before has ended the process.
                    break
                if page.fault:
                    faulty[page.fault].append(number)
                if page.fault in ("ocr", "illegible"):
                    source.options.progress(f"OCR of {source.name}", number, count)
                if len(faulty.get("too large", ())) > _MAX_RESTARTS:
                    raise _report("too large", faulty["too large"], source)
                page.bookmarks, first_page = bookmarks.get(number, ()), number + 1
                yield page


def _report(fault: Fault, numbers: Sequence[int], source: SourceFile) -> UnreadableError:
    """Names the pages like `page 2` or `pages 2, 5-9`."""
    runs = [[number for _, number in run] for _, run in groupby(enumerate(numbers), lambda pair: pair[1] - pair[0])]
    spans = [f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs[:_SPANS_LISTED]]
    more = " and others" if len(runs) > _SPANS_LISTED else ""
    pages = f"{'page' if len(numbers) == 1 else 'pages'} {', '.join(spans)}{more}"
    if fault == "too large":
        return over_limit(source.options.worker_bytes, pages)
    cause, detail = _FAULTS[fault]
    cure = ocr.why_unavailable(source.options) or "OCR read nothing there either"
    return UnreadableError(cause, detail.format(pages=pages, ocr=cure))


def assemble(name: str, pages: Iterable[Page]) -> Iterator[Block]:
    """What recurs in the margins goes. A page is held until the next is known, since a sentence or table may run on."""
    speller = Speller()
    held: list[Item] = []
    body_size, has_text = 0.0, False
    for page, header in _without_margins(pages):
        if not has_text and not (page.fragments or page.asides):  # Bookmarks alone are no text.
            continue
        if not has_text and (title := " ".join(header)):  # A running header often says whose document it is.
            is_short, number = len(title) <= _MAX_HEADER_CHARS, page.number
            yield Heading(f"{name} ({title})", 0, number) if is_short else Paragraph(title, number, kind="margin")
        has_text = True
        speller.learn(page.fragments)
        items = _items(page, speller)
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


def _items(page: Page, speller: Speller) -> list[Item]:
    pieces = list(arrange(with_ruled_tables(page.fragments, page.rules, speller), page.rules, speller))
    lines = [line for piece in pieces if not isinstance(piece, Grid) for line in piece]
    keys = [_unnumbered(line.text) for line in lines] if page.bookmarks else []
    items: list[Item] = []
    placed: dict[int, Heading] = {}
    start = 0
    for heading in page.bookmarks:  # Its heading goes where the page spells it out, or else at the top.
        if (key := _unnumbered(heading.text)) in keys[start:]:
            start = keys.index(key, start) + 1
            placed[id(lines[start - 1])] = Heading(lines[start - 1].text, heading.level, page.number)
        elif not placed:
            items.append(heading)
    body_size = usual_size(page.fragments)
    for piece in pieces:
        if isinstance(piece, Grid):
            items.append(piece)
            continue
        more: list[Item] = []
        for spelt, run in groupby(piece, lambda line: placed.get(id(line))):
            more += [spelt] if spelt else paragraphs(list(run), speller)
        _finish_sentence(items, more, body_size, speller)
        items += more
    feet = cast(list[Paragraph], list(takewhile(lambda item: isinstance(item, Paragraph), reversed(items))))
    is_short = sum(len(item.text) for item in feet) <= _MAX_FOOT_CHARS and all(item.kind == "prose" for item in feet)
    if is_short and len(feet) < len(items) and isinstance(items[-len(feet) - 1], Grid):  # Lines under it are its foot.
        items[len(items) - len(feet) :] = (replace(item, kind="margin") for item in feet[::-1])
    for piece in (piece for aside in page.asides for piece in arrange(aside, (), speller)):
        items += [piece] if isinstance(piece, Grid) else (replace(one, size=0) for one in paragraphs(piece, speller))
    centred = (one for one in lines if abs(one.centre[0] - page.width / 2) < one.size and one.left > page.width / 4)
    is_cover = page.number == 1 and len(list(centred)) >= _COVER_LINES  # Its large type heads no section.
    for index, item in enumerate(items):
        if isinstance(item, Grid):
            item.rows = [replace(row, page=page.number) for row in item.rows]
        elif isinstance(item, Paragraph):
            items[index] = replace(item, page=page.number, size=0 if is_cover else item.size)
    return items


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


class _Edge(NamedTuple):
    """The outermost lines at the top or the bottom of a page, outermost first."""

    page: Page
    lines: list[Band]
    body: list[Band]
    is_top: bool


def _without_margins(pages: Iterable[Page]) -> Iterator[tuple[Page, list[str]]]:
    """Each page, and the words of the running header that it had."""
    window, waiting = deque[tuple[_Edge, _Edge]](maxlen=2 * _NEIGHBOURS + 1), deque[tuple[_Edge, _Edge]]()
    for page in pages:
        page.fragments = _without_line_numbers(page.fragments)
        lines = bands(page.fragments)
        window.append((_edge(page, lines, is_top=True), _edge(page, lines[::-1], is_top=False)))
        waiting.append(window[-1])
        if len(waiting) > _NEIGHBOURS:
            yield _trimmed(waiting.popleft(), window)
    while waiting:
        yield _trimmed(waiting.popleft(), window)


def _without_line_numbers(fragments: list[Fragment]) -> list[Fragment]:
    """Line numbers count evenly down a margin of their own, and pay no heed to where sentences begin."""
    numbers = sorted((one for one in fragments if one.text.isdecimal() and len(one.text) < 5), key=lambda one: one.top)
    prose = [one for one in fragments if one.text.count(" ") > 4]
    if not (numbers and prose):
        return fragments
    left, right = median_low(one.left for one in prose), max(one.right for one in prose)
    for side in ([one for one in numbers if one.right < left], [one for one in numbers if one.left > right]):
        steps = Counter(int(after.text) - int(before.text) for before, after in pairwise(side))
        step = steps.most_common(1)[0][0] if steps else 5
        counted = {id(one) for one in side if step in (1, 2, 5, 10) and int(one.text) % step == 0}
        lines = bands(one for one in fragments if id(one) not in counted) if counted else []
        runs_on = [
            len(band) == len(above) == 1 and above[0].text.count(" ") > 4 and above[0].text[-1] not in ".!?:;"
            for above, band in pairwise(lines)
            if any(abs(one.bottom - band[0].bottom) < one.size for one in side)
        ]
        is_even = 4 * steps[step] >= 3 * steps.total() and len(side) >= (3 if step == 1 else 1)
        is_prose = 5 * sum(band[0].text[:1].islower() for band in lines) > len(lines)  # Not a list or a contents page.
        if is_even and runs_on and 3 * sum(runs_on) > len(runs_on) and is_prose:
            fragments = [one for one in fragments if id(one) not in counted]
    return fragments


def _edge(page: Page, lines: list[Band], is_top: bool) -> _Edge:
    outer: list[Band] = []
    for band in lines[:_MAX_LINES]:
        depth = band[0].centre[1] / (page.height or 1)
        margin = _NUMBER_MARGIN if len(band) == 1 and _ALONE.fullmatch(band[0].text) else _MARGIN
        if (depth if is_top else 1 - depth) > margin and (is_top or outer):  # A printed web page ends anywhere.
            break
        outer.append(band)
    return _Edge(page, outer, lines[: _MAX_LINES + 2], is_top)


def _trimmed(edges: tuple[_Edge, _Edge], window: Sequence[tuple[_Edge, _Edge]]) -> tuple[Page, list[str]]:
    page, others = edges[0].page, [other for other in window if other is not edges]
    top, bottom = (_running(edge, [other[side] for other in others]) for side, edge in enumerate(edges))
    removed = {id(fragment) for band in top + bottom for fragment in band}
    kept = [fragment for fragment in page.fragments if id(fragment) not in removed]
    # Text that is alone on its page is that page's content, unless other pages have it beside theirs.
    if not (kept or page.fault or any(len(other[0].body) > len(top + bottom) for other in others)):
        return page, []
    page.fragments, words = kept, (one.text for band in top for one in band)
    return page, [text for text in words if not (_ALONE.fullmatch(text) or _SET_OFF.search(text))]


def _running(edge: _Edge, others: Sequence[_Edge]) -> list[Band]:
    page, count = edge.page, 0
    twins = [(twin, other.page.number - page.number) for other in others for twin in other.lines]
    for band in edge.lines:
        matches = (_recurs(band, page, twin, pages_apart, edge.is_top) for twin, pages_apart in twins)
        if not (_is_own_number(band, page, edge.is_top) or any(matches)):
            break
        count += 1
    while count and not _is_set_off(edge, count):
        count -= 1
    return edge.lines[:count]


def _is_own_number(band: Band, page: Page, is_top: bool) -> bool:
    if not (match := _ALONE.fullmatch(band[0].text) if len(band) == 1 else None):
        return False
    is_far_out = is_top or band[0].bottom > (1 - _NUMBER_MARGIN) * page.height
    is_own = is_far_out and (match[1] == str(page.number) or (match[1].islower() and not is_top))
    # Pages that were cut from a longer file keep its numbers.
    is_centred = abs(band[0].centre[0] - page.width / 2) < 2 * band[0].size <= 2 * _SMALL_POINTS and len(match[1]) < 4
    return is_own or (is_centred and not is_top and len(page.fragments) > _MAX_LINES)


def _recurs(band: Band, page: Page, twin: Band, pages_apart: int, is_top: bool) -> bool:
    """Whether `twin` is in the same place and says the same, but for a number that counts the pages."""
    is_in_margin = is_top or band[0].bottom > (1 - _MARGIN) * page.height
    is_level = abs(band[0].top - twin[0].top) <= band[0].size
    if is_top and not is_level:
        return False
    for one, other in ((band[0], twin[0]), (band[-1], twin[-1])):  # Beside a page number, a chapter's name may change.
        are_numbers = len(band) <= 3 and _ALONE.fullmatch(one.text) and _ALONE.fullmatch(other.text)
        counts_pages = are_numbers and _steps(one.text, other.text) - {0} == {pages_apart}
        if counts_pages and (len(band) == 1 or int(_NUMBER.findall(one.text)[0]) < page.number + _MAX_OFFSET):
            return True
    text, twin_text = as_line(band).text, as_line(twin).text
    if text == twin_text:  # Larger type is a title that two slides share, and each page's table needs its units.
        is_title = band[0].size > max(1.3 * usual_size(page.fragments), _SMALL_POINTS)
        return is_in_margin and is_level and not is_title and not UNITS.search(text)
    steps = _steps(text, twin_text) - {0}
    if len(steps) != 1 or _NUMBER.sub("", text) != _NUMBER.sub("", twin_text):
        return False
    is_small = not is_top and band[0].size < usual_size(page.fragments)
    if steps != {pages_apart}:  # Pages may have been taken out.
        return is_in_margin and is_level and is_small and min(steps) / pages_apart > 1 and text.count(" ") > 2
    ends_in_number = not is_top and text.count(" ") > 2 and _NUMBER.fullmatch(text.rpartition(" ")[2])
    return bool(ends_in_number or (is_in_margin and (is_small or _SET_OFF.search(text))))


def _steps(text: str, other: str) -> set[int]:
    pairs = zip(_NUMBER.findall(text), _NUMBER.findall(other), strict=False)
    return {int(after) - int(before) for before, after in pairs}


def _is_set_off(edge: _Edge, count: int) -> bool:
    """A table's repeated header, or a line that happens to recur, is as close to the text as any other line."""
    last, *inner = edge.body[count - 1 : count + 2]
    if not inner:
        return True

    def gap(outer: Band, further_in: Band) -> float:
        return geometry.gap_between(outer, further_in) if edge.is_top else geometry.gap_between(further_in, outer)

    is_in_table = len(last) > 1 and len(inner) > 1 and len(inner[0]) > 1
    return gap(last, inner[0]) > max(0.7 * last[0].size, 1.5 * gap(*inner) if is_in_table else 0)
