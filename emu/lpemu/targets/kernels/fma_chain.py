"""The kernel of FmaChain."""

from lpemu.native.compiler import compiled
from lpemu.native.cpu import LANES
from lpemu.native.simd import HAS_AVX512, Block, Pointer, f32, fma, load, pointer_to, spread
from lpemu.targets.kernels.panel import panel_loop
from lpemu.targets.product import BoundUnit, Product

# Eight registers of sums keep two FMA pipes of latency four busy.
_ROWS = 8 if HAS_AVX512 else 4


@compiled
def _chain(
    unit: BoundUnit, operands: tuple[Product, Pointer], row: int, first: int, end: int, c: Block
) -> Block:
    product, lanes = operands
    place = row * product.row_stride + first * product.k_stride
    for k in range(first, end):
        c = fma(spread(product.rows, place, product.row_stride, _ROWS), load(lanes, k * LANES), c)
        place += product.k_stride
    return c


_multiply_panel = panel_loop(_chain, _ROWS)


def multiply(product: Product, start: int, stop: int) -> None:
    for panel in range(start, stop):
        _multiply_panel(
            product, panel, (product, pointer_to(product.lanes, panel * product.panel_stride, f32))
        )
