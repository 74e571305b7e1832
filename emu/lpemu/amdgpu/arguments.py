"""A launch's arguments as the kernel sees them, and the memory that it may touch."""

import itertools
import struct
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from lpemu.amdgpu import state
from lpemu.amdgpu.code_object import IMAGE_BASE, Entry, Parameter
from lpemu.formats.arrays import Array
from lpemu.native.cpu import round_up

# Arrays get addresses this far apart, so that no stray offset of 32 bits, in any element's units, lands in another.
_FIRST_ADDRESS, _SPACING = 1 << 44, 1 << 37
# Compilers specialise on this much of an address.
_ALIGNMENT = 16
# A scalar load may reach this far past the last argument.
_WIDEST_LOAD = 64


class Region(NamedTuple):
    name: str
    start: int
    size: int
    host_address: int
    writable: bool
    owner: Any


def is_array(value: Any) -> bool:
    torch = sys.modules.get("torch")
    return isinstance(value, np.ndarray) or (torch is not None and isinstance(value, torch.Tensor))


def _span(name: str, array: Any) -> tuple[Region, int]:
    """From its lowest byte to its highest, where it lies in this process; and its first element's place in that."""
    if isinstance(array, np.ndarray):
        if array.dtype.hasobject:
            raise TypeError(f"{name} is an array of Python objects; it must hold numbers")
        if not array.dtype.isnative:
            raise TypeError(f"{name} is big-endian; a GPU reads little-endian numbers")
        low, high = np.lib.array_utils.byte_bounds(array)
        return Region(name, low, high - low, low, array.flags.writeable, array), array.ctypes.data - low
    if array.device.type != "cpu":
        raise ValueError(f"{name} lies on {array.device}; it must be a CPU tensor")
    last = sum((extent - 1) * stride for extent, stride in zip(array.shape, array.stride(), strict=True))
    size = (last + 1) * array.element_size() if array.numel() else 0
    return Region(name, array.data_ptr(), size, array.data_ptr(), True, array), 0


class Memory:
    """The launch's regions. An array is reached at an address of its own, and at its address in this process."""

    def __init__(self, image: Array) -> None:
        self.regions = [_span("the code object", image)[0]._replace(start=IMAGE_BASE)]
        self._next = _FIRST_ADDRESS

    def add(self, name: str, array: Any) -> int:
        """The address of its first element."""
        if not is_array(array):
            raise TypeError(f"{name} must be an array or a tensor, not {type(array).__name__}")
        region, first = _span(name, array)
        start = self._next + region.start % _ALIGNMENT
        self._next += round_up(region.size + 1, _SPACING)
        self.regions += [region._replace(start=start), region]
        return start + first

    def table(self, anchor: Array) -> Array:
        rows = [
            (x.start, x.start + x.size, x.host_address - anchor.ctypes.data, x.writable) for x in self.regions
        ]
        # Of views that overlap, a writable one must be found first.
        return np.array(sorted(rows, key=lambda row: not row[state.REGION_WRITABLE]), np.int64)

    def nearest(self, address: int) -> Region | None:
        """None for an address that no offset from any array would give."""
        region = min(self.regions, key=lambda x: max(x.start - address, address - x.start - x.size))
        return region if abs(address - region.start) < region.size + _SPACING // 2 else None


def _bytes_of(value: Any, name: str, memory: Memory) -> tuple[bytes, int]:
    """A value's bytes and their alignment. A tuple is a struct, laid out as C does."""
    if value is None or is_array(value):
        return struct.pack("<Q", 0 if value is None else memory.add(name, value)), 8
    if isinstance(value, np.generic):
        return value.tobytes(), value.dtype.alignment
    if isinstance(value, bytes | bytearray):
        return bytes(value), 1
    if isinstance(value, tuple):
        content, most = b"", 1
        for field, member in zip(getattr(value, "_fields", itertools.count()), value, strict=False):
            part, alignment = _bytes_of(member, f"{name}, field {field}", memory)
            content, most = (
                content.ljust(round_up(len(content), alignment), b"\0") + part,
                max(most, alignment),
            )
        return content.ljust(round_up(len(content), most), b"\0"), most
    raise TypeError(
        f"{name} is of type {type(value).__name__}; it must be an array, a numpy scalar such as np.int32(…), bytes, "
        "a tuple of these, or None"
    )


def argument_name(number: int, name: str) -> str:
    return f"argument {number}" + f" ({name})" * bool(name)


def argument_segment(
    entry: Entry, arguments: Sequence[Any], names: Sequence[str], hidden: dict[str, int], memory: Memory
) -> Array:
    """One argument for each parameter; or one for all, as launchers of hand-written kernels give them."""
    explicit = [x for x in entry.parameters if not x.kind.startswith("hidden_")]
    size = max(entry.descriptor.argument_bytes, *(x.offset + x.size for x in entry.parameters), 0)
    if len(arguments) == 1 and len(explicit) != 1 and isinstance(arguments[0], tuple | bytes | bytearray):
        explicit = [Parameter("", 0, 0, "all")]
    if len(arguments) != len(explicit):
        raise ValueError(f"{entry.name} takes {len(explicit)} arguments, not {len(arguments)}")
    segment = bytearray(size)
    for number, (parameter, value) in enumerate(zip(explicit, arguments, strict=True)):
        name = argument_name(number, names[number] if names else parameter.name)
        content = _bytes_of(value, name, memory)[0]
        if parameter.kind != "all" and len(content) != parameter.size:
            raise ValueError(
                f"{name} has {len(content)} bytes, and {entry.name} takes {parameter.size} there"
            )
        segment[parameter.offset : parameter.offset + len(content)] = content
    for parameter in entry.parameters:
        if (value := hidden.get(parameter.kind.removeprefix("hidden_"))) is not None:
            segment[parameter.offset : parameter.offset + parameter.size] = value.to_bytes(
                parameter.size, "little"
            )
    return read_only(bytes(segment) + bytes(_WIDEST_LOAD))


def read_only(content: bytes) -> Array:
    return np.frombuffer(content, np.uint8)
