"""The one decoder, for every family: the whole forward pass."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Protocol

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from ragserve.device.base import Device
from ragserve.kernels.table import ACTIVATIONS, Batch, ExpertBiases, Kernels, Rotation, Routes, rotate
from ragserve.models.architecture import Architecture
from ragserve.models.config import EXPERT_PARTS, Attention, DeltaNet, ModelConfig
from ragserve.models.rotary import Floats
from ragserve.weights.formats import Matrix
from ragserve.weights.stored import StoredTensor, read_matrix

BlockWork = Callable[[Kernels, Mapping[str, Matrix]], None]


class Weights(Protocol):
    """What the decoder asks of whoever holds the weights."""

    def use(self, key: str, work: BlockWork) -> None:
        """Lends `work` a block's matrices, with the kernels that can multiply them where they lie."""

    def feed_experts(self, layer: int, x: Tensor, biases: ExpertBiases, routes: Routes) -> Tensor:
        """The output of each routed pair."""


@dataclass(frozen=True)
class Inputs:
    """A pass. `window_batch` is `batch` with the pages of the layers that keep only a window."""

    embeddings: Tensor  # [tokens, hidden], which the pass overwrites
    layer_embeddings: Tensor | None  # [tokens, layers * layer_input_size]
    batch: Batch
    window_batch: Batch
    sampled: Tensor | None  # The places of the tokens that are wanted, if not all.


@dataclass(frozen=True)
class _Parts:
    """The weights that one layer computes with. A part that a family lacks has no weights, and is passed over.

    `small` holds norms, biases and the like in float32, under names such as `attn_norm.weight`.
    """

    config: ModelConfig
    kernels: Kernels
    small: Mapping[str, Tensor]
    matrices: Mapping[str, Matrix]

    def vector(self, part: str) -> Tensor | None:
        return self.small.get(f"{part}.weight")

    def project(self, x: Tensor, *parts: str) -> list[Tensor]:
        outputs = self.kernels.products(x, [self.matrices[part] for part in parts])
        for part, output in zip(parts, outputs, strict=True):
            if (bias := self.small.get(f"{part}.bias")) is not None:
                output += bias
        return outputs

    def norm(self, part: str, x: Tensor) -> Tensor:
        weight, epsilon = self.vector(part), self.config.norm_epsilon
        if weight is None:
            return x
        if self.config.family.centred_norms:
            bias = self.small.get(f"{part}.bias")
            return functional.layer_norm(x.float(), weight.shape, weight, bias, epsilon).to(x.dtype)
        return self.kernels.rms_norm(x, weight, epsilon)

    def add_and_norm(self, part: str, x: Tensor, branch: Tensor) -> Tensor:
        """Adds a branch to the residual stream `x`, in place, and returns its norm."""
        config, weight, fused = self.config, self.vector(part), self.kernels.add_and_norm
        if fused is None or weight is None or config.family.centred_norms:
            return self.norm(part, x.add_(branch, alpha=config.residual_scale))
        return fused(x, branch, config.residual_scale, weight, config.norm_epsilon)


