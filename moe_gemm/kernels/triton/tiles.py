"""Which tile a product gets: a table by the GPU, the element size and the rows of a group."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from moe_gemm.kernels.contract import DOT_SPAN
from moe_gemm.kernels.triton.target import Target

_TINY = 2**27  # multiply-adds, below which a launch takes longer than its arithmetic


@dataclass(frozen=True)
class Tile:
    """A program's share of the result is `m` by `n`, and it reduces `k` at a time."""

    m: int
    n: int
    k: int
    warps: int = 4
    stages: int = 3
    chunk: int = 128  # columns that the epilogue takes at a time
    band: int = 16  # tiles down the result before the next column of tiles, for reuse in L2
    tma: bool = False
    persistent: bool = False  # one program a multiprocessor, which loads ahead into its next tile
    swap: bool = False  # computes the transpose, so that the weight is the MMA's first operand
    emulated: bool = False  # full-precision fp32 as six products of bf16 parts, on the tensor cores

    @property
    def description(self) -> str:
        traits = [name for name in ("tma", "persistent", "swap", "emulated") if getattr(self, name)]
        shape = f"{self.m}x{self.n}x{self.k}, {self.warps} warps, {self.stages} stages"
        return ", ".join([shape, *traits])


class Work(NamedTuple):
    """A product whose average group has a result of `m` by `n` and a reduction of `k`."""

    kind: Literal["store", "activate", "backward", "wgrad"]
    groups: int
    m: int
    n: int
    k: int
    itemsize: int  # of the operands as they are multiplied
    gathered: bool = False
    decoded: bool = False  # the weight passes through registers: INT4, or FP8 that no MMA takes
    promoted: bool = False  # FP8 with accurate accumulation

    @property
    def tiny(self) -> bool:
        """All tiny products share one tile, so that they compile few kernels."""
        return self.groups * self.m * self.n * self.k < _TINY and self.n * self.k < 2**19


def choose(work: Work, target: Target) -> Tile | str:
    """The tile, or the reason to decline the product."""
    k = 128 // work.itemsize
    amd = target.backend == "hip"
    if work.tiny:
        return Tile(64, 128 if work.kind == "activate" else 64, max(k // 2, 32), stages=2)
    emulated = work.itemsize == 4 and target.capability in (80, 90)  # with fast enough tensor cores
    if work.kind != "wgrad" and work.m <= 48:  # bound by reading the weights
        m = 16 if work.m <= 10 else 32 if work.m <= 24 or emulated else 64
        n, stages = 128 if work.kind == "activate" else 64, 2 if amd else 3 if emulated else 4
        return Tile(m, n, 2 * k, 4, stages, swap=not amd, emulated=emulated)
    few = work.groups * work.m * work.n < 128 * 128 * target.sms
    if emulated and work.k > 48:  # a shorter reduction would not repay the splitting
        return Tile(64 if few else 128, 128, k, 4 if few else 8, chunk=64, emulated=True)
    if work.itemsize == 4:
        n = 128 if work.kind == "activate" else 64
        return Tile(128, n, 16, warps=n // 16, stages=2 if amd else 3)
    if few:
        return Tile(64, 128, k, stages=2 if amd else 3, swap=work.decoded and not amd)
    if amd:
        return Tile(128, 128, k, warps=8 if work.decoded else 4, stages=2)
    roomy = target.has_tma and target.shared > 200_000
    if work.decoded:  # each decoded block should meet many rows
        tall = roomy and work.kind == "store" and work.m > 384 and not work.promoted
        return Tile(256 if tall else 128, 128, k, warps=8, tma=tall, swap=True)
    if not roomy:
        return Tile(128, 128, k, warps=8 if work.kind == "backward" else 4, chunk=64)
    return _large(work, k)


def _large(work: Work, k: int) -> Tile | str:
    """For Hopper and data-centre Blackwell."""
    if work.kind == "backward":  # nothing would overlap the epilogue's loads
        return "is faster with a large product's activation backward in a kernel of its own"
    # A copy costs by the row, and gathering in the loads by the arithmetic done on that row.
    if work.gathered and (min(work.m, work.n) > 768 if work.kind == "wgrad" else work.n >= 4096):
        return "is faster on rows that were gathered beforehand, for a product this large"
    if work.promoted and work.kind != "wgrad":  # FP8 groups are padded to one step of 128 only
        return Tile(128, 128, 2 * k, 8, 3, tma=True, persistent=True)
    if work.promoted or work.n <= 128:
        return Tile(128, 128, k, 8, 4, tma=True, persistent=True)
    if work.kind == "store" and work.k >= 64 * k:  # only so long a reduction gains by one store
        return Tile(128, 256, k, 8, 3, chunk=256, tma=True, persistent=True)
    return Tile(128, 256, k, 8, 4, tma=True, persistent=True)


def shrinking(tile: Tile) -> Iterator[Tile]:
    """The tile, then ever smaller ones, for a GPU whose shared memory it does not fit."""
    yield tile
    while tile.stages > 1:
        if tile.stages <= 3 and tile.n > 2 * DOT_SPAN:
            tile = replace(tile, n=tile.n // 2)
        elif tile.stages == 2 and tile.k > 32:
            tile = replace(tile, k=tile.k // 2)
        else:
            tile = replace(tile, stages=tile.stages - 1)
        yield tile
