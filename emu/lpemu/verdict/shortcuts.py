"""Finds the shortcuts that an output shows, and the prediction for a kernel that takes them."""

import dataclasses
import functools
import math
from collections.abc import Callable, Container, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from lpemu.base.checks import look_up
from lpemu.formats.arrays import Array
from lpemu.formats.devices import step
from lpemu.formats.record import Format
from lpemu.pipelines.output import KernelRounding
from lpemu.verdict import constants
from lpemu.verdict.prediction import Errors, Form, Prediction, Statement, finite, flip_share, row_sums, sigmas
from lpemu.verdict.statistics import Examination, Observed, sources

SHORTCUTS = {
    "prescaled-q": "multiplies Q by the scale, and rounds it again",
    "dequantized-kv": "applies K's and V's descales, and rounds them to Q's format",
    "scores-16-bit": "holds the scores in 16 bits",
    "unscaled-p": "rounds P with no scale, or one too small, so that small weights underflow",
    "coarse-accumulator": "sums narrow products in an accumulator of about 13 bits",
    "accumulator-16-bit": "holds its running sum in 16 bits",
    "splits-16-bit": "holds its partial results in 16 bits",
    "tf32": "rounds or cuts float32 operands to tf32",
    "tables-16-bit": "narrows the cosines and sines to x's 16-bit format",
    "products-16-bit": "rounds each product of a rotation to 16 bits",
    "p-truncated": "rounds P toward zero",
    "output-truncated": "rounds its output toward zero",
}
# These bias every value, so they never pass unasked.
TRUNCATIONS = frozenset({"p-truncated", "output-truncated"})
_OUTPUT_TRUNCATED, _COARSE = Form("output-truncated"), "coarse-accumulator"

# Forms are compared on a sample of rows. These sizes set the cost of the search, not any limit.
_SAMPLE_PARTS, _SAMPLE_ROWS, _MOST_SHORTCUTS, _FINALISTS = 8, 64, 4, 3
_REPLAYS_KEPT = 3
_LEAST_SHARE = 1 / 8
# The noise that is tried beside a replay, and in place of one, as multiples of the replay's own.
_DOUBTS_BESIDE, _DOUBTS_INSTEAD = (1 / 64, 1 / 16, 1 / 8, 1 / 4, 1 / 2, 1), (1 / 4, 1 / 2, 1, 2)
_TRIES = 2 * len(_DOUBTS_BESIDE) + len(_DOUBTS_INSTEAD)


def allowed_shortcuts(allow: str | Iterable[str] | None) -> frozenset[str]:
    """From a name, names with commas between them, or a list of either."""
    if not (allow is None or isinstance(allow, Iterable)):
        raise TypeError(f"allow must be a shortcut's name, or several, not {allow!r}")
    names = set()
    for given in [allow] if isinstance(allow, str) else allow or ():
        for name in filter(None, map(str.strip, given.split(","))) if isinstance(given, str) else [given]:
            look_up("shortcut", name, SHORTCUTS)
            names.add(name)
    return frozenset(names)


class Taken(NamedTuple):
    """A form as an output shows it: the multiple of its replay's error, and of that error's size as noise."""

    form: Form
    strength: float = 1.0
    doubt: float = 0.0
    # Whether the bulk of the output bears it out.
    clear: bool = False


# Takes a prediction with the recipe's roundings, the shifts since, and the rows; centres it on the emulation.
Anchor = Callable[[Prediction, Sequence[Form], Array], Prediction]


