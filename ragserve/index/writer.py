"""Changes the store, on the thread that holds the writer's lock.

A document is first a draft: its passages are embedded and stored over as many commits as it takes, out of sight.
One transaction then publishes it in place of its old version. So a reader sees it wholly old or wholly new, and a
run that follows an interruption finds the embeddings already there.
"""

import hashlib
import json
import math
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import KW_ONLY, dataclass, field
from itertools import starmap, zip_longest
from operator import ne
from sqlite3 import Connection

from ragserve.documents import Passage
from ragserve.index import cells
from ragserve.index.binding import NamedEmbedder
from ragserve.index.clustering import UNASSIGNED, Clustering
from ragserve.index.database import Vectors, commit, count_passages, get_meta, new_version, pack, set_meta
from ragserve.index.embedder import Embedder
from ragserve.index.folder import Index
from ragserve.index.schema import Extents, new_uid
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
class Location:
    """The columns of `documents` that can change while a file's content stays the same."""

    source: str
    _: KW_ONLY
    name: str = ""
    target: str | None = None
    modified_ns: int | None = None
    stamp: str | None = None


@dataclass(frozen=True)
class DocumentRow(Location):
    """The columns of `documents`, which docs/index.md describes."""

    digest: bytes
    size_bytes: int
    warnings: tuple[str, ...] = ()
    reader_version: str = ""
    metadata: Mapping[str, str] = field(default_factory=dict)


def embedded_text(title: str, text: str) -> str:
    return f"{title}\n{text}" if title else text


Embed = Callable[[Embedder, list[str]], Vectors]
"""Embeds passages with that model, on whichever device."""


