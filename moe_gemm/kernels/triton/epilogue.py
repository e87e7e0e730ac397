"""What becomes of a block of a product: stored, activated, or taken back through an activation."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from moe_gemm.kernels.contract import DOT_SPAN, Activate, ActivateBackward, Launch, Pointwise
from moe_gemm.kernels.triton import activation
from moe_gemm.kernels.triton.activation import Form, activate
from moe_gemm.kernels.triton.launch import Kernel, Memory
from moe_gemm.kernels.triton.matrix import (
    Matrix,
    Window,
    by_pointer,
    by_tma,
    is_aligned,
    load,
    store,
)
from moe_gemm.kernels.triton.numerics import narrow
from moe_gemm.kernels.triton.target import Target

Epilogue = Activate | ActivateBackward | None
_DOT_SPAN = tl.constexpr(DOT_SPAN)
_ROWS = tl.constexpr(16)  # of a program that runs an epilogue on its own
_COLUMNS = tl.constexpr(128)


class Tensors(NamedTuple):
    """An epilogue's tensors, or something about each. Gate and up are apart, to bound each."""

    out: Any
    out_up: Any = None
    h: Any = None
    h_up: Any = None
    a: Any = None
    dots: Any = None
    row_weights: Any = None


@dataclass(frozen=True)
class Finish:
    """The compile-time policies of an epilogue."""

    form: Form | None
    backward: bool
    access: str  # of out, h and a
    width: int  # of a block of the activation


def tensors_of(out: Tensor, epilogue: Epilogue) -> Tensors:
    if epilogue is None:
        return Tensors(out)

    def halves(h: Tensor | None) -> tuple[Tensor | None, Tensor | None]:
        apart = epilogue.activation.gated and not epilogue.activation.interleaved
        if h is None or not apart:
            return h, None
        gate, up = h.chunk(2, 1)
        return gate, up

    if isinstance(epilogue, Activate):
        return Tensors(out, None, *halves(epilogue.h))
    return Tensors(
        *halves(out), *halves(epilogue.h), epilogue.a, epilogue.dots, epilogue.row_weights
    )


def all_aligned(out: Tensor, epilogue: Epilogue) -> bool:
    return all(t is None or is_aligned(t) for t in tensors_of(out, epilogue)[:5])


def describe(
    out: Tensor, epilogue: Epilogue, rows: int, width: int, hints: bool, tma: bool
) -> tuple[list[Memory], dict[str, Any]]:
    """A kernel's memory arguments, in the order of `Tensors`, and its other arguments by name."""
    tensors, backward = tensors_of(out, epilogue), isinstance(epilogue, ActivateBackward)
    form, numbers = (None, None) if epilogue is None else activation.split(epilogue.activation)
    wide = 2 * width if form is not None and form.interleaved else width
    widths = (wide if backward else width, width, wide, width, width)
    matrices = [by_pointer(t, hints) for t in tensors[:5]]
    if tma:
        fast = [
            Matrix(None, None, "ragged") if t is None else by_tma(t, rows, columns)
            for t, columns in zip(tensors, widths, strict=False)
        ]
        matrices = fast if all(m.access == "ragged" for m in fast) else matrices
    dots = by_pointer(tensors.dots, hints=False)
    return [*(m.memory for m in matrices), dots.memory, tensors.row_weights], {
        "out_layout": matrices[0].layout,
        "h_layout": matrices[2].layout,
        "a_layout": matrices[4].layout,
        "dots_layout": dots.layout,
        "numbers": numbers,
        "FINISH": Finish(form, backward, matrices[0].access, width),
    }


def plan_pointwise(problem: Pointwise, target: Target) -> Launch:
    hints = is_aligned(problem.product) and all_aligned(problem.out, problem.epilogue)
    is_forward = isinstance(problem.epilogue, Activate)

    def with_h(p: Pointwise) -> Epilogue:
        return p.epilogue._replace(h=p.product) if is_forward else p.epilogue

    memory, arguments = describe(
        problem.out, with_h(problem), _ROWS.value, _COLUMNS.value, hints, False
    )
    product = by_pointer(problem.product, hints)
    rows, width = (problem.out if is_forward else problem.product).shape
    blocks = triton.cdiv(width, _COLUMNS.value)
    kernel = Kernel(
        _pointwise,
        target,
        triton.cdiv(rows, _ROWS.value) * blocks,
        (product.memory, *memory),
        product_layout=product.layout,
        blocks=blocks,
        **arguments,
    )
    return Launch(lambda p: kernel(p.product, *tensors_of(p.out, with_h(p))), "pointwise")