class Predictor:
    """Predictions for a kernel with any shortcuts: round the truth, or with an `anchor` round an emulation."""

    def __init__(
        self, errors: Errors, format: Format, anchor: Anchor | None = None, statement: Statement | None = None
    ) -> None:
        self.errors, self.format, self.anchor = errors, format, anchor
        self.statement = statement or Statement("nearest_even")
        self._replay = functools.lru_cache(_REPLAYS_KEPT)(
            lambda forms, rows: errors.replay(forms, np.frombuffer(rows, np.intp))
        )
        self._exact: dict[tuple[tuple[Form, ...], bytes], Prediction] = {}

    def __call__(
        self, taken: Sequence[Taken], rows: Array, trusted: Container[str] = SHORTCUTS
    ) -> Prediction:
        """What a replay leaves open is allowed in full only for the `trusted` shortcuts."""
        exact = _replayed(taken)
        prediction = self._with_exact(exact, rows)
        for one in taken:
            if not one.form.exact:
                shifts = self.shifts(exact, one.form, rows)
                prediction = self.shifted(prediction, one, *shifts, one.form.shortcut in trusted)
        if any(one.form == _OUTPUT_TRUNCATED for one in taken):
            return dataclasses.replace(prediction, rounding="toward_zero")
        return prediction

    def _with_exact(self, forms: tuple[Form, ...], rows: Array) -> Prediction:
        key = forms, rows.tobytes()
        if key not in self._exact:
            prediction = self.errors.predict((*self.statement.forms, *forms), rows)
            # Few are asked for again: the careful kernel's for the whole output, and the latest.
            self._exact = dict([*self._exact.items()][:1] + [*self._exact.items()][1:][-2:])
            self._exact[key] = self.anchor(prediction, forms, rows) if self.anchor else prediction
        return self._exact[key]

    def shifts(self, exact: tuple[Form, ...], form: Form, rows: Array) -> tuple[Array, Array | None]:
        """What a form's replay adds to the output, and to the LSE."""
        (out, lse), (new_out, new_lse) = (
            self._replay((*self.statement.accumulator, *forms), rows.tobytes())
            for forms in (exact, (*exact, form))
        )
        return finite(new_out - out), None if lse is None or new_lse is None else finite(new_lse - lse)

    def shifted(
        self,
        prediction: Prediction,
        taken: Taken,
        shift: Array,
        lse_shift: Array | None,
        trusted: bool = True,
    ) -> Prediction:
        """A replay's error is a gain, which is systematic, and a rest, which is part pattern and part noise."""
        gain, centre = prediction.gain, prediction.gain.row
        careful = finite(careful_variance(prediction, self.format))
        shift_gain = row_sums(gain.direction, shift)
        rest = shift - shift_gain * centre
        pooled = finite(rest**2 / careful).mean(axis=1, keepdims=True)
        doubt = constants.DOUBT_MARGIN * taken.doubt
        variance, systematic = (
            doubt**2 * pooled * careful,
            constants.STRENGTH_DOUBT * taken.strength * shift_gain,
        )
        patterns = [doubt * rest, constants.STRENGTH_DOUBT * taken.strength * rest]
        variance += patterns[0] ** 2
        if not trusted:
            size = variance.sum(axis=1, keepdims=True) + row_sums(centre, centre) * systematic**2
            kept = np.fmin(constants.MOST_DOUBT * np.sqrt(careful.sum(axis=1, keepdims=True) / size), 1)
            variance, systematic, pooled = variance * kept**2, systematic * kept, pooled * kept**2
            patterns = [pattern * kept for pattern in patterns]
        sigma = np.sqrt(
            row_sums(gain.direction, gain.direction, variance) + doubt**2 * pooled * gain.sigma**2
        )
        chance = constants.WORST_BINADE * sigmas(len(shift))
        lse_size = 0.0 if lse_shift is None else np.hypot(lse_shift, math.sqrt(np.mean(lse_shift**2)))
        # Where P keeps its codes though the scores move, only the sum that divides the row follows them.
        sigma = np.hypot(sigma, prediction.replayed * lse_size)
        # Under a recipe, the shift also makes the kernel round otherwise than the emulation.
        replayed = prediction.replayed * prediction.roundings * finite(prediction.variance)
        nudged = flip_share(
            row_sums(shift, shift) * max(taken.strength, doubt) ** 2, finite(replayed).sum(1)[:, None]
        )
        total = prediction.variance + variance + np.maximum(nudged - 1, 0) * replayed
        total = total + (taken.form.grain * prediction.unknown_products) ** 2
        usual = prediction.share * prediction.variance + variance + nudged * replayed
        inner, growth = prediction.variance_along, finite(total).sum(1) / finite(prediction.variance).sum(1)
        lse, lse_limit = prediction.lse, prediction.lse_limit
        if lse is not None and lse_limit is not None and lse_shift is not None:
            lse = lse + taken.strength * lse_shift
            lse_doubt = max(doubt, constants.STRENGTH_DOUBT)
            lse_limit = lse_limit + chance * lse_doubt * lse_size
        return dataclasses.replace(
            prediction,
            centre=prediction.centre + taken.strength * shift,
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
            lse=lse,
            lse_limit=lse_limit,
        )


def careful_variance(prediction: Prediction, format: Format) -> Array:
    """The mean square of a kernel's whole error, its output's rounding, underflow and clamping included."""
    size = np.abs(prediction.centre)
    rounding = np.minimum(step(size, format) ** 2 / 12, size**2)
    if format.bits <= 8:
        rounding += np.maximum(size - format.max, 0) ** 2
    variance: Array = (
        prediction.expected + rounding + (prediction.drift + prediction.gain.drift * size) ** 2 / 3
    )
    return variance


def _replayed(taken: Sequence[Taken]) -> tuple[Form, ...]:
    return tuple(one.form for one in taken if one.form.exact and one.form != _OUTPUT_TRUNCATED)


