"""The entry point for emulating any problem."""

from typing import Any

from lpemu.base.kinds import kind_of, module_for
from lpemu.native.float_mode import ieee_mode
from lpemu.pipelines.recipes import RecipeLike, recipe_for
from lpemu.problems.result import Result


@ieee_mode
def emulate(problem: Any, recipe: RecipeLike) -> Result:
    """The bits that a kernel following `recipe` gives. `result.evidence` says what backs them."""
    result: Result = module_for("pipelines", f"{kind_of(problem)}.run").emulate(
        problem, recipe_for(problem, recipe)
    )
    return result
