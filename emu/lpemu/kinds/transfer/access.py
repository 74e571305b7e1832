"""Where in memory each lane of a tile lies."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from lpemu.base.checks import whole_number
from lpemu.formats.arrays import Array, as_array
from lpemu.kinds.transfer.elements import get_element
from lpemu.kinds.transfer.indices import Index, Table, times
from lpemu.kinds.transfer.strides import ADDRESS_SPACE, ElementStride, Stride, checked_stride, register

MOST_LANES = 1 << 24


class Lanes(NamedTuple):
    """Arrays of the valid rectangle's shape."""

    addresses: Array
    active: Array
    # For 4-bit elements, the position of each one's lowest bit in its byte.
    shifts: Array | None = None


@dataclass(frozen=True)
class Strided:
    """The access of TLOAD, TSTORE and TPREFETCH: element (r, c) lies at base + r·stride + c·size.

    `shape` is the valid rectangle, at the top left of a `physical` tile whose extents are powers of two.
    Without a stride, rows lie one physical row apart. A 4-bit element with an even c is a byte's low half.
    """

    element: Any
    shape: tuple[int, int]
    stride: Stride | None = None
    base: int = 0
    physical: tuple[int, int] | None = None

    def __post_init__(self) -> None:
        vars(self).update(shape=_extents("shape", self.shape))
        _settle(self)
        if self.stride is not None:
            checked_stride(self.stride)
        elif self.physical is None and self.shape[1].bit_count() != 1:
            raise ValueError(
                f"the default stride is one physical row, and {self.shape[1]} columns are no power of two; "
                "give a stride, or the physical shape"
            )

    @property
    def row_bytes(self) -> int:
        return (self.stride or ElementStride((self.physical or self.shape)[1])).in_bytes(self.element)

    def lanes(self) -> Lanes:
        rows, columns = (np.arange(extent) for extent in self.shape)
        starts = times(rows[:, None], self.row_bytes) + np.uint64(self.base)
        addresses = starts + (columns * self.element.bits // 8).astype(np.uint64)
        shifts = np.broadcast_to((columns % 2 * 4).astype(np.uint8), self.shape)
        return Lanes(addresses, np.ones(self.shape, bool), shifts if self.element.bits == 4 else None)


@dataclass(frozen=True, eq=False)
class Indexed:
    """The access of MGATHER and MSCATTER. With a `mask` of 0 and 1, lanes marked 0 touch no memory."""

    element: Any
    index: Index
    base: int = 0
    mask: Any = None
    physical: tuple[int, int] | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.index, Index):
            raise TypeError(
                f"index is a bare {type(self.index).__name__}, with no meaning; "
                "wrap it in ByteOffsets, ElementOffsets, RowIndices or LinearIndices"
            )
        _extents("the lanes' shape", self.shape)
        _settle(self)
        if self.element.bits == 4:
            raise ValueError(
                f"gather and scatter take no 4-bit type such as {self.element}; move pairs as u8"
            )
        if self.mask is not None:
            mask = np.atleast_2d(as_array(self.mask, "mask"))
            if mask.shape != self.shape:
                raise ValueError(f"mask has shape {mask.shape}; it must have the lanes' shape, {self.shape}")
            if (stray := mask[(mask != 0) & (mask != 1)]).size:
                raise ValueError(f"mask holds {stray[0]}; it takes only 0 and 1")
            vars(self).update(mask=mask != 0)

    @property
    def shape(self) -> tuple[int, int]:
        return self.index.shape

    @property
    def table(self) -> Table | None:
        return getattr(self.index, "table", None)

    @property
    def unmasked(self) -> Array:
        return np.ones(self.shape, bool) if self.mask is None else self.mask

    def lanes(self) -> Lanes:
        index, active = self.index.index, self.unmasked
        if table := self.table:
            if (active & (index < 0)).any():
                raise ValueError(f"index holds {index.min()}; the Ascend library defines no negative index")
            index = index.astype(np.uint64)
            if table.out_of_range == "clamp":
                index = np.minimum(index, table.count - 1)
            elif table.out_of_range == "wrap":
                index = index % table.count
            else:
                active = active & (index < table.count)
        return Lanes(self.index.displacements(index, self.element) + np.uint64(self.base), active)


Access: TypeAlias = Strided | Indexed


def _extents(what: str, shape: Any) -> tuple[int, int]:
    if not isinstance(shape, Sequence) or len(shape) != 2:
        raise ValueError(f"{what} must be (rows, columns), not {shape!r}")
    rows, columns = (whole_number(f"each extent of {what}", extent, 1) for extent in shape)
    if rows * columns > MOST_LANES:
        raise ValueError(f"{what} is {(rows, columns)}; a tile may have {MOST_LANES} elements")
    return rows, columns


def _settle(access: Access) -> None:
    """Check and normalise the fields that both kinds of access have."""
    assign = vars(access).update
    assign(element=get_element(access.element), base=register("base", access.base) % ADDRESS_SPACE)
    if access.physical is not None:
        assign(physical=_extents("physical", access.physical))
        pairs = zip(access.physical, access.shape, strict=True)
        if any(whole.bit_count() != 1 or whole < valid for whole, valid in pairs):
            raise ValueError(
                f"physical is {access.physical}; it must be powers of two that hold {access.shape}"
            )
