"""Reads a page's characters, and joins them into fragments with their scripts and links. Runs in the child process."""

import ctypes
import math
import re
import struct
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import groupby, pairwise
from typing import Any
from unicodedata import combining

import pypdfium2 as pdfium
import pypdfium2.raw as pdfium_c

from ragserve.documents.markup import marks
from ragserve.documents.pdf.geometry import RIGHT_TO_LEFT, Box, Fragment, bands, is_right_to_left, usual_size
from ragserve.documents.pdf.graphics import Rectangle, Sight, unchecked
from ragserve.documents.pdf.prose import is_unspaced
from ragserve.documents.tables.model import CURRENCIES

DOWNWARDS, SLANTED = 3, 4
"""Directions count quarter turns to the left. Vertical Chinese and Japanese run downwards."""
_MAX_SKEW = 0.15  # Of a quarter turn.
_MONOSPACED = re.compile(r"mono(?!type)|courier|consol|menlo|cmtt|sftt", re.IGNORECASE)
_BOLD = re.compile(r"bold|black|heavy|demi|cmbx|sfbx|-medi\b", re.IGNORECASE)
_SYMBOL_FONT = re.compile(r"symbol|wingdings(.?2)?", re.IGNORECASE)
_SPACES = set(b" \r\n\t\xa0")
_LINE_END_HYPHENS = (2, 0xFFFE)
_OVERHANG_POINTS = 200  # A line may run off the side of its page.
_MATRIX, _NAME, (_X, _Y) = (ctypes.c_float * 6)(), ctypes.create_string_buffer(256), (ctypes.c_double * 1 * 2)()
get_code = unchecked(pdfium_c.FPDFText_GetUnicode, ctypes.c_uint)
_get_matrix = unchecked(pdfium_c.FPDFText_GetMatrix, ctypes.c_int)
get_origin = unchecked(pdfium_c.FPDFText_GetCharOrigin, ctypes.c_int)
_get_font = unchecked(pdfium_c.FPDFText_GetFontInfo, ctypes.c_ulong)
_get_size = unchecked(pdfium_c.FPDFText_GetFontSize, ctypes.c_double)
_has_map_error = unchecked(pdfium_c.FPDFText_HasUnicodeMapError, ctypes.c_int)
_get_box = unchecked(pdfium_c.FPDFText_GetLooseCharBox, ctypes.c_int)
_get_font_address = unchecked(pdfium_c.FPDFTextObj_GetFont, ctypes.c_void_p)
_get_object_address = unchecked(pdfium_c.FPDFText_GetTextObject, ctypes.c_void_p)

# In font sizes.
_SPACE = 0.17
_SAME_LINE = 0.62
_NARROW_GAP = 0.3
_WIDE_GAP = 0.9  # More than a space between words, and less than the narrowest gap between columns.
_RAISED, _LOWERED = 0.14, 0.08
_STRIKE_HEIGHTS = (0.15, 0.5)
_LEADER = re.compile(r"(?<=\S)[.·]{5,}")
_BLANK = re.compile(r"_{2,}")
_LAM_ALEF = re.compile("ل[آأإا]")
_BACKWARD_BRACKETS = re.compile(r"[^()\[\]]*?(?:(?<!\S)[)\]]\w|\w[(\[](?!\w))")
_MIRRORED = str.maketrans("()[]", ")(][")
_ACCENTS = dict(zip("´`¨ˆ˜ˇ˘˚˙¯˝", "\u0301\u0300\u0308\u0302\u0303\u030c\u0306\u030a\u0307\u0304\u030b", strict=True))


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
    font_address: int = 0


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


Line = list[Character]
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
            if direction == 0 and (not is_vertical or text.isascii()):
                left, right = left - page_left, right - page_left
                found[0].append(Character(text, left, right, base, size, after_space, shared))
            elif direction == SLANTED:
                count = len(found[SLANTED])
                found[SLANTED].append(Character(text, count, count + 1, 0, 1, after_space, shared))
            else:
                along = direction or DOWNWARDS
                box = turned((left, bottom, right, top), page, along)
                line = (box.top + box.bottom) / 2 + 0.3 * size if is_vertical and along == DOWNWARDS else base
                found[along].append(Character(text, box.left, box.right, line, size, after_space, shared))
    return found


