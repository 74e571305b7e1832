"""Matrices as 32×32 tiles, each of four row-major 16×16 faces: top left, top right, bottom left, bottom right."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from lpemu.base.checks import whole_number
from lpemu.formats.arrays import Array, as_array
from lpemu.targets.tensix.buffers import FACE, TILE


def tilize(matrix: Any) -> Array:
    """[..., rows, columns] as tiles [..., tile row, tile column, 1024], padded with zeros. Bits are kept."""
    array = as_array(matrix, "matrix")
    if array.ndim < 2:
        raise ValueError(f"matrix has shape {array.shape}; it must be [..., rows, columns]")
    *batch, rows, columns = array.shape
    down, across = -(-rows // TILE), -(-columns // TILE)
    if rows % TILE or columns % TILE:
        padded = np.zeros((*batch, down * TILE, across * TILE), array.dtype)
        padded[..., :rows, :columns] = array
        array = padded
    faces = array.reshape(math.prod(batch), down, 2, FACE, across, 2, FACE)
    return faces.transpose(0, 1, 4, 2, 5, 3, 6).reshape(*batch, down, across, TILE * TILE)


def untilize(tiles: Any, shape: Sequence[int]) -> Array:
    """The matrix of `shape`, [..., rows, columns], from its tiles. They may also be flat, as memory holds them."""
    array = as_array(tiles, "tiles")
    if not isinstance(shape, Sequence) or len(shape) < 2:
        raise ValueError(f"shape must be (..., rows, columns), not {shape!r}")
    *batch, rows, columns = (whole_number("each extent of shape", extent, 0) for extent in shape)
    down, across = -(-rows // TILE), -(-columns // TILE)
    tiled = (*batch, down, across, TILE * TILE)
    if array.size != math.prod(tiled) or (array.ndim == len(tiled) and array.shape != tiled):
        raise ValueError(
            f"tiles has shape {array.shape}, but a matrix of shape {tuple(shape)} has tiles {tiled}"
        )
    faces = array.reshape(math.prod(batch), down, across, 2, 2, FACE, FACE).transpose(0, 1, 3, 5, 2, 4, 6)
    return np.ascontiguousarray(faces.reshape(*batch, down * TILE, across * TILE)[..., :rows, :columns])
