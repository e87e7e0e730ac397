"""Tensors of over 2³¹ elements. Each test holds under 10 GB, and they run one at a time."""

import pytest
import torch

import moe_gemm
from moe_gemm import ops
from tests.support import checks, inputs, machine, oracles

pytestmark = [pytest.mark.gpu, pytest.mark.xdist_group("huge")]

BACKENDS = [name for name in machine.backends() if name != "reference"]
DTYPE = torch.bfloat16


def zeros_ending_in(last, length):
    tensor = last.new_zeros(length, *last.shape[1:])
    tensor[-len(last) :] = last
    assert tensor[: -len(last)].numel() >= 2**31
    return tensor


def test_the_last_group_of_a_huge_weight(backend):
    groups, width = 2049, 1024
    tensors, dy = inputs.linear_inputs([9], width, width, DTYPE, bias=False)
    x, last = tensors.values()
    weight, sizes = zeros_ending_in(last, groups), inputs.counts([0] * (groups - 1) + [9])
    checks.assert_equal(
        ops.fprop(x, weight, sizes, backend=backend), x.double() @ last[0].double().T
    )
    checks.assert_equal(
        ops.dgrad(dy, weight, sizes, backend=backend), dy.double() @ last[0].double()
    )
    weight[0] = torch.nan
    ops.wgrad(dy, x, sizes, out=weight, backend=backend)
    checks.assert_equal(weight[-1], dy.double().T @ x.double())
    assert not weight[0].any()


def test_the_last_rows_of_a_huge_activation(backend):
    rows, n, k = 2**19 + 200, 64, 4096
    tensors, last_dy = inputs.linear_inputs([100, 100], n, k, DTYPE, bias=False)
    last, weight = tensors.values()
    x, sizes = zeros_ending_in(last, rows), inputs.counts([rows - 100, 100])
    dy = torch.nn.functional.pad(last_dy, (0, 0, rows - 200, 0))
    last, last_dy, wide = last.double(), last_dy.double(), weight.double()
    y = ops.fprop(x, weight, sizes, backend=backend)
    checks.assert_equal(y[-200:], oracles.grouped_linear(last, wide, [100, 100]))
    gradient = ops.wgrad(dy, x, sizes, backend=backend)
    checks.assert_equal(gradient, oracles.wgrad(last_dy, last, [100, 100]))
    ops.dgrad(dy, weight, sizes, out=x, backend=backend)
    checks.assert_equal(x[-200:], oracles.grouped_linear(last_dy, wide.mT, [100, 100]))
    assert not x[:200].any()


def test_tokens_gathered_from_beyond_the_limit(backend):
    """Rows far apart reach the same addresses as many rows would, with small temporaries."""
    index = inputs.top_k_index(130, 4, 2)
    tensors, dy = inputs.expert_inputs(index, 4, 64, 64, DTYPE)
    wide = dy.new_empty(130, 2**24)
    tensors["x"], dy = wide[:, :64].copy_(tensors["x"]), wide[:, 64:128].copy_(dy)
    checks.check_accurate(
        lambda **named: moe_gemm.moe_experts(top_k_index=index, backend=backend, **named),
        lambda **named: oracles.moe_experts(top_k_index=index, **named),
        tensors,
        dy,
    )


def test_the_last_token_of_a_huge_layer(backend):
    tokens, hidden = 2**16 + 64, 4096  # times 8 slots, the down projection's result passes 2³¹
    index = torch.arange(8, device=machine.DEVICE).expand(tokens, 8)
    tensors, _ = inputs.expert_inputs(index[:64], 8, hidden, 64, DTYPE)
    exact, own = (
        oracles.moe_experts(top_k_index=index[:64], **{n: t.to(dtype) for n, t in tensors.items()})
        for dtype in (torch.float64, DTYPE)
    )
    for name in ("x", "top_k_weights"):
        tensors[name] = torch.nn.functional.pad(tensors[name], (0, 0, tokens - 64, 0))
    y = moe_gemm.moe_experts(top_k_index=index, backend=backend, **tensors)
    checks.assert_accurate(y[-64:], exact, own)
    assert not y[:-64].any()
