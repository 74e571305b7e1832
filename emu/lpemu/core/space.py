"""What `identify` needs of a kind: the recipes to try, and samples of a problem to try them on."""

import itertools
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, TypeAlias, TypeVar

from lpemu.formats.arrays import Array
from lpemu.targets.record import Target

P = TypeVar("P")
R = TypeVar("R")
# New values for some fields of a recipe.
Change: TypeAlias = dict[str, Any]


def every(**choices: Iterable[Any]) -> list[Change]:
    """A change for each combination of the fields' values."""
    return [dict(zip(choices, values, strict=True)) for values in itertools.product(*choices.values())]


class Sample(NamedTuple):
    """A part of a problem: the float32 values that a recipe gives for it, and those that the kernel gave."""

    emulate: Callable[[Any], Array]
    observed: Array


@dataclass(frozen=True)
class Space(Generic[P, R]):
    # Sets of changes, likeliest and cheapest first.
    moves: Callable[[P, list[Target]], list[list[Change]]]
    # From the kernel's outputs, a mask of the wanted places in the main one, and whether to take many of them.
    sample: Callable[[P, Mapping[str, Array], Array, bool], Sample]
    # For each input, the axis along which a kernel would scale it in blocks.
    quantized_axes: Callable[[P], Mapping[str, int]]
    # A mask of the main output's places that count.
    judged: Callable[[P], Array]
    # A view of an array in the main output's shape whose leading axes are those of the second output.
    by_row: Callable[[P, Array], Array] = lambda problem, array: array
