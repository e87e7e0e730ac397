"""Turns a problem and a tile into a launch: tensor maps, constants and pointers."""

from collections.abc import Callable

from torch import Tensor

from moe_gemm.kernels.activation import Activation
from moe_gemm.kernels.contract import ActivateBackward, Gemm, Wgrad
from moe_gemm.kernels.cutlass import driver
from moe_gemm.kernels.cutlass.driver import Encoder, Layout, encoder
from moe_gemm.kernels.cutlass.tiles import Choice, Shape
from moe_gemm.kernels.cutlass.variant import Work

BLOCK = 64
LINE = 128
RAGGED = 2**30  # params.cuh explains ragged maps
_ANY = 2**31 - 1  # the extent of a dimension that the hardware need not bound
_NO_EXTRAS: tuple[int, ...] = (0,) * 10  # the pointers that a plain gemm leaves null


def gemm_launch(p: Gemm, work: Work, shape: Shape, choice: Choice) -> Callable[[Gemm], None]:
    tile = choice.tile
    kernel = driver.load(work, tile, p.out.device.index)
    if p.int4:
        a_map, scale_map, zero_map = _int4_maps(p, shape, tile.slices * BLOCK)
    else:
        weight = p.weight.mT if work.transposed_a else p.weight
        a_map = _stacked(weight, BLOCK, p.weights.unit if p.weights else None)
    b_map = _ragged(p.x, tile.box, p.xs.unit if p.xs else 0) if p.gather is None else _unused
    h, weighted, _, _ = _epilogue_tensors(p)
    out_map = _unused if p.epilogue else _ragged(p.out, BLOCK)
    check = p.check_sizes and p.sizes is not None
    constants = _constants(
        p,
        shape,
        choice,
        strides=(0, *map(_row_stride, (p.out, p.x, h, weighted))),
        zeroed_bytes=p.out.shape[1] * p.out.itemsize if p.zero_tail else 0,
        activation=p.epilogue.activation if p.epilogue else None,
    )
    pack, blocks = driver.PARAMS.pack_into, choice.blocks
    plain = not (
        p.int4 or p.epilogue or p.xs or p.weights or p.gather is not None or p.x_scale is not None
    )

    def run(p: Gemm) -> None:
        x, out, bias, sizes = p.x.data_ptr(), p.out.data_ptr(), _address(p.bias), _address(p.sizes)
        buffer = driver.arguments()
        int4_maps, extras = (b"", b""), _NO_EXTRAS
        if not plain:
            if p.int4:
                int4_maps = scale_map(p.int4.scale.data_ptr()), zero_map(p.int4.zero.data_ptr())
            members = (group.offsets if group else None for group in (p.weights, p.xs))
            tensors = p.weight_scale, p.x_scale, p.gather, p.x, *members, *_epilogue_tensors(p)
            extras = tuple(map(_address, tensors))
        maps = a_map(p.weight.data_ptr()), b_map(x), out_map(out)
        pack(buffer, 0, *maps, *int4_maps, sizes, out, bias, *extras, constants)
        kernel.launch(blocks, check, choice.counted)

    return run


def wgrad_launch(p: Wgrad, work: Work, shape: Shape, choice: Choice) -> Callable[[Wgrad], None]:
    tile = choice.tile
    kernel = driver.load(work, tile, p.out.device.index)
    if work.transposed_a:
        a_map = _unused if work.gathered == "a" else _ragged(p.dy, BLOCK)
        b_map = _unused if work.gathered == "b" else _ragged(p.x, BLOCK)
    else:
        a_map, b_map = _stacked(p.dy.mT[None], BLOCK), _stacked(p.x.mT[None], tile.box)
    out_map = _stacked(p.out, BLOCK) if work.epilogue == "store" else _unused
    gathers_dy = work.gathered == "a"
    strides = (
        p.out.stride(0) * p.out.itemsize,
        *map(_row_stride, (p.out, p.dy if gathers_dy else p.x)),
        0,
        0,
    )
    constants = _constants(p, shape, choice, strides, accumulate=p.accumulate)
    check = p.check_sizes and p.sizes is not None

    def run(p: Wgrad) -> None:
        dy, x, out = p.dy.data_ptr(), p.x.data_ptr(), p.out.data_ptr()
        gather = (_address(p.dy_gather), dy) if gathers_dy else (_address(p.x_gather), x)
        buffer = driver.arguments()
        maps = a_map(dy), b_map(x), out_map(out), b"", b""
        pointers = _address(p.sizes), out, 0, _address(p.dy_scale), _address(p.x_scale), *gather
        driver.PARAMS.pack_into(buffer, 0, *maps, *pointers, *(0,) * 6, constants)
        kernel.launch(choice.blocks, check, False)

    return run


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
        p.sizes is not None and p.check_sizes,
        zeroed_bytes,
        f.alpha,
        f.kernel_limit(),
        f.up_offset,
    )


def _epilogue_tensors(p: Gemm) -> tuple[Tensor | None, ...]:
    if isinstance(p.epilogue, ActivateBackward):
        return p.epilogue.h, p.epilogue.a, p.epilogue.row_weights, p.epilogue.dots
    return p.epilogue.h if p.epilogue else None, None, None, None


def _address(t: Tensor | None) -> int:
    return 0 if t is None else t.data_ptr()


def _unused(_: int) -> bytes:
    return b""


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
