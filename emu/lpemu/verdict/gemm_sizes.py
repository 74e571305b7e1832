"""The magnitudes, for each output of a GEMM, that the errors of its accumulation are proportional to."""

import functools

import numpy as np

from lpemu.formats.arrays import Array, format_of
from lpemu.formats.blocks import Quantized
from lpemu.problems.gemm import Gemm

# The running sum is looked at after every so many k.
_SEGMENT = 128


class Sizes:
    """float64 arrays [..., M, N] over the products p of the real values. Inf and NaN count as zeros."""

    def __init__(self, problem: Gemm) -> None:
        self._depth = problem.k
        self._values = [_finite(problem.real_values(name)) for name in "ab"]
        self._lifted = [_lifted(problem, name, x) for name, x in zip("ab", self._values, strict=True)]

    def _sum_of_powers(self, squarings: int) -> Array:
        a, b = self._lifted
        for _ in range(squarings):
            a, b = a * a, b * b
        return np.asarray(a @ b.mT)

    @functools.cached_property
    def absolute_sum(self) -> Array:
        return self._sum_of_powers(0)

    @functools.cached_property
    def root_of_squares(self) -> Array:
        """What a sum of the products amounts to if their signs are random."""
        return np.sqrt(self._sum_of_powers(1))

    def sum_of_maxima(self, window: int) -> Array:
        """At least Σ over k of the largest |p| in k's window, for any windows of this length (Hölder)."""
        weight = self._depth**0.75 * min(self._depth, window) ** 0.25
        return np.asarray(weight * np.sqrt(np.sqrt(self._sum_of_powers(2))))

    @functools.cached_property
    def usual_running_sum(self) -> Array:
        """The largest sum over a run of whole segments, plus what chance adds in any other order."""
        a, b = self._values
        total, highest, lowest = np.zeros((3, *self.absolute_sum.shape))
        for start in range(0, self._depth, _SEGMENT):
            total += a[..., start : start + _SEGMENT] @ b[..., start : start + _SEGMENT].mT
            np.maximum(highest, total, out=highest)
            np.minimum(lowest, total, out=lowest)
        return np.asarray(highest - lowest + self.root_of_squares)

    @functools.cached_property
    def largest_running_sum(self) -> Array:
        """The same, plus the most that can build up inside a segment."""
        rows, columns = map(_largest_segment_norm, self._lifted)
        return np.asarray(np.minimum(self.absolute_sum, self.usual_running_sum + rows * columns.mT))


def _largest_segment_norm(lines: Array) -> Array:
    segments = (lines[..., start : start + _SEGMENT] for start in range(0, lines.shape[-1], _SEGMENT))
    squares = functools.reduce(np.maximum, (np.einsum("...k,...k->...", x, x) for x in segments))
    return np.asarray(np.sqrt(squares)[..., None])


def _finite(values: Array) -> Array:
    return values if np.isfinite(values).all() else np.nan_to_num(values, nan=0, posinf=0, neginf=0)


def _lifted(problem: Gemm, name: str, values: Array) -> Array:
    """Magnitudes, with each subnormal raised to the smallest normal, whose exponent a unit aligns it by."""
    operand = getattr(problem, name)
    if not isinstance(operand, Quantized) and operand.dtype == np.float64:
        return np.abs(values)
    format = operand.format if isinstance(operand, Quantized) else format_of(operand)
    magnitudes = np.abs(values)
    floor = format.min_normal * _finite(problem.real_scales(name))
    return np.asarray(np.maximum(magnitudes, floor, out=magnitudes, where=magnitudes > 0))
