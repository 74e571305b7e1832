"""The routines of the exp2 models, of Hopper's reciprocal, and of exp and log.

Each replaces vectors `start` to `stop` of an array in place.
"""

import math

from lpemu.formats.lanes import flushed
from lpemu.native.compiler import compiled
from lpemu.native.cpu import LANES
from lpemu.native.simd import (
    Block,
    any_lane,
    convert,
    f32,
    f64,
    floor,
    fma,
    full,
    gather,
    i32,
    load,
    look_up_32,
    minimum,
    store,
    view,
    where,
)
from lpemu.targets.exp2 import Exp2Job
from lpemu.targets.routines import elementary

_QUIET_BIT = 1 << 22


@compiled
def _fixed_point(x: Block, fraction_bits: int) -> tuple[Block, Block]:
    """The whole part and the leading fraction bits of |x|, as int32. Large and NaN inputs count as 256."""
    magnitude = minimum(abs(x), 256)
    whole = floor(magnitude)
    return convert(whole, i32), convert((magnitude - whole) * (1 << fraction_bits), i32)


@compiled
def _product_in_24_bits(a: Block, b: Block) -> Block:
    """The product of two 24-bit integers, rounded to a multiple of 2^23, or of 2^24 from 2^47 on."""
    left, right = convert(a, f32), convert(b, f32)
    # Float32 rounds at those very places from 2^46 up, so smaller products are lifted there.
    lift = where(left * right < 2.0**46, 2.0**46, full(0, f32, 1))
    return fma(left, right, lift) - lift


def rdna(job: Exp2Job, start: int, stop: int) -> None:
    """A cubic over 32 intervals, in fixed point, rounded in stages (AMD's rocjitsu, amdgpu_exp.h)."""
    for place in range(start * LANES, stop * LANES, LANES):
        x = load(job.values, place)
        whole, fraction = _fixed_point(x, 29)
        negative = view(x, i32) >> 31
        whole, fraction = whole ^ negative, fraction ^ negative
        interval, offset = (fraction >> 24) & 31, fraction & 0xFFFFFF
        coarse = offset >> 6
        linear = convert(_product_in_24_bits(look_up_32(job.table, 32, interval), offset) * 2.0**-24, i32)
        curve = (look_up_32(job.table, 64, interval) << 7) + look_up_32(job.table, 96, interval) * coarse
        curve = (curve + 63 + ((curve >> 7) & 1)) >> 7
        high, low = coarse >> 6, coarse & 63
        square = high * high + ((low * ((high << 7) + low)) >> 12)
        quadratic = convert(_product_in_24_bits(curve, square) * 2.0**-23, i32)
        total = look_up_32(job.table, 0, interval) + linear + (quadratic >> 8)
        rounds_up_on_tie = ((total >> 5) & 1) | minimum(quadratic & 255, 1)
        result = view(((whole + 126) << 23) + ((total + 15 + rounds_up_on_tie) >> 5), f32)
        result = where(x < -126, 0, where(abs(x) < 2.0**-24, 1, result))
        if any_lane(~(x < 128)):
            result = where(x != x, view(view(x, i32) | _QUIET_BIT, f32), where(x < 128, result, math.inf))
        store(job.values, place, result)


@compiled
def _hopper(job: Exp2Job, x: Block) -> Block:
    """The table holds the bits of the result for each of the 2^23 inputs in [0, 1)."""
    whole, fraction = _fixed_point(x, 23)
    inverted = (x < 0) & (fraction != 0)
    whole = where(inverted, ~whole, where(x < 0, -whole, whole))
    bits = gather(job.table, 0, where(inverted, fraction ^ 0x7FFFFF, fraction))
    exponent = (bits >> 23) + whole
    bits = where(exponent < 1, 0, where(exponent > 254, 0x7F800000, bits + (whole << 23)))
    return view(where(x != x, 0x7FFFFFFF, bits), f32)


def hopper(job: Exp2Job, start: int, stop: int) -> None:
    for place in range(start * LANES, stop * LANES, LANES):
        store(job.values, place, _hopper(job, load(job.values, place)))


def hopper_gradual(job: Exp2Job, start: int, stop: int) -> None:
    """`ex2.approx.f32` without `.ftz`, which reaches a subnormal result by squaring 2^(x/2)."""
    for place in range(start * LANES, stop * LANES, LANES):
        x = load(job.values, place)
        power = _hopper(job, where(x < -126, x * 0.5, x))
        store(job.values, place, power * where(x < -126, power, 1))


def hopper_reciprocal(job: Exp2Job, start: int, stop: int) -> None:
    """`rcp.approx.ftz.f32`"""
    for place in range(start * LANES, stop * LANES, LANES):
        x = flushed(load(job.values, place))
        interval, offset = view(x, i32) >> 16 & 127, view(x, i32) & 0xFFFF
        # In units of 2^−39. The constant centres the error of the truncation.
        total = convert(gather(job.table, 0, interval), f64) * 2.0**13 + 2023
        total += convert(gather(job.table, 128, interval), f64) * convert(offset, f64)
        total += convert(gather(job.table, 256, interval) * gather(job.table, 384, offset), f64)
        significand = convert(floor(total * 2.0**-15) * 2.0**-24, f32)
        # 1/0, 1/Inf and a result too small to be normal all follow from the signed binade.
        result = flushed(significand / view(view(x, i32) & ~0x7FFFFF, f32))
        store(job.values, place, view(where(x != x, 0x7FFFFFFF, view(result, i32)), f32))


def rounded(job: Exp2Job, start: int, stop: int) -> None:
    for place in range(start * LANES, stop * LANES, LANES):
        store(
            job.values,
            place,
            flushed(convert(elementary.wide_exp2(convert(load(job.values, place), f64)), f32)),
        )


def exp(job: Exp2Job, start: int, stop: int) -> None:
    for place in range(start * LANES, stop * LANES, LANES):
        store(job.values, place, elementary.exp(load(job.values, place)))


def log(job: Exp2Job, start: int, stop: int) -> None:
    for place in range(start * LANES, stop * LANES, LANES):
        store(job.values, place, elementary.log(load(job.values, place)))
