"""What a verdict says of one output beside its tests: its error, what the case can catch, and the error's pattern."""

import math

import numpy as np
import torch

from lpemu.core.prediction import Grid
from lpemu.core.verdict import Accuracy, Mismatch
from lpemu.formats.arrays import Array
from lpemu.formats.convert import encode
from lpemu.formats.devices import Tensor, on_host, step
from lpemu.judge import constants
from lpemu.judge.accuracy import root_ratio
from lpemu.kinds.op.follow.values import REACH
from lpemu.kinds.op.judging.found import Found
from lpemu.kinds.op.judging.limits import Limits

_MISMATCHES_SHOWN = 4
# The last two axes are a part that must be sighted on its own, if they have this many elements.
_LEAST_PART = 256
# A first look at so many columns mostly shows that a case is not blind.
_FEW_COLUMNS = 16
# A pattern is told if it accounts for this share of the squared error.
_CLEAR_SHARE = 0.8
_TINY = 1e-300


def index_of(found: Found, row: int, column: int | None = None) -> tuple[int, ...]:
    index = tuple(map(int, np.unravel_index(row, found.shape[:-1])))
    return index if column is None or not found.shape else (*index, column)


def row_name(found: Found, row: int) -> str:
    index = index_of(found, row)
    return f"row {index[0]}" if len(index) == 1 else f"row {list(index)}" if index else "the only row"


def _parts(found: Found) -> int:
    return math.prod(found.shape[:-2]) if math.prod(found.shape[-2:]) >= _LEAST_PART else 1


def _gains_caught(limits: Limits, columns: slice = slice(None)) -> tuple[Tensor, Tensor]:
    """The gain errors that fail for certain, in each row alone and in each part. NaN where the truth is all zeros."""
    found, size = limits.found, limits.centre[:, columns].abs()
    assert found.format is not None
    reach, half_step = limits.variance[:, columns].sqrt().mul_(REACH), step(size, found.format).div_(2)
    above, rows = found.rounded(size).sub_(size), size.new_zeros(len(size))
    # An element fails once it is rounded across a boundary that lies beyond its reach. Its own error may resist.
    for boundary in (half_step + above, half_step - above):
        room = torch.where(boundary > reach, boundary, reach + 2 * half_step).add_(reach).div_(size)
        room.masked_fill_(size > found.format.max, math.inf).nan_to_num_(math.inf, math.inf)
        rows = torch.maximum(rows, room.amin(1))
    whole = math.inf
    if limits.spread is not None:
        # The kernel's own gain may hide some of it.
        by_gain = {name: 2 * x / limits.spread.information[name] for name, x in limits.gain_limits.items()}
        rows, whole = torch.fmin(rows, by_gain["rows"][:, 0]), float(by_gain["whole"].nan_to_num(math.inf))
    is_live = (limits.centre.amax(1) != 0) | (limits.centre.amin(1) != 0)
    parts = rows.reshape(count := _parts(found), -1).amin(1).clamp(max=whole if count == 1 else math.inf)
    return rows.masked_fill(~is_live, math.nan), parts.masked_fill(
        ~is_live.reshape(count, -1).any(1), math.nan
    )


def squared_errors(limits: Limits) -> tuple[float, float, float]:
    """The sums of the squared error, of what is predicted for it, and of the squared truth, without loose elements."""
    found, centre = limits.found, limits.centre.double()
    counted = centre.isfinite() & found.values.isfinite()
    if limits.loose is not None and (is_sighted := counted & ~limits.loose.elements).any():
        counted = is_sighted
    terms = (
        (found.values - centre).square_(),
        limits.variance + found.rounding_variance(centre),
        centre.square(),
    )
    error, careful, size = (float(x.masked_fill_(~counted, 0).sum()) for x in terms)
    return error, careful, size


def accuracy(careful: Limits, deciding: Limits, is_broken: bool) -> Accuracy:
    squares, predicted, size = squared_errors(careful)
    squares = math.inf if is_broken else squares
    rows, parts = _gains_caught(deciding)
    if careful.loose is not None and (sighted := rows[~careful.loose.elements.any(1)]).isfinite().any():
        rows = sighted
    rows, parts = rows[~rows.isnan()], parts[~parts.isnan()]
    caught = (float(parts.max()), float(rows.median())) if len(rows) else (math.inf, math.inf)
    return Accuracy(
        root_ratio(squares, size), root_ratio(predicted, size), root_ratio(squares, predicted), *caught
    )


