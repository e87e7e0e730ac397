"""Products of lists of matrices that share N and K."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from moe_gemm.autograd.common import apply, in_memory, needed_gradients, needs_graph, packed_rows
from moe_gemm.autograd.products import gemm, group_sum, wgrad
from moe_gemm.kernels.contract import is_column_major
from moe_gemm.kernels.sizes import upload
from moe_gemm.operators import lists, products
from moe_gemm.operators.library import Options, Weight
from moe_gemm.operators.replay import is_intercepted

_LAUNCH_BYTES = 2**25  # that a large GPU copies in the time that another wgrad adds


def gemm_list(
    xs: list[Tensor],
    weights: list[Tensor],
    options: Options,
    bias: Tensor | None = None,
    x_scale: Tensor | None = None,
    weight_scale: Tensor | None = None,
) -> Tensor:
    """Each `x @ weight.T + bias[g]`, stacked."""
    if not needs_graph(bias, *xs, *weights):
        return lists.gemm_list(xs, weights, options, bias, x_scale, weight_scale)
    return apply(_GemmList, options, bias, x_scale, weight_scale, *xs, *weights)


def _send_rows(rows: Sequence[int], device: torch.device) -> Tensor:
    if not is_intercepted():
        return upload(rows, device)
    return products.send_sizes(torch.tensor(rows, device="cpu"), sum(rows), False, False, device)


def _are_long(xs: Sequence[Tensor]) -> bool:
    """Whether a wgrad for each costs less than the copy that would stack them."""
    if is_intercepted():  # their rows may be unknown
        return False
    return sum([x.nbytes for x in xs]) >= _LAUNCH_BYTES * len(xs)


class _GemmList(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        options: Options,
        bias: Tensor | None,
        x_scale: Tensor | None,
        weight_scale: Tensor | None,
        *tensors: Tensor,
    ) -> Tensor:
        xs, weights = list(tensors[: len(tensors) // 2]), list(tensors[len(tensors) // 2 :])
        needed = [x if w.requires_grad else None for x, w in zip(xs, weights, strict=True)]
        ctx.save_for_backward(weight_scale, *needed, *weights)
        ctx.constants = options, [x.shape[0] for x in xs]
        return lists.gemm_list(xs, weights, options, bias, x_scale, weight_scale)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        weight_scale, *tensors = ctx.saved_tensors
        options, rows = ctx.constants
        count, dy = len(rows), packed_rows(in_memory(dy))
        xs, weights, dys = tensors[:count], tensors[count:], dy.split_with_sizes(rows)
        results: list[Tensor | None] = [None] * (2 * count)
        needs = needed_gradients(ctx, dy, weights[0])

        def stack(chosen: list[int]) -> tuple[Tensor, Tensor]:
            stacked = dy if len(chosen) == count else torch.cat([dys[g] for g in chosen])
            return stacked, _send_rows([rows[g] for g in chosen], dy.device)

        chosen = [g for g in range(count) if needs[4 + g]]
        if chosen:
            if weight_scale is None:
                dx = gemm_list([dys[g] for g in chosen], [weights[g].T for g in chosen], options)
            else:  # stacked column-major, which is the transposed copy that an FP8 dgrad needs
                data = torch.stack([weights[g].view(torch.uint8).T for g in chosen]).mT
                data = data.view(weights[0].dtype)  # as bytes, since autocast cannot stack FP8
                weight = Weight(data, torch.stack([weight_scale[g] for g in chosen]))
                stacked, sizes = stack(chosen)
                dx = gemm(stacked, None, weight, sizes, None, True, options)
            parts = dx.split_with_sizes([rows[g] for g in chosen])
            for g, part in zip(chosen, parts, strict=True):
                results[g] = part
        chosen = [g for g in range(count) if needs[4 + count + g]]
        if chosen and _are_long([xs[g] for g in chosen]):
            for g in chosen:
                dw = wgrad(dys[g], xs[g], None, is_column_major(weights[g]), options)
                results[count + g] = dw.squeeze(0)
        elif chosen:
            stacked, sizes = stack(chosen)
            column_major = is_column_major(weights[chosen[0]])
            dw = wgrad(stacked, torch.cat([xs[g] for g in chosen]), sizes, column_major, options)
            for g, part in zip(chosen, dw.unbind(), strict=True):
                results[count + g] = part
        dbias = None
        if needs[1]:
            dbias = group_sum(dy, _send_rows(rows, dy.device), options)
        return None, dbias, None, None, *results
