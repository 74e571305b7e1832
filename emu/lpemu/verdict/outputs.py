"""Takes a kernel's output as the user holds it."""

from typing import Any

import numpy as np

from lpemu.formats.arrays import Array, as_array, code_dtype, dtype_of
from lpemu.formats.convert import decode, to_float32
from lpemu.formats.record import Format
from lpemu.problems.result import Result


def output_values(given: Any, what: str, shape: tuple[int, ...], format: Format) -> Array:
    """float32 values, from an array of the format itself, of its codes, or of a wider float type."""
    if isinstance(given, Result):
        raise TypeError(f"{what} is a Result; give its .{what}")
    array = as_array(given, what)
    if [extent for extent in array.shape if extent != 1] == [extent for extent in shape if extent != 1]:
        array = array.reshape(shape)
    else:
        raise ValueError(f"{what} has shape {array.shape}, but the problem's is {shape}")
    if array.dtype == dtype_of(format):
        return to_float32(array)
    if array.dtype.kind in "ui" and array.itemsize == format.code_bytes:
        return decode(array.view(code_dtype(format)), format)
    if array.dtype not in (np.float32, np.float64):
        raise TypeError(
            f"{what} has dtype {array.dtype}, but the problem's is {format}; "
            f"give {dtype_of(format)}, its codes as {code_dtype(format)}, or its values as float32"
        )
    return array.astype(np.float32, copy=False)


def differing(values: Array, golden: Array) -> Array:
    """Where two float32 arrays differ in their bits. Any NaN matches any NaN."""
    different: Array = values.view(np.uint32) != golden.view(np.uint32)
    return different & ~(np.isnan(values) & np.isnan(golden)) if different.any() else different


def same_bits(first: Result, second: Result) -> bool:
    pairs = [(first.out, second.out), (first.lse, second.lse)]
    return not any(
        differing(to_float32(a), to_float32(b)).any() for a, b in pairs if a is not None and b is not None
    )
