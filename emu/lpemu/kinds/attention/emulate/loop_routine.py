"""The attention routine: for each chunk of rows, the walk over its tiles of keys."""

import math

from lpemu.formats.lanes import power_of_two
from lpemu.kinds.attention.emulate.job import (
    DIVISION,
    FOLDED,
    ROWS_AT_ONCE,
    AttentionJob,
    Chunk,
    Tile,
    TileView,
)
from lpemu.kinds.attention.emulate.load_routine import load_keys, load_queries, load_values, per_lane
from lpemu.kinds.attention.emulate.softmax_routine import joined_sum, settle, softmax_step
from lpemu.kinds.attention.emulate.walk import Run
from lpemu.native.compiler import call_routine, compiled, record_reader
from lpemu.native.cpu import LANES
from lpemu.native.simd import (
    Pointer,
    convert,
    f32,
    f64,
    fma,
    full,
    i32,
    i64,
    load,
    pointer_to,
    store,
    where,
)
from lpemu.targets.product import Product
from lpemu.targets.routines.elementary import LOG2_E, log

_read_chunk, _read_run = record_reader(Chunk), record_reader(Run)
_CHUNK_WORDS, _RUN_WORDS = len(Chunk._fields), len(Run._fields)


@compiled
def _clear(memory: Pointer, vectors: int) -> None:
    for index in range(vectors):
        store(memory, index * LANES, full(0, f32, 1))


@compiled
def _first_product(job: AttentionJob, panels: int) -> None:
    work, blocks = job.work, job.qk_depth // max(job.qk_unit.scale_block, 1)
    _clear(work.scores, panels * job.softmax.key_tile)
    product = Product(
        unit=job.qk_unit,
        row_count=job.softmax.key_tile,
        depth=job.qk_depth,
        rows=work.keys,
        row_stride=job.qk_depth,
        k_stride=1,
        lanes=work.queries,
        panel_stride=job.qk_depth * LANES,
        row_scales=work.key_scales,
        scale_row_stride=job.k.scale_columns,
        scale_block_stride=1,
        lane_scales=work.query_scales,
        scale_panel_stride=blocks * LANES,
        lanes_are_a=True,
        sums=work.scores,
        scratch=work.unit_scratch,
    )
    call_routine(job.qk_unit.address, product, 0, panels)


@compiled
def _second_product(job: AttentionJob, panels: int) -> None:
    work, softmax = job.work, job.softmax
    for panel in range(panels):
        rescale = load(work.rescales, panel * LANES)
        for column in range(panel * job.v_rows, (panel + 1) * job.v_rows):
            old = settle(softmax, load(work.accumulator, column * LANES))
            store(work.accumulator, column * LANES, settle(softmax, old * rescale))
    sums, value_scales = work.accumulator, work.value_scales
    if job.values.per_tile:
        # The tile's descale is the first of V's scales. The unit gets those after it, which stay 1.
        sums, value_scales = work.tile_accumulator, pointer_to(work.value_scales, job.v_rows, f32)
        _clear(sums, panels * job.v_rows)
    product = Product(
        unit=job.pv_unit,
        row_count=job.v_rows,
        depth=job.pv_depth,
        rows=work.values,
        row_stride=1,
        k_stride=job.v_rows,
        lanes=work.rounded_p,
        panel_stride=job.pv_depth * LANES,
        row_scales=value_scales,
        scale_row_stride=int(job.v.scale_columns > 1),
        scale_block_stride=job.v_rows,
        lane_scales=work.p_scales,
        scale_panel_stride=job.pv_depth,
        lanes_are_a=True,
        sums=sums,
        scratch=work.unit_scratch,
    )
    call_routine(job.pv_unit.address, product, 0, panels)
    if job.values.per_tile:
        descale = work.value_scales[0]
        for place in range(0, panels * job.v_rows * LANES, LANES):
            old, new = load(work.accumulator, place), settle(softmax, load(work.tile_accumulator, place))
            total = (
                fma(new, descale, old) if job.values.fuse_descale else old + settle(softmax, new * descale)
            )
            store(work.accumulator, place, settle(softmax, total))


@compiled
def _start(job: AttentionJob, panels: int) -> None:
    work = job.work
    _clear(work.accumulator, panels * job.v_rows)
    _clear(work.partial_sums, panels * job.softmax.sum_lanes)
    for panel in range(panels):
        store(work.maxima, panel * LANES, per_lane(job.rows.first_max, work.lane_rows, panel))
        first_sum = per_lane(job.rows.first_sum, work.lane_rows, panel)
        store(work.partial_sums, panel * job.softmax.sum_lanes * LANES, first_sum)


