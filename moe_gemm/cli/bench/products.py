"""Contenders for one 16-bit grouped product. `kind` is "fprop", "dgrad" or "wgrad"."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import moe_gemm
from moe_gemm.cli.bench.data import Product
from moe_gemm.cli.bench.harness import Call


def mslk() -> Any:
    """FBGEMM's operators, from its successor's package."""
    import mslk  # noqa: F401

    return torch.ops.mslk


def operands(p: Product, kind: str) -> tuple[Tensor, Tensor]:
    if kind == "wgrad":
        return p.dy, p.x
    return p.x if kind == "fprop" else p.dy, p.weight


def _factors(kind: str, a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    return a.mT if kind == "wgrad" else a, b.mT if kind == "fprop" else b


def ours(p: Product, kind: str = "fprop", backend: str | None = None) -> Call:
    return partial(getattr(moe_gemm.ops, kind), *operands(p, kind), p.sizes, backend=backend)


def loop(p: Product, kind: str = "fprop") -> Call:
    a, b = operands(p, kind)
    counts, wgrad = p.counts, kind == "wgrad"
    shape = (len(counts), p.n, p.k) if wgrad else (p.rows, p.n if kind == "fprop" else p.k)

    def run() -> Tensor:
        out = a.new_empty(shape)
        rights, outs = (b.split(counts), out.unbind()) if wgrad else (b.unbind(), out.split(counts))
        for left, right, part in zip(a.split(counts), rights, outs, strict=True):
            torch.mm(*_factors(kind, left, right), out=part)
        return out

    return run


def grouped_mm(p: Product, kind: str = "fprop") -> Call:
    return partial(F.grouped_mm, *_factors(kind, *operands(p, kind)), offs=p.offsets)


def fbgemm(p: Product, kind: str = "fprop", library: Any = None) -> Call:
    a, b = operands(p, kind)
    suffix = {"fprop": "stacked", "dgrad": "grad", "wgrad": "wgrad"}[kind]
    operator = getattr(library or mslk(), f"bf16bf16bf16_grouped_{suffix}")
    return partial(operator, a, b.mT if kind == "dgrad" else b, p.sizes)


def dense(p: Product, kind: str = "fprop") -> Call:
    a, b = operands(p, kind)
    a = p.equal_groups(a)
    return partial(torch.bmm, *_factors(kind, a, p.equal_groups(b) if b.ndim == 2 else b[: len(a)]))


def accumulated(p: Product, fused: bool = True) -> Call:
    """wgrad into an fp32 `main_grad`, inside the kernel or by an add after it."""
    main_grad = torch.zeros(p.workload.experts, p.n, p.k, device=p.device)
    wgrad = partial(moe_gemm.ops.wgrad, p.dy, p.x, p.sizes)
    if fused:
        return partial(wgrad, out=main_grad, accumulate=True)
    return lambda: main_grad.add_(wgrad())


def small_call(p: Product, grouped: bool = True) -> Call:
    """A forward call that autograd records."""
    x, weight = p.x.detach().requires_grad_(), p.weight if grouped else p.weight[0]
    weight = weight.detach().requires_grad_()
    if grouped:
        return partial(moe_gemm.grouped_linear, x, weight, p.sizes)
    return partial(F.linear, x, weight)
