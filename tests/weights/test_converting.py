import gguf
import numpy as np
import pytest
import torch

from ragserve.device.cpu import CpuDevice
from ragserve.models.demands import model_shape
from ragserve.models.source import ModelSource
from ragserve.records import no_progress
from ragserve.weights import converting
from ragserve.weights.converting import converted, runnable
from ragserve.weights.fetching import open_checkpoint
from ragserve.weights.formats import F32, FORMATS, IQ1_TABLE, Q8_0, gguf_format
from ragserve.weights.stored import StoredTensor, WeightFile, read_matrix
from tests import tiny
from tests.simulated import SimulatedDevice
from tests.tiny_gguf import WIDE, plain_llama, write_gguf


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "cache" / "ragserve" / "quantized"


@pytest.mark.parametrize(
    ("name", "form", "kind"), [("llama", "int8", "Q8_0"), ("qwen2", "int4", "Q4_0"), ("gpt2", "int4", "Q4_0")]
)
def test_a_quantised_model_equals_transformers_on_the_rounded_weights(tmp_path, cache, name, form, kind):
    theirs = tiny.write_model(tmp_path, name)
    theirs.lm_head.weight = torch.nn.Parameter(theirs.lm_head.weight.clone())
    for key, module in theirs.named_modules():
        if type(module).__name__ in ("Linear", "Conv1D"):
            weight = module.weight.data.T if type(module).__name__ == "Conv1D" else module.weight.data
            own = gguf.GGMLQuantizationType["Q8_0" if key == "lm_head" else kind]
            weight.copy_(torch.from_numpy(gguf.dequantize(gguf.quantize(weight.contiguous().numpy(), own), own)))
    _, expected = tiny.reference(theirs, tiny.prompt(20), 1)
    for device, tolerance in ((SimulatedDevice(), 2e-4), (CpuDevice(exact=True), 0.2)):  # The CPU has 8-bit inputs.
        with tiny.rig(tmp_path, device, "grd", quantize=form) as rig:
            rig.record_logits()
            sequence = rig.submit(tiny.prompt(20), 1)
            rig.drain()
        torch.testing.assert_close(rig.logits[sequence, 0], expected[0], atol=tolerance, rtol=0)


@pytest.mark.parametrize("form", [None, "int8", "int4"])
def test_the_planner_knows_the_sizes_from_the_configuration_alone(tiny_llama, cache, form):
    source, device = ModelSource.of(open_checkpoint(str(tiny_llama[0]), no_progress), 256, form), CpuDevice()
    model = source.load(no_progress)
    assert source.shape(device) == model_shape(model, model.precision(device), device.kernels)


def test_a_name_may_ask_for_a_form_and_the_setting_overrides_it(tiny_llama):
    checkpoint = open_checkpoint(f"{tiny_llama[0]}:int4", no_progress)
    layers = [ModelSource.of(checkpoint, 256, form).architecture.layers[0] for form in (None, "int8")]
    assert [layer["attn_q"].format.name for layer in layers] == ["Q4_0", "Q8_0"]


def test_conversion_happens_once_and_an_interrupted_one_leaves_nothing(tiny_llama, cache, monkeypatch):
    source = ModelSource.of(open_checkpoint(str(tiny_llama[0]), no_progress), 256, "int4")

    def interrupt(task, done, total):
        if done == 5:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        source.load(interrupt)
    assert [path.suffix for path in cache.iterdir()] in ([], [".lock"])
    first = source.load(no_progress)
    monkeypatch.setattr(converting, "read_cached", None)
    assert source.load(no_progress).tensors == first.tensors


def readable_by_gguf_alone():
    formats = filter(None, (gguf_format(kind) for kind in gguf.GGMLQuantizationType))
    return [format for format in formats if format not in FORMATS]


@pytest.mark.parametrize("format", readable_by_gguf_alone(), ids=lambda format: format.name)
def test_a_type_that_no_kernel_reads_is_converted_to_the_same_weights(tmp_path, format):
    kind, rng = gguf.GGMLQuantizationType(format.gguf_id), np.random.default_rng(0)
    blocks = rng.integers(256, size=(2000, format.block_bytes), dtype=np.uint8)
    if format.name.startswith("TQ"):  # Not every byte is valid there.
        blocks = gguf.quantize(rng.standard_normal((2000, 256), np.float32), kind)
    with np.errstate(all="ignore"):
        sizes = np.abs(gguf.dequantize(blocks, kind)).max(1)
    blocks = blocks[(sizes > 0.1) & (sizes < 1000)][: 32 * 512 // format.block_weights]
    blocks[0] = gguf.quantize(np.zeros(256, np.float32), kind) if format.name.startswith("TQ") else 0
    (path := tmp_path / "stored").write_bytes(blocks.tobytes())
    stored = StoredTensor(format, (32, 512), file=WeightFile.of(path, path.stat()), offset=0)
    matrix = read_matrix(converted({"w": (stored, runnable(format))}, tmp_path, no_progress)["w"])
    expected = torch.from_numpy(gguf.dequantize(blocks, kind)).view(32, 512)
    if runnable(format) == Q8_0:
        assert (matrix.dense(torch.float32) - expected).norm() < 0.01 * expected.norm()
    else:
        torch.testing.assert_close(matrix.dense(torch.float32), expected, rtol=1e-3, atol=0)
        assert matrix.data.nbytes * 8 / expected.numel() <= 4.25


def test_the_plan_counts_converted_weights_at_their_new_size(tmp_path, cache):
    model = plain_llama(tmp_path, **WIDE)
    path = write_gguf(tmp_path / "ternary.gguf", model, ["TQ2_0"])
    source, device = ModelSource.of(open_checkpoint(str(path), no_progress), 256, None), CpuDevice()
    loaded = source.load(no_progress)
    assert {tensor.format for tensor in loaded.tensors.values()} == {F32, IQ1_TABLE}
    assert source.shape(device) == model_shape(loaded, loaded.precision(device), device.kernels)