def _runs(layer: Any, sight: Sight) -> list[_Run]:
    """The text objects that can be seen. This loop sets the pace."""
    runs: list[_Run] = []
    run: list[tuple[str, float, float, float, float, bool]] = []
    box = pdfium_c.FS_RECTF()
    box_pointer, handle, sides = ctypes.byref(box), ctypes.byref(layer.contents), struct.Struct("4f").unpack
    shared, last_address, after_space, is_doubtful = TextObject(), -1, False, False
    for index in range(pdfium_c.FPDFText_CountChars(layer)):
        code = get_code(handle, index)
        if code in _SPACES:
            # On a sparse page, PDFium sees ends of lines inside words.
            after_space |= code not in b"\r\n" or not pdfium_c.FPDFText_IsGenerated(layer, index)
            continue
        _get_box(handle, index, box_pointer)
        left, top, right, bottom = sides(box)
        if (address := _get_object_address(handle, index)) != last_address:
            shared = _text_object(handle, index, (left, bottom, right, top))
            last_address, is_doubtful = address, address in sight.doubtful
            shared.font_address = _get_font_address(ctypes.c_void_p(address)) or 0
            shared.after_typed_space = after_space and not pdfium_c.FPDFText_IsGenerated(layer, index - 1)
            after_space |= shared.direction == SLANTED and get_code(handle, index - 1) in _SPACES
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
    _get_matrix(layer, index, _MATRIX)
    get_origin(layer, index, _X, _Y)
    _get_font(layer, index, _NAME, len(_NAME), None)
    size = _get_size(layer, index) * math.hypot(_MATRIX[2], _MATRIX[3])
    turns = math.atan2(_MATRIX[1], _MATRIX[0]) / (math.pi / 2) + 2 * (size < 0)
    direction = round(turns) % 4 if abs(turns - round(turns)) < _MAX_SKEW else SLANTED
    height = area[2] - area[0] if direction % 2 else area[3] - area[1]
    if not height / 4 < abs(size) < height * 4:  # A font that draws its own glyphs may use any scale.
        size = height
    is_unmapped = _has_map_error(layer, index) == 1
    return TextObject(direction, max(abs(size), 0.1), _X[0], _Y[0], is_unmapped, *_font(_NAME.value))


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


def join_characters(
    characters: Sequence[Character], rules: Sequence[Box], struck: Sequence[Box], links: Sequence[tuple[Box, str]]
) -> list[Fragment]:
    across = sorted((rule for rule in rules if rule.right - rule.left > rule.bottom - rule.top), key=_middle)
    walls = [rule for rule in rules if rule.bottom - rule.top > max(rule.right - rule.left, 4)]
    lines = [_as_accounts(_in_visual_order(line)) for line in _lines(characters)]
    if links:
        _add_addresses(lines, links)
    pieces = [piece for line in lines for piece in _cut(line, walls)]
    fragments: list[Fragment] = []
    for piece in _without_chance_gaps(pieces):
        shown = _unstruck(piece, across, struck)
        if not all(character.text == "\u3000" for character in shown):
            fragments.append(_fragment(shown, len(fragments)))
    return _with_loose_marks(_with_filled_blanks(fragments))


def _with_filled_blanks(fragments: list[Fragment]) -> list[Fragment]:
    """A form that was printed, or made flat, has its values as text over its blanks."""
    blanks, placed = [one for one in fragments if "__" in one.text], set()
    for one in sorted(fragments, key=lambda one: -one.left) if blanks else ():
        under = [line for line in blanks if line.left < one.left < line.right - line.size and "__" in line.text]
        if "__" not in one.text and not place_entry(under, Box(one.left, one.top, one.right, one.bottom), one.text, ""):
            placed.add(id(one))
    return [one for one in fragments if id(one) not in placed]


