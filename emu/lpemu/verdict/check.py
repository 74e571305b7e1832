"""The entry point for judging a kernel's output."""

from typing import Any

from lpemu.base.kinds import module_for
from lpemu.native.float_mode import ieee_mode
from lpemu.pipelines.recipes import RecipeLike
from lpemu.verdict.ck_criteria import judge_as_ck
from lpemu.verdict.judge import Judge
from lpemu.verdict.verdict import Verdict


@ieee_mode
def check(
    problem: Any,
    out: Any,
    recipe: RecipeLike | None = None,
    lse: Any = None,
    *,
    exact: bool = False,
    criteria: str = "derived",
) -> Verdict:
    """Judge `out`, and `lse` if given, under limits derived from the data, the formats and the recipe.

    With a recipe the reference is its emulation, and only what is unknown about the target is allowed;
    where nothing is, or with `exact`, the bits must match. Without one the reference is the truth, and
    any sound kernel is allowed. A case that would also accept zeros or a flipped sign is "blind".

    `criteria` may instead name one of Composable Kernel's checks, "ck" or "ck-legacy", to compare with.
    """
    if getattr(problem, "kind", None) == "tile":
        verdict: Verdict = module_for("verdict", "tile").judge(problem, out)
        return verdict
    if criteria != "derived":
        return judge_as_ck(problem, out, lse, criteria)
    return Judge(problem, recipe).verdict(out, lse, exact)
