"""fprop, dgrad and wgrad on any group sizes, shapes and strides."""

from dataclasses import replace
from functools import partial

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import moe_gemm
from moe_gemm import ops
from tests.conformance import cases
from tests.support import checks, inputs, machine, oracles
from tests.support.machine import sized
from tests.support.memory import Guarded

TILES = (16, 32, 64, 128, 192, 256)
EDGES = [tile + off for tile in TILES for off in (-1, 0, 1)]

group_sizes = st.lists(
    st.sampled_from([0, *EDGES]) | st.integers(0, 9), min_size=1, max_size=sized(4, 12)
)
aligned_widths = st.integers(1, sized(17, 70)).map(lambda eighths: 8 * eighths)
any_widths = st.integers(1, sized(70, 300))
tails = st.sampled_from([0, 1, 130])


@given(sizes=group_sizes, n=aligned_widths, k=aligned_widths, tail=tails)
def test_integer_inputs_give_exact_results(backend, dtype, sizes, n, k, tail):
    cases.build("stacked", dtype, sizes, n, k, tail=tail, backend=backend).check()


@given(sizes=group_sizes, n=aligned_widths, k=aligned_widths)
def test_random_inputs_are_within_twice_torchs_error(backend, dtype, sizes, n, k):
    cases.build("stacked", dtype, sizes, n, k, make=inputs.normal, backend=backend).check()


def relaid(case, **layouts):
    tensors = {
        name: inputs.laid_out(tensor, layouts.get(name, "contiguous"))
        for name, tensor in case.tensors.items()
    }
    return replace(
        case, tensors=tensors, dy=inputs.laid_out(case.dy, layouts.get("dy", "contiguous"))
    )


@given(sizes=group_sizes, n=any_widths, k=any_widths, layout=st.sampled_from(inputs.LAYOUTS))
@pytest.mark.parametrize("operand", ["x", "weight"])
def test_any_shape(backend, half, operand, sizes, n, k, layout):
    if machine.ON_GPU:  # few distinct kernels: Triton builds one for each mix of alignments
        n, k = n | 1, k | 1
    case = cases.build("stacked", half, sizes, n, k, backend=machine.for_unaligned(backend))
    relaid(case, **{operand: layout}).check()


@pytest.mark.parametrize("layout", inputs.LAYOUTS[1:])
@pytest.mark.parametrize("operand", ["x", "weight", "bias", "dy"])
def test_any_strides(backend, half, operand, layout):
    aligned = layout == "padded" or (operand, layout) == ("weight", "transposed")
    backend = backend if aligned else machine.for_unaligned(backend)
    relaid(cases.build("stacked", half, backend=backend), **{operand: layout}).check()


def test_one_weight_expanded_to_every_group(backend, half):
    case = cases.build("stacked", half, backend=machine.for_unaligned(backend))
    case.tensors["weight"] = case.tensors["weight"][:1].expand(len(cases.SIZES), -1, -1)
    case.check()


@pytest.mark.parametrize("given_as", ["list", "int64", "host", "strided", "offsets", "offset list"])
def test_ways_to_give_group_sizes(backend, half, given_as):
    sizes = inputs.counts(cases.SIZES)
    argument = {
        "list": {"group_sizes": cases.SIZES},
        "int64": {"group_sizes": sizes.long()},
        "host": {"group_sizes": sizes.cpu()},
        "strided": {"group_sizes": sizes.repeat_interleave(2)[1::2]},
        "offsets": {"offsets": sizes.cumsum(0, dtype=torch.int32)},
        "offset list": {"offsets": sizes.cumsum(0).tolist()},
    }[given_as]
    checks.check_exact(
        partial(moe_gemm.grouped_linear, backend=backend, **argument),
        partial(oracles.grouped_linear, sizes=cases.SIZES),
        *inputs.linear_inputs(cases.SIZES, 64, 96, half, tail=3),
    )


@pytest.mark.parametrize(("n", "k"), [(0, 16), (16, 0)])
def test_no_features(backend, half, n, k):
    cases.build("stacked", half, n=n, k=k, backend=backend).check()


@pytest.mark.parametrize("groups", [33, 1025, 4096])
def test_many_groups(backend, half, groups):
    if groups > 33 and not machine.ON_GPU and backend != "reference":
        pytest.skip("too slow without a GPU")
    sizes = (torch.randint(0, 4, (groups,)) ** 2).tolist()
    sizes[-1] = 5
    cases.build("stacked", half, sizes, 16, 32, backend=backend).check()


