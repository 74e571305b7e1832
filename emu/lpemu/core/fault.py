"""The record of a fault: a way to compute a problem wrongly."""

import dataclasses
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, TypeAlias

from lpemu.core.problem import Problem, main_output
from lpemu.core.recipe import Recipe
from lpemu.core.result import Result
from lpemu.core.rounding import KernelRounding, round_output
from lpemu.formats.arrays import Array

# A fault's forms, each with a few words that tell it from the others, such as "one key too wide".
Forms: TypeAlias = Iterator[tuple[str, Result]]
# Takes (problem, resolved recipe or None, the correct result). Gives one result, None if the fault cannot occur
# in this problem, or its forms.
Replay: TypeAlias = Callable[[Any, Any, Result], Result | Iterable[tuple[str, Result]] | None]


@dataclass(frozen=True)
class Fault:
    name: str
    description: str
    replay: Replay
    # The kinds of problem that it can occur in.
    kinds: tuple[str, ...] = ("attention",)
    # What a case needs in order to expose it.
    needs: str = ""

    def forms(self, problem: Problem, recipe: Recipe | None, correct: Result) -> Forms:
        replayed = self.replay(problem, recipe, correct)
        if isinstance(replayed, Result):
            yield "", replayed
        elif replayed is not None:
            yield from replayed


def fault(name: str, description: str, needs: str = "") -> Callable[[Replay], Fault]:
    """Decorates a replay function. The catalogue gives the fault the kinds that list it."""
    return lambda replay: Fault(name, description, replay, (), needs)


def with_output(
    problem: Problem, recipe: Recipe, result: Result, unrounded: Array, rounding: KernelRounding | None = None
) -> Result:
    """`result` with another output, rounded as the recipe does."""
    rounding = rounding or getattr(recipe, "out_rounding", None) or "nearest_even"
    return dataclasses.replace(
        result, out=round_output(unrounded, main_output(problem).format, rounding), unrounded=unrounded
    )


@dataclass(frozen=True, eq=False)
class AnswerTo(Result):
    """One right result of a changed problem, of which any other shows the same fault."""

    problem: Any = None
