import json
import random
from dataclasses import replace
from statistics import fmean

import pytest
from transformers import AutoConfig

from ragserve.cli import run
from ragserve.errors import UsageError
from ragserve.placement.costs import Workload
from ragserve.profiler.hardware import CARDS, find_hardware
from ragserve.profiler.simulation import simulate
from ragserve.units import GIB
from tests.placement.shapes import invented, on_cpu, on_gpu


@pytest.fixture
def plan(tmp_path, capsys):
    """For Qwen3.6-35B-A3B's shape, which is the default of its family."""
    AutoConfig.for_model("qwen3_5_moe").save_pretrained(tmp_path)

    def plan(flags, status=0):
        assert run(["plan", "--model", str(tmp_path), "--index", str(tmp_path / "none"), *flags.split()]) == status
        output = capsys.readouterr()
        return output.err if status else json.loads(output.out) if "--json" in flags else output.out

    return plan


def test_a_35b_mixture_at_4_bits_is_placed_in_8_gib_of_gpu_memory_and_32_of_ram(plan):
    shown = plan("--hardware rtx4060 --gpu-memory 8GiB --ram 32GiB --quantize int4 --users 8 --json")
    assert sum(shown["gpu_bytes"].values()) <= 8 * GIB and sum(shown["ram_bytes"].values()) <= 32 * GIB
    assert shown["layers"] == {"gpu": 40, "ram": 0, "disk": 0}
    assert 0 < shown["experts"]["gpu"] < shown["experts"]["ram"] == 40 * 256 - shown["experts"]["gpu"]
    alone, crowd = shown["outlooks"]
    # A token reads 3 billion weights, and the card's 272 GB/s bound how often it can.
    assert 5 < alone["tokens_per_s"][0] < alone["tokens_per_s"][1] < 272 / (3 * 4.5 / 8)
    assert alone["answer_s"][0] < shown["predicted"]["answer_s"] < alone["answer_s"][1]
    assert shown["predicted"]["requests_per_min"] > 60 / shown["predicted"]["answer_s"]
    assert alone["one_fact_s"] == shown["predicted"]["answer_s"] < crowd["one_fact_s"]
    assert crowd["users"] == 8 and crowd["first_word_s"][0] > alone["first_word_s"][0]
    assert {option["change"] for option in shown["options"]} <= {"--gpu-memory 12GiB", "--gpu-memory 16GiB"}


def test_the_figures_follow_the_settings_of_a_question(plan):
    def alone(flags):
        return plan(f"--hardware rtx3090 --quantize int4 --users 1 --json {flags}")["outlooks"][0]

    short, long = alone("--keep 0.5 --max-tokens 50"), alone("--keep 0.5 --max-tokens 500")
    assert long["answer_s"][0] > 5 * short["answer_s"][0]
    assert alone("--keep 0.5 --top-k 30")["first_word_s"][0] > 3 * short["first_word_s"][0]
    assert alone("--keep 0.1 --top-k 30")["first_word_s"][0] < 3 * short["first_word_s"][0]


def test_prompts_and_answers_are_as_long_as_the_context_and_the_settings_make_them(plan):
    def lengths(flags):
        shown = plan(f"--hardware rtx3090 --quantize int4 --users 1 --json {flags}")
        return shown["prompt_tokens"], shown["output_tokens"]

    assert lengths("") == ([260, 1400], [50, 256])
    assert lengths("--top-k 2 --max-tokens 100") == ([260, 540], [100, 100])
    assert lengths("--keep 1 --max-context 1024") == ([685, 768], [50, 256])
    assert "a prompt of 260 tokens and an answer of 50" in plan("--hardware rtx3090 --quantize int4 --users 1")


def test_suggestions_are_things_that_are_sold_and_give_what_they_promise(plan):
    options = plan("--hardware rtx3060 --users 1 --json")["options"]
    promised = {option["change"]: option["predicted"] for option in options}
    assert {"--ram 64GiB", "--hardware rtx3090", "--quantize int4"} <= set(promised)
    for change in ("--ram 64GiB", "--hardware rtx3090"):
        assert plan(f"--hardware rtx3060 --users 1 {change} --json")["predicted"] == promised[change]


@pytest.mark.parametrize("name", ["NVIDIA GeForce RTX 4060 Ti", "rtx-4060-ti", "4060ti", " RTX 4060 Ti 16 GB"])
def test_a_card_is_found_as_people_type_it(name):
    assert find_hardware(name) == CARDS["rtx4060ti"] != find_hardware("RTX 4060 Ti 8G")


@pytest.mark.parametrize(
    ("name", "gib", "gb_per_s", "link_gb_per_s"),
    [("rtx3050", 8, 224, 16), ("rtx3060-8gb", 8, 240, 32), ("rtx3080", 10, 760, 32), ("rtx5060ti", 16, 448, 32)],
)
def test_a_card_that_is_sold_in_several_sizes_has_its_data_sheets_figures(name, gib, gb_per_s, link_gb_per_s):
    card = find_hardware(name)
    assert (card.gpu_bytes, round(card.memory_gb_per_s), card.link_gb_per_s) == (gib * GIB, gb_per_s, link_gb_per_s)


def test_an_unknown_card_or_number_of_users_is_refused_with_a_cure(plan):
    with pytest.raises(UsageError, match=r"did you mean rtx3060\?.*TOML file"):
        find_hardware("rtx3061")
    assert "from 1 to max_requests" in plan("--hardware rtx3060 --users 0", status=2)


@pytest.mark.parametrize("planner", [on_cpu(6), on_gpu(8, 32), on_gpu(24, 32)], ids=["cpu", "streamed", "resident"])
@pytest.mark.parametrize("users", [1, 8])
def test_the_closed_form_agrees_with_the_real_scheduler_on_a_virtual_clock(planner, users):
    planner = replace(planner, tuning=replace(planner.tuning, speculation=False))
    workload, rng = Workload(users, 512, 400, 40, 0), random.Random(0)
    simulated_s = fmean(simulate(planner, [invented(400, 40, rng, 0.015) for _ in range(users)], [0] * users))
    assert planner.forecast(planner.best(workload), workload).mean_s == pytest.approx(simulated_s, rel=0.25)
