"""The documents of one version of the index inside a fence: their names, their outlines and their passages."""

import json
import math
import os
import stat
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from functools import partial
from typing import BinaryIO

from ragserve.errors import UsageError
from ragserve.index.database import Database
from ragserve.index.sources import UPLOADS_FOLDER, as_path, as_text
from ragserve.records import DocumentInfo, ExtentKind, Source, Where
from ragserve.retrieval.fence import Fence
from ragserve.retrieval.keywords import quoted

_NAME_HOLDERS = 2000  # A word in more names than this picks out no document.
_ANYWHERE = range(2**62)
_BLOCKS = "SELECT start, stop, kind FROM blocks WHERE passage = ? ORDER BY start"
_OCCURRENCES = "occurrences JOIN inside ON inside.id = document JOIN passages ON passages.id = passage"


@dataclass(frozen=True)
class Original:
    """The file behind a document. `real` is where `source` led when it was ingested."""

    source: str
    real: str
    document: str

    def open(self) -> BinaryIO | None:
        """None if the file is gone, or if a link put in its way since then leads somewhere else."""
        path, real = as_path(self.source), as_path(self.real)
        try:
            # Opening a pipe would wait for a writer. The checks come after, so that they are of what was opened.
            file = open(path, "rb", opener=lambda name, flags: os.open(name, flags | getattr(os, "O_NONBLOCK", 0)))  # noqa: SIM115
        except OSError:
            return None
        opened = os.fstat(file.fileno())
        with suppress(OSError):
            if stat.S_ISREG(opened.st_mode) and path.resolve() == real and os.path.samestat(opened, real.lstat()):
                return file
        file.close()
        return None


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
    """It lasts as long as its snapshot."""

    def __init__(self, db: Database, fence: Fence) -> None:
        self.db, self.documents = db, fence.document_count
        self._sources, self._fence, self._shared = db.sources, fence, fence.shared_folders
        self._rows = partial(fence.read, db)

    def count(self, where: Where) -> int:
        return self._rows("SELECT count(*) FROM inside", where=where).fetchone()[0] if where else self.documents

    def listing(self) -> list[DocumentInfo]:
        rows = self._rows("SELECT source, passages, size_bytes, uid, name FROM inside ORDER BY source")
        return [DocumentInfo(self._sources.shown(row[0]), *row[1:3], document=row[3], path=row[4]) for row in rows]

    def original(self, name: str, *, shown_first: bool = False) -> Original | None:
        """The file of the upload of this name, or of the document with this id, source, path or shown name.

        An upload may have the name under which a file of the drive is shown. `shown_first` prefers that file.
        """
        name = as_text(name)
        shown = [("name", name), ("name", self._shared + name)]
        stored: list[tuple[str, ...]] = [("source", f"{UPLOADS_FOLDER}/{name}".replace("/", os.sep))]
        if hidden := self._fence.hidden:
            source, prefixes = self._sources.as_shown(hidden)
            stored.append((source, *prefixes, name.replace("/", os.sep)))
        else:
            stored.append(("source", self._sources.stored(name)))
        for column, *values in [("uid", name), *(shown + stored if shown_first else stored + shown)]:
            query = f"SELECT source, ifnull(target, source), uid FROM inside WHERE {column} = ? LIMIT 2"
            if len(rows := self._rows(query, *values).fetchall()) > 1:
                raise UsageError(f"several documents have the path {name!r}; give the id of one")
            if rows:
                source, real, uid = rows[0]
                return Original(self._sources.shown(source), self._sources.shown(real), uid)
        return None

    def entries(self, where: Where, limit: int, among: list[int] | None = None) -> list[Entry]:
        """The latest ingested first. `among` holds row numbers, as `named` gives them."""
        only, listed = ("", []) if among is None else ("WHERE id IN ?", [among])
        rows = self._rows(f"SELECT uid, name FROM inside {only} ORDER BY id DESC LIMIT ?", *listed, limit, where=where)
        return [Entry(uid, name[len(self._shared) :]) for uid, name in rows]

    def named(self, terms: Sequence[str]) -> dict[str, list[int]]:
        """For each term that some names hold, the row numbers of those documents."""
        query = "SELECT id FROM names CROSS JOIN inside ON id = names.rowid WHERE names MATCH ? LIMIT ?"
        found = {term: [row[0] for row in self._rows(query, quoted(term), _NAME_HOLDERS + 1)] for term in terms}
        return {term: rows for term, rows in found.items() if 0 < len(rows) <= _NAME_HOLDERS}

    def opened_by(self, passages: list[int]) -> list[int]:
        """The row numbers of the documents whose first passage is one of these."""
        query = "SELECT id FROM occurrences CROSS JOIN inside ON id = document WHERE passage IN ? AND +position = 0"
        return [row[0] for row in self._rows(query, passages)]

    def outline(self, document: str, limit: int, page: int | None = None, within: range = _ANYWHERE) -> list[Outlined]:
        """The passages at these positions, on one page if that is given. Of more than `limit`, every so many."""
        wanted = "uid = ? AND (? IS NULL OR page = ?) AND position >= ? AND position < ?"
        given = (document, page, page, within.start, within.stop)
        count = f"SELECT count(*) FROM occurrences JOIN inside ON id = document WHERE {wanted}"
        step = math.ceil(self._rows(count, *given).fetchone()[0] / limit) or 1
        query = f"""SELECT position, page, title, length(text) * {step} FROM {_OCCURRENCES}
                    WHERE {wanted} AND position % {step} = 0 ORDER BY position"""
        return [Outlined(*row) for row in self._rows(query, *given)]

    def edition(self, document: str) -> tuple[int, bytes, str, int] | None:
        """Its size and digest, and the reader's version and count of passages: all that its passages depend on."""
        query = "SELECT size_bytes, digest, reader_version, passages FROM inside WHERE uid = ?"
        return self._rows(query, document).fetchone()

    def last_page(self, document: str) -> int:
        """The last with any text, or 0 if the document has no pages."""
        query = "SELECT ifnull(max(page), 0) FROM occurrences JOIN inside ON id = document WHERE uid = ?"
        return self._rows(query, document).fetchone()[0]

    def extents(self, document: str, position: int) -> dict[ExtentKind, range]:
        """The positions of the section, list and table that a passage is in, where those have other passages too."""
        query = """SELECT kind, first, last FROM inside CROSS JOIN extents ON document = id
                   WHERE uid = ? AND ? BETWEEN first AND last"""
        return {kind: range(first, last + 1) for kind, first, last in self._rows(query, document, position)}

    def with_line(self, document: str, text: str, limit: int) -> list[Source]:
        """The passages of a document in which a heading or a line starts with `text`."""
        starts = "instr(lower(replace(title, ' > ', char(10)) || char(10) || text), char(10) || lower(?))"
        return list(self._passages(f"uid = ? AND {starts}", document, text, limit=limit))

    def read(self, document: str, positions: Iterable[int]) -> list[Source]:
        """Those of the positions that the document has, in order."""
        return list(self._passages("uid = ? AND position IN ?", document, list(map(int, positions))))

    def source_of(
        self, passage: int, where: Where, among: Sequence[str], preferred: Mapping[int, float]
    ) -> Source | None:
        """The passage as the most `preferred` of those documents holds it, or else the latest."""
        query = """SELECT document, source, min(position) FROM occurrences CROSS JOIN inside ON id = document
                   WHERE passage = ? GROUP BY document"""
        if not (holders := self._rows(query, passage, where=where, ids=among).fetchall()):
            return None
        document, path, position = max(holders, key=lambda holder: (preferred.get(holder[0], 0.0), holder[0]))
        [source] = self._passages("document = ? AND position = ?", document, position)
        return replace(source, also_in=tuple(sorted(self._sources.shown(h[1]) for h in holders if h[1] != path)))

    def _passages(self, condition: str, *values: object, limit: int = -1) -> Iterator[Source]:
        query = f"""SELECT passage, source, page, title, text, name, uid, position, modified_ns, metadata
                    FROM {_OCCURRENCES} WHERE {condition} ORDER BY position LIMIT {limit}"""
        for passage, path, page, title, text, name, uid, position, modified_ns, metadata in self._rows(query, *values):
            blocks = tuple(self.db.run(_BLOCKS, passage))
            modified = datetime.fromtimestamp(modified_ns / 1e9, UTC).date().isoformat() if modified_ns else None
            found = Source(self._sources.shown(path), page, text, 0.0, title, document=uid, position=position)
            date = json.loads(metadata).get("date") or modified
            yield replace(found, name=name[len(self._shared) :], date=date, blocks=blocks)
