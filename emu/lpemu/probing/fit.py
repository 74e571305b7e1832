"""Fitting a matrix unit to a device, and confirming it on dot products that the fit never saw."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from lpemu.base import progress
from lpemu.formats.arrays import Array
from lpemu.formats.convert import decode
from lpemu.formats.record import FormatLike, get_format
from lpemu.native.float_mode import ieee_mode
from lpemu.probing.design import EDGE_STYLES, STYLES
from lpemu.probing.experiment import Experiment, Tiles, joined, operands
from lpemu.probing.guess import Guess, unit_for
from lpemu.probing.recording import Recording, batch_counts, record, tile_device
from lpemu.probing.search import Search, result_bits
from lpemu.targets.catalogue import TargetLike, get_target
from lpemu.targets.describe import describe_arithmetic
from lpemu.targets.matmul import multiply
from lpemu.targets.record import Evidence, Exp2, Target, Unit
from lpemu.targets.target_file import Finding

# A model that matched all it was fitted to, but not the fresh dot products, is refitted to both this often.
_REFITS = 3


class Fit(NamedTuple):
    guess: Guess
    unit: Unit
    finding: Finding
    # The first batch with a dot product that it gets wrong.
    first_miss: int | None


def summary(finding: Finding) -> str:
    if not finding.mismatches:
        return f"confirmed on {finding.checked:,} fresh inputs, with no mismatch"
    if finding.fits:
        return f"confirmed on {finding.checked:,} fresh inputs, but the bits of its NaNs are unknown"
    error = (
        f"at most 2^{math.ceil(10 * math.log2(finding.largest_error)) / 10}" if finding.largest_error else "0"
    )
    return (
        f"no model fits: the best one misses {finding.mismatches:,} of {finding.checked:,} fresh inputs "
        f"({100 * finding.mismatches / finding.checked:.3g}%); the device's relative error was {error}"
    )


class NoModelFits(ValueError):
    """`target` holds the best model, as `assumed`; `finding` its figures; `recording` what the device said."""

    def __init__(self, target: Target, finding: Finding, recording: Recording) -> None:
        super().__init__(
            f"{finding.subject}: {summary(finding)} of |c| + Σ|a·b|. That model: {finding.model}"
        )
        self.target, self.finding, self.recording = target, finding, recording


def _largest_error(experiment: Experiment, tiles: Tiles, results: Array) -> float:
    """Among the dot products that keep clear of the accumulator's overflow and underflow. At most 1."""
    inside = np.arange(len(results)) % len(STYLES) < len(STYLES) - len(EDGE_STYLES)
    tiles, accumulator = tiles.take(inside), get_format(experiment.accumulator)
    a, b = (
        decode(side.codes, side.format).astype(np.float64)
        * (1 if side.scales is None else side.scales.repeat(experiment.scale_block or 1, axis))
        for side, axis in zip(operands(experiment, tiles), (2, 1), strict=True)
    )
    size = abs(a) @ abs(b) + abs(tiles.c)
    counted = (size >= accumulator.min_normal) & (size <= accumulator.max / 2)
    errors = abs(results[inside] - (a @ b + tiles.c))[counted] / size[counted]
    # Rounded up to three digits, which hides how this CPU ordered the sums.
    largest = float(np.fmin(errors, 1).max(initial=0))
    return min(float(f"{largest * 1.005:.3g}"), 1.0)


def _confirm(unit: Unit, recording: Recording) -> tuple[Finding, int | None]:
    experiment, numbers = recording.experiment, range(recording.fitting, len(recording.results))
    mismatches, nan_mismatches, error, first_miss = 0, 0, 0.0, None
    for number in numbers:
        tiles, results = recording.tiles(number), recording.results[number]
        modelled = multiply(unit, *operands(experiment, tiles), tiles.c)
        differs = result_bits(experiment, modelled) != result_bits(experiment, results)
        both_nan = np.isnan(modelled) & np.isnan(results)
        first_miss = number if first_miss is None and (differs & ~both_nan).any() else first_miss
        mismatches += int(differs.sum())
        nan_mismatches += int((differs & both_nan).sum())
        error = max(error, _largest_error(experiment, tiles, results))
        progress.advance(f"confirming {experiment}", number + 1 - numbers.start, len(numbers))
    checked = recording.results[recording.fitting :].size
    return Finding(
        str(experiment), describe_arithmetic(unit), checked, mismatches, nan_mismatches, error
    ), first_miss


