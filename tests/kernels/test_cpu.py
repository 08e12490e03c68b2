"""Every CPU path that this processor runs, against the `gguf` package and plain torch."""

import ctypes
import mmap

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from ragserve.errors import DeviceError
from ragserve.kernels.cpu import cpu_kernels, instructions, jit
from ragserve.kernels.table import REFERENCE, Routing
from ragserve.kernels.trials import random_matrix
from ragserve.weights.formats import (
    F16,
    F32,
    FORMATS,
    IQ4_NL,
    Q4_0,
    Q4_K,
    Q6_K,
    Q8_0,
    QUANTIZED,
    RECODED,
    Matrix,
    in_8_bits,
)

gguf = pytest.importorskip("gguf")
PATHS = [option.name for option in instructions.supported()]
every_path = pytest.mark.parametrize("path", PATHS)
every_format = pytest.mark.parametrize("format", FORMATS, ids=lambda format: format.name)


def on_every_path(formats):
    """Beside a faster path, the portable one is tried on what it has of its own: byte products, tables and float16."""
    portable = (F16, Q8_0, Q4_K, Q6_K, IQ4_NL)
    whole = PATHS[:-1] or PATHS
    pairs = [(path, format) for path in PATHS for format in formats if path in whole or format in portable]
    return pytest.mark.parametrize(("path", "format"), pairs, ids=lambda own: getattr(own, "name", own))


def by_gguf(matrix):
    if matrix.format in RECODED:  # The tests of converting hold these to `gguf`.
        return matrix.dense(torch.float32)
    stored = matrix.data.view(matrix.rows, -1).numpy()
    return torch.tensor(gguf.dequantize(stored, gguf.GGMLQuantizationType[matrix.format.name]))


