"""The model families, as data. Each has a parity test; any other could run and be silently wrong."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from ragserve.kernels.table import Activation

_ATTENTION = ("attn_q", "attn_k", "attn_v", "attn_output")
_FEED_FORWARD = ("ffn_gate", "ffn_up", "ffn_down")
_NORMS_BEFORE = ("attn_norm", "ffn_norm")
_NORMS_AFTER = ("post_attention_norm", "post_ffw_norm")
_QUERY_KEY_NORMS = ("attn_q_norm", "attn_k_norm")
_DELTA_NET = ("ssm_qkv", "ssm_gate", "ssm_beta", "ssm_alpha", "ssm_conv1d", "ssm_a", "ssm_dt", "ssm_norm", "ssm_out")
_ROUTER = "ffn_gate_inp"
_AROUND_EXPERTS = ("router_norm", "expert_scales", "pre_ffw_norm_2", "post_ffw_norm_1", "post_ffw_norm_2")
_PLAIN = _ATTENTION + _FEED_FORWARD + _NORMS_BEFORE
_FUSED = ("attn_qkv", "attn_output", "ffn_up", "ffn_down", *_NORMS_BEFORE)
_MOST_LAYERS = 1024


@dataclass(frozen=True)
class Family:
    """A layer has a part, and the decoder runs it, if `parts` lists it and the layer's kind has a use for it.

    A gated feed-forward with no `ffn_gate` keeps its gates in the first half of `ffn_up`.
    """

    gguf_name: str
    parts: tuple[str, ...] = _PLAIN
    activation: Activation = "silu"
    gated: bool = True
    centred_norms: bool = False
    """LayerNorm, and not RMSNorm."""
    norms_each_head: bool = True
    """Whether a norm of queries or keys sees one head, or all."""
    scales_embeddings: bool = False
    overflows_float16: bool = False
    has_windows: bool = False
    global_every: int | None = None
    """Unless a file lists them, the last of every so many layers sees all tokens, and the rest see a window."""
    unrotated_every: int | None = None
    local_rotary_base: float | None = None
    """Layers with a window rotate by this base, unscaled."""
    attention_scale: float | None = None
    gates_attention: bool = False
    """Each head's queries are followed by as many gates for its output."""
    norms_values: bool = False
    recurrence: Literal["conv", "linear_attention"] | None = None
    """What the layers without attention are, in transformers' words."""
    expert_scoring: Literal["softmax", "sigmoid"] = "softmax"

    # How safetensors checkpoints differ.
    transposed: bool = False
    norm_offset: float = 0.0
    interleaves_experts: bool = False
    """Their stacks are transposed or packed in MXFP4, and gates and ups take turns."""
    defaults: Mapping[str, Any] = field(default_factory=dict)
    """What transformers assumes where config.json is silent."""
    renamed: Mapping[str, str] = field(default_factory=lambda: {"hidden_act": "activation"})
    """The keys of config.json that `from_json.py` knows by another name."""

    # How GGUF files differ.
    gguf_interleaves: bool = False
    """The converter reorders the rows of queries and keys, so that neighbours rotate together."""
    gguf_layers_scaled_by_width: int | None = None
    """GGUF omits the scale of attention. The model with this many layers takes it from hidden_size / heads."""

    @property
    def has_experts(self) -> bool:
        return _ROUTER in self.parts


