"""The steps between products, each in one sweep over float32 activations."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ragserve.kernels.cpu.instructions import InstructionSet
from ragserve.kernels.cpu.ir import F32, Code, Value, Variable, divide_up, exp
from ragserve.kernels.cpu.jit import compiled
from ragserve.kernels.table import CLAMP_LIMIT, CLAMP_SLOPE, REFERENCE, Activation

_LANES = 16
_JOB_VALUES = 2**14
GATES = ("silu", "gelu_tanh", "sigmoid", "clamped_silu")


def rms_norm(instructions: InstructionSet, x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    x, width = x.contiguous(), weight.shape[0]
    out, runs = torch.empty_like(x), x.numel() // width
    kernel = compiled(_rms_norm, instructions, math.gcd(width, _LANES))
    kernel(runs * width > 4 * _JOB_VALUES, x, weight, out, runs, width, epsilon)
    return out


def _rms_norm(code: Code, instructions: InstructionSet, lanes: int) -> None:
    x, weight, out, runs, width = code.integers(5)
    [epsilon] = code.floats(1)
    with code.shares(runs, divide_up(code.constant(_JOB_VALUES), width)) as run:
        start, squares = run * width * 4, Variable(code.constant(0, F32, lanes))
        with code.loop(0, width * 4, lanes * 4) as at:
            values = code.load(x + start + at, F32, lanes)
            squares.value = code.multiply_add(values, values, squares.value)
        scale = code.constant(1, F32) / code.on_floats("sqrt", squares.value.sum() / width.to(F32) + epsilon)
        with code.loop(0, width * 4, lanes * 4) as at:
            values = code.load(x + start + at, F32, lanes)
            code.store(out + start + at, values * scale * code.load(weight + at, F32, lanes))


def gate(instructions: InstructionSet, gates: Tensor, values: Tensor, activation: Activation) -> Tensor:
    """May overwrite `gates`."""
    if sweep(instructions, activation, gates, gates, values):
        return gates
    return REFERENCE.gate(gates, values, activation)


def gated(x: Value, value: Value, activation: Activation) -> Value:
    code = x.code
    if activation == "clamped_silu":
        x, value = code.min(x, CLAMP_LIMIT), code.max(code.min(value, CLAMP_LIMIT), -CLAMP_LIMIT) + 1.0
    # Each is made of a logistic function, since (1 + tanh(y)) / 2 is the logistic function of 2y.
    if activation == "gelu_tanh":
        slope = x * (x * x * 0.044715 + 1.0) * (2 * math.sqrt(2 / math.pi))
    else:
        slope = x * CLAMP_SLOPE if activation == "clamped_silu" else x
    return (value if activation == "sigmoid" else x * value) / (exp(slope * -1.0) + 1.0)


def add_and_gelu(instructions: InstructionSet, x: Tensor, bias: Tensor) -> Tensor:
    sweep(instructions, "add_and_gelu", x := x.contiguous(), x, bias)
    return x


def _gelu(x: Value) -> Value:
    square = x.code.min(x * x, 25.0)  # The normal distribution as a logistic function, fitted to within 2e-5.
    slope = ((square * 1.642571e-5 + 5.208479e-4) * square - 0.07349842) * square - 1.59535
    return x / (exp(x * slope) + 1.0)


def weighted_sum(instructions: InstructionSet, outputs: Tensor, weights: Tensor) -> Tensor:
    (tokens, used), width, weights = weights.shape, outputs.shape[1], weights.contiguous()
    out = torch.empty(tokens, width)
    kernel = compiled(_weighted_sum, instructions, math.gcd(width, 4 * _LANES))
    kernel(outputs.numel() > 4 * _JOB_VALUES, outputs, weights, out, tokens, used, width * 4)
    return out


def _weighted_sum(code: Code, instructions: InstructionSet, lanes: int) -> None:
    outputs, weights, out, tokens, used, row_bytes = code.integers(6)
    with code.jobs(tokens) as (token, _), code.loop(0, row_bytes, lanes * 4) as at:
        total = Variable(code.constant(0, F32, lanes))
        with code.loop(token * used, (token + 1) * used) as pair:
            values = code.load(outputs + pair * row_bytes + at, F32, lanes)
            total.value = code.multiply_add(values, code.load(weights + pair * 4, F32), total.value)
        code.store(out + token * row_bytes + at, total.value)


def dot(instructions: InstructionSet, x: Tensor, vector: Tensor) -> Tensor:
    x, out, kernel = x.contiguous(), torch.empty(len(x), 1), compiled(_dot, instructions, math.gcd(len(vector), _LANES))
    kernel(x.numel() > 4 * _JOB_VALUES, x, vector, out, len(x), vector.nbytes)
    return out


def _dot(code: Code, instructions: InstructionSet, lanes: int) -> None:
    x, vector, out, tokens, row_bytes = code.integers(5)
    with code.jobs(tokens) as (token, _):
        total = Variable(code.constant(0, F32, lanes))
        with code.loop(0, row_bytes, lanes * 4) as at:
            total.value += code.load(x + token * row_bytes + at, F32, lanes) * code.load(vector + at, F32, lanes)
        code.store(out + token * 4, total.value.sum())


def _softplus(x: Value) -> Value:
    """With log(1 + y) as twice the series of atanh(y / (2 + y))."""
    y = exp(x.code.on_floats("fabs", x) * -1.0)
    ratio, series = y / (y + 2.0), x.code.constant(0, F32)
    for power in range(13, 0, -2):
        series = series * ratio * ratio + 2 / power
    return x.code.max(x, 0.0) + series * ratio


# Each takes its tensors, and then `alpha` or the number that stands for its second tensor.
_SWEEPS: dict[str, Callable[..., Value]] = {
    "copy": lambda x, _: x,
    "clone": lambda x, _: x,
    "add": lambda x, y, alpha=1.0: x.code.multiply_add(y, alpha, x),
    "mul": lambda x, y, _=None: x * y,
    "div": lambda x, y, _=None: x / y,
    "logistic": lambda x, _: gated(x, x.code.constant(1, F32), "sigmoid"),
    "softplus": lambda x, _: _softplus(x),
    "add_and_gelu": lambda x, bias, _: _gelu(x + bias),
    **{name: lambda x, value, _, name=name: gated(x, value, name) for name in GATES},
}
EXACT_SWEEPS = ("copy", "clone", "add", "mul", "div")
"""These give the very bits of torch's operations of the same names."""