class Decoder:
    """`small` holds norms, biases and positions, in float32. The device must be `computing` for every pass."""

    def __init__(
        self,
        architecture: Architecture[StoredTensor],
        device: Device,
        small: Mapping[str, Tensor],
        rotations: Mapping[int, Rotation],
    ) -> None:
        self._config, self._kernels, self._rotations = architecture.config, device.kernels, rotations
        self.head_keys = list(architecture.blocks)[len(architecture.layers) :]
        self._windowed = architecture.windowed
        self._small: dict[str, dict[str, Tensor]] = defaultdict(dict)  # By layer, and under "" for the rest.
        for name, tensor in small.items():
            *layer, part = name.split(".", 2) if name.startswith("blk.") else [name]
            self._small[".".join(layer)][part] = tensor
        self._outer = _Parts(self._config, self._kernels, self._small[""], {})

    @classmethod
    def load(cls, architecture: Architecture[StoredTensor], device: Device) -> "Decoder":
        config, context = architecture.config, architecture.max_context
        stored = {
            key: read_matrix(t).dense(torch.float32).view(t.shape).numpy() for key, t in architecture.small.items()
        }
        arrays = _as_used(config, stored)

        def upload(array: Floats) -> Tensor:
            return torch.from_numpy(np.ascontiguousarray(array)).to(device.torch_device, copy=True)

        with device.computing():
            small = {key: upload(array) for key, array in arrays.items()}
            rotations = {
                (rotary, size): Rotation(upload(rotary.table(size, context, arrays)), rotary.size, rotary.interleaved)
                for rotary, size in set(config.rotaries.values())
            }
        return cls(architecture, device, small, {number: rotations[form] for number, form in config.rotaries.items()})

    def layers(self, inputs: Inputs, state: Mapping[str, Tensor], weights: Weights) -> Tensor:
        """The sampled tokens after the last layer. `state` has the tensors that `Architecture.state` names."""
        config, x, outer = self._config, inputs.embeddings, self._outer
        if config.embedding_scale != 1:
            x *= config.embedding_scale
        if (positions := outer.vector("position_embd")) is not None:
            x += positions.index_select(0, inputs.batch.rotations)
        stream = [x] if inputs.layer_embeddings is None else [x, x.clone(), inputs.layer_embeddings]

        def layer(number: int, kernels: Kernels, matrices: Mapping[str, Matrix]) -> None:
            parts = _Parts(config, kernels, self._small[f"blk.{number}"], matrices)
            mixed, output = self._mix(number, parts, parts.norm("attn_norm", stream[0]), inputs, state)
            if number == len(config.layers) - 1 and inputs.sampled is not None:  # Now no token needs any other.
                mixed, *stream[:] = (own.index_select(0, inputs.sampled) for own in (mixed, *stream))
            x, *beside = stream
            branch = parts.norm("post_attention_norm", parts.project(mixed, output)[0])
            fed = _feed_forward(number, parts, x, parts.add_and_norm("ffn_norm", x, branch), weights)
            x.add_(parts.norm("post_ffw_norm", fed), alpha=config.residual_scale)
            if beside:
                x += _layer_input(number, parts, outer, x, *beside)
            if (scale := parts.vector("layer_output_scale")) is not None:
                x *= scale

        for number in range(len(config.layers)):
            weights.use(f"blk.{number}", partial(layer, number))
        return stream[0]

    def logits(self, x: Tensor, weights: Weights) -> Tensor:
        config, x, slices = self._config, self._outer.norm("output_norm", x), list[Tensor]()
        for key in self.head_keys:
            weights.use(key, lambda kernels, matrices: slices.extend(kernels.products(x, [matrices["output"]])))
        logits = torch.cat(slices, -1)
        if "output.bias" in self._outer.small:
            logits += self._outer.small["output.bias"]
        if config.logit_divisor != 1:
            logits /= config.logit_divisor
        if config.logit_softcap:
            logits.div_(config.logit_softcap).tanh_().mul_(config.logit_softcap)
        if (suppressed := self._outer.small.get("suppressed")) is not None:
            logits.index_fill_(-1, suppressed, -torch.inf)
        return logits

    def _mix(
        self, number: int, parts: _Parts, x: Tensor, inputs: Inputs, state: Mapping[str, Tensor]
    ) -> tuple[Tensor, str]:
        """How a layer's tokens meet. Gives the mixed tokens, and the part that projects them."""
        mixer, key, batch = self._config.layers[number].mixer, f"blk.{number}", inputs.batch
        if isinstance(mixer, Attention):
            pages = state[f"blk.{number if mixer.pages_of is None else mixer.pages_of}.pages"]
            batch = inputs.window_batch if number in self._windowed else batch
            return _attend(parts, x, mixer, self._rotations.get(number), batch, pages), "attn_output"
        if isinstance(mixer, DeltaNet):
            return _recall(parts, x, mixer, batch, state[f"{key}.history"], state[f"{key}.memory"]), "ssm_out"
        return _convolve(parts, x, batch, state[f"{key}.history"]), "shortconv.out_proj"


def _attend(parts: _Parts, x: Tensor, own: Attention, rotation: Rotation | None, batch: Batch, pages: Tensor) -> Tensor:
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


def _convolve(parts: _Parts, x: Tensor, batch: Batch, history: Tensor) -> Tensor:
    gates_in, gates_out, x = parts.project(x, "shortconv.in_proj")[0].chunk(3, -1)
    x = parts.kernels.convolve(gates_in * x, parts.small["shortconv.conv.weight"], history, batch, False)
    if (bias := parts.small.get("shortconv.conv.bias")) is not None:
        x += bias
    return x.mul_(gates_out)


