"""Whatever cuts a sequence back, models with windows or recurrent state give the output of a plain run."""

from functools import cache

import pytest
import torch

from ragserve.device.cpu import CpuDevice
from ragserve.generation.engine import DeviceFullError
from ragserve.generation.scheduling.sequence import Guess
from ragserve.placement.layout import PAGE_TOKENS, StateKind, Tuning
from tests import tiny
from tests.simulated import SimulatedDevice


@pytest.fixture(scope="module", params=["qwen3_5", "lfm2", "gemma4"])
def model(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    theirs = tiny.write_model(folder, request.param)
    return folder, cache(lambda prompt, count: tiny.reference(theirs, prompt, count)[0])


def test_guesses_right_and_wrong_change_nothing_and_save_passes(model):
    (folder, reference), prompt = model, tiny.prompt(20)
    expected = reference(tuple(prompt), 24)
    with tiny.rig(folder, CpuDevice(exact=True), "d") as rig:
        sequence = rig.submit(prompt, 24)

        def guesses(most):
            coming = expected[sequence.output_tokens :][: min(most, 5)]
            wrong_from = sequence.passes % 6
            return [Guess((token + (depth >= wrong_from)) % tiny.VOCABULARY, 4) for depth, token in enumerate(coming)]

        sequence.copies = guesses
        rig.drain()
        counters = rig.engine.counters
    assert sequence.output == expected
    assert 10 < counters.accepted_tokens < counters.drafted_tokens and counters.passes < 14


def test_prompts_that_begin_alike_reuse_that_beginning(model):
    folder, reference = model
    prompts = [tiny.prompt(40) + tiny.prompt(length) for length in (30, 9, 17, 5)]
    with tiny.rig(folder, CpuDevice(exact=True), "r") as rig:
        outputs = rig.generate(prompts[:1], 3) + rig.generate(prompts[1:2], 3)
        before = rig.engine.counters.prefix_hit_tokens
        outputs += rig.generate(prompts[2:], 3)
        assert rig.engine.counters.prefix_hit_tokens - before == 2 * 32
        assert rig.engine.scheduler.states.in_use == 0
    assert outputs == [reference(tuple(prompt), 3) for prompt in prompts]


def test_preempted_sequences_come_back_the_same(model):
    folder, reference = model
    prompts, tuning = [tiny.prompt(14, seed) for seed in range(3)], Tuning(speculation=False, batch=3)
    with tiny.rig(folder, SimulatedDevice(), "g", tuning=tuning, kv_pages=9, kv_ram_pages=2, kv_disk_pages=8) as rig:
        preempted, release = [], rig.engine.scheduler.states.release
        rig.engine.scheduler.states.release = lambda s, **again: (preempted.extend(again), release(s, **again))
        outputs = rig.generate(prompts, 40)
    assert preempted and outputs == [reference(tuple(prompt), 40) for prompt in prompts]


def test_a_pass_that_fails_after_changing_the_state_is_retried_with_the_same_output(model):
    (folder, reference), prompt = model, tiny.prompt(50)
    with tiny.rig(folder, SimulatedDevice(), "g") as rig:
        run, failures = rig.runner.run, iter([False, True, False, False, False, True])

        def failing(chunks, split):
            sampled = run(chunks, split)
            if next(failures, False):
                raise DeviceFullError(2**30)
            return sampled

        rig.runner.run = failing
        assert rig.generate([prompt], 8) == [reference(tuple(prompt), 8)]
    assert next(failures, None) is None


def test_a_sliding_layer_holds_only_its_window(tmp_path):
    theirs, prompt = tiny.write_model(tmp_path, "gemma2"), tiny.prompt(200)
    with tiny.rig(tmp_path, CpuDevice(exact=True), "r", window_pages=4) as rig:
        assert rig.generate([prompt], 4) == [tiny.reference(theirs, prompt, 4)[0]]
        held = {kind: {len(pages) for pages in cache.tensors.values()} for kind, cache in rig.runner._caches.items()}
    assert held[StateKind.WINDOW] == {4} and min(held[StateKind.PAGES]) * PAGE_TOKENS > 200


@pytest.mark.parametrize("make_device", [lambda: CpuDevice(exact=True), SimulatedDevice], ids=["cpu", "simulated"])
def test_eight_bit_pages_are_smaller_and_nearly_exact(tmp_path, make_device):
    theirs, prompt, sizes = tiny.write_model(tmp_path, "qwen3"), tiny.prompt(70), []
    expected = tiny.reference(theirs, prompt, 1)[1][0]
    for int8_kv in (False, True):
        with tiny.rig(tmp_path, make_device(), "g", int8_kv=int8_kv) as rig:
            rig.record_logits()
            sequence = rig.submit(prompt, 1)
            rig.drain()
            held_bytes = sum(pages[0].nbytes for pages in rig.runner._caches[StateKind.PAGES].tensors.values())
            sizes.append(rig.engine.adapter.planner.model.kv_token_bytes)
            assert held_bytes == PAGE_TOKENS * sizes[-1]
    assert sizes[1] == sizes[0] * (16 + 4) // (16 * 4)
    assert 0 < torch.dist(rig.logits[sequence, 0], expected) < 0.03 * expected.norm()
