"""A repeated call is replayed, and is no different for it."""

import gc
import weakref
from collections import OrderedDict
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import moe_gemm
from moe_gemm import arguments, ops
from moe_gemm.autograd import experts, products
from moe_gemm.kernels import dispatch
from moe_gemm.operators import replay
from moe_gemm.operators.recording import Recording
from tests.support import machine
from tests.support.memory import dirty_memory
from tests.support.spies import intercepted

DEVICE = machine.DEVICE
DTYPE = torch.bfloat16 if machine.ON_GPU else torch.float32
assert_same = partial(torch.testing.assert_close, rtol=0, atol=0)


@pytest.fixture(autouse=True)
def _empty_cache(monkeypatch):
    monkeypatch.setattr(dispatch, "cache", OrderedDict())


def rand(*shape, dtype=DTYPE):
    return torch.randn(shape, device=DEVICE).to(dtype).requires_grad_()


def sizes():
    return torch.randint(0, 6, (3,), device=DEVICE)


def layer_arguments():
    ids = torch.randint(-1, 3, (16, 2), device=DEVICE)
    return [rand(16, 64), rand(3, 128, 64), rand(3, 64, 64), ids, rand(16, 2)]


def product_arguments():
    return [rand(16, 64), rand(3, 64, 64), sizes()]


def with_biases(*args):
    return moe_gemm.moe_experts(*args[:5], gate_up_bias=args[5], down_bias=args[6])


def under_autocast(*args):
    with torch.autocast(DEVICE.type, torch.bfloat16):
        return moe_gemm.grouped_linear(*args)


def quantized(format):
    x, weight, counts = product_arguments()
    return [x, moe_gemm.quantize(weight.detach(), format), counts]


CALLS = {
    "layer": (moe_gemm.moe_experts, layer_arguments),
    "biases": (with_biases, lambda: [*layer_arguments(), rand(3, 128), rand(3, 64)]),
    "checkpoint": (partial(checkpoint, moe_gemm.moe_experts, use_reentrant=False), layer_arguments),
    "mlp": (moe_gemm.grouped_mlp, lambda: [*layer_arguments()[:3], sizes()]),
    "product": (moe_gemm.grouped_linear, lambda: [*product_arguments(), rand(3, 64)]),
    "host sizes": (moe_gemm.grouped_linear, lambda: [*product_arguments()[:2], sizes().cpu()]),
    "offsets": (
        lambda x, w, s: moe_gemm.grouped_linear(x, w, offsets=s.cumsum(0)),
        product_arguments,
    ),
    "autocast": (
        under_autocast,
        lambda: [rand(16, 64), rand(3, 64, 64, dtype=torch.float32), sizes()],
    ),
    "padded": (moe_gemm.grouped_linear_padded, lambda: [rand(3, 8, 64), rand(3, 64, 64), sizes()]),
    "dense": (moe_gemm.linear, lambda: [rand(2, 8, 64), rand(64, 64), rand(64)]),
    "fp8": (partial(moe_gemm.grouped_linear, precision="fp8"), product_arguments),
    "int4": (moe_gemm.grouped_linear, partial(quantized, "int4")),
    "dgrad": (ops.dgrad, product_arguments),
    "wgrad": (ops.wgrad, lambda: [rand(16, 64), rand(16, 64), sizes()]),
}


def outcome(function, args):
    y = function(*args)
    leaves = [arg for arg in args if getattr(arg, "requires_grad", False)]
    return [y, *torch.autograd.grad(y, leaves, y.detach())] if y.requires_grad else [y]


def learn(function, make):
    for _ in range(replay.PLAIN_CALLS + 1):
        outcome(function, make())
    assert any(isinstance(entry, Recording) for entry in dispatch.cache.values())


def assert_as_first_call(function, args):
    got = outcome(function, args)
    dispatch.forget_plans()
    assert_same(got, outcome(function, args))


@pytest.mark.parametrize("name", CALLS)
def test_a_replay_checks_nothing_again_and_uses_its_own_values(name, monkeypatch):
    function, make = CALLS[name]
    learn(function, make)
    args = make()
    with monkeypatch.context() as patch:
        patch.setattr(arguments, "check_tensor", None)
        patch.setattr(experts, "packed_rows", None)
        patch.setattr(products, "packed_rows", None)
        got = outcome(function, args)
    dispatch.forget_plans()
    assert_same(got, outcome(function, args))


@pytest.mark.parametrize("name", CALLS)
def test_a_compiled_graphs_operators_are_replayed(name, monkeypatch):
    function, make = CALLS[name]
    torch._dynamo.reset()
    compiled = torch.compile(lambda *args: function(*args), backend="aot_eager", fullgraph=True)
    learn(compiled, make)
    args = make()
    with monkeypatch.context() as patch:
        patch.setattr(dispatch, "run", None)
        got = outcome(compiled, args)
    dispatch.forget_plans()
    assert_same(got, outcome(compiled, args))


