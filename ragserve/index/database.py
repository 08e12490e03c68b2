"""The SQLite file that holds everything an index knows: its readers and its one writer."""

import errno
import json
import os
import secrets
import sqlite3
import threading
import time
from collections import deque
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ragserve.errors import DiskFullError, KnowledgeBaseError
from ragserve.index import schema
from ragserve.index.schema import APPLICATION_ID, FORMAT, format_of
from ragserve.index.sources import Sources
from ragserve.records import Progress, no_progress
from ragserve.threads import Check, carry_on
from ragserve.units import MIB

DATABASE_FILE = "index.sqlite"
LOCK_FILE = "writer.lock"
WRITER_WAIT_S = 30.0
_IDLE_READERS = 2  # For a heavy question, and the light one that passes it.
_NO_SPACE = (errno.ENOSPC, errno.EDQUOT)

Ids = NDArray[np.int64]
Vectors = NDArray[np.float32]


class Database(sqlite3.Connection):
    """A connection to an index. It calls `check` before each statement, so that a search can be stopped anywhere."""

    sources: Sources
    check: Check = staticmethod(carry_on)
    file: tuple[int, ...]  # As much of `_file_state` as must stay the same for this connection to miss no change.
    old_version: tuple[int, str]  # What its temporary tables were made from.

    def run(self, query: str, *values: object) -> sqlite3.Cursor:
        """A path stands for its stored source, and `IN ?` takes a list or an array of any length."""
        self.check()
        return self.execute(query.replace("IN ?", "IN (SELECT value FROM json_each(?))"), [*map(self._bound, values)])

    def value(self, query: str, *values: object) -> Any:
        """The first column of the first row, or None."""
        return (self.run(query, *values).fetchone() or [None])[0]

    def column(self, query: str, *values: object) -> list[Any]:
        return [row[0] for row in self.run(query, *values)]

    def ids(self, query: str, *values: object) -> Ids:
        """The whole numbers of one column, which come several times faster as one text than as rows."""
        listed = self.value(f"WITH found (id) AS ({query}) SELECT group_concat(id) FROM found", *values)
        return np.fromstring(listed or "", np.int64, sep=",")

    def meta(self, key: str) -> Any:
        return self.value("SELECT value FROM meta WHERE key = ?", key)

    def set_meta(self, key: str, value: str | int | bytes) -> None:
        self.run("INSERT OR REPLACE INTO meta VALUES (?, ?)", key, value)

    def count_passages(self) -> int:
        """How many distinct passages can be found."""
        return int(self.value("SELECT total(size) FROM partitions"))

    def digest(self, source: str | Path) -> bytes | None:
        """That of the document with this source, if there is one."""
        return self.value("SELECT digest FROM documents WHERE source = ?", source)

    def vectors(self, ids: Ids) -> Vectors:
        """The stored vectors of `ids`, which are ascending and distinct."""
        return unpack(self.column("SELECT vector FROM vectors WHERE passage IN ? ORDER BY passage", ids))

    def commit_and_go_on(self) -> None:
        """Shows the writer's work to readers, and starts the next transaction."""
        self.commit()
        self.execute("BEGIN IMMEDIATE")

    def commit_and_shrink(self) -> None:
        """Frees the disk. A long reader, such as a backup, leaves the log for the next writer to empty."""
        self.commit()
        self.executescript("PRAGMA incremental_vacuum; PRAGMA busy_timeout = 200; PRAGMA wal_checkpoint(TRUNCATE)")

    def _bound(self, value: object) -> object:
        if isinstance(value, (list, np.ndarray)):
            return json.dumps(value if isinstance(value, list) else value.tolist())
        return self.sources.stored(value) if isinstance(value, Path) else value


def create(folder: Path) -> None:
    """Makes an empty index, unless there is one. The database gets its name only once it is whole."""
    if (folder / DATABASE_FILE).exists():
        return
    with explained(folder):
        folder.mkdir(parents=True, exist_ok=True)
    with writer_lock(folder):
        if not (folder / DATABASE_FILE).exists():
            for suffix in ("-wal", "-shm", "-journal", ".new", ".new-wal", ".new-shm", ".new-journal"):
                (folder / f"{DATABASE_FILE}{suffix}").unlink(missing_ok=True)
            with closing(sqlite3.connect(draft := folder / f"{DATABASE_FILE}.new", isolation_level=None)) as db:
                schema.create(db)
            draft.replace(folder / DATABASE_FILE)


