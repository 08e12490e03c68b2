"""FAISS partitions: files derived from the store, checked on every read and rebuilt when they fail the check."""

import os
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from sqlite3 import Connection

import faiss
import numpy as np

from ragserve.index.database import Ids, get_meta, new_version, read_vectors, select_ids, set_meta
from ragserve.records import Progress

PARTITIONS_FOLDER = "partitions"


@dataclass(frozen=True)
class Partitioning:
    """Partitions hold about `target_size` passages, and a question reads the `probes` nearest."""

    target_size: int = 1024
    probes: int = 48

    def is_exact(self, partitions: int) -> bool:
        """Whether every question reads every partition. They then hold the stored vectors, not 4-bit codes."""
        return partitions <= self.probes


@dataclass(frozen=True)
class Partition:
    """One that lists its own `members` is not the index's: it has no file, and is exact."""

    id: int
    size: int
    version: str
    checksum: int | None
    members: Ids | None = field(default=None, compare=False)


def list_partitions(db: Connection) -> list[Partition]:
    return [Partition(*row) for row in db.execute("SELECT id, size, version, checksum FROM partitions ORDER BY id")]


def encoded_bytes(passages: int, dimension: int, exact: bool) -> int:
    """About what a partition takes, on disk and in RAM: ids and codes, and the range of each dimension."""
    return passages * (8 + 2 * dimension) if exact else passages * (8 + dimension // 2) + 8 * dimension


@contextmanager
def faiss_threads(count: int) -> Iterator[None]:
    """Limits FAISS in this thread, and puts the limit back since torch may share the OpenMP runtime."""
    before = faiss.omp_get_max_threads()
    faiss.omp_set_num_threads(min(count, before))
    try:
        yield
    finally:
        faiss.omp_set_num_threads(before)


class PartitionFiles:
    """A file is named after its partition's version, so its content never changes under a reader."""

    def __init__(self, index_folder: Path) -> None:
        self._folder = index_folder / PARTITIONS_FOLDER

    def load(self, db: Connection, partition: Partition, exact: bool) -> tuple[faiss.Index, int]:
        """The partition and its bytes in RAM: from its file when that is sound, and otherwise from the store."""
        data = self._read(partition)
        if data is None:
            data = _encode(db, partition, exact)
            if zlib.crc32(data) == partition.checksum:
                with suppress(OSError):  # Repair is a courtesy: the folder may be read-only.
                    self._write(partition, data)
        array = np.frombuffer(data, np.uint8)  # Searched in place: copying it would take longer than the search.
        index = faiss.read_index(faiss.ZeroCopyIOReader(faiss.swig_ptr(array), len(array)))
        index.referenced_objects = [array]
        return index, len(data)

    def read_ahead(self, partition: Partition) -> None:
        """Has the kernel start reading a file, where it can."""
        if hasattr(os, "posix_fadvise"):
            with suppress(OSError), self._path(partition).open("rb", buffering=0) as file:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_WILLNEED)

    def is_sound(self, partition: Partition) -> bool:
        return self._read(partition) is not None

    def are_behind(self, db: Connection) -> bool:
        """Whether a change was committed and its run has not finished."""
        return db.execute("SELECT 1 FROM partitions WHERE checksum IS NULL").fetchone() is not None

    def strays(self, db: Connection) -> set[Path]:
        """Files of earlier versions, and those that were never finished."""
        found = {path for pattern in ("*.faiss", "*.partial") for path in self._folder.glob(pattern)}
        return found.difference(map(self._path, list_partitions(db)))

    def delete_strays(self, db: Connection) -> None:
        """For the writer only."""
        for path in self.strays(db):
            with suppress(OSError):  # Windows keeps a file that a reader has open.
                path.unlink()

    def write_all(self, db: Connection, layout: Partitioning, progress: Progress) -> int:
        """Leaves exactly one file for each partition, and returns how many it wrote. For the writer only.

        A file that nothing has touched since the last time is not read: a search tests its checksum anyway.
        """
        partitions = list_partitions(db)
        self._folder.mkdir(exist_ok=True)
        self.delete_strays(db)
        checked_ns = get_meta(db, "partitions_checked_ns", 0)
        suspects = [p for p in partitions if p.checksum is None or not 0 < self._touched_ns(p) <= checked_ns]
        unsound = [partition for partition in suspects if not self.is_sound(partition)]
        for done, partition in enumerate(unsound, start=1):
            data = _encode(db, partition, layout.is_exact(len(partitions)))
            self._write(partition, data)
            db.execute("UPDATE partitions SET checksum = ? WHERE id = ?", (zlib.crc32(data), partition.id))
            progress("Writing partitions", done, len(unsound))
        if suspects:
            set_meta(db, "partitions_checked_ns", max(map(self._touched_ns, suspects)))
        return len(unsound)

    def _touched_ns(self, partition: Partition) -> int:
        try:
            stat = self._path(partition).stat()
        except OSError:
            return 0
        return max(stat.st_mtime_ns, stat.st_ctime_ns)

    def _path(self, partition: Partition) -> Path:
        return self._folder / f"{int(partition.version, 16):016x}.faiss"

    def _read(self, partition: Partition) -> bytes | None:
        try:
            data = self._path(partition).read_bytes()
        except OSError:
            return None
        return data if zlib.crc32(data) == partition.checksum else None

    def _write(self, partition: Partition, data: bytes) -> None:
        # No fsync: what a power cut tears fails its checksum.
        partial = self._folder / f"{new_version()}.partial"
        try:
            partial.write_bytes(data)
            partial.replace(self._path(partition))
        finally:
            partial.unlink(missing_ok=True)


def _encode(db: Connection, partition: Partition, exact: bool) -> bytes:
    if (ids := partition.members) is None:
        ids = select_ids(db, "SELECT passage FROM members WHERE partition = ? ORDER BY passage", (partition.id,))
    vectors = read_vectors(db, ids)
    codes = "SQfp16" if exact or partition.members is not None else "SQ4"
    index = faiss.index_factory(vectors.shape[1], f"IDMap,{codes}", faiss.METRIC_INNER_PRODUCT)
    with faiss_threads(1):
        index.train(vectors)
        index.add_with_ids(vectors, ids)
    return faiss.serialize_index(index).tobytes()
