"""Any division of a pass between the host and the device gives the same tokens. The GPU check runs these."""

import inspect
import itertools
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from ragserve.generation import probe
from ragserve.generation.running import host
from ragserve.models import demands
from ragserve.models.source import ModelSource
from ragserve.placement.budget import Budget
from ragserve.placement.layout import Split, Tier, Tuning
from ragserve.placement.planner import Planner
from ragserve.records import no_progress
from ragserve.units import GIB, MIB
from ragserve.weights.fetching import open_checkpoint
from tests import tiny
from tests.device.choices import GPU_DEVICES, make_device

PROMPTS = [tiny.prompt(length) for length in (21, 6)]
TOKENS = 6


@pytest.fixture(scope="module", params=["phi3", "gpt_oss"])
def model(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    theirs = tiny.write_model(folder, request.param)
    return folder, [tiny.reference(theirs, prompt, TOKENS)[0] for prompt in PROMPTS]


def generate(folder, device, pattern, splits):
    """Takes the splits in turn, as (every nth block in RAM, share of experts), whatever the cost model says."""
    with tiny.rig(folder, device, pattern, tuning=Tuning(speculation=False, batch=2)) as rig:
        in_ram = [block for block, tier in enumerate(rig.engine.adapter.placement.tiers) if tier is Tier.RAM]
        turns, run = itertools.cycle(splits), rig.runner.run

        def in_turn(chunks, _):
            step, share = next(turns)
            return run(chunks, Split(tuple(in_ram[::step] if step else ()), share))

        rig.runner.run = in_turn
        return rig.generate(PROMPTS, TOKENS), rig.runner.counters


@pytest.mark.parametrize(
    ("device", "pattern"), [("simulated", "r"), ("replaying", "grd"), *((name, "grd") for name in GPU_DEVICES)]
)
def test_a_split_that_changes_with_every_pass_gives_transformers_tokens(model, device, pattern):
    folder, expected = model
    outputs, counters = generate(
        folder, make_device(device), pattern, [(1, 1.0), (2, 0.5), (0, 0.0), (0, 1.0), (3, 0.0)]
    )
    assert outputs == expected and counters["host_bytes"] > 0


def test_what_the_host_computes_is_never_uploaded(model):
    device = make_device("simulated")
    assert generate(model[0], device, "r", [(1, 1.0)])[0] == model[1]
    with_host, device = device.weights.uploads, make_device("simulated")
    generate(model[0], device, "r", [(0, 0.0)])
    assert with_host < device.weights.uploads / 4  # The loaders had started before the first pass was divided.


def without_the_wait_for_downloads(device, monkeypatch):
    event = type(device.compute.record())
    synchronize = event.synchronize

    def unless_the_host_asks(self):
        if inspect.currentframe().f_back.f_code.co_filename != host.__file__:
            synchronize(self)

    monkeypatch.setattr(event, "synchronize", unless_the_host_asks)


def without_the_wait_for_the_host(device, monkeypatch):
    class Hasty(ThreadPoolExecutor):
        def submit(self, compute):
            computing = super().submit(lambda: (time.sleep(0.002), compute()))
            computing.result = lambda: None
            return computing

    monkeypatch.setattr(host, "ThreadPoolExecutor", Hasty)


@pytest.mark.parametrize("remove", [without_the_wait_for_downloads, without_the_wait_for_the_host])
def test_removing_either_wait_between_host_and_device_shows(tiny_llama, remove, monkeypatch):
    (folder, theirs), device = tiny_llama, make_device("simulated")
    remove(device, monkeypatch)
    assert generate(folder, device, "r", [(1, 1.0)])[0][0] != tiny.reference(theirs, PROMPTS[0], TOKENS)[0]


def test_the_planners_own_splits_and_graphs_stay_within_both_budgets(model, monkeypatch):
    """The host is fast, the link is slow, and the GPU has room for the least plan and little more."""
    monkeypatch.setattr(
        tiny, "MACHINE", replace(tiny.MACHINE, host_memory_bytes_per_s=1e9, host_flops=1e12, host_trips_per_s=1e6)
    )
    monkeypatch.setattr(demands, "GRAPH_LAYER_BYTES", 0)  # The simulated device has no record of calls to allow for.
    device, tuning = make_device("replaying"), Tuning(speculation=False)
    stored = ModelSource.of(open_checkpoint(str(model[0]), no_progress), 256, None).load(no_progress)
    shape = demands.model_shape(stored, stored.precision(device), device.kernels)
    planner = Planner(shape, tiny.MACHINE, Budget(GIB, GIB), tuning=tuning)
    least_bytes = sum(planner.footprint(planner._leanest(256))[0].values())
    with tiny.rig(model[0], device, budget=Budget(24 * MIB, least_bytes), tuning=tuning) as rig:
        assert rig.generate(PROMPTS, TOKENS) == model[1]
        assert rig.runner.counters["host_bytes"] and rig.runner.counters["graph_replays"]
    assert device.peak_bytes <= least_bytes and device.peak_host_bytes <= 24 * MIB


def test_the_probe_times_the_host_only_beside_a_gpu(tiny_llama):
    model = ModelSource.of(open_checkpoint(str(tiny_llama[0]), no_progress), 256, None).architecture
    assert len(rates := probe._Bench(make_device("simulated"), model).host()) == 3 and min(rates.values()) > 0
    assert not probe._Bench(make_device("cpu"), model).host()
