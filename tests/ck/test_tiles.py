"""The tile table, held against CK's own IsSupportedArgument."""

import ctypes
from functools import cache
from pathlib import Path

import pytest
from hypothesis import event, example, given, settings
from hypothesis import strategies as st
from torch import bfloat16, float32

from moe_gemm.kernels.cache import cached_build
from moe_gemm.kernels.ck import build
from moe_gemm.kernels.ck.instances import LARGE, MEDIUM, SKINNY, SMALL, Instance, choose
from moe_gemm.kernels.contract import FP8_ROW_ALIGNMENT
from tests.ck import catalog, standin, toolchain
from tests.ck.catalog import dgrad, fp8, fprop, wgrad

# CK's rules depend on the layouts and the operands' size, and each instance is slow to compile.
KINDS = [
    (fprop(fp8, bfloat16), False),
    (wgrad(fp8, bfloat16), True),
    (dgrad(bfloat16), False),
    (wgrad(bfloat16, float32), True),
]
if catalog.EVERYTHING:
    KINDS = catalog.KINDS


def operator_of(instance):
    return instance._replace(looped=False, atomic=False)


@cache
def ck_check():
    """Returns `supported(instance, product)`."""
    known = sorted({operator_of(instance) for instance in catalog.reachable(KINDS)}, key=str)
    types = ",".join(f"Instance<{instance.template_arguments()}>" for instance in known)
    source = Path(__file__).with_name("supported.hip")
    command = [
        *("-x", "hip", "-std=c++20", "-w", "-fPIC", "--cuda-host-only", "--offload-arch=gfx942"),
        *(f"--rocm-path={toolchain.ROCM}", f"-isystem{toolchain.ROCM / 'include'}"),
        *(f"-I{build.SOURCES}", f"-DINSTANCES={types}", str(source), "-c", "-o", "-"),
    ]
    files = (source, build.SOURCES / "operator.hpp", toolchain.ROCM / "include/ck/ck.hpp")
    binary = cached_build(
        "ck-supported",
        [*command, *(file.read_bytes() for file in files)],
        lambda: toolchain.link(toolchain.llvm("clang++", *command), "-Wl,-Bsymbolic"),
    )
    supported = toolchain.open_library(binary).supported
    supported.restype = ctypes.c_bool
    return lambda instance, p: supported(known.index(operator_of(instance)), ctypes.byref(p))


def chosen(formats, ragged_k, *shape, num_sms=None, atomics=False):
    product = catalog.product(formats, ragged_k, *shape)
    return choose(product, formats, standin.MI300X.compute_units, num_sms, atomics)


lengths = st.builds(
    lambda count, unit, off: max(1, count * unit + off),
    st.integers(1, 64),
    st.sampled_from([1, 16, 128, 256]),
    st.sampled_from([0, 0, 0, 0, 0, -1, 2, 4, 8]),
)


@settings(max_examples=2000)
@example(kind=(fprop(fp8, bfloat16), False), groups=None, shape=(3, 72, 4112), rows=3, num_sms=None)
@given(
    kind=st.sampled_from(KINDS),
    groups=st.sampled_from([None, 1, 8, 256]),
    shape=st.tuples(lengths, lengths, lengths),
    rows=lengths,
    num_sms=st.sampled_from([None, None, 3]),
)
def test_ck_supports_each_group_of_every_choice(kind, groups, shape, rows, num_sms):
    (formats, ragged_k), (m, n, k) = kind, shape
    instance, workgroups, split = chosen(*kind, groups, *shape, num_sms=num_sms)
    event(f"{instance[1:5]}, split: {split > 0}")
    assert 1 <= workgroups <= (num_sms or workgroups)
    if groups is not None and ragged_k:
        k = min(k, rows * FP8_ROW_ALIGNMENT if formats.dtype == fp8 else rows)
    elif groups is not None:
        m = min(m, rows)
    for part in (split, k % split or split) if split else (k,):
        assert ck_check()(instance, catalog.product(formats, ragged_k, groups, m, n, part))

    # CK does not check these for every layout.
    assert "M" in instance.padding or (ragged_k and m % instance.tile.m == 0)
    assert "N" in instance.padding or n % instance.tile.n == 0
    assert "K" in instance.padding or (not ragged_k and k % instance.tile_k == 0)


@pytest.mark.parametrize(
    ("instance", "k"),
    [
        (Instance(dgrad(bfloat16), SMALL, 8), 68),
        (Instance(dgrad(bfloat16), MEDIUM, 8, "MNK", "v3"), 128),
        (Instance(dgrad(bfloat16), MEDIUM, 8, "M", "v3"), 520),
    ],
    ids=["vector too wide", "too short for v3", "not padded"],
)
def test_ck_refuses_a_wrong_choice(instance, k):
    assert ck_check()(instance, catalog.product(instance.formats, False, 1, 128, 128, 512))
    assert not ck_check()(instance, catalog.product(instance.formats, False, 1, 128, 128, k))


@pytest.mark.parametrize(
    ("formats", "shape", "expected"),
    [
        (fprop(bfloat16), (8, 64, 4096, 4096), (SKINNY, 8, "MNK", "v1")),
        (fprop(bfloat16), (8, 512, 512, 512), (SMALL, 8, "MNK", "v1")),
        (fprop(bfloat16), (8, 16384, 4096, 128), (MEDIUM, 8, "MNK", "v1")),
        (fprop(bfloat16), (32, 16384, 2880, 2880), (MEDIUM, 8, "MNK", "v3")),
        (fprop(bfloat16), (8, 16384, 4096, 4096), (MEDIUM, 8, "M", "v3")),
        (fprop(bfloat16), (8, 16384, 4096, 4098), (SMALL, 2, "MNK", "v1")),
        (fprop(fp8, bfloat16), (8, 16384, 4096, 4096), (LARGE, 16, "M", "v1")),
        (fprop(fp8, bfloat16), (None, 1, 7, 13), (SMALL, 1, "MNK", "v1")),
    ],
)
def test_the_table(formats, shape, expected):
    assert chosen(formats, False, *shape).instance[1:5] == expected


def test_a_skinny_dense_fp8_product_is_split_and_atomic_only_on_request():
    skinny = (fprop(fp8, bfloat16), False, None, 4, 1024, 8192)
    plain, atomic = chosen(*skinny), chosen(*skinny, atomics=True)
    assert plain.split == atomic.split == 1024
    assert (plain.instance.atomic, plain.instance.formats.out_dtype) == (False, float32)
    assert (atomic.instance.atomic, atomic.instance.formats.out_dtype) == (True, bfloat16)


@pytest.mark.parametrize("rows", [262_144, 524_288, 2**30])
def test_sizes_are_checked_in_64_bits(rows):
    """CK's own check refuses the first of these, and then overflows."""
    assert "2 GiB" in chosen(wgrad(bfloat16), True, 8, 8192, 8192, rows)
    assert chosen(fprop(bfloat16), False, 8, rows, 128, 8192).instance.tile == MEDIUM
