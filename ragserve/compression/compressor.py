"""Judges passages and sentences against a question, on one scale for any scorer, and cuts passages down."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from copy import copy
from dataclasses import dataclass, replace
from functools import cache
from statistics import fmean

from ragserve.compression.scorer import Scorer
from ragserve.compression.sentences import Sentence, Span, split_sentences
from ragserve.index.words import content_stems, held_stems
from ragserve.records import Source
from ragserve.threads import Check, carry_on

CountTokens = Callable[[Sequence[str]], list[int]]

# Each text answers its own question and has nothing to do with the next, which shows the range of a scorer's logits.
PROBES = (
    ("How long should pasta boil?", "Pasta should boil for about ten minutes in salted water."),
    ("When is the deposit paid?", "The tenant pays the deposit two weeks before the lease begins."),
    ("Which planet has the most moons?", "Saturn has more moons than any other planet."),
    ("What does insulin do?", "Insulin is a hormone that lowers the level of glucose in the blood."),
)
_GERMAN_PROBE = "Welcher Himmelskörper hat die meisten Monde?"
_PASSAGE_WEIGHT, _POSITION_WEIGHT = 0.4, 0.05
_SURE = 0.75
_NEEDLESS = 0.12  # A sentence is surely not needed if it is this far below the best.


@dataclass(frozen=True)
class Judged:
    """A sentence of the source at `rank`. `worth` is about its relevance."""

    rank: int
    sentence: Sentence
    worth: float

    def is_kept_in(self, sources: Sequence[Source]) -> bool:
        return any(start <= self.sentence.span[0] < end for start, end in sources[self.rank].kept)


class Compressor:
    """Any thread may call it. `count_tokens` counts in the generator's tokens."""

    def __init__(self, scorer: Scorer, count_tokens: CountTokens) -> None:
        self._scorer, self._count_tokens = scorer, count_tokens
        self._check: Check = carry_on
        self._range, self._german_relevance = cache(self._measure_range), cache(self._measure_german)

    def checked(self, check: Check, scorer: Scorer) -> "Compressor":
        """A copy for one job, which calls `check` between steps. `scorer` is the same model, and does so too."""
        own = copy(self)
        own._check, own._scorer = check, scorer
        return own

    def count_tokens(self, texts: Sequence[str]) -> list[int]:
        self._check()
        return self._count_tokens(texts)

    def relevance(self, question: str, texts: Sequence[str]) -> list[float]:
        """About 0 for an unrelated text and 1 for a plain answer. Empty if the scorer cannot read the script."""
        logits = self._scorer([(question, text) for text in texts]) if texts else []
        unrelated, answering = self._range() if len(logits) else (0, 1)
        return [(logit - unrelated) / (answering - unrelated) for logit in logits]

    def judge(self, question: str, sources: Sequence[Source], *, score: bool = True) -> list[Judged]:
        """Every sentence, the best first. Without `score`, or a scorer that reads it, by the question's words."""
        found = []
        for rank, source in enumerate(sources):
            self._check()
            found += [(rank, *each) for each in enumerate(split_sentences(source.text, source.blocks))]
        texts = [standalone(sources[rank], sentence) for rank, _, sentence in found]
        relevances = (self.relevance(question, texts) if score else []) or _overlaps(question, texts)
        judged = []
        for (rank, position, sentence), relevance in zip(found, relevances, strict=True):
            # An answer tends to come early in a passage. The order of rows says nothing.
            doubt = _PASSAGE_WEIGHT * rank / (rank + 2) + _POSITION_WEIGHT * math.log1p(
                0 if sentence.header else position
            )
            judged.append(Judged(rank, sentence, relevance - doubt))
        return sorted(judged, key=lambda each: -each.worth)

    def cut(self, question: str, source: Source) -> Source:
        """Without what is surely not needed, if one sentence plainly answers. Otherwise whole.

        The sentence after a needed one stays, as it may be the exception.
        """
        judged = self.judge(question, [source])
        if not judged or judged[0].worth < _SURE:
            return whole(source)
        needed = {each.sentence for each in judged if each.worth > judged[0].worth - _NEEDLESS}
        order = sorted((each.sentence for each in judged), key=lambda sentence: sentence.span)
        return with_kept(source, (s.span for n, s in enumerate(order) if needed & {s, order[max(n - 1, 0)]}))

    def keep_share(self, question: str, sources: Sequence[Source], keep: float) -> list[Source]:
        """The best sentences, which with their labels and table headers come to at most `keep` of all the tokens.

        The very best is kept however long it is.
        """
        judged = self.judge(question, sources)
        # A label is paid for like a header: once, by the first sentence under it.
        needs = [{(each.rank, span) for span in (*each.sentence.spans, None)} for each in judged]
        parts = list(set().union(*needs))
        texts = [sources[rank].text[slice(*span)] if span else _label(sources[rank]) for rank, span in parts]
        tokens = dict(zip(parts, self.count_tokens(texts), strict=True))
        left_tokens, paid, chosen = keep * sum(tokens.values()), set[tuple[int, Span | None]](), list[Judged]()
        for each, needed in zip(judged, needs, strict=True):
            if (price := sum(tokens[part] for part in needed - paid)) <= left_tokens or not chosen:
                left_tokens -= price
                paid |= needed
                chosen.append(each)
        return holding(sources, chosen)

    @property
    def reads_across_languages(self) -> bool:
        return self._german_relevance() > 0.5

    def _measure_german(self) -> float:
        return max(self.relevance(_GERMAN_PROBE, [PROBES[2][1]]), default=0)

    def _measure_range(self) -> tuple[float, float]:
        """The scorer's logits for an unrelated text and for a plain answer."""
        questions, texts = zip(*PROBES, strict=True)
        logits = self._scorer([*zip(questions[1:], texts, strict=False), *PROBES])
        if not len(logits):
            return -10.0, 10.0
        unrelated = fmean(logits[: len(PROBES) - 1])
        return unrelated, max(fmean(logits[len(PROBES) - 1 :]), unrelated + 1e-3)


