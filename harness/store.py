"""An index that can be changed and searched without a pipeline, and so with any embedder."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self

from ragserve.index.embedder import Embedder, load_embedder
from ragserve.index.folder import DEFAULT_LAYOUT, Index
from ragserve.index.partitions import Partitioning
from ragserve.index.writer import Writer
from ragserve.ingest import Editor
from ragserve.memory.keeper import RamKeeper
from ragserve.memory.shares import shares_for
from ragserve.records import EVERYTHING, DocumentInfo, Query, Source, no_progress
from ragserve.retrieval import KnowledgeBase
from ragserve.units import GIB, MIB

DEFAULT_BYTES = 256 * MIB


class Store(KnowledgeBase):
    """It has the memory of a pipeline on a roomy machine."""

    def __init__(
        self,
        folder: Path,
        embedder: str | None,
        load: Callable[[str], Embedder],
        cache_bytes: int = DEFAULT_BYTES,
        layout: Partitioning = DEFAULT_LAYOUT,
    ) -> None:
        super().__init__(Index(folder, embedder, load, layout), cache_bytes)
        self.editor = Editor(self.index, RamKeeper(shares_for() | {"ingest": DEFAULT_BYTES, "readers": GIB}))
        self.ingest, self.remove, self.info = self.editor.ingest, self.editor.remove, self.index.info
        self.close = self.index.close

    @classmethod
    def open(cls, folder: Path, embedder: str | None = None, **options: Any) -> Self:
        """As a pipeline opens it."""
        index = Index.open(folder, embedder=embedder, **options)
        index.close()
        store = cls(index.folder, embedder, lambda name: load_embedder(name, no_progress))
        store.editor.recover()
        return store

    def search(self, queries: Sequence[Query]) -> list[list[Source]]:
        """The whole index's best passages for each query. A hybrid query with nothing relevant gets none."""
        with self.view(EVERYTHING) as view:
            return [found.sources if found.is_related else [] for found in view.find(queries)]

    def documents(self) -> list[DocumentInfo]:
        with self.view(EVERYTHING) as view:
            return view.listing()

    @contextmanager
    def writing(self) -> Iterator[Writer]:
        """For passages that come from no file."""
        with self.editor.queue.turn() as turn:
            yield turn.writer
            turn.writer.publish(is_last=True)
