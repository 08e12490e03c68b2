"""What a model will ask of the kernels, as trials that can be run before any weight is loaded."""

from collections.abc import Iterator

import torch

from ragserve.kernels import trials
from ragserve.kernels.trials import Trial
from ragserve.models.architecture import Architecture
from ragserve.models.config import Attention, DeltaNet
from ragserve.weights.stored import TensorSpec


def trials_for(architecture: Architecture[TensorSpec], kv: torch.dtype) -> list[Trial]:
    matrices = [*architecture.tables, *(m for block in architecture.blocks.values() for m in block.values())]
    norms = [tensor for key, tensor in architecture.small.items() if key.endswith("norm.weight")]
    found = [trials.products(m.format, m.shape[1]) for m in matrices if m.format.layout]
    found += [trials.rms_norm(tensor.shape[0]) for tensor in norms]
    for number in range(len(architecture.layers)):
        found += [*_mixing(architecture, number, kv), *_feeding(architecture, number)]
    return list(dict.fromkeys(found))


def _mixing(architecture: Architecture[TensorSpec], number: int, kv: torch.dtype) -> Iterator[Trial]:
    config, mixer = architecture.config, architecture.config.layers[number].mixer
    if isinstance(mixer, Attention):
        heads = trials.Heads(mixer.heads, mixer.kv_heads, mixer.head_size, kv)
        rotary, scores = mixer.rotary, mixer.scores
        has_sinks = "attn_sinks" in config.family.parts
        yield trials.rotate_and_store(heads, rotary.size if rotary else 0, bool(rotary and rotary.interleaved))
        yield trials.attend(heads, scores.window is not None, scores.softcap is not None, has_sinks)
        if config.family.gates_attention:
            yield trials.gate(mixer.heads * mixer.head_size, "sigmoid")
    elif isinstance(mixer, DeltaNet):
        yield trials.convolve(mixer.taps, sum(mixer.heads.widths), silu=True)
        yield from (trials.delta_rule(mixer.heads), trials.gate(mixer.heads.widths[2], "silu"))
    else:
        yield trials.convolve(mixer.taps, config.hidden_size, silu=False)


def _feeding(architecture: Architecture[TensorSpec], number: int) -> Iterator[Trial]:
    config, layer = architecture.config, architecture.config.layers[number]
    if layer.feed_forward_size:
        yield trials.gate(layer.feed_forward_size, config.activation)
    if experts := layer.experts:
        formats = tuple(matrix.format for matrix in architecture.experts[number][0].values())
        yield trials.route(experts.count, experts.routing, "exp_probs_b" in config.family.parts)
        biased = config.family.interleaves_experts
        yield trials.feed_experts(formats, config.hidden_size, experts.size, config.activation, biased)
        yield trials.weighted_sum(experts.routing.used, config.hidden_size)
