"""What a scope may see of one version of the index. Every read takes its documents and passages from here."""

from bisect import bisect_right
from collections.abc import Iterator, Mapping, Sequence
from pathlib import PurePosixPath
from sqlite3 import Cursor

import numpy as np

from ragserve.index.database import Database, Ids, mask_of
from ragserve.index.schema import shared_folders
from ragserve.index.sources import under
from ragserve.records import Scope, Where

_MOST_SPANS = 8
LEAST_GAP = 1024  # Reading past fewer passages than this costs less than a new query.
_K1, _B = 1.2, 0.75  # The usual constants of BM25.
_INSIDE = "{0} BETWEEN ?2 AND ?3 AND (?4 IS NULL OR substr(?4, {0} - ?2 + 1, 1) = x'01')"
_MATCHES = f"SELECT rowid FROM keywords WHERE keywords MATCH ?1 AND {_INSIDE.format('rowid')}"

_Condition = tuple[str, tuple[object, ...]]
"""SQL on the columns of `documents`, with its parameters."""


class Fence:
    """`passages` holds the ids of all the passages inside, ascending, or None for the whole index."""

    def __init__(self, db: Database, scope: Scope) -> None:
        self.hidden = scope.hidden
        self._inside = _inside(db, scope)
        self.document_count, *ends = (
            self.read(db, f"SELECT {what} FROM inside").fetchone()[0] for what in ("count(*)", "min(name)", "max(name)")
        )
        # Folders that hold every document tell none apart, so names are shown without them.
        self.shared_folders = "".join(f"{name}/" for name in shared_folders(*(PurePosixPath(e or "") for e in ends)))
        self.passages = None if scope.is_everything else self._passages(db, None, ())
        self.postings = Postings(db, self.passages)
        self._last_narrowed: tuple[object, Ids] | None = None  # A server's own `where` comes with every question.

    def read(self, db: Database, query: str, *values: object, where: Where = None, ids: Sequence[str] = ()) -> Cursor:
        """Runs a query in which the table `inside` holds the documents that `where` selects, among any `ids`."""
        condition, parameters = self._documents(db, where, ids)
        return db.run(f"WITH inside AS (SELECT * FROM documents WHERE {condition}) {query}", *parameters, *values)

    def narrowed(self, db: Database, where: Where, ids: Sequence[str]) -> Ids | None:
        """The passages of those documents, ascending, or None if that is all the passages inside."""
        if not (where or ids):
            return None
        if (last := self._last_narrowed) is None or last[0] != (where, ids):
            last = self._last_narrowed = (where, ids), self._passages(db, where, ids)
        return last[1]

    def _passages(self, db: Database, where: Where, ids: Sequence[str]) -> Ids:
        condition, parameters = self._documents(db, where, ids)
        selected = f"SELECT id FROM documents WHERE {condition}"
        query = f"SELECT DISTINCT passage FROM occurrences WHERE document IN ({selected}) ORDER BY passage"
        return db.ids(query, *parameters)

    def _documents(self, db: Database, where: Where, ids: Sequence[str]) -> _Condition:
        conditions = [self._inside]  # First, since its parameters are numbered.
        if where:
            conditions.append(db.sources.matching([where] if isinstance(where, str) else where, self.hidden))
        if ids:
            conditions.append(("uid IN ?", (list(ids),)))
        return " AND ".join(sql for sql, _ in conditions), tuple(each for _, given in conditions for each in given)


def _inside(db: Database, scope: Scope) -> _Condition:
    if scope.folders is None:
        return "source IS NOT NULL", ()
    numbers = range(1, len(scope.folders) + 1)
    named, linked = (" OR ".join(under(column, number) for number in numbers) or "0" for column in ("source", "target"))
    return f"({named}) AND (target IS NULL OR {linked})", tuple(map(db.sources.stored, scope.folders))


