"""The few tiles that each kind of work can have, and the cost model that picks one."""

import functools
import math
from typing import NamedTuple

from moe_gemm.kernels.cutlass.variant import Tile, Work

# Measured on an H100, in cycles of one multiprocessor.
_L2_BYTES_PER_CYCLE = 38  # when all of them read
_INLET_BYTES_PER_CYCLE = 58
_DRAM_BYTES_PER_CYCLE = 1750  # of the whole GPU
_LAUNCH_CYCLES = 8000
_INT4_DECODE_CYCLES = 100  # of a 64 x 64 block
_INT4_STEP_CYCLES = 160  # that each block waits at the end of a step
_STEP_CYCLES = 400  # the least, however little a step holds
_TILE_CYCLES = 2500  # likewise for a tile: finding it takes about that long
_PINGPONG_WGRAD_CYCLES = 1000  # lost on each tile
_SPLIT_CYCLES = 2000  # likewise
_STRADDLING_READS = 1.3  # when rows start within a line of L2
_LONE_TILE_SLOWDOWN = 1.35  # in ping-pong, whose second warpgroup then idles
_EPILOGUE_CYCLES = {
    "store": 900,
    "fp32": 6000,
    "activate": 4000,
    "activate_backward": 20000,
}  # 128 x 256

_BAND_COLUMNS = 3072  # of the tiles that run side by side; see place() in scheduler.cuh
_LONG_REDUCTION = 16384  # beyond which those tiles drift apart, and half as wide a band is faster
# Weights that are read once need not make L2 write back earlier results. That gains up to a tenth,
# until the 2% that the hint costs a long stream outweighs it.
_STREAMED_BYTES = 2**28
_LEAST_GAIN = 0.99  # for a later tile to replace an earlier one: close calls build no new kernel

# Of the groups that a wgrad cuts; see parts.cuh, which has the first two as well.
_LEAST_PART_ROWS, _PARTIAL_TILE_ROWS = 512, 9
_MOST_CUT_GROUPS, _MOST_PARTS = 1024, 32  # that the kernel sorts, and of one group
_LEAST_CUT_ROWS = 6000  # a tile reduces fewer in the host time that a second launch could expose
_PARTIAL_WAVES = 4  # of tiles, which bounds the partials at 66 MiB
_PARTIAL_SHARE = 1 / 6  # of the bytes in the rows that are reduced, which bounds them too

# A gather in the loads costs about a tenth of the product. One of its own costs the same when the
# other operand has this many features, and less beyond.
_SEPARATE_GATHER_FEATURES = 4608


class Shape(NamedTuple):
    groups: int
    tokens: int
    m: int  # features on WGMMA's M side: a gemm's outputs, or dy's
    other: int  # a gemm's reduction, or x's features
    longest: int = 0  # the most rows that one of a wgrad's groups is expected to have


class Choice(NamedTuple):
    tile: Tile
    blocks: int
    band: int
    counted: bool  # whether a counter hands out the tiles
    streams: bool  # whether the weights are the first to leave L2
    most_parts: int  # that a wgrad may cut its longest groups into, in all


_NARROW, _SQUARE = Tile(128, 64, box=16), Tile(128, 128)
_WIDE, _TALL = Tile(128, 256, shared="b"), Tile(256, 128, shared="a")
_PINGPONG = Tile(128, 192, pingpong=True, shared="b")
# Gathered rows cannot be multicast, so these tiles take few of them and share the other operand.
_GATHERING = Tile(256, 96, pingpong=True, shared="a")
_INT4_NARROW = Tile(128, 32, slices=4, box=16), Tile(128, 64, slices=2, box=16)
_INT4_MIDDLE = Tile(256, 64, slices=2, box=16, multipliers=4), Tile(128, 128, slices=2)


