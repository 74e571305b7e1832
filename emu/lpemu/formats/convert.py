"""Rounding values to a format's codes, and reading codes back."""

import functools
import math
from typing import Any

import numpy as np

from lpemu.base.checks import switch, unknown, whole_number
from lpemu.formats.arrays import Array, as_array, code_dtype, codes_of, dtype_of, format_of
from lpemu.formats.codec import ROUNDINGS, STOCHASTIC, codec_for
from lpemu.formats.jobs import EncodeJob, Encoder, LookUpJob, Source, encoder_for
from lpemu.formats.record import (
    BF16,
    DTYPE_NAMES,
    E4M3FN,
    FP16,
    FP32,
    UE4M3,
    Format,
    FormatLike,
    Rounding,
    get_format,
)
from lpemu.native.float_mode import ieee_mode
from lpemu.native.routine import Routine

ROUTINES = "lpemu.formats.convert_routine"
_ENCODE_NARROW, _ENCODE_WIDE = Routine(ROUTINES, "encode_narrow"), Routine(ROUTINES, "encode_wide")
_LOOK_UP = Routine(ROUTINES, "look_up")

# The cost of converting one value, in the multiply-adds by which work is shared out.
WORK_PER_VALUE = 20
_VALUES_PER_ITEM = 4096
# Up to this size numpy's own look-up is done before a routine has started.
_SMALL_LOOK_UP = 1 << 14
_NO_WORDS = np.zeros(0, np.uint32)
_HALF_CODECS = {dtype_of(format): codec_for(format) for format in (FP16, BF16)}
_FP32_CODEC = codec_for(FP32)
_KERNEL_DTYPES = {*_HALF_CODECS, np.dtype(np.float32), np.dtype(np.float64)}
_NAMED_DTYPES = {dtype_of(format) for format in DTYPE_NAMES}


def encode(
    x: Any,
    format: FormatLike,
    rounding: Rounding = "nearest_even",
    saturate: bool = False,
    *,
    seed: int | None = None,
    random_words: Any = None,
) -> Array:
    """The codes of `x` in a format, as uint8, uint16 or uint32. Every input type is rounded once.

    A result beyond the largest value is Inf, or NaN in a format without Inf, or the largest value in a
    format with neither; a finite value rounded toward zero never overflows. With `saturate` it is the
    largest value, for Inf too. NaN gives the quiet NaN of its sign, and −0 stays where the format has it.

    An unsigned format gives NaN for negative values. One without zero (E8M0) gives its smallest value for
    anything between that and zero, and for zero itself NaN unless saturating. Where the format lacks the
    NaN that a value needs, ValueError is raised.

    Stochastic rounding adds `word / 2**32` of a step to the magnitude and truncates. It takes one
    32-bit word for each value: `random_words`, broadcast to `x`, or words drawn from `seed`.
    """
    format, values = get_format(format), routine_input(as_array(x))
    encoder = checked_encoder(format, rounding, saturate)
    words = words_for(values.shape, rounding, seed, random_words)
    return run_encoder(source_of(values, values.size, 1, _VALUES_PER_ITEM), format, encoder, words)


def decode(codes: Any, format: FormatLike) -> Array:
    """The exact float32 values of unpacked codes. A code that the format lacks raises ValueError."""
    format = get_format(format)
    return _decoded(checked_codes(codes, format), format)


def cast(
    x: Any,
    format: FormatLike,
    rounding: Rounding = "nearest_even",
    saturate: bool = False,
    *,
    seed: int | None = None,
    random_words: Any = None,
) -> Array:
    """`encode`, as an array of the format's own type, or of float32 if it has none (tf32, ue4m3, yours)."""
    format = get_format(format)
    codes = encode(x, format, rounding, saturate, seed=seed, random_words=random_words)
    return codes.view(dtype_of(format)) if format in DTYPE_NAMES else _decoded(codes, format)


