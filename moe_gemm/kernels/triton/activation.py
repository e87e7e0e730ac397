"""`kernels.activation.Activation` and its derivative, inside kernels."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import triton
import triton.language as tl

from moe_gemm.kernels.activation import Activation
from moe_gemm.kernels.triton.launch import Scalar


@dataclass(frozen=True)
class Form:
    """The part of an activation that is compiled in."""

    function: str
    gated: bool
    interleaved: bool
    clamped: bool


class Numbers(NamedTuple):
    """The part that is not."""

    alpha: Any
    limit: Any
    up_offset: Any


def split(activation: Activation) -> tuple[Form, Numbers]:
    function, gated, interleaved, alpha, _, up_offset = activation
    limit = activation.kernel_limit()
    form = Form(function, gated, gated and interleaved, limit != math.inf)
    return form, Numbers(*(Scalar(float(v), "fp32") for v in (alpha, limit, up_offset)))


@triton.jit
def _function(v, alpha, FUNCTION: tl.constexpr):
    """The value and the slope."""
    if FUNCTION == "silu":
        share = tl.sigmoid(alpha * v)
        value = v * share
        slope = share + alpha * value * (1 - share)
    elif FUNCTION == "gelu_tanh":  # (1 + tanh(u)) / 2 is sigmoid(2u)
        TWICE_ROOT: tl.constexpr = 1.5957691216057308  # 2 * sqrt(2 / pi)
        share = tl.sigmoid(TWICE_ROOT * (v + 0.044715 * v * v * v))
        value = v * share
        slope = share + value * (1 - share) * TWICE_ROOT * (1 + 3 * 0.044715 * v * v)
    elif FUNCTION == "gelu":
        share = 0.5 + 0.5 * tl.erf(v * 0.7071067811865476)
        value = v * share
        slope = share + v * 0.3989422804014327 * tl.exp(-0.5 * v * v)
    elif FUNCTION == "relu":
        value = tl.where(v < 0, 0.0, v)
        slope = tl.where(v <= 0, 0.0, 1.0)
    else:
        positive = tl.where(v < 0, 0.0, v)
        value = positive * positive
        slope = 2 * positive
    return value, slope


@triton.jit
def activate(gate, up, numbers, FORM: tl.constexpr):
    """The activation and its derivatives by `gate` and by `up`, which an ungated one ignores."""
    if FORM.clamped:
        limit = numbers.limit
        gate_free, up_free = gate <= limit, tl.abs(up) <= limit
        gate = tl.minimum(gate, limit, tl.PropagateNan.ALL)
        up = tl.clamp(up, -limit, limit, tl.PropagateNan.ALL)
    value, by_gate = _function(gate, numbers.alpha, FORM.function)
    by_up = value
    if FORM.gated:
        up += numbers.up_offset
        value, by_gate = value * up, by_gate * up
    if FORM.clamped:
        by_gate, by_up = tl.where(gate_free, by_gate, 0.0), tl.where(up_free, by_up, 0.0)
    return value, by_gate, by_up
