"""The observer that copies one row's tiles out of the routine."""

from lpemu.kinds.attention.emulate.job import TileView
from lpemu.kinds.attention.emulate.softmax_routine import joined_sum
from lpemu.kinds.attention.emulate.trace import TraceJob
from lpemu.native.compiler import record_reader
from lpemu.native.cpu import LANES
from lpemu.native.simd import load, store

_read_job = record_reader(TraceJob)


def observe(view: TileView, number: int, count: int) -> None:
    job, work, softmax = _read_job(view.arguments), view.work, view.softmax
    for lane in range(view.tile.lane_count):
        if work.lane_rows[lane] != job.row:
            continue
        panel, within, keys = lane // LANES, lane % LANES, softmax.key_tile
        job.starts[number] = view.tile.start
        for key in range(keys):
            job.scores[number * keys + key] = work.scores[(panel * keys + key) * LANES + within]
            job.p[number * keys + key] = work.p[(panel * keys + key) * LANES + within]
            job.rounded_p[number * keys + key] = work.rounded_p[
                (panel * view.pv_depth + key) * LANES + within
            ]
        for group in range(keys // softmax.p_group if softmax.p_group else 0):
            job.p_scales[number * keys + group] = work.p_scales[
                panel * view.pv_depth + group * LANES + within
            ]
        for index in range(softmax.sum_lanes):
            store(
                work.tile_sums,
                index * LANES,
                load(work.partial_sums, (panel * softmax.sum_lanes + index) * LANES),
            )
        store(work.tile_sums, 0, joined_sum(softmax, work.tile_sums))
        job.running[3 * number] = work.maxima[lane]
        job.running[3 * number + 1] = work.rescales[lane]
        job.running[3 * number + 2] = work.tile_sums[within]
