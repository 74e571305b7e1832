"""Replays the shortcuts that a matrix product may take, and finds the one that an output shows."""

import functools
import math
from collections.abc import Callable, Container, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch

from lpemu.core.prediction import Form
from lpemu.formats.devices import Tensor, on_host, rounded
from lpemu.formats.record import BF16, TF32, Format
from lpemu.judge import constants
from lpemu.judge.likelihood import fitted_strength
from lpemu.judge.sums import Accumulator, aligned_rule, coarse_error
from lpemu.kinds.op.follow.reference import Reference, Trace
from lpemu.kinds.op.follow.run import Plan
from lpemu.kinds.op.follow.values import Value, format_of, is_16_bit
from lpemu.kinds.op.judging.found import as_rows
from lpemu.kinds.op.judging.limits import Limits

# These set the cost of the search: the tiles and the splits of a sum that are tried, and the elements looked at.
_TILES, _SPLITS, _LOOKED_AT = (16, 32, 64, 128), (16, 8, 4, 3, 2, 1), 1 << 20
# An error more than this many times that of a shortcut's coarsest form is not that shortcut's.
_FURTHEST = 4
# The noise beside a replay, in multiples of its own error. The least is for roundings that flip in a kernel.
_LEAST_DOUBT, _MOST_DOUBT = 1 / 2, constants.DOUBT_MARGIN


class Narrow(NamedTuple):
    """A sum whose parts, running total or both are held in 16 bits. It is cut into tiles, or into so many splits."""

    dtype: Any
    tile: int
    splits: int
    rounds_parts: bool
    rounds_total: bool

    def product(self, a: Tensor, b: Tensor) -> Tensor:
        length = a.shape[-1]
        tile, total = self.tile or math.ceil(length / self.splits), 0
        for first in range(0, length, tile):
            part = a[..., first : first + tile] @ b[..., first : first + tile, :]
            total = (part.to(self.dtype).double() if self.rounds_parts else part).add_(total)
            # The last rounding is the reference's own, if it has one.
            total = total.to(self.dtype).double() if self.rounds_total and first + tile < length else total
        return total


def _families(trace: Trace) -> Iterator[list[Form]]:
    """The forms of each shortcut that this reference leaves room for, the coarsest first."""
    floats = {dtype for dtype in trace.dtypes if dtype.is_floating_point}
    bytes_ = sorted((dtype for dtype in floats if dtype.itemsize == 1 and dtype.is_signed), key=str)
    if any(dtype.itemsize > 2 for dtype in floats):
        yield [Form("tf32", rounding) for rounding in ("toward_zero", "nearest_even", "nearest_away")]
    if bytes_:
        units = ("sm89", 0), ("sm90", 0), ("sm89", 128), ("sm90", 128), ("sm90", 32), ("gfx950", 0)
        accumulators = (Accumulator(aligned_rule(gpu), run) for gpu, run in units)
        yield [
            Form("coarse-accumulator", (accumulator, tuple(bytes_)), False) for accumulator in accumulators
        ]
    for half in sorted(filter(is_16_bit, floats), key=str):
        tiles = [tile for tile in _TILES if tile < trace.longest_product]
        yield [
            Form("accumulator-16-bit", Narrow(half, x, 0, parts, True))
            for x in tiles
            for parts in (False, True)
        ]
        splits = [count for count in _SPLITS if count == 1 or count * _TILES[0] <= trace.longest_product]
        yield [
            Form("splits-16-bit", Narrow(half, 0, x, True, total)) for x in splits for total in (True, False)
        ]


def _codes(x: Tensor, axis: int, dtypes: tuple[Any, ...]) -> tuple[Tensor, Tensor, Format]:
    """An operand as codes and a scale. Where it has finer scales, bf16 stands in for the codes."""
    for dtype in dtypes:
        top = torch.finfo(dtype).max
        for scale in (x.new_ones(()), x.abs().amax() / top, x.abs().amax(axis, keepdim=True) / top):
            codes = (x / scale).nan_to_num(0)
            if torch.allclose(codes.to(dtype).double(), codes, rtol=2.0**-16, atol=0):
                return codes, scale, format_of(dtype)
    return x, x.new_ones(()), BF16


def _coarse_error(a: Tensor, b: Tensor, accumulator: Accumulator, dtypes: tuple[Any, ...]) -> Tensor:
    if a.ndim > 2:
        return torch.stack([_coarse_error(*pair, accumulator, dtypes) for pair in zip(a, b, strict=True)])
    (left, row_scales, first), (right, column_scales, second) = _codes(a, 1, dtypes), _codes(b, 0, dtypes)
    formats = (BF16, BF16) if BF16 in (first, second) else (first, second)
    error = coarse_error(on_host(left), on_host(right), formats, accumulator)
    return torch.from_numpy(error).to(a.device) * row_scales * column_scales


