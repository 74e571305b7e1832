"""Explains a wrong tile transfer."""

from typing import Any

import numpy as np

from lpemu.faults.explanation import Explanation, Suspect
from lpemu.faults.shape import error_shape
from lpemu.faults.strides import faulty_transfers, stride_in_elements
from lpemu.tiles.memory import AccessFault
from lpemu.tiles.transfer import Transfer, check
from lpemu.verdict.prediction import Grid
from lpemu.verdict.tile import verdict_of

# A suspect must put right this share of the wrong lanes or bytes.
_CLEAR_SHARE = 0.9


def explain(transfer: Transfer, observed: Any) -> Explanation:
    """The error's rows and columns are the tile's; after a write, there is one row, of the memory's bytes."""
    checked, suspects = check(transfer, observed), []
    for form, faulty in [] if checked.ok else faulty_transfers(transfer):
        try:
            share = 1 - np.count_nonzero(check(faulty, observed).wrong) / np.count_nonzero(checked.wrong)
        except AccessFault:
            # The device would have faulted too, and left no output to explain.
            continue
        if share >= _CLEAR_SHARE:
            suspects.append(
                Suspect(stride_in_elements.name, stride_in_elements.description, form, float(share))
            )
    errors = np.atleast_2d(checked.wrong)[None].astype(np.float32)
    grid = Grid(lambda array: array, lambda _, row, column: (row, column), "tile")
    return Explanation(suspects, verdict_of(transfer, checked), error_shape(grid, errors, 0), errors)
