"""Tile memory as the PTO ISA defines it: strided loads and stores, gathers, scatters and prefetches."""

from lpemu.tiles.access import Indexed, Strided
from lpemu.tiles.elements import ELEMENTS
from lpemu.tiles.indices import ByteOffsets, ElementOffsets, LinearIndices, RowIndices, Table
from lpemu.tiles.memory import AccessFault, AlignmentFault, Memory, PageFault
from lpemu.tiles.operations import gather, load, prefetch, scatter, store
from lpemu.tiles.strides import ByteStride, ElementStride
from lpemu.tiles.transfer import Transfer, check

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
