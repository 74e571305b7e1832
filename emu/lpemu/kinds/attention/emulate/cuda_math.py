"""The float32 exponentials and logarithms of CUDA 13.0 on Hopper, for LSE and the merge of splits.

`exp` and `log` follow the PTX that nvcc emits for `expf` and `logf`, whose constants these are.
"""

import numpy as np

from lpemu.formats.arrays import Array
from lpemu.formats.fma import fma
from lpemu.targets.exp2 import elementary
from lpemu.targets.exp2_tables import hopper_log2_of_significand


def _floats(*bits: int) -> Array:
    return np.array(bits, np.uint32).view(np.float32)


LN_2, _LOG2_E, _LOG2_E_REST, _LOG2_E_OVER_252 = _floats(0x3F317218, 0x3FB8AA3B, 0x32A57060, 0x3BBB989D)
_LOG_SERIES = _floats(
    0xBE055027, 0x3E1039F6, 0xBDF8CDCC, 0x3E0F2955, 0xBE2AD8B9, 0x3E4CED0B, 0xBE7FFF22, 0x3EAAAA78, 0xBF000000
)
_BITS_OF_TWO_THIRDS = 0x3F2AAAAB


def _with_logarithm_edges(x: Array, result: Array, least: float) -> Array:
    edges = np.where(np.abs(x) < least, -np.inf, np.where(x > 0, np.inf, np.nan))
    return np.where((x >= least) & (x < np.inf), result, edges).astype(np.float32)


def log2(x: Array) -> Array:
    """The instruction `lg2.approx.ftz.f32`. A subnormal counts as zero."""
    bits = x.view(np.int32).astype(np.int64)
    total = ((bits >> 23) - 127 << 36) + hopper_log2_of_significand(bits & 0x7FFFFF)
    # A negative total is inverted instead of negated, and the result is truncated to 24 bits.
    magnitude = np.where(total < 0, ~total, total).astype(np.float64)
    magnitude = (magnitude.view(np.int64) >> 29 << 29).view(np.float64) * 2.0**-36
    return _with_logarithm_edges(
        x, np.where(x == 1, 0, np.where(total < 0, -magnitude, magnitude)), 2.0**-126
    )


def exp(x: Array) -> Array:
    place = np.nan_to_num(np.clip(fma(x, _LOG2_E_OVER_252, 0.5), 0, 1))
    whole = np.floor(place.astype(np.float64) * 252).astype(np.int32) - 126
    fraction = fma(x, _LOG2_E_REST, fma(x, _LOG2_E, -whole))
    result: Array = elementary("hopper", fraction) * (whole + 127 << 23).view(np.float32)
    return result


def log(x: Array) -> Array:
    tiny = x < 2.0**-126
    bits = np.where(tiny, x * np.float32(2**23), x).view(np.int32)
    exponent = bits - _BITS_OF_TWO_THIRDS >> 23
    rest = (bits - (exponent << 23)).view(np.float32) - np.float32(1)
    series = np.full_like(rest, _LOG_SERIES[0])
    for coefficient in _LOG_SERIES[1:]:
        series = fma(series, rest, coefficient)
    result = fma(exponent - 23 * tiny, LN_2, fma(rest * series, rest, rest))
    return _with_logarithm_edges(x, result, 2.0**-149)
