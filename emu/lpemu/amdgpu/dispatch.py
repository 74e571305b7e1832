"""What a GPU's command processor does: it gives each wave its first registers."""

import math
import struct
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from lpemu.amdgpu import state
from lpemu.amdgpu.archs import Arch
from lpemu.amdgpu.arguments import Memory, argument_segment, read_only
from lpemu.amdgpu.code_object import Entry
from lpemu.formats.arrays import Array
from lpemu.native.cpu import round_up

Extents = tuple[int, int, int]
# What HIP gives a kernel whose stack has no bound that the compiler can see.
_DYNAMIC_STACK_BYTES = 1024
# Where printf would leave its text for the host. No memory lies there, so that a fault can tell it by its address.
HOSTCALL_ADDRESS = 1 << 20


class Dispatch(NamedTuple):
    grid: Extents
    # [waves, words]: the scalar state and v0.
    start: Array
    id_places: Array
    lds_bytes: int
    scratch_bytes: int
    memory: Memory
    checks_lds: bool = True


def first_mode(entry: Entry, arch: Arch) -> int:
    """Rounding and subnormals; on CDNA also DX10_CLAMP and IEEE; and FP16_OVFL."""
    resources = entry.descriptor.resources_1
    older = (resources >> 21 & 1) << 8 | (resources >> 23 & 1) << 9
    return resources >> 12 & 0xFF | older * arch.is_cdna | (resources >> 26 & 1) << 23


def dispatch(
    entry: Entry,
    arch: Arch,
    grid: Extents,
    block: Extents,
    arguments: Sequence[Any],
    names: Sequence[str],
    shared_bytes: int,
    memory: Memory,
) -> Dispatch:
    descriptor, threads = entry.descriptor, math.prod(block)
    lds_bytes = descriptor.lds_bytes + shared_bytes
    scratch_bytes = descriptor.scratch_bytes + _DYNAMIC_STACK_BYTES * (descriptor.properties >> 11 & 1)
    if threads > entry.most_threads:
        raise ValueError(
            f"block has {threads} threads, and {entry.name} was compiled for at most {entry.most_threads}"
        )
    if lds_bytes > arch.lds_bytes:
        raise ValueError(
            f"{entry.name} would have {lds_bytes:,} bytes of LDS, and {arch.name} has {arch.lds_bytes:,}"
        )
    if scratch_bytes >= 1 << 18:
        raise ValueError(f"{entry.name} asks for {scratch_bytes:,} bytes of scratch a lane, which no GPU has")
    dimensions = 3 if grid[2] * block[2] > 1 else 2 if grid[1] * block[1] > 1 else 1
    hidden = {f"block_count_{axis}": count for axis, count in zip("xyz", grid, strict=True)}
    hidden |= {f"group_size_{axis}": count for axis, count in zip("xyz", block, strict=True)}
    hidden |= {"grid_dims": dimensions, "dynamic_lds_size": shared_bytes, "hostcall_buffer": HOSTCALL_ADDRESS}
    segment = argument_segment(entry, arguments, names, hidden, memory)
    segment_address = memory.add("the kernel's arguments", segment)
    items = (count * size % (1 << 32) for count, size in zip(grid, block, strict=True))
    packet = struct.pack(
        "<6H5I2Q16x", 0, dimensions, *block, 0, *items, scratch_bytes, lds_bytes, 0, segment_address
    )
    packet_address = memory.add("the dispatch packet", read_only(packet))

    # In the order of the descriptor's properties: a scratch buffer, the packet, the queue, the arguments, the
    # dispatch's id, flat scratch, and the size of the scratch.
    offered = ((0, 16), (packet_address, 8), (0, 8), (segment_address, 8), (0, 8), (0, 8), (scratch_bytes, 4))
    user = b"".join(
        value.to_bytes(size, "little")
        for bit, (value, size) in enumerate(offered)
        if descriptor.properties >> bit & 1
    )
    user += segment[4 * (descriptor.preload >> 7) :][: 4 * (descriptor.preload & 127)].tobytes()
    user_count = descriptor.resources_2 >> 1 & (31 if arch.is_cdna else 63)
    wanted = [descriptor.resources_2 >> bit & 1 for bit in (7, 8, 9)]
    id_places = [user_count + sum(wanted[:n]) if wanted[n] else state.SINK for n in range(3)]

    start = np.zeros((-(-threads // arch.wave), state.VECTORS + arch.wave), np.uint32)
    start[:, : min(len(user) // 4, user_count)] = np.frombuffer(
        user, np.uint32, min(len(user) // 4, user_count)
    )
    numbers = np.arange(start.shape[0] * arch.wave).reshape(-1, arch.wave)
    start[:, state.VECTORS :] = (
        numbers % block[0] | numbers // block[0] % block[1] << 10 | numbers // (block[0] * block[1]) << 20
    )
    start[:, state.EXEC : state.EXEC + arch.wave // 32] = np.packbits(numbers < threads, 1, "little").view(
        np.uint32
    )
    start[:, state.MODE], start[:, state.NUMBER] = first_mode(entry, arch), np.arange(len(start))
    start[:, state.TTMP + 8] = np.arange(len(start)) << 25
    return Dispatch(grid, start, np.array(id_places, np.int64), lds_bytes, round_up(scratch_bytes, 4), memory)
