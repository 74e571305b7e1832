"""Tenstorrent's Tensix core: element-wise instructions, the packer, block formats and the order of tiles.

This arithmetic was compared with Tenstorrent's simulator, not with silicon. For matrix products, give
`lp.matmul` the target "wormhole" or "blackhole".
"""

from lpemu.targets.tensix.buffers import Buffer, tile_bytes
from lpemu.targets.tensix.elementwise import add, multiply, subtract
from lpemu.targets.tensix.layout import tilize, untilize
from lpemu.targets.tensix.packer import decode_bfp, encode_bfp, pack

__all__ = [
    "Buffer",
    "add",
    "decode_bfp",
    "encode_bfp",
    "multiply",
    "pack",
    "subtract",
    "tile_bytes",
    "tilize",
    "untilize",
]
