"""Every change to an index. Any thread may call it, and the calls take turns in the writers' queue."""

import os
import shutil
import threading
from collections.abc import Sequence
from contextlib import closing, suppress
from pathlib import Path
from typing import IO

from ragserve.documents.blocks import ReadOptions
from ragserve.documents.limits import CHILD_CODE_BYTES, MAX_WORKER_BYTES
from ragserve.errors import BudgetError, KnowledgeBaseError
from ragserve.index import database, partitions, schema
from ragserve.index.database import Database
from ragserve.index.embedder import NamedEmbedder, loading_bytes, portable_name
from ragserve.index.folder import Index
from ragserve.index.sources import UPLOADS_FOLDER, Sources, resolved, under
from ragserve.index.writer import DocumentRow
from ragserve.ingest import uploads
from ragserve.ingest.backup import back_up
from ragserve.ingest.file_reader import FileReader
from ragserve.ingest.gpu import GpuEmbedding
from ragserve.ingest.queue import WriterQueue
from ragserve.ingest.roots import Roots, SyncOptions
from ragserve.ingest.sync import Sync
from ragserve.ingest.watching import Stamps, Watcher
from ragserve.memory.keeper import RamKeeper
from ragserve.memory.shares import READERS_BYTES
from ragserve.paths import at_home
from ragserve.records import IngestReport, Progress, no_progress
from ragserve.threads import Check, carry_on
from ragserve.units import KIB, format_size

_SERVING_BATCH_CHARS = 8000  # Where another change, or an answer, may be waiting for the batch to end.
_USUAL_SYNC_BYTES = 64 * KIB  # What an ingest is taken to have to read, until it has looked.
_CHILD_SHARE = 0.9  # Of the RAM for readers. The rest is for what the child sends back.
_AS_REMEMBERED = SyncOptions()


