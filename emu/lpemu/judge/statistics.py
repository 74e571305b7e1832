"""The tests: every element, row, column and head of an output against its own predicted error."""

import functools
import math
from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np

from lpemu.core.prediction import Prediction
from lpemu.formats.arrays import Array
from lpemu.formats.devices import Device, pieces
from lpemu.judge import constants
from lpemu.judge.elements import (
    MISMATCHES_SHOWN,
    TINY,
    Elements,
    Failing,
    Figures,
    Observed,
    chi_square_limit,
    element_sigmas,
)
from lpemu.judge.noise import row_sums, sigmas
from lpemu.native.spread import spread

# Any share would do, as the inequalities hold for each.
_FAR_ROWS = 1 / 8
# The elements' tests hold some 25 arrays at once, and a GPU may have little memory to spare.
_MOST_VALUES = 1 << 22


class Test(NamedTuple):
    # For each row, the share of its limit that the row, or the row's part, uses.
    used: Array
    # Takes a row's place. In the answer, {row} and {part} stand for their names.
    detail: Callable[[int], str]
    # Where `used` also counts an average over all parts: the same without it.
    alone: Array | None = None


class Examination:
    """All tests of some rows. It keeps a few figures for each row, and nothing for each element."""

    def __init__(
        self, observed: Observed, predicted: Prediction | Iterable[tuple[Observed, Prediction]]
    ) -> None:
        """A large output comes as its runs of rows, in order, each with its prediction."""
        self.observed, (self.count, self.columns) = observed, observed.values.shape
        self.starts = np.flatnonzero(np.diff(observed.parts, prepend=-1))
        self.lengths = np.diff(self.starts, append=self.count)
        self.rows: dict[str, Array] = {}
        self.failing, self.worst = 0, list[Failing]()
        self._freedom = np.full((self.count, 1), float(self.columns))
        self._part_sums: list[Array] = []
        first = 0
        for seen, prediction in [(observed, predicted)] if isinstance(predicted, Prediction) else predicted:
            self._take(seen, prediction, first)
            first += len(seen.values)
            # The next prediction is made while this name still holds the last.
            del prediction

    def _take(self, seen: Observed, prediction: Prediction, first: int) -> None:
        device = Device.holding(prediction.centre)
        runs = pieces(len(seen.values), self.columns, min(device.piece(), _MOST_VALUES))

        def figures(at: slice) -> Figures:
            part = prediction if len(runs) == 1 else prediction.rows(at)
            return Elements(seen.rows(at), part, self.count).figures(first + at.start)

        found = list(spread(figures, runs, lambda at: 0 if device.place else seen.values[at].size))
        for at, one in zip(runs, found, strict=True):
            for name, figure in one.rows.items():
                if name not in self.rows:
                    self.rows[name] = np.empty((self.count, figure.shape[1]), figure.dtype)
                self.rows[name][first + at.start : first + at.stop] = figure
            sums = one.column_squares, one.prints
            self._part_sums = self._part_sums or [np.zeros((len(self.starts), x.shape[1])) for x in sums]
            for total, part in zip(self._part_sums, sums, strict=True):
                total[np.searchsorted(self.observed.parts[self.starts], one.parts)] += part
            self.failing += one.failing
            self.worst = sorted(self.worst + one.worst)[:MISMATCHES_SHOWN]
        # The variance in the direction of a row's very error is costly to predict, so only doubtful rows get it.
        if len(doubtful := np.concatenate([one.doubtful for one in found])):
            along = prediction.variance_along
            variance = along(doubtful - first, np.concatenate([one.units for one in found])) if along else 1
            variance = variance + np.concatenate([one.of_patterns for one in found])
            self._freedom[doubtful] /= np.clip(np.nan_to_num(variance, nan=np.inf), 1, self.columns)

    def by_part(self, per_row: Array) -> Array:
        return np.add.reduceat(per_row, self.starts)

    def to_rows(self, per_part: Array) -> Array:
        return np.repeat(np.ravel(per_part), self.lengths)

    @functools.cached_property
    def tests(self) -> dict[str, Test]:
        broken = self.rows["broken"][:, 0]
        tests = {
            "non-finite": Test(
                np.where(broken, np.inf, 0), lambda _: f"{broken.sum():,.0f} misplaced Inf or NaN"
            ),
            "elements": self._elements(),
            "rows": self._rows(),
            "columns": self._columns(),
            "heads": self._parts(),
            "gain": self._gain[0],
            "bias": self._bias(),
        }
        if (summary := self.observed.summary) is not None:
            tests["summary"] = summary_test(summary, self.rows["summary"], self.rows["summary_limit"])
        return tests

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

    def _elements(self) -> Test:
        worst, column = self.rows["worst"][:, 0], self.rows["worst_column"][:, 0]
        return Test(
            worst / element_sigmas(self.count * self.columns),
            lambda row: f"{_sigmas_off(worst[row])} in column {column[row]} of {{row}}",
        )

    def _rows(self) -> Test:
        squares, gain, limit = (self.rows[name] for name in ("squares", "gain", "gain_limit"))
        sizes = np.sqrt(squares / chi_square_limit(self.rows["row_usual"], self._freedom, self.count))[:, 0]
        gains = np.abs(gain / limit)[:, 0]

        def detail(row: int) -> str:
            if sizes[row] > gains[row] and gains[row] <= 1:
                return f"RMS {_sigmas_off(math.sqrt(squares[row, 0]))} in {{row}}"
            return f"gain {1 + gain[row, 0]:.4f} in {{row}}; allowed 1 ± {limit[row, 0]:.2g}"

        return Test(np.maximum(sizes, gains), detail)

    @functools.cached_property
    def _alike(self) -> Array:
        """[parts + 1, 1]: how many rows, on average, share one error; in each part, and then in all together."""
        prints, lengths = self._part_sums[1], self.lengths[:, None]
        in_parts, overall = np.clip(row_sums(prints, prints) / lengths, 1, lengths), prints.sum(axis=0)
        # Heads may be copies of one another, so the whole output is worth no more rows than its prints show.
        return np.vstack([in_parts, [[max(overall @ overall / self.count, in_parts.mean())]]])

    @functools.cached_property
    def _column_squares(self) -> tuple[Array, Array, Array]:
        """Each part's mean square in each column, its usual value, and its degrees of freedom."""
        lengths = self.lengths[:, None]
        return (
            self._part_sums[0] / lengths,
            self.by_part(self.rows["usual"]) / lengths,
            lengths / self._alike[:-1],
        )

    def _columns(self) -> Test:
        squares, usual, freedom = self._column_squares
        # In a few rows the worst binade can meet a large error, as it can in one element.
        limit = chi_square_limit(usual, freedom / constants.WORST_BINADE**2, squares.size)
        worst, column = squares.max(axis=1), self.to_rows(squares.argmax(axis=1))
        size = np.sqrt(self.to_rows(worst))
        return Test(
            size / np.sqrt(self.to_rows(limit)),
            lambda row: f"RMS {_sigmas_off(size[row])} in column {column[row]} of {{part}}",
        )

    def _parts(self) -> Test:
        squares, usual, freedom = self._column_squares
        size = np.sqrt(self.to_rows(squares.mean(axis=1)))
        limit = np.sqrt(self.to_rows(chi_square_limit(usual, freedom, len(squares))))
        # Rare flips make a mean's tail long. But by Markov's inequality few rows lie far above the usual,
        # and by Hoeffding's not many more than that.
        is_far = self.rows["squares"] * _FAR_ROWS > self.rows["usual"]
        most_far = _FAR_ROWS + np.sqrt(math.log(len(squares) / constants.FALSE_ALARM) / freedom / 2)
        far = self.to_rows(self.by_part(is_far * 1.0) / self.lengths[:, None] / most_far)
        return Test(np.maximum(size / limit, far), lambda row: f"RMS {_sigmas_off(size[row])} in {{part}}")

    def _average(self, name: str, weights: Array, sigma: Array | None) -> tuple[Array, Array, Array]:
        """The weighted mean of each row's error along a direction, for each part and then for all together.

        Gives the means, the share of its limit that each uses, and a shift that would take it beyond that.
        By Hoeffding's inequality, independent errors of random sign sum to a few times the root of their sum
        of squares, whatever their sizes are. `sigma` predicts those sizes, which helps where rows are few.
        """

        def sums(per_row: Array) -> Array:
            per_part = self.by_part(per_row)
            return np.vstack([per_part, per_part.sum(axis=0)])

        terms, total = weights * self.rows[f"{name}_error"], sums(weights) + TINY
        low, high, shared = (
            sums(weights * self.rows[f"{name}_{x}"]) / total for x in ("low", "high", "shared")
        )
        shared = np.abs(shared).sum(axis=1, keepdims=True)
        low, high = low.min(axis=1, keepdims=True) - shared, high.max(axis=1, keepdims=True) + shared
        reach = sigmas(len(total)) * np.sqrt(self._alike) / total
        mean, chance = sums(terms) / total, reach * np.sqrt(sums(terms**2))
        # A shift adds to the sum of squares too, by this share of itself.
        growth = reach * np.sqrt(sums(weights**2))
        telling = np.where(growth < 1, (np.maximum(high - mean, mean - low) + chance) / (1 - growth), np.inf)
        if sigma is not None:
            predicted = reach * constants.WORST_BINADE * np.sqrt(sums((weights * sigma) ** 2))
            chance = np.minimum(chance, predicted)
            telling = np.minimum(telling, np.maximum(high - mean, mean - low) + predicted)
        used = np.abs(mean - (low + high) / 2) / ((high - low) / 2 + chance + TINY)
        return mean[:, 0], used[:, 0], np.where(total > TINY, telling, np.inf)[:, 0]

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
        rows = self.rows
        sigma = np.sqrt(rows["gain_sigma"] ** 2 + rows["hidden_gain"] ** 2 / 3)
        usual = (
            rows["gain_sigma"] ** 2 * rows["usual"] + rows["hidden_gain"] ** 2 / 3 + rows["gain_drift"] ** 2
        )
        # Weights that follow the variance in full would leave too few rows that count.
        weights = np.where(rows["has_gain"], 1 / (usual + TINY), 0)
        weights = np.minimum(weights, np.median(weights[weights > 0]) if weights.any() else 0)
        means, used, telling = self._average("gain", weights / (weights.max() or 1), sigma)
        return self._averaged_test(means, used, lambda mean: f"{1 + mean:.5f}"), telling[:-1]

    def _bias(self) -> Test:
        means, used, _ = self._average("bias", np.ones((self.count, 1)), None)
        return self._averaged_test(means, used, lambda mean: f"{mean:+.2g}σ")

    def telling_gains(self) -> tuple[Array, Array]:
        """Gain errors that these tests catch for certain: in each row alone, and in each part.

        The kernel's own gain, and a second rounding of its output, may each hide some of one.
        """
        limit = self.rows["gain_limit"]
        rows = limit + np.fmin(np.abs(self.rows["gain"]), limit) + self.rows["rounding_gain"]
        rows = np.where(self.rows["has_gain"], rows, np.inf)[:, 0]
        return rows, np.minimum(np.minimum.reduceat(rows, self.starts), self._gain[1])


def summary_test(values: Array, expected: Array, limit: Array) -> Test:
    same = (values == expected) | (~np.isfinite(values) & np.isnan(expected)) | (limit == np.inf)
    used = np.where(same, 0, np.nan_to_num(np.abs(values - expected) / limit, nan=np.inf, posinf=np.inf))
    return Test(
        used[:, 0],
        lambda row: f"{values[row, 0]:.7g} in {{row}}; expected {expected[row, 0]:.7g} ± {limit[row, 0]:.2g}",
    )


def _sigmas_off(size: float) -> str:
    return f"{abs(size):.1f}σ" if abs(size) < 1e4 else "over 10,000σ"
