"""The two primitives, `gemm` and `wgrad`, for weights in every format."""

import torch
from torch import Tensor

from moe_gemm.kernels.contract import (
    Activate,
    ActivateBackward,
    Gemm,
    GroupSum,
    Int4,
    Wgrad,
    is_column_major,
)
from moe_gemm.kernels.sizes import check_sizes, sizes_from_offsets, upload
from moe_gemm.operators import fp8
from moe_gemm.operators.library import Options, Weight, operator
from moe_gemm.operators.overlap import check_unshared
from moe_gemm.operators.recording import every_time, run


def gemm_problem(
    x: Tensor,
    x_scale: Tensor | None,
    weight: Weight,
    sizes: Tensor | None,
    bias: Tensor | None,
    transposed: bool,
    options: Options,
    out: Tensor,
    zero_tail: bool = True,
    gather: Tensor | None = None,
    epilogue: Activate | ActivateBackward | None = None,
) -> Gemm:
    """States `x @ weight.T`, or `x @ weight` if transposed, quantizing what has to be."""
    data, scale, zero, packing = weight
    slab = out.shape[0] // data.shape[0] if options.padded else 0
    if transposed and not packing:
        data = data.mT
    num_sms, check = options.num_sms, options.check_sizes
    problem = Gemm(
        x, data, sizes, out, bias, num_sms, slab, zero_tail, gather, epilogue, check_sizes=check
    )
    if scale is None and not options.fp8:
        return problem
    if scale is not None and zero is not None:
        return problem._replace(int4=Int4(scale, zero, packing[0], bool(packing[1]), transposed))
    problem = problem._replace(x_scale=x_scale, fast_accum=options.fast_accum)
    return fp8.quantize_gemm(problem, weight, transposed, options)


def new_product(
    x: Tensor,
    x_scale: Tensor | None,
    weight: Weight,
    sizes: Tensor | None,
    bias: Tensor | None,
    transposed: bool,
    options: Options,
) -> Tensor:
    """The uninitialised result of `gemm`."""
    width = weight.in_features if transposed else weight.data.shape[1]
    return x.new_empty(x.shape[0], width, dtype=options.dtype)


def _gemm_flops(x: Tensor, x_scale: Tensor | None, weight: Weight, *unused: object) -> int:
    return 2 * x.shape[0] * weight.data.shape[1] * weight.in_features


def _wgrad_flops(dy: Tensor, x: Tensor, *unused: object) -> int:
    return 2 * dy.shape[0] * dy.shape[1] * x.shape[1]


def _nothing(*unused: object) -> None:
    """The fake of an operator that only mutates."""


@operator(new_product, _gemm_flops)
def gemm(
    x: Tensor,
    x_scale: Tensor | None,
    weight: Weight,
    sizes: Tensor | None,
    bias: Tensor | None,
    transposed: bool,
    options: Options,
) -> Tensor:
    """fprop, or dgrad if transposed."""
    out = new_product(x, x_scale, weight, sizes, bias, transposed, options)
    run(gemm_problem(x, x_scale, weight, sizes, bias, transposed, options, out), options.backend)
    return out


@operator(_nothing, _gemm_flops)
def gemm_into(
    x: Tensor,
    x_scale: Tensor | None,
    weight: Weight,
    sizes: Tensor | None,
    transposed: bool,
    options: Options,
    out: Tensor,
) -> None:
    """`gemm` into the caller's tensor."""
    check_unshared(out, x, weight.data)
    run(gemm_problem(x, x_scale, weight, sizes, None, transposed, options, out), options.backend)


def new_weight_gradient(like: Tensor, groups: int, n: int, k: int, column_major: bool) -> Tensor:
    """A gradient laid out as its weight is, so that autograd has nothing to copy."""
    if column_major:
        return like.new_empty_strided((groups, n, k), (n * k, 1, n))
    return like.new_empty(groups, n, k)


def run_wgrad(
    dy: Tensor,
    x: Tensor,
    sizes: Tensor | None,
    options: Options,
    out: Tensor,
    accumulate: bool = False,
    dy_gather: Tensor | None = None,
    x_gather: Tensor | None = None,
) -> None:
    """Writes or adds each group's `dy.T @ x` to `out`."""
    if is_column_major(out):
        dy, x, dy_gather, x_gather, out = x, dy, x_gather, dy_gather, out.mT
    groups, n, k = out.shape
    rows = (dy if dy_gather is None else dy_gather).shape[0]
    slab = rows // groups if options.padded else 0
    num_sms, check = options.num_sms, options.check_sizes
    problem = Wgrad(
        dy, x, sizes, out, accumulate, num_sms, slab, dy_gather, x_gather, check_sizes=check
    )
    if options.fp8 and fp8.wgrad_pays(groups, rows, n, k):
        problem = fp8.quantize_wgrad(problem, rows, options)
    run(problem, options.backend)


def _group_count(sizes: Tensor | None) -> int:
    return 1 if sizes is None else sizes.shape[0]


def _new_wgrad(
    dy: Tensor, x: Tensor, sizes: Tensor | None, column_major: bool, options: Options
) -> Tensor:
    return new_weight_gradient(dy, _group_count(sizes), dy.shape[1], x.shape[1], column_major)


@operator(_new_wgrad, _wgrad_flops)
def wgrad(
    dy: Tensor, x: Tensor, sizes: Tensor | None, column_major: bool, options: Options
) -> Tensor:
    """Each group's `dy.T @ x`, as `[G,N,K]`."""
    out = _new_wgrad(dy, x, sizes, column_major, options)
    run_wgrad(dy, x, sizes, options, out)
    return out


@operator(_nothing, _wgrad_flops)
def wgrad_into(
    dy: Tensor, x: Tensor, sizes: Tensor | None, accumulate: bool, options: Options, out: Tensor
) -> None:
    """`wgrad` into, or added to, the caller's tensor."""
    check_unshared(out, dy, x)
    run_wgrad(dy, x, sizes, options, out, accumulate)


def _new_group_sum(x: Tensor, sizes: Tensor | None, options: Options) -> Tensor:
    return x.new_empty(_group_count(sizes), x.shape[1])


@operator(_new_group_sum)
def group_sum(x: Tensor, sizes: Tensor | None, options: Options) -> Tensor:
    """The sum of each group's rows: a bias gradient."""
    out = _new_group_sum(x, sizes, options)
    slab = x.shape[0] // out.shape[0] if options.padded else 0
    run(GroupSum(x, sizes, out, slab), options.backend)
    return out


def _new_sizes(
    values: Tensor, rows: int, cumulative: bool, padded: bool, device: torch.device
) -> Tensor:
    return torch.empty(values.shape, dtype=torch.int32, device=device)


@every_time
@operator(_new_sizes)
def send_sizes(
    values: Tensor, rows: int, cumulative: bool, padded: bool, device: torch.device
) -> Tensor:
    """Checks host-side sizes or offsets, and returns the sizes on the device."""
    sizes = values.tolist()
    if cumulative:
        sizes = sizes_from_offsets(sizes, rows)
    elif padded:
        check_sizes(sizes, rows, rows // len(sizes), "valid_rows")
    else:
        check_sizes(sizes, rows)
    return upload(sizes, device)