def _misfit_of(observed: Observed, rounding: KernelRounding) -> Callable[[Prediction], Array]:
    return functools.partial(_misfit, observed, *sources(observed.values, observed.format, rounding))


def _misfit(observed: Observed, low: Array, high: Array, prediction: Prediction) -> Array:
    """Each row's negative log likelihood. Its tails are heavy, so that no few elements outweigh the bulk."""
    gain, centre = prediction.gain, prediction.gain.row
    width = high - low + 2 * prediction.drift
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
    if observed.lse is not None and prediction.lse is not None and prediction.lse_limit is not None:
        sigma = (prediction.lse_limit + prediction.lse_rounding) / sigmas(1)
        misfit += finite(cost(((observed.lse - prediction.lse) / sigma) ** 2) + np.log(sigma))[:, 0]
    return finite(misfit)


def _sample(examination: Examination) -> Array:
    """The places of the worst rows and of evenly spread ones, in a few parts."""

    def some(badness: Array, count: int) -> Array:
        spread = np.linspace(0, len(badness) - 1, count - count // 4).round().astype(int)
        return np.union1d(np.argsort(-badness, kind="stable")[: count // 4], spread)

    tests = examination.tests
    local = np.max([tests[name].used for name in ("elements", "rows", "lse") if name in tests], axis=0)
    starts, lengths = examination.starts, examination.lengths
    count = _SAMPLE_PARTS if lengths.max() > 1 or len(starts) < _SAMPLE_PARTS else 2 * _SAMPLE_PARTS
    parts = some(np.maximum.reduceat(local, starts), count)
    rows = (slice(starts[part], starts[part] + lengths[part]) for part in parts)
    return np.concatenate([part.start + some(local[part], _SAMPLE_ROWS // len(parts)) for part in rows])


def _best(
    predictor: Predictor, taken: Sequence[Taken], among: Container[str], seen: Observed, rows: Array
) -> tuple[Taken | None, float]:
    """The form that makes these rows likeliest, and by how much."""
    if not among:
        return None, 0
    now, exact = predictor(taken, rows), _replayed(taken)
    misfit, careful = _misfit_of(seen, now.rounding), careful_variance(now, seen.format)
    before, error = misfit(now), finite(seen.values - now.centre)
    at_present = Examination(seen, now)
    unexplained = finite(at_present.beyond_rounding**2 / careful).sum(axis=1)
    trials: dict[Taken, Array] = {}
    shifts: dict[Form, tuple[Array, Array | None]] = {}

    def predicted(one: Taken) -> Prediction:
        return (
            predictor([*taken, one], rows)
            if one.form.exact
            else predictor.shifted(now, one, *shifts[one.form])
        )

    def worth(one: Taken) -> float:
        if one not in trials:
            tried = predicted(one)
            fit = misfit if tried.rounding == now.rounding else _misfit_of(seen, tried.rounding)
            trials[one] = before - fit(tried)
        # An inexact form has had many tries, and must do that much better.
        return float(trials[one].sum()) - (0 if one.form.exact else math.log(_TRIES))

    candidates = []
    for form in (*predictor.errors.forms(rows, seen.values, among), _OUTPUT_TRUNCATED):
        if form.shortcut not in among or any(form.shortcut == one.form.shortcut for one in taken):
            continue
        shifts[form] = shift, lse_shift = predictor.shifts(exact, form, rows)
        sizes = finite(shift**2 / careful).sum(axis=1)
        # A form that moves every row far less than it errs is not what is left to find.
        could_matter = (sizes * _LEAST_SHARE**-2 > unexplained) & (sizes > 0)
        if form.exact and not sizes.any():
            candidates.append(Taken(form))
        elif could_matter.any() or (seen.lse is not None and lse_shift is not None and lse_shift.any()):
            first_tries = [Taken(form)] if form.exact else [Taken(form, 1, 1 / 4), Taken(form, 0, 1)]
            candidates.append(max(first_tries, key=worth))
    for form in [one.form for one in sorted(candidates, key=worth) if not one.form.exact][-_FINALISTS:]:
        # Each row has one vote on the strength, however large the shift is there.
        weighted = finite(shifts[form][0] / careful)
        sizes = row_sums(weighted, shifts[form][0])
        votes = finite(1 / np.maximum(sizes, np.median(sizes)))
        fitted = float((votes * row_sums(weighted, error)).sum() / (votes * sizes).sum())
        strengths = [1.0, fitted] if 1 / 3 <= fitted <= 3 / 2 else [1.0]
        candidates += [Taken(form, strength, doubt) for strength in strengths for doubt in _DOUBTS_BESIDE]
        candidates += [Taken(form, 0, doubt) for doubt in _DOUBTS_INSTEAD]
    if not candidates:
        return None, 0
    # Of the likeliest few, one that makes the tests pass comes first.
    ranked = sorted((one for one in candidates if worth(one) > -math.log(_TRIES)), key=worth, reverse=True)
    passing = (one for one in ranked[: 2 * _TRIES] if Examination(seen, predicted(one)).ok)
    best = next(passing, max(candidates, key=worth)) if not at_present.ok else max(candidates, key=worth)
    gains = trials[best]
    significant = min(sigmas(1), 0.8 * math.sqrt(len(gains))) * math.sqrt(gains @ gains)
    clear = worth(best) > -math.log(constants.FALSE_ALARM) and gains.sum() >= significant
    return best._replace(clear=bool(clear)) if gains.sum() > 0 else None, worth(best)


def _exceeds_prediction(examination: Examination) -> bool:
    prediction = examination.prediction
    expected = finite(prediction.share * careful_variance(prediction, examination.observed.format))
    return bool(finite(examination.error**2 / expected).mean() > 1 + 8 / math.sqrt(expected.size))


def _finest_accumulator(
    predictor: Predictor, taken: list[Taken], among: Container[str], observed: Observed, rows: Array, places: Array
) -> tuple[list[Taken], Examination] | None:
    """The finest coarse accumulator under which the tests pass, if the bulk of the output bears its error.

    Likelihood cannot choose one whose error lies far below P's, and shows only in a few rows or in an average.
    """
    seen, now = observed.rows(places), predictor(taken, rows[places])
    offered = predictor.errors.forms(rows[places], seen.values, {_COARSE}) if _COARSE in among else ()
    forms = predictor.statement.unknown or [form for form in offered if form.shortcut == _COARSE]
    shifts = {form: predictor.shifts(_replayed(taken), form, rows[places]) for form in forms}
    distances = row_sums(finite(seen.values - now.centre) ** 2)
    careful = row_sums(finite(careful_variance(now, seen.format)))
    for form in sorted(shifts, key=lambda form: np.sum(shifts[form][0] ** 2)):
        sizes = row_sums(shifts[form][0] ** 2)
        is_borne = np.sqrt(np.fmin(distances / sizes, 1)).mean() >= constants.LEAST_BORNE
        is_hidden = predictor.statement.unknown or np.median(finite(sizes / careful)) < constants.MOST_DOUBT**2
        for strength, doubt in ((1, 1 / 4), (1, 1), (0, 1)) if is_borne and is_hidden else ():
            more = [*taken, Taken(form, strength, doubt, clear=True)]
            if Examination(seen, predictor.shifted(now, more[-1], *shifts[form], trusted=False)).ok:
                whole = Examination(observed, predictor(more, rows, SHORTCUTS.keys() - {_COARSE}))
                if whole.ok:
                    return more, whole
    return None


def search(
    predictor: Predictor, observed: Observed, rows: Array, among: Container[str]
) -> tuple[list[Taken], Examination]:
    """Add the shortcut that fits best, for as long as one is clearly there or the tests fail without it.

    If the tests fail all the same, only the shortcuts that are clearly there are kept.
    """

    def examined(taken: list[Taken], places: Array | slice = slice(None)) -> Examination:
        return Examination(observed.rows(places), predictor(taken, rows[places]))

    taken: list[Taken] = []
    whole = first = examined(taken)
    if whole.misplaced.any():
        return taken, whole
    places, ok, is_sure = _sample(whole), whole.ok, True
    while len(taken) < _MOST_SHORTCUTS and (not ok or _exceeds_prediction(whole)):
        found, worth = _best(predictor, taken, among, observed.rows(places), rows[places])
        is_plain = found is not None and found.strength > 0 and worth > -math.log(constants.FALSE_ALARM)
        if not (ok or is_plain) and is_sure and all(one.form.shortcut != _COARSE for one in taken):
            if passing := _finest_accumulator(predictor, taken, among, observed, rows, places):
                return passing
            is_sure = False
        if found is None or (ok and not (found.clear and len(places) >= _SAMPLE_PARTS)):
            break
        more = [*taken, found]
        if not ok and not examined(more, places).ok:
            # The whole output would fail too, so it is spared.
            if not is_plain:
                break
            taken = more
            continue
        tried = examined(more)
        if ok and not tried.ok:
            break
        taken, whole, ok = more, tried, tried.ok
        places = places if ok else _sample(whole)
    if ok:
        return taken, whole
    shown = [one for one in taken if one.clear and one.strength]
    return shown, examined(shown) if shown else first
