"""The entry points for any problem's truth and bits."""

import dataclasses

import numpy as np

from lpemu.base.terminal_progress import shown
from lpemu.core.problem import Problem
from lpemu.core.recipes import RecipeLike, recipe_for
from lpemu.core.registry import kind_of
from lpemu.core.result import Result
from lpemu.formats.convert import cast
from lpemu.native.float_mode import ieee_mode


@shown("computing the truth")
@ieee_mode
def truth(problem: Problem) -> Result:
    """The float64 answer for the problem's exact inputs. Its last bits depend on the CPU's BLAS.

    For a Quantize or a Transfer it is the bits that the definition gives.
    """
    return kind_of(problem).truth(problem)


@shown("emulating")
@ieee_mode
def emulate(problem: Problem, recipe: RecipeLike | None = None) -> Result:
    """The bits that a kernel following `recipe` gives. `result.evidence` says what backs them.

    A Quantize or a Transfer takes no recipe. Neither does an AttentionBackward, which gives its rounded truth.
    """
    kind = kind_of(problem)
    if kind.emulation is None and recipe is None:
        return rounded_result(problem, kind.truth(problem))
    if recipe is None:
        raise TypeError(f"the bits of {kind.name} depend on the kernel; give a recipe from `lpemu recipes`")
    return kind.emulated("a recipe is given").emulate(problem, recipe_for(problem, recipe))


def rounded_result(problem: Problem, result: Result) -> Result:
    """With each float64 output rounded to its format."""
    formats = {
        name: problem.outputs[name].number_format
        for name, x in result.outputs.items()
        if x.dtype == np.float64
    }
    changed = {name: cast(result[name], format) for name, format in formats.items() if format is not None}
    if not changed:
        return dataclasses.replace(result, evidence="defined")
    return dataclasses.replace(
        Result.of(result.outputs | changed, "defined"), unrounded=result.out.astype(np.float32)
    )
