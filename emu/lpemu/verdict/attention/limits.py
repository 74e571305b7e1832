"""Runs the observer over a plan, and turns its sums into limits."""

import math
from typing import NamedTuple

import numpy as np

from lpemu.formats.arrays import Array, codes_of
from lpemu.formats.blocks import Quantized
from lpemu.formats.convert import decode, to_float32
from lpemu.formats.record import FP32
from lpemu.native.cpu import LANES, round_up
from lpemu.native.kernel import Kernel, carve
from lpemu.pipelines.attention.job import ROWS_AT_ONCE
from lpemu.pipelines.attention.launch import Observer, launch
from lpemu.pipelines.attention.plan import LOG2_E, Plan, is_biased
from lpemu.problems.attention import Attention
from lpemu.targets.product import bind
from lpemu.targets.record import Unit
from lpemu.targets.rules import FmaChain
from lpemu.verdict.allowance import Drift, Limits
from lpemu.verdict.attention import job
from lpemu.verdict.attention.job import LimitJob, Model
from lpemu.verdict.attention.scores import ScoreErrors

_KERNEL = Kernel("lpemu.verdict.attention.limits_kernel", "observe")
_FLOAT32_UNIT = Unit(("fp32",), FmaChain())
_LAST_PLACE = 2.0**-24
# A row's unit is no smaller than this share of V's, so that squares of its weights stay finite.
_LEAST_NORM = 2.0**-56


class Reference(NamedTuple):
    """Contiguous [batch, heads, queries, dim], and the rows' LSE and largest logit."""

    out: Array
    lse: Array
    peak: Array


