import errno
import gc
import math
import tempfile
import threading
from collections import Counter
from dataclasses import replace
from functools import cache

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ragserve.device.cpu import CpuDevice
from ragserve.errors import BudgetError, GeneratorError, ModelError
from ragserve.generation.scheduling.sequence import Guess, Sequence
from ragserve.models.source import ModelSource
from ragserve.placement.budget import Budget
from ragserve.placement.layout import Tuning
from ragserve.placement.planner import Planner
from ragserve.prefetch import blocks
from ragserve.records import Sampling, no_progress
from ragserve.units import GIB, MIB
from ragserve.weights.fetching import open_checkpoint
from tests import tiny
from tests.simulated import SimulatedDevice


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    @cache
    def model(layers):
        folder = tmp_path_factory.mktemp("model")
        theirs = tiny.write_model(folder, "llama", num_hidden_layers=layers, intermediate_size=256)
        return folder, cache(lambda length, count: tiny.reference(theirs, tiny.prompt(length), count)[0])

    return model


def least_budget(folder):
    """The smallest GPU memory and RAM that the planner accepts, and the size of a block."""
    shape = ModelSource.of(open_checkpoint(str(folder), no_progress), 256, None).shape(SimulatedDevice())
    planner = Planner(shape, tiny.MACHINE, Budget(GIB, GIB))
    gpu, ram = planner.footprint(planner._leanest(256))
    return sum(gpu.values()), sum(ram.values()) + 16 * 1024, max(shape.block_bytes)


def test_a_request_joins_a_batch_that_is_already_running(tiny_llama):
    folder, theirs = tiny_llama
    with tiny.rig(folder, CpuDevice(exact=True), "rd", tuning=Tuning(speculation=False)) as rig:
        first = rig.submit(tiny.prompt(10), 30)
        for _ in range(5):
            rig.engine.step()
        second = rig.submit(tiny.prompt(12), 4)
        rig.engine.step()
        assert (first.output_tokens, second.output_tokens) == (6, 1)
        rig.drain()
        assert rig.engine.counters.passes == 30
    assert second.output == tiny.reference(theirs, tiny.prompt(12), 4)[0]


def test_a_pass_uploads_once_and_waits_once(tiny_llama):
    device = SimulatedDevice()
    with tiny.rig(tiny_llama[0], device, "grd") as rig:
        device.host_waits.clear()
        rig.generate([tiny.prompt(length) for length in (50, 9, 20)], 4, temperature=0.8, top_p=0.9)
        assert device.host_waits[threading.get_ident()] == device.compute.uploads == rig.engine.counters.passes


@settings(max_examples=18)
@given(
    layers=st.sampled_from([2, 3, 5]),
    gpu_blocks=st.floats(0, 5),
    ram_blocks=st.floats(0, 4),
    lengths=st.lists(st.sampled_from([1, 16, 33, 90, 200]), min_size=1, max_size=4),
    cancel=st.none() | st.tuples(st.integers(0, 3), st.integers(0, 6)),
    failing_read=st.none() | st.none() | st.integers(0, 150),
    seed=st.integers(0, 5),
)
def test_any_plan_gives_reference_output_within_its_bytes_and_leaks_nothing(
    models, layers, gpu_blocks, ram_blocks, lengths, cancel, failing_read, seed
):
    folder, reference = models(layers)
    device = SimulatedDevice(seed=seed)
    gpu_bytes, ram_bytes, block_bytes = least_budget(folder)
    budget = Budget(int(ram_bytes + ram_blocks * block_bytes), int(gpu_bytes + gpu_blocks * block_bytes))
    reads, read_into, planned = iter(range(10**9)), blocks.read_into, Counter()

    def unreliable(*args):
        if next(reads) == failing_read:
            raise ModelError("the disk failed")
        return read_into(*args)

    with pytest.MonkeyPatch.context() as patch, tiny.rig(folder, device, budget=budget) as rig:
        patch.setattr(blocks, "read_into", unreliable)
        sequences = [rig.submit(tiny.prompt(length), 5) for length in lengths]
        try:
            for step in range(1000):
                plan = rig.engine.adapter.plan
                planned |= Counter(gpu=sum(plan.gpu_bytes.values()), ram=sum(plan.ram_bytes.values()))
                if cancel and step == cancel[1]:
                    sequences[cancel[0] % len(sequences)].future.cancel()
                if not rig.engine.step():
                    break
        except ModelError as error:
            rig.engine.fail(error)
        assert rig.engine.scheduler.states.in_use == 0
        assert device.peak_bytes <= planned["gpu"] <= budget.gpu_bytes
        # The index's share is unused here, and the staging buffer is part of the headroom.
        assert device.peak_host_bytes <= planned["ram"] - 16 * MIB + 128 * 1024 and planned["ram"] <= budget.ram_bytes
    for length, sequence in zip(lengths, sequences, strict=True):
        assert sequence.output == reference(length, 5)[: sequence.output_tokens]
        if not sequence.future.cancelled():
            error = sequence.future.exception(0)
            assert sequence.output_tokens == 5 if error is None else failing_read is not None and "disk" in str(error)


