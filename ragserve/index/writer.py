"""Changes the store, on the thread that holds the writer's lock.

A document is first a draft: its passages are embedded and stored over as many commits as it takes, out of sight.
One transaction then publishes it in place of its old version. So a reader sees it wholly old or wholly new, and a
run that follows an interruption finds the embeddings already there.
"""

import hashlib
import math
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import starmap, zip_longest
from operator import ne

from ragserve.documents.extents import Passage
from ragserve.index import cells
from ragserve.index.database import Database, Vectors, new_version, pack
from ragserve.index.embedder import Embedder, NamedEmbedder
from ragserve.index.folder import Index
from ragserve.index.partitions import UNASSIGNED, Clustering
from ragserve.index.schema import Extents, uid_of
from ragserve.index.words import count_words, indexed_words
from ragserve.records import Progress
from ragserve.threads import Check

COMMIT_INTERVAL_S = 2.0
EMBED_BATCH = 128
_MERGE_SHARE = 0.25  # The keyword index is merged into one segment once this share of it has changed.
_TASK = "Embedding passages"
_WAITING = """SELECT id, digest, title, text FROM passages
              WHERE id > ? AND digest NOT IN (SELECT digest FROM next_vectors) ORDER BY id LIMIT ?"""


@dataclass(frozen=True)
class DocumentRow:
    """The columns of `documents`, which docs/index.md describes."""

    source: str
    digest: bytes = b""
    size_bytes: int = 0
    name: str = ""
    target: str | None = None
    modified_ns: int | None = None
    stamp: str | None = None
    warnings: str = "[]"
    reader_version: str = ""
    metadata: str = "{}"


