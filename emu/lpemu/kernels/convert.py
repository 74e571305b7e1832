"""Runs the conversion and MX quantization kernels of `hip/convert.hip`."""

import math
from typing import Any

import numpy as np

from lpemu.base.checks import look_up
from lpemu.formats.arrays import Array, as_array, code_dtype
from lpemu.formats.blocks import Quantized
from lpemu.formats.convert import checked_codes
from lpemu.formats.packing import packed_size, unpack
from lpemu.formats.record import E8M0, FormatLike, get_format
from lpemu.kernels.runner import Output
from lpemu.kernels.shipped import ShippedKernel

_THREADS, BLOCK = 128, 32
RULES = {"floor": 0, "rceil": 1}


def _float32(x: Any) -> Array:
    values = as_array(x)
    if values.dtype != np.float32:
        raise TypeError(f"x must be float32, as the conversion instructions take, not {values.dtype}")
    return values


class Converter(ShippedKernel):
    """Its recipe is nearest-even rounding, which saturates for formats of 8 bits or fewer.

    In fp4 and fp6, which have no NaN, a NaN becomes +0.
    """

    source = "convert"

    def _run(self, entry: str, items: int, *arguments: Any) -> list[Array]:
        return self.launch(entry, -(-items // _THREADS), _THREADS, arguments)

    def encode(self, x: Any, format: FormatLike) -> Array:
        """The codes that `lp.encode(x, format, saturate=format.bits <= 8)` gives."""
        format, values = get_format(format), _float32(x)
        codes = Output(values.shape, code_dtype(format))
        return self._run(
            f"encode_{self.spelling(format)}", values.size, values, codes, np.int64(values.size)
        )[0]

    def decode(self, codes: Any, format: FormatLike) -> Array:
        format = get_format(format)
        codes = checked_codes(codes, format)
        values = Output(codes.shape, np.float32)
        return self._run(f"decode_{self.spelling(format)}", codes.size, codes, values, np.int64(codes.size))[
            0
        ]

    def quantize(self, x: Any, format: FormatLike, rule: str = "floor") -> Quantized:
        """What `lp.quantize(x, format, rule=rule)` gives: E8M0 scales per 32 along the last axis."""
        format, values = get_format(format), np.atleast_1d(_float32(x))
        if format.bits > 8:
            raise ValueError(f"format must have at most 8 bits to be an MX element, not {format}")
        *leading, length = values.shape
        rows, blocks = math.prod(leading), -(-length // BLOCK)
        packed, scales = self._run(
            f"quantize_{self.spelling(format)}",
            rows * blocks,
            values,
            Output((*leading, packed_size(blocks * BLOCK, format)), np.uint8),
            Output((*leading, blocks), np.uint8),
            rows,
            length,
            look_up("rule", rule, RULES),
        )
        return Quantized(unpack(packed, format, count=length), scales, format, E8M0, BLOCK, -1)
