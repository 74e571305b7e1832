"""Small pieces of statistics that predictions and tests share."""

import math
from statistics import NormalDist

import numpy as np

from lpemu.core.prediction import Gain, Prediction
from lpemu.formats.arrays import Array
from lpemu.formats.devices import Device, Tensor, all_finite, library_of, on_host, step
from lpemu.formats.record import Format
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


def finite(values: Tensor) -> Tensor:
    """With zeros for Inf and NaN. To ask a GPU whether there are any would stall it."""
    if library_of(values) is not np:
        return values.nan_to_num(0, 0, 0)
    is_finite = np.isfinite(values)
    return values if is_finite.all() else np.where(is_finite, values, 0)


def row_sums(*factors: Tensor) -> Tensor:
    """Σ over each row of the factors' product, as [rows, 1]."""
    return library_of(factors[0]).einsum(f"{','.join(['rc'] * len(factors))}->r", *factors)[:, None]


def careful_variance(prediction: Prediction, format: Format) -> Tensor:
    """The mean square of a kernel's whole error, its output's rounding, underflow and clamping included."""
    xp, size = library_of(prediction.centre), abs(prediction.centre)
    rounding = xp.minimum(step(size, format) * math.sqrt(1 / 12), size) ** 2
    if format.bits <= 8:
        rounding += xp.clip(size - format.max, 0, None) ** 2
    return prediction.expected + rounding + (prediction.drift + prediction.gain.drift * size) ** 2 * (1 / 3)


def independent_gain(centre: Tensor, variance: Tensor, alike: float, count: int) -> Gain:
    """The gain of `count` rows whose noise is independent, but for sets of `alike` columns."""
    xp = library_of(centre)
    values = centre if all_finite(centre, variance) else xp.where(xp.isfinite(centre + variance), centre, 0)
    direction = finite(values / row_sums(values, values))
    sigma = xp.sqrt(alike * row_sums(direction, direction, finite(variance)))
    return Gain(values, direction, sigma, constants.WORST_BINADE * sigmas(count) * sigma, 0 * sigma)


def prints_of(rows: Tensor, width: int = 32) -> Array:
    """Numbers that are the same for equal rows, and unrelated otherwise."""
    mixed = on_host(finite(rows) @ Device.holding(rows).put(np.sin(np.arange(1, rows.shape[1] + 1) ** 2)))
    prints: Array = np.sin(
        np.frexp(mixed.astype(np.float32))[0][:, None] * np.arange(1, width + 1) * 1e4 * math.e
    )
    return prints
