"""Faults at the edges of the mask and in the walk over the tiles."""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np

from lpemu.core.fault import Forms, fault
from lpemu.core.result import Result
from lpemu.kinds.attention.emulate.plan import make_plan
from lpemu.kinds.attention.emulate.run import run_plan
from lpemu.kinds.attention.emulate.walk import Run, tile_range, walk
from lpemu.kinds.attention.mask import Mask
from lpemu.kinds.attention.problem import Attention
from lpemu.kinds.attention.recipe import ResolvedAttention

_SEPARATE = "a mask with a prefix, and keys enough that a whole tile lies between prefix and window"


def _with_mask(problem: Attention, recipe: ResolvedAttention, **changes: Any) -> Result:
    """Only the keys that are seen change; ALiBi keeps the form that the true mask gives it."""
    assert problem.mask is not None
    mask = dataclasses.replace(problem.mask, **changes)
    plan, bounds = (
        make_plan(problem, recipe),
        make_plan(dataclasses.replace(problem, mask=mask), recipe).positions,
    )
    positions = bounds._replace(alibi_centre=plan.positions.alibi_centre)
    return run_plan(
        dataclasses.replace(
            plan, positions=positions, walk=lambda recipe, _, *place: walk(recipe, mask, *place)
        )
    )


def _with_runs(
    problem: Attention, recipe: ResolvedAttention, change: Callable[[list[Run], int], list[Run]]
) -> Result:
    """`change(runs, gap)` gets the keys that the jump from prefix to window skips, or 0 without a jump."""

    def changed_walk(
        recipe: ResolvedAttention, mask: Mask | None, queries: int, keys: int, row: int, split: int
    ) -> list[Run]:
        prefix_end, start, _ = tile_range(mask, queries, keys, row, recipe.row_tile, recipe.key_tile)
        runs = walk(recipe, mask, queries, keys, row, split)
        return change(runs, start - prefix_end if prefix_end and len(runs) == 2 else 0) if runs else runs

    return run_plan(dataclasses.replace(make_plan(problem, recipe), walk=changed_walk))


def _jumps(problem: Attention, recipe: ResolvedAttention) -> bool:
    mask = problem.mask
    return mask is not None and mask.prefix > 0 and mask.left >= 0 and recipe.key_order == "ascending"


@fault(
    "descale-index-drift",
    "After the jump from prefix to window, block descales are still indexed by the tile's number",
    f"per-block descales that differ, {_SEPARATE}",
)
def _index_drift(problem: Attention, recipe: ResolvedAttention, correct: Result) -> Forms:
    def after_jump(runs: list[Run], gap: int) -> list[Run]:
        return [*runs[:-1], runs[-1]._replace(descale_offset=-gap)]

    def from_zero(runs: list[Run], gap: int) -> list[Run]:
        return after_jump(runs, gap or runs[0].start)

    if problem.descales == "bs" and _jumps(problem, recipe):
        yield "", _with_runs(problem, recipe, after_jump)
    elif (
        problem.descales == "bs"
        and problem.mask
        and problem.mask.left >= 0
        and recipe.key_order == "ascending"
    ):
        yield "with no prefix, from the window's first tile", _with_runs(problem, recipe, from_zero)


@fault(
    "late-k-jump",
    "K jumps from prefix to window one tile late, so that tile uses the keys after the prefix",
    _SEPARATE,
)
def _late_jump(problem: Attention, recipe: ResolvedAttention, correct: Result) -> Result | None:
    def late(runs: list[Run], gap: int) -> list[Run]:
        window = runs[-1]
        rest = window._replace(start=window.start + window.step, tiles=window.tiles - 1)
        return [*runs[:-1], window._replace(tiles=1, k_offset=-gap), rest]

    return _with_runs(problem, recipe, late) if _jumps(problem, recipe) else None


