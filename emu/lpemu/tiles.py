"""Tile memory as the PTO ISA defines it: strided loads and stores, gathers, scatters and prefetches."""

from lpemu.kinds.transfer.access import Indexed, Strided
from lpemu.kinds.transfer.elements import ELEMENTS
from lpemu.kinds.transfer.indices import ByteOffsets, ElementOffsets, LinearIndices, RowIndices, Table
from lpemu.kinds.transfer.memory import AccessFault, AlignmentFault, Memory, PageFault
from lpemu.kinds.transfer.operations import gather, load, prefetch, scatter, store
from lpemu.kinds.transfer.problem import Transfer, check
from lpemu.kinds.transfer.strides import ByteStride, ElementStride

__all__ = [
    "ELEMENTS",
    "AccessFault",
    "AlignmentFault",
    "ByteOffsets",
    "ByteStride",
    "ElementOffsets",
    "ElementStride",
    "Indexed",
    "LinearIndices",
    "Memory",
    "PageFault",
    "RowIndices",
    "Strided",
    "Table",
    "Transfer",
    "check",
    "gather",
    "load",
    "prefetch",
    "scatter",
    "store",
]