_LLAMA = Family("llama", gguf_interleaves=True, defaults={"max_position_embeddings": 2048})
_QWEN = {
    "max_position_embeddings": 32_768,
    "sliding_window": 4096,
    "use_sliding_window": False,
    "max_window_layers": 28,
}
_GEMMA = {
    "vocab_size": 256_000,
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "query_pre_attn_scalar": 256,
    "sliding_window": 4096,
    "max_position_embeddings": 8192,
    "tie_word_embeddings": True,
}
_GEMMA2 = Family(
    "gemma2",
    _PLAIN + _NORMS_AFTER,
    activation="gelu_tanh",
    scales_embeddings=True,
    overflows_float16=True,
    has_windows=True,
    global_every=2,
    norm_offset=1.0,
    defaults=_GEMMA | {"attn_logit_softcapping": 50.0, "final_logit_softcapping": 30.0},
    renamed={"hidden_activation": "activation"},
    gguf_layers_scaled_by_width=46,
)
_GEMMA3 = replace(
    _GEMMA2,
    gguf_name="gemma3",
    parts=_GEMMA2.parts + _QUERY_KEY_NORMS,
    global_every=6,
    local_rotary_base=10_000.0,
    defaults=_GEMMA | {"vocab_size": 262_208, "max_position_embeddings": 131_072, "rope_theta": 1e6},
    gguf_layers_scaled_by_width=62,
)
_GRANITE = replace(_LLAMA, gguf_name="granite", defaults={**_LLAMA.defaults, "attention_multiplier": 1.0})
_QWEN3_5 = Family(
    "qwen35",
    _PLAIN + _QUERY_KEY_NORMS + _DELTA_NET,
    gates_attention=True,
    recurrence="linear_attention",
    norm_offset=1.0,
    defaults={"max_position_embeddings": 32_768, "num_key_value_heads": 4, "head_dim": 256}
    | {"partial_rotary_factor": 0.25, "full_attention_interval": 4, "linear_conv_kernel_dim": 4}
    | {"linear_num_key_heads": 16, "linear_num_value_heads": 32}
    | {"linear_key_head_dim": 128, "linear_value_head_dim": 128},
)
_LFM2_DEFAULTS = {"max_position_embeddings": 128_000, "num_key_value_heads": 8, "rms_norm_eps": 1e-5}
_LFM2_DEFAULTS |= {"rope_theta": 1e6, "tie_word_embeddings": True, "conv_L_cache": 3}
_LFM2 = Family(
    "lfm2",
    (*_PLAIN, *_QUERY_KEY_NORMS, "shortconv.in_proj", "shortconv.conv", "shortconv.out_proj"),
    recurrence="conv",
    defaults=_LFM2_DEFAULTS
    | {"block_auto_adjust_ff_dim": True, "block_ffn_dim_multiplier": 1.0, "block_multiple_of": 256},
    renamed={"norm_eps": "rms_norm_eps", "tie_embedding": "tie_word_embeddings"},
)

