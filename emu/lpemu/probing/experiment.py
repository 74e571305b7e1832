"""What a probe measures at one time, and the tiles in which its operands travel."""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from lpemu.base.checks import whole_number
from lpemu.base.records import check_fields
from lpemu.formats.arrays import Array
from lpemu.formats.convert import decode
from lpemu.formats.record import get_format
from lpemu.targets.matmul import Operand
from lpemu.targets.rules import LONGEST_STEP

SIDE = 16


@dataclass(frozen=True)
class Experiment:
    """One instruction, or a chain of them, that takes `k` products."""

    a_format: str
    b_format: str
    k: int
    accumulator: Literal["fp32", "fp16"] = "fp32"
    scale_block: int | None = None
    scale_format: str = "e8m0"

    def __post_init__(self) -> None:
        check_fields(self, "probe")
        for name in ("a_format", "b_format", "scale_format"):
            format = get_format(getattr(self, name))
            if format.signed == (name == "scale_format"):
                raise ValueError(f"{format} cannot be the {name.replace('_', ' ')} of a matrix instruction")
            object.__setattr__(self, name, format.name)
        if whole_number("k", self.k, SIDE, LONGEST_STEP) % SIDE:
            raise ValueError(
                f"k must be a multiple of {SIDE}, not {self.k}; pad the device's operands with zeros"
            )
        if self.scale_block is not None and (
            self.scale_block not in range(SIDE, self.k + 1, SIDE) or self.k % self.scale_block
        ):
            raise ValueError(
                f"scale_block must be a multiple of {SIDE} that divides k={self.k}, not {self.scale_block}"
            )

    def __str__(self) -> str:
        scales = f" with {self.scale_format} per {self.scale_block}" if self.scale_block else ""
        return (
            " × ".join(dict.fromkeys((self.a_format, self.b_format)))
            + scales
            + " to fp16" * (self.accumulator == "fp16")
        )


class Tiles(NamedTuple):
    """Codes a[tile, row, k] and b[tile, k, column], float32 c[tile, row, column], and scale codes like a and b."""

    a: Array
    b: Array
    c: Array
    a_scales: Array
    b_scales: Array

    def take(self, indices: Array | slice) -> "Tiles":
        return Tiles._make(array[indices] for array in self)

    def checksum(self) -> int:
        return zlib.crc32(b"".join(array.tobytes() for array in self))


def joined(parts: Sequence[Tiles]) -> Tiles:
    return Tiles._make(map(np.concatenate, zip(*parts, strict=True)))


def operands(experiment: Experiment, tiles: Tiles) -> tuple[Operand, Operand]:
    scale_format = get_format(experiment.scale_format)
    a, b = (
        Operand(
            codes,
            get_format(format),
            decode(scales, scale_format) if experiment.scale_block else None,
            scale_format,
        )
        for codes, format, scales in (
            (tiles.a, experiment.a_format, tiles.a_scales),
            (tiles.b, experiment.b_format, tiles.b_scales),
        )
    )
    return a, b
