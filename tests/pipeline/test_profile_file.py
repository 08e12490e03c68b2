import tomllib
from dataclasses import replace

import pytest

from ragserve.errors import UsageError
from ragserve.pipeline.profile_file import Profile, Setup, read_profile

FORMAT_1 = """
format = 1
subject = { device = "card", model = "acme/model", weights = "as stored", index = "/kb", index_bytes = 1000 }
retrieval = { batch_s = 0.01, question_s = 0.005, scan_bytes_per_s = 2e9, score_token_s = 2e-4 }

[tuning]
pass_tokens = 256
slots = 3
batch = 8
prefetch = true
speculation = false
prefix_cache = true
concurrent_stages = true

[machine]
disk_bytes = 3e9
link_bytes = 2e10
memory_bytes = 3e11
kv_bytes = 1e11
flops = 4e13
attention_flops = 1e13
layers = 2000.0
stolen_bytes = 1e12
"""
SUBJECT = Setup("card", "acme/model", "as stored", "/kb", 1500)


def test_format_1_opens_and_names_the_choices_that_no_longer_hold(caplog):
    table = tomllib.loads(FORMAT_1)
    read = read_profile(table).table()
    assert read["machine"].items() >= table["machine"].items()  # Rates that it lacks get their defaults.
    assert read == table | {"machine": read["machine"], "tuning": {"batch": 8, "speculation": False}}
    assert "sets pass_tokens and slots, which" in caplog.text


@pytest.mark.parametrize("number", [1, 2])
def test_a_profile_of_either_format_is_used_whole(caplog, number):
    stored = read_profile(tomllib.loads(FORMAT_1) | {"format": number})
    caplog.clear()
    assert stored.if_made_for(SUBJECT) == stored and not caplog.text
    assert stored.machine.flops == 4e13 and stored.tuning.batch == 8


@pytest.mark.parametrize(
    "change", [{"device": "other"}, {"model": "other"}, {"index": "/other"}, {"index_bytes": 9000}]
)
def test_a_profile_of_something_else_is_set_aside_with_a_warning(caplog, change):
    assert read_profile(tomllib.loads(FORMAT_1)).if_made_for(replace(SUBJECT, **change)) == Profile()
    assert f"made for {next(iter(change))}" in caplog.text


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ({"format": 3}, "upgrade ragserve"),
        ({"tuning": {"slot": 2}}, "tuning.slot"),
        ({"tuning": {"batch": 0}}, "above 0"),
    ],
)
def test_a_profile_that_cannot_be_used_is_refused(table, message):
    with pytest.raises(UsageError, match=message):
        read_profile(table)
