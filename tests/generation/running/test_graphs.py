"""Passes that are replayed give the tokens of plain ones. The GPU check runs these on the card."""

from dataclasses import replace

import pytest
import torch

from ragserve.generation.running.graphs import Graphs
from ragserve.placement.layout import MOST_GRAPHS, Tuning
from ragserve.records import no_progress
from tests import tiny
from tests.device.choices import GPU_DEVICES, make_device
from tests.simulated_graph import RaceError

DEVICES = ["replaying", *GPU_DEVICES[:1]]
PROMPTS = [tiny.prompt(length) for length in (40, 13, 11)]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("name", "pattern"),
    [("llama", "g"), ("gpt2", "grd"), ("gemma4", "gr"), ("gpt_oss", "g"), ("qwen3_5_moe", "gr"), ("lfm2_moe", "gd")],
)
def test_replayed_passes_give_transformers_tokens(tmp_path, device, name, pattern):
    theirs = tiny.write_model(tmp_path, name)
    with tiny.rig(tmp_path, make_device(device), pattern, tuning=Tuning(batch=3, speculation=False)) as rig:
        outputs = rig.generate(PROMPTS, 8)
        assert rig.runner.counters["graph_replays"] >= 4
    assert outputs == [tiny.reference(theirs, prompt, 8)[0] for prompt in PROMPTS]


@pytest.mark.parametrize("device", DEVICES)
def test_a_new_plan_moves_the_cache_and_so_records_again(tiny_llama, device):
    folder, theirs = tiny_llama
    with tiny.rig(folder, make_device(device), "g", tuning=Tuning(speculation=False)) as rig:
        sequence = rig.submit(PROMPTS[1], 10)
        for _ in range(5):
            rig.engine.step()
        rig.runner.apply(replace(rig.engine.adapter.placement, kv_pages=40), no_progress)
        rig.drain()
    assert sequence.output == tiny.reference(theirs, PROMPTS[1], 10)[0]


@pytest.mark.parametrize("device", DEVICES)
def test_a_capture_that_fails_is_named_once_and_the_pass_is_launched_plainly(device, caplog):
    device, calls = make_device(device), []

    def work(data):
        calls.append(data.add_(1) is data)
        if len(calls) == 2 and device.torch_device.type == "cuda":
            data.sum().item()
        elif len(calls) == 2:
            raise RuntimeError("operation not permitted when stream is capturing")
        return data * 2

    with device.computing():
        graphs = Graphs(device)
        assert [graphs.run("key", device.allocate(1) + n, work).item() for n in range(4)] == [2, 4, 6, 8]
    device.settle()
    assert graphs.replays == 0 and caplog.text.count("could not be captured") == 1


def test_only_a_few_kinds_of_pass_are_kept():
    device = make_device("replaying")
    with device.computing():
        graphs, used_bytes = Graphs(device), []
        for key in range(2 * MOST_GRAPHS):
            for _ in range(2):
                graphs.run(key, device.allocate(8), lambda data: data + 1)
            used_bytes.append(device.used_bytes)
    assert graphs.replays == 2 * MOST_GRAPHS and used_bytes[-1] == used_bytes[MOST_GRAPHS - 1]


FAULTS = {
    "item": lambda device, data: data + data.sum().item(),
    "tolist": lambda device, data: data.tolist(),
    "waits": lambda device, data: device.weights.record().synchronize(),
    "another stream": lambda device, data: device.compute.wait(device.weights.record()),
    "an upload": lambda device, data: device.compute.upload(data, device.allocate_host(8)),
    "host memory": lambda device, data: data + torch.from_numpy(device.allocate_host(8)),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_the_simulated_device_refuses_a_region_that_needs_the_host(fault):
    device = make_device("replaying")
    with device.computing(), pytest.raises(RaceError, match=f"{fault}.* in a captured region"):
        graphs = Graphs(device)
        for _ in range(2):
            graphs.run("key", device.allocate(8), lambda data: FAULTS[fault](device, data))


def test_the_simulated_device_refuses_a_replay_once_an_address_has_changed():
    device = make_device("replaying")
    with device.computing(), pytest.raises(RaceError, match="was freed"):
        graphs = Graphs(device)
        for _ in range(3):
            moving = device.allocate(8)
            graphs.run("key", device.allocate(8), moving.add)
