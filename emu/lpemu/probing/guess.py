"""The space of models that a fit searches, as one flat record, and the moves between them."""

import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, Literal, NamedTuple, get_args

from lpemu.formats.record import get_format
from lpemu.probing.experiment import Experiment
from lpemu.targets.product import SCALINGS, SUBNORMAL_OPERANDS
from lpemu.targets.record import Unit
from lpemu.targets.rules import (
    MOST_BITS,
    AdderTree,
    AlignedSum,
    Cut,
    ExactSum,
    FmaChain,
    LateC,
    OnesComplementPairs,
    Rule,
)

CUTS: tuple[Cut, ...] = get_args(Cut)
# AlignedSum counts three times: c is a term, or joins the groups' merged sum, or meets them one by one.
Family = Literal["fma", "exact", "tree", "ones-complement", "aligned", "merged", "unmerged"]
_LATE = ("merged", "unmerged")
_ALIGNED = ("aligned", *_LATE)


class Guess(NamedTuple):
    """The fields of a Unit and of every rule. Those that the family lacks wait for a move that needs them."""

    family: Family
    step: int = 16
    bits: int = 24
    cut: Cut = "toward_zero"
    rounding: Cut = "nearest_even"
    result_bits: int | None = None
    lowest_exponent: int | None = None
    groups: int = 1
    interleaved: bool = False
    presum: int = 1
    products_overflow: bool = False
    late_cut: Cut = "down"
    sum_bits: int = 32
    c_bits: int = 24
    c_drop: int | None = None
    total_bits: int | None = None
    join_bits: int | None = None
    # Register layouts permute the bits of k. Entry n is the bit of k that counts 2^n in the order of use.
    k_bits: tuple[int, ...] = ()
    widen_to: str | None = None
    partial_k: int | None = None
    scaling: Any = "products"
    subnormal_operands: Any = "keep"
    flush_sums: bool = False
    negative_zero: bool = False
    nan: int = 0x7FC00000
    operand_nan: int | None = None


# A change of several fields at once.
Move = dict[str, Any]


def _rule(guess: Guess) -> Rule:
    if guess.family == "fma":
        return FmaChain()
    if guess.family == "exact":
        return ExactSum(guess.step, guess.rounding)
    if guess.family == "tree":
        return AdderTree(2 if guess.step <= 2 else 4)
    if guess.family == "ones-complement":
        return OnesComplementPairs()
    late, groups = None, guess.groups if guess.family in _LATE else 1
    if guess.family in _LATE:
        merge = guess.family == "merged"
        widths = guess.sum_bits, guess.c_bits, guess.c_drop, guess.total_bits
        late = LateC(guess.late_cut, merge, *widths, guess.join_bits if merge and groups > 1 else None)
    return AlignedSum(
        guess.step,
        guess.bits,
        guess.cut,
        guess.rounding,
        guess.result_bits,
        guess.lowest_exponent,
        late,
        groups,
        guess.interleaved and groups > 1,
        guess.presum,
        guess.products_overflow,
    )


@functools.lru_cache(maxsize=1024)
def _order(k_bits: tuple[int, ...]) -> tuple[int, ...]:
    moved = max((n + 1 for n, bit in enumerate(k_bits) if bit != n), default=0)
    order = [sum((turn >> n & 1) << k_bits[n] for n in range(moved)) for turn in range(1 << moved)]
    return tuple(order) if moved else ()


def unit_for(guess: Guess, experiment: Experiment) -> Unit | None:
    """None if the fields contradict each other."""
    try:
        unit = Unit(
            tuple(dict.fromkeys((experiment.a_format, experiment.b_format))),
            _rule(guess),
            accumulator=experiment.accumulator,
            order=_order(guess.k_bits),
            widen_to=guess.widen_to,
            partial_k=guess.partial_k,
            scale_block=experiment.scale_block,
            scale_formats=(experiment.scale_format,),
            scaling=guess.scaling if experiment.scale_block else "products",
            subnormal_operands=guess.subnormal_operands,
            flush_sums=guess.flush_sums,
            negative_zero=guess.negative_zero,
            nan=guess.nan,
            operand_nan=guess.operand_nan,
        )
    except ValueError:
        return None
    only_float32 = guess.family in ("tree", "ones-complement") and experiment.accumulator != "fp32"
    return None if only_float32 or experiment.k % unit.depth else unit


def _each(name: str, values: Sequence[Any]) -> list[Move]:
    return [{name: value} for value in values]


def _around(value: int, least: int = 1, most: int = MOST_BITS) -> list[int]:
    return sorted(
        {min(max(value + sign * step, least), most) for step in (1, 2, 3, 5, 8, 12) for sign in (1, -1)}
    )


