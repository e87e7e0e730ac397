"""What the back end accepts, and the tile that it picks. No GPU is needed."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from moe_gemm.kernels.cutlass import tiles
from moe_gemm.kernels.cutlass.tiles import Shape
from tests.cutlass.variants import WORKS, work_of
from tests.support.problems import Maker

SMS = 132
FEATURES = st.integers(1, 4096).map(lambda n: 16 * n)


@settings(max_examples=300)
@given(
    st.sampled_from(sorted(WORKS)),
    st.builds(Shape, st.integers(1, 16384), st.integers(1, 10**7), FEATURES, FEATURES),
    st.integers(1, SMS),
)
def test_a_choice_keeps_to_its_multiprocessors(family, shape, sms):
    choice = tiles.choose(WORKS[family], shape, sms)
    if isinstance(choice, str):
        assert WORKS[family].gathered != "none"
    else:
        assert 0 < choice.blocks <= sms
        assert choice.blocks % choice.tile.cluster == 0
        assert choice.band > 0


@pytest.mark.parametrize("family", ["fprop", "up_swiglu", "fp8", "int4_128"])
def test_few_tokens_get_a_narrow_tile_and_many_a_large_one(family):
    few, many = (tiles.choose(WORKS[family], Shape(32, m, 2048, 4096), SMS) for m in (512, 65536))
    assert few.tile.columns <= 64
    assert many.tile.rows * many.tile.columns >= 128 * 192


@settings(max_examples=300)
@given(st.integers(1, 2048), st.integers(1, 10**7), FEATURES, FEATURES, st.integers(1, SMS))
def test_the_partials_of_a_wgrad_are_bounded(groups, rows, n, k, sms):
    choice = tiles.choose(WORKS["wgrad"], Shape(groups, rows, n, k, rows), sms)
    assert choice.most_parts * n * k * 4 <= min(66 * 2**20, rows * (n + k) * 2 / 6)
    assert groups <= 1024 or not choice.most_parts  # the kernel would not have sorted them


def test_a_wgrad_of_few_rows_for_its_weights_has_no_partials():
    assert not tiles.choose(WORKS["wgrad"], Shape(16, 12003, 1024, 1024, 12003), SMS).most_parts


def test_a_wgrad_has_partials_only_if_one_group_can_outlast_the_rest():
    def parts(longest):
        return tiles.choose(WORKS["wgrad"], Shape(128, 131072, 2048, 768, longest), SMS).most_parts

    assert parts(131072) > 1
    assert parts(131072 // 8) == 0  # top-8 routing


def test_a_wide_product_leaves_the_gather_to_a_kernel_of_its_own():
    assert "separate gather" in tiles.choose(WORKS["up_swiglu"], Shape(8, 16384, 28672, 4096), SMS)


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda p: p._replace(x=p.x.float(), weight=p.weight.float()), "torch.float32"),
        (lambda p: p._replace(x=p.x[:, :60], weight=p.weight[..., :60]), "multiples of 16 bytes"),
        (lambda p: p._replace(x=p.x.new_empty(4097)[1:].view(64, 64)), "storage offset 1"),
        (lambda p: p._replace(out=p.out.T), "contiguous rows"),
        (lambda p: p._replace(bias=torch.empty(64, 2, dtype=p.x.dtype).T), "bias"),
    ],
)
def test_a_refusal_names_its_reason(change, reason):
    assert reason in work_of(change(Maker((60, 4), 0, 64, 64, "cpu").gemm()))
