"""Meshes, a small model, and comparisons with one process that sees every rank's tokens.

All ranks are seeded alike, so each can draw the whole batch and work out the right answer itself.
"""

import dataclasses
import functools

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor
from torch.utils.checkpoint import checkpoint

from moe_gemm import MoE, parallelize_experts

EXPERTS, HIDDEN, INNER, TOP_K = 8, 16, 12, 3

on_two = pytest.mark.parametrize("ranks", [2])
on_four = pytest.mark.parametrize("ranks", [4])
on_two_and_four = pytest.mark.parametrize("ranks", [2, 4])


@functools.cache
def world_mesh():
    return init_device_mesh("cpu", (dist.get_world_size(),))


@functools.cache
def grid_mesh(ep):
    return init_device_mesh("cpu", (dist.get_world_size() // ep, ep), mesh_dim_names=("dp", "ep"))


def whole(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def mine(tensor, counts):
    return tensor.split(counts)[dist.get_rank()]


def token_counts(empty=None):
    """A different number for each rank."""
    return [0 if rank == empty else 5 + 4 * rank for rank in range(dist.get_world_size())]


def assert_same(actual, expected, **tolerance):
    """Compares two dicts of tensors, which may be sharded."""
    actual = {name: whole(tensor) for name, tensor in actual.items()}
    torch.testing.assert_close(actual, dict(expected), **tolerance)


def gradients(model):
    return {name: p.grad for name, p in model.named_parameters() if p.requires_grad}


class Model(nn.Module):
    def __init__(self, checkpointed=False, dtype=torch.float64):
        super().__init__()
        self.checkpointed = checkpointed
        self.embed = nn.Linear(HIDDEN, HIDDEN, dtype=dtype)
        self.blocks = nn.ModuleList(
            MoE(HIDDEN, INNER, EXPERTS, TOP_K, bias=True, dtype=dtype) for _ in range(2)
        )

    def forward(self, x):
        x = self.embed(x)
        for block in self.blocks:
            result = checkpoint(block, x, use_reentrant=False) if self.checkpointed else block(x)
            x = x + result.output
        return x


def shard(model, ep, experts_placement=None, dtype=None):
    """FSDP2 over all ranks; with `ep`, the experts are split that many ways first."""
    policy = MixedPrecisionPolicy(dtype, dtype and torch.float32, cast_forward_inputs=False)
    if ep:
        parallelize_experts(model, grid_mesh(ep)["ep"])
    for block in model.blocks:
        mesh = grid_mesh(ep)["dp"] if ep else world_mesh()
        fully_shard(
            block.experts, mesh=mesh, shard_placement_fn=experts_placement, mp_policy=policy
        )
        fully_shard(block, mesh=world_mesh(), mp_policy=policy)
    policy = dataclasses.replace(policy, cast_forward_inputs=True)
    return fully_shard(model, mesh=world_mesh(), mp_policy=policy)


def backward_both(model, single, counts, dtype=torch.float64):
    """One skewed batch, with losses whose mean over the ranks is the single process's loss."""
    x = torch.randn(sum(counts), HIDDEN, dtype=dtype) + 2 * torch.randn(HIDDEN, dtype=dtype)
    y, expected = model(mine(x, counts)), single(x)
    (y.square().sum() * (len(counts) / len(x))).backward()
    (expected.square().sum() / len(x)).backward()
    return y, mine(expected, counts)


def check_training(model, single, counts):
    """Outputs, gradients and weights agree over three steps."""
    optimizers = [torch.optim.AdamW(m.parameters(), lr=0.02) for m in (model, single)]
    inner = getattr(model, "module", model)
    for _ in range(3):
        torch.testing.assert_close(*backward_both(model, single, counts))
        assert_same(gradients(inner), gradients(single))
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    assert_same(inner.state_dict(), single.state_dict())
