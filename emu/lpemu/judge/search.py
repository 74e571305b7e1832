"""Finds the shortcuts that an output shows, by replaying each form on a sample of its rows."""

import functools
import itertools
import math
from collections.abc import Container, Iterator

import numpy as np

from lpemu.core.prediction import Form, Prediction
from lpemu.formats.arrays import Array
from lpemu.judge import constants
from lpemu.judge.elements import Elements
from lpemu.judge.examiner import Examiner
from lpemu.judge.likelihood import fitted_strength, misfit, rows_agree
from lpemu.judge.noise import careful_variance, finite, row_sums
from lpemu.judge.predictor import OUTPUT_TRUNCATED, Taken, exact_forms
from lpemu.judge.shortcuts import SHORTCUTS, TRUNCATIONS
from lpemu.judge.statistics import Examination

_COARSE = "coarse-accumulator"
# These sizes set the cost of the search, not any limit.
_SAMPLE_PARTS, _SAMPLE_ROWS, _MOST_SHORTCUTS, _FINALISTS = 4, 48, 4, 3
# A form whose error is less than this share of another counts as faint beside it.
_FAINT = 1 / 16
# The strengths of a replay's error that are tried; and the noise beside it, or in its place, as multiples of its own.
_WEAKEST, _STRONGEST = 1 / 3, 3 / 2
DOUBTS_BESIDE, DOUBTS_INSTEAD = (1 / 64, 1 / 16, 1 / 8, 1 / 4, 1 / 2, 1), (1 / 4, 1 / 2, 1, 2)
# An inexact form has this many tries, and must do that much better than an exact one.
_TRIES = 2 * len(DOUBTS_BESIDE) + len(DOUBTS_INSTEAD)


def _decisive() -> float:
    """The log of a likelihood ratio that chance does not give."""
    return -math.log(constants.FALSE_ALARM)


def _rarity(one: Taken) -> int:
    return list(SHORTCUTS).index(one.form.shortcut)


