"""Problems rewritten as simpler ones, for a back end that lacks a fusion.

A rewrite returns a `Step`, or None if it does not apply. Making a step only allocates, so dispatch
can offer its problem to a back end before any work is done.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from moe_gemm.kernels.contract import (
    Activate,
    Address,
    Combine,
    Gemm,
    GroupSum,
    Problem,
    QuantizeColumns,
    QuantizeRows,
    Route,
    RouterGrad,
    Spread,
    Wgrad,
    epilogue_alone,
)
from moe_gemm.kernels.sizes import assert_sizes, group_rows, tail_mask

Solve = Callable[[Any], None]


class Step(NamedTuple):
    """`run(launch, solve)` does the work: `launch` takes `problem`, and `solve` any other."""

    name: str
    problem: Problem
    run: Callable[[Solve, Solve], object]


Rewrite = Callable[[Problem], Step | None]


def pack_first(p: Problem) -> Step | None:
    """Packs strided rows, biases and scales: the copy costs less than a slower kernel would."""
    if isinstance(p, Gemm):
        matrices = {"x": p.x} if p.xs is None else {}
        vectors = {"bias": p.bias, "x_scale": p.x_scale, "weight_scale": p.weight_scale}
    elif isinstance(p, Wgrad) and p.x_scale is None:
        matrices, vectors = {"dy": p.dy, "x": p.x}, {}
    else:
        return None
    sources = {field: t for field, t in matrices.items() if t.stride(1) != 1 or t.stride(0) == 0}
    sources |= {field: t for field, t in vectors.items() if t is not None and not t.is_contiguous()}
    packed: dict[str, Any] = {field: t.new_empty(t.shape) for field, t in sources.items()}
    inner = p._replace(**packed)

    def run(launch: Solve, solve: Solve) -> None:
        for field, source in sources.items():
            packed[field].copy_(source)
        launch(inner)

    return Step("packed copy", inner, run) if sources else None


def gather_first(p: Problem) -> Step | None:
    """Copies the gathered rows into a packed operand."""
    inner: Gemm | Wgrad
    if isinstance(p, Gemm) and p.gather is not None:
        index, fields = p.gather, ["x"] if p.x_scale is None else ["x", "x_scale"]
        inner = p._replace(gather=None)
    elif isinstance(p, Wgrad) and p.x_gather is not None:
        index, fields, inner = p.x_gather, ["x"], p._replace(x_gather=None)
    elif isinstance(p, Wgrad) and p.dy_gather is not None:
        index, fields, inner = p.dy_gather, ["dy"], p._replace(dy_gather=None)
    else:
        return None
    sources = {field: getattr(p, field) for field in fields}
    packed = {field: t.new_empty(len(index), *t.shape[1:]) for field, t in sources.items()}
    inner = inner._replace(**packed)

    def run(launch: Solve, solve: Solve) -> None:
        for field, source in sources.items():
            torch.index_select(source, 0, index, out=packed[field])
        launch(inner)

    return Step("separate gather", inner, run)


def epilogue_after(p: Problem) -> Step | None:
    """Stores the plain product, then applies the epilogue to it."""
    if not isinstance(p, Gemm) or p.epilogue is None:
        return None
    rest = epilogue_alone(p.epilogue, p.out)
    inner = p._replace(out=rest.product, epilogue=None, zero_tail=False)

    def run(launch: Solve, solve: Solve) -> None:
        launch(inner)
        solve(rest)
        if p.zero_tail and p.sizes is not None:
            p.out.masked_fill_(tail_mask(p.sizes, len(p.out), p.slab), 0)

    return Step("separate epilogue", inner, run)


def dense_loop(p: Problem) -> Step | None:
    """Runs scattered groups one by one."""
    if not isinstance(p, Gemm) or (p.xs is None and p.weights is None):
        return None
    if p.xs is None:
        xs = [p.x[rows] for rows in group_rows(p.sizes, len(p.out))]
    else:
        xs = list(p.xs.tensors)
    products = list(members(p, xs, p.weight.unbind() if p.weights is None else p.weights.tensors))

    def run(launch: Solve, solve: Solve) -> None:
        for product in products:
            solve(product)  # each has its own shape and alignment, and so its own plan
        if p.zero_tail:
            p.out[sum(map(len, xs)) :].zero_()

    return Step("one launch a group", products[0], run) if products else None


def members(p: Gemm, xs: Sequence[Tensor], weights: Sequence[Tensor]) -> Iterator[Gemm]:
    """The dense product of each group that has rows, with p's output, scales and options."""
    end = 0
    for group, (x, weight) in enumerate(zip(xs, weights, strict=True)):
        rows, one, end = slice(end, end + len(x)), slice(group, group + 1), end + len(x)
        if len(x):
            yield Gemm(
                x,
                weight[None],
                None,
                p.out[rows],
                None if p.bias is None else p.bias[one],
                p.num_sms,
                x_scale=None if p.x_scale is None else p.x_scale[rows],
                weight_scale=None if p.weight_scale is None else p.weight_scale[one],
                fast_accum=p.fast_accum,
            )


FALLBACKS: tuple[Rewrite, ...] = (pack_first, gather_first, epilogue_after, dense_loop)


def is_empty(p: Problem) -> bool:
    """Whether a dimension is zero. Back ends never see such a problem."""
    if isinstance(p, Gemm):
        return p.out.numel() == 0 or p.x.shape[1] == 0
    if isinstance(p, Route):  # even with no room for rows, the ids are checked
        return p.ids.numel() == 0
    return any(isinstance(field, Tensor) and field.numel() == 0 for field in p)


def solve_empty(p: Problem, solve: Solve) -> None:
    """Writes the outputs of a problem that has an empty dimension, without a host sync."""
    if isinstance(p, Gemm):
        if p.out.numel():  # an empty reduction: the bias and the epilogue remain
            rows, width = p.out.shape
            if p.epilogue is not None and p.epilogue.activation.gated:
                width = width * 2 if isinstance(p.epilogue, Activate) else width // 2
            x, weight = p.out.new_zeros(rows, 8), p.out.new_zeros(len(p.weight), width, 8)
            plain = Gemm(x, weight, p.sizes, p.out, p.bias, p.num_sms, p.slab, p.zero_tail)
            solve(plain._replace(epilogue=p.epilogue))
        elif p.sizes is not None and p.check_sizes:
            assert_sizes(p.sizes, len(p.out), p.slab)
    elif isinstance(p, Wgrad):
        if p.sizes is not None and p.check_sizes:
            assert_sizes(p.sizes, p.rows, p.slab)
        if not p.accumulate:
            p.out.zero_()
    elif isinstance(p, GroupSum | Combine | RouterGrad):
        p.out.zero_()
    elif isinstance(p, Spread) and p.out is not None:
        p.out.zero_()
    elif isinstance(p, Address):
        p.destinations.fill_(-1)
    elif isinstance(p, Route):
        p.sizes.zero_()
    elif isinstance(p, QuantizeRows | QuantizeColumns):
        p.scale.fill_(1)
        if isinstance(p, QuantizeColumns) and p.padded_sizes is not None:
            p.padded_sizes.zero_()
