"""From a capture of a whole GPU to its target file."""

import dataclasses
from collections.abc import Callable
from typing import Any

from lpemu.base.checks import look_up
from lpemu.formats.record import get_format
from lpemu.probing.capture import Capture
from lpemu.probing.experiment import Experiment
from lpemu.probing.fit import Fit, fit, summary, with_units
from lpemu.probing.scalars import judge_conversions, judge_exp2
from lpemu.targets.catalogue import TARGETS
from lpemu.targets.record import Conversions, Evidence, Exp2, Unit
from lpemu.targets.target_file import Finding, TargetFile


def _mixed_unit(fits: dict[Experiment, Fit], experiment: Experiment) -> Unit:
    """A unit serves its formats in either order, so both orders must have confirmed the one model."""
    own = fits[experiment]
    mirror = fits.get(
        dataclasses.replace(experiment, a_format=experiment.b_format, b_format=experiment.a_format)
    )
    if not own.finding.fits or (mirror and mirror.guess == own.guess and mirror.finding.fits):
        return own.unit
    return dataclasses.replace(
        own.unit, evidence="assumed", source=f"{own.unit.source}, but only as {experiment}"
    )


def _units(fits: dict[Experiment, Fit]) -> list[Unit]:
    """The first unit that takes two formats is used, so those of one format come first."""
    units = [fitted.unit for experiment, fitted in fits.items() if experiment.a_format == experiment.b_format]
    mixed: dict[tuple[Any, ...], Unit] = {}
    for experiment, fitted in fits.items():
        if experiment.a_format != experiment.b_format:
            pair = (frozenset(fitted.unit.formats), experiment.scale_block, experiment.scale_format)
            mixed.setdefault(pair, _mixed_unit(fits, experiment))
    return [*units, *mixed.values()]


def fit_capture(
    capture: Capture, name: str, report: Callable[[Finding], None] = lambda _: None
) -> TargetFile:
    """Fit everything in a capture, telling `report` of each finding as it is made."""
    device, base = capture.device, look_up("base target of the capture", capture.base, TARGETS)
    # The host back end computes with a model, so it is no witness of silicon.
    confirmed: Evidence = "simulator" if device.backend in ("host", "isa") else "measured"
    fits: dict[Experiment, Fit] = {}
    for recording in capture.recordings:
        # Where the data leaves a parameter open, as fp4 does, a model that serves another format settles it.
        hints = [fitted.guess for fitted in reversed(fits.values()) if fitted.finding.fits]
        fits[recording.experiment] = fit(recording, str(device), confirmed, hints)
        report(fits[recording.experiment].finding)
    exp2 = [] if capture.exp2 is None else [judge_exp2(*capture.exp2)]
    conversions = [
        judge_conversions(get_format(format), *results) for format, results in capture.conversions.items()
    ]
    for finding in (*exp2, *conversions):
        report(finding)

    def backing(finding: Finding) -> tuple[Evidence, str]:
        return confirmed if finding.fits else "assumed", f"a probe of {device}, {summary(finding)}"

    target = with_units(base, name, f"{device}, through {device.instructions}", _units(fits))
    for finding in exp2:
        model: Any = finding.model
        target = dataclasses.replace(target, exp2=Exp2(model, *backing(finding)))
    if conversions:
        worst = max(conversions, key=lambda finding: finding.mismatches)
        target = dataclasses.replace(
            target, conversions=Conversions(tuple(capture.conversions), *backing(worst))
        )
    return TargetFile(target, device, (*(fitted.finding for fitted in fits.values()), *exp2, *conversions))
