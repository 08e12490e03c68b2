"""Describes a safetensors checkpoint from its config.json, as transformers would read it.

Importing transformers for this would take longer than loading a small model. Tests hold the two readings together.
"""

import json
import math
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from ragserve.errors import ModelError, reading_model
from ragserve.kernels.table import CLAMP_LIMIT, CLAMP_SLOPE, Activation, DeltaHeads, Routing, Scores
from ragserve.models.config import HEAD, Attention, DeltaNet, Experts, Layer, ModelConfig, ShortConvolution
from ragserve.models.families import FAMILIES, Family, last_of_every, shared_pages
from ragserve.models.rotary import Rotary, yarn_amplitude
from ragserve.units import round_up
from ragserve.weights.formats import BF16, F16, F32, MXFP4
from ragserve.weights.stored import TensorSpec

_ACTIVATIONS: dict[str, Activation] = {"silu": "silu", "swish": "silu", "gelu": "gelu", "relu": "relu"}
_ACTIVATIONS |= dict.fromkeys(("gelu_tanh", "gelu_new", "gelu_fast", "gelu_pytorch_tanh"), "gelu_tanh")
_FORMATS = {"float16": F16, "bfloat16": BF16}
_GLOBAL, _LOCAL = "full_attention", "sliding_attention"

Values = Mapping[str, Any]


def read_config(folder: Path, name: str) -> tuple[ModelConfig, dict[str, TensorSpec]]:
    with reading_model(f"cannot read the config.json of {name}", "download the model again"):
        whole, generating = json.loads((folder / "config.json").read_bytes()), folder / "generation_config.json"
        suppressed = json.loads(generating.read_bytes()).get("suppress_tokens") if generating.exists() else None
        return describe(whole | {"suppress_tokens": suppressed}, name)


def describe(whole: Values, name: str) -> tuple[ModelConfig, dict[str, TensorSpec]]:
    """The text decoder, and the weights that it is expected to have. Refuses what cannot be run exactly."""
    kind, text = whole.get("model_type"), whole.get("text_config") or whole
    if kind == "mistral3":  # It wraps any of Mistral's decoders.
        kind = text.get("model_type", "mistral")
    if not (family := FAMILIES.get(str(kind).removesuffix("_text"))):
        raise ModelError(f"{name} is a {kind} model, which is not supported; these are: {', '.join(FAMILIES)}")
    quantized = whole.get("quantization_config") or whole.get("quantization")
    method = quantized and quantized.get("quant_method", "unnamed method")
    if method and not (method == "mxfp4" and family.interleaves_experts):
        raise ModelError(f"{name} is already quantised ({method}); give a GGUF file, or the original model")
    renamed = {"num_local_experts": "num_experts", **family.renamed}
    values = {**family.defaults, **{renamed.get(key, key): value for key, value in text.items()}}
    activation, hidden = values.get("activation"), values["hidden_size"]
    unsupported = {
        f"the activation {activation}": activation and activation not in _ACTIVATIONS,
        "bidirectional layers": values.get("use_bidirectional_attention") not in (None, False, "vision"),
        "another swiglu_limit or swiglu_alpha": values.get("swiglu_limit", CLAMP_LIMIT) != CLAMP_LIMIT
        or values.get("swiglu_alpha", CLAMP_SLOPE) != CLAMP_SLOPE,
        f"the activation {activation} in recurrent layers": family.recurrence and activation not in (None, "silu"),
    }
    if feature := next((feature for feature, present in unsupported.items() if present), None):
        raise ModelError(f"{name} uses {feature}, which is not supported; choose another model")
    if not values.get("use_expert_bias", True):
        family = replace(family, parts=tuple(part for part in family.parts if part != "exp_probs_b"))
    rope = values.get("rope_parameters") or {}
    is_tempered = rope.get("llama_4_scaling_beta")  # Past that length, Ministral 3 scales its queries.
    config = ModelConfig(
        family,
        layers=_layers(family, values, name),
        vocabulary=values["vocab_size"],
        hidden_size=hidden,
        max_positions=rope["original_max_position_embeddings"] if is_tempered else values["max_position_embeddings"],
        activation=_ACTIVATIONS[activation] if activation else family.activation,
        norm_epsilon=float(values.get("rms_norm_eps", 1e-6)),
        norm_offset=family.norm_offset,
        embedding_scale=hidden**0.5 if family.scales_embeddings else values.get("embedding_multiplier", 1.0),
        residual_scale=values.get("residual_multiplier", 1.0),
        logit_divisor=values.get("logits_scaling", 1.0),
        # transformers' multimodal Gemma 3 leaves the logits uncapped.
        logit_softcap=None if kind == "gemma3" and text is not whole else values.get("final_logit_softcapping"),
        layer_input_size=values.get("hidden_size_per_layer_input") or 0,
        suppressed_tokens=tuple(whole.get("suppress_tokens") or ()),
    )
    dtype = next(filter(None, (part.get(key) for part in (text, whole) for key in ("dtype", "torch_dtype"))), "")
    format = _FORMATS.get(dtype, BF16 if method else F32)
    specs = {f"{part}.weight": TensorSpec(format, shape) for part, shape in config.parts().items()}
    specs |= {key: TensorSpec(MXFP4 if method else format, shape) for key, shape in config.expert_shapes().items()}
    if whole.get("tie_word_embeddings", values.get("tie_word_embeddings")):
        del specs[HEAD]
    return config, specs


