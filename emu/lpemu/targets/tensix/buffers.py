"""Tenstorrent's data formats, and the circular buffers that hold tiles of them."""

from dataclasses import dataclass
from typing import Literal, TypeAlias

from lpemu.base.checks import look_up, whole_number
from lpemu.base.records import check_fields
from lpemu.native.cpu import round_up

DataFormat: TypeAlias = Literal["Float32", "Tf32", "Float16", "Float16_b", "Bfp8_b", "Bfp4_b", "Bfp2_b"]

BFP_BITS = {"Bfp8_b": 8, "Bfp4_b": 4, "Bfp2_b": 2}
ELEMENT_BITS = {"Float32": 32, "Tf32": 32, "Float16": 16, "Float16_b": 16} | BFP_BITS
TILE, FACE = 32, 16
GEOMETRY = ("tile_rows", "tile_cols", "face_rows", "num_faces", "partial_face", "narrow_tile")
_LAST_INDEX = 63
_MOST_TILE_BYTES = 65535


@dataclass(frozen=True)
class Buffer:
    """A circular buffer, with the fields of a `cb` line."""

    index: int
    format: DataFormat
    tile_rows: int = TILE
    tile_cols: int = TILE
    face_rows: int = FACE
    num_faces: int = 4
    partial_face: int = 0
    narrow_tile: int = 0

    def __post_init__(self) -> None:
        look_up("data format", self.format, ELEMENT_BITS)
        check_fields(self, "Buffer")
        whole_number("the buffer's index", self.index, 0, _LAST_INDEX)
        for name in GEOMETRY:
            whole_number(name, getattr(self, name), 0, 255)
        if self.tile_cols == 0 or self.tile_cols % FACE:
            raise ValueError(f"tile_cols must be a positive multiple of {FACE}, not {self.tile_cols}")
        across = min(self.tile_cols // FACE, self.num_faces)
        if across == 0 or self.num_faces % across:
            raise ValueError(
                f"num_faces must be positive and fill whole rows of {self.tile_cols // FACE} faces, "
                f"not {self.num_faces}"
            )
        if self.tile_bytes > _MOST_TILE_BYTES:
            raise ValueError(
                f"a tile may take {_MOST_TILE_BYTES} bytes, and this one takes {self.tile_bytes}"
            )

    @property
    def tile_bytes(self) -> int:
        exponents = round_up(self.face_rows * self.num_faces, 16) if self.format in BFP_BITS else 0
        return exponents + self.tile_rows * self.tile_cols * ELEMENT_BITS[self.format] // 8


def tile_bytes(format: DataFormat) -> int:
    """The size of a 32×32 tile."""
    return Buffer(0, format).tile_bytes
