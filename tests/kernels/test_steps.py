"""Norms, gates and attention in each table, against the reference. The GPU check runs these on the card."""

import pytest
import torch

from ragserve.kernels.table import REFERENCE, Rotation, Scores
from ragserve.kernels.trials import scattered_batch
from ragserve.models.rotary import Rotary
from tests.kernels.tables import TABLES, make_table


@pytest.fixture(params=TABLES)
def table(request):
    torch.manual_seed(0)
    return make_table(request.param)


@pytest.mark.parametrize(("tokens", "width", "run"), [(1, 576, 576), (70, 1024, 1024), (3, 96, 24)])
def test_norms_agree_over_tokens_and_over_heads(table, tokens, width, run):
    kernels, device = table
    x, weight = torch.randn(tokens, 2 * width, device=device)[:, width:], torch.randn(run, device=device)
    torch.testing.assert_close(kernels.rms_norm(x, weight, 0.1), REFERENCE.rms_norm(x, weight, 0.1))


@pytest.mark.parametrize("activation", ["silu", "gelu_tanh", "relu", "sigmoid", "clamped_silu"])
@pytest.mark.parametrize(("tokens", "width"), [(1, 50), (9, 4096)])
def test_gates_agree_even_far_from_zero(table, activation, tokens, width):
    kernels, device = table
    gates, values = (torch.randn(tokens, 2 * width, device=device) ** 5).chunk(2, -1)
    expected = REFERENCE.gate(gates, values.tanh(), activation)
    torch.testing.assert_close(kernels.gate(gates, values.tanh(), activation), expected, atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize(
    ("dtype", "kv_heads", "sharing", "head_size", "rotary", "scores"),
    [
        (torch.float16, 2, 1, 64, Rotary(64, 1e4, interleaved=True), Scores(0.125)),
        (torch.bfloat16, 1, 3, 96, Rotary(48, 1e4), Scores(0.2, window=21)),
        (torch.float32, 2, 4, 16, None, Scores(0.5, window=280, softcap=2.0)),
        (torch.float32, 2, 1, 32, Rotary(32, 1e4), Scores(0.2, window=9, ahead=8)),
        (torch.float32, 1, 2, 32, None, Scores(0.2, ahead=512)),
    ],
    ids=["plain", "window", "softcap", "both-ways-in-a-window", "both-ways"],
)
def test_attention_agrees_on_scattered_pages(table, dtype, kv_heads, sharing, head_size, rotary, scores):
    kernels, device = table
    batch = scattered_batch([(0, 37), (300, 1), (15, 2), (270, 6), (0, 1)], 16, device)
    cache = torch.randn(batch.pages.numel(), kv_heads, 2, 16, head_size, device=device).to(dtype)
    widths = [heads * head_size for heads in (kv_heads * sharing, kv_heads, kv_heads)]
    fused = torch.randn(len(batch.slots), sum(widths), device=device)
    angles = rotary and torch.from_numpy(rotary.table(head_size, 320, {})).to(device)
    rotation = rotary and Rotation(angles, rotary.size, rotary.interleaved)

    expected_cache = cache.clone()
    expected = REFERENCE.rotate_and_store(*fused.split(widths, -1), expected_cache, batch, rotation)
    queries = kernels.rotate_and_store(*fused.clone().split(widths, -1), cache, batch, rotation)
    torch.testing.assert_close(queries, expected)
    torch.testing.assert_close(cache, expected_cache)
    attended = kernels.attend(queries, cache, batch, scores)
    torch.testing.assert_close(attended, REFERENCE.attend(queries, cache, batch, scores), atol=2e-5, rtol=1e-4)


@pytest.mark.parametrize("name", [name for name in TABLES if name != "triton"])
@pytest.mark.parametrize(
    ("head_size", "rotary", "scores"),
    [(32, Rotary(32, 1e4), Scores(0.2, window=9, ahead=8)), (10, None, Scores(0.3, ahead=512))],
)
def test_attention_within_whole_texts_is_that_through_pages(name, head_size, rotary, scores):
    batch = scattered_batch([(0, tokens) for tokens in (37, 1, 512, 32, 3)], 16, torch.device("cpu"))
    parts = list(torch.randn(3, len(batch.slots), 3 * head_size))
    cache = torch.zeros(batch.pages.numel(), 3, 2, 16, head_size)
    rotation = rotary and Rotation(torch.from_numpy(rotary.table(head_size, 512, {})), rotary.size, False)
    expected = REFERENCE.attend(REFERENCE.rotate_and_store(*parts, cache, batch, rotation), cache, batch, scores)
    attended = make_table(name)[0].attend_whole(parts, 3, batch, rotation, scores)
    torch.testing.assert_close(attended, expected, atol=2e-5, rtol=1e-4)


@pytest.mark.parametrize("name", [name for name in TABLES if name != "triton"])
@pytest.mark.parametrize(("tokens", "width"), [(1, 50), (30, 1536)])
def test_gelu_with_a_bias_is_torchs_even_far_from_zero(name, tokens, width):
    x, bias = torch.randn(tokens, width) ** 5, torch.randn(width)
    expected = torch.nn.functional.gelu(x + bias)
    torch.testing.assert_close(make_table(name)[0].add_and_gelu(x, bias), expected, atol=2e-5, rtol=1e-5)