@fault(
    "window-off-by-one",
    "An edge of the window or of the causal mask is one key off",
    "a mask whose window is short enough for one key to count",
)
def _window_off_by_one(problem: Attention, recipe: ResolvedAttention, correct: Result) -> Forms:
    if (mask := problem.mask) is None:
        return
    for side, reach in (("left", mask.left), ("right", mask.right)):
        if reach >= 0:
            yield f"one key too many on the {side}", _with_mask(problem, recipe, **{side: reach + 1})
        if reach > 0:
            yield f"one key too few on the {side}", _with_mask(problem, recipe, **{side: reach - 1})
        elif reach == 0:
            # No mask can say this, as −1 means unbounded.
            plan = make_plan(problem, recipe)
            first, end = plan.positions.first_key.copy(), plan.positions.end_key.copy()
            for batch, queries, keys in problem.sequences:
                own = np.arange(queries.length) + mask.offset(queries.length, keys.length)
                (first if side == "left" else end)[batch, queries.slice] = np.clip(
                    own + (side == "left"), 0, keys.length
                )
            positions = plan.positions._replace(
                first_key=first, end_key=end, prefix_end=np.minimum(plan.positions.prefix_end, end)
            )
            yield f"one key too few on the {side}", run_plan(dataclasses.replace(plan, positions=positions))


@fault(
    "prefix-off-by-one",
    "The prefix is one key too long or too short",
    "a mask with a prefix, and a short window that leaves it behind",
)
def _prefix_off_by_one(problem: Attention, recipe: ResolvedAttention, correct: Result) -> Forms:
    if problem.mask is not None and problem.mask.prefix:
        yield "one key too many", _with_mask(problem, recipe, prefix=problem.mask.prefix + 1)
        yield "one key too few", _with_mask(problem, recipe, prefix=problem.mask.prefix - 1)


@fault(
    "prefix-dropped",
    "The prefix keys are masked like any others",
    "a mask with a prefix, and a window that leaves it behind",
)
def _prefix_dropped(problem: Attention, recipe: ResolvedAttention, correct: Result) -> Result | None:
    return (
        _with_mask(problem, recipe, prefix=0)
        if problem.mask is not None and problem.mask.prefix > 1
        else None
    )


@fault(
    "causal-anchor",
    "The mask is anchored top-left instead of bottom-right, or the other way round",
    "a mask, and fewer queries than keys",
)
def _anchor(problem: Attention, recipe: ResolvedAttention, correct: Result) -> Result | None:
    if problem.mask is None:
        return None
    return _with_mask(
        problem, recipe, anchor="top_left" if problem.mask.anchor == "bottom_right" else "bottom_right"
    )


@fault(
    "last-tile-dropped",
    "The loop over the keys ends one tile early",
    "keys in the last tile that hold some of the weight",
)
def _last_tile_dropped(problem: Attention, recipe: ResolvedAttention, correct: Result) -> Forms:
    def shorter(runs: list[Run], gap: int) -> list[Run]:
        return [*runs[:-1], runs[-1]._replace(tiles=runs[-1].tiles - 1)]

    def whole_tiles(runs: list[Run], gap: int) -> list[Run]:
        return [run._replace(end_key=run.end_key // abs(run.step) * abs(run.step)) for run in runs]

    def without_last_keys(runs: list[Run], gap: int) -> list[Run]:
        return [run._replace(end_key=(run.end_key - 1) // abs(run.step) * abs(run.step)) for run in runs]

    yield "the last of each walk", _with_runs(problem, recipe, shorter)
    if problem.mask is not None or recipe.key_order == "descending":
        yield "the last of the sequence", _with_runs(problem, recipe, without_last_keys)
    if len({sequence.keys.length % recipe.key_tile == 0 for sequence in problem.sequences}) > 1:
        yield "only where it is ragged", _with_runs(problem, recipe, whole_tiles)


FAULTS = (
    _index_drift,
    _late_jump,
    _window_off_by_one,
    _prefix_off_by_one,
    _prefix_dropped,
    _anchor,
    _last_tile_dropped,
)