def _layers(family: Family, values: Values, name: str) -> tuple[Layer, ...]:
    count = values["num_hidden_layers"]
    unrotated = last_of_every(
        family.unrotated_every and values.get("no_rope_layer_interval", family.unrotated_every), count
    )
    if family.unrotated_every and values.get("no_rope_layers"):
        unrotated = [not rotates for rotates in values["no_rope_layers"][:count]]
    kinds = values.get("layer_types") or _layer_kinds(family, values, unrotated)
    if unknown := sorted(set(kinds) - {_GLOBAL, _LOCAL, family.recurrence}):
        raise ModelError(f"{name} has {', '.join(unknown)} layers, which are not supported; choose another model")
    if "global_head_dim" in family.defaults:  # Gemma 4 always ends with a layer that sees all.
        kinds = [*kinds[:-1], _GLOBAL]
    sources = shared_pages([kind == _LOCAL for kind in kinds], values.get("num_kv_shared_layers") or 0)
    layers = []
    for number, (kind, plain, source) in enumerate(zip(kinds, unrotated, sources, strict=True)):
        mixer: Attention | ShortConvolution | DeltaNet
        if kind == "conv":
            mixer = ShortConvolution(values["conv_L_cache"])
        elif kind == "linear_attention":
            sizes = ("num_key_heads", "num_value_heads", "key_head_dim", "value_head_dim")
            heads = DeltaHeads(*(values[f"linear_{size}"] for size in sizes))
            mixer = DeltaNet(values["linear_conv_kernel_dim"], heads, log_decays=True)
        else:
            mixer = replace(_attention(family, values, number, kind, not plain, name), pages_of=source)
        layers.append(Layer(mixer, *_feed_forward(family, values, number, source is not None)))
    return tuple(layers)


def _attention(family: Family, values: Values, number: int, kind: str, rotates: bool, name: str) -> Attention:
    values_are_keys = bool(values.get("attention_k_eq_v")) and kind == _GLOBAL
    if "per_layer_config" in values:
        own = {int(key): changes for key, changes in (values["per_layer_config"] or {}).items()}.get(number, {})
        if unknown := sorted(own.keys() - {"head_dim", "num_key_value_heads"}):
            raise ModelError(f"{name} sets {unknown[0]} for each layer, which is not supported; choose another model")
        values = {**values, **own}
    elif "global_head_dim" in family.defaults and kind == _GLOBAL:
        kv_heads = (values_are_keys and values.get("num_global_key_value_heads")) or values["num_key_value_heads"]
        values = {**values, "head_dim": values["global_head_dim"], "num_key_value_heads": kv_heads}
    heads = values["num_attention_heads"]
    head_size = values.get("head_dim") or values["hidden_size"] // heads
    scale = values.get("attention_multiplier") or values.get("query_pre_attn_scalar", head_size) ** -0.5
    scale = family.attention_scale or (scale if values.get("scale_attn_weights", True) else 1.0)
    windowed = kind == _LOCAL and family.has_windows and values.get("use_sliding_window", True)
    scores = Scores(
        scale / (number + 1 if values.get("scale_attn_by_inverse_layer_idx") else 1),
        values.get("sliding_window") if windowed else None,
        values.get("attn_logit_softcapping") if "attn_logit_softcapping" in family.defaults else None,
    )
    rotary = _rotary(family, values, kind, head_size, name) if rotates else None
    return Attention(
        scores, rotary, heads, values.get("num_key_value_heads") or heads, head_size, None, values_are_keys
    )


