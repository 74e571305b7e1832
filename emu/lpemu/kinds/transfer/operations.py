"""The transfers between memory and tiles. `memory` is a Memory, or an array or bytearray that starts at address 0.

A bad address raises AlignmentFault or PageFault before anything changes.
"""

from typing import Any, NamedTuple

import numpy as np

from lpemu.formats.arrays import Array
from lpemu.kinds.transfer.access import Access, Indexed, Lanes, Strided
from lpemu.kinds.transfer.elements import Pad
from lpemu.kinds.transfer.memory import Memory, as_memory


class Writes(NamedTuple):
    """What the active lanes write, in row-major order."""

    offsets: Array
    codes: Array
    # As in Lanes; zeros for elements of whole bytes.
    shifts: Array

    @property
    def places(self) -> Array:
        """Equal for lanes that collide. As accesses are aligned, no others overlap."""
        return np.asarray(self.offsets * 8 + self.shifts)


def load(memory: Any, access: Strided) -> Array:
    """TLOAD: the valid rectangle, which is all that the instruction defines."""
    _expect(access, Strided, "load")
    return read(as_memory(memory), access)


def store(memory: Any, access: Strided, tile: Any) -> None:
    """TSTORE. It leaves alone the gaps between rows, and the other half of a 4-bit element's byte.

    `tile` has the valid or the physical shape. Where rows overlap, the later one wins.
    """
    _expect(access, Strided, "store")
    write(as_memory(memory), access, tile)


def gather(memory: Any, access: Indexed, pad: Pad = "null") -> Array:
    """MGATHER. Lanes that are masked off, and the physical tile outside the lanes, get the pad value.

    "null" is the ISA's default and means that nothing may rely on the value; it is zero here.
    """
    _expect(access, Indexed, "gather")
    return read(as_memory(memory), access, pad)


def scatter(memory: Any, access: Indexed, tile: Any) -> None:
    """MSCATTER. Of lanes that collide the last in row-major order wins, which is one legal outcome."""
    _expect(access, Indexed, "scatter")
    write(as_memory(memory), access, tile)


def prefetch(memory: Any, access: Strided) -> list[range]:
    """TPREFETCH faults as a load does, and changes nothing. Returns its footprint: rising, merged runs of addresses."""
    _expect(access, Strided, "prefetch")
    space = as_memory(memory)
    starts = np.unique(space.offsets(access.lanes(), access.element)[:: access.shape[1]])
    length = access.element.bytes_for(access.shape[1])
    apart = np.diff(starts) > length
    runs = zip(starts[np.r_[True, apart]].tolist(), starts[np.r_[apart, True]].tolist(), strict=True)
    return [range(space.start + first, space.start + last + length) for first, last in runs]


def read(memory: Memory, access: Access, pad: Pad = "null") -> Array:
    element, lanes = access.element, _lanes(access, refused="skip")
    codes = np.zeros(access.shape, f"u{element.size}")
    codes[lanes.active] = memory.words(element.size)[memory.offsets(lanes, element)]
    if lanes.shifts is not None:
        codes = (codes >> lanes.shifts) & 15
    if isinstance(access, Indexed):
        padded = np.full(access.physical or access.shape, element.pad_code(pad), codes.dtype)
        np.copyto(padded[: access.shape[0], : access.shape[1]], codes, where=access.unmasked)
        codes = padded
    return np.asarray(codes.view(element.dtype))


def planned_writes(memory: Memory, access: Access, tile: Any) -> Writes:
    codes, lanes = valid_codes(access, tile, "tile"), _lanes(access, refused="zero")
    offsets = memory.offsets(lanes, access.element)
    shifts = np.zeros(len(offsets), np.uint8) if lanes.shifts is None else lanes.shifts.ravel()
    return Writes(offsets, codes[lanes.active], shifts)


def write(memory: Memory, access: Access, tile: Any) -> None:
    if not memory.data.flags.writeable:
        raise ValueError("memory is read-only; give a bytearray or a writable array")
    writes = planned_writes(memory, access, tile)
    # numpy promises no order among repeated indices, so only the last of each is kept.
    last = len(writes.offsets) - 1 - np.unique(writes.places[::-1], return_index=True)[1]
    offsets, codes, shifts = (column[last] for column in writes)
    if access.element.bits > 4:
        memory.words(access.element.size)[offsets] = codes
        return
    for shift in (0, 4):
        half = shifts == shift
        memory.data[offsets[half]] = memory.data[offsets[half]] & (0xF0 >> shift) | codes[half] << shift


def valid_codes(access: Access, tile: Any, what: str) -> Array:
    codes: Array = access.element.codes(tile, what)
    if codes.shape not in (access.shape, access.physical):
        wanted = f"{access.shape}" + (f" or the physical {access.physical}" if access.physical else "")
        raise ValueError(f"{what} has shape {codes.shape}; this access needs {wanted}")
    return codes[: access.shape[0], : access.shape[1]]


def _lanes(access: Access, refused: str) -> Lanes:
    if isinstance(access, Indexed) and access.table and access.table.out_of_range == refused:
        raise ValueError(
            "out_of_range='zero' is for a gather, and 'skip' for a scatter; this is the other one"
        )
    return access.lanes()


def _expect(access: object, kind: type, operation: str) -> None:
    if not isinstance(access, kind):
        raise TypeError(f"{operation} takes its access as {kind.__name__}(...), not {type(access).__name__}")
