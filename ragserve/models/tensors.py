"""Finds the decoder's tensors in a checkpoint of either kind, under one set of names, with each expert apart.

What does not have the expected shape is left as it is, for `Architecture.check` to refuse.
"""

import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import accumulate, product
from typing import Any

from ragserve.errors import ModelError
from ragserve.models.config import EXPERT_PARTS, HEAD, TABLE, Attention, Experts, ModelConfig, expert_tensor
from ragserve.weights.converting import Scattered
from ragserve.weights.formats import MXFP4, Format
from ragserve.weights.headers import BYTES
from ragserve.weights.stored import StoredTensor

Tensors = dict[str, StoredTensor]

_OTHER_NAMES = {
    "token_embd": ("embed_tokens", "wte"),
    "position_embd": ("wpe",),
    "output_norm": ("token_embd_norm", "norm", "embedding_norm", "ln_f"),
    "output": ("lm_head",),
    "attn_norm": ("input_layernorm", "operator_norm", "ln_1"),
    "attn_qkv": ("self_attn.qkv_proj", "attn.c_attn"),
    **{f"attn_{own}": (f"self_attn.{own}_proj",) for own in "qkv"},
    **{f"attn_{own}_norm": (f"self_attn.{own}_norm", f"self_attn.{own}_layernorm") for own in "qk"},
    "attn_sinks": ("self_attn.sinks",),
    "attn_output": ("attn_out", "self_attn.o_proj", "self_attn.out_proj", "attn.c_proj"),
    "post_attention_norm": ("post_attention_layernorm",),
    **{f"shortconv.{own}": (f"conv.{own}",) for own in ("in_proj", "conv", "out_proj")},
    "ssm_qkv": ("attn_qkv", "linear_attn.in_proj_qkv"),
    "ssm_gate": ("attn_gate", "linear_attn.in_proj_z"),
    "ssm_beta": ("linear_attn.in_proj_b",),
    "ssm_alpha": ("linear_attn.in_proj_a",),
    "ssm_conv1d": ("linear_attn.conv1d",),
    "ssm_a": ("linear_attn.A_log",),
    "ssm_dt": ("ssm_dt.bias", "linear_attn.dt_bias"),
    "ssm_norm": ("linear_attn.norm",),
    "ssm_out": ("linear_attn.out_proj",),
    # Where only one norm lies between attention and the feed-forward, files name it for either.
    "ffn_norm": ("pre_feedforward_layernorm", "post_attention_layernorm", "post_attention_norm", "ln_2"),
    "ffn_gate": ("ffn_gate_shexp", "gate_proj", "shared_expert.gate_proj", "w1"),
    "ffn_up": ("ffn_up_shexp", "up_proj", "shared_expert.up_proj", "w3", "gate_up_proj", "c_fc"),
    "ffn_down": ("ffn_down_shexp", "down_proj", "shared_expert.down_proj", "w2", "c_proj"),
    **{f"post_ffw_norm{own}": (f"post_feedforward_layernorm{own}",) for own in ("", "_1", "_2")},
    "pre_ffw_norm_2": ("pre_feedforward_layernorm_2",),
    "router_norm": ("ffn_gate_inp.scale", "router.scale"),
    "ffn_gate_inp": ("gate", "router", "router.layer", "router.proj"),
    "ffn_gate_inp_shexp": ("shared_expert_gate",),
    "exp_probs_b": ("exp_probs_b.bias", "expert_bias"),
    "expert_scales": ("ffn_down_exps.scale", "ffn_gate_inp.per_expert_scale", "router.per_expert_scale"),
    "ffn_gate_up_exps": ("experts.gate_up_proj", "input_linear"),
    "ffn_down_exps": ("experts.down_proj", "output_linear"),
    "per_layer_token_embd": ("embed_tokens_per_layer",),
    "per_layer_model_proj": ("per_layer_model_projection",),
    "per_layer_proj_norm": ("per_layer_projection_norm",),
    "inp_gate": ("per_layer_input_gate",),
    "proj": ("per_layer_projection",),
    "post_norm": ("post_per_layer_input_norm",),
    "layer_output_scale": ("layer_scalar",),
}
"""Parts go by GGUF's usual names. These are the rest, from llama.cpp, Ollama and transformers. The first found wins."""
_WRAPPERS = re.compile(r"^((model|language_model|transformer)\.)+")
_THEIR_LAYER = re.compile(r"^(?:layers|h)\.(\d+)\.(?:(?:mlp|feed_forward|block_sparse_moe)\.)?")
_OUR_LAYER = re.compile(r"(blk\.\d+\.)?(.+)")
_NOT_THE_DECODER = ("v.", "a.", "mm.", "model.vision_tower.", "mtp.")  # Ollama keeps them all in one file.
_FUSED = {"attn_qkv": ("attn_q", "attn_k", "attn_v"), "attn_qkv_gate": ("ssm_qkv", "ssm_gate")}
_FUSED["ssm_beta_alpha"] = ("ssm_beta", "ssm_alpha")
_STACKS = {part: (part,) for part in EXPERT_PARTS} | {"ffn_gate_up_exps": EXPERT_PARTS[:2]}


