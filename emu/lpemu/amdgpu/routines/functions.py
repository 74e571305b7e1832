"""Correctly rounded functions, which stand in for the approximate instructions that nobody has modelled."""

import math

from lpemu.native.compiler import compiled
from lpemu.native.cpu import LANES
from lpemu.native.simd import Block, convert, f32, f64, fma, full, load, rint, store, where
from lpemu.targets.exp2 import Exp2Job
from lpemu.targets.routines import elementary


@compiled
def _sine_of_turns(x: Block) -> Block:
    turns = x - rint(x)
    angle = where(abs(turns) > 0.25, where(turns > 0, 0.5, full(-0.5, f64, 1)) - turns, turns) * (2 * math.pi)
    series = full(1, f64, 1)
    for order in range(20, 0, -2):
        series = fma(series * (-1 / (order * (order + 1))), angle * angle, 1)
    return convert(where(x == 0, x, series * angle), f32)


def log2(job: Exp2Job, start: int, stop: int) -> None:
    for place in range(start * LANES, stop * LANES, LANES):
        store(
            job.values, place, convert(elementary.wide_log(load(job.values, place)) * elementary.LOG2_E, f32)
        )


def tanh(job: Exp2Job, start: int, stop: int) -> None:
    for place in range(start * LANES, stop * LANES, LANES):
        store(job.values, place, elementary.tanh(load(job.values, place)))


def sin(job: Exp2Job, start: int, stop: int) -> None:
    for place in range(start * LANES, stop * LANES, LANES):
        store(job.values, place, _sine_of_turns(convert(load(job.values, place), f64)))


def cos(job: Exp2Job, start: int, stop: int) -> None:
    for place in range(start * LANES, stop * LANES, LANES):
        x = convert(load(job.values, place), f64)
        store(job.values, place, _sine_of_turns(x - rint(x) + 0.25))
