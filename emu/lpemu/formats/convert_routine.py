"""Routines that encode, decode and find the largest magnitude of each block."""

import numpy as np

from lpemu.formats.codec import DOWN, NEAREST_AWAY, NEAREST_EVEN, STOCHASTIC, UP
from lpemu.formats.jobs import EncodeJob, Encoder, LookUpJob, PeakJob, Source
from lpemu.formats.lanes import decoded
from lpemu.native.compiler import compiled
from lpemu.native.cpu import LANES
from lpemu.native.simd import (
    Block,
    Pointer,
    any_lane,
    convert,
    f32,
    f64,
    full,
    i32,
    i64,
    lane_numbers,
    largest,
    load,
    load_some,
    maximum,
    minimum,
    pointer_to,
    store,
    store_some,
    u8,
    u16,
    view,
    where,
)

_WORD_BITS = 32


@compiled
def _read(pointer: Pointer, offset: int, count: int) -> Block:
    # Only AVX-512 has cheap partial access to bytes, so whole vectors go the plain way.
    return load(pointer, offset) if count >= LANES else load_some(pointer, offset, count)


@compiled
def _write(pointer: Pointer, offset: int, block: Block, count: int) -> None:
    if count >= LANES:
        store(pointer, offset, block)
    else:
        store_some(pointer, offset, block, count)


@compiled
def _read_float32(source: Source, offset: int, count: int) -> Block:
    if source.value_bytes == 4:
        return _read(pointer_to(source.values, 0, f32), offset, count)
    return decoded(convert(_read(pointer_to(source.values, 0, u16), offset, count), i32), source.codec)


@compiled
def _read_float64(source: Source, offset: int, count: int) -> Block:
    if source.value_bytes == 8:
        return _read(pointer_to(source.values, 0, f64), offset, count)
    return convert(_read_float32(source, offset, count), f64)


@compiled
def _rounded_code(
    magnitude: Block, negative: Block, words: Block, fraction_bits: int, bias: int, encoder: Encoder
) -> Block:
    """The code of a float's magnitude bits, counting from zero as if the format had subnormals."""
    hidden_bit = 1 << fraction_bits
    field = maximum(magnitude >> fraction_bits, 1)
    significand = magnitude - ((field - 1) << fraction_bits)
    lowest_field = encoder.min_exponent + bias
    # The code with `shift` more bits below it. A carry out of the mantissa raises the exponent.
    unrounded = maximum(magnitude - (lowest_field - 1) * hidden_bit, significand)
    full_shift = maximum(lowest_field - field, 0) + (fraction_bits - encoder.mantissa_bits)
    shift = minimum(full_shift, fraction_bits + 2)
    dropped = (1 << shift) - 1
    skipped = 0 if encoder.has_zero else 1 << encoder.mantissa_bits
    most = encoder.overflow_code + skipped
    if encoder.rounding == NEAREST_EVEN:
        return minimum((unrounded + ((dropped + ((significand >> shift) & 1)) >> 1)) >> shift, most)
    if encoder.rounding == NEAREST_AWAY:
        return minimum((unrounded + ((dropped + 1) >> 1)) >> shift, most)
    if fraction_bits > _WORD_BITS and encoder.rounding == STOCHASTIC:
        noise = (words << maximum(shift - _WORD_BITS, 0)) >> maximum(_WORD_BITS - shift, 0)
        return minimum(((unrounded >> minimum(full_shift - shift, 63)) + noise) >> shift, most)
    outward = (negative & (encoder.rounding == DOWN)) | (~negative & (encoder.rounding == UP))
    code = (unrounded + where(outward, dropped, 0)) >> shift
    infinite = field > 2 * bias
    return where(outward | infinite, minimum(code, most), minimum(code, encoder.max_code + skipped))


@compiled
def _codes(bits: Block, words: Block, count: int, fraction_bits: int, bias: int, job: EncodeJob) -> Block:
    """The int32 codes of float32 or float64 values, given as their bits."""
    encoder = job.encoder
    infinity = (2 * bias + 1) << fraction_bits
    magnitude, negative = bits & (infinity | ((1 << fraction_bits) - 1)), bits < 0
    code = _rounded_code(magnitude, negative, words, fraction_bits, bias, encoder)
    undefined = magnitude > infinity
    if not encoder.has_zero:
        code = maximum(code - (1 << encoder.mantissa_bits), 0)
        undefined |= (magnitude == 0) & (not encoder.saturate)
    if encoder.sign_bit == 0:
        undefined |= negative & (magnitude > 0)
    if encoder.nan_code < 0 and any_lane(undefined & (lane_numbers() < min(count, LANES))):
        job.refused[0] = 1
    code = where(undefined, encoder.nan_code, code)
    if not encoder.has_negative_zero:
        negative &= code != 0
    return convert(where(negative, code | encoder.sign_bit, code), i32) << encoder.padding_bits


@compiled
def _is_usual(encoder: Encoder) -> bool:
    """Whether `_usual_codes` serves."""
    is_plain = encoder.has_zero and encoder.sign_bit > 0 and encoder.padding_bits == 0
    fits = 0 < encoder.mantissa_bits < 23 and encoder.min_exponent <= 0
    return is_plain and fits and encoder.rounding == NEAREST_EVEN