class Space:
    """The moves that make sense for one experiment. `nans` are the NaN bits that the device gave most."""

    def __init__(self, experiment: Experiment, nans: Sequence[int]) -> None:
        self.experiment, self.nans, k = experiment, nans, experiment.k
        self.lengths = [length for length in range(1, k + 1) if k % length == 0]
        self.rising = tuple(range((k & -k).bit_length() - 1))
        self.accumulator = get_format(experiment.accumulator)
        narrow = max(get_format(format).bits for format in (experiment.a_format, experiment.b_format)) <= 8
        self.widenings = [None, "fp16", "fp32"] if narrow else [None, "fp32"]

    def starts(self) -> Iterator[Guess]:
        block = self.experiment.scale_block
        for family, partial_k in itertools.product(
            get_args(Family), (None, block or self.lengths[-1], 16, 32)
        ):
            for step in (4, 16, 32) if family in ("exact", *_ALIGNED) else (4,):
                scaling = "a_then_b" if family == "fma" else "products"
                yield Guess(
                    family, step, k_bits=self.rising, partial_k=partial_k, scaling=scaling, nan=self.nans[0]
                )
        for step, size in itertools.product((16, 32, 64, 128), (4, 8, 16, 32)):
            if step > size:
                yield Guess(
                    "merged",
                    step,
                    13,
                    groups=step // size,
                    join_bits=24,
                    k_bits=self.rising,
                    nan=self.nans[0],
                )
        for presum, step in itertools.product((16, 32) if block else (), self.lengths[-3:]):
            yield Guess("aligned", step, 32, presum=presum, k_bits=self.rising, nan=self.nans[0])

    def _with_step(self, guess: Guess, step: int) -> Move:
        return {"step": step, "partial_k": guess.partial_k and max(guess.partial_k, step)}

    def _reorderings(self, guess: Guess) -> list[tuple[int, ...]]:
        """Each way of taking one bit of k out and putting it back elsewhere, or of swapping two."""
        orders = []
        for source, destination in itertools.permutations(range(len(guess.k_bits)), 2):
            moved, swapped = list(guess.k_bits), list(guess.k_bits)
            moved.insert(destination, moved.pop(source))
            swapped[source], swapped[destination] = swapped[destination], swapped[source]
            orders += [tuple(moved), tuple(swapped)]
        return list(dict.fromkeys(orders))

    def _regroupings(self, guess: Guess) -> list[Move]:
        """Halve or double the step or its groups, along any bit of k."""
        moves = []
        for step, groups in itertools.product(
            (guess.step // 2, guess.step, guess.step * 2),
            {max(guess.groups // 2, 1), guess.groups, guess.groups * 2},
        ):
            if (
                (step, groups) == (guess.step, guess.groups)
                or step < groups
                or (groups != guess.groups and guess.family not in _LATE)
            ):
                continue
            edge = (
                min(step // groups, guess.step // guess.groups)
                if groups != guess.groups
                else min(step, guess.step)
            )
            for bit in guess.k_bits:
                order = [other for other in guess.k_bits if other != bit]
                order.insert(edge.bit_length() - 1, bit)
                moves.append(
                    self._with_step(guess, step)
                    | {"groups": groups, "interleaved": False, "k_bits": tuple(order)}
                )
        return moves

    def _grouping(self, guess: Guess) -> list[Move]:
        counts = [count for count in self.lengths if guess.step % count == 0]
        return [{"groups": count, "interleaved": way} for count in counts for way in (False, True)]

    def shapes(self, guess: Guess) -> list[Move]:
        """Moves that change what is added to what. The other fields seldom survive them unchanged."""
        moves = _each("family", get_args(Family)) + _each("partial_k", [None, *self.lengths])
        moves += [self._with_step(guess, step) for step in self.lengths]
        if guess.family in _LATE:
            size = guess.step // guess.groups
            moves += self._grouping(guess)
            if guess.groups == 1 or not guess.join_bits:
                joined = {"family": "merged", "join_bits": max(guess.c_bits, guess.bits)}
                moves += [joined | {"groups": guess.groups * n, "step": guess.step * n} for n in (1, 2, 4)]
            moves += [
                self._with_step(guess, step) | {"groups": step // size}
                for step in self.lengths
                if step >= size
            ]
        elif guess.family == "aligned":
            late = {"c_bits": guess.bits, "late_cut": guess.cut}
            moves += [{"family": family, "groups": groups} | late for family in _LATE for groups in (1, 2)]
        if block := self.experiment.scale_block:
            partials = [length for length in self.lengths if block % length == 0]
            moves += [
                {"scaling": scaling, "partial_k": length, "step": min(guess.step, length)}
                for scaling in SCALINGS
                for length in partials[-2:]
            ]
            moves += [{"scaling": "products", "partial_k": None}]
            if guess.family in _ALIGNED:
                moves += [
                    {"presum": size, "step": step, "bits": bits}
                    for size in (1, 16, 32)
                    for step in self.lengths[-4:]
                    for bits in (guess.bits, 32)
                ]
        return moves

    def jolts(self, guess: Guess) -> list[Move]:
        """Moves out of a model that no single move improves."""
        names = ("shape", "step and order", "cut", "late_cut", "rounding")
        return [move for name in names for move in self.moves(guess, name)]

    def coordinates(self, guess: Guess) -> Iterator[str]:
        """The names of the kinds of move that can matter, those with the broadest effect first."""
        aligned, late = guess.family in _ALIGNED, guess.family in _LATE
        yield from ("bits", "cut", "result_bits") if aligned else ()
        yield from ("rounding",) if aligned or guess.family == "exact" else ()
        yield from ("c_bits", "late_cut", "sum_bits") if late else ()
        yield from ("join_bits",) if guess.family == "merged" and guess.groups > 1 else ()
        yield from ("shape", "operands", "order", "step and order")
        yield from ("c_drop", "total_bits") if late else ()
        yield "zeros"
        yield from ("limits",) if aligned else ()

    def moves(self, guess: Guess, coordinate: str) -> list[Move]:
        match coordinate:
            case "bits":
                widths = _around(guess.bits, 2)
                return _each("bits", widths) + [{"bits": bits, "c_bits": bits} for bits in widths]
            case "c_bits" | "sum_bits":
                return _each(coordinate, _around(getattr(guess, coordinate)))
            case "join_bits":
                return _each(coordinate, [None, *_around(guess.join_bits or guess.bits)])
            case "cut" | "late_cut":
                return _each(coordinate, CUTS) + [{"cut": cut, "late_cut": cut} for cut in CUTS]
            case "rounding":
                return _each("rounding", CUTS)
            case "result_bits":
                most = self.accumulator.mantissa_bits - 1
                like_terms = min(guess.bits, most)
                moves = _each(coordinate, [None, *_around(guess.result_bits or like_terms, 1, most)])
                return moves + [{"result_bits": like_terms, "rounding": rounding} for rounding in CUTS]
            case "c_drop":
                return _each(coordinate, [None, *range(8, MOST_BITS + 1)])
            case "total_bits":
                # Either cut can stand in for the other on all but a few sums.
                widths = [guess.sum_bits + change for change in (-1, 0, 1, 2, 4)]
                traded: list[Move] = [
                    {"total_bits": total, "sum_bits": width} for total in widths[:3] for width in widths
                ]
                traded += [{"total_bits": None, "sum_bits": guess.total_bits or guess.sum_bits}]
                return _each(coordinate, [None, *range(8, MOST_BITS + 1)]) + traded
            case "shape":
                return self.shapes(guess)
            case "operands":
                return _each("widen_to", self.widenings) + _each("subnormal_operands", SUBNORMAL_OPERANDS)
            case "order":
                return _each("k_bits", self._reorderings(guess))
            case "step and order":
                return self._regroupings(guess)
            case "zeros":
                return [
                    {"flush_sums": flush, "negative_zero": sign}
                    for flush in (False, True)
                    for sign in (False, True)
                ]
            case "nans":
                return [
                    {"nan": nan, "operand_nan": other} for nan in self.nans for other in (None, *self.nans)
                ]
        least = self.accumulator.min_exponent
        return _each("products_overflow", [False, True]) + _each(
            "lowest_exponent", [None, *range(least - 20, least + 1)]
        )

    def simplifications(self, guess: Guess) -> Iterator[Move]:
        """Moves toward the plainest of the models that the data cannot tell apart."""
        yield from ({"family": family} for family in ("fma", "exact", "aligned"))
        yield {"k_bits": self.rising}
        yield {"k_bits": self.rising, "interleaved": not guess.interleaved}
        optional = "partial_k result_bits lowest_exponent groups presum products_overflow"
        optional += " c_drop total_bits join_bits widen_to"
        for name in (*optional.split(), "subnormal_operands", "flush_sums", "negative_zero"):
            yield {name: Guess._field_defaults[name]}
        for order in self._reorderings(guess):
            if order < guess.k_bits:
                yield {"k_bits": order}