CHANGES = {
    "shape": lambda x, *rest: [x[:8], *rest[:2], rest[2][:8], rest[3][:8]],
    "strides": lambda x, *rest: [x.T.contiguous().T, *rest],
    "alignment": lambda x, *rest: [rand(16 * 64 + 1)[1:].view(16, 64), *rest],
    "dtype": lambda *args: [*args[:4], args[4].half()],
    "requires_grad": lambda x, *rest: [x.detach(), *rest],
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_changed_tensor_is_not_replayed(change, monkeypatch):
    learn(moe_gemm.moe_experts, layer_arguments)
    args = CHANGES[change](*layer_arguments())
    with monkeypatch.context() as patch, pytest.raises(TypeError, match="not callable"):
        patch.setattr(arguments, "check_tensor", None)
        moe_gemm.moe_experts(*args)
    assert_as_first_call(moe_gemm.moe_experts, args)


def test_modes_are_noticed(monkeypatch):
    args = product_arguments()
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            learn(moe_gemm.grouped_linear, lambda: args)
    assert moe_gemm.grouped_linear(*args).requires_grad
    learn(under_autocast, lambda: args)
    with torch.autocast(DEVICE.type, torch.float16):
        assert moe_gemm.grouped_linear(*args).dtype == torch.float16
    learn(moe_gemm.grouped_linear, lambda: args)
    monkeypatch.setenv("MOE_GEMM_BACKEND", "none")
    with pytest.raises(ValueError, match="MOE_GEMM_BACKEND"):
        moe_gemm.grouped_linear(*args)


def test_deterministic_mode_is_noticed():
    """In that mode torch fills new memory, which a replay's own allocator would not."""
    allocate, x = replay.replayed(lambda x: x.new_empty(2**16)), torch.ones(1, device=DEVICE)
    learn(allocate, lambda: [x])
    with dirty_memory():
        for _ in range(5):
            allocate(x).zero_()
            assert allocate(x).isnan().all()


def test_bad_arguments_are_still_refused():
    x, weight, _ = product_arguments()
    good, call = torch.tensor([1, 2, 3]), partial(moe_gemm.grouped_linear, num_sms=1)
    learn(call, lambda: [x, weight, good])
    with pytest.raises(ValueError, match="group_sizes must sum"):
        call(x, weight, good * 3)
    with pytest.raises(ValueError, match="num_sms"):
        call(x, weight, good, num_sms=True)
    with pytest.raises(TypeError, match="weight must have the input's dtype"):
        call(x, weight.double(), good)


def test_out_is_still_checked_and_marked_as_changed():
    x, weight, counts = product_arguments()
    learn(lambda out: ops.fprop(x, weight, counts, out=out), lambda: [torch.empty_like(x)])
    out = torch.empty_like(x)
    assert ops.fprop(x, weight, counts, out=out) is out
    assert out._version > 0
    with pytest.raises(ValueError, match="share memory"):
        ops.fprop(x, weight, counts, out=x.detach())


def test_a_tensor_given_twice_does_not_stand_for_two():
    x, counts = rand(16, 64), sizes()
    for _ in range(replay.PLAIN_CALLS + 1):
        ops.wgrad(x, x, counts)
    assert_as_first_call(ops.wgrad, [rand(16, 64), x, counts])


def test_a_call_that_reads_values_is_not_replayed():
    scaled = replay.replayed(lambda x: x * int(x.sum()))
    assert [scaled(torch.tensor(n)).item() for n in range(6)] == [0, 1, 4, 9, 16, 25]


@pytest.mark.parametrize("good_calls", [replay.PLAIN_CALLS, replay.PLAIN_CALLS + 1])
def test_a_failed_launch_leaves_no_trace(good_calls):
    failing = []

    def around(launch, problem):
        if failing and hasattr(problem, "epilogue"):
            raise MemoryError
        launch(problem)

    with intercepted(around):
        for _ in range(good_calls):
            moe_gemm.moe_experts(*layer_arguments())
        failing.append(True)
        with pytest.raises(MemoryError):
            moe_gemm.moe_experts(*layer_arguments())
        failing.clear()
        assert torch.is_grad_enabled()
        learn(moe_gemm.moe_experts, layer_arguments)
        assert_as_first_call(moe_gemm.moe_experts, layer_arguments())


def test_no_tensor_is_kept():
    args = layer_arguments()
    learn(moe_gemm.moe_experts, args.copy)
    references = [weakref.ref(tensor) for tensor in args]
    args.clear()
    gc.collect()
    assert not any(reference() is not None for reference in references)


def test_threads_record_and_replay_side_by_side():
    cases = [layer_arguments() for _ in range(12)]
    run = partial(outcome, moe_gemm.moe_experts)
    expected = list(map(run, cases))
    dispatch.forget_plans()
    with ThreadPoolExecutor(3) as pool:
        assert_same(list(pool.map(run, cases)), expected)


def test_a_replayed_call_has_second_derivatives():
    tensors = [torch.randn(s, dtype=torch.float64).requires_grad_() for s in ((3, 4), (2, 4), (2,))]
    assert torch.autograd.gradcheck(moe_gemm.linear, tensors)
    assert torch.autograd.gradgradcheck(moe_gemm.linear, tensors)
