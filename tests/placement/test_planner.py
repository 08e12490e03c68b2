import re
from dataclasses import replace
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ragserve.errors import BudgetError
from ragserve.placement.adaptation import DWELL_S, Adapter
from ragserve.placement.costs import PassCosts, RetrievalCosts, Work, Workload
from ragserve.placement.layout import Tier
from ragserve.records import IndexShape
from ragserve.units import GIB, parse_size
from tests.placement.shapes import CPU, MODEL, on_cpu, on_gpu


@settings(max_examples=60)
@given(
    gpu_gib=st.none() | st.floats(1, 30),
    ram_gib=st.floats(1, 30),
    tied=st.booleans(),
    index_gib=st.sampled_from([0, 0.5, 8]),
    requests=st.sampled_from([1, 4, 64]),
    longest=st.integers(1, 8192),
)
def test_no_plan_exceeds_its_budget(gpu_gib, ram_gib, tied, index_gib, requests, longest):
    planner = on_cpu(ram_gib) if gpu_gib is None else on_gpu(gpu_gib, ram_gib)
    planner = replace(
        planner, model=replace(MODEL, table_is_head=tied), index=IndexShape(100, int(index_gib * GIB), 10)
    )
    try:
        workload = Workload(requests, min(longest, planner.context_limit()))
    except BudgetError:
        assert min(ram_gib, gpu_gib or ram_gib) < 2
        return
    placement = planner.best(workload)
    plan = planner.describe(placement, workload)
    assert sum(plan.ram_bytes.values()) <= ram_gib * GIB and sum(plan.gpu_bytes.values()) <= (gpu_gib or 0) * GIB
    assert min([*plan.ram_bytes.values(), *plan.gpu_bytes.values()]) >= 0
    assert (
        placement.kv_tokens >= placement.longest_tokens >= workload.longest_tokens and sum(plan.layers.values()) == 32
    )
    assert placement.host_slots or set(placement.tiers) == {Tier.RAM}


@pytest.mark.parametrize(("planner", "tier"), [(on_cpu(6), "ram"), (on_gpu(8, 32), "gpu"), (on_gpu(12, 4), "ram")])
def test_a_model_that_does_not_fit_uses_nearly_all_of_the_budget(planner, tier):
    plan = vars(planner.describe(planner.best(Workload(8)), Workload(8)))
    assert sum(plan[f"{tier}_bytes"].values()) > 0.9 * plan[f"{tier}_budget_bytes"]


def test_ram_goes_to_partitions_when_retrieval_is_the_bottleneck_and_to_layers_when_generation_is():
    planner = on_gpu(12, 7, index=IndexShape(4000, 4 * GIB, 2000))
    searching, writing = Workload(64, prompt_tokens=32, output_tokens=1), Workload(64, output_tokens=200)
    for_search, for_writing = (planner.describe(planner.best(workload), workload) for workload in (searching, writing))
    uncached = replace(planner.best(searching), index_bytes=0)
    assert planner.forecast(uncached, searching).bottleneck == "retrieval" != for_writing.predicted.bottleneck
    assert for_search.partitions["ram"] > for_writing.partitions["ram"]
    assert for_search.layers["disk"] > for_writing.layers["disk"]


def test_a_refusal_names_a_budget_that_works_and_is_nearly_the_least():
    with pytest.raises(BudgetError) as refusal:
        on_gpu(1, 1).context_limit()
    gpu_gib, ram_gib = (parse_size(size, 0) / GIB for size in re.findall(r"would do is (\w+)", str(refusal.value)))
    assert on_gpu(gpu_gib, ram_gib).context_limit() >= 1024
    for less in (on_gpu(gpu_gib - 0.04, ram_gib), on_gpu(gpu_gib, ram_gib - 0.04)):
        with pytest.raises(BudgetError):
            less.context_limit()


