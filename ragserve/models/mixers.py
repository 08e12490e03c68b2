"""How a layer's tokens meet: attention, a short convolution, or a gated delta net. Each ends before its projection."""

from dataclasses import replace

from torch import Tensor

from ragserve.kernels.reference import rotate
from ragserve.kernels.table import Batch, Rotation
from ragserve.models.config import Attention, DeltaNet
from ragserve.models.parts import Parts


def attend(parts: Parts, x: Tensor, own: Attention, rotation: Rotation | None, batch: Batch, pages: Tensor) -> Tensor:
    kernels, gates = parts.kernels, None
    if "attn_qkv" in parts.matrices:
        widths = [heads * own.head_size for heads in (own.heads, own.kv_heads, own.kv_heads)]
        queries, *made = parts.project(x, "attn_qkv")[0].split(widths, -1)
    else:
        queries, *made = parts.project(x, *(part for part in ("attn_q", "attn_k", "attn_v") if part in parts.matrices))
    if parts.config.family.gates_attention:
        queries, gates = (half.flatten(1) for half in queries.unflatten(-1, (own.heads, 2, -1)).unbind(2))
    queries = parts.norm("attn_q_norm", queries)
    if made:  # With no projection of their own, the values are the keys before their norm.
        keys, values = parts.norm("attn_k_norm", made[0]), parts.norm("attn_v_norm", made[-1])
        queries = kernels.rotate_and_store(queries, keys, values, pages, batch, rotation)
    elif rotation:
        queries = rotate(queries, rotation, batch)
    sinks = parts.vector("attn_sinks")
    attended = kernels.attend(queries, pages, batch, own.scores if sinks is None else replace(own.scores, sinks=sinks))
    return attended if gates is None else kernels.gate(gates, attended, "sigmoid")


def convolve(parts: Parts, x: Tensor, batch: Batch, history: Tensor) -> Tensor:
    gates_in, gates_out, x = parts.project(x, "shortconv.in_proj")[0].chunk(3, -1)
    x = parts.kernels.convolve(gates_in * x, parts.small["shortconv.conv.weight"], history, batch, False)
    if (bias := parts.small.get("shortconv.conv.bias")) is not None:
        x += bias
    return x.mul_(gates_out)


def recall(parts: Parts, x: Tensor, own: DeltaNet, batch: Batch, history: Tensor, memory: Tensor) -> Tensor:
    kernels, small = parts.kernels, parts.small
    x, gates, rates, steps = parts.project(x, "ssm_qkv", "ssm_gate", "ssm_beta", "ssm_alpha")
    x = kernels.convolve(x, small["ssm_conv1d.weight"], history, batch, True)
    decays = kernels.softplus(steps + small["ssm_dt.weight"]).mul_(small["ssm_a.weight"])
    recalled = kernels.delta_rule(x, decays, kernels.sigmoid(rates.float()), memory, batch, own.heads)
    return kernels.gate(gates, parts.norm("ssm_norm", recalled), "silu")
