"""The values that `extract` has read, in a database beside the index, so that keeping one never waits for an ingest.

Any thread may call it. They can be read again, so where they cannot be kept the work goes on without.
"""

import json
import logging
import sqlite3
from contextlib import closing
from functools import lru_cache
from pathlib import Path
from typing import Any

from ragserve.index.database import Database

log = logging.getLogger(__name__)

CELLS_FILE = "cells.sqlite"
Content = tuple[int, bytes]
"""A document's size and digest."""


def find(folder: Path, content: Content, key: bytes) -> Any:
    query = "SELECT cell FROM cells WHERE (size, digest, key) = (?, ?, ?)"
    found = _run(folder, query, (*content, key)) if (folder / CELLS_FILE).exists() else []
    return json.loads(found[0][0]) if found else None


def keep(folder: Path, content: Content, key: bytes, cell: object) -> None:
    _run(folder, "INSERT OR REPLACE INTO cells VALUES (?, ?, ?, ?)", (*content, key, json.dumps(cell)))


def prune(folder: Path, index: Database) -> None:
    """Erases the cells of documents that the `index` no longer has."""
    contents = _run(folder, "SELECT DISTINCT size, digest FROM cells", ()) if (folder / CELLS_FILE).exists() else []
    held = "SELECT 1 FROM documents WHERE size_bytes = ? AND digest = ?"
    if gone := [content for content in contents if not index.value(held, *content)]:
        _run(folder, "DELETE FROM cells WHERE (size, digest) = (?, ?)", *gone)


def _run(folder: Path, statement: str, *parameters: tuple[object, ...]) -> list[Any]:
    """Once with each set of parameters, in one transaction."""
    try:
        with closing(sqlite3.connect(folder / CELLS_FILE)) as db, db:
            db.execute("PRAGMA secure_delete = ON")
            db.execute("CREATE TABLE IF NOT EXISTS cells (size, digest, key, cell, PRIMARY KEY (size, digest, key))")
            return [row for each in parameters for row in db.execute(statement, each)]
    except sqlite3.Error as error:
        _warn_once(folder / CELLS_FILE, str(error))
        return []


@lru_cache(8)
def _warn_once(path: Path, cause: str) -> None:
    log.warning("Extracted values cannot be kept in %s (%s); make it writable, or delete it if damaged", path, cause)
