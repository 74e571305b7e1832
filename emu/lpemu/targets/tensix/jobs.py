"""The arguments of the Tensix routines. Arrays of values are bf16 or float32, as their `wide` flag says."""

from typing import Any, NamedTuple

import numpy as np

from lpemu.formats.arrays import Array, as_array, dtype_of
from lpemu.formats.record import BF16
from lpemu.native.arguments import Bytes, U8s
from lpemu.targets.product import TensixMode

ROUTINES = "lpemu.targets.tensix.operations_routine"
MULTIPLY, ADD, SUBTRACT = range(3)
ROUTES = ("packer", "precise", "host")
BY_PACKER, BY_PRECISE_PACKER, BY_HOST = range(len(ROUTES))
# The cost of one instruction on one value, in the multiply-adds by which work is shared out.
WORK_PER_VALUE = 30


class Values(NamedTuple):
    array: Bytes
    wide: bool


class Elementwise(NamedTuple):
    operation: int
    mode: TensixMode
    first_phase: int
    size: int
    a: Values
    b: Values
    # Whether `dst` holds values to add to.
    accumulates: bool
    dst: Values


class Packing(NamedTuple):
    size: int
    dst: Values
    dst_bits: int
    width: int
    out: Values


class Sharing(NamedTuple):
    """Face rows of values, and for each an exponent and one byte per code."""

    values: Values
    width: int
    route: int
    exponents: U8s
    codes: U8s


def values_of(array: Array) -> Values:
    return Values(np.ascontiguousarray(array), array.itemsize == 4)


def dtype_for(bits: int) -> np.dtype[Any]:
    return np.dtype(np.float32) if bits == 32 else dtype_of(BF16)


def tensix_array(value: Any, what: str) -> Array:
    array = as_array(value, what)
    if array.dtype not in (dtype_for(16), dtype_for(32)):
        raise TypeError(
            f"{what} has dtype {array.dtype}, and Tensix takes bf16 or float32; "
            'round it with lp.cast(x, "bf16"), or view raw bits as one of those types'
        )
    return array
