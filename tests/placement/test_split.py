"""The cost model's choice between uploading weights and sending activations to the host."""

from dataclasses import replace

from ragserve.placement.costs import PassCosts, Work, Workload
from ragserve.placement.layout import ExpertShape, Split, Tier
from ragserve.units import MIB
from tests.placement.shapes import GPU, MODEL, on_cpu, on_gpu

DESKTOP = replace(GPU, host_memory_bytes_per_s=50e9, host_flops=600e9, host_trips_per_s=5000)
ROUTED = replace(
    MODEL, block_bytes=(20 * MIB,) * 35, layer_weights=10**9, experts=ExpertShape(256, 8, (2 * MIB,) * 32, 10**8)
)


def costs(model=MODEL, machine=DESKTOP, planner=None):
    planner = replace(planner or on_gpu(8, 32), model=model, machine=machine)
    return PassCosts(model, machine, planner.best(Workload(1, 300, 256, 32)))


def test_one_token_goes_to_the_weights_and_a_prompt_brings_them_to_the_gpu():
    dense, routed = costs(), costs(ROUTED)
    hosted = dense.split(Work(1)).blocks
    assert hosted and {dense.placement.tiers[block] for block in hosted} == {Tier.RAM}
    assert routed.split(Work(2)).experts > 0
    assert dense.split(Work(64)) == dense.split(Work(512)) == routed.split(Work(512)) == Split()
    for own in (dense, routed):
        assert own.pass_s(Work(2)) < replace(own, machine=GPU).pass_s(Work(2))


def test_a_host_that_is_slow_unmeasured_or_already_the_device_is_given_nothing():
    for own in (
        costs(machine=replace(DESKTOP, host_memory_bytes_per_s=2e9)),
        costs(machine=GPU),
        costs(planner=on_cpu(32)),
    ):
        assert own.split(Work(1)) == Split()


def test_a_host_that_turns_out_to_be_busy_loses_its_share():
    own, truth = costs(), replace(DESKTOP, host_memory_bytes_per_s=3e9)
    for _ in range(100):
        observed_s = replace(own, machine=truth)._pass_s(Work(1), own.split(Work(1)))
        own = own.corrected(Work(1), observed_s, 0.2)
    assert own.split(Work(1)) == Split()
