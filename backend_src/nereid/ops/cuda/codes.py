"""Conversions between floats and 8-bit codes, by additions and shifts, which GPUs do fastest."""

import triton
import triton.language as tl

# Floats around this one are 1 apart, so their last bits are an integer in two's complement.
PIVOT = tl.constexpr(1.5 * 2**23)
PIVOT_BITS = tl.constexpr(0x4B400000)


@triton.jit
def from_int8(codes: tl.tensor) -> tl.tensor:
    return (codes.to(tl.int32) + PIVOT_BITS).to(tl.float32, bitcast=True) - PIVOT


@triton.jit
def to_int8(x: tl.tensor) -> tl.tensor:
    """Rounds to int8. Halves go to the even side, as in torch."""
    x = tl.minimum(tl.maximum(x, -127.0), 127.0)
    return (x + PIVOT).to(tl.int32, bitcast=True).to(tl.int8)


@triton.jit
def from_fp8(codes: tl.tensor) -> tl.tensor:
    """Converts the bytes of float8_e4m3fn, a type that sm_80 lacks, to float32."""
    bits = (codes.to(tl.int16) << 7) & ~0x4000
    return bits.to(tl.float16, bitcast=True).to(tl.float32) * 256
