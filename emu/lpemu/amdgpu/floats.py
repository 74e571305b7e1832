"""Between a format's bits and values. Narrowing is lpemu's own routine."""

import math

import numpy as np

from lpemu.amdgpu.operands import Operands
from lpemu.amdgpu.values import Value, where
from lpemu.formats.codec import codec_for
from lpemu.formats.jobs import EncodeJob, Source, encoder_for
from lpemu.formats.record import BF16, FP16, FP32, Format
from lpemu.native.routine import Routine

FORMATS = {"f16": FP16, "bf16": BF16, "f32": FP32}
FLOAT_TYPES = (*FORMATS, "f64")
# The bits of the mantissa, and the bias.
LAYOUTS = {"f16": (10, 15), "bf16": (7, 127), "f32": (23, 127), "f64": (52, 1023)}
_UNREAD = np.zeros(16, np.int32)


def widened(codes: Value, format: Format) -> Value:
    """The float32 values of a signed format's codes."""
    codes, codec = codes.to("u32"), codec_for(format)
    if format.min_exponent == FP32.min_exponent:
        return (codes << 23 - format.mantissa_bits).view("f32")
    magnitude = codes.field(0, codec.sign_shift)
    value = (magnitude << 23 - format.mantissa_bits).view("f32") * 2.0 ** (
        format.min_exponent - FP32.min_exponent
    )
    value = where(
        magnitude == codec.infinity_code, math.inf, where(magnitude > format.max_code, math.nan, value)
    )
    if codec.nan_is_negative_zero:
        value = where(codes == 1 << codec.sign_shift, math.nan, value)
    return (value.bits | codes >> codec.sign_shift << 31).view("f32")


def narrowed(
    on: Operands,
    x: Value,
    format: Format,
    rounding: str = "nearest_even",
    saturate: bool = False,
    noise: Value | None = None,
) -> Value:
    """The codes of float32 or wide values. With `noise`, the rounding is stochastic."""
    x = x if noise is None else x.to("wide")
    codes = on.code.allocate(max(x.lanes, 16) * format.code_bytes)
    job = EncodeJob(
        Source(on.spilled(x), x.width // 8, codec_for(FP16), x.lanes, 1, x.lanes),
        encoder_for(format, rounding if noise is None else "stochastic", saturate),
        codes,
        False,
        _UNREAD,
        _UNREAD if noise is None else on.spilled(noise.spread(x.lanes)),
        on.code.allocate(4),
    )
    on.call(
        Routine("lpemu.formats.convert_routine", "encode_narrow" if x.type == "f32" else "encode_wide"), job
    )
    return on.code.load(codes, f"u{8 * format.code_bytes}", x.lanes)


def flushed(bits: Value, type: str) -> Value:
    sign = 1 << bits.width - 1
    return where(bits & sign - 1 < 1 << LAYOUTS[type][0], bits & sign, bits)


def power_of_two(exponent: Value) -> Value:
    """As float64, for exponents from −1022 to 1023."""
    return (exponent.to("i64") + 1023 << 52).view("f64")
