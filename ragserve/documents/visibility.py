"""Whether text can be seen against what lies behind it, by one rule for every format."""

import colorsys
import math
import re
from contextlib import suppress
from functools import lru_cache

import webcolors

from ragserve.documents.blocks import Warn

Colour = tuple[int, int, int] | None
"""Red, green and blue from 0 to 255. None is a pattern, or a colour that is not known."""
Behind = tuple[Colour, ...]
"""All that may lie behind a text, such as the colours of a gradient. As a shape's fill, it is empty for none."""

WHITE, BLACK = (255, 255, 255), (0, 0, 0)
# These two stand in `Behind` as colours that no ink is near.
PICTURE = (-255, -255, -255)
"""Pictures are not decoded, so one may have any colour."""
UNREAD = (-510, -510, -510)
"""Something that may come between a text and its background, such as a floating shape."""
_SAME = 18


def is_lost(ink: Colour, behind: Colour) -> bool:
    return ink is not None and behind is not None and math.dist(ink, behind) <= _SAME


def is_seen(ink: Colour, behind: Behind, warn: Warn) -> bool:
    """Text that may or may not stand out is read and reported. What is not known may be as white as paper."""
    if behind and all(is_lost(ink, colour) for colour in behind):
        return False
    if PICTURE in behind or any(is_lost(ink, colour or WHITE) for colour in behind):
        warn("text that may have its background's colour was read all the same; delete it if it should be hidden")
    return True


def report_covered(where: str, warn: Warn) -> None:
    warn(f"a shape or picture may hide text {where}, which was read all the same; delete what should be hidden")


def report_hidden(what: str, warn: Warn) -> None:
    warn(f"hidden: {what} left out; unhide and save the file to index all of it")


def shaded(colour: Colour, scale: float, offset: float) -> Colour:
    """Office makes a theme's lighter and darker colours by changing their lightness."""
    if colour is None or (scale, offset) == (1, 0):
        return colour
    hue, lightness, saturation = colorsys.rgb_to_hls(*(level / 255 for level in colour))
    red, green, blue = colorsys.hls_to_rgb(hue, min(max(lightness * scale + offset, 0), 1), saturation)
    return round(255 * red), round(255 * green), round(255 * blue)


@lru_cache(maxsize=256)
def parse_colour(text: str) -> Colour:
    """A colour as Office, OpenDocument or CSS writes it: FFFFFF, with any `#` or alpha; #fff; rgb(); white."""
    text = text.strip().lower()
    if match := re.fullmatch(r"rgba?\( *(\d+)[ ,]+(\d+)[ ,]+(\d+)(?:[ ,/]+1)? *\)", text):
        return int(match[1]), int(match[2]), int(match[3])
    with suppress(ValueError):
        text = re.sub(r"^(\w\w)?(?=[0-9a-f]{6}$)", "#", text)
        return webcolors.hex_to_rgb(text) if text.startswith("#") else webcolors.name_to_rgb(text)
    return None
