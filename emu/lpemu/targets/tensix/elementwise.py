"""ELWMUL, ELWADD and ELWSUB.

An operand is bf16, or float32, which is cut to tf32 as the unpacker does. Subnormals count as zero, and Inf
and NaN patterns as large finite numbers. The result is Dst: float32, or bf16 for a 16-bit Dst. It is never
NaN, subnormal or −0.
"""

from typing import Any

import numpy as np

from lpemu.base.checks import whole_number
from lpemu.formats.arrays import Array
from lpemu.native.cpu import LANES
from lpemu.native.routine import Routine
from lpemu.targets.catalogue import TargetLike, get_target
from lpemu.targets.product import TensixMode, tensix_mode
from lpemu.targets.tensix import jobs
from lpemu.targets.tenstorrent import tensix_rule

_ROUTINE = Routine(jobs.ROUTINES, "elementwise")


def multiply(
    a: Any, b: Any, dst: Any = None, target: TargetLike = "blackhole", *, phase: int | None = None
) -> Array:
    """dst + a·b, with a in SrcA and b in SrcB. Operands broadcast, and without `dst` Dst starts cleared.

    Every phase of the target's fidelity runs, or else the one `phase`, from 0 to 3.
    """
    mode = _mode(target)
    if phase is not None:
        mode = mode._replace(phases=whole_number("phase", phase, 0, 3) + 1)
    return _run(jobs.MULTIPLY, mode, int(phase or 0), a, b, dst)


def add(a: Any, b: Any, dst: Any = None, target: TargetLike = "blackhole") -> Array:
    """dst + (a + b). The sum of a and b keeps 11 bits, whatever the fidelity and the width of Dst."""
    return _run(jobs.ADD, _mode(target), 0, a, b, dst)


def subtract(a: Any, b: Any, dst: Any = None, target: TargetLike = "blackhole") -> Array:
    """`add`, with the sign of b flipped."""
    return _run(jobs.SUBTRACT, _mode(target), 0, a, b, dst)


def multiply_in_mode(mode: TensixMode, a: Array, b: Array) -> Array:
    return _run(jobs.MULTIPLY, mode, 0, a, b, None)


def _mode(target: TargetLike) -> TensixMode:
    return tensix_mode(tensix_rule(get_target(target)))


def _run(operation: int, mode: TensixMode, first_phase: int, a: Any, b: Any, dst: Any) -> Array:
    given = {"a": a, "b": b} | ({} if dst is None else {"dst": dst})
    arrays = {name: jobs.tensix_array(value, name) for name, value in given.items()}
    try:
        left, right, *start = np.broadcast_arrays(*arrays.values())
    except ValueError:
        shapes = ", ".join(f"{name} {array.shape}" for name, array in arrays.items())
        raise ValueError(f"the shapes {shapes} do not broadcast together") from None
    result = np.empty(left.shape, jobs.dtype_for(mode.dst_bits))
    if start:
        if start[0].dtype != result.dtype:
            raise TypeError(
                f"dst is {start[0].dtype}, but this target's {mode.dst_bits}-bit Dst holds {result.dtype}; "
                'a name such as "blackhole-dst16" chooses the width'
            )
        result[...] = start[0]
    sources = jobs.values_of(left), jobs.values_of(right)
    job = jobs.Elementwise(
        operation, mode, first_phase, result.size, *sources, bool(start), jobs.values_of(result)
    )
    _ROUTINE.run(job, -(-result.size // LANES), result.size * mode.phases * jobs.WORK_PER_VALUE)
    return result
