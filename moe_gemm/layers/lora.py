"""Low-rank adapters on experts: adding and merging them, and their files in PEFT's layout."""

import json
import math
import os
import tempfile
from collections.abc import Iterator
from numbers import Real
from pathlib import Path
from typing import Any

import torch
from einops import rearrange
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from moe_gemm.kernels.contract import MAX_DIMENSION
from moe_gemm.layers.base import check_size
from moe_gemm.layers.convert import Experts, find_experts
from moe_gemm.layers.packed import PackedWeight
from moe_gemm.layers.products import Adapter, adapter_of
from moe_gemm.quantized import FLOAT_DTYPES, check_dtype

CONFIG_FILE, WEIGHTS_FILE = "adapter_config.json", "adapter_model.safetensors"


def add_lora(
    model: nn.Module, rank: int, alpha: float, *, dtype: torch.dtype | None = None
) -> nn.Module:
    """Gives each expert weight an adapter, `alpha / rank * B @ A`, and freezes all else.

    Works in place, on full-precision or quantized experts, and returns the model. B starts at zero.
    Adapters have the weights' dtype by default, but fp32 beside fp16, in which Adam underflows.
    """
    _check_rank_and_alpha(rank, alpha)
    if dtype is not None:
        check_dtype("dtype", dtype, FLOAT_DTYPES)
    found = find_experts(model)
    for experts in found:
        if hasattr(experts.module, "lora"):
            raise ValueError(f"model must have no adapters yet, but has {experts.key('lora')}")
    _install(model, [(e, n, _new(e, n, rank, alpha, dtype)) for e in found for n in e.names])
    return model


@torch.no_grad()
def merge_lora(model: nn.Module) -> nn.Module:
    """Adds the adapters into the full-precision weights, removes them and returns the model."""
    adapted = _adapted(find_experts(model))
    merges = []
    for experts, name, adapter in adapted:
        weight = experts.weight(name)
        if isinstance(weight, PackedWeight):
            raise ValueError(
                f"{experts.key(name)} must be in full precision to take a merge, but is quantized: "
                "call save_lora, then load_lora and merge_lora on the full-precision model"
            )
        _check_values(f"the adapter of {experts.key(name)}", adapter.a, adapter.b)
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


def save_lora(model: nn.Module, directory: str | os.PathLike[str]) -> None:
    """Writes the adapters as `peft.PeftModel.from_pretrained` and `load_lora` read them.

    Sharded adapters are gathered, so every rank must then call this.
    """
    found = find_experts(model, allow_sharded=True)
    adapted = _adapted(found)
    settings = {(adapter.rank, adapter.alpha) for _, _, adapter in adapted}
    if len(settings) > 1:
        raise ValueError(f"adapters must share one rank and alpha, got {sorted(settings)}")
    ((rank, alpha),) = settings
    targets = [experts.key(name) for experts, name, _ in adapted]
    config = {
        "peft_type": "LORA",
        "r": rank,
        "lora_alpha": alpha,
        "target_modules": [],
        "target_parameters": targets,
        "base_model_name_or_path": getattr(model, "name_or_path", None) or None,
    }
    prefixes = {(e.path, name): prefix for e, name, prefix in _targeted(found, targets)}
    tensors = {}
    for experts, name, adapter in adapted:
        prefix = prefixes[experts.path, name]
        a, b = _whole(adapter.a), _whole(adapter.b)
        # load_lora would refuse them, and they would have replaced the last good ones.
        _check_values(f"the adapter of {experts.key(name)}", a, b)
        tensors[f"{prefix}.lora_A.weight"] = rearrange(a.cpu(), "g r k -> (g r) k").contiguous()
        tensors[f"{prefix}.lora_B.weight"] = rearrange(b.cpu(), "g n r -> n (r g)").contiguous()

    Path(directory).mkdir(parents=True, exist_ok=True)
    # A failed write must not destroy the adapters that were saved before.
    with tempfile.TemporaryDirectory(dir=directory) as staging:
        save_file(tensors, Path(staging, WEIGHTS_FILE), metadata={"format": "pt"})
        Path(staging, CONFIG_FILE).write_text(json.dumps(config, indent=2), encoding="utf-8")
        for file in (WEIGHTS_FILE, CONFIG_FILE):
            Path(staging, file).replace(Path(directory, file))


