"""Grouped products on AMD GPUs, on Composable Kernel. Each instance is compiled at first use."""

import ctypes
import os
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch

from moe_gemm.kernels.ck import abi, build, gpu, instances, launch, trial
from moe_gemm.kernels.ck.instances import Choice, Formats, Instance
from moe_gemm.kernels.contract import BuildError, Gemm, Launch, Problem, Wgrad

_HALVES = (torch.bfloat16, torch.float16)
DTYPES = {"gfx90a": _HALVES, "gfx942": (*_HALVES, torch.float8_e4m3fnuz)}

# A failure is kept too: every new shape would otherwise spend another minute on it.
_passed: set[tuple[Any, ...]] = set()
_failed: dict[Instance, str] = {}


def unavailable(device: torch.device) -> str | None:
    """Why no kernel can run on this device. A missing ROCm is `plan`'s BuildError."""
    found = gpu.describe(device)
    if found is None:
        return "it needs an AMD GPU and a ROCm build of torch"
    if found.architecture not in DTYPES:
        return f"it serves {' and '.join(DTYPES)}, not {found.architecture}"
    return None


def plan(problem: Problem) -> Launch | str:
    if not isinstance(problem, Gemm | Wgrad):
        return "it has matrix products only"
    device = problem.out.device
    found = gpu.describe(device)
    assert found is not None
    choice = _lacks(problem, found.architecture) or _choose(problem, found.compute_units)
    if isinstance(choice, str):
        return choice
    instance = choice.instance
    if instance in _failed:
        raise BuildError(_failed[instance])
    use = (instance, type(problem), bool(choice.split), device)
    if use not in _passed and gpu.capturing():
        return "a kernel cannot be checked during graph capture: run the call once before it"

    def remembering_failure(step: Callable[[], Any]) -> Any:
        try:
            return step()
        except (BuildError, OSError) as error:
            _failed[instance] = str(error)
            raise BuildError(str(error)) from error

    library = remembering_failure(partial(_library, instance, found.architecture))

    def verify(reference: Callable[[Any], None]) -> None:
        remembering_failure(
            partial(trial.compare, library, choice, type(problem), device, reference)
        )
        _passed.add(use)

    description = f"{instance}, k split every {choice.split}" if choice.split else str(instance)
    run = partial(launch.run, library, choice)
    return Launch(run, description, None if use in _passed else verify)


def _lacks(p: Gemm | Wgrad, architecture: str) -> str | None:
    if isinstance(p, Gemm):
        if p.int4 is not None:
            return "it has no INT4 kernel"
        fused = p.gather is not None or p.epilogue is not None
        packed = abi.runs_along(p.x, 1) and (p.weights is None or launch.has_a_major(p.weight))
    else:
        fused = p.dy_gather is not None or p.x_gather is not None
        contiguous = 0 if abi.k_majors(p)[0] else 1
        packed = abi.runs_along(p.dy, contiguous) and abi.runs_along(p.x, contiguous)
    dtype, other = p[0].dtype, p[1].dtype
    if dtype != other or dtype not in DTYPES[architecture]:
        return f"on {architecture} it multiplies {DTYPES[architecture]}, not {dtype} by {other}"
    if p.out.dtype not in (*_HALVES, torch.float32):
        return f"it cannot write {p.out.dtype}"
    if fused:
        return "it has no gathers or epilogues"
    return None if packed else "it needs operands with contiguous rows"


def _choose(problem: Gemm | Wgrad, compute_units: int) -> Choice | str:
    p = launch.staged(launch.upright(problem))
    formats = Formats(p.x.dtype, p.out.dtype, *abi.k_majors(p))
    atomics = os.environ.get("MOE_GEMM_CK_ATOMIC_SPLIT_K") == "1"
    return instances.choose(abi.lower(p), formats, compute_units, p.num_sms, atomics)


@cache
def _library(instance: Instance, architecture: str) -> ctypes.CDLL:
    return build.load(build.compile_library(instance, architecture))
