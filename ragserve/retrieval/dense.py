"""Finds the passages nearest to each of a batch of vectors, visiting each partition once. Any thread may call it."""

import threading
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Collection, Iterable
from functools import partial

import faiss
import numpy as np

from ragserve.index.database import Database, Ids, Vectors, mask_of, new_version
from ragserve.index.partitions import Partition, Partitioning, one_faiss_thread, read_centroids

ScoreById = dict[int, float]
"""Scores by passage id."""
Search = Callable[[Database, Vectors, int], list[ScoreById]]
"""So many of the nearest passages to each query, with exact similarities."""
_Route = Callable[[Vectors, int], Iterable[Partition]]

_RESCORED_EXTRA = 20  # 4-bit codes misorder near ties, so this many more are rescored than are wanted.


class PartitionCache:
    """The partitions most recently searched, under a byte limit. Keyed by version, so it serves none that is stale."""

    def __init__(self, limit_bytes: int) -> None:
        self.hits = self.misses = self.size_bytes = 0
        self._limit_bytes = limit_bytes
        self._entries: OrderedDict[str, tuple[faiss.Index, int]] = OrderedDict()
        self._lock = threading.RLock()

    def __contains__(self, version: str) -> bool:
        return version in self._entries

    def get(self, version: str, load: Callable[[], tuple[faiss.Index, int]]) -> faiss.Index:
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
                self.resize(self._limit_bytes)
        return value

    def resize(self, limit_bytes: int) -> None:
        with self._lock:
            self._limit_bytes = limit_bytes
            while self._entries and self.size_bytes > limit_bytes:
                self.size_bytes -= self._entries.popitem(last=False)[1][1]

    def keep_only(self, versions: Collection[str]) -> None:
        with self._lock:
            for version in self._entries.keys() - versions:
                self.size_bytes -= self._entries.pop(version)[1]


class DenseIndex:
    """The partitions of one version of the index."""

    def __init__(self, db: Database, cache: PartitionCache, layout: Partitioning) -> None:
        self._cache, self._layout = cache, layout
        self._partitions, self._centroids = layout.partitions(db), read_centroids(db)
        cache.keep_only({partition.version for partition in self._partitions})

    def among(self, db: Database, ids: Ids | None, *, is_kept: bool) -> Search:
        """A search of these passages, or of all. A few are simply compared with each query.

        If the search `is_kept` for many questions, as many as an exact index holds get partitions of their own, which
        are made at need and share the cache.
        """
        size, sizes = self._layout.target_size, np.array([partition.size for partition in self._partitions])
        if ids is None:
            return partial(self._search, partial(self._route, sizes, 1), None)
        if is_kept and len(ids) <= self._layout.probes * size:
            own = [Partition(new_version(), members=ids[at : at + size]) for at in range(0, len(ids), size)]
            return partial(self._search, lambda vector, count: own, None)
        if len(ids) <= 8 * size:
            return partial(nearest_of, ids=ids)
        held = dict(db.run("SELECT partition, count(*) FROM members WHERE passage IN ? GROUP BY partition", ids))
        sizes = np.array([held.get(partition.id, 0) for partition in self._partitions])
        selector = faiss.IDSelectorBitmap(np.packbits(mask_of(ids, int(ids[-1])), bitorder="little"))
        # The nearest of a few passages are spread over more partitions than the nearest of all.
        return partial(self._search, partial(self._route, sizes, 8), selector)

    def _search(
        self, route: _Route, selector: faiss.IDSelector | None, db: Database, queries: Vectors, count: int
    ) -> list[ScoreById]:
        wanted, visits = count + _RESCORED_EXTRA, defaultdict[Partition, list[int]](list)
        for asker, vector in enumerate(queries):
            for partition in route(vector, wanted):
                visits[partition].append(asker)
        for partition in visits:
            if partition.version not in self._cache:
                partition.read_ahead(db)
        found: list[list[tuple[Vectors, Ids]]] = [[] for _ in queries]
        with one_faiss_thread():
            # Cached partitions come first: nothing has evicted them yet, and the others are being read meanwhile.
            for partition, askers in sorted(visits.items(), key=lambda visit: visit[0].version not in self._cache):
                index = self._cache.get(partition.version, partial(partition.load, db))
                best = index.search(queries[askers], wanted, params=selector and faiss.SearchParameters(sel=selector))
                for asker, scores, ids in zip(askers, *best, strict=True):
                    found[asker].append((scores, ids))
        results = []
        for query, parts in zip(queries, found, strict=True):
            scores, ids = map(np.concatenate, zip(*parts, strict=True))
            ids = ids[np.argsort(-scores)[:wanted]]
            results += nearest_of(db, query[None], count, np.sort(ids[ids >= 0]))  # FAISS pads its results with -1.
        return results

    def _route(self, sizes: Ids, spread: int, vector: Vectors, count: int) -> list[Partition]:
        """The nearest partitions: the usual number, or more to reach `spread` times `count` passages."""
        nearest = np.argsort(-similarities(self._centroids, vector))
        nearest = nearest[sizes[nearest] > 0]
        enough = int(np.searchsorted(np.cumsum(sizes[nearest]), spread * count)) + 1
        return [self._partitions[row] for row in nearest[: max(self._layout.probes, enough)].tolist()]


def similarities(vectors: Vectors, query: Vectors) -> Vectors:
    # Not `@`: BLAS would wake a pool of threads for this, and the cores belong to the generator.
    return np.einsum("nd,d->n", vectors, query)


def nearest_of(db: Database, queries: Vectors, count: int, ids: Ids) -> list[ScoreById]:
    """Compares each query with the stored vectors of `ids`, which are ascending and may be none."""
    vectors, results = db.vectors(ids).reshape(len(ids), queries.shape[1]), []
    for query in queries:
        scores = similarities(vectors, query)
        best = np.argsort(-scores, kind="stable")[:count]
        results.append(dict(zip(ids[best].tolist(), scores[best].tolist(), strict=True)))
    return results
