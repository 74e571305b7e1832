"""Lets a caller say which rows of an output it will read, so that an emulation may leave the others out."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TypeAlias

import numpy as np

from lpemu.base.checks import whole_number
from lpemu.formats.arrays import Array, as_array

# How many rows of each head or matrix, or which.
Sample: TypeAlias = int | Sequence[int] | Array

_wanted: ContextVar[Array | None] = ContextVar("wanted rows", default=None)


@contextmanager
def focused(rows: Array | None) -> Iterator[None]:
    """`rows` has a flag for each row of the judge's grid. Flagged rows get the bits that they always would."""
    token = _wanted.set(rows)
    try:
        yield
    finally:
        _wanted.reset(token)


def wanted_rows(extent: int) -> Array | None:
    """None if all are wanted, as they are of a problem with another number of rows."""
    rows = _wanted.get()
    return rows if rows is not None and len(rows) == extent else None


def sampled_rows(sample: Sample, is_real: Array) -> Array:
    """A flag for each row. A count gives the last row and the first, and one from each equal run of the others."""
    wanted, real, given = np.zeros(len(is_real), bool), np.flatnonzero(is_real), as_array(sample, "rows")
    if given.ndim == 0:
        count = min(whole_number("rows", given.item(), 1), len(real))
        edges = np.linspace(0, len(real), count + 1).astype(int)
        # Evenly spaced rows would all have one place in their tiles.
        places = np.random.default_rng(0).integers(edges[:-1], edges[1:])
        places[:1], places[-1:] = 0, len(real) - 1
        wanted[real[places]] = True
        return wanted
    if given.ndim > 1 or not given.size or given.dtype.kind not in "iu":
        raise TypeError(f"rows must be a count, or a list of rows' numbers that is not empty; not {sample!r}")
    for row in given[(given < -len(wanted)) | (given >= len(wanted))][:1]:
        raise ValueError(f"rows holds {row}, but each head or matrix has rows 0 to {len(wanted) - 1}")
    wanted[given] = True
    if not (wanted & is_real).any():
        raise ValueError("rows names only rows of padding, which are not judged")
    return wanted
