"""A trial runs one kernel at one model's sizes, on random inputs that are the same each time, by each of its paths.

So two tables can be compared on just what a model will ask of them, and a table can compile all that it will need.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import ClassVar, Protocol

import torch
from torch import Tensor

from ragserve.kernels.reference import REFERENCE
from ragserve.kernels.samples import expert_weights, random_matrix, scattered_batch
from ragserve.kernels.table import Activation, Batch, DeltaHeads, Kernels, Rotation, Routing, Scores, page_shape
from ragserve.weights.formats import Format
from ragserve.weights.matrix import Matrix

_TOKENS = (1, 5, 33, 193)
# Each sequence's cached and new tokens: a prompt beside an answer, one answer with guesses, and a short one.
_BATCHES = ([(0, 70), (90, 1)], [(200, 3)], [(7, 1), (0, 2)])
_CARRIED = [(0, 19), (30, 1), (15, 2)]


class Noise:
    """Random inputs on a device, in the dtype of its activations."""

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device, self.dtype, self._generator = device, dtype, torch.Generator().manual_seed(0)

    def __call__(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self._generator).to(self.device, self.dtype)

    def matrix(self, format: Format, rows: int, columns: int) -> Matrix:
        seed = int(torch.randint(2**31, (), generator=self._generator))
        matrix = random_matrix(format, rows, columns, seed, scale=1e-4 if format.block_weights > 32 else 0.004)
        return replace(matrix, data=matrix.data.to(self.device))


class Trial(Protocol):
    @property
    def name(self) -> str:
        """The kernel's: an entry of the table, or for products a format."""

    def results(self, kernels: Kernels, noise: Noise) -> Iterator[Tensor]: ...


@dataclass(frozen=True)
class Products:
    format: Format
    columns: int

    @property
    def name(self) -> str:
        return self.format.name

    def results(self, kernels: Kernels, noise: Noise) -> Iterator[Tensor]:
        matrices = [noise.matrix(self.format, rows, self.columns) for rows in (48, 16)]
        yield kernels.dequantize(matrices[1], noise.dtype)
        for tokens in _TOKENS:
            yield from kernels.products(noise(tokens, self.columns), matrices)


@dataclass(frozen=True)
class Norm:
    name: ClassVar[str] = "rms_norm"
    width: int

    def results(self, kernels: Kernels, noise: Noise) -> Iterator[Tensor]:
        x, branch, weight = noise(3, 2 * self.width), noise(3, 2 * self.width), noise(self.width).float()
        yield kernels.rms_norm(x, weight, 1e-5)
        if kernels.add_and_norm:
            yield kernels.add_and_norm(x, branch, 0.5, weight, 1e-5)
        else:
            yield kernels.rms_norm(x.add_(branch, alpha=0.5), weight, 1e-5)
        yield x


@dataclass(frozen=True)
class Gate:
    name: ClassVar[str] = "gate"
    width: int
    activation: Activation

    def results(self, kernels: Kernels, noise: Noise) -> Iterator[Tensor]:
        yield kernels.gate(noise(3, self.width), noise(3, self.width), self.activation)


@dataclass(frozen=True)
class Heads:
    heads: int
    kv_heads: int
    size: int
    kv: torch.dtype

    def empty_cache(self, batch: Batch) -> Tensor:
        return batch.pages.new_zeros(
            batch.pages.numel(), *page_shape(self.kv_heads, 16, self.size, self.kv), dtype=self.kv
        )


@dataclass(frozen=True)
class Storing:
    """`turning` is how many of a head's values are rotated."""

    name: ClassVar[str] = "rotate_and_store"
    heads: Heads
    turning: int
    interleaved: bool

    def results(self, kernels: Kernels, noise: Noise) -> Iterator[Tensor]:
        batch, heads = scattered_batch([(14, 3), (30, 1)], 16, noise.device), self.heads
        cache, table = heads.empty_cache(batch), noise(31, 2, heads.size).float()
        table[:, 0, self.turning :], table[:, 1, self.turning :] = 1, 0
        queries, keys, values = (noise(4, n * heads.size) for n in (heads.heads, heads.kv_heads, heads.kv_heads))
        rotation = Rotation(table, self.turning, self.interleaved) if self.turning else None
        yield kernels.rotate_and_store(queries, keys, values, cache, batch, rotation)
        # What was stored shows in what attention makes of it. The tolerance is not for single 8-bit steps.
        yield REFERENCE.attend(noise(*queries.shape).float(), cache, batch, Scores(0.2 * heads.size**-0.5))