def _feed_forward(family: Family, values: Values, number: int, shares_pages: bool) -> tuple[int, Experts | None]:
    size = values.get("block_ff_dim") or values.get("intermediate_size") or 4 * values["hidden_size"]
    if "block_multiple_of" in family.defaults and values["block_auto_adjust_ff_dim"]:
        size = 2 * size // 3
        if values["block_ffn_dim_multiplier"] is not None:
            size = round_up(int(values["block_ffn_dim_multiplier"] * size), values["block_multiple_of"])
    size *= 2 if shares_pages and values.get("use_double_wide_mlp") else 1
    if (
        not (family.has_experts and values.get("enable_moe_block", True) and values["num_experts"])
        or number < values.get("num_dense_layers", 0)
        or number in (values.get("mlp_only_layers") or ())
        or (number + 1) % values.get("decoder_sparse_step", 1)
    ):
        return size, None
    normalised, scale = values.get("norm_topk_prob", True), values.get("routed_scaling_factor", 1.0)
    routing = Routing(values["num_experts_per_tok"], family.expert_scoring, normalised, scale)
    shared = size if values.get("enable_moe_block") else 0
    if "shared_expert_intermediate_size" in family.defaults:
        shared = values["shared_expert_intermediate_size"]
    return shared, Experts(values["num_experts"], values.get("moe_intermediate_size") or size, routing)


def _layer_kinds(family: Family, values: Values, unrotated: list[bool]) -> list[str]:
    if family.recurrence:
        attends = last_of_every(values.get("full_attention_interval", 1), len(unrotated))
        if (listed := values.get("full_attn_idxs")) is not None:
            attends = [number in listed for number in range(len(unrotated))]
        return [_GLOBAL if own else family.recurrence for own in attends]
    if family.global_every:
        period = values.get("sliding_window_pattern", family.global_every)
        return [_GLOBAL if sees_all else _LOCAL for sees_all in last_of_every(period, len(unrotated))]
    if family.unrotated_every:
        return [_LOCAL if plain else _GLOBAL for plain in unrotated]
    first = values["max_window_layers"] if "max_window_layers" in family.defaults else 0
    return [_LOCAL if number >= first else _GLOBAL for number in range(len(unrotated))]


def _rotary(family: Family, values: Values, kind: str, head_size: int, name: str) -> Rotary:
    given = values.get("rope_scaling") or values.get("rope_parameters") or {}
    base = values.get("rope_theta") or 10_000.0
    if family.local_rotary_base and kind == _LOCAL:
        given, base = given.get(kind) or {}, values.get("rope_local_base_freq", family.local_rotary_base)
    options: Values = {key: value for key, value in (given.get(kind) or given).items() if value is not None}
    method, size = options.get("rope_type") or options.get("type") or "default", head_size
    if "original_max_position_embeddings" in family.defaults:  # Phi-3, whose files call long RoPE by three names.
        method = "longrope" if method in ("su", "yarn") else method
    if family.defaults.keys() & {"original_max_position_embeddings", "partial_rotary_factor"}:
        size = int(head_size * options.get("partial_rotary_factor", values.get("partial_rotary_factor", 1.0)))
    rotary, longest = Rotary(size, options.get("rope_theta", base)), values["max_position_embeddings"]
    original = values.get("original_max_position_embeddings") or options.get(
        "original_max_position_embeddings", longest
    )
    factor, amplitude = options.get("factor", longest / original), options.get("attention_factor")

    if method in ("default", "dynamic"):  # Dynamic scaling begins past max_position_embeddings, which no request is.
        return rotary
    if method == "linear":
        return replace(rotary, slowdown=(factor,))
    if method == "proportional":  # Only the first pairs turn.
        turning = int(options.get("partial_rotary_factor", 1.0) * size // 2)
        return replace(rotary, slowdown=(options.get("factor", 1.0),) * turning + (math.inf,) * (size // 2 - turning))
    if method == "llama3":
        return rotary.llama3(factor, options["low_freq_factor"], options["high_freq_factor"], original)
    if method == "yarn":
        if not amplitude and options.get("mscale") and options.get("mscale_all_dim"):
            amplitude = yarn_amplitude(factor, options["mscale"]) / yarn_amplitude(factor, options["mscale_all_dim"])
        fast, slow = options.get("beta_fast") or 32, options.get("beta_slow") or 1
        return rotary.yarn(factor, original, amplitude, fast, slow, options.get("truncate", True))
    if method == "longrope":
        return replace(
            rotary,
            slowdown=tuple(options["short_factor"]),
            amplitude=amplitude or math.sqrt(1 + math.log(max(factor, 1)) / math.log(original)),
            long_after=original,
            long_slowdown=tuple(options["long_factor"]),
        )
    raise ModelError(f"{name} scales its positions by {method}, which is not supported; choose another model")
