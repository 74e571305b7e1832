"""The kernel behind `sum_rows`."""

import math

from lpemu.formats.codec import TOWARD_ZERO
from lpemu.formats.lanes import exponent_of, power_of_two, rounded, wide_power_of_two
from lpemu.native.compiler import compiled
from lpemu.native.cpu import LANES
from lpemu.native.simd import (
    Block,
    convert,
    f32,
    f64,
    fma,
    full,
    i32,
    largest,
    load_some,
    maximum,
    minimum,
    store_some,
    total,
    where,
)
from lpemu.verdict.rows import RowJob

_HAIR = 2.0**-20
_PART_OF_A_STEP = 0.3
# Kernels may flush results below float32's normal range.
_LEAST_LIMIT = 2.0**-126


@compiled
def _round(job: RowJob, x: Block) -> Block:
    if job.codec.mantissa_bits == 23:
        return x
    if job.saturates:
        x = where(abs(x) == math.inf, x, minimum(job.codec.largest, maximum(-job.codec.largest, x)))
    return rounded(x, job.codec, job.rounding, False)


@compiled
def _alias(job: RowJob, r: Block, golden: Block, nudge: Block, usable: Block) -> Block:
    nudged = r + nudge
    moved = (_round(job, nudged) - golden) - (nudged - r)
    return convert(where(usable & (abs(moved) < math.inf), moved, 0), f64)


@compiled
def _sum_row(job: RowJob, row: int) -> None:
    norm = level = along = offset = distance = squared = error_sum = rounding = rounding_along = full(
        0, f64, 1
    )
    limit_along = limit_squared = alias_0 = alias_1 = alias_2 = alias_3 = full(0, f64, 1)
    worst = non_finite = telling = full(0, f32, 1)
    relative_step = _PART_OF_A_STEP / (1 << job.codec.mantissa_bits)
    smallest_normal = power_of_two(full(job.codec.min_exponent, i32, 1))
    top = job.codec.largest
    for column in range(0, job.columns, LANES):
        place, count = row * job.columns + column, job.columns - column
        r, y = load_some(job.reference, place, count), load_some(job.output, place, count)
        limit = load_some(job.limits, place, count) if job.has_limits else full(0, f32, 1)
        golden = _round(job, r)
        free, special = ~(limit < math.inf), ~(abs(r) < math.inf)
        same = (y == golden) | ((y != y) & (golden != golden))
        # An infinite output stands for everything from the largest finite value on, as a clamped one does.
        overflowed = (abs(y) == math.inf) & (not job.saturates)
        broken = where(
            special, ~same & ~(free & ~(abs(y) < math.inf)), ~(abs(y) < math.inf) & ~overflowed & ~free
        )
        usable = (abs(r) <= top) & (abs(y) < math.inf) & (abs(golden) < math.inf) & ~free

        clamped = convert(minimum(top, maximum(-top, y)), f64) - convert(minimum(top, maximum(-top, r)), f64)
        last_place = (
            maximum(exponent_of(minimum(abs(y), top)), job.codec.min_exponent) - job.codec.mantissa_bits
        )
        reach = wide_power_of_two(last_place - (job.rounding != TOWARD_ZERO))
        wide_limit = convert(maximum(limit, _LEAST_LIMIT), f64)
        excess = abs(clamped) - where(overflowed, -reach, reach)
        ratio = where(same | special | free, 0, convert(maximum(excess, 0) / wide_limit, f32))
        broken |= overflowed & (ratio > 1)
        ratio = where(broken, math.inf, ratio)
        if job.has_ratios:
            store_some(job.ratios, place, ratio, count)
        worst = maximum(ratio, worst)
        non_finite += convert(broken, f32)
        telling += convert(~special & (golden != 0) & (abs(r) > 2 * limit + abs(golden - r)), f32)

        wide_r = convert(where(usable, r, 0), f64)
        wide_y = convert(where(usable, y, 0), f64)
        difference, error = wide_y - convert(where(usable, golden, 0), f64), wide_y - wide_r
        reach, wide_limit = where(usable & (wide_r != 0), reach, 0), where(usable, wide_limit, 0)
        norm, along = fma(wide_r, wide_r, norm), fma(difference, wide_r, along)
        level += wide_r
        offset, distance = offset + difference, distance + abs(difference)
        squared, error_sum = fma(error, error, squared), error_sum + error
        rounding = fma(reach, reach, rounding)
        rounding_along = fma(where(same, 0, reach + abs(error - difference)), abs(wide_r), rounding_along)
        limit_along, limit_squared = (
            fma(wide_limit, abs(wide_r), limit_along),
            fma(wide_limit, wide_limit, limit_squared),
        )
        if job.has_limits:
            alias_0 = fma(_alias(job, r, golden, r * _HAIR, usable), wide_r, alias_0)
            alias_1 = fma(_alias(job, r, golden, r * -_HAIR, usable), wide_r, alias_1)
            step = where(r < 0, minimum(r, -smallest_normal), maximum(r, smallest_normal)) * relative_step
            alias_2 = fma(_alias(job, r, golden, step, usable), wide_r, alias_2)
            alias_3 = fma(_alias(job, r, golden, -step, usable), wide_r, alias_3)

    sums = (
        total(norm),
        total(level),
        total(along),
        total(offset),
        total(distance),
        total(squared),
        total(error_sum),
        total(rounding),
        total(rounding_along),
        total(limit_along),
        total(limit_squared),
        f64(largest(worst)),
        f64(total(non_finite)),
        f64(total(telling)),
        total(alias_0),
        total(alias_1),
        total(alias_2),
        total(alias_3),
    )
    for index, value in enumerate(sums):
        job.sums[index * job.row_count + row] = value


def sum_rows(job: RowJob, start: int, stop: int) -> None:
    for row in range(start, stop):
        _sum_row(job, row)