@dataclass(frozen=True)
class Attending:
    name: ClassVar[str] = "attend"
    heads: Heads
    windowed: bool
    capped: bool
    has_sinks: bool
    ahead: int = 0

    def results(self, kernels: Kernels, noise: Noise) -> Iterator[Tensor]:
        heads, window, softcap = self.heads, 50 if self.windowed else None, 3.0 if self.capped else None
        sinks = noise(heads.heads).float() if self.has_sinks else None
        scores = Scores(heads.size**-0.5, window, softcap, sinks, self.ahead)
        for sizes in _BATCHES:
            batch = scattered_batch(sizes, 16, noise.device)
            cache = heads.empty_cache(batch)
            every_slot = replace(batch, slots=torch.arange(16 * len(cache), device=noise.device))
            keys, values = noise(2, 16 * len(cache), heads.kv_heads * heads.size)
            REFERENCE.rotate_and_store(keys, keys, values, cache, every_slot, None)
            yield kernels.attend(noise(len(batch.slots), heads.heads * heads.size), cache, batch, scores)


@dataclass(frozen=True)
class Choosing:
    name: ClassVar[str] = "route"
    experts: int
    routing: Routing
    prefers: bool

    def results(self, kernels: Kernels, noise: Noise) -> Iterator[Tensor]:
        preference = noise(self.experts).float() if self.prefers else None
        # Steps that are exact in 16 bits, in a random order: either of two equal scores would be a right choice.
        logits = ((noise(5, self.experts).float().argsort() - self.experts // 2) / 64).to(noise.dtype)
        routes = kernels.route(logits, self.routing, preference)
        yield from (routes.weights, routes.experts, routes.pairs, routes.bounds)


@dataclass(frozen=True)
class Feeding:
    name: ClassVar[str] = "feed_experts"
    formats: tuple[Format, ...]
    hidden_size: int
    expert_size: int
    activation: Activation
    biased: bool

    def results(self, kernels: Kernels, noise: Noise) -> Iterator[Tensor]:
        shapes = [(self.expert_size, self.hidden_size)] * 2 + [(48, self.expert_size)]
        matrices = {
            number: [noise.matrix(format, *shape) for format, shape in zip(self.formats, shapes, strict=True)]
            for number in (0, 2)
        }
        biases = [noise(3, rows).float() for rows, _ in shapes] if self.biased else []
        experts = expert_weights(matrices, 3, noise.device)
        for tokens in (1, 8, 50):
            x, out = noise(tokens, self.hidden_size), noise(2 * tokens, 48).zero_()
            routes = REFERENCE.route(noise(tokens, 3), Routing(2), None)
            kernels.feed_experts(x, experts, biases, routes, self.activation, out)
            yield out


@dataclass(frozen=True)
class Summing:
    name: ClassVar[str] = "weighted_sum"
    used: int
    width: int

    def results(self, kernels: Kernels, noise: Noise) -> Iterator[Tensor]:
        yield kernels.weighted_sum(noise(3 * self.used, self.width), noise(3, self.used).float())


@dataclass(frozen=True)
class Convolving:
    name: ClassVar[str] = "convolve"
    taps: int
    channels: int
    silu: bool

    def results(self, kernels: Kernels, noise: Noise) -> Iterator[Tensor]:
        batch = scattered_batch(_CARRIED, 16, noise.device)
        states = noise(3 * len(_CARRIED), self.taps - 1, self.channels).float()
        x, taps = noise(len(batch.slots), self.channels), noise(self.taps, self.channels).float()
        yield kernels.convolve(x, taps, states, batch, self.silu)
        yield states


@dataclass(frozen=True)
class Recurring:
    name: ClassVar[str] = "delta_rule"
    heads: DeltaHeads

    def results(self, kernels: Kernels, noise: Noise) -> Iterator[Tensor]:
        batch, heads = scattered_batch(_CARRIED, 16, noise.device), self.heads
        states = noise(3 * len(_CARRIED), heads.value_heads, heads.key_size, heads.value_size).float()
        decays, rates = (noise(len(batch.slots), heads.value_heads).float().sigmoid() for _ in range(2))
        yield kernels.delta_rule(noise(len(batch.slots), sum(heads.widths)), decays.log(), rates, states, batch, heads)
        yield states
