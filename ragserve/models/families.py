"""The model families, as data. Each has a parity test; any other could run and be silently wrong."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from ragserve.kernels.table import Activation

_ATTENTION = {
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_output": "self_attn.o_proj",
}
_FEED_FORWARD = {"ffn_gate": "mlp.gate_proj", "ffn_up": "mlp.up_proj", "ffn_down": "mlp.down_proj"}
_NORMS_BEFORE = {"attn_norm": "input_layernorm", "ffn_norm": "post_attention_layernorm"}
_NORMS_AFTER = {"post_attention_norm": "post_attention_layernorm", "post_ffw_norm": "post_feedforward_layernorm"}
_QUERY_KEY_NORMS = {"attn_q_norm": "self_attn.q_norm", "attn_k_norm": "self_attn.k_norm"}


_OUTER = {"token_embd": "model.embed_tokens", "output_norm": "model.norm", "output": "lm_head"}


@dataclass(frozen=True)
class ExpertNames:
    """Safetensors hold a layer's experts in two stacks, the first with gates above ups, or else one to a tensor."""

    gate_up: str = "mlp.experts.gate_up_proj"
    down: str = "mlp.experts.down_proj"
    each: tuple[str, ...] = ("mlp.experts.{}.gate_proj", "mlp.experts.{}.up_proj", "mlp.experts.{}.down_proj")
    interleaved: bool = False
    """The stacks are transposed or packed in MXFP4, and gates and ups take turns."""


@dataclass(frozen=True)
class Family:
    """A layer has a part, and the decoder runs it, if `layer_parts` lists it and the layer's kind has a use for it.

    Parts go by GGUF's names, but for those in `gguf_renamed`. They map to their names in safetensors, where `|` divides
    alternatives. A gated feed-forward with no `ffn_gate` keeps its gates in the first half of `ffn_up`.
    """

    gguf_name: str
    layer_parts: Mapping[str, str] = field(default_factory=lambda: _ATTENTION | _FEED_FORWARD | _NORMS_BEFORE)
    outer_parts: Mapping[str, str] = field(default_factory=lambda: _OUTER)
    layer_prefix: str = "model.layers"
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
    expert_names: ExpertNames = ExpertNames()
    defaults: Mapping[str, Any] = field(default_factory=dict)
    """What transformers assumes where config.json is silent."""
    renamed: Mapping[str, str] = field(default_factory=lambda: {"hidden_act": "activation"})
    """The keys of config.json that `from_json.py` knows by another name."""

    # How GGUF files differ.
    gguf_interleaves: bool = False
    """The converter reorders the rows of queries and keys, so that neighbours rotate together."""
    gguf_layers_scaled_by_width: int | None = None
    """GGUF omits the scale of attention. The model with this many layers takes it from hidden_size / heads."""
    gguf_renamed: Mapping[str, str] = field(default_factory=dict)
    """Tensors whose names there, or in Ollama's files, are irregular, or mean something else in other families."""

    @property
    def has_experts(self) -> bool:
        return "ffn_gate_inp" in self.layer_parts


