"""The three products of a grouped linear layer, without autograd or autocast."""

import torch
from torch import Tensor

from moe_gemm import arguments
from moe_gemm.arguments import AnyWeight, Precision, Sizes, detached
from moe_gemm.operators import products
from moe_gemm.operators.recording import every_time
from moe_gemm.operators.replay import replayed
from moe_gemm.quantized import Fp8Rows

__all__ = ["dgrad", "fprop", "wgrad"]


@replayed
def fprop(
    x: Tensor | Fp8Rows,
    weight: AnyWeight,
    group_sizes: Sizes,
    *,
    out: Tensor | None = None,
    precision: Precision = None,
    fast_accum: bool = False,
    num_sms: int | None = None,
    backend: str | None = None,
) -> Tensor:
    """`x[rows of g] @ weight[g].T`: `[M,K]` and `[G,N,K]` to `[M,N]`."""
    return _gemm(x, weight, group_sizes, False, out, precision, fast_accum, num_sms, backend)


@replayed
def dgrad(
    dy: Tensor,
    weight: AnyWeight,
    group_sizes: Sizes,
    *,
    out: Tensor | None = None,
    precision: Precision = None,
    fast_accum: bool = False,
    num_sms: int | None = None,
    backend: str | None = None,
) -> Tensor:
    """`dy[rows of g] @ weight[g]`: `[M,N]` and `[G,N,K]` to `[M,K]`."""
    arguments.check_tensor("dy", dy)
    return _gemm(dy, weight, group_sizes, True, out, precision, fast_accum, num_sms, backend)


@replayed
def wgrad(
    dy: Tensor,
    x: Tensor,
    group_sizes: Sizes,
    *,
    out: Tensor | None = None,
    accumulate: bool = False,
    precision: Precision = None,
    fast_accum: bool = False,
    num_sms: int | None = None,
    backend: str | None = None,
) -> Tensor:
    """`dy[rows of g].T @ x[rows of g]`: `[M,N]` and `[M,K]` to `[G,N,K]`.

    `out` has the inputs' dtype or fp32. With `accumulate` it must be fp32, and is added to.
    """
    dy, x = (detached(arguments.as_float(n, t, autocast=False)) for n, t in (("dy", dy), ("x", x)))
    for name, rows in (("dy", dy), ("x", x)):
        arguments.check_rows(name, rows)
        arguments.check_limit(name, rows.shape[1], "features")
    if x.shape[0] != dy.shape[0]:
        raise ValueError(f"x must have dy's {dy.shape[0]} rows, got shape {list(x.shape)}")
    if x.dtype != dy.dtype:
        raise TypeError(f"x must have dy's dtype, {dy.dtype}, got {x.dtype}")
    arguments.check_device("x", x, dy.device)
    check_sizes = arguments.on_device(group_sizes)
    options = arguments.as_options(dy.dtype, num_sms, backend, precision, fast_accum, check_sizes)
    sizes = arguments.as_sizes("group_sizes", group_sizes, None, dy)
    if out is None:
        if accumulate:
            raise ValueError("out must be given with accumulate=True, got None")
        return products.wgrad(dy, x, sizes, False, options)
    wide = torch.promote_types(dy.dtype, torch.float32)
    shape = sizes.shape[0], dy.shape[1], x.shape[1]
    target = _as_out(out, shape, (wide,) if accumulate else (dy.dtype, wide), x.device)
    products.wgrad_into(dy, x, sizes, bool(accumulate), options, target)
    _mark_written(out)
    return out


def _gemm(
    rows: Tensor | Fp8Rows,
    weight: AnyWeight,
    group_sizes: Sizes,
    transposed: bool,
    out: Tensor | None,
    precision: Precision,
    fast_accum: bool,
    num_sms: int | None,
    backend: str | None,
) -> Tensor:
    name = "dy" if transposed else "x"
    x, x_scale, dtype = arguments.as_input(name, rows, autocast=False)
    matrices = arguments.as_weight("weight", weight, x, dtype, autocast=False)
    matrices = matrices._replace(data=detached(matrices.data))
    x, (groups, n, _), k = detached(x), matrices.data.shape, matrices.in_features
    arguments.check_rows(name, x, n if transposed else k)
    check_sizes = arguments.on_device(group_sizes)
    options = arguments.as_options(dtype, num_sms, backend, precision, fast_accum, check_sizes)
    sizes = arguments.as_sizes("group_sizes", group_sizes, groups, x)
    if out is None:
        return products.gemm(x, x_scale, matrices, sizes, None, transposed, options)
    target = _as_out(out, (x.shape[0], k if transposed else n), (dtype,), x.device)
    products.gemm_into(x, x_scale, matrices, sizes, transposed, options, target)
    _mark_written(out)
    return out


def _as_out(
    out: Tensor, shape: tuple[int, ...], dtypes: tuple[torch.dtype, ...], device: torch.device
) -> Tensor:
    arguments.check_tensor("out", out)
    arguments.check_shape("out", out, shape)
    arguments.check_device("out", out, device)
    if out.dtype not in dtypes:
        expected = " or ".join([str(dtype) for dtype in dict.fromkeys(dtypes)])
        raise TypeError(f"out must be {expected}, got {out.dtype}")
    return detached(out)


@every_time
def _mark_written(out: Tensor) -> None:
    if not torch.compiler.is_compiling():
        torch.autograd.graph.increment_version(out)  # a kernel's writes are unknown to autograd
