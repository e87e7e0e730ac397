"""Frozen FP8 weights and FP8 training."""

from dataclasses import replace
from functools import partial

import pytest
import torch

import moe_gemm
from moe_gemm.kernels.contract import Gemm, Wgrad
from moe_gemm.operators import fp8
from moe_gemm.quantized import Fp8Rows, Fp8Weight
from tests.conformance import cases, formats
from tests.conformance.formats import FP8_FORMATS, FP8_LAYER, FP8_PRODUCT, LOSSLESS
from tests.support import checks, inputs, machine, oracles
from tests.support.machine import sized
from tests.support.spies import recorded_problems

every_format = pytest.mark.parametrize("format", FP8_FORMATS)


@pytest.fixture
def fp8_wgrad(monkeypatch):
    """Runs wgrad in FP8 even on shapes too small to gain from it."""
    monkeypatch.setattr(fp8, "wgrad_pays", lambda *shape: True)


def random_case(format, dtype, *shape, **options):
    return formats.build("stacked", format, dtype, *shape, make=inputs.normal, **options)


def test_quantize_follows_the_format(device):
    weight = inputs.normal(3, 7, 13, dtype=torch.bfloat16)
    weight[1, 2] = 0
    quantized = moe_gemm.quantize(weight, "fp8")
    largest = torch.finfo(quantized.data.dtype).max
    scale = weight.double().abs().amax(-1).clamp(min=1e-12) / largest
    torch.testing.assert_close(quantized.scale, scale.float(), rtol=1e-6, atol=0)
    error = (quantized.data.double() * scale[..., None] - weight).abs()
    assert (error <= weight.abs().double() / 16 + scale[..., None] / 512).all()


@every_format
@pytest.mark.parametrize("fast_accum", [False, True])
def test_random_inputs(backend, half, format, fast_accum):
    case = random_case(format, half, cases.SIZES, 144, 272, fast_accum=fast_accum, backend=backend)
    formats.check_within(case, FP8_PRODUCT)


@every_format
def test_the_products_run_in_fp8(half, backend, format):
    with recorded_problems() as problems:
        random_case(format, half, backend=backend).run()
    products = [problem for problem in problems if isinstance(problem, Gemm)]
    assert [problem.weight.element_size() for problem in products] == [1, 1]


@every_format
@pytest.mark.parametrize("k", [16, 128, 144])
def test_reductions_shorter_than_the_pipeline(backend, half, format, k):
    formats.check_product("stacked", format, half, [1, 7, 65], 16, k, backend=backend)


@pytest.mark.gpu
@every_format
@pytest.mark.parametrize(
    ("sizes", "n", "k", "num_sms"),
    [
        ([2500, 0, 3001, 1777, 1, 255, 257], 2064, 1040, None),
        ([1, 0, 3, 8, 0, 17, 2, 0], 4096, 1040, None),
        ([300, 0, 129, 64], 528, 400, 3),
    ],
    ids=str,
)
def test_several_tiles_for_each_multiprocessor(backend, format, sizes, n, k, num_sms):
    options = {"tail": 300, "num_sms": num_sms, "backend": backend}
    formats.check_product("stacked", format, torch.bfloat16, sizes, n, k, **options)


@pytest.mark.gpu
def test_a_large_wgrad_runs_in_fp8(backend):
    shape = [900, 0, 1223], 4224, 4240
    with recorded_problems() as problems:
        formats.check_product("stacked", "fp8 training", torch.bfloat16, *shape, backend=backend)
    assert [p.x.element_size() for p in problems if isinstance(p, Wgrad)] == [1]


@pytest.mark.parametrize("form", ["stacked", "padded", "linear"])
def test_fp8_wgrad(backend, half, fp8_wgrad, form):
    formats.check_product(form, "fp8 training", half, [129, 0, 1, 128], 48, 144, backend=backend)


def test_fp8_wgrad_in_a_layer(backend, half, fp8_wgrad):
    case = formats.build(
        "moe_experts", "fp8 training", half, cases.SIZES, 128, 144, backend=backend
    )
    formats.check_within(case, FP8_LAYER)


