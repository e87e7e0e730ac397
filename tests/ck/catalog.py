"""The instances that the tests build."""

import itertools
import os

from torch import bfloat16, float16, float32
from torch import float8_e4m3fnuz as fp8

from moe_gemm.kernels.ck.abi import Matrix, Product
from moe_gemm.kernels.ck.instances import LARGE, MEDIUM, SKINNY, SMALL, Formats, Instance, choose
from tests.ck.standin import MI300X

EVERYTHING = os.environ.get("CK_TESTS") == "all"


def fprop(dtype, out_dtype=None):
    return Formats(dtype, out_dtype or dtype, True, True)


def dgrad(dtype, out_dtype=None):
    return Formats(dtype, out_dtype or dtype, True, False)


def wgrad(dtype, out_dtype=None):
    k_major = dtype == fp8
    return Formats(dtype, out_dtype or dtype, k_major, k_major)


# Between them these have each dtype, layout, tile, width, padding and pipeline.
IN_CI = (
    Instance(fprop(float16), SMALL, 8),
    Instance(dgrad(float16), SKINNY, 8),
    Instance(wgrad(float16), SMALL, 8),
    Instance(fprop(bfloat16)),
    Instance(dgrad(bfloat16)),
    Instance(wgrad(bfloat16)),
    Instance(wgrad(bfloat16, float32), SMALL, 8),
    Instance(fprop(fp8, bfloat16)),
    Instance(fprop(fp8, float16), SMALL, 4),
    Instance(dgrad(fp8, bfloat16), SMALL, 16),
    Instance(fprop(fp8, float32), SKINNY, 16, looped=False),
    Instance(fprop(fp8, bfloat16), SKINNY, 16, looped=False, atomic=True),
    Instance(fprop(bfloat16), SKINNY, 8, looped=False),
    Instance(dgrad(bfloat16), MEDIUM, 8, "MNK", "v3", looped=False),
    Instance(wgrad(bfloat16), MEDIUM, 8, "K", looped=False),
    Instance(fprop(fp8, bfloat16), LARGE, 16, "M", looped=False),
)

# Each kind of product, as its formats and whether the groups divide the reduction.
KINDS = [
    *((make(dtype), False) for make in (fprop, dgrad) for dtype in (bfloat16, float16)),
    *((wgrad(dtype, out), True) for dtype in (bfloat16, float16) for out in (dtype, float32)),
    *(
        (make(fp8, out), make is wgrad)
        for make in (fprop, dgrad, wgrad)
        for out in (bfloat16, float16, float32)
    ),
]


def product(formats, ragged_k, groups, m, n, k):
    """A product on packed, aligned tensors that need not exist. It is dense if groups is None."""
    address = 4096
    return Product(
        a=Matrix(address, stride=k if formats.a_k_major else m),
        b=Matrix(address, stride=k if formats.b_k_major else n),
        c=Matrix(address, stride=n),
        sizes=None if groups is None else address,
        groups=groups or 1,
        m=m,
        n=n,
        k=k,
        ragged_k=ragged_k,
    )


def reachable(kinds=KINDS):
    """Every instance that the tile table gives, found on shapes either side of its thresholds."""
    rows, columns = (16, 64, 4096, 4112), (1, 4, 18, 64, 8192, 8208)
    found = {
        choose(product(formats, ragged_k, *shape), formats, MI300X.compute_units, *options).instance
        for formats, ragged_k in kinds
        for shape in itertools.product((None, 2), rows, columns, (1, 4, 18, 64, 4096, 4112))
        for options in itertools.product((None, 8), (False, True))
    }
    return sorted(found, key=str)


def substitute(instance):
    """One of IN_CI that serves whatever this instance does, on any grid; or None."""
    if instance in IN_CI:
        return instance
    general = (
        other
        for other in IN_CI
        if other == Instance(instance.formats, other.tile, other.width)
        and other.width <= instance.width
    )
    return next(general, None)
