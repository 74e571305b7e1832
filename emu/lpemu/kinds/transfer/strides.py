"""Row strides that carry their unit, so that a count of elements cannot pass for a count of bytes."""

from dataclasses import dataclass
from typing import Any, TypeAlias

from lpemu.base.checks import whole_number
from lpemu.kinds.transfer.elements import get_element

ADDRESS_SPACE = 1 << 64


def register(what: str, value: object) -> int:
    """A signed or unsigned 64-bit number."""
    return whole_number(what, value, -ADDRESS_SPACE // 2, ADDRESS_SPACE - 1)


@dataclass(frozen=True)
class ByteStride:
    """The distance between rows as TLOAD and TSTORE take it."""

    bytes: int

    def __post_init__(self) -> None:
        object.__setattr__(self, "bytes", register("a ByteStride", self.bytes))

    def in_bytes(self, element: Any) -> int:
        return self.bytes


@dataclass(frozen=True)
class ElementStride:
    """The distance between rows as a tensor states it. A 4-bit element counts as one, not a pair of them."""

    elements: int

    def __post_init__(self) -> None:
        object.__setattr__(self, "elements", register("an ElementStride", self.elements))

    def in_bytes(self, element: Any) -> int:
        """Rounded up, since every row starts on a byte."""
        return get_element(element).bytes_for(self.elements)


Stride: TypeAlias = ByteStride | ElementStride


def checked_stride(stride: object) -> Stride:
    if not isinstance(stride, ByteStride | ElementStride):
        raise TypeError(f"stride {stride!r} has no unit; give ByteStride(...) or ElementStride(...)")
    return stride
