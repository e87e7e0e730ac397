import copy

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, prune

from moe_gemm import GroupedLinear

SIZES = [5, 0, 11]


def make_linears(count=3, bias=True, **factory):
    return nn.ModuleList(nn.Linear(64, 32, bias, **factory) for _ in range(count))


def loop(linears, x):
    return torch.cat([layer(rows) for layer, rows in zip(linears, x.split(SIZES), strict=True)])


@pytest.mark.parametrize("bias", [True, False])
def test_equals_the_linears_it_was_made_from(bias, device):
    linears = make_linears(bias=bias, device=device)
    layer = GroupedLinear.from_linears(linears)
    x = torch.randn(16, 64, device=device, requires_grad=True)
    y, expected = layer(x, SIZES), loop(linears, x)
    torch.testing.assert_close(y, expected)
    torch.testing.assert_close(layer(x, offsets=torch.tensor([5, 5, 16], device=device)), expected)
    dy = torch.randn_like(y)
    y.backward(dy)
    dx, x.grad = x.grad, None
    expected.backward(dy)
    torch.testing.assert_close(dx, x.grad)
    for name, parameter in layer.named_parameters():
        stacked = torch.stack([getattr(linear, name).grad for linear in linears])
        torch.testing.assert_close(parameter.grad, stacked)


def test_autocast_gives_the_dtypes_of_nn_linear(device):
    linears = make_linears(device=device)
    layer, x = GroupedLinear.from_linears(linears), torch.randn(16, 64, device=device)
    with torch.autocast(device.type, torch.bfloat16):
        y, expected = layer(x, SIZES), loop(linears, x)
    torch.testing.assert_close(y, expected, rtol=0.02, atol=0.01)
    y.sum().backward()
    assert layer.weight.grad.dtype == layer.bias.grad.dtype == torch.float32


def test_each_group_is_initialised_as_nn_linear_is():
    layer = GroupedLinear(4, 100, 400)
    for group in (*layer.weight, *layer.bias):
        assert 0.095 < group.abs().max() <= 0.1
    torch.testing.assert_close(
        layer.weight.std(), nn.Linear(100, 400).weight.std(), rtol=0.02, atol=0
    )
    assert not torch.equal(layer.weight[0], layer.weight[1])


def test_meta_device():
    with torch.device("meta"):
        layer = GroupedLinear(3, 64, 32)
        assert layer(torch.empty(16, 64), SIZES).shape == (16, 32)
    layer.to_empty(device="cpu")
    torch.manual_seed(1)
    layer.reset_parameters()
    torch.manual_seed(1)
    torch.testing.assert_close(layer.state_dict(), GroupedLinear(3, 64, 32).state_dict())


def test_conversions_copy_and_keep_everything():
    linears = make_linears(dtype=torch.float64).eval()
    for linear in linears:
        linear.weight.requires_grad_(False)
    random_state = torch.get_rng_state()
    layer = GroupedLinear.from_linears(iter(linears), num_sms=8)
    back = layer.to_linears()
    assert torch.equal(torch.get_rng_state(), random_state)
    assert layer.num_sms == 8 and not layer.training and not back.training
    assert [p.requires_grad for p in back.parameters()] == [False, True] * 3
    nn.init.zeros_(layer.weight)
    assert linears[0].weight.any()
    torch.testing.assert_close(back.state_dict(), linears.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("other", "error", "message"),
    [
        (nn.Linear(64, 16), ValueError, r"linears\[3\].*\[32, 64\].*got.*\[16, 64\]"),
        (nn.Linear(64, 32, bias=False), ValueError, "got .* no bias"),
        (nn.Linear(64, 32).double(), ValueError, "got .*float64"),
        (nn.Linear(64, 32).requires_grad_(False), ValueError, "got a frozen"),
        (nn.ReLU(), TypeError, r"linears\[3\] must be an nn.Linear, got ReLU"),
    ],
)
def test_unlike_linears_are_refused(other, error, message):
    with pytest.raises(error, match=message):
        GroupedLinear.from_linears([*make_linears(), other])


def test_bad_sizes_are_refused():
    with pytest.raises(ValueError, match="linears must hold at least one"):
        GroupedLinear.from_linears([])
    for groups in (0, 10**9):
        with pytest.raises(ValueError, match=f"num_groups must be from 1 to .*got {groups}"):
            GroupedLinear(groups, 4, 4)
    with pytest.raises(TypeError, match="in_features must be an integer, got 4.0"):
        GroupedLinear(2, 4.0, 4)


@pytest.mark.parametrize("assign", [False, True])
def test_loads_the_state_dict_of_a_module_list(assign):
    linears = make_linears(12)  # "10" sorts before "2"
    state = nn.ModuleDict({"experts": linears}).state_dict()
    keys = list(state)
    model = nn.ModuleDict({"experts": GroupedLinear(12, 64, 32, device="meta" if assign else None)})
    model.load_state_dict(state, assign=assign)
    assert list(state) == keys
    torch.testing.assert_close(model["experts"].to_linears().state_dict(), linears.state_dict())


@pytest.mark.parametrize(
    ("linears", "message"),
    [
        (make_linears(2), "weight needs 3 linear layers, got 2"),
        (make_linears(4), "weight needs 3 linear layers, got 4"),
        (nn.ModuleList([*make_linears(2), nn.Linear(64, 1)]), r"2.weight must have shape \[32, 64"),
    ],
)
def test_state_dict_that_does_not_fit_changes_nothing(linears, message):
    layer = GroupedLinear(3, 64, 32)
    before = copy.deepcopy(layer.state_dict())
    with pytest.raises(RuntimeError, match=message):
        layer.load_state_dict(linears.state_dict(), strict=False)
    torch.testing.assert_close(layer.state_dict(), before)


def test_unwanted_bias_is_reported():
    with pytest.raises(RuntimeError, match="Unexpected.*0.bias"):
        GroupedLinear(3, 64, 32, bias=False).load_state_dict(make_linears().state_dict())


def test_layers_that_compute_something_else_are_not_copied():
    class Doubled(nn.Linear):
        def forward(self, x):
            return 2 * super().forward(x)

    for layer in Doubled(4, 4), prune.l1_unstructured(nn.Linear(4, 4), "weight", 0.5):
        with pytest.raises(TypeError, match=r"\[1\] must compute what nn.Linear does"):
            GroupedLinear.from_linears([nn.Linear(4, 4), layer])


@torch.no_grad()
def test_a_parametrized_weight_stays_trainable():
    layer = parametrizations.weight_norm(nn.Linear(4, 4))
    weight = GroupedLinear.from_linears([layer]).weight
    assert weight.requires_grad and torch.equal(weight[0], layer.weight)
