"""Spreads a model's experts over the ranks of a device mesh."""

from typing import TYPE_CHECKING, Any

import torch.distributed as dist
from torch import nn

from moe_gemm.distributed.forward import ParallelForward
from moe_gemm.integrations.transformers import chosen_forward, is_experts
from moe_gemm.layers import MoEExperts

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh


def parallelize_experts[Module: nn.Module](
    module: Module, device_mesh: "DeviceMesh", *, average_gradients: bool = True
) -> Module:
    """Gives each rank of a 1-D mesh an equal run of every layer's experts, in place.

    The layers are the `MoEExperts` in `module`, itself included, and transformers' experts that
    run on moe_gemm. Their parameters become DTensors with the values of the mesh's first rank, so
    call this before `fully_shard`, DDP and the optimizer. Each rank then passes its own tokens,
    with global expert ids, and gets their results. All else is left as it is: routers, and also
    `GroupedLinear`, which is not told where its rows came from.

    The experts' gradients are averaged over the mesh, as DDP and FSDP2 average the others; with
    `average_gradients=False` they are summed.
    """
    from torch.distributed.tensor import Shard, distribute_tensor

    if not isinstance(module, nn.Module):
        raise TypeError(f"module must be an nn.Module, got {type(module).__name__}")
    _check_mesh(device_mesh)
    layers = {
        name: layer
        for name, layer in module.named_modules()
        if isinstance(layer, MoEExperts) or is_experts(layer)
    }
    if not layers:
        raise ValueError(
            f"module must hold MoEExperts or transformers' experts, got a {type(module).__name__} "
            "with none. A GroupedLinear has no routing: shard its weight with distribute_tensor"
        )
    for name, layer in layers.items():
        _check_layer(f"module.{name}" if name else "module", layer, device_mesh.size())

    shards: dict[int, nn.Parameter] = {}  # by id: ties are kept, and whole weights are freed
    for layer in layers.values():
        num_experts = _num_experts(layer)
        for name, whole in list(layer.named_parameters(recurse=False, remove_duplicate=False)):
            if id(whole) not in shards:
                shard = distribute_tensor(whole.detach(), device_mesh, [Shard(0)])
                shards[id(whole)] = nn.Parameter(shard, whole.requires_grad)
            layer.register_parameter(name, shards[id(whole)])
        layer.forward = ParallelForward(layer, num_experts, device_mesh, average_gradients)

    # With fewer ranks in the mesh, experts have replicas, which DDP would leave to drift apart.
    if device_mesh.size() == dist.get_world_size():
        _hide_from_ddp(module)
    return module


def _check_mesh(device_mesh: "DeviceMesh") -> None:
    from torch.distributed.device_mesh import DeviceMesh

    if not isinstance(device_mesh, DeviceMesh):
        raise TypeError(f"device_mesh must be a DeviceMesh, got {type(device_mesh).__name__}")
    if device_mesh.ndim != 1:
        raise ValueError(
            f"device_mesh must have one dimension, such as mesh['ep'], got shape "
            f"{list(device_mesh.shape)}"
        )
    if device_mesh.get_coordinate() is None:
        raise ValueError(f"device_mesh must hold this rank, {dist.get_rank()}, got {device_mesh}")


def _num_experts(layer: nn.Module) -> int:
    return layer.get_parameter("down_proj").shape[0]


def _check_layer(name: str, layer: nn.Module, ranks: int) -> None:
    parameters = dict(layer.named_parameters())
    if any(hasattr(parameter, "device_mesh") for parameter in parameters.values()):
        raise ValueError(
            f"{name} is sharded already: call parallelize_experts once, before fully_shard"
        )
    if "down_proj" not in parameters:
        raise ValueError(f"{name} must have plain weights, got quantized or wrapped ones")
    num_experts = _num_experts(layer)
    for key, parameter in parameters.items():
        if "." in key or parameter.shape[:1] != (num_experts,):
            raise ValueError(f"{name} must have stacked expert weights only, got {key}")
    if not isinstance(layer, MoEExperts):
        _check_implementation(name, layer)
    if num_experts % ranks:
        raise ValueError(
            f"device_mesh's size must divide the number of experts, got {ranks} ranks for the "
            f"{num_experts} experts of {name}"
        )


def _check_implementation(name: str, layer: Any) -> None:
    if chosen_forward(layer) is None:
        chosen = layer.config._experts_implementation
        raise ValueError(f"{name} must have experts_implementation='moe_gemm', got {chosen!r}")


def _hide_from_ddp(module: nn.Module) -> None:
    from torch.nn.parallel import DistributedDataParallel

    names = [
        f"{prefix}.{name}" if prefix else name
        for prefix, layer in module.named_modules(remove_duplicate=False)
        if isinstance(layer.forward, ParallelForward)
        for name, _ in layer.named_parameters(remove_duplicate=False)
    ]
    names += getattr(module, "_ddp_params_and_buffers_to_ignore", ())
    DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(module, names)
