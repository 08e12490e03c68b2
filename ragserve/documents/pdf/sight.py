"""Decides whether a PDF's text can be seen, by drawing the page with and without it. Runs in the child process.

That one test covers boxes, pictures, clipping and colours. It is slow, so only doubtful text is put to it.
"""

import ctypes
from bisect import bisect_left
from collections import defaultdict
from functools import cached_property
from typing import Any

import pypdfium2 as pdfium
import pypdfium2.raw as pdfium_c

from ragserve.documents.pdf.geometry import Box
from ragserve.documents.pdf.graphics import DrawnText, Graphics, Paint
from ragserve.documents.visibility import WHITE, Colour, is_lost

_INVISIBLE = pdfium_c.FPDF_TEXTRENDERMODE_INVISIBLE
_STRIP_POINTS = 32
_SCALE, _MAX_SIDE_PIXELS = 2, 1700
_LEVELS = bytes(level // 12 * 12 if level < 240 else 255 for level in range(256))  # Fainter differences are not seen.


class Sight:
    """Contains the address of each text object that is in doubt."""

    def __init__(self, page: pdfium.PdfPage, graphics: Graphics) -> None:
        self._page = page
        _, bottom, _, top = page.get_bbox()
        self._strips: dict[int, list[tuple[int, Paint]]] = defaultdict(list)
        for depth, paint in enumerate(graphics.paint):
            low, high = max(paint.area[1], bottom, top - 15_000), min(paint.area[3], top)
            for strip in range(int(low // _STRIP_POINTS), int(high // _STRIP_POINTS) + 1):
                self._strips[strip].append((depth, paint))
        # Over or under a scan, text that is not seen says what the picture shows.
        self._is_scan = 2 * sum(Box(*picture).area for picture in graphics.pictures) > Box(*page.get_bbox()).area
        inks, fills = {text.colour for text in graphics.texts}, {WHITE, *(paint.colour for paint in graphics.paint)}
        self._lost_colours = {ink for ink in inks if any(is_lost(ink, fill) for fill in fills)}
        has_drawing = bool(graphics.pictures) or graphics.paths >= 50
        self._doubtful = {
            ctypes.addressof(text.item.contents): text
            for text in graphics.texts
            if (not has_drawing if text.mode == _INVISIBLE else self._is_doubtful(text))
        }

    def __contains__(self, address: int) -> bool:
        return address in self._doubtful

    def shows(self, address: int, layer: Any, index: int, character: str) -> bool:
        """Whether the character changes the page in its upper half, its lower half and its middle."""
        text = self._doubtful[address]
        if text.mode == _INVISIBLE:
            return False
        if character > "\u024f" and not pdfium_c.FPDFFont_GetIsEmbedded(pdfium_c.FPDFTextObj_GetFont(text.item)):
            return True  # There may be no font here to draw it with.
        sides = [ctypes.c_double() for _ in range(4)]
        pdfium_c.FPDFText_GetCharBox(layer, index, *sides)
        bitmap, to_bitmap, drawn, bare = self._drawings
        corners = [to_bitmap(sides[x].value, sides[y].value) for x, y in ((0, 2), (1, 3))]
        (left, right), (top, bottom) = (sorted(places) for places in zip(*corners, strict=True))
        if left < 0 or top < 0 or right >= bitmap.width or bottom >= bitmap.height or self._scale < 1:
            return True  # A line may run off its page, and a poster is drawn too small to tell.

        def differs(x0: int, x1: int, y0: int, y1: int) -> bool:
            rows = (slice(y * bitmap.stride + 3 * x0, y * bitmap.stride + 3 * x1) for y in range(y0, y1))
            return any(drawn[row] != bare[row] for row in rows)

        if min(right - left, bottom - top) < 4:  # A stop, a dash or a stroke.
            return differs(left, right + 1, top, bottom + 1)
        middle, inset = (top + bottom) // 2, (right - left) // 4
        halves = differs(left, right, top, middle) and differs(left, right, middle, bottom)
        return halves and differs(left + inset, right - inset, top, bottom)

    def _is_doubtful(self, text: DrawnText) -> bool:
        left, bottom, right, top = text.area
        y, behind = (bottom + top) / 2, list[Colour]([WHITE])
        strip = self._strips.get(int(y // _STRIP_POINTS), [])
        may_be_lost = text.colour in self._lost_colours
        for depth, ((x0, y0, x1, y1), colour) in strip[0 if may_be_lost else bisect_left(strip, (text.depth,)) :]:
            if y0 < y < y1 and x0 < right - 1 and left + 1 < x1:
                if depth < text.depth:
                    behind = [colour] if x0 <= left + 1 and right - 1 <= x1 else [*behind, colour]
                elif colour or not self._is_scan:
                    return True
        return text.may_be_unseen or (may_be_lost and any(is_lost(text.colour, colour) for colour in behind))

    @cached_property
    def _scale(self) -> float:
        return min(_SCALE, _MAX_SIDE_PIXELS / max(*self._page.get_size(), 1))

    @cached_property
    def _drawings(self) -> tuple[pdfium.PdfBitmap, Any, bytes, bytes]:
        def draw() -> pdfium.PdfBitmap:
            return self._page.render(self._scale, may_draw_forms=False, force_bitmap_format=pdfium_c.FPDFBitmap_BGR)

        drawn = bytes(draw().buffer).translate(_LEVELS)
        for text in self._doubtful.values():
            pdfium_c.FPDFTextObj_SetTextRenderMode(text.item, _INVISIBLE)
        bitmap = draw()
        for text in self._doubtful.values():
            pdfium_c.FPDFTextObj_SetTextRenderMode(text.item, text.mode)
        return bitmap, bitmap.get_posconv(self._page).to_bitmap, drawn, bytes(bitmap.buffer).translate(_LEVELS)
