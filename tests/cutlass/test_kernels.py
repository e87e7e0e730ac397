"""Every variant, on the GPU. The conformance suite reaches only those that its shapes call for."""

import contextlib
import types

import pytest
import torch

import moe_gemm
from moe_gemm.kernels import cutlass, dispatch
from moe_gemm.kernels.contract import BuildError
from moe_gemm.kernels.cutlass import tiles
from tests.cutlass.variants import FAMILIES, IDS, VARIANTS
from tests.support import machine
from tests.support.problems import Maker, assert_matches_reference, copied, tensors

pytestmark = pytest.mark.skipif(not machine.ON_HOPPER, reason="needs a Hopper GPU")
PAGE = 2**21


def on_integers(problem):
    """Fast accumulation is compared on small integers, which it adds without loss."""
    if getattr(problem, "fast_accum", False):
        for _, t in tensors(problem):
            if t.dtype == torch.float8_e4m3fn:
                t.copy_(t.float().round())
    return problem


@pytest.mark.parametrize(("family", "tile"), VARIANTS, ids=IDS)
def test_every_tile_matches_the_reference(family, tile, monkeypatch):
    monkeypatch.setattr(tiles, "candidates", lambda work: (tile,))
    every_width = (*range(7, 270, 16), 0, 1, 0, 700, *[3] * 20)
    for sizes, n, k, num_sms in [
        (every_width, 416, 528, None),
        (every_width, 96, 48, 4),
        ((5, 0, 1100, 64), 288, 2064, 2),
    ]:
        problem = on_integers(FAMILIES[family](Maker(sizes, 9, n, k, "cuda")))
        problem = problem._replace(num_sms=num_sms)
        launch = cutlass.plan(problem)
        for _ in range(2):  # the first must leave its tile counter at zero
            assert_matches_reference(launch.run, copied(problem))


CUT = [case for case in VARIANTS if case[0].startswith("wgrad")]


@pytest.mark.parametrize(("family", "tile"), CUT, ids=[IDS[VARIANTS.index(case)] for case in CUT])
def test_long_groups_are_cut_into_parts(family, tile, monkeypatch):
    monkeypatch.setattr(tiles, "candidates", lambda work: (tile,))
    for sizes, n, k, num_sms, cut in [
        ((3, 30001, 0, 70), 264, 136, None, True),
        ((9000, 0, 4100, 13000, 1, 600), 136, 520, 60, True),
        ((900,) * 20, 72, 40, None, False),
    ]:
        problem = FAMILIES[family](Maker(sizes, 9, n, k, "cuda"))._replace(num_sms=num_sms)
        launch, twin = cutlass.plan(problem), copied(problem)
        with monkeypatch.context() as patch:
            patch.setattr(tiles, "_LEAST_CUT_ROWS", 2**31)
            cutlass.plan(whole := copied(problem)).run(whole)
        assert_matches_reference(launch.run, problem, tolerance32=1e-3)
        launch.run(twin)
        assert torch.equal(problem.out, twin.out)
        assert torch.equal(problem.out, whole.out) != cut  # a cut rounds differently


def test_a_graph_cuts_by_the_sizes_of_each_replay():
    problem = Maker((5000,) * 4, 0, 128, 256, "cuda").wgrad()
    run, graph = cutlass.plan(problem).run, torch.cuda.CUDAGraph()
    run(problem)
    with torch.cuda.graph(graph):
        run(problem)
    for sizes in (0, 19990, 10, 0), (100, 0, 3, 700), (9000, 0, 0, 11000):
        problem.sizes.copy_(torch.tensor(sizes))
        assert_matches_reference(lambda _: graph.replay(), problem)


@contextlib.contextmanager
def fenced_page():
    """Device memory with no mapping on either side."""
    from cuda.bindings import driver as cu

    torch.cuda.synchronize()
    kind = cu.CUmemAllocationProp()
    kind.type = cu.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
    access = cu.CUmemAccessDesc()
    access.flags = cu.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE
    for location in (kind.location, access.location):
        location.type = cu.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
        location.id = torch.cuda.current_device()
    reserved, memory = (
        cu.cuMemAddressReserve(3 * PAGE, 0, 0, 0)[1],
        cu.cuMemCreate(PAGE, kind, 0)[1],
    )
    start = int(reserved) + PAGE
    assert not cu.cuMemMap(start, PAGE, 0, memory, 0)[0]
    assert not cu.cuMemSetAccess(start, PAGE, [access], 1)[0]
    interface = {"shape": (PAGE,), "typestr": "|u1", "data": (start, False), "version": 2}
    yield torch.as_tensor(types.SimpleNamespace(__cuda_array_interface__=interface), device="cuda")
    torch.cuda.synchronize()
    cu.cuMemUnmap(start, PAGE)
    cu.cuMemRelease(memory)
    cu.cuMemAddressFree(reserved, 3 * PAGE)


@pytest.mark.parametrize("at_end", [False, True])
@pytest.mark.parametrize("family", ["fprop", "wgrad", "wgrad_gathered", "down_dgrad_swiglu"])
def test_tensors_at_the_edge_of_mapped_memory(family, at_end):
    """A tensor map declares more than its tensor holds, and the hardware must touch none of it."""
    problem = FAMILIES[family](Maker((5, 0, 70), 0, 72, 40, "cuda"))
    with contextlib.ExitStack() as stack:
        for _, t in tensors(problem):
            page = stack.enter_context(fenced_page())
            place = page[PAGE - t.nbytes :] if at_end else page[: t.nbytes]
            t.data = place.view(t.dtype).as_strided(t.shape, t.stride()).copy_(t)
        assert_matches_reference(cutlass.plan(problem).run, problem)


def test_a_graph_and_its_stream_do_not_share_a_tile_counter():
    problem = Maker((500,) * 16, 0, 2048, 512, "cuda").gemm(num_sms=16)
    twin, run = copied(problem), cutlass.plan(problem).run
    run(problem)
    expected, stream, graph = problem.out.clone(), torch.cuda.Stream(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=stream):
        run(problem)
    for _ in range(5):
        problem.out.zero_(), twin.out.zero_()
        torch.cuda.synchronize()
        graph.replay()
        with torch.cuda.stream(stream):
            run(twin)
        torch.cuda.synchronize()
        assert torch.equal(problem.out, expected)
        assert torch.equal(twin.out, expected)


def test_triton_serves_with_one_warning_if_nothing_can_be_built(monkeypatch):
    from moe_gemm.kernels.cutlass import driver

    def fail(*_):
        raise BuildError("no headers")

    p = Maker((5, 70), 0, 64, 64, "cuda").gemm()
    expected = moe_gemm.grouped_linear(p.x, p.weight, p.sizes, backend="triton")
    monkeypatch.setattr(driver, "load", fail)
    dispatch.forget_plans()
    with pytest.warns(UserWarning, match="no headers") as caught:
        results = [moe_gemm.grouped_linear(p.x, w, p.sizes) for w in (p.weight, p.weight.mT)]
    dispatch.forget_plans()
    assert len(caught) == 1
    assert torch.equal(results[0], expected)
