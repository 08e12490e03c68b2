"""Whether text can be seen against what lies behind it, by one rule for every format."""

import colorsys
import math
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache

import webcolors

from ragserve.documents.blocks import Warn

Colour = tuple[int, int, int] | None
"""Red, green and blue from 0 to 255. None is a pattern, or a colour that is not known."""


@dataclass(frozen=True)
class Picture:
    """A member of the file's archive. One that is not at hand may have any colour."""

    name: str = ""
    may_hide: Callable[[str, Colour], bool] = lambda name, ink: True


Behind = tuple[Colour | Picture, ...]
"""All that may lie behind a text, such as the colours of a gradient. As a shape's fill, it is empty for none."""

WHITE, BLACK = (255, 255, 255), (0, 0, 0)
UNREAD = (-255, -255, -255)
"""Something that may come between a text and its background, such as a floating shape. No ink is near it."""
_SAME = 18
_HEAD_POINTS, _FOOT_POINTS = 140, 680


def is_lost(ink: Colour, behind: Colour | Picture) -> bool:
    return ink is not None and isinstance(behind, tuple) and math.dist(ink, behind) <= _SAME


def pictures_in(behind: Behind) -> tuple[Picture, ...]:
    return tuple(layer for layer in behind if isinstance(layer, Picture))


def is_seen(ink: Colour, behind: Behind, warn: Warn) -> bool:
    """Text that may or may not stand out is read and reported. What is not known may be as white as paper.

    Text with no colour is automatic: it turns white on a dark fill, but stays black on any picture.
    """
    if ink and behind and all(is_lost(ink, layer) for layer in behind):
        return False
    for layer in behind:
        if layer.may_hide(layer.name, ink or BLACK) if isinstance(layer, Picture) else is_lost(ink, layer or WHITE):
            report_doubtful(warn)
    return True


def letterhead(fill: Behind, top: float = 0, height: float = 0) -> Behind:
    """What a shape on every page puts behind the text. Above or below that, it is a logo. Lengths are in points."""
    is_logo = height > 0 and (top + height <= _HEAD_POINTS or top >= _FOOT_POINTS)
    return UNREAD, *pictures_in(() if is_logo else fill)


def report_doubtful(warn: Warn) -> None:
    warn("text that may have its background's colour was read all the same; delete it if it should be hidden")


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
