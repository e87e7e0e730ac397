"""What the conformance suite does not reach: large tiles, split-K, and the ways of failing."""

import logging
import shutil
import subprocess
import sys
import warnings
from functools import cache
from pathlib import Path

import pytest
import torch

import moe_gemm
from moe_gemm import ops
from moe_gemm.kernels import ck, dispatch
from moe_gemm.kernels.ck import build, gpu, instances
from moe_gemm.kernels.contract import BuildError, Gemm
from moe_gemm.quantized import Fp8Rows, Fp8Weight
from tests.ck import catalog, standin
from tests.conformance import cases
from tests.support import checks, inputs, oracles
from tests.support.memory import Guarded, dirty_memory


@pytest.fixture
def one_compute_unit(monkeypatch):
    """Then small products get the large tiles."""
    monkeypatch.setattr(gpu, "describe", lambda device: gpu.Gpu("gfx942", 1))


@pytest.fixture
def chosen(monkeypatch):
    """The choices that the test's calls make."""
    choices, choose = [], instances.choose
    monkeypatch.setattr(instances, "choose", lambda *a: choices.append(choose(*a)) or choices[-1])
    return choices


@pytest.fixture
def first_use(monkeypatch):
    """A process in which CK comes first, as on an AMD GPU, and has built nothing yet."""
    monkeypatch.setattr(ck, "_library", cache(ck._library.__wrapped__))
    monkeypatch.setattr(ck, "_passed", set())
    monkeypatch.setattr(ck, "_failed", {})
    monkeypatch.setattr(dispatch, "_warned", set())
    monkeypatch.setattr(
        dispatch, "_candidates", lambda _, named: (named,) if named else ("ck", "reference")
    )


def gemm(sizes=(70, 0, 5), n=72, k=40):
    tensors, _ = inputs.linear_inputs(sizes, n, k, torch.float16, bias=False)
    x, weight = tensors.values()
    return Gemm(x, weight, inputs.counts(sizes), x.new_empty(len(x), n))


def check_fprop(problem):
    x, weight, sizes = problem[:3]
    expected = oracles.grouped_linear(x.double(), weight.double(), sizes.tolist())
    checks.assert_equal(ops.fprop(x, weight, sizes), expected)


def check_fp8(sizes, n, k, bias):
    """Dense if there is one size. Every partial sum is exact, even in bf16."""

    def operand(kind, *shape):
        data = (torch.rand(shape) < 0.1) * torch.randint(-1, 2, shape)
        return kind(data.to(catalog.fp8), torch.randint(1, 3, shape[:-1]) / 2, torch.bfloat16)

    groups = () if len(sizes) == 1 else (len(sizes),)
    x, weight = operand(Fp8Rows, sum(sizes), k), operand(Fp8Weight, *groups, n, k)
    bias = inputs.integers(*groups, n, dtype=torch.bfloat16) if bias else None
    with dirty_memory():
        if groups:
            y = moe_gemm.grouped_linear(x, weight, inputs.counts(sizes), bias, backend="ck")
        else:
            y = moe_gemm.linear(x, weight, bias, backend="ck")
    wide_x, wide_weight = x.dequantize(torch.float64), weight.dequantize(torch.float64)
    wide_bias = None if bias is None else bias.double().view(-1, n)
    checks.assert_equal(
        y, oracles.grouped_linear(wide_x, wide_weight.view(-1, n, k), sizes, wide_bias)
    )


def test_the_medium_tile_on_v3(one_compute_unit, chosen):
    cases.build("ops", torch.bfloat16, [257, 0, 127], 520, 136, backend="ck").check()
    assert (instances.MEDIUM, "v3") in [(c.instance.tile, c.instance.pipeline) for c in chosen]


def test_wgrad_checks_only_its_ragged_dimension(one_compute_unit, chosen):
    cases.build("ops", torch.bfloat16, [129, 0, 1, 64], 256, 128, backend="ck").check()
    assert "K" in [choice.instance.padding for choice in chosen]


def test_the_large_tile(one_compute_unit, chosen):
    check_fp8([300, 0, 131], 512, 2176, bias=True)
    assert [choice.instance.tile for choice in chosen] == [instances.LARGE]


@pytest.mark.parametrize("atomic", [False, True])
@pytest.mark.parametrize(("m", "n", "k", "bias"), [(1, 64, 2048, False), (19, 72, 3088, True)])
def test_split_k(monkeypatch, chosen, atomic, m, n, k, bias):
    if atomic:
        monkeypatch.setenv("MOE_GEMM_CK_ATOMIC_SPLIT_K", "1")
    check_fp8([m], n, k, bias)
    assert [(choice.split > 0, choice.instance.atomic) for choice in chosen] == [(True, atomic)]


@pytest.mark.parametrize(
    "sizes", [[1100, 0, 0, 3], [0, 1, 2, 0, 17] * 130], ids=["two bands", "groups beyond threads"]
)
@pytest.mark.parametrize("form", ["stacked", "padded"])
def test_the_schedule(form, sizes):
    cases.build(form, torch.float16, sizes, 72, 8, backend="ck").check()


def test_offsets_beyond_32_bits():
    """Only the pages that hold the two weights are touched."""
    problem = gemm([3, 5])
    far = torch.empty(2**31 + 2**20, dtype=torch.float16).as_strided((2, 72, 40), (2**31, 40, 1))
    out = Guarded(problem.out.shape, torch.float16)
    ops.fprop(problem.x, far.copy_(problem.weight), problem.sizes, out=out.tensor, backend="ck")
    checks.assert_equal(out.tensor, ops.fprop(*problem[:3], backend="reference"))
    out.assert_intact()


