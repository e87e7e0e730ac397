"""Every problem in plain PyTorch: the specification, and what runs on a CPU.

It reads group sizes on the host, so on a GPU it synchronises.
"""

from collections.abc import Callable, Iterable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from moe_gemm.kernels import int4
from moe_gemm.kernels.contract import (
    DOT_SPAN,
    FP8_ROW_ALIGNMENT,
    LEAST_PEAK,
    Activate,
    ActivateBackward,
    Address,
    Combine,
    Gemm,
    GroupSum,
    Label,
    Launch,
    Pointwise,
    Problem,
    QuantizeColumns,
    QuantizeRows,
    Route,
    RouterGrad,
    Spread,
    Transpose,
    Wgrad,
    epilogue_alone,
)
from moe_gemm.kernels.sizes import group_rows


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


def _groups(x: Tensor, gather: Tensor | None, spans: list[slice]) -> Iterable[Tensor]:
    """Each group's rows. With small groups, one split is much cheaper than a slice for each."""
    counts = [rows.stop - rows.start for rows in spans]
    if gather is None and sum(counts) == spans[-1].stop:
        return x[: spans[-1].stop].split_with_sizes(counts)
    return (_take(x, gather, rows) for rows in spans)


def _gemm(p: Gemm) -> None:
    spans, written = group_rows(p.sizes, p.out.shape[0], p.slab), 0
    xs = _groups(p.x, p.gather, spans) if p.xs is None else p.xs.tensors
    weights = p.weight.mT.unbind() if p.weights is None else [w.T for w in p.weights.tensors]
    operands = zip(spans, xs, weights, _groups(p.out, None, spans), strict=True)
    for group, (rows, x, weight, out) in enumerate(operands):
        if rows.start == rows.stop:
            continue
        if p.zero_tail and written < rows.start:
            p.out[written : rows.start].zero_()
        written = rows.stop
        if p.epilogue is None:
            _group_product(p, group, rows, x, weight, out)
        else:
            step = _epilogue_of(p.epilogue, rows, out)
            _group_product(p, group, rows, x, weight, step.product)
            _pointwise(step)
    if p.zero_tail and written < p.out.shape[0]:
        p.out[written:].zero_()


def _epilogue_of(epilogue: Activate | ActivateBackward, rows: slice, out: Tensor) -> Pointwise:
    if isinstance(epilogue, Activate):
        return epilogue_alone(Activate(epilogue.activation, _part(epilogue.h, rows)), out)
    optional = [_part(t, rows) for t in (epilogue.row_weights, epilogue.a, epilogue.dots)]
    return epilogue_alone(ActivateBackward(epilogue.activation, epilogue.h[rows], *optional), out)


def _group_product(p: Gemm, group: int, rows: slice, x: Tensor, right: Tensor, out: Tensor) -> None:
    """`x @ right`, where `right` is the group's stored weight, transposed."""
    if (q := p.int4) is not None:
        features = (out if q.transposed else x).shape[1]
        weight = int4.dequantize(
            right.T, q.scale[group], q.zero[group], q.group_size, features, q.shuffled, x.dtype
        )
        right = weight if q.transposed else weight.T
    if p.x_scale is not None:
        product = _wide_product(x, right) * _take(p.x_scale, p.gather, rows)[:, None]
        if p.weight_scale is not None:
            product *= p.weight_scale[group]
        out.copy_(product if p.bias is None else product + p.bias[group])
    elif p.bias is None:
        torch.mm(x, right, out=out)
    else:
        torch.addmm(p.bias[group], x, right, out=out)


def _wide_product(a: Tensor, b: Tensor) -> Tensor:
    a, b = _widen(a), _widen(b)
    return torch.mm(a, b, out=a.new_empty(a.shape[0], b.shape[1]))  # out= is never autocast


def _pointwise(p: Pointwise) -> None:
    epilogue, product = p.epilogue, _widen(p.product)
    if isinstance(epilogue, Activate):
        p.out.copy_(epilogue.activation(product))
        return
    weights = None if epilogue.row_weights is None else epilogue.row_weights[:, None]
    da = product if weights is None else product * weights
    a = epilogue.activation.backward(_widen(epilogue.h), da, p.out)
    if epilogue.a is not None:
        torch.mul(a, 1 if weights is None else weights, out=epilogue.a)
    if epilogue.dots is not None:
        terms, short = a.mul_(product), -a.shape[1] % DOT_SPAN
        terms = F.pad(terms, (0, short)) if short else terms
        torch.sum(terms.unflatten(1, (-1, DOT_SPAN)), 2, out=epilogue.dots)


def _wgrad(p: Wgrad) -> None:
    spans = group_rows(p.sizes, _row_count(p.dy, p.dy_gather), p.slab)
    dys, xs = _groups(p.dy, p.dy_gather, spans), _groups(p.x, p.x_gather, spans)
    for group, (dy, x, out) in enumerate(zip(dys, xs, p.out.unbind(), strict=True)):
        if out.dtype == x.dtype:
            torch.addmm(out, dy.T, x, beta=int(p.accumulate), out=out)  # beta 0 ignores NaN in out
            continue
        product = _wide_product(dy.T, x)
        if p.dy_scale is not None and p.x_scale is not None and len(x):
            product = product * p.dy_scale[group, :, None] * p.x_scale[group]
        if p.accumulate:
            out += product
        else:
            out.copy_(product)


