"""The search of `rounding.py` over whole arrays, so that every code of the wider IEEE formats can be tried.

It lists a format's values and looks inputs up in the list. Every float64 operation here is exact.
"""

import functools
import itertools

import numpy as np

from reference import rounding as scalar


@functools.cache
def magnitudes(format):
    """Every finite magnitude, and the one that would follow the largest."""
    step = 2**format.mantissa_bits
    starts = [
        float(scalar.magnitude_of(index, format)) for index in range(0, scalar.finite_count(format) + 1, step)
    ]
    binades = [low + (high - low) / step * np.arange(step) for low, high in itertools.pairwise(starts)]
    return np.concatenate([*binades, starts[-1:]])


def boundaries(format, dtype):
    """Every finite value and midpoint, and the floats on both sides of each, in both signs."""
    values = magnitudes(format)
    points = np.concatenate([values[:-1], (values[:-1] + values[1:]) / 2]).astype(dtype)
    x = np.concatenate([points, np.nextafter(points, dtype(0)), np.nextafter(points, dtype("inf"))])
    return np.concatenate([x, -x])


def encode_in_every_mode(x, format, words):
    """The codes of `x` for each (rounding, saturate). Magnitudes must lie below the last of `magnitudes`."""
    assert format.specials == "ieee" and format.signed and format.subnormals
    values, size, negative = magnitudes(format), abs(x).astype(np.float64), np.signbit(x)
    below = np.searchsorted(values, size, side="right") - 1
    excess, step = size - values[below], values[below + 1] - values[below]
    goes_up = {
        "nearest_even": (2 * excess > step) | ((2 * excess == step) & (below % 2 == 1)),
        "nearest_away": 2 * excess >= step,
        "toward_zero": False,
        "up": (excess > 0) & ~negative,
        "down": (excess > 0) & negative,
        "stochastic": excess >= step * (1 - words / 2**32),
    }
    sign, last = negative * scalar.sign_bit(format), scalar.finite_count(format) - 1
    return {
        (rounding, saturate): (
            (np.minimum(below + up, last if saturate else last + 1) + sign) << format.padding_bits
        ).astype(np.uint32)
        for rounding, up in goes_up.items()
        for saturate in (False, True)
    }
