"""The errors of a matrix product's sums, in float32 and in coarser accumulators."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from lpemu.core.prediction import Form, Statement
from lpemu.formats.arrays import Array
from lpemu.formats.convert import cast
from lpemu.formats.devices import Device, Tensor, library_of, on_host, pieces, rounded, step
from lpemu.formats.panels import Panels
from lpemu.formats.record import BF16, FP16, FP32, Format
from lpemu.judge import constants
from lpemu.judge.noise import finite
from lpemu.targets.catalogue import TARGETS
from lpemu.targets.matmul import Operand, multiply
from lpemu.targets.record import Unit
from lpemu.targets.rules import AlignedSum, LateC

# A running sum is looked at this many times on its way.
_CHECKPOINTS = 4
_SUMS_AT_ONCE = 1 << 21


def product_and_running(a: Tensor, b: Tensor | Panels) -> tuple[Tensor, Tensor]:
    """a @ b, and the mean size of its running sum, from whichever end makes that larger."""
    xp, length, totals = library_of(a), -(-len(b) // _CHECKPOINTS), list[Tensor]()
    for at in (slice(first, first + length) for first in range(0, len(b), length)):
        part = b.part(at).after(a[:, at]) if isinstance(b, Panels) else a[:, at] @ b[at]
        totals.append(totals[-1] + part if totals else part)
    rising, falling = abs(totals[-1]), abs(totals[-1])
    for total in totals[:-1]:
        rising += abs(total)
        falling += abs(totals[-1] - total)
    return totals[-1], xp.maximum(rising, falling) * (1 / len(totals))


def cut_by_matrix_unit(running: Tensor, squares: Tensor, count: Tensor) -> Tensor:
    """A bound on what a matrix unit's float32 sum of `count` products loses, given the sum of their squares.

    Each step truncates its result, and each product is cut toward zero. The products' cuts cancel, unless
    one sign prevails among them.
    """
    xp = library_of(running)
    root = xp.sqrt(squares)
    prevailing = xp.where(squares > 0, xp.clip(running / (count**0.5 * root), 0, 1), 0)
    return (running + root) * (count * prevailing + (count / 4 + 8)) * constants.CUT_PER_PRODUCT


class Accumulator(NamedTuple):
    rule: AlignedSum
    # The sum moves to float32 after this many products. With 0 it never does.
    promote_every: int = 0
    # FlashAttention takes the keys from the last to the first.
    falling: bool = False

    @property
    def form(self) -> Form:
        return Form("coarse-accumulator", self, exact=False, grain=2.0**-self.rule.bits)


def aligned_rule(target: str, format: str = "e4m3fn") -> AlignedSum:
    rule = next(unit.rule for unit in TARGETS[target].units if format in unit.formats)
    assert isinstance(rule, AlignedSum)
    return rule


# CK reports that MI450 floors the 128 products of an instruction to multiples of 2^(e − 13), where e is frexp's
# exponent of the largest. That e lies up to 2 above the exponent that a rule aligns to, so 11 to 13 bits stay.
_FLOORING = [AlignedSum(128, bits, "down", "nearest_even", late_c=LateC()) for bits in (14, 13, 12, 11)]
# What a unit for narrow products may be, where no silicon says: those, gfx950's, or one that cuts toward zero.
_UNMEASURED = [
    *_FLOORING,
    aligned_rule("gfx950"),
    AlignedSum(32, 13, "toward_zero", "nearest_even", late_c=LateC()),
]


def coarse_forms(length: int, may_fall: bool = False) -> list[Form]:
    """For sums of this many products. A sum that is split among blocks is promoted at the end of each share."""
    runs = [0, *(run for run in (32, *(128 << n for n in range(7))) if run < length)]
    accumulators = (
        *(Accumulator(aligned_rule("sm90"), run) for run in runs),
        *(Accumulator(aligned_rule("sm89"), run) for run in runs[:3]),
        *(Accumulator(aligned_rule(gpu), falling=True) for gpu in ("sm90", "sm89") if may_fall),
        *map(Accumulator, (aligned_rule("gfx950"), *_FLOORING)),
    )
    return [accumulator.form for accumulator in accumulators]


def as_operand(x: Tensor, format: Format) -> Array:
    return cast(on_host(finite(x)), format, saturate=True)


def coarse_error(
    a: Tensor, b: Tensor | Panels, formats: tuple[Format, Format], accumulator: Accumulator
) -> Array:
    """What the accumulator adds to a @ b, once the operands are rounded to `formats`."""
    unit = Unit(tuple(dict.fromkeys(format.name for format in formats)), accumulator.rule)
    left = as_operand(a, formats[0])
    right = (
        b.each(lambda x: as_operand(x, formats[1])) if isinstance(b, Panels) else as_operand(b, formats[1])
    )
    put, runs = Device().put, pieces(len(right), right.shape[1], _SUMS_AT_ONCE // 8)
    error = -np.asarray(sum(put(left[:, at]) @ put(right[at]) for at in runs))
    if accumulator.falling:
        left, right = left[:, ::-1], right[::-1]
    run = min(accumulator.promote_every or len(b), len(b))
    chunk = run * max(1, _SUMS_AT_ONCE // error.size)
    for first in range(0, len(b), chunk):
        lefts, rights = _in_runs(left[:, first : first + chunk], right[first : first + chunk], run)
        error += multiply(unit, Operand(lefts, formats[0]), Operand(rights, formats[1])).sum(0, np.float64)
    return error


def _in_runs(a: Array, b: Array, run: int) -> tuple[Array, Array]:
    """[runs, rows, run] and [runs, run, columns], padded with zeros."""
    if padding := -len(b) % run:
        a = np.concatenate([a, np.zeros((len(a), padding), a.dtype)], axis=1)
        b = np.concatenate([b, np.zeros((padding, b.shape[1]), b.dtype)])
    return a.reshape(len(a), -1, run).swapaxes(0, 1), b.reshape(-1, run, b.shape[1])


class NarrowSum(NamedTuple):
    """Runs of products are summed in float32. These parts, their running total or both are held in 16 bits."""

    format: Format
    run: int
    rounds_parts: bool
    rounds_total: bool
    # If set, part n takes every `turns`-th run, from the n-th on.
    turns: int = 0

    def total(self, runs: Sequence[Tensor], narrowed: Callable[[Tensor], Tensor]) -> Tensor:
        """The sum of the runs' sums. `narrowed` does each rounding."""
        parts = [sum(runs[first :: self.turns]) for first in range(self.turns)] if self.turns else runs
        total: Tensor = 0
        for done, part in enumerate(parts, 1):
            total = total + (narrowed(part) if self.rounds_parts else part)
            # The last rounding is the output's.
            total = narrowed(total) if self.rounds_total and done < len(parts) else total
        return total

    def product(self, a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
        """a @ b, and the variance that the roundings give it."""
        variance: Tensor = 0

        def narrowed(x: Tensor) -> Tensor:
            nonlocal variance
            variance = variance + step(x, self.format) ** 2 / 12
            return rounded(x, self.format)

        total = self.total(_Runs(a, b, range(0, len(b), self.run), self.run), narrowed)
        return total, variance + library_of(total).zeros_like(total)


@dataclass(frozen=True)
class _Runs(Sequence[Tensor]):
    """The runs' sums, each made when it is read, so that memory does not grow with their number."""

    a: Tensor
    b: Tensor
    starts: range
    run: int

    def __len__(self) -> int:
        return len(self.starts)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(k := self.starts[index], range):
            return replace(self, starts=k)
        return self.a[:, k : k + self.run] @ self.b[k : k + self.run]


def coarse_statement(statement: Statement, unit: Unit, promote_every: int) -> Statement:
    """Adds what a recipe's unit leaves open about sums of narrow products."""
    rule, own, near = unit.rule, [], []
    if isinstance(rule, AlignedSum) and rule.bits < FP32.mantissa_bits:
        own = [Accumulator(rule, promote_every)]
        # The nearest model that a probe found for a unit that none fits may be a few bits off.
        near = [
            Accumulator(replace(rule, bits=max(rule.bits + off, 2)), promote_every) for off in (-2, -1, 1)
        ]
    if not (own or unit.evidence == "assumed"):
        return statement
    # No report has an AMD unit cut its running sum, as Hopper's does.
    unknown = [*map(Accumulator, _UNMEASURED), *near] if unit.evidence == "assumed" else []
    return statement._replace(
        accepts=statement.accepts | (set() if unknown else {"coarse-accumulator"}),
        accumulator=tuple(x.form for x in own),
        unknown=tuple(x.form for x in unknown),
    )


def sixteen_bit_formats(*formats: Format) -> list[Format]:
    """The 16-bit formats that a kernel with these operands and this output might hold a value in."""
    is_narrow = any(format.bits < 16 for format in formats)
    return [format for format in (BF16, FP16) if format in formats] or [BF16, FP16] * is_narrow