BAD_SIZES = """
import json, sys, torch
from moe_gemm.kernels import dispatch
from tests.ck import standin, test_backend
sizes, slab = json.loads(sys.argv[1])
problem = test_backend.gemm([40, 40, 40])._replace(sizes=torch.tensor(sizes), slab=slab, num_sms=1)
with standin.installed():
    dispatch.run(problem, "ck")
"""


@pytest.mark.parametrize(
    ("sizes", "slab", "name"),
    [
        ([40, 80, 120], 0, "group_sizes"),
        ([50, -10, 40], 0, "group_sizes"),
        ([1, 2**32 + 1, 1], 0, "group_sizes"),
        ([0, 41, 0], 40, "valid_rows"),
    ],
    ids=str,
)
def test_bad_sizes_fail_an_assertion_on_the_device(sizes, slab, name):
    command = [sys.executable, "-c", BAD_SIZES, str([sizes, slab])]
    root = Path(__file__).parents[2]
    result = subprocess.run(command, cwd=root, capture_output=True, text=True, timeout=600)
    assert result.returncode != 0 and f'Assertion `valid && "{name} must' in result.stderr


def test_ck_serves_after_one_comparison(first_use):
    assert ck.plan(gemm()).verify is not None
    assert dispatch.plan(gemm()).backend == "ck"
    assert ck.plan(gemm([100, 1, 9])).verify is None


def test_the_comparison_leaves_the_seed_alone(first_use):
    problem, state = gemm(), torch.get_rng_state()
    dispatch.plan(problem)
    assert torch.equal(state, torch.get_rng_state())


def test_the_comparison_may_wait_where_torch_forbids_syncs(first_use, monkeypatch):
    modes, when_waiting = [2], []
    monkeypatch.setattr(torch.cuda, "get_sync_debug_mode", lambda: modes[-1])
    monkeypatch.setattr(torch.cuda, "set_sync_debug_mode", modes.append)
    monkeypatch.setattr(torch.Tensor, "cpu", lambda t: when_waiting.append(modes[-1]) or t)
    dispatch.plan(gemm())
    assert (when_waiting, modes[-1]) == ([0], 2)


def test_an_unchecked_kernel_stays_out_of_a_capture(first_use, monkeypatch):
    with monkeypatch.context() as capture:
        capture.setattr(gpu, "capturing", lambda: True)
        assert "graph capture" in dispatch.plan(gemm()).declined["ck"]
    dispatch.plan(gemm())
    monkeypatch.setattr(gpu, "capturing", lambda: True)
    assert dispatch.plan(gemm()).backend == "ck"


def edit_sources(monkeypatch, folder, old, new):
    sources = shutil.copytree(build.SOURCES, folder / "ck")
    text = (sources / "product.hpp").read_text()
    assert text.count(old) == 1
    (sources / "product.hpp").write_text(text.replace(old, new))
    monkeypatch.setattr(build, "SOURCES", sources)


def check_falls_back(reason):
    with pytest.warns(UserWarning, match=f"(?s)falls back from ck.*{reason}"):
        check_fprop(gemm())
    with warnings.catch_warnings(action="error"):
        check_fprop(gemm([100, 1, 9]))
    with pytest.raises(BuildError, match=reason):
        dispatch.plan(gemm(), "ck")


def test_a_kernel_without_its_barrier_is_caught(first_use, monkeypatch, tmp_path):
    edit_sources(monkeypatch, tmp_path, "ck::block_sync_lds();", "")
    check_falls_back("differs from the reference")


def test_a_failed_build_is_announced_and_tried_once(first_use, monkeypatch, tmp_path, caplog):
    edit_sources(monkeypatch, tmp_path, '#include "operator.hpp"', '#include "moved.hpp"')
    with caplog.at_level(logging.WARNING):
        check_falls_back("'moved.hpp' file not found")
    assert caplog.text.count("is compiling a CK kernel") == 1


def test_a_refused_launch_leaves_torch_no_error_to_find(first_use, monkeypatch):
    runtime = standin.runtime()
    monkeypatch.setattr(runtime, "standin_bind", lambda handle, code: None)
    check_falls_back("does not run.*invalid device function")
    assert runtime.hipGetLastError() == 0


def test_a_missing_rocm_is_named(first_use, monkeypatch, tmp_path):
    monkeypatch.setenv("ROCM_PATH", str(tmp_path))
    check_falls_back("set ROCM_PATH")


@pytest.mark.parametrize(
    ("architecture", "dtype", "reason"),
    [
        ("gfx942", torch.float32, "not torch.float32"),
        ("gfx942", torch.float8_e4m3fn, "not torch.float8_e4m3fn "),
        ("gfx90a", torch.float8_e4m3fnuz, "not torch.float8_e4m3fnuz"),
        ("gfx1100", torch.float16, "not gfx1100"),
    ],
)
def test_what_ck_declines(monkeypatch, architecture, dtype, reason):
    monkeypatch.setattr(gpu, "describe", lambda device: gpu.Gpu(architecture, 100))
    problem = gemm()
    with pytest.raises(RuntimeError, match=reason):
        dispatch.plan(
            problem._replace(x=problem.x.to(dtype), weight=problem.weight.to(dtype)), "ck"
        )