def _with_loose_marks(fragments: list[Fragment]) -> list[Fragment]:
    """A footnote's mark may be drawn apart from the word or figure that it follows."""
    taken = set()
    for before, mark in (pair for band in bands(fragments) for pair in pairwise(band)):
        is_small = len(mark.text) < 10 and mark.size < 0.9 * before.size and id(before) not in taken
        is_raised = mark.bottom < before.bottom - mark.size / 4
        if is_small and is_raised and -1 < mark.left - before.right < 1.5 * before.size:
            before.text = marks.attach(before.text, mark.text, "super")
            taken.add(id(mark))
    return [one for one in fragments if id(one) not in taken]


def place_entry(printed: Sequence[Fragment], area: Box, text: str, name: str) -> list[Fragment]:
    """Puts a form's value, or a typed note, where it is on the page: in a blank, by a label, or in a new fragment."""
    if not (text := " ".join(text.split())):
        return []
    is_tick, size = text in (marks.TICKED, marks.UNTICKED), min(max(usual_size(printed[:50]), 8), 14)
    y = min((area.top + area.bottom) / 2, area.top + size)
    line = [one for one in printed if abs(one.centre[1] - y) < 0.7 * size]
    before = max((one for one in line if one.left < area.left), key=lambda one: one.left, default=None)
    after = min((one for one in line if one.left >= area.left), key=lambda one: one.left, default=None)
    if before and before.right > area.left + size and (blanks := list(_BLANK.finditer(before.text))):
        at = len(before.text) * (area.left - before.left) / (before.right - before.left)
        blank = min(blanks, key=lambda one: abs(one.start() - at))
        before.text = f"{before.text[: blank.start()].rstrip()} {text}{before.text[blank.end() :]}".strip()
    elif is_tick and after and after.left - area.right < 1.5 * size and not after.text.endswith(":"):
        after.text, after.left = f"{text} {after.text}", area.left
    elif before and before.text.endswith((":", "：")):
        before.text = f"{before.text} {text}"
    else:
        above = (one for one in printed if abs(one.centre[1] - y) < 3 * size and one.left < area.right)
        if name and not (line or any(above)):  # With no label on the page, the field's own name says what it is.
            text = f"{name}: {text}"
        right = min(area.right, area.left + len(text) * size / 2)
        y, order = (line[0].centre[1], line[0].order) if line else (y, len(printed))
        return [Fragment(text, area.left, y - size / 2, right, y + size / 2, size, order)]
    return []


def _middle(rule: Box) -> float:
    return (rule.top + rule.bottom) / 2


def _lines(characters: Sequence[Character]) -> Iterator[Line]:
    """Characters that follow each other in the file and share a baseline, give or take a script."""
    line: Line = []
    base = size = 0.0
    for character in characters:
        if line and character.base != base and abs(character.base - base) > _SAME_LINE * max(size, character.size):
            yield line
            line = []
        if not line or character.size >= size:
            base, size = character.base, character.size
        line.append(character)
    if line:
        yield line


def _in_visual_order(line: Line) -> Line:
    """PDFium reverses right-to-left text letter by letter, which spoils ligatures. Its places can be trusted."""
    if not RIGHT_TO_LEFT.search("".join([character.text for character in line])):
        return line
    letters = []
    for _, run in groupby((one for one in line if not combining(one.text)), lambda one: (one.left, one.right)):
        first, *others = run
        text = "".join(one.text for one in (first, *others))
        first.text = text[::-1] if RIGHT_TO_LEFT.match(text) and not _LAM_ALEF.fullmatch(text) else text
        letters.append(first)
    letters.sort(key=lambda one: one.left + one.right)
    for vowel in (one for one in line if letters and len(one.text) == 1 and combining(one.text)):
        min(letters, key=lambda one: abs(one.left + one.right - vowel.left - vowel.right)).text += vowel.text
    for letter in letters:
        letter.after_space = False
    return letters or line


