"""Reads the text in a picture with RapidOCR, whose package holds its models. It reads in a child process."""

import math
from collections.abc import Iterator
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from statistics import median
from typing import TYPE_CHECKING, Any

from ragserve.documents import limits, sandbox
from ragserve.documents.blocks import ReadOptions
from ragserve.documents.limits import UnreadableError, corrupt, internal_error
from ragserve.documents.pdf.geometry import Fault, Fragment, Outline, Page
from ragserve.units import format_size

if TYPE_CHECKING:
    from PIL.Image import Image

SIDE_PIXELS = 1760
MAX_DPI = 200
_SURE, _LEGIBLE = 0.9, 0.7
_BOX_TO_FONT = 0.7
_MAX_PIXELS = 60_000_000

Line = tuple[str, float, list[tuple[float, float]]]
"""Its text, the model's confidence, and its corners, clockwise from the top left."""


def is_installed() -> bool:
    return all(map(find_spec, ("rapidocr", "onnxruntime")))


def why_unavailable(options: ReadOptions) -> str | None:
    """What the user must do to have OCR, or None if it can be used."""
    if not is_installed():
        return 'to have it read by OCR, run `pip install ".[ocr]"` in ragserve\'s folder'
    if options.worker_bytes < limits.OCR_BYTES:
        return f"OCR needs {format_size(limits.OCR_BYTES)} to spare, so raise `ram`"
    return None


def pictures(path: Path, first_page: int) -> Iterator[Outline | Page]:
    """Scans, photographs and screenshots. A TIFF file may hold many pages."""
    sandbox.require(limits.OCR_BYTES)
    from PIL import Image, ImageOps, UnidentifiedImageError

    Image.MAX_IMAGE_PIXELS = None  # Checked below, once a JPEG has been told to load smaller.
    try:
        file = Image.open(path, formats=limits.PICTURE_FORMATS)
    except UnidentifiedImageError as error:
        raise corrupt("it cannot be opened as a picture") from error
    count = getattr(file, "n_frames", 1) if file.format == "TIFF" else 1
    yield count, {}
    for number in range(first_page, count + 1):
        file.seek(number - 1)
        file.draft("RGB", (SIDE_PIXELS, SIDE_PIXELS))
        if file.width * file.height > _MAX_PIXELS:
            raise UnreadableError("too large", f"it has more than {_MAX_PIXELS:,} pixels; save a smaller copy")
        picture = ImageOps.exif_transpose(file)
        if picture.mode.startswith("I"):  # 16 bits a pixel, which a plain conversion would clip to white.
            picture = picture.convert("I").point(lambda value: value / 256)
        picture = picture.convert("RGBA" if picture.has_transparency_data else "L")
        picture.thumbnail((SIDE_PIXELS, SIDE_PIXELS))
        paper = Image.new("RGB", picture.size, "white")
        paper.paste(picture, mask=picture if picture.mode == "RGBA" else None)
        del picture
        yield recognise(paper, number)[0]


def recognise(picture: "Image", number: int, scale: float = 1) -> tuple[Page, bool]:
    """The page, in units of `scale` pixels, and whether it had to be turned to be read."""
    sandbox.allow_cpu(limits.MAX_OCR_PAGE_CPU_S)
    attempts = []
    for degrees in (0, 180, 90, 270):
        lines = _lines(turned := picture.rotate(degrees, expand=True))
        level = [line for line in lines if line[1] >= _SURE and _is_level(line)]
        attempts.append((sum(len(text) for text, _, _ in level), degrees, turned.height, lines))
        if 2 * len(level) >= len(lines):
            break
    _, degrees, height, lines = max(attempts, key=lambda attempt: attempt[0])
    legible = [line for line in lines if line[1] >= _LEGIBLE and line[0].strip()]
    is_partial = 5 * len(legible) < 4 * len(lines)
    fault: Fault | None = "illegible" if is_partial else "ocr" if legible else None
    return Page(number, height / scale, _fragments(legible, scale), fault=fault), degrees != 0


def _is_level(line: Line) -> bool:
    text, _, (first, second, third, _) = line
    return len(text) < 3 or math.dist(first, second) > math.dist(second, third)


def _lines(picture: "Image") -> list[Line]:
    found = _engine()(picture.convert("RGB"))
    return list(zip(found.txts, found.scores, found.boxes.tolist(), strict=True)) if getattr(found, "txts", ()) else []


@cache
def _engine() -> Any:
    settings = {
        "Global.log_level": "error",
        "Global.use_cls": False,  # It turns single lines, and leaves their order upside down.
        "Global.text_score": 0.0,
        "Det.limit_type": "max",
        "Rec.rec_batch_num": 1,
        "EngineConfig.onnxruntime.intra_op_num_threads": 1,
    }
    try:
        from rapidocr import RapidOCR

        return RapidOCR(params=settings)
    except Exception as error:
        raise internal_error("OCR could not start", repr(error)) from error


def _fragments(lines: list[Line], scale: float) -> list[Fragment]:
    """With the page's skew taken out, and one size for lines that differ only by their boxes' noise."""
    if not lines:
        return []
    edges = sorted((corners[:2] for _, _, corners in lines), key=lambda edge: math.dist(*edge))[len(lines) // 2 :]
    slope = median((y1 - y0) / max(x1 - x0, 1) for (x0, y0), (x1, y1) in edges)
    heights = [_BOX_TO_FONT * math.dist(*corners[1:3]) / scale for _, _, corners in lines]
    usual = median(heights)
    fragments = []
    for order, ((text, _, corners), height) in enumerate(zip(lines, heights, strict=True)):
        xs = [(x + slope * y) / scale for x, y in corners]
        middle = sum(y - slope * x for x, y in corners) / 4 / scale
        size = usual if 0.65 < height / usual < 1.4 else height
        margin = min(size / 4, (max(xs) - min(xs)) / 4)
        top, bottom = middle - size / 2, middle + size / 2
        fragments.append(Fragment(text.strip(), min(xs) + margin, top, max(xs) - margin, bottom, size, order))
    return fragments