class Writer:
    def __init__(self, db: Connection, index: Index, progress: Progress, embed: Embed) -> None:
        self.embed = embed
        self.batch_chars = math.inf  # Another change may wait for one batch, and larger ones waste less on padding.
        self.is_awaited = False  # By a client, whose request must cost only what it changes.
        self._db, self._index, self._progress = db, index, progress
        self._clustering = Clustering(db, index.layout, progress)
        self._unembedded: dict[int, str] = {}
        self._finished: list[tuple[int, DocumentRow]] = []  # Drafts that wait only for embeddings.
        self._changed = False
        self._commit_due = time.monotonic() + COMMIT_INTERVAL_S
        db.create_function("indexed_words", 1, indexed_words, deterministic=True)

    def put(self, passages: Iterable[Passage], describe: Callable[[], DocumentRow]) -> bool:
        """Adds or replaces a document, described once it has been read. If either raises, the old version stays.

        Returns whether its bytes or passages differ from those of the old version.
        """
        draft = self._db.execute("INSERT INTO documents DEFAULT VALUES").lastrowid
        assert draft is not None
        extents = Extents(self._db, draft)
        for position, passage in enumerate(passages):
            extents.note(position, passage.continues)
            row = (draft, position, self._store(passage), passage.page)
            self._db.execute("INSERT INTO occurrences VALUES (?, ?, ?, ?)", row)
            if len(self._unembedded) >= EMBED_BATCH or sum(map(len, self._unembedded.values())) >= self.batch_chars:
                self._flush()
        document = describe()
        is_new = self._differs(draft, document)
        self._finished.append((draft, document))
        if len(self._finished) >= EMBED_BATCH:
            self._flush()
        return is_new

    def publish(self, is_last: bool = False) -> None:
        """Commits all that has been put or removed. `is_last` says that no more is coming."""
        self._flush()
        self._commit(is_last)

    def touch(self, place: Location) -> None:
        """Records what has changed about a document whose content has not."""
        update = """UPDATE documents SET name = :name, target = :target, modified_ns = :modified_ns
                    WHERE source = :source AND (name, target, modified_ns) IS NOT (:name, :target, :modified_ns)"""
        if self._db.execute(update, vars(place)).rowcount:
            self._index_name(place.source)
            self._changed = True
        self._db.execute("UPDATE documents SET stamp = :stamp WHERE source = :source", vars(place))

    def move(self, source: str, place: Location) -> None:
        """Gives a document a source that no other has."""
        update = "UPDATE documents SET source = ?, uid = ? WHERE source = ?"
        self._db.execute(update, (place.source, new_uid(place.source), source))
        self.touch(place)
        self._changed = True

    def reembed(self, embedder: NamedEmbedder) -> list[str]:
        """Changes the embedder from the stored passages, with no need of the files, and returns any warnings.

        The new vectors gather in a table of their own, so the index answers as before and an interrupted run resumes.
        One transaction then puts them in place, with the model's name and new partitions.
        """
        db, progress = self._db, self._progress
        self.compact()  # Drafts go, so that every passage is one that can be found.
        columns = "digest BLOB PRIMARY KEY, model BLOB, vector BLOB, is_cut INT"
        db.execute(f"CREATE TABLE IF NOT EXISTS next_vectors ({columns})")
        stale = "model != ? OR digest NOT IN (SELECT digest FROM passages)"
        db.execute(f"DELETE FROM next_vectors WHERE {stale}", (embedder.id,))
        model, total = embedder.model, count_passages(db)
        done, last = db.execute("SELECT count(*) FROM next_vectors").fetchone()[0], 0
        while rows := db.execute(_WAITING, (last, EMBED_BATCH)).fetchall():
            progress(_TASK, done, total)
            texts = [embedded_text(title, text) for _, _, title, text in rows]
            for row, text, vector in zip(rows, texts, self.embed(model, texts), strict=True):
                is_cut = len(model.tokenizer.encode(text)) > model.passage_tokens
                db.execute("INSERT INTO next_vectors VALUES (?, ?, ?, ?)", (row[1], embedder.id, pack(vector), is_cut))
            done, last = done + len(rows), rows[-1][0]
            self._commit_if_due()
        progress(_TASK, total, total)
        commit(db)

        db.execute("DELETE FROM vectors")
        db.execute("INSERT INTO vectors SELECT id, vector FROM passages JOIN next_vectors USING (digest) ORDER BY id")
        too_long = db.execute(
            """UPDATE documents SET reader_version = '' WHERE id IN (
                   SELECT document FROM next_vectors JOIN passages USING (digest)
                   JOIN occurrences ON passage = passages.id WHERE is_cut)"""
        ).rowcount
        db.execute("DROP TABLE next_vectors")
        embedder.bind(db, replace=True)
        self._clustering.start_afresh()
        self._changed = True
        self.publish(is_last=True)
        warning = (
            f"{too_long} document(s) have passages longer than {embedder.name} is given, and their ends may be "
            "found only by their words; `ragserve ingest` cuts them afresh"
        )
        return [warning] if too_long else []

    def remove(self, sources: Iterable[str], check: Check) -> None:
        self._flush()  # A passage that has moved to a new document then stays where it is.
        for source in sources:
            check()
            self.withdraw(source)
            self._commit_if_due()

    def compact(self) -> None:
        """Drops drafts and unused passages, and writes the partitions' files. No document may be half put."""
        db = self._db
        for (draft,) in db.execute("SELECT id FROM documents WHERE source IS NULL").fetchall():
            self._delete(draft)
        unused = "(SELECT passage FROM members WHERE partition IS NULL)"
        db.execute(f"DELETE FROM vectors WHERE passage IN {unused}")
        db.execute(f"DELETE FROM blocks WHERE passage IN {unused}")
        db.execute(f"DELETE FROM passages WHERE id IN {unused}")
        db.execute("DELETE FROM members WHERE partition IS NULL")
        if get_meta(db, "keyword_changes", 0) > _MERGE_SHARE * count_passages(db):
            self._progress("Compacting the keyword index", 0, 1)
            db.execute("INSERT INTO keywords (keywords) VALUES ('optimize')")
            set_meta(db, "keyword_changes", 0)
            self._progress("Compacting the keyword index", 1, 1)
        commit(db)
        if self._index.files.write_all(db, self._index.layout, self._progress):
            set_meta(db, "version", new_version())
        commit(db)

    def _differs(self, draft: int, document: DocumentRow) -> bool:
        query = "SELECT id FROM documents WHERE source = ? AND digest = ?"
        old = self._db.execute(query, (document.source, document.digest)).fetchone()
        rows = "SELECT passage, page FROM occurrences WHERE document = ? ORDER BY position"
        return not old or any(starmap(ne, zip_longest(self._db.execute(rows, old), self._db.execute(rows, (draft,)))))

    def _store(self, passage: Passage) -> int:
        """The passage's id. Equal passages share one row, and so one embedding."""
        digest = hashlib.sha256(f"{passage.title}\0{passage.text}".encode()).digest()[:16]
        if known := self._db.execute("SELECT id FROM passages WHERE digest = ?", (digest,)).fetchone():
            passage_id = known[0]
        else:
            insert = "INSERT INTO passages (digest, title, text) VALUES (?, ?, ?)"
            passage_id = self._db.execute(insert, (digest, passage.title, passage.text)).lastrowid
            assert passage_id is not None
            self._unembedded[passage_id] = embedded_text(passage.title, passage.text)
        self._db.execute("DELETE FROM blocks WHERE passage = ?", (passage_id,))  # A better reader may know more.
        self._db.executemany("INSERT INTO blocks VALUES (?, ?, ?, ?)", [(passage_id, *b) for b in passage.blocks])
        return passage_id

    def _flush(self) -> None:
        """Embeds what waits, and publishes the drafts that this completes."""
        if self._unembedded:
            embedder = self._index.embedder(self._db)
            embedder.bind(self._db)
            vectors = map(pack, self.embed(embedder.model, list(self._unembedded.values())))
            self._db.executemany("INSERT INTO vectors VALUES (?, ?)", zip(self._unembedded, vectors, strict=True))
            self._db.executemany("INSERT INTO members VALUES (?, NULL)", zip(self._unembedded))
            self._unembedded.clear()
        for draft, document in self._finished:
            self._publish(draft, document)
        self._finished.clear()
        self._commit_if_due()

    def _publish(self, draft: int, document: DocumentRow) -> None:
        db = self._db
        arriving = """SELECT passage FROM members WHERE +partition IS NULL
                      AND passage IN (SELECT passage FROM occurrences WHERE document = ?)"""
        self._change_keywords(arriving, draft, are_leaving=False)
        db.execute(f"UPDATE members SET partition = {UNASSIGNED} WHERE passage IN ({arriving})", (draft,))
        # A count marks the draft as published, so withdrawing the old version spares the passages they share.
        db.execute(
            """UPDATE documents SET digest = :digest, size_bytes = :size_bytes, warnings = :warnings, name = :name,
               target = :target, modified_ns = :modified_ns, stamp = :stamp, reader_version = :reader_version,
               metadata = :metadata, passages = (SELECT count(*) FROM occurrences WHERE document = :id)
               WHERE id = :id""",
            vars(document)
            | {"id": draft, "warnings": json.dumps(document.warnings), "metadata": json.dumps(dict(document.metadata))},
        )
        old = db.execute("SELECT uid FROM documents WHERE source = ?", (document.source,)).fetchone()
        self.withdraw(document.source)
        uid = old[0] if old else new_uid(document.source)
        db.execute("UPDATE documents SET source = ?, uid = ? WHERE id = ?", (document.source, uid, draft))
        self._index_name(document.source)
        self._changed = True

    def _index_name(self, source: str) -> None:
        select = "SELECT id, indexed_words(name) FROM documents WHERE source = ?"
        self._db.execute(f"INSERT OR REPLACE INTO names (rowid, name) {select}", (source,))

    def withdraw(self, source: str) -> None:
        """Deletes a document, and hides those of its passages that no other published document holds."""
        db = self._db
        found = db.execute("SELECT id FROM documents WHERE source = ?", (source,)).fetchone()
        if not found:
            return
        leaving = """SELECT passage FROM occurrences AS own WHERE document = ?1 AND NOT EXISTS (
                         SELECT 1 FROM occurrences AS other JOIN documents ON documents.id = other.document
                         WHERE other.passage = own.passage AND other.document != ?1 AND passages IS NOT NULL)"""
        self._change_keywords(leaving, found[0], are_leaving=True)
        losses = f"SELECT partition, count(*) FROM members WHERE passage IN ({leaving}) GROUP BY partition"
        for partition_id, count in db.execute(losses, found).fetchall():
            self._clustering.note_change(partition_id, -count)
        db.execute(f"UPDATE members SET partition = NULL WHERE passage IN ({leaving})", found)
        self._delete(found[0])
        self._changed = True

    def _change_keywords(self, passages_query: str, document: int, *, are_leaving: bool) -> None:
        db, changed = self._db, 0
        query = f"SELECT id, indexed_words(title), indexed_words(text) FROM passages WHERE id IN ({passages_query})"
        for passage, *texts in db.execute(f"{query} ORDER BY id", (document,)):
            row = ("delete" if are_leaving else None, passage, *texts)
            db.execute("INSERT INTO keywords (keywords, rowid, title, text) VALUES (?, ?, ?, ?)", row)
            if are_leaving:
                db.execute("DELETE FROM lengths WHERE passage = ?", (passage,))
            else:
                db.execute("INSERT INTO lengths VALUES (?, ?)", (passage, count_words(*texts)))
            changed += 1
        set_meta(db, "keyword_changes", get_meta(db, "keyword_changes", 0) + changed)

    def _delete(self, document: int) -> None:
        self._db.execute("DELETE FROM occurrences WHERE document = ?", (document,))
        self._db.execute("DELETE FROM extents WHERE document = ?", (document,))
        self._db.execute("DELETE FROM names WHERE rowid = ?", (document,))
        self._db.execute("DELETE FROM documents WHERE id = ?", (document,))

    def _commit_if_due(self) -> None:
        if time.monotonic() >= self._commit_due:
            self._commit()

    def _commit(self, is_last: bool = False) -> None:
        started = time.monotonic()
        db, clustering, files = self._db, self._clustering, self._index.files
        has_arrears = is_last and (files.are_behind(db) or (not self.is_awaited and clustering.has_drifted()))
        if self._changed or has_arrears:
            clustering.rebalance(is_last, self.is_awaited)
            set_meta(db, "version", new_version())
        commit(db)
        if self._changed:
            self._changed = False
            cells.prune(self._index.folder, db)
        # A commit touches more pages as the index grows, so they are spaced out to take about a tenth of the time.
        now = time.monotonic()
        self._commit_due = now + max(COMMIT_INTERVAL_S, 10 * min(now - started, COMMIT_INTERVAL_S))
