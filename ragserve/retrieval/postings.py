"""Reads the keyword table: all of it, or as if it held only the passages inside a fence."""

from bisect import bisect_right
from collections.abc import Iterator, Mapping
from sqlite3 import Connection

import numpy as np

from ragserve.index.database import Ids, as_json, count_passages, mask_of, select_ids

_MOST_SPANS = 8
LEAST_GAP = 1024  # Reading past fewer passages than this costs less than a new query.
_K1, _B = 1.2, 0.75  # The usual constants of BM25.
_INSIDE = "{0} BETWEEN ?2 AND ?3 AND (?4 IS NULL OR substr(?4, {0} - ?2 + 1, 1) = x'01')"
_MATCHES = f"SELECT rowid FROM keywords WHERE keywords MATCH ?1 AND {_INSIDE.format('rowid')}"
_LENGTHS = "FROM lengths WHERE passage IN (SELECT value FROM json_each(?))"


class Postings:
    """Of the passages with these `ids`, or of all. They are ranked from 0 to `ranks`, so a part can be sampled evenly.

    A folder's passages are mostly numbered in a few runs, so FTS5 can skip the rest of the index.
    """

    def __init__(self, db: Connection, ids: Ids | None = None) -> None:
        last = db.execute("SELECT ifnull(max(id), 0) FROM passages").fetchone()[0]
        self._ids = range(1, last + 1) if ids is None else ids
        self.passages, self.ranks = count_passages(db) if ids is None else len(ids), len(self._ids)
        self._spans = [(0, last)] if ids is None else _runs(ids)
        self._mask = None if ids is None else mask_of(ids, last).view(np.uint8).data
        among = ("FROM lengths", ()) if ids is None else (_LENGTHS, (as_json(ids),))
        self._mean_words = db.execute(f"SELECT avg(words) {among[0]}", among[1]).fetchone()[0] or 1

    def holders(self, db: Connection, expression: str, first: int = 0, last: int = 2**62) -> Iterator[int]:
        """The passages that match, between these ids, ascending."""
        return (row[0] for span in self._between(first, last) for row in db.execute(_MATCHES, (expression, *span)))

    def count(self, db: Connection, expression: str, after: int, through: int, limit: int) -> tuple[int, int]:
        """How many passages between these ranks match, up to `limit`, and the rank of the last one counted."""
        query, counted, reached = f"SELECT count(*), max(rowid) FROM ({_MATCHES} LIMIT ?5)", 0, 0
        for span in self._between(int(self._ids[after]), int(self._ids[through - 1])) if after < through else ():
            more, last = db.execute(query, (expression, *span, limit - counted)).fetchone()
            counted, reached = counted + more, last or reached
        return counted, bisect_right(self._ids, reached)

    def bm25(self, db: Connection, weights: Mapping[str, float]) -> dict[int, float]:
        """The score of each passage that matches any of these phrases. FTS5's own would count what lies outside."""
        found = [self._occurrences(db, phrase) for phrase in weights]
        passages = np.unique(np.concatenate([holders for holders, _ in found]))
        words = select_ids(db, f"SELECT words {_LENGTHS} ORDER BY passage", (as_json(passages),))
        damping, scores = _K1 * (1 - _B + _B * words / self._mean_words), np.zeros(len(passages))
        for weight, (holders, times) in zip(weights.values(), found, strict=True):
            rows = np.searchsorted(passages, holders)
            scores[rows] += weight * (1 + _K1) * times / (times + damping[rows])
        return dict(zip(passages.tolist(), scores.tolist(), strict=True))

    def _occurrences(self, db: Connection, phrase: str) -> tuple[Ids, Ids]:
        """Its holders, and how often each has it. Several words count once, since each is a term of its own too."""
        db.execute("INSERT OR REPLACE INTO typed (rowid, text) VALUES (1, ?)", (phrase,))
        if len(stems := db.execute("SELECT term FROM typed_words").fetchall()) != 1:
            return np.unique(np.fromiter(self.holders(db, phrase), np.int64), return_counts=True)
        query = f"SELECT doc FROM keyword_words WHERE term = ?1 AND {_INSIDE.format('doc')}"
        return np.unique(select_ids(db, query, (*stems[0], 0, 2**31, self._mask)), return_counts=True)

    def _between(self, first: int, last: int) -> Iterator[tuple[int, int, memoryview | None]]:
        cut = ((max(start, first), min(end, last)) for start, end in self._spans)
        return ((start, end, self._mask and self._mask[start : end + 1]) for start, end in cut if start <= end)


def _runs(ids: Ids) -> list[tuple[int, int]]:
    """The first and last id of each run, when they are cut at their widest gaps."""
    gaps = np.diff(ids)
    cuts = sorted(int(at) + 1 for at in np.argsort(gaps)[1 - _MOST_SPANS :] if gaps[at] > LEAST_GAP)
    return [(int(run[0]), int(run[-1])) for run in np.split(ids, cuts) if len(run)]
