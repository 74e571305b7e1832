"""Small pieces of statistics that predictions and tests share."""

import math
from statistics import NormalDist

import numpy as np

from lpemu.core.prediction import Gain
from lpemu.formats.arrays import Array
from lpemu.judge import constants


def sigmas(count: int) -> float:
    """The multiple of σ that none of `count` normal errors exceeds, but with probability FALSE_ALARM."""
    return -NormalDist().inv_cdf(constants.FALSE_ALARM / 2 / max(count, 1))


def flip_share(nudge: Array, rounding: Array) -> Array:
    """How much of a rounding's variance is left between two kernels that round values `nudge` apart.

    Both are variances. Two unrelated roundings differ by twice the variance of one.
    """
    share: Array = np.fmin(constants.FLIP_RATE * np.sqrt(nudge / rounding), 2)
    return share


def finite(values: Array) -> Array:
    return values if np.isfinite(values).all() else np.where(np.isfinite(values), values, 0)


def row_sums(*factors: Array) -> Array:
    """Σ over each row of the factors' product, as [rows, 1]."""
    sums: Array = np.einsum(f"{','.join(['rc'] * len(factors))}->r", *factors)[:, None]
    return sums


def independent_gain(centre: Array, variance: Array, alike: float, count: int) -> Gain:
    """The gain of `count` rows whose noise is independent, but for sets of `alike` columns."""
    values = np.where(np.isfinite(centre + variance), centre, 0)
    direction = finite(values / row_sums(values, values))
    sigma = np.sqrt(alike * row_sums(direction, direction, finite(variance)))
    return Gain(values, direction, sigma, constants.WORST_BINADE * sigmas(count) * sigma, 0 * sigma)


def prints_of(rows: Array) -> Array:
    """Numbers that are the same for equal rows, and unrelated otherwise."""
    mixed = finite(rows) @ np.sin(np.arange(1, rows.shape[1] + 1) ** 2)
    prints: Array = np.sin(np.frexp(mixed.astype(np.float32))[0][:, None] * np.arange(1, 33) * 1e4 * math.e)
    return prints
