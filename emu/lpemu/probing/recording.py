"""Asking a device for the results of one experiment."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from lpemu.base import progress
from lpemu.base.checks import whole_number
from lpemu.formats.arrays import Array, as_array, dtype_of
from lpemu.formats.record import get_format
from lpemu.probing.design import DOTS_PER_BATCH, batch
from lpemu.probing.experiment import SIDE, Experiment, Tiles, joined

# Gives float32 [tile, row, column].
TileDevice: TypeAlias = Callable[[Tiles], Array]

MOST_DOTS = 1 << 26
_LEAST_FITTING_BATCHES = 6
_BATCHES_PER_CALL = 4


@dataclass(frozen=True, eq=False)
class Recording:
    """A device's results [batch, tile, row, column]. A model is fitted to the first `fitting` batches alone."""

    experiment: Experiment
    seed: int
    fitting: int
    # Of each batch's inputs.
    checksums: tuple[int, ...]
    results: Array

    def tiles(self, number: int) -> Tiles:
        tiles = batch(self.experiment, self.seed, number)
        if tiles.checksum() != self.checksums[number]:
            raise ValueError(
                f"the capture of {self.experiment} was made with other inputs than this lpemu makes from its seed"
            )
        return tiles


def check_repeated(subject: object, first: Array, again: Array) -> None:
    """Raise unless two answers to the same question have the same bits."""
    first, again = (answer.view(f"u{answer.itemsize}") for answer in (first, again))
    differs = first != again
    if differs.any():
        raise ValueError(
            f"the device answered {differs.sum():,} of {differs.size:,} repeated inputs of {subject} differently, "
            f"for one {first[differs][0]:#x} and then {again[differs][0]:#x}; no model can describe that: "
            "look for a race, memory that is never written, or results that depend on their place"
        )


def _ask(device: TileDevice, experiment: Experiment, tiles: Tiles, twice: bool) -> Array:
    results = np.array(device(tiles))
    if twice:
        # Each dot product gets another place in its tile, and the tile another place in the call.
        rows, columns = np.s_[::-1, ::-1], np.s_[::-1, :, ::-1]
        moved = Tiles(
            tiles.a[rows], tiles.b[columns], np.flip(tiles.c), tiles.a_scales[rows], tiles.b_scales[columns]
        )
        check_repeated(experiment, results, np.flip(device(moved)))
    return results


def batch_counts(dots: int) -> tuple[int, int]:
    """The batches to fit to, and those that hold at least `dots` fresh dot products."""
    fresh = -(-whole_number("the number of fresh dot products", dots, 1, MOST_DOTS) // DOTS_PER_BATCH)
    return max(_LEAST_FITTING_BATCHES, min(fresh // 2, 32)), fresh


def record(
    device: TileDevice,
    experiment: Experiment,
    fitting: int,
    fresh: int,
    seed: int,
    earlier: Recording | None = None,
) -> Recording:
    """The batches of `earlier` are kept, and not asked for again."""
    checksums = list(earlier.checksums) if earlier else []
    results = list(earlier.results) if earlier else []
    while len(results) < fitting + fresh:
        numbers = range(len(results), min(len(results) + _BATCHES_PER_CALL, fitting + fresh))
        batches = [batch(experiment, seed, number) for number in numbers]
        checksums += [tiles.checksum() for tiles in batches]
        results += np.split(_ask(device, experiment, joined(batches), twice=not results), len(batches))
        progress.advance(f"capturing {experiment}", len(results), fitting + fresh)
    return Recording(experiment, seed, fitting, tuple(checksums), np.stack(results))


def tile_device(device_dot: Callable[..., Any], experiment: Experiment) -> TileDevice:
    """Spell each tile out as the rows that `device_dot` takes."""

    def rows(a: Array, b: Array, formats: Sequence[str]) -> list[Array]:
        pairs = np.broadcast_arrays(a[:, :, None, :], b.mT[:, None, :, :])
        flat = (np.ascontiguousarray(side).reshape(len(a) * SIDE * SIDE, -1) for side in pairs)
        return (
            list(flat)
            if not formats
            else [side.view(dtype_of(get_format(format))) for side, format in zip(flat, formats, strict=True)]
        )

    def device(tiles: Tiles) -> Array:
        arguments = rows(tiles.a, tiles.b, (experiment.a_format, experiment.b_format))
        arguments.append(tiles.c.astype(dtype_of(get_format(experiment.accumulator))).ravel())
        if experiment.scale_block:
            arguments += rows(tiles.a_scales, tiles.b_scales, ())
        results = as_array(device_dot(*arguments), "device_dot's result")
        if results.shape != (tiles.c.size,) or results.dtype not in (np.float32, arguments[2].dtype):
            raise ValueError(
                f"device_dot must return float32 of shape {(tiles.c.size,)}, "
                f"not {results.dtype} of shape {results.shape}"
            )
        return results.astype(np.float32).reshape(tiles.c.shape)

    return device
