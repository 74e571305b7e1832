"""Takes a matrix instruction's operands out of the registers, and hands them to the target's unit."""

from lpemu.amdgpu.state import MatrixOperand, MatrixStep
from lpemu.formats.lanes import decoded
from lpemu.native.compiler import call_routine, compiled
from lpemu.native.cpu import LANES
from lpemu.native.simd import Block, Pointer, f32, i32, load, pointer_to, store, view
from lpemu.targets.product import Product


@compiled
def _values(step: MatrixStep, operand: MatrixOperand, codes: Block) -> Block:
    if step.integers:
        return view((view(codes, i32) << 24) >> 24 if operand.signed else view(codes, i32), f32)
    if operand.bits == 32:
        return view(codes & -(1 << (23 - operand.codec.mantissa_bits)), f32)
    return decoded(view(codes, i32), operand.codec)


@compiled
def _unpack(
    step: MatrixStep, operand: MatrixOperand, values: Pointer, k_stride: int, panel_stride: int
) -> None:
    """The lanes i, i + size, … share line i. Each packs its slots from the low bits of its first register up."""
    slots, bits = step.depth * step.size // step.lanes, operand.bits
    mask = (1 << bits) - 1
    for first in range(0, step.lanes, LANES):
        sharer, line = divmod(first, step.size)
        target = pointer_to(values, line // LANES * panel_stride, f32)
        for slot in range(slots):
            place, shift = (slot * bits >> 5) * step.lanes + first, slot * bits & 31
            codes = load(operand.registers, place) >> shift
            if shift + bits > 32:
                codes |= load(operand.registers, place + step.lanes) << (32 - shift)
            store(
                target, operand.places[sharer * slots + slot] * k_stride, _values(step, operand, codes & mask)
            )


@compiled
def _add_integer_products(step: MatrixStep) -> None:
    rows, columns, sums = (
        pointer_to(step.rows, 0, i32),
        pointer_to(step.columns, 0, i32),
        pointer_to(step.sums, 0, i32),
    )
    for panel in range(step.size // LANES):
        for row in range(step.size):
            total = load(sums, (panel * step.size + row) * LANES)
            for k in range(step.depth):
                total += load(columns, (panel * step.depth + k) * LANES) * rows[k * step.size + row]
            store(sums, (panel * step.size + row) * LANES, total)


def multiply(step: MatrixStep, start: int, stop: int) -> None:
    runs = step.size * step.size // LANES
    _unpack(step, step.a, step.rows, step.size, LANES)
    _unpack(step, step.b, step.columns, LANES, step.padded_depth * LANES)
    for run in range(runs):
        store(step.sums, step.sum_places[run], load(step.c, run * LANES))
    if step.integers:
        _add_integer_products(step)
    else:
        product = Product(
            unit=step.unit,
            row_count=step.size,
            depth=step.padded_depth,
            rows=step.rows,
            row_stride=1,
            k_stride=step.size,
            lanes=step.columns,
            panel_stride=step.padded_depth * LANES,
            row_scales=step.a.scales,
            scale_row_stride=1,
            scale_block_stride=step.size,
            lane_scales=step.b.scales,
            scale_panel_stride=step.depth // max(step.unit.scale_block, 1) * LANES,
            lanes_are_a=False,
            sums=step.sums,
            scratch=step.scratch,
        )
        call_routine(step.unit.address, product, 0, step.size // LANES)
    for run in range(runs):
        store(step.d, run * LANES, load(step.sums, step.sum_places[run]))
