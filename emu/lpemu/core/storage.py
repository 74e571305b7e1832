"""How a tensor is stored, written as a format and its scales: "e4m3/head", "int4/128" or "mxfp4"."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple, TypeAlias

import numpy as np

from lpemu.base.checks import of_type, unknown
from lpemu.formats.arrays import Array
from lpemu.formats.blocks import Quantized
from lpemu.formats.convert import cast, to_float32
from lpemu.formats.narrowing import BLOCK_SCHEMES, SCHEMES, Narrowed, checked_scheme, narrowed
from lpemu.formats.record import FORMATS
from lpemu.native.float_mode import ieee_mode

WIDE = ("fp32", "bf16", "fp16")
# The extents of the last axes over which one scale is shared. Each index of an earlier axis has its own.
Tile: TypeAlias = tuple[int, ...]
WHOLE = 1 << 62


class Storage(NamedTuple):
    scheme: str
    # A word, or the size of a group. It is empty for wide formats, and for those with block scales of their own.
    scales: str = ""
    tile: Tile | None = None

    def __str__(self) -> str:
        return f"{self.scheme}/{self.scales}" if self.scales else self.scheme


def parse_storage(what: str, text: object, tiles: Mapping[str, Tile | None]) -> Storage:
    """`tiles` has the words for this tensor's scales, the default first."""
    name, slash, scales = of_type(what, text, str, "a format such as 'e4m3' or 'int4/32'").partition("/")
    if name == "fp8":
        raise ValueError(f"{what} is {text!r}, but there are several fp8 formats; give e4m3, e5m2 or mxfp8")
    scheme = checked_scheme(f"format of {what}", name, (*SCHEMES, *WIDE))
    if scheme in (*WIDE, *BLOCK_SCHEMES):
        if slash:
            raise ValueError(f"{what} is {text!r}, but {scheme} takes no choice of scales; give {scheme!r}")
        return Storage(scheme)
    scales = scales if slash else next(iter(tiles))
    if scales.isdecimal() and int(scales) > 1:
        return Storage(scheme, scales, (int(scales),))
    words = [*tiles, *(["none"] if scheme in FORMATS else [])]
    if scales not in words:
        raise unknown(f"{what} scales", scales, [*words, "or a group's size such as 32"])
    return Storage(scheme, scales, tiles.get(scales))


def kernel_format(storages: Iterable[Storage], is_fp16: bool) -> str:
    """The 16 bits in which a kernel takes wide operands: those that are asked for, or else those of the tensors."""
    named = {storage.scheme for storage in storages}
    return "fp16" if "fp16" in named or (is_fp16 and "bf16" not in named) else "bf16"


@ieee_mode
def stored(values: Array, storage: Storage) -> Narrowed:
    """From float32. Descales and zero points have one entry for each tile."""
    if not np.isfinite(values).all():
        raise ValueError(f"a tensor holds Inf or NaN; only finite values can be stored as {storage}")
    if storage.scheme in BLOCK_SCHEMES:
        return narrowed(values, storage.scheme, ())
    if storage.tile is None:
        return Narrowed(cast(values, storage.scheme, saturate=True))
    tile = _fitted(storage.tile, values.shape)
    counts = [-(-extent // size) for extent, size in zip(values.shape, tile, strict=True)]
    lacking = [(0, -extent % size) for extent, size in zip(values.shape, tile, strict=True)]
    padded = np.pad(values, lacking) if np.any(lacking) else values
    tiled = padded.reshape([n for pair in zip(counts, tile, strict=True) for n in pair])
    codes, *per_tile = narrowed(tiled, storage.scheme, tuple(range(1, tiled.ndim, 2)))
    assert isinstance(codes, np.ndarray)
    return Narrowed(
        codes.reshape(padded.shape)[tuple(map(slice, values.shape))],
        *(None if x is None else x.reshape(counts) for x in per_tile),
    )


@ieee_mode
def read_back(values: Array, storage: Storage) -> Array:
    """What these float32 values are once they have been stored, as float32."""
    codes, descale, zero_point = stored(values, storage)
    if isinstance(codes, Quantized):
        return codes.dequantize()

    def spread(per_tile: Array) -> Array:
        for axis, size in enumerate(_fitted(storage.tile or (), values.shape)):
            if 1 < size < values.shape[axis]:
                per_tile = per_tile.take(np.arange(values.shape[axis]) // size, axis)
        return per_tile

    result = codes.astype(np.float32) if codes.dtype.kind in "iu" else to_float32(codes)
    result = result if zero_point is None else result - spread(zero_point)
    return result if descale is None else result * spread(descale)


def _fitted(tile: Tile, shape: tuple[int, ...]) -> Tile:
    return tuple(map(min, (1,) * (len(shape) - len(tile)) + tile, shape))
