"""What Gemm and Wgrad share: the order of tiles, the reduction loop, and the launch."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import triton
import triton.language as tl

from moe_gemm.kernels.contract import FP8_DTYPES, BuildError, Launch
from moe_gemm.kernels.triton import tiles
from moe_gemm.kernels.triton.int4 import Nibbles, load_int4
from moe_gemm.kernels.triton.launch import Kernel
from moe_gemm.kernels.triton.matrix import element, load_rows, paired_rows, source_rows
from moe_gemm.kernels.triton.numerics import INTERPRETED, decode_fp8
from moe_gemm.kernels.triton.target import Target
from moe_gemm.kernels.triton.tiles import Tile, Work


@dataclass(frozen=True)
class Loop:
    """The compile-time policies of the reduction loop."""

    a: str  # how each operand is accessed
    b: str
    over_rows: bool = False  # reduces the operands' rows rather than their columns
    paired: bool = False  # the tile's halves come from the two halves of b's rows: gate and up
    precision: str = "ieee"
    promote: int | None = None  # FP8: terms after which the MMA's partial sums move to fp32
    fnuz: bool = False
    drain: bool = False  # each step waits for its MMAs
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


def arithmetic(
    dtype: torch.dtype, work: Work, tile: Tile, precision: str, target: Target
) -> dict[str, Any]:
    """The fields of `Loop` that say how blocks are multiplied."""
    return {
        "precision": "bf16x6" if tile.emulated and precision == "ieee" else precision,
        "promote": min(tile.k, 128) if work.promoted else None,
        "fnuz": dtype == torch.float8_e4m3fnuz,
        # Hopper's MMAs read their first operand's registers while they run, and Triton 3.6 lets
        # the next step's decoding or transposing overwrite them.
        "drain": (work.decoded or precision == "tf32") and target.capability == 90,
    }


def programs(tile: Tile, count: int, num_sms: int | None, target: Target) -> int:
    """For at most `count` tiles. More programs than `num_sms` would spread over more SMs."""
    if num_sms is None and not tile.persistent and target.backend != "interpreter":
        return min(count, 2**22)
    return min(count, target.sms, num_sms or target.sms)


def plan_product(
    problem: Any, work: Work, target: Target, build: Callable[[Any, Tile, str], Built]
) -> Launch | str:
    """Builds the chosen tile, or the first smaller one that fits in shared memory."""

    chosen = tiles.choose(work, target)
    if isinstance(chosen, str):
        return chosen

    def fit(p: Any, precision: str) -> Launch:
        for tile in tiles.shrinking(chosen):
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
    return functools.partial(
        Kernel,
        function,
        target,
        num_warps=tile.warps,
        num_stages=tile.stages,
        TILE=tile,
    )


@triton.jit
def banded(index, height, width, BAND: tl.constexpr):
    """The row and column of a grid's tile, when bands of rows are walked column by column."""
    top = index // (BAND * width) * BAND
    rows = tl.minimum(height - top, BAND)
    index -= top * width
    return top + index % rows, index // rows


@triton.jit
def _accumulate(total, a, b, TILE: tl.constexpr, LOOP: tl.constexpr):
    """Adds `a @ b`, or `b @ a` for a swapped tile."""
    if a.dtype == tl.uint8:
        a, b = decode_fp8(a, LOOP.fnuz), decode_fp8(b, LOOP.fnuz)
    if INTERPRETED:  # which multiplies bf16's bits as integers
        a, b = a.to(tl.float32), b.to(tl.float32)
    if TILE.swap:
        a, b = b, a
    total = tl.dot(a, b, total, input_precision=LOOP.precision, max_num_imprecise_acc=LOOP.promote)
    if LOOP.drain:  # any use of the result makes the compiler wait for it
        total = tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [total], tl.float32, True, 1)
    return total


@triton.jit
def _load_step(
    window, rows, k, column, COLUMNS: tl.constexpr, ACCESS: tl.constexpr, FLIP: tl.constexpr
):
    """A block of a reduction over rows, and the next step's gathered rows.

    Loaded in the step that uses them, the indices would pass through shared memory, which halves
    the speed.
    """
    K: tl.constexpr = rows.shape[0]
    if window.gather is None:
        block = load_rows(window, source_rows(window, k, K), k, column, COLUMNS, ACCESS, FLIP)
    else:
        block = load_rows(window, rows, k, column, COLUMNS, ACCESS, FLIP)
        rows = source_rows(window, k + K, K)
    return block, rows


@triton.jit
def _int4_step(
    window, quantization, n, k, DTYPE: tl.constexpr, TILE: tl.constexpr, NIBBLES: tl.constexpr
):
    if NIBBLES.transposed:
        block = load_int4(window, quantization, k, n, TILE.k, TILE.n, DTYPE, NIBBLES)
    else:
        block = load_int4(window, quantization, n, k, TILE.n, TILE.k, DTYPE, NIBBLES)
    return block.T if NIBBLES.transposed == TILE.swap else block


@triton.jit
def product(a, b, quantization, row, column, length, TILE: tl.constexpr, LOOP: tl.constexpr):
    """The tile of `a @ b.T` (or `a.T @ b`) at `row` and `column`, reduced over `length`."""
    total = tl.zeros([TILE.n, TILE.m] if TILE.swap else [TILE.m, TILE.n], tl.float32)
    if LOOP.over_rows:
        a_rows, b_rows = source_rows(a, 0, TILE.k), source_rows(b, 0, TILE.k)
    elif LOOP.paired:
        a_rows, b_rows = source_rows(a, row, TILE.m), paired_rows(b, column, TILE.n)
    else:
        a_rows, b_rows = source_rows(a, row, TILE.m), source_rows(b, column, TILE.n)
    # An empty reduction takes one step over zeros, which lets the compiler join the loops.
    steps = tl.maximum(tl.cdiv(length, TILE.k), 1)
    tl.assume(steps > 0)
    for step in tl.range(steps, num_stages=LOOP.stages):
        k = step * TILE.k
        if LOOP.over_rows:
            left, a_rows = _load_step(a, a_rows, k, row, TILE.m, LOOP.a, not TILE.swap)
            right, b_rows = _load_step(b, b_rows, k, column, TILE.n, LOOP.b, TILE.swap)
        else:
            left = load_rows(a, a_rows, row, k, TILE.k, LOOP.a, TILE.swap)
            if LOOP.nibbles is None:
                right = load_rows(b, b_rows, column, k, TILE.k, LOOP.b, not TILE.swap)
            else:
                right = _int4_step(b, quantization, column, k, left.dtype, TILE, LOOP.nibbles)
        total = _accumulate(total, left, right, TILE, LOOP)
    return total.T if TILE.swap else total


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
