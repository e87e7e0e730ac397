"""`gemm` and `wgrad`, whose derivatives of every order are made of the same two."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from moe_gemm.autograd.common import (
    apply,
    in_memory,
    needed_gradients,
    needs_graph,
    packed_rows,
)
from moe_gemm.autograd.main_grad import MainGrad
from moe_gemm.kernels.contract import is_column_major
from moe_gemm.operators import fp8, products
from moe_gemm.operators.library import Options, Weight, already_checked
from moe_gemm.operators.replay import by_value, replayed


def gemm(
    x: Tensor,
    x_scale: Tensor | None,
    weight: Weight,
    sizes: Tensor | None,
    bias: Tensor | None,
    transposed: bool,
    options: Options,
    main_grad: MainGrad | None = None,
) -> Tensor:
    """Each group's `x @ weight.T + bias`, or `x @ weight` if transposed."""
    if needs_graph(x, weight.data, bias):
        return apply(_Gemm, x, bias, *weight, x_scale, sizes, transposed, options, main_grad)
    return products.gemm(x, x_scale, weight, sizes, bias, transposed, options)


def wgrad(
    dy: Tensor, x: Tensor, sizes: Tensor | None, column_major: bool, options: Options
) -> Tensor:
    """Each group's `dy.T @ x`."""
    if needs_graph(dy, x):
        return apply(_Wgrad, dy, x, sizes, column_major, options)
    return products.wgrad(dy, x, sizes, column_major, options)


def group_sum(dy: Tensor, sizes: Tensor | None, options: Options) -> Tensor:
    """The sum of each group's rows."""
    if needs_graph(dy):  # eight columns make rows that every back end can load
        return wgrad(dy, dy.new_ones(dy.shape[0], 8), sizes, False, options)[..., 0]
    return products.group_sum(dy, sizes, options)


@by_value
class _Settings(NamedTuple):
    packing: Sequence[int]
    transposed: bool
    options: Options


class _Gemm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        bias: Tensor | None,
        data: Tensor,
        scale: Tensor | None,
        zero: Tensor | None,
        packing: Sequence[int],
        x_scale: Tensor | None,
        sizes: Tensor | None,
        transposed: bool,
        options: Options,
        main_grad: MainGrad | None,
    ) -> Tensor:
        weight = Weight(data, scale, zero, packing)
        if not transposed:  # with the scales that this finds, dgrad reads the weight only once
            weight = fp8.for_fprop(weight, options)
        ctx.save_for_backward(x if data.requires_grad else None, data, weight.scale, zero, sizes)
        ctx.constants = _Settings(packing, transposed, already_checked(options)), main_grad
        return products.gemm(x, x_scale, weight, sizes, bias, transposed, options)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        dy, saved = in_memory(dy), ctx.saved_tensors
        needs = needed_gradients(ctx, dy, saved[1], ctx.constants[1] is not None)
        results = _gradients(dy, *saved, *ctx.constants, *needs[:3])
        return *results, None, None, None, None, None, None, None, None


@replayed
def _gradients(
    dy: Tensor,
    x: Tensor,
    data: Tensor,
    scale: Tensor | None,
    zero: Tensor | None,
    sizes: Tensor | None,
    settings: _Settings,
    main_grad: MainGrad | None,
    *needs: bool,
) -> tuple[Tensor | None, ...]:
    """Those of x, the bias and the weight."""
    packing, transposed, options = settings
    dy = packed_rows(dy)
    dx = dbias = dweight = None
    if needs[0]:
        weight = Weight(data, scale, zero, packing)
        dx = gemm(dy, None, weight, sizes, None, not transposed, options)
    if needs[1]:
        dbias = group_sum(dy, sizes, options)
    if needs[2]:
        left, right = (x, dy) if transposed else (dy, x)
        if main_grad is not None and (buffer := main_grad.buffer(data)) is not None:
            products.wgrad_into(left, right, sizes, True, options, buffer)
            dweight = main_grad.mark_added(data)
        else:
            dweight = wgrad(left, right, sizes, is_column_major(data), options)
    return dx, dbias, dweight


class _Wgrad(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, dy: Tensor, x: Tensor, sizes: Tensor | None, column_major: bool, options: Options
    ) -> Tensor:
        ctx.save_for_backward(dy, x, sizes)
        ctx.constants = options
        return products.wgrad(dy, x, sizes, column_major, options)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        dy, x, sizes = ctx.saved_tensors
        gradient = in_memory(gradient)
        weight = Weight(gradient if is_column_major(gradient) else gradient.contiguous())
        ddy = dx = None
        needs = needed_gradients(ctx, dy, gradient)
        if needs[0]:
            ddy = gemm(x, None, weight, sizes, None, False, ctx.constants)
        if needs[1]:
            dx = gemm(dy, None, weight, sizes, None, True, ctx.constants)
        return ddy, dx, None, None, None
