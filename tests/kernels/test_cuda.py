"""Each Triton kernel against the reference, on ragged sizes. The GPU check runs these on the card."""

from dataclasses import replace

import pytest
import torch

from ragserve.kernels import trials
from ragserve.kernels.cuda.card import Card
from ragserve.kernels.cuda.check import agrees
from ragserve.kernels.table import REFERENCE, DeltaHeads, Routing
from ragserve.kernels.trials import random_matrix
from ragserve.placement.layout import Tuning
from ragserve.weights.formats import BF16, F16, MXFP4, Q4_0, Q4_K, Q6_K, Q8_0, QUANTIZED, RECODED
from tests import tiny
from tests.device.choices import GPU_DEVICES, make_device
from tests.kernels.tables import make_table

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # The interpreter computes masked lanes too.


def on(device, matrix):
    return replace(matrix, data=matrix.data.to(device))


@pytest.mark.parametrize("format", QUANTIZED + RECODED, ids=lambda format: format.name)
def test_every_format_is_read_as_the_reference_reads_it(format):
    kernels, device = make_table("triton")
    matrix = random_matrix(format, 7, 512 if format.block_weights == 256 else 288, scale=1e-3)
    weights, x = matrix.dense(torch.float32), torch.randn(1, matrix.columns).half()
    expanded = kernels.dequantize(on(device, matrix), torch.float32).cpu()
    torch.testing.assert_close(expanded, weights, atol=1e-6, rtol=1e-5)
    ours, expected = kernels.products(x.to(device), [on(device, matrix)])[0].cpu(), x.float() @ weights.T
    assert (ours - expected).norm() < 1e-3 * expected.norm()


@pytest.mark.parametrize(
    ("capability", "dtype", "tokens", "columns"),
    [
        *((86, torch.float16, tokens, 96) for tokens in (3, 70, 200)),
        (86, torch.float16, 1, 3872),
        (86, torch.float32, 2, 288),
        (75, torch.float16, 70, 32),
    ],
    ids=str,
)
def test_matrices_with_one_input_each_get_their_own_product(capability, dtype, tokens, columns):
    kernels, device = make_table("triton", Card("a card", capability, 12))
    forms = [(Q8_0, 37), (Q4_0, 5), (Q8_0, 1), (F16, 3), (Q8_0, 9), (Q8_0, 2)]
    matrices = [random_matrix(format, rows, columns, seed=rows) for format, rows in forms]
    x = torch.randn(tokens, columns).to(dtype)
    for ours, matrix in zip(kernels.products(x.to(device), [on(device, m) for m in matrices]), matrices, strict=True):
        expected = x.float() @ matrix.dense(torch.float32).T
        assert (ours.cpu() - expected).norm() < 2e-3 * expected.norm()


RAGGED = {
    "8-bit store": trials.rotate_and_store(trials.Heads(3, 1, 48, torch.int8), 24, False),
    "8-bit pages and sinks": trials.attend(trials.Heads(3, 1, 48, torch.int8), True, False, True),
    "softmax router": trials.route(7, Routing(3), False),
    "sigmoid router": trials.route(33, Routing(2, "sigmoid", False, 2.5), True),
    "mixed experts": trials.feed_experts((Q4_K, Q6_K, Q8_0), 256, 32, "silu", False),
    "biased experts": trials.feed_experts((MXFP4,) * 3, 96, 32, "clamped_silu", True),
    "plain experts": trials.feed_experts((BF16,) * 3, 40, 24, "gelu", False),
    "norm": trials.rms_norm(24),
    "convolution": trials.convolve(4, 70, True),
    "short convolution": trials.convolve(3, 24, False),
    "delta rule": trials.delta_rule(DeltaHeads(2, 4, 12, 8)),
    "tiled delta rule": trials.delta_rule(DeltaHeads(2, 4, 8, 24, tiled=True)),
}


@pytest.mark.parametrize("trial", RAGGED.values(), ids=RAGGED)
def test_experts_recurrence_sinks_and_small_pages_agree(trial):
    kernels, device = make_table("triton")
    assert agrees(kernels, trial, device, torch.float16)


def test_a_router_that_meets_nan_still_chooses_experts_that_exist():
    kernels, device = make_table("triton")
    routes = kernels.route(torch.full((2, 5), torch.nan, device=device), Routing(3), None)
    assert routes.experts.max() < 5 and routes.pairs.sort().values.tolist() == list(range(6))


@pytest.mark.parametrize(
    ("name", "layer_types"),
    [("gemma3_text", None), ("qwen3_5_moe", ["linear_attention", "full_attention"]), ("gpt_oss", None)],
    ids=["dense", "hybrid", "sinks"],
)
def test_a_whole_model_gives_the_references_tokens_launched_and_replayed(tmp_path, name, layer_types):
    tiny.write_model(tmp_path, name, num_hidden_layers=1 + bool(layer_types), layer_types=layer_types)
    outputs, tuning = [], Tuning(speculation=False)
    for kernels in (make_table("triton")[0], REFERENCE):
        device = make_device("cuda" if GPU_DEVICES else "simulated")
        device.kernels = kernels
        with tiny.rig(tmp_path, device, "g", tuning=tuning, quantize=None if GPU_DEVICES else "int4") as rig:
            outputs.append(rig.generate([tiny.prompt(4)], 4))
            assert rig.runner.counters["graph_replays"] == 5 * kernels.replayable
    assert outputs[0] == outputs[1]
