"""Counts the launches of one decoding pass, and the bytes that they read and write, on tensors that hold no data."""

import json
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from benchmarks.shapes import DENSE_8B, described
from ragserve.device.base import Precision
from ragserve.kernels.cuda.card import Card
from ragserve.kernels.cuda.table import cuda_kernels
from ragserve.kernels.table import Rotation
from ragserve.kernels.trials import scattered_batch
from ragserve.models.architecture import Architecture
from ragserve.models.config import TABLE
from ragserve.models.decoder import Decoder, Inputs
from ragserve.models.demands import trials_for
from ragserve.placement.layout import PAGE_TOKENS, StateKind
from ragserve.weights.formats import Matrix
from ragserve.weights.stored import TensorSpec

_CONTEXT_TOKENS = 2048
_COPIES = 2  # The pass's inputs go up, and its token comes down.


@dataclass
class Count:
    """A launch is charged every tensor that it is given, whole, even the cache where it only writes one token."""

    needed_bytes: int
    moved_bytes: int = 0
    launches: Counter[str] = field(default_factory=lambda: Counter(copy=_COPIES))

    def add(self, name: str, arguments: object) -> None:
        self.launches[name] += 1
        self.moved_bytes += sum({id(t): t.nbytes for t in tree_leaves(arguments) if isinstance(t, Tensor)}.values())


class _Counting(TorchDispatchMode):
    def __init__(self, count: Count) -> None:
        super().__init__()
        self._count = count

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = operation(*args, **(kwargs or {}))
        if not operation.is_view and "empty" not in operation.__name__:
            self._count.add(operation.__name__, (args, kwargs, result))
        return result


def count_decode(model: Architecture[TensorSpec]) -> Count:
    """For a dense model, all of it on the GPU, and one sequence. What is needed is the weights and the KV cache."""
    meta, dtype = torch.device("meta"), torch.bfloat16
    kernels = cuda_kernels(Card("", 86, 28), {trial.name for trial in trials_for(model, dtype)})

    def matrix(spec: TensorSpec) -> Matrix:
        return spec.matrix(torch.empty(spec.size_bytes, dtype=torch.uint8, device=meta))

    blocks = {key: {part: matrix(spec) for part, spec in block.items()} for key, block in model.blocks.items()}
    batch = scattered_batch([(_CONTEXT_TOKENS - 1, 1)], PAGE_TOKENS, meta)
    pages = model.state(Precision(dtype, dtype))[StateKind.PAGES]
    state = {name: torch.empty(batch.pages.numel(), *own[0], dtype=dtype, device=meta) for name, own in pages.items()}
    small = {key: torch.empty(spec.shape, device=meta) for key, spec in model.small.items()}
    rotations = {
        number: Rotation(torch.empty(1, 2, own.head_size, device=meta), own.rotary.size, own.rotary.interleaved)
        for number, own in model.config.attention.items()
    }
    weights = SimpleNamespace(
        use=lambda key, work: work(kernels, blocks[key]), feed_experts=mock.Mock(side_effect=NotImplementedError)
    )
    decoder = Decoder(model, SimpleNamespace(kernels=kernels), small, rotations)
    needed = [*state.values(), *(matrix.data for block in blocks.values() for matrix in block.values())]
    count = Count(sum(tensor.nbytes for tensor in needed))

    def launcher(kernel: Any, grid: object) -> Callable[..., None]:
        return lambda *arguments, **options: count.add(kernel.__name__, arguments)

    with mock.patch("triton.KernelInterface.__getitem__", launcher), _Counting(count):
        embeddings = kernels.dequantize(matrix(model.tensors[TABLE].rows(0, 1)), dtype)
        x = decoder.layers(Inputs(embeddings, None, batch, batch, batch.slots), state, weights)
        decoder.logits(x, weights).argmax(-1)
    return count


if __name__ == "__main__":
    counted = count_decode(described(DENSE_8B))
    totals = {"launches": counted.launches.total(), "moved_over_needed": counted.moved_bytes / counted.needed_bytes}
    print(json.dumps(totals | {"by_kernel": counted.launches}, indent=1))