def in_gguf(config: ModelConfig, stored: Mapping[str, StoredTensor]) -> Tensors:
    """A tensor that is no part of the model keeps its name."""
    guessers = {name.rpartition("nextn.")[0] for name in stored if ".nextn." in name}
    left = {name: tensor for name, tensor in stored.items() if not name.startswith((*_NOT_THE_DECODER, *guessers))}
    for number, layer in enumerate(config.layers):
        key, mixer = f"blk.{number}", layer.mixer
        if isinstance(mixer, Attention):
            mixer = replace(mixer, pages_of=None)  # Its file may hold keys and values that it never uses.
        shapes = config.layer_shapes(replace(layer, mixer=mixer))
        for whole, parts in _FUSED.items():
            if shapes.keys() >= set(parts):
                _split(left, key, whole, {part: shapes[part][0] for part in parts})
        if mixer != layer.mixer:
            for unused in ("attn_k", "attn_v", "attn_k_norm"):
                left.pop(f"{key}.{unused}.weight", None)
    return _take_parts(left, config) | left


def in_safetensors(config: ModelConfig, tied: bool, stored: Mapping[str, StoredTensor]) -> Tensors:
    """A stored head is used even if tied, as transformers uses it. A vision or audio model's tensors are not."""
    left, found = Tensors(), Tensors()
    for theirs, tensor in stored.items():
        name = _THEIR_LAYER.sub(r"blk.\1.", _WRAPPERS.sub("", theirs))
        is_transposed = config.family.transposed and name.startswith("blk.") and len(tensor.shape) == 2
        left[name] = _within(tensor, tensor.format, tensor.shape[::-1], transposed=True) if is_transposed else tensor
    for number, experts in config.experts.items():
        if config.family.interleaves_experts:
            found.update(_scattered(left, number, experts, "gate_up_proj", EXPERT_PARTS[:2]))
            found.update(_scattered(left, number, experts, "down_proj", EXPERT_PARTS[2:]))
        for part, expert in product(EXPERT_PARTS, range(experts.count)):  # Those that are not stacked.
            if matrix := _take(left, f"blk.{number}.experts.{expert}.", part.removesuffix("_exps")):
                found[expert_tensor(number, part, expert)] = matrix
    found = _take_parts(left, config) | found
    if tied and TABLE not in found and HEAD in found:
        found[TABLE] = found.pop(HEAD)
    if not tied and HEAD not in found:
        raise ModelError("the checkpoint has no 16-bit or 32-bit tensor lm_head.weight; download the model again")
    return {name: tensor for name, tensor in found.items() if tensor.format != BYTES}


