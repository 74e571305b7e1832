"""Whether a case could tell a right output from a plainly wrong one, in each of its parts."""

from collections.abc import Callable

import numpy as np

from lpemu.core.rounding import KernelRounding, round_output
from lpemu.formats.arrays import Array
from lpemu.formats.convert import to_float32
from lpemu.formats.devices import Device, on_host, pieces
from lpemu.formats.record import Format
from lpemu.judge import constants
from lpemu.judge.account import Account
from lpemu.judge.examiner import Examiner
from lpemu.judge.layout import Layout
from lpemu.judge.statistics import Examination

# Takes a factor, and says for each part whether the right output times that factor would pass.
Passing = Callable[[float], Array]


def _scaled(centre: Array, factor: float, format: Format, rounding: KernelRounding) -> Array:
    scaled = np.where(np.isfinite(centre), centre * factor, centre).astype(np.float32)
    return to_float32(round_output(scaled, format, rounding))


def passing_bits(layout: Layout, unrounded: Array, format: Format, rounding: KernelRounding) -> Passing:
    def passing(factor: float) -> Array:
        parts = np.ones(len(layout.starts), bool)
        # One row of a part nearly always shows the change.
        for places in (layout.starts, np.arange(len(layout.rows))):
            places = places[parts[layout.parts[places]]]
            for at in pieces(len(places), unrounded.shape[1], Device().piece()):
                right, wrong = (
                    _scaled(unrounded[layout.rows[places[at]]], x, format, rounding) for x in (1, factor)
                )
                parts[layout.parts[places[at]][((wrong != right) & np.isfinite(right)).any(axis=1)]] = False
        return parts

    return passing


def passing_tests(examiner: Examiner, deciding: Account) -> Passing:
    """A shortcut that the user allows may well cost a tenth, but it must not let zeros through."""
    tests, format = deciding.examination, examiner.observed.format
    is_whole = np.abs(tests.rows["centre_gain"]) < constants.BLIND_GAIN
    is_sighted = is_whole.all() and (tests.telling_gains()[1] < constants.BLIND_GAIN).all()

    def passing(factor: float) -> Array:
        if is_sighted:
            return np.zeros(len(tests.starts), bool)
        wrong = examiner.of_another(
            lambda prediction: _scaled(on_host(prediction.centre), factor, format, prediction.rounding),
            deciding.taken if factor == 0 else (),
            deciding.trusted,
        )
        return ~np.logical_or.reduceat(wrong.used_by_parts_alone > 1, tests.starts)

    return passing


def blindness(layout: Layout, passing: Passing, careful: Callable[[], Examination], format: Format) -> str:
    """Which part could be zeros, negated or a little off and still pass, and why. Empty if none could."""
    off = constants.BLIND_GAIN
    factors = {"zeros": 0, "negated": -1, f"{off:.0%} too large": 1 + off, f"{off:.0%} too small": 1 - off}
    blind = {name: parts for name, factor in factors.items() if (parts := passing(factor)).any()}
    if not blind:
        return ""
    # A part whose truth is exactly zero is judged by being zero.
    is_live = layout.any_by_part(careful().rows["is_live"])
    if not is_live.any():
        return "the right output is all zeros, so a kernel that does nothing would pass"
    for name, parts in blind.items():
        if len(found := np.flatnonzero(parts & is_live)):
            largest = careful().rows["largest"][layout.parts == found[0]].max()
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