def _first_look(limits: Limits) -> Tensor:
    """For each part, a gain that is caught. It may not be the least."""
    return _gains_caught(limits, slice(None, None, limits.centre.shape[1] // _FEW_COLUMNS + 1))[1]


def is_far_from_blind(limits: Limits) -> bool:
    """Whether limits twice as wide would catch a tenth."""
    return limits.found.format is None or not (_first_look(limits) >= constants.BLIND_GAIN / 2).any()


def blindness(limits: Limits) -> str:
    """Which part could be zeros, negated or a little off and still pass. Empty if none could."""
    found, off, parts = limits.found, constants.BLIND_GAIN, _parts(limits.found)
    is_live = _first_look(limits) >= off if found.format else (limits.centre != 0).reshape(parts, -1).any(1)
    factors = {"zeros": 0, "negated": -1, f"{off:.0%} too large": 1 + off, f"{off:.0%} too small": 1 - off}
    # Whole numbers and powers of two have no values a tenth away.
    count = 4 if found.format is not None and found.format.mantissa_bits else 1
    for name, factor in list(factors.items())[:count] if is_live.any() else ():
        wrong = found.rounded(torch.where(limits.centre.isfinite(), limits.centre * factor, limits.centre))
        passes = is_live.clone()
        for test in limits.tests(wrong).values():
            if len(test.used) == len(wrong) or parts == 1:
                passes &= test.used.reshape(parts, -1).amax(1) <= 1
        if passes.any():
            first = index_of(found, int(passes.nonzero()[0]) * (len(wrong) // parts))[:-1]
            part = f"{found.name}{list(first)}" if parts > 1 else found.name
            return f"{part} would also pass if it were {name}: its values cancel, underflow or are not finite"
    return ""


def mismatches(limits: Limits) -> tuple[tuple[Mismatch, ...], int]:
    """The worst few elements that fail, and how many do."""
    found, squares, shown = limits.found, limits.squared_sigmas().flatten(), []
    count = int((squares > REACH**2).sum())
    for flat in squares.topk(min(count, _MISMATCHES_SHOWN)).indices.tolist():
        at = divmod(flat, limits.centre.shape[1])
        pair = found.values[at].item(), found.rounded(limits.centre[at]).item()
        if found.format is None:
            codes = [x % 256**found.dtype.itemsize for x in pair]
        else:
            codes = encode(np.array(pair, np.float32), found.format).tolist()
        limit = REACH * math.sqrt(limits.variance[at])
        shown.append(
            Mismatch(index_of(found, *at), *pair, codes[0], codes[1], limit * (limit > 1e-37), found.name)
        )
    return tuple(shown), count


def errors_on_grid(limits: Limits, is_by_element: bool) -> tuple[Grid, Array]:
    """In units of the elements' limits. If elements fail, only theirs are kept, so that the shape is theirs."""
    found, used = limits.found, limits.squared_sigmas().sqrt_().div_(REACH).clamp_(max=1e3)
    used = (used * (used > 1)).clamp_(max=1) if is_by_element else used
    used = used.mul_((found.values - limits.centre.to(found.values.dtype)).double().nan_to_num(1).sign())
    groups = found.shape[:-2]

    def group_name(group: int) -> str:
        return f"{found.name}{list(map(int, np.unravel_index(group, groups)))}" if groups else found.name

    def edges(extent: int) -> dict[str, list[int]]:
        return {f"a tile of {size}": list(range(size, extent, size)) for size in (128, 64, 32, 16)}

    shape = math.prod(groups), *(1, 1, *found.shape)[-2:]
    grid = Grid(
        arrange=lambda array: array.reshape(shape),
        locate=lambda group, row, column: index_of(found, group * shape[1] + row, column),
        group_noun=f"matrix of {found.name}",
        group_name=group_name,
        row_edges=edges(shape[1]),
        column_edges=edges(shape[2]),
    )
    return grid, on_host(used).reshape(shape)


def pattern(limits: Limits) -> list[str]:
    """The simplest of a few patterns that accounts for the error."""
    found, centre = limits.found, limits.centre
    is_wrong = limits.squared_sigmas() > REACH**2
    if is_wrong.any() and not found.values[is_wrong].any():
        return [f"Every wrong element of {found.name} is zero, as if it had not been written."]
    if found.format is None or centre.numel() < _FEW_COLUMNS:
        return []
    weights = 1 / (limits.variance + found.rounding_variance(centre))
    error, centre = (x.nan_to_num(0, 0, 0) for x in (found.values - centre, centre))
    # What a careful kernel's rounding leaves is no part of what is to be explained.
    noise = float((weights * (found.rounded(centre) - centre).square()).sum()) + float(
        (weights * limits.variance).sum()
    )
    total = float((weights * error.square()).sum())
    for place, axes in (("", (0, 1)), ("row", (1,)), ("column", (0,))):
        if (length := math.prod(centre.shape[axis] for axis in axes)) < _FEW_COLUMNS:
            continue
        for kind, basis in (("gain", centre), ("offset", torch.ones_like(centre))):
            sizes = (weights * basis.square()).sum(axes, keepdim=True) + _TINY
            fitted = (weights * basis * error).sum(axes, keepdim=True) / sizes
            explained = float((fitted.square() * sizes).sum())
            is_beyond_chance = explained > 2 * total / length + REACH**2
            if is_beyond_chance and explained >= _CLEAR_SHARE * (total - noise):
                low, high = (f"{float(x) + (kind == 'gain'):.5g}" for x in fitted.aminmax())
                how = f"a {kind} for each {place}, from {low} to {high}" if place else f"one {kind}, of {low}"
                return [f"The error of {found.name} is mostly {how.replace('a offset', 'an offset')}."]
    return [f"The error of {found.name} is no gain or offset, of the whole or of its rows or columns."]