class Writer:
    """`embed` embeds passages with a model, on whichever device."""

    def __init__(
        self, db: Database, index: Index, progress: Progress, embed: Callable[[Embedder, list[str]], Vectors]
    ) -> None:
        self.batch_chars = math.inf  # Another change may wait for one batch, and larger ones waste less on padding.
        self.is_awaited = False  # By a client, whose request must cost only what it changes, and so ignores drift.
        self._db, self._index, self._progress, self._embed = db, index, progress, embed
        self._clustering = Clustering(db, index.layout, progress)
        self._unembedded: dict[int, str] = {}
        self._finished: list[tuple[int, DocumentRow]] = []  # Drafts that wait only for embeddings.
        self._shrunk: set[int] = set()  # Partitions, which are counted once for each commit.
        self._changed = False
        self._commit_due = time.monotonic() + COMMIT_INTERVAL_S

    def put(self, passages: Iterable[Passage], describe: Callable[[], DocumentRow]) -> bool:
        """Adds or replaces a document, described once it has been read. If either raises, the old version stays.

        Returns whether its bytes or passages differ from those of the old version.
        """
        db = self._db
        extents = Extents(db, draft := db.run("INSERT INTO documents DEFAULT VALUES").lastrowid or 0)
        for position, passage in enumerate(passages):
            extents.note(position, passage.continues)
            db.run("INSERT INTO occurrences VALUES (?, ?, ?, ?)", draft, position, self._store(passage), passage.page)
            if len(self._unembedded) >= EMBED_BATCH or sum(map(len, self._unembedded.values())) >= self.batch_chars:
                self._flush()
        document = describe()
        old = db.value("SELECT id FROM documents WHERE source = ? AND digest = ?", document.source, document.digest)
        rows = "SELECT passage, page FROM occurrences WHERE document = ? ORDER BY position"
        is_new = not old or any(starmap(ne, zip_longest(db.run(rows, old), db.run(rows, draft))))
        self._finished.append((draft, document))
        if len(self._finished) >= EMBED_BATCH:
            self._flush()
        return is_new

    def publish(self, is_last: bool = False) -> None:
        """Commits all that has been put or removed. `is_last` says that no more is coming."""
        self._flush()
        self._commit(is_last)

    def relocate(self, source: str, row: DocumentRow) -> None:
        """Records where a document's file now is and how it is dated, when its content is the same."""
        query = "SELECT id, source, name, target, modified_ns FROM documents WHERE source = ?"
        document, *shown = self._db.run(query, source).fetchone()
        self._place(document, row)
        self._changed |= shown != [row.source, row.name, row.target, row.modified_ns]

    def withdraw(self, source: str) -> None:
        """Deletes a document, and hides those of its passages that no other published document holds."""
        db = self._db
        if not (document := db.value("SELECT id FROM documents WHERE source = ?", source)):
            return
        leaving = """SELECT passage FROM occurrences AS own WHERE document = ?1 AND NOT EXISTS (
                         SELECT 1 FROM occurrences AS other JOIN documents ON documents.id = other.document
                         WHERE other.passage = own.passage AND other.document != ?1 AND passages IS NOT NULL)"""
        self._shrunk.update(db.column(f"SELECT DISTINCT partition FROM members WHERE passage IN ({leaving})", document))
        self._set_searchable(leaving, document, False)
        self._delete(document)
        self._changed = True

    def remove(self, sources: Iterable[str], check: Check) -> None:
        self._flush()  # A passage that has moved to a new document then stays where it is.
        for source in sources:
            check()
            self.withdraw(source)
            self._commit_if_due()

    def reembed(self, embedder: NamedEmbedder) -> list[str]:
        """Changes the embedder from the stored passages, with no need of the files, and returns any warnings.

        The new vectors gather in a table of their own, so the index answers as before and an interrupted run resumes.
        One transaction then puts them in place, with the model's name and new partitions.
        """
        db, model = self._db, embedder.model
        self.compact()  # Drafts go, so that every passage is one that can be found.
        db.run("CREATE TABLE IF NOT EXISTS next_vectors (digest BLOB PRIMARY KEY, model BLOB, vector BLOB, is_cut INT)")
        db.run("DELETE FROM next_vectors WHERE model != ? OR digest NOT IN (SELECT digest FROM passages)", embedder.id)
        total, done, last = db.count_passages(), db.value("SELECT count(*) FROM next_vectors"), 0
        while rows := db.run(_WAITING, last, EMBED_BATCH).fetchall():
            self._progress(_TASK, done, total)
            texts = [_embedded_text(title, text) for _, _, title, text in rows]
            for row, text, vector in zip(rows, texts, self._embed(model, texts), strict=True):
                is_cut = len(model.tokenizer.encode(text)) > model.passage_tokens
                db.run("INSERT INTO next_vectors VALUES (?, ?, ?, ?)", row[1], embedder.id, pack(vector), is_cut)
            done, last = done + len(rows), rows[-1][0]
            self._commit_if_due()
        self._progress(_TASK, total, total)
        db.commit_and_go_on()

        db.run("DELETE FROM vectors")
        db.run("INSERT INTO vectors SELECT id, vector FROM passages JOIN next_vectors USING (digest) ORDER BY id")
        cut = "SELECT id FROM next_vectors JOIN passages USING (digest) WHERE is_cut"
        holders = f"SELECT document FROM occurrences WHERE passage IN ({cut})"
        too_long = db.run(f"UPDATE documents SET reader_version = '' WHERE id IN ({holders})").rowcount
        db.run("DROP TABLE next_vectors")
        db.run("DELETE FROM partitions")
        db.run("UPDATE members SET partition = ?", UNASSIGNED)
        embedder.bind(db)
        self._changed = True
        self.publish(is_last=True)
        warning = (
            f"{too_long} document(s) have passages longer than {embedder.name} is given, and their ends may be "
            "found only by their words; `ragserve ingest` cuts them afresh"
        )
        return [warning] if too_long else []

    def compact(self) -> None:
        """Drops drafts and unused passages, and writes the partitions' files. No document may be half put."""
        db = self._db
        for draft in db.column("SELECT id FROM documents WHERE source IS NULL"):
            self._delete(draft)
        for rows in ("vectors WHERE passage", "blocks WHERE passage", "passages WHERE id", "members WHERE passage"):
            db.run(f"DELETE FROM {rows} IN (SELECT passage FROM members WHERE partition IS NULL)")
        if (db.meta("keyword_changes") or 0) > _MERGE_SHARE * db.count_passages():
            self._progress("Compacting the keyword index", 0, 1)
            db.run("INSERT INTO keywords (keywords) VALUES ('optimize')")
            db.set_meta("keyword_changes", 0)
            self._progress("Compacting the keyword index", 1, 1)
        db.commit_and_go_on()
        if self._index.layout.write_files(db, self._progress):
            db.set_meta("version", new_version())
        db.commit_and_go_on()

    def _store(self, passage: Passage) -> int:
        """The passage's id. Equal passages share one row, and so one embedding."""
        db, digest = self._db, hashlib.sha256(f"{passage.title}\0{passage.text}".encode()).digest()[:16]
        if not (passage_id := db.value("SELECT id FROM passages WHERE digest = ?", digest)):
            insert = "INSERT INTO passages (digest, title, text) VALUES (?, ?, ?)"
            passage_id = db.run(insert, digest, passage.title, passage.text).lastrowid or 0
            self._unembedded[passage_id] = _embedded_text(passage.title, passage.text)
        db.run("DELETE FROM blocks WHERE passage = ?", passage_id)  # A better reader may know more.
        db.executemany("INSERT INTO blocks VALUES (?, ?, ?, ?)", [(passage_id, *block) for block in passage.blocks])
        return passage_id

    def _flush(self) -> None:
        """Embeds what waits, and publishes the drafts that this completes."""
        db = self._db
        if self._unembedded:
            embedder = self._index.embedder(db)
            if db.meta("embedder") is None:
                embedder.bind(db)
            vectors = map(pack, self._embed(embedder.model, list(self._unembedded.values())))
            db.executemany("INSERT INTO vectors VALUES (?, ?)", zip(self._unembedded, vectors, strict=True))
            db.executemany("INSERT INTO members VALUES (?, NULL)", zip(self._unembedded))
            self._unembedded.clear()
        for draft, document in self._finished:
            self._publish(draft, document)
        self._finished.clear()
        self._commit_if_due()

    def _publish(self, draft: int, document: DocumentRow) -> None:
        arriving = """SELECT passage FROM members WHERE +partition IS NULL
                      AND passage IN (SELECT passage FROM occurrences WHERE document = ?1)"""
        self._set_searchable(arriving, draft, True)
        # A count marks the draft as published, so withdrawing the old version spares the passages they share.
        update = """UPDATE documents SET passages = (SELECT count(*) FROM occurrences WHERE document = :id),
                    digest = :digest, size_bytes = :size_bytes, warnings = :warnings, reader_version = :reader_version,
                    metadata = :metadata WHERE id = :id"""
        self._db.execute(update, vars(document) | {"id": draft})
        self.withdraw(document.source)
        self._place(draft, document)
        self._changed = True

    def _place(self, document: int, row: DocumentRow) -> None:
        update = """UPDATE documents SET source = :source, uid = :uid, name = :name, target = :target,
                    modified_ns = :modified_ns, stamp = :stamp WHERE id = :id"""
        self._db.execute(update, vars(row) | {"id": document, "uid": uid_of(row.source)})
        self._db.run("INSERT OR REPLACE INTO names (rowid, name) VALUES (?, ?)", document, indexed_words(row.name))

    def _set_searchable(self, passages: str, document: int, is_searchable: bool) -> None:
        """Puts the passages that a query selects into the keyword index and the partitions, or takes them out."""
        db, command = self._db, None if is_searchable else "delete"
        query = f"SELECT id, title, text FROM passages WHERE id IN ({passages}) ORDER BY id"
        for passage, *texts in db.run(query, document):
            words = list(map(indexed_words, texts))
            db.run("INSERT INTO keywords (keywords, rowid, title, text) VALUES (?, ?, ?, ?)", command, passage, *words)
            if is_searchable:
                db.run("INSERT INTO lengths VALUES (?, ?)", passage, count_words(*words))
            else:
                db.run("DELETE FROM lengths WHERE passage = ?", passage)
        update = f"UPDATE members SET partition = ?2 WHERE passage IN ({passages})"
        changed = db.run(update, document, UNASSIGNED if is_searchable else None).rowcount
        db.set_meta("keyword_changes", (db.meta("keyword_changes") or 0) + changed)

    def _delete(self, document: int) -> None:
        for rows in ("occurrences WHERE document", "extents WHERE document", "names WHERE rowid", "documents WHERE id"):
            self._db.run(f"DELETE FROM {rows} = ?", document)

    def _commit_if_due(self) -> None:
        if time.monotonic() >= self._commit_due:
            self._commit(is_last=False)

    def _commit(self, is_last: bool) -> None:
        db, started = self._db, time.monotonic()
        self._clustering.recount(list(self._shrunk))
        self._shrunk.clear()
        afresh = not self.is_awaited and self._clustering.has_drifted(is_last)
        # A partition without a file shows a run that did not finish.
        if self._changed or (is_last and (afresh or db.value("SELECT 1 FROM partitions WHERE checksum IS NULL"))):
            self._clustering.rebalance(afresh)
            db.set_meta("version", new_version())
        db.commit_and_go_on()
        if self._changed:
            self._changed = False
            cells.prune(self._index.folder, db)
        # A commit touches more pages as the index grows, so they are spaced out to take about a tenth of the time.
        now = time.monotonic()
        self._commit_due = now + max(COMMIT_INTERVAL_S, 10 * min(now - started, COMMIT_INTERVAL_S))


def _embedded_text(title: str, text: str) -> str:
    return f"{title}\n{text}" if title else text
