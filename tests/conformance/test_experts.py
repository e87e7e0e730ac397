"""The expert layer: activations, weight layouts, biases and routing."""

from dataclasses import replace
from functools import partial

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.multiprocessing.reductions import StorageWeakRef

import moe_gemm
from moe_gemm import Activation
from moe_gemm.kernels.contract import Wgrad
from tests.conformance import cases
from tests.support import checks, inputs, machine, oracles
from tests.support.machine import sized
from tests.support.spies import intercepted

GPT_OSS = Activation("silu", alpha=1.702, limit=7.0, up_offset=1.0)
LARGE = [1500, 0, 193, 2049, 1, 767], 712, 840  # larger tiles, and several for each multiprocessor


def check_experts(index, experts, hidden, inner, dtype, bias=False, **options):
    return checks.check_accurate(
        partial(moe_gemm.moe_experts, top_k_index=index, **options),
        partial(oracles.moe_experts, top_k_index=index),
        *inputs.expert_inputs(index, experts, hidden, inner, dtype, bias=bias),
    )


@pytest.mark.parametrize("activation", oracles.ACTIVATIONS)
def test_every_activation(backend, half, activation):
    # At this spread about a tenth of the values pass the clamps at 7 and 10.
    std = 7 if activation.startswith("swiglu_") else 2
    cases.build("moe_experts", half, activation=activation, std=std, backend=backend).check()


@pytest.mark.parametrize("activation", oracles.ACTIVATIONS)
def test_every_activation_in_fp32(activation):
    """16 bits cannot tell GELU from its tanh form."""
    options = {"activation": activation, "std": 4, "backend": "triton"}
    cases.build("grouped_mlp", torch.float32, [9, 20], 32, 32, **options).check()


@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize("entry", cases.LAYERS)
def test_every_dtype(backend, dtype, entry, bias):
    cases.build(entry, dtype, bias=bias, backend=backend).check()


@pytest.mark.parametrize("absent", ["gate_up_bias", "down_bias"])
def test_one_bias_without_the_other(backend, half, absent):
    case = cases.build("moe_experts", half, backend=backend)
    del case.tensors[absent]
    case.check()


def interleaved_gpt_oss(h):
    return oracles.GATED["swiglu_gpt_oss"](torch.cat((h[:, ::2], h[:, 1::2]), dim=1))


@pytest.mark.parametrize("layout", ["interleaved", "transposed", "interleaved and transposed"])
@pytest.mark.parametrize(
    ("entry", "shape"),
    [
        ("grouped_mlp", (cases.SIZES, 72, 104)),
        ("moe_experts", (cases.SIZES, 72, 104)),
        pytest.param("moe_experts", LARGE, marks=pytest.mark.gpu),
    ],
    ids=["grouped_mlp", "moe_experts", "large"],
)
def test_weight_layouts(backend, half, entry, shape, layout):
    case = cases.build(entry, half, *shape, activation="swiglu_gpt_oss", std=7, backend=backend)
    if "interleaved" in layout:
        case.call = partial(case.call, activation=GPT_OSS._replace(interleaved=True))
        case.oracle = partial(case.oracle, activation=interleaved_gpt_oss)
    if "transposed" in layout:
        for name in case.weights:
            case.tensors[name] = inputs.laid_out(case.tensors[name], "transposed")
    case.check()


@pytest.mark.parametrize("layout", ["padded", "stepped"])
def test_any_strides(backend, half, layout):
    backend = backend if layout == "padded" else machine.for_unaligned(backend)
    case = cases.build("moe_experts", half, backend=backend)
    tensors = {name: inputs.laid_out(tensor, layout) for name, tensor in case.tensors.items()}
    routing = case.routing.mT.contiguous().mT
    replace(case, routing=routing, tensors=tensors, dy=inputs.laid_out(case.dy, layout)).check()


@pytest.mark.parametrize("entry", ["grouped_mlp", "moe_experts"])
def test_any_callable_is_an_activation_and_is_trained(backend, half, entry):
    case = cases.build(entry, half, backend=backend)

    def with_gain(function):
        def call(routing, gain, **tensors):
            def activation(h):
                return torch.tanh(h[:, 64:] * gain) * h[:, :64]

            return function(routing, **tensors | {"activation": activation})

        return call

    tensors = case.tensors | {"gain": inputs.normal(64, dtype=half)}
    replace(case, call=with_gain(case.call), oracle=with_gain(case.oracle), tensors=tensors).check()


