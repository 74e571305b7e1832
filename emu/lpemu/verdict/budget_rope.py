"""RoPE's output with more and more of its stages taken from the emulation."""

import dataclasses

import numpy as np

from lpemu.formats.arrays import Array
from lpemu.pipelines.rope.recipe import RopeRecipe
from lpemu.pipelines.rope.run import staged_products
from lpemu.problems.result import Result
from lpemu.problems.rope import Rope
from lpemu.truth.rope import truth


def checkpoints(problem: Rope, recipe: RopeRecipe, result: Result) -> dict[str, Array | None]:
    out = problem.x.astype(np.float64)
    np.add(*staged_products(problem, recipe), out=problem.by_head(out)[..., : problem.rotated])
    return {"products": out, "sum": result.unrounded}


def input_checkpoints(problem: Rope, source: Rope) -> dict[str, Array]:
    with_exact_tables = truth(dataclasses.replace(source, x=problem.x)).out
    return {"input quantization": with_exact_tables, "table quantization": truth(problem).out}
