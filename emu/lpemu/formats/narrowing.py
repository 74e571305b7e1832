"""The usual ways to store a KV cache or weights in few bits."""

from typing import Any, NamedTuple

import numpy as np

from lpemu.base.checks import unknown
from lpemu.formats.arrays import Array
from lpemu.formats.blocks import Quantized, quantize
from lpemu.formats.convert import cast
from lpemu.formats.record import ALIASES, FORMATS, get_format

BLOCK_SCHEMES: dict[str, dict[str, Any]] = {
    "mxfp4": {"format": "e2m1"},
    "mxfp8": {"format": "e4m3fn"},
    "nvfp4": {"format": "e2m1", "block": 16, "scale_format": "ue4m3", "tensor_scale": "auto"},
}
# The largest code of each. The unsigned ones have zero points.
_INTEGERS = {"int8": 127, "int4": 7, "uint8": 255, "uint4": 15}
SCHEMES = (*(name for name, x in FORMATS.items() if x.signed and x.bits == 8), *_INTEGERS, *BLOCK_SCHEMES)


class Narrowed(NamedTuple):
    operand: Array | Quantized
    descale: Array | None = None
    zero_point: Array | None = None


def checked_scheme(what: str, name: str, choices: tuple[str, ...] = SCHEMES) -> str:
    scheme = ALIASES[name].name if isinstance(name, str) and name in ALIASES else name
    if scheme not in choices:
        raise unknown(what, name, choices)
    return scheme


def narrowed(values: Array, scheme: str, shared: tuple[int, ...]) -> Narrowed:
    """From float32. Block scales run along the last axis; else there is one descale along the `shared` axes."""
    if scheme in BLOCK_SCHEMES:
        return Narrowed(quantize(values, **BLOCK_SCHEMES[scheme]))
    high, low = values.max(shared, keepdims=True, initial=0), values.min(shared, keepdims=True, initial=0)
    reach = high - low if scheme.startswith("u") else np.maximum(high, -low)
    largest = _INTEGERS.get(scheme) or get_format(scheme).max
    descale = np.where(reach > 0, reach / np.float32(largest), np.float32(1))
    if scheme not in _INTEGERS:
        return Narrowed(cast(values / descale, scheme, saturate=True), descale)
    if not scheme.startswith("u"):
        return Narrowed(np.rint(values / descale).astype(np.int8), descale)
    zero_point = np.rint(-low / descale)
    codes = np.clip(np.rint(values / descale) + zero_point, 0, largest)
    return Narrowed(codes.astype(np.uint8), descale, zero_point)