def _fit(
    recording: Recording, device: str, evidence: Evidence = "measured", hints: Sequence[Guess] = ()
) -> Fit:
    """The best model. It gets `evidence` only if it matches every result in the recording."""
    experiment, fitting = recording.experiment, recording.fitting
    tiles = joined([recording.tiles(number) for number in range(fitting)])
    search = Search(experiment, tiles, np.concatenate(recording.results[:fitting]))
    guess = search.run(hints)
    unit = unit_for(guess, experiment)
    assert unit is not None
    (finding, first_miss), missed = _confirm(unit, recording), int(search.misses(guess).sum())
    if missed and finding.fits:
        finding = dataclasses.replace(
            finding, checked=recording.results.size, mismatches=finding.mismatches + missed
        )
    source = f"a probe of {device}, {summary(finding)}"
    unit = dataclasses.replace(unit, evidence=evidence if finding.fits else "assumed", source=source)
    return Fit(guess, unit, finding, 0 if missed else first_miss)


@ieee_mode
def fit(recording: Recording, device: str, evidence: Evidence, hints: Sequence[Guess] = ()) -> Fit:
    """If the fresh batches show something rare, refit up to there, provided that a quarter of them stay fresh."""
    latest = recording.fitting + (len(recording.results) - recording.fitting) * 3 // 4
    for _ in range(1 + _REFITS):
        fitted = _fit(recording, device, evidence, hints)
        if fitted.first_miss is None or not recording.fitting <= fitted.first_miss < latest:
            break
        recording = dataclasses.replace(recording, fitting=fitted.first_miss + 1)
    return fitted


def with_units(base: Target | None, name: str, description: str, units: Sequence[Unit]) -> Target:
    """A target that uses `units` wherever they apply, and for the rest whatever `base` has."""
    if base is None:
        return Target(name, tuple(units), Exp2("rounded", "assumed", "not probed"), description=description)

    def is_replaced(old: Unit) -> bool:
        return any(
            (new.accumulator, new.scale_block) == (old.accumulator, old.scale_block)
            and set(old.formats) <= set(new.formats)
            and (not old.scale_block or set(old.scale_formats) <= set(new.scale_formats))
            for new in units
        )

    kept = (unit for unit in base.units if not is_replaced(unit))
    return dataclasses.replace(base, name=name, description=description, units=(*units, *kept))


@ieee_mode
def probe(
    device_dot: Callable[..., Any],
    format: FormatLike,
    k: int = 128,
    *,
    accumulator: Literal["fp32", "fp16"] = "fp32",
    scale_block: int | None = None,
    scale_format: FormatLike = "e8m0",
    fresh: int = 100_000,
    seed: int = 0,
    name: str = "probed",
    base: TargetLike | None = None,
) -> Target:
    """The target whose matrix unit gives the bits of `device_dot(a[n, k], b[n, k], c[n]) -> float32[n]`.

    a and b arrive in `format`, with Inf, NaN and subnormals among them. With `scale_block` the device
    also gets A's and B's scale codes, uint8 [n, k / scale_block]. The unit is `measured`: it matches at
    least `fresh` dot products that played no part in the fit. Otherwise `NoModelFits`, a ValueError, is
    raised. Other formats, exp2 and conversions come from `base` if that is given.
    """
    if not callable(device_dot):
        raise TypeError(f"device_dot must be a function of a, b and c, not {type(device_dot).__name__}")
    element, base_target = get_format(format).name, None if base is None else get_target(base)
    experiment = Experiment(
        element, element, k, accumulator, scale_block, get_format(scale_format, "scale_format").name
    )
    device, (fitting, confirming), recording = tile_device(device_dot, experiment), batch_counts(fresh), None
    for _ in range(1 + _REFITS):
        recording = record(device, experiment, fitting, confirming, seed, recording)
        fitted = _fit(recording, "the device")
        if fitted.first_miss is None or fitted.first_miss < fitting:
            break
        fitting += confirming
    assert recording is not None
    target = with_units(base_target, name, "fitted by lp.probe", [fitted.unit])
    if not fitted.finding.fits:
        raise NoModelFits(target, fitted.finding, recording)
    return target
