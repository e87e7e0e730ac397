"""What Gemm and Wgrad share: the order of tiles, the reduction loop, and the launch."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import triton
import triton.language as tl

from moe_gemm.kernels.contract import BuildError, Launch
from moe_gemm.kernels.triton import tiles
from moe_gemm.kernels.triton.int4 import Nibbles, load_int4
from moe_gemm.kernels.triton.launch import Kernel
from moe_gemm.kernels.triton.matrix import element, load, load_rows, source_rows
from moe_gemm.kernels.triton.numerics import INTERPRETED, decode_fp8
from moe_gemm.kernels.triton.target import FP8_DTYPES, Target
from moe_gemm.kernels.triton.tiles import Tile, Work


@dataclass(frozen=True)
class Loop:
    """The compile-time policies of the reduction loop."""

    a: str  # how each operand is accessed
    b: str
    over_rows: bool = False  # reduces the operands' rows rather than their columns
    paired: bool = False  # the tile is two halves, from distant rows of b
    precision: str = "ieee"
    promote: int | None = None  # FP8: terms after which the MMA's partial sums move to fp32
    fnuz: bool = False
    nibbles: Nibbles | None = None
    stages: int | None = None  # if given, loads that do not feed the MMA directly are pipelined too


Built = tuple[Kernel, Callable[[Any], None]]


def operand_traits(dtype: torch.dtype, fast_accum: bool, target: Target) -> dict[str, Any]:
    """The fields of `Work` that follow from the operands' dtype."""
    widened = dtype in FP8_DTYPES and dtype != target.fp8
    return {
        "itemsize": 2 if widened else dtype.itemsize,
        "decoded": widened,
        "promoted": dtype == target.fp8 and target.capability == 90 and not fast_accum,
    }


def programs(tile: Tile, count: int, num_sms: int | None, target: Target) -> int:
    """For at most `count` tiles. More programs than `num_sms` would spread over more SMs."""
    if num_sms is None and not tile.persistent and target.backend != "interpreter":
        return min(count, 2**22)
    return min(count, target.sms, num_sms or target.sms)


def plan_product(
    problem: Any, work: Work, target: Target, build: Callable[[Any, Tile, str], Built]
) -> Launch:
    """Builds the chosen tile, or the first smaller one that fits in shared memory."""

    def fit(p: Any, precision: str) -> Launch:
        for tile in tiles.shrinking(tiles.choose(work, target)):
            kernel, run = build(p, tile, precision)
            if kernel.shared <= target.shared:
                return Launch(run, tile.description)
        raise BuildError(f"no tile fits in {target.shared} bytes of shared memory")

    if work.itemsize < 4 or not target.has_tf32:
        return fit(problem, "ieee")
    # torch's setting may change while the plan is cached.
    launches = {_fp32_precision(): fit(problem, _fp32_precision())}

    def run(p: Any) -> None:
        precision = _fp32_precision()
        if precision not in launches:
            launches[precision] = fit(p, precision)
        launches[precision].run(p)

    return Launch(run, launches[_fp32_precision()].description)


def _fp32_precision() -> str:
    return "tf32" if torch.backends.cuda.matmul.fp32_precision == "tf32" else "ieee"


def product_kernel(function: Any, target: Target, tile: Tile) -> Callable[..., Kernel]:
    options = {"num_warps": tile.warps, "num_stages": tile.stages, "maxnreg": tile.registers}
    return functools.partial(Kernel, function, target, TILE=tile, **options)


@triton.jit
def banded(index, height, width, BAND: tl.constexpr):
    """The row and column of a grid's tile, when bands of rows are walked column by column."""
    top = index // (BAND * width) * BAND
    rows = tl.minimum(height - top, BAND)
    index -= top * width
    return top + index % rows, index // rows


@triton.jit
def _accumulate(total, a, b, TILE: tl.constexpr, LOOP: tl.constexpr):
    """Adds `a @ b.T`, or its transpose."""
    if a.dtype == tl.uint8:
        a, b = decode_fp8(a, LOOP.fnuz), decode_fp8(b, LOOP.fnuz)
    if INTERPRETED:  # which multiplies bf16's bits as integers
        a, b = a.to(tl.float32), b.to(tl.float32)
    if TILE.swap:
        a, b = b, a
    return tl.dot(a, b.T, total, input_precision=LOOP.precision, max_num_imprecise_acc=LOOP.promote)


@triton.jit
def _load_b(
    b,
    quantization,
    column,
    k,
    DTYPE: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    LOOP: tl.constexpr,
):
    if LOOP.over_rows:
        block = load(b, k, column, K, N, LOOP.b).T
    elif LOOP.nibbles is None:
        block = load(b, column, k, N, K, LOOP.b)
    elif LOOP.nibbles.transposed:
        block = load_int4(b, quantization, k, column, K, N, DTYPE, LOOP.nibbles).T
    else:
        block = load_int4(b, quantization, column, k, N, K, DTYPE, LOOP.nibbles)
    return block


@triton.jit
def product(
    a, b, quantization, row, column, distance, length, TILE: tl.constexpr, LOOP: tl.constexpr
):
    """The tile of `a @ b.T` (or `a.T @ b`) at `row` and `column`, reduced over `length`.

    A paired loop also returns the tile that lies `distance` columns further.
    """
    N: tl.constexpr = TILE.n // 2 if LOOP.paired else TILE.n
    first = tl.zeros([N, TILE.m] if TILE.swap else [TILE.m, N], tl.float32)
    second = first
    if not LOOP.over_rows:
        rows = source_rows(a, row, TILE.m)
    # An empty reduction takes one step over zeros, which lets the compiler join the loops.
    steps = tl.maximum(tl.cdiv(length, TILE.k), 1)
    tl.assume(steps > 0)
    for step in tl.range(steps, num_stages=LOOP.stages):
        k = step * TILE.k
        if LOOP.over_rows:
            left = load(a, k, row, TILE.k, TILE.m, LOOP.a).T
        else:
            left = load_rows(a, rows, row, k, TILE.k, LOOP.a)
        right = _load_b(b, quantization, column, k, left.dtype, N, TILE.k, LOOP)
        first = _accumulate(first, left, right, TILE, LOOP)
        if LOOP.paired:
            right = _load_b(b, quantization, column + distance, k, left.dtype, N, TILE.k, LOOP)
            second = _accumulate(second, left, right, TILE, LOOP)
    if TILE.swap:
        first, second = first.T, second.T
    return first, second


@triton.jit
def chunk_of(block, INDEX: tl.constexpr, WIDTH: tl.constexpr):
    """`block[:, INDEX * WIDTH:][:, :WIDTH]`, by halving, which moves no data between threads."""
    HALF: tl.constexpr = block.shape[1] // 2
    if WIDTH > HALF:
        chunk = block
    else:
        left, right = block.reshape(block.shape[0], 2, HALF).permute(0, 2, 1).split()
        if INDEX * WIDTH < HALF:
            chunk = chunk_of(left, INDEX, WIDTH)
        else:
            chunk = chunk_of(right, INDEX - HALF // WIDTH, WIDTH)
    return chunk


@triton.jit
def per_column(base, layout, group, column, WIDTH: tl.constexpr):
    columns = column + tl.arange(0, WIDTH)
    values = tl.load(element(base, layout, group, columns), columns < layout.columns, other=0.0)
    return values.to(tl.float32)[None, :]


@triton.jit
def rescale(block, row_scale, scale, scale_layout, group, column):
    if row_scale is not None:
        block *= row_scale[:, None]
    if scale is not None:
        block *= per_column(scale, scale_layout, group, column, block.shape[1])
    return block
