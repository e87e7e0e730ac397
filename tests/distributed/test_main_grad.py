"""Weight gradients that go straight into an fp32 main_grad, on every back end."""

from functools import partial

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from moe_gemm import grouped_linear, moe_experts
from tests.conformance import cases
from tests.support import checks, inputs, oracles


def with_main_grad(tensor):
    """A parameter with what Megatron-Core's DDP gives it: a buffer, a flag and a hook."""
    parameter = nn.Parameter(tensor)
    parameter.main_grad = torch.zeros_like(tensor, dtype=torch.float32)
    parameter.grad_added_to_main_grad = False

    def hook(parameter):
        if not parameter.grad_added_to_main_grad or getattr(parameter, "zero_out_wgrad", False):
            parameter.main_grad.add_(parameter.grad)
        parameter.grad = None

    parameter.register_post_accumulate_grad_hook(hook)
    return parameter


def test_micro_batches_add_up_in_fp32(backend, half, dirty):
    weight = with_main_grad(inputs.integers(3, 64, 64, dtype=half))
    weight.zero_out_wgrad = True
    expected = weight.main_grad.fill_(2**20).double()  # 16 bits would lose what is added to this
    for sizes in ([70, 0, 9], [0, 0, 0], [3, 0, 130]):
        tensors, dy = inputs.linear_inputs(sizes, 64, 64, half, bias=False)
        weight.grad_added_to_main_grad = False
        grouped_linear(tensors["x"], weight, sizes, backend=backend).backward(dy)
        expected += oracles.wgrad(dy.double(), tensors["x"].double(), sizes)
        assert weight.grad_added_to_main_grad and weight.grad is None
    checks.assert_equal(weight.main_grad, expected)


def test_the_expert_layer_adds_each_gradient_once(backend, half):
    ids = inputs.top_k_index(40, 4, 2)
    tensors, dy = inputs.expert_inputs(ids, 4, 64, 64, half, bias=True)
    exact = checks.evaluate(
        lambda **t: oracles.moe_experts(top_k_index=ids, **t), tensors, dy, dtype=torch.float64
    )
    names = ("gate_up_proj", "down_proj", "gate_up_bias", "down_bias")
    parameters = {name: with_main_grad(tensors[name]) for name in names}
    for _ in range(2):
        moe_experts(top_k_index=ids, backend=backend, **tensors | parameters).backward(dy)
    for name, parameter in parameters.items():
        assert parameter.grad_added_to_main_grad == name.endswith("proj")
        bound = 2 * torch.finfo(half).eps
        checks.assert_rows_within(parameter.main_grad, 2 * exact[f"{name}.grad"], bound, name)


@pytest.mark.parametrize("entry", ["stacked", "moe_experts"])
@pytest.mark.parametrize("input_pass", [torch.autograd.grad, torch.autograd.backward])
@pytest.mark.parametrize("checkpointed", [False, True])
def test_a_split_backward_adds_once(entry, input_pass, checkpointed):
    case = cases.build(entry, torch.bfloat16, [9, 5], tail=0)
    whole, split = ({n: with_main_grad(case.tensors[n]) for n in case.weights} for _ in range(2))
    forward = case.forward
    if checkpointed:
        forward = partial(checkpoint, forward, use_reentrant=False)
    for _ in range(5):  # the last calls are replayed
        x = case.leaves()["x"]
        forward(x=x, **whole).backward(case.dy)
        loss = (forward(x=x, **split) * case.dy).sum()
        input_pass(loss, inputs=[x], retain_graph=True)
        assert not any(weight.grad_added_to_main_grad for weight in split.values())
        loss.backward(inputs=list(split.values()))
        for name, weight in split.items():
            assert torch.equal(weight.main_grad, whole[name].main_grad)
            weight.grad_added_to_main_grad = False


def test_a_view_of_the_weight_is_left_to_the_hook():
    sizes = [5, 0, 9]
    tensors, dy = inputs.linear_inputs(sizes, 64, 64, torch.bfloat16, bias=False)
    weight = with_main_grad(tensors["weight"])
    grouped_linear(tensors["x"], weight.mT, sizes).backward(dy)
    checks.assert_equal(weight.main_grad, oracles.wgrad(tensors["x"].double(), dy.double(), sizes))


@pytest.mark.parametrize("zero_out", [False, True])
@pytest.mark.parametrize(
    "other_use",
    [
        lambda x, w: w.sum(),
        lambda x, w: grouped_linear(x, w.mT, [5, 9]).sum(),
        lambda x, w: grouped_linear(x, w, [9, 5]).sum() + w.square().sum(),
    ],
    ids=["regulariser", "tied view", "twice"],
)
def test_a_weights_other_uses_are_added_once(other_use, zero_out):
    x, values = (
        inputs.integers(14, 8, dtype=torch.float32),
        inputs.integers(2, 8, 8, dtype=torch.float32),
    )
    plain, weight = nn.Parameter(values), with_main_grad(values)
    weight.zero_out_wgrad = zero_out
    for w in plain, weight, plain, weight:
        (grouped_linear(x, w, [5, 9]).sum() + other_use(x, w)).backward()
    assert torch.equal(weight.main_grad, plain.grad)


def test_a_weight_with_no_other_use_is_not_read_again():
    weight = with_main_grad(inputs.integers(2, 8, 8, dtype=torch.float32))
    y = grouped_linear(inputs.integers(14, 8, dtype=torch.float32), weight, [5, 9])
    with torch.profiler.profile(
        activities=[torch.profiler.ProfilerActivity.CPU], record_shapes=True
    ) as profile:
        y.backward(torch.ones_like(y))
    passes = [e for e in profile.events() if e.name in ("aten::add_", "aten::copy_", "aten::zero_")]
    assert not [e for e in passes if e.input_shapes[0] == [2, 8, 8]]
