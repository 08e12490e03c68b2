"""Gives each candidate, and each passage that it leads to, its chance of being needed."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from ragserve.compression import Compressor
from ragserve.context.places import referred_to
from ragserve.index.words import content_stems, held_stems, names, phrase, stems
from ragserve.records import Source, Where
from ragserve.retrieval import IndexView
from ragserve.retrieval.finding import Key, key_of, labelled, path_of

PLAIN = 0.85
"""A passage of this relevance plainly answers."""

_FIRST_SCORED, _MOST_SCORED = 3, 10
_SHARPNESS = 5.0  # The logarithm of the odds that a plain answer has against an unrelated text.
_NEIGHBOUR_SHARE, _LINK_SHARE, _MISSING_SHARE = 0.25, 0.4, 0.6
_MOST_LINKS, _MOST_HOLDERS, _MOST_WORDS = 16, 8, 64


@dataclass(frozen=True)
class Ranked:
    """The `passages` have their chances as scores, the greatest first, and `reasons` says where each came from.

    `relevance` is the best that the scorer gave, or 0 unless it `is_scored`: a scorer cannot read every language.
    """

    passages: list[Source]
    reasons: dict[Key, str]
    relevance: float
    is_scored: bool


def rank(compressor: Compressor, question: str, candidates: Sequence[Source], may_score: bool) -> Ranked:
    """The scorer reads the first few, and goes on only if none of them plainly answers."""
    texts = [f"{source.label}\n{source.text}" for source in candidates[:_MOST_SCORED] if may_score]
    relevances = compressor.relevance(question, texts[:_FIRST_SCORED])
    if relevances and max(relevances) < PLAIN:
        relevances += compressor.relevance(question, texts[_FIRST_SCORED:])
    least = min(relevances, default=0.0)
    odds = [
        source.score * math.exp(_SHARPNESS * (relevances[index] if index < len(relevances) else least))
        for index, source in enumerate(candidates)
    ]
    passages = [replace(source, score=each / sum(odds)) for source, each in zip(candidates, odds, strict=True)]
    reasons = dict.fromkeys(map(key_of, passages), "likely to hold the answer")
    passages.sort(key=lambda source: -source.score)
    return Ranked(passages, reasons, max(relevances, default=0.0), bool(relevances))


def spread(view: IndexView, question: str, where: Where, ranked: Ranked) -> Ranked:
    """Passes part of each chance on. So a run of neighbours beats scraps, and evidence brings what it points to."""
    passages, reasons = {key_of(source): source for source in ranked.passages}, dict(ranked.reasons)
    for source, chance, reason in _leads(view, question, where, ranked):
        known = passages.get(key_of(source), source)
        passages[key_of(source)] = replace(known, score=known.score + chance)
        reasons.setdefault(key_of(source), reason)
    return replace(ranked, passages=sorted(passages.values(), key=lambda source: -source.score), reasons=reasons)


def versions(sources: Iterable[Source]) -> set[str]:
    """The documents of one folder that have the same headings here. Their dates and openings tell them apart."""
    places: dict[tuple[str, str], set[str]] = {}
    for source in sources:
        if headings := path_of(source).removeprefix(source.name):
            places.setdefault((source.name.rpartition("/")[0], headings), set()).add(source.document)
    return {document for documents in places.values() if len(documents) > 1 for document in documents}


def _leads(view: IndexView, question: str, where: Where, ranked: Ranked) -> Iterator[tuple[Source, float, str]]:
    for hit in ranked.passages[:_MOST_SCORED]:
        if section := view.extents(hit.document, hit.position).get("section"):
            around = {section[0], hit.position - 1, hit.position + 1} - {hit.position}
            for source in labelled(view, view.read(hit.document, (at for at in around if at in section))):
                yield source, _NEIGHBOUR_SHARE * hit.score, "beside a likely passage, or at the start of its section"
    best = ranked.passages[0]
    for hit in ranked.passages[:2] if versions(ranked.passages[:2]) else ():
        for opening in labelled(view, view.read(hit.document, [0] * bool(hit.position))):
            yield opening, _LINK_SHARE * hit.score, "opens one of two versions"
    for text, chance in ((question, 1.0), (best.text, _LINK_SHARE * best.score)):
        for reference, source in referred_to(view, best.document, text):
            yield source, chance, f"referred to as {reference}"
    # What the best passage lacks of the question may be in another candidate, or in one about something that it names.
    asked = {word: view.rarity(word) for word in sorted(content_stems(question))[:_MOST_WORDS]}
    missing = asked.keys() - held_stems(f"{best.label} {best.text}")

    def share(source: Source, of: Iterable[str]) -> float:
        held = missing & held_stems(f"{source.label} {source.text}")
        return math.fsum(map(asked.__getitem__, held)) / (math.fsum(map(asked.__getitem__, of)) or 1)

    for name in names(best.text)[: _MOST_LINKS * bool(missing)]:
        for source in labelled(view, view.mentioning(name, where, _MOST_HOLDERS)):
            if key_of(source) != key_of(best) and _is_about(source, name):
                chance = _LINK_SHARE * best.score * (1 + 2 * share(source, missing)) / 4
                yield source, chance, f"about {name}, which the best passage names"
    alike = sorted(ranked.passages, key=lambda source: -len(stems(source.label) & stems(best.label)))
    while share(other := max(alike, key=lambda source: share(source, asked)), asked):
        yield other, _MISSING_SHARE * share(other, asked) ** 2, ""
        missing -= held_stems(f"{other.label} {other.text}")


def _is_about(source: Source, name: str) -> bool:
    """Whether the name is the passage's heading, or stands in just one of its rows."""
    heading, spelt = source.title.rpartition(" > ")[2].partition(" (")[0], phrase(name)
    return (
        spelt == phrase(heading) or sum(spelt in phrase(line) for line in source.text.split("\n") if " | " in line) == 1
    )
