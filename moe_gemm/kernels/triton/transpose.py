"""A copy between layouts, with whole vectors on both sides."""

import triton
import triton.language as tl

from moe_gemm.kernels.contract import Launch, Transpose
from moe_gemm.kernels.triton.launch import Kernel
from moe_gemm.kernels.triton.matrix import Window, by_pointer, load, store
from moe_gemm.kernels.triton.target import Target

_SIDE = tl.constexpr(128)


def plan(problem: Transpose, target: Target) -> Launch:
    x, out = by_pointer(problem.x, ragged=False), by_pointer(problem.out, ragged=False)
    groups, rows, columns = problem.x.shape
    programs = groups * triton.cdiv(rows, _SIDE.value) * triton.cdiv(columns, _SIDE.value)
    memory = (x.memory, out.memory)
    kernel = Kernel(
        _copy, target, programs, memory, x_layout=x.layout, out_layout=out.layout, num_warps=8
    )
    return Launch(lambda p: kernel(p.x, p.out), "transpose")


@triton.jit
def _copy(x, out, x_layout, out_layout):
    down, across = tl.cdiv(x_layout.rows, _SIDE), tl.cdiv(x_layout.columns, _SIDE)
    strip, column = tl.program_id(0) // across, tl.program_id(0) % across * _SIDE
    group, row = strip // down, strip % down * _SIDE
    block = load(Window(x, x_layout, group, 0, x_layout.rows, None), row, column, _SIDE, _SIDE)
    store(Window(out, out_layout, group, 0, out_layout.rows, None), row, column, block)
