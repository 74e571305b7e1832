"""Replays the catalogue of faults, and ranks them by how much of an output's error each accounts for."""

import contextlib
import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from lpemu.base import progress
from lpemu.core.compute import emulate
from lpemu.core.fault import Fault
from lpemu.core.kind import Exact, Followed, Separate
from lpemu.core.outputs import named_outputs, output_values
from lpemu.core.problem import Problem
from lpemu.core.recipe import Recipe
from lpemu.core.recipes import RecipeLike
from lpemu.core.registry import kind_of
from lpemu.core.result import Result
from lpemu.core.verdict import Verdict
from lpemu.formats.arrays import Array
from lpemu.formats.convert import to_float32
from lpemu.formats.devices import device_of
from lpemu.judge import constants
from lpemu.judge.check import check
from lpemu.judge.faults.catalogue import faults_for
from lpemu.judge.faults.exact import explain_exact
from lpemu.judge.faults.explanation import Explanation, Suspect
from lpemu.judge.faults.followed import explain_followed
from lpemu.judge.faults.output import scaled
from lpemu.judge.faults.separate import explain_separate
from lpemu.judge.faults.shape import error_shape, relative_errors
from lpemu.judge.noise import finite
from lpemu.judge.shortcuts import SHORTCUTS, allowed_shortcuts
from lpemu.judge.statistical import Judge
from lpemu.native.float_mode import ieee_mode

# A fault fits if it leaves this little of the error; or if it removes a fair share, at about its own
# strength, and leaves no more than a sound kernel's noise.
_CLEAR_SHARE, _FAIR_SHARE = 0.9, 0.02
_STRENGTHS = (0.7, 1.4)
_SIGNIFICANT = 5.0
# Two fits are told apart if the worse leaves this much more, beyond this many standard errors.
_TIE_SHARE, _TIE_ERRORS = 1e-6, 3.0
_LEAST_ROW_SCALE = 0.05
_PARTIAL_SHARE = 0.3
_FLOOR_BIAS = 0.02


class _Fit(NamedTuple):
    fault: Fault
    form: str
    # Each row's squared error that the fault leaves.
    left: Array
    strength: float


class _Observation:
    """An output's distance from replays, row by row, so that no large row outweighs the others."""

    def __init__(self, judge: Judge, outputs: Mapping[str, Any]) -> None:
        self.judge, (self.values, self.summary) = judge, judge.read(outputs)
        sizes = np.fmax(_row_rms(judge.golden), _row_rms(self.values))
        floor = _LEAST_ROW_SCALE * _row_rms(_row_rms(judge.golden))[:, None]
        self.scales = np.maximum(np.maximum(sizes, floor), 2.0**-120).astype(np.float32)

    def residual(self, result: Result) -> Array:
        errors = np.clip(
            relative_errors(self.values, self.judge.arranged(to_float32(result.out)), self.scales), -4, 4
        )
        if self.judge.statement.unknown and errors.shape[-1] > 8:
            # A flooring accumulator lowers whole rows, which must not count for or against a fault.
            errors -= np.clip(errors.mean(axis=-1, keepdims=True), -_FLOOR_BIAS, 0)
        errors *= np.float32(errors.shape[-1] ** -0.5)
        replayed = self.judge.summary_values(result.outputs.get(self.judge.summary_name))
        if self.summary is None or replayed is None:
            return errors
        return np.concatenate([errors, np.clip(self.summary_errors(replayed), -4, 4)], axis=-1)

    def summary_errors(self, replayed: Array | None) -> Array:
        assert self.summary is not None and replayed is not None
        return relative_errors(self.summary[..., None], replayed[..., None], np.ones_like(self.scales))

    def fitted_gain(self, correct: Result) -> float:
        assert correct.unrounded is not None
        expected, values = (
            np.nan_to_num(x / self.scales[..., None], posinf=0, neginf=0)
            for x in (self.judge.arranged(correct.unrounded), self.values)
        )
        energy = np.vdot(expected.astype(np.float64), expected)
        return float(np.vdot(values.astype(np.float64), expected) / energy) if energy else 1.0


def _row_rms(values: Array) -> Array:
    finite = np.where(np.isfinite(values), values, 0)
    rms: Array = np.sqrt(np.einsum("...d,...d->...", finite, finite, dtype=np.float64) / values.shape[-1])
    return rms


def _energy(residual: Array) -> Array:
    energy: Array = np.einsum("...d,...d->...", residual, residual, dtype=np.float64).ravel()
    return energy


