"""The observer that derives attention's limits. docs/checking.md has the derivation.

Each row works in units of its own norm, and V in units of its largest value, so that squares stay in range.
"""

import math

from lpemu.formats.codec import NEAREST_EVEN, TOWARD_ZERO
from lpemu.formats.lanes import exponent_of, power_of_two, rounded
from lpemu.native.compiler import call_kernel, compiled, record_reader
from lpemu.native.cpu import LANES
from lpemu.native.simd import (
    Block,
    Pointer,
    convert,
    f32,
    f64,
    fma,
    full,
    i32,
    largest,
    load,
    load_some,
    maximum,
    minimum,
    sqrt,
    store,
    total,
    where,
)
from lpemu.pipelines.attention.job import TileView
from lpemu.pipelines.attention.load_kernel import per_lane
from lpemu.targets.kernels.elementary import wide_exp2
from lpemu.targets.product import Product
from lpemu.verdict.attention.job import (
    AMPLITUDE,
    AMPLITUDE_SQUARED,
    COHERENT_GAIN,
    FLOOR_BIAS,
    FLOOR_BY_SIGN,
    FLOOR_GAIN,
    FREE_BOUND,
    FULL_RANGE_GAIN,
    GAIN_BOUND,
    GAIN_VARIANCE,
    LIVE_KEYS,
    NOISE,
    ODD_SCALE_GAIN,
    OWN_GAIN,
    ROW_SUMS,
    SCORE_ERROR,
    SCORE_GAIN,
    SHRINK,
    UNSCALED_GAIN,
    LimitJob,
)

_read_job = record_reader(LimitJob)
# A logit is rounded a few times at its own size, and exp2 is off by a last place or two.
_ROUNDING_ERROR = 2.0**-22
_ODD_SCALE = 0.685
_TINY = 2.0**-126
# The weights that the limits rest on are themselves computed in float32.
_HEADROOM = 1.01
# Errors beyond a factor of e leave nothing to test.
_LARGEST_ERROR = 1.0


@compiled
def _exp2(x: Block) -> Block:
    return convert(wide_exp2(convert(minimum(x, 120), f64)), f32)


@compiled
def _add(job: LimitJob, panel: int, index: int, amount: Block) -> None:
    place = (panel * ROW_SUMS + index) * LANES
    store(job.lane_sums, place, load(job.lane_sums, place) + amount)


@compiled
def _sum(job: LimitJob, panel: int, index: int) -> Block:
    return load(job.lane_sums, (panel * ROW_SUMS + index) * LANES)


@compiled
def _multiply(
    job: LimitJob, panels: int, shape: tuple[int, int, int, int], rows: Pointer, lanes: Pointer, sums: Pointer
) -> None:
    count, depth, row_stride, k_stride = shape
    # The plain float32 unit reads neither scales nor scratch.
    unread = job.values
    product = Product(
        job.unit,
        count,
        depth,
        rows,
        row_stride,
        k_stride,
        lanes,
        depth * LANES,
        unread,
        0,
        0,
        unread,
        0,
        False,
        sums,
        unread,
    )
    call_kernel(job.unit.address, product, 0, panels)


