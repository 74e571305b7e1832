"""What all matrix units share: the loop over a panel's rows, partial sums, and finishing a step."""

import math
from collections.abc import Callable
from typing import Any

from lpemu.formats.codec import NEAREST_EVEN
from lpemu.formats.lanes import to_whole, wide_power_of_two, wide_rounded
from lpemu.native.compiler import compiled
from lpemu.native.cpu import LANES
from lpemu.native.simd import (
    Block,
    any_lane,
    convert,
    f32,
    f64,
    full,
    i32,
    load,
    load_rows,
    spread,
    store,
    view,
    where,
)
from lpemu.targets.product import SCALE_A_THEN_B, SCALE_PRODUCTS, BoundUnit, Product

_QUIET_BIT = 1 << 22
_FP16_MANTISSA_BITS = 10


def panel_loop(chain: Callable[..., Block], rows: int) -> Callable[[Product, int, Any], None]:
    """The loop over a panel, for `chain(unit, operands, row, first_k, end_k, c)`, which sums `rows` rows."""

    @compiled
    def add_partial(product: Product, panel: int, row: int, block: int, partial: Block, c: Block) -> Block:
        unit = product.unit
        if unit.scale_block and unit.scaling != SCALE_PRODUCTS:
            place = row * product.scale_row_stride + block * product.scale_block_stride
            row_scale = spread(product.row_scales, place, product.scale_row_stride, rows)
            lane_scale = load(product.lane_scales, panel * product.scale_panel_stride + block * LANES)
            if unit.scaling != SCALE_A_THEN_B:
                partial = convert(
                    convert(partial, f64) * convert(row_scale, f64) * convert(lane_scale, f64), f32
                )
            elif product.lanes_are_a:
                partial = partial * lane_scale * row_scale
            else:
                partial = partial * row_scale * lane_scale
        if unit.result_min_exponent == -126:
            return c + partial
        exact = convert(c, f64) + convert(partial, f64)
        return narrowed(
            unit, wide_rounded(exact, _FP16_MANTISSA_BITS, unit.result_min_exponent, NEAREST_EVEN)
        )

    @compiled
    def multiply_panel(product: Product, panel: int, operands: Any) -> None:
        unit = product.unit
        span = unit.partial_k if unit.partial_k else product.depth
        for row in range(0, product.row_count, rows):
            place = (panel * product.row_count + row) * LANES
            k = block = 0
            while k < product.depth:
                start = full(0, f32, rows) if unit.partial_k else load_rows(product.sums, place, LANES, rows)
                result = chain(unit, operands, row, k, k + span, start)
                if unit.partial_k:
                    result = add_partial(
                        product, panel, row, block, result, load_rows(product.sums, place, LANES, rows)
                    )
                store(product.sums, place, result)
                k += span
                block += k >= (block + 1) * unit.scale_block
            if unit.partial_k or not unit.operand_nan:
                # The host's own NaN bits differ between CPUs.
                store(
                    product.sums, place, with_nan_bits(load_rows(product.sums, place, LANES, rows), unit.nan)
                )

    return multiply_panel


@compiled
def with_nan_bits(x: Block, bits: int) -> Block:
    return view(where(x != x, bits, view(x, i32)), f32)


@compiled
def cut_to(x: Block, exponent: Block, cut: int) -> Block:
    """Cut float64 values to multiples of 2^exponent."""
    return to_whole(x * wide_power_of_two(-exponent), cut) * wide_power_of_two(exponent)


@compiled
def narrowed(unit: BoundUnit, rounded: Block) -> Block:
    """A rounded float64 as the accumulator holds it. Overflow gives an infinity in every rounding mode."""
    result = convert(rounded, f32)
    return where(abs(result) > unit.largest_result, result * math.inf, result)


@compiled
def flushed_sum(unit: BoundUnit, x: Block) -> Block:
    smallest_normal = view(full((unit.result_min_exponent + 127) << 23, i32, 1), f32)
    return where(abs(x) < smallest_normal, x * 0, x)


@compiled
def finish_step(unit: BoundUnit, total: Block) -> Block:
    """Round a step's float64 total. A total of exactly zero is +0."""
    if unit.rounding == NEAREST_EVEN and unit.result_bits == 23:
        result = convert(total + 0, f32)
    else:
        result = narrowed(
            unit, wide_rounded(total + 0, unit.result_bits, unit.result_min_exponent, unit.rounding)
        )
    if unit.flush_sums:
        result = flushed_sum(unit, result)
    return result if unit.negative_zero else result + 0


@compiled
def with_rdna_nans(unit: BoundUnit, result: Block, nan_operand: Block, products: Block, c: Block) -> Block:
    """Give each NaN result the bits of its first cause: an operand, the products, c, or their sum."""
    if not any_lane(result != result):
        return result
    bits = view(with_nan_bits(result, unit.nan), i32)
    bits = where((c != c) & (products == products), view(c, i32) | _QUIET_BIT, bits)
    return view(where(nan_operand, unit.operand_nan, bits), f32)
