"""The Triton back end: every problem, on NVIDIA GPUs from Ampere on and on AMD GPUs."""

import subprocess
from collections.abc import Callable
from typing import Any

import torch
from triton.errors import TritonError

from moe_gemm.kernels import contract
from moe_gemm.kernels.contract import BuildError, Launch, Problem
from moe_gemm.kernels.triton import (
    combine,
    epilogue,
    gemm,
    quantize,
    ranks,
    reduce,
    route,
    spread,
    transpose,
    wgrad,
)
from moe_gemm.kernels.triton.target import INTERPRETED, Target, target_of

PLANNERS: dict[type, Callable[[Any, Target], Launch | str]] = {
    contract.Gemm: gemm.plan,
    contract.Wgrad: wgrad.plan,
    contract.Pointwise: epilogue.plan_pointwise,
    contract.QuantizeRows: quantize.plan_rows,
    contract.QuantizeColumns: quantize.plan_columns,
    contract.Transpose: transpose.plan,
    contract.GroupSum: reduce.plan,
    contract.Route: route.plan,
    contract.Combine: combine.plan_combine,
    contract.Spread: spread.plan,
    contract.Address: ranks.plan_address,
    contract.Label: ranks.plan_label,
    contract.RouterGrad: combine.plan_router_grad,
}


def unavailable(device: torch.device) -> str | None:
    if INTERPRETED:
        return None if device.type in ("cpu", "cuda") else f"cannot interpret on {device.type}"
    if device.type != "cuda":
        return f"needs a GPU (or TRITON_INTERPRET=1), got a {device.type} device"
    if not torch.version.hip and torch.cuda.get_device_capability(device) < (8, 0):
        return "needs compute capability 8.0 or later"
    return None


def plan(problem: Problem) -> Launch | str:
    if any(isinstance(field, torch.Tensor) and field.dtype == torch.float64 for field in problem):
        return "does not compute in float64"
    device = problem[0].device
    try:
        return unavailable(device) or PLANNERS[type(problem)](problem, target_of(device))
    except (OSError, RuntimeError, subprocess.CalledProcessError, TritonError) as error:
        # Triton needs a C compiler and a cache folder that it can write to.
        raise BuildError(f"Triton failed: {error}") from error
