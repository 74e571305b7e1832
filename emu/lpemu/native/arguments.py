"""A routine's arguments: one NamedTuple, passed as a row of 64-bit words.

A field is an `int`, a `bool`, a `float` (float32 in the routine), one of the array types below (a bare
pointer in the routine), or another such NamedTuple.
"""

import functools
import struct
import typing
from collections.abc import Iterator
from typing import Annotated, Any, TypeAlias

import numpy as np

U8s: TypeAlias = Annotated[Any, np.uint8]
U16s: TypeAlias = Annotated[Any, np.uint16]
U32s: TypeAlias = Annotated[Any, np.uint32]
I32s: TypeAlias = Annotated[Any, np.int32]
I64s: TypeAlias = Annotated[Any, np.int64]
F32s: TypeAlias = Annotated[Any, np.float32]
F64s: TypeAlias = Annotated[Any, np.float64]
# An array of any type, which the routine sees as bytes.
Bytes: TypeAlias = Annotated[Any, np.void]


@functools.cache
def field_kinds(record_type: Any) -> tuple[Any, ...]:
    """For each field: int, bool, float, a NamedTuple class, or the dtype of an array's elements."""
    hints = typing.get_type_hints(record_type, include_extras=True).values()
    return tuple(np.dtype(hint.__metadata__[0]) if hasattr(hint, "__metadata__") else hint for hint in hints)


def pack(arguments: tuple[Any, ...]) -> bytes:
    """The words of `arguments`. They point into its arrays, which the caller must keep alive."""
    return _layout(type(arguments)).pack(*_words(arguments))


@functools.cache
def _layout(record_type: Any) -> struct.Struct:
    def codes(kind: Any) -> str:
        if isinstance(kind, type) and issubclass(kind, tuple):
            return "".join(codes(field) for field in field_kinds(kind))
        return "f4x" if kind is float else "q"

    return struct.Struct("=" + codes(record_type))


def _words(arguments: tuple[Any, ...]) -> Iterator[int | float]:
    for index, (kind, value) in enumerate(zip(field_kinds(type(arguments)), arguments, strict=True)):
        if isinstance(kind, np.dtype):
            if not value.flags.c_contiguous or (value.dtype != kind and kind.kind != "V"):
                raise TypeError(f"field {index} of {type(arguments).__name__} must be contiguous {kind}")
            yield value.ctypes.data
        elif isinstance(value, tuple):
            yield from _words(value)
        else:
            yield value
