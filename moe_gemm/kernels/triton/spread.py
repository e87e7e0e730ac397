"""From tokens to sorted rows: the adjoint of `combine.py`'s sum."""

import triton
import triton.language as tl

from moe_gemm.kernels.contract import Launch, Spread
from moe_gemm.kernels.triton.launch import Kernel
from moe_gemm.kernels.triton.matrix import Window, by_pointer, element, is_aligned, store
from moe_gemm.kernels.triton.numerics import narrow
from moe_gemm.kernels.triton.target import Target

_ROWS = tl.constexpr(8)
_COLUMNS = tl.constexpr(256)
_SLOTS = tl.constexpr(32)


def plan(problem: Spread, target: Target) -> Launch:
    p = problem
    hints = all(t is None or is_aligned(t) for t in (p.x, p.out, p.y))
    x, out, y = (by_pointer(t, hints) for t in (p.x, p.out, p.y))
    weights = by_pointer(p.weights, hints=False)
    kernel = Kernel(
        _spread,
        target,
        triton.cdiv(len(p.token), _ROWS.value),
        (x.memory, p.token, p.row, out.memory, weights.memory, y.memory, p.dots),
        x_layout=x.layout,
        out_layout=out.layout,
        weights_layout=weights.layout,
        y_layout=y.layout,
        rows=len(p.token),
        top_k=p.row.shape[1],
    )
    return Launch(lambda p: kernel(*p), "copy to each row")


@triton.jit
def _spread(
    x, token, row, out, weights, y, dots,
    x_layout, out_layout, weights_layout, y_layout, rows, top_k,
):  # fmt: skip
    first = tl.program_id(0) * _ROWS
    own = first + tl.arange(0, _ROWS)
    source = tl.load(token + own, own < rows, other=0)
    slot = tl.full([_ROWS], -1, tl.int32)  # stays so for the row of a dropped one
    for done in range(0, top_k, _SLOTS):
        slots = done + tl.arange(0, _SLOTS)[None, :]
        named = tl.load(row + source[:, None] * top_k + slots, slots < top_k, other=-1)
        slot = tl.maximum(slot, tl.max(tl.where(named == own[:, None], slots, -1), 1))
    kept = (slot >= 0) & (own < rows)
    if weights is not None:
        weight = tl.load(element(weights, weights_layout, source, slot), kept, other=0.0)
    products = tl.zeros([_ROWS, _COLUMNS], tl.float32)
    for column in range(0, x_layout.columns, _COLUMNS):
        columns = tl.multiple_of(column, _COLUMNS) + tl.arange(0, _COLUMNS)[None, :]
        wanted = kept[:, None] & (columns < x_layout.columns)
        block = tl.load(element(x, x_layout, source[:, None], columns), wanted, other=0.0)
        block = block.to(tl.float32)
        if y is not None:
            other = tl.load(element(y, y_layout, own[:, None], columns), wanted, other=0.0)
            products += block * other.to(tl.float32)
        if weights is not None:
            block *= weight.to(tl.float32)[:, None]
        if out is not None:
            store(Window(out, out_layout, 0, 0, rows, None), first, column, block)
    if y is not None:
        total = narrow(tl.sum(products, 1), dots.dtype.element_ty)
        tl.store(dots + source * top_k + slot, total, kept)
