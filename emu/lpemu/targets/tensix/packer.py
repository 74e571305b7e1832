"""From Dst to a buffer's format, and the block formats as the bytes of tiles."""

from typing import Any, Literal

import numpy as np

from lpemu.base.checks import look_up, unknown
from lpemu.formats.arrays import Array, as_array
from lpemu.native.cpu import LANES
from lpemu.native.routine import Routine
from lpemu.targets.tensix import jobs
from lpemu.targets.tensix.buffers import BFP_BITS, FACE, TILE, DataFormat, tile_bytes

Route = Literal["packer", "precise", "host"]

_PACK, _ENCODE, _DECODE = (Routine(jobs.ROUTINES, name) for name in ("pack", "encode", "decode"))
_PACKED_BITS = {"Float16_b": 16, "Float32": 32} | BFP_BITS
_TILE_VALUES = TILE * TILE
_FACE_ROWS = _TILE_VALUES // FACE


def pack(dst: Any, format: DataFormat = "Float16_b") -> Array:
    """The values that the packer leaves in a buffer: float32 for Float32, and otherwise bf16.

    `dst` is float32 for a 32-bit Dst and bf16 for a 16-bit one. Float16_b rounds ties away from zero, and
    turns NaN into Inf, and subnormals and −0 into +0. In a block format, each 16 values along the last axis
    share an exponent.
    """
    array = jobs.tensix_array(dst, "dst")
    return pack_dst(array, format, 8 * array.itemsize)


def pack_dst(dst: Array, format: DataFormat, dst_bits: int) -> Array:
    """`pack`, where a 16-bit Dst may be given as float32."""
    width = look_up("format for the packer", format, _PACKED_BITS)
    if format in BFP_BITS:
        _check_last_axis(dst, "dst", FACE, f"{format} shares an exponent among")
    out = np.empty(dst.shape, jobs.dtype_for(width))
    job = jobs.Packing(dst.size, jobs.values_of(dst), dst_bits, width, jobs.values_of(out))
    _PACK.run(job, -(-dst.size // LANES), dst.size * jobs.WORK_PER_VALUE)
    return out


def encode_bfp(tiles: Any, format: DataFormat, route: Route) -> Array:
    """The bytes [..., tile bytes] of tiles [..., 1024] in tile order: 64 exponents, and then the codes.

    `route` names who encodes, as each rounds differently: "packer", the packer with its "precise" option,
    or Tenstorrent's "host" library. For the packer, `tiles` is Dst, as in `pack`.
    """
    width, values = look_up("block format", format, BFP_BITS), jobs.tensix_array(tiles, "tiles")
    if values.shape[-1:] != (_TILE_VALUES,):
        raise ValueError(f"tiles has shape {values.shape}; it must be [..., {_TILE_VALUES}], as tilize gives")
    exponents, codes = _shared(values, width, route)
    per_byte = 8 // width
    body = np.zeros((*values.shape[:-1], _TILE_VALUES // per_byte), np.uint8)
    for position in range(per_byte):
        body |= codes[..., position::per_byte] << (position * width)
    return np.concatenate([exponents, body], axis=-1)


def decode_bfp(tiles: Any, format: DataFormat) -> Array:
    """The bf16 values [..., 1024], in tile order, of the bytes [..., tile bytes] or of a run of whole tiles.

    As in the unpacker, a code of −0 is −Inf, and an exponent that falls below zero wraps around.
    """
    width, size = look_up("block format", format, BFP_BITS), tile_bytes(format)
    raw = np.frombuffer(tiles, np.uint8) if isinstance(tiles, bytes | bytearray) else as_array(tiles, "tiles")
    if raw.dtype != np.uint8:
        raise TypeError(f"tiles must hold bytes (uint8), not {raw.dtype}")
    _check_last_axis(raw, "tiles", size, f"the bytes of a {format} tile number")
    if raw.shape[-1] != size:
        raw = raw.reshape(*raw.shape[:-1], raw.shape[-1] // size, size)
    per_byte = 8 // width
    codes = np.empty((*raw.shape[:-1], _TILE_VALUES), np.uint8)
    for position in range(per_byte):
        codes[..., position::per_byte] = (raw[..., _FACE_ROWS:] >> (position * width)) & ((1 << width) - 1)
    return _unshared(np.ascontiguousarray(raw[..., :_FACE_ROWS]), codes, width)


def written_by_host(values: Array, format: DataFormat) -> Array:
    """The bf16 values of a matrix after the host library has put it into a block format."""
    return _unshared(*_shared(values, BFP_BITS[format], "host"), BFP_BITS[format])


def _check_last_axis(array: Array, what: str, multiple: int, reason: str) -> None:
    if array.ndim == 0 or array.shape[-1] % multiple:
        raise ValueError(
            f"{what} has shape {array.shape}, but {reason} {multiple}; the last axis must be a multiple of that"
        )


def _shared(values: Array, width: int, route: Route) -> tuple[Array, Array]:
    if route not in jobs.ROUTES:
        raise unknown("route", route, jobs.ROUTES)
    exponents = np.empty((*values.shape[:-1], values.shape[-1] // FACE), np.uint8)
    codes = np.empty(values.shape, np.uint8)
    job = jobs.Sharing(jobs.values_of(values), width, jobs.ROUTES.index(route), exponents, codes)
    _ENCODE.run(job, exponents.size, values.size * jobs.WORK_PER_VALUE)
    return exponents, codes


def _unshared(exponents: Array, codes: Array, width: int) -> Array:
    values = np.empty(codes.shape, jobs.dtype_for(16))
    job = jobs.Sharing(jobs.values_of(values), width, 0, exponents, codes)
    _DECODE.run(job, exponents.size, values.size * jobs.WORK_PER_VALUE)
    return values
