"""Quantization to FP8. Each block is read twice, the second time from the cache."""

import torch
import triton
import triton.language as tl

from moe_gemm.kernels.contract import (
    FP8_ROW_ALIGNMENT,
    LEAST_PEAK,
    Launch,
    QuantizeColumns,
    QuantizeRows,
)
from moe_gemm.kernels.triton.launch import Kernel, Pointer, Scalar
from moe_gemm.kernels.triton.matrix import (
    Window,
    by_pointer,
    element,
    is_aligned,
    load_rows,
    source_rows,
    store,
)
from moe_gemm.kernels.triton.numerics import magnitude, scaled_fp8
from moe_gemm.kernels.triton.schedule import (
    TABLE,
    Schedule,
    group_tiles,
    tile_count,
    tile_entry,
    tile_rows,
)
from moe_gemm.kernels.triton.target import Target

_LEAST = tl.constexpr(LEAST_PEAK)
_HEIGHT = tl.constexpr(16)  # of the tiles that tell a row its group
_TILE_ROWS = tl.constexpr(FP8_ROW_ALIGNMENT)  # so a group's first tile locates its padded start
# Columns. On AMD, a release covers only its own wave's atomics, so a strip must fit in one wave.
_STRIP = tl.constexpr(64)


def _row_block(width: int, folds: bool) -> tuple[int, int, int]:
    """Rows, columns and warps. Long rows get large programs, so that few are open in the cache."""
    if folds and width <= 8192:  # its rows share the look-up of their group, and its scales
        return (4, 512, 4) if width <= 2048 else (2, 2048, 4)
    return (4, 512, 4) if width <= 1536 else (1, 2048, 4) if width <= 8192 else (1, 8192, 16)


def plan_rows(problem: QuantizeRows, target: Target) -> Launch:
    p, (rows, width) = problem, problem.out.shape
    hints = is_aligned(p.x) and is_aligned(p.out)
    x, out, fold = by_pointer(p.x, hints), by_pointer(p.out, hints), by_pointer(p.fold, hints)
    height, step, warps = _row_block(width, p.fold is not None)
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
    schedule = Schedule(target, p.sizes, groups, rows, p.slab, _TILE_ROWS.value)
    strips = triton.cdiv(width, _STRIP.value)
    kernel = Kernel(
        _quantize_columns,
        target,
        max(groups, schedule.most_tiles) * (strips + 1),
        (x.memory, p.gather, TABLE, Pointer(torch.int32), out.memory, scale.memory, p.padded_sizes),
        num_warps=2,
        x_layout=x.layout,
        out_layout=out.layout,
        scale_layout=scale.layout,
        groups=groups,
        FNUZ=p.out.dtype == torch.float8_e4m3fnuz,
    )
    words = groups * strips * (_STRIP.value + 1) + 1

    def run(p: QuantizeColumns) -> None:
        table, state = schedule(p.sizes, p.x.device), p.x.new_zeros(words, dtype=torch.int32)
        kernel(p.x, p.gather, table, state, p.out, p.scale, p.padded_sizes)

    return Launch(run, "in strips")


@triton.jit
def _scale(peak, FNUZ: tl.constexpr, LEAST: tl.constexpr = _LEAST):
    return tl.div_rn(tl.where(peak < LEAST, LEAST, peak), 240.0 if FNUZ else 448.0)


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
        peak = tl.where(peak < _LEAST, _LEAST, peak)
    row_scale = _scale(peak, FNUZ, _LEAST if fold is None else _LEAST * _LEAST)
    own = start + tl.arange(0, ROWS)
    tl.store(scale + own.to(tl.int64) * scale_stride, row_scale, own < end)
    row_scale, inverse = row_scale[:, None], tl.div_rn(1.0, row_scale)[:, None]
    for step in range(steps):
        column = (steps - 1 - step) * STEP  # the latest read is the likeliest to be cached
        block = _folded(window, rows, fold, fold_layout, group, column, STEP)
        if limit is not None:
            block = tl.minimum(tl.maximum(block, -peak[:, None]), peak[:, None])
        codes = scaled_fp8(block, row_scale, inverse, out.dtype.element_ty, FNUZ)
        store(Window(out, out_layout, 0, start, end, None), 0, column, codes)


@triton.jit
def _describe_group(table, scale, scale_layout, padded_sizes, index, strips, FNUZ: tl.constexpr):
    """Writes a group's padded size, and one strip of its scales if it has no tile to do so."""
    group, columns = index // strips, index % strips * _STRIP + tl.arange(0, _STRIP)
    first_tile, end_tile = group_tiles(table, group)
    empty = columns < tl.where(first_tile == end_tile, scale_layout.columns, 0)
    tl.store(element(scale, scale_layout, group, columns), _scale(0.0, FNUZ), empty)
    if padded_sizes is not None:
        tl.store(padded_sizes + group, (end_tile - first_tile) * _TILE_ROWS, index % strips == 0)


@triton.jit
def _quantize_columns(
    x, gather, table, state, out, scale, padded_sizes, x_layout, out_layout, scale_layout, groups,
    FNUZ: tl.constexpr,
):  # fmt: skip
    """A program measures a tile in one strip of a group, and converts the tile to its left.

    `state` starts as zeros. It holds each strip's peaks, then how many of each strip's tiles are
    measured, then a counter. The counter numbers the programs as they start, so each waits only for
    programs that are already running. Integer maxima are the same in any order.
    """
    strips = tl.cdiv(x_layout.columns, _STRIP)
    measured = state + groups.to(tl.int64) * strips * _STRIP
    index = tl.atomic_add(measured + groups * strips, 1, sem="relaxed")
    if index < groups * strips:
        _describe_group(table, scale, scale_layout, padded_sizes, index, strips, FNUZ)
    if index // (strips + 1) >= tile_count(table, groups):
        return
    group, first_tile, start, end = tile_entry(table, groups, index // (strips + 1))
    tiles, index = tl.cdiv(end - start, _TILE_ROWS), index - first_tile * (strips + 1)
    strip, row, within = index // tiles, index % tiles * _TILE_ROWS, tl.arange(0, _STRIP)
    window = Window(x, x_layout, 0, start, end, gather)
    rows, own = source_rows(window, row, _TILE_ROWS), group.to(tl.int64) * strips + strip
    if strip < strips:
        fresh = load_rows(window, rows, row, strip * _STRIP, _STRIP, "pointer")
        tl.atomic_max(state + own * _STRIP + within, tl.max(magnitude(fresh), 0), sem="relaxed")
        tl.debug_barrier()
        tl.atomic_add(measured + own, 1, sem="release")
    if strip > 0:
        column = (strip - 1) * _STRIP
        block = load_rows(window, rows, row, column, _STRIP, "pointer")
        while tl.atomic_add(measured + own - 1, 0, sem="acquire") < tiles:
            pass
        peaks = tl.load(state + (own - 1) * _STRIP + within).to(tl.float32, bitcast=True)
        scales = _scale(peaks, FNUZ)
        wanted = column + within < tl.where(row == 0, scale_layout.columns, 0)
        tl.store(element(scale, scale_layout, group, column + within), scales, wanted)
        scales, inverse = scales[None, :], tl.div_rn(1.0, scales)[None, :]
        padded_end = tl.minimum((first_tile + tiles) * _TILE_ROWS, out_layout.rows)
        padded = Window(out, out_layout, 0, first_tile * _TILE_ROWS, padded_end, None)
        codes = scaled_fp8(block.to(tl.float32), scales, inverse, out.dtype.element_ty, FNUZ)
        store(padded, row, column, codes)
