"""Cosine and sine tables for RoPE, with the same bits on every machine.

Libraries' powers, sines and cosines differ in their last bit from CPU to CPU. These come from decimal
arithmetic and from single IEEE operations, so a golden file's bytes do not.
"""

import decimal
import math
import numbers
from fractions import Fraction
from typing import Any

import numpy as np

from lpemu.base.checks import whole_number
from lpemu.formats.arrays import Array, as_array
from lpemu.formats.convert import cast
from lpemu.formats.record import FormatLike, get_format
from lpemu.kinds.rope.problem import WIDEST_HEAD, Pairing, checked_pairing, per_feature
from lpemu.native.float_mode import ieee_mode

LARGEST_ANGLE = 2**31
_DEFAULT_THETA = 10000.0
_HALF_PI = Fraction("3.14159265358979323846264338327950288419716939937510") / 2
# Fewer than 2^31 quarter turns times a piece of this many bits is exact in float64.
_PIECE_BITS, _PIECES = 22, 6
# The series are within 2^−60 of their functions up to π/4.
_SERIES_TERMS = 9


@ieee_mode
def rope_tables(
    positions: Any,
    rotated: int,
    theta: float | None = None,
    format: FormatLike = "bf16",
    pairing: Pairing = "half",
    *,
    frequencies: Any = None,
) -> tuple[Array, Array]:
    """cos and sin, [tokens, rotated], for `positions`: one for each token, or a count to start from 0.

    Pair i turns by position·theta^(−2i/rotated) in float64, with theta 10000 by default, or by
    position·frequencies[i]. Each entry is rounded to float32 and then to `format`, ties to even.
    """
    if whole_number("rotated", rotated, 2, WIDEST_HEAD) % 2:
        raise ValueError(f"rotated must be even, not {rotated}")
    format, pairing = get_format(format), checked_pairing(pairing)
    if not (format.signed and format.subnormals):
        raise ValueError(f"format {format} has no negative values; use fp8, fp16, bf16 or fp32")
    if frequencies is None:
        frequencies = standard_frequencies(int(rotated), _DEFAULT_THETA if theta is None else theta)
    elif theta is not None:
        raise ValueError("theta and frequencies are both given; the one replaces the other")
    rates = as_array(frequencies, "frequencies").astype(np.float64)
    if rates.shape != (rotated // 2,):
        raise ValueError(
            f"frequencies has shape {rates.shape}; it needs one for each of {rotated // 2} pairs"
        )
    angles = _positions(positions)[:, None] * rates
    if not (widest := abs(angles).max()) <= LARGEST_ANGLE:
        raise ValueError(
            f"positions times frequencies reach {widest:g}; they must stay within ±{LARGEST_ANGLE}"
        )
    cos, sin = (cast(table.astype(np.float32), format) for table in cos_and_sin(angles))
    return per_feature(cos, pairing), per_feature(sin, pairing)


def standard_frequencies(rotated: int, theta: float) -> list[float]:
    """The float64 nearest to theta^(−2i/rotated), whose exponent is a float64 too."""
    if not isinstance(theta, numbers.Real):
        raise TypeError(f"theta must be a number, not {theta!r}")
    if not 1 <= float(theta) < math.inf:
        raise ValueError(f"theta must be a finite number from 1 up, not {theta!r}")
    context = decimal.Context(prec=40, rounding=decimal.ROUND_HALF_EVEN, traps=[])
    logarithm = context.ln(decimal.Decimal.from_float(float(theta)))
    exponents = (decimal.Decimal.from_float(-2 * pair / rotated) for pair in range(rotated // 2))
    return [float(context.exp(context.multiply(logarithm, exponent))) for exponent in exponents]


def cos_and_sin(angles: Array) -> tuple[Array, Array]:
    """Within 2^−51 of the true values, for float64 angles up to LARGEST_ANGLE."""
    turns = np.rint(angles / float(_HALF_PI))
    rest, remaining = angles, _HALF_PI
    for index in range(1, _PIECES + 1):
        unit = Fraction(2) ** (1 - index * _PIECE_BITS)
        piece = round(remaining / unit) * unit
        rest, remaining = rest - turns * float(piece), remaining - piece
    square = rest * rest
    cos, sin = np.ones_like(rest), np.ones_like(rest)
    for order in range(2 * _SERIES_TERMS, 0, -2):
        cos = 1 - cos * square / (order * (order - 1))
        sin = 1 - sin * square / (order * (order + 1))
    sin *= rest
    quadrant = turns.astype(np.int64) % 4
    return np.choose(quadrant, [cos, -sin, -cos, sin]), np.choose(quadrant, [sin, cos, -sin, -cos])


def _positions(positions: Any) -> Array:
    if isinstance(positions, numbers.Integral):
        return np.arange(whole_number("the count of positions", positions, 1), dtype=np.float64)
    array = as_array(positions, "positions")
    if array.ndim != 1 or not array.size:
        raise ValueError(f"positions has shape {array.shape}; give a count, or one position for each token")
    return array.astype(np.float64)
