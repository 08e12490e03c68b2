"""Extracts a PDF's pages. Runs in a child process, because PDFium cannot be bounded from inside."""

from collections.abc import Iterator, Sequence
from contextlib import closing, suppress
from pathlib import Path
from string import ascii_letters
from typing import BinaryIO

import pypdfium2 as pdfium
import pypdfium2.raw as pdfium_c

from ragserve.documents import sandbox
from ragserve.documents.blocks import Heading
from ragserve.documents.cleaning import clean_line
from ragserve.documents.limits import OCR_BYTES, corrupt, locked
from ragserve.documents.pdf import ocr
from ragserve.documents.pdf.fonts import Fonts
from ragserve.documents.pdf.fragments import Character, join_characters, place_entry, read_characters, turned
from ragserve.documents.pdf.geometry import Box, Outline, Page
from ragserve.documents.pdf.graphics import Graphics, Rectangle, Sight, read_graphics

_PAGES_PER_OPENING = 200  # PDFium keeps what it has parsed until the document is closed.
_MAX_FRAGMENTS = 20_000
_MAX_ENTRIES = 2000
_MARGIN = 0.12
# A scan can carry a stamp as real text. The more of the page that pictures cover, the longer the stamp may be.
_STAMP_CHARS_BY_COVERAGE = {0.5: 200, 0.15: 30}
_MIN_OUTLINED_LETTERS = 50
_GARBLED_SHARE = 0.1
_GARBLED_RUN, _GARBLED_LETTERS = 12, 3
_NO_LETTERS = set(map(chr, [*range(0x20), *range(0xE000, 0xF900), 0xFFFD]))  # Controls and private characters.


def pages(may_use_ocr: bool, path: Path, first_page: int) -> Iterator[Outline | Page]:
    with path.open("rb") as file:  # Python opens it, because PDFium cannot spell every path.
        with closing(_open(file)) as document:
            yield (count := len(document)), _bookmarks(document)
        for start in range(first_page - 1, count, _PAGES_PER_OPENING):
            with closing(_open(file)) as document, closing(Fonts(document)) as fonts:
                for index in range(start, count)[:_PAGES_PER_OPENING]:
                    try:
                        with closing(document[index]) as page:
                            yield _page(document, fonts, page, index + 1, may_use_ocr)
                    except pdfium.PdfiumError:
                        yield Page(index + 1, fault="corrupt")


def _open(file: BinaryIO) -> pdfium.PdfDocument:
    try:
        document = pdfium.PdfDocument(file)
    except pdfium.PdfiumError as error:
        is_locked = error.err_code in (pdfium_c.FPDF_ERR_PASSWORD, pdfium_c.FPDF_ERR_SECURITY)
        raise (locked() if is_locked else corrupt("it cannot be opened as a PDF")) from error
    document.init_forms()
    return document


def _bookmarks(document: pdfium.PdfDocument) -> dict[int, list[Heading]]:
    by_page: dict[int, list[Heading]] = {}
    for bookmark in document.get_toc():
        destination = bookmark.get_dest()
        if destination and (index := destination.get_index()) is not None:
            with suppress(UnicodeError):
                heading = Heading(clean_line(bookmark.get_title()), bookmark.level + 1, index + 1)
                by_page.setdefault(index + 1, []).append(heading)
    return by_page


def _page(document: pdfium.PdfDocument, fonts: Fonts, source: pdfium.PdfPage, number: int, may_use_ocr: bool) -> Page:
    bounds, graphics = source.get_bbox(), read_graphics(document, source)
    with closing(source.get_textpage()) as layer:
        by_direction = read_characters(layer, bounds, Sight(source, graphics))
    directions = sorted(by_direction, key=lambda direction: -len(by_direction[direction])) or [0]
    main = directions[0]
    wrong = list(fonts.misnamed({(one.shared.font_address, one.text) for one in by_direction[main]}))
    is_garbled = _is_garbled(by_direction[main], [character for character, is_sure in wrong if is_sure])
    page = Page(number, turned(bounds, bounds, main).bottom, width=turned(bounds, bounds, main).right)
    page.rules = [turned(rule, bounds, main) for rule in graphics.rules]
    struck = [turned(area, bounds, main) for area in graphics.struck]
    links = [(turned(area, bounds, main), address) for area, address in graphics.links]
    page.fragments = join_characters(by_direction[main], page.rules, struck, links)
    page.asides = [join_characters(by_direction[direction], [], [], []) for direction in directions[1:]]
    if sum(map(len, [page.fragments, *page.asides])) > _MAX_FRAGMENTS:
        return Page(number, fault="too large")
    if is_garbled:
        page.fault = "garbled"
    elif _is_scan(page, graphics, bounds):
        page.fault = "scanned"
    page = _recognised(source, page, is_upright=main == 0) if page.fault and may_use_ocr else page
    if wrong and not is_garbled:  # OCR would do worse on the rest of the page, or does not know its script.
        page.fault = page.fault or "misnamed"
    printed = list(page.fragments)
    for area, text, name in graphics.entries[:_MAX_ENTRIES]:
        page.fragments += place_entry(printed, turned(area, bounds, main), text, name)
    return page


def _is_garbled(characters: Sequence[Character], wrong: Sequence[str]) -> bool:
    """A font that does not say which letters it draws gives glyph numbers. A few may be bullets or logos."""
    flags = bytes([one.shared.is_unmapped or one.text in _NO_LETTERS for one in characters])
    is_unnamed = sum(flags) > max(_GARBLED_SHARE * len(flags), 2) or b"\1" * _GARBLED_RUN in flags
    return is_unnamed or any(map(str.isdigit, wrong)) or sum(one in ascii_letters for one in wrong) >= _GARBLED_LETTERS


def _is_scan(page: Page, graphics: Graphics, bounds: Rectangle) -> bool:
    if not page.fragments:  # A picture, or letters that were turned into outlines.
        return bool(graphics.pictures) or graphics.paths >= _MIN_OUTLINED_LETTERS
    in_body = (one for one in page.fragments if _MARGIN < one.centre[1] / (page.height or 1) < 1 - _MARGIN)
    chars = sum(len(one.text) for one in in_body)
    coverage = sum(Box(*picture).area for picture in graphics.pictures) / (Box(*bounds).area or 1)
    return any(coverage > least and chars <= stamp for least, stamp in _STAMP_CHARS_BY_COVERAGE.items())


def _recognised(source: pdfium.PdfPage, page: Page, is_upright: bool) -> Page:
    """Real text on a scan is exact, so it takes the place of what OCR reads there."""
    sandbox.require(OCR_BYTES)
    scale = min(ocr.SIDE_PIXELS / max(*source.get_size(), 1), ocr.MAX_DPI / 72)
    seen, is_turned = ocr.recognise(source.render(scale=scale).to_pil(), page.number, scale)
    if page.fault == "garbled":
        return seen if seen.fragments else page
    if is_upright and not is_turned and not source.get_rotation():
        exact = [Box(one.left, one.top, one.right, one.bottom) for one in page.fragments]
        seen.fragments = [one for one in seen.fragments if not any(box.holds(*one.centre) for box in exact)]
        seen.fault = seen.fault if seen.fragments or seen.fault == "illegible" else None
        seen.fragments += page.fragments
        seen.asides, seen.rules = page.asides, page.rules
    return seen
