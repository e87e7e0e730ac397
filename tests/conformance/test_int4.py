"""INT4 weights, against the dequantized weight at the 16-bit tolerance."""

from functools import partial

import pytest
import torch

import moe_gemm
from moe_gemm.quantized import Int4Weight
from tests.conformance import cases, formats
from tests.support import checks, inputs, machine, oracles
from tests.support.machine import DEVICE, sized

GROUP_SIZES = [32, 64, 128, 256]


def whole_number_weight(groups, n, k, group_size, dtype, scale_dtype):
    """Returns a weight packed here by the published format, and the values it stands for."""
    q = torch.randint(-8, 8, (groups, n, k))
    shape = groups, -(-k // group_size), n
    scale, zero = torch.randint(1, 3, shape), torch.randint(-3, 4, shape)
    wide_scale, wide_zero = (t.mT.repeat_interleave(group_size, -1)[..., :k] for t in (scale, zero))
    nibbles = torch.nn.functional.pad(q, (0, k % 2)) & 15
    data = (nibbles[..., ::2] | nibbles[..., 1::2] << 4).to(torch.uint8)
    weight = Int4Weight(
        data, scale.to(scale_dtype), zero.to(scale_dtype), group_size, k, False, dtype
    )
    return weight.to(DEVICE), (q * wide_scale + wide_zero).to(DEVICE, torch.float64)


def check_whole_numbers(weight, values, backend, sizes=(17, 0, 5)):
    sizes = list(sizes)
    tensors, dy = inputs.linear_inputs(sizes, *values.shape[1:], weight.dtype, tail=3, bias=False)
    checks.check_exact(
        lambda x: moe_gemm.grouped_linear(x, weight, inputs.counts(sizes), backend=backend),
        lambda x: oracles.grouped_linear(x, values, sizes),
        {"x": tensors["x"]},
        dy,
    )


@pytest.mark.parametrize("group_size", GROUP_SIZES)
def test_every_group_size_with_a_short_last_group(backend, half, group_size):
    weight, values = whole_number_weight(3, 80, 272, group_size, half, half)
    assert weight.preshuffled().shuffled
    check_whole_numbers(weight.preshuffled(), values, backend)


@pytest.mark.parametrize(("n", "k"), [(80, 288), (7, 13), (33, 161)])
def test_the_plain_order(backend, half, n, k):
    weight, values = whole_number_weight(3, n, k, 32, half, half)
    check_whole_numbers(weight, values, machine.for_unaligned(backend))


@pytest.mark.parametrize("scale_dtype", [torch.bfloat16, torch.float32])
def test_scales_in_another_dtype(backend, scale_dtype):
    weight, values = whole_number_weight(3, 64, 256, 128, torch.float16, scale_dtype)
    check_whole_numbers(weight.preshuffled(), values, machine.for_unaligned(backend))


@pytest.mark.parametrize("group_size", GROUP_SIZES)
def test_quantize_is_within_half_a_step(group_size):
    weight = inputs.normal(2, 16, 300, dtype=torch.bfloat16)
    error = (
        moe_gemm.quantize(weight, "int4", group_size=group_size).dequantize(torch.float32) - weight
    )
    for errors, values in zip(
        error.split(group_size, -1), weight.split(group_size, -1), strict=True
    ):
        step = (values.float().amax(-1) - values.float().amin(-1)) / 15
        assert (errors.abs().amax(-1) <= 0.53 * step).all()  # the scale is rounded to bf16


@pytest.mark.parametrize("tokens", sized([1, 33], [1, 8, 9, 16, 33, 64, 65, 256, 3000]))
def test_dense_from_one_token_to_thousands(backend, half, tokens):
    n, k = sized((48, 320), (1040, 2880))
    formats.check_product("linear", "int4", half, [tokens], n, k, backend=backend)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("sizes", "n", "k", "num_sms"),
    [
        ([2500, 0, 3001, 1777, 1, 255, 257], 2064, 1088, None),
        ([1, 0, 3, 8, 0, 17, 2, 0], 2048, 4096, None),
        ([0, 1, 0, 0], 128, 8192, None),
        ([15, 16, 17, 31, 32, 33, 63, 64, 65], 1024, 1024, None),
        ([300, 0, 129, 64], 528, 448, 1),
        ([3, 0, 1, 9], 528, 2048, 7),
    ],
    ids=str,
)
def test_many_tiles_and_split_reductions_are_right_and_repeatable(backend, sizes, n, k, num_sms):
    options = {"make": inputs.normal, "num_sms": num_sms, "backend": backend}
    case = formats.build("stacked", "int4", torch.bfloat16, sizes, n, k, **options)
    first = case.check()
    for _ in range(3):
        checks.assert_all_equal(case.run(), first)


@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize("entry", cases.LAYERS[:2])
def test_layers(backend, half, entry, bias):
    shape = sized((cases.SIZES, 64, 160), ([200, 0, 513, 3], 320, 576))
    formats.build(entry, "int4", half, *shape, bias=bias, backend=backend).check()


def test_a_layer_with_one_weight_quantized(backend, half):
    case = cases.build("moe_experts", half, backend=backend)
    down = moe_gemm.quantize(case.tensors.pop("down_proj"), "int4", group_size=32)
    oracle = case.oracle
    case.call = partial(case.call, down_proj=down)
    case.oracle = lambda index, **t: oracle(index, down_proj=down.dequantize(t["x"].dtype), **t)
    case.check()


def test_a_rows_nan_stays_in_that_row(backend, half):
    case = formats.build("stacked", "int4", half, [5, 3, 70], bias=False, backend=backend)
    clean = case.run()
    case.tensors["x"][6, 3] = case.dy[6, 3] = torch.nan
    for name, tensor in case.run().items():
        assert tensor[6].isnan().all()
        tensor[6] = clean[name][6]
        checks.assert_equal(tensor, clean[name], name)