def test_fp32_router_weights_and_int32_ids(backend, half):
    case = cases.build("moe_experts", half, backend=backend)
    case.routing = case.routing.int()
    case.tensors["top_k_weights"] = case.tensors["top_k_weights"].float()
    case.check()


def test_a_zero_router_weight_still_has_a_gradient(backend, half):
    case = cases.build("moe_experts", half, backend=backend)
    case.tensors["top_k_weights"][:, 0] = 0
    case.check()


@given(
    tokens=st.integers(1, sized(70, 600)),
    experts=st.sampled_from([3, 8]),
    k=st.sampled_from([1, 3]),
    hidden=st.integers(4, sized(9, 40)),
    inner=st.integers(4, sized(9, 40)),
)
def test_any_routing(backend, tokens, experts, k, hidden, inner):
    index, dtype = inputs.top_k_index(tokens, experts, k), machine.dtypes(backend)[0]
    check_experts(index, experts, 8 * hidden, 8 * inner, dtype, backend=backend)


def test_every_token_on_one_expert(backend, half, device):
    index = torch.full((sized(140, 3000), 1), 2, device=device)
    check_experts(index, 4, 64, 64, half, backend=backend)


def test_a_tokens_nan_stays_with_that_token_and_its_experts(backend, half):
    case = cases.build("moe_experts", half, [9, 9, 9, 9], tail=0, backend=backend)
    case.routing[0] = 1
    clean = case.run()
    case.tensors["x"][0, 5] = torch.nan
    result = case.run()
    assert result["y"][0].isnan().all() and result["gate_up_proj.grad"][1].isnan().any()
    for name in ("y", "x.grad", "top_k_weights.grad"):
        checks.assert_equal(result[name][1:], clean[name][1:], name)
    for name in ("gate_up_proj.grad", "down_proj.grad"):
        checks.assert_equal(result[name][[0, 2, 3]], clean[name][[0, 2, 3]], name)


@pytest.mark.parametrize("activation", ["reglu", "swiglu_gpt_oss"])
def test_nan_passes_relu_and_the_clamps(backend, half, activation):
    case = cases.build("moe_experts", half, tail=0, activation=activation, backend=backend)
    for row in (3, 64 + 3):  # a gate, then an up
        bias = case.tensors["gate_up_bias"].clone()
        bias[:, row] = torch.nan
        assert case.forward(gate_up_bias=bias).isnan().all()


@pytest.mark.parametrize("num_sms", sized([2], [1, 2, 3, 7]))
def test_num_sms(backend, half, num_sms):
    tokens, hidden, inner = sized((70, 72, 40), (700, 328, 200))
    index = inputs.top_k_index(tokens, 8, 2)
    check_experts(index, 8, hidden, inner, half, bias=True, num_sms=num_sms, backend=backend)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("tokens", "experts", "k", "hidden", "inner"),
    [
        (4096, 16, 4, 1024, 512),
        (3001, 8, 2, 1096, 1416),
        (2000, 128, 8, 512, 200),
        (1, 8, 2, 1024, 768),
        (16, 64, 8, 1024, 256),
    ],
)
def test_layers_of_real_size(backend, tokens, experts, k, hidden, inner):
    index = inputs.top_k_index(tokens, experts, k)
    check_experts(index, experts, hidden, inner, torch.bfloat16, backend=backend)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("entry", "activation"), [("grouped_mlp", "swiglu"), ("moe_experts", "relu2")]
)
def test_large_layers_with_biases_and_unused_rows(backend, entry, activation):
    options = {"tail": 500, "activation": activation, "backend": backend}
    cases.build(entry, torch.bfloat16, *LARGE, **options).check()


