"""A kernel's output, from a file of any form, as the array that a clean `.npy` would have given."""

import itertools
import math
import operator
from typing import NamedTuple

import numpy as np

from lpemu.base.checks import of_type
from lpemu.files.forms import choose, form_of, list_tensors, reading
from lpemu.files.headerless import (
    FULL_DIGITS,
    half_last_digit,
    printed_as,
    printed_digits,
    read_raw,
    read_text,
)
from lpemu.files.stored import PathLike, Stored, regular_file
from lpemu.formats.arrays import Array, codes_of, dtype_of, format_of
from lpemu.formats.convert import cast, checked_codes, decode, to_float32
from lpemu.formats.packing import packed_size, unpack
from lpemu.formats.record import DTYPE_NAMES, Format, FormatLike, get_format
from lpemu.native.float_mode import ieee_mode

OUT_NAMES = ("out", "o", "output")
# Six digits tell apart the values of any format with no more mantissa bits than this.
_MOST_BITS_IN_SIX_DIGITS = 15


class Reading(NamedTuple):
    # In the expected format, unless the file holds wider values that the format lacks.
    values: Array
    # Whether the file held bare codes, so that their format is the caller's word alone.
    untyped: bool = False
    # For a text dump too coarse to hold every bit, its significant digits.
    digits: int | None = None


@ieee_mode
def read_output(
    path: PathLike,
    shape: tuple[int, ...],
    format: FormatLike,
    *,
    tensor: str | None = None,
    file_format: FormatLike | None = None,
    pitch: int | None = None,
    big_endian: bool = False,
    exact: bool = False,
    near: Array | None = None,
    usual_names: tuple[str, ...] = OUT_NAMES,
) -> Reading:
    """Read `.npy`, `.npz`, safetensors, `.pt`, raw `.bin` or text. What the file lacks comes from the arguments.

    `tensor` picks one of several. `file_format` is that of the file's bytes, where it is not `format`. `pitch`
    is the bytes from one row of a raw file to the next. A text dump too coarse for the format is refused if
    `exact`; otherwise each value is read as the one nearest to `near` among those that print the same.
    """
    path, shape, format = regular_file(path), tuple(shape), get_format(format)
    if tensor is not None:
        of_type("tensor", tensor, str, "a name")
    stated = None if file_format is None else get_format(file_format, "file_format")
    with reading(path):
        form = form_of(path)
        if form != "raw" and (pitch is not None or big_endian):
            raise ValueError(f"a pitch and a byte order apply to raw bytes, and this file's form is {form}")
        if form == "text":
            return from_text(read_text(path, shape), format, exact, near)
        tensors = list_tensors(path)
        if tensors is None:
            array = read_raw(path, shape, stated or format, pitch, big_endian)
        else:
            array = _fitted(choose(tensors, tensor, usual_names), shape, stated or format)
        untyped = array.dtype.kind in "iu"
        if untyped or (stated is not None and array.itemsize == stated.code_bytes):
            array = from_codes(codes_of(array), stated or format)
        return Reading(_in_format(array, format, usual_names[0]), untyped and stated is None)


def read_bits(path: PathLike, like: Array, tensor: str | None) -> Array:
    """An output whose bits are only moved, so that its type in the file does not count."""
    with reading(path := regular_file(path)):
        if form_of(path) == "text":
            raise ValueError("it is text, which does not hold bits; write raw bytes or .npy")
        tensors = list_tensors(path)
        array = np.fromfile(path, np.uint8) if tensors is None else choose(tensors, tensor, OUT_NAMES).read()
        if array.nbytes != like.nbytes:
            raise ValueError(f"it holds {array.nbytes:,} bytes, but {like.nbytes:,} are expected")
        return np.frombuffer(array.tobytes(), like.dtype).reshape(like.shape)


def tensor_names(path: PathLike) -> list[str]:
    path = regular_file(path)
    with reading(path):
        return list(list_tensors(path) or {})


def from_codes(codes: Array, format: Format) -> Array:
    codes = checked_codes(codes, format, "it")
    return codes.view(dtype_of(format)) if format in DTYPE_NAMES else decode(codes, format)