def exact_in_eight_bits(tokens, columns):
    """Whole numbers up to 127, which every group reaches, under a scale that varies from one 256 to the next."""
    x = torch.randint(-127, 128, (tokens, columns), generator=torch.Generator().manual_seed(tokens)).float()
    x[:, ::16] = 127
    return x * 2.0 ** -(torch.arange(columns) // 256 % 3 + torch.arange(tokens)[:, None] % 4)


def relative_error(ours, expected):
    return float(((ours - expected).norm(dim=-1) / expected.norm(dim=-1)).max())


@every_format
def test_plain_dequantisation_is_the_gguf_packages(format):
    matrix = random_matrix(format, 5, 512)
    assert (format.block_weights, format.block_bytes) == gguf.GGML_QUANT_SIZES[format.gguf_id]
    assert torch.equal(matrix.dense(torch.float32), by_gguf(matrix))


@on_every_path(FORMATS + RECODED[1:3])
@settings(max_examples=12)
@given(tokens=st.sampled_from([1, 2, 3, 7, 10, 300]), rows=st.integers(16, 150), blocks=st.sampled_from([1, 2, 9, 17]))
def test_products_agree_with_gguf_on_random_bytes_and_ragged_sizes(path, format, tokens, rows, blocks):
    kernels, matrix = cpu_kernels(path), random_matrix(format, rows, blocks * max(32, format.block_weights), rows)
    assert not kernels.expands(matrix)
    weights = by_gguf(matrix).double()
    exact, rough = exact_in_eight_bits(tokens, matrix.columns), torch.randn(tokens, matrix.columns)
    assert relative_error(kernels.products(exact, [matrix])[0], exact.double() @ weights.T) < 2e-5
    rounded = kernels.products(rough, [matrix])[0]
    deviation = rough.abs().amax(1, keepdim=True) / 127 / 12**0.5 * weights.norm(dim=1)  # Of rounding to 8 bits.
    assert ((rounded - rough.double() @ weights.T).abs() <= 7 * deviation).all()
    assert torch.equal(kernels.products(rough[-1:], [matrix])[0], rounded[-1:]), "a batch must change no result"


@on_every_path(QUANTIZED)
@pytest.mark.parametrize("byte", [0x00, 0x7F, 0x80, 0xFF])
def test_extreme_codes_and_inputs_overflow_nothing(path, format, byte):
    blocks = torch.full((16 * 256 // format.block_weights, format.block_bytes), byte, dtype=torch.uint8)
    for at in {format.layout.scale_at, format.layout.offset_at or format.layout.scale_at}:
        blocks[:, at : at + 2 - format.layout.exponent_scale] = 0x3C + 0x40 * format.layout.exponent_scale
    matrix, x = Matrix(format, blocks.flatten(), 16, 256), torch.tensor([[127.0], [-127.0], [0.0]]).repeat(1, 256)
    torch.testing.assert_close(cpu_kernels(path).products(x, [matrix])[0], x @ by_gguf(matrix).T, rtol=1e-4, atol=0.1)


@every_format
def test_no_byte_is_read_before_or_after_a_matrix(format):
    matrix, page = random_matrix(format, 21, max(32, format.block_weights)), mmap.PAGESIZE
    room = -(-len(matrix.data) // page) * page
    memory = np.frombuffer(mmap.mmap(-1, room + 2 * page), np.uint8)
    for guard in (0, page + room):
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(memory.ctypes.data + guard), page, 0) == 0
    for start in (page, page + room - len(matrix.data)):
        placed = torch.from_numpy(memory[start : start + len(matrix.data)]).copy_(matrix.data)
        for x in torch.randn(4, matrix.columns).split([1, 3]):
            ours, expected = cpu_kernels("auto").products(x, [Matrix(format, placed, 21, matrix.columns), matrix])
            assert torch.equal(ours, expected)


@every_path
def test_mixed_blocks_lose_little_beside_an_outlier(path):
    torch.manual_seed(0)
    weights, x = torch.randn(50, 640), torch.randn(7, 640)
    x[:, ::128], weights[:, ::128] = 100, 0  # Rounded as it stands, the rest of x would be a fifth wrong.
    matrix = in_8_bits(weights)
    assert relative_error(matrix.dense(torch.float32), weights) < 0.01
    [product] = cpu_kernels(path).products(x, [matrix])
    assert not cpu_kernels(path).expands(matrix)
    assert relative_error(product, x @ weights.T) < 0.1
    assert torch.equal(cpu_kernels(path).products(x[-1:], [matrix])[0], product[-1:])


def test_matrices_of_several_formats_share_one_input():
    matrices, x = [random_matrix(format, 32, 256) for format in (Q4_K, Q8_0, Q4_K, Q4_0)], exact_in_eight_bits(5, 256)
    torch.testing.assert_close(
        cpu_kernels("auto").products(x, matrices), REFERENCE.products(x, matrices), rtol=1e-3, atol=1e-2
    )


@pytest.mark.parametrize(("rows", "columns"), [(40, 45), (3, 64)])
def test_odd_shapes_are_multiplied_too(rows, columns):
    weights, x = torch.randn(rows, columns), torch.randn(3, columns)
    data = weights.view(torch.uint8).flatten()
    product = cpu_kernels("auto").products(x, [Matrix(F32, data, rows, columns)])[0]
    torch.testing.assert_close(product, x @ weights.T)


def test_a_path_that_the_processor_lacks_is_refused_by_name(monkeypatch):
    monkeypatch.setattr(instructions, "supported", lambda: (instructions.PORTABLE,))
    with pytest.raises(DeviceError, match="cannot run the avx2 kernels; set kernels to auto or portable"):
        cpu_kernels("avx2")


def test_machine_code_is_reused_unless_it_is_damaged(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    written = []

    def double(code, instructions):
        written.append(code)
        [address] = code.integers(1)
        code.store(address, code.load(address, address.item) * 2)

    value = torch.tensor([1])
    for damage, compilations in ((False, 1), (True, 1), (False, 2)):
        jit.compiled.__wrapped__(double, instructions.PORTABLE)(False, value.data_ptr())
        assert len(written) == compilations
        if damage:
            [path] = (tmp_path / "ragserve/kernels").iterdir()
            path.write_bytes(path.read_bytes()[:-9])
    assert value == 8


@pytest.mark.parametrize("format", [*QUANTIZED, *RECODED], ids=lambda format: format.name)
def test_embeddings_are_dequantised_as_the_reference_does(format):
    matrix = random_matrix(format, 11, 512)
    torch.testing.assert_close(cpu_kernels("auto").dequantize(matrix, torch.float32), matrix.dense(torch.float32))


@every_path
def test_a_router_that_meets_nan_still_chooses_experts_that_exist(path):
    routes = cpu_kernels(path).route(torch.full((2, 5), torch.nan), Routing(3), None)
    assert routes.experts.max() < 5 and routes.pairs.sort().values.tolist() == list(range(6))


@every_path
@pytest.mark.parametrize("name", ["sigmoid", "softplus"])
def test_activations_agree_even_far_from_zero(path, name):
    x = torch.randn(7, 24) ** 5
    torch.testing.assert_close(getattr(cpu_kernels(path), name)(x), getattr(REFERENCE, name)(x), atol=1e-20, rtol=1e-5)
