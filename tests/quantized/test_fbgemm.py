"""FBGEMM's names, on small integers, so that every result is exact."""

import pytest
import torch

from moe_gemm.integrations import fbgemm
from tests.support import inputs, oracles
from tests.support.checks import assert_equal

pytestmark = pytest.mark.usefixtures("dirty")

SIZES, M, N, K = [5, 0, 9], 16, 32, 64
G = len(SIZES)


def integers(*shape):
    return inputs.integers(*shape, dtype=torch.bfloat16)


def sizes():
    return inputs.counts(SIZES, torch.int64)


def powers_of_two(*shape):
    return 2 ** inputs.integers(*shape, dtype=torch.float32)


def fp8(*shape):
    """FP8 data, its row scales, and the values that they stand for."""
    data, scale = integers(*shape), powers_of_two(*shape[:-1])
    dtype = fbgemm.quantize_fp8_row(data)[0].dtype
    return data.to(dtype), scale, data.double() * scale[..., None]


def int4(*shape, group_size):
    *lead, n, k = shape
    q = torch.randint(-8, 8, shape, dtype=torch.int8).to(inputs.DEVICE)
    scale = powers_of_two(*lead, -(-k // group_size), n).bfloat16()
    zero = integers(*scale.shape)
    wide_scale, wide_zero = (t.mT.repeat_interleave(group_size, -1)[..., :k] for t in (scale, zero))
    return fbgemm.pack_int4(q), scale, zero, q.double() * wide_scale + wide_zero


def padded(x, weight):
    valid = torch.arange(M, device=x.device) < sizes()[:, None]
    return x.double() @ weight.double().mT * valid[..., None]


@pytest.mark.parametrize("given", [None, "flat", "shaped"])
def test_the_three_stacked_products(given):
    x, weight, dy = integers(M, K), integers(G, N, K), integers(M, N)
    cases = [
        (fbgemm.bf16bf16bf16_grouped_stacked, x, weight, oracles.grouped_linear(x, weight, SIZES)),
        (
            fbgemm.bf16bf16bf16_grouped_grad,
            dy,
            weight.mT,
            oracles.grouped_linear(dy, weight.mT, SIZES),
        ),
        (fbgemm.bf16bf16bf16_grouped_wgrad, dy, x, oracles.wgrad(dy, x, SIZES)),
    ]
    for function, left, right, expected in cases:
        out = torch.full_like(expected, torch.nan) if given else None
        assert_equal(
            function(left, right, sizes(), out.flatten() if given == "flat" else out), expected
        )
        if given:
            assert_equal(out, expected)


def test_wgrad_accumulates_into_fp32():
    x, dy = integers(M, K), integers(M, N)
    output = integers(G, N, K).float()
    expected = output + oracles.wgrad(dy, x, SIZES)
    fbgemm.bf16bf16bf16_grouped_wgrad(dy, x, sizes(), output=output, output_accum=True, num_sms=8)
    assert_equal(output, expected)


def test_16_bit_lists_and_slabs():
    xs, weights = [integers(3, K), integers(7, 32)], [integers(N, K), integers(N, 32)]
    expected = [x @ weight.T for x, weight in zip(xs, weights, strict=True)]
    torch.testing.assert_close(fbgemm.bf16bf16bf16_grouped(xs, weights), expected, rtol=0, atol=0)
    assert_equal(fbgemm.bf16bf16bf16_grouped_cat(xs, weights), torch.cat(expected))
    x, weight = integers(G, M, K), integers(G, N, K)
    assert_equal(fbgemm.bf16bf16bf16_grouped_dynamic(x, weight, sizes()), padded(x, weight))


@pytest.mark.parametrize("scale_shape", [(2, 3), (6,), (2, 3, 1)], ids=str)
def test_dense_fp8(scale_shape):
    (xq, x_scale, x), (wq, w_scale, weight) = fp8(2, 3, K), fp8(N, K)
    bias = integers(N).float()
    y = fbgemm.f8f8bf16_rowwise(xq, wq, x_scale.view(scale_shape), w_scale, bias, False)
    assert y.dtype == torch.bfloat16
    assert_equal(y, x @ weight.T + bias)


def test_grouped_fp8():
    (xq, x_scale, x), (wq, w_scale, weight) = fp8(M, K), fp8(G, N, K)
    expected = oracles.grouped_linear(x, weight, SIZES)
    assert_equal(
        fbgemm.f8f8bf16_rowwise_grouped_stacked(xq, wq, x_scale, w_scale, sizes()), expected
    )

    used = sum(SIZES)
    lists = xq[:used].split(SIZES), wq.unbind(), x_scale[:used].split(SIZES), w_scale.unbind()
    assert_equal(fbgemm.f8f8bf16_rowwise_grouped_cat(*lists), expected[:used])
    parts = fbgemm.f8f8bf16_rowwise_grouped(*lists)
    assert list(map(len, parts)) == SIZES
    assert_equal(torch.cat(parts), expected[:used])

    xq, x_scale, x = fp8(G, M, K)
    y = fbgemm.f8f8bf16_rowwise_grouped_dynamic(xq, wq, x_scale, w_scale, sizes())
    assert_equal(y, padded(x, weight))


@pytest.mark.parametrize(("n", "k", "group_size"), [(32, 256, 128), (7, 77, 32), (16, 47, 32)])
def test_int4_products(n, k, group_size):
    x = integers(M, k)
    wq, scale, zero, weight = int4(G, n, k, group_size=group_size)
    original = wq.clone()
    shuffled, same_scale = fbgemm.preshuffle_i4(wq, scale)
    assert torch.equal(wq, original) and torch.equal(same_scale, scale)
    assert (shuffled.shape, shuffled.dtype) == (wq.shape, torch.int8)
    y = fbgemm.bf16i4bf16_shuffled_grouped(x, shuffled, scale, zero, sizes())
    assert_equal(y, oracles.grouped_linear(x.double(), weight, SIZES))

    expected = x.double() @ weight[2].T
    assert_equal(fbgemm.bf16i4bf16_rowwise(x, wq[2], scale[2].float(), zero[2].float()), expected)
    one, _ = fbgemm.preshuffle_i4(wq[2], scale[2])
    assert_equal(fbgemm.bf16i4bf16_shuffled(x, one, scale[2], zero[2]), expected)


def test_int4_quantizer_follows_fbgemms_formulas():
    x = inputs.normal(5, 160, dtype=torch.bfloat16)
    q, scale, zero = fbgemm.int4_row_quantize_zp(x, 64)
    assert (q.dtype, scale.dtype, scale.shape) == (torch.int8, torch.float32, (3, 5))
    for index, group in enumerate(x.float().split(64, 1)):
        low, high = group.aminmax(dim=1)
        torch.testing.assert_close(scale[index], (high - low) / 15)
        torch.testing.assert_close(zero[index], low + 8 * scale[index])
        steps = (group - low[:, None]) / scale[index, :, None]
        assert_equal(q.split(64, 1)[index], steps.round() - 8)


def test_fp8_quantizer_obeys_the_bound(device):
    a = torch.tensor([[[0.0, 0.0], [1.0, -2.0], [4.0, 100.0]]], device=device)
    q, scale = fbgemm.quantize_fp8_row(a, torch.tensor([8.0], device=device))
    largest = torch.finfo(q.dtype).max
    torch.testing.assert_close(scale * largest, a.new_tensor([[1e-12, 2, 8]]), atol=0, rtol=1e-6)
    torch.testing.assert_close(q.float() * scale[..., None], a.clamp(max=8))


def test_bad_arguments_are_named():
    (xq, x_scale, _), (wq, w_scale, _) = fp8(M, K), fp8(G, N, K)
    with pytest.raises(ValueError, match=r"scale must have shape \[3, 32\]"):
        fbgemm.f8f8bf16_rowwise_grouped_stacked(xq, wq, x_scale, w_scale.T, sizes())
    with pytest.raises(ValueError, match="must have one length"):
        fbgemm.f8f8bf16_rowwise_grouped([xq], [wq[0]], [x_scale], [])
    with pytest.raises(ValueError, match="a flat out must hold"):
        fbgemm.bf16bf16bf16_grouped_stacked(integers(M, K), integers(G, N, K), sizes(), integers(9))
    wq, scale, zero, _ = int4(N, 384, group_size=192)
    with pytest.raises(ValueError, match="w_scale_group must have a row for each group"):
        fbgemm.bf16i4bf16_rowwise(integers(M, 384), wq, scale, zero)
