"""Finds the shortcuts that an output shows."""

import dataclasses
import functools
import math
from collections.abc import Callable, Container, Sequence

import numpy as np

from lpemu.formats.arrays import Array
from lpemu.pipelines.output import KernelRounding
from lpemu.verdict import constants
from lpemu.verdict.prediction import Form, Prediction, finite, row_sums, sigmas
from lpemu.verdict.predictor import OUTPUT_TRUNCATED, Predictor, Taken, careful_variance, exact_forms
from lpemu.verdict.shortcuts import SHORTCUTS
from lpemu.verdict.statistics import Examination, Observed, sources

_COARSE = "coarse-accumulator"
# Forms are compared on a sample of rows. These sizes set the cost of the search, not any limit.
_SAMPLE_PARTS, _SAMPLE_ROWS, _MOST_SHORTCUTS, _FINALISTS = 4, 48, 4, 3
_LEAST_SHARE = 1 / 8
# The noise that is tried beside a replay, and in place of one, as multiples of the replay's own.
DOUBTS_BESIDE, DOUBTS_INSTEAD = (1 / 64, 1 / 16, 1 / 8, 1 / 4, 1 / 2, 1), (1 / 4, 1 / 2, 1, 2)
_TRIES = 2 * len(DOUBTS_BESIDE) + len(DOUBTS_INSTEAD)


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


def _gain_rival(examination: Examination, misfit: Callable[[Prediction], Array]) -> float:
    """The misfit of a kernel whose only fault is one gain in each part. A shortcut must not stand in for that."""
    now = examination.prediction
    gains = examination.to_rows(examination.by_part(examination.gains)[:, 0] / examination.lengths)
    return float(misfit(dataclasses.replace(now, centre=now.centre + gains[:, None] * now.gain.row)).sum())


def _beats(rival: float, one: Taken, misfit: float) -> bool:
    """The rival has a gain to fit in every part, so against a replay that is borne out it must win clearly."""
    return one.form.exact or misfit < rival - math.log(constants.FALSE_ALARM) * (
        one.form.grain * one.strength > 0
    )


def _fitted_strength(shift: Array, error: Array, careful: Array) -> float | None:
    """The multiple of a replay's error that the output has, if it is near 1. Each row has one vote."""
    weighted = finite(shift / careful)
    sizes = row_sums(weighted, shift)
    votes = finite(1 / np.maximum(sizes, np.median(sizes)))
    fitted = float((votes * row_sums(weighted, error)).sum() / (votes * sizes).sum())
    return fitted if 1 / 3 <= fitted <= 3 / 2 else None


