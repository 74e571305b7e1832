"""A few careful kernels, each of which rounds at every 16-bit step of the reference."""

import functools
from collections.abc import Mapping
from dataclasses import replace

import torch

from lpemu.formats.devices import Tensor
from lpemu.kinds.op.follow.reference import Reference, Trace, replayed
from lpemu.kinds.op.follow.run import Plan
from lpemu.kinds.op.follow.values import Value, fresh, holds, is_16_bit
from lpemu.kinds.op.judging.found import as_rows
from lpemu.kinds.op.judging.limits import Spread

# Each kernel rounds its values times one of these. So equal values err alike, as they do in any kernel, and
# the kernels' errors are unrelated. The first is the reference as it stands.
SCALES = (1.0, 2**-0.25, 2**-0.5, 2**-0.75)


def _rounded(scale: float, value: Value) -> Tensor | None:
    if not is_16_bit(value.dtype) or holds(value.dtype, value.x):
        return None
    x = torch.mul(value.x, scale, out=fresh(value.x))
    x.copy_(x.to(value.dtype)).mul_(1 / scale)
    return torch.where(value.x.to(value.dtype) == value.x, value.x, x) if value.is_mixed else x


def rounds_to_16_bits(value: Value) -> bool:
    return any(not source.is_jump for source in value.sources)


def sample(reference: Reference, plan: Plan, trace: Trace, spreads: Mapping[str, Spread], count: int) -> None:
    """Adds the first `count` kernels' outputs to their spreads. The kernels take the sides that `trace` does."""
    sampling = replace(plan, follows_errors=False, sides=dict(enumerate(trace.taken)))
    for scale in SCALES[:count] if spreads else ():
        outputs = reference.run(replace(sampling, rounding=functools.partial(_rounded, scale))).outputs
        for name, spread in spreads.items():
            spread.add(as_rows(replayed(outputs, name, trace.outputs[name])), count == 1)
