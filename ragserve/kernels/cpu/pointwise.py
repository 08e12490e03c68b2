"""The steps between products, each in one sweep over float32 activations."""

import math

import torch
from torch import Tensor

from ragserve.kernels import reference
from ragserve.kernels.cpu.instructions import InstructionSet
from ragserve.kernels.cpu.ir import F32, Code, Variable, divide_up, exp
from ragserve.kernels.cpu.jit import compiled
from ragserve.kernels.table import CLAMP_LIMIT, CLAMP_SLOPE, Activation

_LANES = 16
_JOB_VALUES = 2**14


def rms_norm(instructions: InstructionSet, x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    x, width = x.contiguous(), weight.shape[0]
    out, runs = torch.empty_like(x), x.numel() // width
    kernel = compiled(_rms_norm, instructions, math.gcd(width, _LANES))
    kernel(runs * width > 4 * _JOB_VALUES, x.data_ptr(), weight.data_ptr(), out.data_ptr(), runs, width, epsilon)
    return out


def _rms_norm(code: Code, instructions: InstructionSet, lanes: int) -> None:
    x, weight, out, runs, width = code.integers(5)
    [epsilon], job_runs = code.floats(1), divide_up(code.constant(_JOB_VALUES), width)
    with (
        code.jobs(divide_up(runs, job_runs)) as (job, _),
        code.loop(job * job_runs, code.min((job + 1) * job_runs, runs)) as run,
    ):
        start, squares = run * width * 4, Variable(code.constant(0, F32, lanes))
        with code.loop(0, width * 4, lanes * 4) as at:
            values = code.load(x + start + at, F32, lanes)
            squares.value = code.multiply_add(values, values, squares.value)
        scale = code.constant(1, F32) / code.on_floats("sqrt", squares.value.sum() / width.to(F32) + epsilon)
        with code.loop(0, width * 4, lanes * 4) as at:
            code.store(
                out + start + at, code.load(x + start + at, F32, lanes) * scale * code.load(weight + at, F32, lanes)
            )


def gate(instructions: InstructionSet, gates: Tensor, values: Tensor, activation: Activation) -> Tensor:
    """May overwrite `gates`."""
    count = gates.numel()
    if activation in ("gelu", "relu") or count % _LANES:
        return reference.gate(gates, values, activation)
    gates, values = gates.contiguous(), values.contiguous()
    compiled(_gate, instructions, activation)(count > 2 * _JOB_VALUES, gates.data_ptr(), values.data_ptr(), count)
    return gates


def _gate(code: Code, instructions: InstructionSet, activation: Activation) -> None:
    gates, values, count = code.integers(3)
    with (
        code.jobs(divide_up(count, _JOB_VALUES)) as (job, _),
        code.loop(job * _JOB_VALUES, code.min((job + 1) * _JOB_VALUES, count), _LANES) as at,
    ):
        x, value = code.load(gates + at * 4, F32, _LANES), code.load(values + at * 4, F32, _LANES)
        if activation == "clamped_silu":
            x, value = code.min(x, CLAMP_LIMIT), code.max(code.min(value, CLAMP_LIMIT), -CLAMP_LIMIT) + 1.0
        # Each is made of a logistic function, since (1 + tanh(y)) / 2 is the logistic function of 2y.
        if activation == "gelu_tanh":
            slope = x * (x * x * 0.044715 + 1.0) * (2 * math.sqrt(2 / math.pi))
        else:
            slope = x * CLAMP_SLOPE if activation == "clamped_silu" else x
        code.store(gates + at * 4, (value if activation == "sigmoid" else x * value) / (exp(slope * -1.0) + 1.0))


def add_and_gelu(instructions: InstructionSet, x: Tensor, bias: Tensor) -> Tensor:
    x, width = x.contiguous(), len(bias)
    kernel = compiled(_add_and_gelu, instructions, math.gcd(width, 4 * _LANES))
    kernel(x.numel() > 2 * _JOB_VALUES, x.data_ptr(), bias.data_ptr(), len(x), width * 4)
    return x


def _add_and_gelu(code: Code, instructions: InstructionSet, lanes: int) -> None:
    inputs, bias, tokens, row_bytes = code.integers(4)
    with code.jobs(tokens) as (token, _), code.loop(0, row_bytes, lanes * 4) as at:
        x = code.load(address := inputs + token * row_bytes + at, F32, lanes) + code.load(bias + at, F32, lanes)
        square = code.min(x * x, 25.0)  # The normal distribution as a logistic function, fitted to within 2e-5.
        slope = ((square * 1.642571e-5 + 5.208479e-4) * square - 0.07349842) * square - 1.59535
        code.store(address, x / (exp(x * slope) + 1.0))


def weighted_sum(instructions: InstructionSet, outputs: Tensor, weights: Tensor) -> Tensor:
    (tokens, used), width, weights = weights.shape, outputs.shape[1], weights.contiguous()
    out = torch.empty(tokens, width)
    kernel = compiled(_weighted_sum, instructions, math.gcd(width, 4 * _LANES))
    addresses = outputs.data_ptr(), weights.data_ptr(), out.data_ptr()
    kernel(outputs.numel() > 4 * _JOB_VALUES, *addresses, tokens, used, width * 4)
    return out


def _weighted_sum(code: Code, instructions: InstructionSet, lanes: int) -> None:
    outputs, weights, out, tokens, used, row_bytes = code.integers(6)
    with code.jobs(tokens) as (token, _), code.loop(0, row_bytes, lanes * 4) as at:
        total = Variable(code.constant(0, F32, lanes))
        with code.loop(token * used, (token + 1) * used) as pair:
            values = code.load(outputs + pair * row_bytes + at, F32, lanes)
            total.value = code.multiply_add(values, code.load(weights + pair * 4, F32), total.value)
        code.store(out + token * row_bytes + at, total.value)
