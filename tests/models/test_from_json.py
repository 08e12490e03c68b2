"""config.json as people have it, old and sparse, read as transformers reads it."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.models.ministral3.modeling_ministral3 import get_llama_4_attn_scale

from ragserve.device.cpu import CpuDevice
from ragserve.models.families import FAMILIES
from ragserve.models.from_json import describe
from tests import tiny

SIZES = {
    "vocab_size": 99,
    "hidden_size": 256,
    "intermediate_size": 64,
    "num_hidden_layers": 30,
    "num_attention_heads": 32,
}
GPT2_SIZES = {"vocab_size": 99, "n_embd": 64, "n_layer": 2, "n_head": 4}
LONG = {"short_factor": [1.0, 1.0, 2.0, 2.0], "long_factor": [3.0] * 4}
OLD_FORMS = [
    ("llama", {"rope_theta": 5e5, "rope_scaling": {"type": "linear", "factor": 2.0}, "torch_dtype": "float16"}),
    ("qwen2", {"sliding_window": 100, "use_sliding_window": True, "max_window_layers": 3}),
    (
        "qwen2",
        {
            "sliding_window": 100,
            "rope_scaling": {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64},
        },
    ),
    ("phi3", {"max_position_embeddings": 2**17, "rope_scaling": {"type": "su", **LONG}}),
    ("phi3", {"partial_rotary_factor": 0.75}),
    (
        "gemma3_text",
        {
            "rope_local_base_freq": 77.0,
            "sliding_window_pattern": 3,
            "rope_scaling": {"rope_type": "linear", "factor": 8.0},
        },
    ),
    ("smollm3", {"use_sliding_window": True, "sliding_window": 100}),
]
MULTIMODAL = ("gemma3", "gemma4", "qwen3_5", "qwen3_5_moe", "qwen3_vl")
KINDS = [f"{kind}_text" if kind in MULTIMODAL else kind for kind in FAMILIES if kind != "lfm2_moe"]
OLD_FORMS += [
    ("lfm2", {"full_attn_idxs": [2, 5], "block_ff_dim": 6656, "tie_embedding": False}),
    ("lfm2_moe", {"layer_types": ["conv", "full_attention"] * 15, "use_expert_bias": False}),
    ("gemma4_text", {"attention_k_eq_v": True, "num_global_key_value_heads": 2, "num_kv_shared_layers": 12}),
    ("qwen3_moe", {"decoder_sparse_step": 2, "use_sliding_window": True}),
]


@pytest.mark.parametrize(("kind", "values"), [(kind, {}) for kind in KINDS] + OLD_FORMS)
def test_what_a_file_leaves_out_is_what_transformers_fills_in(kind, values):
    sparse = (GPT2_SIZES if kind == "gpt2" else SIZES) | values
    filled = AutoConfig.for_model(kind, **json.loads(json.dumps(sparse))).to_dict()
    assert describe({"model_type": kind} | sparse, kind) == describe(filled, kind)


def test_ministral_3_stops_where_it_would_begin_to_scale_its_queries():
    config, _ = describe({"model_type": "mistral3", "text_config": SIZES | {"model_type": "ministral3"}}, "tiny")
    original = AutoConfig.for_model("ministral3").rope_parameters["original_max_position_embeddings"]
    assert config.max_positions == original
    assert get_llama_4_attn_scale(torch.tensor([[original - 1, original]]), 0.1, original).gt(1).flatten().tolist() == [
        False,
        True,
    ]


def test_suppressed_tokens_are_passed_over_as_transformers_does(tmp_path):
    theirs, prompt = tiny.write_model(tmp_path, "gemma4"), tiny.prompt(9)
    theirs.generation_config.update(suppress_tokens=tiny.reference(theirs, prompt, 4)[0], eos_token_id=None)
    theirs.generation_config.save_pretrained(tmp_path)
    expected = theirs.generate(torch.tensor([prompt]), max_new_tokens=6, do_sample=False)[0, 9:].tolist()
    with tiny.rig(tmp_path, CpuDevice(exact=True), "r") as rig:
        assert rig.generate([prompt], 6) == [expected]


@pytest.mark.parametrize("stored", ["both", "head alone"])
def test_a_tied_model_uses_the_head_that_is_stored_as_transformers_does(tmp_path, stored):
    tiny.write_model(tmp_path, "qwen2")
    tensors = {name: tensor.clone() for name, tensor in load_file(tmp_path / "model.safetensors").items()}
    table = tensors["model.embed_tokens.weight"] if stored == "both" else tensors.pop("model.embed_tokens.weight")
    save_file(tensors | {"lm_head.weight": table.roll(1, 0)}, tmp_path / "model.safetensors", {"format": "pt"})
    expected = tiny.reference(AutoModelForCausalLM.from_pretrained(tmp_path), tiny.prompt(9), 1)[1][0]
    with tiny.rig(tmp_path, CpuDevice(), "rd") as rig:
        rig.record_logits()
        sequence = rig.submit(tiny.prompt(9), 1)
        rig.drain()
    torch.testing.assert_close(rig.logits[sequence, 0], expected, atol=2e-4, rtol=0)
