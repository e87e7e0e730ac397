"""Gradients whose values are not in their memory never reach a kernel."""

import pytest
import torch

import moe_gemm
from moe_gemm.operators.replay import PLAIN_CALLS
from tests.support import machine
from tests.support.spies import intercepted

DEVICE = machine.DEVICE
DTYPE = torch.bfloat16 if machine.ON_GPU else torch.float32


def rand(*shape):
    return torch.randn(shape, device=DEVICE, dtype=DTYPE, requires_grad=True)


def ids():
    return torch.randint(3, (16, 2), device=DEVICE)


def weight_gradient(x):
    weight = rand(3, 64, 64)
    y = moe_gemm.grouped_linear(x, weight, [5, 0, 11])
    return torch.autograd.grad(y, weight, torch.ones_like(y), create_graph=True)[0]


CALLS = {
    "product": lambda x: moe_gemm.grouped_linear(x, rand(3, 64, 64), [5, 0, 11]),
    "wgrad": weight_gradient,
    "list": lambda x: moe_gemm.grouped_linear_list(x.chunk(2), rand(2, 64, 64).unbind(), cat=True),
    "layer": lambda x: moe_gemm.moe_experts(
        x, rand(3, 128, 64), rand(3, 64, 64), ids(), rand(16, 2)
    ),
    "dispatch": lambda x: moe_gemm.route(ids(), 3).dispatch(x),
    "combine": lambda x: moe_gemm.route(ids()[:8], 3).combine(x, rand(8, 2)),
}


def refuse_implicit(launch, problem):
    for field in problem:
        if isinstance(field, torch.Tensor) and field.numel():
            assert field.data_ptr()
            assert not field.is_neg()
    launch(problem)


@pytest.mark.parametrize("name", CALLS)
def test_implicit_gradients_are_written_out(name):
    with intercepted(refuse_implicit):
        x = rand(16, 64)
        y = CALLS[name](x)
        dy = torch.randn_like(y)
        for _ in range(PLAIN_CALLS + 1):  # so that the backward is replayed
            (expected,) = torch.autograd.grad(y, x, -dy, retain_graph=True)
        (negated,) = torch.autograd.grad(y, x, torch._neg_view(dy), retain_graph=True)
        (sparse,) = torch.autograd.grad(y, x, (-dy).to_sparse(), retain_graph=True)
        (zero,) = torch.autograd.grad(y.sgn().sum(), x)  # sgn is the derivative of an L1 loss
    assert torch.equal(negated, expected)
    assert torch.equal(sparse, expected)
    assert not zero.any()


def test_a_lazily_negated_input_is_refused_even_after_its_plain_twin(device):
    z = torch.randn(4, 8, dtype=torch.complex64, device=device)
    weight = torch.randn(1, 8, 8, device=device)
    sizes = torch.tensor([4], device=device)
    for _ in range(4):
        moe_gemm.grouped_linear(z.imag, weight, sizes)
    with pytest.raises(ValueError, match="resolve_neg"):
        moe_gemm.grouped_linear(z.conj().imag, weight, sizes)


@pytest.mark.parametrize("name", ["xs", "weights"])
def test_a_lazily_negated_member_of_a_list_is_refused(device, name):
    z = torch.randn(8, 8, dtype=torch.complex64, device=device)
    lists = {"xs": [z.imag] * 2, "weights": [z.imag] * 2, name: [z.imag, z.conj().imag]}
    with pytest.raises(ValueError, match=rf"{name}\[1\].resolve_neg"):
        moe_gemm.grouped_linear_list(**lists)