def test_resident_layers_are_spread_among_streamed_ones():
    resident = [layer for layer, tier in enumerate(on_cpu(6).best(Workload()).tiers[:32]) if tier is Tier.RAM]
    assert len(resident) >= 6 and max(b - a for a, b in pairwise(resident)) <= 2 * 32 / len(resident)


def test_a_pass_takes_the_longer_of_reading_and_compute_with_prefetch_and_their_sum_with_one_slot():
    costs = PassCosts(MODEL, CPU, replace(on_cpu(6).best(Workload()), host_slots=3))
    serial = replace(costs, placement=replace(costs.placement, host_slots=1))
    for work in (Work(1), Work(512)):
        assert costs.pass_s(work) == pytest.approx(max(costs.read_s(work), costs.compute_s(work)))
        assert serial.pass_s(work) == pytest.approx(costs.read_s(work) + costs.compute_s(work))


def test_observed_passes_correct_the_rates_that_explain_them():
    adapter = Adapter(on_cpu(6))
    truth = replace(adapter.costs, machine=replace(CPU, disk_bytes_per_s=1e9, flops=200e9))
    for work in [Work(1), Work(512)] * 30:
        adapter.observe_pass(work, truth.pass_s(work))
    assert adapter.costs.machine.disk_bytes_per_s == pytest.approx(1e9, rel=0.03)
    assert adapter.costs.machine.flops == pytest.approx(200e9, rel=0.03)


def test_a_disk_that_is_far_slower_than_its_probe_is_not_taken_for_slow_compute():
    adapter = Adapter(replace(on_cpu(6), machine=replace(CPU, disk_bytes_per_s=60e9)))
    truth, stalls_s = replace(adapter.costs, machine=CPU), []
    adapter.stalled_s = lambda: sum(stalls_s)
    for work in [Work(1), Work(16)] * 30:
        stalls_s.append(truth.pass_s(work) - truth.compute_s(work))
        adapter.observe_pass(work, truth.pass_s(work))
    assert adapter.costs.machine.disk_bytes_per_s == pytest.approx(CPU.disk_bytes_per_s, rel=0.03)
    assert adapter.costs.compute_s(Work(1)) == pytest.approx(truth.compute_s(Work(1)), rel=0.03)


def test_layers_make_way_for_kv_pages_as_the_backlog_grows_and_return_once_it_has_drained():
    adapter = Adapter(on_gpu(12, 32))
    idle = adapter.plan
    adapter.review(1.0, 60, 300)
    busy = adapter.plan
    assert busy.layers["gpu"] < idle.layers["gpu"] and busy.kv_tokens["gpu"] > 4 * idle.kv_tokens["gpu"]
    adapter.review(DWELL_S, 0, 0)
    assert adapter.plan.layers == busy.layers
    adapter.review(DWELL_S + 2, 0, 0)
    assert adapter.plan.layers == idle.layers
    assert ["grew to 60" in adapter.changes[0].reason, "drained" in adapter.changes[1].reason] == [True, True]
    assert f"layers on the GPU {idle.layers['gpu']} to {busy.layers['gpu']}" in adapter.changes[0].change


@pytest.mark.parametrize("gpu_gib", [4, 8, 12])
def test_a_backlog_that_creeps_up_changes_the_plan_once(gpu_gib):
    adapter = Adapter(on_gpu(gpu_gib, 32))
    for requests in range(1, 21):
        adapter.review(float(requests), requests, 300)
    assert len(adapter.changes) == 1


@pytest.mark.parametrize("requests", [8, 32])
def test_slow_retrieval_is_no_reason_to_stop_loading_ahead(requests):
    planner = on_cpu(8, retrieval=RetrievalCosts(score_token_s=4e-3))
    planner = replace(planner, machine=replace(CPU, disk_bytes_per_s=100e9))
    assert planner.best(Workload(requests, 512)).host_slots > 1


def test_a_backlog_that_swings_does_not_swing_the_plan():
    adapter = Adapter(on_gpu(12, 32))
    for second in range(600):
        adapter.review(float(second), 60 if second % 20 < 5 else 1, 300)
    assert len(adapter.changes) == 1