def standalone(source: Source, sentence: Sentence) -> str:
    """The sentence after its label, and a row's cells after their names: so the scorer learns what they are about."""
    text = source.text[slice(*sentence.span)]
    if sentence.header:
        header = source.text[slice(*sentence.header)]
        if len(names := header.split(" | ")) == len(cells := text.split(" | ")):
            text = ", ".join(f"{name}: {cell}" for name, cell in zip(names, cells, strict=True) if cell)
        else:
            text = f"{header}: {text}"
    return f"{_label(source)}: {text}" if _label(source) else text


def holding(sources: Sequence[Source], chosen: Sequence[Judged]) -> list[Source]:
    """The sources that hold any of these sentences, in their order, with just those kept."""
    marked = (
        with_kept(source, (span for each in chosen if each.rank == rank for span in each.sentence.spans))
        for rank, source in enumerate(sources)
    )
    return [source for source in marked if source.kept]


def with_kept(source: Source, spans: Iterable[Span]) -> Source:
    """`source` with just these ranges kept. Neighbours become one range, so their spacing survives."""
    kept: list[Span] = []
    for start, end in sorted(set(spans)):
        if kept and not source.text[kept[-1][1] : start].strip():
            start, end = kept[-1][0], max(end, kept.pop()[1])
        kept.append((start, end))
    return replace(source, kept=tuple(kept))


def whole(source: Source) -> Source:
    return replace(source, kept=((0, len(source.text)),))


def kept_text(source: Source) -> str:
    """What the prompt shows of a source, without its label. A new line starts wherever something was left out."""
    return "\n".join(source.text[start:end] for start, end in source.kept)


def _label(source: Source) -> str:
    return source.label or source.title


def _overlaps(question: str, texts: Sequence[str]) -> list[float]:
    """The share of the question's words that each text holds. Those that few of the texts hold count for more."""
    matches = [held_stems(text) & content_stems(question) for text in texts]
    rarities = {stem: math.log1p(len(texts) / count) for stem, count in Counter(s for m in matches for s in m).items()}
    total = math.fsum(rarities.values()) or 1.0
    return [math.fsum(rarities[stem] for stem in match) / total for match in matches]
