"""Products with ragged rows: fprop and dgrad."""

import functools
import math
from typing import Any, NamedTuple

import triton
import triton.language as tl

from moe_gemm.kernels.contract import DOT_SPAN, VECTOR_BYTES, Activate, Gemm, Launch, Scattered
from moe_gemm.kernels.triton import epilogue, mainloop
from moe_gemm.kernels.triton.epilogue import Tensors, backward, deinterleave, forward
from moe_gemm.kernels.triton.int4 import Nibbles, Quantization
from moe_gemm.kernels.triton.launch import Descriptor, Scalar
from moe_gemm.kernels.triton.mainloop import (
    Built,
    Loop,
    banded,
    chunk_of,
    per_column,
    product,
    rescale,
)
from moe_gemm.kernels.triton.matrix import (
    Window,
    by_pointer,
    by_tma,
    element,
    halves_by_tma,
    is_aligned,
    source_rows,
    store,
)
from moe_gemm.kernels.triton.schedule import TABLE, Schedule, tile_count, tile_entry
from moe_gemm.kernels.triton.target import Target
from moe_gemm.kernels.triton.tiles import Tile, Work


class _Terms(NamedTuple):
    """Inside the kernel: what each column is scaled by, and what is added to it."""

    scale: Any
    scale_layout: Any
    bias: Any
    bias_layout: Any


def plan(problem: Gemm, target: Target) -> Launch | str:
    p, int4 = problem, problem.int4
    if int4 is not None and p.weights is not None:
        return "does not read INT4 weights from separate allocations"
    if int4 is not None and p.epilogue is not None:
        return "does not fuse an epilogue with INT4 weights"
    groups, n, k = len(p.weight), (p.weight if int4 is None else p.out).shape[1], p.x.shape[1]
    traits = mainloop.operand_traits(p.x.dtype, p.fast_accum, target)
    transposed_fp8 = p.x.itemsize == 1 and k > 1 and (p.x.stride(1), p.weight.stride(2)) != (1, 1)
    traits["decoded"] |= int4 is not None or transposed_fp8
    work = Work(
        "store"
        if p.epilogue is None
        else "activate"
        if isinstance(p.epilogue, Activate)
        else "backward",
        groups=min(groups, len(p.out)),
        m=triton.cdiv(len(p.out), groups),
        n=n,
        k=k,
        gathered=p.gather is not None,
        **traits,
    )
    return mainloop.plan_product(p, work, target, functools.partial(_build, work, target))


