"""The documents of one version of the index inside a fence: their names, their outlines and their passages."""

import json
import math
import os
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from pathlib import PurePosixPath
from sqlite3 import Connection
from typing import Any

from ragserve.errors import UsageError
from ragserve.index.database import as_json
from ragserve.index.schema import shared_folders
from ragserve.index.sources import UPLOADS_FOLDER, Sources, as_text
from ragserve.records import DocumentInfo, ExtentKind, Source
from ragserve.retrieval.fence import Fence
from ragserve.retrieval.keywords import quoted
from ragserve.retrieval.originals import Original

_NAME_HOLDERS = 2000  # A word in more names than this picks out no document.
_OCCURRENCES = "occurrences JOIN documents ON documents.id = document JOIN passages ON passages.id = passage"
_COLUMNS = "passage, source, page, title, text, name, uid, position, modified_ns, metadata"


@dataclass(frozen=True)
class Entry:
    """A document, by its id and by its name as people are shown it."""

    document: str
    name: str


@dataclass(frozen=True)
class Outlined:
    """A passage without its text."""

    position: int
    page: int | None
    title: str
    chars: int


class Catalogue:
    def __init__(self, db: Connection, sources: Sources, fence: Fence) -> None:
        self._sources, self._fence = sources, fence
        inside, parameters = fence.documents()
        self.documents = self.count(db, None)
        query = f"SELECT {{}}(name) FROM documents WHERE {inside}"
        ends = [db.execute(query.format(end), parameters).fetchone()[0] or "" for end in ("min", "max")]
        # Folders that hold every document tell none apart.
        self._shared = "".join(f"{folder}/" for folder in shared_folders(*map(PurePosixPath, ends)))

    def count(self, db: Connection, where: str | None) -> int:
        condition, parameters = self._fence.documents(where)
        return int(db.execute(f"SELECT count(*) FROM documents WHERE {condition}", parameters).fetchone()[0])

    def listing(self, db: Connection) -> list[DocumentInfo]:
        inside, parameters = self._fence.documents()
        query = f"SELECT source, passages, size_bytes, uid, name FROM documents WHERE {inside} ORDER BY source"
        return [
            DocumentInfo(self._sources.shown(source), passages, size_bytes, document=uid, path=name)
            for source, passages, size_bytes, uid, name in db.execute(query, parameters)
        ]

    def original(self, db: Connection, name: str, *, shown_first: bool = False) -> Original | None:
        """The file of the upload of this name, or of the document with this id, source, path or shown name."""
        inside, parameters = self._fence.documents()
        name = as_text(name)
        sources = (f"{UPLOADS_FOLDER}/{name}".replace("/", os.sep), self._sources.stored(name))
        stored, shown = [("source", each) for each in sources], [("name", name), ("name", self._shared + name)]
        for column, value in [("uid", name), *(shown + stored if shown_first else stored + shown)]:
            query = f"SELECT source, ifnull(target, source), uid FROM documents WHERE {column} = ? AND {inside} LIMIT 2"
            if len(rows := db.execute(query, (value, *parameters)).fetchall()) > 1:
                raise UsageError(f"several documents have the path {name!r}; give the id of one")
            if rows:
                source, real, uid = rows[0]
                return Original(self._sources.shown(source), self._sources.shown(real), uid)
        return None

    def entries(self, db: Connection, where: str | None, limit: int, among: Iterable[int] | None = None) -> list[Entry]:
        """The latest ingested first. `among` holds row numbers, as `named` gives them."""
        condition, parameters = self._fence.documents(where)
        if among is not None:
            condition += " AND id IN (SELECT value FROM json_each(?))"
            parameters += (as_json(among),)
        query = f"SELECT uid, name FROM documents WHERE {condition} ORDER BY id DESC LIMIT ?"
        return [Entry(uid, name[len(self._shared) :]) for uid, name in db.execute(query, (*parameters, limit))]

    def named(self, db: Connection, terms: Sequence[str]) -> dict[str, list[int]]:
        """For each term that some names hold, the row numbers of those documents."""
        inside, parameters = self._fence.documents()
        query = f"""SELECT id FROM names CROSS JOIN documents ON id = names.rowid
                    WHERE names MATCH ? AND {inside} LIMIT {_NAME_HOLDERS + 1}"""
        found = {term: [row[0] for row in db.execute(query, (quoted(term), *parameters))] for term in terms}
        return {term: rows for term, rows in found.items() if 0 < len(rows) <= _NAME_HOLDERS}

    def opened_by(self, db: Connection, passages: Collection[int]) -> list[int]:
        """The row numbers of the documents whose first passage is one of these."""
        inside, parameters = self._fence.documents()
        query = f"""SELECT id FROM occurrences CROSS JOIN documents ON id = document
                    WHERE passage IN (SELECT value FROM json_each(?)) AND +position = 0 AND {inside}"""
        return [row[0] for row in db.execute(query, (as_json(passages), *parameters))]

    def name_scores(self, db: Connection, rarities: Mapping[str, float]) -> dict[int, float]:
        """By row number, the rarity of the terms that a document's name holds, as far as they single it out."""
        scores: dict[int, float] = {}
        for term, rows in self.named(db, list(rarities)).items():
            if len(rows) < self.documents:
                weight = rarities[term] * math.log(self.documents / len(rows), self.documents)
                scores |= {row: scores.get(row, 0.0) + weight for row in rows}
        return scores

    def holders(self, db: Connection, passages: Collection[int], among: Collection[int]) -> list[tuple[int, int]]:
        """Each of `passages` with each document `among` these that holds it."""
        query = """SELECT passage, document FROM occurrences WHERE passage IN (SELECT value FROM json_each(?))
                   AND +document IN (SELECT value FROM json_each(?))"""
        return db.execute(query, (as_json(passages), as_json(among))).fetchall()

    def opening_passages(self, db: Connection, documents: Iterable[int], count: int) -> set[int]:
        query = "SELECT passage FROM occurrences WHERE document IN (SELECT value FROM json_each(?)) AND position < ?"
        return {row[0] for row in db.execute(query, (as_json(documents), count))}

    def outline(self, db: Connection, document: str, limit: int, page: int | None, within: range) -> list[Outlined]:
        """The passages at these positions, on one page if that is given. Of more than `limit`, every so many."""
        inside, parameters = self._fence.documents()
        wanted = f"uid = ? AND {inside} AND (? IS NULL OR page = ?) AND position >= ? AND position < ?"
        given = (document, *parameters, page, page, within.start, within.stop)
        count = f"SELECT count(*) FROM occurrences JOIN documents ON documents.id = document WHERE {wanted}"
        step = math.ceil(db.execute(count, given).fetchone()[0] / limit) or 1
        query = f"""SELECT position, page, title, length(text) * {step} FROM {_OCCURRENCES}
                    WHERE {wanted} AND position % {step} = 0 ORDER BY position"""
        return [Outlined(*row) for row in db.execute(query, given)]

    def extents(self, db: Connection, document: str, position: int) -> dict[ExtentKind, range]:
        """The positions of the section, list and table that a passage is in, where those have other passages too."""
        inside, parameters = self._fence.documents()
        query = f"""SELECT kind, first, last FROM documents CROSS JOIN extents ON document = id
                    WHERE uid = ? AND {inside} AND ? BETWEEN first AND last"""
        return {
            kind: range(first, last + 1) for kind, first, last in db.execute(query, (document, *parameters, position))
        }

    def with_line(self, db: Connection, document: str, text: str, limit: int) -> list[Source]:
        """The passages of a document in which a heading or a line starts with `text`."""
        inside, parameters = self._fence.documents()
        query = f"""SELECT {_COLUMNS} FROM {_OCCURRENCES} WHERE uid = ? AND {inside}
                    AND instr(lower(replace(title, ' > ', char(10)) || char(10) || text), char(10) || lower(?))
                    ORDER BY position LIMIT ?"""
        return [self._source(db, row) for row in db.execute(query, (document, *parameters, text, limit))]

    def read(self, db: Connection, document: str, positions: Iterable[int]) -> list[Source]:
        inside, parameters = self._fence.documents()
        query = f"""SELECT {_COLUMNS} FROM {_OCCURRENCES} WHERE uid = ? AND {inside}
                    AND position IN (SELECT value FROM json_each(?)) ORDER BY position"""
        return [self._source(db, row) for row in db.execute(query, (document, *parameters, as_json(positions)))]

    def source_of(
        self, db: Connection, passage: int, where: str | None, among: Sequence[str], preferred: Mapping[int, float]
    ) -> Source | None:
        """The passage as the most `preferred` of those documents holds it, or else the latest."""
        condition, parameters = self._fence.documents(where, among)
        query = f"""SELECT document, source, min(position) FROM occurrences CROSS JOIN documents ON id = document
                    WHERE passage = ? AND {condition} GROUP BY document"""
        holders = db.execute(query, (passage, *parameters)).fetchall()
        if not holders:
            return None
        document, path, position = max(holders, key=lambda holder: (preferred.get(holder[0], 0.0), holder[0]))
        query = f"SELECT {_COLUMNS} FROM {_OCCURRENCES} WHERE document = ? AND position = ?"
        source = self._source(db, db.execute(query, (document, position)).fetchone())
        return replace(source, also_in=tuple(sorted(self._sources.shown(h[1]) for h in holders if h[1] != path)))

    def _source(self, db: Connection, row: tuple[Any, ...]) -> Source:
        passage, path, page, title, text, name, uid, position, modified_ns, metadata = row
        blocks = db.execute("SELECT start, stop, kind FROM blocks WHERE passage = ? ORDER BY start", (passage,))
        modified = datetime.fromtimestamp(modified_ns / 1e9, UTC).date().isoformat() if modified_ns else None
        return Source(
            self._sources.shown(path),
            page,
            text,
            0.0,
            title,
            name=name[len(self._shared) :],
            document=uid,
            position=position,
            date=json.loads(metadata).get("date") or modified,
            blocks=tuple(blocks),
        )
