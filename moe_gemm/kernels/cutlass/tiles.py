"""The cost model that picks a tile."""

from typing import NamedTuple

from moe_gemm.kernels.cutlass.variant import Tile, Work


class Shape(NamedTuple):
    groups: int
    tokens: int
    m: int  # features on WGMMA's M side: a gemm's outputs, or dy's
    other: int  # a gemm's reduction, or x's features


class Choice(NamedTuple):
    tile: Tile
    blocks: int
    band: int
    counted: bool


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def most_tiles(work: Work, shape: Shape, tile: Tile) -> int:
    """The most tiles that any group sizes give, counted in clusters."""
    rows = ceil_div(shape.m, tile.rows * (2 if tile.shared == "b" else 1))
    width = tile.columns * (2 if tile.shared == "a" else 1)
    if work.product == "wgrad":
        return rows * shape.groups * ceil_div(shape.other, width)
    groups = min(shape.groups, shape.tokens)
    return rows * (groups + (shape.tokens - groups) // width)


def fit(work: Work, shape: Shape, tile: Tile, sms: int, span: int = 3072) -> Choice:
    blocks = min(sms // tile.cluster, most_tiles(work, shape, tile)) * tile.cluster
    return Choice(tile, blocks, max(1, span // (tile.columns * (2 if tile.shared == "a" else 1))), span % 2 == 0)


def choose(work: Work, shape: Shape, sms: int) -> Choice | str:
    fused = work.epilogue.startswith("activate")
    if work.mma == "int4":
        tile = Tile(128, 256, shared="b", width_step=256)
        if shape.tokens < 32 * shape.groups:
            tile = Tile(128, 32, slices=4)
    elif work.mma == "promoted":
        tile = Tile(256, 128, shared="a")
    elif work.product == "wgrad":
        tile = Tile(128, 256, shared="a" if work.gathered == "b" else "b")
    elif fused or work.gathered == "b":
        tile = Tile(128, 192, pingpong=True, shared="a")
    else:
        tile = Tile(128, 256, shared="b")
    return fit(work, shape, tile._replace(shared="none") if sms < 2 else tile, sms)
