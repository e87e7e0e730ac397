"""The manual's samples on real ranks, and callers from torchtitan, Megatron and transformers."""

import contextlib
import copy
import re
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.distributed.tensor import Shard, distribute_tensor

from moe_gemm import GroupedLinear, MoEExperts, add_lora, parallelize_experts, quantize_experts
from tests.distributed.common import (
    EXPERTS,
    HIDDEN,
    INNER,
    TOP_K,
    assert_same,
    gradients,
    mine,
    on_four,
    on_two,
    token_counts,
    whole,
    world_mesh,
)
from tests.support import inputs, oracles

MANUAL = Path(__file__).parents[2] / "docs" / "distributed.md"


@on_four
def test_the_manuals_samples(ranks, tmp_path):
    names = {}
    with contextlib.chdir(tmp_path):
        for sample in re.findall(r"^```py(?:thon)?\n(.*?)^```", MANUAL.read_text(), re.M | re.S):
            exec(sample, names)

    model, plain, block = names["model"], names["plain"], names["block"]
    assert_same(model.state_dict(), plain.state_dict())
    assert whole(block.experts.down_proj.grad).any()

    weights = [names[name].to_local().detach().requires_grad_() for name in ("gate_up", "down")]
    expected = oracles.grouped_mlp(names["rows"], *weights, names["tokens_per_expert"].tolist())
    expected.sum().backward()
    torch.testing.assert_close(names["out"], expected, rtol=1e-4, atol=1e-2)
    torch.testing.assert_close(names["down"].grad.to_local(), weights[1].grad, rtol=1e-4, atol=1e-2)

    assert names["fc1"].weight.main_grad.flatten(1).unique(dim=1).T.tolist() == [[6, 3, 13, 10]]


@on_two
def test_grouped_linear_computes_on_its_shard(ranks):
    single = GroupedLinear(4, HIDDEN, INNER, dtype=torch.float64)
    layer = copy.deepcopy(single)
    for name, parameter in single.named_parameters():
        setattr(layer, name, nn.Parameter(distribute_tensor(parameter, world_mesh(), [Shard(0)])))
    sizes, x = torch.tensor([3, 0, 2, 4]), torch.randn(9, HIDDEN, dtype=torch.float64)
    y, expected = layer(mine(x, [3, 6]), mine(sizes, 2)), single(x, sizes)
    torch.testing.assert_close(y, mine(expected, [3, 6]))
    y.square().sum().backward()
    expected.square().sum().backward()
    assert_same(gradients(layer), gradients(single))


@pytest.mark.parametrize("average", [False, True])
@on_two
def test_main_grad_under_expert_parallelism(ranks, average):
    single = MoEExperts(EXPERTS, HIDDEN, INNER)
    layer = parallelize_experts(copy.deepcopy(single), world_mesh(), average_gradients=average)
    for parameter in layer.parameters():
        parameter.main_grad = torch.ones(parameter.to_local().shape)
        parameter.grad_added_to_main_grad = False
    for counts in (token_counts(), token_counts(empty=0)):
        ids = inputs.top_k_index(sum(counts), EXPERTS, TOP_K)
        tensors = torch.randn(len(ids), HIDDEN), ids, torch.rand(ids.shape)
        layer(*(mine(tensor, counts) for tensor in tensors)).square().sum().backward()
        single(*tensors).square().sum().backward()
    for parameter, expected in zip(layer.parameters(), single.parameters(), strict=True):
        assert parameter.grad_added_to_main_grad and parameter.grad is not None
        added = mine(expected.grad, EXPERTS // ranks) / (ranks if average else 1)
        torch.testing.assert_close(parameter.main_grad, 1 + added)


@on_two
def test_quantized_experts_and_adapters_are_refused(ranks):
    quantized = quantize_experts(MoEExperts(EXPERTS, HIDDEN, INNER), "fp8", progress=False)
    with pytest.raises(ValueError, match="got quantized"):
        parallelize_experts(quantized, world_mesh())
    with pytest.raises(ValueError, match="got lora"):
        parallelize_experts(add_lora(MoEExperts(EXPERTS, HIDDEN, INNER), 2, 4), world_mesh())


@pytest.mark.parametrize("kind", ["qwen3_moe", "gpt_oss"])
@on_two
def test_transformers_experts(ranks, kind):
    from transformers import AutoConfig, AutoModel

    from moe_gemm.integrations.transformers import register

    register()
    config = AutoConfig.for_model(
        kind,
        vocab_size=32,
        num_hidden_layers=1,
        hidden_size=HIDDEN,
        head_dim=8,
        num_attention_heads=2,
        num_key_value_heads=2,
        intermediate_size=INNER,
        moe_intermediate_size=INNER,
        num_local_experts=EXPERTS,
        num_experts_per_tok=TOP_K,
        initializer_range=0.3,
    )
    single = AutoModel.from_config(config, experts_implementation="eager")
    model = copy.deepcopy(single)
    with pytest.raises(ValueError, match="experts_implementation"):
        parallelize_experts(model, world_mesh())
    model.set_experts_implementation("moe_gemm")
    ddp = nn.parallel.DistributedDataParallel(parallelize_experts(model, world_mesh()))

    text, dy = torch.randint(32, (ranks, 10)), torch.randn(ranks, 10, HIDDEN)
    y, expected = ddp(mine(text, 1)).last_hidden_state, single(text).last_hidden_state
    y.backward(mine(dy, 1))
    expected.backward(dy / ranks)
    torch.testing.assert_close(y, mine(expected, 1), rtol=1e-4, atol=1e-4)
    assert_same(gradients(model), gradients(single), rtol=1e-3, atol=1e-3)
