"""The matrix product in float64."""

import numpy as np

from lpemu.core.result import Result
from lpemu.kinds.gemm.problem import Gemm


def truth(problem: Gemm) -> Result:
    product = np.zeros((*problem.batch, problem.m, problem.n))
    for rows, piece in problem.pieces():
        product[..., rows, :] = piece.real_values("a") @ piece.real_values("b").mT
    if problem.has_epilogue:
        by_row = product.reshape(-1, problem.n)
        by_row[...] = problem.alpha * by_row + sum(problem.addends(np.arange(len(by_row))))
        product[..., problem.group_of_rows < 0, :] = 0
    return Result(np.ascontiguousarray(problem.rows_first(product)))
