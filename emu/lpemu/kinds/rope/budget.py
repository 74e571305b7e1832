"""RoPE's output with more and more of its stages taken from the emulation."""

import dataclasses

import numpy as np

from lpemu.core.kind import Stages
from lpemu.core.result import Result
from lpemu.formats.arrays import Array
from lpemu.kinds.rope.emulate import staged_products
from lpemu.kinds.rope.problem import Rope
from lpemu.kinds.rope.recipe import ResolvedRope
from lpemu.kinds.rope.truth import truth


def checkpoints(problem: Rope, recipe: ResolvedRope, result: Result) -> dict[str, Array | None]:
    out = problem.x.astype(np.float64)
    np.add(*staged_products(problem, recipe), out=problem.by_head(out)[..., : problem.rotated])
    return {"products": out, "sum": result.unrounded}


def input_checkpoints(problem: Rope, source: Rope) -> dict[str, Array]:
    with_exact_tables = truth(dataclasses.replace(source, x=problem.x)).out
    return {"input quantization": with_exact_tables, "table quantization": truth(problem).out}


STAGES = Stages(checkpoints, input_checkpoints=input_checkpoints)
