"""Finds the decoder's tensors in a checkpoint of either kind, under one set of names, with each expert apart.

What does not have the expected shape is left as it is, for `Architecture.check` to refuse.
"""

import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import accumulate

from ragserve.errors import ModelError
from ragserve.models.config import EXPERT_PARTS, HEAD, TABLE, Attention, Experts, ModelConfig, expert_tensor
from ragserve.models.families import Family
from ragserve.weights.converting import Scattered
from ragserve.weights.formats import MXFP4
from ragserve.weights.safetensors import BYTES
from ragserve.weights.stored import StoredTensor

Tensors = dict[str, StoredTensor]

_IN_LAYER = re.compile(r"(blk\.(\d{1,9})\.)?(.*)", re.DOTALL)
_NOT_THE_DECODER = ("v.", "a.", "mm.", "model.vision_tower.", "mtp.")  # Ollama keeps them all in one file.
_FUSED = {"attn_qkv": ("attn_q", "attn_k", "attn_v"), "attn_qkv_gate": ("ssm_qkv", "ssm_gate")}
_FUSED["ssm_beta_alpha"] = ("ssm_beta", "ssm_alpha")


def in_gguf(config: ModelConfig, stored: Mapping[str, StoredTensor]) -> Tensors:
    found: Tensors = {}
    guessers = {name.rpartition("nextn.")[0] for name in stored if ".nextn." in name}
    for name, tensor in stored.items():
        prefix, _, rest = _IN_LAYER.findall(name)[0]
        if not name.startswith(_NOT_THE_DECODER) and prefix not in guessers:
            found[prefix + config.family.gguf_renamed.get(rest, rest)] = tensor
    for number, layer in enumerate(config.layers):
        key, mixer = f"blk.{number}", layer.mixer
        if isinstance(mixer, Attention):
            mixer = replace(mixer, pages_of=None)  # Its file may hold keys and values that it never uses.
        shapes = config.layer_shapes(replace(layer, mixer=mixer))
        for whole, parts in _FUSED.items():
            if shapes.keys() >= set(parts):
                whole = config.family.gguf_renamed.get(f"{whole}.weight", whole).removesuffix(".weight")
                _split(found, key, whole, {part: shapes[part][0] for part in parts})
        if mixer != layer.mixer:
            for unused in ("attn_k", "attn_v", "attn_k_norm"):
                found.pop(f"{key}.{unused}.weight", None)
        if layer.experts:
            stacks = [found.pop(f"{key}.{part}.weight", None) for part in (*EXPERT_PARTS, "ffn_gate_up_exps")]
            for parts, stack in zip([*zip(EXPERT_PARTS), EXPERT_PARTS[:2]], stacks, strict=True):
                found.update(_unstacked(number, layer.experts, parts, stack))
    return _squeezed(config, found)


def in_safetensors(config: ModelConfig, tied: bool, stored: Mapping[str, StoredTensor]) -> Tensors:
    """A stored head is used even if tied, as transformers uses it. A vision or audio model's tensors are not."""
    family, found = config.family, {}
    for part, (theirs, shape) in config.parts().items():
        prefix = re.match(rf"({re.escape(family.layer_prefix)}\.\d+\.)?", theirs)[0]  # type: ignore[index]
        for ending, theirs_ends in (("weight", (".weight", "")), ("bias", (".bias",))):
            if tensor := _look_up(stored, prefix, theirs.removeprefix(prefix), *theirs_ends):
                flipped = ending == "weight" and is_transposed(family, part, shape)
                found[f"{part}.{ending}"] = (
                    replace(tensor, shape=tensor.shape[::-1], transposed=True) if flipped else tensor
                )
    names = family.expert_names
    for number, experts in config.experts.items():
        prefix = f"{family.layer_prefix}.{number}."
        for parts, theirs in ((EXPERT_PARTS[:2], names.gate_up), (EXPERT_PARTS[2:], names.down)):
            if names.interleaved:
                forms = [_look_up(stored, prefix, theirs, end) for end in ("", "_blocks", "_scales", "_bias")]
                found.update(_scattered(number, experts, parts, *forms))
            else:
                found.update(_unstacked(number, experts, parts, _look_up(stored, prefix, theirs, ".weight", "")))
        for part, pattern in zip(EXPERT_PARTS, names.each, strict=True):
            for expert in range(experts.count):
                if tensor := _look_up(stored, prefix, pattern.format(expert), ".weight"):
                    found[expert_tensor(number, part, expert)] = tensor
    if tied and TABLE not in found and HEAD in found:
        found[TABLE] = found.pop(HEAD)
    if not tied and HEAD not in found:
        raise ModelError("the checkpoint has no 16-bit or 32-bit tensor lm_head.weight; download the model again")
    return _squeezed(config, {name: tensor for name, tensor in found.items() if tensor.format != BYTES})


def is_transposed(family: Family, part: str, shape: tuple[int, ...]) -> bool:
    return family.transposed and part.startswith("blk.") and len(shape) == 2


def _look_up(stored: Mapping[str, StoredTensor], prefix: str, names: str, *endings: str) -> StoredTensor | None:
    """Checkpoints of a bare decoder drop the first part of each name, and multimodal ones add to it."""
    for name in (f"{prefix}{own}{ending}" for own in names.split("|") for ending in endings):
        inner = name.partition(".")[2]
        for spelling in (name, inner, f"language_model.{name}", f"model.language_model.{inner}"):
            if spelling in stored:
                return stored[spelling]
    return None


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
    layer: int,
    experts: Experts,
    parts: tuple[str, ...],
    plain: StoredTensor | None,
    codes: StoredTensor | None,
    exponents: StoredTensor | None,
    bias: StoredTensor | None,
) -> Iterator[tuple[str, StoredTensor]]:
    """`parts` take turns, row by row. `plain` is [experts, columns, rows], and `codes` [experts, rows, blocks, 16]."""
    count, step = experts.count, len(parts)
    if codes and exponents and len(codes.shape) == 4 and codes.shape == (count, *exponents.shape[1:], 16):
        stack, format, rows, columns = codes, MXFP4, codes.shape[1], 32 * codes.shape[2]
    elif plain and len(plain.shape) == 3 and plain.shape[0] == count:
        stack, format, rows, columns, exponents = plain, plain.format, plain.shape[2], plain.shape[1], None
    else:
        return

    def turn(index: int, whole: StoredTensor) -> dict[str, object]:
        return {"file": whole.file, "offset": whole.offset, "whole": whole, "first_row": index, "step": step}

    for index, part in enumerate(parts):
        for expert in range(count):
            shape = (rows, columns // 2 if exponents else columns)
            whole = replace(stack.member(expert), shape=shape, transposed=not exponents)
            own = exponents.member(expert) if exponents else None
            matrix = Scattered(format, (rows // step, columns), exponents=own, **turn(index, whole))  # type: ignore[arg-type]
            yield expert_tensor(layer, part, expert), matrix
        if bias and bias.shape == (count, rows):
            whole = replace(bias, shape=(count * rows, 1))
            yield f"blk.{layer}.{part}.bias", Scattered(bias.format, (count, rows // step), **turn(index, whole))  # type: ignore[arg-type]


def _squeezed(config: ModelConfig, found: Tensors) -> Tensors:
    """Files differ on which sizes of 1 they keep."""
    for part, (_, shape) in config.parts().items():
        tensor = found.get(f"{part}.weight")
        if tensor and [size for size in tensor.shape if size != 1] == [size for size in shape if size != 1]:
            found[f"{part}.weight"] = replace(tensor, shape=shape)
    return found
