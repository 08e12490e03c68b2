"""What a model will ask of a device, known before any weight is loaded: bytes and operations, and kernels' trials."""

import math
from collections.abc import Iterable, Iterator

import torch

from ragserve.device.base import Precision
from ragserve.kernels import trials
from ragserve.kernels.table import SLICE_WEIGHTS, Kernels
from ragserve.kernels.trials import Trial
from ragserve.models.architecture import Architecture, Spec
from ragserve.models.config import HEAD, TABLE, Attention, DeltaNet, Layer, ModelConfig
from ragserve.placement.layout import (
    MOST_GRAPH_ROWS,
    MOST_GRAPH_TOKENS,
    MOST_GRAPHS,
    MOST_HOST_TOKENS,
    PAGE_TOKENS,
    ExpertShape,
    ModelShape,
    StateKind,
)
from ragserve.units import round_up
from ragserve.weights.stored import TensorSpec, room_for

GRAPH_LAYER_BYTES = 10 * 1024  # A layer's calls, as the CPU records them.
_EXPANSION_BYTES = 16  # For each weight that is being dequantised: codes, indices, float32, and the result.


def model_shape(model: Architecture[Spec], precision: Precision, kernels: Kernels) -> ModelShape:
    config, item = model.config, precision.activations.itemsize
    matrices = [matrix for layer in model.layers for matrix in layer.values()]
    narrow = (matrix for _, matrix in model.matrices if matrix.format.dtype != precision.activations)
    expanded = [math.prod(m.shape) for m in narrow if kernels.expands(m.matrix(torch.empty(0)))]
    attention = config.attention.values()
    rotary_rows = (2 if model.long_rope_after else 1) * model.max_context
    part_bytes = {
        kind: [math.prod(shape) * dtype.itemsize for shape, dtype in parts.values()]
        for kind, parts in model.state(precision).items()
    }
    state_bytes = {kind: sum(sizes) for kind, sizes in part_bytes.items()}
    kv_width = 2 * max(own.kv_heads * own.head_size for own in attention)
    heads_sharing = max(own.heads // own.kv_heads for own in attention)
    holds_scores = any(own.scores.softcap for own in attention) or "attn_sinks" in config.family.parts
    gathered_item = precision.kv.itemsize + 2 * item + 4 * (precision.kv == torch.int8)
    token_bytes = max(_token_scratch_bytes(config, layer, item) for layer in config.layers)
    used = max((own.routing.used for own in config.experts.values()), default=0)
    mailbox_bytes = MOST_GRAPH_TOKENS * (used + 2 + bool(used)) * config.hidden_size * item
    kept_bytes = GRAPH_LAYER_BYTES * len(model.layers) + mailbox_bytes
    logit_rows = sum(range(MOST_GRAPH_ROWS + 1)) + 2 * MOST_GRAPH_ROWS  # What each graph keeps, and their slices.
    widest = max(sum(m.shape[0] for m in block.values()) for block in model.blocks.values())
    expert_biases = sum(4 * math.prod(t.shape) for key, t in model.small.items() if key.endswith("_exps.bias"))
    return ModelShape(
        layers=len(model.layers),
        block_bytes=tuple(_room(block.values()) for block in model.blocks.values()),
        layer_weights=sum(math.prod(matrix.shape) for matrix in matrices),
        head_weights=math.prod(model.head.shape),
        table_bytes=_room(model.sliced(model.tensors[TABLE])),
        table_is_head=HEAD not in model.tensors,
        fixed_bytes=sum(round_up(4 * math.prod(tensor.shape), 512) for tensor in model.small.values())
        + sum(round_up(4 * matrix.shape[0], 512) for matrix in matrices)  # Any biases.
        + sum(rotary_rows * 2 * size * 4 for _, size in set(config.rotaries.values()))
        + min(SLICE_WEIGHTS, max(expanded, default=0)) * _EXPANSION_BYTES
        + 2 * max(part_bytes[StateKind.RECURRENT], default=0)  # A layer's state, while it is worked on.
        + sum(24 * own.count for own in config.experts.values())  # The experts' addresses.
        + 8 * 32 * config.vocabulary,  # Sampling sorts eight rows at a time.
        kv_token_bytes=(state_bytes[StateKind.PAGES] + state_bytes[StateKind.WINDOW]) // PAGE_TOKENS,
        attention_pair_flops=sum(4 * own.heads * own.head_size for own in attention),
        token_scratch_bytes=token_bytes,
        row_scratch_bytes=3 * config.vocabulary * item,
        context_scratch_bytes=kernels.gathers_pages * kv_width * gathered_item,
        pair_scratch_bytes=kernels.gathers_pages * heads_sharing * (3 * item + 12 * holds_scores),
        max_context=model.max_context,
        window_tokens=max((config.attention[number].scores.window or 0 for number in model.windowed), default=0),
        window_token_bytes=state_bytes[StateKind.WINDOW] // PAGE_TOKENS,
        state_bytes=state_bytes[StateKind.RECURRENT],
        largest_state_share=max(max(sizes) / sum(sizes) for sizes in part_bytes.values() if sizes),
        experts=_expert_shape(model),
        # Graphs share their scratch with each other, but not with plain passes.
        graph_bytes=kernels.replayable
        * (2 * MOST_GRAPH_TOKENS * token_bytes + MOST_GRAPHS * kept_bytes + logit_rows * config.vocabulary * item),
        host_scratch_bytes=MOST_HOST_TOKENS * (token_bytes * 4 // item + (4 + 2 * item) * widest) + expert_biases,
    )


def _room(matrices: Iterable[TensorSpec]) -> int:
    return sum(room_for(matrix.size_bytes) for matrix in matrices)


def _expert_shape(model: Architecture[Spec]) -> ExpertShape | None:
    if not model.experts:
        return None
    experts, firsts = next(iter(model.config.experts.values())), [own[0].values() for own in model.experts.values()]
    weights = sum(math.prod(matrix.shape) for first in firsts for matrix in first)
    return ExpertShape(experts.count, experts.routing.used, tuple(map(_room, firsts)), weights)


def _token_scratch_bytes(config: ModelConfig, layer: Layer, item: int) -> int:
    """The widest moment of a layer, the residual stream in float32, and as much again for fragmentation."""
    hidden, mixer, experts = config.hidden_size, layer.mixer, layer.experts
    if isinstance(mixer, Attention):
        mixing = mixer.heads * mixer.head_size * (1 + config.family.gates_attention)
    else:
        mixing = sum(mixer.heads.widths) if isinstance(mixer, DeltaNet) else 2 * hidden
    routed = 2 * item * experts.routing.used * (3 * experts.size + hidden) + 32 * experts.count if experts else 0
    beside = 3 * item * len(config.layers) * config.layer_input_size
    return 6 * item * max(layer.feed_forward_size, hidden) + routed + beside + 8 * 4 * max(hidden, mixing)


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
