"""Every change to an index. Any thread may call it, and the calls take turns in the writers' queue."""

import os
import shutil
import sqlite3
import threading
from collections.abc import Sequence
from contextlib import closing, suppress
from pathlib import Path
from sqlite3 import Connection
from typing import IO

from ragserve.documents import ReadOptions
from ragserve.documents.limits import CHILD_CODE_BYTES, MAX_WORKER_BYTES
from ragserve.errors import BudgetError, KnowledgeBaseError, NameTakenError
from ragserve.index import database, schema
from ragserve.index.binding import NamedEmbedder, portable_name
from ragserve.index.embedder import loading_bytes
from ragserve.index.folder import Index
from ragserve.index.sources import UPLOADS_FOLDER, Sources, resolved, under
from ragserve.index.writer import Location
from ragserve.ingest import uploads
from ragserve.ingest.backup import back_up
from ragserve.ingest.file_reader import FileReader
from ragserve.ingest.gpu import GpuEmbedding
from ragserve.ingest.queue import WriterQueue
from ragserve.ingest.roots import Roots
from ragserve.ingest.sync import Sync, SyncOptions
from ragserve.ingest.watching import Stamps, Watcher
from ragserve.memory.keeper import RamKeeper
from ragserve.memory.shares import READERS_BYTES
from ragserve.paths import at_home
from ragserve.records import IngestReport, Progress, no_progress
from ragserve.threads import Check, carry_on
from ragserve.units import KIB, format_size

_SERVING_BATCH_CHARS = 8000  # For uploads and watched changes, which are the ones that others wait for.
_USUAL_SYNC_BYTES = 64 * KIB  # What an ingest is taken to have to read, until it has looked.
_CHILD_SHARE = 0.9  # Of the RAM for readers. The rest is for what the child sends back.
_AS_REMEMBERED = SyncOptions()


