"""Finds characters that a font draws as others. Runs in the child process.

A PDF names its glyphs in a table that nothing on the page shows. Each glyph that bears a name in use is drawn, and is
compared with PDF's standard fonts. For a script that those lack, the evidence is the embedded font's own table, and
whether unlike glyphs bear one name.
"""

import ctypes
import math
import re
from array import array
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from functools import cache, cached_property, lru_cache, partial
from itertools import chain, combinations, repeat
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
_BLOCK = 2048  # Codes that are read back at a time.
_PLACES = (ctypes.c_float * (_BLOCK - 1))(*range(1, _BLOCK))
_MAX_FONTS, _MAX_PROGRAM_BYTES = 24, 4 * MIB
_BLANK = pdfium_c.FPDF_CreateNewDocument()
_standard_font = cache(lambda name: pdfium_c.FPDFText_LoadStandardFont(_BLANK, name.encode()))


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
        self.verdict, self._shapes = cache(self._verdict), lru_cache(_BLOCK // 8)(self._named_shapes)
        self._codes, self._own_glyphs = cache(self._named_codes), cache(self._program_glyphs)
        self._shape = partial(_shape, document, handle)

    def _verdict(self, named: str) -> bool | None:
        shapes = self._shapes(named) if named.isalpha() or named in _DRAWN_AS else set()
        if named in _DRAWN_AS and any(_is_another(shape, _DRAWN_AS[named]) for shape in shapes):
            return True
        is_other = self._is_another_digit if named in digits else self._is_disowned
        is_doubtful = (named in digits or not named.isascii()) and any(is_other(shape, named) for shape in shapes)
        return False if is_doubtful or self._are_unlike(shapes, named) else None

    def _named_shapes(self, named: str) -> set[_Shape]:
        """Those of the glyphs that bear a name. PDFium calls a nameless code by its number, so that must look right."""
        codes = self._codes(_end_of_codes(named)).get(named, ())
        shapes = {self._shape(code) for code in codes if code != ord(named)} - {()}
        if len(shapes) > 1:
            shapes -= {self._shape(0)}  # The box that stands for a missing glyph.
        if shapes and named.isascii() and (own := self._shape(ord(named))) and _is_like(own, named):
            shapes.add(own)
        return shapes or {self._shape(named)} - {()}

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
        return len(self._shapes(named)) > 1 or distance < _NEARER_ALONE * own or self._is_disowned(shape, named)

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

    def _is_disowned(self, shape: _Shape, named: str) -> bool:
        """Whether the embedded font has this glyph for another character. Its Latin names may be made up."""
        if not self._program or math.dist(shape, _shape(self._document, self._program, named) or _NO_INK) <= _SAME:
            return False
        names = [name for name, own in self._own_glyphs(_end_of_codes(named)) if math.dist(shape, own) <= _SAME]
        others = [name for name in names if (name > "\xff" or named.isdigit()) and _plain(named) not in _plain(name)]
        return bool(names) and others == names

    @cached_property
    def _program(self) -> Any:
        """The embedded font alone, which names its glyphs by its own table."""
        size = ctypes.c_size_t()
        pdfium_c.FPDFFont_GetFontData(self._handle, None, 0, size)
        if not pdfium_c.FPDFFont_GetIsEmbedded(self._handle) or size.value > _MAX_PROGRAM_BYTES:
            return None
        pdfium_c.FPDFFont_GetFontData(self._handle, data := (ctypes.c_uint8 * size.value)(), len(data), size)
        return pdfium_c.FPDFText_LoadFont(self._document, data, len(data), pdfium_c.FPDF_FONT_TRUETYPE, True)

    def _program_glyphs(self, end: int) -> list[tuple[str, Sequence[float]]]:
        program = _Font(self._document, self._program)
        drawn = ((name, program._shape(codes[0])) for name, codes in program._codes(end).items() if name.isalnum())
        return [(name, array("f", shape)) for name, shape in drawn if shape]

    def _named_codes(self, end: int) -> dict[str, list[int]]:
        codes = defaultdict(list)
        for first in range(0, end, _BLOCK):
            for code, name in self._read_back(first).items():
                codes[name].append(code)
        return codes

    def _read_back(self, first: int) -> dict[int, str]:
        """The names of a block's codes, unless that is their number. PDFium tells no codes, but it tells places."""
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
                    if code > 512 and names[code].isalnum() and names[code] == names.get(code - 256):
                        return {code: names[code] for code in names if code < 256}  # A font of 256 codes starts again.
        return names


def _end_of_codes(named: str) -> int:
    """The font of an alphabet needs only the first block."""
    return _BLOCK if named < "\u2e80" else 0x10000


def _plain(letter: str) -> str:
    return normalize("NFKC", letter).casefold()


@lru_cache(maxsize=1024)
def _is_another(shape: _Shape, named: str) -> bool:
    """Whether it is far nearer to another letter or digit. A sign is only told from digits."""
    alike = named + named.swapcase() + "".join(group for group in _CONFUSED if named in group and named.isalpha())
    others = digits if named.isdigit() else _TELLING * named.isalpha() + digits[2:]
    nearer = _NEARER_DIGIT if named.isdigit() else _NEARER_LETTER
    return not _is_like(shape, alike) and _distance(shape, others) < nearer * _distance(shape, alike)


def _is_like(shape: _Shape, characters: str, within: float = _ALIKE) -> bool:
    return any(_distance(shape, character) < within for character in characters)


def _distance(shape: _Shape, characters: str) -> float:
    return min(map(math.dist, repeat(shape), chain.from_iterable(map(_models, characters))))


@cache
def _models(character: str) -> list[_Shape]:
    fonts = map(_standard_font, (_DIGIT_MODELS if character.isdigit() else _MODELS).split())
    return [_shape(_BLANK, font, character) or _NO_INK for font in fonts]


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
