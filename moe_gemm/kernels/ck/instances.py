"""The tile table: which compiled instance of the kernel serves a product.

The thresholds follow the shapes of the tiles and CK's own instances. None has been timed.
"""

from typing import NamedTuple

import torch

from moe_gemm.kernels.ck.abi import Matrix, Product
from moe_gemm.kernels.contract import VECTOR_BYTES


class Tile(NamedTuple):
    m: int
    n: int
    k_bytes: int


SKINNY = Tile(16, 64, 256)
SMALL = Tile(64, 64, 128)
MEDIUM = Tile(128, 128, 128)
LARGE = Tile(256, 256, 128)

_NARROW_BYTES = 4
_LONG_STEPS = 8  # of k: below this a special instance gains little, and below 3 it is wrong
_LARGE_STEPS = 17
_SPLIT_STEPS = 4  # the least that a part of a split reduction is given
_MAX_SPLITS = 16
_MAX_WORKGROUPS = 2**24 - 1  # HIP counts a grid's threads in 32 bits
_MAX_OFFSET = 2**31  # CK's offsets are int32, in bytes


class Formats(NamedTuple):
    """What the tensors dictate."""

    dtype: torch.dtype
    out_dtype: torch.dtype
    a_k_major: bool
    b_k_major: bool


class Instance(NamedTuple):
    """One compiled kernel. The defaults serve any product in these formats."""

    formats: Formats
    tile: Tile = SMALL
    width: int = 1  # the most elements that one load or store moves
    padding: str = "MNK"  # the dimensions that have bounds checks
    pipeline: str = "v1"
    looped: bool = True  # a workgroup takes tile after tile, at a cost in registers
    atomic: bool = False

    @property
    def tile_k(self) -> int:
        return self.tile.k_bytes // self.formats.dtype.itemsize

    def template_arguments(self) -> str:
        """For Instance in csrc/ck/operator.hpp."""
        arguments = (
            *(_dtype_name(dtype) for dtype in self.formats[:2]),
            *(self.tile.m, self.tile.n, self.tile_k),
            *map(int, self.formats[2:]),
            self.width,
            f"Padding::{self.padding}Padding",
            f"Pipeline::{self.pipeline}",
            *(int(self.looped), int(self.atomic)),
        )
        return ",".join(map(str, arguments))

    def __str__(self) -> str:
        dtype, out_dtype, a_k_major, b_k_major = self.formats
        return (
            f"{self.tile.m}x{self.tile.n}x{self.tile_k} {self.pipeline}, "
            f"{_dtype_name(dtype)} to {_dtype_name(out_dtype)}, "
            f"{'mk'[a_k_major]}-major by {'nk'[b_k_major]}-major, width {self.width}, "
            f"{self.padding} padded{', looped' * self.looped}{', atomic' * self.atomic}"
        )


class Choice(NamedTuple):
    instance: Instance
    workgroups: int
    split: int = 0  # if positive, the reduction is cut into parts of this length


