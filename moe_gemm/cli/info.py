"""`info`: what is installed, and which back ends can serve this machine."""

import contextlib
import os
import pkgutil
import platform
from importlib import metadata

import torch

from moe_gemm.kernels import cache, dispatch
from moe_gemm.kernels.contract import BuildError

PACKAGES = ("moe_gemm", "torch", "triton", "nvidia-cutlass", "nvidia-cuda-nvrtc", "cuda-bindings")
# A back end's `unavailable` leaves these out, so that a call without them warns as it falls back.
_TOOLCHAINS = {
    "cutlass": "moe_gemm.kernels.cutlass.build:toolchain",
    "ck": "moe_gemm.kernels.ck.build:rocm",
}


def default_device() -> torch.device:
    if torch.cuda.is_available():
        return torch.device("cuda", torch.cuda.current_device())
    return torch.device("cpu")


def device_name(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU"


def _missing_toolchain(name: str) -> str | None:
    try:
        if name in _TOOLCHAINS:
            pkgutil.resolve_name(_TOOLCHAINS[name])()
    except (BuildError, ImportError) as error:
        return str(error)
    return None


def main() -> int:
    device = default_device()
    facts = {"python": platform.python_version()}
    for package in PACKAGES:
        with contextlib.suppress(metadata.PackageNotFoundError):
            facts[package] = metadata.version(package)
    facts["device"] = device_name(device)
    facts["kernel cache"] = str(cache.directory())
    facts["default back end"] = os.environ.get("MOE_GEMM_BACKEND") or "the first that serves a call"
    for name in dispatch.BACKENDS:
        reason = dispatch.unavailable(name, device) or _missing_toolchain(name)
        facts[f"back end {name}"] = f"unavailable: {reason}" if reason else "available"
    for name, value in facts.items():
        print(f"{name:<20}{value}")
    return 0
