"""The one decoder, for every family."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from ragserve.device.base import Device
from ragserve.kernels.table import Batch, ExpertBiases, Kernels, Rotation, Routes
from ragserve.models.architecture import Architecture
from ragserve.models.config import Attention, DeltaNet, ModelConfig
from ragserve.models.feed_forward import feed_forward
from ragserve.models.mixers import attend, convolve, recall
from ragserve.models.parts import Parts
from ragserve.models.rotary import Floats
from ragserve.weights.matrix import Matrix
from ragserve.weights.reader import read_matrix
from ragserve.weights.stored import StoredTensor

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
        self._head_keys = list(architecture.blocks)[len(architecture.layers) :]
        self._windowed = architecture.windowed
        self._small: dict[str, dict[str, Tensor]] = defaultdict(dict)  # By layer, and under "" for the rest.
        for name, tensor in small.items():
            *layer, part = name.split(".", 2) if name.startswith("blk.") else [name]
            self._small[".".join(layer)][part] = tensor
        self._outer = Parts(self._config, self._kernels, self._small[""], {})

    @classmethod
    def load(cls, architecture: Architecture[StoredTensor], device: Device) -> "Decoder":
        config, context = architecture.config, architecture.max_context
        stored = {
            key: read_matrix(t).dense(torch.float32).view(t.shape).numpy() for key, t in architecture.small.items()
        }
        arrays = _as_used(config, stored)
        forms = {number: (own.rotary, own.head_size) for number, own in config.attention.items() if own.rotary}

        def upload(array: Floats) -> Tensor:
            return torch.from_numpy(np.ascontiguousarray(array)).to(device.torch_device, copy=True)

        with device.computing():
            small = {key: upload(array) for key, array in arrays.items()}
            rotations = {
                (rotary, size): Rotation(upload(rotary.table(size, context, arrays)), rotary.size, rotary.interleaved)
                for rotary, size in set(forms.values())
            }
        return cls(architecture, device, small, {number: rotations[form] for number, form in forms.items()})

    def layers(self, inputs: Inputs, state: Mapping[str, Tensor], weights: Weights) -> Tensor:
        """The sampled tokens after the last layer. `state` has the tensors that `Architecture.state` names."""
        config, x, outer = self._config, inputs.embeddings, self._outer
        if config.embedding_scale != 1:
            x *= config.embedding_scale
        if (positions := outer.vector("position_embd")) is not None:
            x += positions.index_select(0, inputs.batch.rotations)
        stream = [x] if inputs.layer_embeddings is None else [x, x.clone(), inputs.layer_embeddings]

        def layer(number: int, kernels: Kernels, matrices: Mapping[str, Matrix]) -> None:
            parts = Parts(config, kernels, self._small[f"blk.{number}"], matrices)
            mixed, output = self._mix(number, parts, parts.norm("attn_norm", stream[0]), inputs, state)
            if number == len(config.layers) - 1 and inputs.sampled is not None:  # Now no token needs any other.
                mixed, *stream[:] = (own.index_select(0, inputs.sampled) for own in (mixed, *stream))
            x, *beside = stream
            normed = parts.add_and_norm(
                "ffn_norm", x, parts.norm("post_attention_norm", parts.project(mixed, output)[0])
            )
            fed = feed_forward(parts, x, normed, config.layers[number], partial(weights.feed_experts, number))
            x.add_(parts.norm("post_ffw_norm", fed), alpha=config.residual_scale)
            if beside:
                x += self._layer_input(number, parts, outer, x, *beside)
            if (scale := parts.vector("layer_output_scale")) is not None:
                x *= scale

        for number in range(len(config.layers)):
            weights.use(f"blk.{number}", partial(layer, number))
        return stream[0]

    def logits(self, x: Tensor, weights: Weights) -> Tensor:
        config, x, slices = self._config, self._outer.norm("output_norm", x), list[Tensor]()
        for key in self._head_keys:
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
        self, number: int, parts: Parts, x: Tensor, inputs: Inputs, state: Mapping[str, Tensor]
    ) -> tuple[Tensor, str]:
        """The mixed tokens, and the part that projects them."""
        mixer, key, batch = self._config.layers[number].mixer, f"blk.{number}", inputs.batch
        if isinstance(mixer, Attention):
            pages = state[f"blk.{number if mixer.pages_of is None else mixer.pages_of}.pages"]
            batch = inputs.window_batch if number in self._windowed else batch
            return attend(parts, x, mixer, self._rotations.get(number), batch, pages), "attn_output"
        if isinstance(mixer, DeltaNet):
            return recall(parts, x, mixer, batch, state[f"{key}.history"], state[f"{key}.memory"]), "ssm_out"
        return convolve(parts, x, batch, state[f"{key}.history"]), "shortconv.out_proj"

    def _layer_input(self, number: int, parts: Parts, outer: Parts, x: Tensor, first: Tensor, tables: Tensor) -> Tensor:
        """Gemma 4 reminds each layer of the token, from its first embedding and from a table for that layer."""
        config, size = self._config, self._config.layer_input_size
        projected = parts.project(first, "per_layer_model_proj")[0].mul_(config.hidden_size**-0.5)
        own = outer.norm("per_layer_proj_norm", projected).add_(tables.split(size, -1)[number], alpha=size**0.5)
        gated = self._kernels.gate(parts.project(x, "inp_gate")[0], own.mul_(0.5**0.5), config.activation)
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
