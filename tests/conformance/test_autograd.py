"""Derivatives of every order, frozen inputs, saved tensors and checkpointing."""

from functools import partial

import pytest
import torch
from torch.utils import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from moe_gemm.autograd import common
from moe_gemm.kernels.contract import Gemm, GroupSum, Wgrad
from tests.conformance import cases
from tests.conformance.cases import FUNCTIONS
from tests.support import checks, inputs, oracles
from tests.support.spies import recorded_problems


def gradcheck_twice(case):
    leaves = {name: tensor.nan_to_num().requires_grad_() for name, tensor in case.tensors.items()}

    def function(*tensors):
        return case.forward(**dict(zip(leaves, tensors, strict=True)))

    assert torch.autograd.gradcheck(function, list(leaves.values()), fast_mode=True)
    assert torch.autograd.gradgradcheck(function, list(leaves.values()), fast_mode=True)


@pytest.mark.parametrize("entry", FUNCTIONS)
def test_gradcheck_and_gradgradcheck(entry):
    gradcheck_twice(cases.build(entry, torch.float64, [3, 0, 2], 4, 5, make=inputs.normal))


@pytest.mark.parametrize("activation", oracles.ACTIVATIONS)
def test_gradcheck_of_every_activation(activation):
    case = cases.build("moe_experts", torch.float64, [3, 0, 4], 4, 5, activation=activation, std=8)
    case.tensors["gate_up_bias"] += 0.1  # off the kinks, where differences mean nothing
    gradcheck_twice(case)


@pytest.mark.parametrize("entry", FUNCTIONS)
def test_second_derivatives_on_the_kernels(backend, half, entry):
    """Differentiates every gradient of a quadratic loss."""
    case = cases.build(entry, half, [9, 0, 5], 16, 32, tail=0, backend=backend)
    probes = [inputs.integers(*tensor.shape, dtype=half) for tensor in case.tensors.values()]

    def differentiated(function):
        def call(routing, **tensors):
            y = function(routing, **tensors)
            gradients = torch.autograd.grad(y, list(tensors.values()), y / 8, create_graph=True)
            return torch.cat([gradient.flatten() for gradient in gradients])

        return call

    case.dy = torch.cat([probe.flatten() for probe in probes])
    case.call, case.oracle = differentiated(case.call), differentiated(case.oracle)
    actual = case.run()
    for name, exact in case.expected().items():
        checks.assert_rows_within(actual[name].flatten()[None], exact.flatten()[None], 0.03, name)


@pytest.mark.parametrize(
    ("entry", "trained", "products"),
    [
        ("stacked", ["x"], (2, 0, 0)),
        ("stacked", ["weight"], (1, 1, 0)),
        ("stacked", ["bias"], (1, 0, 1)),
        ("moe_experts", ["x"], (4, 0, 0)),
        ("moe_experts", ["gate_up_proj"], (3, 1, 0)),
        ("moe_experts", ["down_bias"], (2, 0, 1)),
        ("grouped_mlp", ["x"], (4, 0, 0)),
    ],
    ids=str,
)
def test_no_work_for_a_gradient_that_nobody_needs(backend, half, entry, trained, products):
    case = cases.build(entry, half, [9, 5], backend=backend)
    with recorded_problems() as problems:
        case.check(frozen=case.tensors.keys() - trained)
    kinds = [type(problem) for problem in problems]
    assert (kinds.count(Gemm), kinds.count(Wgrad), kinds.count(GroupSum)) == products


@pytest.mark.parametrize("trained", ["down_proj", "top_k_weights", "gate_up_bias"])
def test_one_gradient_of_a_layer_alone(backend, half, trained):
    case = cases.build("moe_experts", half, [9, 5], backend=backend)
    case.check(frozen=case.tensors.keys() - {trained})


@pytest.mark.parametrize("entry", FUNCTIONS)
@pytest.mark.parametrize("create_graph", [False, True])
@pytest.mark.parametrize("large", [False, True])
def test_an_input_left_out_of_a_backward_costs_no_more_than_a_frozen_one(
    entry, create_graph, large, monkeypatch
):
    """On a GPU, a product of middling size asks only about tensors that are not leaves."""
    monkeypatch.setattr(common, "_WORK_PER_QUESTION", 1)
    if large:
        monkeypatch.setattr(common, "_WORK_PER_EXCEPTION", 1)
    case = cases.build(entry, torch.float32, [9, 5], 16, 32, tail=0)

    def gradient(name, tensors):
        tensors = tensors if large else {key: tensor.clone() for key, tensor in tensors.items()}
        y = case.forward(**tensors)
        with recorded_problems() as problems:
            result = torch.autograd.grad(y, tensors[name], case.dy, create_graph=create_graph)
        return result, sum(type(problem) in (Gemm, Wgrad, GroupSum) for problem in problems)

    for name in case.tensors:
        alone = gradient(name, {name: case.leaves()[name]})
        torch.testing.assert_close(gradient(name, case.leaves()), alone)


