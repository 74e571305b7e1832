"""Rounding by search: compare a fraction with a format's values and pick a neighbour.

Only the independent fields of a Format are read. Finite results are fractions, except that zeros are the
floats 0.0 and -0.0, which carry a sign. Inf and NaN are floats too.
"""

import bisect
import functools
import math
from fractions import Fraction


def magnitude_of(index, format):
    """The value of a code without sign or padding, as if none were reserved and the exponent had no end."""
    field, mantissa = divmod(index, 2**format.mantissa_bits)
    fraction = Fraction(mantissa, 2**format.mantissa_bits)
    if field == 0 and format.subnormals:
        return fraction * Fraction(2) ** (1 - format.bias)
    return (1 + fraction) * Fraction(2) ** (field - format.bias)


def sign_bit(format):
    return 2 ** (format.exponent_bits + format.mantissa_bits)


def finite_count(format):
    """How many magnitudes are finite."""
    reserved = {"ieee": 2**format.mantissa_bits, "nan": 1, "fnuz": 0, "none": 0}[format.specials]
    return sign_bit(format) - reserved


def largest(format):
    return magnitude_of(finite_count(format) - 1, format)


def decode(code, format):
    negative, index = divmod(code >> format.padding_bits, sign_bit(format))
    if format.specials == "fnuz" and negative and index == 0:
        return math.nan
    if index < finite_count(format):
        value = magnitude_of(index, format) or 0.0
    elif format.specials == "ieee" and index == finite_count(format):
        value = math.inf
    else:
        return math.nan
    return -value if negative else value


def encode(x, format, rounding="nearest_even", saturate=False, word=0):
    """The code of an int, float or fraction. `word` is the 32 random bits of stochastic rounding."""
    negative = math.copysign(1, x) < 0 if isinstance(x, float) else x < 0
    if x != x or (x < 0 and not format.signed) or (x == 0 and not format.subnormals and not saturate):
        return _nan_code(negative, format)
    last = finite_count(format) - 1
    if abs(x) == math.inf:
        index = last + 1
    else:
        outward = {"toward_zero": False, "up": not negative, "down": negative}.get(rounding)
        index = _neighbour(abs(Fraction(x)), format, rounding, outward, word)
        if outward is False:
            index = min(index, last)
    if index > last:
        if saturate or format.specials == "none":
            index = last
        elif format.specials != "ieee":
            return _nan_code(negative, format)
    if not format.signed or (index == 0 and format.specials == "fnuz"):
        negative = False
    return (index + negative * sign_bit(format)) << format.padding_bits


def rounded(x, format, rounding="nearest_even", saturate=False, word=0):
    """The value that `x` becomes in a format."""
    return decode(encode(x, format, rounding, saturate, word), format)


def _neighbour(size, format, rounding, outward, word):
    """The index that a magnitude rounds to. One past the last finite index means overflow."""
    below, low, high = _bracket(size, format)
    if size <= low or below == finite_count(format):
        return below
    part = (size - low) / (high - low)
    if rounding == "nearest_even":
        # Even in units of the step. Without a mantissa that is the larger power of two.
        goes_up = part > 0.5 or (part == 0.5 and low / (high - low) % 2 == 1)
    elif rounding == "nearest_away":
        goes_up = part >= 0.5
    elif rounding == "stochastic":
        goes_up = part + Fraction(word, 2**32) >= 1
    else:
        goes_up = outward
    return below + goes_up


@functools.lru_cache(maxsize=1 << 12)
def _bracket(size, format):
    """The last index whose value is at most `size` (or index 0), its value, and the next value."""
    step = 2**format.mantissa_bits
    field = max(bisect.bisect_right(_binade_starts(format), size) - 1, 0)
    start, end = _binade_starts(format)[field], magnitude_of((field + 1) * step, format)
    # The values of one binade are evenly spaced.
    below = min(field * step + max((size - start) * step // (end - start), 0), finite_count(format))
    return below, magnitude_of(below, format), magnitude_of(below + 1, format)


@functools.cache
def _binade_starts(format):
    return [
        magnitude_of(field << format.mantissa_bits, format) for field in range(2**format.exponent_bits + 1)
    ]


def _nan_code(negative, format):
    if format.specials == "none":
        raise ValueError(f"{format.name} has no NaN")
    if format.specials == "fnuz":
        return sign_bit(format) << format.padding_bits
    quiet = 2 ** (format.mantissa_bits - 1) if format.specials == "ieee" else 0
    return (
        finite_count(format) + quiet + (negative and format.signed) * sign_bit(format)
    ) << format.padding_bits
