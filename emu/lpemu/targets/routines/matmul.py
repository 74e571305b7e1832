"""The loop over the tiles of a matrix product. It decodes operands as it goes and calls the unit."""

from lpemu.formats.lanes import decode_run, load_values
from lpemu.native.compiler import call_routine, compiled
from lpemu.native.cpu import LANES
from lpemu.native.simd import f32, load, load_some, pointer_to, store, store_some
from lpemu.targets.matmul import Matmul
from lpemu.targets.product import ROW_MULTIPLE, Product


@compiled
def _load_scales(
    job: Matmul, batch: int, row: int, rows: int, column: int, panels: int, k: int, depth: int
) -> None:
    block = job.unit.scale_block
    blocks, tile_blocks = (job.depth + block - 1) // block, job.tile_depth // block
    for index in range(depth // block):
        # Blocks past the end hold only zeros, so any finite scale does.
        source = k // block + index
        for line in range(job.tile_rows):
            inside = line < rows and source < blocks
            place = (batch * job.row_count + row + line) * blocks + source
            job.row_scales[line * tile_blocks + index] = job.a_scales[place] if inside else 1
        for panel in range(panels):
            first = column + panel * LANES
            count = job.column_count - first if source < blocks else 0
            scales = load_some(job.b_scales, (batch * blocks + source) * job.column_count + first, count)
            store(job.lane_scales, (panel * tile_blocks + index) * LANES, scales if count else scales + 1)


@compiled
def _multiply_tile(job: Matmul, batch: int, row: int, column: int) -> None:
    rows = min(job.tile_rows, job.row_count - row)
    padded_rows = (rows + ROW_MULTIPLE - 1) // ROW_MULTIPLE * ROW_MULTIPLE
    panels = (min(job.tile_columns, job.column_count - column) + LANES - 1) // LANES
    corner = (batch * job.row_count + row) * job.column_count + column
    # The padding keeps rows from sharing cache sets.
    row_stride, panel_stride = job.tile_depth + LANES, (job.tile_depth + 1) * LANES

    for line in range(padded_rows):
        for panel in range(panels):
            count = job.column_count - column - panel * LANES if line < rows and job.has_c else 0
            c = load_some(job.d, corner + line * job.column_count + panel * LANES, count)
            store(job.sums, (panel * padded_rows + line) * LANES, c)
    k = 0
    while k < job.depth:
        depth = min(job.tile_depth, job.padded_depth - k)
        for line in range(padded_rows):
            place = (batch * job.row_count + row + line) * job.depth + k
            count = job.depth - k if line < rows else 0
            decode_run(job.a, place, count, job.a_codec, pointer_to(job.rows, line * row_stride, f32), depth)
        for index in range(depth):
            place = (batch * job.depth + k + index) * job.column_count + column
            for panel in range(panels):
                count = job.column_count - column - panel * LANES if k + index < job.depth else 0
                values = load_values(job.b, place + panel * LANES, count, job.b_codec)
                store(job.lanes, panel * panel_stride + index * LANES, values)
        tile_blocks = 0
        if job.unit.scale_block:
            tile_blocks = job.tile_depth // job.unit.scale_block
            _load_scales(job, batch, row, rows, column, panels, k, depth)
        product = Product(
            unit=job.unit,
            row_count=padded_rows,
            depth=depth,
            rows=job.rows,
            row_stride=row_stride,
            k_stride=1,
            lanes=job.lanes,
            panel_stride=panel_stride,
            row_scales=job.row_scales,
            scale_row_stride=tile_blocks,
            scale_block_stride=1,
            lane_scales=job.lane_scales,
            scale_panel_stride=tile_blocks * LANES,
            lanes_are_a=False,
            sums=job.sums,
            scratch=job.scratch,
        )
        call_routine(job.unit.address, product, 0, panels)
        k += depth
    for line in range(rows):
        for panel in range(panels):
            sums = load(job.sums, (panel * padded_rows + line) * LANES)
            place = corner + line * job.column_count + panel * LANES
            store_some(job.d, place, sums, job.column_count - column - panel * LANES)


def multiply_tiles(job: Matmul, start: int, stop: int) -> None:
    down = (job.row_count + job.tile_rows - 1) // job.tile_rows
    across = (job.column_count + job.tile_columns - 1) // job.tile_columns
    for tile in range(start, stop):
        _multiply_tile(
            job,
            tile // (down * across),
            tile // across % down * job.tile_rows,
            tile % across * job.tile_columns,
        )
