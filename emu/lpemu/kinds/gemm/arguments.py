"""Checks of a GEMM's groups and of the terms of its epilogue."""

from typing import Any

import numpy as np

from lpemu.base.checks import whole_number
from lpemu.formats.arrays import Array, as_array


def checked_groups(given: Any, rows: int, a: tuple[int, ...], b: tuple[int, ...]) -> tuple[int, ...] | None:
    """`a` and `b` are the operands' shapes."""
    if given is None:
        return None
    array = as_array(given, "group_sizes")
    if len(a) != 2 or len(b) != 3 or array.shape != b[:1]:
        raise ValueError(
            f"group_sizes has shape {array.shape}, a {a} and b {b}; "
            "a must be one matrix, and b must have a matrix for each group"
        )
    sizes = tuple(whole_number("each of group_sizes", size, 0) for size in array.tolist())
    if not any(sizes):
        raise ValueError("group_sizes are all 0, so there is no output to judge")
    if sum(sizes) > rows:
        raise ValueError(
            f"group_sizes add up to {sum(sizes)}, but a has {rows} rows; "
            "give each group's own count, as np.diff(offs, prepend=0) does"
        )
    return sizes


def checked_factor(what: str, given: Any) -> float:
    number = as_array(given, what).astype(np.float32)
    if number.size != 1 or not np.isfinite(number).all():
        raise ValueError(f"{what} must be one number within float32's range, not {given!r}")
    return float(number.item())


def checked_addend(what: str, given: Any, shape: tuple[int, ...]) -> Array | None:
    if given is None:
        return None
    array = np.array(as_array(given, what), np.float32, order="C")
    if array.ndim > len(shape) or any(
        x not in (1, y) for x, y in zip(array.shape[::-1], shape[::-1], strict=False)
    ):
        raise ValueError(f"{what} has shape {array.shape}, which does not broadcast to {shape}")
    return array
