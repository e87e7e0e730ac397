import copy

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from moe_gemm import MoE, TopKRouter

HIDDEN, INNER, EXPERTS = 64, 128, 4


@pytest.fixture
def moe(device):
    return MoE(HIDDEN, INNER, EXPERTS, 2, device=device, dtype=torch.bfloat16)


def make_tokens(device, *shape):
    return torch.randn(*shape, HIDDEN, device=device, dtype=torch.bfloat16, requires_grad=True)


def step(call, module, x):
    """The three results, then the gradients of x and of the parameters."""
    module.zero_grad()
    x.grad = None
    y, loss, counts = call(x)
    (y.float().square().sum() + loss).backward()
    return [y, loss, counts, x.grad, *(parameter.grad for parameter in module.parameters())]


@pytest.mark.parametrize("normalize", [False, True])
@pytest.mark.parametrize("scoring", ["softmax", "sigmoid"])
def test_equals_its_definition(scoring, normalize):
    options = {"scoring": scoring, "normalize": normalize, "routing_scale": 2.5}
    moe = MoE(8, 6, 5, 2, dtype=torch.float64, **options)

    def definition(x):
        logits = x @ moe.router.weight.T
        scores = logits.softmax(-1) if scoring == "softmax" else logits.sigmoid()
        chosen = scores >= scores.topk(2).values[..., -1:]
        weights = scores * chosen
        weights = 2.5 * (weights / weights.sum(-1, keepdim=True) if normalize else weights)
        gate, up = torch.einsum("bth,gih->btgi", x, moe.experts.gate_up_proj).chunk(2, -1)
        a = nn.functional.silu(gate) * up
        y = torch.einsum("btg,btgi,ghi->bth", weights, a, moe.experts.down_proj)
        counts = chosen.sum((0, 1))
        shares = (scores / scores.sum(-1, keepdim=True)).mean((0, 1))
        return y, 5 * (counts.double() / counts.sum() * shares).sum(), counts

    x = torch.randn(3, 7, 8, dtype=torch.float64, requires_grad=True)
    torch.testing.assert_close(step(moe, moe, x), step(definition, moe, x))


def test_balance_loss_runs_from_one_to_the_number_of_experts():
    router = TopKRouter(4, 4, 1)
    router.weight.data = 50 * torch.eye(4)
    assert router(torch.eye(4)).balance_loss.item() == pytest.approx(1)
    assert router(torch.eye(4)[[0, 0, 0]]).balance_loss.item() == pytest.approx(4)


def test_top_1_router_learns_from_the_output():
    moe = MoE(8, 6, 4, 1)
    moe(torch.randn(9, 8)).output.sum().backward()
    assert moe.router.weight.grad.abs().max() > 1e-3


@pytest.mark.parametrize("sign", [-1, 1])
def test_saturated_sigmoid_scores_stay_ordered_and_finite(sign):
    router = TopKRouter(1, 4, 2, scoring="sigmoid")
    router.weight.data = torch.tensor([[-2.0], [1.0], [-1.0], [2.0]]) + sign * 300
    index, weights, loss, _ = router(torch.ones(1, 1))
    (weights[0, 0] + loss).backward()
    assert index.tolist() == [[3, 1]]
    assert weights.sum().item() == pytest.approx(1)
    assert router.weight.grad.isfinite().all()


def test_no_tokens_give_zero_gradients(moe, device):
    results = step(moe, moe, make_tokens(device, 2, 0))
    assert results[0].shape == (2, 0, HIDDEN)
    assert not any(result.any() for result in results)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(moe, device, reentrant):
    x = make_tokens(device, 2, 24)
    actual = step(lambda x: checkpoint(moe, x, use_reentrant=reentrant), moe, x)
    torch.testing.assert_close(actual, step(moe, moe, x), rtol=0, atol=0)


def test_copy_between_forward_and_backward(moe, device):
    x = make_tokens(device, 48)
    expected = moe(x)
    torch.testing.assert_close(copy.deepcopy(moe)(x), expected, rtol=0, atol=0)


@pytest.mark.parametrize("scoring", ["softmax", "sigmoid"])
def test_one_whole_graph_serves_any_token_count(scoring, device):
    torch.compiler.reset()
    moe = MoE(HIDDEN, INNER, EXPERTS, 2, device=device, dtype=torch.bfloat16, scoring=scoring)
    compiled = torch.compile(moe, fullgraph=True, dynamic=True, backend="aot_eager")
    for tokens, stance in ((24, "default"), (37, "fail_on_recompile")):
        x = make_tokens(device, 3, tokens)
        with torch.compiler.set_stance(stance):
            torch.testing.assert_close(step(compiled, moe, x), step(moe, moe, x))


def test_autocast_keeps_the_routing_in_fp32(device):
    moe = MoE(HIDDEN, INNER, EXPERTS, 2, device=device)
    x = torch.randn(48, HIDDEN, device=device)
    with torch.autocast(device.type, torch.bfloat16):
        y, loss, _ = moe(x)
        assert moe.router(x).top_k_weights.dtype == torch.float32
    assert (y.dtype, loss.dtype) == (torch.bfloat16, torch.float32)


def test_meta_device():
    moe = MoE(8, 6, 4, 2, bias=True, device="meta")
    assert moe(torch.empty(2, 5, 8, device="meta")).output.shape == (2, 5, 8)
    moe.to_empty(device="cpu")
    torch.manual_seed(1)
    moe.reset_parameters()
    torch.manual_seed(1)
    torch.testing.assert_close(moe.state_dict(), MoE(8, 6, 4, 2, bias=True).state_dict())


@pytest.mark.gpu
def test_no_host_sync(moe, device):
    x = make_tokens(device, 48)
    expected = step(moe, moe, x)
    torch.cuda.set_sync_debug_mode("error")
    try:
        actual = step(moe, moe, x)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def test_bad_arguments_are_refused():
    with pytest.raises(ValueError, match="top_k must be from 1 to 4, got 5"):
        MoE(8, 6, 4, 5)
    with pytest.raises(ValueError, match="scoring must be 'softmax' or 'sigmoid', got 'tanh'"):
        MoE(8, 6, 4, 2, scoring="tanh")
    with pytest.raises(ValueError, match=r"x must have shape \[..., 8\], got \[2, 4, 16\]"):
        MoE(8, 6, 4, 2)(torch.randn(2, 4, 16))


@pytest.mark.parametrize("shape", [(2, 32, 16), (16,)])
def test_the_router_counts_tokens_in_every_leading_dimension(shape):
    router, x = TopKRouter(16, 4, 2), torch.randn(shape)
    torch.testing.assert_close(router(x)[2:], router(x.view(-1, 16))[2:])
