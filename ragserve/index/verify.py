"""Checks that the parts of an index agree with each other, and says where it and the files part ways."""

from sqlite3 import Connection
from typing import Any

from ragserve.index.partitions import PartitionFiles, list_partitions
from ragserve.index.schema import FORMAT_2_CAUSE, format_of
from ragserve.index.sources import Sources, is_missing
from ragserve.records import Skipped

_PUBLISHED = "SELECT passage FROM occurrences JOIN documents ON documents.id = document WHERE source IS NOT NULL"
_SEARCHABLE = "SELECT passage FROM members WHERE partition IS NOT NULL"
_FAULTS = {
    "documents lack some of their passages": """
        SELECT id FROM documents WHERE passages != (SELECT count(*) FROM occurrences WHERE document = documents.id)""",
    "passages are missing from the partitions": f"{_PUBLISHED} EXCEPT {_SEARCHABLE}",
    "passages in the partitions belong to no document": f"{_SEARCHABLE} EXCEPT {_PUBLISHED}",
    "passages lack their text or their vector": """
        SELECT passage FROM members
        WHERE passage NOT IN (SELECT id FROM passages) OR passage NOT IN (SELECT passage FROM vectors)""",
    "passages are missing from the keyword index": f"{_SEARCHABLE} EXCEPT SELECT rowid FROM keywords",
    "passages in the keyword index belong to no document": f"SELECT rowid FROM keywords EXCEPT {_SEARCHABLE}",
    "partitions do not have their recorded size": """
        SELECT partition, count(*) FROM members WHERE partition IS NOT NULL GROUP BY partition
        EXCEPT SELECT id, size FROM partitions""",
}


def find_problems(db: Connection, files: PartitionFiles) -> list[str]:
    faults = [row[0] for row in db.execute("PRAGMA quick_check(5)") if row[0] != "ok"]
    for fault, query in _FAULTS.items():
        if count := db.execute(f"SELECT count(*) FROM ({query})").fetchone()[0]:
            faults.append(f"{count} {fault}")
    named = "SELECT id FROM documents WHERE source IS NOT NULL EXCEPT SELECT rowid FROM names"
    if format_of(db) > 1 and (count := db.execute(f"SELECT count(*) FROM ({named})").fetchone()[0]):
        faults.append(f"{count} documents are missing from the index of names")
    problems = [f"{fault}; restore a copy of the index, or delete it and ingest again" for fault in faults]
    return problems + [
        f"the file of partition {partition.id} is missing or damaged; the next search or ingest rebuilds it"
        for partition in list_partitions(db)
        if partition.checksum is not None and not files.is_sound(partition)
    ]


def describe_files(db: Connection, sources: Sources) -> dict[str, Any]:
    """The fields of `IndexInfo` that are about files. Format 1 remembers neither paths nor refusals."""
    held = (row[0] for row in db.execute("SELECT source FROM documents WHERE source IS NOT NULL ORDER BY source"))
    described: dict[str, Any] = {"missing": tuple(sources.shown(s) for s in held if is_missing(sources.path(s)))}
    if format_of(db) > 1:
        folders = db.execute("SELECT source FROM roots EXCEPT SELECT source FROM documents")
        refusals = db.execute(f"SELECT source, reason, {'cause' if format_of(db) > 2 else FORMAT_2_CAUSE} FROM skipped")
        described["folders"] = tuple(sources.shown(row[0]) for row in folders if not sources.path(row[0]).is_file())
        described["skipped"] = tuple(
            Skipped(sources.shown(source), why, False, cause) for source, why, cause in refusals
        )
    return described