_LLAMA = Family("llama", gguf_interleaves=True, defaults={"max_position_embeddings": 2048})
_QWEN = {
    "max_position_embeddings": 32_768,
    "sliding_window": 4096,
    "use_sliding_window": False,
    "max_window_layers": 28,
}
# It turns pairs by time, row or column, and in text all three are the token's position.
_QWEN3_VL = Family(
    "qwen3vl",
    {**_LLAMA.layer_parts, **_QUERY_KEY_NORMS},
    defaults={"max_position_embeddings": 128_000, "num_key_value_heads": 32, "head_dim": 128, "rope_theta": 5e5},
)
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
    {**_LLAMA.layer_parts, **_NORMS_AFTER, "ffn_norm": "pre_feedforward_layernorm"},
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
    layer_parts={**_GEMMA2.layer_parts, **_QUERY_KEY_NORMS},
    global_every=6,
    local_rotary_base=10_000.0,
    defaults=_GEMMA | {"vocab_size": 262_208, "max_position_embeddings": 131_072, "rope_theta": 1e6},
    gguf_layers_scaled_by_width=62,
)
_GRANITE = replace(_LLAMA, gguf_name="granite", defaults={**_LLAMA.defaults, "attention_multiplier": 1.0})
_FFN_NORM = {"post_attention_norm.weight": "ffn_norm.weight"}
_DELTA_NET = {
    f"ssm_{ours}": f"linear_attn.{theirs}"
    for ours, theirs in (
        {"qkv": "in_proj_qkv", "gate": "in_proj_z", "beta": "in_proj_b", "alpha": "in_proj_a", "conv1d": "conv1d"}
        | {"a": "A_log", "dt": "dt_bias", "norm": "norm", "out": "out_proj"}
    ).items()
}
_QWEN3_5 = Family(
    "qwen35",
    {**_LLAMA.layer_parts, **_QUERY_KEY_NORMS, **_DELTA_NET},
    gates_attention=True,
    recurrence="linear_attention",
    norm_offset=1.0,
    defaults={"max_position_embeddings": 32_768, "num_key_value_heads": 4, "head_dim": 256}
    | {"partial_rotary_factor": 0.25, "full_attention_interval": 4, "linear_conv_kernel_dim": 4}
    | {"linear_num_key_heads": 16, "linear_num_value_heads": 32}
    | {"linear_key_head_dim": 128, "linear_value_head_dim": 128},
    gguf_renamed=_FFN_NORM
    | {"attn_qkv.weight": "ssm_qkv.weight", "attn_gate.weight": "ssm_gate.weight"}
    | {"ssm_a": "ssm_a.weight", "ssm_dt.bias": "ssm_dt.weight", "ssm_dt": "ssm_dt.weight"},
)
_QWEN3_5_MOE = replace(
    _QWEN3_5,
    gguf_name="qwen35moe",
    layer_parts={**_QWEN3_5.layer_parts, "ffn_gate_inp": "mlp.gate", "ffn_gate_inp_shexp": "mlp.shared_expert_gate"}
    | {part: theirs.replace("mlp", "mlp.shared_expert") for part, theirs in _FEED_FORWARD.items()},
    defaults={**_QWEN3_5.defaults, "num_key_value_heads": 2, "num_experts": 256, "num_experts_per_tok": 8}
    | {"moe_intermediate_size": 512, "shared_expert_intermediate_size": 512},
    gguf_renamed={**_QWEN3_5.gguf_renamed, **{f"{part}_shexp.weight": f"{part}.weight" for part in _FEED_FORWARD}},
)
_GEMMA4 = Family(
    "gemma4",
    {**_GEMMA3.layer_parts, "layer_output_scale": "layer_scalar"}
    | {"inp_gate": "per_layer_input_gate", "proj": "per_layer_projection", "post_norm": "post_per_layer_input_norm"}
    | {"ffn_gate_inp": "router.proj", "router_norm": "router.scale", "expert_scales": "router.per_expert_scale"}
    | {"pre_ffw_norm_2": "pre_feedforward_layernorm_2"}
    | {f"post_ffw_norm_{n}": f"post_feedforward_layernorm_{n}" for n in (1, 2)},
    _OUTER
    | {"per_layer_token_embd": "model.embed_tokens_per_layer"}
    | {"per_layer_model_proj": "model.per_layer_model_projection"}
    | {"per_layer_proj_norm": "model.per_layer_projection_norm"},
    activation="gelu_tanh",
    scales_embeddings=True,
    overflows_float16=True,
    has_windows=True,
    global_every=6,
    local_rotary_base=10_000.0,
    attention_scale=1.0,
    norms_values=True,
    expert_names=ExpertNames("experts.gate_up_proj", "experts.down_proj"),
    defaults={"num_key_value_heads": 4, "head_dim": 256, "global_head_dim": 512, "sliding_window": 512}
    | {"max_position_embeddings": 131_072, "tie_word_embeddings": True, "hidden_size_per_layer_input": 256}
    | {"enable_moe_block": False, "num_kv_shared_layers": 0}
    | {
        "rope_parameters": {
            "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6}
        }
    },
    renamed={"hidden_activation": "activation", "top_k_experts": "num_experts_per_tok"},
    gguf_renamed={"ffn_gate_inp.scale": "router_norm.weight"}
    | dict.fromkeys(("ffn_down_exps.scale", "ffn_gate_inp.per_expert_scale"), "expert_scales.weight"),
)
_LFM2_DEFAULTS = {"max_position_embeddings": 128_000, "num_key_value_heads": 8, "rms_norm_eps": 1e-5}
_LFM2_DEFAULTS |= {"rope_theta": 1e6, "tie_word_embeddings": True, "conv_L_cache": 3}
_LFM2 = Family(
    "lfm2",
    _ATTENTION
    | {"attn_output": "self_attn.out_proj", "attn_norm": "operator_norm", "ffn_norm": "ffn_norm"}
    | {"attn_q_norm": "self_attn.q_layernorm", "attn_k_norm": "self_attn.k_layernorm"}
    | {f"shortconv.{part}": f"conv.{part}" for part in ("in_proj", "conv", "out_proj")}
    | {"ffn_gate": "feed_forward.w1", "ffn_up": "feed_forward.w3", "ffn_down": "feed_forward.w2"},
    _OUTER | {"output_norm": "model.embedding_norm"},
    recurrence="conv",
    defaults=_LFM2_DEFAULTS
    | {"block_auto_adjust_ff_dim": True, "block_ffn_dim_multiplier": 1.0, "block_multiple_of": 256},
    renamed={"norm_eps": "rms_norm_eps", "tie_embedding": "tie_word_embeddings"},
    gguf_renamed={"token_embd_norm.weight": "output_norm.weight"},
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
    "qwen3": Family(
        "qwen3", {**_LLAMA.layer_parts, **_QUERY_KEY_NORMS}, has_windows=True, defaults=_QWEN | {"head_dim": 128}
    ),
    "qwen3_vl": _QWEN3_VL,
    "qwen3_vl_text": _QWEN3_VL,
    "phi3": Family(
        "phi3",
        {"attn_qkv": "self_attn.qkv_proj", "attn_output": "self_attn.o_proj"}
        | {"ffn_up": "mlp.gate_up_proj", "ffn_down": "mlp.down_proj", **_NORMS_BEFORE},
        has_windows=True,
        defaults={"max_position_embeddings": 4096, "original_max_position_embeddings": 4096, "rms_norm_eps": 1e-5},
    ),
    "gemma2": _GEMMA2,
    "gemma3": _GEMMA3,
    "gemma3_text": _GEMMA3,
    "gemma4": _GEMMA4,
    "gemma4_text": _GEMMA4,
    "granite": _GRANITE,
    "granitemoe": replace(
        _GRANITE,
        gguf_name="granitemoe",
        layer_parts=_ATTENTION
        | _NORMS_BEFORE
        | {"ffn_gate_inp": "block_sparse_moe.router.layer|block_sparse_moe.router"},
        expert_names=ExpertNames(
            "block_sparse_moe.input_linear|block_sparse_moe.experts.gate_up_proj",
            "block_sparse_moe.output_linear|block_sparse_moe.experts.down_proj",
        ),
        defaults={**_GRANITE.defaults, "num_experts": 8, "num_experts_per_tok": 2},
    ),
    "qwen3_moe": Family(
        "qwen3moe",
        {**_LLAMA.layer_parts, **_QUERY_KEY_NORMS, "ffn_gate_inp": "mlp.gate"},
        has_windows=True,
        defaults={key: value for key, value in _QWEN.items() if key != "max_window_layers"}
        | {"num_key_value_heads": 4, "num_experts": 128, "num_experts_per_tok": 8}
        | {"moe_intermediate_size": 768, "norm_topk_prob": False},
    ),
    "qwen3_5": _QWEN3_5,
    "qwen3_5_text": _QWEN3_5,
    "qwen3_5_moe": _QWEN3_5_MOE,
    "qwen3_5_moe_text": _QWEN3_5_MOE,
    "gpt_oss": Family(
        "gpt-oss",
        _ATTENTION | _NORMS_BEFORE | {"attn_sinks": "self_attn.sinks", "ffn_gate_inp": "mlp.router"},
        activation="clamped_silu",
        overflows_float16=True,
        has_windows=True,
        global_every=2,
        expert_names=ExpertNames(interleaved=True),
        defaults={"max_position_embeddings": 131_072, "num_key_value_heads": 8, "head_dim": 64, "sliding_window": 128}
        | {"num_experts": 128, "num_experts_per_tok": 4, "rms_norm_eps": 1e-5, "rope_theta": 150_000.0}
        | {
            "rope_parameters": {"rope_type": "yarn", "factor": 32.0, "truncate": False}
            | {"original_max_position_embeddings": 4096}
        },
        renamed={},
        gguf_renamed={**_FFN_NORM, "attn_sinks": "attn_sinks.weight"}
        | {f"attn_out.{ending}": f"attn_output.{ending}" for ending in ("weight", "bias")},
    ),
    "lfm2": _LFM2,
    "lfm2_moe": replace(
        _LFM2,
        gguf_name="lfm2moe",
        layer_parts={
            **_LFM2.layer_parts,
            "ffn_gate_inp": "feed_forward.gate",
            "exp_probs_b": "feed_forward.expert_bias",
        },
        expert_scoring="sigmoid",
        expert_names=ExpertNames(
            "feed_forward.experts.gate_up_proj",
            "feed_forward.experts.down_proj",
            tuple(f"feed_forward.experts.{{}}.w{n}" for n in (1, 3, 2)),
        ),
        defaults=_LFM2_DEFAULTS
        | {"num_experts": 32, "num_experts_per_tok": 4, "moe_intermediate_size": 1792, "num_dense_layers": 2},
        gguf_renamed={**_LFM2.gguf_renamed, "exp_probs_b.bias": "exp_probs_b.weight"},
    ),
    "olmo2": Family(
        "olmo2",
        _ATTENTION | _FEED_FORWARD | _QUERY_KEY_NORMS | _NORMS_AFTER,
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
        {"attn_norm": "ln_1", "attn_qkv": "attn.c_attn", "attn_output": "attn.c_proj"}
        | {"ffn_norm": "ln_2", "ffn_up": "mlp.c_fc", "ffn_down": "mlp.c_proj"},
        {"token_embd": "transformer.wte", "position_embd": "transformer.wpe"}
        | {"output_norm": "transformer.ln_f", "output": "lm_head"},
        layer_prefix="transformer.h",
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
