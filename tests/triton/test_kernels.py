"""The paths that small problems do not choose by themselves, against the reference."""

import pytest
import torch

from moe_gemm.kernels import contract, dispatch
from moe_gemm.kernels import triton as backend
from moe_gemm.kernels.activation import Activation
from moe_gemm.kernels.triton import mainloop, matrix, reduce, route, tiles
from moe_gemm.kernels.triton.tiles import Tile
from tests.support import machine
from tests.support.memory import dirty_memory
from tests.support.problems import FAMILIES, OTHERS, PRODUCTS, Maker, assert_matches_reference

SMALL = Maker((70, 0, 3), 5, 96, 80, machine.DEVICE)
interpreted = pytest.mark.skipif(machine.ON_GPU, reason="needs the interpreter")


def check(problem):
    with dirty_memory():
        assert_matches_reference(dispatch.plan(problem, "triton").launch.run, problem)


@pytest.mark.parametrize("family", PRODUCTS)
def test_large_tiles(family, monkeypatch):
    if machine.ON_GPU:
        # A separate epilogue may leave anything in the rows of `a` that are in no group.
        tail = 0 if family.startswith("down_dgrad") else 131
        maker = Maker((1500, 0, 1, 127, 2177, 640), tail, 1312, 1056, machine.DEVICE)
    else:
        tile = Tile(32, 128, 64, chunk=64, band=2, tma=True, persistent=True)
        monkeypatch.setattr(tiles, "choose", lambda work, target: tile)
        monkeypatch.setattr(matrix, "_MIN_RAGGED_BYTES", 0)
        maker = SMALL._replace(n=160)
    check(PRODUCTS[family](maker))


@pytest.mark.parametrize("family", ["up_swiglu", "down_dgrad_swiglu", "fp8", "int4_shuffled"])
def test_decode_tiles(family, monkeypatch):
    if not machine.ON_GPU:
        monkeypatch.setattr(tiles, "_TINY", 0)
    n, k = machine.sized((96, 144), (1312, 1056))
    check(PRODUCTS[family](Maker((17, 0, 3), 1, n, k, machine.DEVICE)))


@pytest.mark.parametrize("family", OTHERS)
def test_small_kernels(family):
    check(OTHERS[family](SMALL._replace(sizes=(9, 0, 3), k=77)))


@pytest.mark.parametrize("family", ["group_sum", "quantize_columns"])
def test_tall_groups_are_reduced_in_tiles(family, monkeypatch):
    monkeypatch.setattr(reduce, "_FEW_ROWS", 0)  # which quantization always does
    check(FAMILIES[family](SMALL._replace(sizes=(0, 300, 0, 0, 128, 1, 0))))


@pytest.mark.parametrize(
    ("slots", "experts"), machine.sized([(700, 5), (300, 300)], [(700, 5), (10**6, 16384)])
)
def test_counting_sort(slots, experts, monkeypatch):
    monkeypatch.setattr(route, "_FEW_SLOTS", 0)
    if not machine.ON_GPU:
        monkeypatch.setattr(route, "_chunk_limit", lambda slots, experts: 2)
    check(Maker((0,) * experts, slots, 8, 8, machine.DEVICE).route())


@pytest.mark.parametrize("few", [0, 2**15], ids=["counting", "scanning"])
def test_a_sort_of_many_slots_with_no_rows_for_the_dropped(few, monkeypatch):
    monkeypatch.setattr(route, "_FEW_SLOTS", few)
    p = Maker((0,) * 3, 4500, 8, 8, machine.DEVICE).route()
    kept = int(((p.ids >= 0) & (p.ids < 3)).sum())
    beyond = p.token[kept:], p.row_weights[kept:]
    before = [t.clone() for t in beyond]
    check(p._replace(token=p.token[:kept], row_weights=p.row_weights[:kept]))
    assert all(map(torch.equal, beyond, before))


def test_more_groups_than_one_scan_takes():
    sizes = [0] * machine.sized(600, contract.MAX_GROUPS)
    sizes[1], sizes[31], sizes[32], sizes[513], sizes[-1] = 2, 65, 1, 3, 4
    check(Maker(tuple(sizes), 2, 8, 8, machine.DEVICE).gemm())


@interpreted
@pytest.mark.parametrize("family", ["fprop", "wgrad", "group_sum", "quantize_columns"])
@pytest.mark.parametrize("sizes", [(5, -1, 3), (40, 78, 78), (2**62, 2**62, 2**32 + 1)])
def test_bad_sizes_leave_every_group_empty(family, sizes):
    """The interpreter skips assertions, and so shows what kernels do until one stops them."""
    problem = FAMILIES[family](SMALL)._replace(sizes=torch.zeros(3, dtype=torch.int64))
    run = backend.plan(problem).run
    assert_matches_reference(lambda p: run(p._replace(sizes=torch.tensor(sizes))), problem)


@pytest.mark.parametrize("fp8", [torch.float8_e4m3fn, torch.float8_e4m3fnuz])
def test_every_fp8_code_is_decoded(fp8, device):
    weight = torch.arange(256, dtype=torch.uint8).view(fp8).view(1, 256, 1).to(device)
    x, out = torch.ones(1, 1).to(fp8).to(device), torch.empty(1, 256, device=device)
    problem = contract.Gemm(x, weight, None, out, x_scale=torch.ones(1, device=device))
    backend.plan(problem).run(problem)
    expected = weight.cpu().float().view(1, 256)
    torch.testing.assert_close(out.cpu(), expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("fp8", [torch.float8_e4m3fn, torch.float8_e4m3fnuz])
def test_fp8_ties_round_to_even(fp8, device):
    codes = torch.arange(127 + (fp8 == torch.float8_e4m3fnuz), dtype=torch.uint8).view(fp8).float()
    ties = (codes[1:] + codes[:-1]) / 2
    x = torch.cat([codes, ties, ties.nextafter(codes[1:]), ties.nextafter(codes[:-1])])
    x = torch.stack([x, -x])
    out, scale = torch.empty(x.shape, dtype=fp8, device=device), torch.empty(2, device=device)
    problem = contract.QuantizeRows(x.to(device), out, scale)
    backend.plan(problem).run(problem)
    assert scale.tolist() == [1, 1]
    assert torch.equal(out.cpu().float(), x.to(fp8).float())


@pytest.mark.parametrize("function", ["silu", "gelu", "gelu_tanh", "relu", "relu2"])
def test_derivatives_of_activations(function):
    maker = SMALL._replace(sizes=(9,), tail=0, dtype=torch.float32)
    p = maker.down_dgrad(Activation(function, limit=1.0, up_offset=0.5))
    p.epilogue.h[0] = 1.0  # exactly at the limit
    check(contract.Pointwise(maker.random(9, maker.n), p.out, p.epilogue))


def test_a_failed_build_is_reported_as_one(monkeypatch):
    def fail(*arguments, **options):
        raise OSError("no space left")

    monkeypatch.setattr(route, "Kernel", fail)
    with pytest.raises(contract.BuildError, match="no space left"):
        backend.plan(SMALL.route())


def test_fp32_precision_follows_torch():
    before = torch.get_float32_matmul_precision()
    try:
        for setting, expected in [("high", "tf32"), ("highest", "ieee")]:
            torch.set_float32_matmul_precision(setting)
            assert mainloop._fp32_precision() == expected
    finally:
        torch.set_float32_matmul_precision(before)
