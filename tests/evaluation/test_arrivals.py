import math
from itertools import pairwise
from statistics import fmean, stdev

import pytest

from ragserve.errors import UsageError
from ragserve.evaluation.load import burst, poisson, trace


def test_poisson_gaps_are_exponential_and_repeatable():
    arrivals = poisson(4, 5000, seed=1)
    gaps = [later - earlier for earlier, later in pairwise(arrivals)]
    assert len(arrivals) == 5000
    assert (fmean(gaps), stdev(gaps)) == pytest.approx((0.25, 0.25), rel=0.05)
    assert arrivals == poisson(4, 5000, seed=1) != poisson(4, 5000, seed=2)


@pytest.mark.parametrize("make", [lambda: burst(0), lambda: poisson(0, 5), lambda: poisson(math.nan, 5)])
def test_an_empty_or_endless_schedule_is_refused(make):
    with pytest.raises(UsageError, match="above 0"):
        make()


@pytest.mark.parametrize(
    "content",
    [
        "TIMESTAMP,Tokens\n2023-11-16 23:59:59.0000000,3\n2023-11-17 00:00:00.5000000,4\n2023-11-17 00:00:03,5\n",
        "Load at peak time\n\nid;Arrival time\n1;10\n;\n2;11,5\n3;14\n",
        "tokens\ttime\n9\t2024-01-01T00:00:04Z\n9\t2024-01-01T01:00:00+01:00\n9\t2024-01-01T00:00:01.5Z\n",
        "0\n1.5\n4\n",
        "time\n11/16/2023 23:59:59\n11/17/2023 0:00:00.5\n11/17/2023 0:00:03\n",
        "time\n01.02.2024 10:00:00\n01.02.2024 10:00:01.5\n01.02.2024 10:00:04\n",
    ],
)
def test_a_trace_counts_from_its_first_arrival(tmp_path, content):
    (tmp_path / "trace.csv").write_text(content, encoding="utf-16")
    assert trace(tmp_path / "trace.csv") == [0, 1.5, 4]


def test_a_trace_is_cut_and_scaled_to_a_rate(tmp_path):
    (tmp_path / "trace.csv").write_text("0\n1\n4\n100\n")
    assert trace(tmp_path / "trace.csv", count=3, rate=2) == [0, 0.25, 1]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("time\n", "no arrivals"),
        ("time,tokens\nn/a,12\n1,30\n", "line 2: 'n/a'"),
        ("time\n1\nsoon\n", "line 3: 'soon'"),
        ("time\n01/02/2024 23:59\n02/02/2024 0:01\n", "day first or month first"),
        ("time\n45246.7609\n45246.7617\n", "day numbers"),
    ],
)
def test_a_bad_trace_is_refused_with_its_cause(tmp_path, content, message):
    (tmp_path / "trace.csv").write_text(content)
    with pytest.raises(UsageError, match=message):
        trace(tmp_path / "trace.csv")


def test_the_public_trace_is_read_whole(public_data):
    arrivals = trace(public_data / "traces" / "AzureLLMInferenceTrace_conv.csv")
    assert (len(arrivals), round(arrivals[-1] / 60)) == (19_366, 58)
