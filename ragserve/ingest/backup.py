"""Copies an index as of one moment, with its uploads. It takes no lock, so serving and ingesting go on."""

import logging
import shutil
import sqlite3
from contextlib import closing, suppress
from pathlib import Path

from ragserve.errors import KnowledgeBaseError, UsageError
from ragserve.index import database
from ragserve.index.partitions import Partitioning
from ragserve.index.sources import UPLOADS_FOLDER, digest_of, under
from ragserve.ingest.uploads import stages
from ragserve.records import Progress

log = logging.getLogger(__name__)

_TASK = "Copying the index"
_ROUNDS = 20
_STEP_PAGES = 4096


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
                with database.transaction(draft, progress) as db:
                    layout.write_files(db, progress)
                    db.commit_and_shrink()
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
        with database.reading(folder) as db, database.explained(draft):
            wanted = dict(db.run(f"SELECT source, digest FROM documents WHERE {under()}", UPLOADS_FOLDER))
            stale = sorted(wanted.items() - copied.items())
            for done, (source, digest) in enumerate(stale, start=1):
                copied[source] = _copy_upload(folder, draft, source, digest)
                progress("Copying the uploads", done, len(stale))
            earlier, lacking = lacking, wanted.items() - copied.items()
            if not lacking <= earlier:  # Only one that is amiss at two moments is amiss in the index itself.
                continue
            for source, _ in sorted(lacking):
                log.warning("%s is missing or altered, so only its passages are sure; upload it again", source)
            for source in copied.keys() - wanted.keys():
                (draft / source).unlink(missing_ok=True)
            with closing(sqlite3.connect(draft / database.DATABASE_FILE)) as copy:
                db.backup(copy, pages=_STEP_PAGES, progress=lambda _, left, total: progress(_TASK, total - left, total))
            return
    raise KnowledgeBaseError(f"the uploads in {folder} kept changing while they were copied; try again")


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
