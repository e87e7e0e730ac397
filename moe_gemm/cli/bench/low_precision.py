"""Contenders for FP8 and INT4 products. A workload with one expert takes each one's dense call."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import moe_gemm
from moe_gemm.cli.bench.data import Product, spread
from moe_gemm.cli.bench.harness import Call, Timed
from moe_gemm.cli.bench.products import mslk
from moe_gemm.kernels import int4

DEEPGEMM_ALIGNMENT = 128

# Quantized contenders are compared with the unquantized product; zeros would score 1.
FP8_TOLERANCE, FP8_LAYER_TOLERANCE, INT4_TOLERANCE, INT4_LAYER_TOLERANCE = 0.08, 0.15, 0.2, 0.35


def _dense(p: Product) -> bool:
    return p.workload.experts == 1


def _ours(p: Product, x: Any, weight: Any, **options: Any) -> Call:
    if not _dense(p):
        return partial(moe_gemm.grouped_linear, x, weight, p.sizes, **options)
    return partial(moe_gemm.linear, x, weight[0], **options)


def fp8(p: Product, fast_accum: bool = True) -> Call:
    return _ours(p, p.x8, p.weight8, fast_accum=fast_accum)


def fp8_torch(p: Product) -> Call:
    x, w = p.x8, p.weight8
    options: dict[str, Any] = {"out_dtype": p.dtype, "use_fast_accum": True}
    if _dense(p):
        return partial(torch._scaled_mm, x.data, w.data[0].T, x.scale[:, None], w.scale, **options)
    return partial(
        torch._scaled_grouped_mm, x.data, w.data.mT, x.scale, w.scale, offs=p.offsets, **options
    )


def fp8_fbgemm(p: Product) -> Call:
    x, w = p.x8, p.weight8
    if _dense(p):
        return partial(mslk().f8f8bf16_rowwise, x.data, w.data[0], x.scale, w.scale[0])
    stacked = mslk().f8f8bf16_rowwise_grouped_stacked
    return partial(stacked, x.data, w.data, x.scale, w.scale, p.sizes)


def fp8_deepgemm(p: Product) -> Call:
    """With its block scales, and groups padded beforehand."""
    import deep_gemm
    from deep_gemm.utils.math import per_block_cast_to_fp8, per_token_cast_to_fp8

    padded = -(-p.sizes // DEEPGEMM_ALIGNMENT) * DEEPGEMM_ALIGNMENT
    places, total = p.padded_rows(padded.cumsum(0) - padded), int(padded.sum())
    x, x_scale = per_token_cast_to_fp8(spread(p.x, places, total), False)
    x_scale = x_scale.T.contiguous().T  # the layout that it would otherwise copy to on each call
    blocks = [per_block_cast_to_fp8(weight, False) for weight in p.weight]
    weight = tuple(torch.stack(part) for part in zip(*blocks, strict=True))
    out, experts = p.x.new_empty(total, p.n), torch.repeat_interleave(padded).int()
    run = partial(deep_gemm.m_grouped_fp8_gemm_nt_contiguous, (x, x_scale), weight, out, experts)
    return Timed(run, lambda _: out[places])


def form(p: Product, name: str, fp8: bool, fbgemm: bool = False) -> Call:
    """The "list", "cat" or "padded" form, ours or FBGEMM's."""
    xs = [p.x8.data, p.x8.scale] if fp8 else [p.x]
    ws = [p.weight8.data, p.weight8.scale] if fp8 else [p.weight]
    if name == "padded":
        groups, slab = len(p.counts), max(p.counts)
        places = p.padded_rows(torch.arange(groups, device=p.device) * slab)
        xs = [spread(x, places, groups * slab).unflatten(0, (groups, slab)) for x in xs]
    else:
        xs = [[part.clone() for part in x.split(p.counts)] for x in xs]
        ws = [[part.clone() for part in w] for w in ws]
    sizes = [p.sizes] if name == "padded" else []

    if fbgemm:
        prefix = "f8f8bf16_rowwise" if fp8 else "bf16bf16bf16"
        suffix = {"list": "", "cat": "_cat", "padded": "_dynamic"}[name]
        arguments = [operand for pair in zip(xs, ws, strict=True) for operand in pair]
        run = partial(getattr(mslk(), f"{prefix}_grouped{suffix}"), *arguments, *sizes)
    else:
        x, w = xs[0], ws[0]
        if fp8:
            x, w = _wrap(moe_gemm.Fp8Rows, xs, p.dtype), _wrap(moe_gemm.Fp8Weight, ws, p.dtype)
        listed = partial(moe_gemm.grouped_linear_list, cat=name == "cat")
        function: Any = moe_gemm.grouped_linear_padded if name == "padded" else listed
        run = partial(function, x, w, *sizes, fast_accum=fp8)
    if name == "padded":
        return Timed(run, lambda y: y.flatten(0, 1)[places])
    return Timed(run, torch.cat) if name == "list" else run


def _wrap(kind: Any, parts: list[Any], dtype: torch.dtype) -> Any:
    if isinstance(parts[0], Tensor):
        return kind(*parts, dtype)
    return [kind(*pair, dtype) for pair in zip(*parts, strict=True)]


def int4_ours(p: Product, shuffled: bool = True) -> Call:
    return _ours(p, p.x, p.weight4 if shuffled else p.weight4.plain())


def int4_dgrad(p: Product) -> Call:
    return partial(moe_gemm.ops.dgrad, p.dy, p.weight4, p.sizes)


def int4_fbgemm(p: Product) -> Call:
    """Preshuffled and symmetric: its grouped kernel ignores zero points."""
    groups = p.weight.unflatten(-1, (-1, 128))
    scale = groups.abs().amax(-1, keepdim=True) / 7
    packed = int4.pack((groups / scale).round_().flatten(-2).to(torch.int8)).view(torch.int8)
    pairs = map(mslk().preshuffle_i4, packed, scale[..., 0].mT.contiguous())
    weight, scale = (torch.stack(part) for part in zip(*pairs, strict=True))
    zero = torch.zeros_like(scale)
    if _dense(p):
        return partial(mslk().bf16i4bf16_shuffled, p.x, weight[0], scale[0], zero[0])
    return partial(mslk().bf16i4bf16_shuffled_grouped, p.x, weight, scale, zero, p.sizes)


def int4_humming(p: Product) -> Call:
    from humming.layer import HummingLayer

    with p.device:
        layer = HummingLayer(
            shape_n=p.n,
            shape_k=p.k,
            num_experts=None if _dense(p) else p.workload.experts,
            torch_dtype=p.dtype,
            weight_config={"dtype": "int4", "group_size": 128},
        )
    layer.load_from_unquantized(p.weight[0] if _dense(p) else p.weight)
    layer.transform()
    if _dense(p):
        return partial(layer, p.x)
    config = {"gemm_type": "grouped_contiguous"}
    return partial(layer, p.x, expert_layout=F.pad(p.offsets, (1, 0)).long(), compute_config=config)
