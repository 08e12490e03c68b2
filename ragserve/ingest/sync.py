"""One run of `ingest`: decides what it would take to match the files, and then either lists that or does it."""

import logging
import os
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from sqlite3 import Connection
from typing import Any, Literal

from ragserve.documents import UnreadableError
from ragserve.errors import UsageError
from ragserve.index.database import count_passages, stored_digest
from ragserve.index.sources import Sources, as_text, under
from ragserve.index.writer import Writer
from ragserve.ingest.file_reader import FileReader
from ragserve.ingest.missing import MissingFiles
from ragserve.ingest.roots import Roots
from ragserve.ingest.survey import Action, Changed, Survey
from ragserve.ingest.watching import Stamps
from ragserve.records import Change, IngestReport, Progress, Task
from ragserve.threads import Check, carry_on

log = logging.getLogger(__name__)

_TRANSIENT_CAUSES = {"internal error", "unreadable", "missing", "changing"}
_READ: tuple[Action, ...] = ("add", "update", "reread")
_TASK = "Indexing documents"
_FILE_CHARS = 200  # Opening a file takes about as long as this much text.
_PACKED = ".pdf .doc .docx .ppt .pptx .odt .odp .rtf .epub .html .htm .msg .eml .mbox .ipynb"
_PACKED_BYTES_PER_CHAR = 10
_FIRST_ESTIMATE_S = 2.0


@dataclass(frozen=True)
class SyncOptions:
    """`exclude` and `encoding` replace what the index remembers for the paths, unless they are None.

    `restore` says which of the paths that `remove` dropped come back: all that the run reaches, only those that it
    names, or none. `force` trusts no stamp or earlier refusal, and removes what is missing however much that is.
    """

    exclude: Sequence[str] | None = None
    encoding: str | None = None
    force: bool = False
    restore: Literal["all", "named", "none"] = "all"


