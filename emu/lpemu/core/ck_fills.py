"""The numbers with which Composable Kernel's examples fill their tensors, as built with libstdc++ 12.

Each fill gives float32 values in memory order, which CK then converts to the tensor's type.
"""

import math
from collections.abc import Callable

import numpy as np

from lpemu.base.checks import look_up, whole_number
from lpemu.core.random_numbers import checked_shape, portable_cos, portable_log
from lpemu.formats.arrays import Array
from lpemu.formats.convert import cast
from lpemu.formats.record import Format, FormatLike, Rounding, get_format
from lpemu.native.float_mode import ieee_mode

DEFAULT_SEED = 11939
# The names of `-init`, and the numbers that stand for some of them.
INIT_METHODS = {name: name for name in ("ui", "ni", "uf", "nf", "tf", "3")} | {
    "0": "ui",
    "1": "uf",
    "2": "tf",
}

_CHUNK = 1 << 14
_MINSTD_MODULUS, _MINSTD_MULTIPLIER = 2**31 - 1, 48271
_JUST_BELOW_ONE = np.float32(1 - 2.0**-24)


class Mersenne:
    """`std::mt19937`, and `std::uniform_int_distribution` on it."""

    def __init__(self, seed: int) -> None:
        # numpy promises never to change RandomState's seeding, which is that of C++.
        self._generator = np.random.MT19937()
        self._generator.state = np.random.RandomState(_seed(seed)).get_state(legacy=False)  # type: ignore[assignment]

    def word(self) -> int:
        return int(self._generator.random_raw())

    def words(self, count: int) -> Array:
        return np.asarray(self._generator.random_raw(count))

    def below(self, bound: int) -> int:
        """One draw from `range(bound)`, by Lemire's method."""
        while (product := self.word() * bound) % 2**32 < 2**32 % bound:
            pass
        return product >> 32

    def fractions(self, count: int) -> Array:
        return _canonical(self.words(count), 32)


@ieee_mode
def uniform_fill(shape: tuple[int, ...], low: float, high: float, seed: int = DEFAULT_SEED) -> Array:
    """`FillUniformDistribution`, which draws from `std::minstd_rand`."""
    powers = np.array([_MINSTD_MULTIPLIER], np.uint64)
    while powers.size < min(_CHUNK, math.prod(shape)):
        powers = np.concatenate([powers, powers * powers[-1] % _MINSTD_MODULUS])
    state = _seed(seed) % _MINSTD_MODULUS or 1

    def draw(start: int, count: int) -> Array:
        first = state * pow(_MINSTD_MULTIPLIER, start, _MINSTD_MODULUS) % _MINSTD_MODULUS
        return _spread(_canonical(powers[:count] * first % _MINSTD_MODULUS - 1, 31), low, high)

    return _filled(shape, draw)


@ieee_mode
def integer_fill(shape: tuple[int, ...], low: float, high: float, seed: int = DEFAULT_SEED) -> Array:
    """`FillUniformDistributionIntegerValue`: uniform values, rounded half away from zero."""
    engine = Mersenne(seed)
    return _filled(shape, lambda _, count: _round_half_away(_spread(engine.fractions(count), low, high)))


@ieee_mode
def normal_fill(shape: tuple[int, ...], mean: float, variance: float, seed: int = DEFAULT_SEED) -> Array:
    """`FillNormalDistribution`, by Marsaglia's polar method.

    Its logarithm is correctly rounded here and nearly so in C libraries, so a few values differ in a last bit.
    """
    engine, ready = Mersenne(seed), np.zeros(0, np.float32)

    def draw(_: int, count: int) -> Array:
        nonlocal ready
        while ready.size < count:
            points = 2 * engine.fractions(2 * count).reshape(-1, 2) - 1
            square = points[:, 0] * points[:, 0] + points[:, 1] * points[:, 1]
            inside = (square > 0) & (square <= 1)
            factor = np.sqrt(-2 * portable_log(square[inside]).astype(np.float32) / square[inside])
            ready = np.concatenate([ready, (points[inside, ::-1] * factor[:, None]).reshape(-1)])
        values, ready = ready[:count], ready[count:]
        return np.asarray(values * np.sqrt(np.float32(variance)) + np.float32(mean))

    return _filled(shape, draw)


