"""The matrix product in float64."""

import numpy as np

from lpemu.problems.gemm import Gemm
from lpemu.problems.result import Result


def truth(problem: Gemm) -> Result:
    product = problem.real_values("a") @ problem.real_values("b").mT
    return Result(np.ascontiguousarray(problem.rows_first(product)))