@triton.jit
def deinterleave(block):
    return block.reshape(block.shape[0], block.shape[1] // 2, 2).split()


@triton.jit
def _load_pair(
    first, second, layout, start, end, row, column, ROWS: tl.constexpr, FINISH: tl.constexpr
):
    """Gate and up, for a block of the activation."""
    window = Window(first, layout, 0, start, end, None)
    if FINISH.form.interleaved:
        gate, up = deinterleave(
            load(window, row, 2 * column, ROWS, 2 * FINISH.width, FINISH.access)
        )
    else:
        gate = load(window, row, column, ROWS, FINISH.width, FINISH.access)
        up = gate
        if FINISH.form.gated:
            other = Window(second, layout, 0, start, end, None)
            up = load(other, row, column, ROWS, FINISH.width, FINISH.access)
    return gate.to(tl.float32), up.to(tl.float32)


@triton.jit
def _store_pair(first, second, layout, start, end, row, column, gate, up, FINISH: tl.constexpr):
    window = Window(first, layout, 0, start, end, None)
    if FINISH.form.interleaved:
        store(window, row, 2 * column, tl.interleave(gate, up), FINISH.access)
    else:
        store(window, row, column, gate, FINISH.access)
        if FINISH.form.gated:
            store(Window(second, layout, 0, start, end, None), row, column, up, FINISH.access)


@triton.jit
def forward(gate, up, tensors, layouts, numbers, start, end, row, column, FINISH: tl.constexpr):
    DTYPE: tl.constexpr = (
        tensors.out.dtype.element_ty if FINISH.access == "pointer" else tensors.out.dtype
    )
    gate, up = narrow(gate, DTYPE), narrow(up, DTYPE)
    if tensors.h is not None:
        _store_pair(tensors.h, tensors.h_up, layouts.h, start, end, row, column, gate, up, FINISH)
    a, _, _ = activate(gate.to(tl.float32), up.to(tl.float32), numbers, FINISH.form)
    store(Window(tensors.out, layouts.out, 0, start, end, None), row, column, a, FINISH.access)


@triton.jit
def backward(da, tensors, layouts, numbers, start, end, row, column, FINISH: tl.constexpr):
    ROWS: tl.constexpr = da.shape[0]
    gate, up = _load_pair(tensors.h, tensors.h_up, layouts.h, start, end, row, column, ROWS, FINISH)
    a, by_gate, by_up = activate(gate, up, numbers, FINISH.form)
    if tensors.dots is not None:
        dots = tl.sum((a * da).reshape(ROWS, FINISH.width // _DOT_SPAN, _DOT_SPAN), 2)
        store(
            Window(tensors.dots, layouts.dots, 0, start, end, None), row, column // _DOT_SPAN, dots
        )
    if tensors.row_weights is not None:
        rows = start + row + tl.arange(0, ROWS)
        weights = tl.load(tensors.row_weights + rows, rows < end, other=0.0)[:, None]
        a, da = a * weights, da * weights
    if tensors.a is not None:
        store(Window(tensors.a, layouts.a, 0, start, end, None), row, column, a, FINISH.access)
    d_gate, d_up = da * by_gate, da * by_up
    _store_pair(
        tensors.out, tensors.out_up, layouts.out, start, end, row, column, d_gate, d_up, FINISH
    )


@triton.jit
def _pointwise(
    product,
    out,
    out_up,
    h,
    h_up,
    a,
    dots,
    row_weights,
    product_layout,
    out_layout,
    h_layout,
    a_layout,
    dots_layout,
    numbers,
    blocks,
    FINISH: tl.constexpr,
):
    row, column = tl.program_id(0) // blocks * _ROWS, tl.program_id(0) % blocks * _COLUMNS
    end = out_layout.rows
    if FINISH.backward:
        da = load(Window(product, product_layout, 0, 0, end, None), row, column, _ROWS, _COLUMNS)
        tensors = Tensors(out, out_up, h, h_up, a, dots, row_weights)
        layouts = Tensors(out_layout, None, h_layout, None, a_layout, dots_layout, None)
        backward(da.to(tl.float32), tensors, layouts, numbers, 0, end, row, column, FINISH)
    else:
        gate, up = _load_pair(h, h_up, h_layout, 0, end, row, column, _ROWS, FINISH)
        result, _, _ = activate(gate, up, numbers, FINISH.form)
        store(Window(out, out_layout, 0, 0, end, None), row, column, result)