def _group_sum(p: GroupSum) -> None:
    spans = group_rows(p.sizes, _row_count(p.x, p.gather), p.slab)
    sums = [
        (x if p.row_weights is None else x * p.row_weights[rows, None]).sum(0)
        for rows, x in zip(spans, _groups(p.x, p.gather, spans), strict=True)
    ]
    p.out.copy_(torch.stack(sums))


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
    if (rows := len(p.token)) < len(ids) and (kept := int(p.sizes.sum())) > rows:
        raise ValueError(
            f"max_slots must cover every slot that is not dropped, {kept} in all, got {rows}"
        )
    p.token.copy_(order[:rows] // p.ids.shape[1])
    row = torch.empty_like(order).scatter_(0, order, torch.arange(len(ids), device=ids.device))
    p.row.copy_(row.masked_fill_(ids == experts, -1).view(p.row.shape))
    if p.weights is not None and p.row_weights is not None:
        p.row_weights.copy_(p.weights.flatten()[order[:rows]])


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


def _spread(p: Spread) -> None:
    token, slot = (p.row >= 0).nonzero().unbind(1)
    row, x = p.row[token, slot].long(), p.x.index_select(0, token)
    if p.y is not None and p.dots is not None:
        p.dots[token, slot] = (_widen(x) * p.y.index_select(0, row)).sum(1).to(p.dots.dtype)
    if p.out is not None:
        x = x if p.weights is None else _widen(x) * p.weights[token, slot, None]
        p.out.zero_().index_copy_(0, row, x.to(p.out.dtype))


def _address(p: Address) -> None:
    ranks = torch.arange(p.destinations.shape[1], device=p.ids.device)
    slots = ((p.ids // p.share)[:, :, None] == ranks).sum(1)
    invalid = (p.ids < -1) | (p.ids > len(ranks) * p.share)
    p.destinations.copy_(ranks.where(slots > 0, -1))
    counts = torch.cat(((slots > 0).sum(0), slots.sum(0), invalid.sum()[None]))
    p.counts[: len(counts)].add_(counts)


def _label(p: Label) -> None:
    own = torch.arange(len(p.token), device=p.token.device)
    ids, rank = p.ids[p.token], (p.row[p.token] == own[:, None]).int().argmax(1, keepdim=True)
    p.out_ids.copy_((ids % p.share).where(ids // p.share == rank, -1))
    p.out_weights.copy_(p.weights[p.token])


def _router_grad(p: RouterGrad) -> None:
    p.out.copy_(p.dots.sum(1)[p.row].masked_fill_(p.row < 0, 0))


def _encode(x: Tensor, scale: Tensor, dtype: torch.dtype) -> Tensor:
    largest = torch.finfo(dtype).max
    return (x / scale).clamp_(-largest, largest).to(dtype)


def _quantize(
    x: Tensor, dim: int, dtype: torch.dtype, limit: Tensor | None = None, least: float = LEAST_PEAK
) -> tuple[Tensor, ...]:
    magnitude = x.abs().amax(dim, keepdim=True)
    if limit is not None:
        magnitude = magnitude.minimum(limit.reshape(())).where(magnitude.isfinite(), magnitude)
    scale = magnitude.clamp(min=least) / torch.finfo(dtype).max
    return _encode(x, scale, dtype), scale.squeeze(dim)


def _quantize_rows(p: QuantizeRows) -> None:
    for group, rows in enumerate(group_rows(p.sizes, p.out.shape[0], p.slab)):
        x = _take(p.x, p.gather, rows).float()
        x, least = (x, LEAST_PEAK) if p.fold is None else (x * p.fold[group], LEAST_PEAK**2)
        p.out[rows], p.scale[rows] = _quantize(x, 1, p.out.dtype, p.limit, least)


def _quantize_columns(p: QuantizeColumns) -> None:
    total, groups, start = _row_count(p.x, p.gather), p.scale.shape[0], 0
    sizes = torch.full((groups,), total // groups, device="cpu") if p.sizes is None else p.sizes
    for group, rows in enumerate(group_rows(sizes, total, p.slab)):
        x = _take(p.x, p.gather, rows).float()
        padded = len(x) + -len(x) % FP8_ROW_ALIGNMENT
        x = F.pad(x, (0, 0, 0, max(padded - len(x), 1)))  # an empty group needs a scale too
        values, p.scale[group] = _quantize(x, 0, p.out.dtype)
        p.out[start : start + rows.stop - rows.start] = values[: rows.stop - rows.start]
        p.out[start + rows.stop - rows.start : start + padded].zero_()
        start += padded
        if p.padded_sizes is not None:
            p.padded_sizes[group] = padded


def _transpose(p: Transpose) -> None:
    p.out.copy_(p.x if p.scale is None else _encode(p.x.float(), p.scale[:, None], p.out.dtype))


_SOLVERS: dict[type, Callable[[Any], None]] = {
    Gemm: _gemm,
    Wgrad: _wgrad,
    GroupSum: _group_sum,
    Route: _route,
    Combine: _combine,
    Spread: _spread,
    Address: _address,
    Label: _label,
    RouterGrad: _router_grad,
    QuantizeRows: _quantize_rows,
    QuantizeColumns: _quantize_columns,
    Pointwise: _pointwise,
    Transpose: _transpose,
}
