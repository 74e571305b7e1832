"""The matrix product in float64."""

import numpy as np

from lpemu.core.result import Result
from lpemu.kinds.gemm.problem import Gemm


def truth(problem: Gemm) -> Result:
    product = problem.real_values("a") @ problem.real_values("b").mT
    return Result(np.ascontiguousarray(problem.rows_first(product)))
