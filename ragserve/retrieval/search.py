"""Ranks passages for a batch of queries from one snapshot: by meaning, by keywords and by their documents' names.

Each signal gives `ScoreById`, and `Searcher._rank` weighs them together.
"""

import heapq
import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import PurePath
from sqlite3 import Connection

import numpy as np

from ragserve.index.database import Ids, Vectors, as_json
from ragserve.index.words import content_terms, fold, is_identifier, search_terms
from ragserve.records import Query, Source
from ragserve.retrieval.catalogue import Catalogue
from ragserve.retrieval.dense import DenseIndex, ScoreById, score_exactly
from ragserve.retrieval.fence import Fence
from ragserve.retrieval.keywords import KeywordIndex

_DEPTH = 40  # Candidates that each kind of search puts forward, beyond top_k.
_DENSE_WEIGHT = 0.5
_IDENTIFIER_HOLDERS = 10  # A number in more passages than this identifies none of them.
_NAMED_DOCUMENTS = 8
_NAMED_PASSAGES = 32  # Of each document that the question names, this many are candidates whatever they say.
_DISTINCTIVE_CHARS = 200  # Shorter texts may be equal by chance, and say different things under their headings.
_SHARED = 0.8
_DECORATION = "\"'“”‘’«»„()[]*_#>.,;:!?•–—"


@dataclass(frozen=True)
class Ranking:
    """`similarity` is that of the nearest passage. `is_named` says that a reference number or a name has matched."""

    sources: list[Source]
    similarity: float
    is_named: bool


class Searcher:
    """One version of the index inside one fence, made ready for many searches. Any thread may call it."""

    def __init__(self, db: Connection, dense: DenseIndex, fence: Fence) -> None:
        self.fence, self.keywords = fence, KeywordIndex(db, fence)
        self._dense, self._nearest = dense, dense.among(db, fence.passages, is_kept=True)

    def run(self, catalogue: Catalogue, queries: Sequence[Query], vectors: Mapping[str, Vectors]) -> list[Ranking]:
        """`vectors` holds the embedding of the text of every query that is not by keyword alone."""
        db, results = catalogue.db, dict[Query, Ranking]()
        for place in dict.fromkeys((query.where, query.documents) for query in queries):
            group = [query for query in dict.fromkeys(queries) if (query.where, query.documents) == place]
            allowed = self.fence.narrowed(db, *place)
            search = self._nearest if allowed is None else self._dense.among(db, allowed, is_kept=False)
            texts = list(dict.fromkeys(query.text for query in group if query.mode != "keyword"))
            depth = max(query.top_k for query in group) + _DEPTH
            found = search(db, np.array([vectors[text] for text in texts]), depth) if texts else []
            nearest = dict(zip(texts, found, strict=True))
            for query in group:
                # Cut to this query's own depth, so that its result does not depend on the rest of the batch.
                own = () if query.mode == "keyword" else nearest[query.text].items()
                dense = dict(islice(own, query.top_k + _DEPTH))
                results[query] = self._rank(catalogue, query, vectors.get(query.text), dense, allowed)
        return [results[query] for query in queries]

    def _rank(
        self, catalogue: Catalogue, query: Query, vector: Vectors | None, dense: ScoreById, allowed: Ids | None
    ) -> Ranking:
        db, similarity = catalogue.db, max(dense.values(), default=0.0)
        if query.mode == "dense":
            return Ranking(_as_sources(catalogue, query, dense, {}), similarity, False)
        terms, depth = search_terms(query.text), query.top_k + _DEPTH
        named, rarity = self._named_documents(catalogue, terms)
        likeliest = heapq.nlargest(_NAMED_DOCUMENTS, named, key=named.__getitem__)
        also = _opening_passages(db, likeliest, _NAMED_PASSAGES) if named else set()
        also = also if allowed is None else also.intersection(allowed.tolist())

        matches = self.keywords.search(db, terms, depth, allowed, suggested={*dense, *also})
        scores = dict(islice(matches.items(), depth)) | {p: matches[p] for p in also if p in matches}
        identified: set[int] = set()
        if query.mode == "hybrid" and vector is not None:
            dense = dense | score_exactly(db, vector, also - dense.keys())
            # A list that is not full holds every match, so what it leaves out scores zero, not as its last.
            keyword = _scaled(scores, 0.0 if len(scores) < depth else None)
            identified = set(self._identified(db, query.text, allowed))
            parts = (_DENSE_WEIGHT, _scaled(dense)), (1 - _DENSE_WEIGHT, keyword), (1.0, dict.fromkeys(identified, 1.0))
            scores = _weighted_sum(*parts)
        by_name: ScoreById = {}
        for passage, document in _holders(db, {*scores, *also}, named) if named else ():
            by_name[passage] = max(by_name.get(passage, 0.0), named[document])
        scores = _weighted_sum((1.0, scores), (1.0 if query.mode == "keyword" else 1 / rarity, by_name))
        return Ranking(_as_sources(catalogue, query, scores, named), similarity, bool(identified or by_name))

    def _named_documents(self, catalogue: Catalogue, terms: Sequence[str]) -> tuple[ScoreById, float]:
        """Scores for the documents whose names hold some of the terms, and the score of a name that held them all."""
        documents, scores = catalogue.documents, defaultdict[int, float](float)
        if documents < 2 or not (holders := catalogue.named(terms)):
            return {}, 1.0
        rarities = {term: self.keywords.rarity(catalogue.db, term) for term in terms}
        for term, rows in holders.items():
            if len(rows) < documents:  # A term counts as far as it singles a document out.
                for row in rows:
                    scores[row] += rarities[term] * math.log(documents / len(rows), documents)
        return dict(scores), sum(rarities.values())

    def _identified(self, db: Connection, question: str, allowed: Ids | None) -> Iterator[int]:
        """The passages that hold a reference number of the question. Embeddings barely tell such numbers apart."""
        for term in filter(is_identifier, content_terms(question)):
            holders = self.keywords.holders(db, term, _IDENTIFIER_HOLDERS + 1)
            if len(holders) <= _IDENTIFIER_HOLDERS:
                yield from (passage for passage in holders if allowed is None or passage in allowed)


