"""Cases in FP8 and INT4."""

from functools import partial

import moe_gemm
from tests.conformance import cases
from tests.support import checks, inputs
from tests.support.memory import dirty_memory

FORMATS = ("full", "frozen fp8", "fp8 training", "int4")
FP8_FORMATS = FORMATS[1:3]

# Errors as a share of a row's norm. Rounding one operand to e4m3 costs 0.027.
LOSSLESS = 0.005  # a rounding to bf16, and the few bits that Hopper's FP8 accumulator drops
FP8_PRODUCT = 0.06
FP8_LAYER = 0.2


def powers_of_two(*shape, dtype):
    """0 or ± a power of two, which FP8 holds exactly, with scales that differ by row and column."""
    values = inputs.integers(*shape, dtype=dtype)
    for dim in range(len(shape))[-2:]:
        along = [1 if other == dim else size for other, size in enumerate(shape)]
        values = values * inputs.integers(*along, dtype=dtype).clamp(max=0).exp2()
    return values


def build(entry, format, dtype, *shape, group_size=128, **options):
    if format == "fp8 training":
        return cases.build(entry, dtype, *shape, precision="fp8", **options)
    case = cases.build(entry, dtype, *shape, **options)
    if format == "full":
        return case
    name = format.removeprefix("frozen ")
    return case.with_quantized(partial(moe_gemm.quantize, format=name, group_size=group_size))


def check_within(case, bound):
    with dirty_memory():
        actual = case.run()
    assert actual["y"].dtype == case.dy.dtype
    for name, exact in case.expected().items():
        checks.assert_rows_within(actual[name], exact, bound, name)
    return actual


def check_product(form, format, dtype, *shape, **options):
    """Checks a product at the 16-bit tolerance, on inputs that lose nothing to FP8."""
    if format in FP8_FORMATS:
        case = build(form, format, dtype, *shape, make=powers_of_two, **options)
        return check_within(case, LOSSLESS)
    make = inputs.normal if format == "int4" else None
    return build(form, format, dtype, *shape, make=make, **options).check()
