"""The dot products that a probe sends: fixed in advance, so that capturing needs no fitting.

They come as 16 × 16 tiles, in which each row of A meets each column of B. That is how a matrix unit works
anyway, and it lets the fit try a model on thousands of them in a millisecond. A capture holds only their
seed, so a change to any bit of them needs a new `DESIGN_VERSION`.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from lpemu.core.random_numbers import Stream
from lpemu.formats.arrays import Array
from lpemu.formats.convert import decode, encode
from lpemu.formats.record import Format, get_format
from lpemu.probing.experiment import SIDE, Experiment, Tiles, joined, operands
from lpemu.targets.matmul import multiply
from lpemu.targets.record import Unit
from lpemu.targets.rules import MOST_BITS, FmaChain

DESIGN_VERSION = 1
_TILES_PER_STYLE = 4
# Terms lie up to this many binades apart, so that the widest adder of any family loses some of them.
_GAP = MOST_BITS + 4


class _Terms(NamedTuple):
    """Values a[tile, row, k] and b[tile, column, k], and the function from their sums to c."""

    a: Array
    b: Array
    c_for: Callable[[Array], Array]
    # How far block scales stray from 1, in binades.
    scale_reach: int = _GAP // 4
    # The exponent that A's and B's scales lie around, for each row.
    scale_centres: Sequence[int | Array] = (0, 0)


class _Designer:
    """Makes a few tiles in each style, from exact operations alone."""

    def __init__(self, experiment: Experiment, stream: Stream) -> None:
        self.experiment, self.stream, self.k = experiment, stream, experiment.k
        self.formats = get_format(experiment.a_format), get_format(experiment.b_format)
        self.accumulator = get_format(experiment.accumulator)
        self.per_tile, self.per_row = (_TILES_PER_STYLE, 1, 1), (_TILES_PER_STYLE, SIDE, 1)
        self.per_element, self.per_result = (_TILES_PER_STYLE, SIDE, self.k), (_TILES_PER_STYLE, SIDE, SIDE)

    def integers(self, low: int | Array, high: int | Array, shape: tuple[int, ...]) -> Array:
        """From `low` to `high` inclusive."""
        return np.asarray(low + (self.stream.uniform(0, 1, shape) * (high - low + 1)).astype(np.int32))

    def chance(self, probability: float | Array, shape: tuple[int, ...]) -> Array:
        return self.stream.uniform(0, 1, shape) < probability

    def numbers(self, format: Format, exponents: Array, plain: float = 0.2) -> Array:
        """Either sign. A share `plain` are powers of two, and some others have all their bits or only the last."""
        words, bits = self.integers(0, 2**30 - 1, exponents.shape), format.mantissa_bits
        kind, mantissas = (words >> 24) / 64, words % (1 << bits)
        mantissas = np.where(
            kind > 0.9, np.where(kind > 0.95, 1, (1 << bits) - 1), mantissas * (kind >= plain)
        )
        return np.asarray(
            np.ldexp((1.0 + mantissas / (1 << bits)) * (1 - (words >> 22 & 2)), exponents.astype(np.int32))
        )

    def span(self, format: Format) -> tuple[int, int]:
        """The exponents of operands whose products neither overflow nor lie further apart than any adder sees."""
        top = min(format.max_exponent, self.accumulator.max_exponent // 2 - 2, _GAP // 4)
        return max(format.min_exponent - format.mantissa_bits, top - _GAP // 2 - 2), top

    def spread(self, format: Format, plain: float = 0.2, most: int | Array = _GAP) -> Array:
        bottom, top = self.span(format)
        return self.numbers(
            format, self.integers(np.maximum(bottom, top - most), top, self.per_element), plain
        )

    def nearby(self, allowed: Array, counts: Sequence[int]) -> list[Array]:
        """For each row, sets of positions that share many bits of their index, as the terms of one step do.

        Set n has `counts[n]` members, all of them where `allowed[n]` holds, and none in an earlier set.
        """
        centre, positions = self.integers(0, self.k - 1, self.per_row), np.arange(self.k)
        window = (2 << self.integers(0, (self.k - 1).bit_length() - 1, self.per_row)) - 1
        free = np.where(self.chance(0.6, self.per_row), window, self.integers(0, 255, self.per_row))
        outside = (positions ^ centre) & ~free
        distance = (
            np.bitwise_count(outside) + outside / 256 + self.stream.uniform(0, 1 / 512, self.per_element)
        )
        sets = []
        for count, permitted in zip(counts, allowed, strict=True):
            ranks = np.argsort(np.where(permitted, distance, np.inf), axis=-1, kind="stable")
            chosen = np.zeros(self.per_element, bool)
            np.put_along_axis(chosen, ranks[..., :count], True, axis=-1)
            distance = np.where(chosen, np.inf, distance)
            sets.append(chosen)
        return sets

    def some(self, count: int) -> Array:
        return self.nearby(np.ones(1, bool), [count])[0]

    def c_near(self, sizes: Array, low: int = -_GAP, high: int = _GAP, zeros: float = 0.1) -> Array:
        exponents = np.frexp(sizes)[1] - 1 + self.integers(low, high, self.per_result)
        exponents = np.minimum(exponents, self.accumulator.max_exponent)
        return np.asarray(self.numbers(self.accumulator, exponents) * ~self.chance(zeros, self.per_result))

    def c_mixed(self, sums: Array) -> Array:
        """Far from the sum, close to it, or cancelling it up to the last few bits."""
        kind = self.integers(0, 3, self.per_result)
        near = np.where(kind == 0, self.c_near(sums, -3, 3), self.c_near(sums))
        return np.where(kind == 1, self.c_near(sums, -26, -2, 0.3) - sums, near)

    def first_alone(self) -> _Terms:
        """c and the first product, which meet whatever the steps and their order are."""
        a, b = (self.spread(format, most=8) for format in self.formats)
        return _Terms(a * (np.arange(self.k) == 0), b, self.c_mixed, 0)

    def few(self) -> _Terms:
        a, b = (
            self.spread(format, most=self.integers(1, _GAP // 2, self.per_tile)) for format in self.formats
        )
        return _Terms(a * self.some(4) * self.chance(0.7, self.per_element), b, self.c_mixed)

    def absorbed(self, small: int = 1, with_c: bool = False) -> _Terms:
        """Two large products cancel, and leave what the adder kept of a small one or of c."""
        is_large = self.chance(0.5, (_TILES_PER_STYLE, 1, self.k))
        plus, minus, rest = self.nearby(np.stack([is_large, is_large, ~is_large]), [1, 1, small])
        large_a, large_b = (
            self.numbers(format, self.span(format)[1] - self.integers(0, 1, self.per_row))
            for format in self.formats
        )
        a = large_a * plus - large_a * minus + self.spread(self.formats[0]) * rest
        b = np.where(is_large, large_b, self.spread(self.formats[1]))
        return _Terms(a, b, lambda _: self.c_near(large_a * large_b.mT, -_GAP, 0, 0 if with_c else 0.85), 0)

    def absorbed_c(self) -> _Terms:
        return self.absorbed(0, with_c=True)

    def absorbed_many(self) -> _Terms:
        return self.absorbed(4)

    def ties(self) -> _Terms:
        """A power of two lies near half a unit of c's last place, and a far smaller term decides the rounding."""
        is_large = self.chance(0.5, (_TILES_PER_STYLE, 1, self.k))
        large, rest = self.nearby(np.stack([is_large, ~is_large]), [1, 1])
        a, b = (
            np.where(
                is_large,
                2.0 ** (top - 1),
                self.numbers(format, self.integers(max(bottom, top - 12), top - 1, self.per_element), 0.6),
            )
            for format in self.formats
            for bottom, top in [self.span(format)]
        )
        half = (a * large).max(axis=-1, keepdims=True) * (b * is_large).max(axis=-1, keepdims=True).mT
        bits = self.accumulator.mantissa_bits + 1
        gaps = np.where(self.chance(0.7, self.per_tile), bits, self.integers(bits // 3, bits, self.per_tile))
        gaps = gaps + self.chance(0.4, self.per_result)
        c = self.numbers(self.accumulator, np.frexp(half)[1] - 1 + gaps, 0.5)
        c = np.ldexp(np.trunc(c / (2 * half)), 1) * half
        signs = 1 - 2 * self.chance(0.5, self.per_row)
        return _Terms(a * (large | rest) * signs, b, lambda _: c, 0)

    def low_ties(self) -> _Terms:
        """The same with c as the half unit."""
        a, b = (self.spread(format, 0.5, 3) for format in self.formats)
        bits = self.accumulator.mantissa_bits + 1

        def c_for(sums: Array) -> Array:
            nudges = np.ldexp(
                self.integers(-1, 1, self.per_result) * 1.0, -self.integers(1, 18, self.per_result)
            )
            exponents = np.frexp(sums)[1] - 1 - bits - self.integers(0, 2, self.per_result)
            return np.asarray(np.ldexp((1 + nudges) * (1 - 2 * self.chance(0.5, self.per_result)), exponents))

        return _Terms(a * self.some(1), b, c_for, 0)

    def ordinary(self) -> _Terms:
        a, b = (self.stream.bell(self.per_element).astype(np.float64) for _ in self.formats)
        return _Terms(a, b, lambda sums: self.c_near(sums, -4, 4, 0.3), 2)

    def wide(self) -> _Terms:
        a, b = (
            self.spread(format, most=self.integers(2, _GAP // 2, self.per_tile)) for format in self.formats
        )
        return _Terms(
            a * self.chance(1 / self.integers(1, 6, self.per_row), self.per_element), b, self.c_mixed
        )

    def cancelling(self) -> _Terms:
        """Most products have a partner of the other sign."""
        a, b = (
            self.spread(format, most=self.integers(2, _GAP // 2, self.per_tile)) for format in self.formats
        )
        positions = np.arange(self.k)
        partners = positions ^ self.integers(1, SIDE - 1, self.per_tile)
        follows = (partners < positions) & self.chance(0.9, (_TILES_PER_STYLE, 1, self.k))
        a_partner, b_partner = (np.take_along_axis(x, partners, axis=-1) for x in (a, b))
        return _Terms(np.where(follows, -a_partner, a), np.where(follows, b_partner, b), self.c_mixed)

    def around(self, low: int, high: int, c_for: Callable[[Array], Array]) -> _Terms:
        """Products from 2^low to 2^high, or as near as formats and scales come. Some rows have only a few."""
        lean = self.integers(-2, 2, self.per_tile)
        lean = np.where(abs(lean) == 2, lean * (abs(low) // 4), 0)
        sides, shortfalls = [], []
        for format, sign in zip(self.formats, (1, -1), strict=True):
            wanted = self.integers(low // 2, high // 2, self.per_row) + sign * lean
            exponent = np.clip(wanted, format.min_exponent - 1, format.max_exponent - 1)
            sides.append(self.numbers(format, exponent + self.integers(-2, 1, self.per_element)))
            shortfalls.append(wanted - exponent)
        present = np.where(self.chance(0.4, self.per_row), self.some(3), self.chance(0.95, self.per_row))
        return _Terms(sides[0] * present, sides[1], c_for, 4, shortfalls)

    def tiny(self) -> _Terms:
        least, bits = self.accumulator.min_exponent, self.accumulator.mantissa_bits
        floor = np.full(self.per_result, self.accumulator.min_normal)
        if self.experiment.scale_block and self.chance(0.5, ()):
            # Narrow products have few bits, so only terms that lie far apart show what is cut down here.
            centres = [
                self.integers((least - bits) // 2, least // 2, self.per_row) - self.span(x)[1]
                for x in self.formats
            ]
            a, b = (self.spread(format, most=10) for format in self.formats)
            if self.chance(0.5, ()):
                return _Terms(a * self.some(3), b, np.zeros_like, scale_centres=centres)
            # The same between blocks, where one step spans several.
            present = np.arange(self.k) % self.experiment.scale_block == 0
            return _Terms(
                a * present, b, np.zeros_like, _GAP // 2, [centre - _GAP // 4 for centre in centres]
            )
        return self.around(least - bits - 8, least + 6, lambda _: self.c_near(floor, -bits, 4, 0.6))

    def huge(self) -> _Terms:
        top = self.accumulator.max_exponent
        ceiling = np.full(self.per_result, 2.0**top)
        return self.around(top - 5, top + 5, lambda _: self.c_near(ceiling, -2, 1, 0.3))

    def far_scales(self) -> _Terms:
        """One scale can overflow a partial sum, or underflow it, where both together would not."""
        return self.few()._replace(scale_reach=127)

    def zeros(self) -> _Terms:
        """Every product of a row is the same zero, or as small as a product can be, so that signs of zero show."""
        a, b = (
            np.broadcast_to(
                self.numbers(format, format.min_exponent * self.integers(0, 1, self.per_row) - 1)
                * self.chance(0.6, self.per_row),
                self.per_element,
            )
            for format in self.formats
        )
        floor = np.full(self.per_result, self.accumulator.min_normal)
        return _Terms(a, b, lambda _: self.c_near(floor, -3, 0, 0.6), 127)

    def special(self) -> _Terms:
        def sprinkled(x: Array, rate: float, finite: bool = False) -> Array:
            choices = np.array([0.0, -0.0] if finite else [0.0, -0.0, np.inf, -np.inf, np.nan, -np.nan])
            return np.where(
                self.chance(rate, x.shape), choices[self.integers(0, len(choices) - 1, x.shape)], x
            )

        a, b = (
            sprinkled(
                self.numbers(
                    format,
                    self.integers(format.min_exponent - 2, format.max_exponent, self.per_element)
                    // self.integers(1, 4, self.per_tile),
                ),
                0.7 / self.k,
                format.specials == "none",
            )
            for format in self.formats
        )
        a = np.where(np.isfinite(a) & self.chance(0.3, self.per_row), np.copysign(0, a), a)
        return _Terms(a, b, lambda sums: sprinkled(self.c_near(np.nan_to_num(sums)), 0.3), -1)

    def scales(self, reach: int, centre: int | Array) -> Array:
        """Scale codes [tile, row, block]. A negative reach lets some be NaN."""
        format, block = get_format(self.experiment.scale_format), self.experiment.scale_block
        shape = (_TILES_PER_STYLE, SIDE, self.k // block if block else 0)
        far = np.where(self.chance(0.5, self.per_tile), abs(reach), abs(reach) // 4)
        exponents = np.where(
            self.chance(0.3, self.per_tile),
            self.integers(-far, far, self.per_row),
            self.integers(-far, far, shape),
        )
        values = abs(self.numbers(format, exponents + centre)) if reach else np.ones(shape)
        values = np.where(self.chance(0.03 * (reach < 0), shape), np.nan, values)
        return encode(values, format, "toward_zero", saturate=True)

    def codes(self, values: Array, format: Format) -> Array:
        """Finite values saturate; an infinity that the format lacks becomes its largest value."""
        limit = np.where(np.isinf(values) & (format.specials == "ieee"), np.inf, format.max)
        return encode(np.clip(values, -limit, limit), format, "toward_zero")

    def tiles(self, style: str) -> Tiles:
        terms: _Terms = getattr(self, style)()
        a, b = (self.codes(values, format) for values, format in zip(terms[:2], self.formats, strict=True))
        a_scales, b_scales = (self.scales(terms.scale_reach, centre) for centre in terms.scale_centres)
        tiles = Tiles(a, b.mT, np.empty(0), a_scales, b_scales.mT)
        block = self.experiment.scale_block
        adder = Unit(("fp32",), FmaChain(), partial_k=block, scale_block=block, scaling="combined")
        sums = multiply(adder, *operands(self.experiment, tiles)).astype(np.float64)
        c = terms.c_for(np.nan_to_num(sums, posinf=0, neginf=0))
        return tiles._replace(c=decode(self.codes(c, self.accumulator), self.accumulator))


# Each style is a method of the designer. With so few terms, a model that is partly right matches some.
SPARSE_STYLES = ("first_alone", "absorbed", "absorbed_c", "few", "absorbed", "ties", "absorbed_many", "few")
DENSE_STYLES = ("low_ties", "ordinary", "wide", "cancelling", "cancelling")
EDGE_STYLES = ("tiny", "tiny", "tiny", "huge", "far_scales", "zeros", "special")
STYLES = (*SPARSE_STYLES, *DENSE_STYLES, *EDGE_STYLES)
TILES_PER_BATCH = len(STYLES) * _TILES_PER_STYLE
DOTS_PER_BATCH = TILES_PER_BATCH * SIDE * SIDE


def batch(experiment: Experiment, seed: int, number: int) -> Tiles:
    """Tile n has the style `STYLES[n % len(STYLES)]`."""
    designer = _Designer(experiment, Stream(seed, f"probe {number}"))
    with np.errstate(invalid="ignore", divide="ignore"):
        by_style = joined([designer.tiles(style) for style in STYLES])
    return by_style.take(np.arange(TILES_PER_BATCH).reshape(len(STYLES), -1).T.ravel())
