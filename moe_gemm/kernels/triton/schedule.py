"""Checks group sizes on the device and cuts the groups into tiles of rows.

One small launch writes a table of int32 quadruples, so that no other kernel searches or checks:
for each group (start, end, first tile, end tile), then for each tile (group, the group's first
tile, the group's start, the group's end). Bad sizes fail an assertion and leave every group empty.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from moe_gemm.kernels.memory import direct_allocator
from moe_gemm.kernels.triton.launch import Kernel, Pointer
from moe_gemm.kernels.triton.target import Target

TABLE = Pointer(torch.int32, aligned=True)
_GROUPS = tl.constexpr(32)  # that one program describes
_SCAN = tl.constexpr(512)


class Schedule:
    """With no `sizes`, the groups are equal."""

    def __init__(
        self, target: Target, sizes: Tensor | None, groups: int, rows: int, slab: int, height: int
    ) -> None:
        self.most_tiles = min(rows, (rows + groups * (height - 1)) // height)
        self._layout = (4 * (groups + self.most_tiles),), (1,)
        self._allocate = None
        if target.device is not None:
            self._allocate = direct_allocator(torch.device("cuda", target.device))
        self._kernel = Kernel(
            _schedule,
            target,
            triton.cdiv(groups, _GROUPS.value),
            (sizes, TABLE),
            groups=groups,
            rows=rows,
            slab=slab,
            height=height,
        )

    def __call__(self, sizes: Tensor | None, device: torch.device) -> Tensor:
        if self._allocate is None:
            table = torch.empty_strided(*self._layout, dtype=torch.int32, device=device)
        else:
            table = self._allocate(*self._layout, torch.int32)
        self._kernel(sizes, table)
        return table


@triton.jit
def group_rows(table, group):
    return tl.load(table + 4 * group), tl.load(table + 4 * group + 1)


@triton.jit
def group_tiles(table, group):
    return tl.load(table + 4 * group + 2), tl.load(table + 4 * group + 3)


@triton.jit
def tile_count(table, groups):
    return tl.load(table + 4 * groups - 1)


@triton.jit
def tile_entry(table, groups, tile):
    """The tile's group, and that group's first tile, start and end."""
    entry = table + 4 * (groups + tile).to(tl.int64)
    return tl.load(entry), tl.load(entry + 1), tl.load(entry + 2), tl.load(entry + 3)


@triton.jit
def tile_rows(table, groups, tile, HEIGHT: tl.constexpr):
    """A tile's group, first row and end."""
    group, first_tile, start, end = tile_entry(table, groups, tile)
    start += (tile - first_tile) * HEIGHT
    return group, start, tl.minimum(end, start + HEIGHT)


@triton.jit
def _sizes(sizes, index, groups, rows):
    if sizes is None:
        size = tl.where(index < groups, rows // groups, 0)
    else:
        size = tl.load(sizes + index, index < groups, other=0)
    return size.to(tl.int64)


@triton.jit
def _tiles(count, height):
    return tl.where(count > 0, (count - 1) // height + 1, 0)  # rounds up without overflow


@triton.jit
def _schedule(sizes, table, groups, rows, slab, height):
    first = tl.program_id(0) * _GROUPS
    total = tl.zeros([_SCAN], tl.int64)
    rows_before = tl.zeros([_SCAN], tl.int32)
    tiles_before = tl.zeros([_SCAN], tl.int32)
    faults = tl.zeros([_SCAN], tl.int32)
    for chunk in range(0, groups, _SCAN):
        index = chunk + tl.arange(0, _SCAN)
        size = _sizes(sizes, index, groups, rows)
        room = tl.where(slab > 0, tl.minimum(slab, rows - index.to(tl.int64) * slab), rows)
        faults = tl.maximum(
            faults, tl.where(size < 0, 2, tl.where(size > tl.maximum(room, 0), 1, 0))
        )
        total += size
        earlier = tl.where(index < first, size, 0).to(tl.int32)
        rows_before += earlier
        tiles_before += _tiles(earlier, height)
    fault = tl.maximum(tl.max(faults), (tl.sum(total) > rows).to(tl.int32))

    group = first + tl.arange(0, _GROUPS)
    count = tl.where(fault == 0, _sizes(sizes, group, groups, rows), 0).to(tl.int32)
    tiles = _tiles(count, height)
    start = tl.where(slab > 0, group * slab, tl.sum(rows_before) + tl.cumsum(count, 0) - count)
    start = tl.where(fault == 0, start, 0)
    first_tile = tl.where(fault == 0, tl.sum(tiles_before) + tl.cumsum(tiles, 0) - tiles, 0)
    quadruple = _quadruple(start, start + count, first_tile, first_tile + tiles)
    field = tl.arange(0, 4)
    tl.store(table + 4 * group[:, None] + field[None, :], quadruple, (group < groups)[:, None])

    quadruple = _quadruple(group, first_tile, start, start + count)[:, None, :]
    for done in range(0, tl.max(tiles), 32):
        tile = done + tl.arange(0, 32)[None, :, None]
        entry = table + 4 * (groups + first_tile[:, None, None] + tile).to(tl.int64)
        tl.store(entry + field[None, None, :], quadruple, tile < tiles[:, None, None])

    if tl.program_id(0) == 0:
        tl.device_assert(fault != 2, "group_sizes (or valid_rows) must not be negative")
        tl.device_assert(
            (fault != 1) | (slab > 0),
            "group_sizes must sum to at most the number of rows: pass cumulative ends as offsets=",
        )
        tl.device_assert(fault != 1, "valid_rows must not exceed the rows of a padded group")


@triton.jit
def _quadruple(a, b, c, d):
    field = tl.arange(0, 4)[None, :]
    low = tl.where(field == 0, a[:, None], b[:, None])
    return tl.where(field < 2, low, tl.where(field == 2, c[:, None], d[:, None]))