def from_text(values: Array, format: Format, exact: bool = False, near: Array | None = None) -> Reading:
    digits = printed_digits(values)
    slack = half_last_digit(values, digits)
    narrow = _narrowed(values, format, slack)
    recovered = format.mantissa_bits <= _MOST_BITS_IN_SIX_DIGITS and narrow.dtype == dtype_of(format)
    too_few = format.mantissa_bits > _MOST_BITS_IN_SIX_DIGITS and digits < FULL_DIGITS
    if exact and not recovered and (too_few or printed_as(values, ".5g") or printed_as(values, ".6f")):
        printed = f"{digits} significant digits" if too_few else "at most 5 digits or 6 decimal places"
        raise ValueError(
            f"its numbers have {printed}, too few to compare {format} bits; "
            f"print {FULL_DIGITS} digits (%.{FULL_DIGITS}g), or write raw bytes"
        )
    if not too_few:
        return Reading(narrow)
    if near is not None:
        moved = np.clip(to_float32(near), values - slack, values + slack)
        values = np.where(np.isnan(moved), values, moved)
    return Reading(cast(values, format), digits=digits)


def _fitted(stored: Stored, shape: tuple[int, ...], format: Format) -> Array:
    """The tensor in the expected shape. Integers may be the codes, their bytes, or packed codes."""
    row_bytes = packed_size(shape[-1], format) if format.bits < 8 else shape[-1] * format.code_bytes
    byte_shape = (*shape[:-1], row_bytes)
    may_be_bytes = not _same_order(stored.shape, shape) and _same_order(stored.shape, byte_shape)
    if may_be_bytes and (data := stored.read()).dtype == np.uint8:
        rows = np.ascontiguousarray(data).reshape(byte_shape)
        return (
            unpack(rows, format, count=shape[-1]) if format.bits < 8 else rows.view(f"<u{format.code_bytes}")
        )
    check_order(stored.shape, shape)
    array = stored.read()
    if array.dtype.kind in "iub" and (array.dtype == bool or array.itemsize != format.code_bytes):
        width = 8 * format.code_bytes
        raise ValueError(
            f"it holds {array.dtype}, which is neither floats nor the {width}-bit codes of {format}"
        )
    return array.reshape(shape)


def check_order(found: tuple[int, ...], expected: tuple[int, ...]) -> None:
    if not _same_order(found, expected):
        reordered = math.prod(found) == math.prod(expected)
        cause = (
            "its axes are in another order or layout"
            if reordered
            else "it belongs to another case, or is padded"
        )
        raise ValueError(f"it has shape {list(found)}, but {list(expected)} is expected: {cause}")


def _same_order(first: tuple[int, ...], second: tuple[int, ...]) -> bool:
    """Whether one shape is the other with neighbouring axes merged, so that each element keeps its place."""
    cuts, others = ({1, *itertools.accumulate(shape, operator.mul)} for shape in (first, second))
    return math.prod(first) == math.prod(second) and (cuts <= others or others <= cuts)


def _in_format(array: Array, format: Format, name: str) -> Array:
    if array.dtype == dtype_of(format):
        return array
    if array.dtype != np.float64 and (found := format_of(array)).bits <= format.bits:
        siblings = found.name.removesuffix("uz").removesuffix("fn") == format.name.removesuffix(
            "uz"
        ).removesuffix("fn")
        advice = (
            f"; make the golden file for {found}, or give the format {format} if that is what the bytes are"
        )
        raise ValueError(
            f"it holds {found}, but {format} is expected"
            + (", and the same byte differs by a factor of 2 between them" if siblings else "")
            + (advice if name == OUT_NAMES[0] else f"; {name} is always {format} here")
        )
    return _narrowed(array if array.dtype == np.float64 else to_float32(array), format, 0.0)


def _narrowed(values: Array, format: Format, slack: Array | float) -> Array:
    """The format's own array if every value is within `slack` of one that it has; otherwise the values."""
    if format.specials == "none" and np.isnan(values).any():
        return values
    narrow = cast(values, format)
    back = to_float32(narrow)
    same = (back == values) | (np.abs(back - values) <= slack) | np.isnan(values)
    # Decimal digits almost never spell a float32 exactly, and nothing wider can be meant.
    return narrow if same.all() or (format.bits == 32 and isinstance(slack, np.ndarray)) else values
