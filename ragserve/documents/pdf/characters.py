"""The characters of a PDF page, with their places, sizes and directions. Runs in the child process."""

import ctypes
import math
import re
import struct
from collections import defaultdict
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import pairwise
from typing import Any

import pypdfium2 as pdfium
import pypdfium2.raw as pdfium_c

from ragserve.documents.markup import marks
from ragserve.documents.pdf.geometry import Box, is_unspaced
from ragserve.documents.pdf.graphics import Rectangle, unchecked
from ragserve.documents.pdf.sight import Sight

DOWNWARDS, SLANTED = 3, 4
"""Directions count quarter turns to the left. Vertical Chinese and Japanese run downwards."""
_MAX_SKEW = 0.15  # Of a quarter turn.
_MONOSPACED = re.compile(r"mono(?!type)|courier|consol|menlo|cmtt|sftt", re.IGNORECASE)
_BOLD = re.compile(r"bold|black|heavy|demi|cmbx|sfbx|-medi\b", re.IGNORECASE)
_SYMBOL_FONT = re.compile(r"symbol|wingdings(.?2)?", re.IGNORECASE)
_SPACES = set(b" \r\n\t\xa0")
_LINE_END_HYPHENS = (2, 0xFFFE)
_OVERHANG_POINTS = 200  # A line may run off the side of its page.


_get_code = unchecked(pdfium_c.FPDFText_GetUnicode, ctypes.c_uint)
_get_matrix = unchecked(pdfium_c.FPDFText_GetMatrix, ctypes.c_int)
_get_origin = unchecked(pdfium_c.FPDFText_GetCharOrigin, ctypes.c_int)
_get_font = unchecked(pdfium_c.FPDFText_GetFontInfo, ctypes.c_ulong)
_get_size = unchecked(pdfium_c.FPDFText_GetFontSize, ctypes.c_double)
_has_map_error = unchecked(pdfium_c.FPDFText_HasUnicodeMapError, ctypes.c_int)
_get_box = unchecked(pdfium_c.FPDFText_GetLooseCharBox, ctypes.c_int)
_get_object_address = unchecked(pdfium_c.FPDFText_GetTextObject, ctypes.c_void_p)


@dataclass(slots=True)
class TextObject:
    """What the characters that a page draws in one go share."""

    direction: int = 0
    size: float = 1
    x: float = 0
    y: float = 0
    is_unmapped: bool = False
    font: str = ""
    is_monospaced: bool = False
    is_bold: bool = False
    after_typed_space: bool = False
    after_hidden: bool = False


@dataclass(slots=True)
class Character:
    """`left` and `right` are along its line, and `base` is its baseline."""

    text: str
    left: float
    right: float
    base: float
    size: float
    after_space: bool
    shared: TextObject
    is_unknown: bool = False


_Run = tuple[TextObject, list[tuple[str, float, float, float, float, bool]]]
"""A text object, and each of its characters but spaces: its text, its rectangle, and whether a space came before."""


def turned(area: Rectangle, page: Rectangle, direction: int) -> Box:
    """`area` as it lies once the page is turned so that `direction` runs from left to right."""
    left, bottom, right, top = area
    match direction:
        case 1:
            return Box(bottom - page[1], left - page[0], top - page[1], right - page[0])
        case 2:
            return Box(page[2] - right, bottom - page[1], page[2] - left, top - page[1])
        case 3:
            return Box(page[3] - top, page[2] - right, page[3] - bottom, page[2] - left)
    return Box(left - page[0], page[3] - top, right - page[0], page[3] - bottom)


def read_characters(layer: pdfium.PdfTextPage, page: Rectangle, sight: Sight) -> dict[int, list[Character]]:
    """What can be seen, by direction, in the order of the file."""
    runs = _runs(layer.raw, sight)
    is_vertical = _is_vertical(runs)
    found: dict[int, list[Character]] = defaultdict(list)
    page_left, page_bottom, page_right, page_top = page
    far_left, far_right = page_left - _OVERHANG_POINTS, page_right + _OVERHANG_POINTS
    for shared, run in runs:
        direction, size = shared.direction, shared.size
        base = turned((shared.x, shared.y) * 2, page, direction).top
        for text, left, bottom, right, top, after_space in run:
            if left > far_right or right < far_left or bottom > page_top or top < page_bottom:
                continue
            is_unknown = shared.is_unmapped or (not " " < text < "\ue000" and _is_unknown(text))
            if direction == 0 and (not is_vertical or text.isascii()):
                found[0].append(
                    Character(text, left - page_left, right - page_left, base, size, after_space, shared, is_unknown)
                )
            elif direction == SLANTED:
                count = len(found[SLANTED])
                found[SLANTED].append(Character(text, count, count + 1, 0, 1, after_space, shared))
            else:
                along = direction or DOWNWARDS
                box = turned((left, bottom, right, top), page, along)
                line = (box.top + box.bottom) / 2 + 0.3 * size if is_vertical and along == DOWNWARDS else base
                found[along].append(Character(text, box.left, box.right, line, size, after_space, shared, is_unknown))
    return found


