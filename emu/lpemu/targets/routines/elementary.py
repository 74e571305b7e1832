"""Elementary functions from float64 series, so that no library or CPU decides a bit.

Each is accurate to about 2^−50, so rounding it to float32 gives the correctly rounded value for all but
about one input in 10^8. They stand in for hardware functions that nobody has modelled.
"""

import math

from lpemu.formats.lanes import wide_exponent_of, wide_power_of_two
from lpemu.native.compiler import compiled
from lpemu.native.simd import Block, convert, f32, f64, fma, full, i32, maximum, minimum, rint, where

LOG2_E = 1.4426950408889634
_LN_2 = 0.6931471805599453
_SQRT_2 = 1.4142135623730951


@compiled
def _exp_minus_one(x: Block) -> Block:
    """For |x| up to ln(2)/2."""
    series = full(1, f64, 1)
    for order in range(14, 1, -1):
        series = fma(series * (1 / order), x, 1)
    return series * x


@compiled
def wide_exp2(x: Block) -> Block:
    """2^x for float64 x, which counts as ±256 beyond that."""
    bounded = maximum(minimum(x, 256), -256)
    whole = rint(bounded)
    return where(
        x != x,
        math.nan,
        (1 + _exp_minus_one((bounded - whole) * _LN_2)) * wide_power_of_two(convert(whole, i32)),
    )


@compiled
def exp(x: Block) -> Block:
    return convert(wide_exp2(convert(x, f64) * LOG2_E), f32)


@compiled
def tanh(x: Block) -> Block:
    doubled = convert(x, f64) * 2
    grown = where(abs(doubled) < _LN_2 / 2, _exp_minus_one(doubled), wide_exp2(doubled * LOG2_E) - 1)
    return convert(grown / (grown + 2), f32)


@compiled
def wide_log(x: Block) -> Block:
    """For float32 x, as float64."""
    wide = convert(x, f64)
    exponent = wide_exponent_of(wide * _SQRT_2)
    significand = wide * wide_power_of_two(-maximum(minimum(exponent, 256), -256))
    ratio, series = (significand - 1) / (significand + 1), full(0, f64, 1)
    for order in range(23, 0, -2):
        series = fma(series, ratio * ratio, 1 / order)
    result = fma(convert(exponent, f64), _LN_2, 2 * ratio * series)
    return where(x == 0, -math.inf, where(x == math.inf, math.inf, where(x > 0, result, math.nan)))


@compiled
def log(x: Block) -> Block:
    return convert(wide_log(x), f32)
