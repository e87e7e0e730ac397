"""Reductions over the rows of each group: a bias gradient's sum, and FP8's largest magnitude."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from moe_gemm.kernels.contract import FP8_ROW_ALIGNMENT, GroupSum, Launch
from moe_gemm.kernels.triton.launch import Kernel
from moe_gemm.kernels.triton.matrix import Window, by_pointer, load, store
from moe_gemm.kernels.triton.numerics import magnitude
from moe_gemm.kernels.triton.schedule import (
    TABLE,
    Schedule,
    group_rows,
    group_tiles,
    tile_count,
    tile_entry,
)
from moe_gemm.kernels.triton.target import Target

TILE_ROWS = tl.constexpr(FP8_ROW_ALIGNMENT)  # so that a group's first tile locates its padded start
_FEW_ROWS = 1024  # up to which one program may walk a whole group
_STEP = tl.constexpr(64)
_COLUMNS = tl.constexpr(128)


class Reduction:
    """Reduces tiles and then each group's tiles, so that one huge group still fills the GPU."""

    def __init__(self, problem: GroupSum, target: Target, largest: bool = False) -> None:
        groups, width = problem.out.shape
        rows = len(problem.x if problem.gather is None else problem.gather)
        self.schedule = Schedule(target, problem.sizes, groups, rows, problem.slab, TILE_ROWS.value)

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
                LARGEST=largest,
            )

        self._partials = None
        if rows <= _FEW_ROWS:
            self._first = kernel(problem, "groups")
            return
        shape = (self.schedule.most_tiles, width)
        self._partials = torch.empty(shape, dtype=torch.float32, device="meta")
        self._first = kernel(problem._replace(out=self._partials), "tiles")
        self._second = kernel(GroupSum(self._partials, None, problem.out), "partials")

    def __call__(self, p: GroupSum) -> Tensor:
        """Returns the schedule's table."""
        table = self.schedule(p.sizes, p.x.device)
        if self._partials is None:
            self._first(p.x, p.gather, p.row_weights, table, p.out)
        else:
            partials = p.x.new_empty(self._partials.shape, dtype=torch.float32)
            self._first(p.x, p.gather, p.row_weights, table, partials)
            self._second(partials, None, None, table, p.out)
        return table


def plan(problem: GroupSum, target: Target) -> Launch:
    reduction = Reduction(problem, target)

    def run(p: GroupSum) -> None:
        reduction(p)

    return Launch(run, "sum over each group's rows")


@triton.jit
def tile_rows(table, groups, tile, HEIGHT: tl.constexpr):
    """A tile's group, first row and end."""
    group, first_tile, start, end = tile_entry(table, groups, tile)
    start += (tile - first_tile) * HEIGHT
    return group, start, tl.minimum(end, start + HEIGHT)


@triton.jit
def largest_magnitudes(window, column, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    peak = tl.zeros([ROWS, COLUMNS], tl.int32)
    for row in range(0, window.end - window.start, ROWS):
        peak = tl.maximum(peak, magnitude(load(window, row, column, ROWS, COLUMNS)))
    return tl.max(peak, 0).to(tl.float32, bitcast=True)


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
def _reduce(
    x,
    gather,
    row_weights,
    table,
    out,
    x_layout,
    out_layout,
    groups,
    OVER: tl.constexpr,
    LARGEST: tl.constexpr,
):
    blocks = tl.cdiv(x_layout.columns, _COLUMNS)
    index, column = tl.program_id(0) // blocks, tl.program_id(0) % blocks * _COLUMNS
    if OVER == "tiles":
        if index >= tile_count(table, groups):
            return
        _, start, end = tile_rows(table, groups, index, TILE_ROWS)
    elif OVER == "groups":
        start, end = group_rows(table, index)
    else:
        start, end = group_tiles(table, index)
    window = Window(x, x_layout, 0, start, end, gather)
    if LARGEST:
        result = largest_magnitudes(window, column, _STEP, _COLUMNS)
    else:
        result = _sums(window, row_weights, column)
    store(Window(out, out_layout, 0, 0, out_layout.rows, None), index, column, result[None, :])
