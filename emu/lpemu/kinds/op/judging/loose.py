"""Elements whose limits are as wide as their row's values, as in a softmax over a row that is masked throughout.

The tests say nothing of those. So they must lie near the truth or near a run that rounds, or the verdict is blind.
"""

import functools
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import torch

from lpemu.formats.devices import Tensor
from lpemu.judge import constants
from lpemu.kinds.op.follow.reference import Reference, Trace, replayed
from lpemu.kinds.op.follow.run import Plan
from lpemu.kinds.op.follow.values import REACH, Value, is_16_bit
from lpemu.kinds.op.judging.found import LEAST_VARIANCE, Found, as_rows

# A share of a row's size that is no plain error.
NEAR = constants.BLIND_GAIN / 2
# Values below this may be masks, which say nothing of the size of the others.
_MASK = -(2.0**13)


class Loose(NamedTuple):
    elements: Tensor
    # The square of a size that is nothing beside a typical row's.
    negligible: float


def _row_squares(x: Tensor) -> Tensor:
    return x.square().nan_to_num_(0, 0, 0).masked_fill_(x < _MASK, 0).mean(1, keepdim=True)


def loose_in(centre: Tensor, variance: Tensor, has_jumps: bool) -> Loose | None:
    """A tie that counts as noise may rightly move one element by its whole size, so then only whole rows count."""
    rows = _row_squares(centre)
    if not (variance.amax(1, keepdim=True) * REACH**2 > rows).any():
        return None
    reach, own = variance * REACH**2, centre.square()
    is_loose = (reach > torch.maximum(own, rows)) & (variance > LEAST_VARIANCE)
    if has_jumps:
        is_loose &= ~(reach < own).any(1, keepdim=True)
    sighted = rows[~is_loose.any(1, keepdim=True) & (rows > 0)]
    negligible = NEAR**2 * float(sighted.median()) if len(sighted) else 0.0
    is_loose &= reach > negligible
    return Loose(is_loose, negligible) if is_loose.any() and rows.any() else None


def _rounded(keeps_float32: bool, value: Value) -> Tensor:
    is_narrow = is_16_bit(value.dtype) and not keeps_float32
    return value.x.to(value.dtype if is_narrow else torch.float32).double()


def _careful_outputs(reference: Reference, plan: Plan, trace: Trace, name: str) -> Iterator[Tensor]:
    """The truth, a kernel that rounds each step to its dtype, and one that keeps float32."""
    yield trace.outputs[name].x
    plan = replace(plan, follows_errors=False, sides=dict(enumerate(trace.taken)))
    for keeps_float32 in (False, True):
        run = reference.run(replace(plan, rounding=functools.partial(_rounded, keeps_float32)))
        yield replayed(run.outputs, name, trace.outputs[name])


def stray_rows(reference: Reference, plan: Plan, trace: Trace, found: Found, loose: Loose) -> list[int]:
    """The rows whose loose elements lie near no one careful kernel's."""
    rows = loose.elements.any(1).nonzero()[:, 0]
    for output in _careful_outputs(reference, plan, trace, found.name):
        x = as_rows(output)[rows]
        sizes = torch.maximum(x.square().nan_to_num_(0, 0, 0), _row_squares(x))
        room = (NEAR**2 * sizes.clamp_(min=loose.negligible)).clamp_(min=LEAST_VARIANCE)
        is_far = found.squared_sigmas(x, room, found.values[rows]) > 1
        if not len(rows := rows[(is_far & loose.elements[rows]).any(1)]):
            break
    return list(rows.tolist())
