"""What a kind's `lpemu golden` command asks for. The command line then writes the file, and reports."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from lpemu.core.problem import Problem
from lpemu.core.recipe import Recipe


class Request(NamedTuple):
    path: Path
    problem: Problem
    recipe: Recipe | None
    origin: str
    # Further lines to print, and a table whose first row holds its headings.
    lines: Sequence[str] = ()
    table: Sequence[Sequence[object]] = ()


def flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def given_options(parameters: Mapping[str, Any], *apart: str) -> dict[str, Any]:
    """The options that describe the problem."""
    ignored = ("output", "recipe", "target", "inputs", *apart)
    return {name: x for name, x in sorted(parameters.items()) if x is not None and name not in ignored}


def origin_of(source: str, options: Mapping[str, Any]) -> str:
    spelled = " ".join(f"{flag(name)} {x}" for name, x in options.items())
    return f"{source}, with {spelled}" if spelled else source


def listed_numbers(name: str, text: str, kind: type, wanted: str) -> list[Any]:
    try:
        return [kind(part) for part in text.split(",")]
    except ValueError:
        raise ValueError(f"{flag(name)} must be {wanted}, not {text!r}") from None
