"""An index folder as one object. Any number of threads and processes may read it while one writes."""

import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from sqlite3 import Connection
from typing import Self

from ragserve.config import DEFAULT_EMBEDDER
from ragserve.index import database
from ragserve.index.binding import NamedEmbedder, portable_name, stored_name
from ragserve.index.database import count_passages, get_meta
from ragserve.index.embedder import Embedder, load_embedder
from ragserve.index.partitions import PartitionFiles, Partitioning, encoded_bytes, list_partitions
from ragserve.index.schema import format_of
from ragserve.index.sources import Sources, is_missing
from ragserve.paths import at_home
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
        self.folder, self.load, self.layout = folder, load, layout
        self.sources, self.files, self.readers = Sources(folder), PartitionFiles(folder), database.Readers(folder)
        self._requested_embedder = embedder
        self._embedder: NamedEmbedder | None = None
        self._loading = threading.Lock()

    @classmethod
    def open(
        cls, folder: Path, *, embedder: str | None = None, create: bool = False, progress: Progress = no_progress
    ) -> Self:
        """The embedder loads at first need, unless it is named otherwise than the index's own and must be compared."""
        folder = at_home(folder).resolve()
        embedder = embedder and portable_name(embedder)
        if create:
            database.create(folder)
        database.upgrade(folder, progress)
        index = cls(folder, embedder, lambda name: load_embedder(name, progress))
        with database.reading(folder) as db:
            if embedder and stored_name(db) not in (None, embedder):
                index.embedder(db)
        return index

    def embedder(self, db: Connection) -> NamedEmbedder:
        """The model that filled this version of the index. Any other is refused."""
        name = self._embedder_name(db)
        with self._loading:
            if self._embedder is None or self._embedder.name != name:
                self._embedder = NamedEmbedder(name, self.load(name))
            embedder = self._embedder
        return embedder.checked(db, self.folder)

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
            return get_meta(db, "version", "")

    def info(self) -> IndexInfo:
        """Describes the index, and reads all of it to verify it."""
        with database.reading(self.folder, upgraded=True) as db:
            shown, path = self.sources.shown, self.sources.path
            held = db.execute("SELECT source FROM documents WHERE source IS NOT NULL ORDER BY source")
            roots = db.execute("SELECT source FROM roots EXCEPT SELECT source FROM documents")
            refusals = db.execute("SELECT source, reason, cause FROM skipped ORDER BY source")
            return IndexInfo(
                documents=db.execute("SELECT count(source) FROM documents").fetchone()[0],
                passages=count_passages(db),
                embedder=stored_name(db) or self._embedder_name(db),
                format=format_of(db),
                partitions=len(list_partitions(db)),
                disk_bytes=_folder_bytes(self.folder),
                problems=tuple(_problems(db, self.files)),
                folders=tuple(shown(root) for (root,) in roots if not path(root).is_file()),
                missing=tuple(shown(source) for (source,) in held if is_missing(path(source))),
                skipped=tuple(Skipped(shown(source), why, False, cause) for source, why, cause in refusals),
            )

    def shape(self) -> IndexShape:
        with database.reading(self.folder) as db:
            partitions = list_partitions(db)
            dimension = len(get_meta(db, "fingerprint", b"")) // 2
        exact = self.layout.is_exact(len(partitions))
        size_bytes = sum(encoded_bytes(partition.size, dimension, exact) for partition in partitions)
        return IndexShape(len(partitions), size_bytes, min(len(partitions), self.layout.probes))

    def close(self) -> None:
        self.readers.close()
        self._embedder = None

    def _embedder_name(self, db: Connection) -> str:
        return self._requested_embedder or stored_name(db) or DEFAULT_EMBEDDER


def _folder_bytes(folder: Path) -> int:
    total = 0
    for path in folder.rglob("*"):
        with suppress(FileNotFoundError):  # A writer may have just replaced it.
            total += path.stat().st_size if path.is_file() else 0
    return total


def _problems(db: Connection, files: PartitionFiles) -> list[str]:
    """Where the parts of an index do not agree with each other."""
    faults = [row[0] for row in db.execute("PRAGMA quick_check(5)") if row[0] != "ok"]
    for fault, query in _FAULTS.items():
        if count := db.execute(f"SELECT count(*) FROM ({query})").fetchone()[0]:
            faults.append(f"{count} {fault}")
    problems = [f"{fault}; restore a copy of the index, or delete it and ingest again" for fault in faults]
    return problems + [
        f"the file of partition {partition.id} is missing or damaged; the next search or ingest rebuilds it"
        for partition in list_partitions(db)
        if partition.checksum is not None and not files.is_sound(partition)
    ]
