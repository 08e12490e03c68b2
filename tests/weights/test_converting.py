import gguf
import pytest
import torch

from ragserve.device.cpu import CpuDevice
from ragserve.models.sizes import model_shape
from ragserve.models.source import ModelSource
from ragserve.records import no_progress
from ragserve.weights.fetching import open_checkpoint
from tests import tiny
from tests.simulated import SimulatedDevice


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


def test_conversion_happens_once_and_an_interrupted_one_leaves_nothing(tiny_llama, cache, monkeypatch):
    source = ModelSource.of(open_checkpoint(str(tiny_llama[0]), no_progress), 256, "int4")

    def interrupt(task, done, total):
        if done == 5:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        source.load(interrupt)
    assert [path.suffix for path in cache.iterdir()] in ([], [".lock"])
    first = source.load(no_progress)
    monkeypatch.setattr(gguf, "quantize", None)
    assert source.load(no_progress).tensors == first.tensors
