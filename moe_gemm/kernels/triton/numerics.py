"""Conversions between number formats, inside kernels."""

import triton
import triton.language as tl

from moe_gemm.kernels.triton import target

INTERPRETED = tl.constexpr(target.INTERPRETED)


@triton.jit
def narrow(value, DTYPE: tl.constexpr):
    """Rounds to the nearest even."""
    if INTERPRETED and DTYPE == tl.bfloat16:  # the interpreter's own cast truncates
        bits = value.to(tl.float32).to(tl.uint32, bitcast=True)
        bits = tl.where((bits & 0x7FFFFFFF) > 0x7F800000, 0x7FC00000, bits)
        bits = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
        result = bits.to(tl.uint16).to(tl.bfloat16, bitcast=True)
    else:
        result = value.to(DTYPE)
    return result


@triton.jit
def magnitude(value):
    """|value| as integers of the same order, in which NaN is the largest, so a maximum keeps it."""
    return value.to(tl.float32).to(tl.int32, bitcast=True) & 0x7FFFFFFF


@triton.jit
def decode_fp8(byte, FNUZ: tl.constexpr):
    """e4m3 bytes to fp16, which holds them exactly."""
    bits = byte.to(tl.uint16)
    is_nan = bits == 0x80 if FNUZ else (bits & 0x7F) == 0x7F
    bits = tl.where(is_nan, 0x7E00, ((bits & 0x80) << 8) | ((bits & 0x7F) << 7))
    # The fields line up with fp16's, subnormals included; only the exponent's bias differs.
    return bits.to(tl.uint16).to(tl.float16, bitcast=True) * (128.0 if FNUZ else 256.0)


@triton.jit
def encode_fp8(value, FNUZ: tl.constexpr):
    """fp32 within e4m3's range, or NaN, to the byte of the nearest even."""
    BIAS: tl.constexpr = 8 if FNUZ else 7
    bits = magnitude(value)
    normal = ((bits + 0x7FFFF + ((bits >> 20) & 1)) >> 20) - ((127 - BIAS) << 3)
    # Adding a power of two whose last place is the smallest subnormal does the rounding.
    subnormal = (tl.abs(value) + (1 << (21 - BIAS))).to(tl.int32, bitcast=True) & 0xF
    code = tl.where(bits < ((128 - BIAS) << 23), subnormal, normal)
    sign = (value.to(tl.int32, bitcast=True) >> 24) & 0x80
    if FNUZ:
        code = tl.where(bits > 0x7F800000, 0x80, tl.where(code == 0, 0, code | sign))
    else:
        code = tl.where(bits > 0x7F800000, 0x7F, code | sign)
    return code.to(tl.uint8)


@triton.jit
def scaled_fp8(value, scale, inverse, DTYPE: tl.constexpr, FNUZ: tl.constexpr):
    """`value / scale` in FP8, or as its byte. It saturates."""
    # One Newton step rounds as a division does, at a fraction of its cost.
    quotient = value * inverse
    quotient = tl.fma(tl.fma(-quotient, scale, value), inverse, quotient)
    if DTYPE == tl.uint8:
        LARGEST: tl.constexpr = 240.0 if FNUZ else 448.0
        codes = encode_fp8(tl.clamp(quotient, -LARGEST, LARGEST, tl.PropagateNan.ALL), FNUZ)
    else:
        codes = quotient.to(DTYPE)
    return codes
