"""The three products of a grouped linear layer, without autograd or autocast."""

import torch
from torch import Tensor
from torch.nn import Parameter

from moe_gemm import arguments
from moe_gemm.arguments import AnyWeight, Precision, Sizes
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
    dy, x = (_detached(arguments.as_float(n, t, autocast=False)) for n, t in (("dy", dy), ("x", x)))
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
    target = _as_out(out, shape, (wide,) if accumulate else (dy.dtype, wide), dy, x)
    products.wgrad_into(dy, x, sizes, bool(accumulate), options, target)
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
    if matrices.data.requires_grad:
        matrices = matrices._replace(data=matrices.data.detach())
    x, (groups, n, _), k = _detached(x), matrices.data.shape, matrices.in_features
    arguments.check_rows(name, x, n if transposed else k)
    check_sizes = arguments.on_device(group_sizes)
    options = arguments.as_options(dtype, num_sms, backend, precision, fast_accum, check_sizes)
    sizes = arguments.as_sizes("group_sizes", group_sizes, groups, x)
    if out is None:
        return products.gemm(x, x_scale, matrices, sizes, None, transposed, options)
    target = _as_out(out, (x.shape[0], k if transposed else n), (dtype,), x, matrices.data)
    products.gemm_into(x, x_scale, matrices, sizes, transposed, options, target)
    return out


def _detached(tensor: Tensor) -> Tensor:
    return tensor.detach() if tensor.requires_grad else tensor


def _as_out(
    out: Tensor, shape: tuple[int, ...], dtypes: tuple[torch.dtype, ...], *inputs: Tensor
) -> Tensor:
    arguments.check_tensor("out", out)
    arguments.check_shape("out", out, shape)
    arguments.check_device("out", out, inputs[0].device)
    if out.dtype not in dtypes:
        expected = " or ".join([str(dtype) for dtype in dict.fromkeys(dtypes)])
        raise TypeError(f"out must be {expected}, got {out.dtype}")
    if not torch.compiler.is_compiling():
        _claim(out, inputs)
    return _detached(out)


@every_time
def _claim(out: Tensor, inputs: tuple[Tensor, ...]) -> None:
    _check_unshared(out, inputs)
    torch.autograd.graph.increment_version(out)  # a kernel's writes are unknown to autograd


def _check_unshared(out: Tensor, inputs: tuple[Tensor, ...]) -> None:
    if type(out) not in (Tensor, Parameter) or out.is_meta or out.numel() == 0:
        return
    if not out.is_contiguous():
        extent = 1
        for stride, size in sorted(zip(out.stride(), out.shape, strict=True)):
            if size > 1 and stride < extent:
                raise ValueError(f"out must not overlap itself, got strides {out.stride()}")
            extent += stride * (size - 1)
    start = out.data_ptr()
    for tensor in inputs:
        if type(tensor) not in (Tensor, Parameter) or tensor.numel() == 0:
            continue
        other = tensor.data_ptr()
        # Strided views of one buffer may interleave without sharing an element.
        packed = out.is_contiguous() and tensor.is_contiguous()
        if other == start or (packed and -tensor.nbytes < other - start < out.nbytes):
            raise ValueError("out must not share memory with an input, but it does")