@torch.no_grad()
def load_lora(model: nn.Module, directory: str | os.PathLike[str]) -> nn.Module:
    """Reads expert adapters that `save_lora` or PEFT wrote, and returns the model.

    A model without adapters gets them, as from `add_lora`; one that has them keeps its parameters,
    and so its optimizer. Everything is checked first: a refusal leaves the model as it was.
    """
    rank, alpha, targets = _read_config(Path(directory, CONFIG_FILE))
    tensors = load_file(Path(directory, WEIGHTS_FILE))
    found = find_experts(model)
    loaded = []
    for experts, name, prefix in _targeted(found, targets):
        if experts.weight(name).device.type == "meta":
            raise ValueError(
                f"{experts.key(name)} must be loaded before its adapter, but is on the meta device"
            )
        groups, n, k = experts.weight(name).shape
        a = _take(tensors, f"{prefix}.lora_A.weight", (groups * rank, k))
        b = _take(tensors, f"{prefix}.lora_B.weight", (n, rank * groups))
        adapter = _new(experts, name, rank, alpha, a.dtype)
        adapter.a.copy_(rearrange(a, "(g r) k -> g r k", g=groups))
        adapter.b.copy_(rearrange(b, "n (r g) -> g n r", g=groups))
        loaded.append((experts, name, adapter))
    if tensors or not loaded:
        raise ValueError(
            f"{WEIGHTS_FILE} must hold adapters of this model's experts and nothing else, "
            f"got {sorted(tensors)[:3]}"
        )

    present = {experts.key(name): adapter for experts, name, adapter in _adapters(found)}
    if not present:
        _install(model, loaded)
        return model
    ranks = {key: adapter.rank for key, adapter in present.items()}
    if ranks != {experts.key(name): rank for experts, name, _ in loaded}:
        raise ValueError(
            f"the model's adapters must match the saved ones, {len(loaded)} of rank {rank}, "
            f"got {len(ranks)} of rank {sorted(set(ranks.values()))}"
        )
    for experts, name, adapter in loaded:
        present[experts.key(name)].load_state_dict(adapter.state_dict())
        present[experts.key(name)].alpha = alpha
    return model


def _check_rank_and_alpha(rank: int, alpha: float) -> None:
    check_size("rank", rank, 1, MAX_DIMENSION)
    if not isinstance(alpha, Real) or not math.isfinite(alpha):
        raise ValueError(f"alpha must be a finite number, got {alpha!r}")


def _new(
    experts: Experts, name: str, rank: int, alpha: float, dtype: torch.dtype | None
) -> Adapter:
    weight = experts.weight(name)
    dtype = dtype or (torch.float32 if weight.dtype == torch.float16 else weight.dtype)
    return Adapter(weight.shape, int(rank), float(alpha), weight.device, dtype)


def _install(model: nn.Module, adapters: list[tuple[Experts, str, Adapter]]) -> None:
    model.requires_grad_(False)
    for experts, name, adapter in adapters:
        if not hasattr(experts.module, "lora"):
            experts.module.add_module("lora", nn.Module())
            experts.use_our_forward()
        experts.module.get_submodule("lora").add_module(name, adapter)


def _adapters(found: list[Experts]) -> Iterator[tuple[Experts, str, Adapter]]:
    for experts in found:
        for name in experts.names:
            if adapter := adapter_of(experts.module, name):
                yield experts, name, adapter


def _adapted(found: list[Experts]) -> list[tuple[Experts, str, Adapter]]:
    adapted = list(_adapters(found))
    if not adapted:
        raise ValueError("model must have adapters from add_lora or load_lora, but has none")
    return adapted


def _targeted(found: list[Experts], targets: list[str]) -> Iterator[tuple[Experts, str, str]]:
    """The weights that PEFT's `target_parameters` select, and the start of their keys in its file.

    PEFT wraps a module once for each such weight, in the order of its parameters, so the last one
    has the module's own path and each earlier one lies a `base_layer` deeper.
    """
    suffixes = tuple(f".{target}" for target in targets)
    for experts in found:
        names = [name for name in experts.names if f".{experts.key(name)}".endswith(suffixes)]
        path = f"base_model.model.{experts.path}".rstrip(".")
        for index, name in enumerate(names, start=1):
            yield experts, name, path + ".base_layer" * (len(names) - index)


def _whole(parameter: Any) -> Tensor:
    tensor = parameter.detach()
    return tensor.full_tensor() if hasattr(tensor, "placements") else tensor


def _read_config(path: Path) -> tuple[int, float, list[str]]:
    config: dict[str, Any] = json.loads(path.read_text(encoding="utf-8"))
    if config.get("peft_type") != "LORA" or not config.get("target_parameters"):
        raise ValueError(f'{path} must have peft_type "LORA" and a list of target_parameters')
    for option in ("rank_pattern", "alpha_pattern"):
        if config.get(option):
            raise ValueError(f"{path} must have one rank and alpha, got {option}={config[option]}")
    rank: Any = config.get("r")
    alpha: Any = config.get("lora_alpha")
    _check_rank_and_alpha(rank, alpha)
    if config.get("use_rslora"):  # scales by alpha / sqrt(rank)
        alpha *= math.sqrt(rank)
    return rank, alpha, config["target_parameters"]


def _take(tensors: dict[str, Tensor], key: str, shape: tuple[int, int]) -> Tensor:
    if key not in tensors:
        raise ValueError(f"{WEIGHTS_FILE} must hold {key}, but does not")
    tensor = tensors.pop(key)
    check_dtype(key, tensor.dtype, FLOAT_DTYPES)
    if tensor.shape != shape:
        raise ValueError(f"{key} must have shape {list(shape)}, got {list(tensor.shape)}")
    _check_values(key, tensor)
    return tensor


def _check_values(name: str, *tensors: Tensor) -> None:
    for tensor in tensors:
        if tensor.is_meta:
            raise ValueError(f"{name} must have values, but is on the meta device")
        if not tensor.isfinite().all():
            raise ValueError(f"{name} must be finite, but holds NaN or Inf")
