"""What the index of a gather or scatter means. The ISA has changed that several times, so each form is a type."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from lpemu.base.checks import whole_number
from lpemu.base.records import check_fields
from lpemu.formats.arrays import Array, as_array
from lpemu.kinds.transfer.elements import Element
from lpemu.kinds.transfer.strides import ADDRESS_SPACE, ElementStride, Stride, checked_stride


def times(counts: Array, factor: int) -> Array:
    """The product modulo 2^64, as addresses wrap. Signed counts are sign-extended."""
    return counts.astype(np.uint64) * np.uint64(factor % ADDRESS_SPACE)


@dataclass(frozen=True)
class Table:
    """The Ascend library's treatment of an index past a table of `count` rows or elements.

    It is clamped to the last one or wrapped around; or a gather reads "zero", or a scatter will "skip" it.
    """

    count: int
    out_of_range: Literal["clamp", "wrap", "zero", "skip"]

    def __post_init__(self) -> None:
        check_fields(self, "Table")
        whole_number("a Table's count", self.count, 1, 1 << 32)


@dataclass(frozen=True, eq=False)
class Index(ABC):
    """32-bit or 64-bit whole numbers, signed or not. A flat list is one row of lanes."""

    index: Any

    def __post_init__(self) -> None:
        index = as_array(self.index, "index")
        if index.dtype.kind not in "iu" or index.itemsize < 4:
            raise TypeError(f"index has dtype {index.dtype}; it must be int32, uint32, int64 or uint64")
        object.__setattr__(self, "index", self._shaped(index))

    def _shaped(self, index: Array) -> Array:
        if index.ndim not in (1, 2) or not index.size:
            raise ValueError(f"index has shape {index.shape}; it must be [rows, columns], neither of them 0")
        return np.atleast_2d(index)

    @property
    def shape(self) -> tuple[int, int]:
        """Of the lanes."""
        rows, columns = self.index.shape
        return rows, columns

    @abstractmethod
    def displacements(self, index: Array, element: Element) -> Array:
        """Each lane's distance from the base in bytes, as uint64."""


@dataclass(frozen=True, eq=False)
class ByteOffsets(Index):
    """base + index, with no scaling and no stride: the PTO specification, and TileOP 0.59."""

    def displacements(self, index: Array, element: Element) -> Array:
        return times(index, 1)


@dataclass(frozen=True, eq=False)
class ElementOffsets(Index):
    """base + index·size: the specification's element mode, and Ascend's `Elem`."""

    table: Table | None = None

    def displacements(self, index: Array, element: Element) -> Array:
        return times(index, element.size)


@dataclass(frozen=True, eq=False)
class RowIndices(Index):
    """base + index[r]·stride + c·size, with one index for each row: row mode, and Ascend's `Row`.

    By default the rows of the table lie end to end.
    """

    columns: int
    stride: Stride | None = None
    table: Table | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "columns", whole_number("columns", self.columns, 1))
        if self.stride is not None:
            checked_stride(self.stride)

    def _shaped(self, index: Array) -> Array:
        if 1 not in super()._shaped(index).shape:
            raise ValueError(f"index has shape {index.shape}; RowIndices takes one index for each row")
        return index.reshape(-1, 1)

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.index), self.columns

    def row_bytes(self, element: Element) -> int:
        return (self.stride or ElementStride(self.columns)).in_bytes(element)

    def displacements(self, index: Array, element: Element) -> Array:
        return times(index, self.row_bytes(element)) + times(np.arange(self.columns), element.size)


@dataclass(frozen=True, eq=False)
class LinearIndices(Index):
    """base + (index // columns)·stride + (index % columns)·size, with the lanes' own columns: ISA 0.58.5 and 0.58.6."""

    stride: Stride

    def __post_init__(self) -> None:
        super().__post_init__()
        checked_stride(self.stride)

    def row_bytes(self, element: Element) -> int:
        return self.stride.in_bytes(element)

    def displacements(self, index: Array, element: Element) -> Array:
        columns = self.shape[1]
        if isinstance(self.stride, ElementStride) and self.stride.elements < columns:
            raise ValueError(
                f"stride is {self.stride.elements} elements; it must be at least the {columns} columns"
            )
        row, column = np.divmod(index, columns)
        return times(row, self.row_bytes(element)) + times(column, element.size)
