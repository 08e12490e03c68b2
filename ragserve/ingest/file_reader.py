"""Reads one file at a time into the index, within the RAM for readers. The change whose turn it is owns it."""

import json
import os
import re
import time
from collections import Counter
from collections.abc import Callable, Generator, Mapping
from contextlib import AbstractContextManager, closing
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path

from ragserve.documents.blocks import ReadOptions
from ragserve.documents.extents import Passage
from ragserve.documents.limits import UnreadableError, blamed
from ragserve.documents.passages import read_passages
from ragserve.documents.reading import reader_version
from ragserve.documents.splitter import Splitter
from ragserve.errors import BusyError
from ragserve.index.embedder import NamedEmbedder
from ragserve.index.folder import Index
from ragserve.index.sources import as_text, digest_of
from ragserve.index.writer import DocumentRow
from ragserve.ingest.queue import WriterQueue, WriterTurn
from ragserve.memory.keeper import RamKeeper

_LANGUAGE_SAMPLE_CHARS = 2000
_METADATA_CHARS = 600
_DAY = re.compile(r"\d{4}-\d\d-\d\d")
_FINE_TICK_NS = 20_000_000
_COARSE_TICK_NS = 2_000_000_000  # FAT's, and that of some shares.

OnChars = Callable[[int], None]
Reading = tuple[bool, list[str]]
"""Whether the bytes or passages differ from those that the index held under this source, and the warnings."""


class FileReader:
    def __init__(self, index: Index, ram: RamKeeper, queue: WriterQueue, turn: WriterTurn) -> None:
        self._index, self._ram, self._queue, self._turn = index, ram, queue, turn
        self._give_way = partial(queue.give_way, turn)
        self._foreign = Counter[str]()  # Documents, by what is wrong with their language.

    def read(self, path: Path, row: DocumentRow, options: ReadOptions, on_chars: OnChars = lambda _: None) -> Reading:
        """Puts the file in the row's place, or raises `UnreadableError`. `on_chars` is told how much text has come."""
        while True:
            try:
                return self._read(path, row, options, on_chars)
            except BusyError:  # A change that this one has passed holds the memory, and must go first after all.
                if not self._queue.go_back(self._turn):
                    raise

    def language_warnings(self) -> list[str]:
        return [f"{count} of the documents: {warning}" for warning, count in self._foreign.items()]

    def _read(self, path: Path, row: DocumentRow, options: ReadOptions, on_chars: OnChars) -> Reading:
        warnings: list[str] = []
        metadata: dict[str, str] = {}
        unfinished: dict[str, int] = {}
        ram, others_hold_ram = self._ram, self._ram.account.taken["readers"] > 0

        def room(wanted_bytes: int, most_bytes: int) -> AbstractContextManager[int]:
            if others_hold_ram and wanted_bytes > ram.readers_bytes - ram.account.taken["readers"]:
                raise BusyError("another file that is being read holds the memory that this one needs; try again")
            return ram.room(wanted_bytes, most_bytes, self._turn.check)

        def on_page(task: str, done: int, total: int) -> None:
            unfinished[task] = total
            self._turn.progress(task, done, total)

        def check_unchanged() -> None:
            with blamed():
                if stamped(row, path.stat()) != row or _leads_elsewhere(path, row):
                    raise UnreadableError("changing", "it changed while it was being read; ingest it again")

        def describe() -> DocumentRow:
            with blamed():
                digest = digest_of(path)  # After reading, so that a huge file of an unknown type is never hashed.
            check_unchanged()
            found = replace(row, digest=digest, warnings=json.dumps(warnings), metadata=_stored(metadata))
            return replace(found, reader_version=reader_version(path.name, options))

        with blamed():
            wait_out_stamp(before := path.stat())
        row = stamped(row, before)
        options = replace(options, progress=on_page, room=room, check_cancelled=self._give_way)
        try:
            passages = read_passages(path, self._splitter, warnings.append, options, metadata.update)
            with closing(self._watched(passages, on_chars)) as watched:
                is_new = self._turn.writer.put(watched, describe)
        except UnreadableError:
            check_unchanged()  # A file that is half written is neither corrupt nor empty.
            raise
        finally:
            for task, total in unfinished.items():
                self._turn.progress(task, total, total)
        return is_new, warnings

    @cached_property
    def _embedder(self) -> NamedEmbedder:
        return self._index.embedder(self._turn.db)

    @cached_property
    def _splitter(self) -> Splitter:
        return Splitter(self._embedder.model.tokenizer, self._embedder.model.passage_tokens)

    def _watched(self, passages: Generator[Passage, None, None], on_chars: OnChars) -> Generator[Passage, None, None]:
        """Gives way after each passage, and ends the reader with itself. A file's opening prose shows its language."""
        chars, sample = 0, ""
        with closing(passages):
            for passage in passages:
                on_chars(chars)
                chars += len(passage.text)
                if len(sample) < _LANGUAGE_SAMPLE_CHARS and not passage.blocks:
                    sample += f"{passage.text}\n"
                yield passage
                self._give_way()
        if warning := self._embedder.language_warning(sample):
            self._foreign[warning] += 1


def stamped(row: DocumentRow, stat: os.stat_result) -> DocumentRow:
    """A program can put a file's date back after writing to it, but not the time of its last change.

    A date that SQLite cannot hold, such as the 1601 of a Windows file that has none, counts as unknown.
    """
    modified_ns = stat.st_mtime_ns if abs(stat.st_mtime_ns) < 2**63 else None
    stamp = f"{stat.st_size} {stat.st_mtime_ns} {stat.st_ctime_ns}"
    return replace(row, size_bytes=stat.st_size, modified_ns=modified_ns, stamp=stamp)


def wait_out_stamp(stat: os.stat_result) -> None:
    """Waits until the file system's clock has moved on from this stamp, so that any further write gives another."""
    written_ns = max(stat.st_mtime_ns, stat.st_ctime_ns)
    tick_ns = _FINE_TICK_NS if written_ns % 10_000_000 else _COARSE_TICK_NS
    if abs(age_ns := time.time_ns() - written_ns) < tick_ns:
        time.sleep((tick_ns - age_ns) / 1e9)


def _leads_elsewhere(path: Path, row: DocumentRow) -> bool:
    """A link that was put in since the survey must not bring text from beyond a key's folders."""
    surveyed = row.target or row.source
    return Path(surveyed).is_absolute() and as_text(path.resolve()) != surveyed


def _stored(metadata: Mapping[str, str]) -> str:
    """A `date` stands in for the file's own, so it is a day in ISO form or is left out."""
    day = _DAY.match(metadata.get("date", ""))
    fields = {**metadata, "date": day[0] if day else ""}
    return json.dumps({name: value[:_METADATA_CHARS] for name, value in fields.items() if value})
