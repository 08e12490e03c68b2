"""Reads the keyword table: all of it, or as if it held only the passages inside a fence."""

from collections.abc import Iterator
from itertools import chain
from sqlite3 import Connection

import numpy as np
from numpy.typing import NDArray

from ragserve.index.database import Ids, as_json, count_passages, select_ids

_MOST_SPANS = 8
LEAST_GAP = 1024  # Reading past fewer passages than this costs less than a new query.
_K1, _B = 1.2, 0.75  # The constants of FTS5's BM25.


class Postings:
    """Passages are numbered by rank from 0 to `ranks`, so that a part of the index can be sampled evenly."""

    def __init__(self, db: Connection) -> None:
        self.passages = count_passages(db)
        self.ranks: int = db.execute("SELECT ifnull(max(id), 0) FROM passages").fetchone()[0]

    def holders(self, db: Connection, expression: str, first: int = 0, last: int = 2**62) -> Iterator[int]:
        """The passages that match, between these ids, ascending."""
        query = "SELECT rowid FROM keywords WHERE keywords MATCH ? AND rowid BETWEEN ? AND ?"
        return (row[0] for row in db.execute(query, (expression, first, last)))

    def count(self, db: Connection, expression: str, after: int, through: int, limit: int) -> tuple[int, int]:
        """How many passages between these ranks match, up to `limit`, and the rank of the last one counted."""
        query = """SELECT count(*), ifnull(max(rowid), 0) FROM (
                       SELECT rowid FROM keywords WHERE keywords MATCH ? AND rowid > ? AND rowid <= ? LIMIT ?)"""
        return db.execute(query, (expression, after, through, limit)).fetchone()

    def bm25(self, db: Connection, weights: dict[str, float]) -> dict[int, float]:
        """The score of each passage that matches any of these expressions. FTS5 arrives at the same weights itself."""
        query = "SELECT rowid, -bm25(keywords) FROM keywords WHERE keywords MATCH ?"
        return dict(db.execute(query, (" OR ".join(weights),)))


class FencedPostings(Postings):
    """A folder's passages are mostly numbered in a few runs, so FTS5 can skip the rest of the index."""

    _INSIDE = "keywords MATCH ?1 AND rowid BETWEEN ?2 AND ?3 AND substr(?4, rowid - ?2 + 1, 1) = x'01'"

    def __init__(self, db: Connection, ids: Ids) -> None:
        self.passages = self.ranks = len(ids)
        self._ids = ids
        mask = np.zeros(ids.max(initial=0) + 1, np.uint8)
        mask[ids] = 1
        self._mask = memoryview(mask.tobytes())
        self._spans = _runs(ids, LEAST_GAP)
        # Each query for scores first counts the word in the whole index, at a quarter of the cost of reading past it.
        self._scored_spans = _runs(ids, max(len(mask) // 4, LEAST_GAP))
        query = "SELECT words FROM lengths WHERE passage IN (SELECT value FROM json_each(?)) ORDER BY passage"
        self._words = select_ids(db, query, (as_json(ids),)).astype(np.float32)
        self._mean_words_in_all = db.execute("SELECT avg(words) FROM lengths").fetchone()[0]
        self._mean_words = self._words.sum(dtype=float) / max(len(ids), 1)

    def holders(self, db: Connection, expression: str, first: int = 0, last: int = 2**62) -> Iterator[int]:
        query = f"SELECT rowid FROM keywords WHERE {self._INSIDE}"
        return (row[0] for span in self._between(first, last) for row in db.execute(query, (expression, *span)))

    def count(self, db: Connection, expression: str, after: int, through: int, limit: int) -> tuple[int, int]:
        query = f"SELECT count(*), max(rowid) FROM (SELECT rowid FROM keywords WHERE {self._INSIDE} LIMIT ?5)"
        ids, counted, reached = self._ids[after:through], 0, 0
        for span in self._between(int(ids[0]), int(ids[-1])) if len(ids) else ():
            more, last = db.execute(query, (expression, *span, limit - counted)).fetchone()
            counted, reached = counted + more, last or reached
        return counted, int(np.searchsorted(self._ids, reached, "right"))

    def bm25(self, db: Connection, weights: dict[str, float]) -> dict[int, float]:
        """FTS5 scores by the whole index, and does not give out how often a passage holds a word.

        But its score is weight * n / (n + damping), and a huge column weight makes that the weight alone. So the ratio
        of the two gives n, from which the score is worked out again for the passages inside.
        """
        query = f"SELECT rowid, bm25(keywords) / bm25(keywords, 1e15, 1e15) FROM keywords WHERE {self._INSIDE}"
        spans, scores = [self._masked(*span) for span in self._scored_spans], np.zeros(self.passages)
        for expression, weight in weights.items():
            rows = chain.from_iterable(db.execute(query, (expression, *span)) for span in spans)
            found = np.fromiter(rows, [("passage", int), ("share", float)])
            ranks, share = np.searchsorted(self._ids, found["passage"]), found["share"]
            words = self._words[ranks].astype(float)
            times = np.rint(_damping(words / self._mean_words_in_all) * share / (1 - share))
            scores[ranks] += weight * (1 + _K1) * times / (times + _damping(words / self._mean_words))
        matched = np.flatnonzero(scores)
        return dict(zip(self._ids[matched].tolist(), scores[matched].tolist(), strict=True))

    def _between(self, first: int, last: int) -> Iterator[tuple[int, int, memoryview]]:
        cut = ((max(start, first), min(end, last)) for start, end in self._spans)
        return (self._masked(start, end) for start, end in cut if start <= end)

    def _masked(self, first: int, last: int) -> tuple[int, int, memoryview]:
        return first, last, self._mask[first : last + 1]


def _runs(ids: Ids, least_gap: int) -> list[tuple[int, int]]:
    """The first and last id of each run, when they are cut at their widest gaps."""
    gaps = np.diff(ids)
    cuts = sorted(int(at) + 1 for at in np.argsort(gaps)[1 - _MOST_SPANS :] if gaps[at] > least_gap)
    return [(int(run[0]), int(run[-1])) for run in np.split(ids, cuts) if len(run)]


def _damping(relative_length: NDArray[np.float64]) -> NDArray[np.float64]:
    return _K1 * (1 - _B + _B * relative_length)
