"""Compares an output's bits with those that are expected."""

import math
from typing import NamedTuple

import numpy as np

from lpemu.core.outputs import differing
from lpemu.core.verdict import Finding
from lpemu.formats.arrays import Array, codes_of
from lpemu.formats.convert import to_float32
from lpemu.formats.devices import Device, pieces
from lpemu.judge.elements import MISMATCHES_SHOWN, Failing


class Bits(NamedTuple):
    differing: int
    first: list[Failing]

    @property
    def finding(self) -> Finding:
        return Finding(
            "bits", math.inf if self.differing else 0.0, f"{self.differing:,} differ; none may", "proof"
        )


def compared(values: Array, expected: Array) -> Bits:
    """Both are [places, columns]."""
    count, first, columns = 0, list[Failing](), values.shape[1]
    for at in pieces(len(values), columns, Device().piece(4)):
        if values.dtype == expected.dtype and np.array_equal(codes_of(values[at]), codes_of(expected[at])):
            continue
        flats = np.flatnonzero(differing(to_float32(values[at]), to_float32(expected[at])))
        count += len(flats)
        shown = flats[: MISMATCHES_SHOWN - len(first)].tolist()
        first += [Failing(-math.inf, at.start + flat // columns, flat % columns, 0.0) for flat in shown]
    return Bits(count, first)
