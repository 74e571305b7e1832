"""The figures that every verdict shows."""

import math

import numpy as np

from lpemu.core.verdict import Accuracy
from lpemu.formats.arrays import Array
from lpemu.judge import constants
from lpemu.judge.predictor import careful_variance
from lpemu.judge.statistics import Examination


def root_ratio(squares: float, base: float) -> float:
    return math.sqrt(squares / base) if base else math.inf if squares else 0.0


def squared_errors(examination: Examination) -> tuple[Array, Array]:
    """Each element's squared error, and what is predicted for it."""
    values, prediction = examination.observed.values, examination.prediction
    counted = examination.judged & np.isfinite(values)
    careful = careful_variance(prediction, examination.observed.format)
    return np.where(counted, (values - prediction.centre) ** 2, 0), np.where(counted, careful, 0)


def accuracy_of(careful: Examination, deciding: Examination | None) -> Accuracy:
    """`careful` holds the output against the truth. Without `deciding` the bits decide, and any change fails."""
    squares, predicted = (float(x.sum()) for x in squared_errors(careful))
    size, squares = float(np.sum(careful.centre**2)), math.inf if careful.misplaced.any() else squares
    if deciding is None:
        rows = np.where(careful.direction.any(axis=1), 2 * careful.rounding_gain[:, 0], np.inf)
        heads = np.minimum.reduceat(rows, careful.starts)
    else:
        # An error that looks like a shortcut's may widen the limits this much before it needs the user's leave.
        rows, heads = (x * math.hypot(1, constants.MOST_DOUBT) for x in deciding.telling_gains())
    live = careful.centre.any(axis=1)
    rows, heads = np.sort(rows[live]), heads[np.logical_or.reduceat(live, careful.starts)]
    return Accuracy(
        error=root_ratio(squares, size),
        careful=root_ratio(predicted, size),
        ratio=root_ratio(squares, predicted),
        gain_caught=float(heads.max()) if len(rows) else math.inf,
        row_caught=float(rows[len(rows) // 2]) if len(rows) else math.inf,
    )
