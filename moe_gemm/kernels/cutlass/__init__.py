"""The Hopper back end: our TMA and WGMMA kernel in csrc/cutlass, compiled at first use."""

import functools

import torch

from moe_gemm.kernels.contract import BuildError, Gemm, Launch, Problem, Wgrad
from moe_gemm.kernels.cutlass import support, tiles


def unavailable(device: torch.device) -> str | None:
    """Why no kernel can run on this device. A missing toolchain is `plan`'s BuildError."""
    if device.type != "cuda" or torch.version.hip:
        return "it needs an NVIDIA Hopper GPU"
    major, minor = torch.cuda.get_device_capability(device)
    if (major, minor) != (9, 0):
        return f"it needs compute capability 9.0, and this GPU has {major}.{minor}"
    return None


def plan(problem: Problem) -> Launch | str:
    if isinstance(problem, Gemm):
        work = support.gemm_work(problem)
    elif isinstance(problem, Wgrad):
        work = support.wgrad_work(problem)
    else:
        return "it serves only the products"
    if isinstance(work, str):
        return work
    shape = _shape(problem)
    sms = _multiprocessors(problem.out.device)
    choice = tiles.choose(work, shape, min(sms, problem.num_sms or sms))
    if isinstance(choice, str):
        return choice
    if tiles.most_tiles(work, shape, choice.tile) >= 2**31:
        return "the problem has more than 2**31 tiles"
    try:
        from moe_gemm.kernels.cutlass import launch
    except ImportError as error:
        raise BuildError(f"cuda-bindings or cuda-pathfinder is missing: {error}") from error
    if isinstance(problem, Gemm):
        return Launch(launch.gemm_launch(problem, work, shape, choice), str(choice.tile))
    return Launch(launch.wgrad_launch(problem, work, shape, choice), str(choice.tile))


def _shape(p: Gemm | Wgrad) -> tiles.Shape:
    if isinstance(p, Wgrad):
        groups, m, other = p.out.shape
        # Gathered from T tokens, a group has more rows only if a token names its expert twice.
        return tiles.Shape(groups, p.rows, m, other, p.slab or min(len(p.dy), len(p.x)))
    m = p.weight.shape[1] if not (p.int4 and p.int4.transposed) else 2 * p.weight.shape[2]
    return tiles.Shape(len(p.weight), len(p.out), m, p.x.shape[1])


@functools.cache
def _multiprocessors(device: torch.device) -> int:
    return int(torch.cuda.get_device_properties(device).multi_processor_count)