class Sync:
    def __init__(
        self, db: Connection, sources: Sources, options: SyncOptions, worker_bytes: int, progress: Progress
    ) -> None:
        self._worker_bytes = worker_bytes
        self._db, self._sources, self._options, self._progress = db, sources, options, progress
        self._roots = Roots(db, sources)
        self._warnings: list[str] = []
        self._counts = Counter[str]()

    def decide(self, paths: Sequence[Path], snapshot: Stamps | None = None, check: Check = carry_on) -> None:
        """With no `paths`, covers all that the index remembers or holds. Changes nothing."""
        self._everything = not paths
        self._paths = self._remember(paths) if paths else self._remember(self._roots.outermost(), are_named=False)
        if self._everything:  # A file that was given alone is judged with the other documents outside the folders.
            self._paths = [path for path in self._paths if stored_digest(self._db, self._sources.stored(path)) is None]
        self._look(snapshot, check)
        known = (dict(self._roots.settings), set(self._roots.removed))
        for old, new in self._moves.items():
            if new:
                self._roots.follow(old, new)
        # A moved folder may have brought its settings along, and what seems left out may be a returning share.
        if known != (self._roots.settings, self._roots.removed) or self._count_leaving("left out"):
            self._look(snapshot, check)
        for old, new in self._moves.items():
            self._survey.skipped = [s for s in self._survey.skipped if not Path(s.source).is_relative_to(old)]
            if new and not any(old.is_relative_to(path) and path.is_dir() for path in self._paths):
                self._warnings.append(f"{as_text(old)} has moved to {as_text(new)}, so the index follows it")
        self._held = [] if self._options.force else self._missing.hold(is_watching=snapshot is not None)
        self._survey.skipped += [held.skipped for held in self._held]
        self._db.execute("DELETE FROM twins WHERE old NOT IN (SELECT source FROM leaving)")

    @property
    def size_bytes(self) -> float:
        """How much there is to read."""
        query = "SELECT total(size_bytes) FROM changed WHERE action IN (?, ?, ?)"
        return self._db.execute(query, _READ).fetchone()[0]

    def preview(self) -> IngestReport:
        """A file that is listed to be read may still turn out to be unreadable."""
        shown, survey = self._sources.shown, self._survey
        changes = [Change(shown(each.place.source), each.action) for each in survey.changes(*_READ)]
        for change in changes:
            self._counts["added" if change.action == "add" else "updated"] += 1
        changes += [Change(shown(source), "remove") for source in self._leaving()]
        for each in survey.changes("refuse"):
            survey.skipped.append(UnreadableError(*each.refusal).skipped(shown(each.place.source)))
        return replace(self._report(), changes=tuple(changes))

    def apply(self, writer: Writer, reader: FileReader, check: Check) -> IngestReport:
        survey = self._survey
        survey.forget_refusals(self._paths, self._everything)
        self._missing.remember(self._held)
        self._roots.save(self._db)
        if self._roots.unfinished:
            writer.publish()
        for each in survey.changes("touch"):
            writer.touch(each.place)
            self._forget_refusal(each)
        self._follow_moves(writer)
        for each in survey.changes("refuse"):
            self._refuse(each, UnreadableError(*each.refusal))
        self._read_all(reader)
        # Removals come last, so that a file that was renamed and edited finds its embeddings.
        writer.remove(self._leaving(), check)
        for place in [*self._paths, *self._moves]:
            self._roots.finish(place)
        self._roots.save(self._db)
        self._forget_vanished_roots()
        writer.publish(is_last=True)
        removed = "SELECT source, why FROM leaving WHERE source NOT IN (SELECT old FROM twins)"
        for source, why in self._db.execute(removed):
            log.info("Removed %s: %s", self._sources.shown(source), why)
        self._warnings += reader.language_warnings()
        return self._report()

    def _remember(self, paths: Sequence[Path], are_named: bool = True) -> list[Path]:
        options, roots = self._options, self._roots
        given: dict[str, Any] = {}
        if options.exclude is not None:
            given["exclude"] = list(options.exclude)
        if options.encoding is not None:
            given["encoding"] = options.encoding
        if not (paths or self._db.execute("SELECT 1 FROM documents WHERE source IS NOT NULL").fetchone()):
            if options.restore != "none":
                raise UsageError("the index remembers no folder yet; name the files or folders to ingest")
        elif options.restore == "none":
            paths = [path for path in paths if not roots.is_removed(path)]
        elif are_named and options.restore == "all":
            named = set(paths)
            for path in sorted(path for path in roots.removed if roots.holder(path, named)):
                roots.removed.remove(path)
                if os.path.lexists(path):
                    self._warnings.append(f"{as_text(path)}: it had been removed, and is back; `exclude` keeps it out")
        for path in paths:
            # A file that a watcher passes on was not named by the user.
            if os.path.lexists(path) and (options.restore != "none" or os.path.isdir(path)):  # noqa: PTH112
                roots.remember(path, given)
        return list(paths)

    def _look(self, snapshot: Stamps | None, check: Check) -> None:
        options = self._options
        self._survey = Survey(self._db, self._sources, self._roots, self._worker_bytes, options.force, snapshot)
        self._survey.run(self._paths, self._everything, self._progress)
        self._missing = MissingFiles(self._db, self._sources, self._roots, self._survey)
        self._moves = self._missing.find_moves(check)

    def _forget_vanished_roots(self) -> None:
        """Those that are missing and of which the index holds nothing."""
        given = set(self._paths)
        covered = [path for path in self._roots.settings if path in given or self._roots.holder(path, given)]
        for path in {*(self._roots.settings if self._everything else covered), *self._moves}:
            if not os.path.lexists(path) and not self._missing.documents_under(path):
                for table in ("roots", "skipped"):
                    self._db.execute(f"DELETE FROM {table} WHERE {under()}", (self._sources.stored(path),))

    def _follow_moves(self, writer: Writer) -> None:
        """A file that kept its name and bytes is not read again. All of a moved folder goes in one transaction."""
        query = "SELECT old FROM twins WHERE new = ?"
        for each in self._survey.changes("add"):
            twin = self._db.execute(query, (each.place.source,)).fetchone()
            if twin and self._survey.reads_alike(twin[0], each.path):
                writer.move(twin[0], each.place)
                self._db.execute("DELETE FROM changed WHERE source = ?", (each.place.source,))
                self._counts["added"] += 1
        for place in map(self._sources.stored, self._moves):
            for (source,) in self._db.execute(f"SELECT source FROM documents WHERE {under()}", (place,)).fetchall():
                writer.withdraw(source)

    def _read_all(self, reader: FileReader) -> None:
        """Progress is counted in the characters that the files are expected to hold."""
        files = total = done = 0
        for each in self._survey.changes(*_READ):
            files, total = files + 1, total + _expected_chars(each)
        started_at = time.monotonic()

        def show(detail: str, most_chars: int, chars: int) -> None:
            nonlocal started_at
            if not (reached := done + min(chars, most_chars - 1)):
                started_at = time.monotonic()  # The wait for the first passage is the embedder's loading.
            spent_s = time.monotonic() - started_at
            left_s = spent_s * (total - reached) / reached if spent_s > _FIRST_ESTIMATE_S else None
            self._progress(Task(_TASK, detail, left_s), reached, total)

        for number, each in enumerate(self._survey.changes(*_READ), start=1):
            on_chars = partial(show, f"{number:,} of {files:,}, {each.path.name}", _expected_chars(each))
            on_chars(0)
            self._read(each, reader, on_chars)
            done += _expected_chars(each)
        if total:
            self._progress(_TASK, total, total)

    def _read(self, each: Changed, reader: FileReader, on_chars: Callable[[int], None]) -> None:
        self._forget_refusal(each)
        try:
            is_new, warnings = reader.read(each.path, each.place, self._survey.options(each.path), on_chars)
        except UnreadableError as error:
            self._refuse(each, error)
        else:
            self._counts["added" if each.action == "add" else "updated" if is_new else "unchanged"] += 1
            self._warnings += [f"{as_text(each.path)}: {warning}" for warning in warnings]

    def _refuse(self, each: Changed, error: UnreadableError) -> None:
        """The index keeps what it had of the file, unless that was read in full and its text is gone."""
        source, reason = each.place.source, str(error)
        if error.cause == "empty" and each.action in ("update", "reread"):
            self._db.execute("INSERT INTO leaving VALUES (?, 'empty')", (source,))
            self._warnings.append(f"{as_text(each.path)}: it holds no text any more, and was removed from the index")
        else:
            self._survey.skipped.append(error.skipped(as_text(each.path)))
        if error.cause not in _TRANSIENT_CAUSES:
            row = (source, reason, each.place.stamp, self._survey.refusal_version(each.path, error.cause), error.cause)
            self._db.execute("INSERT OR REPLACE INTO skipped VALUES (?, ?, ?, ?, NULL, ?)", row)

    def _forget_refusal(self, each: Changed) -> None:
        self._db.execute("DELETE FROM skipped WHERE source = ?", (each.place.source,))

    def _leaving(self) -> Iterator[str]:
        return (row[0] for row in self._db.execute("SELECT source FROM leaving"))

    def _count_leaving(self, why: str) -> int:
        return self._db.execute("SELECT count(*) FROM leaving WHERE why GLOB ?", (why,)).fetchone()[0]

    def _report(self) -> IngestReport:
        survey = self._survey
        if left_out := self._count_leaving("left out"):
            self._warnings.append(f"{left_out} removed document(s) still exist, but are now among those left out")
        return IngestReport(
            added=self._counts["added"],
            updated=self._counts["updated"],
            removed=self._count_leaving("*"),
            unchanged=self._counts["unchanged"] + survey.unchanged,
            passages=count_passages(self._db),
            skipped=tuple(survey.skipped),
            warnings=(*survey.warnings, *self._warnings),
            left_out=dict(+survey.left_out),
            held=sum(held.documents for held in self._held),
        )


def _expected_chars(file: Changed) -> int:
    is_packed = file.path.suffix.lower() in _PACKED.split()
    return _FILE_CHARS + file.size_bytes // (_PACKED_BYTES_PER_CHAR if is_packed else 1)
