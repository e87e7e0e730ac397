"""FBGEMM's operator names and argument orders, so that only the import has to change."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from moe_gemm import ops
from moe_gemm.functional import grouped_linear, grouped_linear_list, grouped_linear_padded, linear
from moe_gemm.kernels import int4
from moe_gemm.quantized import (
    FLOAT_DTYPES,
    Fp8Rows,
    Fp8Weight,
    Int4Weight,
    check_dtype,
    check_group_size,
    check_matrices,
    quantize_rows,
    round_to_int4,
)

Tensors = Sequence[Tensor]


def bf16bf16bf16_grouped_stacked(
    X: Tensor, W: Tensor, M_sizes: Tensor, out: Tensor | None = None, num_sms: int | None = None
) -> Tensor:
    """`[M,K]` by `[G,N,K]`. `out` may be flat."""
    out = _unflattened("out", out, X.shape[:1] + W.shape[1:2])
    return ops.fprop(X, W, M_sizes, out=out, num_sms=num_sms)


def bf16bf16bf16_grouped_grad(
    X: Tensor, W: Tensor, M_sizes: Tensor, out: Tensor | None = None, num_sms: int | None = None
) -> Tensor:
    """The input gradient: X is dy, and W is the forward weight permuted to `[G,K,N]`."""
    out = _unflattened("out", out, X.shape[:1] + W.shape[1:2])
    return ops.dgrad(X, W.mT, M_sizes, out=out, num_sms=num_sms)


def bf16bf16bf16_grouped_wgrad(
    X: Tensor,
    W: Tensor,
    M_sizes: Tensor,
    output: Tensor | None = None,
    output_accum: bool = False,
    num_sms: int | None = None,
) -> Tensor:
    """The weight gradient: X is dy and W the forward input. Accumulation needs an fp32 `output`."""
    out = _unflattened("output", output, (len(M_sizes), X.shape[-1], W.shape[-1]))
    return ops.wgrad(X, W, M_sizes, out=out, accumulate=output_accum, num_sms=num_sms)


def bf16bf16bf16_grouped(X: Tensors, W: Tensors) -> list[Tensor]:
    """One product for each pair; M, N and K may differ."""
    return grouped_linear_list(X, W)


def bf16bf16bf16_grouped_cat(X: Tensors, W: Tensors) -> Tensor:
    """Products with one N, in one `[M,N]` result."""
    return grouped_linear_list(X, W, cat=True)


def bf16bf16bf16_grouped_dynamic(X: Tensor, W: Tensor, zero_start_index_M: Tensor) -> Tensor:
    """`[G,M,K]` by `[G,N,K]`; each slab of the result is zero from `zero_start_index_M` on."""
    return grouped_linear_padded(X, W, zero_start_index_M)


def f8f8bf16_rowwise(
    XQ: Tensor,
    WQ: Tensor,
    x_scale: Tensor,
    w_scale: Tensor,
    bias: Tensor | None = None,
    use_fast_accum: bool = True,
) -> Tensor:
    """`[...,K]` by `[N,K]`. The bias is rounded to bf16."""
    bias = None if bias is None else bias.to(torch.bfloat16)
    return linear(_rows(XQ, x_scale), _weight(WQ, w_scale), bias, fast_accum=use_fast_accum)


def f8f8bf16_rowwise_grouped(
    XQ: Tensors, WQ: Tensors, x_scale: Tensors, w_scale: Tensors
) -> list[Tensor]:
    return grouped_linear_list(*_fp8_lists(XQ, WQ, x_scale, w_scale), fast_accum=True)


def f8f8bf16_rowwise_grouped_cat(
    XQ: Tensors, WQ: Tensors, x_scale: Tensors, w_scale: Tensors
) -> Tensor:
    return grouped_linear_list(*_fp8_lists(XQ, WQ, x_scale, w_scale), cat=True, fast_accum=True)


def f8f8bf16_rowwise_grouped_stacked(
    XQ: Tensor, WQ: Tensor, x_scale: Tensor, w_scale: Tensor, M_sizes: Tensor
) -> Tensor:
    """`[M,K]` by `[G,N,K]`, with scales `[M]` and `[G,N]`."""
    return grouped_linear(_rows(XQ, x_scale), _weight(WQ, w_scale), M_sizes, fast_accum=True)


def f8f8bf16_rowwise_grouped_dynamic(
    XQ: Tensor,
    WQ: Tensor,
    x_scale: Tensor,
    w_scale: Tensor,
    zero_start_index_M: Tensor,
    zeroing_output_tensor: bool = True,
) -> Tensor:
    """`[G,M,K]` by `[G,N,K]`. Padding is zero in the result, even where that is not asked for."""
    x, weight = _rows(XQ, x_scale), _weight(WQ, w_scale)
    return grouped_linear_padded(x, weight, zero_start_index_M, fast_accum=True)


def bf16i4bf16_rowwise(X: Tensor, W: Tensor, w_scale_group: Tensor, w_zero_group: Tensor) -> Tensor:
    """`[...,K]` by `pack_int4`'s `[N,K/2]`, with scales and zeros `[K/group,N]`."""
    return linear(*_int4_operands(X, W, w_scale_group, w_zero_group, False))


