"""What the modules share: kernel options, size checks, initialisation and stacking."""

import math
from collections.abc import Iterable, Sequence
from numbers import Integral
from typing import Any

import torch
from torch import Tensor, nn

Device = torch.device | str | int | None


class KernelModule(nn.Module):
    """Holds the options that every call is given. They are plain attributes, free to change."""

    def __init__(
        self, precision: str | None, fast_accum: bool, backend: str | None, num_sms: int | None
    ) -> None:
        super().__init__()
        self.precision = precision
        self.fast_accum = fast_accum
        self.backend = backend
        self.num_sms = num_sms

    def extra_repr(self) -> str:
        names = ("precision", "fast_accum", "backend", "num_sms")
        return "".join(f", {name}={getattr(self, name)!r}" for name in names if getattr(self, name))


def check_size(name: str, value: int, least: int, most: int) -> None:
    if not isinstance(value, Integral) or isinstance(value, bool):
        raise TypeError(f"{name} must be an integer, got {value!r}")
    if not least <= value <= most:
        raise ValueError(f"{name} must be from {least} to {most}, got {value}")


def empty_parameter(*shape: int, device: Device, dtype: torch.dtype | None) -> nn.Parameter:
    return nn.Parameter(torch.empty(shape, device=device, dtype=dtype))


def init_like_linear(weight: Tensor, bias: Tensor | None = None) -> None:
    """Gives each matrix nn.Linear's distribution; torch's own fan-in of [G,N,K] would be N * K."""
    fan_in = weight.shape[-1]
    bound = 1 / math.sqrt(fan_in) if fan_in else 0.0
    for tensor in (weight, bias):
        if hasattr(tensor, "device_mesh"):
            _init_shard(tensor, bound)
        elif tensor is not None:
            nn.init.uniform_(tensor, -bound, bound)


@torch.no_grad()
def _init_shard(dtensor: Any, bound: float) -> None:
    """On ranks seeded alike, shards differ and replicas agree; DTensor's own do not on a CPU."""
    mesh, local = dtensor.device_mesh, dtensor.to_local()
    if local.is_meta:
        return
    shard = 0
    for dim, placement in enumerate(dtensor.placements):
        if not placement.is_replicate():
            shard = shard * mesh.size(dim) + mesh.get_local_rank(dim)
    seed = int(torch.randint(2**62, (), device="cpu")) + shard
    local.uniform_(-bound, bound, generator=torch.Generator(local.device).manual_seed(seed))


def check_linears(name: str, linears: Iterable[nn.Linear]) -> list[nn.Linear]:
    """Lists the layers, if there are any and one stacked tensor can stand for them all."""
    layers = list(linears)
    if not layers:
        raise ValueError(f"{name} must hold at least one nn.Linear, got none")
    for index, layer in enumerate(layers):
        if not isinstance(layer, nn.Linear):
            raise TypeError(f"{name}[{index}] must be an nn.Linear, got {type(layer).__name__}")
        if type(layer).forward is not nn.Linear.forward or {"weight", "bias"} & vars(layer).keys():
            raise TypeError(
                f"{name}[{index}] must compute what nn.Linear does, but this "
                f"{type(layer).__name__} has its own forward, or a weight that a hook computes"
            )
        check_alike(f"{name}[{index}]", layer, f"{name}[0]", layers[0])
    return layers


def check_alike(name: str, layer: nn.Linear, model_name: str, model: nn.Linear) -> None:
    got, expected = _describe(layer), _describe(model)
    if got != expected:
        raise ValueError(f"{name} must be like {model_name}, with {expected}; got {got}")


def _describe(layer: nn.Linear) -> str:
    return " and ".join(
        f"no {name}"
        if tensor is None
        else f"a {'trainable' if tensor.requires_grad else 'frozen'} {tensor.dtype} {name} "
        f"{list(tensor.shape)} on {tensor.device}"
        for name, tensor in (("weight", layer.weight), ("bias", layer.bias))
    )


def stack_parameters(tensors: Sequence[Tensor]) -> nn.Parameter:
    return nn.Parameter(torch.stack([t.detach() for t in tensors]), tensors[0].requires_grad)
