"""The tables of an index, and how those of an older format become today's. docs/index.md describes each column."""

import hashlib
import os
from collections.abc import Iterable, Iterator
from itertools import takewhile
from pathlib import PurePath
from sqlite3 import Connection

from ragserve.documents.extents import Passage, continued, guess_blocks
from ragserve.index.sources import as_text
from ragserve.index.words import count_words, indexed_words
from ragserve.records import ExtentKind

FORMAT = 3
APPLICATION_ID = int.from_bytes(b"RAGS")

_TOKENIZER = "tokenize = 'porter unicode61 remove_diacritics 0'"  # The words arrive folded.
_DEEPEST_GUESSED_NAME = 3
_SINCE_FORMAT_1 = """
CREATE TABLE meta (key TEXT PRIMARY KEY, value NOT NULL) WITHOUT ROWID;
CREATE TABLE passages (id INTEGER PRIMARY KEY, digest BLOB NOT NULL UNIQUE, title TEXT NOT NULL, text TEXT NOT NULL);
CREATE TABLE vectors (passage INTEGER PRIMARY KEY, vector BLOB NOT NULL);
CREATE TABLE occurrences (
    document INTEGER, position INTEGER, passage INTEGER NOT NULL, page INTEGER, PRIMARY KEY (document, position)
) WITHOUT ROWID;
CREATE INDEX occurrences_by_passage ON occurrences (passage);
CREATE TABLE members (
    passage INTEGER PRIMARY KEY,
    partition INTEGER  -- NULL while no published document holds the passage
);
CREATE INDEX members_by_partition ON members (partition);
CREATE TABLE partitions (
    id INTEGER PRIMARY KEY,
    centroid BLOB NOT NULL,
    size INTEGER NOT NULL,
    version TEXT NOT NULL,
    checksum INTEGER  -- NULL until this version's file is written
);
"""
_SINCE_FORMAT_2 = (
    """CREATE TABLE {schema}.documents (
        id INTEGER PRIMARY KEY,
        source TEXT UNIQUE,  -- NULL while the document is a draft
        digest BLOB,
        size_bytes INTEGER,
        passages INTEGER,
        warnings TEXT,
        uid TEXT UNIQUE,
        name TEXT,
        target TEXT,
        modified_ns INTEGER,
        stamp TEXT,
        reader_version TEXT NOT NULL DEFAULT '',
        metadata TEXT NOT NULL DEFAULT '{{}}'
    )""",
    "CREATE INDEX {schema}.documents_by_name ON documents (name)",
    "CREATE INDEX {schema}.documents_by_content ON documents (size_bytes, digest)",
    """CREATE TABLE {schema}.skipped (
        source TEXT PRIMARY KEY, reason TEXT NOT NULL, stamp TEXT, reader_version TEXT, had INTEGER
    ) WITHOUT ROWID""",
    "CREATE TABLE {schema}.roots (source TEXT PRIMARY KEY, settings TEXT NOT NULL DEFAULT '{{}}') WITHOUT ROWID",
    "CREATE TABLE {schema}.removed (source TEXT PRIMARY KEY) WITHOUT ROWID",
    """CREATE TABLE {schema}.blocks (
        passage INTEGER, start INTEGER, stop INTEGER NOT NULL, kind TEXT NOT NULL, PRIMARY KEY (passage, start)
    ) WITHOUT ROWID""",
    f"CREATE VIRTUAL TABLE {{schema}}.keywords USING fts5(title, text, content = '', {_TOKENIZER})",
    f"CREATE VIRTUAL TABLE {{schema}}.names USING fts5(name, {_TOKENIZER})",
)
_SINCE_FORMAT_3 = (
    """CREATE TABLE {schema}.extents (
        document INTEGER, kind TEXT, first INTEGER, last INTEGER NOT NULL, PRIMARY KEY (document, kind, first)
    ) WITHOUT ROWID""",
    "ALTER TABLE {schema}.skipped ADD COLUMN cause TEXT",
    "ALTER TABLE {schema}.skipped RENAME COLUMN had TO held_since",
    "UPDATE {schema}.skipped SET held_since = NULL, cause = substr(reason, 1, instr(reason, ':') - 1)",
    "CREATE TABLE {schema}.lengths (passage INTEGER PRIMARY KEY, words INTEGER NOT NULL)",
    "CREATE TABLE {schema}.folders (source TEXT PRIMARY KEY, mount TEXT NOT NULL, inode TEXT NOT NULL) WITHOUT ROWID",
)


class Extents:
    """Records the tables, lists and sections of a document that span several passages, which it is told in order."""

    def __init__(self, db: Connection, document: int) -> None:
        self._db, self._document = db, document
        self._firsts: dict[ExtentKind, int] = {}

    def note(self, position: int, continues: Iterable[ExtentKind]) -> None:
        self._firsts = {kind: self._firsts.get(kind, position - 1) for kind in continues}
        rows = [(self._document, kind, first, position) for kind, first in self._firsts.items()]
        self._db.executemany("INSERT OR REPLACE INTO extents VALUES (?, ?, ?, ?)", rows)


def create(db: Connection) -> None:
    db.executescript(f"PRAGMA auto_vacuum = INCREMENTAL; PRAGMA journal_mode = WAL; BEGIN; {_SINCE_FORMAT_1}")
    for statement in _SINCE_FORMAT_2 + _SINCE_FORMAT_3:
        db.execute(statement.format(schema="main"))
    db.execute(f"PRAGMA application_id = {APPLICATION_ID}")
    db.execute(f"PRAGMA user_version = {FORMAT}")
    db.commit()


