"""A trial runs one kernel at one model's sizes, on random inputs that are the same each time, by each of its paths.

So two tables can be compared on just what a model will ask of them, and a table can compile all that it will need.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import astuple, dataclass, replace
from typing import Any, Concatenate, ParamSpec

import torch
from torch import Tensor

from ragserve.kernels import table
from ragserve.kernels.carry import Carry
from ragserve.kernels.table import Activation, Batch, DeltaHeads, ExpertWeights, Kernels, Routing, Scores, Span
from ragserve.weights.formats import Format, Matrix

_TOKENS = (1, 5, 33, 193)
# Each sequence's cached and new tokens: a prompt beside an answer, one answer with guesses, and a short one.
_BATCHES = ([(0, 70), (90, 1)], [(200, 3)], [(7, 1), (0, 2)])
_CARRIED = [(0, 19), (30, 1), (15, 2)]


def random_matrix(format: Format, rows: int, columns: int, seed: int = 0, scale: float = 0.01) -> Matrix:
    """Random bytes, but for the blocks' own scales, which are finite and of about this size."""
    generator, layout = torch.Generator().manual_seed(seed), format.layout
    if layout is None:
        values = (scale * torch.randn(rows * columns, generator=generator)).to(format.dtype)
        return Matrix(format, values.view(torch.uint8), rows, columns)
    count = rows * columns // format.block_weights
    blocks = torch.randint(256, (count, format.block_bytes), generator=generator, dtype=torch.uint8)
    for at in {layout.scale_at, layout.offset_at or layout.scale_at}:
        values = scale * torch.randn(count, 1, generator=generator)
        if layout.exponent_scale:
            blocks[:, at : at + 1] = (values.abs().log2() + 128).clamp(2, 254).to(torch.uint8)
        else:
            blocks[:, at : at + 2] = values.half().view(torch.uint8)
    return Matrix(format, blocks.flatten(), rows, columns)


