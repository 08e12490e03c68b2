"""Passes that are replayed give the tokens of plain ones. The GPU check runs these on the card."""

from dataclasses import replace
from unittest import mock

import pytest
import torch

from ragserve.generation.running.graphs import Graphs
from ragserve.generation.scheduling.sequence import Chunk, Sequence
from ragserve.kernels.carry import Carry
from ragserve.kernels.cpu.jit import Kernel
from ragserve.placement.layout import MOST_GRAPHS, Tuning
from ragserve.records import Sampling, no_progress
from tests import tiny
from tests.device.choices import GPU_DEVICES, make_device
from tests.simulated_graph import RaceError

DEVICES = ["cpu", "replaying", *GPU_DEVICES[:1]]
PROMPTS = [tiny.prompt(length) for length in (40, 13, 11)]
PATTERNS = {"llama": "g", "gpt2": "grd", "gemma4": "gr", "gpt_oss": "g", "qwen3_5_moe": "gr", "lfm2_moe": "gd"}


def first_pass():
    sequence = Sequence(tiny.prompt(3), Sampling(), lambda _: False)
    sequence.pages = sequence.window_pages = [0]
    return [Chunk(sequence, 3, [], Carry(-1, 0, 3))]


@pytest.fixture(scope="module", params=PATTERNS)
def model(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    theirs = tiny.write_model(folder, request.param)
    return folder, PATTERNS[request.param], [tiny.reference(theirs, prompt, 6)[0] for prompt in PROMPTS]


@pytest.mark.parametrize("device", DEVICES)
def test_replayed_passes_give_transformers_tokens(model, device):
    folder, pattern, expected = model
    with tiny.rig(folder, make_device(device), pattern, tuning=Tuning(batch=3, speculation=False)) as rig:
        assert rig.generate(PROMPTS, 6) == expected
        assert rig.runner.counters["graph_replays"] >= 3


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


def test_only_a_few_kinds_of_pass_are_kept_and_none_is_dropped_alone():
    device = make_device("replaying")
    with device.computing():
        graphs, used_bytes = Graphs(device), []
        for key in range(3 * MOST_GRAPHS):
            for own in [key, 0] * 20:
                assert graphs.run(own, device.allocate(8), lambda data, own=own: data + own)[0] == own
            used_bytes.append(device.used_bytes)
    assert graphs.replays > 100 * MOST_GRAPHS and max(used_bytes) == used_bytes[MOST_GRAPHS - 1]


def test_the_simulated_device_refuses_a_replay_once_another_graph_has_gone():
    device = make_device("replaying")
    with device.computing(), pytest.raises(RaceError, match="took its workspace"):
        one, other = Graphs(device), Graphs(device)
        for graphs in (one, one, other, other):
            graphs.run("key", device.allocate(8), torch.neg)
        other.clear()
        one.run("key", device.allocate(8), torch.neg)


@pytest.mark.parametrize("device", DEVICES)
def test_a_new_plan_for_the_model_leaves_its_draft_no_graph_to_replay(tiny_llama, device):
    folder = tiny_llama[0]
    with tiny.rig(folder, make_device(device), "g", draft=folder) as rig:
        chunks = first_pass()
        before = [rig.runner.draft.likeliest(chunks) for _ in range(3)]
        rig.generate(PROMPTS[2:], 12)
        rig.runner.apply(replace(rig.engine.adapter.placement, kv_pages=40), no_progress)
        assert [rig.runner.draft.likeliest(chunks) for _ in range(3)] == before


@pytest.mark.parametrize("name", tiny.MODELS)
def test_a_recorded_cpu_pass_gives_the_very_bits_of_a_plain_one(tmp_path, name):
    """Or the same question could get another answer the second time. Few families need Python within a layer."""
    whole_vectors = {"num_experts": 16, "num_local_experts": 16, "linear_num_value_heads": 16, "block_multiple_of": 32}
    whole_vectors |= {"shared_expert_intermediate_size": 64}
    tiny.write_model(
        tmp_path, name, **{key: size for key, size in whole_vectors.items() if key in tiny.MODELS[name][1]}
    )
    with tiny.rig(tmp_path, make_device("cpu"), "r", quantize="int8") as rig, torch.inference_mode():
        plain, *replayed = (rig.runner.forward(first_pass())[0].clone() for _ in range(3))
        assert all(torch.equal(plain, logits) for logits in replayed) and rig.runner.graphs.replays == 4
        with mock.patch.object(Kernel, "__call__", autospec=True, side_effect=Kernel.__call__) as calls:
            rig.runner.forward(first_pass())
    assert calls.call_count == 2 or name.startswith(("gpt2", "gemma2", "gemma4"))  # The layers, and the head.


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


def test_more_threads_than_cores_replay_a_pass_to_the_same_bits(tmp_path):
    tiny.write_model(tmp_path, "granitemoe", num_local_experts=16, hidden_size=256, intermediate_size=256)
    threads = torch.get_num_threads()
    with tiny.rig(tmp_path, make_device("cpu"), "r") as rig, torch.inference_mode():
        plain = rig.runner.forward(first_pass())[0].clone()
        torch.set_num_threads(8)
        try:
            assert all(torch.equal(rig.runner.forward(first_pass())[0], plain) for _ in range(30))
        finally:
            torch.set_num_threads(threads)
