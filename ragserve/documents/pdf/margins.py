"""Takes line numbers off pages, and running headers, footers and page numbers, which recur on their neighbours."""

import re
from collections import Counter, deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from statistics import median_low

from ragserve.documents.pdf.geometry import Band, Fragment, Page, as_line, bands, gap_between, usual_size
from ragserve.documents.tables.model import UNITS

_NEIGHBOURS = 2  # Odd and even pages may differ.
_MAX_LINES = 3
_MAX_OFFSET = 50  # Further from its page's own, a number beside a name may be an invoice's.
_MARGIN, _NUMBER_MARGIN = 0.13, 0.22  # Of the page's height.
_SMALL_POINTS = 12
_NUMBER = re.compile(r"\d{1,6}")
_ALONE = re.compile(
    r"[-–—\[( ]*(?:(?:page|p\.|seite|página|pagina)\s*)?(\d{1,4}|[ivx]{1,5})( ?(/|\w{2,3}) ?\d{1,4})?[-–—\]) ]*", re.I
)
_SET_OFF = re.compile(r"\bpage \d|[-–—|·•] ?\d+$|^\d+ ?[-–—|·•]|\d ?(/|of) ?\d+$", re.I)


@dataclass
class _Edge:
    """The outermost lines at the top or the bottom of a page, outermost first."""

    lines: list[Band]
    body: list[Band]
    is_top: bool


@dataclass
class _Sheet:
    page: Page
    edges: tuple[_Edge, _Edge]


def without_margins(pages: Iterable[Page]) -> Iterator[tuple[Page, list[str]]]:
    """Each page, and the words of the running header that it had."""
    window: deque[_Sheet] = deque(maxlen=2 * _NEIGHBOURS + 1)
    waiting: deque[_Sheet] = deque()
    for page in pages:
        page.fragments = _without_line_numbers(page.fragments)
        lines = bands(page.fragments)
        sheet = _Sheet(page, (_edge(page, lines, is_top=True), _edge(page, lines[::-1], is_top=False)))
        window.append(sheet)
        waiting.append(sheet)
        if len(waiting) > _NEIGHBOURS:
            yield _trimmed(waiting.popleft(), window)
    while waiting:
        yield _trimmed(waiting.popleft(), window)


def _without_line_numbers(fragments: list[Fragment]) -> list[Fragment]:
    """Line numbers count evenly down a margin of their own, and pay no heed to where sentences begin."""
    numbers = sorted((one for one in fragments if one.text.isdecimal() and len(one.text) < 5), key=lambda one: one.top)
    prose = [one for one in fragments if one.text.count(" ") > 4]
    if not (numbers and prose):
        return fragments
    left, right = median_low(one.left for one in prose), max(one.right for one in prose)
    for side in ([one for one in numbers if one.right < left], [one for one in numbers if one.left > right]):
        steps = Counter(int(after.text) - int(before.text) for before, after in pairwise(side))
        step = steps.most_common(1)[0][0] if steps else 5
        counted = {id(one) for one in side if step in (1, 2, 5, 10) and int(one.text) % step == 0}
        lines = bands(one for one in fragments if id(one) not in counted) if counted else []
        runs_on = [
            len(band) == len(above) == 1 and above[0].text.count(" ") > 4 and above[0].text[-1] not in ".!?:;"
            for above, band in pairwise(lines)
            if any(abs(one.bottom - band[0].bottom) < one.size for one in side)
        ]
        is_even = 4 * steps[step] >= 3 * steps.total() and len(side) >= (3 if step == 1 else 1)
        is_prose = 5 * sum(band[0].text[:1].islower() for band in lines) > len(lines)  # Not a list or a contents page.
        if is_even and runs_on and 3 * sum(runs_on) > len(runs_on) and is_prose:
            fragments = [one for one in fragments if id(one) not in counted]
    return fragments


def _edge(page: Page, lines: list[Band], is_top: bool) -> _Edge:
    outer: list[Band] = []
    for band in lines[:_MAX_LINES]:
        depth = band[0].centre[1] / (page.height or 1)
        margin = _NUMBER_MARGIN if len(band) == 1 and _ALONE.fullmatch(band[0].text) else _MARGIN
        if (depth if is_top else 1 - depth) > margin and (is_top or outer):  # A printed web page ends anywhere.
            break
        outer.append(band)
    return _Edge(outer, lines[: _MAX_LINES + 2], is_top)