def scattered_batch(sizes: list[tuple[int, int]], page_tokens: int, device: torch.device) -> Batch:
    """Sequences of (cached tokens, new tokens), whose pages are all of a cache's, in no order.

    Of 3 * len(sizes) slots of state, each has three. Where it has several tokens, the last is a guess.
    """
    longest = max(cached + tokens for cached, tokens in sizes)
    count = len(sizes) * -(-longest // page_tokens)
    pages = torch.randperm(count, generator=torch.Generator().manual_seed(count)).view(len(sizes), -1)
    spans: list[Span] = []
    for cached, tokens in sizes:
        spans.append(Span(sum(span.tokens for span in spans), tokens, cached))
    positions = [torch.arange(cached, cached + tokens) for cached, tokens in sizes]
    slots = [own[at // page_tokens] * page_tokens + at % page_tokens for own, at in zip(pages, positions, strict=True)]
    tensors = torch.tensor([astuple(span) for span in spans]), pages, torch.cat(slots), torch.cat(positions)
    carries = [
        Carry(3 * at + at % 2 if cached else -1, 3 * at, max(1, tokens - 1), 3 * at + 2, tokens // 2)
        for at, (cached, tokens) in enumerate(sizes)
    ]
    span_table, pages, all_slots, rotations = (tensor.to(device) for tensor in tensors)
    carry_table = torch.tensor([astuple(carry) for carry in carries]).to(device)
    return Batch(spans, span_table, pages, all_slots, rotations, carries, carry_table)


def expert_weights(matrices: Mapping[int, Sequence[Matrix]], count: int, device: torch.device) -> ExpertWeights:
    """Of `count` experts, those in `matrices`, which are on the device."""
    rows = [[m.data.data_ptr() for m in matrices[number]] if number in matrices else [0] * 3 for number in range(count)]
    memory = sorted((matrix.data for own in matrices.values() for matrix in own), key=torch.Tensor.data_ptr)
    return ExpertWeights(next(iter(matrices.values())), torch.tensor(rows).to(device), memory)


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


@dataclass(frozen=True)
class Heads:
    heads: int
    kv_heads: int
    size: int
    kv: torch.dtype

    def empty_cache(self, batch: Batch) -> Tensor:
        shape = table.page_shape(self.kv_heads, 16, self.size, self.kv)
        return batch.pages.new_zeros(batch.pages.numel(), *shape, dtype=self.kv)


Results = Iterator[Tensor]
Formats = tuple[Format, ...]
Sizes = ParamSpec("Sizes")
_RUNS: dict[str, Callable[..., Results]] = {}


@dataclass(frozen=True)
class Trial:
    """A call of the function below that is named for this `kernel` of the table. It is plain data, and can be sent."""

    kernel: str
    sizes: tuple[Any, ...]
    options: tuple[tuple[str, Any], ...]

    @property
    def name(self) -> str:
        """Products pass or fail by their format."""
        return self.sizes[0].name if self.kernel == "products" else self.kernel

    def results(self, kernels: Kernels, noise: Noise) -> Results:
        return _RUNS[self.kernel](kernels, noise, *self.sizes, **dict(self.options))


def _trial(run: Callable[Concatenate[Kernels, Noise, Sizes], Results]) -> Callable[Sizes, Trial]:
    _RUNS[run.__name__] = run
    return lambda *sizes, **options: Trial(run.__name__, sizes, tuple(options.items()))


@_trial
def products(kernels: Kernels, noise: Noise, format: Format, columns: int, /) -> Results:
    matrices = [noise.matrix(format, rows, columns) for rows in (48, 16)]
    yield kernels.dequantize(matrices[1], noise.dtype)
    for tokens in _TOKENS:
        yield from kernels.products(noise(tokens, columns), matrices)


@_trial
def rms_norm(kernels: Kernels, noise: Noise, width: int) -> Results:
    x, branch, weight = noise(3, 2 * width), noise(3, 2 * width), noise(width).float()
    yield kernels.rms_norm(x, weight, 1e-5)
    if kernels.add_and_norm:
        yield kernels.add_and_norm(x, branch, 0.5, weight, 1e-5)
    else:
        yield kernels.rms_norm(x.add_(branch, alpha=0.5), weight, 1e-5)
    yield x


@_trial
def gate(kernels: Kernels, noise: Noise, width: int, activation: Activation) -> Results:
    yield kernels.gate(noise(3, width), noise(3, width), activation)


@_trial
def rotate_and_store(kernels: Kernels, noise: Noise, heads: Heads, turning: int, interleaved: bool) -> Results:
    """`turning` is how many of a head's values are rotated."""
    batch = scattered_batch([(14, 3), (30, 1)], 16, noise.device)
    cache, angles = heads.empty_cache(batch), noise(31, 2, heads.size).float()
    angles[:, 0, turning:], angles[:, 1, turning:] = 1, 0
    queries, keys, values = (noise(4, n * heads.size) for n in (heads.heads, heads.kv_heads, heads.kv_heads))
    rotation = table.Rotation(angles, turning, interleaved) if turning else None
    yield kernels.rotate_and_store(queries, keys, values, cache, batch, rotation)
    # What was stored shows in what attention makes of it. The tolerance is not for single 8-bit steps.
    yield table.attend(noise(*queries.shape).float(), cache, batch, Scores(0.2 * heads.size**-0.5))


@_trial
def attend(
    kernels: Kernels, noise: Noise, heads: Heads, windowed: bool, capped: bool, has_sinks: bool, ahead: int = 0
) -> Results:
    sinks = noise(heads.heads).float() if has_sinks else None
    scores = Scores(heads.size**-0.5, 50 if windowed else None, 3.0 if capped else None, sinks, ahead)
    for sizes in _BATCHES:
        batch = scattered_batch(sizes, 16, noise.device)
        cache = heads.empty_cache(batch)
        every_slot = replace(batch, slots=torch.arange(16 * len(cache), device=noise.device))
        keys, values = noise(2, 16 * len(cache), heads.kv_heads * heads.size)
        table.rotate_and_store(keys, keys, values, cache, every_slot, None)
        yield kernels.attend(noise(len(batch.slots), heads.heads * heads.size), cache, batch, scores)


@_trial
def route(kernels: Kernels, noise: Noise, experts: int, routing: Routing, prefers: bool) -> Results:
    preference = noise(experts).float() if prefers else None
    # Steps that are exact in 16 bits, in a random order: either of two equal scores would be a right choice.
    logits = ((noise(5, experts).float().argsort() - experts // 2) / 64).to(noise.dtype)
    routes = kernels.route(logits, routing, preference)
    yield from (routes.weights, routes.experts, routes.pairs, routes.bounds)


@_trial
def feed_experts(
    kernels: Kernels, noise: Noise, formats: Formats, width: int, size: int, activation: Activation, biased: bool
) -> Results:
    """Tokens have that `width`, and an expert widens them to its `size`."""
    shapes = [(size, width), (size, width), (48, size)]
    matrices = {
        number: [noise.matrix(format, *shape) for format, shape in zip(formats, shapes, strict=True)]
        for number in (0, 2)
    }
    biases = [noise(3, rows).float() for rows, _ in shapes] if biased else []
    experts = expert_weights(matrices, 3, noise.device)
    for tokens in (1, 8, 50):
        x, out = noise(tokens, width), noise(2 * tokens, 48).zero_()
        routes = table.route(noise(tokens, 3), Routing(2), None)
        kernels.feed_experts(x, experts, biases, routes, activation, out)
        yield out


@_trial
def weighted_sum(kernels: Kernels, noise: Noise, used: int, width: int) -> Results:
    yield kernels.weighted_sum(noise(3 * used, width), noise(3, used).float())


@_trial
def convolve(kernels: Kernels, noise: Noise, taps: int, channels: int, silu: bool) -> Results:
    batch = scattered_batch(_CARRIED, 16, noise.device)
    states = noise(3 * len(_CARRIED), taps - 1, channels).float()
    yield kernels.convolve(noise(len(batch.slots), channels), noise(taps, channels).float(), states, batch, silu)
    yield states


@_trial
def delta_rule(kernels: Kernels, noise: Noise, heads: DeltaHeads) -> Results:
    batch = scattered_batch(_CARRIED, 16, noise.device)
    states = noise(3 * len(_CARRIED), heads.value_heads, heads.key_size, heads.value_size).float()
    decays, rates = (noise(len(batch.slots), heads.value_heads).float().sigmoid() for _ in range(2))
    yield kernels.delta_rule(noise(len(batch.slots), sum(heads.widths)), decays.log(), rates, states, batch, heads)
    yield states
