"""Each kind of work that the Hopper kernel does, with each tile that it may get."""

import torch

from moe_gemm.kernels.activation import Activation
from moe_gemm.kernels.contract import Gemm
from moe_gemm.kernels.cutlass import support, tiles
from tests.support.problems import PRODUCTS, SWIGLU, Maker

_NOT_SERVED = ("fp32", "fp8_transposed", "int4")


def _with_epilogue_of(fused, plain):
    return plain._replace(out=fused.out, epilogue=fused.epilogue, gather=fused.gather)


FAMILIES = {name: make for name, make in PRODUCTS.items() if name not in _NOT_SERVED} | {
    "fprop_fp16": lambda m: m._replace(dtype=torch.float16).gemm(),
    "wgrad_dy_gathered": lambda m: m.wgrad(dy_gather=m.gather()),
    "wgrad_fp32": lambda m: m.wgrad(torch.float32),
    "up_sorted": lambda m: m.up(SWIGLU)._replace(gather=None),
    "down_dgrad_sorted": lambda m: m.down_dgrad(SWIGLU)._replace(gather=None),
    "down_dgrad_geglu": lambda m: m.down_dgrad(Activation("gelu")),
    "fp8_fast": lambda m: m.fp8_gemm(fast_accum=True),
    "fp8_fast_wgrad": lambda m: m.fp8_wgrad(fast_accum=True),
    "fp8_up": lambda m: _with_epilogue_of(m.up(SWIGLU), m.fp8_gemm()),
    "fp8_fast_up": lambda m: _with_epilogue_of(m.up(SWIGLU), m.fp8_gemm(fast_accum=True)),
    "fp8_down_dgrad": lambda m: _with_epilogue_of(m.down_dgrad(SWIGLU), m.fp8_gemm()),
    "fp8_fast_down_dgrad": lambda m: _with_epilogue_of(
        m.down_dgrad(SWIGLU), m.fp8_gemm(fast_accum=True)
    ),
    "fp8_fast_up_sorted": lambda m: FAMILIES["fp8_fast_up"](m)._replace(gather=None),
    "fp8_fast_down_dgrad_sorted": lambda m: FAMILIES["fp8_fast_down_dgrad"](m)._replace(
        gather=None
    ),
    "int4_128": lambda m: m.int4_gemm(shuffled=True, transposed=False),
    "int4_up": lambda m: _with_epilogue_of(m.up(SWIGLU), m.int4_gemm(True, False)),
}


def work_of(problem):
    return support.gemm_work(problem) if isinstance(problem, Gemm) else support.wgrad_work(problem)


WORKS = {name: work_of(make(Maker((16,), 0, 64, 64, "meta"))) for name, make in FAMILIES.items()}
VARIANTS = [(name, tile) for name, work in WORKS.items() for tile in tiles.candidates(work)]
IDS = [f"{name}-{tile}".replace(", ", "-").replace(" ", "_") for name, tile in VARIANTS]
