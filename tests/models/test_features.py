"""The parity tests can fail: without any one of its special features, a family's logits are not transformers'."""

import json
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForImageTextToText
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from ragserve.device.cpu import CpuDevice
from ragserve.models.families import FAMILIES
from ragserve.models.source import ModelSource
from ragserve.records import no_progress
from ragserve.weights.fetching import open_checkpoint
from ragserve.weights.formats import BF16, F16, F32, Q8_0
from tests import tiny

PROMPT = tiny.prompt(30)


def distance(folder, expected, **options):
    with tiny.rig(folder, CpuDevice(exact=True), "rd", **options) as rig:
        rig.record_logits()
        sequence = rig.submit(PROMPT, 1)
        rig.drain()
    return (rig.logits[sequence, 0] - expected).abs().max()


def in_file(**changes):
    def change(folder, monkeypatch, kind):
        path = folder / "config.json"
        path.write_text(json.dumps(json.loads(path.read_text()) | changes))

    return change


def in_family(*dropped, **changes):
    def change(folder, monkeypatch, kind):
        parts = tuple(part for part in FAMILIES[kind].parts if part not in dropped)
        monkeypatch.setitem(FAMILIES, kind, replace(FAMILIES[kind], parts=parts, **changes))

    return change


def zeroed(ending):
    def change(folder, monkeypatch, kind):
        tensors = load_file(folder / "model.safetensors")
        tensors = {name: tensor * (not name.endswith(ending)) for name, tensor in tensors.items()}
        save_file(tensors, folder / "model.safetensors")

    return change


REMOVALS = {
    "granitemoe": [in_file(num_experts_per_tok=1), in_file(residual_multiplier=1.0)],
    "qwen3_moe": [in_file(norm_topk_prob=True), in_family("attn_k_norm")],
    "gpt_oss": [in_family("attn_sinks"), zeroed("down_proj_bias"), zeroed("router.bias"), in_file(sliding_window=99)],
    "qwen3_5": [in_family(norm_offset=0.0), zeroed("A_log"), zeroed("dt_bias"), zeroed("in_proj_b.weight")],
    "qwen3_5_moe": [in_family("ffn_gate_inp_shexp"), zeroed("shared_expert.down_proj.weight")],
    "gemma4": [in_family(norms_values=False), in_family("layer_output_scale"), in_file(hidden_size_per_layer_input=0)],
    "gemma4_moe": [in_family("expert_scales"), in_family("router_norm"), in_family("post_ffw_norm_1")],
    "lfm2": [zeroed("conv.conv.bias"), zeroed("conv.conv.weight")],
    "lfm2_moe": [in_family("exp_probs_b"), in_family(expert_scoring="softmax"), in_file(routed_scaling_factor=1.0)],
}


@pytest.mark.parametrize("name", REMOVALS)
def test_each_special_feature_matters(tmp_path, name):
    expected = tiny.reference(tiny.write_model(tmp_path, name), PROMPT, 1)[1][0]
    files = {path: path.read_bytes() for path in tmp_path.iterdir()}
    for number, remove in enumerate(REMOVALS[name]):
        with pytest.MonkeyPatch.context() as patch:
            remove(tmp_path, patch, tiny.MODELS[name][0].removesuffix("_text"))
            assert distance(tmp_path, expected) > 2e-3, number
        for path, contents in files.items():
            path.write_bytes(contents)
    assert distance(tmp_path, expected) < 2e-4


def test_gpt_oss_runs_as_published_with_its_experts_packed_in_mxfp4(tmp_path):
    theirs = tiny.write_model(tmp_path, "gpt_oss")
    tensors = {name: tensor.clone() for name, tensor in load_file(tmp_path / "model.safetensors").items()}
    for name in [name for name in tensors if name.endswith("_proj")]:
        count, columns, rows = tensors.pop(name).shape
        codes = torch.randint(256, (count, rows, columns // 32, 16), dtype=torch.uint8)
        exponents = torch.randint(121, 125, codes.shape[:-1], dtype=torch.uint8)
        tensors |= {f"{name}_blocks": codes, f"{name}_scales": exponents}
        theirs.get_parameter(name).data = convert_moe_packed_tensors(codes, exponents, dtype=torch.float32)
    save_file(tensors, tmp_path / "model.safetensors")
    in_file(quantization_config={"quant_method": "mxfp4"})(tmp_path, None, None)
    expected = tiny.reference(theirs, PROMPT, 1)[1][0]
    with tiny.rig(tmp_path, CpuDevice(exact=True, kernels="reference"), "rd") as rig:
        rig.record_logits()
        sequence = rig.submit(PROMPT, 1)
        rig.drain()
    torch.testing.assert_close(rig.logits[sequence, 0], expected, atol=2e-4, rtol=0)


@pytest.mark.parametrize("name", ["qwen3_5_moe", "gemma4"])
def test_of_a_multimodal_checkpoint_only_the_text_model_is_read(tmp_path, name):
    text = tiny.write_model(tmp_path / "text", name)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "depth": 1, "num_hidden_layers": 1, "out_hidden_size": 32}
    vision = sizes | {"num_heads": 1, "num_attention_heads": 1, "num_key_value_heads": 1, "position_embedding_size": 4}
    config = AutoConfig.for_model(name, text_config=text.config.to_dict(), vision_config=vision)
    whole = AutoModelForImageTextToText.from_config(config, attn_implementation="eager").eval()
    whole.model.language_model.load_state_dict(text.model.state_dict())
    whole.save_pretrained(tmp_path)
    assert distance(tmp_path, tiny.reference(whole, PROMPT, 1)[1][0]) < 2e-4


def test_quantize_converts_experts_and_leaves_routers_alone(tmp_path):
    expected = tiny.reference(tiny.write_model(tmp_path, "gpt_oss", num_experts_per_tok=6), PROMPT, 1)[1][0]
    assert 1e-3 < distance(tmp_path, expected, quantize="int8") < 0.3


@pytest.mark.parametrize(
    ("most", "router", "head", "dtype"),
    [
        (F16, F32, F16, torch.float16),
        (Q8_0, F32, F16, torch.float16),
        (BF16, F16, F32, torch.bfloat16),
        (Q8_0, F16, F32, None),
        (F32, F32, F32, torch.float32),
    ],
)
def test_activations_take_the_type_of_16_bit_weights_whatever_lies_beside_them(tmp_path, most, router, head, dtype):
    tiny.write_model(tmp_path, "granitemoe")
    model = ModelSource.of(open_checkpoint(str(tmp_path), no_progress), 256, None).architecture
    formats = {key: router if "gate_inp" in key else most if "blk" in key else head for key in model.tensors}
    tensors = {key: replace(tensor, format=formats[key]) for key, tensor in model.tensors.items()}
    assert replace(model, tensors=tensors).stored_dtype == dtype
