"""The network of an embedder or a scorer: BERT, XLM-R or ModernBERT, with 8-bit weights and no padding.

transformers would run them too, but takes longer to import than torch does. An encoder has no state.
"""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from ragserve.device.base import Device
from ragserve.kernels.cpu import cpu_kernels
from ragserve.kernels.table import ACTIVATIONS, Activation, Batch, Kernels, Rotation, Scores, Span, page_shape
from ragserve.kernels.trials import Heads, Trial, attend, rotate_and_store
from ragserve.memory import heap
from ragserve.models.encoder_tokens import MAX_TOKENS, Tokens
from ragserve.models.rotary import Rotary
from ragserve.placement.layout import PAGE_TOKENS, pages_for
from ragserve.units import MIB
from ragserve.weights.formats import PLAIN, Matrix, in_8_bits
from ragserve.weights.headers import SINGLE_FILE, read_safetensors
from ragserve.weights.stored import StoredTensor, read_matrix, read_rows

_FAMILIES = {
    "bert": "bert.",
    "xlm-roberta": "roberta.",
    "modernbert": "model.",
}  # With their tensors' prefixes.
_OUTER_NAMES = {
    "positions": ("embeddings.position_embeddings",),
    "segments": ("embeddings.token_type_embeddings",),
    "first_norm": ("embeddings.LayerNorm", "embeddings.norm"),
    "last_norm": ("final_norm",),
    "head": ("classifier.dense", "pooler.dense", "head.dense"),
    "head_norm": ("head.norm",),
    "classifier": ("classifier.out_proj", "classifier"),
}
_LAYER_NAMES = {
    **{part: (f"encoder.layer.{{0}}.attention.self.{part}",) for part in ("query", "key", "value")},
    "query key value": ("layers.{0}.attn.Wqkv",),
    "output": ("encoder.layer.{0}.attention.output.dense", "layers.{0}.attn.Wo"),
    "attended_norm": ("encoder.layer.{0}.attention.output.LayerNorm", "layers.{0}.mlp_norm"),
    "up": ("encoder.layer.{0}.intermediate.dense",),
    "up gated": ("layers.{0}.mlp.Wi",),
    "down": ("encoder.layer.{0}.output.dense", "layers.{0}.mlp.Wo"),
    "fed_norm": ("encoder.layer.{0}.output.LayerNorm", "layers.{1}.attn_norm"),
}
"""With a layer's number, and the next one's. A tensor that holds several matrices is named for them all."""
_ACTIVATIONS: dict[str, Activation] = {"gelu": "gelu", "silu": "silu"}
_GPU_BATCH_TOKENS = 4096
_GPU_WORKSPACE_BYTES = 64 * MIB  # For cuBLAS, and what the allocator rounds up.

_Layer = tuple[Scores, Rotation | None]


