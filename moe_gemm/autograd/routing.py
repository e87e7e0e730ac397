"""Moving rows between token order and expert order, without atomics in either direction."""

from typing import Any

import torch
from torch import Tensor

from moe_gemm.autograd.common import creates_graph, in_memory, needed_gradients, needs_graph
from moe_gemm.operators import routing


def dispatch(x: Tensor, row: Tensor, rows: int, backend: str | None) -> Tensor:
    """`out[row[t, j]] = x[t]`; the rows that no slot names are zero."""
    return _move(x, _tokens(_slots(row, rows), row), row, backend)


def combine(y: Tensor, row: Tensor, weights: Tensor | None, backend: str | None) -> Tensor:
    """`out[t]` is the sum of `weights[t, j] * y[row[t, j]]` over the slots not dropped."""
    if needs_graph(y, weights):
        return _Combine.apply(y, weights, row, backend)
    return routing.combine(y, row, weights, backend)


def _slots(row: Tensor, rows: int) -> Tensor:
    """The inverse of `row`, as `[rows,1]`: each row's flat slot, or -1."""
    count = row.numel()
    slots = row.new_full((count + 1,), -1)  # dropped slots land in the extra element
    slots[row.flatten()] = torch.arange(count, dtype=row.dtype, device=row.device)
    return slots[:rows, None]


def _tokens(slots: Tensor, row: Tensor) -> Tensor:
    return slots // max(row.shape[1], 1)


def _move(x: Tensor, index: Tensor, inverse: Tensor, backend: str | None) -> Tensor:
    if needs_graph(x):
        return _Move.apply(x, index, inverse, backend)
    return routing.combine(x, index, None, backend)


class _Move(torch.autograd.Function):
    """An unweighted sum over `index`, whose adjoint is the same over `inverse`."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, index: Tensor, inverse: Tensor, backend: str | None) -> Tensor:
        ctx.save_for_backward(index, inverse)
        ctx.backend = backend
        return routing.combine(x, index, None, backend)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        index, inverse = ctx.saved_tensors
        return _move(in_memory(gradient), inverse, index, ctx.backend), None, None, None


class _Combine(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, y: Tensor, weights: Tensor | None, row: Tensor, backend: str | None
    ) -> Tensor:
        needs_y = weights is not None and weights.requires_grad
        ctx.save_for_backward(y if needs_y else None, weights, row)
        ctx.backend, ctx.rows = backend, y.shape[0]
        return routing.combine(y, row, weights, backend)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        y, weights, row = ctx.saved_tensors
        gradient = in_memory(gradient)
        backend, slots = ctx.backend, _slots(row, ctx.rows)
        tokens, flat_row = _tokens(slots, row), row.reshape(row.numel(), 1)
        if weights is None:
            return _move(gradient, tokens, row, backend), None, None, None
        dy = dweights = None
        needs = needed_gradients(ctx)
        if needs[1]:
            wide = routing.accumulator_dtype(y.dtype)
            dots = (_move(gradient, tokens, row, backend) * y).sum(1, keepdim=True, dtype=wide)
            dweights = _move(dots, flat_row, slots, backend).view(row.shape).to(weights.dtype)
        if needs[0]:
            row_weights = _move(weights.reshape(row.numel(), 1), slots, flat_row, backend)
            if creates_graph():
                dy = (_move(gradient, tokens, row, backend) * row_weights).to(gradient.dtype)
            else:
                dy = routing.combine(gradient, tokens, row_weights, backend)
        return dy, dweights, None, None
