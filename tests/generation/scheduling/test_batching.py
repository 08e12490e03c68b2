import random
from dataclasses import replace
from statistics import fmean

import pytest

from ragserve.evaluation.load import poisson
from ragserve.generation.engine import Engine
from ragserve.generation.scheduling.batching import guess_gain_s, long_prompt_slice, prefill_budget
from ragserve.generation.scheduling.scheduler import Scheduler
from ragserve.generation.scheduling.sequence import Sequence
from ragserve.placement.adaptation import Adapter
from ragserve.placement.costs import PassCosts, Work, Workload
from ragserve.placement.layout import ExpertShape, Tuning
from ragserve.profiler.simulation import VirtualRunner, simulate
from ragserve.records import Sampling
from ragserve.units import MIB
from tests.placement.shapes import MODEL, invented, on_cpu, on_gpu


def costs_of(planner):
    return PassCosts(planner.model, planner.machine, planner.best(Workload(16)))


COMPUTE_BOUND, TRANSFER_BOUND, FAST = costs_of(on_cpu(32)), costs_of(on_gpu(4, 4)), costs_of(on_gpu(24, 32))


def exchanges(*sizes):
    rng = random.Random(0)
    return [invented(prompt, answer, rng) for prompt, answer in sizes]


def test_a_pass_takes_all_that_fits_when_it_waits_on_weights_and_little_when_compute_is_the_limit():
    jobs = [250] * 4, [10] * 3
    assert prefill_budget(*jobs, 0, 1000, TRANSFER_BOUND) == 1000
    assert 0 < prefill_budget(*jobs, 0, 1000, COMPUTE_BOUND) <= 48


def test_a_prompt_goes_whole_once_the_backlog_gains_more_than_the_answers_under_way_lose():
    jobs = [250], [10] * 4
    alone, busy = (prefill_budget(*jobs, upstream, 1000, COMPUTE_BOUND) for upstream in (0, 100))
    assert alone < 16 and busy >= 250


def test_with_experts_a_prompt_goes_whole_and_waits_only_for_answers_that_end_soon():
    experts = ExpertShape(64, 4, (8 * MIB,) * 32, 32 * 14_000_000)
    model = replace(MODEL, block_bytes=(40 * MIB,) * 35, layer_weights=700_000_000, experts=experts)
    costs = costs_of(replace(on_cpu(32), model=model))
    assert [prefill_budget([800], [left], 0, 1000, costs) for left in (10, 5000)] == [0, 800]


def test_guesses_are_long_when_the_pass_waits_on_weights_and_none_when_compute_is_the_limit():
    assert guess_gain_s(0.03, Work(100, 100), 2, 16, False, TRANSFER_BOUND) > 0
    assert guess_gain_s(0.3, Work(16, 16), 1, 16, False, COMPUTE_BOUND) < 0


def test_a_guess_is_worth_less_where_each_pass_already_gives_several_tokens():
    gains_s = [guess_gain_s(0.1, Work(4, 4), tokens, 1, False, COMPUTE_BOUND) for tokens in (1, 4)]
    assert gains_s[0] > 0 > gains_s[1]


def test_a_long_prompt_goes_in_larger_slices_when_others_wait_behind_it():
    alone, in_a_burst = (long_prompt_slice(2000, 512, requests, COMPUTE_BOUND) for requests in (1, 8))
    assert alone < in_a_burst


def test_short_jobs_go_first():
    long, short = simulate(on_cpu(32), exchanges((1500, 5), (60, 5)), [0.0, 0.0])
    assert short < long / 3


def test_a_long_job_does_not_starve_in_an_endless_overload_of_short_ones():
    work = exchanges(*[(100, 2)] * 3, (400, 2), *[(100, 2)] * 200)
    arrivals = [0.0] * 4 + [2.5 * number for number in range(200)]
    latencies = simulate(on_cpu(32), work, arrivals)
    assert latencies[3] < arrivals[-1] / 2 and latencies[-1] > latencies[4]


@pytest.mark.parametrize(
    ("planner", "rate"),
    [(on_cpu(32), 0.07), (on_cpu(32), 0.11), (on_gpu(12, 32), 1.0), (on_gpu(24, 32), 8.0)],
    ids=["cpu", "busy cpu", "streaming gpu", "busy gpu"],
)
def test_the_adaptive_policy_keeps_up_with_every_fixed_batch_size(planner, rate):
    work, arrivals = exchanges(*[(100 + 40 * (n % 8), 10 + 7 * (n % 5)) for n in range(30)]), poisson(rate, 30)
    means = {
        batch: fmean(simulate(replace(planner, tuning=Tuning(batch=batch)), work, arrivals))
        for batch in (None, 1, 4, 32)
    }
    assert means[None] <= 1.05 * min(means.values()) and means[None] < 0.9 * max(means.values())


def first_word_s(planner, background):
    """Of a question that comes as a pass begins, and the background tokens that shared its passes."""
    runner = VirtualRunner(planner, [])
    engine = Engine(runner, Scheduler(planner.model, None, planner.tuning), Adapter(planner), lambda: runner.now)
    engine.load()
    work = exchanges(*[(700, 9)] * background, (260, 30))
    *behind, asked = [
        Sequence(each.prompt, Sampling(len(each.answer), is_background=each is not work[-1]), lambda _: False)
        for each in work
    ]
    runner.answers |= {sequence: each.answer for sequence, each in zip([*behind, asked], work, strict=True)}
    for sequence in behind:
        engine.submit(sequence)
    for _ in range(3):
        asked_at = runner.now
        engine.step()
    engine.submit(asked)
    before = engine.counters.pass_tokens
    while not asked.output_tokens:
        engine.step()
    waited_s = runner.now - asked_at
    while not asked.future.done():
        engine.step()
    shared = engine.counters.pass_tokens - before - len(asked.tokens)
    while engine.step():
        pass
    assert [sequence.output for sequence in behind] == [each.answer for each in work[:-1]]
    return waited_s, shared


@pytest.mark.parametrize("planner", [on_cpu(32), on_gpu(4, 4), on_gpu(24, 32)], ids=["cpu", "streamed", "resident"])
def test_beside_background_work_a_question_starts_within_twice_its_time_alone(planner):
    assert first_word_s(planner, 24)[0] <= 2.1 * first_word_s(planner, 0)[0]


def test_background_work_fills_the_passes_that_wait_on_weights():
    assert first_word_s(on_gpu(4, 4), 24)[1] > 10 * first_word_s(on_cpu(32), 24)[1]
