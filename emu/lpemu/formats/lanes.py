"""Decoding and rounding of register blocks, for the routines of matrix units and pipelines."""

import math

from lpemu.formats.codec import NEAREST_AWAY, NEAREST_EVEN, TOWARD_ZERO, UP, Codec
from lpemu.native.compiler import compiled
from lpemu.native.cpu import LANES
from lpemu.native.simd import (
    Block,
    Pointer,
    convert,
    f32,
    f64,
    floor,
    full,
    i32,
    i64,
    load_some,
    maximum,
    minimum,
    pointer_to,
    rint,
    store_some,
    trunc,
    u16,
    view,
    where,
)

SIGN_BIT = -(1 << 31)
EXPONENT_FIELD = 0x7F800000
SMALLEST_NORMAL = 2.0**-126


@compiled
def power_of_two(exponent: Block) -> Block:
    """2^exponent as float32, for int32 exponents from −126 to 127."""
    return view((exponent + 127) << 23, f32)


@compiled
def wide_power_of_two(exponent: Block) -> Block:
    """2^exponent as float64, for int32 exponents from −1022 to 1023."""
    return view(convert(exponent + 1023, i64) << 52, f64)


@compiled
def exponent_of(x: Block) -> Block:
    """The exponent field of a float32, unbiased: −127 for zero and subnormals, 128 for Inf and NaN."""
    return ((view(x, i32) & EXPONENT_FIELD) >> 23) - 127


@compiled
def wide_exponent_of(x: Block) -> Block:
    """The same for a float64: −1023 to 1024, as int32."""
    return (convert(view(x, i64) >> 52, i32) & 0x7FF) - 1023


@compiled
def flushed(x: Block) -> Block:
    """A float32 with subnormals replaced by zeros of their sign."""
    return where(abs(x) < SMALLEST_NORMAL, view(view(x, i32) & SIGN_BIT, f32), x)


@compiled
def to_whole(x: Block, rounding: int) -> Block:
    """Round floats to whole numbers, in any mode but the stochastic one."""
    if rounding == TOWARD_ZERO:
        return trunc(x)
    if rounding == NEAREST_EVEN:
        return rint(x)
    if rounding == NEAREST_AWAY:
        whole = trunc(x)
        return where(abs(x - whole) >= 0.5, whole + trunc((x - whole) * 2), whole)
    return -floor(-x) if rounding == UP else floor(x)


@compiled
def wide_rounded(x: Block, mantissa_bits: int, min_exponent: int, rounding: int) -> Block:
    """Round float64 values to a precision, with gradual underflow and no limit above."""
    step = maximum(wide_exponent_of(x), min_exponent) - mantissa_bits
    return to_whole(x * wide_power_of_two(-step), rounding) * wide_power_of_two(step)


@compiled
def rounded(x: Block, codec: Codec, rounding: int, saturate: bool) -> Block:
    """Round float32 values to the values of a format, to nearest or toward zero."""
    if rounding == NEAREST_EVEN and codec.largest < 2.0**64:
        # Adding a power of two whose last place is the format's step lets the CPU do the rounding.
        bounded = where(abs(x) > 2.0**65, 2.0**65, abs(x))
        binade = maximum(view(bounded, i32) & EXPONENT_FIELD, (codec.min_exponent + 127) << 23)
        anchor = view(binade + ((23 - codec.mantissa_bits) << 23), f32)
        magnitude = (bounded + anchor) - anchor
    elif rounding == NEAREST_EVEN and codec.min_exponent == -126 and codec.mantissa_bits < 23:
        # With float32's exponents, a carry out of the mantissa is the right next binade.
        bits, dropped = view(abs(x), i32), 23 - codec.mantissa_bits
        nearest = (bits + ((1 << (dropped - 1)) - 1) + ((bits >> dropped) & 1)) & -(1 << dropped)
        magnitude = where(x != x, abs(x), view(nearest, f32))
    else:
        magnitude = abs(
            convert(wide_rounded(convert(x, f64), codec.mantissa_bits, codec.min_exponent, rounding), f32)
        )
    if saturate:
        magnitude = where(magnitude > codec.largest, codec.largest, magnitude)
    elif rounding == TOWARD_ZERO:
        magnitude = where(magnitude == math.inf, codec.overflow, minimum(codec.largest, magnitude))
    else:
        magnitude = where(magnitude > codec.largest, codec.overflow, magnitude)
    return view(view(magnitude, i32) | (view(x, i32) & SIGN_BIT), f32)


@compiled
def decoded(codes: Block, codec: Codec) -> Block:
    """The float32 values of int32 codes of at most 16 bits."""
    if codec.min_exponent == -126:
        return view(codes << (23 - codec.mantissa_bits), f32)
    magnitude = codes & ((1 << codec.sign_shift) - 1)
    normal = view((magnitude << (23 - codec.mantissa_bits)) + ((codec.min_exponent + 126) << 23), f32)
    # Read as a normal number, a subnormal code is worth half of (its value plus the smallest normal).
    subnormal = normal + normal - power_of_two(full(codec.min_exponent, i32, 1))
    value = where(magnitude < 1 << codec.mantissa_bits, subnormal, normal)
    value = where(magnitude > codec.max_code, math.nan, value)
    value = where(magnitude == codec.infinity_code, math.inf, value)
    if codec.nan_is_negative_zero:
        value = where(codes == 1 << codec.sign_shift, math.nan, value)
    return view(view(value, i32) | ((codes << (31 - codec.sign_shift)) & SIGN_BIT), f32)


@compiled
def load_values(codes: Pointer, offset: int, count: int, codec: Codec) -> Block:
    """Decode up to LANES codes from bytes. Lanes from `count` on are zero. `offset` counts codes."""
    if codec.code_bytes == 1:
        return decoded(convert(load_some(codes, offset, count), i32), codec)
    if codec.code_bytes == 2:
        return decoded(convert(load_some(pointer_to(codes, 0, u16), offset, count), i32), codec)
    words = load_some(pointer_to(codes, 0, i32), offset, count)
    return view(words & -(1 << (23 - codec.mantissa_bits)), f32)


@compiled
def decode_run(codes: Pointer, offset: int, count: int, codec: Codec, values: Pointer, room: int) -> None:
    """Decode `count` consecutive codes into `values`, and fill the rest of its `room` places with zeros."""
    for index in range(0, room, LANES):
        store_some(values, index, load_values(codes, offset + index, count - index, codec), room - index)
