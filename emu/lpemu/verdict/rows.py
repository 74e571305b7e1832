"""One pass over an output that sums up each row's error."""

from typing import NamedTuple

import numpy as np

from lpemu.formats.arrays import Array
from lpemu.formats.codec import ROUNDINGS, Codec, codec_for
from lpemu.formats.record import Format
from lpemu.native.arguments import F32s, F64s
from lpemu.native.kernel import Kernel
from lpemu.pipelines.output import KernelRounding

_KERNEL = Kernel("lpemu.verdict.rows_kernel", "sum_rows")
_WORK_PER_ELEMENT = 200


class RowSums(NamedTuple):
    """Each is [groups, rows]. With r the reference, g that rounded, y the output, over the finite elements:"""

    norm_squared: Array  # Σ r²
    reference_sum: Array  # Σ r
    along: Array  # Σ (y − g)·r
    offset: Array  # Σ (y − g)
    distance: Array  # Σ |y − g|
    error_squared: Array  # Σ (y − r)²
    error_sum: Array  # Σ (y − r)
    rounding_squared: Array  # Σ h², where h is the furthest that rounding to y can have moved a value
    rounding_along: Array  # Σ (h + |g − r|)·|r|, over the elements where y differs from g
    limit_along: Array  # Σ limit·|r|
    limit_squared: Array  # Σ limit²
    # The largest (|y − r| − h) / limit, which is Inf where only one of y and g is finite.
    worst: Array
    # How many elements break the rule for Inf and NaN, and how many zeros could not stand in for g.
    non_finite: Array
    telling: Array
    # What rounding alone adds to `along` when r is nudged: up and down a hair, and by part of a step.
    alias_0: Array
    alias_1: Array
    alias_2: Array
    alias_3: Array


class RowJob(NamedTuple):
    reference: F32s
    output: F32s
    limits: F32s
    has_limits: bool
    row_count: int
    columns: int
    codec: Codec
    rounding: int
    saturates: bool
    sums: F64s
    # If wanted, each element's `worst`.
    has_ratios: bool
    ratios: F32s


def sum_rows(
    reference: Array,
    output: Array,
    limits: Array | None,
    format: Format,
    rounding: KernelRounding = "nearest_even",
    ratios: Array | None = None,
) -> RowSums:
    """All arrays are contiguous float32 of one shape."""
    sums = np.empty((len(RowSums._fields), *reference.shape[:-1]))
    job = RowJob(
        reference,
        output,
        reference if limits is None else limits,
        limits is not None,
        sums[0].size,
        reference.shape[-1],
        codec_for(format),
        ROUNDINGS.index(rounding),
        format.bits <= 8,
        sums,
        ratios is not None,
        reference if ratios is None else ratios,
    )
    _KERNEL.run(job, job.row_count, reference.size * _WORK_PER_ELEMENT)
    return RowSums(*sums)
