"""What a rounding to 16 bits costs at each step of a reference."""

import functools
from typing import Any

import torch

from lpemu.base import progress
from lpemu.base.checks import look_up
from lpemu.formats.arrays import Array, as_array
from lpemu.formats.devices import Tensor
from lpemu.kinds.op.follow.reference import Reference
from lpemu.kinds.op.follow.run import Plan
from lpemu.kinds.op.follow.values import Value, dtype_name, is_16_bit


def roundings(reference: Reference, output: str | None) -> tuple[Array, dict[str, Array]]:
    """One run for each step, in which that alone rounds. Calls from one line of a loop are one step.

    A step in float32 is narrowed to the reference's own 16-bit dtype. Jumps keep the truth's side.
    """
    careful = reference.careful
    name = next(iter(careful.outputs)) if output is None else output
    truth = look_up("output", name, careful.outputs)
    if not truth.is_float:
        raise ValueError(f"{name} holds whole numbers, which have no budget; name another with output=")
    half = (
        torch.float16
        if careful.dtypes & {torch.float16, torch.bfloat16} == {torch.float16}
        else torch.bfloat16
    )
    sides, steps = dict(enumerate(careful.taken)), dict[tuple[str, Any], None]()

    def rounded(only: tuple[str, Any] | None, value: Value) -> Tensor | None:
        if value.step is None or value.dtype.itemsize == 1:
            return None
        steps[step := (value.step.label, value.dtype)] = None
        return value.x.to(value.dtype if is_16_bit(value.dtype) else half).double() if step == only else None

    def result(only: tuple[str, Any] | None) -> Tensor:
        value = reference.run(Plan(sides=sides, rounding=functools.partial(rounded, only))).outputs[name]
        return value.x if (x := rounded(only, value)) is None else x

    exact, errors = result(None), {}
    for done, (label, dtype) in enumerate(listed := list(steps)):
        progress.advance("rounding steps", done, len(listed))
        error = torch.where(exact.isfinite(), result((label, dtype)) - exact, 0)
        held = dtype_name(dtype) if is_16_bit(dtype) else f"if narrowed to {dtype_name(half)}"
        errors[f"{label} ({held})"] = as_array(error)
    progress.advance("rounding steps", len(listed), len(listed))
    return as_array(exact), errors