@ieee_mode
def explain(
    problem: Problem,
    out: Any,
    recipe: RecipeLike | None = None,
    lse: Any = None,
    allow: str | Iterable[str] = (),
) -> Explanation:
    """The faults that account for the output's error, likeliest first; empty if none fits.

    The result is a list that also has `.verdict` and `.shape`, and prints as a report. Without a recipe,
    faults are replayed on a stand-in kernel, and the noise between two sound kernels is allowed for.
    """
    kind, allowed = kind_of(problem), allowed_shortcuts(allow)
    outputs = named_outputs(problem, out, lse=lse)
    if isinstance(kind.judging, Exact):
        return explain_exact(problem, kind.judging, outputs, check(problem, outputs, recipe, allow=allowed))
    if isinstance(kind.judging, Followed):
        if recipe is not None:
            kind.emulated("a recipe is given")
        return explain_followed(problem, kind.judging, outputs, allowed)
    if isinstance(kind.judging, Separate):
        if recipe is not None:
            kind.emulated("a recipe is given")
        return explain_separate(problem, kind.judging, outputs, allowed)
    judge = Judge(problem, recipe, device_of(next(iter(outputs.values()))))
    verdict, seen = judge.verdict(outputs, allow=allowed), _Observation(judge, outputs)
    errors = relative_errors(seen.values, judge.golden, seen.scales)
    notes = []
    if [finding.name for finding in verdict.findings if not finding.ok] == [judge.summary_name]:
        errors = np.broadcast_to(seen.summary_errors(judge.expected_summary), errors.shape)
        notes.append(f"Only the {judge.summary_name.upper()} fails, so the shape is that of its error.")
    # Output rounding turns any other difference into whole steps.
    rounding = judge.format.epsilon / 2
    sound_noise = math.hypot(_sound_spread(judge), rounding)
    shape = error_shape(judge.grid, errors, sound_noise if recipe is None else rounding / 4)
    replayed = judge.recipe or kind.emulated("faults are replayed").stand_in()(problem)
    if (verdict.exact and verdict.status != "fail") or replayed is None:
        return Explanation([], verdict, shape, errors, notes)

    correct = judge.emulation or emulate(problem, replayed)
    unexplained = seen.residual(correct)
    before = _energy(unexplained)
    if not before.any():
        notes += _nearer_recipe(seen, replayed, before)
        return Explanation([], verdict, shape, errors, notes)
    notes += _nearer_recipe(seen, replayed, before)
    fits = sorted(_best_forms(seen, replayed, correct, unexplained), key=lambda fit: fit.left.sum())
    fitting = [fit for fit in fits if _fits(fit, before, sound_noise, verdict)]
    # A fitted gain takes up a part of almost any error, so it is blamed for a part only if that is all that fails.
    for fit in [fit for fit in fitting if fit.fault.name == "gain" and _share(fit, before) < _CLEAR_SHARE]:
        values = output_values(outputs[judge.name], judge.name, judge.output)
        ungained = outputs | {judge.name: values / np.float32(seen.fitted_gain(correct))}
        if not judge.verdict(ungained, allow=allowed).ok:
            fitting = [other for other in fitting if other is not fit]
    suspects = _ranked(fitting, before)
    if verdict.shortcuts:
        # A fitted gain takes up most of a coarse accumulator's error, and would hide the cause.
        suspects = [suspect for suspect in suspects if suspect.name != "gain" or not verdict.reason]
        notes += [
            f"The output shows the shortcut {name}: the kernel {SHORTCUTS[name]}."
            for name in verdict.shortcuts
        ]
    if (
        verdict.status == "fail"
        and not verdict.reason
        and not (suspects and suspects[0].share >= _CLEAR_SHARE)
    ):
        notes += _hints(judge, verdict, [] if suspects else fits, before)
    if suspects and verdict.status != "fail":
        notes.append(
            "The output is within the limits, but it bears this fault's mark: look into it all the same."
        )
    return Explanation(suspects, verdict, shape, errors, notes)


def _nearer_recipe(seen: _Observation, replayed: Recipe, before: Array) -> list[str]:
    """Of the named recipes for this GPU, the one that the output clearly follows, unless that is the given one."""
    problem, distances = seen.judge.problem, {replayed.name: before.sum()}
    for name, named in kind_of(problem).emulated("faults are replayed").recipes.items():
        if named.target.name == replayed.target.name and name != replayed.name:
            with contextlib.suppress(ValueError):
                distances[name] = _energy(seen.residual(emulate(problem, named))).sum()
    nearest, *others = sorted(distances, key=distances.__getitem__)
    refuted = [name for name in others if distances[nearest] < (1 - _CLEAR_SHARE) * distances[name]]
    if not refuted or (seen.judge.recipe and replayed.name not in refuted):
        return []
    how = "" if distances[nearest] else " bit for bit"
    return [f"The output follows the recipe {nearest}{how}, and not {' or '.join(refuted)}."]


