"""Partitions of the vectors: which holds each passage, and their FAISS files.

The writer clusters before every commit, so a reader never meets an oversize partition. The files are derived from the
database, checked on every read, and rebuilt when they fail the check.
"""

import os
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import faiss
import numpy as np

from ragserve.index.database import Database, Ids, Vectors, new_version, pack, unpack
from ragserve.records import IndexShape, Progress

UNASSIGNED = 0
"""The partition of a passage that has just been published. None is left at a commit."""

_FOLDER = "partitions"
_LARGEST, _SMALLEST = 2.0, 0.125  # As multiples of the target size.
_NEWCOMERS_AT_REST, _NEWCOMERS_MEANWHILE = 0.1, 0.5
_SAMPLES_PER_CENTROID = 64
_ITERATIONS = 10
_CHUNK = 1024
_SHUFFLED = "passage * 2654435761 % 4294967296"  # Fibonacci hashing, which spreads any run of ids evenly.


@dataclass(frozen=True, eq=False)
class Partition:
    """Its file is named after its version, so the content never changes under a reader.

    If it `is_exact`, it holds the stored vectors, and otherwise 4-bit codes. One that lists its own `members` is not
    the index's, and has no file.
    """

    version: str
    is_exact: bool = True
    id: int = 0
    size: int = 0
    checksum: int | None = None
    members: Ids | None = None

    def load(self, db: Database) -> tuple[faiss.Index, int]:
        """The partition and its bytes in RAM: from its file when that is sound, and otherwise from the database."""
        if (data := self.read(db)) is None:
            data = self.encode(db)
            if zlib.crc32(data) == self.checksum:
                with suppress(OSError):  # Repair is a courtesy: the folder may be read-only.
                    self.write(db, data)
        array = np.frombuffer(data, np.uint8)  # Searched in place: copying it would take longer than the search.
        index = faiss.read_index(faiss.ZeroCopyIOReader(faiss.swig_ptr(array), len(array)))
        index.referenced_objects = [array]
        return index, len(data)

    def path(self, db: Database) -> Path:
        return db.sources.folder / _FOLDER / f"{int(self.version, 16):016x}.faiss"

    def read(self, db: Database) -> bytes | None:
        """Its file, if that is sound."""
        with suppress(OSError):
            if zlib.crc32(data := self.path(db).read_bytes()) == self.checksum:
                return data
        return None

    def read_ahead(self, db: Database) -> None:
        """Has the kernel start reading its file, where it can."""
        if hasattr(os, "posix_fadvise"):
            with suppress(OSError), self.path(db).open("rb", buffering=0) as file:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_WILLNEED)

    def write(self, db: Database, data: bytes) -> None:
        # No fsync: what a power cut tears fails its checksum.
        partial = self.path(db).with_name(f"{new_version()}.partial")
        try:
            partial.write_bytes(data)
            partial.replace(self.path(db))
        finally:
            partial.unlink(missing_ok=True)

    def touched_ns(self, db: Database) -> int:
        with suppress(OSError):
            return max((stat := self.path(db).stat()).st_mtime_ns, stat.st_ctime_ns)
        return 0

    def encode(self, db: Database) -> bytes:
        if (ids := self.members) is None:
            ids = db.ids("SELECT passage FROM members WHERE partition = ? ORDER BY passage", self.id)
        vectors, codes = db.vectors(ids), "SQfp16" if self.is_exact else "SQ4"
        index = faiss.index_factory(vectors.shape[1], f"IDMap,{codes}", faiss.METRIC_INNER_PRODUCT)
        with one_faiss_thread():
            index.train(vectors)
            index.add_with_ids(vectors, ids)
        return faiss.serialize_index(index).tobytes()


