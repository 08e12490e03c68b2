"""Files that are missing: deleted, moved, or on a disk that is not mounted."""

import os
import shutil

import pytest

from ragserve.index import database
from ragserve.ingest import survey


def unmount(folder):
    folder.rename(folder.parents[1] / "away")
    folder.mkdir()
    (folder / ".DS_Store").touch()


def mount(folder):
    shutil.rmtree(folder)
    (folder.parents[1] / "away").rename(folder)


@pytest.mark.parametrize(("ingested", "count"), [("share", 1), ("share", 2), (".", 1), (".", 5)])
def test_an_emptied_folder_is_left_alone_and_costs_nothing_when_it_is_back(library, read, ingested, count):
    library.fill("share", count), library.fill("local", 20)
    library.ingest(library.docs / ingested)
    before = library.names()
    unmount(library.docs / "share")
    for report in (library.ingest(library.docs / ingested), library.refresh()):
        assert (report.removed, report.held, library.names()) == (0, count, before)
        assert [(s.source, "--force" in s.reason) for s in report.skipped] == [(str(library.docs / "share"), True)]
    assert len(library.index.info().missing) == count
    mount(library.docs / "share")
    read.clear()
    assert (library.refresh().unchanged, read, library.index.info().skipped) == (len(before), [], ())


@pytest.mark.parametrize(("had", "deleted", "held"), [(10, 6, 6), (10, 5, 0), (5, 4, 0), (1, 1, 0)])
def test_a_folder_that_loses_most_of_its_files_at_once_is_held(library, had, deleted, held):
    paths = library.fill(".", had)
    library.ingest()
    for path in paths[:deleted]:
        path.unlink()
    report = library.ingest()
    assert (report.held, report.removed) == (held, deleted - held)
    assert library.ingest(force=True).removed == held
    assert len(library.names()) == had - deleted


@pytest.mark.parametrize("how", ["vanishes", "turns empty", "holds a stray file"])
def test_a_mount_that_is_away_keeps_its_documents_past_the_grace_period(library, monkeypatch, how):
    mounts = {"/", str(share := library.docs / "share")}
    monkeypatch.setattr(os.path, "ismount", lambda path: str(path) in mounts)
    monkeypatch.setattr(survey, "GRACE_S", 0)
    [deleted, _], _ = library.fill("share/deep", 2), library.fill("share", 1)
    library.ingest()
    library.fill("local", 9)
    share.rename(library.docs.parent / "away"), mounts.remove(str(share))
    if how != "vanishes":
        share.mkdir()
    if how == "holds a stray file":
        library.write("share/stray.txt", "Saved while it was away.")
    assert [(report.held, report.removed) for report in (library.ingest(), library.refresh())] == [(3, 0)] * 2
    shutil.rmtree(share, ignore_errors=True)
    (library.docs.parent / "away").rename(share), mounts.add(str(share))
    deleted.unlink()
    assert (library.ingest().held, library.names()[-2:]) == (0, ["share/0.txt", "share/deep/1.txt"])


def test_a_deleted_subfolder_leaves_at_once_and_an_emptied_one_after_the_grace_period(library, monkeypatch, caplog):
    caplog.set_level("INFO", "ragserve")
    paths, _, _ = library.fill("emptied", 2), library.fill("deleted", 2), library.fill("local", 9)
    library.ingest()
    shutil.rmtree(library.docs / "deleted"), paths[0].unlink(), paths[1].unlink()
    assert (library.ingest().removed, library.ingest().held) == (2, 2)
    monkeypatch.setattr(survey, "GRACE_S", 0)
    assert (library.ingest().removed, library.index.info().skipped) == (2, ())
    assert [record.args[0] for record in caplog.records][2:] == [str(path) for path in paths]


def test_a_vanished_folder_whose_mount_an_older_format_did_not_record_is_kept(library, monkeypatch):
    monkeypatch.setattr(survey, "GRACE_S", 0)
    library.fill("share", 1), library.fill("local", 3)
    library.ingest()
    with database.writing(library.folder) as db:
        db.execute("DELETE FROM folders")
    shutil.rmtree(library.docs / "share")
    assert (library.ingest().held, library.ingest(force=True).removed) == (1, 1)


def test_a_share_that_returns_just_after_the_walk_loses_nothing(library, monkeypatch):
    def walk_then_mount(*arguments):
        yield from plain(*arguments)
        if (library.docs.parent / "away").exists():
            mount(library.docs / "share")

    library.fill("share", 2)
    library.ingest()
    unmount(library.docs / "share")
    plain = survey.walk
    monkeypatch.setattr(survey, "walk", walk_then_mount)
    assert (library.ingest().unchanged, len(library.names())) == (2, 2)


def test_files_that_arrive_later_do_not_release_what_is_held(library):
    library.fill("old", 6)
    library.ingest()
    shutil.rmtree(library.docs / "old")
    library.fill("new", 20)
    assert [(report.held, report.removed) for report in (library.ingest(), library.ingest())] == [(6, 0)] * 2


def test_a_remembered_folder_that_is_missing_is_reported_and_kept_until_forced(library):
    library.fill("share", 3), library.fill("local", 1)
    library.ingest(library.docs / "share", library.docs / "local")
    shutil.rmtree(library.docs / "share")
    report = library.refresh()
    assert ([skipped.reason[:7] for skipped in report.skipped], report.removed) == (["missing"], 0)
    assert (library.refresh(force=True).removed, library.refresh().skipped) == (3, ())


def test_a_renamed_subfolder_is_no_loss_and_is_not_read_again(library, read):
    library.fill("2024", 8)
    library.ingest()
    (library.docs / "2024").rename(library.docs / "archive")
    read.clear()
    report = library.ingest()
    assert (report.added, report.removed, report.held, report.warnings, read) == (8, 8, 0, (), [])
    assert {source.name for source in library.search("archive 3", mode="keyword", top_k=1)} == {"3.txt"}
    assert (library.names()[0], library.index.info().problems) == ("archive/0.txt", ())


@pytest.mark.parametrize("named", ["deep/new", "deep"])
def test_a_moved_folder_takes_its_documents_and_choices_along(library, named):
    paths = library.fill("old", 5)
    library.write("old/password.txt", "The password is apple."), library.write("old/a.log", "Excluded.")
    library.ingest(library.docs / "old", exclude=["*.log"])
    library.index.remove([paths[0]])
    (library.docs / "deep").mkdir()
    (library.docs / "old").rename(library.docs / "deep/new")
    library.write("deep/new/password.txt", "The password is pear.")
    (library.docs / "deep/new/1.txt").unlink()
    assert ["has moved" in warning for warning in library.ingest(library.docs / named).warnings] == [True]
    assert library.names() == [f"deep/new/{name}.txt" for name in (2, 3, 4, "password")]
    assert library.texts("password", mode="keyword") == ["The password is pear."]
    assert (library.refresh().skipped, library.index.info().missing, library.index.info().problems) == ((), (), ())


def test_a_copy_of_one_file_does_not_make_a_missing_share_a_moved_one(library):
    paths = library.fill("share", 4)
    library.ingest(library.docs / "share")
    library.write("other/0.txt", paths[0].read_text())
    shutil.rmtree(library.docs / "share")
    assert (library.ingest(library.docs / "other").removed, len(library.names())) == (0, 5)
