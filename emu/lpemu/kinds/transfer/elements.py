"""The element types of tiles. A transfer moves raw bits, so a type is little more than a size."""

from dataclasses import dataclass
from typing import Any, Literal, TypeAlias, get_args

import ml_dtypes
import numpy as np

from lpemu.base.checks import unknown
from lpemu.formats.arrays import Array, as_array, codes_of

Pad: TypeAlias = Literal["zero", "null", "max", "min"]


@dataclass(frozen=True)
class Element:
    name: str
    # In memory. The 6-bit types take a whole byte, and the 4-bit ones lie two to a byte.
    bits: int
    # Of a tile as an array, which has one element to an item. Types that numpy lacks are raw codes.
    dtype: np.dtype[Any]
    # The codes of the largest and the smallest value, where the ISA defines them.
    limits: tuple[int, int] | None = None

    def __str__(self) -> str:
        return self.name

    @property
    def stored_as(self) -> str:
        """In a golden file."""
        return self.name

    @property
    def size(self) -> int:
        """The bytes that one access touches, and its alignment."""
        return max(self.bits // 8, 1)

    def bytes_for(self, count: int) -> int:
        return (count * self.bits + 7) // 8

    def pad_code(self, pad: Pad) -> int:
        if pad not in get_args(Pad):
            raise unknown("pad", pad, get_args(Pad))
        if pad in ("zero", "null"):
            return 0
        if self.limits is None:
            raise ValueError(f"the ISA defines no pad {pad!r} for {self}; use 'zero'")
        return self.limits[pad == "min"]

    def codes(self, tile: Any, what: str) -> Array:
        """The bits of an array of this type, or of raw codes. Nothing is converted."""
        array = np.atleast_2d(as_array(tile, what))
        raw = np.dtype(f"u{self.size}")
        if array.dtype not in (self.dtype, raw):
            accepted = " or ".join(dict.fromkeys(map(str, (self.dtype, raw))))
            raise TypeError(f"{what} has dtype {array.dtype}; a tile of {self} must be {accepted}")
        if self.bits > 4:
            return codes_of(array)
        if array.dtype == raw and array.size and array.max() > 15:
            raise ValueError(f"{what} holds {array.max()}; give one 4-bit code to an item, as lp.unpack does")
        return codes_of(array) & 15


def _plain(name: str, bits: int, dtype: Any, largest: int | None = None) -> Element:
    limits = None if largest is None else (largest, largest | 1 << (bits - 1))
    return Element(name, bits, np.dtype(dtype), limits)


def _integers(bits: int) -> tuple[Element, Element]:
    sign = 1 << (bits - 1)
    return (
        Element(f"s{bits}", bits, np.dtype(f"int{bits}"), (sign - 1, sign)),
        Element(f"u{bits}", bits, np.dtype(f"uint{bits}"), (2 * sign - 1, 0)),
    )


_ALL = (
    *(element for bits in (64, 32, 16, 8) for element in _integers(bits)),
    _plain("fp64", 64, np.float64, 0x7FEFFFFFFFFFFFFF),
    _plain("fp32", 32, np.float32, 0x7F7FFFFF),
    _plain("tf32", 32, np.float32, 0x7F7FE000),
    _plain("hf32", 32, np.float32, 0x7F7FF000),
    _plain("fp16", 16, np.float16, 0x7BFF),
    _plain("bf16", 16, ml_dtypes.bfloat16, 0x7F7F),
    _plain("e4m3", 8, ml_dtypes.float8_e4m3fn, 0x7E),
    _plain("e5m2", 8, ml_dtypes.float8_e5m2, 0x7B),
    _plain("hif8", 8, np.uint8),
    _plain("e8m0", 8, ml_dtypes.float8_e8m0fnu),
    _plain("e3m2", 8, ml_dtypes.float6_e3m2fn),
    _plain("e2m3", 8, ml_dtypes.float6_e2m3fn),
    _plain("e2m1", 4, ml_dtypes.float4_e2m1fn),
    _plain("e1m2", 4, np.uint8),
    _plain("hif4", 4, np.uint8),
    _plain("s4", 4, ml_dtypes.int4),
    _plain("u4", 4, ml_dtypes.uint4),
)
ELEMENTS = {element.name: element for element in _ALL}
# A dtype that serves several types names the first of them.
_ALIASES = (
    {element.dtype.name: element for element in reversed(_ALL)}
    | {f"{element}x2": element for element in _ALL if element.bits == 4}
    | {"e4m3fn": ELEMENTS["e4m3"]}
)


def get_element(element: Any) -> Element:
    """An element type from the ISA's name, in either case, or from a numpy dtype."""
    if isinstance(element, Element):
        return element
    name = np.dtype(element).name if isinstance(element, np.dtype | type) else str(element).lower()
    if found := ELEMENTS.get(name) or _ALIASES.get(name):
        return found
    raise unknown("element type", name, ELEMENTS)