@dataclass(frozen=True)
class Partitioning:
    """Partitions hold about `target_size` passages, and a question reads the `probes` nearest.

    They are exact while there are so few that every question reads them all.
    """

    target_size: int = 1024
    probes: int = 48

    def partitions(self, db: Database) -> list[Partition]:
        rows = db.run("SELECT version, id, size, checksum FROM partitions ORDER BY id").fetchall()
        return [Partition(version, len(rows) <= self.probes, *rest) for version, *rest in rows]

    def shape(self, db: Database) -> IndexShape:
        """A partition takes about as much in RAM as on disk: ids and codes, and the range of each dimension."""
        count, dimension = len(self.partitions(db)), len(db.meta("fingerprint") or b"") // 2
        code_bytes, range_bytes = (2 * dimension, 0) if count <= self.probes else (dimension // 2, 8 * dimension)
        return IndexShape(count, db.count_passages() * (8 + code_bytes) + count * range_bytes, min(count, self.probes))

    def write_files(self, db: Database, progress: Progress) -> int:
        """Leaves exactly one file for each partition, and returns how many it wrote. For the writer only.

        A file that nothing has touched since the last time is not read: a search tests its checksum anyway.
        """
        (db.sources.folder / _FOLDER).mkdir(exist_ok=True)
        delete_strays(db)
        checked_ns = db.meta("partitions_checked_ns") or 0
        suspects = [p for p in self.partitions(db) if p.checksum is None or not 0 < p.touched_ns(db) <= checked_ns]
        unsound = [partition for partition in suspects if partition.read(db) is None]
        for done, partition in enumerate(unsound, start=1):
            partition.write(db, data := partition.encode(db))
            db.run("UPDATE partitions SET checksum = ? WHERE id = ?", zlib.crc32(data), partition.id)
            progress("Writing partitions", done, len(unsound))
        if suspects:
            db.set_meta("partitions_checked_ns", max(partition.touched_ns(db) for partition in suspects))
        return len(unsound)


def strays(db: Database) -> set[Path]:
    """Files of earlier versions, and those that were never finished."""
    found = {path for pattern in ("*.faiss", "*.partial") for path in (db.sources.folder / _FOLDER).glob(pattern)}
    return found - {Partition(version).path(db) for version in db.column("SELECT version FROM partitions")}


def delete_strays(db: Database) -> None:
    """For the writer only."""
    for path in strays(db):
        with suppress(OSError):  # Windows keeps a file that a reader has open.
            path.unlink()


def read_centroids(db: Database) -> Vectors:
    return unpack(db.column("SELECT centroid FROM partitions ORDER BY id"))


@contextmanager
def one_faiss_thread() -> Iterator[None]:
    """Limits FAISS in this thread, and puts the limit back since torch may share the OpenMP runtime."""
    before = faiss.omp_get_max_threads()
    faiss.omp_set_num_threads(1)
    try:
        yield
    finally:
        faiss.omp_set_num_threads(before)


class Clustering:
    """Keeps partitions near their target size as the corpus changes, inside the writer's transaction."""

    def __init__(self, db: Database, layout: Partitioning, progress: Progress) -> None:
        self._db, self._layout, self._progress = db, layout, progress
        db.create_function("new_version", 0, new_version)

    def recount(self, partitions: list[int]) -> None:
        """For partitions that have gained or lost passages, which makes their files and cached copies obsolete."""
        update = """UPDATE partitions SET size = (SELECT count(*) FROM members WHERE partition = id),
                    version = new_version(), checksum = NULL WHERE id IN ?"""
        self._db.run(update, partitions)

    def has_drifted(self, is_last: bool) -> bool:
        """Whether the whole index is due to be clustered afresh. `is_last` says that no more are coming in this run.

        Passages on a new subject scatter over the old partitions, where questions miss them. Starting afresh when
        they reach a share of the index bounds that drift, at a cost in proportion to what was added.
        """
        db, arriving = self._db, self._count([UNASSIGNED])
        total, newcomers = db.count_passages() + arriving, (db.meta("newcomers") or 0) + arriving
        share = _NEWCOMERS_AT_REST if is_last else _NEWCOMERS_MEANWHILE
        return total > 0 and (newcomers >= total * share or total <= (db.meta("clustered_passages") or 0) / 2)

    def rebalance(self, afresh: bool) -> None:
        """Unless it starts afresh, it touches only the partitions that have changed."""
        db, target, probes = self._db, self._layout.target_size, self._layout.probes
        before, arriving = self._partitions(), self._count([UNASSIGNED])
        if afresh or not before or not db.count_passages() + arriving:
            self._recluster([UNASSIGNED, *before])
            db.set_meta("clustered_passages", db.count_passages())
            db.set_meta("newcomers", 0)
        else:
            self._assign([UNASSIGNED], before, read_centroids(db))
            db.set_meta("newcomers", (db.meta("newcomers") or 0) + arriving)
        while oversize := self._partitions(f"size > {target * _LARGEST}"):
            self._recluster(oversize[:1])
        # The largest always stays, to receive the others.
        if undersize := self._partitions(f"size < min({target * _SMALLEST}, (SELECT max(size) FROM partitions))"):
            db.run("DELETE FROM partitions WHERE id IN ?", undersize)
            self._assign(undersize, self._partitions(), read_centroids(db))
        if (len(before) <= probes) != (len(after := self._partitions()) <= probes):  # All files need other codes.
            self.recount(after)

    def _recluster(self, old: list[int]) -> None:
        """Replaces partitions with as many new ones as their passages need."""
        db, target = self._db, self._layout.target_size
        if size := self._count(old):
            centroids = self._train(old, max(1, round(size / target)))
            self._assign(old, [self._add(pack(centroid)) for centroid in centroids], centroids)
        db.run("DELETE FROM partitions WHERE id IN ? OR size = 0", old)
        # Passages with one and the same vector defeat k-means. Giving half of them to a twin ends the splitting.
        if size > target * _LARGEST and (stuck := self._partitions(f"size = {size}")):
            twin = self._add(db.value("SELECT centroid FROM partitions WHERE id = ?", stuck[-1]))
            half = "SELECT passage FROM members WHERE partition = ? LIMIT ?"
            db.run(f"UPDATE members SET partition = ? WHERE passage IN ({half})", twin, stuck[-1], size // 2)
            self.recount([stuck[-1], twin])

    def _train(self, old: list[int], count: int) -> Vectors:
        """Spherical k-means. Its sample is read from the store in every round, so memory holds only the centroids."""
        query = f"SELECT passage FROM members WHERE partition IN ? ORDER BY {_SHUFFLED} LIMIT ?"
        sample = np.sort(self._db.ids(query, old, count * _SAMPLES_PER_CENTROID))
        centroids = self._db.vectors(np.sort(np.random.default_rng(0).choice(sample, count, replace=False)))
        for _ in range(_ITERATIONS):
            sums = np.zeros_like(centroids)
            for start in range(0, len(sample), _CHUNK):
                vectors = self._db.vectors(sample[start : start + _CHUNK])
                for row, vector in zip(_nearest(vectors, centroids), vectors, strict=True):
                    sums[row] += vector
            lengths = np.linalg.norm(sums, axis=1, keepdims=True)
            np.divide(sums, lengths, out=centroids, where=lengths > 0)
        return centroids

    def _assign(self, old: list[int], new: list[int], centroids: Vectors) -> None:
        """Moves every member of `old` to the `new` partition with the nearest centroid."""
        # Walking the table reads the vectors in file order; for a few partitions the index is the shorter way.
        column = "+partition" if len(old) > 16 else "partition"
        query = f"SELECT passage FROM members WHERE {column} IN ? AND passage > ? ORDER BY passage LIMIT {_CHUNK}"
        total, done, last, grown = self._count(old), 0, 0, set[int]()
        while len(ids := self._db.ids(query, old, last)):
            homes = [new[row] for row in _nearest(self._db.vectors(ids), centroids)]
            moves = zip(homes, ids.tolist(), strict=True)
            self._db.executemany("UPDATE members SET partition = ? WHERE passage = ?", moves)
            grown.update(homes)
            done, last = done + len(ids), int(ids[-1])
            if total > 64 * _CHUNK:
                self._progress("Clustering passages", done, total)
        self.recount(list(grown))

    def _add(self, centroid: bytes) -> int:
        insert = "INSERT INTO partitions (centroid, size, version) VALUES (?, 0, new_version())"
        return self._db.run(insert, centroid).lastrowid or 0

    def _count(self, partitions: list[int]) -> int:
        return self._db.value("SELECT count(*) FROM members WHERE partition IN ?", partitions)

    def _partitions(self, condition: str = "true") -> list[int]:
        return self._db.column(f"SELECT id FROM partitions WHERE {condition} ORDER BY id")


def _nearest(vectors: Vectors, centroids: Vectors) -> list[int]:
    """The row of each vector's nearest centroid."""
    return (vectors @ centroids.T).argmax(axis=1).tolist()
