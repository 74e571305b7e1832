"""How well a prediction fits an output, to compare one shortcut with another."""

import math

import numpy as np

from lpemu.core.prediction import Prediction
from lpemu.formats.arrays import Array
from lpemu.judge.elements import Observed, sources
from lpemu.judge.noise import finite, row_sums, sigmas


def misfit(observed: Observed, prediction: Prediction) -> Array:
    """Each row's negative log likelihood. A bound on the drift says what a kernel may do, so it may have none."""
    return min((_misfit(observed, prediction, drift) for drift in (prediction.drift, 0.0)), key=np.sum)


def _misfit(observed: Observed, prediction: Prediction, drift: Array | float) -> Array:
    """The tails are heavy, so that no few elements outweigh the bulk."""
    gain, centre = prediction.gain, prediction.gain.row
    low, high = sources(observed.values, observed.format, prediction.rounding)
    width = high - low + 2 * drift
    judged = np.isfinite(width + prediction.variance + prediction.centre)
    error, width = np.where(judged, (low + high) / 2 - prediction.centre, 0), np.where(judged, width, 1)
    variance = np.where(judged, prediction.variance * prediction.share, 0) + 1e-300
    gain_variance = gain.sigma**2 * prediction.share + gain.drift**2 / 3 + 1e-300
    weights = judged / (variance + width**2 / 12)
    fitted = row_sums(weights, centre, error) / (row_sums(weights, centre, centre) + 1 / gain_variance)
    unsure = 1 / (row_sums(weights, centre, centre) + 1 / gain_variance)
    variance = variance + unsure * centre**2
    excess = np.maximum(np.abs(error - fitted * centre) - width / 2, 0)

    def cost(squares: Array) -> Array:
        # Student's t with 8 degrees of freedom, cut off.
        return np.asarray(4.5 * np.log1p(np.minimum(squares, 400) / 8))

    misfit = (cost(excess**2 / variance) + np.log(width + np.sqrt(2 * np.pi * variance))).sum(1, where=judged)
    misfit += (cost(fitted**2 / gain_variance) + np.log(gain_variance / unsure) / 2)[:, 0]
    if (
        observed.summary is not None
        and prediction.summary is not None
        and prediction.summary_limit is not None
    ):
        sigma = (prediction.summary_limit + prediction.summary_rounding) / sigmas(1)
        misfit += finite(cost(((observed.summary - prediction.summary) / sigma) ** 2) + np.log(sigma))[:, 0]
    return np.asarray(finite(misfit))


def fitted_strength(shift: Array, error: Array, careful: Array) -> float:
    """The multiple of a replay's error that the output has, or 0 if the rows disagree.

    Each row has one vote, however large that is there.
    """
    weighted = finite(shift / careful)
    sizes = row_sums(weighted, shift)
    votes = finite(1 / np.maximum(sizes, np.median(sizes)))
    found = (votes * row_sums(weighted, error))[:, 0]
    return float(found.sum() / (votes * sizes).sum()) if rows_agree(found) else 0.0


def rows_agree(terms: Array) -> bool:
    """Whether a sum over rows is positive beyond chance or, where they are too few for that, in nearly all."""
    return bool(terms.sum() >= min(sigmas(1), 0.8 * math.sqrt(len(terms))) * math.sqrt(terms @ terms))
