"""Adapters' files, in PEFT's layout."""

import json
import math
import os
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from einops import rearrange
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from moe_gemm.layers.convert import Experts, find_experts
from moe_gemm.layers.lora import (
    adapters_in,
    check_rank_and_alpha,
    check_values,
    install,
    new_adapter,
    required_adapters,
)
from moe_gemm.quantized import FLOAT_DTYPES, check_dtype

CONFIG_FILE, WEIGHTS_FILE = "adapter_config.json", "adapter_model.safetensors"


def save_lora(model: nn.Module, directory: str | os.PathLike[str]) -> None:
    """Writes the adapters as `peft.PeftModel.from_pretrained` and `load_lora` read them.

    Sharded adapters are gathered, so every rank must then call this.
    """
    found = find_experts(model, allow_sharded=True)
    adapted = required_adapters(found)
    targets = [experts.key(name) for experts, name, _ in adapted]
    by_pattern = {f"^{re.escape(experts.key(name))}": a for experts, name, a in adapted}
    rank, alpha = adapted[0][2].rank, adapted[0][2].alpha
    config = {
        "peft_type": "LORA",
        "r": rank,
        "lora_alpha": alpha,
        "rank_pattern": {key: a.rank for key, a in by_pattern.items() if a.rank != rank},
        "alpha_pattern": {key: a.alpha for key, a in by_pattern.items() if a.alpha != alpha},
        "target_modules": [],
        "target_parameters": targets,
        "base_model_name_or_path": getattr(model, "name_or_path", None) or None,
    }
    prefixes = {(e.path, name): prefix for e, name, prefix in _targeted(found, targets)}
    tensors = {}
    for experts, name, adapter in adapted:
        prefix = prefixes[experts.path, name]
        adapter.state_dict()  # makes FSDP drop the rounded copies that a forward may have left
        a, b = _whole(adapter.a.detach()), _whole(adapter.b.detach())
        # load_lora would refuse them, and they would have replaced the last good ones.
        check_values(f"the adapter of {experts.key(name)}", a, b)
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
    config = _read_config(Path(directory, CONFIG_FILE))
    tensors = load_file(Path(directory, WEIGHTS_FILE))
    found = find_experts(model)
    loaded = []
    for experts, name, prefix in _targeted(found, config["target_parameters"]):
        if experts.weight(name).device.type == "meta":
            raise ValueError(
                f"{experts.key(name)} must be loaded before its adapter, but is on the meta device"
            )
        rank, alpha = _rank_and_alpha(config, experts.key(name))
        groups, n, k = experts.weight(name).shape
        a = _take(tensors, f"{prefix}.lora_A.weight", (groups * rank, k))
        b = _take(tensors, f"{prefix}.lora_B.weight", (n, rank * groups))
        adapter = new_adapter(experts, name, rank, alpha, a.dtype)
        adapter.a.copy_(rearrange(a, "(g r) k -> g r k", g=groups))
        adapter.b.copy_(rearrange(b, "n (r g) -> g n r", g=groups))
        loaded.append((experts, name, adapter))
    if tensors or not loaded:
        raise ValueError(
            f"{WEIGHTS_FILE} must hold adapters of this model's experts and nothing else, "
            f"got {sorted(tensors)[:3]}"
        )

    present = {experts.key(name): adapter for experts, name, adapter in adapters_in(found)}
    if not present:
        install(model, loaded)
        return model
    ranks = {key: adapter.rank for key, adapter in present.items()}
    saved = {experts.key(name): adapter.rank for experts, name, adapter in loaded}
    if ranks != saved:
        raise ValueError(
            f"the model's adapters must match the saved ones, {len(saved)} of rank "
            f"{sorted(set(saved.values()))}, got {len(ranks)} of rank {sorted(set(ranks.values()))}"
        )
    for experts, name, adapter in loaded:
        present[experts.key(name)].load_state_dict(adapter.state_dict())
        present[experts.key(name)].alpha = adapter.alpha
    return model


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


def _whole(tensor: Any) -> Tensor:
    return tensor.full_tensor() if hasattr(tensor, "placements") else tensor


def _read_config(path: Path) -> dict[str, Any]:
    config: dict[str, Any] = json.loads(path.read_text(encoding="utf-8"))
    if config.get("peft_type") != "LORA" or not config.get("target_parameters"):
        raise ValueError(f'{path} must have peft_type "LORA" and a list of target_parameters')
    return config


def _rank_and_alpha(config: dict[str, Any], key: str) -> tuple[int, float]:
    """As in PEFT, the first pattern that matches the end of the weight's key sets each."""

    def setting(default: str, option: str) -> Any:
        patterns = (config.get(option) or {}).items()
        matches = (value for end, value in patterns if re.fullmatch(rf"(.*\.)?({end})", key))
        return next(matches, config.get(default))

    rank, alpha = setting("r", "rank_pattern"), setting("lora_alpha", "alpha_pattern")
    check_rank_and_alpha(rank, alpha)
    if config.get("use_rslora"):  # scales by alpha / sqrt(rank)
        alpha *= math.sqrt(rank)
    return rank, alpha


def _take(tensors: dict[str, Tensor], key: str, shape: tuple[int, int]) -> Tensor:
    if key not in tensors:
        raise ValueError(f"{WEIGHTS_FILE} must hold {key}, but does not")
    tensor = tensors.pop(key)
    check_dtype(key, tensor.dtype, FLOAT_DTYPES)
    if tensor.shape != shape:
        raise ValueError(f"{key} must have shape {list(shape)}, got {list(tensor.shape)}")
    check_values(key, tensor)
    return tensor
