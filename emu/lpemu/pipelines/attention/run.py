"""Emulates attention: plan, loop, merge of the splits, and the output's rounding."""

from collections.abc import Callable

import numpy as np

from lpemu.formats.arrays import Array
from lpemu.pipelines.attention.flash_merge import flash_merge
from lpemu.pipelines.attention.launch import every_row, launch
from lpemu.pipelines.attention.plan import Plan, make_plan
from lpemu.pipelines.attention.recipe import AttentionRecipe
from lpemu.pipelines.output import round_output
from lpemu.problems.attention import Attention, heads_first
from lpemu.problems.result import Result
from lpemu.targets.exp2 import elementary, exp2_of
from lpemu.targets.record import Evidence, weakest


def emulate(problem: Attention, recipe: AttentionRecipe) -> Result:
    return run_plan(make_plan(problem, recipe))


def evidence(plan: Plan) -> Evidence:
    recipe, (qk, pv) = plan.recipe, plan.units
    return weakest([recipe.evidence or "assumed", qk.evidence, pv.evidence, exp2_of(recipe.target).evidence])


def run_plan(plan: Plan, choose_rows: Callable[[int, int], range] = every_row) -> Result:
    parts = [launch(plan, split, choose_rows) for split in range(plan.recipe.splits)]
    unrounded, lse = parts[0] if len(parts) == 1 else _merge(plan, parts)
    out = round_output(unrounded, plan.problem.out_format, plan.recipe.out_rounding or "nearest_even")
    return Result(out, lse, unrounded, evidence(plan))


def _merge(plan: Plan, parts: list[tuple[Array, Array]]) -> tuple[Array, Array]:
    """Weigh each split by exp(its LSE − the whole LSE), in rising order. The sink is a last part with no values."""
    problem = plan.problem
    logs = [lse for _, lse in parts]
    if plan.merged_sink is not None:
        logs.append(np.full(problem.lse_shape, -np.inf, np.float32))
        for batch, queries, _ in problem.sequences:
            logs[-1][batch, :, queries.slice] = plan.merged_sink[batch, :, queries.slice]
    if plan.recipe.math_library == "cuda":
        return flash_merge(problem, [out for out, _ in parts], logs)
    peak = np.max(logs, axis=0)
    peak[peak == -np.inf] = 0
    total = np.zeros_like(peak)
    for part in logs:
        total += elementary("exp", part - peak)
    lse = peak + elementary("log", total)
    out = np.zeros(problem.out_shape, np.float32)
    for part, part_lse in parts:
        weight = np.where(lse == -np.inf, np.float32(0), elementary("exp", part_lse - lse))
        out += heads_first(weight[..., None], problem.out_layout) * part
    return np.where(np.isnan(out), np.float32("nan"), out), np.where(np.isnan(lse), np.float32("nan"), lse)
