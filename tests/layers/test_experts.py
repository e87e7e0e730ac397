import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from moe_gemm import Activation, GroupedLinear, MoE, MoEExperts

EXPERTS, HIDDEN, INNER, TOKENS = 3, 8, 6, 10


def make_linears(in_features, out_features, bias, count=EXPERTS):
    return [nn.Linear(in_features, out_features, bias, dtype=torch.float64) for _ in range(count)]


def mish_gate(h):
    return F.mish(h[:, :INNER]) * h[:, INNER:]


@pytest.mark.parametrize(("up_bias", "down_bias"), [(False, False), (True, True), (False, True)])
@pytest.mark.parametrize(
    ("activation", "function", "gated"),
    [
        ("swiglu", F.silu, True),
        (Activation("gelu", interleaved=True), F.gelu, True),
        (mish_gate, F.mish, True),
        ("relu", F.relu, False),
        (nn.Tanh(), torch.tanh, False),
    ],
)
def test_equals_the_linears_it_was_made_from(activation, function, gated, up_bias, down_bias):
    gates = make_linears(HIDDEN, INNER, up_bias) if gated else None
    ups, downs = make_linears(HIDDEN, INNER, up_bias), make_linears(INNER, HIDDEN, down_bias)
    layer = MoEExperts.from_linears(gates, ups, downs, activation)
    x = torch.randn(TOKENS, HIDDEN, dtype=torch.float64)
    weights, index = torch.rand(TOKENS, EXPERTS, dtype=torch.float64).topk(2)

    def expert(e, row):
        return downs[e](function(gates[e](row)) * ups[e](row) if gated else function(ups[e](row)))

    expected = [
        sum(weights[t, j] * expert(index[t, j], x[t]) for j in (0, 1)) for t in range(TOKENS)
    ]
    y = layer(x, index, weights)
    torch.testing.assert_close(y, torch.stack(expected))
    y.sum().backward()
    assert all(parameter.grad.any() for parameter in layer.parameters())


@pytest.mark.parametrize(
    ("options", "rows"),
    [
        ({}, 2 * INNER),
        ({"activation": "relu2"}, INNER),
        ({"activation": mish_gate}, 2 * INNER),
        ({"activation": torch.tanh, "gated": False}, INNER),
    ],
)
def test_shapes(options, rows):
    layer = MoEExperts(EXPERTS, HIDDEN, INNER, bias=True, **options)
    assert {name: tuple(p.shape) for name, p in layer.named_parameters()} == {
        "gate_up_proj": (EXPERTS, rows, HIDDEN),
        "down_proj": (EXPERTS, HIDDEN, INNER),
        "gate_up_bias": (EXPERTS, rows),
        "down_bias": (EXPERTS, HIDDEN),
    }


def test_each_projection_is_initialised_by_its_own_fan_in():
    layer = MoEExperts(4, 400, 100, bias=True, device="meta").to_empty(device="cpu")
    layer.reset_parameters()
    for name, parameter in layer.named_parameters():
        bound = 0.1 if name.startswith("down") else 0.05
        assert 0.95 * bound < parameter.abs().max() <= bound


def test_mismatched_experts_are_refused():
    ups, downs = make_linears(HIDDEN, INNER, False), make_linears(INNER, HIDDEN, False)
    for arguments, message in [
        ((ups, ups, downs[:2]), "downs must hold 3 layers, as ups does, got 2"),
        ((ups, ups, ups), r"downs must have .*\[8, 6\].*got .*\[6, 8\]"),
        ((downs, ups, downs), r"gates\[0\] must be like ups\[0\]"),
        ((None, ups, downs), "activation must be ungated.*got 'swiglu'"),
        ((ups, ups, downs, "relu"), "activation must be gated.*got 'relu'"),
        ((ups, ups, downs, "swiglue"), "activation.*swiglue"),
    ]:
        with pytest.raises(ValueError, match=message):
            MoEExperts.from_linears(*arguments)


LAYERS = {
    "GroupedLinear": lambda **options: (GroupedLinear(2, 64, 64, **options), [[9, 7]]),
    "MoE": lambda **options: (MoE(64, 64, 4, 2, **options), []),
}


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize("option", [{"backend": "nowhere"}, {"num_sms": -1}, {"precision": "fp3"}])
def test_bad_option_is_refused_by_name(name, option):
    with pytest.raises(ValueError, match=next(iter(option))):
        layer, arguments = LAYERS[name](**option)
        layer(torch.randn(16, 64), *arguments)


@pytest.mark.parametrize("name", LAYERS)
def test_fp8_precision_is_used_and_keeps_the_weights(name):
    layer, arguments = LAYERS[name](dtype=torch.bfloat16)
    low, _ = LAYERS[name](dtype=torch.bfloat16, precision="fp8", fast_accum=True)
    low.load_state_dict(layer.state_dict())
    x = torch.randn(16, 64, dtype=torch.bfloat16)
    y, expected = (module(x, *arguments) for module in (copy.deepcopy(low), layer))
    if name == "MoE":
        y, expected = y.output, expected.output
    assert 0.01 < (y - expected).norm() / expected.norm() < 0.1
    assert "precision='fp8', fast_accum=True" in repr(low)