@compiled
def _begin(job: LimitJob, view: TileView) -> None:
    work, zero = view.work, full(0, f32, 1)
    for panel in range(view.tile.panels):
        for place in range(panel * view.v_rows * LANES, (panel + 1) * view.v_rows * LANES, LANES):
            store(job.directions, place, zero)
            store(job.bounds, place, zero)
            store(job.variances, place, zero)
            store(job.floors, place, zero)
            store(job.shared, place, zero)
        for index in range(ROW_SUMS):
            store(job.lane_sums, (panel * ROW_SUMS + index) * LANES, zero)
        size, scale = zero, zero + (job.mx_blocks == 0)
        for index in range(job.dim):
            query = load(work.queries, (panel * job.qk_depth + index) * LANES)
            size = maximum(abs(query) * job.channels[view.tile.kv_row * job.dim + index], size)
        for block in range(job.mx_blocks):
            scale = maximum(
                load(work.query_scales, (panel * (job.qk_depth // job.mx_block) + block) * LANES), scale
            )
        store(job.lane_errors, panel * LANES, size * scale * per_lane(job.score_error, work.lane_rows, panel))
    for lane in range(view.tile.lane_count):
        row, place = work.lane_rows[lane], lane // LANES * view.v_rows * LANES + lane % LANES
        to_unit = f32(1) / job.norms[row]
        for column in range(job.v_dim):
            value = job.reference[row * job.v_dim + column] * to_unit
            job.directions[place + column * LANES] = value if abs(value) < math.inf else 0


@compiled
def _load_tile(job: LimitJob, view: TileView) -> float:
    """The size of each key; V in its own units, with its rows' and columns' sizes and sums. Returns V's RMS."""
    work, tile = view.work, view.tile
    for key in range(view.softmax.key_tile):
        size, scale = full(0, f32, 1), f32(job.mx_blocks == 0)
        for index in range(0, job.dim, LANES):
            # Lanes past the end give 0/0, which the maximum skips.
            channels = load_some(job.channels, tile.kv_row * job.dim + index, job.dim - index)
            size = maximum(abs(load(work.keys, key * job.qk_depth + index)) / channels, size)
        for block in range(job.mx_blocks):
            scale = max(scale, work.key_scales[key * job.mx_blocks + block])
        job.key_sizes[key] = largest(size) * scale * (work.key_descales[key] if job.scales_scores else f32(1))
    for column in range(0, view.v_rows, LANES):
        store(job.column_sizes, column, full(0, f32, 1))
        store(job.column_sums, column, full(0, f32, 1))
    energy = full(0, f32, 1)
    for key in range(view.softmax.key_tile):
        factor = job.v_factors[
            tile.kv_row * job.key_extent + tile.key_start + min(tile.start + key, tile.key_count - 1)
        ]
        size = full(0, f32, 1)
        for column in range(0, view.v_rows, LANES):
            value = load(work.values, key * view.v_rows + column) * factor
            if job.mx_blocks:
                value *= load(work.value_scales, key // job.mx_block * view.v_rows + column)
            store(job.values, key * view.v_rows + column, value)
            store(job.squares, key * view.v_rows + column, value * value)
            store(job.column_sizes, column, maximum(abs(value), load(job.column_sizes, column)))
            store(job.column_sums, column, load(job.column_sums, column) + value)
            energy, size = fma(value, value, energy), maximum(abs(value), size)
        job.value_sizes[key] = largest(size)
    return math.sqrt(
        total(energy) / (job.v_dim * max(min(view.softmax.key_tile, tile.key_count - tile.start), 1))
    )


@compiled
def _rerounding(
    job: LimitJob, view: TileView, panel: int, key: int, p: Block, error: Block
) -> tuple[Block, Block, Block]:
    """p's rounding error; how far that can change if p is off by the relative `error`; and its largest size."""
    softmax, model = view.softmax, job.model
    scale = full(1 / softmax.p_factor, f32, 1)
    if softmax.p_group:
        scale = load(view.work.p_scales, panel * view.pv_depth + key // softmax.p_group * LANES)
    code, scaled = load(view.work.rounded_p, (panel * view.pv_depth + key) * LANES), p / scale
    if model.every_code_may_flip:
        error += 1 / (1 << model.p_codec.mantissa_bits)
    raised = fma(scaled, error, scaled)
    if not softmax.lazy:
        # No p exceeds that of the row's maximum.
        raised = minimum(maximum(power_of_two(full(softmax.p_offset, i32, 1)) / scale, scaled), raised)
    above = rounded(raised, model.p_codec, softmax.p_rounding, softmax.p_saturates)
    below = rounded(fma(scaled, -error, scaled), model.p_codec, softmax.p_rounding, softmax.p_saturates)
    flip = maximum(above - code, code - below)
    # A group's scale may itself lie at a tie, which changes the step of its smallest codes.
    if softmax.p_group:
        flip += minimum(scaled, model.p_least)
    reach = 1.0 if softmax.p_rounding == TOWARD_ZERO else 0.5
    any_rounding = maximum(
        raised * (reach / (1 << model.p_codec.mantissa_bits)), minimum(raised, 2 * reach * model.p_least)
    )
    change = minimum(fma(scaled, error, flip), fma(abs(code - scaled), 1 + error, any_rounding))
    return (code - scaled) * scale, change * scale, any_rounding * scale


@compiled
def _rounding_error(job: LimitJob, relative: Block, scale: float) -> Block:
    return rounded(relative * scale, job.model.p_codec, NEAREST_EVEN, True) * (1 / scale) - relative


@compiled
def _weigh(job: LimitJob, view: TileView, panel: int, v_rms: float) -> None:
    """Leaves each key's amplitude in `pulls`, and its square beside it."""
    work, model, keys = view.work, job.model, view.softmax.key_tile
    shift, log2_lse = load(work.shifts, panel * LANES), per_lane(job.log2_lse, work.lane_rows, panel)
    to_weight = where(log2_lse > -math.inf, _exp2(shift - log2_lse), 0)
    top_weight = _exp2(per_lane(job.log2_peak, work.lane_rows, panel) - log2_lse)
    to_relative = 1 / top_weight
    to_units = job.v_norms[view.tile.kv_row] / per_lane(job.norms, work.lane_rows, panel)
    lane_error, base_error = (
        load(job.lane_errors, panel * LANES),
        fma(fma(abs(shift), model.roundings / 4, 4), _ROUNDING_ERROR, model.fixed_error),
    )
    # The largest logit errs too, and shifts every p of the tile.
    largest_key = f32(0)
    for key in range(keys):
        largest_key = max(largest_key, job.key_sizes[key])
    half_step, full_range = 0.5 / (1 << model.p_codec.mantissa_bits), min(model.p_codec.largest, 2.0**15)
    underflow = top_weight * model.p_least * 0.5
    # The weight at which a typical term is as small as the accumulator's last kept bit.
    truncated = model.shrink_step / (to_units * v_rms)

    amplitude = squared = gain_bound = gain_variance = score_error = score_gain = full(0, f32, 1)
    coherent = live = shrink = unscaled = ranged = odd = heaviest = full(0, f32, 1)
    top_term = own_gain = free_bound = full(0, f32, 1)
    for key in range(keys):
        place = (panel * keys + key) * LANES
        p = load(work.p, place)
        weight, pull = p * to_weight, load(job.pulls, place) * to_units
        own_error = minimum(
            fma(
                convert(abs(exponent_of(p)), f32),
                _ROUNDING_ERROR,
                fma(lane_error, job.key_sizes[key], base_error),
            ),
            _LARGEST_ERROR,
        )
        # A floor only lowers a logit, so it lies within half its error of a centre, which SCORE_GAIN accounts for.
        shifted = weight * own_error * (1 + own_error)
        if model.knows_rounding:
            relative_error = minimum(
                fma(lane_error, largest_key - job.key_sizes[key], own_error), _LARGEST_ERROR
            )
            own, changed, free = _rerounding(job, view, panel, key, p, relative_error * (1 + relative_error))
            rerounded = fma(weight, model.sum_error, changed * to_weight)
            lever = abs(pull)
            free = fma(shifted * 0.5, abs(pull - 1), fma(weight, model.sum_error, free * to_weight) * lever)
            own_gain = fma(where(weight > 0, own * to_weight, 0), pull, own_gain)
            free_bound += where(weight > 0, free, 0)
        else:
            relative = weight * to_relative
            rerounded = fma(weight, model.sum_error, maximum(weight * half_step, minimum(weight, underflow)))
            # A kernel that sums the rounded P moves the denominator as well.
            lever = maximum(abs(pull), abs(pull - 1))
            shrink = fma(minimum(weight, truncated), pull, shrink)
            unscaled = fma(_rounding_error(job, relative, 1.0), pull, unscaled)
            ranged = fma(_rounding_error(job, relative, full_range), pull, ranged)
            odd = fma(
                where(relative < 0.999, _rounding_error(job, relative, full_range * _ODD_SCALE), 0), pull, odd
            )
        moved = where(weight > 0, fma(shifted, 0.5, rerounded), 0)
        reach = where(weight > 0, fma(shifted * 0.5, abs(pull - 1), rerounded * lever), 0)
        amplitude, squared = amplitude + moved, fma(moved, moved, squared)
        gain_bound, gain_variance = gain_bound + reach, fma(reach, reach, gain_variance)
        score_error, score_gain = (
            fma(weight, own_error, score_error),
            fma(weight * own_error, 1 - pull, score_gain),
        )
        coherent, live, heaviest = (
            fma(moved, pull, coherent),
            live + convert(weight > 0, f32),
            maximum(weight, heaviest),
        )
        top_term = maximum(weight * job.value_sizes[key], top_term)
        store(job.pulls, place, moved * to_units)
        store(job.amplitudes_squared, place, (moved * to_units) * (moved * to_units))

    sums = (
        (AMPLITUDE, amplitude),
        (AMPLITUDE_SQUARED, squared),
        (GAIN_BOUND, gain_bound),
        (GAIN_VARIANCE, gain_variance),
        (SCORE_ERROR, score_error),
        (SCORE_GAIN, score_gain),
        (COHERENT_GAIN, coherent),
        (LIVE_KEYS, live),
        (SHRINK, shrink),
        (OWN_GAIN, own_gain),
        (FREE_BOUND, free_bound),
        (UNSCALED_GAIN, unscaled * top_weight),
        (FULL_RANGE_GAIN, ranged * top_weight),
        (ODD_SCALE_GAIN, odd * top_weight),
    )
    for index, amount in sums:
        _add(job, panel, index, amount)
    count = max(min(keys, view.tile.key_count - view.tile.start), 1)
    # Errors that agree in sign, as when P underflows, act on the mean of V.
    per_key = amplitude * to_units / count
    lost = fma(live, model.floor_step, model.stray_floor) * to_units
    by_sign = full(0, f32, 1)
    for column in range(view.v_rows):
        place = (panel * view.v_rows + column) * LANES
        floor = lost * minimum(heaviest * job.column_sizes[column], top_term)
        store(job.floors, place, load(job.floors, place) + floor)
        agreement = abs(job.column_sums[column]) / (f32(count) * job.column_sizes[column] + f32(_TINY))
        by_sign = fma(floor * agreement, abs(load(job.directions, place)), by_sign)
        store(job.shared, place, fma(per_key, abs(job.column_sums[column]), load(job.shared, place)))
    _add(job, panel, FLOOR_BY_SIGN, by_sign)


@compiled
def _end(job: LimitJob, view: TileView) -> None:
    work, model = view.work, job.model
    for panel in range(view.tile.panels):
        amplitude = _sum(job, panel, AMPLITUDE) + _sum(job, panel, SCORE_ERROR) * 0.5
        coherent = maximum(abs(_sum(job, panel, COHERENT_GAIN)), amplitude)
        spread = sqrt(_sum(job, panel, AMPLITUDE_SQUARED))
        norm, shrink = per_lane(job.norms, work.lane_rows, panel), abs(_sum(job, panel, SHRINK))
        shrink += _sum(job, panel, LIVE_KEYS) * (model.shrink_step * math.sqrt(job.v_dim) / 16)
        floors = along = noise = full(0, f32, 1)
        for column in range(job.v_dim):
            place = (panel * view.v_rows + column) * LANES
            direction, floor, variance = (
                load(job.directions, place),
                load(job.floors, place),
                load(job.variances, place),
            )
            worst_case = fma(amplitude, abs(direction), load(job.bounds, place))
            by_chance = fma(
                fma(spread, abs(direction), sqrt(variance)),
                model.sigmas,
                maximum(load(job.shared, place), coherent * abs(direction)),
            )
            limit = minimum(by_chance, worst_case) + fma(shrink, abs(direction), floor)
            store(
                job.bounds,
                place,
                fma(limit * _HEADROOM, norm, model.flushed_weight * job.v_norms[view.tile.kv_row]),
            )
            floors, along, noise = floors + floor, fma(floor, direction, along), noise + variance
        _add(job, panel, FLOOR_BIAS, floors * (1 / math.sqrt(job.v_dim)))
        _add(job, panel, FLOOR_GAIN, along)
        _add(job, panel, NOISE, noise)
    for lane in range(view.tile.lane_count):
        row, panel, within = work.lane_rows[lane], lane // LANES, lane % LANES
        for column in range(job.v_dim):
            job.limits[row * job.v_dim + column] = job.bounds[(panel * view.v_rows + column) * LANES + within]
        for index in range(ROW_SUMS):
            job.sums[index * job.row_count + row] = job.lane_sums[(panel * ROW_SUMS + index) * LANES + within]


def observe(view: TileView, number: int, count: int) -> None:
    job, panels, keys, columns = (
        _read_job(view.arguments),
        view.tile.panels,
        view.softmax.key_tile,
        view.v_rows,
    )
    if number == 0:
        _begin(job, view)
    v_rms = _load_tile(job, view)
    for place in range(0, panels * keys * LANES, LANES):
        store(job.pulls, place, full(0, f32, 1))
    _multiply(job, panels, (keys, columns, columns, 1), job.values, job.directions, job.pulls)
    for panel in range(panels):
        _weigh(job, view, panel, v_rms)
    for place in range(0, keys * columns, LANES):
        store(job.values, place, abs(load(job.values, place)))
    _multiply(job, panels, (columns, keys, 1, columns), job.values, job.pulls, job.bounds)
    _multiply(job, panels, (columns, keys, 1, columns), job.squares, job.amplitudes_squared, job.variances)
    if number == count - 1:
        _end(job, view)
