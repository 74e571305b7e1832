"""The tests of one output.

Every element is held to the variance that was followed through the reference. Where that is float32's alone, this
is tight, and it is all. Roundings to 16 bits leave more room, so rows, columns and the whole are then also tested
for the size of their errors and for a gain. How far their errors move together is learnt from a few sampled kernels.
"""

import copy
import math
from collections.abc import Callable
from typing import NamedTuple

import torch

from lpemu.formats.devices import Tensor
from lpemu.judge import constants
from lpemu.judge.noise import sigmas
from lpemu.kinds.op.follow.values import REACH
from lpemu.kinds.op.judging.found import Found, all_finite

# The axes over which each test sums.
_AXES = {"rows": (1,), "columns": (0,), "whole": (0, 1)}
# A sampled error counts for at most this many σ, so that no few elements widen the limits of all.
_MOST_SIGMAS = 10
# A spread that is known from a few samples alone may be this many times too small: P(|t₄| > 4 · 4.9) is 4·10⁻⁵.
_FEW_SAMPLES = 4
_TINY = 1e-300


class Test(NamedTuple):
    # The share of its limit that each row, each column or the whole uses: [rows, 1], [1, columns] or [1, 1].
    used: Tensor
    # Takes the flat place of one of those. In the answer, {row} stands for the name of its row.
    detail: Callable[[int], str]


def _sums(x: Tensor) -> dict[str, Tensor]:
    rows = x.sum(1, keepdim=True)
    return {"rows": rows, "columns": x.sum(0, keepdim=True), "whole": rows.sum(0, keepdim=True)}


def _finite(x: Tensor) -> Tensor:
    return x if all_finite(x) else x.nan_to_num(0, 0, 0)


class Spread:
    """What sampled kernels show of an output's errors. Its memory does not grow with their number."""

    def __init__(self, found: Found, centre: Tensor, variance: Tensor) -> None:
        self._found, self._centre, self.count = found, centre, 0
        self._golden, self._per_sigma = found.rounded(centre), variance.rsqrt()
        # A kernel's output may differ from the rounded truth by two roundings.
        noise = found.rounding_variance(centre).mul_(2).add_(variance)
        # The weights that best show a gain.
        self.direction = torch.div(_finite(centre), noise, out=noise)
        self.information = _sums(self.direction * _finite(centre))
        self.squares = torch.zeros_like(variance)
        self.gains, self.overlaps, self.sizes = (
            dict.fromkeys(_AXES, 0.0 * variance[:1, :1]) for _ in range(3)
        )
        self._last: tuple[Tensor, dict[str, Tensor]] | None = None

    def gain_sums(self, values: Tensor, is_spare: bool = False) -> dict[str, Tensor]:
        error = values.sub_(self._golden) if is_spare else values - self._golden
        return _sums(error.mul_(self.direction).nan_to_num_(0, 0, 0))

    def add(self, sample: Tensor) -> None:
        self.count += 1
        for name, total in self.gain_sums(self._found.rounded(sample), True).items():
            self.gains[name] = self.gains[name] + total**2
        error = (sample - self._centre).mul_(self._per_sigma).nan_to_num_(0, 0, 0)
        self.squares.addcmul_(error, error)
        error.clamp_(-_MOST_SIGMAS, _MOST_SIGMAS)
        sizes = {
            name: torch.linalg.vector_norm(error, dim=axes, keepdim=True) ** 2 for name, axes in _AXES.items()
        }
        if self._last is not None:
            for name, overlap in _sums(self._last[0].mul_(error)).items():
                self.overlaps[name] = self.overlaps[name] + overlap**2
                self.sizes[name] = self.sizes[name] + sizes[name] * self._last[1][name]
        self._last = error, sizes

    def widening(self) -> Tensor:
        """How much the samples exceed each element's variance, which takes its terms' errors to be unrelated."""
        squares = self.squares / self.count
        moved = torch.count_nonzero(squares).clamp(min=1)
        usual = constants.WORST_BINADE**2 * squares.clamp(max=_MOST_SIGMAS**2).sum() / moved
        return squares.clamp_(min=max(float(usual), 1))

    def freedom(self, counts: dict[str, Tensor]) -> dict[str, Tensor]:
        """Two unrelated errors with d degrees of freedom meet at a squared cosine of 1/d."""
        inverse = {}
        for name in _AXES:
            overlaps, sizes = self.overlaps[name], self.sizes[name]
            usual = overlaps.sum() / (sizes.sum() + _TINY) if sizes.any() else 1
            inverse[name] = torch.maximum(overlaps / (sizes + _TINY), 1 / counts[name].clamp(min=1)).clamp(
                min=usual
            )
        for name in ("rows", "columns"):
            shares = counts[name] / counts["whole"].clamp(min=1)
            inverse["whole"] = torch.maximum(inverse["whole"], (inverse[name] * shares**2).sum())
        return {name: 1 / x for name, x in inverse.items()}

    def gain_limits(self) -> dict[str, Tensor]:
        """For the sums of `gain_sums`. With unrelated errors their variance would be `information`."""
        limits, count = {}, max(self.count, 1)
        for name in _AXES:
            # Errors that a row or a column shares are seen in many of them, and so are known well.
            parts = _AXES if name == "whole" else (name,)
            seen = max(float(self.gains[x].sum()) for x in parts if x != "whole")
            usual = constants.WORST_BINADE**2 * max(
                seen / count / (float(self.information["whole"]) + _TINY), 1
            )
            base = (self.information[name] * usual + _TINY).sqrt()
            excess = ((self.gains[name] / count).sqrt() / base * constants.WORST_BINADE).clamp(min=1)
            limits[name] = sigmas(base.numel()) * base * excess * excess.clamp(max=_FEW_SAMPLES)
        return limits


