"""Under torch's transforms and compiler, a derivative is right or refused, and never just zero."""

import pytest
import torch
from torch.autograd import forward_ad

import moe_gemm
from tests.support import machine

pytestmark = pytest.mark.filterwarnings("ignore:There is a performance drop", "ignore:Dynamo does")


def rand(*shape):
    return torch.randn(shape, device=machine.DEVICE)


@pytest.fixture(params=["product", "list", "layer", "dispatch", "combine"])
def call(request):
    """A function of an `[8,16]` tensor, whose other operands are frozen."""
    torch.compiler.reset()
    up, down, weights = rand(2, 32, 16), rand(2, 16, 16), rand(8, 1)
    ids = torch.randint(2, (8, 1), device=machine.DEVICE)
    routing = moe_gemm.route(ids, 2)
    return {
        "product": lambda x: moe_gemm.grouped_linear(x, down, routing.group_sizes),
        "list": lambda x: moe_gemm.grouped_linear_list(x.chunk(2), down.unbind(), cat=True),
        "layer": lambda x: moe_gemm.moe_experts(x, up, down, ids, weights),
        "dispatch": routing.dispatch,
        "combine": lambda x: routing.combine(x, weights),
    }[request.param]


def with_dual(f, x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(f(forward_ad.make_dual(x, x))).tangent


TRANSFORMS = {
    "jvp": lambda f, x: torch.func.jvp(f, (x,), (x,))[1],
    "dual": with_dual,
    "grad": lambda f, x: torch.func.grad(lambda x: f(x).sum())(x.detach()),
    "vmap": lambda f, x: torch.vmap(f)(x[None]),
    "functionalize": lambda f, x: torch.func.functionalize(f)(x),
}


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("name", TRANSFORMS)
def test_derivatives_that_would_be_lost_are_refused(call, name, compiled):
    def transformed(x):
        return TRANSFORMS[name](call, x)

    run = torch.compile(transformed, backend="eager") if compiled else transformed
    with pytest.raises(NotImplementedError, match="moe_gemm has no"):
        run(rand(8, 16).requires_grad_())


def test_a_tangent_of_the_gradient_is_refused(call):
    x = rand(8, 16).requires_grad_()
    y = call(x)
    with pytest.raises(NotImplementedError, match="forward-mode"):
        with_dual(lambda dy: torch.autograd.grad(y, x, dy)[0], rand(8, 16))


def test_calls_that_need_no_derivative_run(call):
    x = rand(8, 16)
    expected = call(x)
    with forward_ad.dual_level():
        assert torch.equal(call(x), expected)
    assert torch.equal(torch.func.functionalize(call)(x), expected)


def test_the_bare_products_have_no_gradient_under_vmap_either():
    x, weight = rand(2, 8, 16).requires_grad_(), rand(1, 16, 16)
    assert not torch.vmap(lambda x: moe_gemm.ops.fprop(x, weight, [8]))(x).requires_grad


def test_an_eager_call_is_differentiated_inside_a_compiled_function(call):
    def penalty(y, x):
        return torch.autograd.grad(y, x, y, create_graph=True)

    x = rand(8, 16).requires_grad_()
    first, second = (
        torch.autograd.grad(differentiate(call(x), x)[0].square().sum(), x)
        for differentiate in (penalty, torch.compile(penalty, backend="eager"))
    )
    torch.testing.assert_close(first, second)


def test_one_tensor_as_rows_and_weights_of_a_compiled_sum():
    routing = moe_gemm.route(torch.zeros(4, 1, dtype=torch.int64, device=machine.DEVICE), 1)
    y = rand(4, 1).requires_grad_()
    torch.compile(lambda y: routing.combine(y, y), fullgraph=True, backend="aot_eager")(
        y
    ).sum().backward()
    torch.testing.assert_close(y.grad, 2 * y.detach())
