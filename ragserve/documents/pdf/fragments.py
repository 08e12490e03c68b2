"""Joins a page's characters into fragments of text, with their scripts and links and without what is struck out."""

import re
import unicodedata
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import groupby, pairwise

from ragserve.documents.markup import marks
from ragserve.documents.pdf.characters import Character
from ragserve.documents.pdf.geometry import (
    RIGHT_TO_LEFT,
    WIDE_GAP,
    Box,
    Fragment,
    bands,
    is_right_to_left,
    is_unspaced,
    usual_size,
)
from ragserve.documents.tables.model import CURRENCIES

Line = list[Character]

# In font sizes.
_SPACE = 0.17
_SAME_LINE = 0.62
_NARROW_GAP = 0.3
_RAISED, _LOWERED = 0.14, 0.08
_STRIKE_HEIGHTS = (0.15, 0.5)
_LEADER = re.compile(r"(?<=\S)[.·]{5,}")
_BLANK = re.compile(r"_{2,}")
_LAM_ALEF = re.compile("ل[آأإا]")
_BACKWARD_BRACKETS = re.compile(r"[^()\[\]]*?(?:(?<!\S)[)\]]\w|\w[(\[](?!\w))")
_MIRRORED = str.maketrans("()[]", ")(][")
_ACCENTS = dict(zip("´`¨ˆ˜ˇ˘˚˙¯˝", "\u0301\u0300\u0308\u0302\u0303\u030c\u0306\u030a\u0307\u0304\u030b", strict=True))


def join_characters(
    characters: Sequence[Character], rules: Sequence[Box], struck: Sequence[Box], links: Sequence[tuple[Box, str]]
) -> list[Fragment]:
    across = sorted((rule for rule in rules if rule.right - rule.left > rule.bottom - rule.top), key=_middle)
    walls = [rule for rule in rules if rule.bottom - rule.top > max(rule.right - rule.left, 4)]
    lines = [_as_accounts(_in_visual_order(line)) for line in _lines(characters)]
    if links:
        _add_addresses(lines, links)
    pieces = [
        piece
        for line in lines
        for piece in _cut(line, sorted(wall.left for wall in walls if wall.top < line[0].base - 1 < wall.bottom))
    ]
    fragments: list[Fragment] = []
    for piece in _without_chance_gaps(pieces):
        shown = _unstruck(piece, across, struck)
        if not all(character.text == "\u3000" for character in shown):
            fragments.append(_fragment(shown, len(fragments)))
    return _with_loose_marks(fragments)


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
    for _, run in groupby(
        (one for one in line if not unicodedata.combining(one.text)), lambda one: (one.left, one.right)
    ):
        first, *others = run
        text = "".join(one.text for one in (first, *others))
        first.text = text[::-1] if RIGHT_TO_LEFT.match(text) and not _LAM_ALEF.fullmatch(text) else text
        letters.append(first)
    letters.sort(key=lambda one: one.left + one.right)
    for vowel in (one for one in line if letters and len(one.text) == 1 and unicodedata.combining(one.text)):
        min(letters, key=lambda one: abs(one.left + one.right - vowel.left - vowel.right)).text += vowel.text
    for letter in letters:
        letter.after_space = False
    return letters or line


def _add_addresses(lines: Sequence[Line], links: Sequence[tuple[Box, str]]) -> None:
    """After the last character of each link, which may run over several lines."""
    for address, same in groupby(links[:500], lambda link: link[1]):
        covered = [
            character
            for area, _ in same
            for line in lines
            if area.top < line[0].base - line[0].size / 4 < area.bottom
            for character in line
            if area.left < (character.left + character.right) / 2 < area.right
        ]
        if covered and not is_right_to_left(label := "".join(character.text for character in covered)):
            covered[-1].text += marks.address_after(label, address)


def _as_accounts(line: Line) -> Line:
    """Without dots that lead the eye, and with each currency's sign on its amount, however far apart they are set."""
    text = "".join([character.text[0] for character in line])
    dropped = {index for match in _LEADER.finditer(text) for index in range(*match.span())}
    if text[-1] not in CURRENCIES and not CURRENCIES.isdisjoint(text):  # At the end, signs follow their amounts.
        for index, (sign, first) in enumerate(pairwise(line)):
            is_apart = first.text in "0123456789(-–—" and first.left - sign.right > first.size / 5
            ends_word = index and line[index - 1].text.isalpha() and sign.left - line[index - 1].right < 1  # US$
            if sign.text in CURRENCIES and is_apart and not ends_word:
                first.text, first.after_space = sign.text + first.text, True
                dropped.add(index)
    return [character for index, character in enumerate(line) if index not in dropped] if dropped else line


def _cut(line: Line, walls: Sequence[float]) -> Iterator[tuple[Line, bool]]:
    """Each piece, and whether only a narrow gap, where no space was typed, parts it from the piece before."""
    start, is_close = 0, False
    for index, (before, after) in enumerate(pairwise(line), start=1):
        gap = after.left - before.right
        if -1 < gap < 1:
            continue
        is_far = gap > WIDE_GAP * max(before.size, after.size) or after.left < before.left - 2 * before.size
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
    return Fragment(
        text, piece[0].left, base - 0.8 * size, piece[-1].right, base + 0.2 * size, size, order, is_monospaced, is_bold
    )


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
