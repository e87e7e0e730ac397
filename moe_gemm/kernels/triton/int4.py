"""Decodes blocks of an INT4 weight in registers. `contract.Int4` has the formats."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import triton
import triton.language as tl

from moe_gemm.kernels.triton.matrix import element, load
from moe_gemm.kernels.triton.numerics import narrow


@dataclass(frozen=True)
class Nibbles:
    shuffled: bool
    transposed: bool
    span: int  # a power of two that divides the group size


class Quantization(NamedTuple):
    """Inside a kernel: the weight's scales and zero points."""

    scale: Any
    scale_layout: Any
    zero: Any
    zero_layout: Any
    group_size: Any


@triton.jit
def _parameters(base, layout, group, runs, rows):
    base += tl.cast(group, tl.int64) * layout.group_stride
    inside = rows < tl.where(runs < layout.rows, layout.columns, 0)
    return tl.load(element(base, layout, runs, rows), inside, other=0.0).to(tl.float32)


@triton.jit
def load_int4(
    window,
    quantization,
    row,
    column,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DTYPE: tl.constexpr,
    NIBBLES: tl.constexpr,
):
    """A block of the `[N,K]` weight. A shuffled window has a row for every 16 of the weight."""
    if NIBBLES.shuffled:
        data = load(window, row // 16, column * 8, ROWS // 16, COLUMNS * 8)
        data = data.reshape(ROWS // 16, COLUMNS // 16, 8, 8, 2)  # n/16, k/16, n%8, k%8, k/8%2
        codes = tl.join(data & 15, data >> 4).permute(0, 5, 2, 1, 4, 3)
    else:
        data = load(window, row, column // 2, ROWS, COLUMNS // 2) ^ 0x88
        codes = tl.join(data & 15, data >> 4)
    # In the last bits of 2**23, an integer is a float without the slow conversion.
    bits = codes.reshape(ROWS, COLUMNS).to(tl.int32) | 0x4B000000
    q = bits.to(tl.float32, bitcast=True) - (2**23 + 8)

    rows = row + tl.arange(0, ROWS)
    SPAN: tl.constexpr = min(NIBBLES.span, COLUMNS)
    if SPAN == COLUMNS:
        runs = column // quantization.group_size
    else:
        rows = rows[:, None]
        runs = (column + SPAN * tl.arange(0, COLUMNS // SPAN)[None, :]) // quantization.group_size
        q = q.reshape(ROWS, COLUMNS // SPAN, SPAN)
    scale = _parameters(quantization.scale, quantization.scale_layout, window.group, runs, rows)
    zero = _parameters(quantization.zero, quantization.zero_layout, window.group, runs, rows)
    weight = q * tl.expand_dims(scale, -1) + tl.expand_dims(zero, -1)
    return narrow(weight, DTYPE).reshape(ROWS, COLUMNS)