@pytest.mark.parametrize("steps_before", [0, 1, 5])
def test_cancelling_while_queued_in_prefill_or_in_decode_frees_its_pages_and_spares_the_rest(tiny_llama, steps_before):
    folder, theirs = tiny_llama
    with tiny.rig(folder, CpuDevice(exact=True), "r", tuning=Tuning(batch=2)) as rig:
        leaving, staying = rig.submit(tiny.prompt(70), 50), rig.submit(tiny.prompt(20), 12)
        for _ in range(steps_before):
            rig.engine.step()
        leaving.future.cancel()
        produced = leaving.output_tokens
        rig.drain()
        assert (leaving.output_tokens, rig.engine.scheduler.states.in_use) == (produced, 0)
    assert staying.output == tiny.reference(theirs, tiny.prompt(20), 12)[0]


def test_a_failing_callback_fails_its_own_request_alone(tiny_llama):
    with tiny.rig(tiny_llama[0], CpuDevice(), "r") as rig:
        rig.engine.submit(bad := Sequence(tiny.prompt(5), Sampling(5), lambda token: 1 / 0))
        assert len(rig.generate([tiny.prompt(6)], 5)[0]) == 5
    assert isinstance(bad.future.exception(0), ZeroDivisionError)


def test_when_another_program_takes_memory_the_plan_shrinks_and_every_request_finishes(models):
    folder, reference = models(5)
    device = SimulatedDevice()
    with tiny.rig(folder, device) as rig:
        sequences = [rig.submit(tiny.prompt(length), 5) for length in (200, 90, 33)]
        gc.collect()
        before = rig.engine.adapter.plan
        device.taken_bytes = device.total_bytes - device.used_bytes - 20_000
        rig.drain()
        assert sum(rig.engine.adapter.plan.gpu_bytes.values()) < sum(before.gpu_bytes.values())
        assert "less memory" in rig.engine.adapter.changes[0].reason
    assert [sequence.output for sequence in sequences] == [reference(length, 5) for length in (200, 90, 33)]


@pytest.mark.parametrize("words", ["CUDA error: out of memory", "CUBLAS_STATUS_ALLOC_FAILED when calling cublasCreate"])
def test_the_drivers_own_out_of_memory_errors_shrink_the_plan_too(models, words):
    folder, reference = models(3)
    device, errors = SimulatedDevice(), [RuntimeError(words)]

    def products(x, matrices):
        if errors:
            raise errors.pop()
        return SimulatedDevice.kernels.products(x, matrices)

    device.kernels = replace(device.kernels, products=products)
    with tiny.rig(folder, device) as rig:
        assert rig.generate([tiny.prompt(33)], 5) == [reference(33, 5)] and not errors


def test_when_no_plan_fits_the_request_fails_and_the_next_works_once_memory_is_back(models):
    folder, reference = models(3)
    device = SimulatedDevice()
    with tiny.rig(folder, device) as rig:
        device.taken_bytes = device.total_bytes - 1000
        starved = rig.submit(tiny.prompt(33), 5)
        rig.drain()
        assert isinstance(starved.future.exception(0), GeneratorError)
        device.taken_bytes = 0
        assert rig.generate([tiny.prompt(33)], 5) == [reference(33, 5)]


def test_a_disk_that_refuses_the_spill_costs_recomputation_and_no_request(models, monkeypatch, caplog):
    def full(**options):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(tempfile, "TemporaryFile", full)
    folder, reference = models(2)
    gpu_bytes, ram_bytes, _ = least_budget(folder)
    with tiny.rig(folder, SimulatedDevice(), budget=Budget(ram_bytes - 16 * 1024, gpu_bytes)) as rig:
        for length in (
            200,
            200,
            199,
            200,
        ):  # The second makes its pages worth spilling, and the third needs their place.
            assert rig.generate([tiny.prompt(length)], 5) == [reference(length, 5)]
        assert rig.engine.adapter.plan.kv_tokens["disk"] == 0
    assert caplog.text.count("No space left") == 1


def test_a_budget_too_small_is_refused_before_any_weight_is_read(tiny_llama, monkeypatch):
    monkeypatch.setattr(ModelSource, "load", None)
    with (
        pytest.raises(BudgetError, match="smallest that would do"),
        tiny.rig(tiny_llama[0], CpuDevice(), budget=Budget(MIB)),
    ):
        pass