def to_float32(array: Array) -> Array:
    """The values of an array whose type names a format. A float32 array is returned as it is."""
    return array if array.dtype == np.float32 else decode(codes_of(array), format_of(array))


def checked_codes(codes: Any, format: Format, what: str = "codes") -> Array:
    """Whole numbers, or an array of the format's own type, as the format's unsigned codes."""
    array, wanted = as_array(codes, what), code_dtype(format)
    if array.dtype != wanted:
        # Each ue4m3 code is the e4m3fn code of the same value, and is stored as that.
        typed = E4M3FN if format == UE4M3 else format
        own_type = typed in DTYPE_NAMES and array.dtype == dtype_of(typed)
        # torch and C++ often hold codes in the signed type of the same width.
        if own_type or (array.dtype.kind == "i" and array.itemsize == wanted.itemsize):
            array = array.view(wanted)
        elif array.dtype.kind not in "iu" and array.size:
            raise TypeError(f"{what} must be whole numbers (the bits of {format} values), not {array.dtype}")
    width = format.bits + format.padding_bits
    if array.size and (array.dtype != wanted or width < 8 * wanted.itemsize):
        least, most = int(array.min()), int(array.max())
        if least < 0 or most >> width:
            hint = "; unpack packed bytes with lp.unpack" if format.bits in (4, 6) else ""
            stray = least if least < 0 else most
            raise ValueError(f"{what} holds {stray}, but {format} has codes 0 to {(1 << width) - 1}{hint}")
    array = array.astype(wanted, copy=False)
    if format.padding_bits and (array & ((1 << format.padding_bits) - 1)).any():
        raise ValueError(f"{what} must have zeros in the low {format.padding_bits} bits to be {format} codes")
    return array


def checked_encoder(format: Format, rounding: str, saturate: bool) -> Encoder:
    if rounding not in ROUNDINGS:
        raise unknown("rounding", rounding, ROUNDINGS)
    return encoder_for(format, rounding, switch("saturate", saturate))


