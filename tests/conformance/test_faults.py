"""Faults known from other grouped GEMMs, ruled out on every entry point."""

from dataclasses import replace
from unittest import mock

import pytest
import torch

from moe_gemm.kernels import reference
from tests.conformance import cases
from tests.conformance.cases import ENTRIES, FUNCTIONS, LAYERS
from tests.support import checks, inputs, machine
from tests.support.machine import sized
from tests.support.memory import dirty_memory

PARAMETERS = ("weight", "bias", "gate_up_proj", "down_proj", "gate_up_bias", "down_bias")


def gradients_of_group(result, g):
    stacked = {name: result[f"{name}.grad"][g] for name in PARAMETERS if f"{name}.grad" in result}
    listed = {name: result[key] for name in PARAMETERS if (key := f"{name}{g}.grad") in result}
    assert stacked or listed
    return stacked | listed


@pytest.mark.parametrize("entry", ENTRIES)
def test_empty_groups_have_zero_gradients(backend, half, entry):
    result = cases.build(entry, half, [0, 3, 0, 5, 0], backend=backend).check()
    for g in (0, 2, 4):
        for name, gradient in gradients_of_group(result, g).items():
            assert not gradient.any(), f"{name} of group {g}"


@pytest.mark.parametrize("tail", [0, 16], ids=["no rows", "no row in a group"])
@pytest.mark.parametrize("entry", ENTRIES)
def test_no_tokens_give_zero_gradients(backend, half, entry, tail):
    result = cases.build(entry, half, [0, 0], tail=tail, backend=backend).check()
    assert not any(tensor.any() for tensor in result.values())


@pytest.mark.parametrize("entry", ["stacked", "ops", "grouped_mlp"])
def test_rows_past_the_last_group_are_zero_and_reach_nothing(backend, dtype, entry):
    case = cases.build(entry, dtype, [4, 4], tail=8, backend=backend)
    assert case.tensors["x"][8:].isnan().all() and case.dy[8:].isnan().all()
    result = case.check()
    assert not result["y"][8:].any() and not result["x.grad"][8:].any()


@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
@pytest.mark.parametrize("entry", ["stacked", "ops", "grouped_mlp"])
def test_a_groups_nan_stays_in_that_group(backend, half, entry, poison):
    case = cases.build(entry, half, [5, 3, 70], n=72, k=40, backend=backend)
    clean = case.run()
    case.dy[5:8] = case.tensors["x"][5:8] = poison
    for name in case.tensors.keys() - {"x"}:
        case.tensors[name][1] = poison
    for name, tensor in case.run().items():
        inside = slice(5, 8) if name in ("y", "x.grad") else 1
        assert not tensor[inside].isfinite().any(), name
        tensor[inside] = clean[name][inside]
        checks.assert_equal(tensor, clean[name], name)


@pytest.mark.parametrize("entry", ENTRIES)
@pytest.mark.parametrize("width", sized([8], [8, 64, 136]))
def test_short_reductions(backend, half, entry, width):
    cases.build(
        entry, half, sized([1, 7, 2], [1, 2, 3, 4, 5, 6, 7]), width, width, backend=backend
    ).check()


@pytest.mark.parametrize("entry", ENTRIES)
def test_unaligned_shapes(backend, half, entry):
    backend = machine.for_unaligned(backend)
    cases.build(entry, half, [3, 9], n=4, k=sized(129, 1025), backend=backend).check()


@pytest.mark.gpu
@pytest.mark.parametrize("entry", ["stacked", "moe_experts"])
def test_large_unaligned_shapes_stay_on_a_gpu_kernel(entry):
    case = cases.build(entry, torch.bfloat16, [1500, 0, 193, 2049], n=1001, k=1025)
    with mock.patch.object(reference, "plan", side_effect=AssertionError("fell to the reference")):
        case.check()


@pytest.mark.parametrize("entry", ENTRIES)
def test_views_that_start_one_element_in(backend, half, entry):
    case = cases.build(entry, half, backend=machine.for_unaligned(backend))
    case.run()  # a plan made for aligned tensors must not be used again
    shifted = {name: inputs.laid_out(tensor, "shifted") for name, tensor in case.tensors.items()}
    replace(case, tensors=shifted, dy=inputs.laid_out(case.dy, "shifted")).check()


@pytest.mark.parametrize("sizes", [[5, 0, 9], [0, 0, 0]], ids=["rows", "no rows"])
@pytest.mark.parametrize("entry", FUNCTIONS)
def test_broadcast_gradient(backend, half, entry, sizes):
    case = cases.build(entry, half, sizes, tail=0, backend=backend)
    replace(case, dy=case.dy.new_ones(()).expand_as(case.dy)).check()