def _unit(scattered: Scattered | None, itemsize: int) -> Scalar | None:
    if scattered is None:
        return None
    return Scalar(scattered.unit // itemsize, "i64", min(scattered.unit, VECTOR_BYTES) // itemsize)


def _build(work: Work, target: Target, p: Gemm, tile: Tile, precision: str) -> Built:
    groups, rows, int4 = len(p.weight), len(p.out), p.int4
    halved = isinstance(p.epilogue, Activate) and p.epilogue.activation.gated
    paired = halved and p.epilogue is not None and not p.epilogue.activation.interleaved
    span = tile.n // 2 if halved else tile.n  # columns of the activation, or of the plain product
    width = work.n // 2 if halved else work.n

    data, nibbles = p.weight, None
    if int4 is not None:
        nibbles = Nibbles(int4.shuffled, int4.transposed, math.gcd(int4.group_size, 256))
        data = data.view(groups, data.shape[1] // 16, -1) if int4.shuffled else data
    aligned = is_aligned(p.x) and is_aligned(data, ragged=False)
    hints = not work.tiny or (aligned and epilogue.all_aligned(p.out, p.epilogue))
    x, weight = by_pointer(p.x, hints), by_pointer(data, hints, ragged=False)
    if tile.tma and p.gather is None and p.xs is None:
        x = by_tma(p.x, tile.m, tile.k)
    if tile.tma and int4 is None and p.weights is None:
        weight = (
            halves_by_tma(data, tile.n, tile.k)
            if paired
            else by_tma(data, tile.n, tile.k, ragged=False)
        )
    interleaved = p.epilogue is not None and p.epilogue.activation.interleaved
    chunk = max(tile.chunk // 2, DOT_SPAN) if interleaved else tile.chunk  # h is twice as wide
    memory, arguments = epilogue.describe(
        p.out, p.epilogue, tile.m, min(span, chunk), hints, tile.tma
    )
    whole = by_pointer(p.out, hints)
    bias, weight_scale = by_pointer(p.bias, False), by_pointer(p.weight_scale, False)
    scale, zero = (by_pointer(t, not work.tiny) for t in (int4[:2] if int4 else (None, None)))

    # Encoding a descriptor needs a CUDA context, which an autograd thread lacks until a launch.
    described = any(isinstance(m, Descriptor) for m in (x.memory, weight.memory, *memory))
    schedule, row_tiles = None, triton.cdiv(rows, tile.m)
    if p.sizes is not None or described:
        schedule = Schedule(target, p.sizes, groups, rows, p.slab, tile.m)
        row_tiles = schedule.most_tiles
    kernel = mainloop.product_kernel(_gemm, target, tile)(
        mainloop.programs(tile, row_tiles * triton.cdiv(width, span), p.num_sms, target),
        (
            *(x.memory, weight.memory, TABLE if schedule else None, p.gather),
            *(bias.memory, p.x_scale, weight_scale.memory, scale.memory, zero.memory),
            *(p.xs and p.xs.offsets, p.weights and p.weights.offsets, whole.memory, *memory),
        ),
        x_layout=x.layout,
        weight_layout=weight.layout,
        bias_layout=bias.layout,
        weight_scale_layout=weight_scale.layout,
        scale_layout=scale.layout,
        zero_layout=zero.layout,
        whole_layout=whole.layout,
        x_scale_stride=None if p.x_scale is None else Scalar(p.x_scale.stride(0), "i64"),
        x_unit=_unit(p.xs, p.x.itemsize),
        weight_unit=_unit(p.weights, data.itemsize),
        group_size=int4 and int4.group_size,
        groups=groups,
        width=width,
        slab=p.slab,
        tail_end=rows if p.zero_tail else 0,
        SPAN=span,
        LOOP=Loop(
            x.access,
            weight.access,
            paired=paired,
            **mainloop.arithmetic(p.x.dtype, work, tile, precision, target),
            nibbles=nibbles,
            stages=tile.stages if work.decoded else None,
        ),
        **arguments,
    )

    def run(p: Gemm) -> None:
        table = None if schedule is None else schedule(p.sizes, p.out.device)
        kernel(
            *(p.x, p.weight, table, p.gather, p.bias, p.x_scale, p.weight_scale),
            *(p.int4[:2] if p.int4 else (None, None)),
            *(p.xs and p.xs.offsets, p.weights and p.weights.offsets, p.out),
            *epilogue.tensors_of(p.out, p.epilogue),
        )

    return kernel, run


@triton.jit
def _affine(block, row_scale, terms, group, column):
    block = rescale(block, row_scale, terms.scale, terms.scale_layout, group, column)
    if terms.bias is not None:
        block += per_column(terms.bias, terms.bias_layout, group, column, block.shape[1])
    return block


@triton.jit
def _zero_tail(out, layout, table, groups, slab, end):
    """Zeroes the rows before `end` that follow the last group, or any group in its slab."""
    ROWS: tl.constexpr = 16
    COLUMNS: tl.constexpr = 128
    begin = tl.where(slab > 0, 0, tl.load(table + 4 * groups - 3))
    for block in range(tl.program_id(0), tl.cdiv(end - begin, ROWS), tl.num_programs(0)):
        rows = begin + block * ROWS + tl.arange(0, ROWS)[:, None]
        group = tl.where(slab > 0, tl.minimum(rows // tl.maximum(slab, 1), groups - 1), groups - 1)
        unused = (rows >= tl.load(table + 4 * group + 1)) & (rows < end)
        for column in range(0, tl.max(unused.to(tl.int32)) * layout.columns, COLUMNS):
            columns = tl.multiple_of(column, COLUMNS) + tl.arange(0, COLUMNS)[None, :]
            tl.store(element(out, layout, rows, columns), 0.0, unused & (columns < layout.columns))


@triton.jit
def _gemm(
    x, weight, table, gather, bias, x_scale, weight_scale, scale, zero, x_offsets, weight_offsets,
    whole, out, out_up, h, h_up, a, dots, row_weights,
    x_layout, weight_layout, bias_layout, weight_scale_layout, scale_layout, zero_layout,
    whole_layout, out_layout, h_layout, a_layout, dots_layout, x_scale_stride, x_unit, weight_unit,
    numbers, group_size, groups, width, slab, tail_end,
    SPAN: tl.constexpr, TILE: tl.constexpr, LOOP: tl.constexpr, FINISH: tl.constexpr,
):  # fmt: skip
    tensors = Tensors(out, out_up, h, h_up, a, dots, row_weights)
    layouts = Tensors(out_layout, None, h_layout, None, a_layout, dots_layout, None)
    quantization = Quantization(scale, scale_layout, zero, zero_layout, group_size)
    terms = _Terms(weight_scale, weight_scale_layout, bias, bias_layout)
    STEP: tl.constexpr = FINISH.width if LOOP.paired else FINISH.width * TILE.n // SPAN
    across = tl.cdiv(width, SPAN)
    down = tl.cdiv(out_layout.rows, TILE.m) if table is None else tile_count(table, groups)
    for index in tl.range(
        tl.program_id(0), down * across, tl.num_programs(0), flatten=TILE.persistent
    ):
        if table is None:
            group, first_tile, start, end = 0, 0, 0, out_layout.rows
        else:
            group, first_tile, start, end = tile_entry(table, groups, index // across)
        i, j = banded(index - first_tile * across, tl.cdiv(end - start, TILE.m), across, TILE.band)
        row, column = i * TILE.m, j * SPAN

        if x_offsets is None:
            left = Window(x, x_layout, 0, start, end, gather)
        else:
            left = Window(
                x + tl.load(x_offsets + group) * x_unit, x_layout, 0, 0, end - start, None
            )
        if weight_offsets is None:
            right = Window(weight, weight_layout, group, 0, weight_layout.rows, None)
        else:
            member = weight + tl.load(weight_offsets + group) * weight_unit
            right = Window(member, weight_layout, 0, 0, weight_layout.rows, None)
        first_column = column if LOOP.paired else j * TILE.n
        total = product(left, right, quantization, row, first_column, x_layout.columns, TILE, LOOP)

        row_scale = None
        if x_scale is not None:
            rows = source_rows(Window(x, x_layout, 0, start, end, gather), row, TILE.m)
            inside = start + row + tl.arange(0, TILE.m) < end
            row_scale = tl.load(x_scale + rows.to(tl.int64) * x_scale_stride, inside, other=0.0)
        for part in tl.static_range(SPAN // FINISH.width):
            block = _affine(
                chunk_of(total, part, STEP), row_scale, terms, group, first_column + part * STEP
            )
            at = column + part * FINISH.width
            if FINISH.form is None:
                store(Window(out, out_layout, 0, start, end, None), row, at, block, FINISH.access)
            elif FINISH.backward:
                backward(block, tensors, layouts, numbers, start, end, row, at, FINISH)
            else:
                if LOOP.paired:
                    up = chunk_of(total, part + SPAN // STEP, STEP)
                    gate, up = block, _affine(up, row_scale, terms, group, width + at)
                elif FINISH.form.interleaved:
                    gate, up = deinterleave(block)
                else:
                    gate, up = block, block
                forward(gate, up, tensors, layouts, numbers, start, end, row, at, FINISH)
    if table is not None:
        _zero_tail(whole, whole_layout, table, groups, slab, tail_end)
