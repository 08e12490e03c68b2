"""Finds the passages nearest to each of a batch of vectors, visiting each partition once. Any thread may call it."""

import threading
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from sqlite3 import Connection
from typing import Generic, TypeVar

import faiss
import numpy as np

from ragserve.index.clustering import read_centroids
from ragserve.index.database import Ids, Vectors, as_json, new_version, read_vectors
from ragserve.index.partitions import Partition, PartitionFiles, Partitioning, faiss_threads, in_memory, list_partitions

Value = TypeVar("Value")
ScoreById = dict[int, float]
"""Scores by passage id."""

_RESCORED_EXTRA = 20  # 4-bit codes misorder near ties, so this many more are rescored than are wanted.
_READ_AHEAD = 16


class PartitionCache(Generic[Value]):
    """The partitions most recently searched, under a byte limit. Keyed by version, so it serves none that is stale."""

    def __init__(self, limit_bytes: int) -> None:
        self.hits = 0
        self.misses = 0
        self.size_bytes = 0
        self._limit_bytes = limit_bytes
        self._entries: OrderedDict[str, tuple[Value, int]] = OrderedDict()
        self._lock = threading.Lock()

    def __contains__(self, version: str) -> bool:
        return version in self._entries

    def get(self, version: str, load: Callable[[], tuple[Value, int]]) -> Value:
        """The cached value, or the one that `load` returns beside its size in bytes."""
        with self._lock:
            if version in self._entries:
                self.hits += 1
                self._entries.move_to_end(version)
                return self._entries[version][0]
            self.misses += 1
        value, size_bytes = load()
        with self._lock:
            if size_bytes <= self._limit_bytes and version not in self._entries:
                self._entries[version] = (value, size_bytes)
                self.size_bytes += size_bytes
                self._evict()
        return value

    def resize(self, limit_bytes: int) -> None:
        with self._lock:
            self._limit_bytes = limit_bytes
            self._evict()

    def keep_only(self, versions: Collection[str]) -> None:
        with self._lock:
            for version in [version for version in self._entries if version not in versions]:
                self.size_bytes -= self._entries.pop(version)[1]

    def _evict(self) -> None:
        while self._entries and self.size_bytes > self._limit_bytes:
            self.size_bytes -= self._entries.popitem(last=False)[1][1]


@dataclass(frozen=True)
class Subset:
    """Some of the passages, and how many of them each partition holds."""

    sizes: Ids
    selector: faiss.IDSelector


