"""Turns a problem and a tile into a launch: tensor maps, constants and pointers."""

from collections.abc import Callable, Sequence
from itertools import compress
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from moe_gemm.kernels.activation import Activation
from moe_gemm.kernels.contract import Gemm, Wgrad
from moe_gemm.kernels.cutlass import driver
from moe_gemm.kernels.cutlass.driver import Encoder, Layout, encoder
from moe_gemm.kernels.cutlass.tiles import Choice, Shape
from moe_gemm.kernels.cutlass.variant import Work

BLOCK = 64
LINE = 128
RAGGED = 2**30  # params.cuh explains ragged maps
_ANY = 2**31 - 1  # the extent of a dimension that the hardware need not bound
_CUT_WORDS = 2  # for each partial, which is room enough for the cuts in parts.cuh

# The fields of a problem that the pointers of Params stand for, in their order.
_GEMM_POINTERS = (
    *("sizes", "out", "bias", "weight_scale", "x_scale", "gather", "x"),
    *("weights.offsets", "xs.offsets"),
    *("epilogue.h", "epilogue.a", "epilogue.row_weights", "epilogue.dots"),
)


def gemm_launch(p: Gemm, work: Work, shape: Shape, choice: Choice) -> Callable[[Gemm], None]:
    tile, maps = choice.tile, dict[str, Encoder]()
    if p.int4:
        encoders = _int4_maps(p, shape, tile.slices * BLOCK)
        maps.update(zip(("weight", "int4.scale", "int4.zero"), encoders, strict=True))
    else:
        weight = p.weight.mT if work.transposed_a else p.weight
        maps["weight"] = _stacked(weight, BLOCK, p.weights.unit if p.weights else None)
    if p.gather is None:
        maps["x"] = _ragged(p.x, tile.box, p.xs.unit if p.xs else 0)
    if not p.epilogue:
        maps["out"] = _ragged(p.out, BLOCK)
    constants = _constants(
        p,
        shape,
        choice,
        strides=(0, *(_row_stride(_field(p, f)) for f in ("out", "x", "epilogue.h", "epilogue.a"))),
        zeroed_bytes=p.out.shape[1] * p.out.itemsize if p.zero_tail else 0,
        activation=p.epilogue.activation if p.epilogue else None,
    )
    mapped = "weight", "x", "out", "int4.scale", "int4.zero"
    return _launcher(p, work, choice, mapped, maps, _GEMM_POINTERS, constants)


def wgrad_launch(p: Wgrad, work: Work, shape: Shape, choice: Choice) -> Callable[[Wgrad], None]:
    gathered = {"a": "dy", "b": "x", "none": ""}[work.gathered]
    if work.transposed_a:
        maps = {f: _ragged(getattr(p, f), BLOCK) for f in ("dy", "x") if f != gathered}
    else:
        maps = {"dy": _stacked(p.dy.mT[None], BLOCK), "x": _stacked(p.x.mT[None], choice.tile.box)}
    if work.epilogue == "store":
        maps["out"] = _stacked(p.out, BLOCK)
    row_strides = map(_row_stride, (p.out, _field(p, gathered)))
    strides = p.out.stride(0) * p.out.itemsize, *row_strides, 0, 0
    constants = _constants(p, shape, choice, strides, accumulate=p.accumulate)
    pointers = "sizes", "out", "", "dy_scale", "x_scale", f"{gathered}_gather", gathered
    run = _launcher(p, work, choice, ("dy", "x", "out"), maps, pointers, constants)
    if not choice.most_parts:
        return run
    words = choice.most_parts * (shape.m * shape.other + _CUT_WORDS)

    def run_with_partials(p: Wgrad) -> None:
        partials = p.out.new_empty(words, dtype=torch.float32)
        run(p, partials.data_ptr())

    return run_with_partials


