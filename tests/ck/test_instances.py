"""Each instance compiles and links for gfx942, and computes the right result."""

import re
from functools import partial

import pytest
import torch

from moe_gemm.kernels import dispatch
from moe_gemm.kernels.ck import build, trial
from moe_gemm.kernels.ck.instances import SKINNY, Choice
from moe_gemm.kernels.contract import Gemm, Wgrad
from tests.ck import catalog, toolchain

INSTANCES = catalog.reachable() if catalog.EVERYTHING else catalog.IN_CI
WGRADS = catalog.reachable([kind for kind in catalog.KINDS if kind[1]])


@pytest.mark.parametrize("instance", INSTANCES, ids=str)
def test_instance(instance):
    binary = build.compile_library(instance, "gfx942")
    check_code(binary)
    for kind, split in uses(instance):
        reference = partial(dispatch.run, backend="reference")
        choice = Choice(instance, workgroups=1, split=split)
        trial.compare(build.load(binary), choice, kind, torch.device("cpu"), reference)


def uses(instance):
    if instance in WGRADS:
        yield Wgrad, 0
    if instance.formats.a_k_major and "M" in instance.padding and not instance.atomic:
        yield Gemm, 0
    if instance.atomic or instance[:2] == (catalog.fprop(catalog.fp8, torch.float32), SKINNY):
        yield Gemm, instance.tile_k


def check_code(binary):
    assert b"libamdhip64.so.6" in toolchain.llvm("llvm-readelf", "--needed-libs", "-", stdin=binary)
    code = toolchain.code_object(binary)
    assert b"v_mfma_f32" in toolchain.llvm(
        "llvm-objdump", "--disassemble-symbols=moe_gemm_ck_product", "-", stdin=code
    )
    notes = toolchain.llvm("llvm-readelf", "--notes", "-", stdin=code).decode()
    (kernel,) = (part for part in notes.split("- .agpr_count") if "moe_gemm_ck_product" in part)
    used = dict(re.findall(r"\.(\w+): +(\d+)", kernel))
    assert (used["vgpr_spill_count"], used["private_segment_fixed_size"]) == ("0", "0")


def test_ci_builds_only_what_the_tile_table_gives():
    assert set(catalog.IN_CI) <= set(catalog.reachable())
