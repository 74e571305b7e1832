"""The float32 fused multiply-add, which numpy lacks."""

from typing import NamedTuple

import numpy as np

from lpemu.formats.arrays import Array
from lpemu.native.arguments import F32s
from lpemu.native.cpu import LANES
from lpemu.native.routine import Routine

_ROUTINE = Routine("lpemu.formats.fma_routine", "multiply_add")


class FmaJob(NamedTuple):
    length: int
    a: F32s
    b: F32s
    c: F32s


def fma(a: Array | float, b: Array | float, c: Array | float) -> Array:
    """a·b + c, rounded once. The arguments broadcast."""
    shape = np.broadcast_shapes(*map(np.shape, (a, b, c)))
    left, right = (np.ascontiguousarray(np.broadcast_to(x, shape), np.float32) for x in (a, b))
    result = np.array(np.broadcast_to(c, shape), np.float32, order="C")
    _ROUTINE.run(FmaJob(result.size, left, right, result), -(-result.size // LANES))
    return result
