"""Older formats are written here by their own schemas, so these tests do not follow later changes to the product's."""

import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing

import pytest

from harness.mounts import ROOT
from harness.store import Store
from ragserve.index import database
from ragserve.records import EVERYTHING, Query

TO_FORMAT_2 = """DROP TABLE extents; DROP TABLE folders; DROP TABLE lengths;
 ALTER TABLE skipped DROP COLUMN cause;
ALTER TABLE skipped RENAME COLUMN held_since TO had; PRAGMA user_version = 2;"""
TO_FORMAT_1 = f"""
{TO_FORMAT_2}
CREATE TABLE old (id INTEGER PRIMARY KEY, source TEXT UNIQUE, digest BLOB, size_bytes INTEGER, passages INTEGER,
                  warnings TEXT);
INSERT INTO old SELECT id, source, digest, size_bytes, passages, warnings FROM documents;
INSERT INTO old DEFAULT VALUES;  -- The draft of an interrupted ingest.
DROP TABLE documents; DROP TABLE keywords; DROP TABLE names; DROP TABLE blocks; DROP TABLE roots; DROP TABLE skipped;
DROP TABLE removed;
ALTER TABLE old RENAME TO documents;
CREATE VIRTUAL TABLE keywords USING fts5(words, content = '', tokenize = 'porter unicode61 remove_diacritics 2');
INSERT INTO keywords (rowid, words) SELECT id, title || char(10) || text FROM passages;
PRAGMA user_version = 1;
"""
QUERIES = [Query(text, mode="keyword") for text in ("fee for Harbour Cafe", "strasse", "bolts", "raise")]
QUERIES.append(Query("the fee"))


def execute(folder, script):
    with closing(sqlite3.connect(folder / database.DATABASE_FILE, isolation_level=None)) as db:
        db.executescript(script)


def stored_bytes(folder):
    return tuple(path.read_bytes() for name in ("index.sqlite", "index.sqlite-wal") for path in folder.glob(name))


def found(index):
    """All that a source says, but for its file's date, which format 1 did not record."""
    results = [[vars(source) | {"date": None} for source in sources] for sources in index.search(QUERIES)]
    with index.view(EVERYTHING) as view:
        return [*results, [view.extents(source["document"], source["position"]) for source in results[2] + results[3]]]


@pytest.fixture(params=[1, 2])
def old_format(request):
    return request.param


@pytest.fixture
def expected(library, old_format):
    """Leaves an index of an older format with no documents behind it, and gives what today's found in the same."""
    library.write("Harbour Cafe/terms.txt", "The fee is 10 pounds.")
    library.write("Hill Farm/terms.txt", "The fee is 20 pounds. Die Straße ist zu.")
    library.write("stock.csv", "Part,Count\nbolts,4\n" + "".join(f"nut {n},9\n" for n in range(150)))
    library.write("broken.docx", "Not an archive.")
    library.write(
        "hoist.txt", "To raise the hoist:\n\n" + "".join(f"{n}. Turn wheel {n} once.\n" for n in range(1, 99))
    )
    library.ingest()
    results = found(library.index)
    assert results[0][0]["name"] == "Harbour Cafe/terms.txt" and results[1] and results[2][0]["blocks"]
    assert [set(extents) for extents in results[-1]] == [{"section", "table"}, {"section", "list"}]
    library.index.close()
    shutil.rmtree(library.docs)
    execute(library.folder, TO_FORMAT_1 if old_format == 1 else TO_FORMAT_2)
    return results


def test_opening_upgrades_an_index_without_its_files_or_an_embedder(library, expected, old_format):
    with closing(Store.open(library.folder)) as index:
        assert (index.info().format, index.info().problems) == (3, ())
        assert [file.cause for file in index.info().skipped] == ["corrupt"] * (old_format == 2)
    assert found(library.open()) == expected


def test_an_index_that_cannot_be_written_is_searched_all_the_same_and_left_as_it_is(library, expected, old_format):
    before = (library.folder / database.DATABASE_FILE).read_bytes()
    with database.writer_lock(library.folder):
        Store.open(library.folder).close()
        index = library.open()
        assert found(index) == expected
        assert (index.info().format, index.info().problems) == (old_format, ())
    assert (library.folder / database.DATABASE_FILE).read_bytes() == before


def test_so_is_one_on_a_read_only_disk(library, expected, old_format, monkeypatch):
    connect = sqlite3.connect

    def read_only(name, **options):
        return connect(str(name).replace("index.sqlite?mode=rw", "nowhere?mode=rw"), **options)

    monkeypatch.setattr(sqlite3, "connect", read_only)
    Store.open(library.folder).close()
    assert (found(library.open()), library.open().info().format) == (expected, old_format)


def test_a_reader_of_an_older_format_follows_a_writer_that_upgrades_it(library, expected):
    reader = library.open()
    assert found(reader) == expected
    library.write("Hill Farm/terms.txt", "The rent is 30 pounds.")
    assert (library.ingest(force=True).removed, library.index.info().problems) == (3, ())
    [source] = reader.search([Query("rent or fee", mode="keyword")])[0]
    assert (source.text, source.document) == ("The rent is 30 pounds.", expected[1][0]["document"])


KILLED_UPGRADES = """
import itertools, os, shutil, signal, sys
from pathlib import Path
import sqlite3
from ragserve.index import database

plain_open = sqlite3.connect
for point in itertools.count():
    copy = shutil.copytree(sys.argv[1], f"{sys.argv[1]}-{point}")
    if not os.fork():
        statements = itertools.count()

        def fatal_open(*arguments, **options):
            db = plain_open(*arguments, **options)
            db.set_trace_callback(lambda _: next(statements) == 3 * point and os.kill(os.getpid(), signal.SIGKILL))
            return db

        sqlite3.connect = fatal_open
        with database.writing(Path(copy)):
            pass
        os._exit(0)
    if os.wait()[1] == 0 or point == 200:
        break
"""


@pytest.mark.skipif(sys.platform == "win32", reason="it forks")
def test_an_upgrade_that_is_killed_anywhere_loses_nothing(library, expected, old_format):
    subprocess.run([sys.executable, "-c", KILLED_UPGRADES, library.folder], cwd=ROOT, check=True)
    copies, formats = list(library.folder.parent.glob("index-*")), set()
    for copy in {stored_bytes(copy): copy for copy in copies}.values():  # Most kills leave the very same bytes.
        index = library.open(copy)
        formats.add(index.info().format)
        assert found(index) == expected
        index.editor.recover()
        assert found(index) == expected and (index.info().format, index.info().problems) == (3, ())
    assert len(copies) > 10 and formats == {old_format, 3}
