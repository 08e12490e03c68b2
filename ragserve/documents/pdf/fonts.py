"""Finds characters that a font draws as others. Runs in the child process.

A PDF names its glyphs in a table that nothing on the page shows. Each glyph that bears a name in use is drawn, and is
compared with PDF's standard fonts. For a script that those lack, the evidence is the embedded font's own table, and
whether unlike glyphs bear one name.
"""

import ctypes
import math
import re
from array import array
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from functools import cache, cached_property, lru_cache, partial
from itertools import combinations
from string import ascii_letters, digits, punctuation
from typing import Any
from unicodedata import normalize

import pypdfium2 as pdfium
import pypdfium2.raw as pdfium_c

from ragserve.documents.pdf.fragments import get_code, get_origin
from ragserve.units import MIB

_Shape = tuple[float, ...]

_MODELS = "Helvetica Times-Roman Helvetica-Bold Times-Bold Helvetica-Oblique Times-Italic Courier Courier-Bold"
_DIGIT_MODELS = f"{_MODELS} Helvetica-BoldOblique Times-BoldItalic Courier-Oblique Courier-BoldOblique"
_WIDTH, _HEIGHT, _RIM = 8, 12, 0.01
_NO_INK = (0,) * (_WIDTH * _HEIGHT)
_SAME, _ALIKE = 0.175, 0.35
_NEARER_DIGIT, _NEARER_LETTER = 0.62, 0.55  # In hundreds of real fonts, none is this much nearer to another.
_NEARER_ALONE = 0.8  # Nor, in 660 glyphs, is a digit this much nearer to another.
_TELLING = "".join(sorted(set(ascii_letters) - set("Iijl")))  # Stretched, bars are all alike.
_CONFUSED = ("aoODQ", "gq9", "bh", "ft", "CG", "B8", "sS5", "zZ2")  # Some typefaces draw these almost the same.
# Cyrillic and Greek letters that look Latin, and the accented ones that a wrong code page puts in their place.
_DRAWN_AS = {character: character for character in digits + punctuation + _TELLING + "àáâåèéêëíîïðñòó"}
_DRAWN_AS |= dict(zip("аеорсухАВЕКМНОРСТХοΑΒΕΖΗΚΜΝΟΡΤΧ", "aeopcyxABEKMHOPCTXoABEZHKMNOPTX", strict=True))
_ONE_SHAPE = re.compile("[0-9A-Za-z\xc0-\u05ea\u3041-\u9fff\uac00-\ud7a3]")  # Arabic and Indic ones have several.
_LARGE_SCRIPTS = "\u2e80"
_BLOCK = 2048  # Codes that are read back at a time.
_PLACES = (ctypes.c_float * (_BLOCK - 1))(*range(1, _BLOCK))
_MAX_FONTS, _MAX_PROGRAM_BYTES = 24, 4 * MIB
_BLANK = pdfium_c.FPDF_CreateNewDocument()


class Fonts:
    """Those of a document's latest pages, so that each is judged once. Close it before the document."""

    def __init__(self, document: pdfium.PdfDocument) -> None:
        self._document, self._fonts = document, dict[int, _Font]()

    def misnamed(self, used: Iterable[tuple[int, str]]) -> Iterator[tuple[str, bool]]:
        """Each wrong character, and whether its shape leaves no doubt. `used` has each with its font's address."""
        for address, named in sorted(pair for pair in used if pair[0]):
            if address not in self._fonts:
                if len(self._fonts) == _MAX_FONTS:
                    self.close()
                self._fonts[address] = _Font(self._document, ctypes.cast(address, pdfium_c.FPDF_FONT))
            if (is_sure := self._fonts[address].verdict(named)) is not None:
                yield named, is_sure

    def close(self) -> None:
        while self._fonts:
            pdfium_c.FPDFPageObj_Destroy(self._fonts.popitem()[1].holder)