def candidates(work: Work) -> tuple[Tile, ...]:
    """Every tile that may be built for this work."""
    gathers_b, fused = work.gathered == "b", work.epilogue.startswith("activate")
    if work.mma == "int4":
        if gathers_b or fused:
            return *_INT4_NARROW, *_INT4_MIDDLE
        split = [tile._replace(split=2) for tile in _INT4_NARROW]
        return *_INT4_NARROW, *split, *_INT4_MIDDLE, _WIDE._replace(width_step=32)
    if work.mma == "promoted":  # two accumulators
        return _NARROW, _SQUARE, _TALL
    if work.product == "wgrad" and work.gathered != "none":
        return _NARROW, _SQUARE, _TALL if gathers_b else _WIDE
    if gathers_b:  # beside ping-pong's accumulator, erf and its derivative would spill
        heavy = work.epilogue == "activate_backward" and work.function == "gelu"
        return _NARROW, _SQUARE, _TALL if heavy else _GATHERING
    if work.epilogue == "fp32":
        return _NARROW, _SQUARE, _WIDE
    return (_NARROW, _SQUARE, _PINGPONG) if fused else (_NARROW, _SQUARE, _WIDE, _PINGPONG)


def choose(work: Work, shape: Shape, sms: int) -> Choice | str:
    if work.gathered != "none" and shape.tokens >= 256 * shape.groups:
        features = shape.other if work.gathered == "a" else shape.m
        if features >= _SEPARATE_GATHER_FEATURES * work.input.itemsize // 2:
            return "a separate gather is faster at this width"
    rough = shape._replace(tokens=_roughly(shape.tokens), longest=_roughly(shape.longest))
    return fit(work, shape, _fastest(candidates(work), work, rough, sms), sms)


def _roughly(tokens: int) -> int:
    """Token counts change at every step; to five bits, they repeat."""
    grain = 1 << max(0, tokens.bit_length() - 5)
    return _ceil_div(tokens, grain) * grain


@functools.lru_cache(maxsize=4096)
def _fastest(tiles: tuple[Tile, ...], work: Work, shape: Shape, sms: int) -> Tile:
    best, *others = (tile for tile in tiles if tile.cluster <= sms)
    least = cycles(work, shape, best, sms)
    for tile in others:
        if (cost := cycles(work, shape, tile, sms)) < _LEAST_GAIN * least:
            best, least = tile, cost
    return best


def fit(work: Work, shape: Shape, tile: Tile, sms: int) -> Choice:
    parts, clusters = _most_parts(work, shape, tile, sms), sms // tile.cluster
    tiles = most_tiles(work, shape._replace(groups=shape.groups + parts), tile)
    span, is_gemm = _cluster_shape(tile)[1], work.product == "gemm"
    band = _BAND_COLUMNS // (2 if is_gemm and shape.other > _LONG_REDUCTION else 1) // span
    counted = is_gemm and shape.groups > 1 and tiles > 2 * clusters
    read_once = is_gemm and shape.tokens <= shape.groups * span
    streams = read_once and (work.mma == "int4" or _weight_bytes(work, shape) <= _STREAMED_BYTES)
    return Choice(tile, min(tiles, clusters) * tile.cluster, band, counted, streams, parts)


