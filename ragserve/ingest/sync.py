"""One run of `ingest`: decides what it would take to match the files, and then either lists that or does it."""

import logging
import os
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from ragserve.documents.limits import UnreadableError
from ragserve.errors import UsageError
from ragserve.index.database import Database
from ragserve.index.sources import as_text, resolved, under
from ragserve.index.writer import DocumentRow, Writer
from ragserve.ingest.file_reader import FileReader
from ragserve.ingest.roots import Roots, SyncOptions
from ragserve.ingest.survey import Action, MissingFiles, Survey
from ragserve.ingest.walking import as_skipped
from ragserve.ingest.watching import Stamps
from ragserve.records import Change, IngestReport, Progress, Task
from ragserve.threads import Check, carry_on

log = logging.getLogger(__name__)

_READ: tuple[Action, ...] = ("add", "update", "reread")
_TASK = "Indexing documents"
_FILE_CHARS = 200  # Opening a file takes about as long as this much text.
_PACKED = ".pdf .doc .docx .ppt .pptx .odt .odp .rtf .epub .html .htm .msg .eml .mbox .ipynb"
_PACKED_BYTES_PER_CHAR = 10
_FIRST_ESTIMATE_S = 2.0


class Sync:
    def __init__(self, db: Database, options: SyncOptions, progress: Progress, check: Check = carry_on) -> None:
        self._db, self._roots, self._options, self._progress, self._check = db, Roots(db), options, progress, check
        self._warnings: list[str] = []
        self._counts = Counter[str]()

    def decide(self, paths: Sequence[Path], worker_bytes: int, stamps: Stamps | None = None) -> float:
        """With no `paths`, covers all that the index remembers or holds. Returns how many bytes there are to read."""
        db, roots, force = self._db, self._roots, self._options.force

        def look() -> None:
            self._survey = Survey(db, roots, worker_bytes, force, stamps)
            self._survey.run(self._paths, self._everything, self._progress)
            self._missing = MissingFiles(self._survey)
            self._moves = self._missing.find_moves(self._check)

        self._everything, self._paths = not paths, self._remember(list(map(resolved, paths)))
        look()
        known = (dict(roots.settings), set(roots.removed))
        for old, new in self._moves.items():
            if new:
                roots.follow(old, new)
        # A moved folder may have brought its settings along, and what seems left out may be a returning share.
        if known != (roots.settings, roots.removed) or self._count_leaving("left out"):
            look()
        for old, new in self._moves.items():
            self._survey.skipped = [s for s in self._survey.skipped if not Path(s.source).is_relative_to(old)]
            if new and not any(old.is_relative_to(path) and path.is_dir() for path in self._paths):
                self._warnings.append(f"{as_text(old)} has moved to {as_text(new)}, so the index follows it")
        self._counts["held"] = 0 if force else self._missing.hold(is_watching=stamps is not None)
        db.run("DELETE FROM twins WHERE old NOT IN (SELECT source FROM leaving)")
        return db.value("SELECT total(size_bytes) FROM changed WHERE action != 'touch'")

    def preview(self) -> IngestReport:
        """A file that is listed to be read may still turn out to be unreadable."""
        changes = [Change(as_text(path), action) for action, path, _ in self._survey.changes(*_READ)]
        self._counts.update("added" if change.action == "add" else "updated" for change in changes)
        changes += [Change(self._db.sources.shown(source), "remove") for source in self._leaving()]
        return replace(self._report(), changes=tuple(changes))

    def apply(self, writer: Writer, reader: FileReader) -> IngestReport:
        db, roots = self._db, self._roots
        self._save_findings()
        roots.save()
        if roots.unfinished:
            writer.publish()
        for _, _, row in self._survey.changes("touch"):
            writer.relocate(row.source, row)
        self._follow_moves(writer)
        self._read_all(reader)
        # Removals come last, so that a file that was renamed and edited finds its embeddings.
        writer.remove(self._leaving(), self._check)
        for place in [*self._paths, *self._moves]:
            roots.finish(place)
        roots.save()
        self._forget_vanished_roots()
        writer.publish(is_last=True)
        for source, why in db.run("SELECT source, why FROM leaving WHERE source NOT IN (SELECT old FROM twins)"):
            log.info("Removed %s: %s", db.sources.shown(source), why)
        self._warnings += reader.language_warnings()
        return self._report()

    def _remember(self, named: list[Path]) -> list[Path]:
        """Returns the paths to walk."""
        db, roots, restore = self._db, self._roots, self._options.restore
        paths, given = named or roots.outermost(), set(named)
        if restore == "none":
            paths = [path for path in paths if not roots.is_removed(path)]
        elif not (paths or db.value("SELECT 1 FROM documents WHERE source IS NOT NULL")):
            raise UsageError("the index remembers no folder yet; name the files or folders to ingest")
        for path in sorted(path for path in roots.removed if restore == "all" and roots.holder(path, given)):
            roots.removed.remove(path)
            if os.path.lexists(path):
                self._warnings.append(f"{as_text(path)}: it had been removed, and is back; `exclude` keeps it out")
        roots.remember(paths, self._options)
        # A file that was once given alone is judged with the other documents outside the folders.
        return paths if named else [path for path in paths if db.digest(path) is None]

    def _save_findings(self) -> None:
        """What is refused or held, and the mount of each folder that holds documents."""
        db = self._db
        self._survey.for_unseen("DELETE FROM skipped", self._paths, self._everything)
        db.run("DELETE FROM skipped WHERE source IN (SELECT source FROM changed)")
        db.run("INSERT OR REPLACE INTO skipped SELECT * FROM new_skipped")
        below = "documents.source > folders.source || ?1 AND documents.source < folders.source || char(unicode(?1) + 1)"
        db.run(f"DELETE FROM folders WHERE NOT EXISTS (SELECT 1 FROM documents WHERE {below})", os.sep)
        db.run("INSERT OR REPLACE INTO folders SELECT * FROM new_folders")

    def _forget_vanished_roots(self) -> None:
        """Those that are missing and of which the index holds nothing."""
        given, roots = set(self._paths), self._roots
        covered = [path for path in roots.settings if self._everything or path in given or roots.holder(path, given)]
        for path in {*covered, *self._moves}:
            if not os.path.lexists(path) and not self._missing.documents_under(path):
                for table in ("roots", "skipped"):
                    self._db.run(f"DELETE FROM {table} WHERE {under()}", path)

    def _follow_moves(self, writer: Writer) -> None:
        """A file that kept its bytes and its name, which titles hold, is not read again.

        All of a moved folder goes in one transaction.
        """
        db, query = self._db, "SELECT old, reader_version FROM twins JOIN documents ON source = old WHERE new = ?"
        for _, path, row in self._survey.changes("add"):
            for old, read_by in db.run(query, path).fetchall():
                if db.sources.path(old).name == path.name and not self._survey.is_outdated(path, read_by):
                    writer.relocate(old, row)
                    db.run("DELETE FROM changed WHERE source = ?", path)
                    self._counts["added"] += 1
        for place in self._moves:
            for source in db.column(f"SELECT source FROM documents WHERE {under()}", place):
                writer.withdraw(source)

    def _read_all(self, reader: FileReader) -> None:
        """Progress is counted in the characters that the files are expected to hold."""
        files = self._db.value("SELECT count(*) FROM changed WHERE action != 'touch'")
        total = sum(_expected_chars(path, row) for _, path, row in self._survey.changes(*_READ))
        done, started_at = 0, time.monotonic()

        def show(detail: str, most_chars: int, chars: int) -> None:
            nonlocal started_at
            if not (reached := done + min(chars, most_chars - 1)):
                started_at = time.monotonic()  # The wait for the first passage is the embedder's loading.
            spent_s = time.monotonic() - started_at
            left_s = spent_s * (total - reached) / reached if spent_s > _FIRST_ESTIMATE_S else None
            self._progress(Task(_TASK, detail, left_s), reached, total)

        for number, (action, path, row) in enumerate(self._survey.changes(*_READ), start=1):
            on_chars = partial(show, f"{number:,} of {files:,}, {path.name}", _expected_chars(path, row))
            on_chars(0)
            self._read(action, path, row, reader, on_chars)
            done += _expected_chars(path, row)
        if total:
            self._progress(_TASK, total, total)

    def _read(
        self, action: Action, path: Path, row: DocumentRow, reader: FileReader, on_chars: Callable[[int], None]
    ) -> None:
        """The index keeps what it had of a file that is refused, unless that was read in full and its text is gone."""
        try:
            is_new, warnings = reader.read(path, row, self._survey.options(path), on_chars)
        except UnreadableError as error:
            self._survey.remember_refusal("skipped", path, row, error)
            if error.cause == "empty" and action != "add":
                self._db.run("INSERT INTO leaving VALUES (?, 'empty')", path)
                self._warnings.append(f"{as_text(path)}: it holds no text any more, and was removed from the index")
            else:
                self._survey.skipped.append(as_skipped(as_text(path), error))
        else:
            self._counts["added" if action == "add" else "updated" if is_new else "unchanged"] += 1
            self._warnings += [f"{as_text(path)}: {warning}" for warning in warnings]

    def _leaving(self) -> Iterator[str]:
        return (row[0] for row in self._db.run("SELECT source FROM leaving"))

    def _count_leaving(self, why: str) -> int:
        return self._db.value("SELECT count(*) FROM leaving WHERE why GLOB ?", why)

    def _report(self) -> IngestReport:
        survey = self._survey
        if left_out := self._count_leaving("left out"):
            self._warnings.append(f"{left_out} removed document(s) still exist, but are now among those left out")
        return IngestReport(
            added=self._counts["added"],
            updated=self._counts["updated"],
            removed=self._count_leaving("*"),
            unchanged=self._counts["unchanged"] + survey.unchanged,
            passages=self._db.count_passages(),
            skipped=tuple(survey.skipped),
            warnings=(*survey.warnings, *self._warnings),
            left_out=dict(+survey.left_out),
            held=self._counts["held"],
        )


def _expected_chars(path: Path, row: DocumentRow) -> int:
    is_packed = path.suffix.lower() in _PACKED.split()
    return _FILE_CHARS + row.size_bytes // (_PACKED_BYTES_PER_CHAR if is_packed else 1)