def _is_unknown(text: str) -> bool:
    return text < " " or "\ue000" <= text <= "\uf8ff" or text == "\ufffd"


def _runs(layer: Any, sight: Sight) -> list[_Run]:
    """The text objects that can be seen. This loop sets the pace."""
    runs: list[_Run] = []
    run: list[tuple[str, float, float, float, float, bool]] = []
    box = pdfium_c.FS_RECTF()
    box_pointer, handle, sides = ctypes.byref(box), ctypes.byref(layer.contents), struct.Struct("4f").unpack
    shared, last_address, after_space, is_doubtful = TextObject(), -1, False, False
    for index in range(pdfium_c.FPDFText_CountChars(layer)):
        code = _get_code(handle, index)
        if code in _SPACES:
            after_space = True
            continue
        _get_box(handle, index, box_pointer)
        left, top, right, bottom = sides(box)
        if (address := _get_object_address(handle, index)) != last_address:
            shared, last_address, is_doubtful = (
                _text_object(handle, index, (left, bottom, right, top)),
                address,
                address in sight,
            )
            shared.after_typed_space = after_space and not pdfium_c.FPDFText_IsGenerated(layer, index - 1)
            runs.append((shared, run := []))
        text = chr(code) if 0x20 < code < 0xF020 else _unusual(layer, index, code, shared)
        if not is_doubtful or sight.shows(address, layer, index, text):
            run.append((text, left, bottom, right, top, after_space))
            after_space = False
        else:  # A correction may stand in the gap.
            runs.append((replace(shared, after_hidden=True), run := []))
    return runs


def _unusual(layer: Any, index: int, code: int, shared: TextObject) -> str:
    if code in _LINE_END_HYPHENS and pdfium_c.FPDFText_IsHyphen(layer, index):
        return "-"
    if 0xF020 <= code <= 0xF0FF and (font := _SYMBOL_FONT.search(shared.font)):
        return marks.symbols(chr(code), "wingdings 2" if font[1] else font[0])
    return chr(code) if 0 < code < 0x110000 else "\ufffd"


def _text_object(layer: Any, index: int, area: Rectangle) -> TextObject:
    """That of the character at `index`, whose box is `area`."""
    matrix, x, y, name = pdfium_c.FS_MATRIX(), ctypes.c_double(), ctypes.c_double(), ctypes.create_string_buffer(256)
    _get_matrix(layer, index, ctypes.byref(matrix))
    _get_origin(layer, index, ctypes.byref(x), ctypes.byref(y))
    _get_font(layer, index, name, len(name), None)
    size = _get_size(layer, index) * math.hypot(matrix.c, matrix.d)
    turns = math.atan2(matrix.b, matrix.a) / (math.pi / 2) + 2 * (size < 0)
    direction = round(turns) % 4 if abs(turns - round(turns)) < _MAX_SKEW else SLANTED
    height = area[2] - area[0] if direction % 2 else area[3] - area[1]
    if not height / 4 < abs(size) < height * 4:  # A font that draws its own glyphs may use any scale.
        size = height
    is_unmapped = _has_map_error(layer, index) == 1
    return TextObject(direction, max(abs(size), 0.1), x.value, y.value, is_unmapped, *_font(name.value))


@lru_cache(maxsize=256)
def _font(name: bytes) -> tuple[str, bool, bool]:
    font = name.decode("latin-1")
    return font, bool(_MONOSPACED.search(font)), bool(_BOLD.search(font))


def _is_vertical(runs: list[_Run]) -> bool:
    """Whether upright Chinese or Japanese characters follow each other down the page more often than across it."""
    upright = (run for shared, run in runs if not shared.direction)
    corners = [one[1:3] for run in upright for one in run if one[0] > "\u2e7f" and is_unspaced(one[0])]
    steps = [(abs(after[0] - before[0]), abs(after[1] - before[1])) for before, after in pairwise(corners)]
    return sum(down > across for across, down in steps) > max(len(steps) * 0.6, 4)
