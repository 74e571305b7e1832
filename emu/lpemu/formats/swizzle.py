"""Block scales in the tiles of 128 rows and 4 blocks that cuBLAS, CUTLASS and torch's scaled_mm take."""

from typing import Any

import numpy as np

from lpemu.base.checks import whole_number
from lpemu.formats.arrays import Array, as_array

_ROWS, _BLOCKS, _LANES = 128, 4, 32


def _tiles(rows: int, blocks: int) -> tuple[int, int]:
    return -(-rows // _ROWS), -(-blocks // _BLOCKS)


def swizzle_scales(scales: Any) -> Array:
    """From [..., rows, blocks] to [..., size], padded with zeros to whole tiles.

    Tiles lie in row-major order. Within one, a scale lies at row % 32 · 16 + row // 32 · 4 + block.
    """
    array = as_array(scales, "scales")
    if array.ndim < 2:
        raise ValueError(f"scales has shape {array.shape}; it must be [..., rows, blocks]")
    *leading, rows, blocks = array.shape
    down, across = _tiles(rows, blocks)
    padded = np.zeros((*leading, down * _ROWS, across * _BLOCKS), f"u{array.itemsize}").view(array.dtype)
    padded[..., :rows, :blocks] = array
    tiles = padded.reshape(*leading, down, _ROWS // _LANES, _LANES, across, _BLOCKS)
    return tiles.swapaxes(-4, -2).reshape(*leading, -1)


def unswizzle_scales(swizzled: Any, shape: tuple[int, ...]) -> Array:
    """Back to `shape`, which is [..., rows, blocks]. Only the order of `swizzled` counts, not its own shape."""
    array = as_array(swizzled, "swizzled")
    if len(shape) < 2:
        raise ValueError(f"shape is {shape}; it must be [..., rows, blocks]")
    *leading, rows, blocks = (whole_number("each of shape", extent, 1) for extent in shape)
    down, across = _tiles(rows, blocks)
    tiled = (*leading, down, across, _LANES, _ROWS // _LANES, _BLOCKS)
    if array.size != np.prod(tiled):
        raise ValueError(
            f"there are {array.size:,} swizzled scales, but those of shape {tuple(shape)} take {np.prod(tiled):,}"
        )
    return array.reshape(tiled).swapaxes(-4, -2).reshape(*leading, down * _ROWS, -1)[..., :rows, :blocks]