def _trimmed(sheet: _Sheet, window: Sequence[_Sheet]) -> tuple[Page, list[str]]:
    page = sheet.page
    others = [other for other in window if other is not sheet]
    top, bottom = (
        _running(page, edge, [(other.page, other.edges[side]) for other in others])
        for side, edge in enumerate(sheet.edges)
    )
    removed = {id(fragment) for band in top + bottom for fragment in band}
    kept = [fragment for fragment in page.fragments if id(fragment) not in removed]
    # Text that is alone on its page is that page's content, unless other pages have it beside theirs.
    if kept or page.fault or any(len(other.edges[0].body) > len(top + bottom) for other in others):
        page.fragments = kept
        return page, [
            one.text for band in top for one in band if not (_ALONE.fullmatch(one.text) or _SET_OFF.search(one.text))
        ]
    return page, []


def _running(page: Page, edge: _Edge, others: Sequence[tuple[Page, _Edge]]) -> list[Band]:
    count = 0
    for band in edge.lines:
        matches = (
            _recurs(band, page, twin, other.number - page.number, edge.is_top)
            for other, other_edge in others
            for twin in other_edge.lines
        )
        if not (_is_own_number(band, page, edge.is_top) or any(matches)):
            break
        count += 1
    while count and not _is_set_off(edge, count):
        count -= 1
    return edge.lines[:count]


def _is_own_number(band: Band, page: Page, is_top: bool) -> bool:
    if not (match := _ALONE.fullmatch(band[0].text) if len(band) == 1 else None):
        return False
    is_far_out = is_top or band[0].bottom > (1 - _NUMBER_MARGIN) * page.height
    is_own = is_far_out and (match[1] == str(page.number) or (match[1].islower() and not is_top))
    # Pages that were cut from a longer file keep its numbers.
    is_centred = abs(band[0].centre[0] - page.width / 2) < 2 * band[0].size <= 2 * _SMALL_POINTS and len(match[1]) < 4
    return is_own or (is_centred and not is_top and len(page.fragments) > _MAX_LINES)


def _recurs(band: Band, page: Page, twin: Band, pages_apart: int, is_top: bool) -> bool:
    """Whether `twin` is in the same place and says the same, but for a number that counts the pages."""
    is_in_margin = is_top or band[0].bottom > (1 - _MARGIN) * page.height
    is_level = abs(band[0].top - twin[0].top) <= band[0].size
    if is_top and not is_level:
        return False
    for one, other in ((band[0], twin[0]), (band[-1], twin[-1])):  # Beside a page number, a chapter's name may change.
        are_numbers = len(band) <= 3 and _ALONE.fullmatch(one.text) and _ALONE.fullmatch(other.text)
        counts_pages = are_numbers and _steps(one.text, other.text) - {0} == {pages_apart}
        if counts_pages and (len(band) == 1 or int(_NUMBER.findall(one.text)[0]) < page.number + _MAX_OFFSET):
            return True
    text, twin_text = as_line(band).text, as_line(twin).text
    if text == twin_text:  # Larger type is a title that two slides share, and each page's table needs its units.
        is_title = band[0].size > max(1.3 * usual_size(page.fragments), _SMALL_POINTS)
        return is_in_margin and is_level and not is_title and not UNITS.search(text)
    steps = _steps(text, twin_text) - {0}
    if len(steps) != 1 or _NUMBER.sub("", text) != _NUMBER.sub("", twin_text):
        return False
    is_small = not is_top and band[0].size < usual_size(page.fragments)
    if steps != {pages_apart}:  # Pages may have been taken out.
        return is_in_margin and is_level and is_small and min(steps) / pages_apart > 1 and text.count(" ") > 2
    ends_in_number = not is_top and text.count(" ") > 2 and _NUMBER.fullmatch(text.rpartition(" ")[2])
    return bool(ends_in_number or (is_in_margin and (is_small or _SET_OFF.search(text))))


def _steps(text: str, other: str) -> set[int]:
    return {
        int(after) - int(before) for before, after in zip(_NUMBER.findall(text), _NUMBER.findall(other), strict=False)
    }


def _is_set_off(edge: _Edge, count: int) -> bool:
    """A table's repeated header, or a line that happens to recur, is as close to the text as any other line."""
    last, *inner = edge.body[count - 1 : count + 2]
    if not inner:
        return True

    def gap(outer: Band, further_in: Band) -> float:
        return gap_between(outer, further_in) if edge.is_top else gap_between(further_in, outer)

    is_in_table = len(last) > 1 and len(inner) > 1 and len(inner[0]) > 1
    return gap(last, inner[0]) > max(0.7 * last[0].size, 1.5 * gap(*inner) if is_in_table else 0)
