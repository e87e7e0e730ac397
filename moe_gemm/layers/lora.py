"""Adding low-rank adapters to experts, and merging them."""

import math
from collections.abc import Iterator
from numbers import Real

import torch
from torch import Tensor, nn

from moe_gemm.integrations.converted import guard_peft
from moe_gemm.kernels.contract import MAX_DIMENSION
from moe_gemm.layers.base import check_size
from moe_gemm.layers.convert import Experts, find_experts
from moe_gemm.layers.packed import PackedWeight
from moe_gemm.layers.products import Adapter, adapter_of
from moe_gemm.quantized import FLOAT_DTYPES, check_dtype


def add_lora(
    model: nn.Module, rank: int, alpha: float, *, dtype: torch.dtype | None = None
) -> nn.Module:
    """Gives each expert weight an adapter, `alpha / rank * B @ A`, and freezes all else.

    Works in place, on full-precision or quantized experts, and returns the model. B starts at zero.
    Adapters have the weights' dtype by default, but fp32 beside fp16, in which Adam underflows.
    """
    check_rank_and_alpha(rank, alpha)
    if dtype is not None:
        check_dtype("dtype", dtype, FLOAT_DTYPES)
    found = find_experts(model)
    for experts in found:
        if hasattr(experts.module, "lora"):
            raise ValueError(f"model must have no adapters yet, but has {experts.key('lora')}")
    install(model, [(e, n, new_adapter(e, n, rank, alpha, dtype)) for e in found for n in e.names])
    return model


@torch.no_grad()
def merge_lora(model: nn.Module) -> nn.Module:
    """Adds the adapters into the full-precision weights, removes them and returns the model."""
    adapted = required_adapters(find_experts(model))
    merges = []
    for experts, name, adapter in adapted:
        weight = experts.weight(name)
        if isinstance(weight, PackedWeight):
            raise ValueError(
                f"{experts.key(name)} must be in full precision to take a merge, but is quantized: "
                "call save_lora, then load_lora and merge_lora on the full-precision model"
            )
        check_values(f"the adapter of {experts.key(name)}", adapter.a, adapter.b)
        merges.append((weight, adapter))
    if len({id(getattr(experts.module, name)) for experts, name, _ in adapted}) < len(adapted):
        raise ValueError("model must have no tied expert weights: each has its own adapter")
    for weight, adapter in merges:
        wide = torch.promote_types(weight.dtype, torch.float32)
        with torch.autocast(weight.device.type, enabled=False):
            for matrix, a, b in zip(weight, adapter.a.to(wide), adapter.b.to(wide), strict=True):
                matrix.copy_(torch.addmm(matrix.to(wide), b, a, alpha=adapter.scaling))
    for module in {experts.module for experts, _, _ in adapted}:
        del module.lora
    return model


def check_rank_and_alpha(rank: int, alpha: float) -> None:
    check_size("rank", rank, 1, MAX_DIMENSION)
    if not isinstance(alpha, Real) or not math.isfinite(alpha):
        raise ValueError(f"alpha must be a finite number, got {alpha!r}")


def new_adapter(
    experts: Experts, name: str, rank: int, alpha: float, dtype: torch.dtype | None
) -> Adapter:
    weight = experts.weight(name)
    dtype = dtype or (torch.float32 if weight.dtype == torch.float16 else weight.dtype)
    return Adapter(weight.shape, int(rank), float(alpha), weight.device, dtype)


def install(model: nn.Module, adapters: list[tuple[Experts, str, Adapter]]) -> None:
    guard_peft()
    model.requires_grad_(False)
    for experts, name, adapter in adapters:
        if not hasattr(experts.module, "lora"):
            experts.module.add_module("lora", nn.Module())
            experts.use_our_forward()
        experts.module.get_submodule("lora").add_module(name, adapter)


def adapters_in(found: list[Experts]) -> Iterator[tuple[Experts, str, Adapter]]:
    for experts in found:
        for name in experts.names:
            if adapter := adapter_of(experts.module, name):
                yield experts, name, adapter


def required_adapters(found: list[Experts]) -> list[tuple[Experts, str, Adapter]]:
    adapted = list(adapters_in(found))
    if not adapted:
        raise ValueError("model must have adapters from add_lora or load_lora, but has none")
    return adapted


def check_values(name: str, *tensors: Tensor) -> None:
    for tensor in tensors:
        if tensor.is_meta:
            raise ValueError(f"{name} must have values, but is on the meta device")
        if not tensor.isfinite().all():
            raise ValueError(f"{name} must be finite, but holds NaN or Inf")
