"""The sum over the rows of each group: a bias gradient."""

import torch
import triton
import triton.language as tl

from moe_gemm.kernels.contract import GroupSum, Launch
from moe_gemm.kernels.triton.launch import Kernel
from moe_gemm.kernels.triton.matrix import Window, by_pointer, load, store
from moe_gemm.kernels.triton.schedule import (
    TABLE,
    Schedule,
    group_rows,
    group_tiles,
    tile_count,
    tile_rows,
)
from moe_gemm.kernels.triton.target import Target

_TILE_ROWS = tl.constexpr(128)
_FEW_ROWS = 1024  # up to which one program may walk a whole group
_STEP = tl.constexpr(64)
_COLUMNS = tl.constexpr(128)


def plan(problem: GroupSum, target: Target) -> Launch:
    """Sums tiles and then each group's tiles, so that one huge group still fills the GPU."""
    groups, width = problem.out.shape
    rows = len(problem.x if problem.gather is None else problem.gather)
    schedule = Schedule(target, problem.sizes, groups, rows, problem.slab, _TILE_ROWS.value)

    def kernel(part: GroupSum, over: str) -> Kernel:
        x, out = by_pointer(part.x), by_pointer(part.out, hints=False)
        return Kernel(
            _reduce,
            target,
            len(part.out) * triton.cdiv(width, _COLUMNS.value),
            (x.memory, part.gather, part.row_weights, TABLE, out.memory),
            x_layout=x.layout,
            out_layout=out.layout,
            groups=groups,
            OVER=over,
        )

    if rows <= _FEW_ROWS:
        whole = kernel(problem, "groups")
        return Launch(
            lambda p: whole(p.x, p.gather, p.row_weights, schedule(p.sizes, p.x.device), p.out),
            "sum over each group's rows",
        )
    shape = schedule.most_tiles, width
    partials = torch.empty(shape, dtype=torch.float32, device="meta")
    first = kernel(problem._replace(out=partials), "tiles")
    second = kernel(GroupSum(partials, None, problem.out), "partials")

    def run(p: GroupSum) -> None:
        table, partials = schedule(p.sizes, p.x.device), p.x.new_empty(shape, dtype=torch.float32)
        first(p.x, p.gather, p.row_weights, table, partials)
        second(partials, None, None, table, p.out)

    return Launch(run, "sum over each group's rows, in tiles")


@triton.jit
def _sums(window, row_weights, column):
    total = tl.zeros([_STEP, _COLUMNS], tl.float32)
    for row in range(0, window.end - window.start, _STEP):
        block = load(window, row, column, _STEP, _COLUMNS).to(tl.float32)
        if row_weights is not None:
            rows = window.start + row + tl.arange(0, _STEP)
            block *= tl.load(row_weights + rows, rows < window.end, other=0.0)[:, None]
        total += block
    return tl.sum(total, 0)


@triton.jit
def _reduce(x, gather, row_weights, table, out, x_layout, out_layout, groups, OVER: tl.constexpr):
    blocks = tl.cdiv(x_layout.columns, _COLUMNS)
    index, column = tl.program_id(0) // blocks, tl.program_id(0) % blocks * _COLUMNS
    if OVER == "tiles":
        if index >= tile_count(table, groups):
            return
        _, start, end = tile_rows(table, groups, index, _TILE_ROWS)
    elif OVER == "groups":
        start, end = group_rows(table, index)
    else:
        start, end = group_tiles(table, index)
    result = _sums(Window(x, x_layout, 0, start, end, gather), row_weights, column)
    store(Window(out, out_layout, 0, 0, out_layout.rows, None), index, column, result[None, :])
