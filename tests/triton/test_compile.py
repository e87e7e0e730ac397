"""The kernels compile for each GPU that the back end claims, into the code that they should."""

import functools
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import machine
from tests.support.problems import PRODUCTS
from tests.triton.compile import TARGETS

pytestmark = pytest.mark.skipif(machine.ON_GPU, reason="on a GPU, the other tests compile and run")
MMA = {"sm_80": "mma.sync", "sm_90": "wgmma.mma_async", "sm_100": "tcgen05.mma", "gfx942": "v_mfma"}


@functools.cache
def compiled(arch):
    output = subprocess.check_output(
        [sys.executable, "-m", "tests.triton.compile", arch],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"TRITON_INTERPRET": "0"},
    )
    return json.loads(output)


def products(arch):
    """The large ones. Where a fusion is declined, the plain product serves."""
    for family in PRODUCTS:
        kernels = compiled(arch)[f"large/{family}"]
        if kernels or not family.startswith(("down_dgrad", "wgrad_")):
            yield family, kernels.get("_gemm") or kernels["_wgrad"]


def uses(kernel, prefix):
    return any(name.startswith(prefix) for name in kernel["instructions"])


@pytest.mark.parametrize("arch", TARGETS)
def test_kernels_fit_in_shared_memory(arch):
    for case, kernels in compiled(arch).items():
        for name, kernel in kernels.items():
            assert kernel["shared"] <= TARGETS[arch].shared, (case, name)


@pytest.mark.parametrize("arch", TARGETS)
def test_products_use_tensor_cores(arch):
    for family, kernel in products(arch):
        if family != "fp32" or arch in ("sm_80", "sm_90"):
            assert uses(kernel, MMA[arch]), family


@pytest.mark.parametrize("arch", TARGETS)
def test_sizes_and_ids_are_asserted_by_name(arch):
    results = compiled(arch)
    assert any("group_sizes" in text for text in results["large/fprop"]["_schedule"]["assertions"])
    assert "top_k_index" in results["large/route"]["_place"]["assertions"][0]
    assert "top_k_index" in results["decode/route"]["_sort_few"]["assertions"][0]


@pytest.mark.parametrize("arch", TARGETS)
def test_other_dimensions_compile_nothing(arch):
    results = compiled(arch)
    others = [case for case in results if case.startswith("other/")]
    assert others
    for case in others:
        assert results[case] == results[case.replace("other/", "large/")], case


def test_ampere_loads_both_operands_asynchronously():
    for family, kernel in products("sm_80"):
        if family in ("fprop", "dgrad", "wgrad", "wgrad_gathered", "up_swiglu"):
            assert uses(kernel, "cp.async") and not uses(kernel, "ld.global.v4"), family


def test_hopper_products_are_pipelined():
    for family, kernel in products("sm_90"):
        assert uses(kernel, "cp.async"), family
        if not family.startswith(("fp32", "fp8", "int4")):
            assert kernel["overlaps_steps"], family  # ptxas serialises them at a call, for one


def test_hopper_waits_for_mmas_that_read_registers():
    """Otherwise the next step overwrites their operand, and the result depends on timing."""
    kernels = [(case, k) for case, found in compiled("sm_90").items() for k in found.values()]
    readers = [(case, kernel) for case, kernel in kernels if kernel["mma_reads_registers"]]
    assert readers
    assert not [case for case, kernel in readers if kernel["overlaps_steps"]]


def test_hopper_kernels_keep_their_tiles_in_registers():
    for case, kernels in compiled("sm_90").items():
        for name, kernel in kernels.items():
            assert kernel["stack"] <= 64, (case, name)  # a few scalars may spill


def test_memory_bound_kernels_move_whole_vectors():
    results = compiled("sm_90")
    for family, name in [
        ("combine", "_combine"),
        ("quantize_rows", "_quantize_rows"),
        ("quantize_columns", "_quantize_columns"),
        ("activate", "_pointwise"),
        ("transpose", "_copy"),
    ]:
        kernel = results[f"large/{family}"][name]
        assert uses(kernel, "ld.global.v4") and uses(kernel, "st.global.v4"), family
