"""Every problem in plain PyTorch: the specification, and what runs on a CPU.

It reads group sizes on the host, so on a GPU it synchronises.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from moe_gemm.kernels import int4
from moe_gemm.kernels.contract import (
    DOT_SPAN,
    FP8_ROW_ALIGNMENT,
    Activate,
    ActivateBackward,
    Combine,
    Gemm,
    GroupSum,
    Launch,
    Pointwise,
    Problem,
    QuantizeColumns,
    QuantizeRows,
    Route,
    RouterGrad,
    Transpose,
    Wgrad,
)
from moe_gemm.kernels.sizes import group_rows

_SMALLEST_MAGNITUDE = 1e-12


def unavailable(device: torch.device) -> str | None:
    """The reference serves every device."""
    return None


def plan(problem: Problem) -> Launch | str:
    """The reference declines nothing."""
    return Launch(_SOLVERS[type(problem)], "plain PyTorch")


def _widen(x: Tensor) -> Tensor:
    return x if x.dtype == torch.float64 else x.float()


def _take(x: Tensor, gather: Tensor | None, rows: slice) -> Tensor:
    return x[rows] if gather is None else x.index_select(0, gather[rows])


def _part(x: Tensor | None, rows: slice) -> Tensor | None:
    return None if x is None else x[rows]


def _row_count(x: Tensor, gather: Tensor | None) -> int:
    return (x if gather is None else gather).shape[0]


def _gemm(p: Gemm) -> None:
    total, written = p.out.shape[0], 0
    for group, rows in enumerate(group_rows(p.sizes, total, p.slab)):
        if rows.start == rows.stop:
            continue
        if p.zero_tail and written < rows.start:
            p.out[written : rows.start].zero_()
        written = rows.stop
        if p.epilogue is None:
            _group_product(p, group, rows, p.out[rows])
            continue
        epilogue, product = p.epilogue, None
        if isinstance(epilogue, Activate):
            product, width = _part(epilogue.h, rows), p.weight.shape[1]
        else:
            width = p.out.shape[1] // (1 + epilogue.activation.gated)
            epilogue = ActivateBackward(
                epilogue.activation,
                epilogue.h[rows],
                _part(epilogue.row_weights, rows),
                _part(epilogue.a, rows),
                _part(epilogue.dots, rows),
            )
        if product is None:
            product = p.out.new_empty(rows.stop - rows.start, width)
        _group_product(p, group, rows, product)
        _pointwise(Pointwise(product, p.out[rows], epilogue))
    if p.zero_tail and written < total:
        p.out[written:].zero_()


def _group_product(p: Gemm, group: int, rows: slice, out: Tensor) -> None:
    x = _take(p.x, p.gather, rows) if p.xs is None else p.xs.tensors[group]
    weight = p.weight[group] if p.weights is None else p.weights.tensors[group]
    if (q := p.int4) is not None:
        features = (out if q.transposed else x).shape[1]
        weight = int4.dequantize(
            weight, q.scale[group], q.zero[group], q.group_size, features, q.shuffled, x.dtype
        )
        weight = weight.T if q.transposed else weight
    if p.x_scale is not None:
        product = _wide_product(x, weight.T) * _take(p.x_scale, p.gather, rows)[:, None]
        if p.weight_scale is not None:
            product *= p.weight_scale[group]
        out.copy_(product if p.bias is None else product + p.bias[group])
    elif p.bias is None:
        torch.mm(x, weight.T, out=out)
    else:
        torch.addmm(p.bias[group], x, weight.T, out=out)


def _wide_product(a: Tensor, b: Tensor) -> Tensor:
    a, b = _widen(a), _widen(b)
    return torch.mm(a, b, out=a.new_empty(a.shape[0], b.shape[1]))  # out= is never autocast


def _pointwise(p: Pointwise) -> None:
    epilogue, product = p.epilogue, _widen(p.product)
    if isinstance(epilogue, Activate):
        p.out.copy_(epilogue.activation(product))
        return
    h = _widen(epilogue.h)
    weights = None if epilogue.row_weights is None else epilogue.row_weights[:, None]
    p.out.copy_(epilogue.activation.backward(h, product if weights is None else product * weights))
    if epilogue.a is None and epilogue.dots is None:
        return
    a = epilogue.activation(h)
    if epilogue.a is not None:
        epilogue.a.copy_(a if weights is None else a * weights)
    if epilogue.dots is not None:
        terms = F.pad(a * product, (0, -a.shape[1] % DOT_SPAN))
        torch.sum(terms.unflatten(1, (-1, DOT_SPAN)), 2, out=epilogue.dots)


def _wgrad(p: Wgrad) -> None:
    for group, rows in enumerate(group_rows(p.sizes, _row_count(p.dy, p.dy_gather), p.slab)):
        dy, x, out = _take(p.dy, p.dy_gather, rows).T, _take(p.x, p.x_gather, rows), p.out[group]
        if out.dtype == x.dtype:
            torch.addmm(out, dy, x, beta=int(p.accumulate), out=out)  # beta 0 ignores NaN in out
            continue
        product = _wide_product(dy, x)
        if p.dy_scale is not None and p.x_scale is not None and rows.start < rows.stop:
            product = product * p.dy_scale[group, :, None] * p.x_scale[group]
        if p.accumulate:
            out += product
        else:
            out.copy_(product)


def _group_sum(p: GroupSum) -> None:
    for group, rows in enumerate(group_rows(p.sizes, _row_count(p.x, p.gather), p.slab)):
        x = _take(p.x, p.gather, rows)
        p.out[group] = (x if p.row_weights is None else x * p.row_weights[rows, None]).sum(0)


def _route(p: Route) -> None:
    experts, ids = p.sizes.shape[0], p.ids.flatten()
    low, high = map(int, torch.aminmax(ids))
    if low < -1 or high > experts:
        raise ValueError(
            f"top_k_index must hold expert ids from 0 to {experts - 1}, or -1 or {experts} for a "
            f"dropped slot, got {low if low < -1 else high}"
        )
    ids = ids.masked_fill(ids < 0, experts)
    order = ids.argsort(stable=True)
    p.sizes.copy_(ids.bincount(minlength=experts + 1)[:experts])
    p.token.copy_(order // p.ids.shape[1])
    row = torch.empty_like(order).scatter_(0, order, torch.arange(len(ids), device=ids.device))
    p.row.copy_(row.masked_fill_(ids == experts, -1).view(p.row.shape))
    if p.weights is not None and p.row_weights is not None:
        p.row_weights.copy_(p.weights.flatten()[order])


def _combine(p: Combine) -> None:
    total = None
    for slot, row in enumerate(p.row.unbind(1)):
        term = _widen(p.y.index_select(0, row.clamp(min=0)))
        if p.weights is not None:
            term *= p.weights[:, slot, None]
        term.index_fill_(0, (row < 0).nonzero()[:, 0], 0)
        total = term if total is None else total.add_(term)
    assert total is not None
    p.out.copy_(total)


def _router_grad(p: RouterGrad) -> None:
    p.out.copy_(p.dots.sum(1)[p.row].masked_fill_(p.row < 0, 0))


def _quantize(x: Tensor, dim: int, dtype: torch.dtype, limit: Tensor | None) -> tuple[Tensor, ...]:
    largest = torch.finfo(dtype).max
    magnitude = x.abs().amax(dim, keepdim=True)
    if limit is not None:
        magnitude = magnitude.minimum(limit.reshape(())).where(magnitude.isfinite(), magnitude)
    scale = magnitude.clamp(min=_SMALLEST_MAGNITUDE) / largest
    return (x / scale).clamp_(-largest, largest).to(dtype), scale.squeeze(dim)


def _quantize_rows(p: QuantizeRows) -> None:
    for group, rows in enumerate(group_rows(p.sizes, p.out.shape[0], p.slab)):
        x = _take(p.x, p.gather, rows).float()
        folded = x if p.fold is None else x * p.fold[group]
        p.out[rows], p.scale[rows] = _quantize(folded, 1, p.out.dtype, p.limit)


def _quantize_columns(p: QuantizeColumns) -> None:
    total, groups, start = _row_count(p.x, p.gather), p.scale.shape[0], 0
    sizes = torch.full((groups,), total // groups, device="cpu") if p.sizes is None else p.sizes
    for group, rows in enumerate(group_rows(sizes, total, p.slab)):
        x = _take(p.x, p.gather, rows).float()
        padded = len(x) + -len(x) % FP8_ROW_ALIGNMENT
        x = F.pad(x, (0, 0, 0, max(padded - len(x), 1)))  # an empty group needs a scale too
        values, p.scale[group] = _quantize(x, 0, p.out.dtype, None)
        p.out[start : start + rows.stop - rows.start] = values[: rows.stop - rows.start]
        p.out[start + rows.stop - rows.start : start + padded].zero_()
        start += padded
        if p.padded_sizes is not None:
            p.padded_sizes[group] = padded


def _transpose(p: Transpose) -> None:
    p.out.copy_(p.x)


_SOLVERS: dict[type, Callable[[Any], None]] = {
    Gemm: _gemm,
    Wgrad: _wgrad,
    GroupSum: _group_sum,
    Route: _route,
    Combine: _combine,
    RouterGrad: _router_grad,
    QuantizeRows: _quantize_rows,
    QuantizeColumns: _quantize_columns,
    Pointwise: _pointwise,
    Transpose: _transpose,
}
