"""A model as it will be held: which tensors form each block, in what format, and what state its layers keep."""

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Generic, TypeVar

import torch

from ragserve.device.base import Device, Precision
from ragserve.errors import ModelError
from ragserve.kernels.table import page_shape
from ragserve.models.config import EXPERT_PARTS, HEAD, TABLE, Attention, DeltaNet, ModelConfig, expert_tensor
from ragserve.placement.layout import PAGE_TOKENS, StateKind
from ragserve.records import Quantization
from ragserve.units import round_up
from ragserve.weights.converting import Scattered, runnable
from ragserve.weights.formats import Q4_0, Q8_0, Format
from ragserve.weights.stored import TensorSpec

Spec = TypeVar("Spec", bound=TensorSpec)
StateParts = dict[str, tuple[tuple[int, ...], torch.dtype]]
"""The shape and dtype of one page or slot, by name."""

_QUANTIZED = {"int8": Q8_0, "int4": Q4_0}
_ROTARY_TENSORS = ("rope_freqs.weight", "rope_factors_short.weight", "rope_factors_long.weight")
_FILTERS = ("shortconv.conv", "ssm_conv1d")
_NEVER_QUANTIZED = ("ffn_gate_inp", "ssm_beta", "ssm_alpha")  # They are tiny, and each output decides much.