def test_fp8_wgrad_keeps_groups_apart(backend, half, fp8_wgrad):
    case = random_case("fp8 training", half, [9, 20, 7], 128, 128, bias=False, backend=backend)
    case.tensors["x"][:9] *= 2.0**8
    case.tensors["x"][9:] *= 2.0**-10  # with one scale for all groups, these would vanish
    clean = formats.check_within(case, FP8_PRODUCT)
    case.tensors["x"][8, 7] = case.dy[8, 9] = torch.nan
    gradient = case.run()["weight.grad"]
    assert gradient[0, :, 7].isnan().all() and gradient[0, 9].isnan().all()
    checks.assert_equal(gradient[1:], clean["weight.grad"][1:])


@every_format
def test_zeros_tiny_values_and_outliers(backend, format):
    dtype = machine.dtypes(backend)[-1] if machine.interpreted(backend) else torch.bfloat16
    case = random_case(format, dtype, [5, 4, 6], 128, 128, bias=False, backend=backend)
    x, dy = case.tensors["x"], case.dy
    x[0] = dy[1] = 0
    x[2, 3] = dy[3, 2] = 1e6
    x[5:9] *= 1e-8
    dy[5:9] *= 1e-8
    formats.check_within(case, 2 * FP8_PRODUCT)
    dy[5:9] *= 1e-24  # below the smallest scale
    assert all(tensor.isfinite().all() for tensor in case.run().values())


@every_format
def test_tiny_gradients_through_small_weights(backend, format):
    dtype = machine.dtypes(backend)[-1] if machine.interpreted(backend) else torch.bfloat16
    case = cases.build("stacked", dtype, [5, 4], 128, 128, make=inputs.normal, backend=backend)
    x, weight, dy = case.tensors["x"].requires_grad_(), case.tensors["weight"] / 64, case.dy
    options = {"precision": "fp8"} if format == "fp8 training" else {}
    weight = weight if options else moe_gemm.quantize(weight, "fp8")
    y = moe_gemm.grouped_linear(x, weight, [5, 4], backend=backend, **options)
    usual, tiny = (torch.autograd.grad(y, x, dy * s, retain_graph=True)[0] for s in (1, 2.0**-44))
    checks.assert_equal(tiny * 2.0**44, usual)


@pytest.mark.parametrize("entry", ["stacked", "moe_experts"])
def test_dgrad_differentiates_the_weights_that_the_forward_used(backend, half, entry, monkeypatch):
    trained, frozen = (
        formats.build(entry, format, half, [9, 0, 20], 48, 80, make=inputs.normal, backend=backend)
        for format in ("fp8 training", "full")
    )
    frozen = replace(frozen, routing=trained.routing, tensors=trained.tensors, dy=trained.dy)
    # The reference's scales may differ from a GPU's in their last bit.
    monkeypatch.setenv("MOE_GEMM_BACKEND", backend)
    frozen = frozen.with_quantized(partial(moe_gemm.quantize, format="fp8"))
    checks.assert_equal(trained.run()["x.grad"], frozen.run()["x.grad"])


def test_a_weight_row_of_zeros(backend, half):
    case = random_case("fp8 training", half, [9, 5], 128, 128, backend=backend)
    case.tensors["weight"][0, 3] = case.tensors["weight"][1] = 0
    formats.check_within(case, FP8_PRODUCT)


@every_format
@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
def test_nan_and_inf_stay_visible_and_stay_in_their_group(backend, half, format, poison):
    case = random_case(format, half, [5, 3, 70], backend=backend)
    clean = case.run()
    case.tensors["x"][6, 3] = case.dy[7, 3] = poison
    for name, tensor in case.run().items():
        inside = {"y": 6, "x.grad": 7}.get(name, 1)
        assert not tensor[inside].isfinite().all(), name
        tensor[inside] = clean[name][inside]
        checks.assert_equal(tensor, clean[name], name)


@every_format
@pytest.mark.parametrize("entry", cases.LAYERS[:2])
def test_layers(backend, half, format, entry):
    case = formats.build(entry, format, half, cases.SIZES, 128, 144, backend=backend)
    formats.check_within(case, FP8_LAYER)


@pytest.mark.gpu
@every_format
@pytest.mark.parametrize("fast_accum", [False, True])
def test_large_layers(backend, format, fast_accum):
    shape, options = (
        ([1500, 0, 193, 2049, 1], 720, 848),
        {"fast_accum": fast_accum, "backend": backend},
    )
    formats.check_within(
        formats.build("moe_experts", format, torch.bfloat16, *shape, **options), FP8_LAYER
    )


