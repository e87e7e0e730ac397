"""What changes when torchrun starts an example. In one process, these functions do nothing."""

import contextlib
import os
from collections.abc import Iterator

import torch
import torch.distributed as dist
from byte_model import ByteModel
from torch import Tensor

from moe_gemm import parallelize_experts


@contextlib.contextmanager
def joined(device_type: str) -> Iterator[None]:
    """Forms the process group, with one GPU a rank."""
    if not dist.is_torchelastic_launched():
        yield
        return
    if device_type == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if device_type == "cuda" else "gloo")
    yield
    barrier()
    dist.destroy_process_group()


def count() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def is_first() -> bool:
    return not dist.is_initialized() or dist.get_rank() == 0


def barrier() -> None:
    if dist.is_initialized():
        dist.barrier()


def share(batch: Tensor) -> Tensor:
    """This rank's sequences."""
    return batch.chunk(count())[dist.get_rank()] if dist.is_initialized() else batch


def total(tensor: Tensor) -> Tensor:
    """Sums over the ranks, in place."""
    if dist.is_initialized():
        dist.all_reduce(tensor)
    return tensor


def shard(model: ByteModel, device_type: str, expert_parallel: int | None) -> None:
    """FSDP2 over all ranks; with `expert_parallel`, the experts are first split that many ways."""
    if not dist.is_initialized():
        return
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    if expert_parallel:
        shape = (count() // expert_parallel, expert_parallel)
        grid = init_device_mesh(device_type, shape, mesh_dim_names=("dp", "ep"))
        parallelize_experts(model, grid["ep"])
        for block in model.blocks:
            fully_shard(block.moe.experts, mesh=grid["dp"])
    everyone = init_device_mesh(device_type, (count(),))
    for module in (*model.blocks, model):
        fully_shard(module, mesh=everyone)