@dataclass(frozen=True)
class Architecture(Generic[Spec]):
    """`tensors` go by their GGUF names. Without a head, the table of embeddings serves as one."""

    config: ModelConfig
    tensors: Mapping[str, Spec]
    max_context: int
    int8_kv: bool = False

    def check(self, name: str) -> None:
        """Refuses tensors that do not match the configuration, and any that the decoder would ignore."""
        config = self.config
        rotated = max((rotary.size for rotary, _ in config.rotaries.values()), default=0)
        needed = {f"{part}.weight": shape for part, shape in config.parts().items()}
        shapes = {key.removesuffix("weight") + "bias": shape[:1] for key, shape in needed.items()}
        needed |= config.expert_shapes()
        shapes |= needed | dict.fromkeys(_ROTARY_TENSORS, (rotated // 2,))
        for number, experts in config.experts.items():
            forms = experts.shapes(config.hidden_size).items()
            biases = {f"blk.{number}.{part}.bias": (experts.count, shape[0]) for part, shape in forms}
            shapes |= biases
            needed |= biases if biases.keys() & self.tensors.keys() else {}
        if key := next((key for key in needed if key not in self.tensors and key != HEAD), None):
            raise ModelError(f"{name} lacks the tensor {key}, or has it in no known type; download it again")
        for key, tensor in self.tensors.items():
            if key not in shapes:
                raise ModelError(f"{name} has a tensor, {key}, that is no part of its family; choose another model")
            if tensor.shape != shapes[key]:
                raise ModelError(
                    f"{key} is {tensor.shape} in {name}, which describes it as {shapes[key]}; download it again"
                )

    @property
    def head(self) -> Spec:
        return self.tensors.get(HEAD, self.tensors[TABLE])

    @property
    def tables(self) -> list[Spec]:
        """The table of embeddings, and that of the layers' own inputs if there is one."""
        return [self.tensors[name] for name in (TABLE, "per_layer_token_embd.weight") if name in self.tensors]

    @cached_property
    def layers(self) -> list[dict[str, Spec]]:
        """Each layer's matrices, by part, but for its routed experts."""
        layers, size = [], self.config.layer_input_size
        for number, layer in enumerate(self.config.layers):
            shapes = self.config.layer_shapes(layer).items()
            parts = [part for part, shape in shapes if len(shape) == 2 and part not in _FILTERS]
            layers.append({part: self.tensors[f"blk.{number}.{part}.weight"] for part in parts})
            if size:
                whole = self.tensors["per_layer_model_proj.weight"]
                layers[-1]["per_layer_model_proj"] = whole.rows(number * size, (number + 1) * size)
        return layers

    @cached_property
    def experts(self) -> dict[int, list[dict[str, Spec]]]:
        """The matrices of each routed expert, by the number of its layer."""
        return {
            number: [
                {part: self.tensors[expert_tensor(number, part, e)] for part in EXPERT_PARTS} for e in range(own.count)
            ]
            for number, own in self.config.experts.items()
        }

    @cached_property
    def blocks(self) -> dict[str, dict[str, Spec]]:
        """The units of placement by key, in the order of a pass: the layers, then the slices of the head."""
        head = {f"output.{number}": {"output": piece} for number, piece in enumerate(self.sliced(self.head))}
        return {f"blk.{number}": layer for number, layer in enumerate(self.layers)} | head

    @property
    def matrices(self) -> list[tuple[str, Spec]]:
        """What a pass multiplies, by part. One expert of each layer stands for them all."""
        groups = [*self.blocks.values(), *(experts[0] for experts in self.experts.values())]
        return [item for group in groups for item in group.items()]

    @property
    def small(self) -> dict[str, Spec]:
        """What always stays on the device: norms, biases, filters and positions."""
        endings = (".bias", "position_embd.weight", *(f"{part}.weight" for part in _FILTERS))
        return {key: t for key, t in self.tensors.items() if len(t.shape) == 1 or key.endswith(endings)}

    def sliced(self, matrix: Spec) -> list[Spec]:
        """The head streams through the layers' slots, in equal slices of about a layer. The table is cut alike."""
        layer_bytes = max(sum(tensor.size_bytes for tensor in layer.values()) for layer in self.layers)
        step = round_up(math.ceil(matrix.shape[0] / math.ceil(self.head.size_bytes / layer_bytes)), 16)
        return [matrix.rows(start, start + step) for start in range(0, matrix.shape[0], step)]

    def conversions(self, quantize: Quantization | None) -> dict[str, tuple[Spec, Format]]:
        """The tensors that must be written anew, and their formats. What the kernels can read stays as it is."""
        wanted = {key: (self.tensors[key], t.format) for key, t in self.tensors.items() if isinstance(t, Scattered)}
        wanted |= {key: (t, runnable(t.format)) for key, t in self.tensors.items() if runnable(t.format) != t.format}
        if quantize is not None:
            small = self.small
            inner = (key for key in self.tensors if key.startswith("blk.") and key not in small)
            matrices = {key: self.tensors[key] for key in inner if key.split(".")[2] not in _NEVER_QUANTIZED}
            for key, matrix in (matrices | {HEAD: self.head}).items():
                format = Q8_0 if key == HEAD else _QUANTIZED[quantize]  # The head decides between close logits.
                if matrix.format.dtype and not matrix.shape[1] % format.block_weights:
                    wanted[key] = matrix, format
        return wanted

    def quantized(self, quantize: Quantization | None) -> "Architecture[TensorSpec]":
        changed = {key: TensorSpec(to, matrix.shape) for key, (matrix, to) in self.conversions(quantize).items()}
        return Architecture(self.config, {**self.tensors, **changed}, self.max_context, self.int8_kv)

    @property
    def stored_dtype(self) -> torch.dtype | None:
        """The dtype that spares the most weights a conversion on every pass. None if all that matter are quantised."""
        sizes: Counter[torch.dtype | None] = Counter()
        for part, matrix in self.matrices:
            if part not in _NEVER_QUANTIZED:
                sizes[matrix.format.dtype] += matrix.size_bytes
        halves = [dtype for dtype, _ in sizes.most_common() if dtype in (torch.float16, torch.bfloat16)]
        return halves[0] if halves else None if None in sizes else torch.float32

    @property
    def long_rope_after(self) -> int | None:
        length = min((own.long_after for own, _ in self.config.rotaries.values() if own.long_after), default=None)
        return length if length and length < self.max_context else None

    @property
    def windowed(self) -> set[int]:
        """The layers whose window is shorter than a request may be."""
        return {n for n, own in self.config.attention.items() if (own.scores.window or math.inf) < self.max_context}

    def precision(self, device: Device) -> Precision:
        precision = device.precision(self.stored_dtype, self.config.family.overflows_float16)
        return Precision(precision.activations, torch.int8) if self.int8_kv else precision

    def state(self, precision: Precision) -> dict[StateKind, StateParts]:
        state: dict[StateKind, StateParts] = {kind: {} for kind in StateKind}
        windowed, recurrent = self.windowed, state[StateKind.RECURRENT]
        for number, mixer in enumerate(layer.mixer for layer in self.config.layers):
            if isinstance(mixer, DeltaNet):
                heads = mixer.heads
                recurrent[f"blk.{number}.history"] = (mixer.taps - 1, sum(heads.widths)), torch.float32
                recurrent[f"blk.{number}.memory"] = (heads.value_heads, heads.key_size, heads.value_size), torch.float32
            elif not isinstance(mixer, Attention):
                recurrent[f"blk.{number}.history"] = (mixer.taps - 1, self.config.hidden_size), torch.float32
            elif mixer.pages_of is None:
                shape = page_shape(mixer.kv_heads, PAGE_TOKENS, mixer.head_size, precision.kv)
                kind = StateKind.WINDOW if number in windowed else StateKind.PAGES
                state[kind][f"blk.{number}.pages"] = shape, precision.kv
        return state
