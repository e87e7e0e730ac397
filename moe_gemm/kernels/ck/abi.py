"""The structures of csrc/ck/abi.h, and a problem written in them."""

from ctypes import Structure, c_int32, c_int64, c_void_p

import torch
from torch import Tensor

from moe_gemm.kernels.contract import Gemm, Scattered, Wgrad


class Matrix(Structure):
    _fields_ = [
        ("data", c_void_p),
        ("offsets", c_void_p),
        ("group_bytes", c_int64),
        ("stride", c_int64),
    ]


class Product(Structure):
    """`c = a @ b.T` for each group. It holds addresses, so its tensors must outlive its launch."""

    _fields_ = [
        *((name, Matrix) for name in ("a", "b", "c", "addend", "row_scale", "column_scale")),
        *((name, c_void_p) for name in ("sizes", "spans")),
        *((name, c_int32) for name in ("sizes_are_int64", "groups", "m", "n", "k", "slab")),
        *((name, c_int32) for name in ("ragged_k", "zero_tail")),
    ]


SPAN_FIELDS = 3  # of MoeGemmSpan, each an int32


def runs_along(tensor: Tensor, dim: int) -> bool:
    """Whether neighbours along `dim` are neighbours in memory."""
    return tensor.stride(dim) == 1 or tensor.shape[dim] == 1


def k_majors(problem: Gemm | Wgrad) -> tuple[bool, bool]:
    """Whether the reduction is the contiguous dimension of a, and of b."""
    if isinstance(problem, Gemm):
        return True, runs_along(problem.weight, 2)
    is_fp8 = problem.x.element_size() == 1
    return is_fp8, is_fp8


def lower(problem: Gemm | Wgrad) -> Product:
    """The last dimension of the output, bias and scales must be contiguous."""
    product = _lower_gemm(problem) if isinstance(problem, Gemm) else _lower_wgrad(problem)
    if problem.sizes is None:
        product.slab = product.k if product.ragged_k else product.m
    else:
        product.slab = problem.slab
        product.sizes = problem.sizes.data_ptr()
        product.sizes_are_int64 = problem.sizes.dtype == torch.int64
    return product


def _lower_gemm(p: Gemm) -> Product:
    groups, n, k = p.weight.shape
    weight_stride = p.weight.stride(1 if k_majors(p)[1] else 2)
    return Product(
        a=_scattered(p.x, p.xs, p.x.stride(0)) if p.xs else _shared(p.x, p.x.stride(0)),
        b=_scattered(p.weight, p.weights, weight_stride)
        if p.weights
        else per_group(p.weight, weight_stride),
        c=_shared(p.out, p.out.stride(0)),
        addend=per_group(p.bias),
        row_scale=_shared(p.x_scale),
        column_scale=per_group(p.weight_scale),
        groups=groups,
        m=p.out.shape[0],
        n=n,
        k=k,
        zero_tail=p.zero_tail and p.sizes is not None,
    )


def _lower_wgrad(p: Wgrad) -> Product:
    groups, m, n = p.out.shape
    strided = int(k_majors(p)[0])
    out = per_group(p.out, p.out.stride(1))
    return Product(
        a=_shared(p.dy, p.dy.stride(strided)),
        b=_shared(p.x, p.x.stride(strided)),
        c=out,
        addend=out if p.accumulate else Matrix(),
        row_scale=per_group(p.dy_scale),
        column_scale=per_group(p.x_scale),
        groups=groups,
        m=m,
        n=n,
        k=p.x.shape[0],
        ragged_k=True,
    )


def per_group(tensor: Tensor | None, stride: int = 0) -> Matrix:
    """A tensor whose first dimension is the group."""
    if tensor is None:
        return Matrix()
    group_bytes = tensor.stride(0) * tensor.element_size() if tensor.shape[0] > 1 else 0
    return Matrix(tensor.data_ptr(), None, group_bytes, stride)


def _shared(tensor: Tensor | None, stride: int = 0) -> Matrix:
    return Matrix() if tensor is None else Matrix(tensor.data_ptr(), None, 0, stride)


def _scattered(lowest: Tensor, members: Scattered, stride: int) -> Matrix:
    return Matrix(lowest.data_ptr(), members.offsets.data_ptr(), members.unit, stride)
