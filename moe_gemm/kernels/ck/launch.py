"""Runs a problem on a loaded instance."""

import ctypes

import torch
from torch import Tensor

from moe_gemm.kernels.ck import abi, gpu
from moe_gemm.kernels.ck.instances import Choice
from moe_gemm.kernels.contract import Gemm, Wgrad


def staged(p: Gemm | Wgrad) -> Gemm | Wgrad:
    """The problem with a packed copy of each weight, bias, scale or output that CK cannot read."""
    rows = ("bias", "weight_scale") if isinstance(p, Gemm) else ("dy_scale",)
    copies = {
        name: tensor.contiguous()
        for name in ("out", "x_scale", *rows)
        if (tensor := getattr(p, name)) is not None and not abi.runs_along(tensor, -1)
    }
    if isinstance(p, Gemm) and not has_a_major(p.weight):
        copies["weight"] = p.weight.contiguous()
    return p._replace(**copies) if copies else p


def has_a_major(weight: Tensor) -> bool:
    return abi.runs_along(weight, 1) or abi.runs_along(weight, 2)


def upright(p: Gemm | Wgrad) -> Gemm | Wgrad:
    """Swaps the operands of a wgrad whose output is transposed, so that it is written in place."""
    if isinstance(p, Gemm) or abi.runs_along(p.out, 2):
        return p
    return p._replace(dy=p.x, x=p.dy, out=p.out.mT, dy_scale=p.x_scale, x_scale=p.dy_scale)


def run(library: ctypes.CDLL, choice: Choice, problem: Gemm | Wgrad) -> None:
    problem = upright(problem)
    inner = staged(problem)
    if choice.split:
        assert isinstance(inner, Gemm)
        _run_split(library, choice, inner)
    else:
        _launch(library, choice, abi.lower(inner), inner.out)
    if inner.out is not problem.out:
        problem.out.copy_(inner.out)


def _run_split(library: ctypes.CDLL, choice: Choice, p: Gemm) -> None:
    """Treats the parts of a dense reduction as groups, each of which has a whole result."""
    product = abi.lower(p._replace(bias=None))
    product.ragged_k, product.slab = True, choice.split
    product.groups = -(-product.k // choice.split)
    if choice.instance.atomic:
        p.out.zero_() if p.bias is None else p.out.copy_(p.bias)
        _launch(library, choice, product, p.out)
        return
    parts = p.out.new_empty(product.groups, *p.out.shape, dtype=torch.float32)
    product.c = abi.per_group(parts, parts.stride(1))
    _launch(library, choice, product, parts)
    total = parts.sum(0, dtype=torch.float32)
    p.out.copy_(total) if p.bias is None else torch.add(total, p.bias, out=p.out)


def _launch(library: ctypes.CDLL, choice: Choice, product: abi.Product, out: Tensor) -> None:
    if product.sizes:
        spans = out.new_empty(product.groups + 1, abi.SPAN_FIELDS, dtype=torch.int32)
        product.spans = spans.data_ptr()
    if error := library.moe_gemm_launch(product, choice.workgroups, gpu.stream(out.device)):
        library.hipGetLastError()  # clears it, or torch would raise it after its own next launch
        raise RuntimeError(f"HIP could not launch a CK kernel: {error.decode()}")