def bf16i4bf16_shuffled(
    X: Tensor, W: Tensor, w_scale_group: Tensor, w_zero_group: Tensor
) -> Tensor:
    """`bf16i4bf16_rowwise` on a weight from this module's `preshuffle_i4`."""
    return linear(*_int4_operands(X, W, w_scale_group, w_zero_group, True))


def bf16i4bf16_shuffled_grouped(
    X: Tensor, WQ: Tensor, w_scale_group: Tensor, w_zero_group: Tensor, M_sizes: Tensor
) -> Tensor:
    """`[M,K]` by a preshuffled `[G,N,K/2]`, with scales and zeros `[G,K/group,N]`."""
    return grouped_linear(*_int4_operands(X, WQ, w_scale_group, w_zero_group, True), M_sizes)


def preshuffle_i4(WQ: Tensor, w_scale: Tensor) -> tuple[Tensor, Tensor]:
    """Reorders a copy of packed weights. The order is private to this release: do not store it."""
    data = _bytes(WQ)
    return (int4.shuffle(data) if _has_shuffle(data) else data.clone()).view(WQ.dtype), w_scale


def quantize_fp8_row(a: Tensor, scale_ub: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """Returns FP8 `[...,K]` and fp32 scales `[...]`. `scale_ub` caps a row's largest magnitude."""
    if scale_ub is not None:
        scale_ub = torch.as_tensor(scale_ub, dtype=torch.float32, device=a.device)
    rows = quantize_rows(a, scale_ub)
    return rows.data, rows.scale


def int4_row_quantize_zp(x: Tensor, group_size: int = 128) -> tuple[Tensor, Tensor, Tensor]:
    """Returns int8 q `[N,K]` in [-8, 7], and fp32 scales and zeros `[K/group,N]`."""
    check_matrices("x", x)
    check_dtype("x", x.dtype, FLOAT_DTYPES)
    check_group_size(group_size)
    q, scale, zero = round_to_int4(x.detach(), group_size, torch.float32)
    return q.contiguous(), scale.contiguous(), zero.contiguous()


def pack_int4(q: Tensor) -> Tensor:
    """Packs int8 `[...,K]` into int8 `[...,K/2]`, with even k in the low nibble."""
    check_dtype("q", q.dtype, (torch.int8,))
    return int4.pack(q).view(torch.int8)


def _unflattened(name: str, out: Tensor | None, shape: Sequence[int]) -> Tensor | None:
    if out is None or out.ndim != 1:
        return out
    if len(out) != torch.Size(shape).numel():
        raise ValueError(f"a flat {name} must hold {list(shape)} elements, got {len(out)}")
    return out.view(shape)


def _row_scales(data: Tensor, scale: Tensor) -> Tensor:
    """FBGEMM reads scales as a flat run, so they also come flat, or with a last dimension of 1."""
    if scale.ndim != data.ndim - 1:
        rows = data.shape[:-1]
        if scale.shape in ((rows.numel(),), (*rows, 1)):
            return scale.view(rows)
    return scale


def _rows(data: Tensor, scale: Tensor) -> Fp8Rows:
    return Fp8Rows(data, _row_scales(data, scale), torch.bfloat16)


def _weight(data: Tensor, scale: Tensor) -> Fp8Weight:
    return Fp8Weight(data, _row_scales(data, scale), torch.bfloat16)


def _fp8_lists(
    XQ: Tensors, WQ: Tensors, x_scale: Tensors, w_scale: Tensors
) -> tuple[list[Fp8Rows], list[Fp8Weight]]:
    lengths = len(XQ), len(WQ), len(x_scale), len(w_scale)
    if min(lengths) != max(lengths):
        raise ValueError(f"XQ, WQ, x_scale and w_scale must have one length, got {lengths}")
    return list(map(_rows, XQ, x_scale)), list(map(_weight, WQ, w_scale))


def _bytes(W: Tensor) -> Tensor:
    check_matrices("the packed weight", W)
    check_dtype("the packed weight", W.dtype, (torch.int8, torch.uint8))
    return W.view(torch.uint8)


def _has_shuffle(data: Tensor) -> bool:
    return int4.can_shuffle(data.shape[-2], 2 * data.shape[-1])


def _int4_operands(
    X: Tensor, W: Tensor, scale: Tensor, zero: Tensor, preshuffled: bool
) -> tuple[Tensor, Int4Weight]:
    data = _bytes(W)
    check_matrices("w_scale_group", scale)
    shuffled = preshuffled and _has_shuffle(data)
    if shuffled and X.shape[-1] % 2:  # preshuffle_i4 took the padding nibble for a feature
        X = F.pad(X, (0, 1))
    k = X.shape[-1]
    return X, Int4Weight(data, scale, zero, _group_size(k, scale.shape[-2]), k, shuffled, X.dtype)


def _group_size(k: int, groups: int) -> int:
    """FBGEMM's groups are equal multiples of 64. Only where they cannot be is the last short."""
    equal = groups > 1 and k % (64 * groups) == 0
    for size in int4.GROUP_SIZES:
        if (size * groups == k) if equal else ((k + size - 1) // size == groups):
            return size
    raise ValueError(
        f"w_scale_group must have a row for each group of {int4.GROUP_SIZES} features, "
        f"got {groups} rows for K={k}"
    )
