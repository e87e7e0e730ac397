"""Finds the experts in a model, ours and transformers', and quantizes them in place."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from tqdm.auto import tqdm

from moe_gemm.integrations.converted import bind_forward
from moe_gemm.integrations.transformers import is_experts
from moe_gemm.layers.experts import MoEExperts
from moe_gemm.layers.grouped_linear import GroupedLinear
from moe_gemm.layers.packed import PackedWeight, check_before_loading
from moe_gemm.quantized import FLOAT_DTYPES, Device, Format, check_target, quantize

_WEIGHT_NAMES = ("weight", "gate_up_proj", "up_proj", "down_proj")
# The names under which torch.compile and torch's checkpoint_wrapper keep a module.
_WRAPPED = ("_orig_mod", "_checkpoint_wrapped_module")


class Experts(NamedTuple):
    """A module that holds stacked weights."""

    path: str  # in the unwrapped model; empty for the model itself
    module: nn.Module
    names: list[str]  # of its weights, in the order in which it registered them

    def key(self, name: str) -> str:
        return f"{self.path}.{name}" if self.path else name

    def weight(self, name: str) -> Tensor | PackedWeight:
        """The weight as `[G,N,K]`."""
        weight = getattr(self.module, name)
        transposed = isinstance(weight, Tensor) and getattr(self.module, "is_transposed", False)
        return weight.mT if transposed else weight

    def use_our_forward(self) -> None:
        if not isinstance(self.module, GroupedLinear | MoEExperts):
            bind_forward(self.module)


def find_experts(model: nn.Module, allow_sharded: bool = False) -> list[Experts]:
    """Lists the model's expert modules. Raises if it has none, or any that cannot be converted."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be an nn.Module, got {type(model).__name__}")
    if isinstance(model, nn.parallel.DistributedDataParallel):
        model = model.module
    found = []
    for path, module in model.named_modules():
        if isinstance(module, GroupedLinear | MoEExperts) or is_experts(module):
            names = [n for n in (*module._parameters, *module._modules) if n in _WEIGHT_NAMES]
            path = ".".join(part for part in path.split(".") if part not in _WRAPPED)
            found.append(Experts(path, module, names))
            _check_weights(found[-1])
            if not allow_sharded and _is_sharded(module):
                raise ValueError(
                    f"{path or 'model'} must not be sharded yet, but holds DTensors or is in FSDP"
                )
    if not found:
        raise ValueError(
            "model must hold a GroupedLinear, an MoEExperts or transformers experts that support "
            f"experts_implementation, but this {type(model).__name__} has none"
        )
    return found


def quantize_experts(
    model: nn.Module,
    format: Format,
    *,
    group_size: int = 128,
    device: Device | None = None,
    progress: bool = True,
) -> nn.Module:
    """Replaces each expert weight by a frozen "fp8" or "int4" one, in place, and returns the model.

    Weights are converted one at a time, and each is freed before the next. With `device`, they are
    converted there and stay there, so a model too large for a GPU can start on the CPU. On the meta
    device only the layout changes, ready for a checkpoint. Every weight is checked first: a refusal
    leaves the model as it was.
    """
    found = find_experts(model)
    for experts in found:
        for name in experts.names:
            _check_quantizable(experts.key(name), experts.weight(name), device)
        if experts.path.endswith(".base_layer"):
            raise ValueError(
                f"{experts.path} must not be under PEFT's target_parameters, which needs "
                "full-precision weights: merge those adapters first, or use add_lora"
            )
    for experts in tqdm(found, f"Quantizing to {format}", unit="layer", disable=not progress):
        for name in experts.names:
            weight = experts.weight(name)
            assert isinstance(weight, Tensor)
            packed = PackedWeight(quantize(weight, format, group_size=group_size, device=device))
            delattr(experts.module, name)
            experts.module.add_module(name, packed)
            experts.use_our_forward()
        check_before_loading(experts.module)
    check_before_loading(model)
    return model


def _is_sharded(module: nn.Module) -> bool:
    """After a forward, FSDP may leave plain parameters in place, which are only temporary."""
    in_fsdp = getattr(module, "_is_fsdp_managed_module", False)
    return in_fsdp or any(hasattr(p, "placements") for p in module.parameters())


def _check_weights(experts: Experts) -> None:
    """Refuses parametrized and already compressed weights, which others' code interprets."""
    expected = 1 if isinstance(experts.module, GroupedLinear) else 2
    if len(experts.names) != expected:
        raise ValueError(
            f"{experts.path or 'model'} must have {expected} stacked weights as parameters of its "
            f"own, got {experts.names}: remove any pruning or parametrization first"
        )
    for name in experts.names:
        weight = getattr(experts.module, name)
        if isinstance(weight, PackedWeight):
            continue
        plain = type(weight) is nn.Parameter or hasattr(weight, "placements")
        if not plain or weight.dtype not in FLOAT_DTYPES:
            raise TypeError(
                f"{experts.key(name)} must be a plain parameter of 16 bits or more, "
                f"got a {type(weight).__name__} of {getattr(weight, 'dtype', None)}"
            )
        if weight.is_meta and hasattr(experts.module, "_hf_hook"):
            raise ValueError(
                f"{experts.key(name)} must be in memory, but Accelerate has offloaded it: "
                "load the model without offloading, on the CPU if need be"
            )


def _check_quantizable(key: str, weight: Tensor | PackedWeight, device: Device | None) -> None:
    if isinstance(weight, PackedWeight):
        raise ValueError(f"{key} must be in full precision, but is already quantized")
    check_target(key, weight, device)
    if weight.numel() and not weight.is_meta:
        values = weight.detach()
        # amax and amin carry a NaN along and need no temporary.
        if not torch.isfinite(values.amax().float() - values.amin().float()):
            raise ValueError(
                f"{key} must be finite, but holds NaN, Inf or values near fp32's limit"
            )