def _product(form: Form, a: Value, b: Value, function: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
    left, right = a.x.double(), b.x.double()
    if form.shortcut == "tf32" and a.dtype.itemsize > 2:
        nudge = 1 + 2.0**-40 * (form.how == "nearest_away")
        return function(*(rounded(x * nudge, TF32, form.how == "toward_zero") for x in (left, right)))
    if (
        form.shortcut == "tf32"
        or function is not torch.matmul
        or not (a.is_float and left.numel() and right.numel())
    ):
        return function(left, right)
    if isinstance(form.how, Narrow):
        return form.how.product(left, right)
    assert isinstance(form.how, tuple)
    return left @ right + _coarse_error(left, right, *form.how)


class Shown(NamedTuple):
    """A shortcut as an output shows it."""

    name: str
    # What its replay adds to each output, the multiple of that which the output has, and the noise beside it.
    shifts: dict[str, Tensor]
    strength: float
    doubt: float
    # Whether the output has the replay's pattern, and not only the size of its error.
    is_confirmed: bool
    # What it leaves of the squared error.
    left: float


def shown_shortcuts(
    reference: Reference, plan: Plan, trace: Trace, limits: Limits, allowed: Container[str]
) -> list[Shown]:
    """The best form of each shortcut that fits the output of `limits`; those that are confirmed or allowed first."""
    found, every = limits.found, slice(None, None, limits.centre.numel() // _LOOKED_AT + 1)
    if not trace.longest_product or found.format is None:
        return []
    centre = limits.centre[every].nan_to_num(0, 0, 0)
    careful = limits.variance[every] + found.rounding_variance(centre)
    error = (found.values[every] - found.rounded(limits.centre[every]) * found.truncates).nan_to_num(0, 0, 0)
    error = error if found.truncates else error - centre
    is_live = (centre != 0).any(1)

    def size(x: Tensor) -> float:
        """In the median row, so that no few rows pass for a shortcut."""
        return float((x.square() / careful).mean(1)[is_live].median()) if is_live.any() else 0.0

    def energy(x: Tensor) -> float:
        return float((x.square() / careful).sum())

    def unrounded(shift: Tensor | float) -> float:
        return float(
            found.squared_sigmas(centre + shift, careful, found.values[every]).nan_to_num_(0, 0).sum()
        )

    gain = (error * centre / careful).sum() / (centre.square() / careful).sum()
    without_gain, shown = energy(error - gain * centre), []
    replaying = replace(plan, follows_errors=False, sides=dict(enumerate(trace.taken)))
    for family in _families(trace):
        fits = []
        for form in family:
            outputs = reference.run(replace(replaying, product=functools.partial(_product, form))).outputs
            if any(
                name not in outputs or outputs[name].x.shape != x.x.shape for name, x in trace.outputs.items()
            ):
                continue
            shifts = {
                name: as_rows(outputs[name].x - value.x).nan_to_num_(0, 0, 0)
                for name, value in trace.outputs.items()
                if value.is_float
            }
            shift = shifts[found.name][every]
            if not (own := size(shift)) or size(error) > _FURTHEST**2 * (own + 1):
                if form is family[0]:
                    break
                continue
            with np.errstate(all="ignore"):
                strength = fitted_strength(*map(on_host, (shift, error, careful)))
            if abs(strength - 1) <= 1 / 2:
                strength = 1.0 if form.exact else strength
                rest, left = size(error - strength * shift), energy(error - strength * shift)
                doubt = math.sqrt(2 * max(rest - 1, 0) / own) if form.exact else _MOST_DOUBT
                doubt = min(max(doubt, _LEAST_DOUBT), _MOST_DOUBT)
                # A replay may repeat the output's own rounding, which is no evidence for it.
                is_confirmed = left < without_gain and unrounded(strength * shift) < unrounded(0) / (
                    1 + form.exact
                )
                fits.append(Shown(form.shortcut, shifts, strength, doubt, is_confirmed, left))
            elif own / _FURTHEST <= size(error) - 1 <= own * 2:
                fits.append(
                    Shown(
                        form.shortcut,
                        shifts,
                        0,
                        _MOST_DOUBT,
                        False,
                        energy(error) + abs(math.log(own / size(error))),
                    )
                )
            fits = sorted(fits, key=lambda fit: fit.left)[:1]
        shown += fits
    return sorted(shown, key=lambda fit: (not (fit.is_confirmed or fit.name in allowed), fit.left))


def with_shortcut(limits: Limits, shortcut: Shown) -> Limits:
    """Round the replay. Its noise has the size of the replay's error in each row, and the shape of a careful one's."""
    shift, shape = shortcut.shifts.get(limits.found.name), limits.variance
    if shift is None or not shift.any():
        return limits
    shape = shape + limits.found.rounding_variance(limits.centre).mean(1, keepdim=True)
    shares = shift.square() / shape
    usual = torch.maximum(shares.mean(1, keepdim=True), shares.mean(0, keepdim=True))
    noise = shares.add_(usual).mul_(shape).mul_(shortcut.doubt**2)
    return limits.moved(shortcut.strength * shift, noise)
