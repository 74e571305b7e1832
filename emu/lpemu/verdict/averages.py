"""Tests on averages over the rows of each head, and over the whole output: gain, bias and noise.

Independent errors shrink in an average, so these see far smaller faults than the tests of elements can.
A limit is the drift that a sound kernel may show, plus Student's bound on what chance leaves in the mean.
"""

from typing import NamedTuple

import numpy as np

from lpemu.formats.arrays import Array
from lpemu.verdict.allowance import FALSE_ALARM, Drift, Grid, Limits, sigmas
from lpemu.verdict.rows import RowSums
from lpemu.verdict.verdict import Finding

# Multiples of the witness's gain and bias, and of its noise, which grows as the root of the bits lost.
_WITNESS_DRIFT, _WITNESS_NOISE = 2.0, 1.5
_WITNESS_STANDARD_ERRORS = 2.0
_ALIAS_MARGIN = 1.5
# Rows whose gain is less certain than this count for less.
_TYPICAL_SIGMA = 0.015
_FLOAT32_SLACK = 2.0**-22


class RowErrors(NamedTuple):
    """Each row's error relative to its norm: along itself, along the ones, and all that is not along the ones."""

    gain: Array
    bias: Array
    noise: Array


def row_errors(sums: RowSums, columns: int) -> RowErrors:
    norm = np.sqrt(np.where(sums.norm_squared > 0, sums.norm_squared, np.inf))
    centred = np.sqrt(np.maximum(sums.error_squared - sums.error_sum**2 / columns, 0))
    noise = np.maximum(centred - np.sqrt(sums.rounding_squared), 0)
    return RowErrors(sums.along / norm**2, sums.offset / (norm * columns**0.5), noise / norm)


class Pool:
    """Weighted means of values [..., groups, rows]: one for each group, and a last one over all groups."""

    def __init__(self, weights: Array, twins: Array | None) -> None:
        self.weights = weights
        self.totals = self._sum(weights)
        self._clusters: tuple[Array, Array] | None = None
        if twins is not None and (np.diff(np.sort(twins, axis=None)) == 0).any():
            whole = np.unique(twins, return_inverse=True)[1].reshape(twins.shape)
            within = np.unique(whole + np.arange(len(twins))[:, None] * twins.size, return_inverse=True)[1]
            self._clusters = within.ravel(), whole.ravel()
        self.counts = self.totals**2 / self._sum_of_squares(weights, weights)

    @staticmethod
    def _sum(values: Array) -> Array:
        by_group = values.sum(axis=-1)
        return np.concatenate([by_group, by_group.sum(axis=-1, keepdims=True)], axis=-1)

    def _sum_of_squares(self, for_groups: Array, for_all: Array) -> Array:
        """Twins are added up before they are squared, as their errors may be one and the same."""
        if self._clusters is None:
            return np.append((for_groups**2).sum(axis=-1), (for_all**2).sum())
        within, whole = self._clusters
        joint = np.bincount(within, for_groups.ravel())[within].reshape(for_groups.shape)
        return np.append((joint * for_groups).sum(axis=-1), (np.bincount(whole, for_all.ravel()) ** 2).sum())

    def mean(self, values: Array | float) -> Array:
        means: Array = self._sum(self.weights * values) / self.totals
        return means

    def sigma_of_mean(self, sigma: Array) -> Array:
        weighted = self.weights * sigma
        spread: Array = np.sqrt(self._sum_of_squares(weighted, weighted)) / self.totals
        return spread

    def standard_error(self, values: Array, means: Array) -> Array:
        """Inf where there are too few rows to estimate it."""
        squares = self._sum_of_squares(
            self.weights * (values - means[:-1, None]), self.weights * (values - means[-1])
        )
        error: Array = np.sqrt(squares * self.counts / (self.counts - 1)) / self.totals
        return np.where(self.counts > 1.5, error, np.inf)

    def student(self) -> Array:
        """Solves (1 + t²/ν)^(−ν/2) = the chance allowed to one mean."""
        freedom = np.maximum(self.counts - 1, 0.5)
        t: Array = np.sqrt(freedom * np.expm1(-2 * np.log(FALSE_ALARM / len(self.totals)) / freedom))
        return t


class WitnessErrors(NamedTuple):
    errors: RowErrors
    rows: Array
    # See `Expectation.limits`.
    share: float