def scale_fill(
    shape: tuple[int, ...],
    format: FormatLike = "e8m0",
    low: float = 0.125,
    high: float = 2,
    seed: int = DEFAULT_SEED,
) -> Array:
    """`FillUniformScaleDistribution`: scale codes, drawn evenly between the powers of two at or below the bounds.

    Code 0 and NaN never occur. Bounds outside the format's range are refused, where CK would fill in nonsense.
    """
    format = get_format(format)
    if format.signed or format.bits > 8:
        raise ValueError(f"format must be a scale format such as e8m0, ue4m3 or ue5m3, not {format}")
    if not 0 < low <= high < math.inf:
        raise ValueError(f"the scale fill needs 0 < low ≤ high, not {low} and {high}")
    first, last = ((math.frexp(bound)[1] - 1 + format.bias) << format.mantissa_bits for bound in (low, high))
    first, last = max(first, 1), min(last, format.max_code)
    if first > last:
        raise ValueError(
            f"{format} has no scale from {low} to {high}; it spans {format.min_positive} to {format.max}"
        )
    engine, choices = Mersenne(seed), last - first + 1

    def draw(_: int, count: int) -> Array:
        products = np.zeros(0, np.uint64)
        while products.size < count:
            more = engine.words(count - products.size) * choices
            products = np.concatenate([products, more[more % 2**32 >= 2**32 % choices]])
        return first + (products >> 32)

    return _filled(shape, draw).astype(np.uint8)


@ieee_mode
def fill(
    method: str,
    shape: tuple[int, ...],
    format: FormatLike,
    seed: int = DEFAULT_SEED,
    rounding: Rounding = "nearest_even",
) -> Array:
    """A tensor as the attention example's `-init` makes it, in `format`."""
    method, format = look_up("init method", method, INIT_METHODS), get_format(format)
    return cast(_values(method, shape, format, seed), format, rounding, saturate=True)


def _values(method: str, shape: tuple[int, ...], format: Format, seed: int) -> Array:
    match method:
        case "ui":
            return integer_fill(shape, -3, 3, seed)
        case "ni":
            # CK passes the bounds of "ui" as the mean and the variance.
            return _round_half_away(normal_fill(shape, -3, 3, seed))
        case "uf":
            return uniform_fill(shape, 0, 1, seed)
        case "nf":
            return normal_fill(shape, 0, 3, seed)
        case "tf":
            return _filled(shape, lambda start, count: portable_cos(np.arange(start, start + count, 1.0)))
    if format.max_exponent == 127:
        raise ValueError(f"init method 3 spans ± the largest {format}, which overflows float32; use uf or nf")
    return uniform_fill(shape, -format.max, format.max, seed)


def _seed(seed: int) -> int:
    return whole_number("seed", seed, 0, 2**32 - 1)


def _filled(shape: tuple[int, ...], draw: Callable[[int, int], Array]) -> Array:
    values = np.empty(math.prod(checked_shape("the tensor", shape)), np.float32)
    for start in range(0, values.size, _CHUNK):
        values[start : start + _CHUNK] = draw(start, min(_CHUNK, values.size - start))
    return values.reshape(shape)


def _canonical(words: Array, bits: int) -> Array:
    fractions = words.astype(np.int64).astype(np.float32) * np.float32(2.0**-bits)
    return np.asarray(np.minimum(fractions, _JUST_BELOW_ONE))


def _spread(fractions: Array, low: float, high: float) -> Array:
    return np.asarray(fractions * (np.float32(high) - np.float32(low)) + np.float32(low))


def _round_half_away(values: Array) -> Array:
    return np.asarray(np.trunc(values + np.copysign(np.float64(0.5), values)), np.float32)