@pytest.mark.parametrize(
    ("tokens", "experts", "k"), [(0, 4, 2), (1, 1, 1), (37, 5, 3), (700, 300, 8), (70_001, 4096, 2)]
)
def test_route_is_a_stable_sort(device, dirty, tokens, experts, k):
    index = torch.randint(-1, experts + 1, (tokens, k))
    kept = ((index >= 0) & (index < experts)).flatten().nonzero().flatten()
    ids, order = index.flatten()[kept].sort(stable=True)
    routing = moe_gemm.route(index.to(device), experts)
    assert routing.group_sizes.tolist() == ids.bincount(minlength=experts).tolist()
    x = torch.arange(tokens, dtype=torch.float32, device=device)[:, None].expand(-1, 8)
    rows = routing.dispatch(x)
    assert rows.shape == (tokens * k, 8)
    assert rows[: len(kept), 0].tolist() == (kept[order] // k).tolist()


@pytest.mark.parametrize("spare", [0, 3, 1000])
def test_max_slots_changes_no_result(backend, half, spare):
    index = inputs.top_k_index(20, 4, 2)
    index[::3, 1], index[4] = -1, 4
    kept = int(((index >= 0) & (index < 4)).sum())
    check_experts(index, 4, 32, 32, half, bias=True, max_slots=kept + spare, backend=backend)


def test_no_slots_at_all(backend, half):
    index = inputs.top_k_index(20, 4, 2).fill_(-1)
    check_experts(index, 4, 32, 32, half, bias=True, max_slots=0, backend=backend)


def test_too_few_max_slots_are_refused():
    index = inputs.top_k_index(20, 4, 2)
    with pytest.raises(ValueError, match=r"max_slots must cover .* 40 in all"):
        check_experts(index, 4, 32, 32, torch.float32, max_slots=39, backend="reference")
    index.fill_(-1)[0, 0] = 1
    if not machine.ON_GPU:  # where it is a device assertion
        with pytest.raises(ValueError, match=r"max_slots must cover .* 1 in all, got 0"):
            check_experts(index, 4, 32, 32, torch.float32, max_slots=0)


@pytest.mark.parametrize("calls", [1, 5], ids=["planned", "replayed"])
def test_the_last_backward_frees_the_preactivation_before_the_largest_gradient(half, calls):
    case, alive = cases.build("moe_experts", half, [9, 20], 32, 48), []

    def note(launch, problem):
        if isinstance(problem, Wgrad):
            alive.append(not h.expired())
        launch(problem)

    with intercepted(note):
        for _ in range(calls):
            alive.clear()
            leaves = case.leaves()
            y = case.forward(**leaves)
            h = StorageWeakRef(y.grad_fn.saved_tensors[0].untyped_storage())
            first = torch.autograd.grad(y, [*leaves.values()], case.dy, retain_graph=True)
            last = torch.autograd.grad(y, [*leaves.values()], case.dy)
    assert alive == [True, True, False, False]
    torch.testing.assert_close(last, first, rtol=0, atol=0)


def test_freeing_leaves_what_a_saved_tensor_hook_keeps(half):
    case, kept = cases.build("moe_experts", half, [9, 20], 32, 48), []

    def pack(tensor):
        kept.append((tensor.clone(), tensor.shape))
        return kept[-1][0]

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        case.check()
    assert kept and all(tensor.shape == shape for tensor, shape in kept)


def test_combine_sums_in_fp32(device):
    routing = moe_gemm.route(torch.arange(8, device=device)[None], 8)
    y = torch.tensor([256.0, 1, 1, 1, 1, 1, 1, -256], dtype=torch.bfloat16, device=device)
    total = routing.combine(y[:, None].repeat(1, 8), torch.ones_like(y)[None])
    assert total.dtype == torch.bfloat16 and total.tolist() == [[6.0] * 8]


def test_an_fp32_router_gradient_may_pass_the_range_of_fp16(device):
    up, down, x = (
        torch.zeros(s, device=device).half() for s in ((1, 32, 16), (1, 16, 16), (1, 16))
    )
    index = torch.zeros(1, 1, dtype=torch.int64, device=device)
    weights = torch.ones(1, 1, device=device, requires_grad=True)
    y = moe_gemm.moe_experts(x, up, down, index, weights, down_bias=x + 1)
    y.backward(x + 5000)
    assert weights.grad.item() == 16 * 5000
