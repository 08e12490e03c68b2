"""Describes a GGUF model from its header."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from ragserve.errors import ModelError, reading_model
from ragserve.kernels.table import DeltaHeads, Routing, Scores
from ragserve.models.config import TABLE, Attention, DeltaNet, Experts, Layer, ModelConfig, ShortConvolution
from ragserve.models.families import FAMILIES, Family, last_of_every, shared_pages
from ragserve.models.rotary import Rotary, yarn_amplitude
from ragserve.weights.headers import Header

_BY_GGUF_NAME = {family.gguf_name: family for family in FAMILIES.values()} | {"qwen3vlmoe": FAMILIES["qwen3_moe"]}
_EACH_LAYER = ("attention.head_count", "attention.recurrent_layers", "feed_forward_length", "expert_")

Values = Mapping[str, Any]


def read_config(header: Header, name: str) -> ModelConfig:
    """Refuses what cannot be run exactly."""
    kind, role = str(header.metadata.get("general.architecture")), header.metadata.get("general.type")
    if kind == "clip" or role in ("mmproj", "clip-vision"):
        raise ModelError(f"{name} is a vision projector; give the language model's file, without mmproj in its name")
    if role in ("adapter", "imatrix"):
        raise ModelError(f"{name} is an {role}, not a whole model; give the language model's file")
    if kind not in _BY_GGUF_NAME:
        raise ModelError(f"{name} is a {kind} model, which is not supported; these are: {', '.join(_BY_GGUF_NAME)}")
    if TABLE not in header.tensors or not any(key.startswith("blk.0.") for key in header.tensors):
        raise ModelError(f"{name} is a draft head, or another part of a model; give the whole model's file")
    family = _BY_GGUF_NAME[kind]
    values = {key.removeprefix(f"{kind}."): value for key, value in header.metadata.items()}
    unsupported = {
        "a mixture of experts": values.get("expert_count") and not family.has_experts,
        "groups of experts": values.get("expert_group_count", 0) not in (0, 1),
        "bidirectional attention": values.get("attention.causal") is False,
        "sliding windows": values.get("attention.sliding_window") and not family.has_windows,
        f"{values.get('rope.scaling.type')} rotary scaling": values.get("rope.scaling.type", "none")
        not in ("none", "", "default", "linear", "yarn", "longrope"),
        "Ollama's own form of YaRN": "rope.scaling.extrapolation_factor" in values,
    }
    if feature := next((feature for feature, present in unsupported.items() if present), None):
        raise ModelError(f"{name} is a {kind} model with {feature}, which is not supported; choose another model")
    with reading_model(f"the header of {name} is corrupt", "download it again"):
        return _config(family, values, header)


def _config(family: Family, values: Values, header: Header) -> ModelConfig:
    hidden = values["embedding_length"]
    count = values["block_count"] - values.get("nextn_predict_layers", 0)  # Those only guess further tokens.
    pattern = values.get("attention.sliding_window_pattern", family.global_every)
    local = pattern if isinstance(pattern, list) else [not sees_all for sees_all in last_of_every(pattern, count)]
    rotates = values.get("attention.rope_pattern") or [
        not plain for plain in last_of_every(family.unrotated_every, count)
    ]
    sources = shared_pages(list(map(bool, local)), values.get("attention.shared_kv_layers", 0))
    listed = {key: value for key, value in values.items() if key.startswith(_EACH_LAYER) and isinstance(value, list)}
    layers = []
    for number, (is_local, rotated, source) in enumerate(zip(local, rotates, sources, strict=True)):
        own = {**values, **{key: value[number] for key, value in listed.items()}}
        mixer = _recurrence(family, own, number) or replace(
            _attention(family, own, is_local, rotated, "rope_factors_long.weight" in header.tensors),
            pages_of=source,
            values_are_keys=family.norms_values
            and not any(f"blk.{number}.attn_{v}.weight" in header.tensors for v in ("v", "qkv")),
        )
        layers.append(Layer(mixer, *_feed_forward(family, own, number, header)))
    is_tempered = values.get("attention.temperature_scale")  # Past that length, Ministral 3 scales its queries.
    return ModelConfig(
        family,
        tuple(layers),
        vocabulary=header.tensors[TABLE].shape[0],
        hidden_size=hidden,
        max_positions=values["rope.scaling.original_context_length" if is_tempered else "context_length"],
        activation=family.activation,
        norm_epsilon=float(values[f"attention.layer_norm_{'' if family.centred_norms else 'rms_'}epsilon"]),
        embedding_scale=hidden**0.5 if family.scales_embeddings else float(values.get("embedding_scale") or 1),
        residual_scale=float(values.get("residual_scale") or 1),
        logit_divisor=float(values.get("logit_scale") or 1),
        logit_softcap=float(values.get("final_logit_softcapping", 0)) or None,
        layer_input_size=values.get("embedding_length_per_layer_input", 0),
        suppressed_tokens=tuple(values.get("tokenizer.ggml.suppress_tokens", ())),
    )


def _recurrence(family: Family, values: Values, number: int) -> ShortConvolution | DeltaNet | None:
    if family.recurrence == "conv" and not values["attention.head_count_kv"]:
        return ShortConvolution(values["shortconv.l_cache"])
    if family.recurrence == "linear_attention" and values.get(
        "attention.recurrent_layers", (number + 1) % values.get("full_attention_interval", 4)
    ):
        value_heads, key_size = values["ssm.time_step_rank"], values["ssm.state_size"]
        value_size, tiled = values["ssm.inner_size"] // value_heads, values.get("ssm.v_head_reordered", True)
        heads = DeltaHeads(values["ssm.group_count"], value_heads, key_size, value_size, tiled)
        return DeltaNet(values["ssm.conv_kernel"], heads, log_decays=False)
    return None


def _attention(family: Family, values: Values, is_local: bool, rotated: bool, has_long_factors: bool) -> Attention:
    if is_local:
        values = {**values, **{key.removesuffix("_swa"): own for key, own in values.items() if key.endswith("_swa")}}
    hidden, heads = values["embedding_length"], values["attention.head_count"]
    head_size = values.get("attention.key_length") or hidden // heads
    scaled_size = hidden / heads if values["block_count"] == family.gguf_layers_scaled_by_width else head_size
    scale = family.attention_scale or values.get("attention.scale") or scaled_size**-0.5
    window = (int(values.get("attention.sliding_window", 0)) or None) if is_local else None
    rotary = _rotary(family, values, head_size, has_long_factors)
    if family.local_rotary_base and window:
        rotary = Rotary(rotary.size, values.get("rope.freq_base_swa", family.local_rotary_base), slowed_by_file=False)
    scores = Scores(float(scale), window, values.get("attn_logit_softcapping") or None)
    return Attention(
        scores, rotary if rotated else None, heads, values.get("attention.head_count_kv", heads), head_size
    )


def _feed_forward(family: Family, values: Values, number: int, header: Header) -> tuple[int, Experts | None]:
    if not family.has_experts or f"blk.{number}.ffn_gate_inp.weight" not in header.tensors:
        return values["feed_forward_length"], None
    normalised, scale = values.get("expert_weights_norm", True), values.get("expert_weights_scale") or 1.0
    routing = Routing(values["expert_used_count"], family.expert_scoring, normalised, scale)
    size = values.get("expert_feed_forward_length") or values["feed_forward_length"]
    shared = values["feed_forward_length"] if "post_ffw_norm_1" in family.parts else 0
    if "ffn_gate_inp_shexp" in family.parts:
        shared = values["expert_shared_feed_forward_length"]
    return shared, Experts(values["expert_count"], size, routing)


def _rotary(family: Family, values: Values, head_size: int, has_long_factors: bool) -> Rotary:
    size, base = values.get("rope.dimension_count", head_size), values.get("rope.freq_base", 10_000.0)
    rotary = Rotary(size, base, family.gguf_interleaves)
    scaling = {key.removeprefix("rope.scaling."): value for key, value in values.items()}
    method, factor = scaling.get("type", "linear"), scaling.get("factor") or values.get("rope.scale_linear") or 1.0
    original = scaling.get("original_context_length") or values["context_length"]
    if has_long_factors:
        return replace(rotary, amplitude=scaling.get("attn_factor", 1.0), long_after=original)
    if method == "yarn":
        fast, slow = scaling.get("yarn_beta_fast") or 32, scaling.get("yarn_beta_slow") or 1
        amplitude = yarn_amplitude(factor) / yarn_amplitude(factor, scaling.get("yarn_log_multiplier", 0))
        amplitude *= scaling.get("attn_factor", 1.0)
        truncate = scaling.get("yarn_truncate", family.defaults.get("rope_parameters", {}).get("truncate", True))
        return rotary.yarn(factor, original, amplitude, fast, slow, truncate)
    return replace(rotary, slowdown=(float(factor),)) if method == "linear" else rotary