def words_for(shape: tuple[int, ...], rounding: str, seed: int | None, random_words: Any) -> Array:
    """One uint32 for each value if the rounding is stochastic, and otherwise none."""
    if rounding != "stochastic":
        if seed is not None or random_words is not None:
            raise ValueError(f"seed and random_words need rounding='stochastic', not {rounding!r}")
        return _NO_WORDS
    if (seed is None) == (random_words is None):
        raise ValueError("rounding='stochastic' needs either a seed or random_words, and not both")
    if seed is not None:
        # numpy keeps a bit generator's raw stream the same from version to version.
        count, generator = math.prod(shape), np.random.PCG64(whole_number("seed", seed, 0, 2**64 - 1))
        return np.asarray(generator.random_raw((count + 1) // 2)).view(np.uint32)[:count].reshape(shape)
    words = as_array(random_words, "random_words")
    if words.dtype.kind not in "iu":
        raise TypeError(f"random_words must be 32-bit whole numbers, not {words.dtype}")
    if words.itemsize != 4 and words.size and not 0 <= int(words.min()) <= int(words.max()) < 2**32:
        raise ValueError(f"random_words must be from 0 to 2**32 - 1, not {words.min()} to {words.max()}")
    try:
        return np.asarray(np.broadcast_to(words, shape), np.uint32, order="C")
    except ValueError:
        raise ValueError(
            f"random_words has shape {words.shape}, which does not broadcast to {shape}"
        ) from None


def routine_input(array: Array) -> Array:
    """The same numbers as contiguous fp16, bf16, float32 or float64."""
    if array.dtype not in _KERNEL_DTYPES:
        array = to_float32(array) if array.dtype in _NAMED_DTYPES else _widened(array)
    return np.asarray(array, order="C")


@ieee_mode
def _widened(array: Array) -> Array:
    """Rounds to odd what float64 cannot hold, which leaves every later rounding as it would have been."""
    if array.itemsize <= 2:
        return array.astype(np.float32)
    flat = array.reshape(-1)
    nearest = flat.astype(np.float64)
    if array.dtype.kind == "f":
        excess = flat - nearest
    elif array.itemsize == 8:
        low = flat & 0xFFFFFFFF
        excess = ((flat - low).astype(np.float64) - nearest) + low
    else:
        return nearest.reshape(array.shape)
    stepped = np.nextafter(nearest, np.where(excess > 0, np.inf, -np.inf))
    moves = (abs(excess) > 0) & (codes_of(nearest) % 2 == 0)
    return np.where(moves, stepped, nearest).reshape(array.shape)


def source_of(values: Array, length: int, inner: int, block: int) -> Source:
    return Source(values, values.itemsize, _HALF_CODECS.get(values.dtype, _FP32_CODEC), length, inner, block)


def item_count(source: Source) -> int:
    size: int = source.values.size
    return size and size // (source.length * source.inner) * -(-source.length // source.block)


def fits_float32(source: Source, encoder: Encoder) -> bool:
    """Whether the routine with 32-bit lanes can do this job."""
    lowest = FP32.min_exponent
    return (
        source.value_bytes < 8
        and encoder.rounding != STOCHASTIC
        and encoder.min_exponent >= lowest
        and encoder.has_zero
    )


def run_encoder(
    source: Source, format: Format, encoder: Encoder, words: Array, factors: Array | None = None
) -> Array:
    """Encode `source`, each block times its float32 factor or divided by its float64 one."""
    narrow = fits_float32(source, encoder) if factors is None else factors.dtype == np.float32
    codes, refused = np.empty(source.values.shape, code_dtype(format)), np.zeros(1, np.int32)
    job = EncodeJob(
        source, encoder, codes, factors is not None, words if factors is None else factors, words, refused
    )
    (_ENCODE_NARROW if narrow else _ENCODE_WIDE).run(job, item_count(source), codes.size * WORK_PER_VALUE)
    if refused[0]:
        lacking = ["NaN"] + ["a negative value"] * (not format.signed) + ["zero"] * (not format.subnormals)
        raise ValueError(f"x holds {' or '.join(lacking)}, for which {format} has no code; replace it first")
    return codes


def _decoded(codes: Array, format: Format) -> Array:
    if format.code_bytes == 4:
        is_float32 = (format.bits + format.padding_bits, format.exponent_bits, format.bias) == (32, 8, 127)
        if is_float32 and format.specials == "ieee" and format.signed and format.subnormals:
            return codes.view(np.float32).copy()
        return _values(codes, format)
    if codes.size <= _SMALL_LOOK_UP:
        return np.asarray(_value_table(format).take(codes))
    values = np.empty(codes.shape, np.float32)
    job = LookUpJob(np.ascontiguousarray(codes), format.code_bytes, _value_table(format), values)
    _LOOK_UP.run(job, codes.size, codes.size * WORK_PER_VALUE)
    return values


@functools.lru_cache(maxsize=64)
def _value_table(format: Format) -> Array:
    return _values(np.arange(1 << (8 * format.code_bytes)), format)


@ieee_mode
def _values(stored: Array, format: Format) -> Array:
    codes = stored.astype(np.int64) >> format.padding_bits
    negative, magnitude = np.divmod(codes, 1 << (format.exponent_bits + format.mantissa_bits))
    field, mantissa = np.divmod(magnitude, 1 << format.mantissa_bits)
    normal = field >= format.subnormals
    exponent = np.maximum(field - format.bias, format.min_exponent) - format.mantissa_bits
    values = np.ldexp((mantissa + normal * (1 << format.mantissa_bits)).astype(np.float64), exponent)
    values = np.where(magnitude > format.max_code, np.nan, values)
    if format.specials == "ieee":
        values = np.where(magnitude == format.max_code + 1, np.inf, values)
    if format.specials == "fnuz":
        values = np.where((magnitude == 0) & (negative > 0), np.nan, values)
    return np.asarray(np.where(negative, -values, values), np.float32)
