"""Block scaling of one row at a time, in fractions, straight from the definitions."""

import math
from fractions import Fraction

from reference import rounding as scalar


def floor_log2(x):
    """By comparison: a float logarithm says 8 for the number just under 256."""
    exponent = 0
    while Fraction(2) ** exponent > x:
        exponent -= 1
    while Fraction(2) ** (exponent + 1) <= x:
        exponent += 1
    return exponent


def ideal_scale(peak, format, rule):
    if peak == 0:
        return 0
    if rule in ("rceil", "nearest"):
        return peak / scalar.largest(format)
    binade = Fraction(2) ** floor_log2(peak)
    if rule == "ceil" and peak > binade:
        binade *= 2
    if rule == "even" and round(peak / binade * 2**format.mantissa_bits) == 2 ** (format.mantissa_bits + 1):
        binade *= 2
    return binade / Fraction(2) ** floor_log2(scalar.largest(format))


def quantize_block(values, format, scale_format, rule, tensor_scale=1, rounding="nearest_even", words=None):
    """The element codes and the scale code of one block of floats."""
    if not all(map(math.isfinite, values)):
        return [0] * len(values), scalar.encode(math.nan, scale_format)
    peak = max(abs(Fraction(value)) for value in values) / Fraction(tensor_scale)
    least = scalar.magnitude_of(1 if scale_format.subnormals else 0, scale_format)
    wanted = max(ideal_scale(peak, format, rule), least)
    scale_code = scalar.encode(
        wanted, scale_format, "up" if rule == "rceil" else "nearest_even", saturate=True
    )
    scale = scalar.decode(scale_code, scale_format) * Fraction(tensor_scale)
    codes = [
        scalar.encode(Fraction(value) / scale if value else value, format, rounding, True, word)
        for value, word in zip(values, words or [0] * len(values), strict=True)
    ]
    return codes, scale_code


def quantize_row(
    values, block, format, scale_format, rule, tensor_scale=1, rounding="nearest_even", words=None
):
    """The element codes and the scale codes of a row, whose last block may be short."""
    codes, scale_codes = [], []
    for start in range(0, len(values), block):
        part = slice(start, start + block)
        block_codes, scale_code = quantize_block(
            values[part], format, scale_format, rule, tensor_scale, rounding, words and words[part]
        )
        codes += block_codes
        scale_codes.append(scale_code)
    return codes, scale_codes


def dequantize_row(codes, scale_codes, block, format, scale_format, tensor_scale=1):
    """The exact values."""
    return [
        scalar.decode(code, format)
        * scalar.decode(scale_codes[index // block], scale_format)
        * Fraction(tensor_scale)
        for index, code in enumerate(codes)
    ]
