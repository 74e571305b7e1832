"""The figures that every verdict shows."""

import math

import numpy as np

from lpemu.core.verdict import Accuracy
from lpemu.judge import constants
from lpemu.judge.statistics import Examination


def root_ratio(squares: float, base: float) -> float:
    return math.sqrt(squares / base) if base else math.inf if squares else 0.0


def accuracy_of(careful: Examination, deciding: Examination | None) -> Accuracy:
    """`careful` holds the output against the truth. Without `deciding` the bits decide, and any change fails."""
    figures = careful.rows
    squares, predicted, size = (
        float(figures[x].sum()) for x in ("squared_error", "careful", "squared_centre")
    )
    squares = math.inf if figures["broken"].any() else squares
    if deciding is None:
        rows = np.where(figures["has_gain"], 2 * figures["rounding_gain"], np.inf)[:, 0]
        heads = np.minimum.reduceat(rows, careful.starts)
    else:
        # An error that looks like a shortcut's may widen the limits this much before it needs the user's leave.
        rows, heads = (x * math.hypot(1, constants.MOST_DOUBT) for x in deciding.telling_gains())
    live = figures["is_sized"][:, 0]
    rows, heads = np.sort(rows[live]), heads[np.logical_or.reduceat(live, careful.starts)]
    return Accuracy(
        error=root_ratio(squares, size),
        careful=root_ratio(predicted, size),
        ratio=root_ratio(squares, predicted),
        gain_caught=float(heads.max()) if len(rows) else math.inf,
        row_caught=float(rows[len(rows) // 2]) if len(rows) else math.inf,
    )
