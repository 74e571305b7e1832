"""A few careful kernels, each of which rounds at every 16-bit step of the reference."""

import functools
from collections.abc import Mapping
from dataclasses import replace

import torch

from lpemu.formats.devices import Tensor
from lpemu.kinds.op.follow.reference import Reference, Trace
from lpemu.kinds.op.follow.run import Plan
from lpemu.kinds.op.follow.values import Value, holds, is_16_bit
from lpemu.kinds.op.judging.found import Found, as_rows, variance_of
from lpemu.kinds.op.judging.limits import Spread

# Each kernel rounds its values times one of these. So equal values err alike, as they do in any kernel, and
# the kernels' errors are unrelated. The first is the reference as it stands.
_SCALES = (1.0, 2**-0.25, 2**-0.5, 2**-0.75)


def _rounded(scale: float, value: Value) -> Tensor | None:
    if not is_16_bit(value.dtype) or holds(value.dtype, value.x):
        return None
    x = (
        value.x.to(value.dtype).double()
        if scale == 1
        else (scaled := value.x * scale).copy_(scaled.to(value.dtype)).div_(scale)
    )
    return torch.where(value.x.to(value.dtype) == value.x, value.x, x) if value.is_mixed else x


def rounds_to_16_bits(value: Value) -> bool:
    return any(not source.is_jump for source in value.sources)


def spreads(reference: Reference, plan: Plan, trace: Trace, found: Mapping[str, Found]) -> dict[str, Spread]:
    """For the outputs that a rounding to 16 bits reaches. The kernels take the sides that `trace` does."""
    spread = {
        name: Spread(found[name], as_rows(value.x), variance_of(value))
        for name, value in trace.outputs.items()
        if name in found and value.is_float and rounds_to_16_bits(value)
    }
    sampling = replace(plan, follows_errors=False, sides=dict(enumerate(trace.taken)))
    for scale in _SCALES if spread else ():
        outputs = reference.run(replace(sampling, rounding=functools.partial(_rounded, scale))).outputs
        for name in spread:
            if name in outputs and outputs[name].x.shape == trace.outputs[name].x.shape:
                spread[name].add(as_rows(outputs[name].x))
    return spread