@dataclass(frozen=True)
class Encoder:
    """The table of words is most of a small model, and a text needs few of its rows, so it stays on disk.

    Matrices and vectors go by their layer's number and their part, such as "3.query" and "3.query.bias". A norm
    comes after each sum with the residual. In ModernBERT only the next branch gets its result, and the residual goes
    on as it was.
    """

    config: dict[str, Any]
    kernels: Kernels
    _is_modern: bool
    _activation: Activation
    _layers: Sequence[_Layer]
    _words: StoredTensor
    _matrices: Mapping[str, Matrix]
    _vectors: Mapping[str, Tensor]
    batch_tokens: int = MAX_TOKENS
    _computing: Callable[[], AbstractContextManager[object]] = torch.inference_mode

    @classmethod
    def load(cls, folder: Path) -> "Encoder":
        """Raises, in any of several ways, unless the folder asks for nothing that this class does not do."""
        config = json.loads((folder / "config.json").read_bytes())
        prefix, is_modern = _FAMILIES[config["model_type"]], config["model_type"] == "modernbert"
        activation = _ACTIVATIONS[config["hidden_activation" if is_modern else "hidden_act"]]
        is_absolute = config.get("position_embedding_type", "absolute") == "absolute"
        if config.get("is_decoder") or config.get("rope_scaling") or not (is_modern or is_absolute):
            raise ValueError("it is not a plain encoder")
        stored = {name.removeprefix(prefix): t for name, t in read_safetensors([folder / SINGLE_FILE]).items()}
        words, matrices, vectors = stored[f"embeddings.{'tok' if is_modern else 'word'}_embeddings.weight"], {}, {}
        for key, values in _parts(stored, config["num_hidden_layers"]):
            if key[0].isdigit() and values.dim() == 2:
                matrices[key] = in_8_bits(values)
            else:
                vectors[key] = values.clone()
        heap.trim()
        return cls(config, cpu_kernels("auto"), is_modern, activation, _layers_of(config), words, matrices, vectors)

    @property
    def max_tokens(self) -> int:
        return min(self.config["max_position_embeddings"] - self._first_position, MAX_TOKENS)

    @property
    def work_bytes(self) -> int:
        """The most that a batch's activations take: as measured, with what the heap cannot reuse."""
        return self.batch_tokens * 4 * (10 * self.config["hidden_size"] + 4 * self.config["intermediate_size"])

    @property
    def _first_position(self) -> int:
        return self.config["pad_token_id"] + 1 if self.config["model_type"] == "xlm-roberta" else 0

    def bytes_on(self, device: Device) -> int:
        """What `on` takes of a GPU's memory."""
        weights = sum(matrix.rows * matrix.columns for matrix in self._matrices.values())
        weights += sum(vector.numel() for vector in self._vectors.values())
        work_bytes = replace(self, batch_tokens=_GPU_BATCH_TOKENS).work_bytes
        return weights * _dtype_on(device).itemsize + work_bytes + _GPU_WORKSPACE_BYTES

    def trials(self, device: Device) -> tuple[list[Trial], torch.dtype]:
        """What `on` will ask of a GPU's kernels."""
        count, dtype = self.config["num_attention_heads"], _dtype_on(device)
        heads = Heads(count, count, self.config["hidden_size"] // count, dtype)
        rotated = heads.size if self._is_modern else 0
        attending = attend(heads, windowed=True, capped=False, has_sinks=False, ahead=49)
        return [rotate_and_store(heads, rotated, interleaved=False), attending], dtype

    def on(self, device: Device) -> "Encoder":
        """A copy that computes on a GPU, where plain 16-bit products are the quickest for so many tokens."""
        place, dtype = device.torch_device, _dtype_on(device)
        format = next(format for format in PLAIN if format.dtype == dtype)

        def moved(tensor: Tensor) -> Tensor:
            with device.computing():
                return tensor.to(place, copy=True)

        matrices = {
            key: replace(matrix, format=format, data=moved(matrix.dense(dtype).flatten().view(torch.uint8)))
            for key, matrix in self._matrices.items()
        }
        vectors = {key: moved(vector.to(dtype)) for key, vector in self._vectors.items()}
        layers = [(scores, own and replace(own, table=moved(own.table))) for scores, own in self._layers]
        copy = replace(self, _matrices=matrices, _vectors=vectors, _layers=layers)
        return replace(copy, kernels=device.kernels, batch_tokens=_GPU_BATCH_TOKENS, _computing=device.computing)

    def pooled(self, texts: Sequence[Tokens], mean: bool) -> Tensor:
        """Each text's last hidden state, float32 [texts, width]: that of its first token, or the `mean` of all."""
        with self._computing():
            hidden = self._hidden_states(texts, only_first=not mean).float()
            if mean:
                hidden = torch.stack([own.mean(0) for own in hidden.split([len(text.ids) for text in texts])])
            return hidden.cpu()

    def _hidden_states(self, texts: Sequence[Tokens], only_first: bool) -> Tensor:
        batch = _packed([len(text.ids) for text in texts], self._vectors["first_norm"].device)
        residual = hidden = self._norm("first_norm", self._embedded(texts, batch))
        for number, layer in enumerate(self._layers):
            is_last = number + 1 == len(self._layers)
            branch = self._attend(self._linear(hidden, number, "query", "key", "value"), batch, layer)
            if is_last and only_first:  # Nothing reads the other tokens again.
                branch, residual = branch[batch.span_table[:, 0]], residual[batch.span_table[:, 0]]
            [branch] = self._linear(branch, number, "output")
            residual, hidden = self._add(residual, branch, f"{number}.attended_norm")
            norm = "last_norm" if is_last and self._is_modern else f"{number}.fed_norm"
            residual, hidden = self._add(residual, self._feed_forward(hidden, number), norm)
        return hidden

    def logits(self, texts: Sequence[Tokens]) -> Tensor:
        """A classifier's output, [texts, labels]."""
        vectors = self._vectors
        pooled = self.pooled(texts, mean=self._is_modern and self.config.get("classifier_pooling") == "mean")
        hidden = functional.linear(pooled, vectors["head"], vectors.get("head.bias"))
        if self._is_modern:
            hidden = self._norm("head_norm", ACTIVATIONS[self.config.get("classifier_activation", "gelu")](hidden))
        else:
            hidden = hidden.tanh()
        return functional.linear(hidden, vectors["classifier"], vectors["classifier.bias"])

    def _embedded(self, texts: Sequence[Tokens], batch: Batch) -> Tensor:
        distinct, places = np.unique(np.concatenate([text.ids for text in texts]), return_inverse=True)
        rows = np.empty((len(distinct), self._words.row_bytes), np.uint8)
        read_rows(self._words, dict(enumerate(distinct.tolist())), rows)
        words = self._words.rows(0, len(rows)).matrix(torch.from_numpy(rows)).dense(torch.float32)
        hidden = words[places].to(self._vectors["first_norm"])
        if not self._is_modern:
            second_at = torch.tensor(np.repeat([text.second_at for text in texts], [len(text.ids) for text in texts]))
            hidden += self._vectors["segments"][(batch.rotations >= second_at.to(hidden.device)).long()]
            hidden += self._vectors["positions"][batch.rotations + self._first_position]
        return hidden

    def _attend(self, parts: list[Tensor], batch: Batch, layer: _Layer) -> Tensor:
        kernels, heads = self.kernels, self.config["num_attention_heads"]
        (queries, keys, values), (scores, rotation) = parts, layer
        if kernels.attend_whole:
            return kernels.attend_whole(parts, heads, batch, rotation, scores)
        shape = page_shape(heads, PAGE_TOKENS, keys.shape[1] // heads, keys.dtype)
        cache = keys.new_zeros(sum(pages_for(span.tokens) for span in batch.spans), *shape)
        queries = kernels.rotate_and_store(queries, keys, values, cache, batch, rotation)
        return kernels.attend(queries, cache, batch, scores)

    def _feed_forward(self, hidden: Tensor, layer: int) -> Tensor:
        if f"{layer}.gated" in self._matrices:
            up, gated = self._linear(hidden, layer, "up", "gated")
            wide = self.kernels.gate(up, gated, self._activation)
        elif self._activation == "gelu" and self.kernels.add_and_gelu:
            [up] = self.kernels.products(hidden, [self._matrices[f"{layer}.up"]])
            wide = self.kernels.add_and_gelu(up, self._vectors[f"{layer}.up.bias"])
        else:
            wide = ACTIVATIONS[self._activation](*self._linear(hidden, layer, "up"))
        return self._linear(wide, layer, "down")[0]

    def _linear(self, hidden: Tensor, layer: int, *parts: str) -> list[Tensor]:
        outputs = self.kernels.products(hidden, [self._matrices[f"{layer}.{part}"] for part in parts])
        biases = (self._vectors.get(f"{layer}.{part}.bias") for part in parts)
        return [out if bias is None else out.add_(bias) for out, bias in zip(outputs, biases, strict=True)]

    def _add(self, residual: Tensor, branch: Tensor, norm: str) -> tuple[Tensor, Tensor]:
        """The next residual, and the next branch's input."""
        hidden = self._norm(norm, branch.add_(residual))
        return branch if self._is_modern else hidden, hidden

    def _norm(self, name: str, hidden: Tensor) -> Tensor:
        weight, bias = self._vectors[name], self._vectors.get(f"{name}.bias")
        epsilon = self.config["norm_eps" if self._is_modern else "layer_norm_eps"]
        return functional.layer_norm(hidden, weight.shape, weight, bias, epsilon)


def _parts(stored: Mapping[str, StoredTensor], layers: int) -> Iterator[tuple[str, Tensor]]:
    """The weights and biases that the file has, one at a time."""
    wanted = [([part], names) for part, names in _OUTER_NAMES.items()]
    for layer, (parts, names) in product(range(layers), _LAYER_NAMES.items()):
        wanted.append(([f"{layer}.{part}" for part in parts.split()], tuple(n.format(layer, layer + 1) for n in names)))
    for (keys, names), (ending, suffix) in product(wanted, [(".weight", ""), (".bias", ".bias")]):
        if tensor := next((stored[name + ending] for name in names if name + ending in stored), None):
            values = read_matrix(tensor).dense(torch.float32).view(tensor.shape)
            yield from zip([key + suffix for key in keys], values.chunk(len(keys)), strict=True)


def _dtype_on(device: Device) -> torch.dtype:
    return device.precision(None, overflows_float16=True).activations


def _layers_of(config: dict[str, Any]) -> list[_Layer]:
    """ModernBERT's layers alternate between the whole text and a window, each with rotary positions of its own."""
    size, count = config["hidden_size"] // config["num_attention_heads"], config["num_hidden_layers"]
    whole = Scores(size**-0.5, ahead=MAX_TOKENS)
    if "local_attention" not in config:
        return [(whole, None)] * count
    reach, layers = config["local_attention"] // 2, {}
    for kind, old_key, scores in (
        ("full_attention", "global_rope_theta", whole),
        ("sliding_attention", "local_rope_theta", replace(whole, window=reach + 1, ahead=reach)),
    ):
        rope = (config.get("rope_parameters") or {}).get(kind) or {"rope_theta": config[old_key]}
        if rope.get("rope_type", "default") != "default":
            raise ValueError("its positions are stretched")
        table = torch.from_numpy(Rotary(size, rope["rope_theta"]).table(size, MAX_TOKENS, {}))
        layers[kind] = scores, Rotation(table, size, interleaved=False)
    every = config.get("global_attn_every_n_layers", 3)
    kinds = config.get("layer_types") or ["sliding_attention" if n % every else "full_attention" for n in range(count)]
    return [layers[kind] for kind in kinds]


def _packed(lengths: Sequence[int], device: torch.device) -> Batch:
    """Texts end to end, each of which begins a page."""
    tokens, page_counts = np.array(lengths), -(-np.array(lengths) // PAGE_TOKENS)
    firsts, first_pages = tokens.cumsum() - tokens, page_counts.cumsum() - page_counts
    positions = np.arange(tokens.sum()) - firsts.repeat(tokens)
    spans = np.stack([firsts, tokens, 0 * tokens], 1)
    pages = first_pages[:, None] + np.arange(page_counts.max())
    tables = spans, pages, first_pages.repeat(tokens) * PAGE_TOKENS + positions, positions
    span_table, page_table, slots, rotations = (torch.from_numpy(table).to(device) for table in tables)
    return Batch([Span(*row) for row in spans.tolist()], span_table, page_table, slots, rotations, (), span_table[:0])