def _holders(db: Connection, passages: Collection[int], among: Collection[int]) -> list[tuple[int, int]]:
    """Each of `passages` with each document `among` these that holds it."""
    query = """SELECT passage, document FROM occurrences WHERE passage IN (SELECT value FROM json_each(?))
               AND +document IN (SELECT value FROM json_each(?))"""
    return db.execute(query, (as_json(passages), as_json(among))).fetchall()


def _opening_passages(db: Connection, documents: Iterable[int], count: int) -> set[int]:
    query = "SELECT passage FROM occurrences WHERE document IN (SELECT value FROM json_each(?)) AND position < ?"
    return {row[0] for row in db.execute(query, (as_json(documents), count))}


def _as_sources(catalogue: Catalogue, query: Query, scores: ScoreById, named: ScoreById) -> list[Source]:
    distinct = DistinctSources()
    for passage in sorted(scores, key=lambda passage: (-scores[passage], passage)):
        if source := catalogue.source_of(passage, query.where, query.documents, named):
            distinct.add(replace(source, score=scores[passage]))
        if len(distinct.sources) > query.top_k:  # Only now have the copies of the last result been seen.
            break
    return distinct.sources[: query.top_k]


def _scaled(scores: ScoreById, lowest: float | None = None) -> ScoreById:
    """Stretched so that the best is 1 and `lowest`, by default the worst, is 0."""
    high = max(scores.values(), default=0.0)
    low = min(scores.values(), default=0.0) if lowest is None else lowest
    return {passage: (score - low) / (high - low) if high > low else 1.0 for passage, score in scores.items()}


def _weighted_sum(*parts: tuple[float, ScoreById]) -> ScoreById:
    total: ScoreById = {}
    for weight, scores in parts:
        for passage, score in scores.items():
            total[passage] = total.get(passage, 0.0) + weight * score
    return total


class DistinctSources:
    """Texts are copies if they differ only in case, spacing and punctuation, or by a little that one adds at an end.

    One changed word is never a copy: it may be the amount, the name or the "not" that the question is about.
    """

    def __init__(self) -> None:
        self.sources: list[Source] = []
        self._texts: list[str] = []
        self._by_word: dict[str, list[int]] = {}

    def add(self, source: Source) -> None:
        words = [word for each in fold(source.text).split() if (word := each.strip(_DECORATION)) not in ("", "-")]
        text = f" {' '.join(words).replace('’', chr(39))} "
        # A copy holds the middle word of the other, so few pairs need to be compared.
        for index in sorted({index for word in {"", *words} for index in self._by_word.get(word, ())}):
            first, (short, long) = self.sources[index], sorted((text, self._texts[index]), key=len)
            same_place = len(short) >= _DISTINCTIVE_CHARS or headings(first) == headings(source)
            if same_place and len(short) >= _SHARED * len(long) and short in long:
                kept = source if len(text) > len(self._texts[index]) else first
                files = {first.source, source.source, *first.also_in, *source.also_in} - {kept.source}
                self.sources[index] = replace(kept, score=first.score, also_in=tuple(sorted(files)))
                self._texts[index] = long
                return
        self._by_word.setdefault(words[len(words) // 2] if words else "", []).append(len(self.sources))
        self.sources.append(source)
        self._texts.append(text)


def headings(source: Source) -> list[str]:
    """The title without the file's name, which is all that differs between renamed copies."""
    path = PurePath(source.source)
    return [heading for heading in source.title.split(" > ") if heading not in (path.stem, path.name)]
