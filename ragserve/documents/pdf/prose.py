"""Joins a column's lines into paragraphs, and mends the words that a line's end has split."""

import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise
from statistics import median_low

from ragserve.documents.blocks import Paragraph
from ragserve.documents.pdf.geometry import Fragment

LIST_MARK = re.compile(
    r"[•◦▪‣●○■*–☐☒✓-]|\(?(?:\d{1,3}|[a-z]|[ivx]{1,4})[.)]|\d{1,2}(?:\.\d{1,2})+\.?|\.\d{1,2}|\[\d+\]"
)
SENTENCE_END = re.compile(r"[.!?:。！？؟][\"'”’)\]」』）]*(\^\S+)?$")
_UNSPACED = re.compile("[\u2e80-\u2fdf\u3000-\u30ff\u3400-\u9fff\ufe10-\ufe4f\uff00-\uffef]")
_ITEM = re.compile(rf"(?!\d+\.\d+ [^A-Z])(?:{LIST_MARK.pattern}) ")
_WORD = re.compile(r"[^\W\d_]+(?:-[^\W\d_]+)?")
_NOT_A_WORD = re.compile(r"[@/\\_=\d-]|\w\.\w")  # An address, a code, or a compound with other hyphens.
# The start of a compound, or letters with no vowel.
_PREFIX = re.compile("[b-df-hj-np-tv-xz]+|all|cross|full|half|high|ill|long|low|non|self|short|third|well")
_PROSE_WORD_SHARE = 0.2
_MAX_WORDS = 50_000
_MIN_PROSE_WIDTH = 12  # In font sizes.


def is_unspaced(character: str) -> bool:
    return bool(_UNSPACED.match(character))


class Speller:
    """Decides whether a hyphen at a line's end belongs to its word, first by how the document spells it elsewhere."""

    def __init__(self) -> None:
        self._words: set[str] = set()

    def learn(self, fragments: Iterable[Fragment]) -> None:
        if len(self._words) < _MAX_WORDS:
            words = "\n".join(one.text for one in fragments).lower().replace("-\n", "\0").split()
            self._words.update(_WORD.findall(" ".join(word for word in words if "\0" not in word)))

    def join(self, lines: Iterable[str], is_justified: bool = False) -> str:
        text = ""
        for line in map(str.rstrip, lines):
            if not (text and line) or text[-1] == "\xad" or (is_unspaced(text[-1]) and is_unspaced(line[0])):
                text += line
            elif text[-1] in "-\u2010" and text[-2:-1].isalnum():
                text = text[:-1] + self._hyphen(text[-80:-1].split()[-1], line.split()[0], is_justified) + line
            else:
                is_address = text[-1] in "/_" and "://" in text[-200:].split()[-1]
                text += line if is_address else f" {line}"
        return text

    def _hyphen(self, before: str, after: str, is_justified: bool) -> str:
        if after in ("and", "or", "to", "und", "oder"):  # As in "pre- and post-war".
            return "- "
        start, end = before.lstrip("(\"'“‘[").lower(), after.rstrip(".,;:!?)\"'”’]").lower()
        if f"{start}-{end}" in self._words or _NOT_A_WORD.search(start + end):
            return "-"
        if start + end in self._words:
            return ""
        are_words = min(len(start), len(end)) > 2 and start in self._words and end in self._words
        are_words |= len(start) > 5 and len(end) > 4 and start in self._words
        # Only justified text has reason to split off two letters. Elsewhere, re-sign is not resign.
        is_prefix = _PREFIX.fullmatch(start) or len(start) <= 1 + (not is_justified)
        return "-" if are_words or is_prefix or not after[0].islower() else ""


def paragraphs(column: Sequence[Fragment], speller: Speller) -> Iterator[Paragraph]:
    left, right = min(line.left for line in column), max(line.right for line in column)
    usual_gap = median_low([after.top - before.bottom for before, after in pairwise(column)] or [0])
    is_justified = 2 * sum(right - line.right < line.size / 4 for line in column) > max(len(column), 4)
    runs = [[column[0]]]  # Each is wrapped lines, and a paragraph has one or more.
    for line, following in pairwise(column):
        end = _line_end(line, following, right - left, usual_gap, left)
        if end == "\n\n":
            yield _paragraph(runs, speller, is_justified)
            runs = []
        if end != " ":
            runs.append([])
        runs[-1].append(following)
    yield _paragraph(runs, speller, is_justified)


def _line_end(line: Fragment, following: Fragment, width: float, usual_gap: float, left: float) -> str:
    size, gap = line.size, following.top - line.bottom
    is_lower = following.text[:1].islower()
    if line.is_monospaced and following.is_monospaced:
        return "\n" if gap < 2 * size else "\n\n"
    runs_on = is_lower and gap < 2 * size and not SENTENCE_END.search(line.text)
    is_apart = gap > min(usual_gap + 0.4 * size, 1.6 * size) and not runs_on
    is_heading = line.is_bold != following.is_bold and not is_lower and (line.is_bold or SENTENCE_END.search(line.text))
    if is_apart or is_heading or abs(following.size - size) > 0.12 * size or _ITEM.match(following.text):
        return "\n\n"
    first_word = following.text[:1] if is_unspaced(following.text[:1]) else following.text.partition(" ")[0]
    needed = (following.right - following.left) * (len(first_word) + 1) / max(len(following.text), 1)
    used = line.right - left if line.left - left < 6 * size else line.right - line.left
    is_short = width - used > needed + max(size, 0.1 * width) or width < _MIN_PROSE_WIDTH * size
    if SENTENCE_END.search(line.text) and not is_lower:
        return "\n\n" if is_short or following.left - line.left > 0.8 * size else " "
    # Lines of names and numbers can be as long as wrapped ones.
    words = line.text.split()
    is_prose = sum(word[0].isalpha() and not word[0].isupper() for word in words) > _PROSE_WORD_SHARE * len(words)
    return " " if is_lower or (is_prose and not is_short) or line.text[-1:] in "-\xad" else "\n"


def _paragraph(runs: Sequence[Sequence[Fragment]], speller: Speller, is_justified: bool) -> Paragraph:
    first = runs[0][0]
    if all(len(run) == 1 and run[0].is_monospaced for run in runs):
        left = min(run[0].left for run in runs)
        indents = (min(round((run[0].left - left) / (0.6 * run[0].size)), 80) for run in runs)
        lines = (" " * indent + run[0].text for indent, run in zip(indents, runs, strict=True))
        return Paragraph("\n".join(lines), kind="code", size=round(first.size, 1))
    text = "\n".join(speller.join((line.text for line in run), is_justified) for run in runs)
    is_bold = all(line.is_bold for run in runs for line in run)
    return Paragraph(text, kind="item" if _ITEM.match(text) else "prose", size=round(first.size, 1), is_bold=is_bold)
