"""Finds the headings of a document that marks none, from the size and weight of its type."""

import re
from collections import Counter, deque
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice

from ragserve.documents.blocks import Heading, InnerFile, Paragraph, Part

_PARTS_AHEAD = 20
_MAX_CHARS = 120
_LARGER = 1.14
_DEEPEST = 400  # Larger type has a lower level, and every level is below those that a file can mark.
_NO_HEADING = re.compile(r"^[-•>☐☒]|[,;]$|: .*\d")
_SENTENCE = re.compile(r"\w\w \w+ .*[.!。]$|( \S+){6}:$")


def with_headings(parts: Iterable[Part]) -> Iterator[Part]:
    """Turns short paragraphs that stand out into headings, until the file marks a heading of its own."""
    parts, ahead, chars_by_type = iter(parts), deque[Part](), Counter[tuple[float, bool]]()
    for part in parts:
        if isinstance(part, Heading) and part.level and part.text:
            yield from chain(ahead, [part], parts)
            return
        ahead.append(part)
        if isinstance(part, Paragraph) and part.size:
            chars_by_type[part.size, part.is_bold and len(part.text) > _MAX_CHARS] += len(part.text)
        # An inner file must be read before the reader goes on.
        while ahead and (len(ahead) > _PARTS_AHEAD or not chars_by_type or isinstance(part, InnerFile)):
            yield _next(ahead, chars_by_type)
    while ahead:
        yield _next(ahead, chars_by_type)


def _next(ahead: deque[Part], chars_by_type: Counter[tuple[float, bool]]) -> Part:
    """Lines in a row are one heading, unless a later one is in smaller type."""
    first = ahead.popleft()
    if not isinstance(first, Paragraph) or not (level := _level(first, ahead, chars_by_type)):
        return first
    text = first.text
    while ahead and isinstance(more := ahead[0], Paragraph) and more.page == first.page and len(text) < _MAX_CHARS:
        if not 0 < (higher := _level(more, list(islice(ahead, 1, None)), chars_by_type)) <= level:
            break
        text, level = f"{text} > {more.text}", higher
        ahead.popleft()
    return Heading(text, level, first.page)


def _level(paragraph: Paragraph, ahead: Sequence[Part], chars_by_type: Counter[tuple[float, bool]]) -> int:
    """0 for body text."""
    text = paragraph.text.strip()
    if not (paragraph.size and len(text) <= _MAX_CHARS and re.search(r"[^\W\d_]{2}", text)) or _NO_HEADING.search(text):
        return 0
    below = [part for part in ahead if not isinstance(part, Paragraph) or part.text.strip()]
    if not below or isinstance(below[0], Heading) or paragraph.kind in ("code", "margin"):
        return 0
    body_size, is_body_bold = chars_by_type.most_common(1)[0][0]
    prose = (part.size for part in below[:3] if isinstance(part, Paragraph) and len(part.text) > _MAX_CHARS)
    body_size = max(body_size, next(prose, 0))
    is_larger = paragraph.size >= _LARGER * body_size
    is_bolder = paragraph.is_bold and not is_body_bold and paragraph.size >= 0.95 * body_size
    is_sentence = _SENTENCE.search(text) or (text[-1] == "." and not (paragraph.is_bold or text.isupper()))
    stands_out = (is_larger or is_bolder) and not is_sentence
    return _DEEPEST - 4 * round(min(paragraph.size, 90)) - 2 * paragraph.is_bold - text.isupper() if stands_out else 0