class _Font:
    def __init__(self, document: pdfium.PdfDocument, handle: Any) -> None:
        self._document, self._handle = document, handle
        self.holder = pdfium_c.FPDFPageObj_CreateTextObj(document, handle, 1)  # It keeps the font at its address.
        self.verdict, self._shapes, self._block = cache(self._verdict), cache(self._all_shapes), cache(self._read_back)
        self._shape, self._own_glyphs = partial(_shape, document, handle), cache(self._program_glyphs)

    def _verdict(self, named: str) -> bool | None:
        if not (named.isalpha() or named in _DRAWN_AS):
            return None
        shapes = self._shapes(named)
        if named in _DRAWN_AS and any(_is_another(shape, _DRAWN_AS[named]) for shape in shapes):
            return True
        if named in digits and any(self._is_another_digit(shape, named) for shape in shapes):
            return False
        is_doubtful = self._are_unlike(shapes, named) or (not named.isascii() and self._is_disowned(shapes, named))
        return False if is_doubtful else None

    def _names(self, is_large: bool) -> Iterator[tuple[int, str]]:
        """Each code with its name. The font of an alphabet needs only the first block."""
        for first in range(0, 0x10000 if is_large else _BLOCK, _BLOCK):
            yield from self._block(first).items()

    def _all_shapes(self, named: str) -> set[_Shape]:
        """Those of the glyphs that bear a name. PDFium calls a nameless code by its number, so that must look right."""
        shapes = {self._shape(code) for code, name in self._names(named >= _LARGE_SCRIPTS) if name == named} - {()}
        shapes -= {self._shape(0)} if len(shapes) > 1 else set()  # The box that stands for a missing glyph.
        if not shapes:
            return {self._shape(named)} - {()}
        own = self._shape(ord(named)) if named.isascii() and ord(named) not in self._block(0) else ()
        return shapes | {own} if own and _is_like(own, named) else shapes

    def _is_another_digit(self, shape: _Shape, named: str) -> bool:
        """Whether it is nearer to another digit, and the font's other glyphs bear that out."""
        if _is_like(shape, named, _SAME):
            return False
        distance, nearest = min((_distance(shape, digit), digit) for digit in digits)
        if nearest == named or distance > 2 * _ALIKE:
            return False
        own = _distance(shape, named)
        if rivals := self._shapes(nearest) - {shape}:  # Would the two fit better with their names swapped?
            return all(_distance(other, named) + distance < _distance(other, nearest) + own for other in rivals)
        return len(self._shapes(named)) > 1 or distance < _NEARER_ALONE * own or self._is_disowned({shape}, named)

    def _are_unlike(self, shapes: set[_Shape], named: str) -> bool:
        """Whether glyphs of one letter differ, other than as small capitals or as two typefaces do."""
        if len(shapes) < 2 or not _ONE_SHAPE.match(named):
            return False
        capitals = self._shapes(named.upper()[0]) if named.islower() else ()
        own = [shape for shape in shapes if all(math.dist(shape, capital) > _ALIKE for capital in capitals)]
        if named.isascii():
            is_odd = not all(_is_like(shape, named + named.upper()) for shape in own)
        else:  # Any font may stand in for one that is not embedded.
            is_odd = pdfium_c.FPDFFont_GetIsEmbedded(self._handle) == 1
        return is_odd and any(math.dist(*pair) > _ALIKE for pair in combinations(own, 2))

    def _is_disowned(self, shapes: set[_Shape], named: str) -> bool:
        """Whether the embedded font has one of these glyphs for another character. Its Latin names may be made up."""
        if not self._program:
            return False
        expected = _shape(self._document, self._program, named) or _NO_INK
        for shape in (shape for shape in shapes if math.dist(shape, expected) > _SAME):
            names = [name for name, own in self._own_glyphs(named >= _LARGE_SCRIPTS) if math.dist(shape, own) <= _SAME]
            if names and all(
                (name > "\xff" or named.isdigit()) and _plain(named) not in _plain(name) for name in names
            ):
                return True
        return False

    @cached_property
    def _program(self) -> Any:
        """The embedded font alone, which names its glyphs by its own table."""
        size = ctypes.c_size_t()
        pdfium_c.FPDFFont_GetFontData(self._handle, None, 0, size)
        if not pdfium_c.FPDFFont_GetIsEmbedded(self._handle) or size.value > _MAX_PROGRAM_BYTES:
            return None
        pdfium_c.FPDFFont_GetFontData(self._handle, data := (ctypes.c_uint8 * size.value)(), len(data), size)
        return pdfium_c.FPDFText_LoadFont(self._document, data, len(data), pdfium_c.FPDF_FONT_TRUETYPE, True)

    def _program_glyphs(self, is_large: bool) -> list[tuple[str, Sequence[float]]]:
        program = _Font(self._document, self._program)
        drawn = ((name, program._shape(code)) for code, name in program._names(is_large) if name.isalnum())
        return [(name, array("f", shape)) for name, shape in drawn if shape]

    def _read_back(self, first: int) -> dict[int, str]:
        """Each code's name, unless that is its number. PDFium tells no codes, so each is set at its own place."""
        item, x = pdfium_c.FPDFPageObj_CreateTextObj(self._document, self._handle, 1000), ctypes.c_double()
        codes = (ctypes.c_uint32 * _BLOCK).from_buffer(array("I", range(first, first + _BLOCK)))
        pdfium_c.FPDFText_SetCharcodes(item, codes, _BLOCK)
        pdfium_c.FPDFText_SetPositions(item, _PLACES, len(_PLACES))
        names, shift = dict[int, str](), first
        with closing(pdfium.PdfDocument.new()) as scratch:
            pdfium_c.FPDFPage_InsertObject(page := scratch.new_page(1, 1), item)
            handle = ctypes.byref((layer := page.get_textpage()).raw.contents)
            for index in range(layer.count_chars()):
                if (name := get_code(handle, index)) != index + shift:
                    get_origin(handle, index, ctypes.byref(x), ctypes.byref(ctypes.c_double()))
                    shift = (code := first + round(x.value)) - index
                    if code < first:  # A vertical font sets them down the page.
                        return {}
                    names[code] = names.get(code, "") + chr(min(name, 0xFFFF)).strip()
                    if (
                        code > 512 and names[code].isalnum() and names[code] == names.get(code - 256)
                    ):  # A font of 256 codes starts again.
                        return {code: name for code, name in names.items() if code < 256 and name != chr(code)}
        return {code: name for code, name in names.items() if name != chr(code)}


