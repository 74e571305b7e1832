"""Codes of fewer than 8 bits, packed without gaps: element 0 takes the lowest bits of byte 0."""

import math
from typing import Any

import numpy as np

from lpemu.base.checks import whole_number
from lpemu.formats.arrays import Array, as_array, checked_axis
from lpemu.formats.convert import checked_codes
from lpemu.formats.record import Format, FormatLike, get_format


def pack(codes: Any, format: FormatLike, axis: int = -1) -> Array:
    """Pack codes along `axis` into uint8: two fp4 codes to a byte, four fp6 codes to three bytes.

    Each row starts on a new byte, and zero bits fill its last one.
    """
    format = _narrow_format(format)
    codes = checked_codes(codes, format)
    axis = checked_axis(axis, codes, "codes")
    return _regrouped(codes, axis, format.bits, 8, packed_size(codes.shape[axis], format))


def unpack(packed: Any, format: FormatLike, axis: int = -1, count: int | None = None) -> Array:
    """One uint8 code for each element: `count` of them along `axis`, by default as many as fit.

    `packed` holds bytes, torch's packed fp4 pairs, or little-endian words.
    """
    format = _narrow_format(format)
    if str(getattr(packed, "dtype", "")) == "torch.float4_e2m1fn_x2":
        import torch

        packed = packed.view(torch.uint8)
    array = np.frombuffer(packed, np.uint8) if isinstance(packed, bytes) else as_array(packed, "packed")
    axis = checked_axis(axis, array, "packed")
    if isinstance(packed, list | tuple) and array.dtype.kind == "i":
        if not 0 <= array.min() <= array.max() < 256:
            raise ValueError(f"packed must list bytes from 0 to 255, not {array.min()} to {array.max()}")
        array = array.astype(np.uint8)
    # An int64 array could as well hold one byte to an element as eight.
    if array.dtype.kind not in "iu" or array.dtype == np.int64:
        raise TypeError(f"packed must hold bytes or words (uint8, uint32), not {array.dtype}")
    rows = np.moveaxis(array, axis, -1)
    array = np.moveaxis((rows if rows.itemsize == 1 else rows.copy()).view(np.uint8), -1, axis)
    room = array.shape[axis] * 8 // format.bits
    return _regrouped(
        array, axis, 8, format.bits, whole_number("count", room if count is None else count, 0, room)
    )


def packed_size(count: int, format: Format) -> int:
    """The bytes that `count` codes take."""
    return -(-count * format.bits // 8)


def _narrow_format(format: FormatLike) -> Format:
    format = get_format(format)
    if format.bits > 8 or format.padding_bits:
        raise ValueError(f"format must have at most 8 bits and no padding (e2m1, e2m3, e3m2), not {format}")
    return format


def _regrouped(fields: Array, axis: int, bits: int, new_bits: int, count: int) -> Array:
    """Read `fields` along an axis as one string of bits, and cut `count` fields of another width from it."""
    result = np.zeros((*fields.shape[:axis], count, *fields.shape[axis + 1 :]), np.uint8)
    old, new = np.moveaxis(fields, axis, -1), np.moveaxis(result, axis, -1)
    period = math.lcm(bits, new_bits)
    for new_start in range(0, period, new_bits):
        for start in range(new_start // bits * bits, new_start + new_bits, bits):
            part, into = (
                old[..., start // bits :: period // bits],
                new[..., new_start // new_bits :: period // new_bits],
            )
            shared = min(part.shape[-1], into.shape[-1])
            part = part[..., :shared]
            into[..., :shared] |= (
                part << (start - new_start) if start > new_start else part >> (new_start - start)
            )
    result &= (1 << new_bits) - 1
    return result