class Editor:
    def __init__(self, index: Index, ram: RamKeeper | None = None, card: GpuEmbedding | None = None) -> None:
        self._index, self._ram = index, ram or RamKeeper()
        self.queue = WriterQueue(index, self._ram.account, card or GpuEmbedding())
        self._watchers: list[threading.Thread] = []
        self._syncing = threading.Lock()  # One ingest never passes another, whose survey it would outdate.

    def ingest(
        self,
        paths: Sequence[Path],
        options: SyncOptions = _AS_REMEMBERED,
        progress: Progress = no_progress,
        stamps: Stamps | None = None,
    ) -> IngestReport:
        """Adds, updates and removes documents under `paths` until the index matches them. A watcher gives `stamps`."""
        with self._syncing, self.queue.turn(_USUAL_SYNC_BYTES, progress) as turn:
            sync = Sync(turn.db, options, turn.progress, turn.check)
            turn.size_bytes = sync.decide(paths, self._worker_bytes(), stamps)
            if stamps or self.queue.shares_cores:
                turn.writer.batch_chars = _SERVING_BATCH_CHARS
            return sync.apply(turn.writer, FileReader(self._index, self._ram, self.queue, turn))

    def watch(self, paths: Sequence[Path], options: SyncOptions, progress: Progress) -> IngestReport:
        """Ingests, and then follows the same paths until it is closed."""

        def sync(files: list[Path] | None, seen: Stamps) -> IngestReport:
            return self.ingest(files or paths, SyncOptions(restore="none"), no_progress, seen)

        report = self.ingest(paths, options, progress, stamps := Stamps())
        self._watchers.append(Watcher(sync, self._index.version, self.queue.closed, stamps, report).thread)
        return report

    def remove(self, paths: Sequence[Path]) -> int:
        """Drops the documents at or below `paths`, which need not exist any more, and returns how many."""
        with self.queue.turn() as turn:
            db, roots, found = turn.db, Roots(turn.db), set[str]()
            # A folder that was reached through a link is stored under the link's name.
            for name in (name for path in paths for name in (resolved(path), at_home(path).absolute())):
                found.update(below := db.column(f"SELECT source FROM documents WHERE {under()}", name))
                db.run(f"DELETE FROM skipped WHERE {under()}", name)
                if below or name in roots.settings:
                    roots.forget(name)
                    if os.path.lexists(name):
                        roots.removed.add(name)
            roots.save()
            turn.writer.remove(sorted(found), turn.check)
            turn.writer.publish(is_last=True)
        return len(found)

    def upload(
        self,
        name: str,
        content: IO[bytes],
        encoding: str | None = None,
        *,
        replace: bool = True,
        check: Check = carry_on,
    ) -> IngestReport:
        """Keeps the file and indexes it, or does neither. Raises `UnreadableError` if it gives no text."""
        row = DocumentRow(uploads.source_of(name), name=f"{UPLOADS_FOLDER}/{name}")
        with self.queue.turn(content.seek(0, os.SEEK_END), check=check) as turn:
            db, reader = turn.db, FileReader(self._index, self._ram, self.queue, turn)
            uploads.check_free(db, name, replace)
            turn.writer.batch_chars, turn.writer.is_awaited = _SERVING_BATCH_CHARS, True
            with uploads.staging(db, name) as staged:
                with staged.open("wb") as file:
                    content.seek(0)
                    shutil.copyfileobj(content, file)
                    file.flush()
                    os.fsync(file.fileno())
                is_new, warnings = reader.read(staged, row, ReadOptions(encoding, self._worker_bytes()))
                was_held = uploads.check_free(db, name, replace)  # A change that went first may have taken the name.
                turn.writer.publish(is_last=True)
            counts = (int(not was_held), int(was_held and is_new), 0, int(not is_new))
            warnings = [f"{name}: {text}" for text in warnings] + reader.language_warnings()
            return IngestReport(*counts, db.count_passages(), (), tuple(warnings))

    def remove_upload(self, name: str) -> int:
        """Drops the document and the file together. Returns 0 if there was neither."""
        path = self._index.folder / (source := uploads.source_of(name))
        with self.queue.turn(0) as turn:
            if turn.db.digest(source) is None and not path.is_file():
                return 0
            turn.writer.is_awaited = True
            with uploads.staging(turn.db, name) as staged:
                if path.is_file():
                    path.replace(staged)
                turn.writer.withdraw(source)
                turn.writer.publish(is_last=True)
        return 1

    def change_embedder(self, name: str, progress: Progress = no_progress) -> list[str]:
        """Embeds the stored passages with another model, and returns any warnings."""
        name = portable_name(name)
        with self.queue.beside(progress):  # Once other models are loaded, room must be made for this one.
            needed_bytes = loading_bytes(name, progress) if self._ram.is_started else 0
        with self.queue.turn(progress=progress) as turn:
            with self._ram.room(needed_bytes, needed_bytes, turn.check) as room_bytes:
                if room_bytes < needed_bytes:
                    cure = "raise ram, or run `ragserve reembed` by itself"
                    raise BudgetError(f"loading {name} needs {format_size(needed_bytes)} to spare; {cure}")
                embedder = NamedEmbedder(name, self._index.load(name))
            warnings = turn.writer.reembed(embedder)
            self._index.adopt(embedder)
        return warnings

    def back_up(self, destination: Path, progress: Progress = no_progress) -> None:
        with self.queue.beside(progress) as progress:
            back_up(self._index.folder, at_home(destination).resolve(), self._index.layout, progress)

    def recover(self, progress: Progress = no_progress) -> None:
        """Upgrades an older format, and clears up after a kill. Drafts stay, to be resumed.

        If the index is busy, read-only or short of space, readers manage without.
        """
        with database.reading(folder := self._index.folder) as db:
            is_due = schema.format_of(db) < schema.FORMAT or uploads.stages(folder) or partitions.strays(db)
        if is_due:
            with suppress(KnowledgeBaseError), database.writing(folder, progress, wait=False) as db:
                uploads.recover(db)
                partitions.delete_strays(db)

    def close(self) -> None:
        """Stops the changes under way, and waits for them."""
        self.queue.close()
        while self._watchers:
            self._watchers.pop().join()

    def _worker_bytes(self) -> int:
        child_bytes = max(int(_CHILD_SHARE * self._ram.readers_bytes), READERS_BYTES)
        return min(child_bytes - CHILD_CODE_BYTES, MAX_WORKER_BYTES)


def preview(folder: Path, paths: Sequence[Path], options: SyncOptions, progress: Progress) -> IngestReport:
    """What `ingest` would do. It writes nothing, takes no lock, and needs no index if it is given paths."""
    is_new = bool(paths) and not (folder / database.DATABASE_FILE).exists()
    with closing(Database(":memory:")) if is_new else database.reading(folder, upgraded=True) as db:
        if is_new:
            db.sources = Sources(folder)
            schema.create(db)
        sync = Sync(db, options, progress)
        sync.decide(paths, MAX_WORKER_BYTES)
        return sync.preview()
