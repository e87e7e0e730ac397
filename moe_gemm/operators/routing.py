"""Sorting slots by expert, and moving rows between that order and the tokens'."""

import torch
from torch import Tensor

from moe_gemm.kernels.contract import Combine, Route, Spread
from moe_gemm.operators.library import operator
from moe_gemm.operators.recording import run


def accumulator_dtype(dtype: torch.dtype) -> torch.dtype:
    """The dtype in which sums of this dtype are kept."""
    return torch.float64 if dtype == torch.float64 else torch.float32


def _new_routing(
    ids: Tensor, weights: Tensor | None, num_experts: int, rows: int, backend: str | None
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    dtype = torch.float32 if weights is None else weights.dtype
    return (
        ids.new_empty(num_experts, dtype=torch.int32),
        ids.new_empty(rows, dtype=torch.int32),
        ids.new_empty(ids.shape, dtype=torch.int32),
        ids.new_empty(0 if weights is None else rows, dtype=accumulator_dtype(dtype)),
    )


@operator(_new_routing)
def route(
    ids: Tensor, weights: Tensor | None, num_experts: int, rows: int, backend: str | None
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The group sizes, each row's token, each slot's row, and each row's weight (or nothing)."""
    sizes, token, row, row_weights = _new_routing(ids, weights, num_experts, rows, backend)
    run(Route(ids, sizes, token, row, weights, None if weights is None else row_weights), backend)
    return sizes, token, row, row_weights


def _new_sum(y: Tensor, row: Tensor, *unused: object) -> Tensor:
    return y.new_empty(row.shape[0], y.shape[1])


@operator(_new_sum)
def combine(y: Tensor, row: Tensor, weights: Tensor | None, backend: str | None) -> Tensor:
    """`out[t]` is the sum of `weights[t, j] * y[row[t, j]]`, skipping rows of -1."""
    out = _new_sum(y, row)
    run(Combine(y, row, out, weights), backend)
    return out


def _new_spread(
    x: Tensor,
    weights: Tensor | None,
    y: Tensor | None,
    token: Tensor,
    row: Tensor,
    with_rows: bool,
    backend: str | None,
) -> tuple[Tensor, Tensor]:
    dots = x.new_empty(0) if weights is None or y is None else weights.new_zeros(row.shape)
    return x.new_empty(token.shape[0] if with_rows else 0, x.shape[1]), dots


@operator(_new_spread)
def spread(
    x: Tensor,
    weights: Tensor | None,
    y: Tensor | None,
    token: Tensor,
    row: Tensor,
    with_rows: bool,
    backend: str | None,
) -> tuple[Tensor, Tensor]:
    """Each slot's row, `weights[t, j] * x[t]`, and `<x[t], y[row[t, j]]>` in the weights' dtype.

    The first is empty unless `with_rows`, and the second unless there are weights and a y.
    """
    out, dots = _new_spread(x, weights, y, token, row, with_rows, backend)
    if with_rows or y is not None:
        wanted = out if with_rows else None, weights, y, None if y is None else dots
        run(Spread(x, token, row, *wanted), backend)
    return out, dots
