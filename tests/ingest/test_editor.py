"""Backups, changing the embedder, and how changes end."""

import errno
import io
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import closing
from unittest.mock import Mock

import pytest

from ragserve import BudgetError, CancelledError
from ragserve.errors import KnowledgeBaseError, UsageError
from ragserve.index import writer
from ragserve.index.partitions import Partitioning
from ragserve.index.writer import Writer
from ragserve.ingest import Editor, editor, queue
from ragserve.ingest.file_reader import FileReader
from ragserve.memory.keeper import RamKeeper
from ragserve.memory.shares import shares_for
from ragserve.records import Query
from ragserve.units import MIB, TIB
from tests.library import RecordingEmbedder


def upload(library, name, text):
    library.index.editor.upload(name, io.BytesIO(text.encode()))


def everything(index):
    return sorted((s.name, s.text, round(s.score, 3)) for s in index.search([Query("note", 100, mode="dense")])[0])


def test_a_backup_is_one_moment_of_index_and_uploads_although_they_change_meanwhile(library, tmp_path, monkeypatch):
    library.fill("notes", 3)
    library.ingest()
    for name in ("a.txt", "hr/b.txt", "z.txt"):
        upload(library, name, "First.")
    changes = [lambda: upload(library, "hr/b.txt", "Second."), lambda: library.index.editor.remove_upload("a.txt")]
    plain = shutil.copy2
    monkeypatch.setattr(shutil, "copy2", lambda *given: (changes and changes.pop(0)(), plain(*given))[1])
    library.index.editor.back_up(copy := tmp_path / "backups/monday")
    restored = library.open(copy)
    assert (everything(restored), restored.info().problems) == (everything(library.index), ())
    assert {path.name: path.read_text() for path in copy.rglob("*.txt")} == {"b.txt": "Second.", "z.txt": "First."}
    assert restored.ingest([]).unchanged == 5


def test_a_backup_needs_no_lock_and_shows_nothing_of_a_run_under_way(library, tmp_path):
    library.write("a.txt", "Old.")
    library.ingest()
    library.write("a.txt", "New.")
    library.before_batch = lambda: library.open().editor.back_up(tmp_path / "copy")
    library.ingest()
    assert [text for _, text, _ in everything(library.open(tmp_path / "copy"))] == ["Old."]


def test_a_backup_clears_what_a_killed_one_left_and_spares_one_that_still_runs(library, tmp_path):
    def start_another(task, done, total):
        library.index.editor.back_up(backups / "wednesday") if not (backups / "wednesday").exists() else None

    (backups := tmp_path / "backups").mkdir()
    library.open(backups / ".monday.partial")
    (backups / ".mine.partial").mkdir()
    library.index.editor.back_up(backups / "tuesday", start_another)
    assert sorted(path.name for path in backups.iterdir()) == [".mine.partial", "tuesday", "wednesday"]


@pytest.mark.parametrize("change", ["remove", "back_up", "change_embedder", "ingest"])
def test_every_change_holds_a_lease_and_closing_stops_it_and_waits(library, tmp_path, monkeypatch, change):
    def once_closing(plain):
        def paused(*arguments):
            is_inside.set()
            assert may_go_on.wait(60)
            return plain(*arguments)

        return paused

    library.fill("notes", 3), upload(library, "a.txt", "Text.")
    library.ingest()
    library.write("new.txt", "New.")
    before, is_inside, may_go_on = everything(library.index), threading.Event(), threading.Event()
    editor = Editor(library.index.index, ram := RamKeeper())
    library.before_batch = once_closing(lambda: None) if change == "change_embedder" else lambda: None
    for owner, name in ((Writer, "withdraw"), (shutil, "copy2"), (FileReader, "read")):
        monkeypatch.setattr(owner, name, once_closing(getattr(owner, name)))
    given = {"back_up": tmp_path / "copy", "change_embedder": "other"}.get(change, [library.docs])
    with ThreadPoolExecutor(2) as pool:
        changing = pool.submit(getattr(editor, change), given)
        assert is_inside.wait(60) and ram.account.taken["ingest"]
        closing = pool.submit(editor.close)
        assert not wait([closing], 0.2).done
        may_go_on.set()
        closing.result(60)
        assert not any(ram.account.taken.values()) and isinstance(changing.exception(60), CancelledError)
    assert (everything(library.index), list(tmp_path.glob("*copy*"))) == (before, [])


@pytest.mark.parametrize("error", [OSError(errno.ENOSPC, "No space left on device"), CancelledError()])
def test_a_committed_change_is_reported_as_done_whatever_becomes_of_the_tidying(library, monkeypatch, error):
    library.fill("notes", 2)
    monkeypatch.setattr(Partitioning, "write_files", Mock(side_effect=error))
    editor = library.index.editor
    assert (library.ingest().added, editor.upload("a.txt", io.BytesIO(b"Text.")).added) == (2, 1)
    assert (editor.remove_upload("a.txt"), editor.remove([library.docs / "notes/0.txt"])) == (1, 1)
    monkeypatch.setattr(Partitioning, "write_files", Mock(side_effect=[0, error]))  # It also tidies before it starts.
    assert (editor.change_embedder("other"), library.names()) == ([], ["notes/1.txt"])


