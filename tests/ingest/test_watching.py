import logging
import os
import shutil
from collections import Counter

import pytest

import ragserve
from harness.client import until
from harness.embedders import WordEmbedder
from ragserve.index import database
from ragserve.index import folder as index_folder
from ragserve.ingest import Editor, survey, watching
from ragserve.ingest.watching import Stamps


@pytest.fixture
def docs(tmp_path):
    (tmp_path / "docs/hr").mkdir(parents=True)
    for name in ("wifi", "hr/leave", "hr/pay"):
        (tmp_path / f"docs/{name}.txt").write_text(f"The {name} word is apple.")
    return tmp_path / "docs"


@pytest.fixture
def calls(monkeypatch):
    """How often the watcher has looked, and has run an ingest."""
    calls = Counter()
    for owner, name in ((Stamps, "edited"), (Editor, "ingest")):
        plain = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *a, _f=plain, **k: calls.update([_f.__name__]) or _f(*a, **k))
    return calls


@pytest.fixture
def rag(docs, calls, monkeypatch):
    monkeypatch.setattr(index_folder, "load_embedder", lambda name, progress: WordEmbedder())
    monkeypatch.setattr(watching, "LEAST_PAUSE_S", 0.01)
    monkeypatch.setattr(watching, "RETRY_S", 0.01)
    with ragserve.RagPipeline(index=docs / "index") as rag:
        assert rag.watch(docs).added == 3
        yield rag


def holding(rag, word):
    return sorted(source.source.rpartition("/docs/")[2] for source in rag.search(word, mode="keyword"))


def rest(calls):
    looks = calls["edited"]
    until(lambda: calls["edited"] > looks + 3)


def test_edits_new_folders_deletions_and_new_rules_are_followed(rag, docs):
    (docs / "wifi.txt").write_text("The wifi word is lemon.")
    until(lambda: holding(rag, "lemon") == ["wifi.txt"])
    (docs / "it/new").mkdir(parents=True)
    (docs / "it/new/a.txt").write_text("A pear.")
    until(lambda: holding(rag, "pear") == ["it/new/a.txt"])
    (docs / "hr/pay.txt").unlink()
    until(lambda: holding(rag, "apple") == ["hr/leave.txt"])
    for rules, found in (("it/", []), ("other/", ["it/new/a.txt"])):
        (docs / ".gitignore").write_text(rules)
        until(lambda found=found: holding(rag, "pear") == found)


def test_an_edit_costs_a_run_over_that_file_alone_which_does_not_count_as_naming_it(rag, docs, calls, monkeypatch):
    plain, surveyed = survey.walk, set()
    monkeypatch.setattr(
        survey, "walk", lambda paths, *rest: surveyed.update(p.name for p in paths) or plain(paths, *rest)
    )
    with (docs / "hr/pay.txt").open("a") as file:
        file.write(" A lemon.")
    until(lambda: holding(rag, "lemon"))
    rest(calls)
    assert surveyed == {"pay.txt"}
    (docs / ".gitignore").write_text("pay.txt")
    until(lambda: not holding(rag, "lemon"))


def test_a_new_file_is_found_where_a_folders_stamp_never_changes(rag, docs, calls, monkeypatch):
    plain, frozen = os.stat, (docs / "hr").stat()
    monkeypatch.setattr(os, "stat", lambda path, **rest: frozen if path == str(docs / "hr") else plain(path, **rest))
    rest(calls)
    (docs / "hr/new.txt").write_text("A pear.")
    until(lambda: holding(rag, "pear"))


def test_nothing_is_ingested_while_nothing_that_counts_changes(rag, docs, calls):
    (docs / ".swap").write_text("1")
    rest(calls)
    ingests = calls["ingest"]
    (docs / ".swap").write_text("22")
    rest(calls)
    assert calls["ingest"] == ingests


def test_a_share_that_goes_away_is_reported_once_and_followed_when_it_is_back(rag, docs, calls, caplog):
    share = shutil.copytree(docs / "hr", docs.parent / "other/docs")
    rag.watch(share)
    share.rename(docs.parent / "away")
    until(lambda: "missing" in caplog.text)
    (docs / "wifi.txt").write_text("A lemon.")
    until(lambda: holding(rag, "lemon"))
    rest(calls)
    assert (caplog.text.count("missing"), len(rag.documents())) == (1, 5)
    (docs.parent / "away/pay.txt").write_text("A pear.")
    (docs.parent / "away").rename(share)
    until(lambda: holding(rag, "pear"))


@pytest.mark.parametrize("turns_empty", [False, True])
def test_a_subfolder_that_goes_is_kept_for_the_grace_period_and_then_named(rag, docs, monkeypatch, caplog, turns_empty):
    monkeypatch.setattr(watching, "HELD_RETRY_S", 0.01)
    caplog.set_level(logging.INFO, "ragserve")
    (docs / "hr").rename(docs.parent / "away")
    if turns_empty:
        (docs / "hr").mkdir()
    until(lambda: "2 of its documents are missing" in caplog.text)
    assert len(rag.documents()) == 3
    monkeypatch.setattr(survey, "GRACE_S", 0)
    until(lambda: f"Removed {docs / 'hr/pay.txt'}: missing" in caplog.text)
    assert holding(rag, "apple") == ["wifi.txt"]


def test_a_share_that_is_not_there_at_the_start_is_waited_for(rag, docs):
    assert rag.watch(docs.parent / "late/docs").skipped[0].reason.startswith("missing")
    shutil.copytree(docs / "hr", docs.parent / "late/docs")
    until(lambda: len(rag.documents()) == 5)


@pytest.mark.parametrize("removed", ["hr", "."])
def test_what_was_removed_is_not_revived(rag, docs, calls, removed):
    left = 3 - rag.remove(docs / removed)
    (docs / "hr/pay.txt").write_text("Edited.")
    rest(calls)
    assert len(rag.documents()) == left


def test_a_change_waits_for_another_writer_and_is_not_lost(rag, docs, caplog, monkeypatch):
    monkeypatch.setattr(database, "WRITER_WAIT_S", 0)
    with database.writer_lock(docs / "index"):
        (docs / "wifi.txt").write_text("A lemon.")
        until(lambda: "Changes are waiting" in caplog.text)
    until(lambda: holding(rag, "lemon"))


def test_an_edit_behind_a_linked_folder_replaces_its_document(rag, docs, tmp_path, calls):
    (tmp_path / "other").mkdir()
    (tmp_path / "other/a.txt").write_text("A pear.")
    (docs / "link").symlink_to(tmp_path / "other")
    until(lambda: holding(rag, "pear") == ["link/a.txt"])
    rest(calls)
    (tmp_path / "other/a.txt").write_text("A lemon.")
    until(lambda: holding(rag, "lemon"))
    assert (holding(rag, "lemon"), holding(rag, "pear")) == (["link/a.txt"], [])
