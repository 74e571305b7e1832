"""A GEMM's operands in float64, a tile at a time, so that the judge never holds a whole one."""

import functools
import itertools
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from lpemu.formats.arrays import Array
from lpemu.formats.blocks import Quantized
from lpemu.formats.devices import Device, Tensor, as_slice, library_of, on_host, pieces, rounded
from lpemu.formats.operands import is_wide
from lpemu.formats.record import FP32, TF32, Format
from lpemu.judge.noise import finite
from lpemu.kinds.gemm.problem import Gemm

# In the device's pieces: a band of A, and a panel of B. Below this many lines, BLAS is slow.
BAND, _PANEL, _LEAST_LINES = 16, 8, 16
# Between these, what float32 loses of a sum of squares to underflow is below 2^−26 of it for each term.
_MOST_SQUARE, _LEAST_SUM = 2.0**40, 2.0**-60


class Lines:
    """Some rows of A or columns of B: elements[line, k] · blocks[line, k // block] · scale[line]."""

    def __init__(
        self,
        problem: Gemm,
        name: str,
        entry: tuple[int, ...],
        lines: Array | slice,
        device: Device,
        how: Mapping[str, Any],
    ) -> None:
        self._problem, self._name, self._device, self._how = problem, name, device, how
        elements, descale = problem.lines(name, lines, entry)
        values = elements.dequantize(np.float64) if isinstance(elements, Quantized) else elements
        descale = np.ones((1, 1)) if descale is None else descale.astype(np.float64)
        scale = descale.max(axis=1, keepdims=True)
        self.blocks = device.put(finite(descale / scale)) if descale.shape[1] > 1 else None
        self.elements, self.scale = device.put(values), device.put(scale)
        self.values = self._as_summed()

    def _as_summed(self) -> Tensor:
        """[lines, K], as the accumulator sees them: without the scales of whole lines."""
        problem, x = self._problem, self.elements
        if isinstance(rounding := self._how.get("tf32"), str):
            x = rounded(x * (1 + 2.0**-40 * (rounding == "nearest_away")), TF32, rounding == "toward_zero")
        if self.blocks is not None:
            x = x * self.blocks[:, self._device.put(np.arange(problem.k) // problem.descale_block)]
        format = self._how.get("dequantized-weights")
        if isinstance(format, Format) and not is_wide(getattr(problem, self._name)):
            return library_of(x).nan_to_num(rounded(rounded(x * self.scale, FP32), format) / self.scale)
        return x

    @functools.cached_property
    def is_tf32(self) -> bool:
        return bool((rounded(self.values, TF32) == self.values).all())

    @functools.cached_property
    def repeats(self) -> Array:
        """For each line, the share of a sample of its values that repeat one which is not zero."""
        ordered = np.sort(on_host(self.elements[:, :: -(-self._problem.k // 16)]), axis=1)
        return np.asarray(
            ((ordered[:, 1:] == ordered[:, :-1]) & (ordered[:, 1:] != 0)).sum(axis=1) / ordered.shape[1]
        )

    def short_squares(self) -> Array | None:
        """In float32, in which a CPU multiplies twice as fast; or None where that would not do."""
        if "_squares" not in vars(self):
            squares = None if self._device.place else np.square(self.values, dtype=np.float32)
            self._squares = squares if squares is not None and squares.max() <= _MOST_SQUARE else None
        return self._squares


class Tile(NamedTuple):
    # Its place in the result: which of the rows that were asked for, and which columns.
    at: tuple[slice, slice]
    a: Lines
    entry: tuple[int, ...]


def sums_of_squares(a: Lines, b: Lines) -> Tensor:
    """Σ a²·b² along K. It only sets the size of an error, so a few digits are enough."""
    left, right = a.short_squares(), b.short_squares()
    if left is not None and right is not None and (sums := left @ right.T).min() >= _LEAST_SUM:
        return sums.astype(np.float64)
    return a.values**2 @ b.values.T**2


def tiles(problem: Gemm, rows: Array, device: Device, how: Mapping[str, Any]) -> Iterator[Tile]:
    """`rows` count through the batch. Whoever takes a tile makes its part of B, so that threads share that work."""
    matrices, lines = np.divmod(rows, problem.m)
    matrices = problem.group_of_rows[lines] if problem.group_sizes else matrices
    edges = [0, *(np.flatnonzero(np.diff(matrices)) + 1).tolist(), len(rows)]
    for start, stop in itertools.pairwise(edges):
        entry = (
            tuple(map(int, np.unravel_index(matrices[start], problem.matrices))) if problem.matrices else ()
        )
        for band in pieces(stop - start, problem.k, device.piece(BAND), _LEAST_LINES):
            at = slice(start + band.start, start + band.stop)
            a = Lines(problem, "a", entry, as_slice(lines[at]), device, how)
            most = min(device.piece(_PANEL) // problem.k, device.piece() // len(a.values))
            for columns in pieces(problem.n, 1, most, _LEAST_LINES):
                yield Tile((at, columns), a, entry)
