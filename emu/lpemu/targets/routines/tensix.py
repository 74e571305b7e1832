"""The routine of TensixPhases: MVMUL, which sums two groups of eight partial products into Dst.

Each partial product is rounded to its group's grid, ties away from zero. One float64 FMA does that: the
sum starts from an anchor whose last place is the grid, and SrcA's parts are enlarged by a hair, which
breaks every tie outward and moves nothing else across one.
"""

from typing import NamedTuple

from lpemu.formats.lanes import wide_power_of_two
from lpemu.native.compiler import compiled
from lpemu.native.cpu import LANES
from lpemu.native.simd import (
    HAS_AVX512,
    Block,
    Pointer,
    convert,
    f32,
    f64,
    fma,
    full,
    gather,
    i32,
    i64,
    lane_numbers,
    load,
    load_rows,
    maximum,
    pointer_to,
    spread,
    store,
    view,
    where,
)
from lpemu.targets.product import Product, TensixMode
from lpemu.targets.routines.tensix_lanes import (
    HAIR,
    TERM_SHIFT,
    aligned,
    aligned_dst,
    as_dst,
    field_of,
    normalised,
    phase_drop,
    signed,
    significand_of,
    src_a_part,
    src_b_part,
)

_ROWS = 4 if HAS_AVX512 else 1
_K_TILE, _INSTRUCTION, _GROUP = 32, 16, 8
# This many rows are split at a time, which any product's scratch has room for.
_BAND = 64
# Any product with a zero lies below every real exponent.
_ZERO_FIELD = -1000


class Parts(NamedTuple):
    """`size` high parts and then as many low ones, as float64, and the operands' exponent fields."""

    values: Pointer
    fields: Pointer
    size: int


@compiled
def _parts_at(scratch: Pointer, count: int) -> Parts:
    return Parts(scratch, pointer_to(scratch, 2 * count, i32), count)


@compiled
def _split(x: Block, is_src_a: bool, parts: Parts, place: int) -> None:
    bits = view(x, i32)
    significand, field = significand_of(bits), field_of(bits)
    for low in range(2):
        if is_src_a:
            part, last_place = src_a_part(significand, low), field - (131 + 5 * low)
        else:
            part, last_place = src_b_part(significand, low), field - (133 + 7 * low)
        value = convert(signed(part, bits), f64) * wide_power_of_two(last_place)
        store(parts.values, low * parts.size + place, value * (1 + HAIR if is_src_a else 1.0))
    store(parts.fields, place, where(field == 0, _ZERO_FIELD, field))


@compiled
def _group_exponent(rows: Parts, lanes: Parts, row_place: int, depth: int, first: int) -> Block:
    """The largest exponent among a group's products in phase 0."""
    top = full(0, i32, _ROWS)
    for k in range(first, first + _GROUP):
        top = maximum(top, spread(rows.fields, row_place + k, depth, _ROWS) + load(lanes.fields, k * LANES))
    return top - 127


@compiled
def _group_term(rows: Pointer, lanes: Pointer, depth: int, first: int, exponent: Block) -> Block:
    anchor = view((convert(exponent + (1023 + 52 - 137), i64) << 52) | (1 << 51), f64)
    for k in range(first, first + _GROUP):
        anchor = fma(spread(rows, k, depth, _ROWS), load(lanes, k * LANES), anchor)
    return where(exponent == 0, 0, convert(view(anchor, i64), i32) << TERM_SHIFT)


@compiled
def _multiply_rows(
    product: Product, rows: Parts, lanes: Parts, row: int, exponents: Pointer, dst: Block
) -> Block:
    mode: TensixMode = product.unit.tensix
    depth, block = product.depth, _ROWS * LANES
    for tile in range(0, depth, _K_TILE):
        for group in range(_K_TILE // _GROUP):
            store(
                exponents,
                group * block,
                _group_exponent(rows, lanes, row * depth, depth, tile + group * _GROUP),
            )
        for phase in range(mode.phases):
            row_low, lane_low = (phase & 1, phase >> 1) if product.lanes_are_a else (phase >> 1, phase & 1)
            row_parts = pointer_to(rows.values, row_low * rows.size + row * depth, f64)
            lane_parts = pointer_to(lanes.values, lane_low * lanes.size, f64)
            for half in range(_K_TILE // _INSTRUCTION):
                k, drop = tile + half * _INSTRUCTION, phase_drop(phase)
                first = maximum(load_rows(exponents, 2 * half * block, LANES, _ROWS) - drop, 0)
                second = maximum(load_rows(exponents, (2 * half + 1) * block, LANES, _ROWS) - drop, 0)
                top = maximum(maximum(first, second), field_of(dst))
                total = aligned_dst(mode, dst, top)
                total += aligned(mode, _group_term(row_parts, lane_parts, depth, k, first), top - first)
                total += aligned(
                    mode, _group_term(row_parts, lane_parts, depth, k + _GROUP, second), top - second
                )
                dst = normalised(mode, total, top)
    return dst


def multiply(product: Product, start: int, stop: int) -> None:
    """The left matrix, which other units call A, goes to SrcB."""
    depth = product.depth
    lanes = _parts_at(product.scratch, LANES * depth)
    exponents = pointer_to(lanes.fields, lanes.size, i32)
    rows = _parts_at(
        pointer_to(exponents, _K_TILE // _GROUP * _ROWS * LANES, f64), min(_BAND, product.row_count) * depth
    )
    for band in range(0, product.row_count, _BAND):
        height = min(_BAND, product.row_count - band)
        for row in range(height):
            for k in range(0, depth, LANES):
                x = gather(
                    product.rows, (band + row) * product.row_stride, (lane_numbers() + k) * product.k_stride
                )
                _split(x, product.lanes_are_a, rows, row * depth + k)
        for panel in range(start, stop):
            for k in range(depth):
                x = load(product.lanes, panel * product.panel_stride + k * LANES)
                _split(x, not product.lanes_are_a, lanes, k * LANES)
            for row in range(0, height, _ROWS):
                place = (panel * product.row_count + band + row) * LANES
                dst = as_dst(product.unit.tensix, view(load_rows(product.sums, place, LANES, _ROWS), i32))
                store(
                    product.sums, place, view(_multiply_rows(product, rows, lanes, row, exponents, dst), f32)
                )
