"""`check`: each back end's results and gradients against the float64 reference."""

import itertools
from collections.abc import Callable
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor

import moe_gemm
from moe_gemm.cli import info
from moe_gemm.cli.bench.data import DTYPES
from moe_gemm.cli.bench.harness import describe, relative_error
from moe_gemm.kernels import dispatch

SIZES = [131, 0, 1, 257, 64, 7]  # around tile edges, with an empty group
ROWS = sum(SIZES) + 5  # and rows past the last one
TOLERANCES = {"bf16": 0.015, "fp16": 0.002, "fp32": 0.002}  # fp32 may be set to TF32
FP8_TOLERANCE = 0.08
DECLINED = "cannot serve"

Example = tuple[Callable[..., Tensor], list[Tensor]]  # a function, and inputs with gradients
Normal = Callable[..., Tensor]


def _grouped(normal: Normal, n: int = 384, k: int = 256, **options: Any) -> Example:
    def function(x: Tensor, weight: Tensor, bias: Tensor, backend: str) -> Tensor:
        sizes = torch.tensor(SIZES, device=x.device)
        chosen = {} if x.dtype == torch.float64 else options
        return moe_gemm.grouped_linear(x, weight, sizes, bias, backend=backend, **chosen)

    return function, [normal(ROWS, k), normal(len(SIZES), n, k) / 16, normal(len(SIZES), n)]


def _frozen(normal: Normal, format: Literal["fp8", "int4"]) -> Example:
    weight = moe_gemm.quantize(normal(len(SIZES), 384, 256) / 16, format)

    def function(x: Tensor, backend: str) -> Tensor:
        w = weight.dequantize().to(x) if x.dtype == torch.float64 else weight
        sizes = torch.tensor(SIZES, device=x.device)
        return moe_gemm.grouped_linear(x, w, sizes, backend=backend)

    return function, [normal(ROWS, 256)]


def _experts(normal: Normal) -> Example:
    scores, ids = normal(300, 6).float().topk(2)

    def function(x: Tensor, gate_up: Tensor, down: Tensor, weights: Tensor, backend: str) -> Tensor:
        return moe_gemm.moe_experts(x, gate_up, down, ids.to(x.device), weights, backend=backend)

    x = normal(300, 256)
    return function, [x, normal(6, 256, 256) / 16, normal(6, 256, 128) / 16, scores.to(x)]


EXAMPLES: dict[str, tuple[Callable[[Normal], Example], list[str]]] = {
    "grouped_linear": (_grouped, list(DTYPES)),
    "odd widths": (partial(_grouped, n=7, k=13), ["bf16"]),
    "moe_experts": (_experts, ["bf16"]),
    "FP8 training": (partial(_grouped, precision="fp8"), ["bf16"]),
    "FP8 weights": (partial(_frozen, format="fp8"), ["bf16"]),
    "INT4 weights": (partial(_frozen, format="int4"), ["bf16"]),
}


def _error(name: str, dtype: torch.dtype, backend: str, device: torch.device) -> float:
    generator = torch.Generator().manual_seed(0)

    def normal(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator).to(device, dtype)

    function, inputs = EXAMPLES[name][0](normal)
    leaves = [tensor.requires_grad_() for tensor in inputs]
    exact = [tensor.detach().cpu().double().requires_grad_() for tensor in inputs]
    y, y_exact = function(*leaves, backend), function(*exact, "reference")
    dy = normal(*y.shape)
    got = [y, *torch.autograd.grad(y, leaves, dy)]
    return relative_error(got, [y_exact, *torch.autograd.grad(y_exact, exact, dy.to(y_exact))])


def _outcome(name: str, dtype: str, backend: str, device: torch.device) -> tuple[str, str]:
    try:
        error = _error(name, DTYPES[dtype], backend, device)
    except Exception as failure:
        declined = DECLINED in str(failure) and backend in ("cutlass", "ck")  # Triton serves those
        return ("skipped", str(failure)) if declined else ("failed", describe(failure))
    tolerance = FP8_TOLERANCE if "FP8" in name else TOLERANCES[dtype]
    return "passed" if error <= tolerance else "failed", f"error {error:.1e}, limit {tolerance}"


def main() -> int:
    device, counts = info.default_device(), {"passed": 0, "failed": 0, "skipped": 0}
    print(f"Checking on {info.device_name(device)}. Each kernel is compiled on its first use.")
    on_gpu = device.type == "cuda"
    backends = [name for name in dispatch.BACKENDS if (name != "reference") == on_gpu]
    reasons = {backend: dispatch.unavailable(backend, device) for backend in backends}
    for backend, reason in reasons.items():
        if reason:
            print(f"{backend:<10}unavailable: {reason}")
    for backend, name in itertools.product(backends, EXAMPLES):
        for dtype in () if reasons[backend] else EXAMPLES[name][1]:
            verdict, detail = _outcome(name, dtype, backend, device)
            counts[verdict] += 1
            print(f"{backend:<10}{name:<16}{dtype:<6}{verdict:<9}{detail}", flush=True)
    print(", ".join(f"{count} {verdict}" for verdict, count in counts.items()))
    return int(counts["failed"] > 0 or counts["passed"] == 0)
