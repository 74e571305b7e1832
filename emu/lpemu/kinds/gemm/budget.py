"""A GEMM's output with more and more of its stages taken from the emulation."""

from typing import Any

import numpy as np

from lpemu.core.kind import Stages
from lpemu.core.result import Result
from lpemu.formats.arrays import Array
from lpemu.kinds.gemm.emulate import is_one_product, products, unit_for
from lpemu.kinds.gemm.generate import quantize_gemm
from lpemu.kinds.gemm.problem import Gemm
from lpemu.kinds.gemm.recipe import GemmRecipe, ResolvedGemm
from lpemu.kinds.gemm.schedule import schedule


def checkpoints(problem: Gemm, recipe: ResolvedGemm, result: Result) -> dict[str, Array | None]:
    if not is_one_product(problem, recipe):
        return {"widening, sums and epilogue": result.unrounded}
    unit, a, b = unit_for(problem, recipe)
    descales = [
        np.ones((1, 1)) if side.descale is None else side.descale.astype(np.float64) for side in problem.sides
    ]
    block = problem.descale_block if any(descale.shape[-1] > 1 for descale in descales) else None
    splits = schedule(recipe, unit, problem.k, block)
    total = np.zeros((*problem.batch, problem.m, problem.n))
    for chains in splits:
        for chain, partial in zip(
            chains, products(problem, unit, a, b, chains, sum(map(len, splits))), strict=True
        ):
            index = chain.max() // problem.descale_block
            rows, columns = (x[..., min(index, x.shape[-1] - 1), None] for x in descales)
            total += partial * (rows * columns.mT)
    return {"matrix unit": problem.rows_first(total), "promotion and descales": result.unrounded}


def quantized(problem: Gemm, recipe: GemmRecipe, scales: Any) -> Gemm:
    if problem.descales != "none":
        raise ValueError(f"quantize={scales!r} needs a problem of real values, not {problem!r}")
    format = "e2m1" if scales == "nvfp4" else recipe.target.e4m3
    return quantize_gemm(
        problem.a, problem.b, scales, format=format, out_format=problem.out_format, layout=problem.layout
    )


STAGES = Stages(checkpoints, quantized)
