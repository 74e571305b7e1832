"""What a kind of problem tells the judge: a reference, and how far a sound kernel may lie from it.

`lpemu.verdict.<kind>.expect(problem, recipe)` returns an Expectation; `recipe` is resolved, or None.
The judge sees an output as a grid [groups, rows, columns]: heads for attention, batch entries for a GEMM.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from lpemu.formats.arrays import Array
from lpemu.pipelines.output import KernelRounding
from lpemu.problems.result import Result

# The chance that one statistical test fails a sound kernel, however many elements, rows or heads it covers.
FALSE_ALARM = 1e-7


def sigmas(count: int) -> float:
    """The multiple of σ that none of `count` sub-Gaussian errors exceeds, but with probability FALSE_ALARM."""
    return math.sqrt(2 * math.log(2 * max(count, 1) / FALSE_ALARM))


@dataclass(frozen=True, eq=False)
class Grid:
    """How an output lies in the judge's grid."""

    # Takes an array of the output's shape to [groups, rows, columns].
    arrange: Callable[[Array], Array]
    # The output's own index of a place in the grid.
    locate: Callable[[int, int, int], tuple[int, ...]]
    group_noun: str = "matrix"
    group_name: Callable[[int], str] = lambda group: f"matrix {group}"
    # [groups, rows]. Rows of padding are not judged.
    judged_rows: Array | None = None
    # Rows, and columns, at which something begins, such as {"a row tile": [64, 128]}. Finest last.
    row_edges: dict[str, list[int]] = field(default_factory=dict)
    column_edges: dict[str, list[int]] = field(default_factory=dict)


@dataclass(frozen=True, eq=False)
class Drift:
    """An error that a sound kernel may share among many rows, so that averaging does not remove it.

    The arrays are [groups, rows], relative to each row's norm: along the row itself (gain), along the
    vector of ones (bias), and the norm of any further part (noise). The judge averages them, and allows
    from −`against` to `along` times each average.
    """

    gain: Array | float = 0.0
    bias: Array | float = 0.0
    noise: Array | float = 0.0
    along: float = 1.0
    against: float = 1.0


@dataclass(frozen=True, eq=False)
class Limits:
    # float32 [groups, rows, columns]: the furthest a sound kernel's value lies from the reference before
    # the output's rounding. NaN allows anything.
    element: Array
    # "proof" or "statistical".
    basis: str = "proof"
    # Each [groups, rows], relative to the row's norm. By default they follow from the elements' limits.
    # A row's gain lies in each of these bands, given as (centre, half the width).
    row_gains: tuple[tuple[Array | float, Array], ...] = ()
    gain_sigma: Array | None = None
    drifts: tuple[Drift, ...] | None = None
    lse: Array | None = None


@dataclass(frozen=True, eq=False)
class Witness:
    """A sample of rows, emulated with the coarsest arithmetic that the target might have."""

    # In the output's shape, before its rounding.
    unrounded: Array
    # [groups, rows]
    rows: Array


@dataclass(frozen=True, eq=False)
class Expectation:
    grid: Grid
    # The emulation, or the truth with `out` rounded to the output's format. `unrounded` is float32.
    reference: Result
    # Takes the share of the witness's coarseness that this output leaves possible, from 0 to 1.
    limits: Callable[[float], Limits]
    out_rounding: KernelRounding = "nearest_even"
    witness: Witness | None = None
    # Integers [groups, rows], equal for rows whose inputs are equal and whose errors therefore may be.
    twins: Array | None = None
    # The relative L2 distance between two sound kernels that do not share a recipe.
    sound_spread: float = 0.0
    # Whether the kernel writes +Inf for an LSE that is −Inf or NaN, as FlashAttention does.
    marks_empty_rows: bool = False


def row_hashes(codes: Array) -> Array:
    """A 64-bit hash of each row along the last axis, for `Expectation.twins`."""
    data = np.ascontiguousarray(codes).view(np.uint8)
    words = data.view(np.uint32) if data.shape[-1] % 4 == 0 else data
    weights = (
        np.arange(1, words.shape[-1] + 1, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    ) ** 3 | np.uint64(1)
    hashes: Array = words @ weights
    return hashes
