"""Argument checks whose messages name the argument, its value and what would be accepted."""

import difflib
import numbers
import opcode
from collections.abc import Iterable, Mapping
from typing import TypeVar

T = TypeVar("T")


def unknown(what: str, value: object, choices: Iterable[object]) -> ValueError | TypeError:
    """A TypeError if the value could not be any of the choices by its type alone."""
    choices = list(choices)
    names = [str(choice) for choice in choices]
    if choices and not any(isinstance(value, _like(choice)) for choice in choices):
        return TypeError(f"{what} must be one of {', '.join(names)}, not {value!r}")
    close = difflib.get_close_matches(str(value), names, n=1, cutoff=0.7)
    hint = f" (did you mean {close[0]!r}?)" if close else ""
    return ValueError(f"unknown {what} {value!r}{hint}; choose from {', '.join(names)}")


def _like(choice: object) -> type:
    return numbers.Real if isinstance(choice, numbers.Real) else type(choice)


def is_refusal(error: BaseException) -> bool:
    """Whether lpemu raised this on purpose, for bad input. A slip in lpemu makes numpy or Python raise instead."""
    if not isinstance(error, ValueError | TypeError) or (last := error.__traceback__) is None:
        return False
    while last.tb_next is not None:
        last = last.tb_next
    frame = last.tb_frame
    is_ours = frame.f_globals.get("__name__", "").startswith("lpemu.")
    return is_ours and opcode.opname[frame.f_code.co_code[last.tb_lasti]] == "RAISE_VARARGS"


def look_up(what: str, name: str, table: Mapping[str, T]) -> T:
    if not isinstance(name, str):
        raise TypeError(f"{what} must be a name such as {next(iter(table))!r}, not {type(name).__name__}")
    if name not in table:
        raise unknown(what, name, table)
    return table[name]


def of_type(what: str, value: object, wanted: type[T], described: str = "") -> T:
    if not isinstance(value, wanted):
        raise TypeError(f"{what} must be {described or f'a {wanted.__name__}'}, not {value!r}")
    return value


def switch(what: str, value: object) -> bool:
    """numpy's booleans count too."""
    if type(value).__name__ != "bool":
        raise TypeError(f"{what} must be True or False, not {value!r}")
    return bool(value)


def whole_number(what: str, value: object, least: int, most: int = 2**31 - 1) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{what} must be a whole number, not {value!r}")
    if not least <= int(value) <= most:
        raise ValueError(f"{what} must be from {least} to {most}, not {value}")
    return int(value)