class Postings:
    """Reads the keyword table, or with `ids`, reads it as if it held only those passages.

    They are ranked from 0 to `ranks`, so a part can be sampled evenly. A folder's passages are mostly numbered in a few
    runs, so FTS5 can skip the rest of the index.
    """

    def __init__(self, db: Database, ids: Ids | None = None) -> None:
        last = db.value("SELECT max(id) FROM passages") or 0
        self._ids = range(1, last + 1) if ids is None else ids
        self.passages, self.ranks = db.count_passages() if ids is None else len(ids), len(self._ids)
        self._spans = [(0, last)] if ids is None else _runs(ids)
        self._mask = None if ids is None else mask_of(ids, last).view(np.uint8).data
        mean = "SELECT avg(words) FROM lengths"
        self._mean_words = (db.value(mean) if ids is None else db.value(f"{mean} WHERE passage IN ?", ids)) or 1

    def holders(self, db: Database, expression: str, first: int = 0, last: int = 2**62) -> Iterator[int]:
        """The passages that match, between these ids, ascending."""
        return (row[0] for span in self._between(first, last) for row in db.run(_MATCHES, expression, *span))

    def count(self, db: Database, expression: str, after: int, through: int, limit: int) -> tuple[int, int]:
        """How many passages between these ranks match, up to `limit`, and the rank of the last one counted."""
        query, counted, reached = f"SELECT count(*), max(rowid) FROM ({_MATCHES} LIMIT ?5)", 0, 0
        for span in self._between(int(self._ids[after]), int(self._ids[through - 1])) if after < through else ():
            more, last = db.run(query, expression, *span, limit - counted).fetchone()
            counted, reached = counted + more, last or reached
        return counted, bisect_right(self._ids, reached)

    def bm25(self, db: Database, weights: Mapping[str, float]) -> dict[int, float]:
        """The score of each passage that matches any of these phrases. FTS5's own would count what lies outside."""
        found = [self._occurrences(db, phrase) for phrase in weights]
        passages = np.unique(np.concatenate([holders for holders, _ in found]))
        words = db.ids("SELECT words FROM lengths WHERE passage IN ? ORDER BY passage", passages)
        damping, scores = _K1 * (1 - _B + _B * words / self._mean_words), np.zeros(len(passages))
        for weight, (holders, times) in zip(weights.values(), found, strict=True):
            rows = np.searchsorted(passages, holders)
            scores[rows] += weight * (1 + _K1) * times / (times + damping[rows])
        return dict(zip(passages.tolist(), scores.tolist(), strict=True))

    def _occurrences(self, db: Database, phrase: str) -> tuple[Ids, Ids]:
        """Its holders, and how often each has it. Several words count once, since each is a term of its own too."""
        db.run("INSERT OR REPLACE INTO typed (rowid, text) VALUES (1, ?)", phrase)
        if len(stems := db.column("SELECT term FROM typed_words")) != 1:
            return np.unique(np.fromiter(self.holders(db, phrase), np.int64), return_counts=True)
        query = f"SELECT doc FROM keyword_words WHERE term = ?1 AND {_INSIDE.format('doc')}"
        return np.unique(db.ids(query, stems[0], 0, 2**31, self._mask), return_counts=True)

    def _between(self, first: int, last: int) -> Iterator[tuple[int, int, memoryview | None]]:
        cut = ((max(start, first), min(end, last)) for start, end in self._spans)
        return ((start, end, self._mask and self._mask[start : end + 1]) for start, end in cut if start <= end)


def _runs(ids: Ids) -> list[tuple[int, int]]:
    """The first and last id of each run, when they are cut at their widest gaps."""
    gaps = np.diff(ids)
    cuts = sorted(int(at) + 1 for at in np.argsort(gaps)[1 - _MOST_SPANS :] if gaps[at] > LEAST_GAP)
    return [(int(run[0]), int(run[-1])) for run in np.split(ids, cuts) if len(run)]
