"""An index folder as one object. Any number of threads and processes may read it while one writes."""

import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Self

from ragserve.config import DEFAULT_EMBEDDER
from ragserve.index import database
from ragserve.index.database import Database
from ragserve.index.embedder import Embedder, NamedEmbedder, load_embedder, portable_name
from ragserve.index.partitions import Partition, Partitioning
from ragserve.index.schema import format_of
from ragserve.index.sources import is_missing
from ragserve.records import IndexInfo, IndexShape, Progress, Skipped, no_progress

DEFAULT_LAYOUT = Partitioning()
_PUBLISHED = "SELECT passage FROM occurrences JOIN documents ON documents.id = document WHERE source IS NOT NULL"
_SEARCHABLE = "SELECT passage FROM members WHERE partition IS NOT NULL"
_FAULTS = {
    "documents lack some of their passages": """
        SELECT id FROM documents WHERE passages != (SELECT count(*) FROM occurrences WHERE document = documents.id)""",
    "passages are missing from the partitions": f"{_PUBLISHED} EXCEPT {_SEARCHABLE}",
    "passages in the partitions belong to no document": f"{_SEARCHABLE} EXCEPT {_PUBLISHED}",
    "passages lack their text or their vector": """
        SELECT passage FROM members
        WHERE passage NOT IN (SELECT id FROM passages) OR passage NOT IN (SELECT passage FROM vectors)""",
    "passages are missing from the keyword index": f"{_SEARCHABLE} EXCEPT SELECT rowid FROM keywords",
    "passages in the keyword index belong to no document": f"SELECT rowid FROM keywords EXCEPT {_SEARCHABLE}",
    "documents are missing from the index of names": """
        SELECT id FROM documents WHERE source IS NOT NULL EXCEPT SELECT rowid FROM names""",
    "partitions do not have their recorded size": """
        SELECT partition, count(*) FROM members WHERE partition IS NOT NULL GROUP BY partition
        EXCEPT SELECT id, size FROM partitions""",
}


class Index:
    """`embedder` is the name that was asked for, if any, and `load` loads a model by its name."""

    def __init__(
        self, folder: Path, embedder: str | None, load: Callable[[str], Embedder], layout: Partitioning = DEFAULT_LAYOUT
    ) -> None:
        self.folder, self.load, self.layout, self.readers = folder, load, layout, database.Readers(folder)
        self._requested_embedder = embedder
        self._embedder: NamedEmbedder | None = None
        self._loading = threading.Lock()

    @classmethod
    def open(
        cls, folder: Path, *, embedder: str | None = None, create: bool = False, progress: Progress = no_progress
    ) -> Self:
        """The embedder loads at first need, unless it is named otherwise than the index's own and must be compared."""
        folder = folder.resolve()
        embedder = embedder and portable_name(embedder)
        if create:
            database.create(folder)
        index = cls(folder, embedder, lambda name: load_embedder(name, progress))
        with database.reading(folder) as db:
            if embedder and db.meta("embedder") not in (None, embedder):
                index.embedder(db)
        return index

    def embedder(self, db: Database) -> NamedEmbedder:
        """The model that filled this version of the index. Any other is refused."""
        name = self._embedder_name(db)
        with self._loading:
            if self._embedder is None or self._embedder.name != name:
                self._embedder = NamedEmbedder(name, self.load(name))
            embedder = self._embedder
        return embedder.checked(db)

    def warm_up(self) -> Embedder:
        """Loads the embedder and runs it once."""
        with database.reading(self.folder) as db:
            return self.embedder(db).model

    def adopt(self, embedder: NamedEmbedder) -> None:
        """For the model that the index has just been changed to."""
        self._requested_embedder, self._embedder = None, embedder

    def version(self) -> str:
        """Changes whenever a document does."""
        with self.readers.snapshot() as db:
            return db.meta("version") or ""

    def info(self) -> IndexInfo:
        """Describes the index, and reads all of it to verify it."""
        with database.reading(self.folder, upgraded=True) as db:
            shown, path, partitions = db.sources.shown, db.sources.path, self.layout.partitions(db)
            held = db.run("SELECT source FROM documents WHERE source IS NOT NULL ORDER BY source")
            roots = db.run("SELECT source FROM roots EXCEPT SELECT source FROM documents")
            refusals = db.run("SELECT source, reason, cause FROM skipped ORDER BY source")
            return IndexInfo(
                documents=db.value("SELECT count(source) FROM documents"),
                passages=db.count_passages(),
                embedder=db.meta("embedder") or self._embedder_name(db),
                format=format_of(db),
                partitions=len(partitions),
                disk_bytes=_folder_bytes(self.folder),
                problems=tuple(_problems(db, partitions)),
                folders=tuple(shown(root) for (root,) in roots if not path(root).is_file()),
                missing=tuple(shown(source) for (source,) in held if is_missing(path(source))),
                skipped=tuple(Skipped(shown(source), why, False, cause) for source, why, cause in refusals),
            )

    def shape(self) -> IndexShape:
        with database.reading(self.folder) as db:
            return self.layout.shape(db)

    def close(self) -> None:
        self.readers.close()
        self._embedder = None

    def _embedder_name(self, db: Database) -> str:
        return self._requested_embedder or db.meta("embedder") or DEFAULT_EMBEDDER


def _folder_bytes(folder: Path) -> int:
    total = 0
    for path in folder.rglob("*"):
        with suppress(FileNotFoundError):  # A writer may have just replaced it.
            total += path.stat().st_size if path.is_file() else 0
    return total


def _problems(db: Database, partitions: list[Partition]) -> list[str]:
    """Where the parts of an index do not agree with each other."""
    faults = [fault for fault in db.column("PRAGMA quick_check(5)") if fault != "ok"]
    for fault, query in _FAULTS.items():
        if count := db.value(f"SELECT count(*) FROM ({query})"):
            faults.append(f"{count} {fault}")
    problems = [f"{fault}; restore a copy of the index, or delete it and ingest again" for fault in faults]
    return problems + [
        f"the file of partition {partition.id} is missing or damaged; the next search or ingest rebuilds it"
        for partition in partitions
        if partition.checksum is not None and partition.read(db) is None
    ]
