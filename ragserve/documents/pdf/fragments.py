"""Joins a page's characters into fragments of text, with their scripts and links and without what is struck out."""

import re
import unicodedata
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from itertools import groupby, pairwise

from ragserve.documents.markup import marks
from ragserve.documents.pdf.characters import Character
from ragserve.documents.pdf.geometry import RIGHT_TO_LEFT, WIDE_GAP, Box, Fragment, is_right_to_left, is_unspaced

Line = list[Character]

# In font sizes.
_SPACE = 0.17
_SAME_LINE = 0.62
_RAISED, _LOWERED = 0.14, 0.08
_STRIKE_HEIGHTS = (0.15, 0.5)
_LAM_ALEF = re.compile("ل[آأإا]")
_BACKWARD_BRACKETS = re.compile(r"[^()\[\]]*?(?:(?<!\S)[)\]]\w|\w[(\[](?!\w))")
_MIRRORED = str.maketrans("()[]", ")(][")
_ACCENTS = dict(zip("´`¨ˆ˜ˇ˘˚˙¯˝", "\u0301\u0300\u0308\u0302\u0303\u030c\u0306\u030a\u0307\u0304\u030b", strict=True))


def join_characters(
    characters: Sequence[Character], rules: Sequence[Box], struck: Sequence[Box], links: Sequence[tuple[Box, str]]
) -> list[Fragment]:
    across = sorted((rule for rule in rules if rule.right - rule.left > rule.bottom - rule.top), key=_middle)
    walls = [rule for rule in rules if rule.bottom - rule.top > max(rule.right - rule.left, 4)]
    lines = [_in_visual_order(line) for line in _lines(characters)]
    if links:
        _add_addresses(lines, links)
    fragments: list[Fragment] = []
    for line in lines:
        base = line[0].base
        for piece in _cut(line, sorted(wall.left for wall in walls if wall.top < base - 1 < wall.bottom)):
            shown = _unstruck(piece, across, struck)
            if not all(character.text == "\u3000" for character in shown):
                fragments.append(_fragment(shown, len(fragments)))
    return fragments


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


def _cut(line: Line, walls: Sequence[float]) -> Iterator[Line]:
    start = 0
    for index, (before, after) in enumerate(pairwise(line), start=1):
        gap = after.left - before.right
        if -1 < gap < 1:
            continue
        is_far = gap > WIDE_GAP * max(before.size, after.size) or after.left < before.left - 2 * before.size
        if is_far or (walls and gap > 1 and bisect_left(walls, before.right - 1) != bisect_left(walls, after.left)):
            yield line[start:index]
            start = index
    yield line[start:]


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
    is_monospaced = piece[0].is_monospaced and all(character.is_monospaced for character in piece)
    return Fragment(
        text, piece[0].left, base - 0.8 * size, piece[-1].right, base + 0.2 * size, size, order, is_monospaced
    )


def _with_scripts(piece: Line, units: Sequence[str], base: float, size: float) -> str:
    def script(pair: tuple[Character, str]) -> marks.Script:
        height = (base - pair[0].base) / size
        if pair[0].size > 0.9 * size:  # At full size, it takes more to tell a script from a crooked scan.
            height = height / 2 if pair[1].strip().isdigit() else 0
        return "super" if height > _RAISED else "sub" if height < -_LOWERED else None

    text, after_script = "", False
    for kind, run in groupby(zip(piece, units, strict=True), script):
        written = "".join(unit for _, unit in run)
        text = marks.attach(text, marks.resume(text, written) if after_script and not kind else written, kind)
        after_script = bool(kind)
    return text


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