def _plain(letter: str) -> str:
    return normalize("NFKC", letter).casefold()


@lru_cache(maxsize=1024)
def _is_another(shape: _Shape, named: str) -> bool:
    """Whether it is far nearer to another letter or digit. A sign is only told from digits."""
    alike = named + named.swapcase() + "".join(group for group in _CONFUSED if named in group and named.isalpha())
    if _is_like(shape, alike):
        return False
    others = digits if named.isdigit() else _TELLING * named.isalpha() + digits[2:]
    return _distance(shape, others) < (_NEARER_DIGIT if named.isdigit() else _NEARER_LETTER) * _distance(shape, alike)


def _is_like(shape: _Shape, characters: str, within: float = _ALIKE) -> bool:
    return any(distance < within for distance in _distances(shape, characters))


def _distance(shape: _Shape, characters: str) -> float:
    return min(_distances(shape, characters))


def _distances(shape: _Shape, characters: str) -> Iterator[float]:
    for character in characters:
        for font in (_DIGIT_MODELS if character.isdigit() else _MODELS).split():
            yield math.dist(shape, _model(font, character))


@cache
def _model(font: str, character: str) -> _Shape:
    return _shape(_BLANK, pdfium_c.FPDFText_LoadStandardFont(_BLANK, font.encode()), character) or _NO_INK


def _shape(document: pdfium.PdfDocument, font: Any, glyph: int | str) -> _Shape:
    """What the font draws for a code or a name, stretched over a few pixels, as a unit vector. It may be empty."""
    item, sides, ink = pdfium_c.FPDFPageObj_CreateTextObj(document, font, 100), [ctypes.c_float() for _ in "lbrt"], b""
    if isinstance(glyph, int):
        pdfium_c.FPDFText_SetCharcodes(item, ctypes.c_uint32(glyph), 1)
    else:
        pdfium_c.FPDFText_SetText(item, (ctypes.c_ushort * 2)(ord(glyph)))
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
