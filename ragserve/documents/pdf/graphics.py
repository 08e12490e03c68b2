"""What a PDF page draws: its objects in order, and which text can be seen. Runs in the child process."""

import ctypes
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise, repeat
from typing import Any, NamedTuple, cast

import pypdfium2 as pdfium
import pypdfium2.raw as pdfium_c

from ragserve.documents.markup import marks
from ragserve.documents.pdf import ticks
from ragserve.documents.pdf.geometry import Box
from ragserve.documents.visibility import WHITE, Colour, is_lost

Rectangle = tuple[float, float, float, float]
"""Left, bottom, right and top, in the PDF's own coordinates."""
Paint = tuple[Rectangle, Colour]

_THIN_POINTS = 2.5
_HAIR_POINTS = 0.02
_MAX_PATHS = 5000  # More make a drawing, not a table.
_MAX_SEGMENTS = 2000
_MAX_FORM_DEPTH = 8
_FAINT = 16  # An alpha, out of 255.
_TICK_BOXES = (pdfium_c.FPDF_FORMFIELD_CHECKBOX, pdfium_c.FPDF_FORMFIELD_RADIOBUTTON)
_COVERS = (pdfium_c.FPDF_ANNOT_FREETEXT, pdfium_c.FPDF_ANNOT_SQUARE, pdfium_c.FPDF_ANNOT_STAMP, pdfium_c.FPDF_ANNOT_INK)
_INVISIBLE = pdfium_c.FPDF_TEXTRENDERMODE_INVISIBLE
_STRIP_POINTS, _SAMPLES = 32, 8
_SCALE, _MAX_SIDE_PIXELS = 2, 1700
_LEVELS = bytes(level // 12 * 12 if level < 240 else 255 for level in range(256))  # Fainter differences are not seen.


def unchecked(function: Any, result: Any) -> Any:
    """The same C function without ctypes' checks of its arguments, which cost more than the call."""
    return ctypes.PYFUNCTYPE(result)(ctypes.cast(function, ctypes.c_void_p).value or 0)


_get_bounds = unchecked(pdfium_c.FPDFPageObj_GetBounds, ctypes.c_int)
_get_fill = unchecked(pdfium_c.FPDFPageObj_GetFillColor, ctypes.c_int)
_get_mode = unchecked(pdfium_c.FPDFTextObj_GetTextRenderMode, ctypes.c_int)
_get_type = unchecked(pdfium_c.FPDFPageObj_GetType, ctypes.c_int)
_count_marks = unchecked(pdfium_c.FPDFPageObj_CountMarks, ctypes.c_int)
_SIDES, _CHANNELS = (ctypes.c_float * 4)(), (ctypes.c_uint * 4)()  # PDFium has one thread, so they can be reused.
_TO_SIDES, _TO_CHANNELS = ([ctypes.byref(four, 4 * index) for index in range(4)] for four in (_SIDES, _CHANNELS))


class DrawnText(NamedTuple):
    item: Any
    area: Rectangle
    colour: Colour
    mode: int
    depth: int
    """How much of the page's `paint` lies under it."""
    may_be_unseen: bool
    """It is transparent, reaches out of its clipping frame, or is on a layer that may be switched off."""


@dataclass
class Graphics:
    rules: list[Rectangle] = field(default_factory=list)
    pictures: list[Rectangle] = field(default_factory=list)
    paint: list[Paint] = field(default_factory=list)
    """Whatever could lie behind text or over it, from the back."""
    texts: list[DrawnText] = field(default_factory=list)
    links: list[tuple[Rectangle, str]] = field(default_factory=list)
    struck: list[Rectangle] = field(default_factory=list)
    entries: list[tuple[Rectangle, str, str]] = field(default_factory=list)
    """What was filled into a form or typed onto the page, with the name of its field."""
    shapes: list[tuple[Box, bool]] = field(default_factory=list)
    """The small ones, from the back, and whether each is a square or a circle."""
    paths: int = 0


def read_graphics(document: pdfium.PdfDocument, page: pdfium.PdfPage) -> Graphics:
    graphics = Graphics()
    for item, kind, matrix, frames in _objects(page.raw, None, (), depth=0):
        graphics.paths += kind == pdfium_c.FPDF_PAGEOBJ_PATH
        if kind == pdfium_c.FPDF_PAGEOBJ_PATH and graphics.paths > _MAX_PATHS:
            continue
        _get_bounds(item, *_TO_SIDES)
        left, bottom, right, top = bounds = cast(Rectangle, tuple(_SIDES[:]))
        bounds = matrix.on_rect(*bounds) if matrix else bounds
        if kind == pdfium_c.FPDF_PAGEOBJ_TEXT:
            # PDFium passes over text of no width, as a vertical line is when its font is not installed.
            if right - left < _HAIR_POINTS and top - bottom > 1:
                slant = 2 * _HAIR_POINTS / (top - bottom)
                pdfium_c.FPDFPageObj_Transform(item, 1, 0, slant, 1, -slant * bottom, 0)
            colour, alpha = _fill(item)
            clips = [*frames, *_frames(item, matrix)]
            may_be_unseen = alpha < _FAINT or (bool(clips) and any(_sticks_out(bounds, frame) for frame in clips))
            may_be_unseen = may_be_unseen or _is_on_layer(item)
            graphics.texts.append(DrawnText(item, bounds, colour, _get_mode(item), len(graphics.paint), may_be_unseen))
        elif kind == pdfium_c.FPDF_PAGEOBJ_PATH:
            _add_path(graphics, item, matrix, bounds)
        else:
            graphics.paint.append((bounds, None))
            graphics.pictures += [bounds] * (kind == pdfium_c.FPDF_PAGEOBJ_IMAGE)
    graphics.entries += [(box, mark, "") for box, mark in ticks.tick_boxes(graphics.shapes)]
    for index in range(pdfium_c.FPDFPage_GetAnnotCount(page)):
        annotation = pdfium_c.FPDFPage_GetAnnot(page, index)
        _add_annotation(graphics, document, annotation)
        pdfium_c.FPDFPage_CloseAnnot(annotation)
    return graphics


def _objects(
    parent: Any, matrix: pdfium.PdfMatrix | None, frames: tuple[Rectangle, ...], depth: int
) -> Iterator[tuple[Any, int, pdfium.PdfMatrix | None, tuple[Rectangle, ...]]]:
    """Each object and its kind, with any matrix that takes its bounds to the page, and the frames around its form."""
    count = pdfium_c.FPDFFormObj_CountObjects if depth else pdfium_c.FPDFPage_CountObjects
    get = pdfium_c.FPDFFormObj_GetObject if depth else pdfium_c.FPDFPage_GetObject
    for index in range(count(parent)):
        item = get(parent, index)
        kind = _get_type(item)
        if kind == pdfium_c.FPDF_PAGEOBJ_FORM and depth < _MAX_FORM_DEPTH:
            yield from _objects(item, _matrix(item, matrix), (*frames, *_frames(item, matrix)), depth + 1)
        else:
            yield item, kind, matrix, frames


def _frames(item: Any, matrix: pdfium.PdfMatrix | None) -> Iterator[Rectangle]:
    """The bounds of each path that clips it."""
    clip = pdfium_c.FPDFPageObj_GetClipPath(item)
    for path in range(pdfium_c.FPDFClipPath_CountPaths(clip)):
        count = min(pdfium_c.FPDFClipPath_CountPathSegments(clip, path), _MAX_SEGMENTS)
        points = list(_points((pdfium_c.FPDFClipPath_GetPathSegment(clip, path, n) for n in range(count)), matrix))
        xs, ys = [x for _, x, _ in points] or [0], [y for _, _, y in points] or [0]
        yield min(xs), min(ys), max(xs), max(ys)


def _is_on_layer(item: Any) -> bool:
    for index in range(_count_marks(item)):
        name, size = (ctypes.c_ushort * 3)(), ctypes.c_ulong()
        pdfium_c.FPDFPageObjMark_GetName(pdfium_c.FPDFPageObj_GetMark(item, index), name, ctypes.sizeof(name), size)
        if bytes(name).decode("utf-16-le", "replace") == "OC\0":
            return True
    return False


def _sticks_out(area: Rectangle, frame: Rectangle) -> bool:
    slack = min(area[2] - area[0], area[3] - area[1]) / 3  # A cell often clips the tails of its letters.
    return max(frame[0] - area[0], frame[1] - area[1], area[2] - frame[2], area[3] - frame[3]) > slack


def _matrix(item: Any, outer: pdfium.PdfMatrix | None) -> pdfium.PdfMatrix:
    raw = pdfium_c.FS_MATRIX()
    pdfium_c.FPDFPageObj_GetMatrix(item, raw)
    return pdfium.PdfMatrix.from_raw(raw).multiply(outer) if outer else pdfium.PdfMatrix.from_raw(raw)


def _fill(item: Any) -> tuple[Colour, int]:
    is_known, (red, green, blue, alpha) = _get_fill(item, *_TO_CHANNELS), _CHANNELS[:]
    return ((red, green, blue), alpha) if is_known else (None, 255)


def _add_path(graphics: Graphics, path: Any, outer: pdfium.PdfMatrix | None, bounds: Rectangle) -> None:
    fill, stroke = ctypes.c_int(), ctypes.c_int()
    pdfium_c.FPDFPath_GetDrawMode(path, fill, stroke)
    colour, alpha = _fill(path) if fill.value else (None, 0)
    if min(bounds[2] - bounds[0], bounds[3] - bounds[1]) <= _THIN_POINTS:
        graphics.rules += [bounds] * bool(stroke.value or (alpha and not is_lost(colour, WHITE)))
        return
    graphics.paint += [(bounds, colour)] * (alpha > 255 - _FAINT)
    is_small = max(bounds[2] - bounds[0], bounds[3] - bounds[1]) < ticks.MOST_POINTS
    if stroke.value or (is_small and alpha):
        count = min(pdfium_c.FPDFPath_CountSegments(path), _MAX_SEGMENTS)
        points = list(_points((pdfium_c.FPDFPath_GetPathSegment(path, n) for n in range(count)), _matrix(path, outer)))
        if is_small:
            ends = [(x, y) for kind, x, y in points if kind != pdfium_c.FPDF_SEGMENT_MOVETO]
            graphics.shapes.append((Box(*bounds), ticks.is_frame(Box(*bounds), ends)))
        for (_, x0, y0), (kind, x1, y1) in pairwise(points if stroke.value else ()):
            if kind == pdfium_c.FPDF_SEGMENT_LINETO and min(abs(x1 - x0), abs(y1 - y0)) < 1:
                graphics.rules.append((min(x0, x1), min(y0, y1), max(x0, x1), max(y0, y1)))


def _points(segments: Iterable[Any], matrix: pdfium.PdfMatrix | None) -> Iterator[tuple[int, float, float]]:
    x, y = ctypes.c_float(), ctypes.c_float()
    for segment in segments:
        pdfium_c.FPDFPathSegment_GetPoint(segment, x, y)
        point = matrix.on_point(x.value, y.value) if matrix else (x.value, y.value)
        yield pdfium_c.FPDFPathSegment_GetType(segment), *point


def _add_annotation(graphics: Graphics, document: pdfium.PdfDocument, annotation: Any) -> None:
    kind = pdfium_c.FPDFAnnot_GetSubtype(annotation)
    if pdfium_c.FPDFAnnot_GetFlags(annotation) & pdfium_c.FPDF_ANNOT_FLAG_HIDDEN:
        return
    if kind == pdfium_c.FPDF_ANNOT_LINK:
        action = pdfium_c.FPDFLink_GetAction(pdfium_c.FPDFAnnot_GetLink(annotation))
        buffer = ctypes.create_string_buffer(4096)
        if action and pdfium_c.FPDFAction_GetURIPath(document, action, buffer, len(buffer)):
            graphics.links += [(area, buffer.value.decode(errors="replace")) for area in _areas(annotation)]
    elif kind == pdfium_c.FPDF_ANNOT_STRIKEOUT:
        graphics.struck += _areas(annotation)
    elif kind == pdfium_c.FPDF_ANNOT_WIDGET and (form := document.formenv):
        value = _string(pdfium_c.FPDFAnnot_GetFormFieldValue, form, annotation)
        if pdfium_c.FPDFAnnot_GetFormFieldType(form, annotation) in _TICK_BOXES:
            state = _string(pdfium_c.FPDFAnnot_GetStringValue, annotation, b"AS") or value
            value = marks.UNTICKED if state in ("", "Off") else marks.TICKED
        options = range(pdfium_c.FPDFAnnot_GetOptionCount(form, annotation))
        chosen = (at for at in options if pdfium_c.FPDFAnnot_IsOptionSelected(form, annotation, at))
        value = ", ".join(_string(pdfium_c.FPDFAnnot_GetOptionLabel, form, annotation, at) for at in chosen) or value
        label = _string(pdfium_c.FPDFAnnot_GetFormFieldAlternateName, form, annotation)
        name = label or _string(pdfium_c.FPDFAnnot_GetFormFieldName, form, annotation)
        graphics.entries.append((_areas(annotation)[0], value, name))
    elif kind in _COVERS:
        graphics.paint.append((area := _areas(annotation)[0], WHITE))
        if kind == pdfium_c.FPDF_ANNOT_FREETEXT:
            graphics.entries.append((area, _string(pdfium_c.FPDFAnnot_GetStringValue, annotation, b"Contents"), ""))


def _areas(annotation: Any) -> list[Rectangle]:
    """One for each line that it covers."""
    areas, quad, whole = [], pdfium_c.FS_QUADPOINTSF(), pdfium_c.FS_RECTF()
    for index in range(pdfium_c.FPDFAnnot_CountAttachmentPoints(annotation)):
        pdfium_c.FPDFAnnot_GetAttachmentPoints(annotation, index, quad)
        xs, ys = (quad.x1, quad.x2, quad.x3, quad.x4), (quad.y1, quad.y2, quad.y3, quad.y4)
        areas.append((min(xs), min(ys), max(xs), max(ys)))
    pdfium_c.FPDFAnnot_GetRect(annotation, whole)
    return areas or [(whole.left, whole.bottom, whole.right, whole.top)]


def _string(getter: Any, *handles: object) -> str:
    size_bytes = getter(*handles, None, 0)
    buffer = (ctypes.c_ushort * (size_bytes // 2))()
    getter(*handles, buffer, size_bytes)
    return bytes(buffer).decode("utf-16-le", "replace").rstrip("\0")


class Sight:
    """Decides whether text can be seen by drawing the page with and without it, which covers boxes, clips and colours.

    That is slow, so only doubtful text is put to it. `doubtful` holds each such text object by its address.
    """

    def __init__(self, page: pdfium.PdfPage, graphics: Graphics) -> None:
        self._page, self._scale = page, min(_SCALE, _MAX_SIDE_PIXELS / max(*page.get_size(), 1))
        _, bottom, _, top = page.get_bbox()
        self._strips: dict[int, list[tuple[int, Paint]]] = defaultdict(list)
        for depth, paint in enumerate(graphics.paint):
            low, high = max(paint[0][1], bottom, top - 15_000), min(paint[0][3], top)
            for strip in range(int(low // _STRIP_POINTS), int(high // _STRIP_POINTS) + 1):
                self._strips[strip].append((depth, paint))
        # Over or under a scan, text that is not seen says what the picture shows.
        self._is_scan = 2 * sum(Box(*picture).area for picture in graphics.pictures) > Box(*page.get_bbox()).area
        has_drawing = bool(graphics.pictures) or graphics.paths >= 50
        self.doubtful = {
            ctypes.addressof(text.item.contents): text
            for text in graphics.texts
            if (not has_drawing if text.mode == _INVISIBLE else self._is_doubtful(text))
        }

    def shows(self, address: int, layer: Any, index: int, character: str) -> bool:
        """Whether the character changes the page in its upper half, its lower half and its middle."""
        text = self.doubtful[address]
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
        y, behind = (bottom + top) / 2, [cast(Colour, WHITE)]
        for depth, ((x0, y0, x1, y1), colour) in self._strips.get(int(y // _STRIP_POINTS), ()):
            if y0 < y < y1 and x0 < right - 1 and left + 1 < x1:
                if depth < text.depth:
                    behind = [colour] if x0 <= left + 1 and right - 1 <= x1 else [*behind, colour]
                elif colour or not self._is_scan:
                    return True
        if None in behind:
            behind += self._colours_along(left, right, y)
        return text.may_be_unseen or any(map(is_lost, repeat(text.colour), behind))

    def _colours_along(self, left: float, right: float, y: float) -> set[Colour]:
        """Those of a picture under a line of text. In so small a drawing, text that can be seen only tints them."""
        bitmap, to_bitmap = self._glimpse
        places = (to_bitmap(left + (right - left) * step / _SAMPLES, y) for step in range(_SAMPLES + 1))
        columns, rows = range(bitmap.width), range(bitmap.height)
        inside = (row * bitmap.stride + 3 * column for column, row in places if column in columns and row in rows)
        return {tuple(bitmap.buffer[start : start + 3][::-1]) for start in inside}

    def _draw(self, scale: float) -> tuple[pdfium.PdfBitmap, Any]:
        """The page, and what takes a point on it to its pixel."""
        bitmap = self._page.render(scale, may_draw_forms=False, force_bitmap_format=pdfium_c.FPDFBitmap_BGR)
        return bitmap, bitmap.get_posconv(self._page).to_bitmap

    @cached_property
    def _glimpse(self) -> tuple[pdfium.PdfBitmap, Any]:
        return self._draw(self._scale / 8)

    @cached_property
    def _drawings(self) -> tuple[pdfium.PdfBitmap, Any, bytes, bytes]:
        drawn = bytes(self._draw(self._scale)[0].buffer).translate(_LEVELS)
        for text in self.doubtful.values():
            pdfium_c.FPDFTextObj_SetTextRenderMode(text.item, _INVISIBLE)
        bitmap, to_bitmap = self._draw(self._scale)
        for text in self.doubtful.values():
            pdfium_c.FPDFTextObj_SetTextRenderMode(text.item, text.mode)
        return bitmap, to_bitmap, drawn, bytes(bitmap.buffer).translate(_LEVELS)
