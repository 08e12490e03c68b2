"""Ranks passages for a batch of queries from one snapshot: by meaning, by keywords and by their documents' names.

Each signal gives `ScoreById`, and `Searcher._rank` weighs them together.
"""

import heapq
import math
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import PurePath

import numpy as np

from ragserve.documents.cleaning import clean_text
from ragserve.index.database import Database, Ids, Vectors
from ragserve.index.embedder import NamedEmbedder, in_steps
from ragserve.index.words import content_terms, fold, is_identifier, search_terms
from ragserve.records import Query, Scope, Source
from ragserve.retrieval.catalogue import Catalogue
from ragserve.retrieval.dense import DenseIndex, ScoreById, nearest_of
from ragserve.retrieval.fence import Fence
from ragserve.retrieval.keywords import KeywordIndex

_DEPTH = 40  # Candidates that each kind of search puts forward, beyond top_k.
_DENSE_WEIGHT = 0.5
_RELATED_NEARNESS = 0.2
_IDENTIFIER_HOLDERS = 10  # A number in more passages than this identifies none of them.
_NAMED_DOCUMENTS = 8
_NAMED_PASSAGES = 32  # Of each document that the question names, this many are candidates whatever they say.
_DISTINCTIVE_CHARS = 200  # Shorter texts may be equal by chance, and say different things under their headings.
_SHARED = 0.8
_RARITY_COUNTED = 1000
_DECORATION = "\"'“”‘’«»„()[]*_#>.,;:!?•–—"
_OPENINGS = "SELECT passage FROM occurrences WHERE document IN ? AND position < ?"
_HELD_BY = "SELECT passage, document FROM occurrences WHERE passage IN ? AND +document IN ?"


@dataclass(frozen=True)
class Findings:
    """`nearness` is that of the nearest passage, from 0 for unrelated texts to 1.

    `is_related` is a first judgement, made without the scorer: it errs towards yes.
    """

    sources: list[Source]
    nearness: float
    is_related: bool


class Prepared:
    """One version of the index inside one scope, made ready for many searches. Any thread may use it."""

    def __init__(self, db: Database, dense: DenseIndex, scope: Scope) -> None:
        fence = Fence(db, scope)
        self.fence, self.dense, self.nearest = fence, dense, dense.among(db, fence.passages, is_kept=True)


