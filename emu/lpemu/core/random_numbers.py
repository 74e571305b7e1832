"""Random numbers, logarithms and cosines whose bits are the same on every CPU and numpy version.

numpy keeps a bit generator's raw words stable, but not its distributions, and its transcendental functions
change with the SIMD level. So everything here is made of raw words and single IEEE operations.
"""

import math

import numpy as np

from lpemu.base.checks import whole_number
from lpemu.formats.arrays import Array

# The largest magnitude that `Stream.bell` gives, in standard deviations.
BELL_PEAK = math.sqrt(12)
LARGEST_TENSOR = 1 << 31

_VALUES_PER_CHUNK = 1 << 15
_LN_2 = 0.6931471805599453
# 2π in two parts. The first has 21 bits, so that its product with a count of turns is exact.
_TURN = float.fromhex("0x1.921fbp+2"), float.fromhex("0x1.5110b4611a626p-20")


def checked_shape(what: str, shape: tuple[int, ...]) -> tuple[int, ...]:
    if math.prod(shape) > LARGEST_TENSOR:
        raise ValueError(
            f"{what} would have shape {shape}; a generated tensor may have at most 2^31 elements"
        )
    return shape


class Stream:
    """The numbers for one tensor. Each name has its own, so that adding a tensor changes no other."""

    def __init__(self, seed: int, name: str) -> None:
        self._name = name
        self._words = np.random.PCG64([whole_number("seed", seed, 0, 2**64 - 1), *name.encode()])

    def uniform(self, low: float, high: float, shape: tuple[int, ...]) -> Array:
        """float64 values from `low` up to `high`."""
        words = np.asarray(self._words.random_raw(math.prod(checked_shape(self._name, shape))))
        return ((words >> 11) * 2.0**-53 * (high - low) + low).reshape(shape)

    def bell(self, shape: tuple[int, ...], deviation: float = 1.0) -> Array:
        """Nearly normal float32 values: each is the sum of four uniform ones, and so has no far tail."""
        values = np.empty(math.prod(checked_shape(self._name, shape)), np.float32)
        middle = 2 * 0xFFFF
        for start in range(0, values.size, _VALUES_PER_CHUNK):
            chunk = values[start : start + _VALUES_PER_CHUNK]
            quarters = np.asarray(self._words.random_raw(chunk.size)).view(np.uint16).astype(np.int32)
            chunk[...] = quarters[0::4] + quarters[1::4] + quarters[2::4] + quarters[3::4] - middle
        values *= np.float32(deviation * BELL_PEAK / middle)
        return values.reshape(shape)

    def unlike_neighbours(self, shape: tuple[int, ...], levels: int) -> Array:
        """Whole numbers below `levels`. Neighbours along any axis differ, by at least a quarter of the range."""
        least = -(-levels // 4)
        total = np.zeros((), np.int64)
        for extent in shape:
            steps = self.uniform(least, levels - least + 1, (extent,)).astype(np.int64)
            total = total[..., None] + np.cumsum(steps)
        return np.asarray(total % levels)


def portable_log(x: Array) -> Array:
    """ln x in float64 for positive x, within a few units in the last place."""
    fraction, exponent = np.frexp(np.asarray(x, np.float64))
    small = fraction < math.sqrt(0.5)
    fraction, exponent = np.where(small, 2 * fraction, fraction), exponent - small
    ratio = (fraction - 1) / (fraction + 1)
    square, series = ratio * ratio, 0.0
    for odd in range(23, 0, -2):
        series = series * square + 1 / odd
    return np.asarray(2 * ratio * series + exponent * _LN_2)


def portable_cos(x: Array) -> Array:
    """cos x in float64 for |x| up to 2^32, within 10^−12."""
    turns = np.rint(np.asarray(x, np.float64) / math.tau)
    angle = x - turns * _TURN[0] - turns * _TURN[1]
    square, series = angle * angle, np.ones(())
    for even in range(30, 0, -2):
        series = 1 - series * square / (even * (even - 1))
    return np.asarray(series)