def _most_parts(work: Work, shape: Shape, tile: Tile, sms: int) -> int:
    """Zero unless some routing could make one group's tiles outlast the rest."""
    if shape.longest < _LEAST_CUT_ROWS or work.input.itemsize == 1:
        return 0
    waves = _waves_a_group(work, shape, tile, sms)
    if shape.groups > _MOST_CUT_GROUPS or 2 * shape.longest <= waves * shape.tokens:
        return 0
    by_rows = min(shape.tokens // _LEAST_PART_ROWS, shape.groups * _MOST_PARTS)
    rows_bytes = shape.tokens * (shape.m + shape.other) * work.input.itemsize
    by_memory = int(_PARTIAL_SHARE * rows_bytes / (4 * shape.m * shape.other))
    parts = min(by_rows, by_memory, int(_PARTIAL_WAVES / waves))
    return parts if parts > 1 else 0


def _waves_a_group(work: Work, shape: Shape, tile: Tile, sms: int) -> float:
    return most_tiles(work, shape._replace(groups=1), tile) / (sms // tile.cluster)


def most_tiles(work: Work, shape: Shape, tile: Tile) -> int:
    """The most tiles that any group sizes give, counting a cluster's as one."""
    height, width = _cluster_shape(tile)
    if work.product == "wgrad":
        return _ceil_div(shape.m, height) * _ceil_div(shape.other, width) * shape.groups
    groups = min(shape.groups, shape.tokens)
    return _ceil_div(shape.m, height) * (groups + (shape.tokens - groups) // width)


def cycles(work: Work, shape: Shape, tile: Tile, sms: int) -> float:
    """A rough time. Group sizes are on the device, so it takes them to scatter about their mean."""
    groups = min(shape.groups, shape.tokens)
    rows, ragged = shape.tokens / groups, groups > 1
    height, span = _cluster_shape(tile)
    depth = 128 // work.input.itemsize
    if work.product == "wgrad":
        columns: float = _ceil_div(shape.other, span)
        width, steps, groups = float(tile.columns), rows / depth + 0.5, shape.groups
    else:
        columns = max(1, rows / span + 0.5) if ragged else _ceil_div(shape.tokens, span)
        width = min(tile.columns, rows / columns * tile.columns / span + tile.width_step / 2)
        steps = _ceil_div(shape.other, depth * tile.slices * tile.split) * tile.slices

    tiles, clusters = groups * columns * _ceil_div(shape.m, height), sms // tile.cluster
    most_parts = _most_parts(work, shape, tile, sms)
    a, b = 128 * _weight_share(work) * tile.rows, 128 * max(width, tile.box)  # bytes in a step
    read = a / (1 + (tile.shared == "a")) + b / (1 + (tile.shared == "b"))
    if (shape.m if work.transposed_a else shape.other) % depth:
        read *= _STRADDLING_READS
    step = max(
        tile.rows * width / 32,
        read * (1 if most_parts else min(1, tiles / clusters)) / _L2_BYTES_PER_CYCLE,
        (a + b) / _INLET_BYTES_PER_CYCLE,
        _STEP_CYCLES / tile.slices,
    )
    if work.mma == "int4":  # half of the decoding hides behind the rest
        decode = tile.rows / 64 * (_INT4_DECODE_CYCLES + _INT4_STEP_CYCLES / tile.slices)
        step = max(step + decode / 2, decode)
    mainloop, epilogue = steps * step, _EPILOGUE_CYCLES[work.epilogue] * tile.rows * width / 32768
    if tile.pingpong and work.product == "wgrad":
        mainloop += _PINGPONG_WGRAD_CYCLES
    if tile.pingpong and tiles <= clusters:
        mainloop *= _LONE_TILE_SLOWDOWN
    if tile.split > 1:
        epilogue += _SPLIT_CYCLES
    each = max(mainloop, epilogue) if tile.pingpong else mainloop + epilogue
    each = max(each, _TILE_CYCLES)

    waves = max(1, tiles / clusters + 0.5) if ragged else _ceil_div(int(tiles), clusters)
    for parts in range(2, 1 + min(_MOST_PARTS, most_parts // groups)):
        partials = parts * tiles * tile.cluster * _PARTIAL_TILE_ROWS / rows
        waves = min(waves, math.ceil(parts * tiles / clusters) / parts * 1.1 + partials)
    weights = _weight_bytes(work, shape)
    # The two limits overlap, though not entirely.
    busy = ((waves * each) ** 4 + (weights / _DRAM_BYTES_PER_CYCLE) ** 4) ** 0.25
    return _LAUNCH_CYCLES + busy + (epilogue if tile.pingpong else 0)


def _weight_share(work: Work) -> float:
    return 0.27 if work.mma == "int4" else 1


def _weight_bytes(work: Work, shape: Shape) -> float:
    """Those that a gemm reads, or that a wgrad writes."""
    groups = shape.groups if work.product == "wgrad" else min(shape.groups, shape.tokens)
    return groups * shape.m * shape.other * work.input.itemsize * _weight_share(work)


def _cluster_shape(tile: Tile) -> tuple[int, int]:
    return tile.rows * (1 + (tile.shared == "b")), tile.columns * (1 + (tile.shared == "a"))


def _ceil_div(a: int, b: int) -> int:
    return -(-a // b)