class Searcher(Catalogue):
    """`search_s` is the time that its searches have taken."""

    def __init__(self, db: Database, prepared: Prepared, embedder: Callable[[], NamedEmbedder]) -> None:
        super().__init__(db, prepared.fence)
        self._prepared, self._keywords = prepared, KeywordIndex(db, prepared.fence)
        self.passages, self.embedder, self.search_s = self._keywords.passages, embedder, 0.0
        self._vectors: dict[str, Vectors] = {}

    def find(self, queries: Sequence[Query]) -> list[Findings]:
        if not self.documents:
            return [Findings([], 0.0, False) for _ in queries]
        started, results = time.perf_counter(), dict[Query, Findings]()
        queries = [replace(query, text=clean_text(query.text)) for query in queries]
        self._embed(query.text for query in queries if query.mode != "keyword")
        for place in dict.fromkeys((query.where, query.documents) for query in queries):
            group = [query for query in dict.fromkeys(queries) if (query.where, query.documents) == place]
            allowed = self._fence.narrowed(self.db, *place)
            nearest = self._nearest([query for query in group if query.mode != "keyword"], allowed)
            results |= {query: self._rank(query, nearest.get(query, {}), allowed) for query in group}
        self.search_s += time.perf_counter() - started
        return [results[query] for query in queries]

    def rarity(self, word: str) -> float:
        """How much it says of a passage that it holds the word. It is greatest for a word that none holds."""
        holding = len(self._keywords.holders(word, _RARITY_COUNTED))
        return math.log1p(self.passages / (holding + 0.5)) * (0.5 if holding == _RARITY_COUNTED else 1)

    def _embed(self, texts: Iterable[str]) -> None:
        if new := [text for text in dict.fromkeys(texts) if text not in self._vectors]:
            self._vectors |= zip(new, in_steps(self.embedder().model.embed_queries, new, self.db.check), strict=True)

    def _nearest(self, queries: list[Query], allowed: Ids | None) -> dict[Query, ScoreById]:
        """Each is cut to its query's own depth, so that a result does not depend on the rest of the batch."""
        if not queries:
            return {}
        db, prepared, depths = self.db, self._prepared, [query.top_k + _DEPTH for query in queries]
        search = prepared.nearest if allowed is None else prepared.dense.among(db, allowed, is_kept=False)
        found = search(db, np.array([self._vectors[query.text] for query in queries]), max(depths))
        return {q: dict(islice(own.items(), depth)) for q, own, depth in zip(queries, found, depths, strict=True)}

    def _rank(self, query: Query, dense: ScoreById, allowed: Ids | None) -> Findings:
        """A query is unrelated if no passage is near it in meaning, and most of its words are nowhere in the index."""
        nearness = 0.0 if query.mode == "keyword" else self.embedder().nearness(max(dense.values(), default=0.0))
        if query.mode == "dense":
            return Findings(self._as_sources(query, dense, {}), nearness, True)
        db, terms, depth = self.db, search_terms(query.text), query.top_k + _DEPTH
        named, rarity = self._named_documents(terms)
        likeliest = heapq.nlargest(_NAMED_DOCUMENTS, named, key=named.__getitem__)
        also = set(db.column(_OPENINGS, likeliest, _NAMED_PASSAGES))
        also = also.intersection(allowed.tolist()) if also and allowed is not None else also

        matches = self._keywords.search(terms, depth, allowed, suggested={*dense, *also})
        scores = dict(islice(matches.items(), depth)) | {p: matches[p] for p in also if p in matches}
        identified: ScoreById = {}
        if query.mode == "hybrid":
            unscored = np.array(sorted(also - dense.keys()), np.int64)
            dense = dense | nearest_of(db, self._vectors[query.text][None], len(unscored), unscored)[0]
            # A list that is not full holds every match, so what it leaves out scores zero, not as its last.
            keyword = _scaled(scores, 0.0 if len(scores) < depth else None)
            identified = dict.fromkeys(self._identified(query.text, allowed), 1.0)
            scores = _weighted_sum((_DENSE_WEIGHT, _scaled(dense)), (1 - _DENSE_WEIGHT, keyword), (1.0, identified))
        by_name: ScoreById = {}
        for passage, document in db.run(_HELD_BY, [*scores, *also], list(named)) if named else ():
            by_name[passage] = max(by_name.get(passage, 0.0), named[document])
        scores = _weighted_sum((1.0, scores), (1.0 if query.mode == "keyword" else 1 / rarity, by_name))
        is_related = query.mode == "keyword" or query.where or identified or by_name or nearness >= _RELATED_NEARNESS
        return Findings(self._as_sources(query, scores, named), nearness, bool(is_related or self._knows(query.text)))

    def _knows(self, text: str) -> bool:
        """Whether half or more of its words are in the index."""
        terms = content_terms(text)
        return sum(bool(self._keywords.holders(term, 1)) for term in terms) >= len(terms) / 2

    def _named_documents(self, terms: Sequence[str]) -> tuple[ScoreById, float]:
        """Scores for the documents whose names hold some of the terms, and the score of a name that held them all."""
        documents, scores = self.documents, defaultdict[int, float](float)
        if documents < 2 or not (holders := self.named(terms)):
            return {}, 1.0
        rarities = {term: self.rarity(term) for term in terms}
        for term, rows in holders.items():
            if len(rows) < documents:  # A term counts as far as it singles a document out.
                for row in rows:
                    scores[row] += rarities[term] * math.log(documents / len(rows), documents)
        return dict(scores), sum(rarities.values())

    def _identified(self, question: str, allowed: Ids | None) -> Iterator[int]:
        """The passages that hold a reference number of the question. Embeddings barely tell such numbers apart."""
        for term in filter(is_identifier, content_terms(question)):
            if len(holders := self._keywords.holders(term, _IDENTIFIER_HOLDERS + 1)) <= _IDENTIFIER_HOLDERS:
                yield from (passage for passage in holders if allowed is None or passage in allowed)

    def _as_sources(self, query: Query, scores: ScoreById, named: ScoreById) -> list[Source]:
        distinct = DistinctSources()
        for passage in sorted(scores, key=lambda passage: (-scores[passage], passage)):
            if source := self.source_of(passage, query.where, query.documents, named):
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