FAMILIES: dict[str, Family] = {
    "llama": _LLAMA,
    "mistral": replace(
        _LLAMA,
        has_windows=True,
        defaults={"max_position_embeddings": 131_072, "num_key_value_heads": 8, "sliding_window": 4096},
    ),
    "ministral3": replace(
        _LLAMA,
        gguf_name="mistral3",
        has_windows=True,
        defaults={"max_position_embeddings": 262_144, "num_key_value_heads": 8, "head_dim": 128, "rms_norm_eps": 1e-5}
        | {
            "rope_parameters": {"rope_type": "yarn", "factor": 16.0, "rope_theta": 1e6, "llama_4_scaling_beta": 0.1}
            | {"original_max_position_embeddings": 16_384, "mscale": 1.0, "mscale_all_dim": 1.0}
        },
    ),
    "qwen2": Family("qwen2", has_windows=True, defaults=_QWEN),
    "qwen3": Family("qwen3", _PLAIN + _QUERY_KEY_NORMS, has_windows=True, defaults=_QWEN | {"head_dim": 128}),
    # It turns pairs by time, row or column, and in text all three are the token's position.
    "qwen3_vl": Family(
        "qwen3vl",
        _PLAIN + _QUERY_KEY_NORMS,
        defaults={"max_position_embeddings": 128_000, "num_key_value_heads": 32, "head_dim": 128, "rope_theta": 5e5},
    ),
    "phi3": Family(
        "phi3",
        _FUSED,
        has_windows=True,
        defaults={"max_position_embeddings": 4096, "original_max_position_embeddings": 4096, "rms_norm_eps": 1e-5},
    ),
    "gemma2": _GEMMA2,
    "gemma3": _GEMMA3,
    "gemma4": replace(
        _GEMMA3,
        gguf_name="gemma4",
        parts=(*_GEMMA3.parts, "layer_output_scale", "inp_gate", "proj", "post_norm", _ROUTER, *_AROUND_EXPERTS),
        attention_scale=1.0,
        norms_values=True,
        norm_offset=0.0,
        defaults={"num_key_value_heads": 4, "head_dim": 256, "global_head_dim": 512, "sliding_window": 512}
        | {"max_position_embeddings": 131_072, "tie_word_embeddings": True, "hidden_size_per_layer_input": 256}
        | {"enable_moe_block": False, "num_kv_shared_layers": 0}
        | {
            "rope_parameters": {
                "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6}
            }
        },
        renamed={"hidden_activation": "activation", "top_k_experts": "num_experts_per_tok"},
    ),
    "granite": _GRANITE,
    "granitemoe": replace(
        _GRANITE,
        gguf_name="granitemoe",
        parts=(*_ATTENTION, *_NORMS_BEFORE, _ROUTER),
        defaults={**_GRANITE.defaults, "num_experts": 8, "num_experts_per_tok": 2},
    ),
    "qwen3_moe": Family(
        "qwen3moe",
        (*_PLAIN, *_QUERY_KEY_NORMS, _ROUTER),
        has_windows=True,
        defaults={key: value for key, value in _QWEN.items() if key != "max_window_layers"}
        | {"num_key_value_heads": 4, "num_experts": 128, "num_experts_per_tok": 8}
        | {"moe_intermediate_size": 768, "norm_topk_prob": False},
    ),
    "qwen3_5": _QWEN3_5,
    "qwen3_5_moe": replace(
        _QWEN3_5,
        gguf_name="qwen35moe",
        parts=(*_QWEN3_5.parts, _ROUTER, "ffn_gate_inp_shexp"),
        defaults={**_QWEN3_5.defaults, "num_key_value_heads": 2, "num_experts": 256, "num_experts_per_tok": 8}
        | {"moe_intermediate_size": 512, "shared_expert_intermediate_size": 512},
    ),
    "gpt_oss": Family(
        "gpt-oss",
        (*_ATTENTION, *_NORMS_BEFORE, "attn_sinks", _ROUTER),
        activation="clamped_silu",
        overflows_float16=True,
        has_windows=True,
        global_every=2,
        interleaves_experts=True,
        defaults={"max_position_embeddings": 131_072, "num_key_value_heads": 8, "head_dim": 64, "sliding_window": 128}
        | {"num_experts": 128, "num_experts_per_tok": 4, "rms_norm_eps": 1e-5, "rope_theta": 150_000.0}
        | {
            "rope_parameters": {"rope_type": "yarn", "factor": 32.0, "truncate": False}
            | {"original_max_position_embeddings": 4096}
        },
        renamed={},
    ),
    "lfm2": _LFM2,
    "lfm2_moe": replace(
        _LFM2,
        gguf_name="lfm2moe",
        parts=(*_LFM2.parts, _ROUTER, "exp_probs_b"),
        expert_scoring="sigmoid",
        defaults=_LFM2_DEFAULTS
        | {"num_experts": 32, "num_experts_per_tok": 4, "moe_intermediate_size": 1792, "num_dense_layers": 2},
    ),
    "olmo2": Family(
        "olmo2",
        _ATTENTION + _FEED_FORWARD + _QUERY_KEY_NORMS + _NORMS_AFTER,
        norms_each_head=False,
        defaults={"max_position_embeddings": 2048, "rms_norm_eps": 1e-5},
    ),
    "smollm3": replace(
        _LLAMA,
        gguf_name="smollm3",
        has_windows=True,
        unrotated_every=4,
        defaults={"max_position_embeddings": 32_768, "num_key_value_heads": 4, "rope_theta": 2e6}
        | {"tie_word_embeddings": True, "use_sliding_window": False},
    ),
    "gpt2": Family(
        "gpt2",
        (*_FUSED, "position_embd"),
        activation="gelu_tanh",
        gated=False,
        centred_norms=True,
        unrotated_every=1,
        transposed=True,
        defaults={"max_position_embeddings": 1024, "rms_norm_eps": 1e-5, "tie_word_embeddings": True},
        renamed={"n_embd": "hidden_size", "n_layer": "num_hidden_layers", "n_head": "num_attention_heads"}
        | {"n_positions": "max_position_embeddings", "n_inner": "intermediate_size"}
        | {"layer_norm_epsilon": "rms_norm_eps", "activation_function": "activation"},
    ),
}
"""By config.json's `model_type`, to which the text model of a multimodal one adds `_text`."""


def last_of_every(period: int | None, layers: int) -> list[bool]:
    if not 0 < layers <= _MOST_LAYERS:
        raise ValueError(f"it has {layers} layers")
    return [bool(period and (layer + 1) % period == 0) for layer in range(layers)]


def shared_pages(local: list[bool], sharing: int) -> list[int | None]:
    """Each of the last `sharing` layers reads the pages of the last layer before them that is as local as itself."""
    makers = {is_local: number for number, is_local in enumerate(local[: len(local) - sharing])}
    if not makers.keys() >= set(local):
        raise ValueError("a layer has no keys and values to share")
    return [makers[is_local] if number >= len(local) - sharing else None for number, is_local in enumerate(local)]