@pytest.mark.parametrize("num_sms", sized([1, 3], [1, 2, 3, 7, 100_000]))
def test_num_sms_changes_no_result(backend, half, num_sms):
    sizes, n, k = sized(([130, 0, 3, 65], 72, 40), ([*EDGES, 0, 700, 1], 520, 328))
    cases.build("stacked", half, sizes, n, k, tail=300, num_sms=num_sms, backend=backend).check()


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("sizes", "n", "k"),
    [
        pytest.param([*EDGES, 0, 0, *reversed(EDGES)] * 3, 1096, 520, id="tile edges"),
        pytest.param([2500, 0, 3001, 1777, 1, 2048], 2056, 1032, id="large groups"),
        pytest.param([1024] * 8, 2048, 2048, id="whole tiles"),
        pytest.param([0, 6000, 0, 3], 4104, 72, id="short reduction"),
        pytest.param([1, 0, 3, 8, 0, 17, 2, 0], 4096, 2056, id="few rows"),
        pytest.param([5000, 4999, 5001], 64, 72, id="small weights"),
        pytest.param([1500, 0, 2177, 1], 1034, 1023, id="aligned copies"),
    ],
)
def test_several_tiles_for_each_multiprocessor(backend, sizes, n, k):
    cases.build("stacked", torch.bfloat16, sizes, n, k, tail=777, backend=backend).check()


@pytest.mark.gpu
def test_long_sums_keep_fp32_precision(backend, dtype):
    options = {"make": inputs.normal, "backend": backend}
    cases.build("stacked", dtype, [3000, 100], 256, 2048, **options).check()


@pytest.mark.gpu
def test_large_fp32_products_keep_every_bit_and_infinities(device):
    x, eye = torch.randn(4096, 1024, device=device), torch.eye(1024, device=device)
    x *= 2.0 ** torch.randint(-60, 60, x.shape, device=device)
    checks.assert_equal(ops.fprop(x, eye.expand(2, -1, -1), [4000, 96]), x)
    x[7, 3] = -torch.inf
    y = ops.fprop(x, torch.rand(2, 1024, 1024, device=device) + 1, [4000, 96])
    assert y[7].isneginf().all()
    assert y.isfinite().sum() == y.numel() - 1024


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["fprop", "dgrad", "wgrad"])
def test_tf32_is_exact_on_small_integers(name):
    call, expected = product(name, torch.float32, [1500, 0, 2177, 1], 1032, 1024)
    torch.set_float32_matmul_precision("high")
    try:
        checks.assert_equal(call(), expected)
    finally:
        torch.set_float32_matmul_precision("highest")


def product(name, dtype, sizes=cases.SIZES, n=72, k=40):
    """Returns one of the `ops` on integer inputs, and its float64 result."""
    tensors, dy = inputs.linear_inputs(sizes, n, k, dtype, tail=3, bias=False)
    x, weight = tensors.values()
    left, right = {"fprop": (x, weight), "dgrad": (dy, weight), "wgrad": (dy, x)}[name]
    oracle = oracles.wgrad if name == "wgrad" else oracles.grouped_linear
    expected = oracle(
        left.double(), right.double().mT if name == "dgrad" else right.double(), sizes
    )
    return partial(getattr(ops, name), left, right, inputs.counts(sizes)), expected


@pytest.mark.parametrize("layout", ["contiguous", "padded", "transposed"])
@pytest.mark.parametrize("name", ["fprop", "dgrad", "wgrad"])
def test_out_is_filled_and_nothing_around_it(backend, half, name, layout):
    call, expected = product(name, half)
    shape = expected.shape
    strides = inputs.laid_out(torch.empty(shape), layout).stride()
    out = Guarded(shape, half, strides=strides)
    backend = backend if layout in inputs.ALIGNED_LAYOUTS else machine.for_unaligned(backend)
    assert call(out=out.tensor, backend=backend) is out.tensor
    checks.assert_equal(out.tensor, expected)
    out.assert_intact()


def test_wgrad_overwrites_a_dirty_fp32_out(backend, half):
    call, expected = product("wgrad", half)
    out = Guarded(expected.shape, torch.float32)
    call(out=out.tensor, backend=backend)
    checks.assert_equal(out.tensor, expected)
    out.assert_intact()


def test_wgrad_accumulates_in_fp32(backend, dtype):
    shape = sized((cases.SIZES, 72, 40), ([300, 0, 1, 129] * 4, 1032, 520))
    call, expected = product("wgrad", dtype, *shape)
    out = Guarded(expected.shape, torch.float32)
    start = 2.0**20 + inputs.integers(*expected.shape, dtype=torch.float32)  # too fine for 16 bits
    out.tensor.copy_(start)
    for _ in range(2):
        call(out=out.tensor, accumulate=True, backend=backend)
    checks.assert_equal(out.tensor, start + 2 * expected)
    out.assert_intact()


def test_float64_runs_by_default():
    cases.build("stacked", torch.float64, make=inputs.normal).check()


def test_explain_names_the_default_back_end():
    tensors, _ = inputs.linear_inputs(cases.SIZES, 64, 96, torch.bfloat16, bias=False)
    text = str(moe_gemm.explain(*tensors.values(), inputs.counts(cases.SIZES)))
    assert machine.backends()[0] in text.splitlines()[0]