def _sound_spread(judge: Judge) -> float:
    """The relative distance that two careful kernels keep: that of a half step, where the RMS is a rounding's."""
    if not len(judge.layout.rows):
        return 0.0
    careful = judge.careful
    squares = finite(careful.expected + careful.drift**2).sum(axis=1) / finite(careful.centre**2).sum(axis=1)
    return math.sqrt(np.median(finite(squares))) / constants.ROUNDING_RMS / 2


def _best_forms(seen: _Observation, recipe: Any, correct: Result, unexplained: Array) -> Iterator[_Fit]:
    problem = seen.judge.problem
    faults = faults_for(problem.kind)
    for done, fault in enumerate(faults.values()):
        progress.advance("replaying faults", done, len(faults))
        forms = fault.forms(problem, recipe, correct)
        if fault.name == "gain":
            gain = seen.fitted_gain(correct)
            forms = iter([(f"× {gain:.5g}", scaled(problem, recipe, correct, gain))])
        fits = []
        for form, result in forms:
            residual = seen.residual(result)
            effect = unexplained - residual
            if size := _energy(effect).sum():
                strength = np.einsum("grd,grd->", effect, unexplained, dtype=np.float64) / size
                fits.append(_Fit(fault, form, _energy(residual), float(strength)))
        if fits:
            yield min(fits, key=lambda fit: fit.left.sum())
    progress.advance("replaying faults", len(faults), len(faults))


def _share(fit: _Fit, before: Array) -> float:
    return float(1 - fit.left.sum() / before.sum())


def _fits(fit: _Fit, before: Array, sound_noise: float, verdict: Verdict) -> bool:
    if _share(fit, before) >= _CLEAR_SHARE:
        return True
    gained = before - fit.left
    return bool(
        verdict.status == "fail"
        and _share(fit, before) >= _FAIR_SHARE
        and _STRENGTHS[0] <= fit.strength <= _STRENGTHS[1]
        and gained.sum()
        > min(_SIGNIFICANT, math.sqrt(np.count_nonzero(gained)) / 2) * math.sqrt(gained @ gained)
        and math.sqrt(fit.left[before > 0].mean()) <= sound_noise
    )


def _tied(first: _Fit, second: _Fit, before: Array) -> bool:
    difference = first.left - second.left
    spread = math.sqrt(((difference - difference.mean()) ** 2).sum())
    # A few rows that one fit explains and the other does not are evidence, however many rows agree.
    chance = min(_TIE_ERRORS * spread, min(first.left.sum(), second.left.sum()))
    return bool(abs(difference.sum()) <= _TIE_SHARE * before.sum() + chance)


def _ranked(fits: list[_Fit], before: Array) -> list[Suspect]:
    if len(fits) > 1 and fits[0].fault.name == "gain":
        # A fitted gain has a free parameter, so a mechanism that does as well is the better account.
        rivals = sum(_tied(fits[0], fit, before) for fit in fits[1:2])
        fits = [*fits[1 : 1 + rivals], fits[0], *fits[1 + rivals :]]
    return [
        Suspect(
            fit.fault.name,
            fit.fault.description,
            fit.form,
            _share(fit, before),
            tuple(other.fault.name for other in fits if other is not fit and _tied(fit, other, before)),
        )
        for fit in fits
        # What a better suspect has refuted is no suspect.
        if fit is fits[0] or _tied(fit, fits[0], before) or fit.left.sum() < 4 * fits[0].left.sum()
    ]


def _hints(judge: Judge, verdict: Verdict, fits: list[_Fit], before: Array) -> list[str]:
    hints = []
    if partial := [fit for fit in fits if _share(fit, before) >= _PARTIAL_SHARE][:3]:
        named = ", ".join(f"{fit.fault.name} ({_share(fit, before):.0%})" for fit in partial)
        hints.append(
            f"These account for only part of the error, so there may be several faults or a new one: {named}."
        )
    if verdict.departs:
        is_searched = kind_of(judge.problem).emulated("a recipe is given").space
        where = "`lpemu identify` searches for it" if is_searched else "`lpemu recipes` lists others"
        hints.append(
            f"The output passes without a recipe: the kernel may be sound but follow another. {where}."
        )
    return hints
