"""Experts, recurrent layers, sinks and 8-bit pages in each table, against the reference."""

import pytest
import torch

from ragserve.kernels.table import REFERENCE, DeltaHeads, Routing, Scores, page_shape
from ragserve.kernels.trials import expert_weights, random_matrix, scattered_batch
from ragserve.weights.formats import BF16, MXFP4, Q4_K, Q6_K
from tests.kernels.tables import TABLES, make_table

SIZES = [(0, 19), (300, 1), (15, 2), (270, 6), (0, 1)]


@pytest.fixture(params=[name for name in TABLES if name != "triton"])
def table(request):
    torch.manual_seed(0)
    return make_table(request.param)


def random_experts(formats, count, device):
    shapes = [(256, 512), (256, 512), (40, 256)]
    return {
        number: [
            type(m)(m.format, m.data.to(device), m.rows, m.columns)
            for part, (format, shape) in enumerate(zip(formats, shapes, strict=True))
            for m in [random_matrix(format, *shape, 3 * number + part, 1e-4 if format.block_weights > 32 else 0.02)]
        ]
        for number in range(count)
    }


@pytest.mark.parametrize(
    ("formats", "tokens", "activation"),
    [((Q4_K, Q6_K, Q4_K), 500, "silu"), ((MXFP4,) * 3, 1, "clamped_silu"), ((BF16,) * 3, 7, "gelu_tanh")],
    ids=["mixed", "biased", "plain"],
)
def test_experts_agree_however_they_arrive(table, formats, tokens, activation):
    kernels, device = table
    matrices, x = random_experts(formats, 5, device), torch.randn(tokens, 512, device=device)
    biases = [torch.randn(5, m.rows, device=device) for m in matrices[0]] if activation == "clamped_silu" else []
    routes = kernels.route(torch.randn(tokens, 5, device=device), Routing(3), None)

    def fed(kernels, *waves):
        out = torch.full((3 * tokens, 40), torch.nan, device=device)
        for wave in waves:
            experts = expert_weights({number: matrices[number] for number in wave}, 5, device)
            kernels.feed_experts(x, experts, biases, routes, activation, out)
        return kernels.weighted_sum(out, routes.weights)

    together, expected = fed(kernels, range(5)), fed(REFERENCE, range(5))
    assert torch.equal(together, fed(kernels, [3], [4, 0], [1, 2]))
    assert (together - expected).norm() < (1e-5 if formats[0] is BF16 else 0.03) * expected.norm()


@pytest.mark.parametrize(("taps", "channels", "silu"), [(4, 192, True), (3, 24, False)])
def test_convolutions_agree_and_leave_the_same_states(table, taps, channels, silu):
    kernels, device = table
    batch, states = scattered_batch(SIZES, 16, device), torch.randn(3 * len(SIZES), taps - 1, channels, device=device)
    inputs = torch.randn(len(batch.slots), channels, device=device), torch.randn(taps, channels, device=device)
    expected = REFERENCE.convolve(*inputs, expected_states := states.clone(), batch, silu)
    torch.testing.assert_close(kernels.convolve(*inputs, states, batch, silu), expected)
    assert torch.equal(states, expected_states)


@pytest.mark.parametrize("heads", [DeltaHeads(2, 4, 128, 128), DeltaHeads(2, 6, 8, 24, tiled=True)], ids=str)
def test_the_delta_rule_agrees_and_leaves_the_same_states(table, heads):
    kernels, device = table
    batch = scattered_batch(SIZES, 16, device)
    states = torch.randn(3 * len(SIZES), heads.value_heads, heads.key_size, heads.value_size, device=device)
    decays, rates = torch.rand(2, len(batch.slots), heads.value_heads, device=device)
    inputs = torch.randn(len(batch.slots), sum(heads.widths), device=device), decays.log(), rates
    expected = REFERENCE.delta_rule(*inputs, expected_states := states.clone(), batch, heads)
    torch.testing.assert_close(kernels.delta_rule(*inputs, states, batch, heads), expected)
    torch.testing.assert_close(states, expected_states)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 2e-5), (torch.int8, 0.04)], ids=str)
@pytest.mark.parametrize("has_sinks", [False, True])
def test_attention_with_sinks_or_small_pages_is_near_exact_attention(table, dtype, tolerance, has_sinks):
    kernels, device = table
    batch = scattered_batch([(0, 300), (0, 2), (0, 21)], 16, device)
    scores = Scores(0.2, 280, sinks=3 * torch.randn(6, device=device) if has_sinks else None)
    inputs = [torch.randn(len(batch.slots), heads * 48, device=device) for heads in (6, 2, 2)]

    def attended(kernels, dtype):
        cache = torch.zeros(batch.pages.numel(), *page_shape(2, 16, 48, dtype), dtype=dtype, device=device)
        return kernels.attend(kernels.rotate_and_store(*inputs, cache, batch, None), cache, batch, scores)

    torch.testing.assert_close(attended(kernels, dtype), attended(REFERENCE, torch.float32), atol=tolerance, rtol=1e-4)
    torch.testing.assert_close(attended(kernels, dtype), attended(REFERENCE, dtype), atol=tolerance / 5, rtol=1e-3)