@compiled
def _usual_codes(x: Block, job: EncodeJob) -> Block:
    """`_codes` in half the instructions, and with so few constants that AVX2's 16 registers hold them."""
    encoder, magnitude = job.encoder, view(abs(x), i32)
    shift, smallest_normal = 23 - encoder.mantissa_bits, (encoder.min_exponent + 127) << 23
    rebased = magnitude + ((1 << 23) - smallest_normal + (1 << (shift - 1)) - 1)
    normal = (rebased + ((magnitude >> shift) & 1)) >> shift
    # Adding a power of two whose last place is the subnormals' step lets the CPU round them.
    anchor = full(smallest_normal + (shift << 23), i32, 1)
    subnormal = view(abs(x) + view(anchor, f32), i32) - anchor
    code = minimum(where(magnitude < smallest_normal, subnormal, normal), encoder.overflow_code)
    if encoder.nan_code < 0 and any_lane(x != x):
        job.refused[0] = 1
    sign = (view(x, i32) >> 31) & encoder.sign_bit
    if not encoder.has_negative_zero:
        sign = where(code == 0, 0, sign)
    return where(x != x, encoder.nan_code, code) | sign


@compiled
def _write_codes(job: EncodeJob, offset: int, codes: Block, count: int) -> None:
    if job.encoder.code_bytes == 1:
        _write(job.codes, offset, convert(codes, u8), count)
    elif job.encoder.code_bytes == 2:
        _write(pointer_to(job.codes, 0, u16), offset, convert(codes, u16), count)
    else:
        _write(pointer_to(job.codes, 0, i32), offset, codes, count)


@compiled
def _first_item(source: Source, item: int) -> tuple[int, int]:
    """Where an item's values start, and how far along its axis that is."""
    outer, block = divmod(item, (source.length + source.block - 1) // source.block)
    return (outer * source.length + block * source.block) * source.inner, block * source.block


@compiled
def _runs(source: Source, position: int) -> tuple[int, int, int]:
    """An item's consecutive runs of values (how many, how long), and the next item's position."""
    size = min(source.block, source.length - position)
    following = 0 if position + size == source.length else position + size
    return (1, size, following) if source.inner == 1 else (size, source.inner, following)


@compiled
def _factors(factors: Pointer, item: int, inner: int, index: int) -> Block:
    if inner == 1:
        return full(factors[item], factors, 1)
    return _read(factors, item * inner + index, inner - index)


@compiled
def _scaled_float32(job: EncodeJob, item: int, offset: int, index: int, count: int) -> Block:
    x = _read_float32(job.source, offset + index, count)
    return x * _factors(pointer_to(job.factors, 0, f32), item, job.source.inner, index) if job.scaled else x


def encode_narrow(job: EncodeJob, start: int, stop: int) -> None:
    """From float32, to a format that has no normal values below float32's. Not stochastic."""
    offset, position = _first_item(job.source, start)
    for item in range(start, stop):
        runs, length, position = _runs(job.source, position)
        for _ in range(runs):
            usual = length - length % LANES if _is_usual(job.encoder) else 0
            for index in range(0, usual, LANES):
                x = _scaled_float32(job, item, offset, index, LANES)
                _write_codes(job, offset + index, _usual_codes(x, job), LANES)
            for index in range(usual, length, LANES):
                x = _scaled_float32(job, item, offset, index, length - index)
                codes = _codes(view(x, i32), full(0, i32, 1), length - index, 23, 127, job)
                _write_codes(job, offset + index, codes, length - index)
            offset += length


def encode_wide(job: EncodeJob, start: int, stop: int) -> None:
    """Through float64, to any format."""
    offset, position = _first_item(job.source, start)
    for item in range(start, stop):
        runs, length, position = _runs(job.source, position)
        for _ in range(runs):
            for index in range(0, length, LANES):
                at, count = offset + index, length - index
                x = _read_float64(job.source, at, count)
                if job.scaled:
                    divisors = _factors(pointer_to(job.factors, 0, f64), item, job.source.inner, index)
                    # The last bit marks a quotient that underflowed, which rounding outward must see.
                    quotient = x / divisors
                    x = view(view(quotient, i64) | convert((quotient == 0) & (x != 0), i64), f64)
                words = full(0, i64, 1)
                if job.encoder.rounding == STOCHASTIC:
                    words = convert(_read(job.random_words, at, count), i64)
                _write_codes(job, at, _codes(view(x, i64), words, count, 52, 1023, job), count)
            offset += length


@compiled
def _narrow_peak(source: Source, offset: int, length: int) -> float:
    """In 32-bit lanes, since AVX2 has no maximum of 64-bit integers."""
    peak = full(0, i32, 1)
    for index in range(0, length, LANES):
        peak = maximum(peak, view(abs(_read_float32(source, offset + index, length - index)), i32))
    return float(np.int32(largest(peak)).view(np.float32))


def find_peaks(job: PeakJob, start: int, stop: int) -> None:
    """Magnitudes are compared as integers, so NaN beats Inf. `peaks` must start as zeros."""
    source = job.source
    offset, position = _first_item(source, start)
    for item in range(start, stop):
        runs, length, position = _runs(source, position)
        if source.inner == 1 and source.value_bytes < 8:
            pointer_to(job.peaks, 0, f64)[item] = _narrow_peak(source, offset, length)
            offset += length
            continue
        peak = full(0, i64, 1)
        for _ in range(runs):
            for index in range(0, length, LANES):
                magnitude = view(abs(_read_float64(source, offset + index, length - index)), i64)
                if source.inner == 1:
                    peak = maximum(peak, magnitude)
                else:
                    at, count = item * length + index, length - index
                    _write(job.peaks, at, maximum(_read(job.peaks, at, count), magnitude), count)
            offset += length
        if source.inner == 1:
            job.peaks[item] = largest(peak)


def look_up(job: LookUpJob, start: int, stop: int) -> None:
    if job.code_bytes == 1:
        for index in range(start, stop):
            job.values[index] = job.table[job.codes[index]]
    else:
        codes = pointer_to(job.codes, 0, u16)
        for index in range(start, stop):
            job.values[index] = job.table[codes[index]]
