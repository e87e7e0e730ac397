"""From sorted rows back to tokens: the weighted sum, and the gradient of its weights."""

import triton
import triton.language as tl

from moe_gemm.kernels.contract import Combine, Launch, RouterGrad
from moe_gemm.kernels.triton.launch import Kernel
from moe_gemm.kernels.triton.matrix import Window, by_pointer, element, is_aligned, store
from moe_gemm.kernels.triton.numerics import narrow
from moe_gemm.kernels.triton.target import Target

_COLUMNS = tl.constexpr(256)
_SLOTS = tl.constexpr(64)


def plan_combine(problem: Combine, target: Target) -> Launch:
    hints = is_aligned(problem.y) and is_aligned(problem.out)
    y, out = by_pointer(problem.y, hints), by_pointer(problem.out, hints)
    weights = by_pointer(problem.weights, hints=False)
    tokens, width = problem.out.shape
    # Tokens and slots at a time: enough loads in flight, without compiling for each top_k.
    height, slots = (8, 1) if problem.row.shape[1] == 1 else (4, 4)
    kernel = Kernel(
        _combine,
        target,
        triton.cdiv(tokens, height) * triton.cdiv(width, _COLUMNS.value),
        (y.memory, problem.row, weights.memory, out.memory),
        y_layout=y.layout,
        weights_layout=weights.layout,
        out_layout=out.layout,
        top_k=problem.row.shape[1],
        TOKENS=height,
        SLOTS=slots,
    )
    return Launch(lambda p: kernel(p.y, p.row, p.weights, p.out), "sum over each token's rows")


def plan_router_grad(problem: RouterGrad, target: Target) -> Launch:
    dots, out = by_pointer(problem.dots, hints=False), by_pointer(problem.out, hints=False)
    kernel = Kernel(
        _router_grad,
        target,
        triton.cdiv(problem.row.numel(), _SLOTS.value),
        (dots.memory, problem.row, out.memory),
        dots_layout=dots.layout,
        out_layout=out.layout,
    )
    return Launch(lambda p: kernel(p.dots, p.row, p.out), "sum over each slot's partial dots")


@triton.jit
def _combine(
    y, row, weights, out, y_layout, weights_layout, out_layout, top_k,
    TOKENS: tl.constexpr, SLOTS: tl.constexpr,
):  # fmt: skip
    blocks = tl.cdiv(out_layout.columns, _COLUMNS)
    first, column = tl.program_id(0) // blocks * TOKENS, tl.program_id(0) % blocks * _COLUMNS
    token = first + tl.arange(0, TOKENS)
    columns = column + tl.arange(0, _COLUMNS)[None, :]
    total = tl.zeros([TOKENS, _COLUMNS], tl.float32)
    for done in range(0, top_k, SLOTS):
        for i in tl.static_range(SLOTS):
            inside = token < tl.where(done + i < top_k, out_layout.rows, 0)
            source = tl.load(row + token * top_k + done + i, inside, other=-1)
            wanted = (source >= 0)[:, None] & (columns < y_layout.columns)
            pointers = element(y, y_layout, source[:, None], columns)
            value = tl.load(pointers, wanted, other=0.0).to(tl.float32)
            if weights is not None:
                weight = tl.load(element(weights, weights_layout, token, done + i), inside)
                value *= tl.where(source >= 0, weight.to(tl.float32), 0.0)[:, None]
            total += value
    store(Window(out, out_layout, 0, 0, out_layout.rows, None), first, column, total)


@triton.jit
def _router_grad(dots, row, out, dots_layout, out_layout):
    WIDTH: tl.constexpr = 16
    top_k = out_layout.columns
    slot = tl.program_id(0) * _SLOTS + tl.arange(0, _SLOTS)
    inside = slot < out_layout.rows * top_k
    source = tl.load(row + slot, inside, other=-1)[:, None]
    total = tl.zeros([_SLOTS, WIDTH], tl.float32)
    for first in range(0, dots_layout.columns, WIDTH):
        columns = first + tl.arange(0, WIDTH)[None, :]
        wanted = (source >= 0) & (columns < dots_layout.columns)
        total += tl.load(element(dots, dots_layout, source, columns), wanted, other=0.0)
    result = narrow(tl.sum(total, 1), out.dtype.element_ty)
    tl.store(element(out, out_layout, slot // top_k, slot % top_k), result, inside)