class Readers:
    """Gives each read a connection of its own, so that a long one holds up no other. Any thread may call it.

    With `upgraded`, an index of an older format appears in today's, which costs a pass over its text for each version.
    """

    def __init__(self, folder: Path, *, upgraded: bool = True) -> None:
        self._folder, self._upgraded = folder, upgraded
        self._idle = deque[Database]()
        self._most_idle = _IDLE_READERS
        self._lock = threading.Lock()

    @contextmanager
    def snapshot(self) -> Iterator[Database]:
        """The latest committed state, which stays as it is until the block ends."""
        with explained(self._folder):
            db = self._begin()
            try:
                yield db
            finally:
                db.check = carry_on
                db.rollback()
                self._keep(db)

    def close(self) -> None:
        """A read under way closes its connection as it ends."""
        self._most_idle = 0
        self._keep()

    def _begin(self) -> Database:
        while True:
            with self._lock:
                idle = self._idle.pop() if self._idle else None
            db = idle or self._connect()
            db.execute("BEGIN")
            if db.file == _file_state(self._folder)[: len(db.file)] and db.old_version == _old_version(db):
                return db
            db.close()

    def _connect(self) -> Database:
        device, inode, *written, log_bytes = _file_state(self._folder)
        try:
            db = _open(self._folder, "mode=rw")
            db.file = (device, inode)
        except sqlite3.OperationalError as error:
            # Readers of a write-ahead log share a file, which a read-only or full disk cannot give them. With
            # nothing in the log the database alone is the whole truth, and it can be read without locks.
            if _is_busy(error) or log_bytes:
                raise
            db = _open(self._folder, "immutable=1")
            db.file = (device, inode, *written, log_bytes)
        db.execute("BEGIN")
        db.old_version = _old_version(db)
        if self._upgraded:
            schema.prepare_to_search(db)
        db.commit()
        return db

    def _keep(self, *connections: Database) -> None:
        with self._lock:
            self._idle += connections
            while len(self._idle) > self._most_idle:
                self._idle.popleft().close()


def _file_state(folder: Path) -> tuple[int, ...]:
    stat, log_bytes = existing(folder).stat(), 0
    with suppress(FileNotFoundError):
        log_bytes = (folder / f"{DATABASE_FILE}-wal").stat().st_size
    return stat.st_dev, stat.st_ino, stat.st_mtime_ns, stat.st_size, log_bytes


def _old_version(db: Database) -> tuple[int, str]:
    """The format, and if that is an older one, the version."""
    return (found := format_of(db)), db.meta("version") if found < FORMAT else ""


@contextmanager
def reading(folder: Path, *, upgraded: bool = False) -> Iterator[Database]:
    """One snapshot on a connection of its own."""
    with closing(Readers(folder, upgraded=upgraded)) as readers, readers.snapshot() as db:
        yield db


@contextmanager
def writing(folder: Path, progress: Progress = no_progress, wait: bool = True) -> Iterator[Database]:
    """One small change, under the writer's lock."""
    with writer_lock(existing(folder).parent, progress, wait), transaction(folder, progress) as db:
        yield db
        db.commit_and_shrink()


@contextmanager
def transaction(folder: Path, progress: Progress, cache_bytes: int = 8 * MIB) -> Iterator[Database]:
    """A writing connection, for whoever holds the writer's lock. What it has not committed is undone."""
    with explained(folder), closing(_open(folder, "mode=rw")) as db:
        db.execute(f"PRAGMA cache_size = -{cache_bytes // 1024}")
        db.execute("PRAGMA synchronous = FULL")  # An upload's file is put in place on the strength of a commit.
        db.execute("BEGIN IMMEDIATE")
        if format_of(db) < FORMAT:
            progress("Upgrading the index", 0, 1)
            schema.upgrade(db, in_place=True)
            db.commit_and_go_on()
            progress("Upgrading the index", 1, 1)
        yield db