def judge_averages(
    grid: Grid,
    sums: RowSums,
    columns: int,
    limits: Limits,
    twins: Array | None,
    witness: WitnessErrors | None,
) -> list[Finding]:
    norm = np.sqrt(np.where(sums.norm_squared > 0, sums.norm_squared, np.inf))
    reach, rounding = np.sqrt(sums.limit_squared) / norm, np.sqrt(sums.rounding_squared) / norm
    # A step of the output's format, either way, is twice the reach of its rounding.
    gain_sigma = np.hypot(
        reach if limits.gain_sigma is None else limits.gain_sigma, 2 * rounding / columns**0.25
    )
    weights = np.where(
        (norm < np.inf) & (gain_sigma < np.inf), 1 / (1 + (gain_sigma / _TYPICAL_SIGMA) ** 2), 0
    )
    if grid.judged_rows is not None:
        weights = weights * grid.judged_rows
    pool, errors = Pool(weights, twins), row_errors(sums, columns)

    def counted(values: Array | float) -> Array:
        return np.where(weights > 0, values, 0)

    drifts = (
        limits.drifts if limits.drifts is not None else (Drift(sums.limit_along / norm**2, reach, reach),)
    )
    alias = _ALIAS_MARGIN * np.abs(pool.mean(np.stack(sums[-4:]) / norm**2)).max(axis=0) + _FLOAT32_SLACK
    # Too few rows for Student's bound still cannot be further off than each of them may be.
    furthest = pool.mean(counted(reach + 2 * rounding))
    level = sums.reference_sum / (norm * columns**0.5)
    student, findings = pool.student(), []
    for name, values in errors._asdict().items():
        low, high = -alias, alias
        for drift in drifts:
            low, high = _widened(
                low, high, pool.mean(counted(_size(drift, name, level))), drift.along, drift.against
            )
        if witness is not None:
            low, high = _widened_by_witness(low, high, name, witness, weights, twins)
        mean = pool.mean(values)
        chance = np.fmin(student * pool.standard_error(values, mean), furthest)
        if name == "gain":
            chance = np.fmin(chance, sigmas(len(mean)) * pool.sigma_of_mean(counted(gain_sigma)))
        findings.append(_finding(grid, name, mean, low - chance, high + chance))
    return findings


def _size(drift: Drift, name: str, level: Array) -> Array | float:
    """A gain counts as noise too, and as bias as far as the row lies along the ones."""
    if name == "gain":
        return drift.gain
    return drift.bias + drift.gain * level if name == "bias" else drift.noise + np.abs(drift.gain)


def _widened(low: Array, high: Array, mean: Array, along: float, against: float) -> tuple[Array, Array]:
    return low + np.minimum(along * mean, -against * mean), high + np.maximum(along * mean, -against * mean)


def _widened_by_witness(
    low: Array, high: Array, name: str, witness: WitnessErrors, weights: Array, twins: Array | None
) -> tuple[Array, Array]:
    pool, values = Pool(weights * witness.rows, twins), getattr(witness.errors, name)
    mean = pool.mean(values)
    doubt = _WITNESS_STANDARD_ERRORS * pool.standard_error(values, mean)
    if name == "noise":
        return low, high + (_WITNESS_NOISE * mean + doubt) * witness.share**0.5
    # The cut may go toward zero instead of down, which moves the mean less, but either way.
    return _widened(low - doubt, high + doubt, mean, _WITNESS_DRIFT, 0.5)


def _finding(grid: Grid, name: str, mean: Array, low: Array, high: Array) -> Finding:
    used = np.nan_to_num(mean / np.where(mean < 0, low, high), nan=0, posinf=np.inf)
    worst = int(used.argmax()) if used.any() else len(used) - 1
    where = "the whole output" if worst == len(used) - 1 else grid.group_name(worst)
    if np.isnan(mean[worst]):
        return Finding(name, 0.0, "no row has a norm to compare with", "statistical")
    if name == "gain":
        detail = f"{1 + mean[worst]:.5f} in {where}; allowed {1 + low[worst]:.5f} to {1 + high[worst]:.5f}"
    elif name == "bias":
        detail = f"{mean[worst]:+.3%} of the RMS in {where}; allowed {low[worst]:+.3%} to {high[worst]:+.3%}"
    else:
        detail = f"{mean[worst]:.3%} of a row's norm in {where}; allowed {high[worst]:.3%}"
    return Finding(name, abs(float(used[worst])), detail, "statistical")
