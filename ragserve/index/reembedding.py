"""Changes an index's embedder from its stored passages, with no need of the files. For the writer only.

The new vectors gather in a table of their own, so the index answers as before and an interrupted run resumes.
One transaction then puts them in place, with the model's name and new partitions.
"""

import time
from sqlite3 import Connection

from ragserve.index.binding import NamedEmbedder
from ragserve.index.database import commit, count_passages, pack
from ragserve.index.writer import COMMIT_INTERVAL_S, EMBED_BATCH, Writer, embedded_text
from ragserve.records import Progress

_TASK = "Embedding passages"
_WAITING = """SELECT id, digest, title, text FROM passages
              WHERE id > ? AND digest NOT IN (SELECT digest FROM next_vectors) ORDER BY id LIMIT ?"""


def reembed(db: Connection, writer: Writer, embedder: NamedEmbedder, progress: Progress) -> list[str]:
    """Returns any warnings."""
    writer.compact()  # Drafts go, so that every passage is one that can be found.
    db.execute("CREATE TABLE IF NOT EXISTS next_vectors (digest BLOB PRIMARY KEY, model BLOB, vector BLOB, is_cut INT)")
    db.execute(
        "DELETE FROM next_vectors WHERE model != ? OR digest NOT IN (SELECT digest FROM passages)", (embedder.id,)
    )
    model, total = embedder.model, count_passages(db)
    done, last, committed_at = db.execute("SELECT count(*) FROM next_vectors").fetchone()[0], 0, time.monotonic()
    while rows := db.execute(_WAITING, (last, EMBED_BATCH)).fetchall():
        progress(_TASK, done, total)
        texts = [embedded_text(title, text) for _, _, title, text in rows]
        for row, text, vector in zip(rows, texts, writer.embed(model, texts), strict=True):
            is_cut = len(model.tokenizer.encode(text)) > model.passage_tokens
            db.execute("INSERT INTO next_vectors VALUES (?, ?, ?, ?)", (row[1], embedder.id, pack(vector), is_cut))
        done, last = done + len(rows), rows[-1][0]
        if time.monotonic() - committed_at >= COMMIT_INTERVAL_S:
            commit(db)
            committed_at = time.monotonic()
    progress(_TASK, total, total)
    commit(db)

    db.execute("DELETE FROM vectors")
    db.execute("INSERT INTO vectors SELECT id, vector FROM passages JOIN next_vectors USING (digest) ORDER BY id")
    too_long = db.execute(
        """UPDATE documents SET reader_version = '' WHERE id IN (
               SELECT document FROM next_vectors JOIN passages USING (digest) JOIN occurrences ON passage = passages.id
               WHERE is_cut)"""
    ).rowcount
    db.execute("DROP TABLE next_vectors")
    embedder.bind(db, replace=True)
    writer.recluster()
    writer.publish(is_last=True)
    warning = (
        f"{too_long} document(s) have passages longer than {embedder.name} is given, and their ends may be found only "
        "by their words; `ragserve ingest` cuts them afresh"
    )
    return [warning] if too_long else []