def format_of(db: Connection) -> int:
    return int(db.execute("PRAGMA main.user_version").fetchone()[0])


def uid_of(source: str) -> str:
    """A document's id, which is the same in all its versions and in every copy of an index."""
    return hashlib.sha256(source.encode()).hexdigest()[:16]


def upgrade(db: Connection, *, in_place: bool) -> None:
    """Derives today's format from an older one, inside the caller's transaction, and so wholly or not at all.

    Where the file cannot be written, the new tables are temporary ones, which hide their namesakes on this connection.
    """
    schema = "main" if in_place else "temp"
    if format_of(db) < 2:
        _add_format_2(db, schema)
    _add_format_3(db, schema)
    if in_place:
        db.execute(f"PRAGMA user_version = {FORMAT}")


def prepare_to_search(db: Connection) -> None:
    """Makes the tables of one connection: any that its format lacks, and those that list where each stem occurs."""
    if (found := format_of(db)) < FORMAT:
        upgrade(db, in_place=False)
    schema = "temp" if found < 2 else "main"
    db.execute(f"CREATE VIRTUAL TABLE temp.keyword_words USING fts5vocab({schema}, keywords, instance)")
    db.execute(f"CREATE VIRTUAL TABLE temp.typed USING fts5(text, {_TOKENIZER})")  # To stem a question's words.
    db.execute("CREATE VIRTUAL TABLE temp.typed_words USING fts5vocab(temp, typed, instance)")


def _add_format_2(db: Connection, schema: str) -> None:
    db.execute("CREATE TEMP TABLE old_documents AS SELECT * FROM main.documents")
    if schema == "main":
        db.execute("DROP TABLE documents")
        db.execute("DROP TABLE keywords")
    for statement in _SINCE_FORMAT_2:
        db.execute(statement.format(schema=schema))

    outside = "SELECT min(source), max(source) FROM old_documents WHERE is_absolute(source)"
    db.create_function("is_absolute", 1, lambda source: source is not None and PurePath(source).is_absolute())
    shared = shared_folders(*(PurePath(end or "") for end in db.execute(outside).fetchone()))
    db.create_function("guessed_name", 1, lambda source: source and _guessed_name(PurePath(source), len(shared)))
    db.create_function("target_of", 1, _target_of)
    db.create_function("uid_of", 1, lambda source: source and uid_of(source))
    db.create_function("indexed_words", 1, indexed_words)
    db.execute(
        """INSERT INTO documents (id, source, digest, size_bytes, passages, warnings, uid, name, target)
           SELECT *, uid_of(source), guessed_name(source), target_of(source) FROM old_documents"""
    )
    db.execute("DROP TABLE old_documents")
    db.execute("INSERT INTO names (rowid, name) SELECT id, indexed_words(name) FROM documents WHERE name IS NOT NULL")
    db.execute(
        """INSERT INTO keywords (rowid, title, text) SELECT id, indexed_words(title), indexed_words(text)
           FROM passages JOIN members ON passage = id WHERE partition IS NOT NULL ORDER BY id"""
    )
    for passage, text in db.execute("SELECT id, text FROM passages WHERE instr(text, '|')"):
        db.executemany("INSERT INTO blocks VALUES (?, ?, ?, ?)", [(passage, *block) for block in guess_blocks(text)])


def _add_format_3(db: Connection, schema: str) -> None:
    """Passages in a row under one title were one section, and their edges show the tables and lists."""
    if schema == "temp" and format_of(db) == 2:
        db.execute("CREATE TEMP TABLE skipped AS SELECT * FROM main.skipped")
    for statement in _SINCE_FORMAT_3:
        db.execute(statement.format(schema=schema))
    searchable = "SELECT id, title, text FROM passages JOIN members ON passage = id WHERE partition IS NOT NULL"
    lengths = ((passage, count_words(*map(indexed_words, texts))) for passage, *texts in db.execute(searchable))
    db.executemany("INSERT INTO lengths VALUES (?, ?)", lengths)
    for (document,) in db.execute("SELECT id FROM documents WHERE source IS NOT NULL"):
        extents, before = Extents(db, document), None
        for position, passage in enumerate(_stored_passages(db, document)):
            extents.note(position, continued(before, passage) if before and before.title == passage.title else ())
            before = passage


def _stored_passages(db: Connection, document: int) -> Iterator[Passage]:
    query = "SELECT id, text, title, page FROM occurrences JOIN passages ON id = passage WHERE document = ?"
    for passage, text, title, page in db.execute(f"{query} ORDER BY position", (document,)):
        blocks = db.execute("SELECT start, stop, kind FROM blocks WHERE passage = ? ORDER BY start", (passage,))
        yield Passage(text, title, page, tuple(blocks))


def shared_folders(first: PurePath, last: PurePath) -> list[str]:
    """The folders that hold both files, and so all that sort between them. The outermost comes first."""
    pairs = zip(first.parent.parts, last.parent.parts, strict=False)
    return [pair[0] for pair in takewhile(lambda pair: pair[0] == pair[1], pairs)]


def _target_of(source: str | None) -> str | None:
    """Format 1 did not record where a link led, which a key's folders depend on. So today's target stands in."""
    real = os.path.realpath(source) if source and PurePath(source).is_absolute() else source
    return as_text(real) if real and real != source else None


def _guessed_name(source: PurePath, shared_parts: int) -> str:
    """Format 1 did not record which folders were ingested, so the folder that all its files share stands in."""
    if not source.is_absolute():
        return source.as_posix()
    return "/".join(source.parts[shared_parts - 1 :] if shared_parts > 1 else source.parts[1:][-_DEEPEST_GUESSED_NAME:])
