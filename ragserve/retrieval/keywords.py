"""Keyword search on FTS5, with a bound on the work that common words can cause.

BM25 scores every passage that holds any word of a query. So only the rarest words, up to a budget of passages,
nominate candidates and get BM25. Each commoner word then adds its weight to the candidates that hold it.
"""

import heapq
import math
from collections.abc import Collection, Sequence
from itertools import accumulate, islice, pairwise

from ragserve.index.database import Database, Ids
from ragserve.index.words import fold, respellings
from ragserve.retrieval.dense import ScoreById
from ragserve.retrieval.fence import Fence

CANDIDATE_BUDGET = 5000
_UBIQUITOUS = 0.1  # A common word in more than this share of the passages says too little to be looked up.
_SPELLINGS_AT_ONCE = 32
_STRATA = 4
_STRATUM_SAMPLE = 64

_Weights = dict[str, float]
"""By quoted term, the rarest first."""


class KeywordIndex:
    """The keywords of one version of the index, inside a fence. What lies outside makes no word rare or known."""

    def __init__(self, db: Database, fence: Fence) -> None:
        self._db, self._fence, self._postings, self.passages = db, fence, fence.postings, fence.postings.passages

    def search(self, terms: Sequence[str], count: int, allowed: Ids | None, suggested: Collection[int]) -> ScoreById:
        """The `count` best matches for any of the terms, among `allowed` if that is given.

        The `suggested` passages are candidates even without a rare word, and win ties. The rest of them that match
        follow the best.
        """
        holding = {phrase: passages for phrase in map(quoted, terms) if (passages := self._estimate(phrase))}
        weights = [(phrase, self._weight(holding[phrase])) for phrase in sorted(holding, key=holding.__getitem__)]
        affordable = sum(spent <= CANDIDATE_BUDGET for spent in accumulate(sorted(holding.values())))
        rare, others = dict(weights[:affordable]), weights[affordable:]
        most = max(CANDIDATE_BUDGET, _UBIQUITOUS * self.passages)
        common = {phrase: weight for phrase, weight in others if holding[phrase] <= most}
        within = None if allowed is None else set(allowed.tolist())
        scores = self._score_rare(rare, common, within) if rare else {}
        if len(scores) < count and others:
            common = common or dict(others[:1])
            scores = self._sample_common(common, count, within) | scores
        unscored, query = [*set(suggested).difference(scores)], "SELECT rowid FROM keywords WHERE keywords MATCH ?"
        for phrase, weight in common.items():
            for passage in self._db.column(f"{query} AND rowid IN ?", phrase, unscored):
                scores[passage] = scores.get(passage, 0.0) + weight
        best = heapq.nlargest(count, scores.items(), key=lambda item: (item[1], item[0] in suggested, -item[0]))
        return dict(best) | {passage: scores[passage] for passage in suggested if passage in scores}

    def holders(self, term: str, limit: int, *, in_title: bool = False) -> list[int]:
        """Up to `limit` passages that hold the term."""
        return list(islice(self._postings.holders(self._db, ("title: " if in_title else "") + quoted(term)), limit))

    def respelt(self, word: str) -> str | None:
        """The word of the index that someone who typed `word` most likely meant."""
        query = "SELECT 1 FROM names CROSS JOIN inside ON id = names.rowid WHERE names MATCH ? LIMIT 1"

        def any_known(words: Sequence[str]) -> bool:
            either = " OR ".join(map(quoted, words))
            return any(self._postings.holders(self._db, either)) or any(self._fence.read(self._db, query, either))

        def is_spelt(word: str) -> bool:
            """The index knows stems, and so finds words that no passage has."""
            holders = self.holders(word, _SPELLINGS_AT_ONCE)
            texts = self._db.run("SELECT title || ' ' || text FROM passages WHERE id IN ?", holders)
            return any(word in fold(row[0]) for row in texts) or any(self._fence.read(self._db, query, quoted(word)))

        if any_known([word]):
            return None
        others = respellings(word)
        for start in range(0, len(others), _SPELLINGS_AT_ONCE):
            group = others[start : start + _SPELLINGS_AT_ONCE]
            if any_known(group) and (found := next(filter(is_spelt, group), None)):
                return found
        return None

    def _estimate(self, phrase: str) -> float:
        """How many passages hold it: counted up to the budget, and estimated past it."""
        ranks = self._postings.ranks
        counted, reached = self._postings.count(self._db, phrase, 0, ranks, CANDIDATE_BUDGET + 1)
        passages = float(counted)
        if passages > CANDIDATE_BUDGET:
            # Words come in bursts, so the rest of the corpus is sampled in several places.
            for start, end in pairwise(reached + (ranks - reached) * part // _STRATA for part in range(_STRATA + 1)):
                seen, last = self._postings.count(self._db, phrase, start, end, _STRATUM_SAMPLE)
                passages += seen if seen < _STRATUM_SAMPLE else seen * (end - start) / (last - start)
        return passages

    def _score_rare(self, rare: _Weights, common: _Weights, within: set[int] | None) -> ScoreById:
        matches = self._postings.bm25(self._db, rare)
        scores = {passage: score for passage, score in matches.items() if within is None or passage in within}
        for phrase, weight in common.items():
            for passage in scores.keys() & self._postings.holders(self._db, f"({' OR '.join(rare)}) AND {phrase}"):
                scores[passage] += weight
        return scores

    def _sample_common(self, common: _Weights, count: int, within: set[int] | None) -> ScoreById:
        """With no rare word to go by: passages that hold all the terms, then all but the commonest, and so on."""
        span = (min(within, default=0), max(within, default=0)) if within is not None else ()
        phrases, scores = list(common), ScoreById()
        for group in [phrases[:size] for size in range(len(phrases), 0, -1)] + [[phrase] for phrase in phrases[1:]]:
            holders = self._postings.holders(self._db, " AND ".join(group), *span)
            fresh = (each for each in holders if each not in scores and (within is None or each in within))
            scores |= dict.fromkeys(islice(fresh, count - len(scores)), sum(common[phrase] for phrase in group))
            if len(scores) == count:
                break
        return scores

    def _weight(self, holding: float) -> float:
        """BM25 for one occurrence, in a passage of average length, of a term that so many hold."""
        holding = min(holding, self.passages)
        return max(1e-6, math.log((self.passages - holding + 0.5) / (holding + 0.5)))


def quoted(term: str) -> str:
    """An FTS5 string, in which nothing is syntax. Several words in one must occur side by side."""
    return '"' + term.replace('"', '""').replace("\0", " ") + '"'
