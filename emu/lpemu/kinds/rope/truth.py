"""RoPE in float64."""

import numpy as np

from lpemu.core.result import Result
from lpemu.formats.arrays import Array
from lpemu.kinds.rope.problem import Rope


def terms(problem: Rope) -> tuple[Array, Array]:
    """x·cos and ±partner·sin, [tokens, heads, rotated]. Both are exact unless an input is float64."""
    x = problem.by_head(problem.x)[..., : problem.rotated].astype(np.float64)
    cos, sin = problem.cos.astype(np.float64), problem.sin.astype(np.float64)
    return x * cos[:, None], x[..., problem.partners] * np.where(problem.leads, -sin, sin)[:, None]


def truth(problem: Rope) -> Result:
    out = problem.x.astype(np.float64)
    np.add(*terms(problem), out=problem.by_head(out)[..., : problem.rotated])
    return Result(out)
