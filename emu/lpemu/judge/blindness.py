"""Whether a case could tell a right output from a plainly wrong one, in each of its parts."""

from collections.abc import Callable

import numpy as np

from lpemu.core.prediction import Prediction
from lpemu.core.rounding import KernelRounding, round_output
from lpemu.formats.arrays import Array
from lpemu.formats.convert import to_float32
from lpemu.formats.record import Format
from lpemu.judge import constants
from lpemu.judge.layout import Layout
from lpemu.judge.noise import finite, row_sums
from lpemu.judge.statistics import Examination, Observed

# Takes a factor, and says for each part whether the right output times that factor would pass.
Passing = Callable[[float], Array]


def _scaled(centre: Array, factor: float, format: Format, rounding: KernelRounding) -> Array:
    scaled = np.where(np.isfinite(centre), centre * factor, centre).astype(np.float32)
    return to_float32(round_output(scaled, format, rounding))


def passing_bits(layout: Layout, unrounded: Array, format: Format, rounding: KernelRounding) -> Passing:
    right = _scaled(unrounded, 1, format, rounding)
    return lambda factor: (
        ~layout.any_by_part((_scaled(unrounded, factor, format, rounding) != right) & np.isfinite(right))
    )


def passing_tests(layout: Layout, deciding: Examination, careful: Prediction) -> Passing:
    """A shortcut that the user allows may well cost a tenth, but it must not let zeros through."""
    format = deciding.observed.format
    is_whole = np.abs(row_sums(deciding.direction, deciding.centre - deciding.row)) < constants.BLIND_GAIN
    is_sighted = is_whole.all() and (deciding.telling_gains()[1] < constants.BLIND_GAIN).all()

    def passing(factor: float) -> Array:
        if is_sighted:
            return np.zeros(len(layout.starts), bool)
        prediction = deciding.prediction if factor == 0 else careful
        wrong = _scaled(prediction.centre, factor, format, prediction.rounding).astype(np.float64)
        tests = Examination(Observed(wrong, None, format, layout.parts), prediction)
        return ~layout.any_by_part(tests.used_by_parts_alone[:, None] > 1)

    return passing


def blindness(layout: Layout, passing: Passing, truth: Callable[[], Array], format: Format) -> str:
    """Which part could be zeros, negated or a little off and still pass, and why. Empty if none could."""
    off = constants.BLIND_GAIN
    factors = {"zeros": 0, "negated": -1, f"{off:.0%} too large": 1 + off, f"{off:.0%} too small": 1 - off}
    blind = {name: parts for name, factor in factors.items() if (parts := passing(factor)).any()}
    if not blind:
        return ""
    # A part whose truth is exactly zero is judged by being zero.
    is_live = layout.any_by_part(truth() != 0)
    if not is_live.any():
        return "the right output is all zeros, so a kernel that does nothing would pass"
    for name, parts in blind.items():
        if len(found := np.flatnonzero(parts & is_live)):
            largest = np.abs(finite(truth()[layout.parts == found[0]])).max()
            cause = (
                "are not finite"
                if not largest
                else f"lie outside the range of {format}"
                if not format.min_normal <= largest <= format.max
                else "cancel, underflow on the way, or are too few for formats so coarse"
            )
            others = f" (and {len(found) - 1} more)" if len(found) > 1 else ""
            part = layout.part_name(layout.starts[found[0]])
            return f"{part}{others} would also pass if it were {name}: its values {cause}"
    return ""