@pytest.mark.parametrize("sampling", [{}, {"temperature": 0.3, "top_p": 0.9, "seed": 7}], ids=["greedy", "sampled"])
def test_speculation_and_prefix_caching_change_no_token(tiny_llama, sampling):
    folder, _ = tiny_llama
    shared, outputs, counters = tiny.prompt(40), {}, {}
    count = 60 if sampling else 20  # A sampled guess is seldom right.
    with tiny.rig(folder, CpuDevice(exact=True), "d") as rig:
        echo = rig.generate([shared], 60, **sampling)[0]  # A random model soon repeats itself, so guesses come true.
    for speculation in (False, True):
        for prefix_cache in (False, True):
            with tiny.rig(folder, CpuDevice(exact=True), "d", tuning=Tuning(speculation=speculation)) as rig:
                outputs[speculation, prefix_cache] = [
                    rig.generate([prompt], count, cache_salt="" if prefix_cache else str(number), **sampling)
                    for number, prompt in enumerate([shared, shared + echo, [*shared, 5], shared[:32]])
                ]
                counters = rig.engine.counters
            assert (counters.accepted_tokens > 0, counters.prefix_hit_tokens > 0) == (speculation, prefix_cache)
            assert counters.drafted_tokens > counters.accepted_tokens or not speculation
    assert all(output == outputs[False, False] for output in outputs.values())


def test_a_prefix_is_reused_only_under_the_same_salt(tiny_llama):
    hits = []
    with tiny.rig(tiny_llama[0], CpuDevice(exact=True), "d") as rig:
        for salt in ("", "hr", "sales", "hr"):
            rig.generate([tiny.prompt(40)], 1, cache_salt=salt)
            hits.append(rig.engine.counters.prefix_hit_tokens)
    assert hits == [0, 0, 0, 32]


def test_sampled_tokens_follow_the_models_distribution_with_guesses_in_the_pass(tiny_llama):
    folder, theirs = tiny_llama
    draws, temperature, prompt = 600, 0.35, tiny.prompt(6)
    likeliest, logits = tiny.reference(theirs, prompt, 2)
    with tiny.rig(folder, CpuDevice(exact=True), "d", pass_tokens=512, kv_pages=512) as rig:
        sequences = [rig.submit(prompt, 3, temperature=temperature, seed=seed) for seed in range(draws)]
        for sequence in sequences:  # Every request guesses the likeliest second token, right or wrong.
            sequence.copies = lambda most: [Guess(likeliest[1], 4)][:most]
        rig.drain()
        assert 0 < rig.engine.counters.accepted_tokens < rig.engine.counters.drafted_tokens
    seconds = [sequence.output[1] for sequence in sequences if sequence.output[0] == likeliest[0]]
    for count, total, chance in (
        (len(seconds), draws, (logits[0] / temperature).softmax(0).max()),
        (seconds.count(likeliest[1]), len(seconds), (logits[1] / temperature).softmax(0).max()),
    ):
        assert abs(count - total * chance) < 3.5 * (total * chance * (1 - chance)) ** 0.5


@pytest.mark.parametrize("kv_pages", [32, 14], ids=["beside it", "in its pages"])
def test_a_short_prompt_passes_a_long_one_that_has_started(tiny_llama, monkeypatch, kv_pages):
    monkeypatch.setattr("ragserve.generation.scheduling.scheduler.LONG_PROMPT_TOKENS", 100)
    folder, theirs = tiny_llama
    with tiny.rig(folder, CpuDevice(exact=True), "rr", pass_tokens=32, kv_pages=kv_pages) as rig:
        long = rig.submit(tiny.prompt(220), 3)
        while long.cached < 190:
            rig.engine.step()
        short = rig.submit(tiny.prompt(31)[::-1], 3)
        long.due_at = math.inf
        rig.engine.step()
        assert (short.output_tokens, long.output_tokens) == (1, 0)
        rig.drain()
    assert long.output == tiny.reference(theirs, tiny.prompt(220), 3)[0]
    assert short.output == tiny.reference(theirs, tiny.prompt(31)[::-1], 3)[0]


def test_a_loan_takes_layers_from_the_plan_and_changes_no_answer(models):
    folder, reference = models(5)
    with tiny.rig(folder, CpuDevice(exact=True), budget=Budget(GIB)) as rig:
        adapter, lent_bytes = rig.engine.adapter, rig.engine.adapter.planner.lendable_bytes(256)
        rig.engine.lend(lent_bytes)
        assert adapter.plan.layers["disk"] == 0 and not rig.engine.loan[1].is_set()
        sequence = rig.submit(tiny.prompt(20), 4)
        rig.drain()
        assert rig.engine.loan[1].is_set()
        assert adapter.plan.layers["disk"] > 0 and sum(adapter.plan.ram_bytes.values()) <= GIB
        assert adapter.plan.ram_bytes["runtime_and_helper_models"] == lent_bytes
    assert sequence.output == reference(20, 4)