@compiled
def _finish(job: AttentionJob, panel: int, visited: bool) -> None:
    """Normalise a panel's accumulator in place, leaving LSE in `maxima`, m in `shifts` and l in `rescales`."""
    work, softmax = job.work, job.softmax
    partial = pointer_to(work.partial_sums, panel * softmax.sum_lanes * LANES, f32)
    total = joined_sum(softmax, partial) if softmax.running_sums else load(partial, 0)
    empty = (total == 0) & (softmax.guards_empty_rows or not visited)
    reciprocal = where(empty, 0, settle(softmax, 1 / total))
    factor = per_lane(job.rows.final_factor, work.lane_rows, panel)
    for place in range(panel * job.v_rows * LANES, (panel + 1) * job.v_rows * LANES, LANES):
        out = settle(softmax, load(work.accumulator, place))
        if softmax.finish == FOLDED:
            out = out * settle(softmax, reciprocal * factor)
        else:
            out = where(empty, out * 0, out / total) if softmax.finish == DIVISION else out * reciprocal
            out = settle(softmax, out) * factor
        store(work.accumulator, place, where(out != out, math.nan, settle(softmax, out)))

    peak = settle(
        softmax, load(work.maxima, panel * LANES) * per_lane(job.rows.multiplier, work.lane_rows, panel)
    )
    without_offset = settle(softmax, total * power_of_two(full(-softmax.p_offset, i32, 1)))
    store(work.shifts, panel * LANES, load(work.maxima, panel * LANES))
    store(work.rescales, panel * LANES, without_offset)
    # CK's constant is a double, so this division and addition are too.
    lse = settle(softmax, convert(convert(peak, f64) / LOG2_E + convert(log(without_offset), f64), f32))
    lse = where(visited, lse, per_lane(job.rows.empty_lse, work.lane_rows, panel))
    store(work.maxima, panel * LANES, where(lse != lse, math.nan, lse))


@compiled
def _store_rows(job: AttentionJob, lane_count: int) -> None:
    work, q = job.work, job.q
    for lane in range(lane_count):
        row = work.lane_rows[lane]
        job.lse[row] = work.maxima[lane]
        job.maxima_and_sums[2 * row] = work.shifts[lane]
        job.maxima_and_sums[2 * row + 1] = work.rescales[lane]
        batch, head, query = row // (q.heads * q.length), row // q.length % q.heads, row % q.length
        place = (
            batch * q.heads * q.length * job.v.dim
            + head * job.out_head_stride
            + query * job.out_length_stride
        )
        source = lane // LANES * job.v_rows * LANES + lane % LANES
        for column in range(job.v.dim):
            job.out[place + column] = work.accumulator[source + column * LANES]


@compiled
def _attend(job: AttentionJob, chunk: Chunk, kv_head: int, first_head: int, lane_count: int) -> None:
    panels = (lane_count + LANES - 1) // LANES
    load_queries(job, chunk, first_head, lane_count, panels)
    _start(job, panels)
    tile_count = 0
    for index in range(chunk.first_run, chunk.end_run):
        tile_count += _read_run(pointer_to(job.runs, index * _RUN_WORDS, i64)).tiles
    number = 0
    for index in range(chunk.first_run, chunk.end_run):
        run = _read_run(pointer_to(job.runs, index * _RUN_WORDS, i64))
        for step in range(run.tiles):
            tile = Tile(
                panels=panels,
                lane_count=lane_count,
                kv_row=chunk.batch * job.k.heads + kv_head,
                key_start=chunk.key_start,
                key_count=chunk.key_count,
                first_kv_block=chunk.first_kv_block,
                start=run.start + step * run.step,
                first_key=run.first_key,
                end_key=run.end_key,
                k_offset=run.k_offset,
                descale_offset=run.descale_offset,
            )
            load_keys(job, tile)
            _first_product(job, panels)
            for panel in range(panels):
                softmax_step(job, tile, panel)
            load_values(job, tile)
            if job.observer:
                shown = TileView(
                    job.observer_arguments, tile, job.softmax, job.pv_depth, job.v_rows, job.work
                )
                call_routine(job.observer, shown, number, tile_count)
            else:
                _second_product(job, panels)
            number += 1
    if not job.observer:
        for panel in range(panels):
            _finish(job, panel, tile_count > 0)
        _store_rows(job, lane_count)


def attend(job: AttentionJob, start: int, stop: int) -> None:
    group = job.q.heads // job.k.heads
    for item in range(start, stop):
        chunk = _read_chunk(pointer_to(job.chunks, item % job.chunk_count * _CHUNK_WORDS, i64))
        kv_head, head = item // job.chunk_count, 0
        # Short chunks take several heads of the group at once, so that decoding fills the lanes.
        while head < group:
            heads = min(ROWS_AT_ONCE // chunk.query_count, group - head)
            _attend(job, chunk, kv_head, kv_head * group + head, heads * chunk.query_count)
            head += heads
