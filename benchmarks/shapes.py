"""Models with the shapes of real ones, and random weights, for which nothing is downloaded."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from ragserve.kernels.trials import random_matrix
from ragserve.models.architecture import Architecture
from ragserve.models.from_json import describe
from ragserve.weights.formats import F32, Q4_K, Q6_K, Format
from ragserve.weights.stored import StoredTensor, TensorSpec, WeightFile

Values = dict[str, Any]

DENSE_8B: Values = {
    "model_type": "llama",
    "dtype": "bfloat16",
    "vocab_size": 128_256,
    "hidden_size": 4096,
    "intermediate_size": 14_336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 8192,
    "rms_norm_eps": 1e-5,
}
"""Llama-3.1-8B's."""
EXPERTS_35B: Values = {
    "model_type": "qwen3_5_moe_text",
    "dtype": "bfloat16",
    "vocab_size": 248_320,
    "hidden_size": 2048,
    "num_hidden_layers": 40,
    "layer_types": (["linear_attention"] * 3 + ["full_attention"]) * 10,
    "num_attention_heads": 16,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_conv_kernel_dim": 4,
    "num_experts": 256,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 512,
    "shared_expert_intermediate_size": 512,
    "max_position_embeddings": 8192,
    "rms_norm_eps": 1e-6,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25},
}
"""Qwen3.6-35B-A3B's."""
SHAPES = {"8B": DENSE_8B, "35B-A3B": EXPERTS_35B}

_SCALES = {Q4_K: 1e-4, Q6_K: 1e-5, F32: 0.02}


def shrunk(values: Values) -> Values:
    sizes = {"vocab_size": 1024, "hidden_size": 256, "num_hidden_layers": 2, "num_attention_heads": 8}
    sizes |= {"linear_num_key_heads": 1, "linear_num_value_heads": 2, "num_experts": 8, "num_experts_per_tok": 2}
    sizes |= {key: 256 for key in values if key.endswith("intermediate_size")}
    changes = sizes | {"layer_types": ["linear_attention", "full_attention"]}
    return {key: changes.get(key, value) for key, value in values.items()}


def described(values: Values) -> Architecture[TensorSpec]:
    """In Q4_K_M."""

    def format_of(key: str, shape: tuple[int, ...]) -> Format:
        if len(shape) == 1 or "ffn_gate_inp" in key or "conv1d" in key:
            return F32
        # llama-quantize gives more bits to the head, and to two matrices in half of the layers.
        finer = key == "output.weight" or (("attn_v" in key or "ffn_down" in key) and int(key.split(".")[1]) % 2)
        return Q6_K if finer else Q4_K

    config, specs = describe(values, "the random model")
    return Architecture(config, {key: TensorSpec(format_of(key, s.shape), s.shape) for key, s in specs.items()}, 8192)


def stored(model: Architecture[TensorSpec], folder: Path) -> Architecture[StoredTensor]:
    """One file of random weights for each format stands for every tensor. In memory each is a copy of its own."""
    formats = {tensor.format for tensor in model.tensors.values()}
    files = {format: _random_file(folder / format.name, format, model.tensors.values()) for format in formats}
    tensors = {key: StoredTensor(t.format, t.shape, file=files[t.format], offset=0) for key, t in model.tensors.items()}
    return Architecture(model.config, tensors, model.max_context)


def _random_file(path: Path, format: Format, tensors: Iterable[TensorSpec]) -> WeightFile:
    size_bytes = max(tensor.size_bytes for tensor in tensors if tensor.format == format)
    if not path.exists() or path.stat().st_size < size_bytes:
        piece = random_matrix(format, 1021, 1024, scale=_SCALES[format]).data
        piece.repeat(-(-size_bytes // len(piece))).numpy().tofile(path)
    return WeightFile.of(path, path.stat())