def test_a_backup_overwrites_nothing(library):
    library.write("a.txt", "Text.")
    for destination in (library.docs, library.docs / "a.txt", library.folder / "copy"):
        with pytest.raises(UsageError):
            library.index.editor.back_up(destination)


def test_a_new_embedder_needs_no_files_resumes_and_gives_what_a_new_index_would(library, tmp_path, monkeypatch):
    monkeypatch.setattr(writer, "COMMIT_INTERVAL_S", 0)
    monkeypatch.setattr(writer, "EMBED_BATCH", 10)
    library.index = library.open(embedder=None, layout=Partitioning(target_size=8))
    library.fill("notes", 30)
    library.ingest()
    fresh, serving = library.open(tmp_path / "fresh", embedder="other"), library.open(embedder=None)
    fresh.ingest([library.docs])
    shutil.rmtree(library.docs)
    before, library.embedded = everything(serving), []

    def interrupt():
        if len(library.embedded) == 20:
            raise KeyboardInterrupt

    library.before_batch = interrupt
    with pytest.raises(KeyboardInterrupt):
        library.index.editor.change_embedder("other")
    assert everything(serving) == before
    library.before_batch, library.embedded = lambda: None, []
    assert (library.index.editor.change_embedder("other"), len(library.embedded)) == ([], 10)
    assert everything(serving) == everything(fresh) != before
    assert (serving.info().embedder, serving.info().problems) == ("other", ())
    with pytest.raises(KnowledgeBaseError, match="embedder other, not words"):
        everything(library.open())


def test_passages_too_long_for_the_new_embedder_are_cut_afresh_by_the_next_ingest(library, monkeypatch):
    library.write("long.txt", " ".join(["word"] * 40)), library.write("short.txt", "Short.")
    library.ingest()
    monkeypatch.setattr(RecordingEmbedder, "passage_tokens", 32)
    library.index.index.load = lambda name: RecordingEmbedder(library, name)
    assert library.index.editor.change_embedder("other")[0].startswith("1 document")
    assert (library.refresh().updated, library.refresh().passages) == (1, 3)


def test_a_users_own_files_in_the_indexs_folder_are_left_alone(library, tmp_path):
    own = [tmp_path / "shared" / name for name in ("incoming/2025/a.txt", "incoming/.DS_Store", "index.sqlite.bak")]
    for path in own:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("Mine.")
    library.index = library.open(tmp_path / "shared")
    library.index.editor.recover()
    upload(library, "b.txt", "Text.")
    assert [path.read_text() for path in own] == ["Mine."] * 3


def test_a_backup_names_an_upload_whose_file_is_lost(library, tmp_path, caplog):
    upload(library, "a.txt", "Text.")
    (library.folder / "uploads/a.txt").unlink()
    library.index.editor.back_up(tmp_path / "copy")
    assert "a.txt is missing or altered" in caplog.text


def test_a_link_that_is_put_in_during_a_run_is_not_read_as_the_file_that_it_replaced(library, tmp_path, monkeypatch):
    (tmp_path / "secret.txt").write_text("The salary.")
    path, read = library.write("a.txt", "Harmless."), FileReader.read

    def swap_and_read(*arguments, **options):
        path.unlink()
        path.symlink_to(tmp_path / "secret.txt")
        return read(*arguments, **options)

    monkeypatch.setattr(FileReader, "read", swap_and_read)
    assert library.ingest().skipped[0].reason.startswith("changing") and not library.names()


def test_a_new_embedder_is_loaded_only_if_its_peak_fits_beside_the_other_models(library, monkeypatch):
    library.fill("notes", 3)
    library.ingest()
    monkeypatch.setattr(editor, "loading_bytes", lambda name, progress: 280 * MIB)
    with closing(RamKeeper()) as ram:
        ram.start(TIB, shares_for())
        with pytest.raises(BudgetError, match="needs 280 MiB to spare"):
            Editor(library.index.index, ram).change_embedder("other")
        ram.start(TIB, shares_for() | {"readers": 280 * MIB})
        Editor(library.index.index, ram).change_embedder("other")
    assert library.index.info().embedder == "other"


@pytest.mark.parametrize(("shares_cores", "is_asked"), [(True, True), (True, False), (False, True)])
def test_an_ingest_pauses_for_answers_that_share_its_cores_and_still_ends(library, monkeypatch, shares_cores, is_asked):
    monkeypatch.setattr(queue, "LONGEST_PAUSE_S", 0.01)
    library.fill("notes", 3)
    own = Editor(library.index.editor._index, ram := RamKeeper())
    own.queue.shares_cores, own.queue.closed = shares_cores, Mock(wraps=own.queue.closed)
    with ram.account.take("answering", int(is_asked)):
        own.upload("a.txt", io.BytesIO(b"Someone waits for this."))
        assert not own.queue.closed.wait.called
        assert own.ingest([library.docs]).added == 3
    assert own.queue.closed.wait.called == (shares_cores and is_asked)
