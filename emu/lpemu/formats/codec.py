"""A format's constants in the form that routines take, so that one compiled routine serves every format."""

import functools
from typing import NamedTuple

from lpemu.formats.record import Format

ROUNDINGS = ("nearest_even", "nearest_away", "toward_zero", "up", "down", "stochastic")
NEAREST_EVEN, NEAREST_AWAY, TOWARD_ZERO, UP, DOWN, STOCHASTIC = range(len(ROUNDINGS))


class Codec(NamedTuple):
    """Describes a signed format with subnormals and at most 8 exponent bits, as matrix units take."""

    code_bytes: int
    mantissa_bits: int
    min_exponent: int
    sign_shift: int
    max_code: int
    infinity_code: int  # -1 without one.
    nan_is_negative_zero: bool
    largest: float
    # What an overflow gives without saturation: Inf, NaN, or `largest` if the format has neither.
    overflow: float


@functools.cache
def codec_for(format: Format) -> Codec:
    """Codes with padding are described as the float32 words that they are stored as."""
    return Codec(
        code_bytes=format.code_bytes,
        mantissa_bits=format.mantissa_bits,
        min_exponent=format.min_exponent,
        sign_shift=format.exponent_bits + format.mantissa_bits,
        max_code=format.max_code,
        infinity_code=format.max_code + 1 if format.specials == "ieee" else -1,
        nan_is_negative_zero=format.specials == "fnuz",
        largest=format.max,
        overflow={"ieee": float("inf"), "none": format.max}.get(format.specials, float("nan")),
    )
