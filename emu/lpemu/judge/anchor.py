"""Centres a prediction on a recipe's emulation."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from lpemu.core.prediction import Errors, Form, Prediction, Statement
from lpemu.formats.arrays import Array
from lpemu.judge.noise import finite, flip_share, row_sums


class Anchor(NamedTuple):
    """The kernel and the emulation each have their own float32 errors, but mostly the same roundings."""

    errors: Errors
    statement: Statement
    # The emulation's, for every row of the grid, before the output's rounding.
    out: Array
    summary: Array | None

    def __call__(self, prediction: Prediction, forms: Sequence[Form], rows: Array) -> Prediction:
        """`forms` are the shortcuts in `prediction` that the recipe lacks."""
        centre, summary = (
            self.out[rows].astype(np.float64),
            None if self.summary is None else self.summary[rows].astype(np.float64),
        )
        roundings, gain, along = np.asarray(prediction.roundings), prediction.gain, prediction.variance_along
        own = 2 * (1 - roundings)
        nudge = own + finite(row_sums(prediction.drift**2) / row_sums(finite(prediction.variance)))
        if forms:
            plain, plain_summary = self.errors.replay((), rows)
            centre, nudge = centre + finite(prediction.centre - plain), nudge + 1
            if summary is not None and prediction.summary is not None:
                summary = summary + finite(prediction.summary - plain_summary)
        # Where the emulation spreads a hidden key's NaN, a kernel that does not is held to the truth.
        spread = ~np.isfinite(centre) & np.isfinite(prediction.centre) & prediction.tainted
        centre = np.where(spread, prediction.centre, centre)
        # Roundings that a shortcut's replay repeats, rather than the emulation, keep their own share.
        nudge = nudge - 1 if prediction.replayed else nudge
        flips = np.maximum(flip_share(nudge, roundings), spread.any(1, keepdims=True))
        total = own + roundings * np.maximum(flips, 1)
        share = (own + roundings * flips) / total
        return dataclasses.replace(
            prediction,
            centre=centre,
            variance=prediction.variance * total,
            drift=2 * prediction.drift,
            # A rounding that flips moves by a whole step, not half of one.
            gain=gain._replace(
                sigma=gain.sigma * np.sqrt(total),
                limit=2 * gain.limit,
                drift=gain.drift * np.sqrt(share),
                sample=0.0,
            ),
            share=share,
            replayed=True,
            unsteady=self.statement.unsteady,
            variance_along=along and (lambda places, unit: along(places, unit) * total[places]),
            tainted=prediction.tainted | (np.isnan(prediction.centre) != np.isnan(centre)),
            rounding=self.statement.rounding,
            summary=summary,
            summary_limit=None if prediction.summary_limit is None else 2 * prediction.summary_limit,
            summary_rounding=0.0,
        )