def _recall(parts: _Parts, x: Tensor, own: DeltaNet, batch: Batch, history: Tensor, memory: Tensor) -> Tensor:
    kernels, small = parts.kernels, parts.small
    x, gates, rates, steps = parts.project(x, "ssm_qkv", "ssm_gate", "ssm_beta", "ssm_alpha")
    x = kernels.convolve(x, small["ssm_conv1d.weight"], history, batch, True)
    decays = kernels.softplus(steps + small["ssm_dt.weight"]).mul_(small["ssm_a.weight"])
    recalled = kernels.delta_rule(x, decays, kernels.sigmoid(rates.float()), memory, batch, own.heads)
    return kernels.gate(gates, parts.norm("ssm_norm", recalled), "silu")


def _feed_forward(number: int, parts: _Parts, x: Tensor, normed: Tensor, weights: Weights) -> Tensor:
    """What a layer does to each token alone: one feed-forward, routed experts, or both."""
    kernels, layer = parts.kernels, parts.config.layers[number]
    if layer.experts is None:
        return _dense(parts, normed)

    has_own_norms = parts.vector("router_norm") is not None
    [logits] = parts.project(parts.norm("router_norm", x) if has_own_norms else normed, "ffn_gate_inp")
    routes = kernels.route(logits, layer.experts.routing, parts.vector("exp_probs_b"))
    shared = parts.norm("post_ffw_norm_1", _dense(parts, normed)) if layer.feed_forward_size else None
    if shared is not None and (gate := parts.vector("ffn_gate_inp_shexp")) is not None:
        shared *= kernels.sigmoid(kernels.dot(normed, gate))

    inputs = parts.norm("pre_ffw_norm_2", x) if has_own_norms else normed
    biases = [parts.small[name] for part in EXPERT_PARTS if (name := f"{part}.bias") in parts.small]
    outputs = weights.feed_experts(number, inputs, biases, routes)
    scales = parts.vector("expert_scales")
    shares = routes.weights if scales is None else routes.weights * scales[routes.experts]
    routed = parts.norm("post_ffw_norm_2", kernels.weighted_sum(outputs, shares))
    return routed if shared is None else routed.add_(shared)


def _dense(parts: _Parts, x: Tensor) -> Tensor:
    activation = parts.config.activation
    if "ffn_gate" in parts.matrices:
        gates, values = parts.project(x, "ffn_gate", "ffn_up")
        wide = parts.kernels.gate(gates, values, activation)
    elif parts.config.family.gated:
        gates, values = parts.project(x, "ffn_up")[0].chunk(2, -1)
        wide = parts.kernels.gate(gates, values, activation)
    else:
        wide = ACTIVATIONS[activation](parts.project(x, "ffn_up")[0])
    return parts.project(wide, "ffn_down")[0]


def _layer_input(number: int, parts: _Parts, outer: _Parts, x: Tensor, first: Tensor, tables: Tensor) -> Tensor:
    """Gemma 4 reminds each layer of the token, from its first embedding and from a table for that layer."""
    config, size = parts.config, parts.config.layer_input_size
    projected = parts.project(first, "per_layer_model_proj")[0].mul_(config.hidden_size**-0.5)
    own = outer.norm("per_layer_proj_norm", projected).add_(tables.split(size, -1)[number], alpha=size**0.5)
    gated = outer.kernels.gate(parts.project(x, "inp_gate")[0], own.mul_(0.5**0.5), config.activation)
    return parts.norm("post_norm", parts.project(gated, "proj")[0])


def _as_used(config: ModelConfig, stored: Mapping[str, Floats]) -> dict[str, Floats]:
    """The small tensors, with all folded in that would otherwise be worked out on every pass."""
    arrays = dict(stored) | ({"suppressed": np.array(config.suppressed_tokens)} if config.suppressed_tokens else {})
    for key, array in stored.items():
        if key.endswith("router_norm.weight"):
            arrays[key] = array * config.hidden_size**-0.5
        elif key.endswith("norm.weight") and not key.endswith("ssm_norm.weight"):
            arrays[key] = array + config.norm_offset
        elif key.endswith(("conv.weight", "conv1d.weight")):
            arrays[key] = array.T
    for number, mixer in enumerate(layer.mixer for layer in config.layers):
        if isinstance(mixer, DeltaNet) and mixer.log_decays:
            arrays[f"blk.{number}.ssm_a.weight"] = -np.exp(stored[f"blk.{number}.ssm_a.weight"])
        elif isinstance(mixer, Attention) and config.family.norms_values:
            arrays[f"blk.{number}.attn_v_norm.weight"] = np.ones(mixer.head_size, np.float32)
    return arrays
