"""Whether text can be seen against what lies behind it, by one rule for every format."""

import colorsys
import math
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from zipfile import ZipFile

import webcolors

from ragserve.documents.blocks import Warn

Colour = tuple[int, int, int] | None
"""Red, green and blue from 0 to 255. None is a pattern, or a colour that is not known."""


@dataclass(frozen=True)
class Picture:
    """A member of the file's archive. The colours of the text on it are noted, and judged when the file is read."""

    name: str = ""
    is_paper: bool = False
    """A letterhead or the like, whose rim lies in the page's margins."""
    inks: set[Colour] = field(default_factory=set, compare=False)


Behind = tuple[Colour | Picture, ...]
"""All that may lie behind a text, such as the colours of a gradient. As a shape's fill, it is empty for none."""

WHITE, BLACK = (255, 255, 255), (0, 0, 0)
ANY_PICTURE = Picture()
"""One that is not at hand, and may have any colour."""
UNREAD = (-255, -255, -255)
"""Something that may come between a text and its background, such as a floating shape. No ink is near it."""
_SAME = 18
_PATCHES, _MARGIN_PATCHES = 24, 3  # Along each side of a picture. On a page, one is the size of a short word.
_HEAD_POINTS, _FOOT_POINTS = 140, 680
_FORMATS = ("PNG", "JPEG", "TIFF", "BMP", "GIF", "WEBP")


def is_lost(ink: Colour, behind: Colour | Picture) -> bool:
    return ink is not None and isinstance(behind, tuple) and math.dist(ink, behind) <= _SAME


def pictures_in(behind: Behind) -> Behind:
    return tuple(layer for layer in behind if isinstance(layer, Picture))


def is_seen(ink: Colour, behind: Behind, warn: Warn) -> bool:
    """Text that may or may not stand out is read and reported. What is not known may be as white as paper.

    Text with no colour is automatic: it turns white on a dark fill, but stays black on any picture.
    """
    if ink and behind and all(is_lost(ink, layer) for layer in behind):
        return False
    for layer in behind:
        if isinstance(layer, Picture) and layer.name:
            layer.inks.add(ink or BLACK)
        elif isinstance(layer, Picture) or is_lost(ink, layer or WHITE):
            report_doubtful(warn)
    return True


def is_in_margin(top: float, height: float) -> bool:
    """Whether a picture that every page has is only a logo, above or below the text. Lengths are in points."""
    return height > 0 and not (top + height > _HEAD_POINTS and top < _FOOT_POINTS)


def hide_text(path: Path, pictures: list[Picture]) -> Iterator[bool]:
    """For each picture in an archive, whether a patch of it has the colour of its text. Runs in a child process."""
    from PIL import Image, UnidentifiedImageError

    with ZipFile(path) as archive, suppress(UnidentifiedImageError):
        for picture in pictures:
            image: Image.Image = Image.open(archive.open(picture.name), formats=_FORMATS)
            image.draft("RGB", (_PATCHES, _PATCHES))
            image = image if image.mode in ("L", "RGB", "RGBA") else image.convert("RGBA")
            small = image.resize((_PATCHES, _PATCHES), Image.Resampling.BOX).convert("RGBA")
            rim = _MARGIN_PATCHES * picture.is_paper
            paper = Image.alpha_composite(Image.new("RGBA", small.size, WHITE), small).convert("RGB")
            levels = paper.crop((rim, rim, _PATCHES - rim, _PATCHES - rim)).tobytes()
            patches = set(zip(levels[::3], levels[1::3], levels[2::3], strict=True))
            yield any(is_lost(ink, patch) for ink in picture.inks for patch in patches)
        return
    yield True  # Such as a vector drawing.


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
