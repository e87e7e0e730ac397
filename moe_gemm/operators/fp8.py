"""Quantizes the operands of FP8 products, with the reduction along their unit stride."""

import functools

import torch
from torch import Tensor

from moe_gemm.kernels.contract import (
    FP8_ROW_ALIGNMENT,
    Gemm,
    QuantizeColumns,
    QuantizeRows,
    Transpose,
    Wgrad,
    is_column_major,
)
from moe_gemm.operators.library import Options, Weight, operator
from moe_gemm.operators.recording import run

_ROW_BYTES = 16  # tensor maps need rows that start on this boundary

# FP8 saves a wgrad about 1.2 fs for each of its M*N*K terms, and quantizing costs about 1.8 ps for
# each of its M*(N+K) inputs. This is where the two meet, with a margin.
_MIN_WGRAD_FEATURES = 2048
_MIN_WGRAD_ROWS = 4 * FP8_ROW_ALIGNMENT  # a group, below which padding and the store dominate


@functools.cache
def fp8_dtype(device: torch.device) -> torch.dtype:
    """The FP8 format that the device multiplies."""
    if device.type == "cuda" and torch.version.hip:
        if torch.cuda.get_device_properties(device).gcnArchName.startswith("gfx94"):
            return torch.float8_e4m3fnuz
    return torch.float8_e4m3fn


def _round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple


def _empty_rows(like: Tensor, rows: int, width: int, dtype: torch.dtype) -> Tensor:
    strides = (_round_up(width, _ROW_BYTES), 1)
    return like.new_empty_strided((rows, width), strides, dtype=dtype)


def _new_rows(x: Tensor, *unused: object) -> tuple[Tensor, Tensor]:
    data = x.new_empty(x.shape, dtype=fp8_dtype(x.device))
    return data, x.new_empty(x.shape[0], dtype=torch.float32)


@operator(_new_rows)
def quantize_rows(x: Tensor, limit: Tensor | None, backend: str | None) -> tuple[Tensor, Tensor]:
    """`[M,K]` as contiguous FP8 rows and their fp32 scales."""
    data, scale = _new_rows(x)
    run(QuantizeRows(x, data, scale, limit), backend)
    return data, scale


def _new_weight(weight: Tensor, *unused: object) -> tuple[Tensor, Tensor]:
    """Each kernel has its layout. Only the first K elements of a row count."""
    groups, n, k = weight.shape
    shape = groups, n, _round_up(k, _ROW_BYTES)
    if is_column_major(weight):
        shape = n, groups, _round_up(k, FP8_ROW_ALIGNMENT)
    data = weight.new_empty(shape, dtype=fp8_dtype(weight.device))
    return data, weight.new_empty(groups, n, dtype=torch.float32)


@operator(_new_weight)
def quantize_weight(weight: Tensor, backend: str | None) -> tuple[Tensor, Tensor]:
    """`[G,N,K]` as padded FP8 rows, and their scales."""
    data, scale = _new_weight(weight)
    if is_column_major(weight):
        run(QuantizeColumns(weight.mT.flatten(0, 1), None, data.flatten(1).T, scale), backend)
    else:
        rows = data.flatten(0, 1)[:, : weight.shape[2]]
        run(QuantizeRows(weight.flatten(0, 1), rows, scale.flatten()), backend)
    return data, scale


def for_fprop(weight: Weight, options: Options) -> Weight:
    """The weight in FP8, if the options ask for that and it is not quantized yet."""
    if not options.fp8 or weight.data.dtype.itemsize == 1:
        return weight
    data, scale = quantize_weight(weight.data, options.backend)
    data = data.transpose(0, 1) if is_column_major(weight.data) else data
    return Weight(data[..., : weight.in_features], scale)


def _for_dgrad(weight: Weight, backend: str | None) -> Tensor:
    """The transpose in FP8. A wider weight that has scales is rounded as its fprop rounded it."""
    data, (groups, n, k) = weight.data, weight.data.shape
    is_fp8 = data.dtype.itemsize == 1
    if is_fp8 and data.stride(1) == 1:
        return data.mT
    dtype = data.dtype if is_fp8 else fp8_dtype(data.device)
    copy = _empty_rows(data, groups * k, n, dtype).unflatten(0, (groups, k))
    if is_fp8:
        run(Transpose(data.mT.view(torch.uint8), copy.view(torch.uint8)), backend)
    else:
        run(Transpose(data.mT, copy, weight.scale), backend)
    return copy


def quantize_gemm(p: Gemm, weight: Weight, transposed: bool, options: Options) -> Gemm:
    """The FP8 form of a product whose `weight` field is already transposed if it should be."""
    fold, backend = None, options.backend
    if transposed and weight.scale is not None:
        # The scales lie along the reduction, so they move into the rows.
        fold, p = weight.scale, p._replace(weight=_for_dgrad(weight, backend))
    else:
        data, scale, _, _ = for_fprop(Weight(p.weight, weight.scale), options)
        p = p._replace(weight=data, weight_scale=scale)
    if p.x_scale is not None:
        return p
    # A token is quantized once and gathered as FP8, unless its values depend on the expert.
    rows = p.x.shape[0] if fold is None else p.out.shape[0]
    x = _empty_rows(p.x, rows, p.x.shape[1], p.weight.dtype)
    x_scale = p.x.new_empty(rows, dtype=torch.float32)
    if fold is not None:
        run(QuantizeRows(p.x, x, x_scale, None, p.sizes, p.slab, p.gather, fold), backend)
        return p._replace(x=x, x_scale=x_scale, gather=None)
    run(QuantizeRows(p.x, x, x_scale, None, p.sizes if p.slab else None, p.slab), backend)
    return p._replace(x=x, x_scale=x_scale)


def wgrad_pays(groups: int, rows: int, n: int, k: int) -> bool:
    """Whether FP8 saves a wgrad more time than quantizing its operands costs."""
    return n * k > _MIN_WGRAD_FEATURES * (n + k) and rows >= groups * _MIN_WGRAD_ROWS


def quantize_wgrad(p: Wgrad, rows: int, options: Options) -> Wgrad:
    """The FP8 form of a wgrad. Scales are per group, so an outlier stays with its expert."""
    groups = p.out.shape[0]
    padded_rows = _round_up(rows + groups * (FP8_ROW_ALIGNMENT - 1), FP8_ROW_ALIGNMENT)
    sizes = p.out.new_empty(groups, dtype=torch.int32)

    def quantize(x: Tensor, gather: Tensor | None) -> tuple[Tensor, Tensor]:
        data = x.new_empty(x.shape[1], padded_rows, dtype=fp8_dtype(x.device)).T
        scale = x.new_empty(groups, x.shape[1], dtype=torch.float32)
        run(QuantizeColumns(x, p.sizes, data, scale, sizes, p.slab, gather), options.backend)
        return data, scale

    (dy, dy_scale), (x, x_scale) = quantize(p.dy, p.dy_gather), quantize(p.x, p.x_gather)
    plain = Wgrad(dy, x, sizes, p.out, p.accumulate, p.num_sms, fast_accum=options.fast_accum)
    return plain._replace(dy_scale=dy_scale, x_scale=x_scale, check_sizes=False)
