"""PDF files and pictures, a page at a time: their text layer, or OCR where they have none."""

from collections import defaultdict
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing
from itertools import groupby
from pathlib import Path
from typing import cast

from ragserve.documents import sandbox
from ragserve.documents.blocks import Block, SourceFile
from ragserve.documents.limits import Cause, UnreadableError
from ragserve.documents.pdf import ocr
from ragserve.documents.pdf.assembly import assemble
from ragserve.documents.pdf.geometry import Fault, Outline, Page
from ragserve.documents.sandbox import OverLimitError, over_limit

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
    while first_page <= count:
        with closing(sandbox.run(_extract, path, is_pdf, first_page, not cure, options=source.options)) as items:
            count, bookmarks = cast(Outline, next(items))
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


def _extract(path: Path, is_pdf: bool, first_page: int, may_use_ocr: bool) -> Iterator[Outline | Page]:
    from ragserve.documents.pdf.extraction import pages  # Only the child process loads PDFium.

    return pages(path, first_page, may_use_ocr) if is_pdf else ocr.pictures(path, first_page)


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
