import os
from collections import Counter
from pathlib import Path

import pytest

from ragserve.errors import UsageError
from ragserve.ingest import walking
from ragserve.records import Scope, Skipped

posix_only = pytest.mark.skipif(os.name != "posix", reason="needs links and pipes")


def walk(paths, index=Path("/nowhere"), patterns=None, left_out=None):
    counts = Counter() if left_out is None else left_out
    return walking.walk(paths, index, patterns or {}, (), counts, lambda folder, names: None)


def test_hidden_things_and_the_index_are_left_out(tmp_path, write):
    kept = [write(name, "x") for name in ("REPORT.PDF", "a/z.txt", "b.txt")]
    for name in (".DS_Store", ".git/config", "a/~$draft.docx", "Thumbs.db", "index/store.db"):
        write(name, "x")
    assert list(walk([tmp_path], index=tmp_path / "index")) == kept


def test_a_hidden_path_is_read_when_named(tmp_path, write):
    note = write(".notes/a.txt", "x")
    assert list(walk([tmp_path, note.parent])) == [note]


def test_overlapping_paths_give_each_file_once(tmp_path, write):
    a, b = write("sub/a.txt", "x"), write("sub/b.txt", "x")
    assert list(walk([b, tmp_path, a, a.parent, b])) == [b, a]


@posix_only
def test_links_are_followed_but_never_in_a_loop(tmp_path, write):
    docs, inside = tmp_path / "docs", write("docs/real/a.txt", "x")
    write("outside/b.txt", "x"), write("private.txt", "x"), write("index/parts/1.txt", "x")
    targets = {"alias": "real", "out": "../outside", "self": "self", "up": "..", "parts": "../index/parts"}
    for name, target in targets.items():
        (docs / name).symlink_to(target)
    (tmp_path / "outside/back").symlink_to(docs)
    assert list(walk([docs], index=tmp_path / "index")) == [inside, docs / "out/b.txt"]


@posix_only
def test_a_folder_elsewhere_is_found_through_each_link_to_it_and_its_own_links_cannot_multiply_it(tmp_path, write):
    write("common/a.txt", "x"), write("further/b.txt", "x"), write("drive/hr/c.txt", "x"), write("drive/it/d.txt", "x")
    links = {"drive/hr/all": "common", "drive/it/all": "common", "common/x": "further", "common/y": "further"}
    for name, target in (links | {"further/back": "common"}).items():
        (tmp_path / name).symlink_to(tmp_path / target)
    found = sorted(path.relative_to(tmp_path / "drive").as_posix() for path in walk([tmp_path / "drive"]))
    assert found == ["hr/all/a.txt", "hr/all/x/b.txt", "hr/c.txt", "it/all/a.txt", "it/all/x/b.txt", "it/d.txt"]


@posix_only
def test_a_folder_that_two_teams_link_to_is_seen_by_both(library, tmp_path, write):
    common = write("common/menu.txt", "Soup.").parent.resolve()
    for team in ("hr", "it"):
        library.write(f"{team}/own.txt", team).with_name("all").symlink_to(common)
    assert library.ingest().passages == 3
    for team in ("hr", "it"):
        with library.index.view(Scope.of(library.docs / team, common)) as view:
            assert [each.path for each in view.listing()] == [f"docs/{team}/all/menu.txt", f"docs/{team}/own.txt"]


@posix_only
def test_missing_paths_broken_links_and_pipes_are_reported(tmp_path):
    (tmp_path / "link").symlink_to("unplugged")
    os.mkfifo(tmp_path / "pipe.txt")
    found = {Path(item.source).name: item.reason.partition(":")[0] for item in walk([tmp_path, tmp_path / "typo"])}
    assert found == {"link": "missing", "pipe.txt": "unknown type", "typo": "missing"}


def test_an_unreadable_folder_is_reported_and_the_walk_goes_on(tmp_path, write, monkeypatch):
    closed, last = write("a/secret.txt", "x").parent, write("b.txt", "x")
    scandir = os.scandir

    def guarded(path):  # Permissions do not stop root, which many containers run as.
        if path == closed:
            raise PermissionError(13, "Permission denied")
        return scandir(path)

    monkeypatch.setattr(os, "scandir", guarded)
    reason = "unreadable: Permission denied; check the path and its permissions"
    assert list(walk([tmp_path])) == [Skipped(str(closed), reason), last]


def test_gitignore_files_are_honoured_and_counted(tmp_path, write):
    write(".gitignore", "\ufeff*.log\r\nbuild/\r\n/top.txt\r\n!\r\n"), write("sub/.gitignore", "!keep.log\n")
    kept = [write(name, "x") for name in ("a.txt", "sub/build", "sub/keep.log", "sub/top.txt")]
    ignored = [write(name, "x") for name in ("b.log", "build/a.txt", "sub/c.log", "top.txt")]
    assert list(walk([tmp_path], left_out=(counts := Counter()))) == kept
    assert counts == {"listed in .gitignore": 4, "hidden": 2}
    assert list(walk([tmp_path, ignored[0]])) == [*kept, ignored[0]]


def test_exclude_patterns_are_honoured_and_counted(tmp_path, write):
    kept, counts = write("hr/a.txt", "x"), Counter()
    for name in ("hr/drafts/a.txt", "old.bak", ".secret"):
        write(name, "x")
    assert list(walk([tmp_path], patterns={tmp_path: ["drafts/", "*.bak"]}, left_out=counts)) == [kept]
    assert counts == {"matched by exclude": 2, "hidden": 1}
    with pytest.raises(UsageError, match="not a pattern"):
        list(walk([tmp_path], patterns={tmp_path: ["!"]}))


def test_a_folder_keeps_the_rules_of_the_ingested_folders_above_it_unless_they_leave_it_out(tmp_path, write):
    write(".gitignore", "*.log")
    kept = [write(name, "x") for name in ("drafts/a.bak", "hr/a.txt")]
    for name in ("hr/a.log", "hr/a.bak", "hr/a.old"):
        write(name, "x")
    patterns = {tmp_path: ["drafts/", "*.bak"], tmp_path / "hr": ["*.old"]}
    assert list(walk([tmp_path / "drafts", tmp_path / "hr"], patterns=patterns)) == kept
    assert list(walk([tmp_path], patterns=patterns)) == kept[1:]
