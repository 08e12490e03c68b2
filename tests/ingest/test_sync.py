import os
import shutil
import sys

import pytest

from ragserve.documents.limits import UnreadableError
from ragserve.index import writer
from ragserve.ingest import file_reader
from ragserve.records import Query

MODES = ["hybrid", "dense", "keyword"]


def counts(report):
    return report.added, report.updated, report.removed, report.unchanged


@pytest.fixture
def small_commits(monkeypatch):
    monkeypatch.setattr(writer, "COMMIT_INTERVAL_S", 0)
    monkeypatch.setattr(writer, "EMBED_BATCH", 4)


def test_ingest_adds_updates_and_removes(library):
    for name in "abc":
        library.write(f"{name}.txt", f"About {name}.")
    assert counts(library.ingest()) == (3, 0, 0, 0)
    library.write("a.txt", "Revised.")
    library.write("d.txt", "Fresh.")
    (library.docs / "b.txt").unlink()
    report = library.ingest()
    assert counts(report) == (1, 1, 1, 1)
    assert report.passages == 3
    assert library.names() == ["a.txt", "c.txt", "d.txt"]
    assert library.index.info().problems == ()


def test_change_is_judged_by_content_and_not_by_time(library):
    touched, edited = library.write("touched.txt", "Same."), library.write("edited.txt", "30 days")
    library.ingest()
    os.utime(touched, (1, 1))
    stat = edited.stat()
    edited.write_text("14 days")
    os.utime(edited, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    assert counts(library.ingest()) == (0, 1, 0, 1)
    assert library.embedded == ["edited\n14 days"]


def test_only_the_edited_passage_is_embedded_again(library):
    paragraphs = library.paragraphs(10)
    library.write("long.txt", *paragraphs)
    library.ingest()
    paragraphs[4] = library.paragraphs(1, topic=1)[0]
    library.write("long.txt", *paragraphs)
    assert library.ingest().passages == 10
    assert library.embedded == [f"long\n{paragraphs[4]}"]


def test_a_moved_file_is_not_embedded_again(library):
    path = library.write("z/report.txt", *library.paragraphs(5))
    library.ingest()
    path.rename(library.docs / "report.txt")
    assert counts(library.ingest()) == (1, 0, 1, 0)
    assert library.embedded == []


def test_an_unchanged_folder_loads_no_embedder(library):
    library.write("a.txt", "Text.")
    library.ingest()
    index = library.open()
    index.index.load = lambda name: pytest.fail("the embedder was loaded")
    assert counts(index.ingest([library.docs])) == (0, 0, 0, 1)
    assert index.search([Query("text", mode="keyword")])[0]
    assert index.remove([library.docs]) == 1


def test_ingest_removes_only_under_the_paths_it_was_given(library):
    for folder in ("hr", "hr-old", "hr2"):
        library.write(f"{folder}/a.txt", f"In {folder}.")
    library.ingest()
    for folder in ("hr", "hr-old", "hr2"):
        (library.docs / folder / "a.txt").unlink()
    assert library.ingest(library.docs / "hr").removed == 1
    assert library.names() == ["hr-old/a.txt", "hr2/a.txt"]


def test_a_missing_path_removes_nothing(library):
    library.write("share/a.txt", "On a disk that is not mounted.")
    library.ingest()
    shutil.rmtree(library.docs / "share")
    report = library.ingest(library.docs / "share")
    assert [skipped.source for skipped in report.skipped] == [str(library.docs / "share")]
    assert library.names() == ["share/a.txt"]


def test_a_file_that_fails_part_way_keeps_its_old_version(library, monkeypatch, small_commits):
    old = library.paragraphs(10)
    library.write("a.txt", *old)
    library.ingest()
    library.write("a.txt", *library.paragraphs(10, topic=1))
    library.write("b.txt", "Readable.")
    read = file_reader.read_passages

    def failing(path, *arguments):
        yield from read(path, *arguments)
        if path.name == "a.txt":
            raise UnreadableError("corrupt", "cut short")

    monkeypatch.setattr(file_reader, "read_passages", failing)
    report = library.ingest()
    assert counts(report) == (1, 0, 0, 0)
    assert [skipped.reason for skipped in report.skipped] == ["corrupt: cut short"]
    assert set(library.texts("x", mode="dense", top_k=50)) == {*old, "Readable."}
    assert library.index.info().problems == ()


def test_a_file_that_changes_while_it_is_read_is_left_for_the_next_run(library, small_commits):
    library.write("log.txt", *library.paragraphs(10))
    library.before_batch = lambda: library.write("log.txt", "Rotated.")
    assert "changed while" in library.ingest().skipped[0].reason
    library.before_batch = lambda: None
    library.ingest()
    assert library.texts("x", mode="dense") == ["Rotated."]


def test_an_emptied_file_loses_its_old_text(library):
    library.write("a.txt", "Secret.")
    library.ingest()
    library.write("a.txt", "")
    report = library.ingest()
    assert (report.removed, report.passages, len(report.warnings)) == (1, 0, 1)


def test_a_partly_read_file_is_reported_on_every_run(library):
    path = library.write("rows.jsonl", '{"text": "Sound."}\n{"text": broken')
    first, second = library.ingest(), library.ingest()
    assert len(first.warnings) == 1
    assert first.warnings[0].startswith(f"{path}: ")
    assert second.warnings == first.warnings


def test_an_interrupted_ingest_resumes_inside_a_file(library, small_commits):
    library.write("big.txt", *library.paragraphs(20))

    def interrupt():
        if len(library.embedded) == 12:
            raise KeyboardInterrupt

    library.before_batch = interrupt
    with pytest.raises(KeyboardInterrupt):
        library.ingest()
    assert library.names() == library.texts("x", mode="dense") == []
    assert library.ingest().passages == 20
    assert len(library.embedded) == 8
    assert counts(library.ingest()) == (0, 0, 0, 1)
    assert library.embedded == []


def test_a_reader_sees_a_document_wholly_old_until_it_is_wholly_new(library, small_commits):
    old, new = ([f"both {text}" for text in library.paragraphs(12, topic)] for topic in (0, 1))
    library.write("a.txt", *old)
    library.ingest()
    library.write("a.txt", *new)
    seen = []
    library.before_batch = lambda: seen.extend(set(library.texts("both", mode=mode, top_k=50)) for mode in MODES)
    library.ingest()
    assert seen == [set(old)] * 9
    assert set(library.texts("both", top_k=50)) == set(new)


@pytest.mark.parametrize("mode", MODES)
def test_an_edit_by_another_writer_reaches_an_open_index(library, mode):
    library.write("policy.txt", "Refunds take 30 days.")
    library.ingest()
    assert library.texts("refunds 30 days", mode=mode) == ["Refunds take 30 days."]
    library.write("policy.txt", "Refunds take 14 days.")
    library.open().ingest([library.docs])
    assert library.texts("refunds 30 days", mode=mode) == ["Refunds take 14 days."]
    assert library.texts("30", mode="keyword") == []


def test_remove_takes_files_and_folders_even_when_they_are_gone(library, monkeypatch):
    for name in ("a.txt", "old/b.txt", "old/c.txt", "older/d.txt"):
        library.write(name, f"In {name}.")
    library.ingest()
    shutil.rmtree(library.docs / "old")
    monkeypatch.chdir(library.docs)
    assert library.index.remove(["old", "old/b.txt", "older/../a.txt", "unknown.txt"]) == 3
    assert library.names() == ["older/d.txt"]


def test_removing_one_copy_leaves_the_other(library):
    first, second = (library.write(f"{folder}/note.txt", "Shared words.") for folder in "ab")
    assert library.ingest().passages == 1
    library.index.remove([second])
    assert [[source.source for source in library.search("shared", mode=mode)] for mode in MODES] == [[str(first)]] * 3


def test_a_folder_has_one_name_however_it_is_spelt(library, tmp_path):
    library.write("a.txt", "Text.")
    (tmp_path / "link").symlink_to(library.docs)
    library.ingest()
    assert counts(library.ingest(tmp_path / "link", library.docs / "a.txt", library.docs / "../docs")) == (0, 0, 0, 1)


def test_a_file_behind_a_link_is_removed_by_the_name_that_is_shown(library, tmp_path):
    (tmp_path / "share").mkdir()
    (tmp_path / "share/a.txt").write_text("Text.")
    (library.docs / "link").symlink_to(tmp_path / "share")
    library.ingest()
    assert library.names() == ["link/a.txt"]
    assert library.index.remove([library.docs / "link/a.txt"]) == 1


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse such names")
def test_a_file_name_that_is_not_utf8_is_indexed(library):
    library.write(os.fsdecode(b"caf\xe9.txt"), "Espresso.")
    assert counts(library.ingest()) == (1, 0, 0, 0)
    assert counts(library.ingest()) == (0, 0, 0, 1)
    assert library.search("espresso")[0].source.encode()


def test_a_file_whose_date_does_not_fit_in_64_bits_is_indexed_without_one(library):
    os.utime(path := library.write("a.txt", "Espresso."), (1e10, 1e10))
    if path.stat().st_mtime != 1e10:
        pytest.skip("this file system cannot hold such a date")
    assert [counts(library.ingest()) for _ in range(2)] == [(1, 0, 0, 0), (0, 0, 0, 1)]
    assert library.search("espresso")[0].date is None


@pytest.mark.parametrize("name", ["~$draft.txt", "~draft.txt"])
def test_a_name_that_starts_with_a_tilde_is_no_home_folder(library, monkeypatch, name):
    library.write(name, "Text.")
    monkeypatch.chdir(library.docs)
    monkeypatch.setenv("HOME", str(library.docs))
    assert (library.ingest(name).added, library.ingest(f"~/{name}").unchanged) == (1, 1)
    assert [library.texts("text", where=where) for where in (name, "~/*", "~\0", "~\ud800")] == [["Text."]] * 2 + [
        []
    ] * 2
    assert library.index.remove([name]) == 1


def test_the_index_inside_the_folder_is_left_out(library):
    library.write("a.txt", "Text.")
    index = library.open(library.docs / "kb")
    index.ingest([library.docs])
    report = index.ingest([library.docs])
    assert (counts(report), report.skipped) == ((0, 0, 0, 1), ())


def test_disk_use_stays_flat_over_rounds_of_add_and_remove(library):
    library.write("kept.txt", *library.paragraphs(40))
    sizes = []
    for seed in range(20):
        path = library.write("passing.txt", *library.paragraphs(40, topic=seed + 1))
        library.ingest()
        library.index.remove([path])
        sizes.append(library.index.info().disk_bytes)
    assert max(sizes) <= 1.05 * sizes[0]


def test_progress_runs_to_its_total(library):
    library.write("a.txt", *library.paragraphs(10))
    library.write("b.txt", *library.paragraphs(10, seed=1))
    calls = []
    library.index.ingest([library.docs], progress=lambda *call: calls.append(call))
    done, totals = zip(*(call[1:] for call in calls if call[0] == "Indexing documents"), strict=True)
    assert len(set(done)) > 10
    assert list(done) == sorted(done)
    assert set(totals) == {done[-1]}
