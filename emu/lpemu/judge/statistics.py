"""The tests: every element, row, column and head of an output against its own predicted error."""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from lpemu.core.prediction import Prediction
from lpemu.core.rounding import KernelRounding
from lpemu.formats.arrays import Array
from lpemu.formats.devices import rounded, step
from lpemu.formats.record import Format
from lpemu.judge import constants
from lpemu.judge.noise import finite, row_sums, sigmas

# Keeps quotients finite where nothing at all is allowed, and their squares too.
_TINY, _HUGE = 1e-150, 1e60
_HALVINGS = 10
# Any share would do, as the inequalities hold for each.
_FAR_ROWS = 1 / 8


class Observed(NamedTuple):
    """Some rows of a kernel's output."""

    # float64 [rows, columns], and [rows, 1].
    values: Array
    summary: Array | None
    format: Format
    # For each row, in rising order, the number of its part: one head of one sequence, or one matrix.
    parts: Array

    def rows(self, places: Array | slice) -> "Observed":
        summary = None if self.summary is None else self.summary[places]
        return Observed(self.values[places], summary, self.format, self.parts[places])


class Test(NamedTuple):
    # For each row, the share of its limit that the row, or the row's part, uses.
    used: Array
    # Takes a row's place. In the answer, {row} and {part} stand for their names.
    detail: Callable[[int], str]
    # Where `used` also counts an average over all parts: the same without it.
    alone: Array | None = None


def sources(values: Array, format: Format, rounding: KernelRounding) -> tuple[Array, Array]:
    """The least and the greatest number that a kernel would round to each value."""
    size = np.minimum(np.abs(values), format.max)
    above, below = step(size, format), step(np.nextafter(size, 0), format)
    inner, outer = (size, size + above) if rounding == "toward_zero" else (size - below / 2, size + above / 2)
    if not (size < format.max).all():
        # An overflow gives Inf. Formats of 8 bits or fewer clamp, and truncation never overflows.
        inner = np.where(
            np.abs(values) > format.max, np.maximum(outer, finite(np.abs(values)) - above), inner
        )
        clamps = format.bits <= 8 or rounding == "toward_zero"
        outer = np.where((np.abs(values) > format.max) | (clamps & (size == format.max)), np.inf, outer)
    inner = np.where(size == 0, -outer, inner)
    return np.where(values < 0, -outer, inner), np.where(values < 0, -inner, outer)


def _chi_square_limit(usual: Array, freedom: Array, count: int) -> Array:
    """For a mean of squared errors, in units of their variance. Laurent and Massart (2000), lemma 1."""
    usual, tail = constants.WORST_BINADE**2 * usual, math.log(count / constants.FALSE_ALARM) / freedom
    limit: Array = usual + 2 * np.sqrt(usual * tail) + 2 * tail
    return limit