def _take_parts(left: Tensors, config: ModelConfig) -> Tensors:
    found: Tensors = {}
    for key, shape in config.parts().items():
        layer, part = _OUR_LAYER.findall(key)[0]
        if weight := _take(left, layer, part):  # Files differ on which sizes of 1 they keep.
            fits = [size for size in weight.shape if size != 1] == [size for size in shape if size != 1]
            found[f"{key}.weight"] = replace(weight, shape=shape) if fits else weight
        if bias := _take(left, layer, part, (".bias",)):
            found[f"{key}.bias"] = bias
    for (number, experts), (stack, parts) in product(config.experts.items(), _STACKS.items()):
        found.update(_unstacked(number, experts, parts, _take(left, f"blk.{number}.", stack)))
    return found


def _take(left: Tensors, prefix: str, part: str, endings: tuple[str, ...] = (".weight", "")) -> StoredTensor | None:
    """Removes the part's tensor from those that are `left`, whichever name it has."""
    names = (f"{prefix}{name}{ending}" for name in (part, *_OTHER_NAMES.get(part, ())) for ending in endings)
    return next((left.pop(name) for name in names if name in left), None)


def _split(found: Tensors, key: str, whole: str, rows: Mapping[str, int]) -> None:
    """Cuts a fused matrix, and its bias, into parts of so many rows."""
    for ending in ("weight", "bias"):
        if (tensor := found.get(f"{key}.{whole}.{ending}")) and tensor.shape[0] == sum(rows.values()):
            del found[f"{key}.{whole}.{ending}"]
            for (part, count), end in zip(rows.items(), accumulate(rows.values()), strict=True):
                found[f"{key}.{part}.{ending}"] = tensor.rows(end - count, end)


def _unstacked(
    layer: int, experts: Experts, parts: tuple[str, ...], stack: StoredTensor | None
) -> Iterator[tuple[str, StoredTensor]]:
    """Each member of the stack is one expert's `parts`, one above the other."""
    if stack and len(stack.shape) == 3 and stack.shape[0] == experts.count and stack.shape[1] % len(parts) == 0:
        rows = stack.shape[1] // len(parts)
        for expert, member in enumerate(map(stack.member, range(experts.count))):
            for index, part in enumerate(parts):
                yield expert_tensor(layer, part, expert), member.rows(index * rows, (index + 1) * rows)


def _scattered(
    left: Tensors, layer: int, experts: Experts, name: str, parts: tuple[str, ...]
) -> Iterator[tuple[str, StoredTensor]]:
    """`parts` take turns, row by row. `plain` is [experts, columns, rows], and `codes` [experts, rows, blocks, 16]."""
    names = (f"blk.{layer}.experts.{name}{ending}" for ending in ("", "_blocks", "_scales", "_bias"))
    plain, codes, exponents, bias = (left.pop(name, None) for name in names)
    count, step = experts.count, len(parts)
    for index, part in enumerate(parts):
        turn, keys = {"first_row": index, "step": step}, [expert_tensor(layer, part, e) for e in range(count)]
        if codes and exponents and len(codes.shape) == 4 and codes.shape == (count, *exponents.shape[1:], 16):
            rows, columns = codes.shape[1], 32 * codes.shape[2]
            for expert, key in enumerate(keys):
                whole = replace(codes.member(expert), shape=(rows, columns // 2))
                yield key, _within(whole, MXFP4, (rows // step, columns), exponents=exponents.member(expert), **turn)
        elif plain and len(plain.shape) == 3 and plain.shape[0] == count:
            _, columns, rows = plain.shape
            for expert, key in enumerate(keys):
                yield key, _within(plain.member(expert), plain.format, (rows // step, columns), transposed=True, **turn)
        else:
            return
        if bias and bias.shape == (count, rows):
            whole = replace(bias, shape=(count * rows, 1))
            yield f"blk.{layer}.{part}.bias", _within(whole, bias.format, (count, rows // step), **turn)


def _within(whole: StoredTensor, format: Format, shape: tuple[int, ...], **how: Any) -> Scattered:
    return Scattered(format, shape, file=whole.file, offset=whole.offset, whole=whole, **how)
