"""The prediction for a kernel that takes shortcuts, from their replays."""

import dataclasses
import math
from collections.abc import Callable, Container, Sequence
from typing import NamedTuple

import numpy as np

from lpemu.core.prediction import Errors, Form, Prediction, Statement
from lpemu.formats.arrays import Array
from lpemu.formats.record import Format
from lpemu.judge import constants
from lpemu.judge.anchor import Anchor
from lpemu.judge.noise import careful_variance, finite, flip_share, row_sums, sigmas
from lpemu.judge.shortcuts import SHORTCUTS

OUTPUT_TRUNCATED = Form("output-truncated")
_VALUES_KEPT, _REPLAYED_VALUES_KEPT = 1 << 18, 1 << 20


class Taken(NamedTuple):
    """A form as an output shows it: the multiple of its replay's error, and of that error's size as noise."""

    form: Form
    strength: float = 1.0
    doubt: float = 0.0
    # Whether the bulk of the output bears it out.
    clear: bool = False
    # Whether its doubt holds in full without the user's leave.
    trusted: bool = False


class Predictor:
    """Predictions for a kernel with any shortcuts: round the truth, or with an `anchor` round an emulation."""

    def __init__(
        self,
        errors: Errors,
        format: Format,
        rows: Array,
        anchor: Anchor | None = None,
        statement: Statement | None = None,
    ) -> None:
        """`rows` are those that are judged. A place is a position among them."""
        self.errors, self.format, self.rows, self.anchor = errors, format, rows, anchor
        self.statement = statement or Statement("nearest_even")
        self._replays: dict[tuple[tuple[Form, ...], bytes], tuple[Array, Array | None]] = {}
        self._exact: dict[tuple[tuple[Form, ...], bytes], Prediction] = {}
        self._whole: Prediction | None = None

    @property
    def whole(self) -> Prediction:
        """For a kernel with no shortcut, of every row, on the host. It is kept, however large it is."""
        self._whole = self._whole or self._with_exact((), self.rows).on_host()
        return self._whole

    def __call__(
        self, taken: Sequence[Taken], places: Array | slice, trusted: Container[str] = SHORTCUTS
    ) -> Prediction:
        """What a replay leaves open is allowed in full only for the `trusted` shortcuts."""
        return self.by_runs(taken, places, trusted)(slice(0, None))

    def by_runs(
        self, taken: Sequence[Taken], places: Array | slice, trusted: Container[str]
    ) -> Callable[[slice], Prediction]:
        """Does the products for all these places now, and the rest for any run of them when it is asked for."""
        exact = exact_forms(taken)
        if not exact and isinstance(places, slice) and self._whole:
            base = self._whole.rows(places)
        else:
            base = self._with_exact(exact, self.rows[places])
        inexact = [(one, *self.shifts(exact, one.form, places)) for one in taken if not one.form.exact]

        def of_run(at: slice) -> Prediction:
            prediction = base.rows(at)
            for one, shift, of_summary in inexact:
                of_summary = None if of_summary is None else of_summary[at]
                is_trusted = one.form.shortcut in trusted
                prediction = self.shifted(prediction.on_host(), one, shift[at], of_summary, is_trusted)
            if any(one.form == OUTPUT_TRUNCATED for one in taken):
                return dataclasses.replace(prediction, rounding="toward_zero")
            return prediction

        return of_run

    def _with_exact(self, forms: tuple[Form, ...], rows: Array) -> Prediction:
        key = forms, rows.tobytes()
        if key in self._exact:
            return self._exact[key]
        prediction = self.errors.predict((*self.statement.forms, *forms), rows)
        prediction = self.anchor(prediction.on_host(), forms, rows) if self.anchor else prediction
        if math.prod(prediction.centre.shape) <= _VALUES_KEPT:
            # Few are asked for again: the careful kernel's for the whole output, and the latest.
            self._exact = dict([*self._exact.items()][:1] + [*self._exact.items()][1:][-2:]) | {
                key: prediction
            }
        return prediction

    def _replay(self, forms: tuple[Form, ...], rows: Array) -> tuple[Array, Array | None]:
        key = forms, rows.tobytes()
        replay = self._replays.pop(key, None) or self.errors.replay(forms, rows)
        while (
            len(self._replays) > 1 and sum(x.size for x, _ in self._replays.values()) > _REPLAYED_VALUES_KEPT
        ):
            del self._replays[next(iter(self._replays))]
        self._replays[key] = replay
        return replay

    def shifts(
        self, exact: tuple[Form, ...], form: Form, places: Array | slice
    ) -> tuple[Array, Array | None]:
        """What a form's replay adds to the output, and to the summary."""
        (out, summary), (new_out, new_summary) = (
            self._replay((*self.statement.accumulator, *forms), self.rows[places])
            for forms in (exact, (*exact, form))
        )
        return finite(new_out - out), None if summary is None or new_summary is None else finite(
            new_summary - summary
        )

    def shifted(
        self,
        prediction: Prediction,
        taken: Taken,
        shift: Array,
        summary_shift: Array | None,
        trusted: bool = True,
    ) -> Prediction:
        """A replay's error is a gain, which is systematic, and a rest, which is part pattern and part noise."""
        gain, centre = prediction.gain, prediction.gain.row
        careful = finite(careful_variance(prediction, self.format))
        shift_gain = row_sums(gain.direction, shift)
        rest = shift - shift_gain * centre
        shape = finite(prediction.expected)
        pooled = finite(rest**2 / shape).mean(axis=1, keepdims=True)
        doubt = constants.DOUBT_MARGIN * taken.doubt
        variance, systematic = (
            doubt**2 * pooled * shape,
            constants.STRENGTH_DOUBT * taken.strength * shift_gain,
        )
        patterns = [doubt * rest, constants.STRENGTH_DOUBT * taken.strength * rest]
        variance += patterns[0] ** 2
        if not (trusted or taken.trusted):
            size = variance.sum(axis=1, keepdims=True) + row_sums(centre, centre) * systematic**2
            kept = np.fmin(constants.MOST_DOUBT * np.sqrt(careful.sum(axis=1, keepdims=True) / size), 1)
            variance, systematic, pooled = variance * kept**2, systematic * kept, pooled * kept**2
            patterns = [pattern * kept for pattern in patterns]
        sigma = np.sqrt(
            row_sums(gain.direction, gain.direction, variance) + doubt**2 * pooled * gain.sigma**2
        )
        chance = constants.WORST_BINADE * sigmas(len(self.rows))
        summary_size = (
            0.0 if summary_shift is None else np.hypot(summary_shift, math.sqrt(np.mean(summary_shift**2)))
        )
        # Where P keeps its codes though the scores move, only the sum that divides the row follows them.
        sigma = np.hypot(sigma, prediction.replayed * summary_size)
        # Under a recipe, the shift also makes the kernel round otherwise than the emulation.
        replayed = prediction.replayed * prediction.roundings * finite(prediction.variance)
        nudged = flip_share(
            row_sums(shift, shift) * max(taken.strength, taken.doubt) ** 2, finite(replayed).sum(1)[:, None]
        )
        total = prediction.variance + variance + np.maximum(nudged - 1, 0) * replayed
        unknown = (taken.form.grain * prediction.unknown_products) ** 2
        total = total + unknown
        if prediction.equal_columns > 1:
            shared = (prediction.equal_columns - 1) * row_sums(
                gain.direction, gain.direction, finite(unknown)
            )
            sigma = np.sqrt(sigma**2 + shared)
        usual = prediction.share * prediction.variance + variance + nudged * replayed
        inner, growth = prediction.variance_along, finite(total).sum(1) / finite(prediction.variance).sum(1)
        summary, summary_limit = prediction.summary, prediction.summary_limit
        if summary is not None and summary_limit is not None and summary_shift is not None:
            summary = summary + taken.strength * summary_shift
            summary_doubt = max(doubt, constants.STRENGTH_DOUBT)
            summary_limit = summary_limit + chance * summary_doubt * summary_size
        return dataclasses.replace(
            prediction,
            centre=prediction.centre + taken.strength * (shift - min(taken.doubt, 1) ** 2 * rest),
            variance=total,
            gain=gain._replace(
                sigma=np.hypot(gain.sigma, sigma),
                limit=np.hypot(gain.limit, chance * sigma),
                drift=gain.drift + np.abs(systematic),
            ),
            expected=prediction.expected + variance,
            share=np.fmin(finite(usual / total).mean(axis=1, keepdims=True), 1),
            patterns=(*prediction.patterns, *patterns),
            variance_along=inner
            and (lambda rows, unit: 1 + inner(rows, unit) * np.fmin(growth, 4)[rows, None]),
            summary=summary,
            summary_limit=summary_limit,
        )


def exact_forms(taken: Sequence[Taken]) -> tuple[Form, ...]:
    return tuple(one.form for one in taken if one.form.exact and one.form != OUTPUT_TRUNCATED)
