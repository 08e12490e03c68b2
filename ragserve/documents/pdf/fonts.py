"""Finds characters that a font draws as others, by the shapes of PDF's own fonts. Runs in the child process."""

import ctypes
import math
from collections.abc import Iterable, Iterator
from functools import cache, lru_cache
from string import ascii_letters, digits
from typing import Any

import pypdfium2 as pdfium
import pypdfium2.raw as pdfium_c

_Shape = tuple[float, ...]

_MODELS = "Helvetica Times-Roman Helvetica-Bold Times-Bold Helvetica-Oblique Times-Italic Courier Courier-Bold"
_WIDTH, _HEIGHT, _RIM = 8, 12, 0.01
_ALIKE = 0.35
_NEARER_DIGIT, _NEARER_LETTER = 0.62, 0.55  # In hundreds of real fonts, none is this much nearer to another.
_TELLING = "".join(sorted(set(ascii_letters) - set("Iijl")))  # Stretched, bars are all alike.
_CONFUSED = ("aoODQ", "gq9", "bh", "ft", "CG", "B8", "sS5", "zZ2")  # Some typefaces draw these almost the same.
# Cyrillic and Greek letters that look Latin, and the accented ones that a wrong code page puts in their place.
_DRAWN_AS = {character: character for character in digits + _TELLING + "àáâåèéêëíîïðñòó"}
_DRAWN_AS |= dict(zip("аеорсухАВЕКМНОРСТХοΑΒΕΖΗΚΜΝΟΡΤΧ", "aeopcyxABEKMHOPCTXoABEZHKMNOPTX", strict=True))
_BLANK = pdfium_c.FPDF_CreateNewDocument()


def misnamed(document: pdfium.PdfDocument, used: Iterable[tuple[int, str]]) -> Iterator[str]:
    """`used` holds the address of each font on an open page, with each character that it names there."""
    for font, named in used:
        if font and named in _DRAWN_AS:
            shape = _shape(document, ctypes.cast(font, pdfium_c.FPDF_FONT), named)
            if shape and _is_another(shape, _DRAWN_AS[named]):
                yield named


@lru_cache(maxsize=1024)
def _is_another(shape: _Shape, named: str) -> bool:
    def distance(characters: str) -> float:
        return min(math.dist(shape, _model(font, character)) for character in characters for font in _MODELS.split())

    if named.isdigit():
        return (own := distance(named)) >= _ALIKE and distance(digits) < _NEARER_DIGIT * own
    own = distance(named + named.swapcase() + "".join(group for group in _CONFUSED if named in group))
    return own >= _ALIKE and distance(_TELLING + digits[2:]) < _NEARER_LETTER * own


@cache
def _model(font: str, character: str) -> _Shape:
    return _shape(_BLANK, pdfium_c.FPDFText_LoadStandardFont(_BLANK, font.encode()), character)


def _shape(document: pdfium.PdfDocument, font: Any, character: str) -> _Shape:
    """What the font draws for it, stretched over a few pixels, as a unit vector. It is empty if nothing is drawn."""
    item, sides, ink = pdfium_c.FPDFPageObj_CreateTextObj(document, font, 100), [ctypes.c_float() for _ in "lbrt"], b""
    pdfium_c.FPDFText_SetText(item, (ctypes.c_ushort * 2)(ord(character)))
    pdfium_c.FPDFPageObj_GetBounds(item, *sides)
    left, bottom, right, top = (side.value for side in sides)
    x, y = (_WIDTH - 2 * _RIM) / (right - left or 1), (_HEIGHT - 2 * _RIM) / (top - bottom or 1)
    pdfium_c.FPDFPageObj_Transform(item, x, 0, 0, y, _RIM - x * left, _RIM - y * bottom)
    if bitmap := pdfium_c.FPDFTextObj_GetRenderedBitmap(document, None, item, 1):
        size_bytes = pdfium_c.FPDFBitmap_GetStride(bitmap) * pdfium_c.FPDFBitmap_GetHeight(bitmap)
        ink = ctypes.string_at(pdfium_c.FPDFBitmap_GetBuffer(bitmap), size_bytes)[3::4]
        pdfium_c.FPDFBitmap_Destroy(bitmap)
    pdfium_c.FPDFPageObj_Destroy(item)
    length = math.hypot(*ink) * (len(ink) == _WIDTH * _HEIGHT)
    return tuple([level / length for level in ink]) if length else ()
