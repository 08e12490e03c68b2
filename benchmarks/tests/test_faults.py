"""Short forms of benchmarks/index_faults.py and benchmarks/sync_faults.py."""

import sys

import pytest

from benchmarks import index_faults, sync_faults

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the faults are injected with Linux's means")


def test_a_killed_writer_leaves_whole_documents_and_a_rerun_equals_a_clean_run(tmp_path):
    trials = index_faults.kill_trials(index_faults.Scenario(tmp_path.resolve()), tmp_path.resolve() / "index", points=3)
    assert [trial for trial in trials if trial["faults"]] == []
    assert "between" in {trial["state"] for trial in trials}


def test_a_killed_server_leaves_its_files_and_its_index_agreeing(tmp_path):
    trials = sync_faults.kill_trials(tmp_path.resolve(), kills=4)
    assert [trial for trial in trials if trial["faults"]] == []
    assert any(trial["left_behind"] for trial in trials)


@pytest.mark.skipif(not index_faults.can_mount(), reason="this user cannot mount a small file system")
def test_a_full_disk_is_named_and_loses_nothing():
    trials = index_faults.full_disk_trials(points=3)
    assert [trial for trial in trials if trial["faults"]] == []
    assert all("free space" in trial["error"] for trial in trials)