class Editor:
    def __init__(self, index: Index, ram: RamKeeper | None = None, card: GpuEmbedding | None = None) -> None:
        self._index, self._ram = index, ram or RamKeeper()
        self.queue = WriterQueue(index, self._ram.account, card or GpuEmbedding())
        self._watchers: list[Watcher] = []
        self._syncing = threading.Lock()  # One ingest never passes another, whose survey it would outdate.

    def ingest(
        self,
        paths: Sequence[Path],
        options: SyncOptions = _AS_REMEMBERED,
        progress: Progress = no_progress,
        snapshot: Stamps | None = None,
    ) -> IngestReport:
        """Adds, updates and removes documents under `paths` until the index matches them."""
        with self._syncing, self.queue.turn(_USUAL_SYNC_BYTES, progress) as turn:
            sync = Sync(turn.db, self._index.sources, options, self._worker_bytes(), turn.progress)
            sync.decide([resolved(path) for path in paths], snapshot, turn.check)
            turn.ticket.size_bytes = sync.size_bytes
            if snapshot:
                turn.writer.batch_chars = _SERVING_BATCH_CHARS
            return sync.apply(turn.writer, FileReader(self._index, self._ram, self.queue, turn), turn.check)

    def watch(self, paths: Sequence[Path], options: SyncOptions, progress: Progress) -> IngestReport:
        """Ingests, and then follows the same paths until it is closed."""

        def sync(files: list[Path] | None, seen: Stamps) -> IngestReport:
            return self.ingest(files or paths, SyncOptions(restore="none"), no_progress, seen)

        report = self.ingest(paths, options, progress, snapshot := Stamps())
        self._watchers.append(watcher := Watcher(sync, self._index.version))
        watcher.start(snapshot, report)
        return report

    def remove(self, paths: Sequence[Path]) -> int:
        """Drops the documents at or below `paths`, which need not exist any more, and returns how many."""
        sources = self._index.sources
        with self.queue.turn() as turn:
            # A folder that was reached through a link is stored under the link's name.
            names = [name for path in paths for name in (resolved(path), at_home(path).absolute())]
            db, roots, found = turn.db, Roots(turn.db, sources), set[str]()
            for name in names:
                stored = (sources.stored(name),)
                below = {row[0] for row in db.execute(f"SELECT source FROM documents WHERE {under()}", stored)}
                db.execute(f"DELETE FROM skipped WHERE {under()}", stored)
                found |= below
                if below or name in roots.settings:
                    roots.forget(name)
                    if os.path.lexists(name):
                        roots.removed.add(name)
            roots.save(db)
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
        place = Location(uploads.source_of(name), name=f"{UPLOADS_FOLDER}/{name}")
        with self.queue.turn(content.seek(0, os.SEEK_END), check=check) as turn:
            db, reader = turn.db, FileReader(self._index, self._ram, self.queue, turn)
            self._check_free(db, name, replace)
            turn.writer.batch_chars, turn.writer.is_awaited = _SERVING_BATCH_CHARS, True
            with uploads.staging(db, self._index.folder, name) as staged:
                with staged.open("wb") as file:
                    content.seek(0)
                    shutil.copyfileobj(content, file)
                    file.flush()
                    os.fsync(file.fileno())
                is_new, warnings = reader.read(staged, place, ReadOptions(encoding, self._worker_bytes()))
                was_held = self._check_free(db, name, replace)  # A change that went first may have taken the name.
                turn.writer.publish(is_last=True)
            counts = (int(not was_held), int(was_held and is_new), 0, int(not is_new))
            warnings = [f"{name}: {text}" for text in warnings] + reader.language_warnings()
            return IngestReport(*counts, database.count_passages(db), (), tuple(warnings))

    def remove_upload(self, name: str) -> int:
        """Drops the document and the file together. Returns 0 if there was neither."""
        path = self._index.folder / (source := uploads.source_of(name))
        with self.queue.turn(0) as turn:
            if database.stored_digest(turn.db, source) is None and not path.is_file():
                return 0
            turn.writer.is_awaited = True
            with uploads.staging(turn.db, self._index.folder, name) as staged:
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

    def recover(self) -> None:
        """Clears up after a kill, unless a writer is at work or the folder is read-only. Drafts stay, to be resumed."""
        folder, files = self._index.folder, self._index.files
        with database.reading(folder) as db:
            is_untidy = uploads.stages(folder) or files.strays(db)
        if is_untidy:
            with suppress(KnowledgeBaseError), database.writing(folder, wait=False) as db:
                uploads.recover(db, folder)
                files.delete_strays(db)

    def close(self) -> None:
        """Stops the changes under way, and waits for them."""
        self.queue.close()
        while self._watchers:
            self._watchers.pop().stop()

    def _worker_bytes(self) -> int:
        child_bytes = max(int(_CHILD_SHARE * self._ram.readers_bytes), READERS_BYTES)
        return min(child_bytes - CHILD_CODE_BYTES, MAX_WORKER_BYTES)

    def _check_free(self, db: Connection, name: str, replace: bool) -> bool:
        """Returns whether there is an upload to replace."""
        uploads.check_free(self._index.folder, name)
        is_held = database.stored_digest(db, uploads.source_of(name)) is not None
        if is_held and not replace:
            raise NameTakenError(f"there is already an upload called {name}", is_replaceable=True)
        return is_held


def preview(folder: Path, paths: Sequence[Path], options: SyncOptions, progress: Progress) -> IngestReport:
    """What `ingest` would do. It writes nothing, takes no lock, and needs no index if it is given paths."""
    is_new = bool(paths) and not (folder / database.DATABASE_FILE).exists()
    with closing(sqlite3.connect(":memory:")) if is_new else database.reading(folder, upgraded=True) as db:
        if is_new:
            schema.create(db)
        sync = Sync(db, Sources(folder), options, MAX_WORKER_BYTES, progress)
        sync.decide([resolved(path) for path in paths])
        return sync.preview()