def activate(instructions: InstructionSet, name: str, x: Tensor) -> Tensor:
    x, out = x.contiguous(), torch.empty(x.shape)
    sweep(instructions, name, out, x)
    return out


def sweep(instructions: InstructionSet, name: str, out: Tensor, *operands: Any, alpha: float = 1, **more: Any) -> bool:
    """Sets `out`, value by value. Says whether there is a kernel for these operands."""
    if name not in _SWEEPS or more or not 0 < out.dim() <= 3:
        return False
    if name == "copy" and out.dtype == operands[0].dtype == torch.int64 and operands[0].is_contiguous():
        out, operands = out.view(torch.float32), (operands[0].view(torch.float32),)
    tensors = [own.expand(out.shape)[(None,) * (3 - out.dim())] for own in (out, *operands) if isinstance(own, Tensor)]
    if any(own.dtype != torch.float32 or own.stride(2) > 1 for own in tensors):
        return False
    number = next((alpha * own for own in operands if not isinstance(own, Tensor)), alpha)
    kernel = compiled(_sweep, instructions, name, math.gcd(out.shape[-1], 2 * _LANES), *(t.stride(2) for t in tensors))
    places = (value for own in tensors for value in (own, own.stride(0), own.stride(1)))
    kernel(out.numel() > 2 * _JOB_VALUES, *tensors[0].shape, *places, number)
    return True


def _sweep(code: Code, instructions: InstructionSet, name: str, lanes: int, *steps: int) -> None:
    """A tensor's step from one column to the next is 1, or 0 if one value stands for them all."""
    (planes, rows, width), places, [number] = code.integers(3), [code.integers(3) for _ in steps], code.floats(1)
    with code.jobs(planes * rows) as (job, _), code.loop(0, width, lanes) as column:
        out, *inputs = (
            start + (job // rows * plane + job % rows * row + column * step) * 4
            for (start, plane, row), step in zip(places, steps, strict=True)
        )
        values = (code.load(address, F32, lanes * step) for address, step in zip(inputs, steps[1:], strict=True))
        result = _SWEEPS[name](*values, number)
        code.store(out, result if result.lanes else result.spread(lanes))