class DenseIndex:
    """The partitions of one version of the index."""

    def __init__(
        self, db: Connection, files: PartitionFiles, cache: PartitionCache[faiss.Index], layout: Partitioning
    ) -> None:
        self._files = files
        self._cache = cache
        self._layout = layout
        self._partitions = list_partitions(db)
        self._centroids = read_centroids(db)[1]
        self._exact = layout.is_exact(len(self._partitions))
        cache.keep_only({partition.version for partition in self._partitions})

    def search(self, db: Connection, queries: Vectors, count: int, among: Subset | None = None) -> list[ScoreById]:
        """The `count` nearest to each query, with exact similarities."""
        with faiss_threads(1):
            candidates = self._scan(db, queries, count + _RESCORED_EXTRA, among)
        return _rescored(db, queries, candidates, count)

    def search_among(self, db: Connection, queries: Vectors, count: int, ids: Ids) -> list[ScoreById]:
        if len(ids) <= 8 * self._layout.target_size:
            return _best_of(db, queries, ids, count)
        return self.search(db, queries, count, self._select(db, ids))

    def within(self, db: Connection, ids: Ids | None) -> Callable[[Connection, Vectors, int], list[ScoreById]]:
        """A search that is made ready for many questions about these passages, or about all for None.

        As many as an exact index holds get partitions of their own, which are made at need and share the cache.
        """
        if ids is None:
            return self.search
        size = self._layout.target_size
        if len(ids) > self._layout.probes * size:
            return partial(self.search, among=self._select(db, ids))
        return partial(self._search_own, {new_version(): ids[at : at + size] for at in range(0, len(ids), size)})

    def _search_own(self, partitions: dict[str, Ids], db: Connection, queries: Vectors, count: int) -> list[ScoreById]:
        found: list[list[tuple[Vectors, Ids]]] = [[] for _ in queries]
        with faiss_threads(1):
            for version in sorted(partitions, key=lambda version: version not in self._cache):
                index = self._cache.get(version, partial(in_memory, db, partitions[version]))
                for parts, *best in zip(found, *index.search(queries, count + _RESCORED_EXTRA), strict=True):
                    parts.append((best[0], best[1]))
        return _rescored(db, queries, [_merged(parts, count + _RESCORED_EXTRA) for parts in found], count)

    def _select(self, db: Connection, ids: Ids) -> Subset:
        query = "SELECT partition, count(*) FROM members WHERE passage IN (SELECT value FROM json_each(?)) GROUP BY 1"
        held = dict(db.execute(query, (as_json(ids),)))
        sizes = np.array([held.get(partition.id, 0) for partition in self._partitions])
        mask = np.zeros(ids[-1] + 1, bool)
        mask[ids] = True
        return Subset(sizes, faiss.IDSelectorBitmap(np.packbits(mask, bitorder="little")))

    def _scan(self, db: Connection, queries: Vectors, count: int, among: Subset | None) -> list[Ids]:
        askers: dict[int, list[int]] = defaultdict(list)
        for asker, rows in enumerate(self._route(db, queries, count, among)):
            for row in rows.tolist():
                askers[row].append(asker)
        parameters = among and faiss.SearchParameters(sel=among.selector)
        found: list[list[tuple[Vectors, Ids]]] = [[] for _ in queries]
        for row, index in self._visit(db, list(askers)):
            scores, ids = index.search(queries[askers[row]], count, params=parameters)
            for position, asker in enumerate(askers[row]):
                found[asker].append((scores[position], ids[position]))
        return [_merged(parts, count) for parts in found]

    def _route(self, db: Connection, queries: Vectors, count: int, among: Subset | None) -> Iterator[Ids]:
        """For each query, the rows of the nearest partitions: the usual number, or more to reach `count` passages."""
        if among is None:
            sizes = np.array([partition.size for partition in self._partitions])
        else:
            sizes = among.sizes
            count *= 8  # The nearest of a few passages are spread over more partitions than the nearest of all.
        for vector in queries:
            nearest = np.argsort(-similarities(self._centroids, vector))
            nearest = nearest[sizes[nearest] > 0]
            enough = np.searchsorted(np.cumsum(sizes[nearest]), count) + 1
            yield nearest[: max(self._layout.probes, int(enough))]

    def _visit(self, db: Connection, rows: list[int]) -> Iterator[tuple[int, faiss.Index]]:
        """Cached partitions come first: nothing has evicted them yet, and the others are being read meanwhile."""
        cold = [row for row in rows if self._partitions[row].version not in self._cache]
        hot = sorted(set(rows).difference(cold))
        self._read_ahead(cold[:_READ_AHEAD])
        for row in hot:
            yield row, self._load(db, self._partitions[row])
        for position, row in enumerate(cold):
            self._read_ahead(cold[position + _READ_AHEAD :][:1])
            yield row, self._load(db, self._partitions[row])

    def _read_ahead(self, rows: Sequence[int]) -> None:
        for row in rows:
            self._files.read_ahead(self._partitions[row])

    def _load(self, db: Connection, partition: Partition) -> faiss.Index:
        return self._cache.get(partition.version, partial(self._files.load, db, partition, self._exact))


def similarities(vectors: Vectors, query: Vectors) -> Vectors:
    # Not `@`: BLAS would wake a pool of threads for this, and the cores belong to the generator.
    return np.einsum("nd,d->n", vectors, query)


def _merged(parts: list[tuple[Vectors, Ids]], count: int) -> Ids:
    """The `count` best of several partitions' results, ascending, without the -1 that FAISS pads them with."""
    scores, ids = (np.concatenate(column) for column in zip(*parts, strict=True))
    best = ids[np.argsort(-scores)[:count]]
    return np.sort(best[best >= 0])


def _rescored(db: Connection, queries: Vectors, candidates: list[Ids], count: int) -> list[ScoreById]:
    return [_best_of(db, query[None], ids, count)[0] for query, ids in zip(queries, candidates, strict=True)]


def score_exactly(db: Connection, query: Vectors, passages: Collection[int]) -> ScoreById:
    return _best_of(db, query[None], np.array(sorted(passages), np.int64), len(passages))[0]


def _best_of(db: Connection, queries: Vectors, ids: Ids, count: int) -> list[ScoreById]:
    if not len(ids):
        return [{} for _ in queries]
    vectors = read_vectors(db, ids)
    results = []
    for query in queries:
        scores = similarities(vectors, query)
        best = np.argsort(-scores, kind="stable")[:count]
        results.append(dict(zip(ids[best].tolist(), scores[best].tolist(), strict=True)))
    return results
