"""The steps between products, each in one launch."""

import triton
import triton.language as tl
from torch import Tensor

from ragserve.kernels.table import CLAMP_LIMIT, CLAMP_SLOPE, Activation

_VALUES = 1024  # To a program.


@triton.jit(do_not_specialize=["runs"])
def rms_norm_kernel(x, branch, weight, out, stride, runs, width, scale, epsilon, padded: tl.constexpr):
    token, run, at = tl.program_id(0), tl.program_id(1), tl.arange(0, padded)
    own, packed = x + token * stride + run * width + at, (token * runs + run) * width + at
    values = tl.load(own, at < width, other=0.0).to(tl.float32)
    if branch is not None:
        values += scale * tl.load(branch + packed, at < width, other=0.0).to(tl.float32)
        tl.store(own, values, at < width)
    normed = values * tl.rsqrt(tl.sum(values * values) / width + epsilon) * tl.load(weight + at, at < width)
    tl.store(out + packed, normed, at < width)


def rms_norm(x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    return add_and_norm(x, None, 1.0, weight, epsilon)


def add_and_norm(x: Tensor, branch: Tensor | None, scale: float, weight: Tensor, epsilon: float) -> Tensor:
    out, width, branch = x.new_empty(x.shape), weight.shape[0], None if branch is None else branch.contiguous()
    runs, padded = x.shape[1] // width, triton.next_power_of_2(width)
    rms_norm_kernel[x.shape[0], runs](x, branch, weight, out, x.stride(0), runs, width, float(scale), epsilon, padded)
    return out


@triton.jit
def logistic(x):
    return 1 / (1 + tl.exp(tl.minimum(-x, 80.0)))


@triton.jit
def gate_kernel(
    gates, values, out, gate_stride, value_stride, width,
    activation: tl.constexpr, limit: tl.constexpr, slope: tl.constexpr, count: tl.constexpr,
):  # fmt: skip
    token, at = tl.program_id(0), tl.program_id(1) * count + tl.arange(0, count)
    x = tl.load(gates + token * gate_stride + at, at < width).to(tl.float32)
    value = tl.load(values + token * value_stride + at, at < width).to(tl.float32)
    if activation == "silu":
        x *= logistic(x)
    elif activation == "gelu_tanh":  # (1 + tanh(y)) / 2 is the logistic function of 2y.
        x *= logistic(1.5957691216057308 * x * (1 + 0.044715 * x * x))
    elif activation == "gelu":
        x *= (1 + tl.erf(x * 0.7071067811865476)) / 2
    elif activation == "relu":
        x = tl.maximum(x, 0.0)
    elif activation == "sigmoid":
        x = logistic(x)
    else:
        tl.static_assert(activation == "clamped_silu")
        x, value = tl.minimum(x, limit), tl.minimum(tl.maximum(value, -limit), limit) + 1
        x *= logistic(slope * x)
    tl.store(out + token * width + at, x * value, at < width)


def gate(gates: Tensor, values: Tensor, activation: Activation) -> Tensor:
    (tokens, width), out = gates.shape, gates.new_empty(gates.shape)
    gate_kernel[tokens, -(-width // _VALUES)](
        gates, values, out, gates.stride(0), values.stride(0), width, activation, CLAMP_LIMIT, CLAMP_SLOPE, _VALUES
    )
    return out
