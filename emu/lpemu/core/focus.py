"""Lets a caller say which rows of an output it will read, so that an emulation may leave the others out."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from lpemu.formats.arrays import Array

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
