"""Random inputs for kernels, on which one table can be held to another."""

from collections.abc import Mapping, Sequence
from dataclasses import astuple

import torch

from ragserve.kernels.carry import Carry
from ragserve.kernels.table import Batch, ExpertWeights, Span
from ragserve.weights.formats import Format
from ragserve.weights.matrix import Matrix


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
