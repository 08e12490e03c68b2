"""The tables of kernels that this machine can run. Without a GPU, Triton's run in its interpreter."""

from dataclasses import fields, replace

import pytest
import torch

from ragserve.device import open_device
from ragserve.kernels.cpu import cpu_kernels, instructions
from ragserve.kernels.cuda.card import Card
from ragserve.kernels.table import Kernels
from ragserve.weights.formats import QUANTIZED, RECODED

TABLES = [*(option.name for option in instructions.supported() if option is not instructions.PORTABLE), "triton"]
EVERY_KERNEL = [*(field.name for field in fields(Kernels)), *(format.name for format in QUANTIZED + RECODED)]
INTERPRETED = Card("the interpreter", 86, 12)


def make_table(name, card=INTERPRETED):
    """A table, and the device that its tensors go on."""
    if name != "triton":
        return cpu_kernels(name), torch.device("cpu")
    pytest.importorskip("triton")
    from ragserve.kernels.cuda.table import cuda_kernels

    if torch.accelerator.is_available():
        device = open_device("cuda")
        return cuda_kernels(device.card, EVERY_KERNEL, replayable=True), device.torch_device
    from triton.runtime.interpreter import interpreter_builder as builder

    # A third of its time goes on checks for overflow whose results it ignores.
    builder.options = replace(builder.options, sanitize_overflow=False)
    return cuda_kernels(card, EVERY_KERNEL, replayable=True), torch.device("cpu")
