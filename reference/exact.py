"""Exact sums in integers, and the cuts and roundings that the hardware's algorithms are written in.

Operands and products are Python floats, which hold them exactly. A sum is a *fixed* number: an integer
count of 2^-POINT, which lies far below any product. Grids are named by their exponent.
"""

import math
import struct
from typing import NamedTuple

POINT = 500


class Accumulator(NamedTuple):
    fraction_bits: int
    least_exponent: int
    overflow_exponent: int


F32 = Accumulator(23, -126, 128)
F16 = Accumulator(10, -14, 16)


def fixed(x):
    return int(math.ldexp(x, POINT))


def lead(n):
    """⌊log2 |x|⌋ of a fixed number other than zero."""
    return abs(n).bit_length() - 1 - POINT


def cut(n, grid, direction):
    """A fixed number, moved to a multiple of 2^grid."""
    step = 1 << max(grid + POINT, 0)
    count, excess = divmod(n, step)
    if not excess:
        return n
    if direction == "nearest_even":
        goes_up = 2 * excess > step or (2 * excess == step and count % 2)
    elif direction == "nearest_away":
        goes_up = 2 * excess > step or (2 * excess == step and n > 0)
    else:
        goes_up = {"down": False, "up": True, "toward_zero": n < 0}[direction]
    return (count + goes_up) * step


def trunc(n, grid):
    return cut(n, grid, "toward_zero")


def floor(n, grid):
    return cut(n, grid, "down")


def narrow(n, accumulator=F32, direction="nearest_even"):
    """One rounding with gradual underflow, which keeps the sign. Overflow is infinite in every direction."""
    if n == 0:
        return 0.0
    grid = max(lead(n), accumulator.least_exponent) - accumulator.fraction_bits
    size = math.ldexp(abs(cut(n, grid, direction)), -POINT)
    size = math.inf if size >= 2.0**accumulator.overflow_exponent else size
    return -size if n < 0 else size


def add(x, y, accumulator=F32):
    """IEEE addition of two exactly held numbers."""
    if not (math.isfinite(x) and math.isfinite(y)) or x == y == 0:
        return x + y
    return narrow(fixed(x) + fixed(y), accumulator)


def f32(x):
    """A float, rounded to the nearest float32."""
    try:
        return struct.unpack("f", struct.pack("f", x))[0]
    except OverflowError:
        return math.copysign(math.inf, x)


def fma(a, b, c):
    return add(a * b, c)


def flushed(x):
    return math.copysign(0.0, x) if abs(x) < 2.0**-126 else x


def from_bits(bits):
    """A float32 from its bits. A NaN keeps its sign and payload, and becomes quiet."""
    quiet = 1 << 22 if bits & 0x7FFFFFFF > 0x7F800000 else 0
    return struct.unpack("f", struct.pack("I", bits | quiet))[0]


def bits_of(x):
    return struct.unpack("I", struct.pack("f", x))[0]
