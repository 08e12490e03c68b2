"""What a scope may see of one version of the index. Every read takes its documents and passages from here."""

import json
from collections.abc import Sequence
from pathlib import PurePosixPath
from sqlite3 import Connection, Cursor

from ragserve.index.database import Ids, select_ids
from ragserve.index.schema import shared_folders
from ragserve.index.sources import Sources, under
from ragserve.records import Scope, Where

Condition = tuple[str, tuple[str, ...]]
"""SQL on the columns of `documents`, with its parameters."""


class Fence:
    """`passages` holds the ids of all the passages inside, ascending, or None for the whole index."""

    def __init__(self, db: Connection, sources: Sources, scope: Scope) -> None:
        self.sources, self.hidden = sources, scope.hidden
        self._inside = inside, parameters = _inside(sources, scope)
        query = f"SELECT {{}} FROM documents WHERE {inside}"
        self.document_count, *ends = (
            db.execute(query.format(what), parameters).fetchone()[0] for what in ("count(*)", "min(name)", "max(name)")
        )
        # Folders that hold every document tell none apart, so names are shown without them.
        self.shared_folders = "".join(f"{name}/" for name in shared_folders(*(PurePosixPath(e or "") for e in ends)))
        self.passages = None if scope.is_everything else _passages(db, self._inside)
        self._last_narrowed: tuple[Condition, Ids] | None = None  # A server's own `where` comes with every question.

    def documents(self, where: Where = None, ids: Sequence[str] = ()) -> Condition:
        """The published documents inside that `where` selects, among those ids if any are given."""
        conditions = [self._inside]  # First, since its parameters are numbered.
        if where:
            conditions.append(self.sources.matching([where] if isinstance(where, str) else where, self.hidden))
        if ids:
            conditions.append(("uid IN (SELECT value FROM json_each(?))", (json.dumps(list(ids)),)))
        return " AND ".join(sql for sql, _ in conditions), tuple(each for _, given in conditions for each in given)

    def read(self, db: Connection, query: str, *values: object, where: Where = None, ids: Sequence[str] = ()) -> Cursor:
        """Runs a query in which the table `inside` holds those documents."""
        condition, parameters = self.documents(where, ids)
        return db.execute(f"WITH inside AS (SELECT * FROM documents WHERE {condition}) {query}", parameters + values)

    def narrowed(self, db: Connection, where: Where, ids: Sequence[str]) -> Ids | None:
        """The passages of those documents, ascending, or None if that is all the passages inside."""
        if not (where or ids):
            return None
        documents, last = self.documents(where, ids), self._last_narrowed
        if last is None or last[0] != documents:
            last = self._last_narrowed = documents, _passages(db, documents)
        return last[1]


def _inside(sources: Sources, scope: Scope) -> Condition:
    if scope.folders is None:
        return "source IS NOT NULL", ()
    numbers = range(1, len(scope.folders) + 1)
    named, linked = (" OR ".join(under(column, number) for number in numbers) or "0" for column in ("source", "target"))
    return f"({named}) AND (target IS NULL OR {linked})", tuple(map(sources.stored, scope.folders))


def _passages(db: Connection, documents: Condition) -> Ids:
    selected = f"SELECT id FROM documents WHERE {documents[0]}"
    query = f"SELECT DISTINCT passage FROM occurrences WHERE document IN ({selected}) ORDER BY passage"
    return select_ids(db, query, documents[1])
