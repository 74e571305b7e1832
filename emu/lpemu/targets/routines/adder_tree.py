"""The routine of AdderTree."""

from lpemu.formats.lanes import SMALLEST_NORMAL, flushed
from lpemu.native.compiler import compiled
from lpemu.native.simd import Block, convert, f32, where
from lpemu.targets.product import BoundUnit
from lpemu.targets.routines.operands import (
    Operands,
    on_wide_operands,
    product_of,
)
from lpemu.targets.routines.panel import panel_loop

_ROWS = 4
_product = product_of(_ROWS)


@compiled
def _pair(operands: Operands, row: int, k: int) -> Block:
    return flushed(
        flushed(convert(_product(operands, row, k), f32))
        + flushed(convert(_product(operands, row, k + 1), f32))
    )


@compiled
def _chain(unit: BoundUnit, operands: Operands, row: int, first: int, end: int, c: Block) -> Block:
    c = where((abs(c) < SMALLEST_NORMAL) & (c != 0), 0, c)
    while first < end:
        products = _pair(operands, row, first)
        if unit.step == 4:
            products = flushed(products + _pair(operands, row, first + 2))
        c = flushed(c + products)
        first += unit.step
    return c


multiply = on_wide_operands(panel_loop(_chain, _ROWS))
