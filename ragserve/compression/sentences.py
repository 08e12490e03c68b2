"""Cuts a passage into the pieces that compression keeps or drops whole: sentences, list items and table rows."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise

import sentencex

from ragserve.documents.extents import LIST_ITEM
from ragserve.records import TextBlock

Span = tuple[int, int]

_LINE = re.compile(r"[^\n]+\n?|\n")
_TABLE_RULE = re.compile(r"[\s|:-]+")
_OWN_LINE = re.compile(r"^[ \t]*(?:#+|\d+(?:\.\d+)+\.?)[ \t]+(?![a-z])", re.MULTILINE)  # A heading or a clause.
_LIST_NUMBER = re.compile(r"(?:Step )?(?:[\d.]+|[a-z])[.)]")
_ORDINAL_END = re.compile(r"\b(?:[ai]m|beim|bis|das|de[mnrs]|die|vom|zu[mr]) \d{1,3}\.\s*\Z", re.IGNORECASE)
_UNSPACED_END = re.compile(r"[。！？][”’」』）]*\Z")
# Longer than an ordinary sentence or row. Lines that run on past it are code, a log or a form, not wrapped prose.
_RUN_ON_CHARS = 400


@dataclass(frozen=True)
class Sentence:
    """A character range with no white space at its ends. A table row has a `header`, without which it says little."""

    span: Span
    header: Span | None = None

    @property
    def spans(self) -> tuple[Span, ...]:
        return (self.header, self.span) if self.header else (self.span,)


def split_sentences(text: str, blocks: Sequence[TextBlock] = ()) -> list[Sentence]:
    """The pieces of `text` in order. With the headers, they cover all of it but white space."""
    sentences: list[Sentence] = []
    done = 0
    for start, end, kind in blocks:
        sentences += map(Sentence, _prose(text, done, start))
        lines = [line.span() for line in _LINE.finditer(text, start, end) if line[0].strip()]
        if kind == "table" and len(lines) > 1:
            sentences += _rows(text, lines)
        elif kind == "code" or (kind != "list" and (len(lines) > 1 or end - start <= _RUN_ON_CHARS)):
            sentences += (Sentence(_trimmed(text, *line)) for line in lines)
        else:
            sentences += (Sentence(span) for line in lines for span in _prose(text, *line))
        done = end
    return sentences + [Sentence(span) for span in _prose(text, done, len(text))]


def _rows(text: str, lines: list[Span]) -> list[Sentence]:
    header_lines = 2 if len(lines) > 2 and _TABLE_RULE.fullmatch(text, *lines[1]) else 1
    header = _trimmed(text, lines[0][0], lines[header_lines - 1][1])
    return [Sentence(_trimmed(text, *line), header) for line in lines[header_lines:]]


def _prose(text: str, start: int, end: int) -> Iterator[Span]:
    cuts = {
        start,
        end,
        *(line.start() for opens in (LIST_ITEM, _OWN_LINE) for line in opens.finditer(text, start, end)),
    }
    for found in sentencex.get_sentence_boundaries("en", text[start:end]):
        if _is_boundary(text, start + found["start_index"], start + found["end_index"]):
            cuts.add(start + found["end_index"])
    for left, right in pairwise(sorted(cuts)):
        run_on = right - left > _RUN_ON_CHARS
        for piece in [line.span() for line in _LINE.finditer(text, left, right)] if run_on else [(left, right)]:
            if text[slice(*piece)].strip():
                yield _trimmed(text, *piece)


def _is_boundary(text: str, start: int, end: int) -> bool:
    """Whether to believe the segmenter, which also cuts inside `os.path.Join` and `am 3. Oktober`."""
    if _UNSPACED_END.search(text, start, end):
        return True
    spaced = any(map(str.isspace, text[end - 1 : end + 1]))
    return spaced and not _LIST_NUMBER.fullmatch(text[start:end].strip()) and not _ORDINAL_END.search(text, start, end)


def _trimmed(text: str, start: int, end: int) -> Span:
    piece = text[start:end]
    return end - len(piece.lstrip()), start + len(piece.rstrip())