def _best(
    predictor: Predictor, taken: Sequence[Taken], among: Container[str], seen: Observed, rows: Array
) -> tuple[Taken | None, float]:
    """The form that makes these rows likeliest, and by how much."""
    if not among:
        return None, 0
    now, exact = predictor(taken, rows), exact_forms(taken)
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
            # A wider bound on the drift says what the kernel may do, not what it did.
            narrower = [dataclasses.replace(tried, drift=now.drift)] * one.form.exact
            trials[one] = before - min(map(fit, (tried, *narrower)), key=np.sum)
        # An inexact form has had many tries, and must do that much better.
        return float(trials[one].sum()) - (0 if one.form.exact else math.log(_TRIES))

    def could_matter(form: Form, share: float) -> bool:
        """A form that moves every row far less than the row errs is not what is left to find."""
        shifts[form] = shift, lse_shift = predictor.shifts(exact, form, rows)
        sizes = finite(shift**2 / careful).sum(axis=1)
        moves_lse = lse_shift is not None and lse_shift.any() and "lse" in failed
        return bool((sizes > share**2 * unexplained).any() or moves_lse or (form.exact and not sizes.any()))

    candidates, failed = [], {name for name, test in at_present.tests.items() if test.used.max() > 1}
    families: dict[str, list[Form]] = {}
    for form in (*predictor.errors.forms(rows, seen.values, among), OUTPUT_TRUNCATED):
        if form.shortcut in among and all(form.shortcut != one.form.shortcut for one in taken):
            families.setdefault(form.shortcut, []).append(form)
    for family in families.values():
        # A kind lists a shortcut's forms so that the coarsest comes first or last.
        if could_matter(family[0], _LEAST_SHARE / 2) or could_matter(family[-1], _LEAST_SHARE / 2):
            for form in (form for form in family if could_matter(form, _LEAST_SHARE)):
                first_tries = [Taken(form)] if form.exact else [Taken(form, 1, 1 / 4), Taken(form, 0, 1)]
                candidates.append(max(first_tries, key=worth))
    for form in [one.form for one in sorted(candidates, key=worth) if not one.form.exact][-_FINALISTS:]:
        strengths = {1.0, _fitted_strength(shifts[form][0], error, careful) or 1.0}
        candidates += [Taken(form, strength, doubt) for strength in strengths for doubt in DOUBTS_BESIDE]
        candidates += [Taken(form, 0, doubt) for doubt in DOUBTS_INSTEAD]
    if not at_present.ok:
        rival = _gain_rival(at_present, misfit) + len(at_present.starts)
        candidates = [
            one for one in candidates if _beats(rival, one, before.sum() - worth(one) - math.log(_TRIES))
        ]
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
    predictor: Predictor,
    taken: list[Taken],
    among: Container[str],
    observed: Observed,
    rows: Array,
    places: Array,
) -> tuple[list[Taken], Examination] | None:
    """The finest coarse accumulator under which the tests pass, if the bulk of the output bears its error.

    Likelihood cannot choose one whose error lies far below P's, and shows only in a few rows or in an average.
    """
    seen, now = observed.rows(places), predictor(taken, rows[places])
    offered = predictor.errors.forms(rows[places], seen.values, {_COARSE}) if _COARSE in among else ()
    forms = predictor.statement.unknown or [form for form in offered if form.shortcut == _COARSE]
    error, misfit = finite(seen.values - now.centre), _misfit_of(seen, now.rounding)
    distances, careful, before = row_sums(error, error), careful_variance(now, seen.format), misfit(now).sum()
    if (
        not predictor.statement.unknown
        and np.median(finite(distances / row_sums(finite(careful)))) > constants.MOST_RATIO
    ):
        return None
    shifts = {form: predictor.shifts(exact_forms(taken), form, rows[places]) for form in forms}
    rival = _gain_rival(Examination(seen, now), misfit) + _SAMPLE_PARTS
    for form in sorted(shifts, key=lambda form: np.sum(shifts[form][0] ** 2)):
        borne = np.sqrt(np.fmin(distances / row_sums(shifts[form][0] ** 2), 1)).mean()
        fitted, sizes = _fitted_strength(shifts[form][0], error, careful), row_sums(shifts[form][0] ** 2)
        # An error that is large enough to be seen must be seen.
        is_faint = np.median(finite(sizes / row_sums(finite(careful)))) < _LEAST_SHARE**2
        rungs = [Taken(form, *how, clear=True) for how in ((1, 1 / 4), (1, 1), (0, 1)) if fitted or is_faint]
        if predictor.statement.unknown and fitted:
            # The real unit is unlikely to be any of those that are replayed. It is enough that it errs their way.
            rungs += [Taken(form, fitted, doubt, clear=True, trusted=True) for doubt in (1 / 4, 1)]
        for rung in rungs if borne >= constants.LEAST_BORNE else ():
            more = [*taken, rung]
            tried = predictor.shifted(now, more[-1], *shifts[form], trusted=False)
            # Round an emulation the error is mostly rare flips, of which the likelihood is no judge.
            own = 0 if predictor.statement.unknown else misfit(tried).sum()
            if own and not (own < before + math.log(_TRIES) and _beats(rival, rung, own - math.log(_TRIES))):
                continue
            if Examination(seen, tried).ok:
                whole = Examination(observed, predictor(more, rows, SHORTCUTS.keys() - {_COARSE}))
                if whole.ok:
                    return more, whole
                if whole.used.max() > constants.MOST_RATIO:
                    break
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
    places, ok, may_be_coarse = _sample(whole), whole.ok, True
    while len(taken) < _MOST_SHORTCUTS and (not ok or _exceeds_prediction(whole)):
        found, worth = _best(predictor, taken, among, observed.rows(places), rows[places])
        is_confirmed = found is not None and found.strength > 0 and worth > -math.log(constants.FALSE_ALARM)
        if not (ok or is_confirmed) and may_be_coarse and all(one.form.shortcut != _COARSE for one in taken):
            if passing := _finest_accumulator(predictor, taken, among, observed, rows, places):
                return passing
            may_be_coarse = False
        if found is None or (ok and not (found.clear and len(places) >= 2 * _SAMPLE_PARTS)):
            break
        more = [*taken, found]
        if not ok and not examined(more, places).ok:
            # The whole output would fail too, so it is spared.
            if not is_confirmed:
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
