"""The GPU's table: Triton's kernel for each step and format that is named, and the reference for the rest."""

from collections.abc import Collection, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ragserve.kernels.cuda import attention, experts, pointwise, products, recurrence
from ragserve.kernels.cuda.card import Card
from ragserve.kernels.table import REFERENCE, Kernels
from ragserve.weights.formats import Matrix


def cuda_kernels(card: Card, names: Collection[str], replayable: bool = False) -> Kernels:
    """It is `replayable` only if `names` has all that the model uses."""

    def multiply(x: Tensor, matrices: Sequence[Matrix]) -> list[Tensor]:
        outputs: dict[int, Tensor] = {}
        for format in dict.fromkeys(matrix.format for matrix in matrices):
            alike = [place for place, matrix in enumerate(matrices) if matrix.format == format]
            fused = partial(products.products, card) if format.name in names else REFERENCE.products
            for start in range(0, len(alike), products.MOST_FUSED):
                places = alike[start : start + products.MOST_FUSED]
                outputs.update(zip(places, fused(x, [matrices[place] for place in places]), strict=True))
        return [outputs[place] for place in range(len(matrices))]

    def dequantize(matrix: Matrix, dtype: torch.dtype) -> Tensor:
        return products.dequantize(matrix, dtype) if matrix.format.name in names else matrix.dense(dtype)

    steps: dict[str, Any] = {
        "rms_norm": pointwise.rms_norm,
        "gate": pointwise.gate,
        "rotate_and_store": attention.rotate_and_store,
        "attend": partial(attention.attend, card),
        "route": experts.route,
        "feed_experts": partial(experts.feed_experts, card),
        "convolve": recurrence.convolve,
        "delta_rule": recurrence.delta_rule,
    }
    return Kernels(
        name=f"triton ({', '.join(sorted(names))})",
        products=multiply,
        dequantize=dequantize,
        expands=lambda matrix: matrix.format.name not in names,
        gathers_pages="attend" not in names,
        add_and_norm=pointwise.add_and_norm if "rms_norm" in names else None,
        replayable=replayable,
        **{name: step for name, step in steps.items() if name in names},
    )
