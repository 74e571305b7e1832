"""Argument checks whose messages name the argument, its value and what would be accepted."""

import difflib
import numbers
from collections.abc import Iterable, Mapping
from typing import TypeVar

T = TypeVar("T")


def unknown(what: str, value: object, choices: Iterable[object]) -> ValueError:
    names = [str(choice) for choice in choices]
    close = difflib.get_close_matches(str(value), names, n=1, cutoff=0.7)
    hint = f" (did you mean {close[0]!r}?)" if close else ""
    return ValueError(f"unknown {what} {value!r}{hint}; choose from {', '.join(names)}")


def look_up(what: str, name: str, table: Mapping[str, T]) -> T:
    if not isinstance(name, str):
        raise TypeError(f"{what} must be a name such as {next(iter(table))!r}, not {type(name).__name__}")
    if name not in table:
        raise unknown(what, name, table)
    return table[name]


def whole_number(what: str, value: object, least: int, most: int = 2**31 - 1) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{what} must be a whole number, not {value!r}")
    if not least <= int(value) <= most:
        raise ValueError(f"{what} must be from {least} to {most}, not {value}")
    return int(value)