@pytest.mark.parametrize("input_dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("region", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("entry", FUNCTIONS)
def test_autocast_gives_the_dtypes_of_nn_linear(device, entry, region, input_dtype):
    case = cases.build(entry, region)
    expected = case.run()
    leaves = {
        name: tensor.to(input_dtype if name.startswith("x") else torch.float32).requires_grad_()
        for name, tensor in case.tensors.items()
    }
    with torch.autocast(device.type, region):
        y = case.forward(**leaves)
    assert y.dtype == region
    y.backward(case.dy)
    checks.assert_rows_within(y, expected["y"].double(), 0.02)
    for name, leaf in leaves.items():
        checks.assert_rows_within(leaf.grad, expected[f"{name}.grad"].double(), 0.02, name)


@pytest.mark.parametrize("entry", FUNCTIONS)
def test_autocast_does_not_reach_into_backward(device, entry):
    case = cases.build(entry, torch.float32, make=inputs.normal)
    leaves = case.leaves()
    y = case.forward(**leaves)
    with torch.autocast(device.type, torch.bfloat16):
        y.backward(case.dy)
    for name, expected in case.run().items():
        checks.assert_equal(y if name == "y" else leaves[name.removesuffix(".grad")].grad, expected)


@pytest.mark.parametrize("entry", ["stacked", "padded", "cat", "grouped_mlp", "moe_experts"])
def test_the_same_inputs_give_the_same_bits(backend, half, entry):
    sizes, n, k = sized(([9, 40, 3], 32, 32), ([100, 700, 33, 191] * 4, 256, 512))
    case = cases.build(entry, half, sizes, n, k, make=inputs.normal, backend=backend)
    if entry == "moe_experts":
        case.routing = inputs.top_k_index(len(case.dy), len(sizes), min(8, len(sizes)))
        case.tensors["top_k_weights"] = inputs.normal(*case.routing.shape, dtype=half)
    runs = (torch.cat([t.flatten() for t in case.run().values()]) for _ in range(sized(2, 41)))
    first = next(runs)
    assert all(torch.equal(run, first) for run in runs)


@pytest.mark.gpu
def test_bias_gradient_of_many_rows_is_repeatable(backend):
    options = {"make": inputs.normal, "backend": backend}
    case = cases.build("stacked", torch.bfloat16, [2048] * 32, 64, 64, **options)
    first = case.check()
    for _ in range(5):
        checks.assert_all_equal(case.run(), first)


@pytest.mark.parametrize("entry", ENTRIES)
def test_changed_weights_are_used(backend, half, entry):
    case = cases.build(entry, half, [5, 9], backend=backend)
    case.run()
    for name in case.weights:
        case.tensors[name].data.neg_()  # the address and the version counter stay as they were
    case.check()
    for name in case.weights:
        case.tensors[name].data = case.tensors[name].flip(-1)
    case.check()


@pytest.mark.parametrize("entry", ENTRIES)
def test_a_cached_plan_reads_the_new_calls_sizes(entry):
    kept = []  # so that the second call's tensors have other addresses
    for sizes in ([40, 0, 17], [17, 40, 0]):
        kept.append(cases.build(entry, torch.bfloat16, sizes))
        kept[-1].check()


@pytest.mark.parametrize("entry", FUNCTIONS)
def test_second_backward_finds_everything_intact(backend, half, entry):
    case = cases.build(entry, half, [5, 9], backend=backend)
    leaves = case.leaves()
    given = [*leaves.values(), case.dy, case.routing]
    before = [tensor.detach().clone() for tensor in given]
    with dirty_memory():
        y = case.forward(**leaves)
        first, second = (
            torch.autograd.grad(y, list(leaves.values()), case.dy, retain_graph=True)
            for _ in range(2)
        )
    torch.testing.assert_close(second, first, rtol=0, atol=0)
    torch.testing.assert_close(given, before, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("entry", FUNCTIONS)
def test_a_weight_changed_before_backward_is_an_error(entry):
    case = cases.build(entry, torch.bfloat16, [5, 9])
    y = case.forward(**case.leaves())
    case.tensors[case.weights[0]].neg_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.backward(case.dy)


@pytest.mark.parametrize("dropped_id", [-1, 4])
@pytest.mark.parametrize("entry", LAYERS[1:])
def test_dropped_slots_add_nothing(backend, half, entry, dropped_id):
    case = cases.build(entry, half, [4, 4, 4, 4], tail=0, backend=backend)
    full = case.routing
    for share in (0.5, 1, 0.5):
        dropped = (torch.rand(full.shape) < share).to(full.device)
        case.routing = full.masked_fill(dropped, dropped_id)
        result = case.check()
        assert not result["top_k_weights.grad"][dropped].any()
        assert not result["y"][dropped.all(1)].any() and not result["x.grad"][dropped.all(1)].any()


@pytest.mark.parametrize("entry", LAYERS[1:])
def test_what_a_dropped_slot_holds_reaches_nothing(backend, half, entry):
    case = cases.build(entry, half, [4, 4, 4, 4], tail=0, backend=backend)
    case.routing[0] = case.routing[3, 1] = -1
    case.tensors["x"][0] = case.dy[0] = torch.nan
    case.tensors["top_k_weights"][case.routing < 0] = torch.nan
    case.check()


@pytest.mark.parametrize("entry", LAYERS[1:])
def test_both_slots_of_a_repeated_expert_count(backend, half, entry):
    case = cases.build(entry, half, [4, 4, 4, 4], tail=0, backend=backend)
    case.routing[:, 1] = case.routing[:, 0]
    case.check()