def derive_limits(
    problem: Attention, plan: Plan, reference: Reference, model: Model, scores: ScoreErrors, share: float
) -> Limits:
    """`plan` computes the problem's weights. `share` scales the coarse units' errors."""
    v_factors, v_norms = _value_units(problem, plan)
    true_norms = np.sqrt(np.einsum("...d,...d->...", reference.out, reference.out, dtype=np.float64))
    least = v_norms.repeat(problem.heads // problem.kv_heads, axis=1)[..., None] * np.float64(_LEAST_NORM)
    norms = np.clip(
        np.where(true_norms < np.inf, np.maximum(true_norms, least), least / _LEAST_NORM), 2.0**-126, 2.0**127
    )
    to_logit = plan.rows.to_logit * (LOG2_E * problem.softcap if problem.softcap else 1)
    to_logit = (to_logit if is_biased(problem) else plan.rows.multiplier) * plan.rows.score_descale / LOG2_E
    element = np.zeros(reference.out.shape, np.float32)
    sums = np.zeros((job.ROW_SUMS, *problem.lse_shape), np.float32)
    mx, key_tile = (
        plan.problem.q if isinstance(plan.problem.q, Quantized) else None,
        plan.recipe.key_tile or 0,
    )
    per_row = norms, reference.lse * LOG2_E, reference.peak * LOG2_E, scores.at(share)[..., None] * to_logit
    k_descale = plan.problem.k_descale

    def run(split: int) -> None:
        fixed = (
            model,
            bind(_FLOAT32_UNIT, FP32, FP32),
            norms.size,
            problem.dim,
            round_up(problem.dim, plan.units.qk.depth),
            problem.v_dim,
            v_factors.shape[-1],
            reference.out,
            *(np.ascontiguousarray(values, np.float32) for values in per_row),
            scores.channels,
            v_factors,
            v_norms,
            k_descale is not None and k_descale.ndim == 3,
            0 if mx is None else mx.scales.shape[-1],
            1 if mx is None else mx.block,
            element,
            sums,
        )
        launch(
            plan,
            split,
            observer=Observer(
                _KERNEL, lambda _, columns: LimitJob._make((*fixed, *_scratch(key_tile, columns)))
            ),
        )

    run(0)
    for split in range(1, plan.recipe.splits):
        earlier = element, sums
        element, sums = np.zeros_like(element), np.zeros_like(sums)
        run(split)
        element, sums = element + earlier[0], sums + earlier[1]
    # A row that has no unit of its own has no gain to test.
    sums[job.GAIN_BOUND][true_norms < least] = sums[job.GAIN_VARIANCE][true_norms < least] = np.inf
    flat = (-1, problem.lse_shape[-1])
    return _limits(
        model,
        element.reshape(*flat, problem.v_dim),
        sums.reshape(job.ROW_SUMS, *flat).astype(np.float64),
        reference.lse.reshape(flat),
    )


def _limits(model: Model, element: Array, sums: Array, lse: Array) -> Limits:
    sigma = np.sqrt(sums[job.GAIN_VARIANCE])
    steps_lost = sums[job.LIVE_KEYS] * (model.shrink_step * math.sqrt(element.shape[-1]) / 16)
    # A row's gain is off by at most the norm of what flooring loses, and by far less unless its signs agree.
    systematic = (
        np.abs(sums[job.SHRINK])
        + steps_lost
        + (np.abs(sums[job.FLOOR_GAIN]) + sums[job.FLOOR_BY_SIGN]) / 2
        + sums[job.FLOOR_BIAS] / 128
    )
    systematic += np.abs(sums[job.SCORE_GAIN]) / 2
    coherent = np.maximum(np.abs(sums[job.COHERENT_GAIN]), sums[job.AMPLITUDE])
    half_width = np.minimum(sums[job.GAIN_BOUND], model.sigmas * sigma + coherent) + systematic
    row_gains: list[tuple[Array | float, Array]] = [(0.0, half_width)]
    if model.knows_rounding:
        # Where scores are so uncertain that P rounds anew, the emulation's own rounding is best taken out.
        free = sums[job.FREE_BOUND] + systematic
        row_gains.append(
            (-sums[job.OWN_GAIN], np.where(sigma < np.inf, free + np.abs(sums[job.OWN_GAIN]) / 8, np.inf))
        )
    lse_limit = (
        sums[job.SCORE_ERROR]
        + model.sum_error
        + (model.roundings + 8) * _LAST_PLACE * (np.abs(np.where(np.isfinite(lse), lse, 0)) + 1)
    )
    noise = np.sqrt(sums[job.NOISE]) + np.sqrt(sums[job.AMPLITUDE_SQUARED])
    if model.knows_rounding:
        drifts: tuple[Drift, ...] = (
            Drift(sums[job.SCORE_ERROR], sums[job.SCORE_ERROR] + sums[job.FLOOR_BIAS], noise),
            Drift(model.sum_error),
        )
    else:
        lse_limit -= np.log1p(-np.minimum(sums[job.AMPLITUDE], 1))
        drifts = (
            Drift(sums[job.UNSCALED_GAIN], along=1.5, against=0.5),
            Drift(sums[job.FULL_RANGE_GAIN]),
            Drift(sums[job.ODD_SCALE_GAIN], along=2, against=2),
            Drift(sums[job.SCORE_GAIN], along=1, against=0.25),
            Drift(-sums[job.FLOOR_GAIN], -sums[job.FLOOR_BIAS], along=0.5, against=0.0625),
            Drift(sums[job.FLOOR_BY_SIGN], along=0.5, against=0),
            Drift(-0.6 * np.abs(sums[job.SHRINK]) - steps_lost, against=0),
            Drift(
                model.sum_error + sums[job.SCORE_ERROR] / 4,
                noise / 4 + np.abs(sums[job.SHRINK]),
                np.sqrt(sums[job.NOISE]) + sums[job.FLOOR_BIAS] / 64,
            ),
        )
    return Limits(element, "statistical", tuple(row_gains), sigma, drifts, lse_limit)


def _value_units(problem: Attention, plan: Plan) -> tuple[Array, Array]:
    """Each key's factor from the plan's V to units of its head's largest value, and that value."""
    v, format = plan.problem.codes[2], plan.problem.formats[2]
    factors = np.ones(v.shape[:3], np.float32)
    if problem.v_descale is not None:
        for index, (batch, _, keys) in enumerate(problem.sequences):
            factors[batch, :, keys.slice] = problem.descale_along("v", index)
    if format.bits <= 8:
        largest = np.full(v.shape[:2], format.max)
    else:
        magnitudes = codes_of(v) & ((1 << (8 * v.itemsize - 1)) - 1)
        largest = np.nan_to_num(to_float32(magnitudes.max(axis=(2, 3)).view(v.dtype)), nan=1, posinf=1)
    if isinstance(plan.problem.v, Quantized):
        largest = largest * np.nanmax(
            decode(plan.problem.v.scales, plan.problem.v.scale_format), initial=2.0**-127
        )
    norms = np.clip(largest * factors.max(axis=2), 2.0**-100, 2.0**126).astype(np.float32)
    return factors / norms[..., None], norms


def _scratch(key_tile: int, columns: int) -> tuple[Array, ...]:
    by_column, by_key = ROWS_AT_ONCE * columns, ROWS_AT_ONCE * key_tile
    return tuple(
        carve(
            directions=by_column,
            lane_errors=ROWS_AT_ONCE,
            lane_sums=ROWS_AT_ONCE * job.ROW_SUMS,
            key_sizes=key_tile + LANES,
            value_sizes=key_tile,
            column_sizes=columns,
            column_sums=columns,
            values=key_tile * columns,
            squares=key_tile * columns,
            pulls=by_key,
            amplitudes_squared=by_key,
            bounds=by_column,
            variances=by_column,
            floors=by_column,
            shared=by_column,
        ).values()
    )
