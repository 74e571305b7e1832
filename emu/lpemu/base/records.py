"""Frozen records as plain data (for JSON and TOML) and back, checked against their annotations."""

import dataclasses
import functools
import numbers
import types
import typing
from collections.abc import Hashable, Mapping
from typing import Any, Literal, TypeVar, get_args, get_origin

from lpemu.base.checks import look_up, unknown

R = TypeVar("R")

# Where a field may hold one of several record types, each type has a class attribute of this name.
TAG = "family"


def to_plain(value: Any) -> Any:
    """Turn a record into dicts, lists, strings and numbers."""
    if dataclasses.is_dataclass(value):
        tag = {TAG: getattr(value, TAG)} if hasattr(value, TAG) else {}
        return tag | {field.name: to_plain(getattr(value, field.name)) for field in dataclasses.fields(value)}
    if isinstance(value, tuple | list):
        return [to_plain(item) for item in value]
    if isinstance(value, Mapping):
        return {key: to_plain(item) for key, item in value.items()}
    return value


def from_plain(record_type: type[R], plain: object, where: str) -> R:
    """Build a record from plain data. Fields left out take their defaults; `where` names it in errors."""
    if not isinstance(plain, Mapping):
        raise TypeError(f"{where} must be a table of fields, not {plain!r}")
    hints = field_types(record_type)
    values = {}
    for name, value in plain.items():
        if name == TAG and hasattr(record_type, TAG):
            continue
        if name not in hints:
            raise unknown(f"field of {where}", name, hints)
        values[name] = _conform(hints[name], value, f"{where}.{name}")
    for field in dataclasses.fields(typing.cast(Any, record_type)):
        required = field.default is dataclasses.MISSING and field.default_factory is dataclasses.MISSING
        if required and field.name not in values:
            raise ValueError(f"{where} lacks the field {field.name!r}")
    return record_type(**values)


def check_fields(record: object, where: str) -> None:
    """For `__post_init__`: hold each field to its annotation, turning lists into tuples."""
    for name, hint in field_types(type(record)).items():
        object.__setattr__(record, name, _conform(hint, getattr(record, name), f"{where}.{name}"))


def field_types(record_type: type) -> dict[str, Any]:
    return _field_types(record_type)


@functools.cache
def _field_types(record_type: Any) -> dict[str, Any]:
    hints = typing.get_type_hints(record_type)
    return {field.name: hints[field.name] for field in dataclasses.fields(record_type)}


def _conform(hint: Any, value: Any, where: str) -> Any:
    if type(value) is hint or hint is Any:
        return value
    origin, arguments = get_origin(hint), get_args(hint)
    if origin is Literal:
        if not isinstance(value, Hashable) or value not in arguments:
            raise unknown(where, value, arguments)
        return value
    if origin in (typing.Union, types.UnionType):
        return _conform_to_union(arguments, value, where)
    if origin is tuple and isinstance(value, tuple | list):
        item_hints = arguments[:1] * len(value) if arguments[-1] is Ellipsis else arguments
        if len(item_hints) == len(value):
            return tuple(_conform(item_hints[n], item, f"{where}[{n}]") for n, item in enumerate(value))
    if origin in (dict, Mapping) and isinstance(value, Mapping):
        return {key: _conform(arguments[1], item, f"{where}.{key}") for key, item in value.items()}
    if isinstance(hint, type) and dataclasses.is_dataclass(hint):
        return value if isinstance(value, hint) else from_plain(hint, value, where)
    if not isinstance(value, bool):
        if hint is int and isinstance(value, numbers.Integral):
            return int(value)
        if hint is float and isinstance(value, numbers.Real):
            return float(value)
    wanted = {int: "a whole number", float: "a number", str: "text", bool: "true or false"}
    raise TypeError(f"{where} must be {wanted.get(origin or hint, 'a list')}, not {value!r}")


def _conform_to_union(choices: tuple[Any, ...], value: Any, where: str) -> Any:
    if type(value) in choices:
        return value
    tagged = {getattr(choice, TAG): choice for choice in choices if hasattr(choice, TAG)}
    if tagged and isinstance(value, Mapping):
        return from_plain(look_up(f"{where}.{TAG}", value.get(TAG, ""), tagged), value, where)
    records = [choice for choice in choices if dataclasses.is_dataclass(choice)]
    return _conform(records[0] if records and isinstance(value, Mapping) else choices[0], value, where)
