"""Which kernel a problem needs, or why there is none."""

import math

import torch
from torch import Tensor

from moe_gemm.kernels.contract import Activate, ActivateBackward, Gemm, Wgrad, has_aligned_rows
from moe_gemm.kernels.cutlass.variant import Work

FP8 = torch.float8_e4m3fn
HALVES = (torch.bfloat16, torch.float16)
_PITCH_LIMIT = 2**32  # the kernels hold the bytes between two rows in 32 bits


def gemm_work(p: Gemm) -> Work | str:
    fp8 = p.x.dtype == FP8
    if not (fp8 or p.x.dtype in HALVES) or p.out.dtype not in HALVES:
        return (
            f"it multiplies bf16, fp16 or e4m3fn into 16 bits, not {p.x.dtype} into {p.out.dtype}"
        )
    if p.int4 is None and p.weight.dtype != p.x.dtype:
        return f"x is {p.x.dtype} and the weight is {p.weight.dtype}"
    transposed = p.int4.transposed if p.int4 else p.weight.stride(2) != 1
    if transposed and fp8:
        return "FP8 needs a weight whose reduction dimension is contiguous"
    matrices = {
        "x": p.x,
        "out": p.out,
        "weight": p.weight.mT if transposed and not p.int4 else p.weight,
    }
    vectors = {"bias": p.bias, "x_scale": p.x_scale, "weight_scale": p.weight_scale}
    work = Work("gemm", p.x.dtype, p.out.dtype, transposed, "none" if p.gather is None else "b")
    if fp8 and not p.fast_accum:
        work = work._replace(mma="promoted")
    if p.int4:
        if not p.int4.shuffled:
            return "it reads preshuffled INT4, which needs N and K to be multiples of 16"
        if p.weights:
            return "it reads INT4 weights from one tensor"
        del matrices["weight"]
        matrices |= {"weight": p.weight.flatten(1), "scale": p.int4.scale, "zero": p.int4.zero}
        work = work._replace(mma="int4", quant_group=p.int4.group_size, scale=p.int4.scale.dtype)
    if p.epilogue:
        work = _with_epilogue(work, p.epilogue)
        a = p.epilogue.a if isinstance(p.epilogue, ActivateBackward) else None
        matrices |= {name: t for name, t in (("h", p.epilogue.h), ("a", a)) if t is not None}
        if p.int4 and work.gate == "halves" and p.out.shape[1] % 16:
            return "gated INT4 needs halves of a multiple of 16 features"
    if any(group is not None and group.unit % 16 for group in (p.xs, p.weights)):
        return "the tensors of a list must start at multiples of 16 bytes"
    if p.xs and p.x.stride(0) * p.x.itemsize not in range(16, _PITCH_LIMIT, 16):
        return "the rows of a list must be 16 bytes to 4 GiB apart, in multiples of 16"
    return _misfit(matrices, vectors) or work


def wgrad_work(p: Wgrad) -> Work | str:
    fp8 = p.x.dtype == FP8
    if not (fp8 or p.x.dtype in HALVES) or p.dy.dtype != p.x.dtype:
        return f"it multiplies bf16, fp16 or e4m3fn, not {p.dy.dtype} by {p.x.dtype}"
    if p.out.dtype not in (*HALVES, torch.float32):
        return f"it writes 16 or 32 bits, not {p.out.dtype}"
    if p.out.shape[2] % 8:
        return f"K must be a multiple of 8, got {p.out.shape[2]}"
    wide = p.out.dtype == torch.float32
    work = Work(
        "wgrad",
        p.x.dtype,
        p.out.dtype,
        transposed_a=not fp8,
        gathered="a" if p.dy_gather is not None else "b" if p.x_gather is not None else "none",
        mma="promoted" if fp8 and not p.fast_accum else "direct",
        epilogue="fp32" if wide else "store",
    )
    matrices = {"dy": p.dy.mT if fp8 else p.dy, "x": p.x.mT if fp8 else p.x, "out": p.out}
    return _misfit(matrices, {"dy_scale": p.dy_scale, "x_scale": p.x_scale}) or work


def _with_epilogue(work: Work, epilogue: Activate | ActivateBackward) -> Work:
    f = epilogue.activation
    return work._replace(
        epilogue="activate" if isinstance(epilogue, Activate) else "activate_backward",
        function=f.function,
        gate="none" if not f.gated else "interleaved" if f.interleaved else "halves",
        clamped=(f.alpha, f.limit, f.up_offset) != (1, math.inf, 0),
    )


def _misfit(matrices: dict[str, Tensor], vectors: dict[str, Tensor | None]) -> str | None:
    for name, t in matrices.items():
        if not has_aligned_rows(t):
            return (
                "TMA needs contiguous rows whose starts and lengths are multiples of 16 bytes, "
                f"and {name} has shape {tuple(t.shape)}, strides {t.stride()} "
                f"and storage offset {t.storage_offset()}"
            )
        if name != "weight" and t.shape[-2] > 1 and t.stride(-2) * t.itemsize >= _PITCH_LIMIT:
            return f"the rows of {name} are more than 4 GiB apart"
    for name, vector in vectors.items():
        if vector is not None and not vector.is_contiguous():
            return f"{name} is not contiguous"
    return None
