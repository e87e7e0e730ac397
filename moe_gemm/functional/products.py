"""The stacked, padded and dense forms of the grouped product."""

import math

from torch import Tensor

from moe_gemm.arguments import (
    AnyWeight,
    Precision,
    Sizes,
    as_bias,
    as_input,
    as_options,
    as_sizes,
    as_weight,
    check_rows,
    on_device,
    one_group,
)
from moe_gemm.autograd.main_grad import MainGrad
from moe_gemm.autograd.products import gemm
from moe_gemm.operators.library import Options, Weight
from moe_gemm.operators.replay import replayed
from moe_gemm.quantized import Fp8Rows


@replayed
def grouped_linear(
    x: Tensor | Fp8Rows,
    weight: AnyWeight,
    group_sizes: Sizes | None = None,
    bias: Tensor | None = None,
    *,
    offsets: Sizes | None = None,
    precision: Precision = None,
    fast_accum: bool = False,
    num_sms: int | None = None,
    backend: str | None = None,
) -> Tensor:
    """`x[rows of g] @ weight[g].T + bias[g]` for each group g: `[M,K]`, `[G,N,K]` to `[M,N]`.

    The groups are consecutive rows, given by their counts or, with `offsets`, by their cumulative
    ends. Rows past the last group are zero in the result and in x's gradient.
    """
    x, x_scale, dtype = as_input("x", x)
    matrices = as_weight("weight", weight, x, dtype)
    check_rows("x", x, matrices.in_features)
    bias = as_bias("bias", bias, matrices, dtype)
    if (group_sizes is None) == (offsets is None):
        given = "neither" if offsets is None else "both"
        raise ValueError(f"exactly one of group_sizes and offsets must be given, got {given}")
    name, values = ("group_sizes", group_sizes) if offsets is None else ("offsets", offsets)
    options = as_options(dtype, num_sms, backend, precision, fast_accum, on_device(values))
    sizes = as_sizes(name, values, matrices.data.shape[0], x, offsets is not None)
    return gemm(x, x_scale, matrices, sizes, bias, False, options, MainGrad.of(weight))


@replayed
def grouped_linear_padded(
    x: Tensor | Fp8Rows,
    weight: AnyWeight,
    valid_rows: Sizes,
    bias: Tensor | None = None,
    *,
    precision: Precision = None,
    fast_accum: bool = False,
    num_sms: int | None = None,
    backend: str | None = None,
) -> Tensor:
    """`[G,M,K]` to `[G,M,N]`, for the first `valid_rows[g]` rows of each slab.

    The other rows cost no arithmetic, and are zero in the result and in x's gradient.
    """
    x, x_scale, dtype = as_input("x", x)
    matrices = as_weight("weight", weight, x, dtype)
    groups = matrices.data.shape[0]
    if x.ndim != 3 or x.shape[0] != groups:
        raise ValueError(f"x must be [{groups},M,K], one slab a group, got shape {list(x.shape)}")
    bias = as_bias("bias", bias, matrices, dtype)
    options = as_options(
        dtype, num_sms, backend, precision, fast_accum, on_device(valid_rows), padded=True
    )
    sizes = as_sizes("valid_rows", valid_rows, groups, x)
    return _on_last_dimension(x, x_scale, matrices, sizes, bias, options, MainGrad.of(weight))


@replayed
def linear(
    x: Tensor | Fp8Rows,
    weight: AnyWeight,
    bias: Tensor | None = None,
    *,
    precision: Precision = None,
    fast_accum: bool = False,
    num_sms: int | None = None,
    backend: str | None = None,
) -> Tensor:
    """`F.linear` for one `[N,K]` matrix that may be quantized: `[...,K]` to `[...,N]`."""
    x, x_scale, dtype = as_input("x", x)
    matrix = as_weight("weight", weight, x, dtype, ndim=2)
    if x.ndim == 0:
        raise ValueError("x must be [...,K], got a scalar")
    bias = as_bias("bias", bias, matrix, dtype)
    bias = None if bias is None else bias.unsqueeze(0)
    options = as_options(dtype, num_sms, backend, precision, fast_accum)
    main_grad = MainGrad.of(weight)
    return _on_last_dimension(x, x_scale, one_group(matrix), None, bias, options, main_grad)


def _on_last_dimension(
    x: Tensor,
    x_scale: Tensor | None,
    weight: Weight,
    sizes: Tensor | None,
    bias: Tensor | None,
    options: Options,
    main_grad: MainGrad | None,
) -> Tensor:
    *leading, features = x.shape
    if len(leading) != 1:
        x = x.reshape(math.prod(leading), features)
        x_scale = None if x_scale is None else x_scale.reshape(x.shape[0])
    check_rows("x", x, weight.in_features)
    y = gemm(x, x_scale, weight, sizes, bias, False, options, main_grad)
    return y if len(leading) == 1 else y.view(*leading, y.shape[1])
