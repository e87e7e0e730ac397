"""`quantize` and the weight classes, against the formats' definitions."""

import copy
import pickle

import pytest
import torch

from moe_gemm import linear, quantize, quantized
from moe_gemm.kernels import int4
from moe_gemm.quantized import Fp8Rows, Fp8Weight, Int4Weight
from tests.support import inputs

FORMATS = ["fp8", "int4"]
SHAPES = [(3, 32, 128), (2, 7, 13), (48, 160), (1, 1), (2, 16, 2880)]


def test_plain_order_has_even_k_in_the_low_nibble_in_twos_complement():
    q = torch.tensor([[1, -1, -8, 7, -2]], dtype=torch.int8)
    assert int4.pack(q).tolist() == [[0xF1, 0x78, 0x0E]]
    assert torch.equal(int4.unpack(int4.pack(q), 5, False), q)


def test_shuffled_order_is_the_contracts():
    q = torch.randint(-8, 8, (2, 32, 48), dtype=torch.int8)
    data = int4.shuffle(int4.pack(q))
    words = data.view(torch.int16).view(2, 2, 3, 8, 8)
    n, k = torch.meshgrid(torch.arange(32), torch.arange(48), indexing="ij")
    nibble = n // 8 % 2 + 2 * (k // 8 % 2)
    assert torch.equal((words[:, n // 16, k // 16, n % 8, k % 8] >> 4 * nibble) & 15, q.long() + 8)
    assert torch.equal(int4.unshuffle(data), int4.pack(q))
    assert torch.equal(int4.unpack(data, 48, True), q)


@pytest.mark.parametrize("shape", SHAPES, ids=str)
@pytest.mark.parametrize("group_size", [32, 256])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_int4_is_within_half_a_step_of_each_groups_range(shape, group_size, dtype):
    weight = inputs.normal(*shape, dtype=dtype) + 3  # zero padding would widen a short group
    result = quantize(weight, "int4", group_size=group_size)
    assert (result.shape, result.dtype, result.device) == (weight.shape, dtype, weight.device)
    assert result.scale.dtype == (torch.bfloat16 if dtype == torch.float32 else dtype)
    assert result.shuffled == (shape[-1] % 16 == shape[-2] % 16 == 0)
    errors = (result.dequantize(torch.float64) - weight).abs().split(group_size, -1)
    for group, error in zip(weight.double().split(group_size, -1), errors, strict=True):
        step = (group.amax(-1) - group.amin(-1)) / 15
        zero_rounding = group.abs().amax(-1) / 256
        assert (error.amax(-1) <= torch.maximum(0.51 * step, 0.04 * step + zero_rounding)).all()


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_fp8_has_a_scale_a_row_and_three_bits(shape):
    weight = inputs.normal(*shape, dtype=torch.bfloat16)
    result = quantize(weight, "fp8")
    largest = weight.float().abs().amax(-1)
    torch.testing.assert_close(result.scale, largest / torch.finfo(result.data.dtype).max)
    error = (result.dequantize(torch.float32) - weight).abs()
    assert (error <= weight.float().abs() / 15.9 + result.scale[..., None] / 512).all()


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("elements", [16 * 64, 2 * 48 * 64])
def test_blocks_and_strides_do_not_change_the_result(format, elements, monkeypatch):
    weight = inputs.normal(3, 48, 64, dtype=torch.bfloat16)
    expected = quantize(weight, format, group_size=32).dequantize()
    monkeypatch.setattr(quantized, "_BLOCK_ELEMENTS", elements)
    for layout in inputs.LAYOUTS:
        result = quantize(inputs.laid_out(weight, layout), format, group_size=32)
        assert torch.equal(result.dequantize(), expected)
    assert torch.equal(result[1].dequantize(), expected[1])
    if format == "int4":
        assert torch.equal(result.plain().dequantize(), expected)
        assert torch.equal(result.plain().preshuffled().data, result.data)


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_constant_groups_survive(format, dtype, device):
    weight = torch.tensor([0.0, 1.5, -300], dtype=dtype, device=device)[:, None].expand(3, 64)
    torch.testing.assert_close(quantize(weight, format).dequantize(), weight, rtol=0, atol=1e-7)


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("shape", [(0, 16, 16), (2, 0, 16), (2, 16, 0)], ids=str)
def test_empty_and_meta_weights(format, shape, device):
    assert quantize(torch.empty(shape, device=device), format).dequantize().shape == shape
    assert quantize(torch.empty(shape, device="meta"), format).device.type == "meta"


def test_int4_takes_under_027_of_bf16():
    weight = torch.empty(128, 1536, 2048, dtype=torch.bfloat16, device="meta")
    assert quantize(weight, "int4").nbytes / weight.nbytes == 0.25 + 2 / 128


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
def test_non_finite_weights_are_refused(format, value):
    weight = inputs.normal(2, 16, 48, dtype=torch.bfloat16)
    weight[1, 5, 47] = value
    with pytest.raises(ValueError, match="weight must be finite"):
        quantize(weight, format, group_size=32)


def test_fp16s_whole_range_stays_finite(device):
    ends = torch.linspace(-65504, 65504, 257, device=device).half()
    weight = torch.cartesian_prod(ends, ends).repeat(1, 16)
    error = quantize(weight, "int4", group_size=32).dequantize().float() - weight
    assert error.abs().max() < 256
    for value in (torch.inf, -torch.inf, torch.nan):
        weight[0, 0] = value
        with pytest.raises(ValueError, match="weight must be finite"):
            quantize(weight[:1], "int4")


def test_a_pickle_holds_the_plain_order_and_a_copy_keeps_its_own():
    weight = quantize(inputs.normal(2, 16, 32, dtype=torch.bfloat16), "int4")
    stored, clone = pickle.loads(pickle.dumps(weight)), copy.deepcopy(weight)
    assert not stored.shuffled and torch.equal(stored.data, int4.unshuffle(weight.data))
    assert clone.shuffled and torch.equal(clone.data, weight.data)
    assert clone.data.data_ptr() != weight.data.data_ptr()


FP8 = torch.zeros(2, 4, 8).to(torch.float8_e4m3fn)
NIBBLES, SCALE = torch.zeros(2, 4, 32, dtype=torch.uint8), torch.ones(2, 2, 4)


@pytest.mark.parametrize(
    ("message", "call"),
    [
        ("format must be", lambda: quantize(SCALE, "int8")),
        ("group_size must be", lambda: quantize(SCALE, "int4", group_size=48)),
        ("group_size must be", lambda: quantize(SCALE, "int4", group_size=32.0)),
        (r"weight must be \[G,N,K\]", lambda: quantize(SCALE[0, 0], "int4")),
        ("weight must be torch.bfloat16", lambda: quantize(NIBBLES, "int4")),
        ("weight must be a tensor", lambda: quantize(quantize(SCALE, "int4"), "int4")),
        ("meta device", lambda: quantize(SCALE.to("meta"), "int4", device="cpu")),
        ("device must be a device", lambda: quantize(SCALE, "int4").to(torch.float16)),
        (r"scale must have shape \[2, 4\]", lambda: Fp8Weight(FP8, torch.ones(4, 2))),
        ("scale must be torch.float32", lambda: Fp8Rows(FP8, torch.ones(2, 4).half())),
        ("scale must be on", lambda: Fp8Rows(FP8, torch.ones(2, 4, device="meta"))),
        ("data must be torch.float8", lambda: Fp8Weight(FP8.float(), torch.ones(2, 4))),
        ("data must have 31 bytes", lambda: Int4Weight(NIBBLES, SCALE, SCALE, 32, 62)),
        ("zero must have shape", lambda: Int4Weight(NIBBLES, SCALE, SCALE.mT, 32, 64)),
        ("divisible by 16", lambda: Int4Weight(NIBBLES, SCALE, SCALE, 32, 64, True)),
    ],
)
def test_bad_arguments_are_named(message, call):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


@pytest.mark.parametrize("format", FORMATS)
def test_weights_are_passed_to_and_made_in_a_compiled_function(format):
    def twice(x, weight):
        return linear(x, weight) + linear(x, weight.to(x.device))

    x = inputs.normal(5, 64, dtype=torch.bfloat16)
    weight = quantize(inputs.normal(32, 64, dtype=torch.bfloat16), format)
    compiled = torch.compile(twice, fullgraph=True, backend="aot_eager")
    assert torch.equal(compiled(x, weight), twice(x, weight))
