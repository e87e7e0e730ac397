"""Whole models under DDP, FSDP2 and expert parallelism, against one process."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch.distributed._composable import replicate
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import Shard
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

from moe_gemm import GroupedLinear, MoEExperts, parallelize_experts
from moe_gemm.distributed import clip_grad_norm_
from tests.distributed.common import (
    EXPERTS,
    HIDDEN,
    INNER,
    Model,
    assert_same,
    backward_both,
    check_training,
    gradients,
    grid_mesh,
    on_four,
    on_two,
    on_two_and_four,
    shard,
    token_counts,
    whole,
    world_mesh,
)
from tests.support.checks import assert_rows_within

LAYOUTS = [(2, None), (2, 2), (4, 1), (4, 2), (4, 4)]  # ranks, and how many of them split experts
BF16 = MixedPrecisionPolicy(param_dtype=torch.bfloat16, reduce_dtype=torch.float32)


@pytest.mark.parametrize("empty", [None, 1])
@pytest.mark.parametrize("parallel", [False, True])
@on_two_and_four
def test_ddp(ranks, parallel, empty):
    single = Model()
    model = copy.deepcopy(single)
    if parallel:
        parallelize_experts(model, world_mesh())
    check_training(DistributedDataParallel(model), single, token_counts(empty))


@on_two
def test_tied_experts_stay_tied(ranks):
    single = Model()
    single.blocks[1].experts.down_proj = single.blocks[0].experts.down_proj
    model = parallelize_experts(copy.deepcopy(single), world_mesh())
    check_training(DistributedDataParallel(model), single, token_counts())


@on_two
def test_whole_weights_assigned_to_parallel_experts_are_refused(ranks):
    model = parallelize_experts(Model(), world_mesh())
    model.load_state_dict(Model().state_dict(), assign=True)
    with pytest.raises(ValueError, match="must hold this rank's 4 experts, got 8"):
        model(torch.randn(4, HIDDEN, dtype=torch.float64))


@on_two
def test_replicate_has_to_ignore_the_experts(ranks):
    single = Model()
    right, wrong = (parallelize_experts(copy.deepcopy(single), world_mesh()) for _ in range(2))
    check_training(replicate(right, [b.experts for b in right.blocks]), single, token_counts())
    with pytest.raises(ValueError, match="ignored_modules"):
        replicate(wrong)(torch.randn(4, HIDDEN, dtype=torch.float64))


@on_two
def test_a_sharded_blocks_output_may_be_changed_in_place(ranks):
    single, x = Model().blocks[0], torch.randn(2, 3, HIDDEN, dtype=torch.float64)
    model = fully_shard(copy.deepcopy(single), mesh=world_mesh(), reshard_after_forward=True)
    for block in model, single:
        block(x).output.add_(x).square().mean().backward()
    assert_same(gradients(model), gradients(single))


@on_four
def test_ddp_does_not_skip_experts_that_have_replicas(ranks):
    model = parallelize_experts(Model(), grid_mesh(2)["ep"])
    with pytest.raises(RuntimeError, match="DTensor"):
        DistributedDataParallel(model)


@pytest.mark.parametrize(("checkpointed", "empty"), [(False, None), (True, 1)])
@pytest.mark.parametrize(("ranks", "ep"), LAYOUTS)
def test_fsdp(ranks, ep, checkpointed, empty):
    single = Model(checkpointed)
    check_training(shard(copy.deepcopy(single), ep), single, token_counts(empty))


@on_four
def test_fsdp_on_the_experts_second_dimension(ranks):
    single = Model()
    check_training(shard(copy.deepcopy(single), 2, lambda _: Shard(1)), single, token_counts())


@pytest.mark.parametrize(("ranks", "ep"), [(2, None), (4, 2)])
def test_fsdp_mixed_precision(ranks, ep):
    master = Model(checkpointed=True, dtype=torch.float32)
    for block in master.blocks:  # with every expert chosen, no rounding can change the choice
        block.router.top_k = EXPERTS
    model = shard(copy.deepcopy(master), ep, dtype=torch.bfloat16)
    y, expected = backward_both(model, master, token_counts(), torch.float32)
    assert y.dtype == torch.bfloat16
    assert_rows_within(y, expected, 0.02)
    for name, gradient in gradients(model).items():
        assert gradient.dtype == torch.float32
        assert_rows_within(whole(gradient)[None], gradients(master)[name][None], 0.05, name)


@pytest.mark.parametrize(("ranks", "ep"), [(2, None), (4, 2), (4, 4)])
def test_meta_device_initialisation(ranks, ep):
    with torch.device("meta"):
        model = shard(Model(), ep)
    model.to_empty(device="cpu")
    for module in (model.embed, *model.blocks):
        module.reset_parameters()
    state = {name: whole(tensor) for name, tensor in model.state_dict().items()}
    for name, fan_in in (("router.weight", HIDDEN), ("experts.down_proj", INNER)):
        values = torch.cat([state[f"blocks.{block}.{name}"] for block in range(2)])
        assert values.unique().numel() == values.numel()
        assert 0.9 < values.abs().max() * fan_in**0.5 <= 1
    single = Model()
    single.load_state_dict(state)
    check_training(model, single, token_counts())


@on_four
def test_replicas_start_equal_and_shards_differ(ranks):
    layer = fully_shard(MoEExperts(EXPERTS, HIDDEN, INNER, device="meta"), mesh=grid_mesh(2))
    layer.to_empty(device="cpu").reset_parameters()
    shards = [None] * ranks
    dist.all_gather_object(shards, layer.down_proj.to_local().tolist())
    assert shards[0] == shards[2] != shards[1] == shards[3]


@pytest.mark.parametrize("wrapper", ["ddp", "fsdp", "fsdp in bf16"])
@on_two
def test_grouped_linear_with_an_idle_group_and_an_idle_rank(ranks, wrapper):
    single = GroupedLinear(3, HIDDEN, INNER)
    if wrapper == "ddp":
        layer = copy.deepcopy(single)
        model = DistributedDataParallel(layer)
    else:
        policy = BF16 if "bf16" in wrapper else MixedPrecisionPolicy()
        layer = GroupedLinear(3, HIDDEN, INNER, device="meta")
        model = fully_shard(layer, mesh=world_mesh(), mp_policy=policy).to_empty(device="cpu")
        layer.reset_parameters()
        single.load_state_dict({name: whole(p) for name, p in layer.state_dict().items()})
    for step in range(3):  # DDP notices an unused parameter in the step after
        x, sizes = torch.randint(-3, 4, (7, HIDDEN)).float(), [3, 0, 4]
        busy = dist.get_rank() == step % ranks
        # FSDP2 of torch 2.11 does not cast the inputs of a recomputation.
        rows = x.bfloat16() if "bf16" in wrapper else x
        arguments = (rows, sizes) if busy else (rows[:0], [0, 0, 0])
        (checkpoint(model, *arguments, use_reentrant=False).sum() * ranks).backward()
        single(x, sizes).sum().backward()
        assert_same(gradients(layer), gradients(single))


@pytest.mark.parametrize("norm_type", [2, torch.inf])
@pytest.mark.parametrize("wrapper", ["ddp", "fsdp"])
@on_four
def test_clipping_takes_the_norm_of_the_whole_model(ranks, wrapper, norm_type):
    single = Model()
    inner = copy.deepcopy(single)
    if wrapper == "ddp":
        model = DistributedDataParallel(parallelize_experts(inner, world_mesh()))
    else:
        model = shard(inner, ep=2)
    assert clip_grad_norm_(model.parameters(), 1.0) == 0
    backward_both(model, single, token_counts())
    for scaled in (inner, single):  # so that one rank's experts hold the largest element
        scaled.blocks[0].experts.down_proj.grad.mul_(100)
    expected = torch.nn.utils.clip_grad_norm_(single.parameters(), 0.1, norm_type)
    assert expected > 0.1
    torch.testing.assert_close(clip_grad_norm_(model.parameters(), 0.1, norm_type), expected)
    assert_same(gradients(inner), gradients(single))
