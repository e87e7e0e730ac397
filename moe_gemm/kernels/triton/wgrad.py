"""Products with a ragged reduction: the weight gradient."""

import functools

import torch
import triton
import triton.language as tl

from moe_gemm.kernels.contract import FP8_DTYPES, FP8_ROW_ALIGNMENT, Launch, Wgrad
from moe_gemm.kernels.triton import mainloop
from moe_gemm.kernels.triton.mainloop import Built, Loop, banded, chunk_of, product, rescale
from moe_gemm.kernels.triton.matrix import (
    Matrix,
    Window,
    by_pointer,
    by_tma,
    element,
    is_aligned,
    load,
    store,
)
from moe_gemm.kernels.triton.schedule import TABLE, Schedule, group_rows
from moe_gemm.kernels.triton.target import Target
from moe_gemm.kernels.triton.tiles import Tile, Work

_PADDING = tl.constexpr(FP8_ROW_ALIGNMENT)


def plan(problem: Wgrad, target: Target) -> Launch | str:
    if not problem.out.stride(1) == 1 < problem.out.stride(2):
        return _plan(problem, target)
    launch = _plan(_transposed(problem), target)
    if isinstance(launch, str):
        return launch
    return Launch(lambda p: launch.run(_transposed(p)), launch.description)


def _transposed(p: Wgrad) -> Wgrad:
    """The same problem, for an `out` that is contiguous the other way."""
    return p._replace(
        dy=p.x,
        x=p.dy,
        out=p.out.mT,
        dy_gather=p.x_gather,
        x_gather=p.dy_gather,
        dy_scale=p.x_scale,
        x_scale=p.dy_scale,
    )


def _plan(p: Wgrad, target: Target) -> Launch | str:
    groups, m, n = p.out.shape
    work = Work(
        "wgrad",
        groups,
        m,
        n,
        k=triton.cdiv(p.rows, groups),
        gathered=p.dy_gather is not None or p.x_gather is not None,
        **mainloop.operand_traits(p.x.dtype, p.fast_accum, target),
    )
    return mainloop.plan_product(p, work, target, functools.partial(_build, work, target))


def _build(work: Work, target: Target, p: Wgrad, tile: Tile, precision: str) -> Built:
    padded = p.x.dtype in FP8_DTYPES  # groups then start and end on whole steps
    aligned = is_aligned(p.dy, not padded) and is_aligned(p.x, not padded) and is_aligned(p.out)
    hints = aligned or not work.tiny

    def operand(tensor: torch.Tensor, gather: torch.Tensor | None, columns: int) -> Matrix:
        if tile.tma and gather is None:
            return by_tma(tensor, tile.k, columns, ragged=not padded)
        return by_pointer(tensor, hints, ragged=not padded)

    dy, x = operand(p.dy, p.dy_gather, tile.m), operand(p.x, p.x_gather, tile.n)
    chunk = min(tile.n, tile.chunk * 2 // p.out.itemsize // (1 + p.accumulate))  # as many bytes
    out = by_pointer(p.out, hints)
    if tile.tma and p.out.stride(2) == 1:
        out = by_tma(p.out, tile.m, chunk, ragged=False)
    dy_scale, x_scale = by_pointer(p.dy_scale, False), by_pointer(p.x_scale, False)
    schedule = Schedule(target, p.sizes, work.groups, p.rows, p.slab, height=2**30)
    count = work.groups * triton.cdiv(work.m, tile.m) * triton.cdiv(work.n, tile.n)
    kernel = mainloop.product_kernel(_wgrad, target, tile)(
        mainloop.programs(tile, count, p.num_sms, target),
        (
            dy.memory,
            x.memory,
            TABLE,
            p.dy_gather,
            p.x_gather,
            dy_scale.memory,
            x_scale.memory,
            out.memory,
        ),
        dy_layout=dy.layout,
        x_layout=x.layout,
        dy_scale_layout=dy_scale.layout,
        x_scale_layout=x_scale.layout,
        out_layout=out.layout,
        groups=work.groups,
        LOOP=Loop(
            dy.access,
            x.access,
            over_rows=True,
            **mainloop.arithmetic(p.x.dtype, work, tile, precision, target),
        ),
        PADDED=padded,
        ACCUMULATE=p.accumulate,
        OUT=out.access,
        CHUNK=chunk,
    )

    def run(p: Wgrad) -> None:
        table = schedule(p.sizes, p.out.device)
        kernel(p.dy, p.x, table, p.dy_gather, p.x_gather, p.dy_scale, p.x_scale, p.out)

    return kernel, run


@triton.jit
def _wgrad(
    dy, x, table, dy_gather, x_gather, dy_scale, x_scale, out,
    dy_layout, x_layout, dy_scale_layout, x_scale_layout, out_layout, groups,
    TILE: tl.constexpr, LOOP: tl.constexpr, PADDED: tl.constexpr, ACCUMULATE: tl.constexpr,
    OUT: tl.constexpr, CHUNK: tl.constexpr,
):  # fmt: skip
    down, across = tl.cdiv(out_layout.rows, TILE.m), tl.cdiv(out_layout.columns, TILE.n)
    each = down * across
    for index in tl.range(
        tl.program_id(0), groups * each, tl.num_programs(0), flatten=TILE.persistent
    ):
        group = index // each
        i, j = banded(index - group * each, down, across, TILE.band)
        row, column = i * TILE.m, j * TILE.n
        start, end = group_rows(table, group)
        if PADDED:  # tells the compiler so, and holds it true whatever the sizes
            start, end = start // _PADDING * _PADDING, end // _PADDING * _PADDING
        left = Window(dy, dy_layout, 0, start, end, dy_gather)
        right = Window(x, x_layout, 0, start, end, x_gather)
        total = product(left, right, None, row, column, end - start, TILE, LOOP)

        row_scale = None
        if dy_scale is not None:
            rows = row + tl.arange(0, TILE.m)
            scales = element(dy_scale, dy_scale_layout, group, rows)
            row_scale = tl.load(scales, rows < out_layout.rows, other=0.0)
        window = Window(out, out_layout, group, 0, out_layout.rows, None)
        for part in tl.static_range(TILE.n // CHUNK):
            at = column + part * CHUNK
            block = rescale(
                chunk_of(total, part, CHUNK), row_scale, x_scale, x_scale_layout, group, at
            )
            if (
                PADDED
            ):  # an empty group's step may have read the next group, which TMA does not bound
                block = tl.where(start < end, block, 0.0)
            if ACCUMULATE:
                block += load(window, row, at, TILE.m, CHUNK, OUT)
            store(window, row, at, block, OUT)