def test_a_backward_that_asks_only_for_the_output(monkeypatch):
    monkeypatch.setattr(common, "_WORK_PER_QUESTION", 1)
    case = cases.build("moe_experts", torch.float32, [9, 5])
    y = case.forward(**{name: leaf.clone() for name, leaf in case.leaves().items()})
    with recorded_problems() as problems:
        y.backward(case.dy, inputs=[y])
    assert not problems


def test_an_input_that_requires_grad_but_has_no_node():
    case = cases.build("stacked", torch.float32, [9, 5])
    leaves = case.leaves()
    with torch.no_grad():
        leaves["x"] = leaves["x"][:]
    (actual,) = torch.autograd.grad(case.forward(**leaves), leaves["weight"], case.dy)
    checks.assert_equal(actual, case.expected()["weight.grad"])


def saved_bytes(case, leaves):
    """The bytes kept for backward, the call's own inputs apart."""
    storages = {}

    def pack(tensor):
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        y = case.forward(**leaves)
    for tensor in [*leaves.values(), case.routing]:
        storages.pop(tensor.untyped_storage().data_ptr(), None)
    return sum(storages.values()), y


@pytest.mark.parametrize("precision", [None, "fp8"])
@pytest.mark.parametrize("entry", ["stacked", "grouped_mlp", "moe_experts"])
def test_only_inputs_routing_scales_and_the_pre_activation_are_saved(entry, precision):
    rows, inner = sum(cases.SIZES), 64
    case = cases.build(entry, torch.bfloat16, n=inner, tail=0, precision=precision)
    pre_activation = 0 if entry == "stacked" else rows * 2 * inner * 2
    scales = sum(4 * case.tensors[name][..., 0].numel() for name in case.weights if precision)
    assert 0 <= saved_bytes(case, case.leaves())[0] - pre_activation - scales <= 16 * rows


@pytest.mark.parametrize("entry", FUNCTIONS)
def test_no_grad_saves_nothing_and_gives_the_same_result(backend, half, entry):
    case = cases.build(entry, half, [9, 5], backend=backend)
    with torch.no_grad():
        saved, y = saved_bytes(case, case.leaves())
    assert saved == 0 and not y.requires_grad
    checks.assert_rows_within(y, case.run()["y"].double(), 0 if case.exact else 0.002)


@pytest.mark.parametrize("entry", FUNCTIONS)
def test_inference_mode(entry):
    case = cases.build(entry, torch.bfloat16)
    with torch.inference_mode():
        y = case.forward()
    checks.assert_rows_within(y, case.expected()["y"], 0.02)


def save_ours(ctx, op, *args, **kwargs):
    policy = checkpoint.CheckpointPolicy
    return policy.MUST_SAVE if op.namespace == "moe_gemm" else policy.PREFER_RECOMPUTE


CHECKPOINTING = {
    "full": {},
    "selective": {
        "context_fn": partial(checkpoint.create_selective_checkpoint_contexts, save_ours)
    },
}


@pytest.mark.parametrize("kind", CHECKPOINTING)
@pytest.mark.parametrize("entry", FUNCTIONS)
def test_checkpointing_changes_no_gradient(entry, kind):
    case = cases.build(entry, torch.bfloat16)

    def block(**tensors):
        return case.forward(**tensors).sin()  # sin makes the backward need our output

    with recorded_problems() as plain:
        expected = checks.evaluate(block, case.tensors, case.dy)
    checkpointed = partial(checkpoint.checkpoint, block, use_reentrant=False, **CHECKPOINTING[kind])
    with recorded_problems() as problems:
        checks.assert_all_equal(checks.evaluate(checkpointed, case.tensors, case.dy), expected)
    assert (len(problems) > len(plain)) == (kind == "full")


@pytest.mark.parametrize(
    ("entry", "matrices"), [("stacked", 1), ("cat", 1), ("grouped_mlp", 3), ("moe_experts", 3)]
)
def test_flops_are_counted(entry, matrices):
    case = cases.build(entry, torch.bfloat16, [10, 6], 16, 32, tail=0, bias=False)
    leaves = case.leaves()
    with FlopCounterMode(display=False) as counter:
        case.forward(**leaves).backward(case.dy)
    assert counter.get_total_flops() == 3 * matrices * 2 * 16 * 16 * 32