def _sample(examination: Examination) -> Array:
    """The places of the worst rows and of evenly spread ones, in a few parts."""

    def some(badness: Array, count: int) -> Array:
        spread = np.linspace(0, len(badness) - 1, count - count // 4).round().astype(int)
        return np.union1d(np.argsort(-badness, kind="stable")[: count // 4], spread)

    tests = examination.tests
    local = np.max(
        [tests[name].used for name in ("non-finite", "elements", "rows", "summary") if name in tests], axis=0
    )
    starts, lengths = examination.starts, examination.lengths
    count = _SAMPLE_PARTS if lengths.max() > 1 or len(starts) < _SAMPLE_PARTS else 2 * _SAMPLE_PARTS
    parts = some(np.maximum.reduceat(local, starts), count)
    rows = (slice(starts[part], starts[part] + lengths[part]) for part in parts)
    return np.concatenate([part.start + some(local[part], _SAMPLE_ROWS // len(parts)) for part in rows])


class _Trial:
    """Forms, tried on a sample of rows on top of those already taken."""

    def __init__(self, examiner: Examiner, taken: list[Taken], places: Array) -> None:
        self.predictor, self.taken, self.places, self.rows = (
            examiner.predictor,
            taken,
            places,
            examiner.rows[places],
        )
        self.seen = seen = examiner.observed.rows(places).widened()
        self.now = self.predictor(taken, places).on_host()
        self.beyond_rounding = Elements(seen, self.now, len(places)).beyond_rounding
        self.tests, self.before = Examination(seen, self.now), misfit(seen, self.now)
        self.error, self.careful = (
            finite(seen.values - self.now.centre),
            careful_variance(self.now, seen.format),
        )
        self.gains = functools.cache(self._gains)

    def shifts(self, form: Form) -> tuple[Array, Array | None]:
        return self.predictor.shifts(exact_forms(self.taken), form, self.places)

    def predicted(self, one: Taken, trusted: bool = True) -> Prediction:
        if one.form.exact:
            return self.predictor([*self.taken, one], self.places).on_host()
        return self.predictor.shifted(self.now, one, *self.shifts(one.form), trusted)

    def _gains(self, one: Taken) -> Array:
        """What each row's log likelihood gains."""
        return self.before - misfit(self.seen, self.predicted(one))

    def worth(self, one: Taken) -> float:
        return float(self.gains(one).sum()) - (0 if one.form.exact else math.log(_TRIES))

    @functools.cached_property
    def _rival(self) -> float:
        """The worth of a plain gain error in each part, which no shortcut may stand in for."""
        tests = self.tests
        shift = (
            tests.to_rows(tests.by_part(tests.rows["gain"])[:, 0] / tests.lengths)[:, None]
            * self.now.gain.row
        )
        rival = self.predictor.shifted(
            self.now, Taken(Form("", exact=False), 1, DOUBTS_BESIDE[0]), shift, None
        )
        return float((self.before - misfit(self.seen, rival)).sum()) - len(tests.starts)

    def beats_a_gain(self, one: Taken) -> bool:
        """A coarse accumulator's error is mostly a gain, so against that the rival must win decisively."""
        margin = (
            _decisive() + abs(self._rival) * _FAINT if one.form.shortcut == _COARSE and one.strength else 0
        )
        return one.form.exact or self.gains(one).sum() > self._rival - margin

    def _could_matter(self, form: Form, share: float) -> bool:
        """A form that moves every row far less than the row errs is not what is left to find."""
        shift, summary_shift = self.shifts(form)
        sizes, left = (finite(x**2 / self.careful).sum(axis=1) for x in (shift, self.beyond_rounding))
        summary_fails = "summary" in self.tests.tests and self.tests.tests["summary"].used.max() > 1
        moves_summary = summary_fails and summary_shift is not None and summary_shift.any()
        return bool((sizes > share**2 * left).any() or moves_summary or form == OUTPUT_TRUNCATED)

    def _candidates(self, among: Container[str]) -> Iterator[Taken]:
        families: dict[str, list[Form]] = {}
        for form in (*self.predictor.errors.forms(self.rows, self.seen.values, among), OUTPUT_TRUNCATED):
            if form.shortcut in among and all(form.shortcut != one.form.shortcut for one in self.taken):
                families.setdefault(form.shortcut, []).append(form)
        inexact = []
        for family in families.values():
            # A kind lists a shortcut's forms so that the coarsest comes first or last.
            if self._could_matter(family[0], _FAINT) or self._could_matter(family[-1], _FAINT):
                forms = [form for form in family if self._could_matter(form, 2 * _FAINT)]
                yield from (Taken(form) for form in forms if form.exact)
                inexact += [
                    max(Taken(x, 1, 1 / 4), Taken(x, 1, 1), key=self.worth) for x in forms if not x.exact
                ]
        yield from inexact
        for form in (one.form for one in sorted(inexact, key=self.worth)[-_FINALISTS:]):
            fitted = fitted_strength(self.shifts(form)[0], self.error, self.careful)
            for strength in (1.0, fitted) if _WEAKEST <= fitted <= _STRONGEST else (1.0,):
                yield from (Taken(form, strength, doubt) for doubt in DOUBTS_BESIDE)
            yield from (Taken(form, 0, doubt) for doubt in DOUBTS_INSTEAD)

    def passes_with(self, one: Taken) -> bool:
        return Examination(self.seen, self.predicted(one)).ok

    def is_clear(self, one: Taken) -> bool:
        """Whether the form gains decisively, and not in a few rows alone."""
        return self.worth(one) > _decisive() and rows_agree(self.gains(one))

    def best(self, among: Container[str]) -> Taken | None:
        """The likeliest form or, among those that are about as likely, one that makes the tests pass."""
        likelier = (one for one in self._candidates(among) if self.gains(one).sum() > 0)
        # A truncation fails the output, so it is not believed on little evidence.
        fair = (x for x in likelier if x.form.shortcut not in TRUNCATIONS or self.worth(x) > _decisive())
        ranked = sorted(
            (x for x in fair if self.tests.ok or self.beats_a_gain(x)), key=self.worth, reverse=True
        )
        if not ranked:
            return None
        near = [x for x in ranked if self.worth(x) > self.worth(ranked[0]) * (1 - _FAINT) - _decisive()]
        if not ranked[0].form.exact:
            # Where the output cannot tell one shortcut from another, the more common one is believed.
            tied = (x for x in near if x.strength and self.worth(x) > self.worth(ranked[0]) - _decisive())
            near = sorted((x for x in tied if not x.form.exact), key=_rarity) + near
        best = next(filter(self.passes_with, near), ranked[0])
        return best._replace(clear=self.is_clear(best))

    def combinations(self, among: Container[str], allowed: Container[str]) -> Iterator[list[Taken]]:
        """Exact forms under which the sample passes, fewest first, since one rounding can hide another.

        Those that the user does not allow must also be decisively likelier, if the sample is large enough to tell.
        """
        offered = [*self.predictor.errors.forms(self.rows, self.seen.values, among)]
        offered += [OUTPUT_TRUNCATED] * (OUTPUT_TRUNCATED.shortcut in allowed)
        exact = [Taken(form) for form in offered if form.exact and form.shortcut in among]
        for count in range(1, _MOST_SHORTCUTS):
            for some in itertools.combinations(exact, count):
                names = {one.form.shortcut for one in some}
                if (
                    len(names) == count
                    and Examination(self.seen, tried := self.predictor(some, self.places).on_host()).ok
                ):
                    is_likely = (self.before - misfit(self.seen, tried)).sum() > _decisive()
                    if is_likely or self.error.size <= _SAMPLE_ROWS or all(x in allowed for x in names):
                        yield list(some)

    def accumulators(self, among: Container[str]) -> Iterator[Taken]:
        """Coarse accumulators under which the sample passes, finest first.

        Likelihood cannot choose one whose error lies far below P's, and shows only in a few rows or an average.
        Round an emulation, where the error is mostly rare flips of a rounding, it is no judge at all.
        """
        unknown, distances = self.predictor.statement.unknown, row_sums(self.error, self.error)
        offered = (
            self.predictor.errors.forms(self.rows, self.seen.values, {_COARSE}) if _COARSE in among else ()
        )
        if (
            not unknown
            and np.median(finite(distances / row_sums(finite(self.careful)))) > constants.MOST_RATIO
        ):
            return
        sizes = {x: row_sums(self.shifts(x)[0] ** 2) for x in unknown or offered if x.shortcut == _COARSE}
        for form in sorted(sizes, key=lambda form: sizes[form].sum()):
            rungs = [Taken(form, size, doubt, clear=True) for size, doubt in ((1, 1 / 4), (1, 1), (0, 1))]
            if unknown:
                # The real unit is unlikely to be any of those that are replayed. It is enough that it errs their way.
                fitted = fitted_strength(self.shifts(form)[0], self.error, self.careful)
                strength = fitted if _WEAKEST <= fitted <= _STRONGEST else 1
                rungs += [Taken(form, strength, doubt, clear=True, trusted=True) for doubt in (1 / 4, 1)]
            for rung in rungs:
                is_likely = unknown or (
                    self.gains(rung).sum() > -math.log(_TRIES) and self.beats_a_gain(rung)
                )
                if is_likely and Examination(self.seen, self.predicted(rung, trusted=False)).ok:
                    yield rung


def _exceeds_prediction(examination: Examination) -> bool:
    size = examination.count * examination.columns
    return bool(examination.rows["surprise"].sum() / size > 1 + 8 / math.sqrt(size))


def _shows(examiner: Examiner, taken: list[Taken], rung: Taken) -> bool:
    """An error that is trusted, or is large enough to show in the whole output, must be seen there or in summaries."""
    predictor, places = examiner.predictor, examiner.enough_of()
    observed, now = examiner.observed.rows(places).widened(), predictor(taken, places).on_host()
    shift, summary_shift = predictor.shifts(exact_forms(taken), rung.form, places)
    careful = careful_variance(now, observed.format)
    noise = now.variance if now.replayed else careful
    is_faint = np.median(finite(row_sums(shift, shift) / row_sums(finite(noise)))) < _FAINT**2
    strengths = [fitted_strength(shift, finite(observed.values - now.centre), careful)]
    if now.replayed and not (summary_shift is None or observed.summary is None or now.summary is None):
        # Where P keeps its codes though the scores move, only the summary follows the replay.
        strengths.append(
            fitted_strength(
                summary_shift, finite(observed.summary - now.summary), np.ones_like(summary_shift)
            )
        )
    return bool((is_faint and not rung.trusted) or max(strengths) >= 1 / 2)


def search(
    examiner: Examiner, among: Container[str], allowed: Container[str]
) -> tuple[list[Taken], Examination]:
    """Add the shortcut that fits best, for as long as one is clearly there or the tests fail without it.

    If the tests fail all the same, only the shortcuts that are clearly there are kept.
    """

    predictor, observed = examiner.predictor, examiner.observed
    taken: list[Taken] = []
    whole = first = examiner()
    # A narrow product may overflow here and there, but no shortcut spoils a whole output.
    if whole.rows["broken"].mean() > _FAINT * whole.columns or not (among or predictor.statement.unknown):
        return taken, whole
    places, ok, may_be_coarse = _sample(whole), whole.ok, True
    while len(taken) < _MOST_SHORTCUTS and (not ok or _exceeds_prediction(whole)):
        trial = _Trial(examiner, taken, places)
        found = trial.best(among)
        is_confirmed = found is not None and found.strength > 0 and trial.worth(found) > _decisive()
        if not (ok or is_confirmed) and may_be_coarse and all(one.form.shortcut != _COARSE for one in taken):
            may_be_coarse = False
            for rung in trial.accumulators(among):
                if _shows(examiner, taken, rung):
                    tried = examiner([*taken, rung], SHORTCUTS.keys() - {_COARSE})
                    if tried.ok:
                        return [*taken, rung], tried
        if found is None or (ok and not (found.clear and len(places) >= 2 * _SAMPLE_PARTS)):
            break
        more = [*taken, found]
        if not ok and not Examination(observed.rows(places), predictor(more, places)).ok:
            # The whole output would fail too, so it is spared.
            if not (is_confirmed or found.form.exact):
                break
            taken = more
            continue
        tried = examiner(more)
        if ok and not tried.ok:
            break
        if is_confirmed and not (tried.ok or found.form.exact):
            # The rows that it fits worst may call for more doubt, and not for a further shortcut.
            trial = _Trial(examiner, taken, _sample(tried))
            again = trial.best({found.form.shortcut})
            if again and again.strength and again != found and trial.passes_with(again):
                more = [*taken, again]
                tried = examiner(more)
        taken, whole, ok = more, tried, tried.ok
        places = places if ok else _sample(whole)
    if ok:
        return taken, whole
    # Where the sample passes as it is, it can choose nothing.
    if not (trial := _Trial(examiner, [], places)).tests.ok:
        for some in trial.combinations(among, allowed):
            if (tried := examiner(some)).ok:
                return some, tried
    shown = [one for one in taken if one.clear and one.strength]
    return shown, examiner(shown) if shown else first
