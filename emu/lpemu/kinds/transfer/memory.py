"""Byte-addressed, little-endian memory, and the faults of an access to it."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from lpemu.base.checks import whole_number
from lpemu.formats.arrays import Array, as_array
from lpemu.kinds.transfer.access import Lanes
from lpemu.kinds.transfer.elements import Element
from lpemu.kinds.transfer.strides import ADDRESS_SPACE


class AccessFault(ValueError):
    """The first bad address of an access, in row-major order. Nothing was read or written."""

    address: int
    lane: tuple[int, int]


class AlignmentFault(AccessFault):
    """An address is no multiple of the element's size."""


class PageFault(AccessFault):
    """A byte lies outside the memory."""


@dataclass(frozen=True, eq=False)
class Memory:
    """The bytes of a contiguous array, tensor or bytearray, seen from address `start` on. Stores change `data`."""

    data: Any
    start: int = 0

    def __post_init__(self) -> None:
        data = self.data
        if isinstance(data, bytes | bytearray | memoryview):
            array = np.frombuffer(data, np.uint8)
        elif isinstance(data, np.ndarray) and not data.dtype.hasobject:
            array = data
        elif getattr(data, "is_cpu", False):
            array = as_array(data, "memory")
        else:
            raise TypeError(f"memory must be a numpy array, a CPU tensor or bytes, not {type(data).__name__}")
        if not array.flags.c_contiguous:
            raise ValueError("memory must be contiguous in row-major order; pass the array that owns it")
        start = whole_number("start", self.start, 0, ADDRESS_SPACE - max(array.nbytes, 1))
        vars(self).update(data=np.asarray(array).reshape(-1).view(np.uint8), start=start)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.asarray(self.data, dtype, copy=copy)

    def copy(self) -> "Memory":
        return Memory(self.data.copy(), self.start)

    def words(self, size: int) -> Array:
        """A view whose item n is the `size` bytes from offset n on."""
        return np.ndarray((max(self.data.size - size + 1, 0),), f"<u{size}", self.data, strides=(1,))

    def offsets(self, lanes: Lanes, element: Element) -> Array:
        """Where in `data` the active lanes lie, in row-major order, once every one of them has been checked."""
        size = element.size
        offsets = lanes.addresses - np.uint64(self.start)
        misaligned = (lanes.addresses & np.uint64(size - 1)) != 0
        bad = lanes.active & (misaligned | (offsets >= max(self.data.size - size + 1, 0)))
        if bad.any():
            lane = divmod(int(bad.argmax()), bad.shape[1])
            raise self._fault(lane, int(lanes.addresses[lane]), element)
        return np.asarray(offsets[lanes.active], np.int64)

    def _fault(self, lane: tuple[int, int], address: int, element: Element) -> AccessFault:
        where = f"lane {lane} of {element} is at address {address:#x}"
        fault = (
            AlignmentFault(f"{where}, which is not a multiple of {element.size}")
            if address % element.size
            else PageFault(f"{where}, outside the {self.data.size} bytes of memory from {self.start:#x}")
        )
        fault.address, fault.lane = address, lane
        return fault


def as_memory(memory: Any) -> Memory:
    return memory if isinstance(memory, Memory) else Memory(memory)
