"""Attention's reference and its unknowns: with a recipe, and for any sound kernel."""

import dataclasses
import math
from collections.abc import Callable

import numpy as np

from lpemu.formats.arrays import Array
from lpemu.formats.blocks import Quantized
from lpemu.formats.codec import codec_for
from lpemu.formats.record import FORMATS, FP32, Format
from lpemu.native.cpu import LANES
from lpemu.pipelines.attention.plan import Plan, make_plan, p_format
from lpemu.pipelines.attention.recipe import AttentionRecipe
from lpemu.pipelines.attention.run import run_plan
from lpemu.pipelines.attention.units import Units
from lpemu.pipelines.output import round_output
from lpemu.problems.attention import Attention, heads_first
from lpemu.problems.result import Result
from lpemu.targets.record import Exp2, Target, Unit
from lpemu.targets.rules import AlignedSum, FmaChain
from lpemu.truth.attention import truth_and_peaks
from lpemu.verdict.allowance import Expectation, Limits, Witness, row_hashes, sigmas
from lpemu.verdict.attention.grid import attention_grid
from lpemu.verdict.attention.job import Model
from lpemu.verdict.attention.limits import Reference, derive_limits
from lpemu.verdict.attention.scores import score_errors
from lpemu.verdict.witnesses import NARROW_BITS, STRAY_TERMS, WIDE_BITS, coarse_bits, coarsest_unit, is_known

_SIGNED = tuple(name for name, format in FORMATS.items() if format.signed)
# Computes the weights of any problem in float32, and rounds nothing.
PLAIN_RECIPE = AttentionRecipe(
    name="plain float32",
    target=Target("float32", (Unit(_SIGNED, FmaChain()),), Exp2("rdna")),
    evidence="assumed",
    row_tile=64,
    key_tile=128,
    q_block_descale="scores",
    p_format="fp32",
    flush_subnormals=False,
)
# Hopper's fp8 rule, the coarsest that has been measured.
_HOPPER_BITS = 13
_HOPPER_LIKE = Unit(_SIGNED, AlignedSum(32, _HOPPER_BITS, result_bits=_HOPPER_BITS))
# A quarter of a row tile fills the lanes of one vector.
_WITNESS_STEP, _LEAST_WITNESS_ROWS = 4, 14
_WITNESS_TILES = 6
_SHORTEST_TILE = 16


def expect(problem: Attention, recipe: AttentionRecipe | None) -> Expectation:
    reference, limits, witness = (
        _any_sound_kernel(problem) if recipe is None else _with_recipe(problem, recipe)
    )
    weights = _weight_format(problem)
    return Expectation(
        grid=attention_grid(problem, recipe),
        reference=reference,
        limits=limits,
        out_rounding=(recipe and recipe.out_rounding) or "nearest_even",
        witness=witness,
        twins=row_hashes(problem.codes[0]).reshape(-1, problem.lse_shape[-1]),
        sound_spread=weights.epsilon / 2,
        marks_empty_rows=recipe is not None and recipe.math_library == "cuda",
    )


def _weight_format(problem: Attention) -> Format:
    """The format that a kernel rounds P to: that of V."""
    return FP32 if any(codes.dtype == np.float64 for codes in problem.codes) else problem.formats[2]


def _model(problem: Attention, weights: Format, key_tile: int, **unknowns: float) -> Model:
    keys = max(sequence.keys.length for sequence in problem.sequences)
    model = Model(
        knows_rounding=False,
        every_code_may_flip=False,
        p_codec=codec_for(weights),
        p_least=max(weights.min_positive, 2.0**-125),
        # No hardware tanh is modelled.
        fixed_error=(problem.softcap or 0) * 2.0**-20,
        # A step of 8 products may truncate its sum.
        sum_error=(keys / 8 + 32) * 2.0**-WIDE_BITS,
        roundings=keys / key_tile + 4,
        flushed_weight=keys * 2.0**-125,
        floor_step=0,
        shrink_step=0,
        stray_floor=0,
        sigmas=sigmas(math.prod(problem.out_shape)),
    )
    return Model._make((model._asdict() | unknowns).values())


def _reference(problem: Attention, result: Result, peak: Array) -> Reference:
    assert result.unrounded is not None and result.lse is not None
    return Reference(
        np.ascontiguousarray(heads_first(result.unrounded, problem.out_layout)), result.lse, peak
    )