def new_version() -> str:
    """Random, so that a version names one content even across copies of an index that went separate ways."""
    return secrets.token_hex(8)


def mask_of(ids: Ids, last: int) -> NDArray[np.bool_]:
    mask = np.zeros(last + 1, bool)
    mask[ids] = True
    return mask


def pack(vector: Vectors) -> bytes:
    return vector.astype("<f2").tobytes()


def unpack(blobs: list[bytes]) -> Vectors:
    return np.frombuffer(b"".join(blobs), "<f2").astype(np.float32).reshape(len(blobs), -1 if blobs else 0)


@contextmanager
def explained(folder: Path) -> Iterator[None]:
    """Turns failures of the disk and of SQLite into errors that name the cure."""
    try:
        yield
    except (sqlite3.ProgrammingError, sqlite3.IntegrityError):
        raise
    except (sqlite3.Error, OSError) as error:
        if getattr(error, "sqlite_errorname", "").startswith(("SQLITE_CORRUPT", "SQLITE_NOTADB")):
            raise KnowledgeBaseError(
                f"the index in {folder} is damaged ({error}); restore a copy, or delete the folder and ingest again"
            ) from error
        if "no such module: fts5" in str(error):
            raise KnowledgeBaseError(
                f"this Python's SQLite ({sqlite3.sqlite_version}) was built without FTS5, which the index needs; "
                "use a Python from python.org, conda-forge or uv"
            ) from error
        is_full = getattr(error, "sqlite_errorname", "") == "SQLITE_FULL" or getattr(error, "errno", 0) in _NO_SPACE
        raise (DiskFullError if is_full else KnowledgeBaseError)(
            f"cannot use the index in {folder} ({getattr(error, 'strerror', None) or error}); "
            "check that it is a folder that you may write to and that its disk has free space, then try again"
        ) from error


def existing(folder: Path) -> Path:
    if not os.path.isfile(folder / DATABASE_FILE):  # noqa: PTH113 (Path.is_file raises in a folder that is off limits)
        raise KnowledgeBaseError(f"there is no index in {folder}; run `ragserve ingest PATH`, or give another --index")
    return folder / DATABASE_FILE


def _open(folder: Path, options: str) -> Database:
    uri = f"{(folder / DATABASE_FILE).as_uri()}?{options}"
    db = sqlite3.connect(uri, uri=True, isolation_level=None, check_same_thread=False, factory=Database)
    db.sources = Sources(folder)
    try:
        if db.execute("PRAGMA application_id").fetchone()[0] != APPLICATION_ID:
            raise KnowledgeBaseError(f"{folder / DATABASE_FILE} is not a ragserve index; give another --index")
        if (found := format_of(db)) > FORMAT:
            raise KnowledgeBaseError(
                f"the index in {folder} has format {found}, newer than the format {FORMAT} that this ragserve reads; "
                "upgrade ragserve, or ingest into a new folder"
            )
    except Exception:
        db.close()
        raise
    return db


def _is_busy(error: sqlite3.Error) -> bool:
    return error.sqlite_errorname.startswith("SQLITE_BUSY")


@contextmanager
def writer_lock(folder: Path, progress: Progress = no_progress, wait: bool = True) -> Iterator[None]:
    """An exclusive lock on an empty database: it works on every platform, and dies with its process."""
    deadline = time.monotonic() + (WRITER_WAIT_S if wait else 0)
    with explained(folder), closing(sqlite3.connect(folder / LOCK_FILE, timeout=0.2, check_same_thread=False)) as lock:
        while True:
            try:
                lock.executescript("PRAGMA journal_mode = OFF; BEGIN EXCLUSIVE")
                break
            except sqlite3.OperationalError as error:
                if not _is_busy(error):
                    raise
            if time.monotonic() > deadline:
                raise KnowledgeBaseError(f"another ingest or remove is writing to {folder}; try again when it ends")
            progress("Waiting for another writer", 0, 0)
        yield