@every_format
def test_interleaved_and_transposed_layer_without_biases(backend, half, format):
    case = cases.build("moe_experts", half, cases.SIZES, 128, 144, bias=False, backend=backend)
    expected = case.expected()
    gate_up = case.tensors["gate_up_proj"].unflatten(1, (2, -1)).transpose(1, 2).flatten(1, 2)
    weights = {"gate_up_proj": gate_up, "down_proj": case.tensors["down_proj"]}
    for name, weight in weights.items():
        weight = inputs.laid_out(weight, "transposed")
        weights[name] = moe_gemm.quantize(weight, "fp8") if format == "frozen fp8" else weight
    options = {"activation": moe_gemm.Activation("silu", interleaved=True)}
    options["precision"] = "fp8" if format == "fp8 training" else None
    tensors = {name: case.tensors[name] for name in ("x", "top_k_weights")}
    actual = checks.evaluate(lambda **t: case.forward(**t, **weights, **options), tensors, case.dy)
    for name, tensor in actual.items():
        checks.assert_rows_within(tensor, expected[name], FP8_LAYER, name)


@every_format
def test_a_layer_shows_an_overflowed_gradient(backend, half, format):
    """Loss scaling depends on it."""
    case = formats.build("moe_experts", format, half, tail=0, backend=backend)
    case.dy[3, 5] = torch.inf
    result = case.run()
    for name in ("x", *case.weights):
        assert not result[f"{name}.grad"].isfinite().all(), name


def test_quantized_input_and_accurate_accumulation(backend, half, dirty):
    """Hopper's FP8 accumulator, left to itself, loses several percent of a long positive sum."""
    sizes, k = [3, 0, 9], sized(256, 8192)
    weight = moe_gemm.quantize(inputs.normal(3, 128, k, dtype=half).abs(), "fp8")
    rows = moe_gemm.quantize(inputs.normal(14, k, dtype=half).abs(), "fp8")
    x = Fp8Rows(rows.data, rows.scale, half)
    y = moe_gemm.grouped_linear(x, weight, inputs.counts(sizes), backend=backend)
    exact = oracles.grouped_linear(*(t.dequantize(torch.float64) for t in (x, weight)), sizes)
    assert y.dtype == half
    checks.assert_rows_within(y, exact, LOSSLESS)


def test_fnuz_bits_mean_half_as_much():
    bits = torch.randint(0, 0x7F, (16, 32), dtype=torch.uint8)
    x, ones = inputs.integers(4, 32, dtype=torch.float32, device="cpu"), torch.ones(16)
    plain, fnuz = (
        moe_gemm.linear(x, Fp8Weight(bits.view(dtype), ones, x.dtype))
        for dtype in (torch.float8_e4m3fn, torch.float8_e4m3fnuz)
    )
    checks.assert_rows_within(fnuz, plain.double() / 2, 1e-5)


def test_operands_quantized_by_hand_get_no_gradient(device):
    """A cast to FP8 keeps requires_grad."""
    x, weight = (torch.randn(16, 16, device=device, requires_grad=True) for _ in range(2))
    scale, dtype = torch.ones(16, device=device, requires_grad=True), fp8.fp8_dtype(device)
    quantized = Fp8Weight(weight.to(dtype), scale)
    assert not moe_gemm.linear(Fp8Rows(x.to(dtype), scale), quantized).requires_grad
    moe_gemm.linear(x.bfloat16(), quantized).sum().backward()
    assert (x.grad is None, weight.grad, scale.grad) == (False, None, None)


def test_a_lists_backward_runs_inside_autocast(device):
    weights = moe_gemm.quantize(inputs.normal(2, 16, 16, dtype=torch.bfloat16), "fp8")
    x = inputs.normal(8, 16, dtype=torch.bfloat16).requires_grad_()
    y = moe_gemm.grouped_linear_list(x.chunk(2), [weights[0], weights[1]], cat=True).sum()
    (expected,) = torch.autograd.grad(y, x, retain_graph=True)
    with torch.autocast(device.type, torch.bfloat16):
        assert torch.equal(torch.autograd.grad(y, x)[0], expected)
