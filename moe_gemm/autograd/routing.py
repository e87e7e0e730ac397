"""Moving rows between token order and expert order, without atomics in either direction.

With r a slot's row, the sum of `weights[t, j] * <x[t], y[r]>` has three derivatives: `combine`
is the one by x, and `spread` gives the other two. So their derivatives are made of each other.
"""

from typing import Any

import torch
from torch import Tensor

from moe_gemm.autograd.common import apply, in_memory, needed_gradients, needs_graph
from moe_gemm.operators import routing


def dispatch(x: Tensor, token: Tensor, row: Tensor, backend: str | None) -> Tensor:
    """`out[row[t, j]] = x[t]`; the rows that no slot names are zero."""
    return _spread(x, None, None, token, row, True, backend)[0]


def combine(
    y: Tensor, weights: Tensor | None, token: Tensor, row: Tensor, backend: str | None
) -> Tensor:
    """`out[t]` is the sum of `weights[t, j] * y[row[t, j]]` over the slots not dropped."""
    if needs_graph(y, weights):
        return apply(_Combine, y, weights, token, row, backend)
    return routing.combine(y, row, weights, backend)


def _spread(
    x: Tensor, weights: Tensor | None, y: Tensor | None, *rest: Any
) -> tuple[Tensor, Tensor]:
    """`rest` is what `routing.spread` takes after these."""
    if needs_graph(x, weights, y):
        return apply(_Spread, x, weights, y, *rest)
    return routing.spread(x, weights, y, *rest)


class _Combine(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, y: Tensor, weights: Tensor | None, token: Tensor, row: Tensor, backend: str | None
    ) -> Tensor:
        needs_y = weights is not None and weights.requires_grad
        ctx.save_for_backward(y if needs_y else None, weights, token, row)
        ctx.constants = backend
        return routing.combine(y, row, weights, backend)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        y, weights, token, row = ctx.saved_tensors
        needs_y, needs_weights = needed_gradients(ctx)[:2]
        y = y if needs_weights else None
        dy, dweights = _spread(in_memory(gradient), weights, y, token, row, needs_y, ctx.constants)
        return dy if needs_y else None, dweights if needs_weights else None, None, None, None


class _Spread(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weights: Tensor | None,
        y: Tensor | None,
        token: Tensor,
        row: Tensor,
        with_rows: bool,
        backend: str | None,
    ) -> tuple[Tensor, Tensor]:
        ctx.save_for_backward(None if weights is None else x, weights, y, token, row)
        ctx.constants = with_rows, backend
        return routing.spread(x, weights, y, token, row, with_rows, backend)

    @staticmethod
    def backward(ctx: Any, drows: Tensor, ddots: Tensor) -> tuple[Tensor | None, ...]:
        x, weights, y, token, row = ctx.saved_tensors
        (with_rows, backend), needs = ctx.constants, ctx.needs_input_grad
        drows, ddots = in_memory(drows), in_memory(ddots)
        dx = dweights = dy = None
        if needs[0] and with_rows:
            dx = combine(drows, weights, token, row, backend)
        if needs[0] and y is not None:
            through_dots = combine(y, ddots, token, row, backend)
            dx = through_dots if dx is None else dx + through_dots
        if needs[1] and with_rows:
            dweights = _spread(x, weights, drows, token, row, False, backend)[1]
        if needs[2]:
            dy = _spread(x, ddots, None, token, row, True, backend)[0]
        return dx, dweights, dy, None, None, None, None
