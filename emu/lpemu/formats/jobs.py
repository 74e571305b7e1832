"""The arguments of the conversion routines."""

import functools
from typing import NamedTuple

from lpemu.formats.codec import ROUNDINGS, Codec
from lpemu.formats.record import Format
from lpemu.native.arguments import Bytes, F32s, I32s, I64s, U32s


class Encoder(NamedTuple):
    """A format, a rounding and a choice of saturation. Codes here have no sign and no padding."""

    rounding: int
    code_bytes: int
    mantissa_bits: int
    padding_bits: int
    min_exponent: int
    max_code: int
    overflow_code: int
    nan_code: int  # -1 without one.
    sign_bit: int  # 0 without one.
    has_zero: bool
    has_negative_zero: bool
    saturate: bool


@functools.cache
def encoder_for(format: Format, rounding: str, saturate: bool) -> Encoder:
    # Whether it is Inf or NaN, the code that an overflow gives follows the largest finite one.
    beyond = format.max_code + 1
    quiet_bit = 1 << format.mantissa_bits >> 1
    return Encoder(
        rounding=ROUNDINGS.index(rounding),
        code_bytes=format.code_bytes,
        mantissa_bits=format.mantissa_bits,
        padding_bits=format.padding_bits,
        min_exponent=format.min_exponent,
        max_code=format.max_code,
        overflow_code=format.max_code if saturate or format.specials == "none" else beyond,
        nan_code={"ieee": beyond | quiet_bit, "none": -1}.get(format.specials, beyond),
        sign_bit=format.signed << (format.exponent_bits + format.mantissa_bits),
        has_zero=format.subnormals,
        has_negative_zero=format.signed and format.specials != "fnuz",
        saturate=saturate,
    )


class Source(NamedTuple):
    """Values laid out as [outer, length, inner], with `length` cut into blocks.

    A routine's item is one block of one outer index, across all inner indices.
    """

    values: Bytes
    value_bytes: int  # 8 for float64, 4 for float32, 2 for codes that `codec` describes.
    codec: Codec
    length: int
    inner: int
    block: int


class EncodeJob(NamedTuple):
    source: Source
    encoder: Encoder
    codes: Bytes
    scaled: bool
    # [outer, blocks, inner]: float32 multipliers for `encode_narrow`, float64 divisors for `encode_wide`.
    factors: Bytes
    random_words: U32s
    refused: I32s  # Its one element is set if a value needs the NaN that the format lacks.


class PeakJob(NamedTuple):
    source: Source
    peaks: I64s  # The bits of float64 values, [outer, blocks, inner].


class LookUpJob(NamedTuple):
    codes: Bytes
    code_bytes: int
    table: F32s
    values: F32s
