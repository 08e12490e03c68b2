"""Decides which partition holds each passage, and keeps partitions near their target size as the corpus changes.

It runs inside the writer's transaction, before every commit, so a reader never meets an oversize partition.
"""

from collections.abc import Iterator
from sqlite3 import Connection

import numpy as np

from ragserve.index.database import (
    Ids,
    Vectors,
    as_json,
    count_passages,
    get_meta,
    new_version,
    pack,
    read_vectors,
    select_ids,
    set_meta,
    unpack,
)
from ragserve.index.partitions import Partitioning
from ragserve.records import Progress

UNASSIGNED = 0
"""The partition of a passage that has just been published. None is left at a commit."""

_LARGEST = 2.0  # As multiples of the target size.
_SMALLEST = 0.125
_NEWCOMERS_AT_REST = 0.1
_NEWCOMERS_MEANWHILE = 0.5
_SAMPLES_PER_CENTROID = 64
_ITERATIONS = 10
_CHUNK = 1024
_MEMBERS = "FROM members WHERE partition IN (SELECT value FROM json_each(?))"
_SHUFFLED = "passage * 2654435761 % 4294967296"  # Fibonacci hashing, which spreads any run of ids evenly.


def read_centroids(db: Connection) -> tuple[Ids, Vectors]:
    rows = db.execute("SELECT id, centroid FROM partitions ORDER BY id").fetchall()
    return np.array([row[0] for row in rows], np.int64), unpack([row[1] for row in rows])


def _nearest(vectors: Vectors, centroids: Vectors) -> Ids:
    """The row of each vector's nearest centroid."""
    return (vectors @ centroids.T).argmax(axis=1)


