import subprocess
import sys
import tomllib
from unittest.mock import Mock

import pytest

from ragserve.config import Settings
from ragserve.errors import UsageError
from ragserve.evaluation.load import paired_ratio, poisson
from ragserve.pipeline.profile_file import Profile
from ragserve.placement.budget import watch_others
from ragserve.placement.layout import Tuning
from ragserve.profiler import profiling
from ragserve.profiler.profiling import DEFAULTS, Candidate, _save, _write, choose

DEFAULTS_S = [1.0, 2.0, 1.5, 3.0]


def test_a_paired_ratio_is_students_interval_on_the_logarithms():
    ratio = paired_ratio([0.5, 2.0, 0.75, 3.0], DEFAULTS_S)  # Logarithms of -0.347 +- 3.18 * 0.2.
    assert (ratio.low, ratio.mean, ratio.high) == pytest.approx((0.374, 0.707, 1.336), abs=1e-3)


@pytest.mark.parametrize(
    ("shares", "is_chosen"),
    [((0.9, 0.88, 0.92, 0.9), True), ((0.6, 1.1, 0.7, 1.0), False), ((0.99, 0.99, 0.99, 0.99), False)],
    ids=["a steady gain while the machine drifts", "a larger gain within the noise", "a trifle"],
)
def test_a_configuration_is_chosen_only_for_a_gain_beyond_the_noise(shares, is_chosen):
    ratio = paired_ratio([share * seconds for share, seconds in zip(shares, DEFAULTS_S, strict=True)], DEFAULTS_S)
    candidates = choose([Candidate("other", Tuning(batch=8), 1.0, 1.0, ratio), Candidate("defaults", DEFAULTS, 2.0)])
    assert [candidate.chosen for candidate in candidates] == [is_chosen, not is_chosen]


def test_a_short_run_of_steady_arrivals_has_its_rate():
    assert poisson(2.0, 5)[-1] == pytest.approx(2.0) and poisson(2.0, 1) == [0.0]


def test_another_programs_work_is_noticed():
    others_share = watch_others()
    subprocess.run([sys.executable, "-c", "import time\nwhile time.process_time() < 0.2: pass"], check=True)
    assert others_share() > 0


def test_a_settings_file_that_is_written_again_stays_private_and_behind_its_link(tmp_path):
    (private := tmp_path / "private.toml").touch(0o600)
    (link := tmp_path / "ragserve.toml").symlink_to(private)
    _write(link, 'api_key = "secret"')
    assert link.is_symlink() and private.read_text() == 'api_key = "secret"' and private.stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    "earlier",
    [
        "",
        "profile.tuning.batch = 2\n",
        "profile = { format = 1 }\n",
        "[profile]\nformat = 1\n[profile.tuning]\nslots = 2\n",
    ],
)
def test_saving_keeps_the_files_comments_and_other_settings(tmp_path, earlier, encoding):
    path, made = tmp_path / "ragserve.toml", Profile(tuning=Tuning(batch=4))
    path.write_text(f'# Ours\nport = 9000  # Agreed with IT\n{earlier}[[keys]]\nname = "hr"', encoding, newline="\r\n")
    for ram in ("4GiB", "8GiB"):
        _save(path, Settings(ram=ram), made)
    saved = tomllib.loads(text := path.read_bytes().decode())
    assert "# Ours" in text and "port = 9000  # Agreed with IT" in text
    assert (saved["ram"], saved["keys"], saved["profile"]) == ("8GiB", [{"name": "hr"}], made.table())


def test_an_index_that_suggests_no_question_is_refused_with_a_cure(monkeypatch):
    monkeypatch.setattr(profiling, "local_generator", Mock())
    with pytest.raises(UsageError, match="ingest documents first"):
        profiling.calibrate(Mock(), [], Mock())
