"""A copy between layouts, with whole vectors on both sides, which may round to FP8 on the way."""

import torch
import triton
import triton.language as tl

from moe_gemm.kernels.contract import Launch, Transpose
from moe_gemm.kernels.triton.launch import Kernel
from moe_gemm.kernels.triton.matrix import Window, by_pointer, element, load, store
from moe_gemm.kernels.triton.numerics import scaled_fp8
from moe_gemm.kernels.triton.target import Target

_SIDE = tl.constexpr(128)


def plan(problem: Transpose, target: Target) -> Launch:
    x, out = by_pointer(problem.x, ragged=False), by_pointer(problem.out, ragged=False)
    scale = by_pointer(problem.scale)
    groups, rows, columns = problem.x.shape
    kernel = Kernel(
        _copy,
        target,
        groups * triton.cdiv(rows, _SIDE.value) * triton.cdiv(columns, _SIDE.value),
        (x.memory, out.memory, scale.memory),
        num_warps=8,
        x_layout=x.layout,
        out_layout=out.layout,
        scale_layout=scale.layout,
        FNUZ=problem.out.dtype == torch.float8_e4m3fnuz,
    )
    return Launch(lambda p: kernel(*p), "transpose")


@triton.jit
def _copy(x, out, scale, x_layout, out_layout, scale_layout, FNUZ: tl.constexpr):
    down, across = tl.cdiv(x_layout.rows, _SIDE), tl.cdiv(x_layout.columns, _SIDE)
    strip, column = tl.program_id(0) // across, tl.program_id(0) % across * _SIDE
    group, row = strip // down, strip % down * _SIDE
    block = load(Window(x, x_layout, group, 0, x_layout.rows, None), row, column, _SIDE, _SIDE)
    if scale is not None:
        columns = column + tl.arange(0, _SIDE)[None, :]
        inside = columns < scale_layout.columns
        scales = tl.load(element(scale, scale_layout, group, columns), inside, other=1.0)
        block = scaled_fp8(block.to(tl.float32), scales, 1.0 / scales, out.dtype.element_ty, FNUZ)
    store(Window(out, out_layout, group, 0, out_layout.rows, None), row, column, block)