def _launcher(
    p: Gemm | Wgrad,
    work: Work,
    choice: Choice,
    mapped: Sequence[str],
    maps: dict[str, Encoder],
    pointers: Sequence[str],
    constants: bytes,
) -> Callable[..., None]:
    """Fields without a map, and pointers to what is None, stay zero and cost a call no time."""
    launch = driver.load(work, choice.tile, p.out.device.index).launch
    has_map = tuple(name in maps for name in mapped)
    has_pointer = tuple(_field(p, name) is not None for name in pointers)
    pack = driver.params(has_map, has_pointer).pack_into
    encoders = [maps[name] for name in compress(mapped, has_map)]
    read = attrgetter(*compress(mapped, has_map), *compress(pointers, has_pointer))
    blocks, check, counted = choice.blocks, p.check_sizes and p.sizes is not None, choice.counted

    def run(p: Any, partials: int = 0) -> None:
        buffer = driver.arguments()
        values = [tensor.data_ptr() for tensor in read(p)]
        for index, encode in enumerate(encoders):
            values[index] = encode(values[index])
        pack(buffer, 0, *values, constants)
        launch(blocks, check, counted, partials)

    return run


def _field(p: Any, path: str) -> Tensor | None:
    for name in path.split("."):
        p = getattr(p, name, None)
    return p


def _constants(
    p: Gemm | Wgrad,
    shape: Shape,
    choice: Choice,
    strides: tuple[int, ...],
    accumulate: bool = False,
    zeroed_bytes: int = 0,
    activation: Activation | None = None,
) -> bytes:
    f = activation or Activation("silu")
    return driver.CONSTANTS.pack(
        *strides,
        shape.groups,
        shape.tokens,
        p.slab,
        shape.m,
        shape.other,
        shape.other,
        choice.band,
        p.sizes is not None and p.sizes.itemsize == 8,
        accumulate,
        choice.streams,
        zeroed_bytes,
        f.alpha,
        f.kernel_limit(),
        f.up_offset,
        choice.most_parts,
    )


def _stride(t: Tensor, dimension: int) -> int:
    # Torch gives a dimension of one any stride, which TMA might refuse.
    return t.itemsize * (t.stride(dimension) if t.shape[dimension] > 1 else t.shape[-1])


def _row_stride(t: Tensor | None) -> int:
    return 0 if t is None else _stride(t, -2)


def _ragged(t: Tensor, rows: int, member_unit: int | None = None) -> Encoder:
    """With a `member_unit`, a fifth dimension picks the tensor of a list; 0 stands for no list."""
    # The row count is no part of the map, so changing token counts share it.
    stride = t.stride(0) * t.itemsize if member_unit else _row_stride(t)
    shape, strides = [t.shape[1], RAGGED, _ANY, _ANY], [stride, stride, 2**34 - stride]
    if member_unit is not None:
        shape.append(_ANY if member_unit else 1)
        strides.append(member_unit or 16)
    return encoder(Layout(t.itemsize, (*shape,), (*strides,), (LINE // t.itemsize, rows)))


def _stacked(t: Tensor, rows: int, member_unit: int | None = None) -> Encoder:
    shape = t.shape[2], t.shape[1], _ANY if member_unit else t.shape[0]
    strides = _row_stride(t), member_unit or _stride(t, 0)
    return encoder(Layout(t.itemsize, shape, strides, (LINE // t.itemsize, rows)))


def _int4_maps(p: Gemm, shape: Shape, depth: int) -> tuple[Encoder, ...]:
    assert p.int4 is not None
    n, k = (shape.other, shape.m) if p.int4.transposed else (shape.m, shape.other)
    box_n, box_k = (depth, BLOCK) if p.int4.transposed else (BLOCK, depth)
    # Sixteen rows' nibbles for one k take eight bytes: those are the map's elements.
    strides = 8 * k, _stride(p.weight.flatten(1), 0)
    layouts = [Layout(8, (k, n // 16, shape.groups), strides, (box_k, box_n // 16), swizzled=False)]
    for t in (p.int4.scale, p.int4.zero):
        box = box_n, -(-box_k // p.int4.group_size)
        extent = n, t.shape[1], shape.groups
        layouts.append(
            Layout(t.itemsize, extent, (_row_stride(t), _stride(t, 0)), box, swizzled=False)
        )
    return tuple(map(encoder, layouts))
