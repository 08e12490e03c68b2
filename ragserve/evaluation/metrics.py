"""The arithmetic of judging: answer matching, ranking quality, and the interval for a ratio of times."""

import math
import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean, stdev

from ragserve.errors import UsageError

_STUDENT_95 = (12.71, 4.30, 3.18, 2.78, 2.57, 2.45, 2.36, 2.31, 2.26)  # By degrees of freedom; the last errs wide.
_ARTICLES = {"a", "an", "the"}
_ACCENTS = re.compile("[\u0300-\u036f]")
_THOUSANDS = re.compile(r"(?<=\d),(?=\d{3}\b)")
_UNSPACED = "\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff"  # Thai, Lao, kana and Han, where each character stands alone.
_WORD = re.compile(rf"\d+(?:\.\d+)*|[{_UNSPACED}]|[^\W\d_{_UNSPACED}]+")


@dataclass(frozen=True)
class Ratio:
    mean: float
    low: float
    high: float


def contains_answer(text: str, answers: Iterable[str]) -> bool:
    """Whether `text` holds one of `answers` as whole words, whatever the case, accents, punctuation and articles."""
    words = _words(text)
    for wanted in filter(None, map(_words, answers)):
        ignored = set() if _ARTICLES.issuperset(wanted) else _ARTICLES  # "A" can be a whole answer.
        if _phrase(wanted, ignored) in _phrase(words, ignored):
            return True
    return False


def _words(text: str) -> list[str]:
    plain = _ACCENTS.sub("", unicodedata.normalize("NFKD", text)).casefold()
    return _WORD.findall(_THOUSANDS.sub("", unicodedata.normalize("NFC", plain)))


def _phrase(words: list[str], ignored: set[str]) -> str:
    return f" {' '.join(word for word in words if word not in ignored)} "


def ndcg(ranking: Sequence[str], grades: Mapping[str, int], depth: int) -> float:
    """Normalised discounted cumulative gain with linear gains, as trec_eval and BEIR compute it."""

    def discounted(gains: Sequence[int]) -> float:
        return sum(gain / math.log2(rank + 2) for rank, gain in enumerate(gains[:depth]))

    ideal = sorted(grades.values(), reverse=True)
    return discounted([grades.get(document, 0) for document in ranking]) / discounted(ideal)


def paired_ratio(candidate: Sequence[float], baseline: Sequence[float]) -> Ratio:
    """The geometric mean of the candidate's time over the baseline's, round by round, with its 95% interval."""
    if len(candidate) != len(baseline) or len(candidate) < 2:
        raise UsageError(f"a paired ratio needs two or more rounds of each, not {len(candidate)} and {len(baseline)}")
    logs = [math.log(ours / theirs) for ours, theirs in zip(candidate, baseline, strict=True)]
    margin = _STUDENT_95[min(len(logs) - 1, len(_STUDENT_95)) - 1] * stdev(logs) / math.sqrt(len(logs))
    return Ratio(*(math.exp(fmean(logs) + offset) for offset in (0, -margin, margin)))