class Examination:
    """All tests of some rows under one prediction."""

    def __init__(self, observed: Observed, prediction: Prediction) -> None:
        self.observed, self.prediction = observed, prediction
        values, centre, gain = observed.values, prediction.centre, prediction.gain
        self.starts = np.flatnonzero(np.diff(observed.parts, prepend=-1))
        self.lengths = np.diff(self.starts, append=len(values))
        # Only where both are numbers, and something is predicted, can a distance be judged.
        free = ~np.isfinite(prediction.variance + prediction.drift) | (
            prediction.tainted & ~np.isfinite(values)
        )
        self.judged = np.isfinite(centre) & ~np.isnan(values) & ~free
        low, high = sources(values, observed.format, prediction.rounding)
        overflowed = np.isinf(values) & (np.abs(centre) * (1 + constants.BLIND_GAIN) < observed.format.max)
        agrees = np.isnan(values) | (values == centre) | np.isnan(centre) & np.isinf(values)
        if observed.format.bits <= 8:
            agrees |= np.isinf(centre) & (values == np.sign(centre) * observed.format.max)
        self.misplaced = ~free & np.where(np.isfinite(centre), np.isnan(values) | overflowed, ~agrees)

        self.centre, self.drift = self._kept(centre), self._kept(prediction.drift)
        self.row = self._kept(gain.row)
        self.low, self.high = self._kept(low - centre) - self.drift, self._kept(high - centre) + self.drift
        # An output that overflows or clamps says nothing of its error's size.
        self.measurable = self.judged & np.isfinite(high - low)
        self.error = np.where(self.measurable, values - centre, 0)
        self.direction = np.where(self.measurable, gain.direction, 0)
        self.half_step = np.where(self.measurable, np.maximum(high - values, values - low), 0)
        self.variance = self._kept(prediction.variance) + _TINY**2
        self.gains = row_sums(self.direction, self.error)
        self.rounding_gain = row_sums(np.abs(self.direction), self.half_step)
        self.hidden_gain = self.rounding_gain + row_sums(np.abs(self.direction), self.drift)
        self.gain_limit = gain.limit + gain.drift + self.hidden_gain + _TINY

        # Where a row's gain dwarfs its noise, the gain is taken out. Elsewhere it counts as noise.
        reach = (gain.limit + gain.drift) / sigmas(len(values))
        self.apart = np.flatnonzero(reach**2 * row_sums(self.row, self.row, 1 / self.variance) > 4)
        self.gain_pattern = reach * self.row
        self.gain_pattern[self.apart] = 0
        self.variance += self.gain_pattern**2
        self.sigma = np.sqrt(self.variance)
        # How far the output lies, in σ, from everything that rounding and drift can account for.
        self.beyond_rounding = _beyond(self.low, self.high, 0)
        self.excess = self.beyond_rounding.copy()
        self.excess[self.apart] = self._excess_without_gain(self.apart)
        self.excess = np.clip(self.excess / self.sigma, -_HUGE, _HUGE)

    def _kept(self, array: Array) -> Array:
        return array if self.judged.all() else np.where(self.judged, array, 0)

    def _excess_without_gain(self, rows: Array) -> Array:
        """Under the gain, within its limit, that leaves the least. That is convex, so halving finds it."""
        gain, low, high, centre = self.prediction.gain, self.low[rows], self.high[rows], self.row[rows]
        limit, pull = (gain.limit + gain.drift)[rows], centre / self.variance[rows]
        least, most = (
            np.clip((self.gains + side * self.hidden_gain)[rows], -limit, limit) for side in (-1, 1)
        )
        # One wild element must not drag the others out of their limits.
        most_pull = constants.WORST_BINADE * sigmas(centre.size) * self.sigma[rows] + self.drift[rows]
        steepness = np.max(np.abs(centre) / self.sigma[rows], axis=1, keepdims=True, initial=0)
        for _ in range(_HALVINGS):
            at = np.flatnonzero((most - least) * steepness > 1 / 8)
            middle = (least[at] + most[at]) / 2
            beyond = np.clip(_beyond(low[at], high[at], middle * centre[at]), -most_pull[at], most_pull[at])
            is_short = row_sums(pull[at], beyond) > 0
            least[at], most[at] = np.where(is_short, middle, least[at]), np.where(is_short, most[at], middle)
        resolution = (most - least) * np.abs(centre)
        return _beyond(low - resolution, high + resolution, least * centre)

    def by_part(self, per_row: Array) -> Array:
        return np.add.reduceat(per_row, self.starts)

    def to_rows(self, per_part: Array) -> Array:
        return np.repeat(np.ravel(per_part), self.lengths)

    @functools.cached_property
    def tests(self) -> dict[str, Test]:
        broken = self.misplaced.sum(axis=1)
        tests = {
            "non-finite": Test(
                np.where(broken, np.inf, 0), lambda _: f"{broken.sum():,} misplaced Inf or NaN"
            ),
            "elements": Test(self.element_use.max(axis=1), self._element_detail),
            "rows": self._rows(),
            "columns": self._columns(),
            "heads": self._parts(),
            "gain": self._gain[0],
            "bias": self._bias(),
        }
        return tests if self.observed.summary is None else tests | {"summary": self._summary()}

    @functools.cached_property
    def used(self) -> Array:
        """For each row, the largest share of any limit."""
        return np.asarray(np.max([test.used for test in self.tests.values()], axis=0))

    @property
    def used_by_parts_alone(self) -> Array:
        """The same, without the averages over the whole output."""
        local = [test.used if test.alone is None else test.alone for test in self.tests.values()]
        return np.asarray(np.max(local, axis=0))

    @property
    def ok(self) -> bool:
        return bool((self.used <= 1).all())

    @property
    def element_sigmas(self) -> float:
        return constants.WORST_BINADE * sigmas(self.excess.size)

    @functools.cached_property
    def element_use(self) -> Array:
        return np.abs(self.excess) / self.element_sigmas

    def element_limit(self, row: int, column: int) -> float:
        gain = self.prediction.gain.limit[row, 0] * abs(self.row[row, column]) * (row in self.apart)
        return float(self.element_sigmas * self.sigma[row, column] + self.drift[row, column] + gain)

    def _element_detail(self, row: int) -> str:
        column = self.element_use[row].argmax()
        return f"{_sigmas_off(self.excess[row, column])} in column {column} of {{row}}"

    @functools.cached_property
    def _usual(self) -> Array:
        """[rows, 1]: the mean square that the excess usually has."""
        return self.prediction.share * np.ones((len(self.excess), 1))

    def _rows(self) -> Test:
        count, columns = self.excess.shape
        squares = row_sums(self.excess, self.excess) / columns
        freedom, usual = (
            np.full((count, 1), float(columns)),
            np.maximum(self._usual, self.prediction.unsteady),
        )
        # Columns that err together have fewer degrees of freedom. What counts is the variance in the direction
        # of this very error, which is costly to predict; so it is asked for only where it decides.
        limits = (_chi_square_limit(usual, degrees, count) for degrees in (freedom, freedom / columns))
        doubtful = np.flatnonzero((squares > next(limits)) & (squares <= next(limits)))
        if len(doubtful):
            unit = (self.excess / np.sqrt(squares * columns) / self.sigma)[doubtful]
            along = self.prediction.variance_along
            variance = along(doubtful, unit) if along else 1
            for pattern in (self.gain_pattern, *self.prediction.patterns):
                variance = variance + row_sums(unit, finite(pattern[doubtful])) ** 2
            freedom[doubtful] /= np.clip(np.nan_to_num(variance, nan=np.inf), 1, columns)
        sizes = np.sqrt(squares / _chi_square_limit(usual, freedom, count))[:, 0]
        gains = np.abs(self.gains / self.gain_limit)[:, 0]

        def detail(row: int) -> str:
            if sizes[row] > gains[row] and gains[row] <= 1:
                return f"RMS {_sigmas_off(math.sqrt(squares[row, 0]))} in {{row}}"
            return f"gain {1 + self.gains[row, 0]:.4f} in {{row}}; allowed 1 ± {self.gain_limit[row, 0]:.2g}"

        return Test(np.maximum(sizes, gains), detail)

    @functools.cached_property
    def _alike(self) -> Array:
        """[parts, 1]: how many rows, on average, share one error."""
        prints = finite(self.prediction.prints)
        total = self.by_part(finite(prints / np.sqrt(row_sums(prints, prints))))
        return np.clip(row_sums(total, total) / self.lengths[:, None], 1, self.lengths[:, None])

    @functools.cached_property
    def _column_squares(self) -> tuple[Array, Array, Array]:
        """Each part's mean square in each column, its usual value, and its degrees of freedom."""
        lengths = self.lengths[:, None]
        return (
            self.by_part(self.excess**2) / lengths,
            self.by_part(self._usual) / lengths,
            lengths / self._alike,
        )

    def _columns(self) -> Test:
        squares, usual, freedom = self._column_squares
        # In a few rows the worst binade can meet a large error, as it can in one element.
        limit = _chi_square_limit(usual, freedom / constants.WORST_BINADE**2, squares.size)
        worst, column = squares.max(axis=1), self.to_rows(squares.argmax(axis=1))
        size = np.sqrt(self.to_rows(worst))
        return Test(
            size / np.sqrt(self.to_rows(limit)),
            lambda row: f"RMS {_sigmas_off(size[row])} in column {column[row]} of {{part}}",
        )

    def _parts(self) -> Test:
        squares, usual, freedom = self._column_squares
        size = np.sqrt(self.to_rows(squares.mean(axis=1)))
        limit = np.sqrt(self.to_rows(_chi_square_limit(usual, freedom, len(squares))))
        # Rare flips make a mean's tail long. But by Markov's inequality few rows lie far above the usual,
        # and by Hoeffding's not many more than that.
        is_far = row_sums(self.excess, self.excess) / self.excess.shape[1] * _FAR_ROWS > self._usual
        most_far = _FAR_ROWS + np.sqrt(math.log(len(squares) / constants.FALSE_ALARM) / freedom / 2)
        far = self.to_rows(self.by_part(is_far * 1.0) / self.lengths[:, None] / most_far)
        return Test(np.maximum(size / limit, far), lambda row: f"RMS {_sigmas_off(size[row])} in {{part}}")

    def _allowed_means(self, direction: Array) -> tuple[Array, Array]:
        """For each row, the least and greatest mean that the error's product with `direction` may have.

        Drift may push every element one way; and where values crowd into one step, so does the output's rounding.
        """
        push = np.sign(direction) * (self.drift + self.prediction.gain.drift * np.abs(self.row))
        truncate = self.prediction.rounding == "toward_zero"
        pushed = [self.centre + side * push for side in (-1, 1)]
        format = self.observed.format
        means = [
            (x - truncate * np.sign(x) * step(x, format) / 2, rounded(x, format, truncate)) for x in pushed
        ]
        low, high = ([row_sums(direction, x - self.centre) for x in pair] for pair in means)
        return np.hstack(low), np.hstack(high)

    def _average(self, direction: Array, weights: Array, sigma: Array | None) -> tuple[Array, Array, Array]:
        """The weighted mean of each row's error along `direction`, for each part and then for all together.

        Gives the means, the share of its limit that each uses, and a shift that would take it beyond that.
        By Hoeffding's inequality, independent errors of random sign sum to a few times the root of their sum
        of squares, whatever their sizes are. `sigma` predicts those sizes, which helps where rows are few.
        """

        def sums(per_row: Array) -> Array:
            per_part = self.by_part(per_row)
            return np.vstack([per_part, per_part.sum(axis=0)])

        terms, total = weights * row_sums(direction, self.error), sums(weights) + _TINY
        low, high = (sums(weights * means) / total for means in self._allowed_means(direction))
        patterns = (2 * self.prediction.gain.sample * self.row, *self.prediction.patterns)
        shared = sum(np.abs(sums(weights * row_sums(direction, finite(x)))) for x in patterns) / total
        low, high = low.min(axis=1, keepdims=True) - shared, high.max(axis=1, keepdims=True) + shared
        # Heads may be copies of one another, so the whole output is worth no more rows than its prints show.
        prints = finite(self.prediction.prints)
        overall = finite(prints / np.sqrt(row_sums(prints, prints))).sum(axis=0)
        alike = np.vstack([self._alike, [[max(overall @ overall / len(prints), self._alike.mean())]]])
        spread = sigmas(len(total)) * np.sqrt(alike) / total
        mean, chance = sums(terms) / total, spread * np.sqrt(sums(terms**2))
        # A shift adds to the sum of squares too, by this share of itself.
        growth = spread * np.sqrt(sums(weights**2))
        telling = np.where(growth < 1, (np.maximum(high - mean, mean - low) + chance) / (1 - growth), np.inf)
        if sigma is not None:
            predicted = spread * constants.WORST_BINADE * np.sqrt(sums((weights * sigma) ** 2))
            chance = np.minimum(chance, predicted)
            telling = np.minimum(telling, np.maximum(high - mean, mean - low) + predicted)
        used = np.abs(mean - (low + high) / 2) / ((high - low) / 2 + chance + _TINY)
        return mean[:, 0], used[:, 0], np.where(total > _TINY, telling, np.inf)[:, 0]

    def _averaged_test(self, means: Array, used: Array, spelled: Callable[[float], str]) -> Test:
        per_row, means_per_row = self.to_rows(used[:-1]), self.to_rows(means[:-1])
        return Test(
            np.maximum(per_row, used[-1]),
            lambda row: (
                f"{spelled(means[-1])} in the whole output"
                if used[-1] > per_row[row]
                else f"{spelled(means_per_row[row])} in {{part}}"
            ),
            per_row,
        )

    @functools.cached_property
    def _gain(self) -> tuple[Test, Array]:
        gain = self.prediction.gain
        sigma = np.sqrt(gain.sigma**2 + self.hidden_gain**2 / 3)
        usual = gain.sigma**2 * self.prediction.share + self.hidden_gain**2 / 3 + gain.drift**2
        # Weights that follow the variance in full would leave too few rows that count.
        weights = np.where(self.direction.any(axis=1, keepdims=True), 1 / (usual + _TINY), 0)
        weights = np.minimum(weights, np.median(weights[weights > 0]) if weights.any() else 0)
        means, used, telling = self._average(self.direction, weights / (weights.max() or 1), sigma)
        return self._averaged_test(means, used, lambda mean: f"{1 + mean:.5f}"), telling[:-1]

    def _bias(self) -> Test:
        size = np.sqrt(
            self._kept(self.prediction.expected) + self.variance + self.half_step**2 + self.drift**2
        )
        direction = np.where(self.measurable, 1 / size, 0) / size.shape[1]
        means, used, _ = self._average(direction, np.ones((len(size), 1)), None)
        return self._averaged_test(means, used, lambda mean: f"{mean:+.2g}σ")

    def _summary(self) -> Test:
        values, expected, limit = (
            self.observed.summary,
            self.prediction.summary,
            self.prediction.summary_limit,
        )
        assert values is not None and expected is not None and limit is not None
        return summary_test(values, expected, limit + self.prediction.summary_rounding)

    def telling_gains(self) -> tuple[Array, Array]:
        """Gain errors that these tests catch for certain: in each row alone, and in each part.

        The kernel's own gain, and a second rounding of its output, may each hide some of one.
        """
        rows = (self.gain_limit + np.fmin(np.abs(self.gains), self.gain_limit) + self.rounding_gain)[:, 0]
        rows = np.where(self.direction.any(axis=1), rows, np.inf)
        return rows, np.minimum(np.minimum.reduceat(rows, self.starts), self._gain[1])


def summary_test(values: Array, expected: Array, limit: Array) -> Test:
    same = (values == expected) | (~np.isfinite(values) & np.isnan(expected)) | (limit == np.inf)
    used = np.where(same, 0, np.nan_to_num(np.abs(values - expected) / limit, nan=np.inf, posinf=np.inf))
    return Test(
        used[:, 0],
        lambda row: f"{values[row, 0]:.7g} in {{row}}; expected {expected[row, 0]:.7g} ± {limit[row, 0]:.2g}",
    )


def _beyond(low: Array, high: Array, x: Array | float) -> Array:
    """The signed distance from x to the interval."""
    distance: Array = np.minimum(np.maximum(x, low), high) - x
    return distance


def _sigmas_off(size: float) -> str:
    return f"{abs(size):.1f}σ" if abs(size) < 1e4 else "over 10,000σ"
