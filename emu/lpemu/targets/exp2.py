"""The hardware's 2^x instruction."""

import functools
from typing import Any, NamedTuple

import numpy as np

from lpemu.formats.arrays import Array, as_array
from lpemu.native.arguments import F32s, I32s
from lpemu.native.cpu import LANES, round_up
from lpemu.native.float_mode import ieee_mode
from lpemu.native.routine import Routine
from lpemu.targets import exp2_tables
from lpemu.targets.catalogue import TargetLike, get_target
from lpemu.targets.record import Exp2, Target

_WORK_PER_VALUE = 100


class Exp2Job(NamedTuple):
    values: F32s
    table: I32s


@functools.cache
def exp2_routine(model: str) -> tuple[Routine, Array]:
    """A model's routine and the table that it reads."""
    if model == "hopper_gradual":
        return Routine("lpemu.targets.routines.exp2", model), exp2_routine("hopper")[1]
    has_table = model in ("rdna", "hopper", "hopper_reciprocal")
    table = getattr(exp2_tables, f"{model}_table")() if has_table else np.zeros(1, np.int32)
    return Routine("lpemu.targets.routines.exp2", model), table


def exp2_of(target: Target) -> Exp2:
    if target.exp2 is None:
        raise ValueError(f"target {target.name} has no model of exp2; choose a GPU such as gfx1250 or sm90")
    return target.exp2


@ieee_mode
def exp2(x: Any, target: TargetLike = "sm90") -> Array:
    """2^x in float32, as the target's instruction gives it (`v_exp_f32`, `ex2.approx.ftz.f32`).

    Results below 2^−126 are +0, and those from 2^128 on are +Inf. Wider inputs are rounded to float32 first.
    """
    return elementary(exp2_of(get_target(target)).model, as_array(x))


def elementary(model: str, x: Array) -> Array:
    """Apply a model of exp2 or of the reciprocal, or the correctly rounded "exp" or "log", in float32."""
    routine, table = exp2_routine(model)
    values = np.zeros(round_up(x.size, LANES), np.float32)
    result = values[: x.size].reshape(x.shape)
    result[...] = x
    routine.run(Exp2Job(values, table), values.size // LANES, x.size * _WORK_PER_VALUE)
    return result
