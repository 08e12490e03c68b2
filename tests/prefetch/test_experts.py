import threading
from collections import Counter
from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from ragserve.device.cpu import CpuDevice
from ragserve.models.source import ModelSource
from ragserve.placement.budget import Budget
from ragserve.placement.layout import Placement
from ragserve.placement.planner import Planner
from ragserve.prefetch import experts
from ragserve.prefetch.blocks import Block
from ragserve.records import no_progress
from ragserve.units import GIB, MIB
from ragserve.weights.fetching import open_checkpoint
from ragserve.weights.stored import read_matrix
from tests import tiny
from tests.simulated import SimulatedDevice

COUNT = 12


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("experts")
    theirs = tiny.write_model(folder, "granitemoe", num_local_experts=COUNT)
    return (
        folder,
        theirs,
        ModelSource.of(open_checkpoint(str(folder), no_progress), 256, None).load(no_progress).experts,
    )


def place(cache, device, gpu, ram, slots):
    placement = Placement((), False, 0, 0, 32, 32, gpu_experts=gpu, ram_experts=ram, expert_slots=slots)
    with device.computing():
        cache.shed(placement)
        cache.load(placement, no_progress)


def fetched(cache, device, layer, chosen):
    """The chosen experts at hand, and then those of each lot, with the sum of each one's down matrix."""

    def sums(lot):
        addresses = lot.addresses[:, 2].tolist()
        return {e: float(lot.matrix(2, addresses[e]).dense(torch.float32).sum()) for e in chosen if addresses[e]}

    with device.computing():
        if not cache.holds_all(layer):
            cache.fetch(layer, list(chosen))
        return [sums(cache.at_hand(layer)), *map(sums, cache.arrivals(layer))]


def open_cache(stored, device):
    return experts.ExpertCache(device, {layer: list(map(Block, own)) for layer, own in stored.items()})


@settings(max_examples=40)
@given(
    seed=st.none() | st.integers(0, 5),
    plans=st.lists(st.tuples(st.integers(0, COUNT), st.integers(0, COUNT), st.integers(1, 5)), min_size=1, max_size=3),
    passes=st.lists(st.sets(st.integers(0, COUNT - 1), min_size=1) | st.just(range(COUNT - 1)), min_size=3, max_size=8),
)
def test_every_routed_expert_is_lent_once_with_its_own_bytes_under_any_plans(model, seed, plans, passes):
    stored, device = model[2], CpuDevice() if seed is None else SimulatedDevice(seed=seed)
    cache = open_cache(stored, device)
    for gpu, ram, slots in plans:
        place(cache, device, 0 if seed is None else gpu, ram, slots)
        for number, chosen in enumerate(passes):
            lots, own = fetched(cache, device, number % 3, chosen), stored[number % 3]
            assert all(sum(expert in lot for lot in lots) == 1 for expert in chosen)
            for expert, total in (item for lot in lots for item in lot.items()):
                assert total == float(read_matrix(own[expert]["ffn_down_exps"]).dense(torch.float32).sum())
    with device.computing():
        cache.close()
    assert seed is None or device.used_bytes == 0


@pytest.mark.parametrize("make_device", [CpuDevice, SimulatedDevice])
def test_the_cache_follows_use_and_one_long_prompt_does_not_flush_it(model, make_device):
    cache = open_cache(model[2], device := make_device())
    place(cache, device, 3 * (make_device is SimulatedDevice), 3, 2)
    for chosen in [{9, 10}] * 3 + [range(COUNT), {4}, {5}]:
        fetched(cache, device, 0, chosen)
    before = cache.misses
    assert [set(lot) for lot in fetched(cache, device, 0, {9, 10, 7})] == [{9, 10}, {7}]
    assert cache.misses == before + 1


def test_decoding_reads_only_what_is_routed_and_a_long_prompt_reads_the_next_layer_ahead(model, monkeypatch):
    cache, reads, read = open_cache(model[2], device := CpuDevice()), [], Block.read
    layers = {block: layer for layer, blocks in cache._blocks.items() for block in blocks}
    monkeypatch.setattr(Block, "read", lambda block, buffer: reads.append(layers[block]) or read(block, buffer))
    place(cache, device, 0, 0, 4)
    for chosen, expected in (({1, 2}, {0: 2}), (range(COUNT), {0: 2 + COUNT, 1: 4})):
        fetched(cache, device, 0, chosen)
        place(cache, device, 0, 0, 4)
        assert Counter(reads) == expected


def test_a_long_prompt_uploads_neighbours_in_one_copy_and_a_few_misses_need_no_launch_of_their_own(model):
    cache = open_cache(model[2], device := SimulatedDevice())
    place(cache, device, 4, COUNT, 8)
    before = device.weights.uploads
    assert [len(lot) for lot in fetched(cache, device, 2, range(COUNT))] == [4, 4, 4]
    assert device.weights.uploads - before == 3  # The second lot lies on two shelves.
    assert [set(lot) for lot in fetched(cache, device, 2, {0, 7, 11})] == [{0, 7, 11}]


def test_a_pass_that_fails_between_lots_spoils_no_later_one(model):
    stored, cache = model[2], open_cache(model[2], device := SimulatedDevice())
    place(cache, device, 3, 6, 4)
    for left in ([5], list(range(COUNT))):
        with device.computing():
            cache.fetch(0, left)
        totals = {expert: total for lot in fetched(cache, device, 0, {1, 5, 9}) for expert, total in lot.items()}
        assert totals == {e: read_matrix(stored[0][e]["ffn_down_exps"]).dense(torch.float32).sum() for e in (1, 5, 9)}


def test_experts_that_are_all_on_the_device_add_no_wait_to_a_pass(model):
    device = SimulatedDevice()
    device.kernels = replace(device.kernels, feed_experts=lambda *arguments: arguments[-1].zero_())
    with tiny.rig(model[0], device, "g") as rig:
        device.host_waits.clear()
        rig.generate([tiny.prompt(20)], 4)
        assert device.host_waits[threading.get_ident()] == rig.engine.counters.passes


@pytest.mark.parametrize(("gpu_ranks", "ram_ranks"), [(0, 0), (9, 0), (4, 9)])
def test_the_planner_keeps_experts_within_both_budgets(model, gpu_ranks, ram_ranks):
    (folder, theirs, _), device, prompts = model, SimulatedDevice(), [tiny.prompt(length) for length in (90, 7)]
    shape = ModelSource.of(open_checkpoint(str(folder), no_progress), 256, None).shape(device)
    planner = Planner(shape, tiny.MACHINE, Budget(GIB, GIB))
    gpu, ram = planner.footprint(planner._leanest(256))
    rank_bytes = shape.experts.rank_bytes
    budget = Budget(sum(ram.values()) + ram_ranks * rank_bytes, sum(gpu.values()) + gpu_ranks * rank_bytes)
    with tiny.rig(folder, device, budget=budget) as rig:
        assert rig.generate(prompts, 4) == [tiny.reference(theirs, prompt, 4)[0] for prompt in prompts]
        held = rig.engine.adapter.plan.experts
    assert (held["gpu"] > 0, held["ram"] > 0, sum(held.values())) == (gpu_ranks > 0, ram_ranks > 0, 3 * COUNT)
    assert device.peak_bytes <= budget.gpu_bytes and device.peak_host_bytes <= budget.ram_bytes - 16 * MIB + 2**17
