import json
import shutil
import sqlite3
import subprocess
import sys
import threading
from contextlib import closing

import pytest

from harness.mounts import PRIVATE_MOUNTS, ROOT, can_mount
from harness.store import Store
from ragserve.errors import KnowledgeBaseError
from ragserve.index import database
from ragserve.index.words import indexed_words
from ragserve.records import Query


def execute(folder, statement):
    with closing(sqlite3.connect(folder / database.DATABASE_FILE, isolation_level=None)) as db:
        return db.execute(statement).fetchall()


def test_a_missing_index_is_named_and_not_created(tmp_path):
    with pytest.raises(KnowledgeBaseError, match=r"no index in .*nowhere.*ragserve ingest"):
        Store.open(tmp_path / "nowhere")
    assert not (tmp_path / "nowhere").exists()


def test_a_file_cannot_be_the_index_folder(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(KnowledgeBaseError, match="is a folder"):
        Store.open(tmp_path / "file", create=True)


def test_a_newer_format_is_refused_by_readers_and_writers(library):
    execute(library.folder, "PRAGMA user_version = 4")
    for use in (lambda: Store.open(library.folder, create=True), library.ingest, lambda: library.search("x")):
        with pytest.raises(KnowledgeBaseError, match=r"format 4, newer .* upgrade ragserve"):
            use()


def test_a_foreign_or_damaged_database_is_refused(tmp_path):
    execute(tmp_path, "CREATE TABLE theirs (x)")
    with pytest.raises(KnowledgeBaseError, match="not a ragserve index"):
        Store.open(tmp_path, create=True)
    (tmp_path / database.DATABASE_FILE).write_bytes(b"noise" * 1000)
    with pytest.raises(KnowledgeBaseError, match="is damaged"):
        Store.open(tmp_path)


def test_a_sqlite_without_fts5_is_not_blamed_on_the_disk(tmp_path):
    with pytest.raises(KnowledgeBaseError, match="built without FTS5"), database.explained(tmp_path):
        raise sqlite3.OperationalError("no such module: fts5")


def test_format_3_stores_what_the_manual_says(library):
    """A change that fails this test needs a new format number, and code that still reads this one."""
    library.write("a.txt", "ﬁnal 数据库")
    library.ingest()
    tables = "SELECT name FROM sqlite_master WHERE type = 'table' AND name NOT GLOB '*s_*'"
    assert {
        table: " ".join(column[1] for column in execute(library.folder, f"PRAGMA table_info({table})"))
        for (table,) in execute(library.folder, tables)
    } == {
        "meta": "key value",
        "documents": "id source digest size_bytes passages warnings uid name target modified_ns stamp "
        "reader_version metadata",
        "skipped": "source reason stamp reader_version held_since cause",
        "lengths": "passage words",
        "folders": "source mount inode",
        "removed": "source",
        "roots": "source settings",
        "blocks": "passage start stop kind",
        "extents": "document kind first last",
        "names": "name",
        "passages": "id digest title text",
        "vectors": "passage vector",
        "occurrences": "document position passage page",
        "members": "passage partition",
        "partitions": "id centroid size version checksum",
        "keywords": "title text",
    }
    assert execute(library.folder, "SELECT length(digest), length(vector) FROM passages, vectors") == [(16, 768)]
    assert (
        " ".join(indexed_words("ﬁnal Łódź C# A-12 toDoList 数据库").split())
        == "final lodz csharp a-12 todolist 数据 据库 数 据 库 to do list a12"
    )


def test_another_embedder_of_the_same_width_is_refused_naming_both(library):
    library.write("a.txt", "Text.")
    library.ingest()
    other = library.open(embedder="other-model")
    library.write("b.txt", "More.")
    for use in (lambda: other.search([Query("text")]), lambda: other.ingest([library.docs])):
        with pytest.raises(KnowledgeBaseError, match="embedder words, not other-model"):
            use()
    assert library.names() == ["a.txt"]


def test_the_index_remembers_its_embedder(library):
    library.write("a.txt", "Text.")
    library.open(embedder="chosen").ingest([library.docs])
    unnamed = library.open(embedder=None)
    assert unnamed.info().embedder == "chosen"
    assert unnamed.search([Query("a text", mode="dense")])[0][0].score == pytest.approx(1, abs=0.01)


def test_a_second_writer_waits_its_turn(library):
    library.write("a.txt", "Text.")
    waiting, reports = threading.Event(), []
    second = library.open()
    thread = threading.Thread(
        target=lambda: reports.append(second.ingest([library.docs], progress=lambda *_: waiting.set()))
    )
    with library.index.writing():
        thread.start()
        assert waiting.wait(60)
        assert library.names() == []
    thread.join()
    assert reports[0].added == 1


def test_a_second_writer_gives_up_with_a_clear_message(library, monkeypatch):
    monkeypatch.setattr(database, "WRITER_WAIT_S", 0)
    with library.index.writing(), pytest.raises(KnowledgeBaseError, match="another ingest or remove"):
        library.open().remove([library.docs])


def test_the_folder_can_be_moved_with_the_documents_inside_it(library, tmp_path):
    outside = library.write("a.txt", "Outside.")
    (library.folder / "uploads").mkdir()
    (library.folder / "uploads/b.txt").write_text("Inside.")
    library.ingest(outside, library.folder / "uploads/b.txt")
    library.index.close()
    moved = tmp_path.resolve() / "données" / "索引 #1?%20"
    moved.parent.mkdir()
    library.folder.rename(moved)
    library.index = library.open(moved)
    assert [source.source for source in library.search("inside")] == [str(moved / "uploads/b.txt"), str(outside)]
    assert library.texts("outside", where="uploads") == library.texts("outside", where=f"{moved}/*") == ["Inside."]
    assert library.index.info().problems == ()
    assert library.index.remove([moved / "uploads/b.txt"]) == 1


def test_an_open_index_follows_a_folder_that_was_deleted_and_built_again(library):
    library.write("a.txt", "First.")
    library.ingest()
    assert library.texts("first", mode="dense") == ["First."]
    shutil.rmtree(library.folder)
    library.write("a.txt", "Second.")
    library.open().ingest([library.docs])
    assert library.texts("first", mode="dense") == ["Second."]


READ_ONLY_READER = """
import json, subprocess, sys
from pathlib import Path
from harness.embedders import WordEmbedder
from ragserve.errors import KnowledgeBaseError
from ragserve.records import Query
from harness.store import Store

folder = sys.argv[1]
subprocess.run(["mount", "--bind", folder, folder], check=True)
subprocess.run(["mount", "-o", "remount,bind,ro", folder], check=True)
index = Store(Path(folder), "words", WordEmbedder)
for line in sys.stdin:
    try:
        reply = index.remove([]) if line == "write\\n" else index.search([Query(line)])[0][0].text
    except KnowledgeBaseError as error:
        reply = str(error)
    print(json.dumps(reply), flush=True)
"""


@pytest.mark.skipif(not can_mount(), reason="this user cannot mount a read-only folder")
def test_a_read_only_folder_is_searched_and_follows_a_writer_elsewhere(library):
    library.write("policy.txt", "Refunds take 30 days.")
    library.ingest()
    next((library.folder / "partitions").iterdir()).unlink()
    assert not (library.folder / "index.sqlite-shm").exists()
    command = [*PRIVATE_MOUNTS, sys.executable, "-c", READ_ONLY_READER, library.folder]
    with subprocess.Popen(command, cwd=ROOT, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as reader:

        def ask(line):
            print(line, file=reader.stdin, flush=True)
            return json.loads(reader.stdout.readline())

        assert ask("refunds") == "Refunds take 30 days."
        assert "may write to" in ask("write")
        for days in (14, 7, 3):
            library.write("policy.txt", f"Refunds take {days} days.")
            library.ingest()
            assert ask("refunds") == f"Refunds take {days} days."
            library.search("refunds")  # From here on the log stays open on the writer's side.


@pytest.mark.parametrize(
    ("damage", "problem"),
    [
        ("DELETE FROM vectors WHERE passage = 1", "1 passages lack their text or their vector"),
        ("DELETE FROM occurrences WHERE passage = 1", "1 documents lack some of their passages"),
        ("DELETE FROM documents", "3 passages in the partitions belong to no document"),
        ("DELETE FROM members WHERE passage = 1", "1 passages are missing from the partitions"),
        ("INSERT INTO keywords (keywords) VALUES ('delete-all')", "3 passages are missing from the keyword index"),
        ("INSERT INTO keywords (rowid, text) VALUES (9, 'x')", "1 passages in the keyword index belong to no"),
        ("DELETE FROM names", "1 documents are missing from the index of names"),
        ("UPDATE partitions SET size = 2", "1 partitions do not have their recorded size"),
    ],
)
def test_info_reports_parts_that_disagree(library, damage, problem):
    library.write("a.txt", *library.paragraphs(3))
    library.ingest()
    execute(library.folder, damage)
    assert any(found.startswith(problem) for found in library.index.info().problems)
