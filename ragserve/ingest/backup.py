"""Copies an index as of one moment, with its uploads. It takes no lock, so serving and ingesting go on."""

import logging
import shutil
import sqlite3
from collections.abc import Iterator
from contextlib import closing, suppress
from pathlib import Path
from sqlite3 import Connection

from ragserve.errors import KnowledgeBaseError, UsageError
from ragserve.index import database
from ragserve.index.partitions import PartitionFiles, Partitioning
from ragserve.index.sources import UPLOADS_FOLDER, Sources, digest_of
from ragserve.ingest.uploads import stages
from ragserve.records import Progress
from ragserve.units import MIB

log = logging.getLogger(__name__)

_TASK = "Copying the index"
_ROUNDS = 20
_PAGES_A_STEP = 4096
_CACHE_BYTES = 8 * MIB


def back_up(folder: Path, destination: Path, layout: Partitioning, progress: Progress) -> None:
    """The copy gets its name only once it is whole, and is an index like any other."""
    if destination.is_relative_to(folder):
        raise UsageError(f"{destination} is inside the index; give a folder somewhere else")
    if destination.exists() and not (destination.is_dir() and not any(destination.iterdir())):
        raise UsageError(f"{destination} already exists; give a new or empty folder, such as one named after the day")
    draft = destination.with_name(f".{destination.name}.partial")
    with database.explained(destination):
        _clear_drafts(draft)
        draft.mkdir(parents=True)
        try:
            with database.writer_lock(draft):
                _copy(folder, draft, progress)
                with database.transaction(draft, _CACHE_BYTES, progress) as db:
                    PartitionFiles(draft).write_all(db, layout, progress)
                    database.shrink(db)
            with suppress(FileNotFoundError):
                destination.rmdir()
            draft.replace(destination)
        finally:
            shutil.rmtree(draft, ignore_errors=True)


def _clear_drafts(own: Path) -> None:
    """Deletes what killed backups have left beside this one. A backup that still runs holds its draft's lock."""
    for draft in own.parent.glob(".*.partial"):
        if draft == own or (draft / database.LOCK_FILE).exists():
            with suppress(KnowledgeBaseError), database.writer_lock(draft, wait=False):
                shutil.rmtree(draft, ignore_errors=True)


def _copy(folder: Path, draft: Path, progress: Progress) -> None:
    """The uploads go first. If one changes meanwhile, a newer moment is tried, for which most are already there."""
    copied: dict[str, bytes] = {}
    lacking: set[tuple[str, bytes]] = set()
    for _ in range(_ROUNDS):
        with database.reading(folder) as db:
            wanted = dict(_uploads(db, folder))
            stale = [upload for upload in wanted.items() if copied.get(upload[0]) != upload[1]]
            with database.explained(draft):
                for done, (source, digest) in enumerate(stale, start=1):
                    copied[source] = _copy_upload(folder, draft, source, digest)
                    progress("Copying the uploads", done, len(stale))
                # One that is amiss at two moments is amiss in the index itself.
                earlier, lacking = lacking, {upload for upload in stale if copied[upload[0]] != upload[1]}
                if lacking <= earlier:
                    for source, _ in sorted(lacking):
                        log.warning("%s is missing or altered, so only its passages are sure; upload it again", source)
                    for source in copied.keys() - wanted.keys():
                        (draft / source).unlink(missing_ok=True)
                    _copy_database(db, draft, progress)
                    return
    raise KnowledgeBaseError(f"the uploads in {folder} kept changing while they were copied; try again")


def _uploads(db: Connection, folder: Path) -> Iterator[tuple[str, bytes]]:
    condition, parameters = Sources(folder).under(UPLOADS_FOLDER)
    return db.execute(f"SELECT source, digest FROM documents WHERE {condition}", parameters)


def _copy_upload(folder: Path, draft: Path, source: str, digest: bytes) -> bytes:
    """The digest of what was copied. A file that is just arriving or leaving lies in `incoming/`."""
    name, copy, found = Path(source).relative_to(UPLOADS_FOLDER), draft / source, b""
    copy.parent.mkdir(parents=True, exist_ok=True)
    for path in [*(stage / name for stage in stages(folder)), folder / source]:
        with suppress(FileNotFoundError, NotADirectoryError):
            shutil.copy2(path, copy)
            if (found := digest_of(copy)) == digest:
                break
    return found


def _copy_database(db: Connection, draft: Path, progress: Progress) -> None:
    with closing(sqlite3.connect(draft / database.DATABASE_FILE)) as copy:
        db.backup(copy, pages=_PAGES_A_STEP, progress=lambda _, left, total: progress(_TASK, total - left, total))
