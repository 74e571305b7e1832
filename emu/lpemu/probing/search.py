"""The search for a model that gives a device's bits.

It descends one kind of move at a time on a few tiles with few terms, where a model that is partly right
scores better than one that is wholly wrong. Whenever a model matches all of them, the tiles that it misses
among the rest join them. Where descent stalls, it starts again from another shape.
"""

import itertools
import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from lpemu.formats.arrays import Array
from lpemu.probing.design import SPARSE_STYLES, STYLES, TILES_PER_BATCH
from lpemu.probing.experiment import Experiment, Tiles, operands
from lpemu.probing.guess import Guess, Space, unit_for
from lpemu.targets.matmul import Operand, multiply
from lpemu.targets.record import Unit

# The search gives up after this many tiles times their k, which takes some ten seconds.
_BUDGET = 100_000_000
_OVERHEAD_PER_TRIAL = 1000
# A model is tried on these many tiles in turn, and dropped as soon as it falls clearly behind.
_FIRST_PARTS = (8, 16, 24)
_SLACK, _SLACK_IN_DOTS = 1.15, 12
_COUNTEREXAMPLES = 4
_BATCHES_FOR_LAST_DESCENT = 6
_TILES_FOR_NANS = 64
_FP16_BITS = 0xFFFFE000


class _Part(NamedTuple):
    a: Operand
    b: Operand
    c: Array
    bits: Array
    is_nan: Array


def result_bits(experiment: Experiment, results: Array) -> Array:
    """The bits of float32 results, without those that an fp16 accumulator's NaN lacks."""
    bits = results.view(np.uint32)
    return bits if experiment.accumulator == "fp32" else bits & np.uint32(_FP16_BITS)


def common_nans(bits: Array) -> list[int]:
    nans, counts = np.unique(bits[np.isnan(bits.view(np.float32))], return_counts=True)
    return nans[np.argsort(-counts, kind="stable")][:4].tolist() or [Guess._field_defaults["nan"]]


