"""Elements whose limits are as wide as their row's values, as in a softmax over a row that is masked throughout.

The tests say nothing of those. So they must lie near the truth or near a run that rounds, or the verdict is blind.
The same holds for each whole row where ties count as noise, since that noise may be as wide as a fault.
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
from lpemu.kinds.op.judging.found import LEAST_VARIANCE, Found, as_rows, blocks

# A share of a row's size that is no plain error.
NEAR = constants.BLIND_GAIN / 2
# Values below this may be masks, which say nothing of the size of the others. The mildest in use is −10⁴.
_MASK = -(2.0**13)


class Loose(NamedTuple):
    elements: Tensor
    # The square of a size that is nothing beside a typical row's.
    negligible: float


def _row_squares(x: Tensor) -> Tensor:
    return torch.threshold(x, _MASK, 0).square_().nan_to_num_(0, 0, 0).mean(1, keepdim=True)


def loose_in(centre: Tensor, variance: Tensor) -> Loose | None:
    rows = torch.cat([_row_squares(*block) for block in blocks(centre)])
    if not (variance.amax(1, keepdim=True) * REACH**2 > rows).any():
        return None
    reach, own = variance * REACH**2, centre.square()
    is_loose = (reach > torch.maximum(own, rows)) & (variance > LEAST_VARIANCE)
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


def _is_far(found: Found, loose: Loose | None, rows: Tensor, x: Tensor) -> Tensor:
    own, usual = x.square().nan_to_num_(0, 0, 0), _row_squares(x)
    if loose is None:
        # A tie may rightly move one element by its whole size, so the row counts as a whole.
        room = (NEAR**2 * torch.where(x < _MASK, own, usual)).clamp_(min=LEAST_VARIANCE)
        return found.squared_sigmas(x, room, found.values[rows]).mean(1) > 1
    room = (NEAR**2 * torch.maximum(own, usual).clamp_(min=loose.negligible)).clamp_(min=LEAST_VARIANCE)
    return ((found.squared_sigmas(x, room, found.values[rows]) > 1) & loose.elements[rows]).any(1)


def stray_rows(
    reference: Reference, plan: Plan, trace: Trace, found: Found, loose: Loose | None
) -> list[int]:
    """The rows whose loose elements lie near no one careful kernel's. Without `loose`, every row is looked at."""
    rows = torch.arange(len(found.values), device=found.values.device)
    rows = rows if loose is None else rows[loose.elements.any(1)]
    for output in _careful_outputs(reference, plan, trace, found.name):
        if not len(rows := rows[_is_far(found, loose, rows, as_rows(output)[rows].double())]):
            break
    return list(rows.tolist())
