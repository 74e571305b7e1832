"""Faults in the logit sink."""

import dataclasses
import math

from lpemu.core.fault import fault
from lpemu.core.result import Result
from lpemu.formats.arrays import Array
from lpemu.kinds.attention.emulate.plan import (
    LOG2_E,
    base_multiplier,
    in_log2_units,
    is_biased,
    make_plan,
    p_factor,
    times_log2_e,
)
from lpemu.kinds.attention.emulate.run import emulate, run_plan
from lpemu.kinds.attention.problem import Attention
from lpemu.kinds.attention.recipe import ResolvedAttention

_WEIGHTY = "a sink near ln(keys), so that it holds a fair share of the weight"


def _changed_sink(
    problem: Attention, recipe: ResolvedAttention, factor: float = 1, shift: float = 0
) -> Result | None:
    if problem.sink is None:
        return None
    return emulate(dataclasses.replace(problem, sink=problem.sink * factor + shift), recipe)


def _multiplier(problem: Attention, recipe: ResolvedAttention) -> Array:
    unbiased = dataclasses.replace(problem, bias=None, alibi=None, softcap=None)
    multiplier: Array = make_plan(unbiased, recipe.replace(scale_scores=False)).rows.multiplier
    return multiplier


@fault(
    "sink-descale-unfolded",
    "The sink is divided by the multiplier without Q's and K's descales, so they scale it",
    f"{_WEIGHTY}, and Q or K descales other than 1",
)
def _descale_unfolded(problem: Attention, recipe: ResolvedAttention, correct: Result) -> Result | None:
    if problem.sink is None or problem.descales in ("none", "mx"):
        return None
    plan = make_plan(problem, recipe)
    in_score_units = problem.sink[:, None] / base_multiplier(problem, recipe)
    logit = in_score_units * _multiplier(problem, recipe)
    if recipe.splits > 1:
        return run_plan(dataclasses.replace(plan, merged_sink=logit))
    first_max = plan.rows.first_max.copy()
    first_max[...] = times_log2_e(logit if in_log2_units(problem, recipe) else in_score_units)
    return run_plan(dataclasses.replace(plan, rows=plan.rows._replace(first_max=first_max, empty_lse=logit)))


@fault(
    "sink-wrong-frame",
    "With a bias the scores are logits, but the sink still joins the maximum in units of Q·K",
    "a positive sink together with a bias or ALiBi",
)
def _wrong_frame(problem: Attention, recipe: ResolvedAttention, correct: Result) -> Result | None:
    if problem.sink is None or not is_biased(problem) or recipe.splits > 1:
        return None
    plan, first_max = (
        make_plan(problem, recipe),
        times_log2_e(problem.sink[:, None] / _multiplier(problem, recipe)),
    )
    return run_plan(dataclasses.replace(plan, rows=plan.rows._replace(first_max=first_max)))


@fault("sink-dropped", "The sink takes no part in the softmax", _WEIGHTY)
def _dropped(problem: Attention, recipe: ResolvedAttention, correct: Result) -> Result | None:
    return _changed_sink(problem, recipe, shift=-math.inf)


@fault("sink-counted-twice", "The sink is added twice, as by two splits", _WEIGHTY)
def _counted_twice(problem: Attention, recipe: ResolvedAttention, correct: Result) -> Result | None:
    return _changed_sink(problem, recipe, shift=math.log(2))


@fault("sink-missing-log2e", "The sink goes into exp2 without its factor log2(e)", _WEIGHTY)
def _missing_log2e(problem: Attention, recipe: ResolvedAttention, correct: Result) -> Result | None:
    return _changed_sink(problem, recipe, factor=1 / LOG2_E)


@fault("sink-scaled", "The sink is multiplied by the softmax scale, like a score", _WEIGHTY)
def _scaled(problem: Attention, recipe: ResolvedAttention, correct: Result) -> Result | None:
    return _changed_sink(problem, recipe, factor=problem.softmax_scale)


@fault(
    "sink-underweighted",
    "P carries a power of two in its exponent, but the sink's first sum does not",
    f"{_WEIGHTY}, and a recipe with p_scaling='offset'",
)
def _underweighted(problem: Attention, recipe: ResolvedAttention, correct: Result) -> Result | None:
    if problem.sink is None or recipe.p_scaling != "offset" or recipe.splits > 1:
        return None
    plan = make_plan(problem, recipe)
    first_sum = plan.rows.first_sum / p_factor(problem, recipe)
    return run_plan(dataclasses.replace(plan, rows=plan.rows._replace(first_sum=first_sum)))


FAULTS = (_dropped, _counted_twice, _missing_log2e, _descale_unfolded, _wrong_frame, _scaled, _underweighted)
