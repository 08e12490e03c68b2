"""Scans, photographs and screenshots, read by OCR. A TIFF file may hold many pages."""

from collections.abc import Iterator
from pathlib import Path

from ragserve.documents import sandbox
from ragserve.documents.blocks import Block
from ragserve.documents.errors import UnreadableError, corrupt
from ragserve.documents.limits import OCR_BYTES
from ragserve.documents.pdf import ocr
from ragserve.documents.pdf.geometry import Outline, Page
from ragserve.documents.pdf.reader import read_pages
from ragserve.documents.source import SourceFile

_FORMATS = ("PNG", "JPEG", "TIFF", "BMP", "GIF", "WEBP")
_MAX_PIXELS = 60_000_000


def read(source: SourceFile) -> Iterator[Block]:
    if cure := ocr.why_unavailable(source.options):
        raise UnreadableError("scanned", f"it is a picture; {cure}")
    return read_pages(source, _extract)


def _extract(path: Path, first_page: int, may_use_ocr: bool) -> Iterator[Outline | Page]:
    sandbox.require(OCR_BYTES)
    from PIL import Image, ImageOps, UnidentifiedImageError

    Image.MAX_IMAGE_PIXELS = None  # Checked below, once a JPEG has been told to load smaller.
    try:
        file = Image.open(path, formats=_FORMATS)
    except UnidentifiedImageError as error:
        raise corrupt("it cannot be opened as a picture") from error
    count = getattr(file, "n_frames", 1) if file.format == "TIFF" else 1
    yield Outline(count)
    for number in range(first_page, count + 1):
        file.seek(number - 1)
        file.draft("RGB", (ocr.SIDE_PIXELS, ocr.SIDE_PIXELS))
        if file.width * file.height > _MAX_PIXELS:
            raise UnreadableError("too large", f"it has more than {_MAX_PIXELS:,} pixels; save a smaller copy")
        picture = ImageOps.exif_transpose(file)
        if picture.mode.startswith("I"):  # 16 bits a pixel, which a plain conversion would clip to white.
            picture = picture.convert("I").point(lambda value: value / 256)
        picture = picture.convert("RGBA" if picture.has_transparency_data else "L")
        picture.thumbnail((ocr.SIDE_PIXELS, ocr.SIDE_PIXELS))
        paper = Image.new("RGB", picture.size, "white")
        paper.paste(picture, mask=picture if picture.mode == "RGBA" else None)
        del picture
        yield ocr.recognise(paper, number)[0]
