"""What a later run does with the paths and choices of earlier ones."""

import io
from unittest.mock import Mock

import pytest

from ragserve.errors import UsageError
from ragserve.index import database
from ragserve.ingest import SyncOptions, preview
from ragserve.records import EVERYTHING, no_progress


def test_a_run_with_no_paths_brings_every_folder_and_named_file_up_to_date(library):
    with pytest.raises(UsageError, match="remembers no folder"):
        library.refresh()
    library.write("hr/a.txt", "One.")
    alone, deleted = library.write("loose/alone.txt", "Two."), library.write("loose/deleted.txt", "Three.")
    library.ingest(library.docs / "hr", alone, deleted)
    library.write("hr/new.txt", "Four.")
    library.write("loose/never-named.txt", "Five.")
    alone.write_text("Six.")
    deleted.unlink()
    report = library.refresh()
    assert (report.added, report.updated, report.removed, report.skipped) == (1, 1, 1, ())
    assert library.names() == ["hr/a.txt", "hr/new.txt", "loose/alone.txt"]
    assert (library.refresh().unchanged, library.index.info().folders) == (3, (str(library.docs / "hr"),))


def test_exclude_is_remembered_for_its_folder_and_holds_for_any_run_that_reaches_it(library):
    for name in ("hr/a.txt", "hr/drafts/b.txt", "hr/c.log", "it/c.log"):
        library.write(name, f"In {name}.")
    library.ingest(library.docs / "hr", exclude=["drafts/"])
    assert library.ingest().left_out == {"matched by exclude": 1}
    report = library.ingest(exclude=["*.log"])
    assert (report.removed, "left out" in report.warnings[0]) == (2, True)
    library.ingest(library.docs / "it"), library.refresh()
    assert library.names() == ["hr/a.txt"]
    assert library.ingest(exclude=[]).added == 2


def test_the_index_is_marked_as_unfinished_until_a_folders_first_run_has_ended(library):
    def is_unfinished():
        with library.index.view(EVERYTHING) as view:
            return "not complete yet" in " ".join(view.warnings("Text?"))

    library.fill("first", 2), library.fill("other", 1)
    library.before_batch = Mock(side_effect=[KeyboardInterrupt, None, None, None])
    with pytest.raises(KeyboardInterrupt):
        library.ingest(library.docs / "first")
    library.index.editor.upload("a.txt", io.BytesIO(b"Text.")), library.ingest(library.docs / "other")
    assert is_unfinished()
    library.refresh()
    library.write("first/later.txt", "Later.")
    library.before_batch = lambda: seen.append(is_unfinished())
    seen = [is_unfinished()]
    assert (library.ingest(library.docs / "first").added, seen) == (1, [False, False])


def test_a_bad_pattern_is_not_remembered(library):
    library.write("a.txt", "Text.")
    with pytest.raises(UsageError, match="not a pattern"):
        library.ingest(exclude=["!"])
    assert library.ingest().added == 1


@pytest.mark.parametrize("name", [".env.txt", ".notes/a.txt", "ignored.log"])
def test_a_file_that_a_walk_would_leave_out_stays_and_is_followed_once_it_is_named(library, name):
    library.write(".gitignore", "*.log"), library.write("plain.txt", "Plain.")
    path = library.write(name, "Old.")
    library.ingest(path)
    path.write_text("New.")
    assert (library.ingest().removed, library.texts("old new", mode="keyword")) == (0, ["New."])
    path.unlink()
    assert (library.ingest().removed, library.refresh().skipped) == (1, ())


def test_a_hidden_file_stays_in_an_index_that_did_not_record_what_was_named(library):
    library.write("plain.txt", "Plain.")
    library.ingest(library.docs, library.write(".secret.txt", "Named."))
    with database.writing(library.folder) as db:
        db.execute("DELETE FROM roots")
    assert (library.refresh().unchanged, library.ingest().unchanged) == (2, 2)


def test_a_removed_file_comes_back_only_when_it_is_asked_for(library):
    library.write("kept.txt", "Kept.")
    secret, folder = library.write("secret.txt", "Secret."), library.write("old/a.txt", "Old.").parent
    library.ingest()
    library.index.remove([secret, folder])
    assert library.refresh().left_out == library.ingest(restore="named").left_out == {"removed earlier": 2}
    assert library.ingest(folder, restore="none").added == 0
    assert library.names() == ["kept.txt"]
    assert library.ingest(folder, restore="named").added == 1
    assert ["is back" in warning for warning in library.ingest().warnings] == [True]
    assert library.refresh().unchanged == 3


def test_a_dry_run_lists_what_the_real_one_then_does_and_writes_nothing(library, tmp_path):
    def dry_run(folder=library.folder):
        return preview(folder, [library.docs], SyncOptions(exclude=["1.txt"]), no_progress)

    paths = library.fill(".", 4)
    assert (dry_run(tmp_path / "none").added, (tmp_path / "none").exists()) == (3, False)
    library.ingest()
    paths[0].write_text("Edited."), library.write("new.txt", "New."), library.write("photo.raw", "x")
    before = (library.folder / database.DATABASE_FILE).read_bytes()
    with library.index.writing():
        listed = dry_run()
    assert (library.folder / database.DATABASE_FILE).read_bytes() == before
    changes = [(change.action, change.source.rpartition("/")[2]) for change in listed.changes]
    assert changes == [("update", "0.txt"), ("add", "new.txt"), ("remove", "1.txt")]
    assert vars(library.ingest(exclude=["1.txt"])) == vars(listed) | {"changes": ()}


@pytest.mark.parametrize("folder", ["kb", ".ragserve"])
def test_uploads_stay_as_they_were_read_in_an_index_that_lies_inside_an_ingested_folder(library, folder):
    library.index = library.open(library.docs / folder)
    library.write("a.txt", "Text.")
    library.ingest(library.docs, library.docs / folder, encoding="cp1252")
    library.index.editor.upload("hr/b.txt", io.BytesIO("да".encode("koi8-r")), "koi8-r")
    assert (library.refresh().unchanged, library.ingest().unchanged) == (2, 1)
    assert [source.name for source in library.search("да", mode="keyword")] == ["uploads/hr/b.txt"]