def _with_recipe(
    problem: Attention, recipe: AttentionRecipe
) -> tuple[Result, Callable[[float], Limits], Witness | None]:
    plan = make_plan(problem, recipe)
    result = run_plan(plan)
    assert result.lse is not None
    qk, pv = plan.units
    scores = score_errors(problem, [] if is_known(qk) else [coarsest_unit(qk)])
    model = _model(
        problem,
        p_format(problem, recipe),
        recipe.key_tile or _SHORTEST_TILE,
        knows_rounding=True,
        every_code_may_flip=bool(recipe.lazy_rescale),
    )
    if not is_known(pv):
        model = model._replace(stray_floor=STRAY_TERMS * 2.0 ** -coarse_bits(pv))
    else:
        # A known unit cuts differently once any bit of its input differs, by a random walk of its steps.
        steps = max(sequence.keys.length for sequence in problem.sequences) / pv.rule.step + 1
        model = model._replace(sum_error=model.sum_error + 4 * math.sqrt(steps) * 2.0 ** -coarse_bits(pv))

    def limits(share: float) -> Limits:
        floor_step = 0 if is_known(pv) else max(share * 2.0 ** -coarse_bits(pv), 2.0**-WIDE_BITS)
        derived = derive_limits(
            problem, plan, reference, model._replace(floor_step=floor_step), scores, share
        )
        # Where there is a witness, it measures the drifts, which the model can only bound.
        return derived if witness is None else dataclasses.replace(derived, drifts=(derived.drifts or ())[1:])

    reference = _reference(problem, result, result.lse)
    is_coarse = any(not is_known(unit) and coarse_bits(unit) < WIDE_BITS for unit in plan.units)
    witness = _witness(plan) if is_coarse else None
    return result, limits, witness


def _witness(plan: Plan) -> Witness:
    row_tile = plan.recipe.row_tile or 1
    tile_step = max(1, plan.problem.lse_shape[-1] // row_tile // _WITNESS_TILES)

    def choose_rows(first: int, count: int) -> range:
        """Every fourth row of a few tiles, or more of a short tile."""
        if first // row_tile % tile_step and count == row_tile:
            return range(0)
        rows = range(first, first + count, max(1, min(_WITNESS_STEP, count // _LEAST_WITNESS_ROWS)))
        # A few rows more would cost a whole vector.
        return rows[: len(rows) // LANES * LANES or None]

    result = run_plan(dataclasses.replace(plan, units=Units(*map(coarsest_unit, plan.units))), choose_rows)
    assert result.unrounded is not None
    computed = heads_first(result.unrounded, plan.problem.out_layout).any(axis=-1)
    return Witness(result.unrounded, computed.reshape(-1, computed.shape[-1]))


def _any_sound_kernel(problem: Attention) -> tuple[Result, Callable[[float], Limits], None]:
    answer, peaks = truth_and_peaks(problem)
    unrounded = answer.out.astype(np.float32)
    result = Result(round_output(unrounded, problem.out_format, "nearest_even"), answer.lse, unrounded)
    plain = as_plain_problem(problem)
    weights = _weight_format(problem)
    narrow = weights.bits <= 8
    floor_bits, shrink_bits = (NARROW_BITS, _HOPPER_BITS) if narrow else (WIDE_BITS, WIDE_BITS)
    shrink_step = 2.0**-shrink_bits / math.sqrt(problem.v_dim)
    model = _model(problem, weights, _SHORTEST_TILE, floor_step=2.0**-floor_bits, shrink_step=shrink_step)
    if problem.descales == "mx":
        # P has block scales there, so it does not underflow as a whole.
        model = model._replace(p_least=2 * weights.min_positive / weights.max)
    coarse_units = [coarsest_unit(Unit(("e4m3fn",), FmaChain())), _HOPPER_LIKE]
    scores = score_errors(problem, coarse_units if weights != FP32 and problem.formats[0].bits <= 8 else [])
    plan = make_plan(plain, PLAIN_RECIPE.resolved(plain))
    return (
        result,
        lambda _: derive_limits(problem, plan, _reference(problem, result, peaks), model, scores, 1),
        None,
    )


def as_plain_problem(problem: Attention) -> Attention:
    """The same weights, from inputs that any plan accepts. V loses its descale."""

    def plain(x: Array | Quantized) -> Array:
        if isinstance(x, Quantized):
            return x.dequantize()
        return x if x.dtype != np.float64 else x.astype(np.float32)

    return dataclasses.replace(
        problem, q=plain(problem.q), k=plain(problem.k), v=plain(problem.v), v_descale=None
    )