class Clustering:
    def __init__(self, db: Connection, layout: Partitioning, progress: Progress) -> None:
        self._db = db
        self._layout = layout
        self._progress = progress

    def note_change(self, partition_id: int, passages: int) -> None:
        """Records that a partition gained or lost passages, which makes its file and cached copies obsolete."""
        self._db.execute(
            "UPDATE partitions SET size = size + ?, version = ?, checksum = NULL WHERE id = ?",
            (passages, new_version(), partition_id),
        )

    def has_drifted(self, is_last: bool = True, arriving: int = 0) -> bool:
        """Whether the whole index is due to be clustered afresh. `is_last` says that no more are coming in this run.

        Passages on a new subject scatter over the old partitions, where questions miss them. Starting afresh when
        they reach a share of the index bounds that drift, at a cost in proportion to what was added.
        """
        total, newcomers = count_passages(self._db) + arriving, get_meta(self._db, "newcomers", 0) + arriving
        share = _NEWCOMERS_AT_REST if is_last else _NEWCOMERS_MEANWHILE
        return total > 0 and (newcomers >= total * share or total <= get_meta(self._db, "clustered_passages", 0) / 2)

    def rebalance(self, is_last: bool, is_awaited: bool) -> None:
        """A change that a client is waiting for touches only its own partitions, and leaves drift to an ingest."""
        db, target = self._db, self._layout.target_size
        before = self._partitions()
        arriving = self._count([UNASSIGNED])
        total, newcomers = count_passages(db) + arriving, get_meta(db, "newcomers", 0) + arriving
        if not before or not total or (not is_awaited and self.has_drifted(is_last, arriving)):
            self._recluster([UNASSIGNED, *before])
            set_meta(db, "clustered_passages", total)
            newcomers = 0
        else:
            self._assign([UNASSIGNED], *read_centroids(db))
        set_meta(db, "newcomers", newcomers)
        while oversize := self._partitions(f"size > {target * _LARGEST}"):
            self._recluster(oversize[:1])
        # The largest always stays, to receive the others.
        if undersize := self._partitions(f"size < min({target * _SMALLEST}, (SELECT max(size) FROM partitions))"):
            self._drop(undersize)
            self._assign(undersize, *read_centroids(db))
        after = self._partitions()
        if self._layout.is_exact(len(before)) != self._layout.is_exact(len(after)):
            for partition_id in after:
                self.note_change(partition_id, 0)

    def start_afresh(self) -> None:
        """Forgets every partition, for vectors that are all new. `rebalance` must follow."""
        self._db.execute(f"UPDATE members SET partition = {UNASSIGNED} WHERE partition IS NOT NULL")
        self._db.execute("DELETE FROM partitions")

    def _recluster(self, old: list[int]) -> None:
        """Replaces partitions with as many new ones as their passages need."""
        size = self._count(old)
        if size:
            centroids = self._train(old, max(1, round(size / self._layout.target_size)))
            insert = "INSERT INTO partitions (centroid, size, version) VALUES (?, 0, ?)"
            new = [self._db.execute(insert, (pack(centroid), new_version())).lastrowid for centroid in centroids]
            self._assign(old, np.array(new, np.int64), centroids)
        self._drop(old + self._partitions("size = 0"))
        # Passages with one and the same vector defeat k-means. Dealing them out ends the splitting.
        if size > self._layout.target_size * _LARGEST and (stuck := self._partitions(f"size = {size}")[-1:]):
            self._halve(stuck[0])

    def _halve(self, partition_id: int) -> None:
        twin = self._db.execute(
            "INSERT INTO partitions (centroid, size, version) SELECT centroid, 0, ? FROM partitions WHERE id = ?",
            (new_version(), partition_id),
        ).lastrowid
        moved = self._db.execute(
            """UPDATE members SET partition = ?1 WHERE passage IN (
                   SELECT passage FROM members WHERE partition = ?2
                   LIMIT (SELECT size / 2 FROM partitions WHERE id = ?2))""",
            (twin, partition_id),
        ).rowcount
        self.note_change(partition_id, -moved)
        self.note_change(twin or 0, moved)

    def _train(self, old: list[int], count: int) -> Vectors:
        """Spherical k-means. Its sample is read from the store in every round, so memory holds only the centroids."""
        query = f"SELECT passage {_MEMBERS} ORDER BY {_SHUFFLED} LIMIT ?"
        sample = np.sort(select_ids(self._db, query, (as_json(old), count * _SAMPLES_PER_CENTROID)))
        centroids = read_vectors(self._db, np.sort(np.random.default_rng(0).choice(sample, count, replace=False)))
        for _ in range(_ITERATIONS):
            sums = np.zeros_like(centroids)
            for start in range(0, len(sample), _CHUNK):
                vectors = read_vectors(self._db, sample[start : start + _CHUNK])
                for row, vector in zip(_nearest(vectors, centroids).tolist(), vectors, strict=True):
                    sums[row] += vector
            lengths = np.linalg.norm(sums, axis=1, keepdims=True)
            np.divide(sums, lengths, out=centroids, where=lengths > 0)
        return centroids

    def _assign(self, old: list[int], partition_ids: Ids, centroids: Vectors) -> None:
        """Moves every member of `old` to the partition with the nearest of these centroids."""
        gained = np.zeros(len(partition_ids), np.int64)
        total = self._count(old)
        for ids in self._members(old):
            nearest = _nearest(read_vectors(self._db, ids), centroids)
            moves = zip(partition_ids[nearest].tolist(), ids.tolist(), strict=True)
            self._db.executemany("UPDATE members SET partition = ? WHERE passage = ?", moves)
            gained += np.bincount(nearest, minlength=len(gained))
            if total > 64 * _CHUNK:
                self._progress("Clustering passages", int(gained.sum()), total)
        for row in np.flatnonzero(gained):
            self.note_change(int(partition_ids[row]), int(gained[row]))

    def _members(self, partition_ids: list[int]) -> Iterator[Ids]:
        """Their passages in ascending chunks. The caller may move each chunk elsewhere."""
        # Walking the table reads the vectors in file order; for a few partitions the index is the shorter way.
        column = "+partition" if len(partition_ids) > 16 else "partition"
        query = f"""SELECT passage FROM members WHERE {column} IN (SELECT value FROM json_each(?)) AND passage > ?
                    ORDER BY passage LIMIT {_CHUNK}"""
        listed, last = as_json(partition_ids), 0
        while len(ids := select_ids(self._db, query, (listed, last))):
            yield ids
            last = int(ids[-1])

    def _count(self, partition_ids: list[int]) -> int:
        return self._db.execute(f"SELECT count(*) {_MEMBERS}", (as_json(partition_ids),)).fetchone()[0]

    def _partitions(self, condition: str = "true") -> list[int]:
        return select_ids(self._db, f"SELECT id FROM partitions WHERE {condition} ORDER BY id").tolist()

    def _drop(self, partition_ids: list[int]) -> None:
        self._db.executemany("DELETE FROM partitions WHERE id = ?", zip(partition_ids))
