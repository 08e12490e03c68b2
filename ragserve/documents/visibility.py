"""Whether text can be seen against what lies behind it, by one rule for every format."""

import math
import re

Colour = tuple[int, int, int] | None
"""Red, green and blue from 0 to 255. None is a picture, a pattern, or a colour that is not known."""

WHITE, BLACK = (255, 255, 255), (0, 0, 0)
_SAME = 18
_NAMES = {"white": "ffffff", "black": "000000", "red": "ff0000", "blue": "0000ff", "yellow": "ffff00"}


def is_lost(ink: Colour, behind: Colour) -> bool:
    """In doubt, text counts as seen."""
    return ink is not None and behind is not None and math.dist(ink, behind) <= _SAME


def parse_colour(text: str) -> Colour:
    """A colour as Office, OpenDocument or CSS writes it: FFFFFF, with any `#` or alpha; #fff; rgb(); white."""
    text = text.strip().lower()
    if match := re.fullmatch(r"rgba?\( *(\d+)[ ,]+(\d+)[ ,]+(\d+)(?:[ ,/]+1)? *\)", text):
        return int(match[1]), int(match[2]), int(match[3])
    digits = "".join(2 * digit for digit in text[1:]) if re.fullmatch("#...", text) else _NAMES.get(text, text)
    if match := re.fullmatch(r"(?:#|\w\w)?([0-9a-f]{6})", digits):
        red, green, blue = bytes.fromhex(match[1])
        return red, green, blue
    return None
