"""Composable Kernel's conversions from float32, by name, with their quirks.

They follow ck_tile's host code in include/ck_tile/core/numeric (ROCm/rocm-libraries). None is a default.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from lpemu.base.checks import look_up
from lpemu.formats.arrays import Array, as_array, code_dtype, codes_of
from lpemu.formats.convert import cast, encode, words_for
from lpemu.formats.record import (
    BF16,
    E4M3FN,
    E4M3FNUZ,
    E5M2,
    E5M2FNUZ,
    E8M0,
    FP32,
    UE4M3,
    UE5M3,
    Format,
    Rounding,
)
from lpemu.native.float_mode import ieee_mode


@dataclass(frozen=True)
class Conversion:
    format: Format
    summary: str
    codes_for: Callable[..., Array]  # Takes float32 values, and then random words if `stochastic`.
    stochastic: bool = False


@ieee_mode
def ck_encode(x: Any, conversion: str, *, seed: int | None = None, random_words: Any = None) -> Array:
    """The codes that one of CK_CONVERSIONS gives. As in C++, other types first become float32."""
    chosen, values = look_up("conversion", conversion, CK_CONVERSIONS), as_array(x)
    if values.dtype != np.float32:
        values = cast(values, FP32)
    words = words_for(values.shape, "stochastic" if chosen.stochastic else conversion, seed, random_words)
    codes = chosen.codes_for(values, words) if chosen.stochastic else chosen.codes_for(values)
    return np.asarray(codes, code_dtype(chosen.format))


def _bf16_keeping_payload(rounding: Rounding, x: Array) -> Array:
    bits = codes_of(x)
    return np.where(np.isnan(x), (bits >> 16) | (bits & 0xFFFF != 0), encode(x, BF16, rounding))


def _bf16_with_one_nan(rounding: Rounding, x: Array) -> Array:
    return np.where(np.isnan(x), 0x7FFF, encode(x, BF16, rounding))


def _fp8(format: Format, x: Array, words: Array | None = None) -> Array:
    if words is None:
        codes = encode(x, format, saturate=True)
    else:
        # CK adds the word's low bits to the bits that a float32 drops; encode() reads a word from the top.
        dropped_bits = FP32.mantissa_bits - format.mantissa_bits
        aligned = np.where(abs(x) < format.min_positive / 2, 0, words << (32 - dropped_bits))
        codes = encode(x, format, "stochastic", saturate=True, random_words=aligned)
    return np.where(np.isnan(x), codes | 0x7F, codes) if format == E5M2 else codes


def _fp8_unclipped(format: Format, x: Array) -> Array:
    return np.where(abs(x) > format.max, encode(np.copysign(np.inf, x), format), _fp8(format, x))


def _scale(format: Format, x: Array) -> Array:
    first = cast(x, Format("four significant bits", FP32.exponent_bits, format.mantissa_bits, FP32.bias))
    codes = np.where(first < format.min_positive, 0, encode(first, format, saturate=True))
    return np.where((x < 0) | ~np.isfinite(x), encode(np.nan, format), codes)


def _fp8_conversions(format: Format) -> dict[str, Conversion]:
    return {
        format.name: Conversion(format, "nearest even; saturates, Inf too", partial(_fp8, format)),
        f"{format}-noclip": Conversion(
            format, "overflows on anything above the largest value", partial(_fp8_unclipped, format)
        ),
        f"{format}-stochastic": Conversion(
            format, "uses the word's low bits; flushes below half a subnormal", partial(_fp8, format), True
        ),
    }


CK_CONVERSIONS: dict[str, Conversion] = {
    "bf16-standard": Conversion(BF16, "mode 0: nearest even", partial(_bf16_keeping_payload, "nearest_even")),
    "bf16-truncate-with-nan": Conversion(
        BF16, "mode 1: truncates; NaN stays NaN", partial(_bf16_keeping_payload, "toward_zero")
    ),
    "bf16-truncate": Conversion(
        BF16, "mode 2, CK's default: the top 16 bits; NaN can become Inf", lambda x: codes_of(x) >> 16
    ),
    "bf16-standard-cnan": Conversion(
        BF16, "modes 3 and 5: nearest even; NaN is 7FFF", partial(_bf16_with_one_nan, "nearest_even")
    ),
    "bf16-rta": Conversion(
        BF16, "mode 4: ties away from zero; NaN is 7FFF", partial(_bf16_with_one_nan, "nearest_away")
    ),
    "e8m0-exponent": Conversion(
        E8M0, "the exponent field: rounds down and drops the sign", lambda x: (codes_of(x) >> 23) & 0xFF
    ),
    **{
        f"{format}-scale": Conversion(format, "saturates; rounds subnormals twice", partial(_scale, format))
        for format in (UE4M3, UE5M3)
    },
    **_fp8_conversions(E4M3FN),
    **_fp8_conversions(E4M3FNUZ),
    **_fp8_conversions(E5M2),
    **_fp8_conversions(E5M2FNUZ),
}
