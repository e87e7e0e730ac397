"""Quantization to FP8. Each program reads its block twice, the second time from the cache."""

import torch
import triton
import triton.language as tl

from moe_gemm.kernels.contract import GroupSum, Launch, QuantizeColumns, QuantizeRows
from moe_gemm.kernels.triton.launch import Kernel, Pointer, Scalar
from moe_gemm.kernels.triton.matrix import (
    Window,
    by_pointer,
    element,
    is_aligned,
    load,
    load_rows,
    source_rows,
    store,
)
from moe_gemm.kernels.triton.numerics import encode_fp8, magnitude
from moe_gemm.kernels.triton.reduce import TILE_ROWS, Reduction, largest_magnitudes, tile_rows
from moe_gemm.kernels.triton.schedule import TABLE, Schedule, group_rows, group_tiles, tile_count
from moe_gemm.kernels.triton.target import Target

_HEIGHT = tl.constexpr(16)  # of the tiles that tell a row its group
_CACHED_ROWS = 4096  # of an average group, up to which its strips stay in L2 between the two reads


def _row_block(width: int) -> tuple[int, int, int]:
    """Rows, columns and warps. Long rows get large programs, so that few are open in the cache."""
    return (4, 512, 4) if width <= 1536 else (1, 2048, 4) if width <= 4096 else (1, 8192, 16)


