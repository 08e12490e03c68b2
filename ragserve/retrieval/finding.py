"""Finds the candidates for a question: by its own words, by the earlier turns, and inside the documents it is about."""

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from ragserve.index.words import FUNCTION_WORDS, Stems, content_stems, stems, words
from ragserve.records import Message, Query, Source, Where
from ragserve.retrieval.catalogue import Entry
from ragserve.retrieval.search import headings
from ragserve.retrieval.view import IndexView

Key = tuple[str, int]

_OPENING_CHARS, _CLOSING_CHARS = 3000, 1000
_DEPTH = 16
# In each search, a passage weighs less the lower it ranks and the further its score is behind the best.
_RANK_OFFSET, _LEAD = 3, 1.5
_TURN_CHARS, _MOST_TURNS, _TELLING_WORDS = 300, 4, 4
_EARLIER_WEIGHT, _OUTSIDE_WEIGHT, _UNNAMED_WEIGHT = 0.6, 0.05, 0.3
_OPENING_WEIGHT = 0.8  # Beside a word of a document's name.
_MOST_WORDS = 32
_NEARLY_BEST = 0.75
_ADDRESS_SHARE = 0.6
_CLAUSE_END = re.compile(r"[:;,]\s|[：；，]")
_RECORD_FILES = (".json", ".jsonl", ".ndjson")


@dataclass(frozen=True)
class Subject:
    """The documents that a question is about, and what it asks there.

    They are stated in a clause of their own, or else the question's `names` are found in theirs.
    """

    documents: tuple[Entry, ...]
    asked: str
    is_stated: bool = False
    names: Stems = frozenset()


@dataclass(frozen=True)
class Found:
    """The `candidates` have their weights as scores, the greatest first. `nearness` is that of the nearest passage."""

    candidates: list[Source]
    nearness: float
    searches: tuple[str, ...]
    is_related: bool


def key_of(source: Source) -> Key:
    return source.document, source.position


def searched(question: str) -> str:
    """What retrieval reads of a question: of a very long one, its start and its end. The model reads it all."""
    is_long = len(question) > _OPENING_CHARS + _CLOSING_CHARS
    return f"{question[:_OPENING_CHARS]} {question[-_CLOSING_CHARS:]}" if is_long else question


def subject_of(view: IndexView, question: str, where: Where) -> Subject:
    """Words that have chosen a document say nothing of where in it the answer is, so they are not asked for again."""
    stated: list[tuple[float, Subject]] = []
    for end in reversed(list(_CLAUSE_END.finditer(question))[:4]):
        opening, rest = question[: end.start()], question[end.end() :]
        documents = likeliest(view, opening, where) if content_stems(rest) else ()
        said = content_stems(opening)
        for first in (passage for entry in documents[:3] for passage in view.read(entry.document, [0])):
            # A comma also parts two questions, or the items of a list, so only a name will do before one.
            known = first.name if end[0][0] in ",，" else f"{first.name} {first.title} {first.text}"
            if (surplus := len(said & stems(known)) - _ADDRESS_SHARE * len(said)) >= 0:
                stated.append((surplus, Subject(documents, rest, is_stated=True)))
    if stated:
        return max(stated, key=lambda each: each[0])[1]
    documents = likeliest(view, proper := " ".join(view.names(question)), where)
    named = stems(proper) & stems(" ".join(entry.name for entry in documents[:3]))
    rest = re.sub(r"\w+(?:['’]s)?", lambda word: "" if stems(word[0]) & named else word[0], question)
    return Subject(documents, " ".join(rest.split()) if content_stems(rest) else question, names=named)


def likeliest(view: IndexView, text: str, where: Where) -> tuple[Entry, ...]:
    """The documents whose names hold the rarest of these words. For proper names, their openings count too."""
    scores, proper = defaultdict[Entry, float](float), words(" ".join(view.names(text)))
    for word in [word for word in dict.fromkeys([*proper, *words(text)]) if word not in FUNCTION_WORDS][:_MOST_WORDS]:
        named = set(view.about(word, where, openings=False))
        holders = named.union(view.about(word, where, openings=True) if word in proper else ())
        rarity = view.rarity(word) if holders else 0.0
        for entry in holders:
            weight, among = (1.0, named) if entry in named else (_OPENING_WEIGHT, holders)
            scores[entry] += rarity * weight * math.log(view.documents / len(among))
    least = _NEARLY_BEST * max(scores.values(), default=0)
    return tuple(sorted((e for e in scores if scores[e] > least), key=lambda entry: (-scores[entry], entry.name)))


def earlier_questions(history: Sequence[Message]) -> str:
    """The last question, after as many before it as it takes to say what it was about."""
    text = ""
    for turn in [turn for turn in history if turn.role == "user"][: -_MOST_TURNS - 1 : -1]:
        if len(content_stems(text)) < _TELLING_WORDS:
            text = f"{turn.content[:_TURN_CHARS]} {text}".strip()
    return text


def find(view: IndexView, query: Query, subject: Subject, history: Sequence[Message], count: int) -> Found:
    """Fuses several searches. The one with the last answer finds that answer's sources, as they are today."""
    query = replace(query, top_k=max(count, _DEPTH))
    weights = defaultdict(float, {query: _OUTSIDE_WEIGHT if subject.is_stated else 1.0})
    if subject.documents:
        inside = query.documents or tuple(entry.document for entry in subject.documents)
        weights[replace(query, text=subject.asked, documents=inside)] += 1.0
    # The less a message says by itself, the more the turns before it count.
    total = sum(weights.values()) * max(_TELLING_WORDS / (len(content_stems(query.text)) + 0.5), 1)
    answer = next((turn.content[:_TURN_CHARS] for turn in reversed(history) if turn.role == "assistant"), "")
    for turn in filter(None, [earlier_questions(history), answer]):
        weights[replace(query, text=f"{turn} {query.text}")] += _EARLIER_WEIGHT * total
    found = view.find(list(weights))
    fused: dict[Key, Source] = {}
    for own, each in zip(weights.values(), found, strict=True):
        for rank, source in enumerate(each.sources):
            weight = own * math.exp(_LEAD * (source.score - each.sources[0].score))
            weight *= _UNNAMED_WEIGHT ** len(subject.names and subject.names - stems(f"{source.name} {source.text}"))
            first = fused.get(key_of(source)) or replace(source, score=0.0)
            fused[key_of(source)] = replace(first, score=first.score + weight / (_RANK_OFFSET + rank))
    candidates = labelled(view, sorted(fused.values(), key=lambda source: -source.score)[:count])
    nearness, searches = max(each.nearness for each in found), tuple(each.text for each in weights)
    return Found(candidates, nearness, searches, any(each.is_related for each in found))


def labelled(view: IndexView, sources: Iterable[Source]) -> list[Source]:
    """Each under its folders, file and headings. The name of an index's only file of records says nothing of them."""
    return [
        replace(s, label=s.title if view.documents == 1 and s.name.endswith(_RECORD_FILES) else path_of(s))
        for s in sources
    ]


def path_of(source: Source) -> str:
    return " > ".join(filter(None, [source.name, *headings(source)]))