def choose(
    product: Product, formats: Formats, compute_units: int, num_sms: int | None, atomics: bool
) -> Choice | str:
    """The instance and grid for a product, or the reason why none can serve."""
    looped = num_sms is not None and num_sms < compute_units
    width = _width(product, formats)
    wide = width * formats.dtype.itemsize == VECTOR_BYTES
    tile = _tile(product, formats, compute_units, looped) if wide else SMALL
    instance = Instance(formats, tile, width, looped=looped)
    if tile in (MEDIUM, LARGE):
        instance = _specialized(instance, product)
    workgroups = _most_tiles(product, tile)

    split = _split(product, instance, compute_units // workgroups)
    if split:
        workgroups *= _ceil_div(product.k, split)
        if atomics and formats.out_dtype == torch.bfloat16:
            instance = instance._replace(atomic=True)
        else:
            instance = instance._replace(formats=formats._replace(out_dtype=torch.float32))

    if workgroups > _MAX_WORKGROUPS:
        return f"it launches at most {_MAX_WORKGROUPS} tiles"
    if _largest_offset(product, instance) >= _MAX_OFFSET:
        return "the operands of one tile must each span less than 2 GiB"
    return Choice(instance, min(workgroups, num_sms) if num_sms and looped else workgroups, split)


def _width(p: Product, formats: Formats) -> int:
    """The widest vector that no row's start or end cuts."""
    dtype, out_dtype, a_k_major, b_k_major = formats

    def suits(matrix: Matrix, length: int, width: int, itemsize: int) -> bool:
        vector = min(width * itemsize, VECTOR_BYTES)
        spans = (matrix.group_bytes, matrix.stride * itemsize, length * itemsize)
        return matrix.data is None or all(size % vector == 0 for size in (matrix.data, *spans))

    for width in (VECTOR_BYTES // dtype.itemsize, _NARROW_BYTES // dtype.itemsize):
        if (
            suits(p.a, p.k if a_k_major else p.m, width, dtype.itemsize)
            and suits(p.b, p.k if b_k_major else p.n, width, dtype.itemsize)
            and suits(p.c, p.n, width, out_dtype.itemsize)
            and suits(p.addend, p.n, width, out_dtype.itemsize)
            and suits(p.column_scale, p.n, width, torch.float32.itemsize)
        ):
            return width
    return 1


def _tile(p: Product, formats: Formats, compute_units: int, looped: bool) -> Tile:
    """The largest tile that an average group fills and that leaves no compute unit idle."""
    rows = p.m if p.ragged_k else p.m // p.groups
    if rows <= 2 * SKINNY.m and not p.ragged_k:
        return SKINNY

    def fills(tile: Tile) -> bool:
        tiles = p.groups * _ceil_div(rows, tile.m) * _ceil_div(p.n, tile.n)
        return min(rows, p.n) > tile.m // 2 and tiles >= compute_units

    # LARGE takes every register: none is left for a loop, a transpose or bounds checks on n and k.
    is_fp8_fprop = formats.dtype.itemsize == 1 and formats.b_k_major and not p.ragged_k
    steps, rest = divmod(p.k, LARGE.k_bytes)
    divides = rest == 0 and p.n % LARGE.n == 0
    if is_fp8_fprop and not looped and divides and steps >= _LARGE_STEPS and fills(LARGE):
        return LARGE
    return MEDIUM if fills(MEDIUM) else SMALL


def _specialized(instance: Instance, p: Product) -> Instance:
    """Uses what the host knows. A group's rows it does not: they keep their checks, and v1."""
    tile, n_divides = instance.tile, p.n % instance.tile.n == 0
    if p.ragged_k:
        return instance._replace(padding="K" if n_divides and p.m % tile.m == 0 else "MNK")
    if p.k < _LONG_STEPS * instance.tile_k:
        return instance
    divides = n_divides and p.k % instance.tile_k == 0
    # v3 carries operands from step to step, and LLVM gives each FP8 byte of them a whole register.
    pipeline = "v1" if instance.formats.dtype.itemsize == 1 else "v3"
    return instance._replace(pipeline=pipeline, padding="M" if divides else "MNK")


def _most_tiles(p: Product, tile: Tile) -> int:
    if p.ragged_k:
        tile_rows = p.groups * _ceil_div(p.m, tile.m)
    else:  # each further group can add a partial tile
        tile_rows = min(p.m, _ceil_div(p.m, tile.m) + p.groups - 1)
    return tile_rows * _ceil_div(p.n, tile.n)


def _split(p: Product, instance: Instance, room: int) -> int:
    """The length of each part of a skinny dense FP8 reduction, or 0 to leave it whole."""
    if p.sizes or instance.tile != SKINNY or instance.formats.dtype.itemsize != 1:
        return 0
    steps = _ceil_div(p.k, instance.tile_k)
    parts = min(room, steps // _SPLIT_STEPS, _MAX_SPLITS)
    return _ceil_div(steps, parts) * instance.tile_k if parts > 1 else 0


def _largest_offset(p: Product, instance: Instance) -> int:
    """In bytes from a tile's corner, with padding and prefetch. CK's own check overflows."""
    (dtype, out_dtype, a_k_major, b_k_major), tile = instance.formats, instance.tile
    depth = (p.slab if p.ragged_k and p.slab else p.k) + 2 * instance.tile_k
    a = tile.m * p.a.stride + depth if a_k_major else depth * p.a.stride + tile.m
    b = tile.n * p.b.stride + depth if b_k_major else depth * p.b.stride + tile.n
    return max(max(a, b) * dtype.itemsize, (tile.m * p.c.stride + tile.n) * out_dtype.itemsize)


def _ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def _dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
