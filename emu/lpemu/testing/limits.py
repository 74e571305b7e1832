"""What the records of limits on generated problems have in common."""

import dataclasses
from collections.abc import Iterable
from typing import Any, ClassVar, Self, get_origin

from lpemu.base.checks import unknown, whole_number
from lpemu.base.records import check_fields, field_types
from lpemu.formats.record import Format, get_format

_LARGEST_LIMIT = 1 << 16


@dataclasses.dataclass(frozen=True, kw_only=True)
class Limits:
    """A field that lists choices may be given a single one. Formats may be given by name or as records."""

    may_be_empty: ClassVar[tuple[str, ...]] = ()

    def __post_init__(self) -> None:
        for name, hint in field_types(type(self)).items():
            value = getattr(self, name)
            if get_origin(hint) is tuple:
                value = tuple(
                    value if isinstance(value, Iterable) and not isinstance(value, str) else [value]
                )
                if not value and name not in self.may_be_empty:
                    raise ValueError(f"the limit {name} must list at least one choice")
                if name.endswith("formats"):
                    value = tuple(get_format(item, f"format in {name}").name for item in value)
                object.__setattr__(self, name, tuple(str(x) if isinstance(x, Format) else x for x in value))
        check_fields(self, "limits")
        for name, value in vars(self).items():
            for item in value if isinstance(value, tuple) else [value]:
                if type(item) is int:
                    whole_number(f"the limit {name}", item, 1, _LARGEST_LIMIT)

    def replace(self, **changes: Any) -> Self:
        for name in changes.keys() - field_types(type(self)):
            raise unknown("limit", name, field_types(type(self)))
        return dataclasses.replace(self, **changes)

    def check_multiple(self, multiple: str, *maxima: str) -> None:
        for name in maxima:
            if getattr(self, name) < getattr(self, multiple):
                raise ValueError(
                    f"{name} is {getattr(self, name)}, less than {multiple}={getattr(self, multiple)}"
                )
