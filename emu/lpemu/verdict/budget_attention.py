"""Attention's output with more and more of its stages taken from the emulation."""

import dataclasses
from typing import Any

import numpy as np

from lpemu.formats.arrays import Array
from lpemu.native.cpu import LANES, round_up
from lpemu.native.kernel import Kernel, scratch
from lpemu.pipelines.attention.job import ROWS_AT_ONCE
from lpemu.pipelines.attention.launch import Observer, launch
from lpemu.pipelines.attention.plan import LOG2_E, Plan, make_plan
from lpemu.pipelines.attention.recipe import AttentionRecipe
from lpemu.pipelines.attention.suited import suited_to
from lpemu.problems.attention import Attention, heads_first
from lpemu.problems.generate_attention import quantize_attention
from lpemu.problems.result import Result
from lpemu.truth.attention import real_values
from lpemu.verdict.budget_job import CONTINUATIONS, FROM_SCORES, Continuation

_OBSERVE = Kernel("lpemu.verdict.budget_kernel", "observe")


def checkpoints(problem: Attention, recipe: AttentionRecipe, result: Result) -> dict[str, Array | None]:
    plan = make_plan(problem, recipe)
    values = _padded_values(problem)
    # The sink is a part with no values. Without splits, the kernel's own sum already holds it.
    log_total = np.full((CONTINUATIONS, *problem.lse_shape), -np.inf)
    if problem.sink is not None:
        lacking = slice(None) if recipe.splits > 1 else FROM_SCORES
        log_total[lacking] = problem.sink[:, None].astype(np.float64) * LOG2_E
    out = np.zeros((*log_total.shape, problem.v_dim))
    for split in range(recipe.splits):
        sums, totals, frames = _continue_exactly(plan, split, values)
        joined = np.logaddexp2(log_total, frames + np.log2(totals))
        shift = np.where(joined == -np.inf, 0, joined)
        out *= np.exp2(log_total - shift)[..., None]
        out += sums[..., : problem.v_dim] * np.where(totals == 0, 0, np.exp2(frames - shift))[..., None]
        log_total = joined
    from_scores, from_p, from_rounded_p = (heads_first(x, problem.out_layout) for x in out)
    return {
        "first product": from_scores,
        "exp2": from_p,
        "P quantization": from_rounded_p,
        "second product": result.unrounded,
    }


def quantized(problem: Attention, recipe: AttentionRecipe, descales: Any) -> Attention:
    if problem.descales != "none":
        raise ValueError(f"quantize={descales!r} needs a problem of real values, not {problem!r}")
    fields = {field.name: getattr(problem, field.name) for field in dataclasses.fields(problem)}
    return quantize_attention(kind=descales, **(fields | suited_to(recipe)))


def _padded_values(problem: Attention) -> Array:
    values = np.zeros((*problem.codes[2].shape[:3], round_up(problem.v_dim, LANES)))
    for index, (batch, _, keys) in enumerate(problem.sequences):
        values[batch, :, keys.slice, : problem.v_dim] = real_values(problem, "v", index)
    return values


def _continue_exactly(plan: Plan, split: int, values: Array) -> tuple[Array, Array, Array]:
    rows, lanes = (CONTINUATIONS, *plan.problem.lse_shape), CONTINUATIONS * ROWS_AT_ONCE
    results = np.zeros((*rows, values.shape[-1])), np.zeros(rows), np.zeros(rows)
    given = plan.rows.multiplier.size, plan.rows.multiplier, plan.rows.first_sum, values, values.shape[2]

    def for_one_thread(key_tile: int, width: int) -> Continuation:
        memory = (scratch(size, np.float64) for size in (lanes * width, lanes, lanes, key_tile * LANES))
        return Continuation._make((*given, *results, *memory))

    launch(plan, split, observer=Observer(_OBSERVE, for_one_thread))
    return results