class Limits:
    def __init__(
        self, found: Found, centre: Tensor, variance: Tensor, spread: Spread | None = None, drift: float = 0.0
    ) -> None:
        """`drift` is a gain that a careful kernel may have throughout."""
        self.found, self.centre, self.variance, self.spread = found, centre, variance, spread
        self._drift = drift
        self._size_limits: dict[str, Tensor] = {}
        self.gain_limits: dict[str, Tensor] = {}
        if spread is None:
            return
        self.gain_limits = {
            name: x + drift * spread.information[name] for name, x in spread.gain_limits().items()
        }
        if spread.count:
            # Where no sample moves, the errors are float32's, and those may have one sign.
            self.variance, self._moved = spread.widening().mul_(variance), spread.squares.sign()
            self._counts = _sums(self._moved)
            for name, freedom in spread.freedom(self._counts).items():
                # Laurent and Massart (2000), lemma 1.
                tail = math.log(freedom.numel() / constants.FALSE_ALARM) / freedom
                self._size_limits[name] = 1 + 2 * tail.sqrt() + 2 * tail

    def moved(self, shift: Tensor, noise: Tensor) -> "Limits":
        """For a kernel that has this error, and noise of this variance beside it."""
        moved, drift = copy.copy(self), self._drift
        moved.centre, moved.variance = self.centre + shift, self.variance + noise
        moved.spread = Spread(self.found, moved.centre, moved.variance)
        # The gain may differ from the replay's, and keeps any room that it had.
        shared = _sums(moved.spread.direction * shift)
        for name, limit in (own := moved.spread.gain_limits()).items():
            before = (
                drift
                if self.spread is None
                else self.gain_limits[name] / (self.spread.information[name] + _TINY)
            )
            own[name] = (
                limit
                + before * moved.spread.information[name]
                + constants.STRENGTH_DOUBT * shared[name].abs()
            )
        moved.gain_limits = own
        return moved

    def squared_sigmas(self, values: Tensor | None = None) -> Tensor:
        return self.found.squared_sigmas(self.centre, self.variance, values)

    def tests(self, values: Tensor | None = None) -> dict[str, Test]:
        """Of the kernel's output, or of other values in its place."""
        squares = self.squared_sigmas(values)
        broken = squares.isinf().sum(1, keepdim=True) if not all_finite(squares) else squares.new_zeros(1, 1)
        worst, column = squares.nan_to_num_(0, 0).max(1, keepdim=True)
        tests = {
            "non-finite": Test(
                torch.where(broken > 0, math.inf, 0), lambda _: f"{int(broken.sum()):,} misplaced Inf or NaN"
            ),
            "elements": Test(
                worst.sqrt() / REACH,
                lambda row: f"{self._off(float(worst[row]))} in column {int(column[row])} of {{row}}",
            ),
        }
        if self._size_limits:
            for name, total in _sums(squares.mul_(self._moved)).items():
                tests[name] = self._size_test(name, total / self._counts[name].clamp(min=1))
        if self.spread is not None:
            for name, total in self.spread.gain_sums(self.found.values if values is None else values).items():
                tests["gain" if name == "whole" else f"{name[:-1]} gain"] = self._gain_test(name, total)
        return tests

    def _off(self, squares: float) -> str:
        if self.found.format is None:
            return "a wrong number" if squares > REACH**2 else "no wrong number"
        return f"{math.sqrt(squares):.1f}σ" if squares < 1e8 else "over 10,000σ"

    def _size_test(self, name: str, squares: Tensor) -> Test:
        return Test(
            (squares / self._size_limits[name]).sqrt(),
            lambda at: f"RMS {self._off(float(squares.flatten()[at]))} in {_place(name, at)}",
        )

    def _gain_test(self, name: str, total: Tensor) -> Test:
        assert self.spread is not None
        scale, limit = self.spread.information[name].flatten() + _TINY, self.gain_limits[name].flatten()
        return Test(
            total.abs() / self.gain_limits[name],
            lambda at: (
                f"{1 + float(total.flatten()[at] / scale[at]):.5f} in {_place(name, at)}; "
                f"allowed 1 ± {float(limit[at] / scale[at]):.2g}"
            ),
        )


def _place(name: str, at: int) -> str:
    return {"rows": "{row}", "columns": f"column {at}", "whole": "the whole output"}[name]


def margin(tests: dict[str, Test]) -> float:
    return max(float(test.used.max()) for test in tests.values())
