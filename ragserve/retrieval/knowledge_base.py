"""Hands out views of an index, and keeps what they need ready between questions. Any thread may call it."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache

import faiss

from ragserve.index.database import get_meta
from ragserve.index.folder import Index
from ragserve.records import EVERYTHING, Query, Scope, Source
from ragserve.retrieval.dense import DenseIndex, PartitionCache
from ragserve.retrieval.fence import Fence
from ragserve.retrieval.search import Searcher
from ragserve.retrieval.view import IndexView
from ragserve.threads import Check, carry_on
from ragserve.units import MIB

_READY_SCOPES = 32


class KnowledgeBase:
    def __init__(self, index: Index, cache_bytes: int = 256 * MIB) -> None:
        self.index = index
        self.cache: PartitionCache[faiss.Index] = PartitionCache(cache_bytes)
        self._dense: tuple[str, DenseIndex] | None = None
        self._searches: dict[Scope, Searcher] = {}  # For that version, the most recently used last.
        self._preparing = threading.Lock()

    @contextmanager
    def view(self, scope: Scope, check: Check = carry_on) -> Iterator[IndexView]:
        """One version of what `scope` holds, for as many reads as a question takes."""
        index = self.index
        with index.readers.snapshot() as db:
            version = get_meta(db, "version", "")
            with self._preparing:
                if self._dense is None or self._dense[0] != version:
                    self._dense = (version, DenseIndex(db, index.files, self.cache, index.layout))
                    self._searches.clear()
                search = self._searches.pop(scope, None)
                search = search or Searcher(db, self._dense[1], Fence(db, index.sources, scope))
                self._searches = dict([*self._searches.items(), (scope, search)][-_READY_SCOPES:])
            db.check = check  # Only now, since a check may wait.
            yield IndexView(db, search, cache(lambda: index.embedder(db)))

    def search(self, queries: Sequence[Query]) -> list[list[Source]]:
        """The whole index's best passages for each query. A hybrid query with nothing relevant gets none."""
        with self.view(EVERYTHING) as view:
            return [found.sources if found.is_related else [] for found in view.find(queries)]
