import random

import pytest

from benchmarks.intervals import paired_interval
from ragserve.errors import UsageError


def test_the_paired_interval_covers_the_truth_95_times_in_100():
    generator, covered = random.Random(0), 0
    for _ in range(2000):
        kinds = [(True, True), (True, False), (False, True), (False, False)]
        interval = paired_interval(*zip(*generator.choices(kinds, [45, 12, 7, 36], k=100), strict=True))
        covered += interval.low <= 0.05 <= interval.high
    assert 0.935 < covered / 2000 < 0.97


def test_full_agreement_on_few_questions_still_leaves_doubt():
    interval = paired_interval([True] * 10, [True] * 10)
    assert interval.low < interval.difference == 0 < interval.high


def test_unpaired_results_are_refused():
    with pytest.raises(UsageError, match="same questions"):
        paired_interval([True], [True, False])