def _add_addresses(lines: Sequence[Line], links: Sequence[tuple[Box, str]]) -> None:
    """After the last character of each link, which may run over several lines."""
    for address, same in groupby(links[:500], lambda link: link[1]):
        rows = ((area, line) for area, _ in same for line in lines)
        level = ((area, line) for area, line in rows if area.top < line[0].base - line[0].size / 4 < area.bottom)
        covered = [one for area, line in level for one in line if area.left < (one.left + one.right) / 2 < area.right]
        if covered and not is_right_to_left(label := "".join(character.text for character in covered)):
            covered[-1].text += marks.address_after(label, address)


def _as_accounts(line: Line) -> Line:
    """Without dots that lead the eye, and with each currency's sign on its amount, however far apart they are set."""
    text = "".join([character.text[0] for character in line])
    dropped = {index for match in _LEADER.finditer(text) for index in range(*match.span())}
    if not (CURRENCIES.isdisjoint(text) or text[-1] in CURRENCIES or _signs_follow(line)):
        for index, (sign, first) in enumerate(pairwise(line)):
            is_apart = first.text in "0123456789(-–—" and first.left - sign.right > first.size / 5
            ends_word = index and line[index - 1].text.isalpha() and sign.left - line[index - 1].right < 1  # US$
            if sign.text in CURRENCIES and is_apart and not ends_word:
                first.text, first.after_space = sign.text + first.text, True
                dropped.add(index)
    return [character for index, character in enumerate(line) if index not in dropped] if dropped else line


def _signs_follow(line: Line) -> bool:
    """Whether a line's first sign is set a space after an amount, as in 45 €."""
    at = next(index for index, one in enumerate(line) if one.text[0] in CURRENCIES)
    gap = line[at].left - line[at - 1].right
    is_amount = line[at - 1].text.isdigit() or (line[at - 1].text in "-–" and line[at - 2].text in ",.")
    return is_amount and -1 < gap < min(0.7 * line[at].size, line[at + 1].left - line[at].right)


def _cut(line: Line, upright: Sequence[Box]) -> Iterator[tuple[Line, bool]]:
    """Each piece, and whether only a narrow gap, where no space was typed, parts it from the piece before."""
    start, is_close = 0, False
    walls = sorted(wall.left for wall in upright if wall.top < line[0].base - 1 < wall.bottom)
    for index, (before, after) in enumerate(pairwise(line), start=1):
        gap = after.left - before.right
        if -1 < gap < 1:
            continue
        is_far = gap > _WIDE_GAP * max(before.size, after.size) or after.left < before.left - 2 * before.size
        is_far |= bool(walls) and gap > 1 and bisect_left(walls, before.right - 1) != bisect_left(walls, after.left)
        is_far |= after.shared.after_hidden and after.shared is not before.shared
        is_new = after.shared is not before.shared and not after.shared.after_typed_space and after.text not in "%)"
        if is_far or (is_new and gap > _NARROW_GAP * after.size):
            yield line[start:index], is_close
            start, is_close = index, not is_far
    yield line[start:], is_close


def _without_chance_gaps(pieces: Sequence[tuple[Line, bool]]) -> list[Line]:
    """A narrow gap parts two columns only if one of its edges recurs on the lines around it."""
    bases: dict[tuple[bool, int], list[float]] = defaultdict(list)
    for piece, _ in pieces:
        bases[True, round(piece[0].left)].append(piece[0].base)
        bases[False, round(piece[-1].right)].append(piece[0].base)
    joined: list[Line] = []
    for piece, is_close in pieces:
        first = piece[0]
        edges = (bases[True, round(first.left)], bases[False, round(joined[-1][-1].right)]) if is_close else ()
        if edges and all(sum(abs(base - first.base) < 3.5 * first.size for base in edge) < 3 for edge in edges):
            joined[-1] += piece
        else:
            joined.append(piece)
    return joined