class Search:
    def __init__(self, experiment: Experiment, tiles: Tiles, results: Array) -> None:
        self._experiment, self._tiles, self._bits = experiment, tiles, result_bits(experiment, results)
        self._space = Space(experiment, common_nans(self._bits))
        self._everything = self._part(slice(None))
        sparse = np.flatnonzero(np.arange(len(results)) % len(STYLES) < len(SPARSE_STYLES))
        self._parts = [
            self._part(part) for part in np.split(sparse, np.cumsum(_FIRST_PARTS))[:-1] if len(part)
        ]
        self._costs: dict[Unit, list[float]] = {}
        self._units: dict[Guess, Unit | None] = {}
        self._spent = 0

    def _part(self, indices: Array | slice) -> _Part:
        tiles, bits = self._tiles.take(indices), self._bits[indices]
        return _Part(*operands(self._experiment, tiles), tiles.c, bits, np.isnan(bits.view(np.float32)))

    def _unit(self, guess: Guess) -> Unit | None:
        if guess not in self._units:
            self._units[guess] = unit_for(guess, self._experiment)
        return self._units[guess]

    def _differences(self, unit: Unit, part: _Part, nan_bits: bool = False) -> Array:
        self._spent += len(part.c) * self._experiment.k + _OVERHEAD_PER_TRIAL
        modelled = multiply(unit, part.a, part.b, part.c)
        differences = result_bits(self._experiment, modelled) ^ part.bits
        return differences if nan_bits else np.where(np.isnan(modelled) & part.is_nan, 0, differences)

    def _running_costs(self, guess: Guess) -> Iterator[float]:
        """The cost so far, after each part. A miss costs more, the more bits it spoils."""
        unit, total = self._unit(guess), 0.0
        costs = [math.inf] * len(self._parts) if unit is None else self._costs.setdefault(unit, [])
        for index, part in enumerate(self._parts):
            if unit is not None and index == len(costs):
                differences = self._differences(unit, part)
                spoiled = np.frexp(differences.astype(np.float32))[1].sum()
                costs.append(np.count_nonzero(differences) + spoiled / 64)
            total += costs[index]
            yield total

    def _cost(self, guess: Guess) -> float:
        return max(self._running_costs(guess))

    def _best(self, incumbent: Guess, rivals: Iterable[Guess]) -> Guess:
        marks = list(self._running_costs(incumbent))
        for rival in rivals:
            costs = zip(self._running_costs(rival), marks, strict=True)
            if all(cost < marks[-1] and cost <= mark * _SLACK + _SLACK_IN_DOTS for cost, mark in costs):
                incumbent, marks = rival, list(self._running_costs(rival))
        return incumbent

    def _sweep(self, guess: Guess, skipped: tuple[str, ...] = ()) -> Guess:
        for coordinate in self._space.coordinates(guess):
            if coordinate not in skipped and self._cost(guess):
                guess = self._best(
                    guess, [guess._replace(**move) for move in self._space.moves(guess, coordinate)]
                )
        return guess

    def _tuned(self, guess: Guess) -> Guess:
        """A quick look at what a shape is worth."""
        return self._sweep(
            guess, ("shape", "order", "step and order", "c_drop", "total_bits", "zeros", "limits")
        )

    def misses(self, guess: Guess) -> Array:
        """How many dot products of each tile the model gets wrong. Any NaN matches any NaN."""
        unit = self._unit(guess)
        assert unit is not None
        return np.asarray(np.count_nonzero(self._differences(unit, self._everything), axis=(1, 2)))

    def _descend(self, guess: Guess) -> Guess:
        """Ends with a cost of zero only if the model matches every tile."""
        while True:
            if not self._cost(guess):
                misses = self.misses(guess)
                if not misses.any():
                    return guess
                worst = np.argsort(-misses, kind="stable")[:_COUNTEREXAMPLES]
                self._parts.append(self._part(worst[misses[worst] > 0]))
            better = self._sweep(guess)
            if better == guess or (self._spent > 2 * _BUDGET and self._cost(better)):
                return better
            guess = better

    def _beginnings(self) -> list[Guess]:
        starts = sorted(filter(self._unit, self._space.starts()), key=self._cost)
        leaders: dict[tuple[str, bool, int, bool], Guess] = {}
        for start in starts:
            leaders.setdefault(
                (start.family, bool(start.partial_k), start.presum, bool(start.join_bits)), start
            )
        return sorted(map(self._tuned, leaders.values()), key=self._cost)

    def _simplest(self, guess: Guess) -> Guess:
        seen = {self._unit(guess)}
        while True:
            for move in self._space.simplifications(guess):
                simpler = guess._replace(**move)
                if self._unit(simpler) not in seen and not any(self._running_costs(simpler)):
                    seen.add(self._unit(simpler))
                    if not self.misses(simpler).any():
                        guess = simpler
                        break
            else:
                return guess

    def run(self, hints: Iterable[Guess] = ()) -> Guess:
        """The best model found. The bits of NaNs are settled last, so that odd ones cannot mislead the search."""
        guess = self._arithmetic(hints)
        with_nans = self._part(np.flatnonzero(self._everything.is_nan.any(axis=(1, 2)))[:_TILES_FOR_NANS])

        def wrong_nans(rival: Guess) -> float:
            unit = self._unit(rival)
            return (
                math.inf if unit is None else int(np.count_nonzero(self._differences(unit, with_nans, True)))
            )

        return min(
            [guess, *(guess._replace(**move) for move in self._space.moves(guess, "nans"))], key=wrong_nans
        )

    def _arithmetic(self, hints: Iterable[Guess]) -> Guess:
        """A hint that matches every tile is taken as it is."""
        for hint in hints:
            if not any(self._running_costs(hint)) and not self.misses(hint).any():
                return hint
        waiting, tried = self._beginnings(), set()
        best = waiting[0]
        while waiting and self._spent < _BUDGET:
            start = waiting.pop(0)
            if self._unit(start) in tried:
                continue
            tried.add(self._unit(start))
            guess = self._descend(self._tuned(start))
            if not self._cost(guess):
                return self._simplest(guess)
            if guess == best or self._cost(guess) < self._cost(best):
                best = guess
                jolts = filter(self._unit, (best._replace(**move) for move in self._space.jolts(best)))
                turns = itertools.zip_longest(sorted(jolts, key=self._cost), waiting)
                waiting = [start for turn in turns for start in turn if start]
        # Nothing fits, so the tiles so far may never have shown the rarer fields. Whole batches do.
        self._parts.append(self._part(slice(_BATCHES_FOR_LAST_DESCENT * TILES_PER_BATCH)))
        return self._descend(best)
