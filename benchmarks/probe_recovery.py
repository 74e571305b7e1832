"""Hides each built-in GPU unit, and 200 random ones, behind a function, and times lp.probe on it.

A unit counts as recovered if the probe confirms a model, and that model then gives the hidden unit's bits
on a further million dot products from another seed.
"""

import dataclasses
import functools
import math
import time
from collections.abc import Callable, Iterable, Iterator

import numpy as np

import lpemu as lp
from benchmarks.hidden_units import random_joined_unit, random_unit
from benchmarks.timing import Row
from lpemu.formats.arrays import codes_of
from lpemu.probing.design import batch
from lpemu.probing.experiment import Experiment, Tiles, joined, operands
from lpemu.probing.fit import NoModelFits
from lpemu.probing.search import result_bits
from lpemu.targets.amd import AMD_TARGETS
from lpemu.targets.matmul import Operand, multiply, multiply_pairs
from lpemu.targets.nvidia import NVIDIA_TARGETS
from lpemu.targets.record import Unit

SECONDS_ALLOWED = 20
K = 128
# As in `lpemu probe`. A rare join of two groups needs that many to show.
COMMAND_FRESH = 1_000_000


def device_dot(unit: Unit) -> Callable[..., np.ndarray]:
    format, scale_format = lp.get_format(unit.formats[0]), lp.get_format(unit.scale_formats[0])

    def dot(a: np.ndarray, b: np.ndarray, c: np.ndarray, *scales: np.ndarray) -> np.ndarray:
        values = [lp.decode(codes, scale_format) for codes in scales] or [None, None]
        sides = (
            Operand(codes_of(x), format, scale, scale_format) for x, scale in zip((a, b), values, strict=True)
        )
        return multiply_pairs(unit, *sides, c)

    return dot


def built_in_units() -> dict[Unit, str]:
    """Each distinct unit of the GPU targets, once for each format and scale format."""
    return {
        dataclasses.replace(
            unit, formats=(format,), scale_formats=(scale_format,), evidence="assumed", source=""
        ): target.name
        for target in reversed((*AMD_TARGETS, *NVIDIA_TARGETS))
        for unit in target.units
        for format in unit.formats
        for scale_format in (unit.scale_formats if unit.scale_block and format == "e2m1" else ("e8m0",))
    }


def experiment_for(unit: Unit) -> Experiment:
    return Experiment(
        unit.formats[0], unit.formats[0], K, unit.accumulator, unit.scale_block, unit.scale_formats[0]
    )


def recover(unit: Unit, fresh: int = 100_000) -> Unit:
    options = {
        "accumulator": unit.accumulator,
        "scale_block": unit.scale_block,
        "scale_format": unit.scale_formats[0],
    }
    return lp.probe(device_dot(unit), unit.formats[0], K, fresh=fresh, **options).units[0]


@functools.lru_cache(maxsize=1)
def _other_tiles(experiment: Experiment, batches: int) -> Tiles:
    return joined([batch(experiment, 1, number) for number in range(batches)])


def differences(hidden: Unit, found: Unit, batches: int = 49) -> int:
    experiment = experiment_for(hidden)
    tiles = _other_tiles(experiment, batches)
    ours, theirs = (
        result_bits(experiment, multiply(unit, *operands(experiment, tiles), tiles.c))
        for unit in (hidden, found)
    )
    return int((ours != theirs).sum())


def _row(work: str, units: Iterable[tuple[Unit, object]], **options: int) -> Row:
    seconds, failed = [], []
    for unit, label in sorted(units, key=lambda pair: str(experiment_for(pair[0]))):
        start = time.process_time()
        try:
            found = recover(unit, **options)
            seconds.append(time.process_time() - start)
            if count := differences(unit, found):
                failed.append(f"{label} {experiment_for(unit)} ({count} in a million differ)")
        except NoModelFits:
            seconds.append(time.process_time() - start)
            failed.append(f"{label} {experiment_for(unit)} (refused)")
    detail = (
        f"{len(seconds) - len(failed)} of {len(seconds)} recovered; median {np.median(seconds):.1f} s, "
        f"slowest {max(seconds):.1f} s{''.join(f'; not {failure}' for failure in failed)}"
    )
    ratio = math.inf if failed else max(seconds) / SECONDS_ALLOWED
    return Row(work, ratio, 1, f"the {SECONDS_ALLOWED} s allowed", False, detail)


def rows() -> Iterator[Row]:
    with lp.threads(1):
        # The first probe compiles the kernels of all families.
        recover(random_unit(0))
        yield _row("probing each built-in GPU unit", built_in_units().items())
        yield _row("probing 100 random units", ((random_unit(seed), f"seed {seed}") for seed in range(100)))
        like_gfx950 = ((random_joined_unit(seed), f"seed {seed}") for seed in range(100))
        yield _row("probing 100 random units of gfx950's family", like_gfx950, fresh=COMMAND_FRESH)


if __name__ == "__main__":
    for row in rows():
        print(row, flush=True)
