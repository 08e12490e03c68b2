"""Keyword search on FTS5, with a bound on the work that common words can cause.

BM25 scores every passage that holds any word of a query. So only the rarest words, up to a budget of passages,
nominate candidates and get BM25. Each commoner word then adds its weight to the candidates that hold it.
"""

import heapq
import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from itertools import islice, pairwise
from sqlite3 import Connection

from ragserve.index.database import Ids, as_json
from ragserve.index.words import fold, respellings
from ragserve.retrieval.dense import ScoreById
from ragserve.retrieval.fence import Fence
from ragserve.retrieval.postings import Postings

CANDIDATE_BUDGET = 5000
_UBIQUITOUS = 0.1  # A common word in more than this share of the passages says too little to be looked up.
_RARITY_COUNTED = 1000
_SPELLINGS_AT_ONCE = 32
_STRATA = 4
_STRATUM_SAMPLE = 64


@dataclass(frozen=True)
class _Term:
    expression: str
    passages: float  # Counted up to the budget, and estimated past it.


class KeywordIndex:
    """The keywords of one version of the index, inside a fence. What lies outside makes no word rare or known."""

    def __init__(self, db: Connection, fence: Fence) -> None:
        self._fence = fence
        self._postings = Postings(db, fence.passages)
        self.passages = self._postings.passages

    def search(
        self,
        db: Connection,
        terms: Sequence[str],
        count: int,
        allowed: Ids | None = None,
        suggested: Collection[int] = (),
    ) -> ScoreById:
        """The `count` best matches for any of the terms, among `allowed` if that is given.

        The `suggested` passages are candidates even without a rare word, and win ties. The rest of them that match
        follow the best.
        """
        found = sorted(filter(None, (self._look_up(db, term) for term in terms)), key=lambda term: term.passages)
        spent, rare = 0.0, []
        while found and spent + found[0].passages <= CANDIDATE_BUDGET:
            spent += found[0].passages
            rare.append(found.pop(0))
        common = [term for term in found if term.passages <= max(CANDIDATE_BUDGET, _UBIQUITOUS * self.passages)]
        within = None if allowed is None else set(allowed.tolist())
        scores = self._score_rare(db, rare, common, within) if rare else {}
        if len(scores) < count and found:
            common = common or found[:1]
            scores = self._sample_common(db, common, count, within) | scores
        scores = self._score_suggested(db, common, suggested) | scores
        best = heapq.nlargest(count, scores.items(), key=lambda item: (item[1], item[0] in suggested, -item[0]))
        return dict(best) | {passage: scores[passage] for passage in suggested if passage in scores}

    def holders(self, db: Connection, term: str, limit: int, *, in_title: bool = False) -> list[int]:
        """Up to `limit` passages that hold the term."""
        return list(islice(self._postings.holders(db, ("title: " if in_title else "") + quoted(term)), limit))

    def rarity(self, db: Connection, term: str) -> float:
        """How much it says of a passage that it holds the term. It is greatest for a term that none holds."""
        holding = len(self.holders(db, term, _RARITY_COUNTED))
        return math.log1p(self.passages / (holding + 0.5)) * (0.5 if holding == _RARITY_COUNTED else 1)

    def respelt(self, db: Connection, word: str) -> str | None:
        """The word of the index that someone who typed `word` most likely meant."""
        query = "SELECT 1 FROM names CROSS JOIN inside ON id = names.rowid WHERE names MATCH ? LIMIT 1"

        def any_known(words: Sequence[str]) -> bool:
            either = " OR ".join(map(quoted, words))
            return any(self._postings.holders(db, either)) or any(self._fence.read(db, query, either))

        def is_spelt(word: str) -> bool:
            """The index knows stems, and so finds words that no passage has."""
            texts = "SELECT title || ' ' || text FROM passages WHERE id IN (SELECT value FROM json_each(?))"
            found = db.execute(texts, (as_json(self.holders(db, word, _SPELLINGS_AT_ONCE)),))
            return any(word in fold(row[0]) for row in found) or any(self._fence.read(db, query, quoted(word)))

        if any_known([word]):
            return None
        others = respellings(word)
        for start in range(0, len(others), _SPELLINGS_AT_ONCE):
            group = others[start : start + _SPELLINGS_AT_ONCE]
            if any_known(group) and (found := next(filter(is_spelt, group), None)):
                return found
        return None

    def _look_up(self, db: Connection, term: str) -> _Term | None:
        expression, ranks = quoted(term), self._postings.ranks
        counted, reached = self._postings.count(db, expression, 0, ranks, CANDIDATE_BUDGET + 1)
        passages = float(counted)
        if passages > CANDIDATE_BUDGET:
            # Words come in bursts, so the rest of the corpus is sampled in several places.
            bounds = [reached + (ranks - reached) * part // _STRATA for part in range(_STRATA + 1)]
            for start, end in pairwise(bounds):
                seen, last = self._postings.count(db, expression, start, end, _STRATUM_SAMPLE)
                passages += seen if seen < _STRATUM_SAMPLE else seen * (end - start) / (last - start)
        return _Term(expression, passages) if passages else None

    def _score_suggested(self, db: Connection, common: list[_Term], suggested: Collection[int]) -> ScoreById:
        query = "SELECT rowid FROM keywords WHERE keywords MATCH ? AND rowid IN (SELECT value FROM json_each(?))"
        scores: ScoreById = {}
        for term in common:
            for (passage,) in db.execute(query, (term.expression, as_json(suggested))):
                scores[passage] = scores.get(passage, 0.0) + self._weight(term)
        return scores

    def _score_rare(self, db: Connection, rare: list[_Term], common: list[_Term], within: set[int] | None) -> ScoreById:
        any_rare = " OR ".join(term.expression for term in rare)
        matches = self._postings.bm25(db, {term.expression: self._weight(term) for term in rare})
        scores = {passage: score for passage, score in matches.items() if within is None or passage in within}
        for term in common:
            weight = self._weight(term)
            both = f"({any_rare}) AND {term.expression}"
            for passage in self._postings.holders(db, both):
                if passage in scores:
                    scores[passage] += weight
        return scores

    def _sample_common(self, db: Connection, common: list[_Term], count: int, within: set[int] | None) -> ScoreById:
        """With no rare word to go by: passages that hold all the terms, then all but the commonest, and so on."""
        span = (min(within, default=0), max(within, default=0)) if within is not None else ()
        scores: ScoreById = {}
        for group in [common[:size] for size in range(len(common), 0, -1)] + [[term] for term in common[1:]]:
            holders = self._postings.holders(db, " AND ".join(term.expression for term in group), *span)
            fresh = (each for each in holders if each not in scores and (within is None or each in within))
            scores |= dict.fromkeys(islice(fresh, count - len(scores)), sum(map(self._weight, group)))
            if len(scores) == count:
                break
        return scores

    def _weight(self, term: _Term) -> float:
        """BM25 for one occurrence in a passage of average length."""
        holding = min(term.passages, self.passages)
        return max(1e-6, math.log((self.passages - holding + 0.5) / (holding + 0.5)))


def quoted(term: str) -> str:
    """An FTS5 string, in which nothing is syntax. Several words in one must occur side by side."""
    return '"' + term.replace('"', '""').replace("\0", " ") + '"'