def _unstruck(piece: Line, across: Sequence[Box], struck: Sequence[Box]) -> Line:
    """A line strikes text out if it runs through the letters and ends with them. A longer one is part of a drawing."""
    base, size = piece[0].base, piece[0].size
    lowest, highest = (bisect_left(across, base - height * size, key=_middle) for height in _STRIKE_HEIGHTS)
    left, right = piece[0].left - size, piece[-1].right + size
    strokes = [rule for rule in across[highest:lowest] if left < rule.left and rule.right < right]
    strokes += [area for area in struck if area.top < base - size / 3 < area.bottom]
    if not strokes:
        return piece
    shown: Line = []
    after_space = False
    for one in piece:
        if any(stroke.left < (one.left + one.right) / 2 < stroke.right for stroke in strokes):
            after_space |= one.after_space
        else:
            one.after_space |= after_space
            shown.append(one)
            after_space = False
    return shown


def _fragment(piece: Line, order: int) -> Fragment:
    size = max([character.size for character in piece])
    large = [character for character in piece if character.size > 0.9 * size]
    base = large[len(large) // 2].base
    units = [piece[0].text]
    space = _SPACE * size
    for before, after in pairwise(piece):
        if not after.after_space and -1 < after.left - before.right <= space:
            units.append(after.text)
            continue
        # PDFium adds a space wherever a script ends.
        is_apart = (after.after_space and after.size == before.size) or after.left - before.right > space
        if is_apart and not (is_unspaced(before.text) and is_unspaced(after.text)):
            units.append(" " + after.text)
        elif before.text in _ACCENTS and after.left < before.right - size / 5:  # Drawn over the next letter.
            units[-1] = units[-1][:-1]
            units.append(after.text + _ACCENTS[before.text])
        else:
            units.append(after.text)
    text = "".join(units)
    if RIGHT_TO_LEFT.search(text):
        text = _in_reading_order(units)
    elif len({character.base for character in piece}) > 1:
        text = _with_scripts(piece, units, base, size)
    text = text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    is_monospaced = piece[0].shared.is_monospaced and all(character.shared.is_monospaced for character in piece)
    is_bold = piece[0].shared.is_bold and all(character.shared.is_bold for character in large)
    top, bottom = base - 0.8 * size, base + 0.2 * size
    return Fragment(text, piece[0].left, top, piece[-1].right, bottom, size, order, is_monospaced, is_bold)


def _with_scripts(piece: Line, units: Sequence[str], base: float, size: float) -> str:
    def script(pair: tuple[Character, str]) -> marks.Script:
        height = (base - pair[0].base) / size
        if pair[0].size > 0.9 * size:  # At full size, it takes more to tell a script from a crooked scan.
            height = height / 2 if pair[1].strip().isdigit() else 0
        return "super" if height > _RAISED else "sub" if height < -_LOWERED else None

    runs = groupby(zip(piece, units, strict=True), script)
    return marks.joined(("".join(unit for _, unit in run), kind) for kind, run in runs)


def _in_reading_order(units: Sequence[str]) -> str:
    """From the order on the page. Numbers and Latin words run left to right even in a line that does not."""
    letters = [letter for unit in units for letter in ([" ", unit[1:]] if unit[:1] == " " else [unit]) if letter]
    classes = "".join(map(_direction_class, letters))
    if is_right_to_left("".join(letters)):
        letters, classes = letters[::-1], classes[::-1]
        runs = re.finditer(r"9*L(?:[L9_.]*L)?9*|9(?:[9.]*9)?", classes)
    else:
        runs = re.finditer(r"R(?:[R_.]*R)?", classes)
    for run in runs:
        letters[run.start() : run.end()] = letters[run.start() : run.end()][::-1]
    text = "".join(letters)
    # Files differ on whether a bracket stands for its meaning or for its mirrored shape.
    return text.translate(_MIRRORED) if _BACKWARD_BRACKETS.match(text) else text


def _direction_class(letter: str) -> str:
    """Right to left, a digit, left to right, a space, or punctuation."""
    if RIGHT_TO_LEFT.match(letter):
        return "R"
    return "9" if letter.isdigit() else "L" if letter.isalnum() else "_" if letter == " " else "."
