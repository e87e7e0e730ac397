"""Sorting slots by expert, and summing each token's rows."""

import torch
from torch import Tensor

from moe_gemm.kernels.contract import Combine, Route
from moe_gemm.operators.library import operator
from moe_gemm.operators.recording import run


def accumulator_dtype(dtype: torch.dtype) -> torch.dtype:
    """The dtype in which sums of this dtype are kept."""
    return torch.float64 if dtype == torch.float64 else torch.float32


def _new_routing(
    ids: Tensor, weights: Tensor | None, num_experts: int, backend: str | None
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    slots, dtype = ids.numel(), torch.float32 if weights is None else weights.dtype
    return (
        ids.new_empty(num_experts, dtype=torch.int32),
        ids.new_empty(slots, dtype=torch.int32),
        ids.new_empty(ids.shape, dtype=torch.int32),
        ids.new_empty(0 if weights is None else slots, dtype=accumulator_dtype(dtype)),
    )


@operator(_new_routing)
def route(
    ids: Tensor, weights: Tensor | None, num_experts: int, backend: str | None
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The group sizes, each row's token, each slot's row, and each row's weight (or nothing)."""
    sizes, token, row, row_weights = _new_routing(ids, weights, num_experts, backend)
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
