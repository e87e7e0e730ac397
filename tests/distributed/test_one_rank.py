"""The parallel path on this machine's own device: NCCL on a GPU, gloo otherwise."""

import copy
import warnings
from datetime import timedelta
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor

from moe_gemm import MoE, MoEExperts, grouped_mlp, parallelize_experts
from moe_gemm.distributed import clip_grad_norm_
from moe_gemm.functional import experts
from moe_gemm.operators import replay
from tests.distributed.common import gradients, whole
from tests.distributed.pool import SECONDS
from tests.support import checks, inputs, machine

EXPERTS, HIDDEN, INNER, TOP_K = 8, 128, 64, 2


@pytest.fixture(scope="module")
def mesh():
    with pytest.MonkeyPatch.context() as patch:
        for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
            patch.setenv(name, "lo")
        dist.init_process_group(
            "nccl" if machine.ON_GPU else "gloo",
            store=dist.HashStore(),
            rank=0,
            world_size=1,
            timeout=timedelta(seconds=SECONDS),
        )
        yield init_device_mesh(machine.DEVICE.type, (1, 1), mesh_dim_names=("dp", "ep"))
        dist.destroy_process_group()


def layers(mesh, dtype, backend=None):
    plain = MoEExperts(EXPERTS, HIDDEN, INNER, device=machine.DEVICE, dtype=dtype, backend=backend)
    return parallelize_experts(copy.deepcopy(plain), mesh["ep"]), plain


def batch(tokens, dtype):
    ids = inputs.top_k_index(tokens, EXPERTS, TOP_K)
    ids[::7, 0] = -1
    x, dy = inputs.normal(2, tokens, HIDDEN, dtype=dtype)
    return x, ids, inputs.normal(tokens, TOP_K, dtype=torch.float32), dy


def results(layer, x, ids, weights, dy):
    x, weights = x.detach().requires_grad_(), weights.detach().requires_grad_()
    layer.zero_grad()
    y = layer(x, ids, weights)
    y.backward(dy)
    return {"y": y, "x": x.grad, "weights": weights.grad} | gradients(layer)


@pytest.mark.parametrize("tokens", [0, machine.sized(30, 1000)])
def test_the_parallel_layer_equals_the_plain_one(mesh, tokens, backend, half, dirty):
    tensors = batch(tokens, half)
    actual, expected = (results(layer, *tensors) for layer in layers(mesh, half, backend))
    for name, tensor in actual.items():
        # Fewer rows may mean another tile, and so another order of summation.
        bound = torch.finfo(half).eps
        checks.assert_rows_within(whole(tensor), expected[name].double(), bound, name)


@pytest.mark.parametrize("mode", ["train", "no_grad", "autocast", "frozen", "main_grad"])
def test_a_replay_reads_each_layers_own_dtensors(mesh, mode):
    dtype = torch.float32 if mode == "autocast" else torch.bfloat16
    tensors = batch(30, torch.bfloat16)

    def step(layer):
        layer.requires_grad_(mode != "frozen")
        if mode == "main_grad":
            weight = layer.down_proj
            weight.main_grad = torch.zeros(weight.shape, device=machine.DEVICE)
            weight.grad_added_to_main_grad = False
            return {"y": results(layer, *tensors)["y"], "main_grad": weight.main_grad}
        if mode == "no_grad":
            return {"y": torch.no_grad()(layer)(*tensors[:3])}
        with torch.autocast(machine.DEVICE.type, torch.bfloat16, enabled=mode == "autocast"):
            return results(layer, *tensors)

    for turn in range(replay.PLAIN_CALLS + 3):
        parallel, plain = layers(mesh, dtype)
        with mock.patch.object(experts, "as_options", wraps=experts.as_options) as checked:
            actual = step(parallel)
        assert turn <= replay.PLAIN_CALLS or not checked.called
        for name, expected in step(plain).items():
            if expected is not None:
                checks.assert_rows_within(whole(actual[name]), expected.double(), 2**-7, name)


@torch.no_grad()
def test_a_dtensor_beside_its_own_shard_is_not_recorded_as_one_tensor(mesh):
    x, sizes = inputs.normal(8, HIDDEN, dtype=torch.bfloat16), inputs.counts([3, 5])
    up, down = inputs.normal(2, 2, HIDDEN, HIDDEN, dtype=torch.bfloat16)
    sharded = DTensor.from_local(up, mesh["ep"])
    mlp = partial(grouped_mlp, x, group_sizes=sizes, activation="relu")
    for _ in range(replay.PLAIN_CALLS + 1):
        mlp(sharded, sharded.to_local())
    assert torch.equal(mlp(sharded, down), mlp(up, down))


def test_max_slots_is_accepted(mesh):
    layer, _ = layers(mesh, torch.bfloat16)
    tensors = batch(30, torch.bfloat16)[:3]
    assert torch.equal(layer(*tensors, max_slots=30 * TOP_K), layer(*tensors))


@pytest.mark.gpu
def test_one_host_sync_a_step(mesh):
    layer, _ = layers(mesh, torch.bfloat16)
    tensors = batch(1000, torch.bfloat16)
    results(layer, *tensors)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            results(layer, *tensors)
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert sum("called a synchronizing" in str(warning.message) for warning in caught) == 1


def test_fsdp_trains_from_the_meta_device(mesh, device):
    model = MoE(HIDDEN, INNER, EXPERTS, TOP_K, device="meta")
    parallelize_experts(model, mesh["ep"])
    policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32, cast_forward_inputs=False)
    fully_shard(model.experts, mesh=mesh["dp"], mp_policy=policy)
    fully_shard(model, mesh=mesh["dp"], mp_policy=policy)
    model.to_empty(device=device).reset_parameters()
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01, fused=True)
    x, target = inputs.normal(2, 32, HIDDEN, dtype=torch.bfloat16)
    losses = []
    for _ in range(8):
        losses.append((model(x).output - target).float().square().mean())
        losses[-1].backward()
        clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    assert losses[-1] < losses[0] / 2