def plan_rows(problem: QuantizeRows, target: Target) -> Launch:
    p, (rows, width) = problem, problem.out.shape
    hints = is_aligned(p.x) and is_aligned(p.out)
    x, out, fold = by_pointer(p.x, hints), by_pointer(p.out, hints), by_pointer(p.fold, hints)
    height, step, warps = _row_block(width)
    schedule, programs, groups = None, triton.cdiv(rows, height), 1
    if p.sizes is not None and (p.fold is not None or p.slab):
        groups = len(p.sizes)
        schedule = Schedule(target, p.sizes, groups, rows, p.slab, _HEIGHT.value)
        programs = schedule.most_tiles * (_HEIGHT.value // height)
    kernel = Kernel(
        _quantize_rows,
        target,
        programs,
        (
            x.memory,
            p.gather,
            fold.memory,
            p.limit,
            TABLE if schedule else None,
            out.memory,
            p.scale,
        ),
        num_warps=warps,
        x_layout=x.layout,
        fold_layout=fold.layout,
        out_layout=out.layout,
        scale_stride=Scalar(p.scale.stride(0), "i64"),
        groups=groups,
        ROWS=height,
        STEP=step,
        FNUZ=p.out.dtype == torch.float8_e4m3fnuz,
    )

    def run(p: QuantizeRows) -> None:
        table = None if schedule is None else schedule(p.sizes, p.x.device)
        kernel(p.x, p.gather, p.fold, p.limit, table, p.out, p.scale)

    return Launch(run, f"{height}x{step} at a time")


def plan_columns(problem: QuantizeColumns, target: Target) -> Launch:
    p, (groups, width) = problem, problem.scale.shape
    rows = len(p.x if p.gather is None else p.gather)
    x, out = by_pointer(p.x), by_pointer(p.out, ragged=False)
    scale = by_pointer(p.scale, hints=False)
    height, columns, warps = TILE_ROWS.value, 64, 8
    programs = groups * triton.cdiv(width, columns)

    def largest(p: QuantizeColumns, peaks: torch.Tensor) -> GroupSum:
        return GroupSum(p.x, p.sizes, peaks, p.slab, p.gather)

    reduction = None
    if rows > _CACHED_ROWS * groups or (programs < target.sms and rows > _CACHED_ROWS):
        reduction = Reduction(
            largest(p, p.scale.new_empty(groups, width, device="meta")), target, True
        )
        warps = 4
        programs = max(groups, reduction.schedule.most_tiles) * triton.cdiv(width, columns)
    else:
        schedule = Schedule(target, p.sizes, groups, rows, p.slab, TILE_ROWS.value)
    kernel = Kernel(
        _quantize_columns,
        target,
        programs,
        (
            x.memory,
            p.gather,
            TABLE,
            Pointer(torch.float32) if reduction else None,
            out.memory,
            scale.memory,
            p.padded_sizes,
        ),
        num_warps=warps,
        x_layout=x.layout,
        out_layout=out.layout,
        scale_layout=scale.layout,
        groups=groups,
        ROWS=height,
        COLUMNS=columns,
        FNUZ=p.out.dtype == torch.float8_e4m3fnuz,
    )

    def run(p: QuantizeColumns) -> None:
        if reduction is None:
            peaks, table = None, schedule(p.sizes, p.x.device)
        else:
            peaks = p.scale.new_empty(groups, width)
            table = reduction(largest(p, peaks))
        kernel(p.x, p.gather, table, peaks, p.out, p.scale, p.padded_sizes)

    return Launch(run, "in strips" if reduction is None else "in tiles, after a reduction")


@triton.jit
def _scale(peak, FNUZ: tl.constexpr):
    return tl.div_rn(tl.where(peak < 1e-12, 1e-12, peak), 240.0 if FNUZ else 448.0)


@triton.jit
def _encode(value, scale, inverse, DTYPE: tl.constexpr, FNUZ: tl.constexpr):
    # One Newton step rounds as a division does, at a fraction of its cost.
    quotient = value * inverse
    quotient = tl.fma(tl.fma(-quotient, scale, value), inverse, quotient)
    return encode_fp8(quotient, FNUZ) if DTYPE == tl.uint8 else quotient.to(DTYPE)


@triton.jit
def _folded(window, rows, fold, fold_layout, group, column, STEP: tl.constexpr):
    block = load_rows(window, rows, 0, column, STEP, "pointer").to(tl.float32)
    if fold is not None:
        columns = column + tl.arange(0, STEP)[None, :]
        inside = columns < fold_layout.columns
        block *= tl.load(element(fold, fold_layout, group, columns), inside, other=0.0)
    return block


@triton.jit
def _quantize_rows(
    x, gather, fold, limit, table, out, scale,
    x_layout, fold_layout, out_layout, scale_stride, groups,
    ROWS: tl.constexpr, STEP: tl.constexpr, FNUZ: tl.constexpr,
):  # fmt: skip
    if table is None:
        group, start, end = 0, tl.program_id(0) * ROWS, out_layout.rows
    else:
        tile = tl.program_id(0) // (_HEIGHT // ROWS)
        if tile >= tile_count(table, groups):
            return
        group, start, end = tile_rows(table, groups, tile, _HEIGHT)
        start += tl.program_id(0) % (_HEIGHT // ROWS) * ROWS
        if start >= end:
            return
    window = Window(x, x_layout, 0, start, end, gather)
    rows = source_rows(window, 0, ROWS)
    steps = tl.cdiv(x_layout.columns, STEP)
    peaks = tl.zeros([ROWS, STEP], tl.int32)
    for step in range(steps):
        block = _folded(window, rows, fold, fold_layout, group, step * STEP, STEP)
        peaks = tl.maximum(peaks, magnitude(block))
    peak = tl.max(peaks, 1).to(tl.float32, bitcast=True)
    if limit is not None:
        peak = tl.where(peak < float("inf"), tl.minimum(peak, tl.load(limit).to(tl.float32)), peak)
        peak = tl.where(peak < 1e-12, 1e-12, peak)
    row_scale = _scale(peak, FNUZ)
    own = start + tl.arange(0, ROWS)
    tl.store(scale + own.to(tl.int64) * scale_stride, row_scale, own < end)
    row_scale, inverse = row_scale[:, None], tl.div_rn(1.0, row_scale)[:, None]
    for step in range(steps):
        column = (steps - 1 - step) * STEP  # the latest read is the likeliest to be cached
        block = _folded(window, rows, fold, fold_layout, group, column, STEP)
        if limit is not None:
            block = tl.minimum(tl.maximum(block, -peak[:, None]), peak[:, None])
        codes = _encode(block, row_scale, inverse, out.dtype.element_ty, FNUZ)
        store(Window(out, out_layout, 0, start, end, None), 0, column, codes)


@triton.jit
def _describe_group(table, scale, scale_layout, padded_sizes, group, columns, column_scale):
    inside = columns < scale_layout.columns
    tl.store(element(scale, scale_layout, group, columns), column_scale, inside)
    if padded_sizes is not None:
        first_tile, end_tile = group_tiles(table, group)
        tl.store(padded_sizes + group, (end_tile - first_tile) * TILE_ROWS, tl.min(columns) == 0)


@triton.jit
def _given_scale(peaks, width, group, columns, FNUZ: tl.constexpr):
    return _scale(
        tl.load(peaks + group.to(tl.int64) * width + columns, columns < width, other=0.0), FNUZ
    )


@triton.jit
def _quantize_columns(
    x, gather, table, peaks, out, scale, padded_sizes, x_layout, out_layout, scale_layout, groups,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, FNUZ: tl.constexpr,
):  # fmt: skip
    """A program takes a strip of a group, or, given the groups' `peaks`, a strip of a tile."""
    width = x_layout.columns
    blocks = tl.cdiv(width, COLUMNS)
    index, column = tl.program_id(0) // blocks, tl.program_id(0) % blocks * COLUMNS
    columns = column + tl.arange(0, COLUMNS)
    if peaks is None:
        start, end = group_rows(table, index)
        first_tile, end_tile = group_tiles(table, index)
        peak = largest_magnitudes(Window(x, x_layout, 0, start, end, gather), column, ROWS, COLUMNS)
        column_scale = _scale(peak, FNUZ)
        _describe_group(table, scale, scale_layout, padded_sizes, index, columns, column_scale)
    else:
        if index < groups:
            own = _given_scale(peaks, width, index, columns, FNUZ)
            _describe_group(table, scale, scale_layout, padded_sizes, index, columns, own)
        if index >= tile_count(table, groups):
            return
        group, start, end = tile_rows(table, groups, index, TILE_ROWS)
        first_tile, end_tile = index, index + 1
        column_scale = _given_scale(peaks, width, group, columns, FNUZ)
    window = Window(x, x_layout, 0, start, end, gather)
    padded_end = tl.minimum(end_tile * TILE_ROWS, out_layout.rows)
    padded = Window(out, out_layout, 0, first_tile * TILE_ROWS, padded_end, None)
    column_scale, inverse = column_scale[None, :], tl.div_rn(1.0, column_scale)[None, :]
    steps = tl.cdiv(end - start, ROWS)
    for step in range(steps):
        row = (steps - 1 - step) * ROWS
        block = load(window, row, column, ROWS, COLUMNS).to(tl.float32)
        store(
            padded, row, column, _encode(block, column_scale, inverse, out.dtype.element_ty, FNUZ)
        )
